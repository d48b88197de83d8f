"""Minimum-image distances on a torus of any shape."""

import functools
import itertools
from collections.abc import Iterator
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
    distances = shortest_lengths(direct, crystal.wraps)
    forward, backward = np.zeros((2, len(direct)), np.int8)
    for image, is_shortest in shortest_images(direct, crystal.wraps):
        forward += is_shortest & points_forward(image)
        backward += is_shortest & ~points_forward(image)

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


def _images(direct: np.ndarray, periods: np.ndarray) -> Iterator[np.ndarray]:
    """The images of each vector, among which are all of its shortest."""
    periods = _reduced(periods)
    centred = direct - np.round(direct @ np.linalg.pinv(periods)) @ periods
    for laps in itertools.product(range(-2, 3), repeat=len(periods)):
        yield centred + np.array(laps) @ periods


def shortest_lengths(direct: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """The length of the shortest image of each vector."""
    lengths = (np.linalg.norm(image, axis=1) for image in _images(direct, periods))
    return functools.reduce(np.minimum, lengths)


def shortest_images(
    direct: np.ndarray, periods: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In turn an image of each vector, and whether it is a shortest. Several may be."""
    longest = shortest_lengths(direct, periods) * (1 + DISTANCE_TOLERANCE) + 1e-12
    for image in _images(direct, periods):
        yield image, np.linalg.norm(image, axis=1) <= longest


def nearest_steps(
    crystal: Crystal, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From each site to a nearest image of another, and the axes round which there is a tie."""
    direct = crystal.positions[second] - crystal.positions[first]
    steps = np.full(direct.shape, np.nan)
    is_tied = np.zeros((len(direct), len(crystal.periods)), bool)
    for image, is_shortest in shortest_images(direct, crystal.wraps):
        is_first = is_shortest & np.isnan(steps[:, 0])
        steps[is_first] = image[is_first]
        is_tied[is_shortest] |= abs((image - steps)[is_shortest] @ crystal.to_laps) > 0.5
    return steps, is_tied


def shortest_period(periods: np.ndarray) -> float:
    """The distance from a site to its nearest own image."""
    lengths = np.linalg.norm([*_images(np.zeros((1, periods.shape[1])), periods)], axis=-1)
    return float(lengths[lengths > 0].min(initial=np.inf))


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
