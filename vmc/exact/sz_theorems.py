"""Theorems that say which total Sᶻ a ground state has."""

import math

import numpy as np
from scipy.sparse import coo_array, csgraph

from vmc.models.spins import exchange
from vmc.operators.expansion import Expansion
from vmc.operators.hamiltonian import Hamiltonian

# Couplings this close count as equal.
SLACK = 1 + 1e-12


def proven_sector(hamiltonian: Hamiltonian, of_ground_state: bool = True) -> float | None:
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


def _xxz_bonds(hamiltonian: Hamiltonian) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The pairs and their J and Jᶻ, if H is Σ J (SˣSˣ + SʸSʸ) + Jᶻ SᶻSᶻ and a constant."""
    expansion = hamiltonian.expansion
    given = {product: value for product, value in expansion.coefficients.items() if product}
    if any(len(product) != 2 for product in given):
        return None
    pairs = np.unique([[site for site, _ in product] for product in given], axis=0)

    def couplings(in_plane: float, along_z: float) -> np.ndarray:
        """Of one kind of coupling, read off the first product that a unit bond of it has."""
        unit = Expansion(exchange(np.array([[0, 1]]), in_plane, along_z), expansion.levels)
        ((_, first), (_, second)), weight = next(iter(unit.coefficients.items()))
        found = [given.get(((i, first), (j, second)), 0) for i, j in pairs.tolist()]
        return np.real(found) / weight.real

    in_plane, along_z = couplings(1, 0), couplings(0, 1)
    rebuilt = Expansion(exchange(pairs, in_plane, along_z), expansion.levels).coefficients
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
