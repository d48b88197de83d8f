"""Magnetisations, correlations and the user's own operators."""

import itertools

import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.lattices.places import triples
from vmc.lattices.zone import wave_vectors, zone_periods
from vmc.models.terms import pattern_of, placed
from vmc.observables.jackknife import Arrays, Draw
from vmc.observables.operator_table import OperatorTable
from vmc.operators.algebra import Operator, Sx, Sy, Sz
from vmc.operators.expansion import Expansion
from vmc.operators.hamiltonian import Hamiltonian
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import Table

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


def spins_along_z(space: SpinSpace, configs: np.ndarray) -> np.ndarray:
    """Sᶻ on each site of the lattice."""
    if space.modes_per_site == 2:
        return (configs[:, ::2] - configs[:, 1::2]) / 4
    return configs / 2


class Magnetization:
    """⟨Sᵢ⟩, and of m = Σ εᵢ Sᶻᵢ / N the moments and Binder's 1 − ⟨m⁴⟩ / 3⟨m²⟩²."""

    has_exact = True

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        n, self._space, self.about = hamiltonian.n_sites, hamiltonian.space, Table()
        operators = [spin(site) for spin in SPINS.values() for site in range(n)]
        self._table = OperatorTable.of(operators, hamiltonian.space)
        self._patterns = {"": np.ones(n)}
        if (signs := sublattice_signs(n, nearest_bonds(hamiltonian.lattice))) is not None:
            self._patterns["staggered_"] = signs

    def sums(self, draw: Draw) -> Arrays:
        sums = {"spins": self._table.block_sums(draw)}
        for prefix, signs in self._patterns.items():
            m = spins_along_z(self._space, draw.configs) @ signs / len(signs)
            sums[prefix + "moments"] = draw.block_sums(abs(m)[:, None] ** np.array([1, 2, 4]))
        return sums

    def values(self, means: Arrays) -> Arrays:
        values: Arrays = {}
        for axis, sites in zip(SPINS, np.split(means["spins"], 3, axis=1), strict=True):
            values |= {f"s{axis}": sites, f"m{axis}": sites.mean(axis=1).round(14) + 0.0}
        for prefix in self._patterns:
            first, second, fourth = means[prefix + "moments"].T
            values |= {prefix + "mz_abs": first, prefix + "mz2": second}
            if second.any():
                values[prefix + "binder"] = 1 - fourth / (3 * second**2)
        return values


class Correlations:
    """⟨SᵅᵢSᵅⱼ⟩ of all pairs, ⟨S²⟩, and S(q) = Σᵢⱼ exp(iq·(rᵢ − rⱼ)) ⟨Sᵢ·Sⱼ⟩ / N."""

    has_exact = True

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        space, lattice, sites = hamiltonian.space, hamiltonian.lattice, hamiltonian.n_sites
        if sites > MOST_CORRELATED_SITES:
            raise InputError(
                f"All correlations of {sites} sites are past the limit of "
                f"{MOST_CORRELATED_SITES}. Leave them out, and give the pairs that you need as "
                "operators."
            )
        self._pairs, self._n, self.about = np.triu_indices(sites), sites, Table()
        # At fixed Sᶻ, y is the same as x.
        self._space, self._axes = space, "x" if {"total_sz", "up"} & {*space.charges} else "xy"
        pairs = np.transpose(self._pairs).tolist()
        operators = [SPINS[a](i) @ SPINS[a](j) for a in self._axes for i, j in pairs]
        self._table, self._waves = OperatorTable.of(operators, space), None
        if lattice and lattice.crystal:
            vectors = wave_vectors(lattice.crystal)
            self._waves = np.exp(1j * vectors @ lattice.crystal.positions.T)
            self.about["wave_vectors"] = vectors.tolist()
            self.about["zone_periods"] = zone_periods(lattice.crystal).tolist()

    def sums(self, draw: Draw) -> Arrays:
        spins = spins_along_z(self._space, draw.configs).reshape(draw.blocks, -1, self._n)
        weighted = spins * draw.weights.reshape(draw.blocks, -1, 1)
        longitudinal = draw.spread(weighted.swapaxes(1, 2) @ spins)
        return {"transverse": self._table.block_sums(draw), "szsz": longitudinal}

    def values(self, means: Arrays) -> Arrays:
        values, (i, j) = {"szsz": means["szsz"]}, self._pairs
        parts = np.split(means["transverse"], len(self._axes), axis=1)
        for name, pairs in zip(("sxsx", "sysy"), itertools.cycle(parts)):
            values[name] = np.empty_like(means["szsz"])
            values[name][:, i, j] = values[name][:, j, i] = pairs
        values["ss"] = values["sxsx"] + values["sysy"] + values["szsz"]
        values["total_spin_squared"] = values["ss"].sum(axis=(1, 2))
        if (waves := self._waves) is not None:
            for name, source in (("structure_factor", "ss"), ("structure_factor_z", "szsz")):
                parts = [((w @ values[source]) * w).sum(axis=-1) for w in (waves.real, waves.imag)]
                values[name] = np.add(*parts) / self._n
        return values


class _LocalOrder:
    """⟨B_b⟩ and Re ⟨B₀ B_b⟩ − ⟨B₀⟩⟨B_b⟩, for an operator B on each of some places b.

    The product is an operator of its own: the product of two local values misses the nodes of ψ.
    """

    has_exact = True

    def __init__(self, space: SpinSpace, operators: str, rows: np.ndarray, *names: str) -> None:
        pattern, self._names, self.about = pattern_of(operators, rows.shape[1]), names, Table()
        each = [placed(pattern, row[None], 1) for row in rows]
        products = [(each[0] @ other + other @ each[0]) / 2 for other in each]
        self._tables = [OperatorTable.of(own, space) for own in (each, products)]

    def sums(self, draw: Draw) -> Arrays:
        return {
            n: table.block_sums(draw) for n, table in zip(self._names, self._tables, strict=True)
        }

    def values(self, means: Arrays) -> Arrays:
        (single, pair), first = self._names, means[self._names[0]][:, :1]
        return {single: means[single], pair: means[pair] - first * means[single]}


class Dimers(_LocalOrder):
    """B = Sᵢ·Sⱼ on each nearest bond."""

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        if not len(bonds := nearest_bonds(hamiltonian.lattice)):
            raise InputError(
                "Dimers need bonds. Give the Hamiltonian a lattice, or leave them out."
            )
        super().__init__(hamiltonian.space, "S.S", bonds, "bond_ss", "dimer")


class Chirality(_LocalOrder):
    """B = Sᵢ·(Sⱼ × Sₖ) on each triangle; with none, on corners of plaquettes or along a chain."""

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        if not (hamiltonian.lattice and hamiltonian.crystal):
            raise InputError("The chirality needs a lattice of unit cells. Measure it as a term.")
        rows = triples(hamiltonian.lattice)
        super().__init__(hamiltonian.space, "chirality", rows, "chirality", "chirality_correlation")
        self.about["triangles"] = rows.tolist()


class OwnOperator:
    """⟨O⟩, as ⟨O + O†⟩/2 + i ⟨O − O†⟩/2i if O is not Hermitian."""

    has_exact = True

    def __init__(self, name: str, operator: Operator, space: SpinSpace) -> None:
        sites = space.n_sites // space.modes_per_site
        for term in operator.terms:
            if any(site >= sites for _, site in term.factors):
                raise InputError(
                    f"The operator {name} has the term {term}, but the sites are 0 to "
                    f"{sites - 1}. Correct the site."
                )
        parts, self._name, self.about = [operator], name, Table()
        if Expansion(operator, space).not_hermitian():
            parts = [(operator + operator.dagger()) / 2, (operator - operator.dagger()) / 2j]
        self._table = OperatorTable.of(parts, space)

    def sums(self, draw: Draw) -> Arrays:
        return {f"own {self._name}": self._table.block_sums(draw)}

    def values(self, means: Arrays) -> Arrays:
        real, *imaginary = means[f"own {self._name}"].T
        return {self._name: real + 1j * imaginary[0] if imaginary else real}
