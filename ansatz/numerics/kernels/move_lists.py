"""The moves that a change of one site can allow or forbid, for a kernel's chain."""

import numpy as np

from ansatz.numerics.kernels.foreign import outer_kernel


@outer_kernel
def moves_by_site(sites: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` sites: how many moves name it, and then those. Later sites only pad."""
    named, most = np.zeros(count + 1, np.int64), 0
    for move in range(len(sites)):
        for end in range(sites.shape[1]):
            if sites[move, end] < count:
                named[sites[move, end]] += 1
                most = max(most, named[sites[move, end]])
    found = np.zeros((count + 1, most + 1), np.int32)
    for move in range(len(sites)):
        for end in range(sites.shape[1]):
            site = sites[move, end]
            if site < count:
                found[site, 0] += 1
                found[site, found[site, 0]] = move
    return found
