"""The tables from which (Oψ)(x) and ([H, O]ψ)(x) follow, for every operator O = D·G of a basis.

A term h of H that touches neither D nor G drops out of the commutator. Each of the others makes a
*pair* with G, and both orders of the two lead to the same configuration. The matrix elements of the
second step are those of the first table, read at the levels that the first step leaves.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from samplers.mcmc.moves import Moves, move_table
from samplers.support.pytree import pytree, static
from vmc.operators.matrix_elements import MatrixElements, Polynomials, rows_by_move
from vmc.spaces.spins import SpinSpace
from vmc.spectra.basis import Basis, Excitation
from vmc.spectra.words import Row, tabulated

# The chance that a sample stays where it is, if ψ itself lies in the sector.
STAYING = 0.6


class Products(NamedTuple):
    """The operators whose D has one number of factors. All arrays begin (translation, operator).

    generators: the row of G. factors: the modes of D.
    pairs: those of G with each move of H that changes D, padded with −1.
    moved: the factors of D after each such move, as places in the table of shifted values.
    """

    generators: Any
    factors: Any
    pairs: Any
    moved: Any


@pytree
class ExcitationTable:
    """first_steps: the rows of the generators, and then those of H.

    of_generator, of_h: the two rows of each pair. generator_after, h_after: their second steps.
    moves: every distinct move of a generator or a pair. generator_moves, pair_moves: which that is.
    bridges: the generators' moves, backwards. chances: that a sample takes each, and then none.
    order: of the operators, once all `products` are joined.
    """

    first_steps: MatrixElements
    of_generator: Any
    of_h: Any
    generator_after: MatrixElements
    h_after: MatrixElements
    moves: Moves
    generator_moves: Any
    pair_moves: Any
    bridges: Moves
    chances: Any
    products: list[Products]
    order: Any
    charge_weights: Any
    # A factor of D is (the entry of a configuration − centre) / spread.
    centre: float
    spread: float
    largest_shift: int = static()

    @property
    def entries(self) -> int:
        """How many numbers are read for one sample."""
        steps = self.first_steps, self.generator_after, self.h_after
        return sum(x.entries_per_config for x in steps) + sum(x.moved.size for x in self.products)


def excitation_table(
    basis: Basis, excitations: list[Excitation], centre: float, spread: float
) -> ExcitationTable:
    hamiltonian, space = basis.hamiltonian, basis.hamiltonian.space
    rows, rows_of = list[Row](), dict[int, np.ndarray]()
    for number in sorted({each.generator for each in excitations}):
        own = basis.generators[number].rows
        rows_of[number] = len(rows) + np.resize(np.arange(len(own)), basis.translations.count)
        rows += own
    count, of_h = len(rows), rows_by_move(hamiltonian.expansion)
    rows += [((), {product: share}) for product, share in of_h.pop((), {}).items()]
    first_steps = tabulated([*rows, *of_h.items()], space, hamiltonian.expansion)
    moves = first_steps.moves
    changed, read = _changed_and_read(first_steps, space.n_sites)
    touching = (changed[:count] @ read[count:].T + read[:count] @ changed[count:].T).nonzero()

    def key(generator: np.ndarray, h: np.ndarray) -> np.ndarray:
        return np.where(h < 0, -1, generator.astype(np.int64) * len(moves) + count + h)

    largest = int(abs(moves.shifts).max()) or 1
    order = np.argsort([len(each.factors) for each in excitations], kind="stable")
    groups = []
    for degree in sorted({len(each.factors) for each in excitations}):
        chosen = [each for each in excitations if len(each.factors) == degree]
        generators = np.transpose([rows_of[each.generator] for each in chosen])
        modes = np.array([each.factors for each in chosen], int).reshape(len(chosen), degree)
        factors = basis.translations.modes[:, modes]
        h = _changing(factors, changed[count:])
        shifts = _shifts_at(moves, count + h, factors[:, :, None])
        moved = (shifts + largest) * space.n_sites + factors[:, :, None]
        groups.append(Products(generators, factors, key(generators[..., None], h), moved))
    keys = np.unique(np.concatenate([key(*touching), *(x.pairs.ravel() for x in groups)]))
    keys = keys[keys >= 0] if keys.max(initial=-1) >= 0 else np.zeros(1, int)
    groups = [
        x._replace(pairs=np.where(x.pairs < 0, -1, np.searchsorted(keys, x.pairs))) for x in groups
    ]
    g, h = np.divmod(keys, len(moves))

    both = joined(moves.sites[g], moves.shifts[g], moves.sites[h], moves.shifts[h], space.levels)
    alone = (np.pad(x[:count], ((0, 0), (0, x.shape[1]))) for x in (moves.sites, moves.shifts))
    sites, shifts = map(np.vstack, zip(alone, both, strict=True))
    distinct, which = _distinct(sites, shifts, space)
    backwards = [tuple((i, -shift) for i, shift in move) or ((0, 0),) for move, _ in rows[:count]]
    is_moving = moves.shifts[:count].any(axis=1)
    staying = 1 if not is_moving.any() else STAYING * basis.channel.is_neutral
    return ExcitationTable(
        first_steps,
        g,
        h,
        _after(first_steps, g, h, largest, space),
        _after(first_steps, h, g, largest, space),
        distinct,
        which[:count],
        which[count:],
        space.guarded(move_table(backwards, space.levels, antiparallel=False)),
        np.append((1 - staying) * is_moving / max(int(is_moving.sum()), 1), staying),
        [Products(*(array.astype(np.int32) for array in each)) for each in groups],
        np.argsort(order),
        space.charge_weights,
        centre,
        spread,
        largest,
    )


def joined(sites: Any, shifts: Any, other_sites: Any, other_shifts: Any, levels: int) -> tuple:
    """Two moves as one, with each site shifted in one place alone. In NumPy or JAX."""
    xp = sites.__array_namespace__()
    is_shared = (sites[..., None] == other_sites[..., None, :]) & (shifts != 0)[..., None]
    shifts = shifts + (is_shared * other_shifts[..., None, :]).sum(axis=-1, dtype=shifts.dtype)
    other_shifts = other_shifts * ~is_shared.any(axis=-2)
    other_sites = xp.broadcast_to(other_sites, other_shifts.shape)
    shifts = xp.concatenate([shifts, other_shifts], axis=-1)
    return xp.concatenate([sites, other_sites], axis=-1), shifts % 2 if levels == 2 else shifts


def _distinct(sites: np.ndarray, shifts: np.ndarray, space: SpinSpace) -> tuple[Moves, np.ndarray]:
    """The distinct moves, as narrow as can be, and the place of each given one among them."""
    order = np.argsort(np.where(shifts != 0, sites, space.n_sites))
    order = order[:, : max((shifts != 0).sum(axis=1).max(), 1)]
    shifts = np.take_along_axis(shifts, order, axis=1)
    sites = np.take_along_axis(sites, order, axis=1) * (shifts != 0)
    rows, which = np.unique(np.hstack([sites, shifts]), axis=0, return_inverse=True)
    halves: list[Any] = np.split(rows.astype(np.int32), 2, axis=1)
    pairs = ((np.diff(halves[0] // 2, prepend=-1) != 0) & (halves[1] != 0)).sum(axis=1).max()
    moves = Moves(halves[0], halves[1], space.levels, pairs=int(pairs))
    return space.guarded(moves), which.ravel()


def _incidence(sites: Any, counts: Any, size: int) -> sparse.csr_array:
    """With a row for each entry of the first axis."""
    owners = np.nonzero(counts)[0]
    return sparse.csr_array((np.ones(len(owners)), (owners, sites[counts])), (len(sites), size))


def _changed_and_read(elements: MatrixElements, size: int) -> tuple[sparse.csr_array, ...]:
    """For each row, the modes that it changes, and those on which its matrix element depends."""
    moves, factors = elements.moves, elements.move_terms.factors
    changed = _incidence(moves.sites, moves.shifts != 0, size)
    read = changed + _incidence(factors % size, factors >= size, size)
    is_moving = moves.shifts.any(axis=1)[:, None, None, None]
    for guard in getattr(moves, "guards", ()):
        read += _incidence(guard.sites, (np.ptp(guard.factors, axis=-1) > 0) & is_moving, size)
    return changed, read


def _changing(factors: np.ndarray, changed: sparse.csr_array) -> np.ndarray:
    """The rows that change any of each set of modes, padded with −1."""
    flat = factors.reshape(np.prod(factors.shape[:-1]), -1)
    found = _incidence(flat, np.ones(flat.shape, bool), changed.shape[1]) @ changed.T
    counts = np.diff(found.indptr)
    rows = np.full((len(flat), counts.max()), -1)
    rows[np.arange(counts.max()) < counts[:, None]] = found.indices
    return rows.reshape(*factors.shape[:-1], -1)


def _shifts_at(moves: Moves, rows: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """By how much each row's move shifts the modes that are listed for it along the last axis."""
    each = zip(moves.sites.T, moves.shifts.T, strict=True)
    return np.sum([(x[rows, None] == modes) * step[rows, None] for x, step in each], axis=0)


def _after(
    elements: MatrixElements, second: np.ndarray, first: np.ndarray, largest: int, space: SpinSpace
) -> MatrixElements:
    """The elements of some rows after the moves of others, as functions of the start of both.

    They know no constraints, which the first step and the ratio at the end see to.
    """
    moves, terms, size = elements.moves, elements.move_terms, space.n_sites
    shape, factors = terms.factors[second].shape, terms.factors[second].reshape(len(second), -1)
    coefficients, (matrices, modes) = terms.coefficients[second], np.divmod(factors, size)
    if any(elements.has_string):  # Each fermion that the first step moves below a mode is a sign.
        is_below = (moves.sites[first, None] < modes[..., None]) & (moves.shifts[first, None] != 0)
        passed = is_below.sum(axis=-1) * np.array(elements.has_string)[matrices]
        coefficients = coefficients * (-1) ** passed.reshape(shape).sum(axis=-1)
    steps, entries = range(-largest, largest + 1), elements.row_entries
    factors = factors + (_shifts_at(moves, first, modes) + largest) * len(entries) * size
    return dataclasses.replace(
        elements,
        moves=Moves(moves.sites[second], moves.shifts[second], moves.levels),
        row_entries=np.vstack([np.roll(entries, -step, axis=1) for step in steps]),
        move_terms=Polynomials(coefficients, factors.reshape(shape).astype(np.int32)),
        has_string=elements.has_string * len(steps),
    )
