"""An operator's unique expansion in products of basis matrices.

Uniqueness makes cancellation, Hermiticity and symmetry exact questions about coefficients.
"""

import cmath
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vmc.operators.algebra import Operator, Term, check_term_count, local_matrix
from vmc.support.errors import InputError

# A coefficient this far below the sizes that were added up to make it is rounding.
ROUNDING = 1e-13

Product = tuple[tuple[int, int], ...]  # (site, basis index), by site, with no identities
Combination = list[tuple[int, complex]]  # (basis index, coefficient)


class Basis(NamedTuple):
    """Real one-site matrices, orthonormal under Tr(A†B)/d; index 0 is the identity.

    Each has at most one entry in a row, `shifts[b]` columns to the right (cyclically for spin ½).
    """

    matrices: np.ndarray
    shifts: np.ndarray

    def decompose(self, matrix: np.ndarray) -> Combination:
        weights = np.einsum("bij,ij->b", self.matrices, matrix) / len(matrix)
        kept = np.flatnonzero(abs(weights) > ROUNDING * abs(weights).max())
        return [(int(index), complex(weights[index])) for index in kept]


@functools.cache
def local_basis(levels: int) -> Basis:
    """1, Z, X and ZX for spin ½, so that a Pauli string is one product; else spherical tensors."""
    if levels == 2:
        x, z = local_matrix("X", 2), local_matrix("Z", 2)
        return Basis(np.array([np.eye(2), z, x, z @ x]), np.array([0, 0, 1, 1]))
    matrices, shifts = [], []
    for shift in sorted(range(1 - levels, levels), key=abs):
        ladder = np.diag(np.linalg.matrix_power(local_matrix("Sm", levels), abs(shift)), abs(shift))
        polynomials = np.polynomial.legendre.legvander(
            np.linspace(-1, 1, len(ladder)), len(ladder) - 1
        )
        columns, signs = np.linalg.qr(ladder[:, None] * polynomials)
        columns = columns * np.sign(np.diag(signs)) * math.sqrt(levels)
        matrices += [np.diag(column, shift) for column in columns.T]
        shifts += [shift] * len(ladder)
    matrices[0] = np.eye(levels)
    return Basis(np.array(matrices), np.array(shifts))


class Expansion:
    """Σ coefficient × product, remembering a term of the user's behind each product."""

    def __init__(self, operator: Operator, levels: int) -> None:
        self.levels = levels
        self.basis = local_basis(levels)
        self._origins: dict[Product, Term] = {}
        self.coefficients = _collect(self._expand(operator))

    def _expand(self, operator: Operator) -> Iterator[tuple[Product, complex]]:
        for term in operator.terms:
            if not cmath.isfinite(term.coupling):
                raise InputError(f"The term {term} is not finite. Use a finite coupling.")
            words: dict[int, tuple[str, ...]] = defaultdict(tuple)
            for symbol, site in term.factors:
                words[site] += (symbol,)
            sites = sorted(words)
            for indices, weight in _expand_words(tuple(map(words.get, sites)), self.levels):
                product = _product(sites, indices)
                self._origins.setdefault(product, term)
                yield product, term.coupling * weight

    def not_hermitian(self) -> Term | None:
        """A term whose adjoint is missing, if there is one."""
        return self._changed_by(np.transpose, complex.conjugate)

    def is_even(self) -> bool:
        """Whether reversing every spin, s → −s, leaves the operator as it is."""
        return self._changed_by(np.flip, complex) is None

    def changed_by(self, permutation: np.ndarray, flip: bool) -> Term | None:
        """A term without its image when site i goes to `permutation[i]`, and s to −s if `flip`."""
        return self._changed_by(np.flip if flip else np.asarray, complex, permutation.tolist())

    def breaks_conservation_of(self, symbol: str) -> Term | None:
        """A term that takes part in a nonzero commutator with a total spin, such as Σ Sz."""
        spin = local_matrix(symbol, self.levels)
        commutators = [self.basis.decompose(spin @ b - b @ spin) for b in self.basis.matrices]
        sources: dict[Product, Product] = {}

        def commutator() -> Iterator[tuple[Product, complex]]:
            for product, coefficient in self.coefficients.items():
                for k, (site, index) in enumerate(product):
                    for image, weight in commutators[index]:
                        result = (*product[:k], (site, image), *product[k + 1 :])
                        sources.setdefault(result, product)
                        yield result, coefficient * weight

        left_over = _collect(commutator())
        return self._origins[sources[next(iter(left_over))]] if left_over else None

    def _changed_by(
        self,
        on_matrix: Callable[[np.ndarray], np.ndarray],
        on_number: Callable[[complex], complex],
        new_site: Sequence[int] = range(2**31),
    ) -> Term | None:
        """For a map that sends each basis matrix to ± another one."""
        images = [
            max(self.basis.decompose(on_matrix(matrix)), key=lambda part: abs(part[1]))
            for matrix in self.basis.matrices
        ]
        for product, coefficient in self.coefficients.items():
            image = tuple(sorted((new_site[site], images[index][0]) for site, index in product))
            weight = math.prod(images[index][1] for _, index in product)
            mismatch = self.coefficients.get(image, 0) - weight * on_number(coefficient)
            if abs(mismatch) > 1e3 * ROUNDING * abs(coefficient):
                return self._origins[product]
        return None


def _product(sites: Iterable[int], indices: Iterable[int]) -> Product:
    return tuple((site, index) for site, index in zip(sites, indices, strict=True) if index)


@functools.lru_cache(maxsize=4096)
def _expand_words(
    words: tuple[tuple[str, ...], ...], levels: int
) -> list[tuple[tuple[int, ...], complex]]:
    """Expand a product over distinct sites, each with its own word of symbols."""
    matrices = (
        functools.reduce(np.matmul, (local_matrix(symbol, levels) for symbol in word))
        for word in words
    )
    combinations = list(map(local_basis(levels).decompose, matrices))
    check_term_count(math.prod(map(len, combinations)))
    return [
        (tuple(index for index, _ in choice), math.prod(weight for _, weight in choice))
        for choice in itertools.product(*combinations)
    ]


def _collect(parts: Iterable[tuple[Product, complex]]) -> dict[Product, complex]:
    """Add up equal products, and drop the real and imaginary parts that cancel."""
    totals: dict[Product, complex] = defaultdict(complex)
    sizes: dict[Product, float] = defaultdict(float)
    for product, coefficient in parts:
        totals[product] += coefficient
        sizes[product] += abs(coefficient)
    kept = {}
    for product, total in totals.items():
        floor = ROUNDING * sizes[product]
        total = complex(*(part if abs(part) > floor else 0 for part in (total.real, total.imag)))
        if total:
            kept[product] = total
    return kept
