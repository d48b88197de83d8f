"""The race, the pace of the steps, and the stages that an effort adds while they pay."""

import json
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from commands import cli, log_in, outcome, run_stopping
from fock import fock_matrix
from oracles import rayleigh, thorough

import vmc
from vmc import lattices
from vmc.families import schedule
from vmc.families.fermions.family import FERMION_BUDGETS
from vmc.models import ising, t_j
from vmc.runs.load import read_run
from vmc.support.efforts import level, levels_between
from vmc.support.errors import Stopped
from vmc.training import further
from vmc.training.planning import plan_run

CONFIG = """
[lattice]
kind = "chain"
extent = 10
[hamiltonian]
model = "heisenberg"
[sampler]
final_samples = 2048
"""


def test_a_number_passes_the_named_efforts_below_it():
    assert [level(x) for x in (0.25, 0.9, "normal", 14.9, 15, 1e4)] == [
        *["quick"] * 2,
        *["normal"] * 2,
        *["high"] * 2,
    ]
    assert levels_between(0.5, 20) == ["normal", "high"] and levels_between("normal", 4) == []


def test_the_rate_recovers_from_one_that_is_far_too_low_unless_it_is_given():
    hamiltonian, excess = ising(lattices.chain(6), h=1), {}
    for adapts in (None, ["learning_rate"]):
        optimizer = vmc.SR(learning_rate=1e-3, adapts=adapts)
        options = {"sampler": vmc.ExactSum(), "optimizer": optimizer, "progress": False}
        result = vmc.ground_state(hamiltonian, steps=100, **options)
        excess[bool(adapts)] = 1 - result.energy / result.exact_energy
    assert excess[True] < 1e-4 < 1e-2 < excess[False]


@pytest.mark.parametrize(
    ("ansatz", "optimizer", "is_longer", "adapts"),
    [
        ("kind = 'resnet'\nwidth = 32", "", True, ["learning_rate"]),
        ("kind = 'resnet'\nwidth = 32", "learning_rate = 0.01", True, None),
        ("kind = 'resnet'\nwidth = 32", "max_step_norm = 0.3\nadapts = []", False, None),
        ("kind = 'resnet'\nwidth = 4", "", False, None),
        ("kind = 'rbm'\nalpha = 80", "", False, None),
    ],
)
def test_a_large_network_takes_longer_steps_and_adapts(ansatz, optimizer, is_longer, adapts, x64):
    model = "[lattice]\nkind = 'chain'\nextent = [8]\n[hamiltonian]\nmodel = 'ising'\nh = 1"
    text = f"{model}\n[ansatz]\n{ansatz}\n[optimizer]\n{optimizer}"
    settings = plan_run(read_run(tomllib.loads(text), Path())).stages[0].prepared.optimizer
    assert (settings.max_step_norm > 0.3) == is_longer
    assert (settings.adapts or None) == adapts


@thorough
def test_a_stage_with_the_same_model_goes_on_at_the_pace_that_was_found():
    optimizer = vmc.SR(learning_rate=1e-3, adapts=["learning_rate"], schedule="constant")
    options = {"sampler": vmc.ExactSum(), "optimizer": optimizer, "progress": False}
    whole, halves = (
        vmc.ground_state(ising(lattices.chain(6), h=1), stages=stages, **options)
        for stages in ([vmc.Stage(steps=40)], [vmc.Stage(steps=20)] * 2)
    )
    assert halves.energy == pytest.approx(whole.energy, rel=1e-3)


@pytest.mark.as_users
def test_a_poor_state_is_measured_no_longer_than_it_deserves_unless_asked(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_PLAIN_STEPS", 80)
    hamiltonian, options = ising(lattices.chain(32), h=1), {"effort": "quick", "progress": False}
    short, full = (
        vmc.ground_state(hamiltonian, {"kind": "jastrow"}, sampler=sampler, **options)
        for sampler in (None, vmc.Metropolis(final_samples=2**17))
    )
    assert short.error > 1.5 * full.error
    assert short.error < (short.energy + 2 / np.sin(np.pi / 64)) / 3


@thorough
def test_the_race_finds_nagaokas_ferromagnet_and_its_steps_count(capsys):
    hamiltonian = t_j(lattices.square([3, 2], False), J=0, electrons=[3, 2])
    result = vmc.ground_state(hamiltonian)
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-6)
    ranking = [line for line in capsys.readouterr().out.splitlines() if "steps of kind" in line]
    assert len(ranking) == 2 and "all spins aligned" in ranking[0]
    rows = []
    followed = vmc.ground_state(hamiltonian, callbacks=[lambda row, *_: rows.append(row)])
    assert rows == result.history and followed.energy == result.energy


@thorough
def test_further_stages_are_stored_and_resume_to_the_same_end(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(schedule, "MOST_PLAIN_STEPS", 40)
    monkeypatch.setattr(further, "NEGLIGIBLE", 0)
    monkeypatch.setattr(further, "FEWEST_STEPS", 30)
    monkeypatch.setattr(further, "SAMPLES_PER_PARAMETER", 1)
    monkeypatch.setattr(further, "NORMAL_SECONDS", 1)
    config, whole, broken = "effort = 4\n" + CONFIG, tmp_path / "whole", tmp_path / "broken"
    result = run_stopping(config, whole, lambda: False)
    assert "further stages while they pay" in capsys.readouterr().out
    stored = tomllib.loads((whole / "config.toml").read_text())
    assert len(stored["stages"]) > 1 and stored["optimizer"]["steps"] == result.steps > 40
    assert not result.stopped_early
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-3)

    def is_in_a_further_stage():
        return (broken / "log.jsonl").exists() and len(log_in(broken)) > 50

    with pytest.raises(Stopped):
        run_stopping(config, broken, is_in_a_further_stage)
    run_stopping(config, broken, lambda: False)
    assert outcome(broken) == outcome(whole)
    vmc.load(whole)
    assert "already holds" in cli("run", whole / "config.toml", "--out", whole).stdout

    left = json.loads((whole / "run.json").read_text())["reserve"]["seconds"]
    lower = tmp_path / "lower.toml"
    lower.write_text("effort = 2\n" + CONFIG)
    assert left < 3 and cli("run", lower, "--out", whole).exit_code == 2
    raised = run_stopping("effort = 12\n" + CONFIG, whole, lambda: False)
    assert raised.history[: result.steps] == result.history and raised.resumed_from == [
        result.steps
    ]


@thorough
@pytest.mark.parametrize("V", [0, 0.6])
def test_a_bogoliubov_state_is_measured_within_its_parity(V, x64):
    ring = lattices.chain(10)
    operator = vmc.term(ring, "n n", V, shell=1) + vmc.term(ring, "n", -0.5, sites="all")
    for operators, coupling in [("cdag c", -1), ("c c", 0.7)]:
        operator += vmc.term(ring, operators, coupling, shell=1, add_conjugate=True)
    hamiltonian = vmc.ParticleHamiltonian(operator, ring, particles="any")
    sampler = vmc.Metropolis(samples=256, final_samples=8192, power=0.3)
    with mock.patch("vmc.symmetry.orbits.MAX_CODES", 0):
        stages = [vmc.Stage(steps=60 if V else 1, sampler=sampler)]
        result = vmc.ground_state(
            hamiltonian, {"kind": "bogoliubov"}, stages=stages, progress=False
        )
    matrix, configs = fock_matrix(operator, hamiltonian.space)
    own = rayleigh(matrix, result.log_psi(configs))
    assert abs(result.energy - own) < 4 * result.error + 1e-9 and result.error < 2e-3
    assert own == pytest.approx(np.linalg.eigvalsh(matrix)[0], rel=1e-3 if V else 1e-7)


@thorough
def test_a_rival_with_few_steps_still_gets_an_energy(capsys):
    hamiltonian = t_j(lattices.square([3, 2], False), J=0, electrons=[3, 2])
    budgets = {"quick": FERMION_BUDGETS["quick"]._replace(steps=30)}
    with mock.patch.dict(FERMION_BUDGETS, budgets):
        result = vmc.ground_state(hamiltonian, effort="quick")
    ranking = [line for line in capsys.readouterr().out.splitlines() if "steps of kind" in line]
    assert "all spins aligned" in ranking[0]
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-4)


def test_final_samples_alone_leave_the_samples_of_each_stage(x64):
    square = '[lattice]\nkind = "square"\nextent = 6\n[hamiltonian]\nmodel = "heisenberg"\n'
    usual, given = (
        [
            stage.prepared.sampling
            for stage in plan_run(read_run(tomllib.loads(text), Path())).stages
        ]
        for text in (square, square + "[sampler]\nfinal_samples = 4096\n")
    )
    assert [each.samples for each in given] == [each.samples for each in usual] != [512, 512]
    assert given[-1].settings.final_samples == 4096
