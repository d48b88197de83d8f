"""Each move's matrix element at every state of the sites that it depends on.

A finite list of these proves whether H has a sign problem, where random probes could miss a bond.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samplers.mcmc.moves import Moves
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.signs import choose_signs
from vmc.spaces.spins import SpinSpace

# States times sites, of one move and of all. Listing them takes a few seconds.
MOST_ENTRIES_OF_A_MOVE, MOST_ENTRIES = 2**22, 2**28
# Of an element's size. The angles of a sign rule are good to about this.
PHASE_ROUNDING = 1e-9


class MoveTable(NamedTuple):
    """sites: those that the element depends on. configs: with each state of them, last fastest."""

    sites: np.ndarray
    configs: np.ndarray
    elements: np.ndarray


def _sites_read(elements: MatrixElements, move: int, n_sites: int) -> np.ndarray:
    moves, terms = elements.moves, elements.move_terms
    features = terms.factors[move][terms.coefficients[move] != 0]
    sites = [features[features >= n_sites] % n_sites, moves.sites[move][moves.shifts[move] != 0]]
    for guard in getattr(moves, "guards", ()):
        sites.append(guard.sites[move][np.ptp(guard.factors[move], axis=-1) > 0])
    return np.unique(np.concatenate(sites))


def move_tables(elements: MatrixElements, space: SpinSpace) -> Iterator[MoveTable] | None:
    """One for each move, or None if they would be too large. Call it with NumPy's arrays."""
    read = [_sites_read(elements, move, space.n_sites) for move in range(len(elements.moves))]
    entries = [space.levels ** len(sites) * space.n_sites for sites in read]
    if max(entries) > MOST_ENTRIES_OF_A_MOVE or sum(entries) > MOST_ENTRIES:
        return None

    def table(move: int, sites: np.ndarray) -> MoveTable:
        levels = np.array([*itertools.product(range(space.levels), repeat=len(sites))])
        configs = np.tile(space.values[:, 0], (len(levels), 1))
        configs[:, sites] = space.values[sites, levels]
        return MoveTable(sites, configs, elements.off_diagonal(configs, [move])[0])

    return itertools.starmap(table, enumerate(read))


def proven_sign_rule(hamiltonian: LatticeHamiltonian) -> np.ndarray | None:
    """Angles φ under which every ⟨s|H|s′⟩ exp(iφ·(s′ − s)/2) is real and at most 0, or None.

    The ground state is then exp(iφ·s/2) times a positive function, by Perron and Frobenius.
    """
    signs, space, own = choose_signs(hamiltonian, "auto"), hamiltonian.space, hamiltonian.elements
    if not signs.positive:
        return None
    # A constraint only removes elements.
    moves = Moves(own.moves.sites, own.moves.shifts, own.moves.levels, own.moves.antiparallel)
    if (tables := move_tables(dataclasses.replace(own, moves=moves), space)) is None:
        return None
    angles = np.array(signs.angles or np.zeros(space.n_sites))
    for sites, shifts, table in zip(moves.sites, moves.shifts, tables, strict=True):
        old = table.configs[:, sites]
        turned = table.elements * np.exp(0.5j * (moves.shifted(old, shifts) - old) @ angles[sites])
        if (abs(turned + abs(turned)) > PHASE_ROUNDING * abs(turned)).any():
            return None
    return angles
