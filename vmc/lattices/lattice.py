"""Lattices: sites, the distances between them, and their bonds by distance shell."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, ParamSpec

import numpy as np
from pydantic import Field
from scipy.sparse import coo_array, csgraph

from vmc.lattices.crystal import DISTANCE_TOLERANCE, Crystal, cell_count
from vmc.lattices.cylinders import Cylinder, cylinder_shape
from vmc.lattices.joinings import Images
from vmc.lattices.periodic_images import Pairs, nearest_images, shortest_period
from vmc.support import formulas
from vmc.support.checks import Count, Index, Real, Whole, checked, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, given_keys, without_none

MAX_SITES = 4096
# Round a periodic axis the shells have no end. So many exist even on the smallest cluster.
LEAST_WRAPPED_SHELLS = 64

P = ParamSpec("P")

Extent = Annotated[
    list[Count] | Count | list[list[Whole]],
    "the cells along each axis, such as [4, 4], or tilted periods, such as [[3, 1], [-1, 3]]",
]
Periodic = Annotated[list[bool] | bool, "true or false, or one of them for each axis"]
Vectors = Annotated[
    list[list[Real]], Field(min_length=1), "a list of vectors, such as [[1, 0], [0, 1]]"
]
Edges = Annotated[
    list[tuple[Index, Index]], Field(min_length=1), "pairs of sites, such as [[0, 1], [1, 2]]"
]
Angle = Real | Annotated[str, 'a formula, such as "pi"']
Twist = Angle | Annotated[list[Angle], 'one for each axis, such as ["pi", 0]']
Removed = Annotated[list[Index], "a list of sites, such as [0, 5]"]
DoubleBonds = bool | Literal["nearest"] | None

_TRIANGULAR = np.array([[1.0, 0.0], [0.5, math.sqrt(3) / 2]])


class JoinedTwice(InputError):
    """Places that depend on `double_bonds`, which was not given."""

    def __init__(self, where: str, row: np.ndarray) -> None:
        sites = row.tolist()
        cause = f"the sites {sites} are joined more than once"
        if twice := [site for site in sites if sites.count(site) > 1]:
            cause = f"site {twice[0]} is joined to its own periodic image"
        super().__init__(
            f"{where}, {cause}, as across a short periodic axis. Programs differ on that. Give "
            "the lattice double_bonds = true to count every joining, as on an endless lattice, or "
            "double_bonds = false to count each pair or loop of distinct sites once."
        )


class Lattice:
    """Sites 0 … n_sites − 1. Build one with a function of `vmc.lattices`.

    `positions` has a row for each site, and is None for an edge list. `shell_distances` lists the
    distinct distances between sites, the shortest first.
    """

    def __init__(
        self, n_sites: int, pairs: Pairs, crystal: Crystal | None, double_bonds: DoubleBonds
    ) -> None:
        self.n_sites = n_sites
        self.crystal, self.recipe = crystal, Table()
        self.positions = crystal.positions if crystal else None
        self._pairs = pairs
        self.double_bonds = double_bonds
        self.twist: np.ndarray | None = None
        self.own_phases: bool | None = None
        # One of its layers, if it has several.
        self.flat: Lattice | None = None
        self._images = Images(crystal, np.arange(n_sites)) if crystal else None
        lengths = np.unique(pairs.distances)
        distinct = np.diff(lengths, prepend=-np.inf) > DISTANCE_TOLERANCE * lengths
        self.shell_distances: np.ndarray = lengths[distinct]

    def __repr__(self) -> str:
        return f"Lattice({self.n_sites} sites)"

    @property
    def layers(self) -> int:
        return self.n_sites // self.flat.n_sites if self.flat else 1

    @checked
    def layered(self, layers: Count) -> "Lattice":
        """Copies of the lattice, one for each species of particle, orbital or layer of spins.

        Site i of layer l has the number i × layers + l. Bonds and shells stay within a layer.

        layers: their number.
        """
        if self.crystal is None or self.flat:
            raise InputError("layers needs a whole lattice of cells that has none. Remove it.")
        if layers == 1:
            return self
        check_site_count("layers", layers, layers * self.n_sites)
        crystal = self.crystal.layered(layers)
        whole = Lattice(layers * self.n_sites, nearest_images(crystal), crystal, self.double_bonds)
        whole.flat, whole.twist, whole.own_phases = self, self.twist, self.own_phases
        whole.recipe = self.recipe | {"layers": layers}
        return whole

    @property
    def whole(self) -> Images | None:
        """The cells that its sites were taken from, and their numbers here. A vacancy has −1."""
        return self._images

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Every pair of sites once, as rows (i, j), and its minimum-image distance."""
        return self._pairs.sites, self._pairs.distances

    @checked
    def twisted(self, twist: Twist, own_phases: bool | None = None) -> "Lattice":
        """The same lattice with twisted boundaries.

        twist: the angle θ in ψ(r + L) = exp(iθ) ψ(r), in radians, for all axes or for each. "pi"
            makes a boundary antiperiodic. Spins are turned by θ about z.
        own_phases: whether your couplings on listed sites hold the twist's phases already. True
            takes them as written, and does not check that H has the twist. False gives them the
            phases. If it is left out, a term that could mean either is refused.
        """
        if self.flat:
            return self.flat.twisted(twist, own_phases).layered(self.layers)
        if self.crystal is None:
            raise InputError("twist needs a whole lattice of unit cells. Give the terms phases.")
        given = twist if isinstance(twist, list) else [twist] * len(self.crystal.periodic)
        numbers = [formulas.evaluated(x, {}) if isinstance(x, str) else x for x in given]
        angles = _per_axis(
            "twist", validate("twist", numbers, list[Real]), len(self.crystal.periods)
        )
        if angles[~self.crystal.periodic].any():
            raise InputError(
                f"twist = {twist!r} acts on an open axis. Give an angle for each axis, with 0 for "
                "those that are open."
            )
        twisted = copy.copy(self)
        twisted.twist = angles if angles.any() else None
        twisted.own_phases = own_phases
        twisted.recipe = without_none(self.recipe | {"twist": twist, "own_phases": own_phases})
        return twisted

    def twist_across(self, vectors: Any) -> np.ndarray:
        """The part of the twist that falls on each Cartesian vector."""
        assert self.crystal and self.twist is not None
        return vectors @ self.crystal.to_laps @ self.twist

    def twisted_laps(self, first: np.ndarray, second: np.ndarray, steps: Any) -> np.ndarray:
        """How often `steps` from sites to images of others cross each axis that has a phase."""
        assert self.crystal
        wraps = self.crystal.positions[first] + steps - self.crystal.positions[second]
        return (wraps @ self.crystal.to_laps).round() * self.has_phase

    @property
    def has_phase(self) -> np.ndarray:
        """Whether the twist of each axis is other than a whole turn."""
        assert self.twist is not None
        return abs(np.exp(1j * self.twist) - 1) > 1e-12

    def boundary_phases(self, first: np.ndarray, second: np.ndarray, steps: Any) -> np.ndarray:
        """exp(i·twist) for each lap, where `steps` lead from sites to images of others."""
        if self.twist is None or self.positions is None:
            return np.ones(np.shape(second))
        angles = self.twist_across(self.positions[first] + steps - self.positions[second])
        return np.real_if_close(np.exp(1j * angles).round(14))

    @checked
    def without(self, sites: Removed) -> "Lattice":
        """The other sites, numbered anew in the same order, and at the same distances."""
        if self.twist is not None or self.flat:
            raise InputError("A lattice with a twist or layers cannot lose sites. Remove one.")
        kept = np.setdiff1d(np.arange(self.n_sites), sites)
        if max(sites, default=0) >= self.n_sites or not len(kept):
            raise InputError(
                f"without = {sites} does not fit the sites 0 to {self.n_sites - 1}. Name only "
                "those, and keep at least one."
            )
        number = np.full(self.n_sites, -1)
        number[kept] = np.arange(len(kept))
        ends, distances, repeats = self._pairs
        both = (number[ends] >= 0).all(axis=1)
        pairs = Pairs(number[ends[both]], distances[both], repeats[both])
        part = Lattice(len(kept), pairs, None, self.double_bonds)
        part.positions = None if self.positions is None else self.positions[kept]
        if self._images:
            numbers = self._images.numbers
            part._images = self._images._replace(numbers=np.where(numbers < 0, -1, number[numbers]))
        earlier = self.recipe.get("without", [])
        first_numbers = np.setdiff1d(np.arange(self.n_sites + len(earlier)), earlier)
        part.recipe = self.recipe | {"without": sorted({*earlier, *first_numbers[sites].tolist()})}
        return part

    def counting(self, double_bonds: DoubleBonds) -> "Lattice":
        """The same lattice with another `double_bonds`."""
        changed = copy.copy(self)
        changed.double_bonds = double_bonds
        changed.flat = self.flat and self.flat.counting(double_bonds)
        return changed

    @property
    def minimum_image(self) -> "Lattice":
        """The same sites with bonds to nearest images alone, for measuring and drawing."""
        return self.counting("nearest" if self.double_bonds else False)

    @checked
    def bonds(self, shell: Count = 1) -> np.ndarray:
        """Rows (i, j) of the pairs at the `shell`-th smallest distance.

        Each bond points along +x, or failing that +y or +z, across the boundary too. With
        `double_bonds`, each joining has a row, and that to a site's own image is (i, i).
        """
        if self.flat:
            each = self.layers * self.flat.bonds(shell)[:, None] + np.arange(self.layers)[:, None]
            return each.reshape(-1, 2)
        distance = self.bond_length(shell)
        chosen = abs(self._pairs.distances - distance) <= DISTANCE_TOLERANCE * distance
        sites = self._pairs.sites[chosen]
        forward, backward = self._pairs.repeats[chosen].T
        extra = [sites.repeat(forward, axis=0), sites[:, ::-1].repeat(backward, axis=0)]
        if images := self._farther_images(shell):
            extra.append(images.farther_bonds(distance))
        repeated = np.concatenate(extra)
        counts_twice = self.counts_repeats(f"In shell {shell}", repeated)
        return np.concatenate([sites, repeated]) if counts_twice else sites

    def bond_length(self, shell: int) -> float:
        """That of a shell. With `double_bonds`, the distances to all images make shells."""
        if self.flat:
            return self.flat.bond_length(shell)
        images, count = self._farther_images(shell), len(self.shell_distances)
        most = max(count, LEAST_WRAPPED_SHELLS) if images and self.double_bonds else count
        if shell > most:
            wraps_further = images and shell <= LEAST_WRAPPED_SHELLS
            cure = ", or give it double_bonds = true" if wraps_further else ""
            raise InputError(
                f"shell = {shell} does not exist: this lattice has {most} distinct distances "
                f"between its sites. Use a nearer shell or a larger lattice{cure}."
            )
        if not images:
            return float(self.shell_distances[shell - 1])
        for number, length in enumerate(itertools.islice(images.distances(), shell)):
            # A distance that no nearest image has shifts the numbers of all later shells.
            if self.double_bonds is None and not self._is_length_of(number, length):
                raise JoinedTwice(f"Up to shell {shell}", images.farther_bonds(length)[0])
        return length

    def _is_length_of(self, index: int, length: float) -> bool:
        return abs(self.shell_distances[index] - length) <= DISTANCE_TOLERANCE * length

    def _farther_images(self, shell: int) -> Images | None:
        """The periodic images, if this shell may reach more than the nearest ones."""
        images, lengths = self._images, self.shell_distances
        nearest_only = self.double_bonds in (False, "nearest")
        if nearest_only or not (images and images.crystal.periodic.any()):
            return None
        half = shortest_period(images.crystal.wraps) / 2
        return None if shell <= len(lengths) and lengths[shell - 1] < half else images

    def counts_repeats(self, where: str, repeated: np.ndarray) -> bool:
        """Whether these rows of sites count too. They are refused if the user has not chosen."""
        if self.double_bonds is None and len(repeated):
            raise JoinedTwice(where, repeated[0])
        return bool(self.double_bonds)


def _named(build: Callable[P, Lattice]) -> Callable[P, Lattice]:
    """Check the arguments of a kind of lattice, and note them as its recipe."""

    @functools.wraps(build)
    def with_recipe(*args: P.args, **kwargs: P.kwargs) -> Lattice:
        lattice = build(*args, **kwargs)
        lattice.recipe = {"kind": build.__name__, **given_keys(build, *args, **kwargs)}
        return lattice

    return checked(with_recipe)


def check_site_count(key: str, value: object, n_sites: int) -> None:
    if n_sites > MAX_SITES:
        raise InputError(
            f"{key} = {value} gives {n_sites:,} sites, past the limit of {MAX_SITES:,}. "
            "Use a smaller lattice."
        )


def _per_axis(key: str, value: object, axes: int) -> np.ndarray:
    if isinstance(value, list) and len(value) != axes:
        raise InputError(
            f"{key} = {value} has {len(value)} entries, but this lattice has {axes} "
            f"{'axis' if axes == 1 else 'axes'}. Give one entry for each axis."
        )
    return np.broadcast_to(np.array(value), axes)


def _periods(extent: Extent, axes: int) -> np.ndarray:
    """The cluster's edges in whole cells, a row for each axis."""
    if not (isinstance(extent, list) and extent and isinstance(extent[0], list)):
        return np.diag(_per_axis("extent", extent, axes))
    if [np.shape(row) for row in extent] != [(axes,)] * axes or not cell_count(np.array(extent)):
        raise InputError(
            f"extent = {extent} spans no cluster. Give {axes} independent periods of {axes} whole "
            "numbers each, which count cell vectors."
        )
    return np.array(extent)


@_named
def unit_cell(
    vectors: Vectors,
    extent: Extent,
    basis: Vectors | None = None,
    periodic: Periodic = True,
    double_bonds: DoubleBonds = None,
) -> Lattice:
    """Any cell, repeated.

    Sites are numbered from 0. The site in the cell runs fastest, and then the last axis.

    vectors: the edges of the cell.
    extent: the cells along each axis. For a tilted torus, list its periods in cell vectors, as [[5,
        5], [-5, 5]] does for 50 cells.
    basis: the Cartesian positions of the sites in the cell.
    periodic: whether the lattice wraps round, for all axes or for each.
    double_bonds: what counts where a short periodic axis joins two sites twice, or a site to its
        own image. True counts every joining, as on an endless lattice. False counts each pair of
        distinct sites once, at its shortest distance, and "nearest" counts each joining of that
        length. If it is left out, a term that depends on it is refused.
    """
    width = len(vectors[0])
    basis = basis or [[0.0] * width]
    if any(len(vector) != width for vector in vectors + basis) or not len(vectors) <= width <= 3:
        raise InputError(
            f"vectors = {vectors} and basis = {basis} do not fit together. Give every vector the "
            "same number of components: at most 3, and at least one for each axis."
        )
    if np.linalg.matrix_rank(vectors) < len(vectors):
        raise InputError(f"vectors = {vectors} span no cell. Use linearly independent vectors.")
    periods = _periods(extent, len(vectors))
    wraps = _per_axis("periodic", periodic, len(vectors))
    if (periods != abs(np.diag(np.diag(periods))))[~wraps].any():
        raise InputError(
            f"periodic = {periodic} does not fit extent = {extent}. Only a periodic axis may be "
            "tilted, so give an open one as a number of cells along its own vector."
        )
    check_site_count("extent", extent, cell_count(periods) * len(basis))
    crystal = Crystal(np.array(vectors), np.array(basis), periods, wraps)
    pairs = nearest_images(crystal)
    scale = np.linalg.norm(vectors, axis=1).min()
    if (pairs.distances < DISTANCE_TOLERANCE * scale).any():
        raise InputError(f"basis = {basis} puts two sites in one place. List each site once.")
    return Lattice(len(crystal.positions), pairs, crystal, double_bonds)


@_named
def chain(extent: Extent, periodic: Periodic = True, double_bonds: DoubleBonds = None) -> Lattice:
    """A line of sites with unit spacing; a ring if periodic."""
    return unit_cell([[1.0]], extent, None, periodic, double_bonds)


@_named
def square(extent: Extent, periodic: Periodic = True, double_bonds: DoubleBonds = None) -> Lattice:
    """The square lattice, with a₁ = (1, 0) and a₂ = (0, 1)."""
    return unit_cell(np.eye(2).tolist(), extent, None, periodic, double_bonds)


@_named
def cubic(extent: Extent, periodic: Periodic = True, double_bonds: DoubleBonds = None) -> Lattice:
    """The simple cubic lattice with unit spacing."""
    return unit_cell(np.eye(3).tolist(), extent, None, periodic, double_bonds)


@_named
def triangular(
    extent: Extent,
    periodic: Periodic = True,
    double_bonds: DoubleBonds = None,
    cylinder: Cylinder | None = None,
) -> Lattice:
    """The triangular lattice, with a₁ = (1, 0) and a₂ = (½, √3/2).

    cylinder: the name of a circumference, such as "YC6" or "XC4". `extent` is then the number of
        cells along the open axis.
    """
    if cylinder:
        extent, periodic = cylinder_shape(cylinder, extent, periodic, sites_per_vector=1)
    return unit_cell(_TRIANGULAR.tolist(), extent, None, periodic, double_bonds)


@_named
def honeycomb(
    extent: Extent, periodic: Periodic = True, double_bonds: DoubleBonds = None
) -> Lattice:
    """Triangular cells with sites at 0 and (a₁ + a₂)/3."""
    basis = np.array([[0, 0], [1 / 3, 1 / 3]]) @ _TRIANGULAR
    return unit_cell(_TRIANGULAR.tolist(), extent, basis.tolist(), periodic, double_bonds)


@_named
def kagome(
    extent: Extent,
    periodic: Periodic = True,
    double_bonds: DoubleBonds = None,
    cylinder: Cylinder | None = None,
) -> Lattice:
    """Triangular cells with sites at 0, a₁/2 and a₂/2.

    cylinder: the name of a circumference, such as "YC6" or "XC4". `extent` is then the number of
        cells along the open axis.
    """
    if cylinder:
        extent, periodic = cylinder_shape(cylinder, extent, periodic, sites_per_vector=2)
    basis = np.array([[0, 0], [0.5, 0], [0, 0.5]]) @ _TRIANGULAR
    return unit_cell(_TRIANGULAR.tolist(), extent, basis.tolist(), periodic, double_bonds)


@_named
def shuriken(
    extent: Extent, periodic: Periodic = True, double_bonds: DoubleBonds = None
) -> Lattice:
    """The square-kagome lattice. A cell of side 1 + √3 holds a unit square and two tips."""
    side = 1 + math.sqrt(3)
    corners = [[x, y] for x in (-0.5, 0.5) for y in (-0.5, 0.5)]
    basis = [*corners, [side / 2, 0], [0, side / 2]]
    return unit_cell([[side, 0], [0, side]], extent, basis, periodic, double_bonds)


@_named
def pyrochlore(
    extent: Extent,
    periodic: Periodic = True,
    double_bonds: DoubleBonds = None,
    cell: Literal["primitive", "cubic"] = "primitive",
) -> Lattice:
    """Cells of a₁ = (0, 1, 1)√2, a₂ = (1, 0, 1)√2, a₃ = (1, 1, 0)√2, with sites at 0 and each aᵢ/2.

    cell: what `extent` counts: "primitive" cells of 4 sites, or on a torus "cubic" ones of 16.
    """
    vectors = math.sqrt(2) * (1 - np.eye(3))
    if cell == "cubic":
        extent = (_periods(extent, 3) @ (1 - 2 * np.eye(3, dtype=int))).tolist()
    basis = [[0.0] * 3, *(vectors / 2).tolist()]
    return unit_cell(vectors.tolist(), extent, basis, periodic, double_bonds)


@_named
def edge_list(
    edges: Edges, n_sites: Count | None = None, double_bonds: DoubleBonds = None
) -> Lattice:
    """Any graph. Distance counts the edges of the shortest path.

    edges: the pairs of sites that are nearest neighbours.
    n_sites: by default, up to the highest site that is named.
    """
    first, second = np.array(edges).T
    highest = int(max(first.max(), second.max()))
    n_sites = n_sites or highest + 1
    check_site_count("n_sites", n_sites, n_sites)
    if highest >= n_sites:
        raise InputError(
            f"edges name site {highest}, but n_sites = {n_sites}. Sites are numbered from 0."
        )
    if (loops := first[first == second]).size:
        raise InputError(f"edges join site {loops[0]} to itself. Remove that edge.")
    listed = coo_array((np.ones(len(edges), np.int32), (first, second)), (n_sites, n_sites))
    steps = csgraph.shortest_path(listed.tocsr(), directed=False, unweighted=True)
    counts = listed.toarray()
    i, j = np.nonzero(np.triu(np.isfinite(steps), 1))
    i, j = np.where(counts[j, i] > counts[i, j], (j, i), (i, j))
    repeats = np.stack([np.maximum(counts[i, j] - 1, 0), counts[j, i]], axis=1)
    pairs = Pairs(np.stack([i, j], axis=1), steps[i, j], repeats)
    return Lattice(n_sites, pairs, crystal=None, double_bonds=double_bonds)


@_named
def sites(n_sites: Count) -> Lattice:
    """Sites with no positions and no bonds.

    n_sites: their number.
    """
    check_site_count("n_sites", n_sites, n_sites)
    no_pairs = np.zeros((0, 2), int)
    return Lattice(n_sites, Pairs(no_pairs, np.zeros(0), no_pairs), crystal=None, double_bonds=None)
