"""Where the cure for a doubt is known, a run applies it."""

import numpy as np
import pytest
import tomli_w
from commands import outcome, result_in, steps_logged
from oracles import kron_matrix, thorough
from random_models import random_model

import ansatz
import vmc
from vmc.lattices import chain
from vmc.models import ising
from vmc.runs.runner import Watching
from vmc.runs.training_folder import train_in_folder
from vmc.support.errors import Stopped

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


@thorough
def test_a_state_that_has_lost_configurations_starts_again_and_resumes_alike(command, tmp_path):
    """Its first start drives the amplitudes that have the wrong sign to zero, and ends 3% high."""
    config, energy = random_model(45)
    assert "starts again" in command("run", tomli_w.dumps(config), "--out", "whole").stdout
    result = result_in(tmp_path / "whole")
    assert result["energy"] == pytest.approx(energy, rel=1e-3)
    assert (result["steps"], result["warnings"]) == (1000, [])

    out, longest = tmp_path / "broken", [0]

    def has_restarted():
        longest.append(max(longest[-1], steps_logged(out)))
        return steps_logged(out) < longest[-1]

    with pytest.raises(Stopped):
        train_in_folder(config, tmp_path, out, Watching(should_stop=has_restarted))
    command("run", tomli_w.dumps(config), "--out", out)
    assert outcome(out) == outcome(tmp_path / "whole")


@thorough
def test_a_trained_model_that_gains_phases_still_goes_to_the_lowest_sector():
    def bosons(lattice):
        return vmc.models.bose_hubbard(lattice, U=4, max_occupation=2, particles="any")

    options = {"sampler": vmc.ExactSum(), "steps": 1, "progress": False}
    real, twisted = vmc.ground_state(bosons(chain(4)), **options), bosons(chain(4).twisted(0.5))
    result = vmc.ground_state(twisted, real.model, params=real.params, **options)
    assert result.particles == vmc.diagonalize(twisted).particles == 3
