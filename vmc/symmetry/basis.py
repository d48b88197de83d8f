"""A space's configurations in order, and its symmetric combinations of them."""

import numpy as np
from scipy import sparse

from samplers.mcmc.moves import level_index
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.groups import Sector


class Basis:
    """Each configuration has a distinct code, Σ level × place value (mod 2⁶⁴)."""

    def __init__(self, space: SpinSpace) -> None:
        self.configs, self._levels = space.all_configs(), space.levels
        if space.levels**space.n_sites < 2**63:
            self.place_values = space.levels ** np.arange(space.n_sites, dtype=np.int64)[::-1]
        else:  # A dilute sector of many sites: random values collide with probability below 10⁻⁵.
            self.place_values = np.random.default_rng(0).integers(2**63, size=(space.n_sites,))
        self.codes = self._encode(self.configs)
        self._order = np.argsort(self.codes, kind="stable").astype(np.int32)
        self._sorted_codes = self.codes[self._order]

    def __len__(self) -> int:
        return len(self.configs)

    def _encode(self, configs: np.ndarray) -> np.ndarray:
        codes = np.zeros(len(configs), np.int64)
        for column, place_value in zip(configs.T, self.place_values, strict=True):
            codes += level_index(column.astype(np.int64), self._levels) * place_value
        return codes

    def index_of_codes(self, codes: np.ndarray) -> np.ndarray:
        return self._order[np.searchsorted(self._sorted_codes, codes)]

    def index(self, configs: np.ndarray) -> np.ndarray:
        return self.index_of_codes(self._encode(configs))

    def orbits(self, sector: Sector) -> tuple[np.ndarray, sparse.csr_array]:
        """The sector's orthonormal states as columns, and the first configuration of each.

        A state lives on one orbit, where ψ(image) = χ ψ(s) fixes every phase or leaves only zero.
        """
        steps = []
        for element, _ in sector.generators:
            images = sector.group.images(element, self.configs)
            character = sector.characters[element]
            if sector.group.particles:
                character = character * np.exp(-1j * sector.group.angles(element, images)).round(15)
            steps.append((self.index(images), np.broadcast_to(character, len(self))))
        first, phases = np.arange(len(self)), np.ones(len(self), complex)
        changed = True
        while changed:
            changed = False
            for image, character in steps:
                lower = np.flatnonzero(first[image] < first)
                first[lower] = first[image[lower]]
                phases[lower] = phases[image[lower]] / character[lower]
                changed |= len(lower) > 0
        allowed = np.ones(len(self), bool)
        for image, character in steps:
            allowed[first[abs(phases[image] - character * phases) > 1e-6]] = False
        rows = np.flatnonzero(allowed[first])
        firsts, columns, sizes = np.unique(first[rows], return_inverse=True, return_counts=True)
        values = np.real_if_close(phases[rows]) / np.sqrt(sizes[columns])
        return firsts, sparse.csr_array((values, (rows, columns)), (len(self), len(firsts)))
