"""The wave vectors that fit a cluster."""

import numpy as np

from vmc.lattices.crystal import Crystal, cells_within


def zone_periods(crystal: Crystal) -> np.ndarray:
    """The reciprocal vectors. With several sites in a cell S(q) does not repeat from one Brillouin
    zone to the next, so they are doubled.
    """
    return 2 * np.pi * _width(crystal) * np.linalg.pinv(crystal.vectors).T


def _width(crystal: Crystal) -> int:
    return 1 if len(crystal.basis) == 1 else 2


def wave_vectors(crystal: Crystal) -> np.ndarray:
    """Cartesian q with exp(iq·T) = 1 for the cluster's periods T, each its shortest image."""
    reciprocal = 2 * np.pi * crystal.to_laps.T
    vectors = cells_within(_width(crystal) * crystal.periods.T) @ reciprocal
    images = vectors[:, None] + crystal.steps[::-1] @ zone_periods(crystal)
    # Of equals, the first is the one furthest along the axes, so (π, π) stands for all corners.
    shortest = np.linalg.norm(images, axis=-1).round(9).argmin(axis=1)
    return images[np.arange(len(images)), shortest].round(12) + 0.0
