"""The hoppings that a pair state may start from."""

import itertools

import numpy as np
import pytest
from oracles import sector_matrix, thorough
from scipy.special import expit

from ansatz import PairPfaffian
from vmc import lattices
from vmc.families import cells
from vmc.families.pairs.majorana_fields import has_bond_dependent_axes, parton_mean_field
from vmc.families.pairs.mean_fields import SMEARING, flux_patterns
from vmc.models import heisenberg, ising, kitaev


def patterns_of(lattice):
    hamiltonian = heisenberg(lattice)
    cell = cells.doubled_cell(hamiltonian)
    return flux_patterns(hamiltonian, cell, False, 2, np.random.default_rng(0))


@pytest.mark.thorough
def test_an_odd_torus_gets_a_flux_of_pi_through_all_plaquettes_but_one():
    square = lattices.square(7)
    right, up = (square.crystal.translation(np.array(step)) for step in ([1, 0], [0, 1]))
    corners = [np.arange(49), right, up[right], up]

    def plaquettes_with_flux(hopping):
        sides = [hopping[corners[k - 1], corners[k]] for k in range(4)]
        return (np.prod(sides, axis=0) < 0).sum()

    assert max(map(plaquettes_with_flux, patterns_of(square))) == 48


@thorough
def test_an_open_frustrated_cluster_gets_hoppings_that_fill_its_sites_evenly():
    def unevenness(hopping):
        levels, orbitals = np.linalg.eigh(-hopping)
        return abs(orbitals**2 @ expit(-levels / SMEARING) - 0.5).max()

    patterns = patterns_of(lattices.triangular(6, periodic=False))
    assert min(unevenness(x) for x in patterns if not x.diagonal().any()) > 0.05
    assert min(map(unevenness, patterns)) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("couplings", [1.0, -1.0, (1.0, 0.8, -0.7)])
def test_kitaevs_partons_give_an_exact_eigenstate_far_below_the_classical_energy(x64, couplings):
    hamiltonian = kitaev(lattices.honeycomb([2, 2]), K=couplings)
    (matrix, configs), model = sector_matrix(hamiltonian), PairPfaffian(dtype="complex128")
    found = []
    for twist in itertools.product([False, True], repeat=2):
        fields = parton_mean_field(hamiltonian, np.array(twist), np.random.default_rng(0))
        logs = np.asarray(model.apply(model.from_mean_field(*fields), configs))
        psi = np.exp(logs - logs.real.max())
        psi /= np.linalg.norm(psi)
        energy = (psi.conj() @ matrix @ psi).real
        found.append((np.linalg.norm(matrix @ psi - energy * psi), energy))
    # A twist whose fermions have the wrong parity projects to nothing.
    residual, energy = min(found)
    # F is kept finite by a small temperature, which leaves a residual of about 1e-5.
    assert residual < 1e-4 and energy < 1.3 * -hamiltonian.n_sites / 8


def test_only_bonds_with_different_axes_get_that_start():
    torus = lattices.honeycomb([3, 3])
    assert has_bond_dependent_axes(kitaev(torus, K=-1, J=0.1, gamma=0.2, field=0.1))
    others = [kitaev(torus, K=0.2, J=1), heisenberg(torus, field=[1, 0, 0]), ising(torus, h=1)]
    assert not any(map(has_bond_dependent_axes, others))
