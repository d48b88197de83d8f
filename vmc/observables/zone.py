"""The wave vectors that fit a cluster."""

import numpy as np

from vmc.crystal import Crystal, cells_within


def wave_vectors(crystal: Crystal) -> np.ndarray:
    """Cartesian q with exp(iq·T) = 1 for the cluster's periods T, the shortest of their kind.

    They fill the first Brillouin zone. With several sites in a cell S(q) does not repeat from one
    zone to the next, so they fill one twice as wide.
    """
    periods = crystal.periods * (1 if len(crystal.basis) == 1 else 2)
    reciprocal = 2 * np.pi * np.linalg.pinv(crystal.periods @ crystal.vectors).T
    images = (cells_within(periods.T)[:, None] + crystal.steps[::-1] @ periods.T) @ reciprocal
    # Of equals, the first is the one furthest along the axes, so (π, π) stands for all corners.
    shortest = np.linalg.norm(images, axis=-1).round(9).argmin(axis=1)
    return images[np.arange(len(images)), shortest].round(12) + 0.0
