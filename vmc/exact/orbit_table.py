"""H between the orbits of its symmetries, for more spins ½ than a list of all states would fit.

A configuration is an integer, with a bit for each spin up. The smallest of an orbit stands for it.
"""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from samplers.mcmc.moves import CONFIG_DTYPE
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support import activity
from vmc.symmetry.groups import Group

MOST_SPINS = 32
HALF = MOST_SPINS // 2
CODES_AT_ONCE, IMAGES_AT_ONCE = 2**20, 2**16
ROWS_PER_BLOCK = 2**12


class Block(NamedTuple):
    """Some rows of H − E∞. The arrays of moves have the axes (orbit, move).

    targets: the orbit that each move leads to. elements: of the group, which take it to the first
        configuration of that. amounts: the matrix elements, by their place among the `values`.
    """

    diagonal: np.ndarray
    targets: np.ndarray
    elements: np.ndarray
    amounts: np.ndarray
    values: np.ndarray


class OrbitTable:
    """firsts: the configuration of each orbit. blocks: they hold `ROWS_PER_BLOCK` rows each.

    fixing: for each element of the group, the orbits whose first configuration it leaves as it is.
    """

    def __init__(
        self, hamiltonian: LatticeHamiltonian, group: Group, pool: ThreadPoolExecutor
    ) -> None:
        self._hamiltonian, self._sites = hamiltonian, hamiltonian.space.n_sites
        self._bits = np.uint32(1) << np.arange(self._sites, dtype=np.uint32)
        self._reversals = np.where(group.flips, self._bits.sum(), 0).astype(np.uint32)
        # The image of each half of a configuration is looked up.
        moved = np.zeros((len(group), MOST_SPINS), np.uint32)
        np.put_along_axis(moved, group.permutations, self._bits, axis=1)
        self._low, self._high = map(_sums_of_bits, (moved[:, :HALF], moved[:, HALF:]))
        activity.doing("listing the orbits of the symmetries")
        self.firsts = np.sort(np.concatenate(list(pool.map(self._firsts_among, self._batches()))))
        self.fixing = [
            np.flatnonzero(self._image(element, self.firsts) == self.firsts)
            for element in range(len(group))
        ]
        activity.doing(f"tabulating H between {len(self.firsts):,} orbits")
        self._by_code = self._low.T.copy(), self._high.T.copy()
        self.blocks = list(pool.map(self._block, range(0, len(self.firsts), ROWS_PER_BLOCK)))

    def _image(self, element: int, codes: np.ndarray) -> np.ndarray:
        low, high = (
            self._low[element].take(codes % 2**HALF),
            self._high[element].take(codes >> HALF),
        )
        return low ^ high ^ self._reversals[element]

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Upper and lower halves, of which every pair is a configuration of the space."""
        low, high = (np.arange(2**k, dtype=np.uint32) for k in _halves(self._sites))
        pairs = [(high, low)]
        if (total_sz := self._hamiltonian.space.total_sz) is not None:
            ups = round(total_sz + self._sites / 2)
            highs, lows = (_ups(each) for each in (high, low))
            pairs = [(high[highs == k], low[lows == ups - k]) for k in range(HALF + 1)]
        for upper, lower in pairs:
            if count := math.ceil(len(upper) * len(lower) / CODES_AT_ONCE):
                yield from ((some, lower) for some in np.array_split(upper, count))

    def _firsts_among(self, halves: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        codes = ((halves[0][:, None] << HALF) | halves[1]).ravel()
        # Elements of all kinds come early, so that few configurations are left for the others.
        for element in np.random.default_rng(0).permutation(len(self._reversals)):
            codes = codes[self._image(element, codes) >= codes]
        return codes

    def _all_images(self, codes: np.ndarray) -> np.ndarray:
        """With no reversal, and with axes (configuration, element)."""
        return self._by_code[0][codes % 2**HALF] ^ self._by_code[1][codes >> HALF]

    @functools.cached_property
    def _flipped(self) -> np.ndarray:
        """The images of the bits that each move flips. A move and a symmetry commute by them."""
        moves = self._hamiltonian.traceless_elements.moves
        masks = (self._bits[moves.sites] * (np.asarray(moves.shifts) != 0)).sum(axis=1)
        return self._all_images(masks.astype(np.uint32))

    def _block(self, start: int) -> Block:
        elements = self._hamiltonian.traceless_elements
        codes = self.firsts[start : start + ROWS_PER_BLOCK]
        padding = 0, ROWS_PER_BLOCK - len(codes)
        configs = np.where(codes[:, None] & self._bits, 1, -1).astype(CONFIG_DTYPE)
        values = np.pad(np.transpose(elements.off_diagonal(configs)), (padding, (0, 0)))
        images = self._all_images(codes) ^ self._reversals
        targets, chosen = np.zeros(values.shape, np.int32), np.zeros(values.shape, np.uint16)
        step = max(IMAGES_AT_ONCE // images.shape[1], 1)
        for move, flipped in enumerate(self._flipped):
            live = np.flatnonzero(values[:, move])
            for rows in (live[k : k + step] for k in range(0, len(live), step)):
                reached = images[rows] ^ flipped
                chosen[rows, move] = best = reached.argmin(axis=1)
                targets[rows, move] = self.firsts.searchsorted(reached[np.arange(len(rows)), best])
        distinct, amounts = np.unique(values, return_inverse=True)
        amounts = amounts.reshape(values.shape).astype(np.min_scalar_type(len(distinct)))
        # A length that many blocks share, so that they share a compiled program.
        distinct = np.resize(distinct, 16 ** math.ceil(math.log(len(distinct) + 1, 16)))
        diagonal = np.pad(elements.diagonal(configs).real, padding)
        return Block(diagonal, targets, chosen, amounts, distinct)


def _halves(sites: int) -> tuple[int, int]:
    return min(sites, HALF), max(sites - HALF, 0)


def _ups(codes: np.ndarray) -> np.ndarray:
    return (codes[:, None] >> np.arange(HALF, dtype=np.uint32) & 1).sum(axis=1)


def _sums_of_bits(bits: np.ndarray) -> np.ndarray:
    """For each row, and each set of its entries, their sum."""
    sums = np.zeros((len(bits), 1), np.uint32)
    for bit in bits.T:
        sums = np.hstack([sums, sums | bit[:, None]])
    return sums
