"""Larger cells of a lattice, over whose translations a model shares its parameters.

A cell is a matrix with a row for each of its edges, in units of the lattice's own cell vectors.
"""

import cmath
from typing import Annotated, Any

import numpy as np

from ansatz.networks.encoding import Table
from vmc.lattices.crystal import Crystal, cell_count, cells_within, spanned_by
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.checks import Count, Whole
from vmc.support.errors import InputError

Cell = Annotated[
    list[Count] | Count | list[list[Whole]],
    "the lattice's cells along each axis, such as [2, 2], or tilted edges, such as "
    "[[2, -1], [1, 1]]",
]
Antiperiodic = Annotated[list[bool] | bool, "true or false, or one of them for each axis"]

MOST_SITES_IN_A_DOUBLED_CELL = 32


def edges_of(crystal: Crystal, cell: Any) -> np.ndarray:
    """The cell as a matrix. Along an open axis it spans the whole cluster."""
    axes = len(crystal.periods)
    try:
        edges = np.array(cell) if np.ndim(cell) == 2 else np.diag(np.broadcast_to(cell, axes))
        edges = np.where(crystal.periodic[:, None], edges, crystal.periods)
        repeats = crystal.periods @ np.linalg.inv(edges)
    except (ValueError, np.linalg.LinAlgError):
        repeats = edges = np.full((axes, axes), np.nan)
    stays_inside = not edges[np.ix_(crystal.periodic, ~crystal.periodic)].any()
    is_whole = np.allclose(repeats, repeats.round()) and np.linalg.det(repeats.round())
    if not (is_whole and stays_inside):
        raise InputError(
            f"cell = {cell} does not tile the lattice, whose extent is {as_key(crystal.periods)}. "
            "Give a divisor of the extent for each axis."
        )
    return edges


def as_key(edges: np.ndarray) -> list[Any]:
    """A cell as a config writes it."""
    is_upright = (edges == np.diag(abs(np.diag(edges)))).all()
    return (np.diag(edges) if is_upright else edges).tolist()


def as_table(array: np.ndarray) -> Table:
    """A matrix as a network's field holds it, so that it can be hashed."""
    return tuple(map(tuple, array.tolist()))


def _shifts(crystal: Crystal, cell: Any) -> np.ndarray:
    edges = edges_of(crystal, cell)
    return cells_within((crystal.periods @ np.linalg.inv(edges)).round().astype(int)) @ edges


def translations(crystal: Crystal | None, cell: Any) -> np.ndarray:
    """Where each site goes under each shift by whole cells. With no cell there are none."""
    if cell is None:
        return np.zeros(0, int)
    if crystal is None:
        raise InputError("cell needs a lattice of unit cells, and there are only sites. Remove it.")
    return np.array([crystal.translation(shift) for shift in _shifts(crystal, cell)])


def boundary_signs(crystal: Crystal | None, cell: Any, antiperiodic: Any) -> np.ndarray:
    """For each of `translations`, −1 at the sites that it carries across an antiperiodic edge."""
    if not np.any(antiperiodic):
        return np.zeros(0, int)
    if not crystal or cell is None or np.shape(antiperiodic) not in ((), crystal.periodic.shape):
        raise InputError(
            f"antiperiodic = {antiperiodic} does not fit the lattice. Give one value for each axis "
            "of a lattice of unit cells."
        )
    moved = crystal.cells + _shifts(crystal, cell)[:, None]
    laps = (moved - crystal.cells[crystal.cell_index(moved)]) @ np.linalg.inv(crystal.periods)
    crossings = (laps.round().astype(int) * antiperiodic).sum(axis=-1)
    return np.repeat(1 - 2 * (crossings % 2), len(crystal.basis), axis=1)


def keeping(crystal: Crystal, cell: Any, pattern: np.ndarray, tolerance: float) -> np.ndarray:
    """The edges of the smallest multiple of a cell over which values on the sites repeat."""
    shifts = _shifts(crystal, cell)
    changes = np.array([abs(pattern[crystal.translation(s)] - pattern).max() for s in shifts])
    return spanned_by(crystal, shifts[changes <= tolerance])


def copies_of(crystal: Crystal | None, cell: Any) -> int:
    """How many times a cell fits into the cluster. None stands for the whole of that."""
    if cell is None or crystal is None:
        return 1
    return len(crystal.cells) // cell_count(edges_of(crystal, cell))


def own_cell(hamiltonian: LatticeHamiltonian) -> Any:
    """The smallest cell over which the Hamiltonian repeats, or None if it has no translations."""
    return None if hamiltonian.repeat is None else as_key(hamiltonian.repeat)


def doubled_cell(hamiltonian: LatticeHamiltonian) -> list[Any] | None:
    """That cell doubled along each axis, to hold a flux of π or a Néel order, if it is small.

    An odd extent cannot be doubled. With no other, only the whole cluster holds those: None.
    """
    crystal, cell = hamiltonian.crystal, own_cell(hamiltonian)
    if not (crystal and cell):
        return None
    doubled = spanned_by(crystal, 2 * edges_of(crystal, cell))
    if as_key(doubled) == cell:
        return None
    is_small = cell_count(doubled) * len(crystal.basis) <= MOST_SITES_IN_A_DOUBLED_CELL
    return as_key(doubled) if is_small else cell


def larger(crystal: Crystal | None, cell: Any) -> list[list[Any]]:
    """The whole cluster, and this cell doubled or stretched along an axis, the largest first."""
    if crystal is None or cell is None:
        return []
    edges = edges_of(crystal, cell)
    stretches = [1 + (n - 1) * row for n in (2, 3, 5) for row in np.eye(len(edges), dtype=int)]
    shifts = [crystal.periods, 2 * edges, *(each[:, None] * edges for each in stretches)]
    found = sorted((spanned_by(crystal, each) for each in shifts), key=lambda x: -cell_count(x))
    return [as_key(each) for each in found if cell_count(each) > cell_count(edges)]


def pair_cells(hamiltonian: LatticeHamiltonian) -> list[list[Any] | None]:
    """The cells that a default pair state may have, the largest first. None is the whole cluster.

    Only an odd torus has a choice: between its fluxes, and shared parameters.
    """
    doubled, own = doubled_cell(hamiltonian), own_cell(hamiltonian)
    return [None, own] if own and not doubled else [doubled]


def is_uniform(hamiltonian: LatticeHamiltonian) -> bool:
    """Whether every cell has the same terms, save those that an open edge cuts off."""
    if not (crystal := hamiltonian.crystal):
        return False
    coefficients = hamiltonian.expansion.coefficients
    for step in (*crystal.vectors, *-crystal.vectors):
        moved = crystal.site_index(crystal.positions + step).tolist()
        for product, coefficient in coefficients.items():
            image = tuple(sorted((moved[site], matrix) for site, matrix in product))
            is_inside = all(site >= 0 for site, _ in image)
            if is_inside and not cmath.isclose(coefficients.get(image, 0), coefficient):
                return False
    return True
