"""Parameters on pairs of sites, shared among the pairs that translations carry into each other."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ansatz.networks.encoding import Table


class Sharing(NamedTuple):
    """A matrix as parameters[`numbers`] · `signs`."""

    numbers: Int[np.ndarray, "rows rows"]
    signs: Float[np.ndarray, "rows rows"]

    @property
    def parameter_count(self) -> int:
        return int(self.numbers.max()) + 1

    def fitted(self, matrix: np.ndarray) -> np.ndarray:
        """The parameters whose matrix is nearest to this one."""
        sums = np.zeros(self.parameter_count, matrix.dtype)
        np.add.at(sums, self.numbers, matrix * self.signs)
        return sums / np.maximum(np.bincount(self.numbers.ravel(), abs(self.signs).ravel()), 1)


def site_orbits(translations: Table, sites: int) -> np.ndarray:
    """A number for each site, from 0, which is the same where a translation joins two."""
    return np.unique(np.min(translations or [range(sites)], axis=0), return_inverse=True)[1]


@functools.lru_cache(maxsize=32)
def sharing(
    translations: Table,
    boundary_signs: Table,
    sites: int,
    per_site: int = 1,
    parity: int = 0,
    extra_sites: int = 0,
) -> Sharing:
    """Of the matrices with M[t(i), t(j)] = σₜ(i) σₜ(j) M[i, j], and `per_site` rows for a site.

    parity: 1 if M is symmetric, −1 if it is antisymmetric, and otherwise 0.
    extra_sites: further ones, whose entries are all free.
    """
    moved = np.array(translations or [range(sites)])
    sigma = np.array(boundary_signs) if boundary_signs else np.ones_like(moved)
    homeward = moved.argmin(axis=0)  # For each site, the translation to the first of its orbit.
    keys = site_orbits(translations, sites)[:, None] * sites + moved[homeward]
    signs = sigma[homeward, np.arange(sites), None] * sigma[homeward]
    for permutation, own in zip(moved, sigma, strict=True):
        image = np.ix_(permutation, permutation)
        if (keys[image] != keys).any() or (signs[image] != signs * np.outer(own, own)).any():
            raise ValueError(
                "The translations do not form a group in which only the identity keeps a site in "
                "place, or their boundary signs do not fit. Give every shift by whole cells."
            )

    total = sites + extra_sites
    all_keys = sites**2 + np.arange(total**2).reshape(total, total)
    all_keys[:sites, :sites] = keys
    block = np.ones((per_site, per_site), int)
    within = np.tile(np.arange(per_site**2).reshape(block.shape), (total, total))
    keys = np.kron(all_keys, block) * per_site**2 + within
    signs = np.kron(np.pad(signs, (0, extra_sites), constant_values=1), block)
    if parity:
        mirrored = parity * signs.T
        vanishes = (keys == keys.T) & (signs != mirrored)
        signs = np.where(vanishes, 0, np.where(keys <= keys.T, signs, mirrored))
        keys = np.minimum(keys, keys.T)
    numbers = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
    return Sharing(numbers.astype(np.int32), signs.astype(float))
