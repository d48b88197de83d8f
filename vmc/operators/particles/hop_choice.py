"""Metropolis moves of particles: they keep each fixed number, and reach the whole space."""

import numpy as np

from samplers.mcmc.hops import Hops, hop_table
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.move_choice import MoveRow, connected_bonds
from vmc.spaces.particles import DOWN, UP, ParticleSpace


def hops_for(space: ParticleSpace, elements: MatrixElements) -> Hops:
    """Hops along the bonds of H and, for electrons, exchanges of two spins.

    Where a number is not fixed there are also spin flips, or the entry and exit of particles.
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
    rows += [tuple((mode, -shift) for mode, shift in row) for row in rows]
    if not space.double_occupancy:
        rows = list(map(_onto_empty_sites, rows))
    return hop_table(rows or [((0, 0),)], space.levels)


def _spin_flip(site: int, spin: int) -> MoveRow:
    return (2 * site + spin, -1), (2 * site + 1 - spin, 1)


def _onto_empty_sites(row: MoveRow) -> MoveRow:
    partners = {mode ^ 1 for mode, shift in row if shift > 0} - {mode for mode, _ in row}
    return row + tuple((mode, 0) for mode in sorted(partners))
