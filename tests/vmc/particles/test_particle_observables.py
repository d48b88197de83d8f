"""Observables of particles, against the dense matrices of their definitions."""

import itertools

import numpy as np
import pytest
from fock import fock_matrix
from oracles import thorough

import vmc
from vmc import b, bdag, c, cdag, n
from vmc.lattices import chain, square
from vmc.observables.drawing import summed_draw
from vmc.observables.energies import Energy
from vmc.observables.measuring import estimated, sums_of
from vmc.observables.overlaps import Renyi
from vmc.observables.probes import GROUPS, PARTICLE_GROUPS

pytestmark = pytest.mark.usefixtures("x64")


class Dense:
    """A state as a vector, and the values that some probes find in it."""

    def __init__(self, hamiltonian, groups, *probes, is_random=False):
        self.space, rng = hamiltonian.space, np.random.default_rng(0)
        matrix, self.configs = fock_matrix(hamiltonian.operator, self.space)
        self.vector = np.linalg.eigh(matrix)[1][:, 0]
        if is_random:
            self.vector = rng.normal(size=(len(matrix), 2)) @ [1, 1j]
            self.vector /= np.linalg.norm(self.vector)
        probes = [
            Energy(),
            *((GROUPS | PARTICLE_GROUPS)[name](hamiltonian) for name in groups),
            *probes,
        ]
        draw = summed_draw(self.space, self.configs, self.vector, np.zeros(len(matrix)))
        self.found = {k: x for k, (x, _) in estimated(probes, sums_of(probes, draw)).items()}
        self.about = {key: x for probe in probes for key, x in probe.about.items()}

    def mean(self, operator):
        return self.vector.conj() @ fock_matrix(operator, self.space)[0] @ self.vector


def test_a_ring_with_flux_has_its_currents_for_each_spin():
    hamiltonian = vmc.models.hubbard(chain(5).twisted(1.1), U=2, electrons=[3, 1])
    state = Dense(hamiltonian, ["densities", "one_body"])
    for spin, number in (("up", 3), ("down", 1)):
        expected = np.array([state.mean(cdag(0, spin) @ c(j, spin)) for j in range(5)])
        assert abs(expected[1].imag) > 0.03 and np.allclose(
            state.found[f"one_body_{spin}"][0], expected
        )
        assert state.found[f"momentum_distribution_{spin}"].sum() == pytest.approx(number)
    assert state.found["double_occupancy"] == pytest.approx(
        state.mean(n(0, "up") @ n(0, "down")).real
    )
    # The kinetic energy is that of the momenta, shifted by the twist.
    kinetic = -2 * np.cos(np.ravel(state.about["momenta"])) @ state.found["momentum_distribution"]
    assert kinetic + 10 * state.found["double_occupancy"] == pytest.approx(
        state.mean(hamiltonian.operator)
    )


@thorough
def test_the_correlations_of_a_random_state_of_electrons():
    lattice = square([3, 2], periodic=[True, False]).twisted(["pi", 0])
    hamiltonian = vmc.models.hubbard(lattice, U=2, electrons=[2, 1])
    state = Dense(hamiltonian, [*PARTICLE_GROUPS, "magnetization", "correlations"], is_random=True)
    found, sites = state.found, range(6)
    assert np.allclose(found["sz"], [state.mean(vmc.Sz(i)) for i in sites])
    assert np.allclose(
        found["ss"][1], [state.mean(vmc.term(lattice, "S.S", sites=[1, j])) for j in sites]
    )
    for q, value in zip(state.about["wave_vectors"], found["charge_structure_factor"], strict=True):
        wave = sum(np.exp(1j * lattice.positions[i] @ q) * (n(i) - 0.5) for i in sites)
        assert value == pytest.approx(state.mean(wave.dagger() @ wave).real / 6)

    def singlet(i, j):
        across = -1 if abs(lattice.positions[i] - lattice.positions[j])[0] == 2 else 1
        return across * (c(j, "down") @ c(i, "up") - c(j, "up") @ c(i, "down")) / 2**0.5

    bonds = lattice.bonds().tolist()
    d_waves = [
        sum((0.5 if i % 2 == j % 2 else -0.5) * singlet(i, j) for i, j in bonds if site in (i, j))
        for site in sites
    ]
    places = {
        "bond": [singlet(*x) for x in bonds],
        "on_site": [c(i, "down") @ c(i, "up") for i in sites],
    }
    for name, pairs in (places | {"d_wave": d_waves}).items():
        assert np.allclose(
            found[f"pair_{name}"], [state.mean(x.dagger() @ pairs[0]) for x in pairs]
        )


@thorough
def test_the_observables_of_bosons():
    hamiltonian = vmc.models.bose_hubbard(chain(4), U=2, particles=5, max_occupation=3)
    state = Dense(hamiltonian, PARTICLE_GROUPS, is_random=True)
    assert np.allclose(state.found["one_body"][2], [state.mean(bdag(2) @ b(j)) for j in range(4)])
    pairs = [state.mean(bdag(j) @ bdag(j) @ b(0) @ b(0)) for j in range(4)]
    assert np.allclose(state.found["pair_on_site"], pairs)
    assert state.found["imbalance"] == pytest.approx(state.mean(n(0) - n(1) + n(2) - n(3)).real / 4)


@pytest.mark.parametrize("region", [[0, 1], [1, 3, 4]])
def test_the_entropy_of_free_fermions_follows_from_their_one_body_matrix(region):
    hamiltonian = vmc.models.t_v(chain(7), V=0, particles=3)
    state = Dense(hamiltonian, [], Renyi(region, hamiltonian.space))
    block = [state.mean(cdag(i) @ c(j)) for i, j in itertools.product(region, repeat=2)]
    filling = np.linalg.eigvalsh(np.reshape(block, (len(region), -1)))
    assert state.found["renyi2"] == pytest.approx(-np.log(filling**2 + (1 - filling) ** 2).sum())
