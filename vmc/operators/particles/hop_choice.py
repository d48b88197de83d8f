"""Metropolis moves of particles: they keep each fixed number, and reach the whole space."""

import numpy as np

from samplers.mcmc.hops import hop_table
from samplers.mcmc.moves import Moves, move_table
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.move_choice import EXAMPLE_STRIDE, MoveRow, connected_bonds
from vmc.operators.reach import MOST_EXAMPLES, check_reach
from vmc.spaces.particles import DOWN, UP, ParticleSpace


def hops_for(
    space: ParticleSpace, elements: MatrixElements, sums: list[np.ndarray], are_all_sums: bool
) -> Moves:
    """Hops along the bonds of H and, for electrons, exchanges of two spins.

    Where a number is not fixed there are also spin flips, or the entry and exit of particles.

    sums: the weights of each sum of occupations that a constraint fixes.
    are_all_sums: whether no constraint is of another kind. Then no proposal needs a check.
    """
    width = space.modes_per_site
    bonds = np.array(connected_bonds(space, elements)) // width
    pairs = [(i, j) for i, j in np.unique(np.sort(bonds), axis=0).tolist() if i != j]
    rows: list[MoveRow] = [
        ((width * i + spin, -1), (width * j + spin, 1)) for i, j in pairs for spin in range(width)
    ]
    if width == 2 and space.numbers:
        rows += [_spin_flip(i, UP) + _spin_flip(j, DOWN) for i, j in pairs]
    if width == 2 and len(space.numbers) < 2:
        rows += [_spin_flip(site, UP) for site in range(space.lattice_sites)]
    if not space.numbers:
        rows += [((mode, 1),) for mode in range(space.n_sites)]
    if space.is_fermionic and not space.numbers:  # A state of one parity admits only pairs.
        sites = pairs + [(site, site) for site in range(space.lattice_sites)] * (width - 1)
        rows += [((width * i, 1), (width * j + width - 1, 1)) for i, j in sites]
    if space.conditions:  # A constraint may leave only moves of several particles at once.
        rows += _ways_to_make(elements, space)
    rows += [tuple((mode, -shift) for mode, shift in row) for row in rows]
    if space.conditions:
        weights = np.array([*sums, *space.charge_weights]).reshape(-1, space.n_sites)
        rows = list(dict.fromkeys(tuple(sorted(row)) for row in rows))
        rows = [row for row in rows if np.allclose(sum(k * weights[:, i] for i, k in row), 0)]
    if not are_all_sums:
        moves = space.guarded(move_table(rows or [((0, 0),)], space.levels, False), keeps_sz=False)
        check_reach(space.as_spins, [moves])
        return moves
    if not space.double_occupancy:
        rows = list(map(_onto_empty_sites, rows))
    hops = hop_table(rows or [((0, 0),)], space.levels)
    if space.conditions:
        check_reach(space.as_spins, [hops])
    return hops


def _ways_to_make(elements: MatrixElements, space: ParticleSpace) -> list[MoveRow]:
    """H's own moves, in each direction that they take from some examples of the space."""
    moves, examples = elements.moves, space.as_spins.examples()[::EXAMPLE_STRIDE][:MOST_EXAMPLES]
    numbers, rows = np.nonzero(elements.off_diagonal(examples))
    sites, old = moves.sites[numbers], examples[rows[:, None], moves.sites[numbers]]
    steps = (moves.shifted(old, moves.shifts[numbers]) - old) // 2
    ways = np.unique(np.stack([sites, steps], axis=-1), axis=0).tolist()
    return [tuple((site, step) for site, step in way if step) for way in ways]


def _spin_flip(site: int, spin: int) -> MoveRow:
    return (2 * site + spin, -1), (2 * site + 1 - spin, 1)


def _onto_empty_sites(row: MoveRow) -> MoveRow:
    partners = {mode ^ 1 for mode, shift in row if shift > 0} - {mode for mode, _ in row}
    return row + tuple((mode, 0) for mode in sorted(partners))
