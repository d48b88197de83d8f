"""Densities of particles, their correlations, the one-body density matrix, and pairs."""

import itertools

import numpy as np

from vmc.lattices.places import bonds_by_kind
from vmc.lattices.zone import wave_vectors, zone_periods
from vmc.observables.jackknife import Arrays, Draw
from vmc.observables.operator_table import OperatorTable
from vmc.observables.spins import nearest_bonds, sublattice_signs
from vmc.operators.algebra import ANNIHILATORS, Operator, c, on_site
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.support.errors import InputError
from vmc.support.tables import Table

MOST_MATRIX_SITES = 256


def _creators(hamiltonian: ParticleHamiltonian) -> dict[str, str]:
    """The symbol that adds each kind of particle, by the ending of that kind's names."""
    if hamiltonian.space.modes_per_site == 2:
        return {"_up": "cdag_up", "_down": "cdag_down"}
    return {"": "cdag" if hamiltonian.space.is_fermionic else "bdag"}


def _fourier(waves: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Σᵢⱼ exp(iq·(rᵢ − rⱼ)) M[i, j] / N, of Hermitian matrices. A row of `waves` is exp(iq·r)."""
    return ((waves @ matrices) * waves.conj()).sum(axis=-1).real / waves.shape[1]


def _real_part(operator: Operator) -> Operator:
    return (operator + operator.dagger()) / 2


class Densities:
    """⟨nᵢ⟩, the mean ⟨n↑n↓⟩, and on two sublattices the imbalance Σ εᵢ ⟨nᵢ⟩ / N."""

    has_exact = True

    def __init__(self, hamiltonian: ParticleHamiltonian) -> None:
        self._space, self.about = hamiltonian.space, Table()
        self._signs = sublattice_signs(hamiltonian.n_sites, nearest_bonds(hamiltonian.lattice))

    def sums(self, draw: Draw) -> Arrays:
        occupations = self._space.occupations(draw.configs)
        sums = {"density": draw.block_sums(occupations.sum(axis=-1))}
        if self._space.site_states.shape == (4, 2):
            sums["double_occupancy"] = draw.block_sums(occupations.prod(axis=-1).mean(axis=-1))
        return sums

    def values(self, means: Arrays) -> Arrays:
        values = {name: x for name, x in means.items() if name in ("density", "double_occupancy")}
        if self._signs is not None:
            values["imbalance"] = (means["density"] * self._signs).mean(axis=1)
        return values


class ChargeCorrelations:
    """⟨nᵢnⱼ⟩, and N(q) = Σᵢⱼ exp(iq·(rᵢ − rⱼ)) ⟨δnᵢ δnⱼ⟩ / N, with δn from the mean filling."""

    has_exact = True

    def __init__(self, hamiltonian: ParticleHamiltonian) -> None:
        self._space, self.about, self._waves = hamiltonian.space, Table(), None
        if hamiltonian.lattice and (crystal := hamiltonian.lattice.crystal):
            vectors = wave_vectors(crystal)
            self._waves = np.exp(1j * vectors @ crystal.positions.T)
            self.about = {
                "wave_vectors": vectors.tolist(),
                "zone_periods": zone_periods(crystal).tolist(),
            }

    def sums(self, draw: Draw) -> Arrays:
        numbers = self._space.occupations(draw.configs).sum(axis=-1)
        by_block = numbers.reshape(draw.blocks, -1, numbers.shape[1])
        weighted = by_block * draw.weights.reshape(draw.blocks, -1, 1)
        return {
            "nn": draw.spread(weighted.swapaxes(1, 2) @ by_block),
            "density": draw.block_sums(numbers),
        }

    def values(self, means: Arrays) -> Arrays:
        values, density = {"nn": means["nn"]}, means["density"]
        if self._waves is not None:
            filling = density.mean(axis=1)[:, None, None]
            centred = means["nn"] - filling * (density[:, None] + density[..., None] - filling)
            values["charge_structure_factor"] = _fourier(self._waves, centred).round(13) + 0.0
        return values


class OneBody:
    """ρ[i, j] = ⟨c†ᵢcⱼ⟩ of each spin, and n(k) = Σᵢⱼ exp(ik·(rᵢ − rⱼ)) ρ[i, j] / N.

    On a twisted lattice, the momenta that fit are shifted by the twist.
    """

    has_exact = True

    def __init__(self, hamiltonian: ParticleHamiltonian) -> None:
        self._sites, lattice, self.about = hamiltonian.n_sites, hamiltonian.lattice, Table()
        if self._sites > MOST_MATRIX_SITES:
            raise InputError(
                f"The one-body density matrix of {self._sites} sites is past the limit of "
                f"{MOST_MATRIX_SITES}. Leave it out, and measure single entries as operators."
            )
        self._pairs, self._creators = np.triu_indices(self._sites), _creators(hamiltonian)
        operators = []
        for adds, (i, j) in itertools.product(
            self._creators.values(), np.transpose(self._pairs).tolist()
        ):
            hop = on_site(adds, i) @ on_site(ANNIHILATORS[adds], j)
            operators += [_real_part(hop), _real_part(-1j * hop)]
        self._table, self._waves = OperatorTable.of(operators, hamiltonian.space), None
        if lattice and (crystal := lattice.crystal):
            momenta = wave_vectors(crystal)
            if lattice.twist is not None:
                momenta = momenta + lattice.twist_across(np.eye(momenta.shape[1]))
            self._waves = np.exp(1j * momenta @ crystal.positions.T)
            self.about = {
                "momenta": momenta.tolist(),
                "zone_periods": zone_periods(crystal).tolist(),
            }

    def sums(self, draw: Draw) -> Arrays:
        return {"one_body": self._table.block_sums(draw)}

    def values(self, means: Arrays) -> Arrays:
        parts = means["one_body"].reshape(len(means["one_body"]), len(self._creators), -1, 2) @ [
            1,
            1j,
        ]
        matrices, (i, j) = (
            np.empty((*parts.shape[:2], self._sites, self._sites), complex),
            self._pairs,
        )
        matrices[..., j, i], matrices[..., i, j] = parts.conj(), parts
        values = {f"one_body{end}": matrices[:, k] for k, end in enumerate(self._creators)}
        if self._waves is not None:
            each = _fourier(self._waves, matrices)
            values |= {
                f"momentum_distribution{end}": each[:, k] for k, end in enumerate(self._creators)
            }
            values["momentum_distribution"] = each.sum(axis=1)
        return values


class Pairs:
    """Re ⟨Δ†Δ₀⟩ between the pair at each place and that at the first.

    Δ is c↓c↑ or b² on a site. On a bond it is the singlet (cⱼ↓cᵢ↑ − cⱼ↑cᵢ↓)/√2, or else cⱼcᵢ. The
    d wave on a site sums the singlets of its bonds, each times cos(2 × its angle)/2.
    """

    has_exact = True

    def __init__(self, hamiltonian: ParticleHamiltonian) -> None:
        self.about, lattice, space = Table(), hamiltonian.lattice, hamiltonian.space
        removes = [ANNIHILATORS[adds] for adds in _creators(hamiltonian).values()]
        bonds, sites = nearest_bonds(lattice), range(hamiltonian.n_sites)
        phases, steps = np.ones(len(bonds)), None
        if lattice and lattice.crystal and len(bonds):
            _, kinds, vectors = bonds_by_kind(lattice.minimum_image, 1)
            steps = vectors[kinds]
            phases = lattice.boundary_phases(bonds[:, 0], bonds[:, 1], steps)

        def pair(i: int, j: int) -> Operator:
            if space.modes_per_site == 1 or i == j:
                return on_site(removes[-1], j) @ on_site(removes[0], i)
            return (c(j, "down") @ c(i, "up") - c(j, "up") @ c(i, "down")) / 2**0.5

        places = {
            "pair_bond": [x * pair(*bond) for x, bond in zip(phases, bonds.tolist(), strict=True)]
        }
        if space.site_states.sum(axis=1).max() > 1:
            places["pair_on_site"] = [pair(site, site) for site in sites]
        if space.modes_per_site == 2 and steps is not None and steps.shape[1] == 2:
            waves, shapes = [Operator() for _ in sites], np.cos(2 * np.arctan2(*steps.T[::-1])) / 2
            for (i, j), shape, phase in zip(bonds.tolist(), shapes.round(12), phases, strict=True):
                waves[i] += shape * phase * pair(i, j)
                waves[j] += shape / phase * pair(i, j)
            places["pair_d_wave"] = waves
        self._tables = {
            name: OperatorTable.of([_real_part(x.dagger() @ each[0]) for x in each], space)
            for name, each in places.items()
            if each
        }

    def sums(self, draw: Draw) -> Arrays:
        return {name: table.block_sums(draw) for name, table in self._tables.items()}

    def values(self, means: Arrays) -> Arrays:
        return {name: means[name] for name in self._tables}
