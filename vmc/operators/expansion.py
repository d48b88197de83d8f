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

from ansatz.core.particle_signs import fermion_modes
from vmc.operators.algebra import (
    SPIN_SYMBOLS,
    Operator,
    Term,
    check_term_count,
    gain_of,
    local_matrix,
)
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError

# A coefficient this far below the sizes that were added up to make it is rounding.
ROUNDING = 1e-13

Product = tuple[tuple[int, int], ...]  # (site, basis index), by site, with no identities
Combination = list[tuple[int, complex]]  # (basis index, coefficient)


class Basis(NamedTuple):
    """Real one-site matrices, orthonormal under Tr(A†B)/d; index 0 is the identity.

    Each has at most one entry in a row, `shifts[b]` columns to the right (cyclically for spin ½).
    Where sites differ in spin, each d has `blocks` of its own, which `matrices` pads with zeros.

    is_fermionic: whether those with a shift anticommute between sites. A product is then in the
        order of its sites.
    """

    matrices: np.ndarray
    shifts: np.ndarray
    blocks: list[np.ndarray]
    is_fermionic: bool = False
    boson_stride: int = 0

    def anticommuting(self, product: Product) -> list[int]:
        """The sites of a product's factors that anticommute."""
        moved = [site for site, b in product if self.shifts[b]] if self.is_fermionic else []
        return [site for site in moved if fermion_modes(site, self.boson_stride)]

    def decompose(self, matrix: np.ndarray) -> Combination:
        size = len(matrix)
        weights = [np.sum(b * matrix) if len(b) == size else 0 for b in self.blocks[1:]]
        shares = np.array([np.trace(matrix), *weights]) / size
        kept = np.flatnonzero(abs(shares) > ROUNDING * abs(shares).max())
        return [(int(index), complex(shares[index])) for index in kept]


@functools.cache
def local_basis(sizes: tuple[int, ...]) -> Basis:
    """1, Z, X and ZX for spins ½, so that a Pauli string is one product; else spherical tensors."""
    if sizes == (2,):
        x, z = local_matrix("X", 2), local_matrix("Z", 2)
        paulis = [np.eye(2), z, x, z @ x]
        return Basis(np.array(paulis), np.array([0, 0, 1, 1]), paulis)
    levels, tensors = max(sizes), [each for size in sizes for each in _spherical_tensors(size)[1:]]
    shifts, blocks = zip((0, np.eye(levels)), *tensors, strict=True)
    padded = [np.pad(b, ((levels - len(b)) // 2, (levels - len(b) + 1) // 2)) for b in blocks]
    return Basis(np.array(padded), np.array(shifts), list(blocks))


def _spherical_tensors(levels: int) -> list[tuple[int, np.ndarray]]:
    """Each with its shift. The first is the identity."""
    tensors = []
    for shift in sorted(range(1 - levels, levels), key=abs):
        ladder = np.diag(np.linalg.matrix_power(local_matrix("Sm", levels), abs(shift)), abs(shift))
        polynomials = np.polynomial.legendre.legvander(
            np.linspace(-1, 1, len(ladder)), len(ladder) - 1
        )
        columns, signs = np.linalg.qr(ladder[:, None] * polynomials)
        columns = columns * np.sign(np.diag(signs)) * math.sqrt(levels)
        tensors += [(shift, np.diag(column, shift)) for column in columns.T]
    return tensors


@functools.cache
def _basis_images(sizes: tuple[int, ...], on_matrix: Callable[..., np.ndarray]) -> Combination:
    """For a map that sends each basis matrix to ± another one."""
    basis = local_basis(sizes)
    return [max(basis.decompose(on_matrix(b)), key=lambda part: abs(part[1])) for b in basis.blocks]


def sorting_sign(numbers: Sequence[int]) -> int:
    """Of the permutation that sorts them, and keeps equal ones in their order."""
    return -1 if sum(a > b for a, b in itertools.combinations(numbers, 2)) % 2 else 1


def on_modes(term: Term, space: SpinSpace, may_be_odd: bool = False) -> list[Term]:
    """A term as a sum of products on the entries of a configuration, which for spins it is.

    may_be_odd: whether it may have an odd number of fermion operators, as in a spectrum.
    """
    symbols = [symbol for symbol, _ in term.factors]
    if not space.has_particles:
        if not {*symbols} <= {*SPIN_SYMBOLS}:
            raise InputError(
                f"The term {term} acts on particles, and the sites hold spins. Give their number: "
                "electrons or particles, under [hamiltonian] or to vmc.ParticleHamiltonian."
            )
        return [term]
    is_odd = sum(abs(gain_of(s)) for s in symbols if s.startswith("c")) % 2
    if space.is_fermionic and is_odd and not may_be_odd:
        raise InputError(
            f"The term {term} has an odd number of fermion operators, which no Hamiltonian or "
            "observable can have. Give each c or cdag a partner."
        )
    width, known = space.modes_per_site, space.operators
    bare = [k for k, symbol in enumerate(symbols) if symbol in ("c", "cdag")]
    hops = [bare[k : k + 2] for k in range(0, len(bare), 2)]
    if (
        space.has_electrons
        and hops
        and all({symbols[k] for k in hop} == {"c", "cdag"} for hop in hops)
    ):
        check_term_count(2 ** len(hops))
        each = (_with_spin(term, hops[0], spin) for spin in ("up", "down"))
        return [part for with_spin in each for part in on_modes(with_spin, space)]
    if space.is_fermionic and "b" not in known and {"b", "bdag"} & {*symbols}:
        raise InputError(
            f"The term {term} acts on bosons, and there are {space}. For bosons alone, give "
            'particles and max_occupation. Beside fermions, give bosons = "any" and max_occupation.'
        )
    if strays := [symbol for symbol in symbols if symbol not in known]:
        cure = ", ".join(known)
        if space.has_electrons:
            cure += ", or cdag and c in turn, where each such hop is summed over both spins"
        raise InputError(
            f"The term {term} has {strays[0]}, which does not act on {space}. Use {cure}."
        )
    parts = [Term(term.coupling, ())]
    for symbol, site in term.factors:
        parts = [
            Term(coupling * weight, (*factors, *((s, width * site + mode) for s, mode in own)))
            for coupling, factors in parts
            for weight, own in known[symbol]
        ]
        check_term_count(len(parts))
    return parts


def _with_spin(term: Term, chosen: list[int], spin: str) -> Term:
    factors = ((f"{s}_{spin}" if k in chosen else s, i) for k, (s, i) in enumerate(term.factors))
    return term._replace(factors=tuple(factors))


class Expansion:
    """Σ coefficient × product, remembering a term of the user's behind each product."""

    def __init__(self, operator: Operator, space: SpinSpace) -> None:
        self._space, self._sizes = space, tuple(sorted(set(space.site_levels)))
        self.basis = local_basis(self._sizes)._replace(
            is_fermionic=space.is_fermionic, boson_stride=space.boson_stride
        )
        self._origins: dict[Product, Term] = {}
        self.coefficients = _collect(self._expand(operator))

    def _expand(self, operator: Operator) -> Iterator[tuple[Product, complex]]:
        for term in operator.terms:
            if not cmath.isfinite(term.coupling):
                raise InputError(f"The term {term} is not finite. Use a finite coupling.")
            for part in on_modes(term, self._space):
                for product, coefficient in self.products(part):
                    self._origins.setdefault(product, term)
                    yield product, coefficient

    def products(self, term: Term) -> Iterator[tuple[Product, complex]]:
        """Those of any one term that is `on_modes`."""
        words: dict[int, tuple[str, ...]] = defaultdict(tuple)
        for symbol, site in term.factors:
            words[site] += (symbol,)
        sites, coupling = sorted(words), term.coupling
        if self.basis.is_fermionic:
            coupling *= sorting_sign([site for symbol, site in term.factors if symbol[0] == "c"])
        sized = tuple((words[site], self._space.site_levels[site]) for site in sites)
        for indices, weight in _expand_words(sized, self._sizes):
            product = tuple((site, b) for site, b in zip(sites, indices, strict=True) if b)
            yield product, coupling * weight

    def not_hermitian(self) -> Term | None:
        """A term whose adjoint is missing, if there is one."""
        return self._changed_by(np.transpose, complex.conjugate)

    def changed_by(self, permutation: np.ndarray, flip: bool, phase: complex = 1) -> Term | None:
        """A term without its image when site i goes to `permutation[i]`, and s to −s if `flip`.

        phase: what each term is multiplied by on the way.
        """
        on_matrix = np.flip if flip else np.asarray
        return self._changed_by(on_matrix, lambda number: phase * number, permutation.tolist())

    def breaks_conservation_of(self, symbol: str, among: np.ndarray | None = None) -> Term | None:
        """A term that takes part in a nonzero commutator with a total spin, such as Σ Sz.

        among: whether each site counts towards that total. By default all do.
        """
        pairs = ((local_matrix(symbol, len(b)), b) for b in self.basis.blocks)
        commutators = [self.basis.decompose(spin @ b - b @ spin) for spin, b in pairs]
        sources: dict[Product, Product] = {}

        def commutator() -> Iterator[tuple[Product, complex]]:
            for product, coefficient in self.coefficients.items():
                for k, (site, index) in enumerate(product):
                    for image, weight in commutators[index] if among is None or among[site] else []:
                        result = (*product[:k], (site, image), *product[k + 1 :])
                        sources.setdefault(result, product)
                        yield result, coefficient * weight

        left_over = _collect(commutator())
        return self._origins[sources[next(iter(left_over))]] if left_over else None

    def image(self, new_site: Sequence[int], flip: bool) -> dict[Product, complex]:
        """The coefficients after site i has gone to `new_site[i]`, and s to −s if `flip`."""
        moved = self._moved(np.flip if flip else np.asarray, new_site)
        return {image: weight * self.coefficients[product] for product, image, weight in moved}

    def _moved(
        self, on_matrix: Callable[..., np.ndarray], new_site: Sequence[int]
    ) -> Iterator[tuple[Product, Product, complex]]:
        """Each product, its image, and the sign between them."""
        images = _basis_images(self._sizes, on_matrix)
        for product in self.coefficients:
            image = tuple(sorted((new_site[site], images[index][0]) for site, index in product))
            sign = math.prod(images[index][1] for _, index in product)
            if odd := [new_site[site] for site in self.basis.anticommuting(product)]:
                # A transpose reverses the order of the factors.
                sign *= sorting_sign(odd[::-1] if on_matrix is np.transpose else odd)
            yield product, image, sign

    def _changed_by(
        self,
        on_matrix: Callable[..., np.ndarray],
        on_number: Callable[[complex], complex],
        new_site: Sequence[int] = range(2**31),
    ) -> Term | None:
        for product, image, weight in self._moved(on_matrix, new_site):
            coefficient = self.coefficients[product]
            mismatch = self.coefficients.get(image, 0) - weight * on_number(coefficient)
            if abs(mismatch) > 1e3 * ROUNDING * abs(coefficient):
                return self._origins[product]
        return None


def _word_matrix(word: tuple[str, ...], levels: int) -> np.ndarray:
    """Bosons may pass their cap midway, so that b b† is n + 1 at the cap too."""
    size = levels + word.count("bdag")
    return functools.reduce(np.matmul, (local_matrix(s, size) for s in word))[:levels, :levels]


@functools.lru_cache(maxsize=4096)
def _expand_words(
    words: tuple[tuple[tuple[str, ...], int], ...], sizes: tuple[int, ...]
) -> list[tuple[tuple[int, ...], complex]]:
    """Expand a product over distinct sites, each with its own word of symbols and its levels."""
    matrices = (_word_matrix(word, levels) for word, levels in words)
    combinations = list(map(local_basis(sizes).decompose, matrices))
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
