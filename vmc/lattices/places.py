"""Where a term may sit: rows of sites that repeat with the lattice's cells."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vmc.lattices.crystal import DISTANCE_TOLERANCE, Crystal
from vmc.lattices.joinings import Node, Places, copies, home, joinings_at, position
from vmc.lattices.lattice import Lattice
from vmc.lattices.periodic_images import points_forward
from vmc.support.errors import InputError

LONGEST_LOOP = 12


class Bonds(NamedTuple):
    """The rows of `Lattice.bonds`, the kind of each from 0, and the vector of each kind."""

    sites: np.ndarray
    kinds: np.ndarray
    vectors: np.ndarray


def crystal_of(lattice: Lattice, key: str) -> Crystal:
    if lattice.crystal is None:
        raise InputError(
            f"{key} needs a lattice of unit cells, and there are only sites or edges. List the "
            "sites instead."
        )
    return lattice.crystal


def bonds_by_kind(lattice: Lattice, shell: int) -> Bonds:
    """Bonds are of one kind if a translation joins them.

    The kinds are in order of their angle from the x axis, taken from 0° to 180°.
    """
    crystal, sites = crystal_of(lattice, "A bond's kind or direction"), lattice.bonds(shell)

    def order(joining: tuple[int, Node, np.ndarray]) -> tuple[float, ...]:
        x, y, z = np.pad(joining[2].round(6) + 0, (0, 3 - len(joining[2])))
        return round(abs(z), 4), round(np.arctan2(y, x) % np.pi, 4), -z, joining[0]

    joinings = joinings_at(crystal, lattice.bond_length(shell))
    joinings = sorted((each for each in joinings if points_forward(each[2][None])), key=order)
    unused: dict[tuple[int, ...], list[int]] = {}
    for kind, (member, other, _) in enumerate(joinings):
        for row in copies(crystal, [home(crystal, member), other]).sites.tolist():
            unused.setdefault(tuple(row), []).append(kind)
    kinds = np.array([unused[tuple(row)].pop(0) for row in sites.tolist()])
    return Bonds(sites, kinds, np.array([vector for *_, vector in joinings]))


def loops(lattice: Lattice, name: str) -> Places:
    """The "triangles" of nearest bonds, or the "plaquettes", their shortest longer loops.

    In a plane, each runs anticlockwise. A loop whose sites are all joined is no plaquette.
    """
    crystal = crystal_of(lattice, f"sites = {name!r}")
    lengths = [3] if name == "triangles" else range(4, LONGEST_LOOP + 1)
    has_bonds = len(lattice.shell_distances) or (
        lattice.double_bonds is True and len(crystal.wraps)
    )
    for length in lengths if has_bonds else []:
        found = [copies(crystal, loop) for loop in _loops(crystal, lattice.bond_length(1), length)]
        if not found:
            continue
        # A short periodic axis can fold a loop on itself, or on another.
        every = Places(*map(np.concatenate, zip(*found, strict=True)))
        whole, first_with = np.flatnonzero(~every.is_folded), dict[Any, int]()
        for number, row in zip(whole.tolist(), every.sites[whole].tolist(), strict=True):
            sides = frozenset(map(frozenset, itertools.pairwise(row + row[:1])))
            first_with.setdefault(sides, number)
        firsts = np.array([*first_with.values()], int)
        if not lattice.counts_repeats(f"Among the {name}", np.delete(every.sites, firsts, axis=0)):
            every = every.where(firsts)
        elif lattice.double_bonds == "nearest":
            every = every.where(whole)
        if len(every.sites):
            return every
    raise InputError(
        f"The nearest bonds of this lattice make no {name}. Give the sites by displacement."
    )


def triples(lattice: Lattice) -> np.ndarray:
    """The triangles; or else each corner of each plaquette; or else two bonds in a row."""
    lattice = lattice.minimum_image
    with contextlib.suppress(InputError):
        return loops(lattice, "triangles").sites
    with contextlib.suppress(InputError):
        rings = loops(lattice, "plaquettes").sites
        return np.stack([np.roll(rings, -k, axis=1) for k in range(3)], axis=-1).reshape(-1, 3)
    bonds = lattice.bonds().tolist()
    rows = [[i, j, k] for i, j in bonds for middle, k in bonds if middle == j and k != i]
    if not rows:
        raise InputError("The lattice has no two bonds in a row. Use a larger one.")
    return np.array(rows)


def _loops(crystal: Crystal, distance: float, length: int) -> Iterator[list[Node]]:
    """Those of the endless lattice, each from its lowest site, which lies in the first cell."""
    joinings = joinings_at(crystal, distance)

    def neighbours(node: Node) -> list[Node]:
        own = (other for member, other, _ in joinings if member == node[-1])
        return [(*np.add(node[:-1], other[:-1]).tolist(), other[-1]) for other in own]

    paths = [[home(crystal, member)] for member in range(len(crystal.basis))]
    for _ in range(length - 1):
        paths = [[*p, n] for p in paths for n in neighbours(p[-1]) if n > p[0] and n not in p]
    for path in paths:
        if path[0] not in neighbours(path[-1]) or path[1] > path[-1]:
            continue
        if length > 3 and all(b in neighbours(a) for a, b in itertools.combinations(path, 2)):
            continue
        corners = position(crystal, np.array(path))
        x, y = np.pad(corners, ((0, 0), (0, 1))).T[:2]
        is_clockwise = x @ np.roll(y, -1) - y @ np.roll(x, -1) < -DISTANCE_TOLERANCE * distance**2
        yield [path[0], *path[:0:-1]] if is_clockwise else path
