"""Magnetisations, correlations and the user's own operators.

A probe that is made with a group also gathers what its `mean_values` need.
"""

import contextlib
import functools

import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.lattices.places import triples
from vmc.lattices.zone import wave_vectors, zone_periods
from vmc.models.terms import pattern_of, placed
from vmc.observables.images import Images
from vmc.observables.jackknife import Arrays, Draw, Probe
from vmc.observables.moments import MOST_MODES, TurnedMoments
from vmc.observables.operator_table import OperatorTable
from vmc.operators.algebra import Operator, Sx, Sy, Sz, hermitian_parts
from vmc.operators.expansion import Expansion, sorting_sign
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.full_group import FullGroup
from vmc.symmetry.transformations import Transformation

MOST_CORRELATED_SITES = 512
SPINS = {"x": Sx, "y": Sy, "z": Sz}


def nearest_bonds(lattice: Lattice | None) -> np.ndarray:
    has_bonds = lattice is not None and len(lattice.shell_distances)
    return lattice.minimum_image.bonds() if lattice and has_bonds else np.zeros((0, 2), int)


def sublattice_signs(n_sites: int, bonds: np.ndarray) -> np.ndarray | None:
    """±1, opposite across every bond, if the lattice is connected and bipartite."""
    signs, (left, right) = np.eye(1, n_sites)[0], np.concatenate([bonds, bonds[:, ::-1]]).T
    while (reached := (signs[left] != 0) & (signs[right] == 0)).any():
        signs[right[reached]] = -signs[left[reached]]
    return signs if len(bonds) and signs.all() and (signs[left] != signs[right]).all() else None


def plane_waves(lattice: Lattice | None, twisted: bool = False) -> tuple[np.ndarray | None, Table]:
    """A row exp(iq·r) for each q that fits the lattice, and their labels.

    twisted: whether they are the momenta of one particle, which a twist shifts.
    """
    if not (lattice and (crystal := lattice.crystal)):
        return None, {}
    vectors, name = wave_vectors(crystal), "momenta" if twisted else "wave_vectors"
    if twisted and lattice.twist is not None:
        vectors = vectors + lattice.twist_across(np.eye(vectors.shape[1]))
    about = {name: vectors.tolist(), "zone_periods": zone_periods(crystal).tolist()}
    return np.exp(1j * vectors @ crystal.positions.T), about


def spins_along_z(space: SpinSpace, configs: np.ndarray) -> np.ndarray:
    """Sᶻ on each site of the lattice."""
    if space.has_electrons:
        width = space.modes_per_site
        return (configs[:, ::width] - configs[:, 1::width]) / 4
    return configs / 2


def at_sites(g: Transformation, values: np.ndarray) -> np.ndarray:
    return values[..., g.sites]


def at_pairs(g: Transformation, values: np.ndarray) -> np.ndarray:
    flat = values.reshape(*values.shape[:-2], -1)
    return flat.take(g.sites[:, None] * len(g.sites) + g.sites, axis=-1)


def order_patterns(hamiltonian: LatticeHamiltonian) -> Arrays:
    """The signs of the uniform and of any staggered magnetisation, by the prefix of its names."""
    signs = sublattice_signs(hamiltonian.n_sites, nearest_bonds(hamiltonian.lattice))
    return {"": np.ones(hamiltonian.n_sites)} | ({} if signs is None else {"staggered_": signs})


def of_moments(prefix: str, second: np.ndarray, fourth: np.ndarray) -> Arrays:
    binder = {prefix + "binder": 1 - fourth / (3 * second**2)} if second.any() else {}
    return {prefix + "mz2": second} | binder


class Magnetization(Probe):
    """⟨Sᵢ⟩, and of m = Σ εᵢ Sᶻᵢ / N the moments and Binder's 1 − ⟨m⁴⟩ / 3⟨m²⟩²."""

    def __init__(self, hamiltonian: LatticeHamiltonian, group: FullGroup | None = None) -> None:
        n, self._space, self.about = hamiltonian.n_sites, hamiltonian.space, Table()
        operators = [spin(site) for spin in SPINS.values() for site in range(n)]
        self._table = OperatorTable.of(operators, hamiltonian.space)
        self._patterns, self._turned = order_patterns(hamiltonian), None
        if group is not None and not group.keeps_z and self._space.n_sites <= MOST_MODES:
            self._turned = TurnedMoments(self._space, [*self._patterns.values()], group)

    def sums(self, draw: Draw) -> Arrays:
        sums = {"spins": self._table.block_sums(draw)}
        for prefix, signs in self._patterns.items():
            m = spins_along_z(self._space, draw.configs) @ signs / len(signs)
            sums[prefix + "moments"] = draw.block_sums(abs(m)[:, None] ** np.array([1, 2, 4]))
        return sums | ({"turned moments": self._turned.sums(draw)} if self._turned else {})

    def values(self, means: Arrays) -> Arrays:
        values = self._of_spins(means["spins"].reshape(len(means["spins"]), 3, -1))
        for prefix in self._patterns:
            first, second, fourth = means[prefix + "moments"].T
            values |= {prefix + "mz_abs": first} | of_moments(prefix, second, fourth)
        return values

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        spins = means["spins"].reshape(len(means["spins"]), 3, -1)
        values, n = self._of_spins(group.mean(spins, at_sites, np.asarray)), group.n_sites
        if self._turned:
            of_sums = self._turned.values(means["turned moments"])
            moments = [(second / n**2, fourth / n**4) for second, fourth in of_sums]
        elif group.keeps_z:
            moments = [tuple(means[prefix + "moments"].T[1:]) for prefix in self._patterns]
        else:
            return values
        for prefix, (second, fourth) in zip(self._patterns, moments, strict=True):
            values |= of_moments(prefix, second, fourth)
        if group.is_singlet:  # It would be 0/0.
            values.pop("binder", None)
        return values

    def _of_spins(self, spins: np.ndarray) -> Arrays:
        values: Arrays = {}
        for axis, sites in zip(SPINS, spins.swapaxes(0, 1), strict=True):
            values |= {f"s{axis}": sites, f"m{axis}": sites.mean(axis=1).round(14) + 0.0}
        return values


class Correlations(Probe):
    """⟨SᵅᵢSᵅⱼ⟩ of all pairs, ⟨S²⟩, and S(q) = Σᵢⱼ exp(iq·(rᵢ − rⱼ)) ⟨Sᵢ·Sⱼ⟩ / N."""

    def __init__(self, hamiltonian: LatticeHamiltonian, group: FullGroup | None = None) -> None:
        space, lattice, sites = hamiltonian.space, hamiltonian.lattice, hamiltonian.n_sites
        if sites > MOST_CORRELATED_SITES:
            raise InputError(
                f"All correlations of {sites} sites are past the limit of "
                f"{MOST_CORRELATED_SITES}. Leave them out, and give the pairs that you need as "
                "operators."
            )
        self._pairs, self._n = np.triu_indices(sites), sites
        # At fixed Sᶻ, y is the same as x.
        self._space, self._axes = space, "x" if {"total_sz", "up"} & {*space.charges} else "xy"
        pairs = np.transpose(self._pairs).tolist()
        operators = [SPINS[a](i) @ SPINS[a](j) for a in self._axes for i, j in pairs]
        # Rotations about a tilted axis mix them with the correlations between two axes.
        self._components = [(0, 0), (1, 1), (2, 2)]
        if group is not None and group.is_tilted:
            self._components += [(0, 1), (0, 2), (1, 2)]
        spins = [*SPINS.values()]
        for first, second in ((spins[a], spins[b]) for a, b in self._components[3:]):
            operators += [(first(i) @ second(j) + second(i) @ first(j)) / 2 for i, j in pairs]
        self._table = OperatorTable.of(operators, space)
        self._waves, self.about = plane_waves(lattice)

    def sums(self, draw: Draw) -> Arrays:
        longitudinal = draw.block_products(spins_along_z(self._space, draw.configs))
        return {"transverse": self._table.block_sums(draw), "szsz": longitudinal}

    def values(self, means: Arrays) -> Arrays:
        return self._of_matrices(self._matrices(means))

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        return self._of_matrices(group.mean(self._matrices(means), at_pairs, self._mixing))

    def _matrices(self, means: Arrays) -> np.ndarray:
        """With axes (replica, component, site, site)."""
        replicas, (i, j), own = len(means["szsz"]), self._pairs, len(self._axes)
        measured = means["transverse"].reshape(replicas, -1, len(i))
        matrices = np.empty((replicas, len(self._components), self._n, self._n))
        for component, part in [(0, 0), (1, own - 1), *enumerate(range(own, measured.shape[1]), 3)]:
            matrices[:, component, i, j] = matrices[:, component, j, i] = measured[:, part]
        matrices[:, 2] = means["szsz"]
        return matrices

    def _mixing(self, turn: np.ndarray) -> np.ndarray:
        a, b = np.transpose(self._components)
        return turn[a][:, a] * turn[b][:, b] + (a != b) * turn[a][:, b] * turn[b][:, a]

    def _of_matrices(self, matrices: np.ndarray) -> Arrays:
        values = {"szsz": matrices[:, 2], "sxsx": matrices[:, 0], "sysy": matrices[:, 1]}
        values["ss"] = values["sxsx"] + values["sysy"] + values["szsz"]
        values["total_spin_squared"] = values["ss"].sum(axis=(1, 2))
        if (waves := self._waves) is not None:
            for name, source in (("structure_factor", "ss"), ("structure_factor_z", "szsz")):
                parts = [((w @ values[source]) * w).sum(axis=-1) for w in (waves.real, waves.imag)]
                values[name] = np.add(*parts) / self._n
        return values


class _LocalOrder(Probe):
    """⟨B_b⟩ and Re ⟨B₀ B_b⟩ − ⟨B₀⟩⟨B_b⟩, for an operator B on each of some places b.

    The product is an operator of its own: the product of two local values misses the nodes of ψ.
    """

    def __init__(
        self,
        space: SpinSpace,
        group: FullGroup | None,
        operators: str,
        rows: np.ndarray,
        *names: str,
    ) -> None:
        pattern, self._names, self.about = pattern_of(operators, rows.shape[1]), names, Table()
        each = [placed(pattern, row[None], 1) for row in rows]
        products = [(each[0] @ other + other @ each[0]) / 2 for other in each]
        self._rows, self._group = rows, group
        self._images = Images(each + products, space, group)
        self._places = {frozenset(row): place for place, row in enumerate(rows.tolist())}

    def sums(self, draw: Draw) -> Arrays:
        parts = np.split(self._images.block_sums(draw), 2, axis=-1)
        return dict(zip(self._names, parts, strict=True))

    def values(self, means: Arrays) -> Arrays:
        return self._connected(*(means[name][:, 0] for name in self._names))

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        # With ⟨B⟩ from the same images as ⟨B₀B⟩, most of their scatter cancels.
        values = self._connected(*(means[name][:, 1] for name in self._names))
        with contextlib.suppress(KeyError):  # The image of a place may be none of them.
            values[self._names[0]] = group.mean(means[self._names[0]][:, 0], self._at_places)
            values[self._names[1]] = values[self._names[1]] @ self._over_equal_pairs
        return values

    @functools.cached_property
    def _over_equal_pairs(self) -> np.ndarray:
        """The matrix that averages over the places b whose pairs (0, b) a symmetry relates.

        That pools their rare configurations. To find them, average a random symmetric matrix over
        the group: two pairs are related if their entries are then equal or opposite.
        """
        assert self._group is not None
        vectors = np.random.default_rng(0).normal(size=(2, len(self._rows)))
        marks = self._group.mean(
            vectors.T @ vectors, lambda g, x: self._at_places(g, self._at_places(g, x).T)
        )[0]
        same, opposite = (abs(marks[:, None] - x) < 1e-13 for x in (marks, -marks))
        return (same * 1.0 - opposite) / (same | opposite).sum(axis=0)

    def _connected(self, single: np.ndarray, pair: np.ndarray) -> Arrays:
        return dict(zip(self._names, (single, pair - single[:, :1] * single), strict=True))

    def _at_places(self, g: Transformation, values: np.ndarray) -> np.ndarray:
        """A product of three spins changes sign with their order, and under time reversal."""
        images = g.sites[self._rows].tolist()
        places = [self._places[frozenset(row)] for row in images]
        if self._rows.shape[1] == 2:
            return values[:, places]
        rows = zip(images, self._rows[places].tolist(), strict=True)
        signs = np.array([sorting_sign(image) * sorting_sign(row) for image, row in rows])
        return values[:, places] * signs * (-1 if g.conjugates else 1)


class Dimers(_LocalOrder):
    """B = Sᵢ·Sⱼ on each nearest bond."""

    def __init__(self, hamiltonian: LatticeHamiltonian, group: FullGroup | None = None) -> None:
        if not len(bonds := nearest_bonds(hamiltonian.lattice)):
            raise InputError(
                "Dimers need bonds. Give the Hamiltonian a lattice, or leave them out."
            )
        super().__init__(hamiltonian.space, group, "S.S", bonds, "bond_ss", "dimer")


class Chirality(_LocalOrder):
    """B = Sᵢ·(Sⱼ × Sₖ) on each triangle; with none, on corners of plaquettes or along a chain."""

    def __init__(self, hamiltonian: LatticeHamiltonian, group: FullGroup | None = None) -> None:
        if not (hamiltonian.lattice and hamiltonian.crystal):
            raise InputError("The chirality needs a lattice of unit cells. Measure it as a term.")
        rows = triples(hamiltonian.lattice)
        names = "chirality", "chirality_correlation"
        super().__init__(hamiltonian.space, group, "chirality", rows, *names)
        self.about["triangles"] = rows.tolist()


def check_sites(name: str, operator: Operator, space: SpinSpace) -> None:
    sites = space.n_sites // space.modes_per_site
    for term in operator.terms:
        if any(site >= sites for _, site in term.factors):
            raise InputError(
                f"The operator {name} has the term {term}, but the sites are 0 to {sites - 1}. "
                "Correct the site."
            )


class OwnOperator(Probe):
    """⟨O⟩, as ⟨O + O†⟩/2 + i ⟨O − O†⟩/2i if O is not Hermitian."""

    def __init__(
        self, name: str, operator: Operator, space: SpinSpace, group: FullGroup | None = None
    ) -> None:
        check_sites(name, operator, space)
        parts, self._name, self.about = [operator], name, Table()
        if Expansion(operator, space).not_hermitian():
            parts = hermitian_parts(operator)
        self._count = len(parts)
        if group is not None:
            means = [mean for mean in map(group.mean_operator, parts) if mean is not None]
            parts += means if len(means) == len(parts) else []
        self._table = OperatorTable.of(parts, space)

    def sums(self, draw: Draw) -> Arrays:
        return {f"own {self._name}": self._table.block_sums(draw)}

    def values(self, means: Arrays) -> Arrays:
        return self._joined(means[f"own {self._name}"][:, : self._count])

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        parts = means[f"own {self._name}"][:, self._count :]
        return self._joined(parts) if parts.size else {}

    def _joined(self, parts: np.ndarray) -> Arrays:
        real, *imaginary = parts.T
        return {self._name: real + 1j * imaginary[0] if imaginary else real}
