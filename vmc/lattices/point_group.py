"""A cluster's rotations and mirrors, as named permutations of its sites."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from vmc.lattices.crystal import DISTANCE_TOLERANCE, Crystal


def point_operations(crystal: Crystal) -> dict[str, np.ndarray]:
    """Where each site goes under each operation that moves any: rotations first, by angle.

    Of the operations that differ by a translation, this is the one that sends site 0 to the lowest
    site it can. On a torus with one site in a cell, that is the operation about site 0.
    """
    found = []
    for matrix in _isometries(crystal):
        permutation = _permutation(crystal, matrix)
        if permutation is not None and (permutation != np.arange(len(permutation))).any():
            found.append((*_name(matrix), permutation))
    return {name: permutation for _, name, permutation in sorted(found, key=lambda f: f[:2])}


def _isometries(crystal: Crystal) -> Iterator[np.ndarray]:
    """The orthogonal maps x → x @ matrix that keep both the grid of cells and the periods."""
    vectors, periodic = crystal.vectors, crystal.periodic
    gram = vectors @ vectors.T
    tolerance = 10 * DISTANCE_TOLERANCE * gram.max()
    points = np.array(list(itertools.product(range(-3, 4), repeat=len(vectors))))
    squares = ((points @ gram) * points).sum(axis=1)
    across = np.eye(vectors.shape[1]) - np.linalg.pinv(vectors) @ vectors
    for rows in itertools.product(*(points[abs(squares - s) < tolerance] for s in np.diag(gram))):
        images = np.array(rows)
        if abs(images @ gram @ images.T - gram).max() > tolerance:
            continue
        wraps = crystal.periods[periodic] @ images @ np.linalg.inv(crystal.periods)
        if np.allclose(wraps, np.round(wraps) * periodic):
            for sign in (1, -1)[: 1 + (len(across) > len(vectors))]:
                yield np.linalg.pinv(vectors) @ images @ vectors + sign * across


def _permutation(crystal: Crystal, matrix: np.ndarray) -> np.ndarray | None:
    positions = crystal.positions
    turned = (positions - positions[0]) @ matrix
    # A few sites rule out nearly every place for site 0.
    few = turned[np.linspace(0, len(turned) - 1, 12).astype(int)]
    for place in positions[(crystal.site_index(positions[:, None] + few) >= 0).all(axis=1)]:
        sites = crystal.site_index(place + turned)
        if (np.sort(sites) == np.arange(len(sites))).all():
            return sites
    return None


def _name(matrix: np.ndarray) -> tuple[tuple[bool, int], str]:
    """A sorting key, and a name with angles in degrees: a turn's, or in a plane a mirror line's."""
    improper = bool(np.linalg.det(matrix) < 0)
    if len(matrix) == 1:
        return (improper, 0), "reflection"
    if len(matrix) == 2:
        angle = round(math.degrees(math.atan2(matrix[0, 1], matrix[0, 0]))) % 360
        return (improper, angle), f"mirror_{angle // 2}" if improper else f"rotation_{angle}"
    turn = -matrix if improper else matrix
    if np.allclose(turn, np.eye(3), atol=1e-3):
        return (improper, 0), "inversion"
    axis = np.linalg.svd(turn - np.eye(3))[2][-1].round(4)
    axis *= np.sign(axis[axis != 0][0])
    sine = axis @ (turn - turn.T)[[1, 2, 0], [2, 0, 1]]
    angle = round(math.degrees(math.atan2(sine, np.trace(turn) - 1))) % 360
    along = "".join(str(round(x)) for x in _whole(axis))
    if improper and angle == 180:
        return (improper, angle), f"mirror_{along}"
    return (improper, angle), f"{'rotoinversion' if improper else 'rotation'}_{angle}_{along}"


def _whole(axis: np.ndarray) -> np.ndarray:
    """The direction in whole numbers, or else in hundredths."""
    scaled = axis / abs(axis[axis != 0]).min()
    return scaled if np.allclose(scaled, scaled.round(), atol=1e-2) else 100 * axis
