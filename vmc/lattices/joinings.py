"""The joinings of sites in the endless lattice, and their copies on a cluster."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vmc.lattices.crystal import DISTANCE_TOLERANCE, Crystal
from vmc.lattices.periodic_images import points_forward, shortest_lengths

# A site of the endless lattice: its cell along each axis, and last its number within the cell.
Node = tuple[int, ...]


class Places(NamedTuple):
    """sites: a row for each place.

    steps: from its first site to its second, if that is known. further_steps: to each after that.
    """

    sites: np.ndarray
    steps: np.ndarray | None = None
    further_steps: np.ndarray | None = None

    def where(self, chosen: np.ndarray) -> "Places":
        return Places(*(None if each is None else each[chosen] for each in self))  # type: ignore[arg-type]

    @property
    def is_folded(self) -> np.ndarray:
        """Whether each place holds a site more than once."""
        return (np.diff(np.sort(self.sites), axis=1) == 0).any(axis=1)


def position(crystal: Crystal, nodes: np.ndarray) -> np.ndarray:
    return nodes[..., :-1] @ crystal.vectors + crystal.basis[nodes[..., -1]]


def home(crystal: Crystal, member: int) -> Node:
    """That site of the first cell."""
    return (0,) * len(crystal.periods) + (member,)


def copies(crystal: Crystal, pattern: Sequence[Node]) -> Places:
    """A pattern of sites in every cell, as far as it fits within the open edges."""
    nodes = np.array(pattern)
    cells = crystal.cell_index(crystal.cells[:, None] + nodes[:, :-1])
    sites = (cells * len(crystal.basis) + nodes[:, -1])[(cells >= 0).all(axis=1)]
    positions = position(crystal, nodes)
    steps = np.tile(positions - positions[0], (len(sites), 1, 1))
    return Places(sites, steps[:, min(1, len(nodes) - 1)], steps[:, 2:])


def _nodes_within(crystal: Crystal, distance: float) -> np.ndarray:
    """At least all that lie so near to a site of the first cell."""
    longest = distance + np.linalg.norm(np.ptp(crystal.basis, axis=0))
    reach = np.ceil(longest * np.linalg.norm(np.linalg.pinv(crystal.vectors), axis=0)).astype(int)
    axes = [np.arange(-n, n + 1) for n in reach] + [np.arange(len(crystal.basis))]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def joinings_at(crystal: Crystal, distance: float) -> list[tuple[int, Node, np.ndarray]]:
    """Each site of the first cell, a site at this distance from it, and the vector between."""
    nodes, found = _nodes_within(crystal, distance), []
    for member, origin in enumerate(crystal.basis):
        vectors = position(crystal, nodes) - origin
        near = abs(np.linalg.norm(vectors, axis=1) - distance) <= 2 * DISTANCE_TOLERANCE * distance
        found += [
            (member, tuple(n), v) for n, v in zip(nodes[near].tolist(), vectors[near], strict=True)
        ]
    return found


class Images(NamedTuple):
    """The sites of a cluster with all their periodic images.

    numbers: what each site of the crystal is called, and −1 if it was removed.
    """

    crystal: Crystal
    numbers: np.ndarray

    def _rows(self, member: int, other: Node) -> np.ndarray:
        rows = self.numbers[copies(self.crystal, [home(self.crystal, member), other]).sites]
        return rows[(rows >= 0).all(axis=1)]

    def distances(self) -> Iterator[float]:
        """From a site to any other or to any image, shortest first. A periodic axis has no last."""
        crystal, last = self.crystal, 0.0
        radius = float(np.linalg.norm(crystal.vectors, axis=1).min())
        while True:
            nodes = _nodes_within(crystal, radius)
            laps = nodes[:, :-1] @ np.linalg.inv(crystal.periods)
            nodes = nodes[((abs(laps) < 1 - 1e-9) | crystal.periodic).all(1)]
            lengths = np.linalg.norm(position(crystal, nodes) - crystal.basis[:, None], axis=-1)
            members, others = np.nonzero(lengths <= radius)
            for k in np.argsort(lengths[members, others]):
                length, other = float(lengths[members[k], others[k]]), tuple(nodes[others[k]])
                if length > last * (1 + DISTANCE_TOLERANCE) and len(self._rows(members[k], other)):
                    yield (last := length)
            radius *= 2

    def farther_bonds(self, distance: float) -> np.ndarray:
        """Rows (i, j) for the joinings of this length whose sites are the same, or also nearer."""
        rows = [np.zeros((0, 2), int)]
        for member, other, vector in joinings_at(self.crystal, distance):
            shortest = shortest_lengths(vector[None], self.crystal.wraps)[0]
            if points_forward(vector[None]) and shortest < distance * (1 - DISTANCE_TOLERANCE):
                rows.append(self._rows(member, other))
        return np.concatenate(rows)
