"""Excited states, extrapolation, and what watches a run."""

import dataclasses
import itertools
import json
import re
import shutil
import struct

import numpy as np
import pytest
from commands import RING, SMALL, cli, log_in, result_in
from oracles import (
    ROOT,
    assert_converged,
    central_differences,
    rayleigh,
    sector_matrix,
    thorough,
    to_reals,
)
from tensorboardX.proto.event_pb2 import Event
from toy_models import SITES, toy

import vmc
from vmc.exact.diagonalization import levels
from vmc.lattices import chain
from vmc.models import heisenberg, ising

QUICK = {"sampler": vmc.Metropolis(samples=32, final_samples=1024), "progress": False}


def test_levels_come_in_order_with_their_degenerate_partners():
    hamiltonian = heisenberg(chain(11))
    found = list(itertools.islice(levels(hamiltonian, None), 5))
    vectors = np.array([level.amplitudes for level in found])
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(5), atol=1e-9)
    # Bethe's ground state of the odd ring, twice, and not a third time.
    assert [level.energy for level in found[:2]] == pytest.approx([-4.7189363625] * 2)
    assert found[1].energy + 0.1 < found[2].energy <= found[3].energy + 1e-9


@thorough
def test_the_penalty_adds_the_gradient_of_the_overlap(x64):
    hamiltonian = ising(chain(SITES), h=0.7)
    (model, params), (lower, lower_params) = toy("mixed"), toy("holomorphic")
    options = {"sampler": vmc.ExactSum(), "progress": False}
    below = vmc.ground_state(hamiltonian, lower, params=lower_params, steps=0, **options)
    matrix, configs = sector_matrix(hamiltonian)
    phi = np.exp(lower(lower_params, configs))
    penalty = 5 * np.outer(phi, phi.conj()) / np.vdot(phi, phi)
    plain, whole = (
        central_differences(lambda p, m=m: rayleigh(m, model(p, configs)), params)
        for m in (matrix, matrix + penalty)
    )
    # Many tiny steps average the noise of the lower state's samples.
    optimizer = vmc.Gradient(optax="sgd", learning_rate=1e-9, schedule="constant")
    excited = vmc.Excited(above=[below], penalty=5)
    options |= {"params": params, "optimizer": optimizer, "excited": excited, "steps": 4000}
    result = vmc.ground_state(hamiltonian, model, **options)
    gradient = (to_reals(params) - to_reals(result.params)) / 4e-6
    assert np.linalg.norm(gradient - whole) < 0.02 * np.linalg.norm(whole - plain)
    assert "Raise excited.penalty" in " ".join(result.warnings)


@thorough
def test_a_config_finds_the_gap_and_loads_without_the_run_below(command, tmp_path):
    command("run", SMALL + "[optimizer]\nsteps = 60", "--out", "ground")
    config = SMALL.replace("32", "128") + "[optimizer]\nsteps = 200\n[excited]\nabove = ['ground']"
    run, result = command("run", config, "--out", "first"), result_in(tmp_path / "first")
    assert result["exact_energy"] == pytest.approx(-1) and not result["warnings"]
    assert result["gap"] == pytest.approx(1, abs=0.01) and "gap " in run.stdout
    assert abs(result["overlaps"][0]) < 0.005
    for setting, words in {
        "hamiltonian.J=2": "different couplings",
        "lattice.extent=6": "different lattice",
        "excited.above=['nowhere']": "is not a run",
    }.items():
        refused = command("run", config, "--out", "b", "--set", setting)
        assert refused.exit_code == 2 and words in refused.stderr
    assert json.loads(command("exact", config, "--json").stdout)["energy"] == pytest.approx(-1)
    assert "pull an excited" in cli("measure", "first", "--lanczos").stderr
    shutil.rmtree("ground")
    (tmp_path / "first/result.json").unlink()
    assert vmc.measure("first", [], samples=128)["energy"].exact is None
    with pytest.warns(UserWarning, match="not finished"):
        assert vmc.load("first").params["params"]["weights"].dtype == np.complex64


def test_exact_follows_the_symmetry_that_a_run_would_inherit(command):
    earlier = ROOT / "tests/releases/842655e/runs/stages"
    config = RING.replace("[4]", "[6]").replace('"heisenberg"', '"j1j2"\nJ2 = 0.8')
    plain = command("exact", config, "--json").stdout
    inherited = command("exact", f"{config}[ansatz]\nstart_from = '{earlier}'", "--json").stdout
    assert (
        plain != inherited == command("exact", config + "[symmetry]\nmomentum = 3", "--json").stdout
    )


@pytest.mark.slow
def test_without_diagonalising_each_sector_gets_a_trial(monkeypatch):
    """The second level of the ring of 6 is a singlet, and a start with one node finds a triplet."""
    hamiltonian, options = heisenberg(chain(6)), {"sampler": vmc.ExactSum(), "progress": False}
    runs = [vmc.ground_state(hamiltonian, steps=300, **options)]
    for module in (
        "training.plan",
        "training.planning",
        "training.plan_warnings",
        "families.rbm",
    ):
        monkeypatch.setattr(f"vmc.{module}.is_quick", lambda hamiltonian: False)
    for exact in np.linalg.eigvalsh(sector_matrix(hamiltonian)[0])[1:3]:
        excited = vmc.Excited(above=runs[:])
        runs.append(vmc.ground_state(hamiltonian, excited=excited, steps=400, **options))
        assert runs[-1].energy == pytest.approx(exact, abs=5e-3)
    assert runs[-1].symmetry["spin_inversion"] == -runs[-2].symmetry["spin_inversion"]
    assert runs[-1].verdict != "converged" and "momentum and point_group" in runs[-1].warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hamiltonian", "first_excited"),
    [
        (ising(chain(16), h=1), -20.30634077522),
        (heisenberg(chain(11, periodic=False)), -4.25080931519),
        (heisenberg(vmc.lattices.square([3, 4], [False, True])), -6.87172423181),
        (heisenberg(vmc.lattices.square(4)), -10.64988487266),
    ],
)
def test_defaults_find_the_first_excited_state(hamiltonian, first_excited):
    ground = vmc.ground_state(hamiltonian, progress=False)
    result = vmc.ground_state(hamiltonian, excited=vmc.Excited(above=[ground]), progress=False)
    print(result)
    assert result.exact_energy == pytest.approx(first_excited)
    assert result.energy == pytest.approx(first_excited, rel=2e-3)


@pytest.mark.slow
def test_each_excited_level_is_found_in_its_own_sector():
    hamiltonian, runs = heisenberg(chain(10)), []
    for exact in (-4.51544635, -4.09220735, -3.77059744):
        excited = vmc.Excited(above=runs[:]) if runs else None
        runs.append(vmc.ground_state(hamiltonian, excited=excited, steps=300, progress=False))
        assert_converged(runs[-1], exact)


@pytest.fixture(scope="module")
def ring():
    return vmc.ground_state(heisenberg(chain(4)), steps=60, **QUICK)


def test_extrapolation_covers_the_intercept_of_a_noisy_line(ring):
    rng, variances, errors = (
        np.random.default_rng(0),
        [0.1, 0.2, 0.4, 0.8],
        [0.01, 0.01, 0.02, 0.04],
    )

    def fit():
        lines = zip(variances, errors, strict=True)
        points = [{"variance": v, "error": e, "energy": rng.normal(v - 3, e)} for v, e in lines]
        return vmc.extrapolate([dataclasses.replace(ring, **point) for point in points])

    fits = [fit() for _ in range(200)]
    assert 0.9 < np.mean([abs(each.energy + 3) < 1.96 * each.error for each in fits]) < 0.99
    assert "not a bound" in str(fits[0]) and fits[0].slope == pytest.approx(1, abs=0.2)
    shared = re.search(r"share a seed.* up to ([\d.]+)\. ", fits[0].warnings[-1])
    weights = np.linalg.pinv(np.transpose([np.ones(4), variances]) / np.c_[errors])[0]
    assert float(shared[1]) == pytest.approx(abs(weights).sum(), rel=0.05)
    alike = [dataclasses.replace(ring, energy=-k) for k in range(3)]
    mixed = [dataclasses.replace(run, symmetry={"momentum": [k]}) for k, run in enumerate(alike)]
    for runs, words in [
        ([ring] * 2, "at least 3"),
        ([ring] * 3, "given twice"),
        (alike, "too alike"),
        (mixed, "different levels"),
    ]:
        with pytest.raises(vmc.InputError, match=words):
            vmc.extrapolate(runs)


def test_callbacks_see_every_step_change_nothing_and_may_stop(ring):
    seen = []

    def watch(row, model, params):
        seen.append((row, to_reals(params)))
        return np.True_ if row["step"] == 40 else row["step"]

    result = vmc.ground_state(heisenberg(chain(4)), steps=60, callbacks=[watch], **QUICK)
    assert [row for row, _ in seen] == result.history == ring.history[:40] and result.stopped_early
    np.testing.assert_array_equal(seen[-1][1], to_reals(result.params))
    assert (seen[0][1] != seen[1][1]).any()


@pytest.mark.parametrize("test", ["v_score = 1e-4", "patience = 25\ntolerance = 1e-3"])
def test_early_stopping_ends_a_converged_run_and_tensorboard_gets_its_log(test, command, tmp_path):
    assert (
        command("run", SMALL + "[early_stopping]\n" + test, "--out", "a", "--tensorboard").exit_code
        == 0
    )
    result = result_in(tmp_path / "a")
    assert 25 < result["steps"] <= 200 and result["energy"] == pytest.approx(-2, rel=1e-3)
    data, energies = next(tmp_path.glob("a/tensorboard/*")).read_bytes(), []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        values, data = Event.FromString(data[12 : 12 + length]).summary.value, data[16 + length :]
        energies += [value.simple_value for value in values if value.tag == "energy"]
    assert energies == pytest.approx([row["energy"] for row in log_in(tmp_path / "a")])
    assert cli("extrapolate", "a").exit_code == 2
