"""The hoppings that a pair state may start from."""

import numpy as np
from scipy.special import expit

from vmc import lattices
from vmc.models import heisenberg
from vmc.presets import cells
from vmc.presets.mean_fields import SMEARING, flux_patterns


def patterns_of(lattice):
    hamiltonian = heisenberg(lattice)
    cell = cells.doubled_cell(hamiltonian)
    return flux_patterns(hamiltonian, cell, False, 2, np.random.default_rng(0))


def test_an_odd_torus_gets_a_flux_of_pi_through_all_plaquettes_but_one():
    square = lattices.square(7)
    right, up = (square.crystal.translation(np.array(step)) for step in ([1, 0], [0, 1]))
    corners = [np.arange(49), right, up[right], up]

    def plaquettes_with_flux(hopping):
        sides = [hopping[corners[k - 1], corners[k]] for k in range(4)]
        return (np.prod(sides, axis=0) < 0).sum()

    assert max(map(plaquettes_with_flux, patterns_of(square))) == 48


def test_an_open_frustrated_cluster_gets_hoppings_that_fill_its_sites_evenly():
    def unevenness(hopping):
        levels, orbitals = np.linalg.eigh(-hopping)
        return abs(orbitals**2 @ expit(-levels / SMEARING) - 0.5).max()

    patterns = patterns_of(lattices.triangular(6, periodic=False))
    assert min(unevenness(x) for x in patterns if not x.diagonal().any()) > 0.05
    assert min(map(unevenness, patterns)) < 0.01
