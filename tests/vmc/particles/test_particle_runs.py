"""Whole runs of particles: from a config to its report, in sweeps, and in real time."""

import json

import jax
import numpy as np
import pytest
from commands import cli, outcome, planned, result_in
from oracles import ROOT, slow, thorough
from scipy.special import j0

import vmc
from ansatz.core.wavefunction import bind
from vmc.lattices import chain, honeycomb, kagome, square
from vmc.models import bose_hubbard, hubbard, t_v
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.devices import full_precision

RING = """
[lattice]
kind = "chain"
extent = 6
[hamiltonian]
model = "hubbard"
U = 4
electrons = [3, 3]
"""
SHORT = """
[ansatz]
kind = "bcs"
backflow = 16
[sampler]
samples = 256
final_samples = 4096
[[stages]]
steps = 60
"""
RING_ENERGY = -3.66870617887


def lowest_levels(lattice, number, twist=0.0):
    """Of free fermions, with any twist on the bond that closes a ring."""
    hopping = np.zeros((lattice.n_sites,) * 2, complex)
    for i, j in lattice.bonds():
        hopping[i, j] -= np.exp(1j * twist * (abs(i - j) > 1))
    return np.linalg.eigvalsh(hopping + hopping.conj().T)[:number].sum()


@pytest.mark.parametrize(
    ("lattice", "twist", "numbers"),
    [
        pytest.param(square(4), 0, [6, 7], marks=thorough, id="open shell"),
        slow(chain(9), 0.7, [4, 2]),
        slow(chain(10), np.pi, [4, 4]),
        slow(kagome([3, 3]), 0, [20, 22]),
        slow(honeycomb([3, 4], periodic=False), 0, [12, 12]),
        slow(chain(5), 0, [5, 0]),
    ],
)
def test_free_fermions_are_exact_with_no_variance_and_no_warning(lattice, twist, numbers):
    hamiltonian = hubbard(lattice.twisted(twist), U=0, electrons=numbers)
    result = vmc.ground_state(hamiltonian, progress=False)
    exact = sum(lowest_levels(lattice, number, twist) for number in numbers)
    assert result.energy == pytest.approx(exact, abs=1e-7) and result.variance < 1e-12
    assert result.verdict == "converged" and not result.warnings


@thorough
def test_a_run_is_measured_and_reported_and_its_fast_paths_hold_once_trained(command, tmp_path):
    assert command("run", RING + SHORT, "--out", "run").exit_code == 0
    result = result_in(tmp_path / "run")
    assert -4 * result["error"] < result["energy"] - RING_ENERGY < 5e-3

    # The verdict's scale is the kinetic energy, E − U Σ ⟨n↑n↓⟩, and not E∞ − E = 9.67.
    assert result["excess_scale"] == pytest.approx(-RING_ENERGY + 24 * 0.11106592, rel=0.05)

    assert cli("measure", "run", "--only", "densities,one_body", "--samples", 2048).exit_code == 0
    found = json.loads((tmp_path / "run/observables.json").read_text())["observables"]
    value, error, exact = (found["double_occupancy"][key] for key in ("value", "error", "exact"))
    assert abs(value - exact) < 4 * error + 2e-3
    assert cli("report", "run").exit_code == 0
    assert (tmp_path / "run/figures/density.png").exists()

    hamiltonian = hubbard(chain(6), U=4, electrons=[3, 3])
    with full_precision():
        configs = vmc.diagonalize(hamiltonian).configs
        psi = bind(*vmc.load("run"), configs, None)
        energies = jax.jit(SpinEstimator.__call__)
        fast, plain = (
            energies(hamiltonian.estimator(), each, configs)
            for each in (psi, psi.without_fast_paths())
        )
        weights = jax.nn.softmax(2 * psi.log_network(configs).real)
        assert weights @ abs(fast - plain) < 1e-4


@pytest.mark.slow
def test_a_run_that_lost_its_last_checkpoint_ends_the_same(command, tmp_path):
    assert command("run", RING + SHORT, "--out", "run").exit_code == 0
    whole = outcome(tmp_path / "run")
    max((tmp_path / "run/checkpoints").glob("*.msgpack")).unlink()
    (tmp_path / "run/result.json").unlink()
    assert command("run", RING + SHORT, "--out", "run").exit_code == 0
    assert outcome(tmp_path / "run") == whole


@thorough
def test_a_sweep_goes_from_free_fermions_to_strong_repulsion(command):
    sweep = '[sweep]\n"hamiltonian.U" = [0, 2, 4]\nwarm_start = "hamiltonian.U"\n'
    assert command("sweep", 'effort = "quick"' + RING + sweep, "--out", "scan").exit_code == 0
    energies = [row["energy"] for row in vmc.load_sweep("scan").rows]
    assert energies == pytest.approx([-8, -5.40945685, RING_ENERGY], abs=2e-3)
    assert "0 to do" in command("sweep", 'effort = "quick"' + RING + sweep, "--out", "scan").stdout


@pytest.mark.slow
def test_a_density_wave_of_free_fermions_melts_as_a_bessel_function():
    curve = vmc.evolve(t_v(chain(12), V=0, particles=6), start="cdw", time=0.6, progress=False)
    value, error, _ = curve["imbalance"]
    assert (abs(value - j0(4 * curve.times) / 2) < 4 * error + 3e-3).all()


def test_a_generous_cap_on_bosons_changes_no_scale():
    tight, generous = (
        bose_hubbard(square(3), U=16, particles=9, max_occupation=cap) for cap in (2, 9)
    )
    assert generous.energy_scale == tight.energy_scale
    assert generous.scale_of(-5 - generous.constant) == pytest.approx(
        tight.scale_of(-5 - tight.constant)
    )


@pytest.mark.parametrize(
    ("keys", "model"),
    [
        ({"model": "hubbard", "U": 0, "electrons": [9, 9]}, {"kind": "slater", "backflow": 0}),
        ({"model": "hubbard", "U": 6, "electrons": [18, 18]}, {"mixes_spins": True}),
        slow({"model": "hubbard", "U": 6, "electrons": [16, 16]}, {"kind": "bcs"}),
        slow({"model": "t_v", "V": 1, "particles": 10}, {"kind": "slater", "backflow": 32}),
    ],
)
@thorough
def test_the_default_model_follows_the_mean_field(keys, model):
    with full_precision():
        plan, _ = planned({"lattice": {"kind": "square", "extent": 6}, "hamiltonian": keys}, ROOT)
    assert model.items() <= plan.family.table.items()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (RING + '[ansatz]\nkind = "slater"\nreach = 3', "Set backflow"),
        (RING + 'terms = [{operators = "n_up n_down", sites = "all"}]', "'n_up*n_down'"),
        (RING + 'terms = [{operators = "bdag b", shell = 1}]', "max_occupation"),
        (RING + "potential = 1", "'potential' is unknown. Use one of"),
        pytest.param(
            RING.replace("U = 4", 't = 0.5\nU = "4 * t"') + '[evolution]\nstart = "neel"\ntime = 1',
            "t is the time",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_likely_slip_is_named(config, message, command):
    assert message in command("check", config).stderr
