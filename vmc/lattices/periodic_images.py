"""Minimum-image distances on a torus of any shape."""

import itertools
from typing import NamedTuple

import numpy as np

from vmc.lattices.crystal import DISTANCE_TOLERANCE, Crystal


class Pairs(NamedTuple):
    """Each pair of sites once.

    repeats: how many further images lie at the same distance, along the pair's direction and
    against it.
    """

    sites: np.ndarray
    distances: np.ndarray
    repeats: np.ndarray


def nearest_images(crystal: Crystal) -> Pairs:
    """The pairs of a cluster's sites."""
    basis, positions = crystal.basis, crystal.positions
    cells = (crystal.cells - crystal.cells.min(axis=0)).repeat(len(basis), axis=0)
    members = np.tile(np.arange(len(basis)), len(crystal.cells))

    # Pairs related by a translation share their geometry, so work out one of each kind.
    i, j = np.triu_indices(len(positions), 1)
    cell_codes = np.ravel_multi_index(cells.T, 2 * cells.max(axis=0) + 2)
    kinds = ((cell_codes[j] - cell_codes[i]) * len(basis) + members[i]) * len(basis) + members[j]
    _, example, kind = np.unique(kinds, return_index=True, return_inverse=True)
    direct = positions[j[example]] - positions[i[example]]
    periods = (crystal.periods @ crystal.vectors)[crystal.periodic]
    distances, forward, backward = _closest(direct, periods)

    # A pair joined both ways keeps the direction that does not cross the boundary.
    turned = (forward == 0) | ((backward > 0) & ~points_forward(direct))
    repeats = np.where(turned, (backward - 1, forward), (forward - 1, backward)).T
    sites = np.where(turned[kind], (j, i), (i, j)).T
    return Pairs(sites, distances[kind], repeats[kind])


class Jumps(NamedTuple):
    """From one site to the nearest image of another: in cells, in periods crossed, and in space."""

    cells: np.ndarray
    laps: np.ndarray
    vectors: np.ndarray


def shortest_jumps(crystal: Crystal, first: np.ndarray, second: np.ndarray) -> Jumps:
    """For sites that are at most one period apart along each axis."""
    (from_cell, from_member), (to_cell, to_member) = (
        np.divmod(sites, len(crystal.basis)) for sites in (first, second)
    )
    laps = crystal.steps * crystal.periodic
    jumps = (crystal.cells[to_cell] - crystal.cells[from_cell])[:, None] + laps @ crystal.periods
    within = crystal.basis[to_member] - crystal.basis[from_member]
    vectors = jumps @ crystal.vectors + within[:, None]
    nearest = np.arange(len(jumps)), np.linalg.norm(vectors, axis=-1).argmin(axis=1)
    return Jumps(jumps[nearest], laps[nearest[1]], vectors[nearest])


def _closest(direct: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The length of the shortest image of each vector, and how many such point each way."""
    periods = _reduced(periods)
    centred = direct - np.round(direct @ np.linalg.pinv(periods)) @ periods
    shifts = [np.array(n) @ periods for n in itertools.product(range(-2, 3), repeat=len(periods))]
    distances = np.full(len(direct), np.inf)
    for shift in shifts:
        distances = np.minimum(distances, np.linalg.norm(centred + shift, axis=1))
    forward, backward = np.zeros((2, len(direct)), np.int8)
    for shift in shifts:
        image = centred + shift
        shortest = np.linalg.norm(image, axis=1) <= distances * (1 + DISTANCE_TOLERANCE)
        forward += shortest & points_forward(image)
        backward += shortest & ~points_forward(image)
    return distances, forward, backward


def _reduced(periods: np.ndarray) -> np.ndarray:
    """Nearly orthogonal periods of the same torus, for which nearby images are the closest."""
    periods = periods.copy()
    changed = True
    while changed:
        changed = False
        for a, b in itertools.permutations(range(len(periods)), 2):
            overlap = periods[a] @ periods[b] / (periods[b] @ periods[b])
            if abs(overlap) > 0.51:
                periods[a] -= round(overlap) * periods[b]
                changed = True
    return periods


def points_forward(vectors: np.ndarray) -> np.ndarray:
    """Whether the first component that is not zero is positive."""
    nonzero = abs(vectors) > DISTANCE_TOLERANCE * np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors[np.arange(len(vectors)), nonzero.argmax(axis=1)] > 0
