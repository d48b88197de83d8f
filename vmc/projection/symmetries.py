"""The symmetries of H that send configurations to configurations, and what they make alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from samplers.mcmc.moves import level_index
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.group_search import GroupSearch
from vmc.symmetry.named_sector import NamedSector
from vmc.symmetry.quantum_numbers import Symmetry


class Image(NamedTuple):
    """s → sign × s[sites]."""

    sites: np.ndarray
    sign: int


def classes(images: list[np.ndarray], size: int) -> np.ndarray:
    """For each of `size` things, the first that these maps join it to."""
    return _lowest(np.arange(size), lambda x: (x[image] for image in images))


def pair_classes(images: list[np.ndarray], size: int) -> np.ndarray:
    """The same for each pair of them, in either order."""
    places = np.arange(size**2, dtype=np.int32).reshape(size, size)
    return _lowest(np.minimum(places, places.T), lambda x: (x[image][:, image] for image in images))


def _lowest(labels: np.ndarray, moved: Callable[[np.ndarray], Iterator[np.ndarray]]) -> np.ndarray:
    """The labels, numbered from 0, once each is the lowest among its images."""
    while True:
        before = labels.copy()
        for image in moved(labels):
            np.minimum(labels, image, out=labels)
        if (labels == before).all():
            return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)


class Symmetries:
    """layers: lists of `Image`s. Each symmetry is a product of one from each list.

    is_isotropic: whether all rotations of the spins keep H too.
    """

    def __init__(self, hamiltonian: LatticeHamiltonian, named: Symmetry) -> None:
        search = GroupSearch(hamiltonian, NamedSector(named, has_sz=True))
        self.space: SpinSpace = hamiltonian.space
        self.is_isotropic, self.layers = len(search.axes) == 3, []
        order, negates = self.space.spin_reversal
        for _, elements in search.group().layers:
            layer = []
            for g in (g for g in elements if np.isclose(abs(g.spin[2, 2]), 1)):
                sites, flips = self.space.on_modes(g.sites), g.spin[2, 2] < 0
                layer.append(
                    Image(sites[order] if flips else sites, -1 if flips and negates else 1)
                )
            self.layers.append(layer)

    @property
    def images(self) -> list[Image]:
        return [image for layer in self.layers for image in layer[1:]]

    def on_levels(self) -> list[np.ndarray]:
        """Each image as a map of the pairs (site, level), which are numbered site by site."""
        levels, values = self.space.levels, self.space.values
        same, opposite = np.arange(levels), level_index(-values, levels)
        return [
            (levels * sites[:, None] + (same if sign > 0 else opposite)).ravel()
            for sites, sign in self.images
        ]

    def at_random(self, configs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random image of each configuration."""
        for layer in self.layers:
            chosen = rng.integers(len(layer), size=len(configs))
            sites, signs = (np.array(each)[chosen] for each in zip(*layer, strict=True))
            configs = np.take_along_axis(configs, sites, axis=1) * signs[:, None]
        return configs


def is_singlet(hamiltonian: LatticeHamiltonian, angles: np.ndarray) -> bool:
    """Of an isotropic H with no sign problem under these angles, by Lieb and Mattis's argument.

    Its ground state in the sector Sᶻ = 0 is unique and positive. So it overlaps a singlet, and is
    one, if the two sublattices of the sign rule hold equal spins.
    """
    space, moves = hamiltonian.space, hamiltonian.elements.moves
    if space.has_particles or space.fixed_sz != 0:
        return False
    rows, columns = np.nonzero(moves.shifts)
    bonds = moves.sites[rows, 0], moves.sites[rows, columns]
    graph = coo_array((np.ones(len(rows)), bonds), (space.n_sites,) * 2)
    sides = np.exp(1j * (angles - angles[0]))
    is_balanced = abs(sides.imag).max() < 1e-9 and abs(sides.real @ space.values[:, -1]) < 1e-9
    return bool(is_balanced and csgraph.connected_components(graph, directed=False)[0] == 1)
