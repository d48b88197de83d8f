"""The sites that a backflow or a local network sees around each site."""

import numpy as np

from ansatz.networks.determinants.backflow import Stencil
from ansatz.networks.sharing import site_orbits
from vmc.families import cells
from vmc.families.cells import as_table
from vmc.lattices.crystal import DISTANCE_TOLERANCE
from vmc.lattices.joinings import joinings_at
from vmc.lattices.lattice import Lattice
from vmc.operators.move_choice import connected_bonds
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian


def stencil_for(hamiltonian: ParticleHamiltonian, reach: int) -> Stencil:
    """The first `reach` distance shells. Sites share their weights where the lattice has cells."""
    lattice, sites = hamiltonian.lattice, hamiltonian.n_sites
    if lattice and lattice.crystal:
        (neighbours, twists), kinds = steps_by_cell(lattice, reach), len(lattice.crystal.basis)
    else:
        neighbours, kinds = _by_site(distance_ranks(hamiltonian) <= reach), sites
        twists = np.zeros(neighbours.shape)
    translations = cells.translations(hamiltonian.site_crystal, cells.own_cell(hamiltonian))
    classes = site_orbits(as_table(translations), sites)
    return Stencil(as_table(neighbours), as_table(twists), kinds, tuple(classes.tolist()))


def steps_by_cell(lattice: Lattice, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """The same steps from every cell, nearest first, and the twist that each crosses.

    Vacancies count as sites.
    """
    assert lattice.whole
    crystal, sites = lattice.whole.crystal, len(lattice.whole.numbers)
    members, home = len(crystal.basis), (0,) * len(crystal.periods)
    joinings = [(member, (*home, member), 0 * crystal.basis[0]) for member in range(members)]
    joinings += [x for d in lattice.shell_distances[:reach] for x in joinings_at(crystal, d)]
    columns: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(members)]
    for member, (*step, other), vector in joinings:
        cell = crystal.cell_index(crystal.cells + step)
        reached = np.where(cell < 0, sites, cell * members + other)
        # On a short periodic axis, two steps may lead to the same site.
        if (cell >= 0).any() and not any((reached == seen).all() for seen, _ in columns[member]):
            starts = np.arange(member, sites, members)
            phases = lattice.boundary_phases(starts, reached % sites, vector)
            columns[member].append((reached, np.angle(phases) * (cell >= 0)))
    neighbours = np.full((sites, max(map(len, columns))), sites)
    twists = np.zeros(neighbours.shape)
    for member, own in enumerate(columns):
        for slot, (reached, angles) in enumerate(own):
            neighbours[member::members, slot], twists[member::members, slot] = reached, angles
    return neighbours, twists


def distance_ranks(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """The shell in which each site lies from each other. With no distances, H's bonds are one."""
    lattice, sites = hamiltonian.lattice, hamiltonian.n_sites
    if lattice and len(lattice.shell_distances):
        pairs, distances = lattice.pairs()
        shells = 1 + np.searchsorted(lattice.shell_distances, distances * (1 - DISTANCE_TOLERANCE))
    else:
        bonds = connected_bonds(hamiltonian.space, hamiltonian.elements)
        pairs, shells = np.array(bonds) // (hamiltonian.space.n_sites // sites), np.ones(len(bonds))
    ranks = np.full((sites, sites), np.inf)
    ranks[pairs[:, 0], pairs[:, 1]] = ranks[pairs[:, 1], pairs[:, 0]] = shells
    return ranks


def _by_site(is_near: np.ndarray) -> np.ndarray:
    rows = [
        [i, *(j for j in np.flatnonzero(row).tolist() if j != i)] for i, row in enumerate(is_near)
    ]
    width = max(map(len, rows))
    return np.array([row + [len(rows)] * (width - len(row)) for row in rows])
