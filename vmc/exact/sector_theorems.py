"""Theorems that say which total Sᶻ, or which numbers of particles, a lowest state can have."""

import math
from typing import Any, cast

import numpy as np
from scipy.sparse import coo_array, csgraph

from vmc.models.spins import exchange
from vmc.operators.expansion import Expansion
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.particles.mean_field import levels_and_orbitals
from vmc.operators.protocol import Charge
from vmc.symmetry.invariance import Invariance

# Couplings this close count as equal.
SLACK = 1 + 1e-12
# Energies this close count as equal, in units of the energy scale.
DEGENERATE = 1e-8


def sectors_left(hamiltonian: LatticeHamiltonian, of_ground_state: bool = True) -> list[Charge]:
    """The sectors that no theorem rules out, in the order of `hamiltonian.sectors`.

    They hold a ground state, or else a state of every level. Of two that reversing the spins
    turns into each other, only the first is kept.
    """
    if hamiltonian.space.has_particles:
        return _numbers_left(cast(ParticleHamiltonian, hamiltonian), of_ground_state)
    if (proven := proven_sector(hamiltonian, of_ground_state)) is not None:
        return [proven]
    return [each for each in hamiltonian.sectors() if each >= 0 or not hamiltonian.is_even]


def _numbers_left(hamiltonian: ParticleHamiltonian, of_ground_state: bool) -> list[Charge]:
    sectors: list[Any] = list(hamiltonian.sectors_of_the_sites())
    if hamiltonian.conserved_numbers == 2:
        swap, _ = hamiltonian.space.spin_reversal
        if len(Invariance(hamiltonian).axes()) == 3:
            sectors = [(up, down) for up, down in sectors if up - down in (0, 1)]
        elif not any(
            each.changed_by(swap, flip=False)
            for each in (hamiltonian.expansion, hamiltonian.constraint_set)
        ):
            sectors = [(up, down) for up, down in sectors if up >= down]
    sectors = list(filter(hamiltonian.has_states_in, sectors))
    if not (of_ground_state and hamiltonian.in_sector(sectors[0]).is_free):
        return sectors
    # Free fermions fill the lowest levels of each spin.
    numbers = np.reshape(sectors, (len(sectors), -1)).T
    blocks = levels_and_orbitals(hamiltonian.mean_field.free_levels(), len(numbers))
    filled = (np.cumsum([0, *levels])[n] for (levels, _), n in zip(blocks, numbers, strict=True))
    energies = np.sum(list(filled), axis=0)
    return [sectors[np.argmax(energies <= energies.min() + DEGENERATE * hamiltonian.energy_scale)]]


def proven_sector(hamiltonian: LatticeHamiltonian, of_ground_state: bool = True) -> float | None:
    """|Sᶻ| of a ground state, or else of a state in every level, if a theorem gives it.

    With full rotation symmetry, every multiplet has a state in the smallest sector.

    For XXZ bonds, quantise along x. If one kind of coupling is the stronger on every bond, and is
    not frustrated, the ground state is then positive (Perron–Frobenius). So no level crosses it as
    the couplings change, and it has the Sᶻ that it has in the limit: the smallest if the in-plane
    couplings are the stronger, and that of the Ising ground state if the others are.
    """
    if hamiltonian.space.is_constrained:
        return None
    if hamiltonian.expansion.breaks_conservation_of("Sx") is None:
        return hamiltonian.smallest_sz
    if not of_ground_state or isinstance(spin := hamiltonian.space.spin, tuple):
        return None
    if (bonds := _xxz_bonds(hamiltonian)) is None:
        return None
    pairs, in_plane, along_z = bonds
    sites = hamiltonian.n_sites
    if (abs(along_z) <= SLACK * abs(in_plane)).all():
        return None if _ground_signs(sites, pairs, in_plane) is None else hamiltonian.smallest_sz
    if (abs(in_plane) <= SLACK * abs(along_z)).all():
        signs = _ground_signs(sites, pairs, along_z)
        return None if signs is None else float(abs(signs.sum()) * spin)
    return None


def _xxz_bonds(hamiltonian: LatticeHamiltonian) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The pairs and their J and Jᶻ, if H is Σ J (SˣSˣ + SʸSʸ) + Jᶻ SᶻSᶻ and a constant."""
    expansion, space = hamiltonian.expansion, hamiltonian.space
    given = {product: value for product, value in expansion.coefficients.items() if product}
    if any(len(product) != 2 for product in given):
        return None
    pairs = np.unique([[site for site, _ in product] for product in given], axis=0)

    def couplings(in_plane: float, along_z: float) -> np.ndarray:
        """Of one kind of coupling, read off the first product that a unit bond of it has."""
        unit = Expansion(exchange(np.array([[0, 1]]), in_plane, along_z), space)
        ((_, first), (_, second)), weight = next(iter(unit.coefficients.items()))
        found = [given.get(((i, first), (j, second)), 0) for i, j in pairs.tolist()]
        return np.real(found) / weight.real

    in_plane, along_z = couplings(1, 0), couplings(0, 1)
    rebuilt = Expansion(exchange(pairs, in_plane, along_z), space).coefficients
    fits = rebuilt.keys() == given.keys() and all(
        math.isclose(1, (given[product] / value).real) and not given[product].imag
        for product, value in rebuilt.items()
    )
    return (pairs, in_plane, along_z) if fits else None


def _ground_signs(sites: int, pairs: np.ndarray, couplings: np.ndarray) -> np.ndarray | None:
    """The σ = ±1 that makes every Jσσ negative, if there is one and all sites are joined."""
    # Site i + sites stands for σᵢ = −1. Two copies of the lattice remain if nothing is frustrated.
    left, right = pairs[:, 0], pairs[:, 1] + sites * (couplings > 0)
    ends = np.concatenate([[left, right], [left + sites, (right + sites) % (2 * sites)]], axis=1)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (2 * sites, 2 * sites))
    count, copy = csgraph.connected_components(graph)
    return 1 - 2 * copy[:sites] if count == 2 and (copy[:sites] != copy[sites:]).all() else None
