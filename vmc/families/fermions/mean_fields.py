"""The orbitals of Hartree–Fock and BCS states, from which a determinant starts."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq
from scipy.special import expit

from vmc.families.fermions.bloch import Bloch, Blocks
from vmc.lattices.periodic_images import shortest_jumps
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.particles.mean_field import (
    STRENGTH,
    Matrix,
    fermi_gap,
    levels_and_orbitals,
    lowest_orbitals,
)

# In units of the free bandwidth. Cooling lets one order grow at a time, and so leaves no domains.
HOTTEST, COLDEST, SEED = 0.05, 0.002, 1e-3
ITERATIONS, MIXING = 150, 0.5
STRONG_BOND = 0.7
# In units of the energy scale.
SAME_ENERGY = 1e-8


class HartreeFock(NamedTuple):
    """gap: between the highest level that is filled and the next."""

    one_body: Matrix
    energy: float
    gap: float
    numbers: tuple[int, ...]

    @property
    def orbitals(self) -> np.ndarray:
        return lowest_orbitals(self.one_body, self.numbers)


def bandwidth(hamiltonian: ParticleHamiltonian) -> float:
    levels = np.linalg.eigvalsh(hamiltonian.mean_field.free_levels())
    return float(np.ptp(levels)) or hamiltonian.energy_scale


def _chemical_potential(levels: np.ndarray, number: int, temperature: float) -> float:
    def excess(potential: float) -> float:
        return expit((potential - levels) / temperature).sum() - number

    low, high = levels[0] - 20 * temperature, levels[-1] + 20 * temperature
    return low if number == 0 else high if number == len(levels) else brentq(excess, low, high)


def _thermal_density(one_body: Blocks, numbers: tuple[int, ...], temperature: float) -> Blocks:
    """With one chemical potential for each number that is fixed."""
    density = np.zeros_like(one_body)
    for spin, number in enumerate(numbers):
        own = np.s_[:, spin :: len(numbers), spin :: len(numbers)]
        levels, orbitals = np.linalg.eigh(one_body[own])
        potential = _chemical_potential(np.sort(levels, axis=None), number, temperature)
        filling = expit((potential - levels) / temperature)
        density[own] = (orbitals * filling[:, None]) @ orbitals.conj().swapaxes(1, 2)
    return density


def hartree_fock(
    hamiltonian: ParticleHamiltonian,
    cell: Any,
    mixes_spins: bool = False,
    may_order: bool = True,
    seed: int = 0,
) -> HartreeFock:
    """The self-consistent state that repeats with a cell. Weak random fields seed any order."""
    mean_field, width = hamiltonian.mean_field, bandwidth(hamiltonian)
    numbers = hamiltonian.space.numbers
    numbers = (sum(numbers),) if mixes_spins else numbers
    rng, bloch = np.random.default_rng(seed), Bloch(hamiltonian, cell)
    one_body = mean_field.free_levels()
    sites = np.arange(len(one_body)) // hamiltonian.space.modes_per_site
    is_kicked = sites[:, None] == sites if len(numbers) == 1 else np.eye(len(sites), dtype=bool)
    rows, columns = np.nonzero(is_kicked & may_order)
    blocks = _thermal_density(bloch.blocks(one_body), numbers, HOTTEST * width)
    for temperature in width * np.geomspace(HOTTEST, COLDEST, ITERATIONS):
        one_body = mean_field.one_body(bloch.matrix(blocks), STRENGTH)
        kicks = SEED * temperature * rng.normal(size=one_body.shape)[rows, columns]
        one_body[rows, columns] += kicks
        one_body[columns, rows] += kicks
        thermal = _thermal_density(bloch.blocks(one_body), numbers, temperature)
        blocks = blocks + MIXING * (thermal - blocks)
    density, one_body = bloch.matrix(blocks), bloch.matrix(bloch.blocks(one_body))
    energy = mean_field.energy(density, STRENGTH)
    return HartreeFock(one_body, energy, fermi_gap(one_body, numbers), numbers)


def spin_fields(one_body: Matrix) -> Float[np.ndarray, "sites 2"]:
    """For electrons, the z and x of the field on each site's spin."""
    levels = np.diagonal(one_body).real
    return np.column_stack([(levels[::2] - levels[1::2]) / 2, np.diagonal(one_body, 1)[::2].real])


def turned_into_plane(hamiltonian: ParticleHamiltonian, state: HartreeFock) -> np.ndarray:
    """Its orbitals, with the main axis of their spins along x if that costs no energy.

    A Jastrow factor along z then adds their fluctuations.
    """
    z, x = np.linalg.svd(spin_fields(state.one_body), full_matrices=False)[2][0]
    half = (np.pi / 2 - np.arctan2(x, z)) / 2
    rotation = [[np.cos(half), -np.sin(half)], [np.sin(half), np.cos(half)]]
    both = state.orbitals, np.kron(np.eye(hamiltonian.n_sites), rotation) @ state.orbitals
    before, after = (hamiltonian.mean_field.energy(each @ each.conj().T) for each in both)
    return both[bool(after < before + SAME_ENERGY * hamiltonian.energy_scale)]


def on_site_repulsion(hamiltonian: ParticleHamiltonian) -> float:
    """The U of electrons on the first site, or 0 if no two may share one."""
    space = hamiltonian.space
    if len(space.site_states) < 4:
        return 0.0
    empty, up, down, both = (
        hamiltonian.mean_field.energy(np.diag(np.pad(1.0 * each, (0, space.n_sites - 2))))
        for each in space.site_states
    )
    return both + empty - up - down


def likely_pairing(hamiltonian: ParticleHamiltonian) -> tuple[str, np.ndarray]:
    """The Δ of singlets: on each site if they attract there, or else on the strongest bonds."""
    sites, lattice, mean_field = hamiltonian.n_sites, hamiltonian.lattice, hamiltonian.mean_field
    hopping = -mean_field.free_levels()[::2, ::2].real * (1 - np.eye(sites))
    if (
        on_site_repulsion(hamiltonian) < -SAME_ENERGY * hamiltonian.energy_scale
        or not hopping.any()
    ):
        return "on-site", np.eye(sites)
    # The hopping carries the signs of an antiperiodic boundary.
    bonds = hopping / abs(hopping).max() * (abs(hopping) > STRONG_BOND * abs(hopping).max())
    if not (lattice and lattice.crystal and lattice.crystal.positions.shape[1] > 1):
        return "extended s-wave", bonds
    first, second = np.nonzero(bonds)
    x, y = shortest_jumps(lattice.crystal, first, second).vectors.T[:2]
    form_factor = np.cos(2 * np.arctan2(y, x)) * (np.hypot(x, y) > 1e-9)
    d_wave = np.zeros_like(bonds)
    d_wave[first, second] = bonds[first, second] * form_factor
    return ("d-wave", d_wave) if abs(d_wave).max() > 0.1 else ("extended s-wave", bonds)


def paired_orbitals(one_body: Matrix, gaps: np.ndarray, numbers: tuple[int, ...]) -> np.ndarray:
    """Of the ground state of Σ h c†c + Σ (Δᵢⱼ c†ᵢ↑ c†ⱼ↓ + h.c.), with the spins down as holes."""
    sites, matrix = len(gaps), np.zeros(one_body.shape, np.result_type(one_body, gaps))
    temperature = max(abs(gaps).max(), COLDEST * np.ptp(np.linalg.eigvalsh(one_body)), 1e-9)
    for spin, (levels, _) in enumerate(levels_and_orbitals(one_body, 2)):
        potential = _chemical_potential(levels, numbers[spin], temperature)
        own = one_body[spin::2, spin::2] - potential * np.eye(sites)
        matrix[spin::2, spin::2] = -own.T if spin else own
    matrix[::2, 1::2], matrix[1::2, ::2] = gaps, gaps.conj().T
    return np.linalg.eigh(matrix)[1][:, : numbers[0] + sites - numbers[1]]
