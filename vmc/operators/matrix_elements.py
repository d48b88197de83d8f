"""An operator as arrays: a diagonal part, and a table of moves with their matrix elements."""

import functools
import operator
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.particle_signs import strings
from samplers.mcmc.moves import Moves, level_index, move_table
from samplers.support.pytree import pytree, static
from vmc.operators.expansion import ROUNDING, Basis, Expansion, Product, sorting_sign
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError

MAX_TABLE_ENTRIES = 2**24

Coefficients = dict[Product, complex]


@pytree
class Polynomials:
    """Rows of Σᵣ coefficients[row, r] Π_f features[factors[row, r, f]]. Feature 0 is always 1."""

    coefficients: Any
    factors: Any

    def __call__(self, features: Any) -> Any:
        """From features of shape (features, batch) to values of shape (rows, batch)."""
        gathered = (features[self.factors[..., f]] for f in range(self.factors.shape[-1]))
        terms = self.coefficients[..., None] * functools.reduce(operator.mul, gathered)
        return terms.sum(axis=1)

    @property
    def strengths(self) -> Any:
        """Each row's summed coefficient sizes."""
        return abs(self.coefficients).sum(axis=1)


@pytree
class MatrixElements:
    """⟨s|H|s⟩ and ⟨s|H|s′⟩ for each move s → s′, from NumPy or JAX arrays alike.

    Only the shapes are static, so other couplings reuse a compiled program.
    """

    moves: Moves
    row_entries: Any  # (basis matrices in use, levels): the entry in each row of each
    diagonal_terms: Polynomials
    move_terms: Polynomials
    # For fermions, whether each of those matrices has the sign of the modes below it.
    has_string: tuple[bool, ...] = static(default=())
    boson_stride: int = static(default=0)

    @property
    def entries_per_config(self) -> int:
        guards = sum(guard.sites.size for guard in getattr(self.moves, "guards", ()))
        return max(self.diagonal_terms.factors.size + self.move_terms.factors.size + guards, 1)

    def __call__(self, configs: Any) -> tuple[Any, Any]:
        """The diagonal, of shape (batch,), and the moves' elements, of shape (moves, batch)."""
        return self.diagonal(configs), self.off_diagonal(configs)

    def diagonal(self, configs: Any) -> Any:
        return self.diagonal_rows(configs)[0]

    def diagonal_rows(self, configs: Any) -> Any:
        return self.diagonal_terms(self._features(configs))

    def off_diagonal(self, configs: Any, chosen: Any = slice(None)) -> Any:
        terms = jax.tree.map(lambda table: table[chosen], self.move_terms)
        elements = terms(self._features(configs))
        # Terms that cancel, as XX + YY on parallel spins, must leave an exact zero.
        floor = 10 * ROUNDING * terms.strengths[:, None]
        kept = (abs(elements) > floor) & self.moves.permits(configs, chosen)
        return configs.__array_namespace__().where(kept, elements, 0)

    def _features(self, configs: Any) -> Any:
        entries = configs.__array_namespace__().asarray(self.row_entries)
        features = entries[:, level_index(configs.T, self.moves.levels)]
        if any(self.has_string):
            signs = strings(configs, self.boson_stride).T
            features = features * (1 + (signs - 1) * np.reshape(self.has_string, (-1, 1, 1)))
        return features.reshape(-1, len(configs))

    def neighbours(self, configs: Any) -> tuple[Array, Array]:
        """s, each s′ that it joins to s, and ⟨s|H|s′⟩. Where that is zero, s stands for s′."""
        configs, table = jnp.asarray(configs), jax.tree.map(jnp.asarray, self)
        diagonal, elements = table(configs)
        moved = table.moves.changes(configs).apply(configs[:, None])
        moved = jnp.where((elements.T != 0)[..., None], moved, configs[:, None])
        return jnp.hstack([configs[:, None], moved]), jnp.vstack([diagonal, elements]).T


def rows_by_move(expansion: Expansion) -> dict[Product, Coefficients]:
    """Group the products of an expansion by the move that each one makes."""
    shifts = expansion.basis.shifts.tolist()
    rows: dict[Product, Coefficients] = defaultdict(dict)
    for product, coefficient in expansion.coefficients.items():
        rows[tuple((site, shifts[b]) for site, b in product if shifts[b])][product] = coefficient
    return rows


def tabulate(
    expansion: Expansion, space: SpinSpace, conserves_sz: bool, traceless: bool = False
) -> MatrixElements:
    rows = rows_by_move(expansion)
    diagonal = rows.pop((), {})
    if traceless:
        diagonal.pop((), None)
    exchanges_only = conserves_sz and bool(rows) and all(len(move) == 2 for move in rows)
    moves = move_table(list(rows), space.levels, antiparallel=exchanges_only)
    moving = list(rows.values())
    return tabulated_rows(space.guarded(moves), [diagonal], moving, expansion.basis, space.n_sites)


def tabulated_rows(
    moves: Moves,
    diagonal: list[Coefficients],
    moving: list[Coefficients],
    basis: Basis,
    n_sites: int,
) -> MatrixElements:
    used = sorted({0} | {b for row in diagonal + moving for product in row for _, b in product})
    first_feature = {b: position * n_sites for position, b in enumerate(used)}

    def polynomials(rows: list[Coefficients]) -> Polynomials:
        degree = max((len(product) for row in rows for product in row), default=0)
        shape = (len(rows), max(map(len, rows), default=0), max(degree, 1))
        if np.prod(shape) > MAX_TABLE_ENTRIES:
            raise InputError(
                f"The operator needs a table of {np.prod(shape):,} entries, past the limit of "
                f"{MAX_TABLE_ENTRIES:,}. Use fewer terms, or none that spans {degree} sites."
            )
        coefficients, factors = np.zeros(shape[:2], complex), np.zeros(shape, np.int32)
        for m, row in enumerate(rows):
            for r, (product, coefficient) in enumerate(row.items()):
                # The strings are read off the configuration on the left, and so in reverse.
                coefficients[m, r] = coefficient * sorting_sign(basis.anticommuting(product)[::-1])
                factors[m, r, : len(product)] = [first_feature[b] + site for site, b in product]
        return Polynomials(coefficients if coefficients.imag.any() else coefficients.real, factors)

    entries = basis.matrices[used].sum(axis=2)
    has_string = tuple(map(bool, basis.shifts[used])) if basis.is_fermionic else ()
    tables = polynomials(diagonal), polynomials(moving)
    return MatrixElements(moves, entries, *tables, has_string, basis.boson_stride)
