"""Densities of particles, their correlations, the one-body density matrix, and pairs."""

import itertools
from typing import cast

import numpy as np
from scipy.linalg import block_diag

from vmc.lattices.places import bonds_by_kind
from vmc.observables.images import Images
from vmc.observables.jackknife import Arrays, Draw, Probe
from vmc.observables.operator_table import OperatorTable
from vmc.observables.spins import at_pairs, at_sites, nearest_bonds, plane_waves, sublattice_signs
from vmc.operators.algebra import ANNIHILATORS, Operator, c, cdag, hermitian_parts, on_site, total
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.spaces.mixtures import MixtureSpace
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.full_group import FullGroup
from vmc.symmetry.transformations import Transformation

MOST_MATRIX_SITES = 256
# 1, σᶻ, σˣ and σʸ, for the spins up and down.
PAULIS = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])


def _creators(hamiltonian: ParticleHamiltonian) -> dict[str, str]:
    """The symbol that adds each kind of particle, by the ending of that kind's names."""
    if hamiltonian.space.has_electrons:
        return {"_up": "cdag_up", "_down": "cdag_down"}
    return {"": "cdag" if hamiltonian.space.is_fermionic else "bdag"}


def fourier(waves: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Σᵢⱼ exp(iq·(rᵢ − rⱼ)) M[i, j] / N, of Hermitian matrices. A row of `waves` is exp(iq·r)."""
    return ((waves @ matrices) * waves.conj()).sum(axis=-1).real / waves.shape[1]


def _as_complex(parts: np.ndarray) -> np.ndarray:
    return parts[:, ::2] + 1j * parts[:, 1::2]


class Densities(Probe):
    """⟨nᵢ⟩, the mean ⟨n↑n↓⟩, and on two sublattices the imbalance Σ εᵢ ⟨nᵢ⟩ / N."""

    def __init__(self, hamiltonian: ParticleHamiltonian, group: FullGroup | None = None) -> None:
        self._space, self.about = hamiltonian.space, Table()
        self._signs = sublattice_signs(hamiltonian.n_sites, nearest_bonds(hamiltonian.lattice))

    def sums(self, draw: Draw) -> Arrays:
        occupations = self._space.occupations(draw.configs)
        sums = {"density": draw.block_sums(occupations.sum(axis=-1))}
        if self._space.site_states.shape == (4, 2):
            sums["double_occupancy"] = draw.block_sums(occupations.prod(axis=-1).mean(axis=-1))
        if self._space.boson_stride:
            numbers = cast(MixtureSpace, self._space).boson_numbers(draw.configs)
            sums["boson_density"] = draw.block_sums(numbers)
            sums["bosons_at_cap"] = draw.block_sums(
                (numbers == self._space.levels - 1).mean(axis=-1)
            )
        return sums

    def values(self, means: Arrays) -> Arrays:
        names = "density", "double_occupancy", "boson_density", "bosons_at_cap"
        values = {name: x for name, x in means.items() if name in names}
        if self._signs is not None:
            values["imbalance"] = (means["density"] * self._signs).mean(axis=1)
        return values

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        on_sites = means.keys() & {"density", "boson_density"}
        return self.values(means | {name: group.mean(means[name], at_sites) for name in on_sites})


class ChargeCorrelations(Probe):
    """⟨nᵢnⱼ⟩, and N(q) = Σᵢⱼ exp(iq·(rᵢ − rⱼ)) ⟨δnᵢ δnⱼ⟩ / N, with δn from the mean filling."""

    def __init__(self, hamiltonian: ParticleHamiltonian, group: FullGroup | None = None) -> None:
        self._space = hamiltonian.space
        self._waves, self.about = plane_waves(hamiltonian.lattice)

    def sums(self, draw: Draw) -> Arrays:
        numbers = self._space.occupations(draw.configs).sum(axis=-1)
        return {"nn": draw.block_products(numbers), "density": draw.block_sums(numbers)}

    def values(self, means: Arrays) -> Arrays:
        values, density = {"nn": means["nn"]}, means["density"]
        if self._waves is not None:
            filling = density.mean(axis=1)[:, None, None]
            centred = means["nn"] - filling * (density[:, None] + density[..., None] - filling)
            values["charge_structure_factor"] = fourier(self._waves, centred).round(13) + 0.0
        return values

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        density = group.mean(means["density"], at_sites)
        return self.values({"density": density, "nn": group.mean(means["nn"], at_pairs)})


class OneBody(Probe):
    """ρ[i, j] = ⟨c†ᵢcⱼ⟩ of each spin, and n(k) = Σᵢⱼ exp(ik·(rᵢ − rⱼ)) ρ[i, j] / N.

    On a twisted lattice, the momenta that fit are shifted by the twist.
    """

    def __init__(self, hamiltonian: ParticleHamiltonian, group: FullGroup | None = None) -> None:
        self._sites = hamiltonian.n_sites
        if self._sites > MOST_MATRIX_SITES:
            raise InputError(
                f"The one-body density matrix of {self._sites} sites is past the limit of "
                f"{MOST_MATRIX_SITES}. Leave it out, and measure single entries as operators."
            )
        self._pairs, self._creators = np.triu_indices(self._sites), _creators(hamiltonian)
        kinds = [(adds, ANNIHILATORS[adds]) for adds in self._creators.values()]
        pairs = np.transpose(self._pairs).tolist()
        hops = [on_site(a, i) @ on_site(b, j) for a, b in kinds for i, j in pairs]
        if group is not None and not (group.keeps_z or group.is_isotropic):
            # The group mixes them with the hops that turn a spin over.
            spins = list(itertools.product(enumerate(("up", "down")), repeat=2))
            hops += [
                total(sigma[a, b] * cdag(i, s) @ c(j, t) for (a, s), (b, t) in spins if a != b)
                for sigma in PAULIS[2:]
                for i, j in pairs
            ]
        operators = [part for hop in hops for part in hermitian_parts(hop)]
        self._table = OperatorTable.of(operators, hamiltonian.space)
        self._waves, self.about = plane_waves(hamiltonian.lattice, twisted=True)

    def sums(self, draw: Draw) -> Arrays:
        return {"one_body": self._table.block_sums(draw)}

    def values(self, means: Arrays) -> Arrays:
        return self._of_matrices(self._matrices(means)[:, : len(self._creators)])

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        matrices = self._matrices(means)
        if len(self._creators) == 1:
            return self._of_matrices(group.mean(matrices, self._at_pairs))
        # From those of each spin to ⟨c†σc⟩ in the order of `PAULIS`, and back.
        to_paulis = np.array([[1, 1], [1, -1]])
        matrices[:, :2] = np.einsum("ab,rbij->raij", to_paulis, matrices[:, :2])
        axes = [2, 0, 1][: matrices.shape[1] - 1]
        mean = group.mean(matrices, self._at_pairs, lambda turn: block_diag(1, turn[axes][:, axes]))
        return self._of_matrices(np.einsum("ab,rbij->raij", to_paulis / 2, mean[:, :2]))

    def _at_pairs(self, g: Transformation, matrices: np.ndarray) -> np.ndarray:
        return at_pairs(g, matrices) * np.exp(1j * np.subtract.outer(g.angles, g.angles))

    def _matrices(self, means: Arrays) -> np.ndarray:
        (i, j), parts = self._pairs, _as_complex(means["one_body"])
        parts = parts.reshape(len(parts), -1, len(i))
        matrices = np.empty((*parts.shape[:2], self._sites, self._sites), complex)
        matrices[..., j, i], matrices[..., i, j] = parts.conj(), parts
        return matrices

    def _of_matrices(self, matrices: np.ndarray) -> Arrays:
        values = {f"one_body{end}": matrices[:, k] for k, end in enumerate(self._creators)}
        if self._waves is not None:
            each = fourier(self._waves, matrices)
            for k, end in enumerate(self._creators):
                values[f"momentum_distribution{end}"] = each[:, k]
            values["momentum_distribution"] = each.sum(axis=1)
        return values


class Pairs(Probe):
    """⟨Δ†Δ₀⟩ between the pair at each place and that at the first.

    Δ is c↓c↑ or b² on a site. On a bond it is the singlet (cⱼ↓cᵢ↑ − cⱼ↑cᵢ↓)/√2, or else cⱼcᵢ. The
    d wave on a site sums the singlets of its bonds, each times cos(2 × its angle)/2.

    Where a bond leaves by a boundary with the twist θ, cⱼ is that at rⱼ + L, which is exp(iθ) cⱼ.
    The values are complex, unless the group conjugates them and so leaves the real parts.
    """

    def __init__(self, hamiltonian: ParticleHamiltonian, group: FullGroup | None = None) -> None:
        self.about, lattice, space = Table(), hamiltonian.lattice, hamiltonian.space
        removes = [ANNIHILATORS[adds] for adds in _creators(hamiltonian).values()]
        bonds, sites = nearest_bonds(lattice), range(hamiltonian.n_sites)
        phases, steps = np.ones(len(bonds)), None
        if lattice and lattice.crystal and len(bonds):
            _, kinds, vectors = bonds_by_kind(lattice.minimum_image, 1)
            steps = vectors[kinds]
            phases = lattice.boundary_phases(bonds[:, 0], bonds[:, 1], steps)

        def pair(i: int, j: int) -> Operator:
            if not space.has_electrons or i == j:
                return on_site(removes[-1], j) @ on_site(removes[0], i)
            return (c(j, "down") @ c(i, "up") - c(j, "up") @ c(i, "down")) / 2**0.5

        places = {
            "pair_bond": [x * pair(*bond) for x, bond in zip(phases, bonds.tolist(), strict=True)]
        }
        if space.site_states.sum(axis=1).max() > 1:
            places["pair_on_site"] = [pair(site, site) for site in sites]
        if space.has_electrons and steps is not None and steps.shape[1] == 2:
            waves, shapes = [Operator() for _ in sites], np.cos(2 * np.arctan2(*steps.T[::-1])) / 2
            for (i, j), shape, phase in zip(bonds.tolist(), shapes.round(12), phases, strict=True):
                waves[i] += shape * phase * pair(i, j)
                waves[j] += shape / phase * pair(i, j)
            places["pair_d_wave"] = waves
        self._is_real = group is not None and group.has_conjugation and np.isrealobj(phases)
        self._counts = {name: len(each) for name, each in places.items() if each}
        products = [x.dagger() @ each[0] for each in places.values() for x in each]
        parts = [part for x in products for part in hermitian_parts(x)[: 2 - self._is_real]]
        self._images = Images(parts, space, group) if parts else None

    def sums(self, draw: Draw) -> Arrays:
        return {"pair products": self._images.block_sums(draw)} if self._images else {}

    def values(self, means: Arrays) -> Arrays:
        return self._by_name(means["pair products"][:, 0]) if self._images else {}

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        return self._by_name(means["pair products"][:, 1]) if self._images else {}

    def _by_name(self, parts: np.ndarray) -> Arrays:
        values, ends = parts if self._is_real else _as_complex(parts), [*self._counts.values()]
        return dict(zip(self._counts, np.split(values, np.cumsum(ends)[:-1], axis=1), strict=True))
