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
    width, spins = space.modes_per_site, range(1 + space.has_electrons)
    bonds = np.array(connected_bonds(space, elements)) // width
    pairs = [
        (width * i, width * j) for i, j in np.unique(np.sort(bonds), axis=0).tolist() if i != j
    ]
    firsts = range(0, space.n_sites, width)  # A site is named by its first mode.
    rows = [_hop(i, j, spin) for i, j in pairs for spin in spins]
    if space.has_electrons and space.numbers:
        rows += [_spin_flip(i, UP) + _spin_flip(j, DOWN) for i, j in pairs]
    if space.has_electrons and len(space.numbers) < 2:
        rows += [_spin_flip(site, UP) for site in firsts]
    if not space.numbers:
        rows += [((mode, 1),) for mode in range(space.n_sites)]
    if space.is_fermionic and not space.numbers:  # A state of one parity admits only pairs.
        sites = pairs + [(site, site) for site in firsts] * (width - 1)
        rows += [((i, 1), (j + width - 1, 1)) for i, j in sites]
    if space.boson_stride:  # A polaron or a bipolaron moves as one.
        clouds = [(-1,), *((spin, -1) for spin in spins), *[(UP, DOWN)] * space.has_electrons]
        rows += [sum((_hop(i, j, k % width) for k in x), ()) for i, j in pairs for x in clouds]
        rows += [((site + width - 1, 1),) for site in firsts if "bosons" not in space.charges]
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
        partners, _ = space.spin_reversal
        rows = [_onto_empty_sites(row, partners.tolist()) for row in rows]
    hops = hop_table(rows or [((0, 0),)], space.levels, np.array(space.site_levels))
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


def _hop(source: int, target: int, mode: int) -> MoveRow:
    return (source + mode, -1), (target + mode, 1)


def _spin_flip(site: int, spin: int) -> MoveRow:
    return (site + spin, -1), (site + 1 - spin, 1)


def _onto_empty_sites(row: MoveRow, partners: list[int]) -> MoveRow:
    empty = {partners[mode] for mode, shift in row if shift > 0} - {mode for mode, _ in row}
    return row + tuple((mode, 0) for mode in sorted(empty))
