"""Where the cure for a doubt is known, a run applies it."""

import numpy as np
import pytest
from oracles import kron_matrix, thorough

import ansatz
import vmc
from vmc.lattices import chain
from vmc.models import ising

RING = ising(chain(6), h=1)


def ground_energy(hamiltonian):
    return np.linalg.eigvalsh(kron_matrix(hamiltonian.operator, 6))[0]


def test_a_measurement_goes_on_until_it_has_enough_independent_samples():
    sampler = vmc.Metropolis(samples=8, final_samples=8, power=2)
    result = vmc.ground_state(RING, ansatz.Jastrow(), sampler=sampler, steps=0, progress=False)
    assert not any("independent samples" in warning for warning in result.warnings)
    assert result.variance / result.error**2 >= 100


@thorough
def test_a_constructed_model_gains_the_phases_of_a_complex_hamiltonian():
    chiral = RING + sum(0.8 * vmc.Y(i) @ vmc.Z(j) for i, j in chain(6).bonds())
    options = {"sampler": vmc.ExactSum(), "steps": 400, "progress": False}
    result = vmc.ground_state(chiral, ansatz.RBM(alpha=3), **options)
    assert result.energy == pytest.approx(ground_energy(chiral), rel=1e-3)
    assert result.warnings == []


@thorough
def test_a_trained_model_gains_the_biases_that_a_field_calls_for():
    options = {"sampler": vmc.ExactSum(), "steps": 200, "progress": False}
    even, tilted = vmc.ground_state(RING, **options), ising(chain(6), h=1, field=0.5)
    assert "visible_bias" not in even.params["params"]
    result = vmc.ground_state(tilted, even.model, params=even.params, **options)
    assert result.energy == pytest.approx(ground_energy(tilted), rel=1e-3)
    assert result.warnings == []
