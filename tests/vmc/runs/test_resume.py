"""A run that is stopped, killed, damaged or extended, against one that was left alone."""

import errno
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import time
import tomllib
from unittest import mock

import numpy as np
import pytest
from commands import (
    SMALL,
    cli,
    contents,
    ended,
    log_in,
    outcome,
    planned,
    result_in,
    run_stopping,
    started,
    steps_logged,
    wait_for,
)
from flax import serialization
from oracles import ROOT, basis, further, rayleigh, sector_matrix, slow, thorough
from random_models import annihilators

import vmc
from vmc.engine.prepared_stage import prepare_stage
from vmc.lattices import chain
from vmc.models import heisenberg, ising, j1j2
from vmc.runs.rerun import steps_asked
from vmc.runs.runner import Stored
from vmc.storage.checkpoint import Checkpoint
from vmc.storage.folder import RunFolder
from vmc.support.devices import full_precision
from vmc.support.errors import Stopped
from vmc.support.locks import locked
from vmc.training.divergence import symptom

STEPS = SMALL + "[optimizer]\nsteps = 60\n"
STAGED = SMALL + "[[stages]]\nsteps = 30\n[[stages]]\nsteps = 30\nsymmetry.momentum = 'auto'\n"
DIVERGING = STEPS + "learning_rate = 3\nmax_step_norm = inf\n"
STORED = ROOT / "tests/stored_runs/format_1"


def run_until(config, out, asks=None):
    """Stop at the given time of asking, which comes after each block and each measured batch."""
    count = itertools.count()
    return run_stopping(config, out, lambda: next(count) >= (asks or np.inf), verbose=False)


def stopped_at(config, out, step):
    with pytest.raises(Stopped):
        run_stopping(config, out, lambda: steps_logged(out) >= step, save_every=0)


@pytest.mark.parametrize("config", [further(STAGED), DIVERGING], ids=["stages", "rollbacks"])
def test_stopping_after_every_block_changes_nothing(config, tmp_path):
    whole = run_until(config, tmp_path / "whole")
    for asks in [1, 2, 1, 2, 1, 2, 3, 2, 20]:
        with pytest.raises(Stopped):
            run_until(config, tmp_path / "broken", asks)
    broken = run_until(config, tmp_path / "broken")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert len(broken.resumed_from) == 9 and len(set(broken.resumed_from)) > 3
    assert whole.energy == pytest.approx(-2, abs=0.05)
    assert any("rolled back" in warning for warning in whole.warnings) == (config == DIVERGING)


# Saves are slowed down between the write and the rename, so that kills can land there.
SLOW_SAVES = """
import os, time
from vmc.cli import app
os.fsync = lambda file: time.sleep(0.03)
app()
"""


@thorough
@pytest.mark.parametrize("kills", [2, slow(20)])
def test_kills_at_random_moments_lose_nothing(kills, tmp_path):
    config = STAGED.replace("steps = 30", f"steps = {200 * kills}")
    (tmp_path / "c.toml").write_text(config)
    out, rng, torn = tmp_path / "killed", random.Random(0), 0
    arguments = "run", tmp_path / "c.toml", "--out", out, "--save-every", 0
    for kill in range(kills):
        goal = steps_logged(out) + rng.randint(1, 250)
        process = started(*arguments, program=[sys.executable, "-c", SLOW_SAVES])
        wait_for(lambda goal=goal: steps_logged(out) >= goal, process)
        saving = f"checkpoints/*.{process.pid}.partial"
        if kill % 2:
            time.sleep(rng.uniform(0, 0.03))
        else:
            wait_for(lambda saving=saving: any(out.glob(saving)), process)
        process.kill()
        assert ended(process)[0] == -signal.SIGKILL
        torn += any(out.glob(saving))
    result = run_until(config, out)
    run_until(config, tmp_path / "whole")
    assert outcome(out) == outcome(tmp_path / "whole")
    assert torn and len(result.resumed_from) == kills and result.resumed_from[-1] > 0
    assert not list(out.glob("checkpoints/*.partial"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT"])
def test_a_signal_saves_and_exits_with_75(name, command, tmp_path, monkeypatch):
    def signalling(*arguments, advance=vmc.engine.blocks.advance):
        signal.raise_signal(signal.Signals[name])
        return advance(*arguments)

    before = signal.getsignal(signal.Signals[name])
    with monkeypatch.context() as patch:
        patch.setattr(vmc.engine.blocks, "advance", signalling)
        run = command("run", STEPS, "--out", "a")
    assert run.exit_code == 75 and "step 1" in run.stderr
    assert signal.getsignal(signal.Signals[name]) == before
    assert command("run", STEPS, "--out", "a").exit_code == 0
    assert result_in(tmp_path / "a")["resumed_from"] == [1]


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_damaged_checkpoint_falls_back_with_a_warning(damaged, command, tmp_path):
    run_until(STEPS, tmp_path / "whole")
    stopped_at(STEPS, tmp_path / "a", 50)
    newest, before = sorted((tmp_path / "a/checkpoints").iterdir(), reverse=True)
    for path in [newest, before][:damaged]:
        path.write_bytes(path.read_bytes()[:-100])
    with open(tmp_path / "a/log.jsonl", "a") as log:
        log.write('{"step": 5')
    run, result = command("run", STEPS, "--out", "a"), result_in(tmp_path / "a")
    assert run.exit_code == 0 and f"{newest.name} is damaged" in run.stderr
    assert result["resumed_from"] == [int(before.stem[5:]) if damaged == 1 else 0]
    assert len(result["warnings"]) == damaged
    assert outcome(tmp_path / "a")[1:] == outcome(tmp_path / "whole")[1:]


def test_any_flipped_bit_is_noticed():
    data, rng = max((STORED / "checkpoints").iterdir()).read_bytes(), random.Random(0)
    sound = Checkpoint.decode(STORED, data)
    for position in rng.sample(range(20, len(data)), 300):
        changed = bytearray(data)
        changed[position] ^= 1 << rng.randrange(8)
        if read := Checkpoint.decode(STORED, bytes(changed)):  # Two spellings of one value.
            np.testing.assert_equal(vars(read), vars(sound))


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    shutil.copytree(STORED, tmp_path / "a")
    path = max((tmp_path / "a/checkpoints").iterdir())
    content = serialization.msgpack_restore(path.read_bytes()) | {"format": 3}
    path.write_bytes(serialization.msgpack_serialize(content))
    with pytest.raises(vmc.InputError, match="Upgrade"):
        vmc.load(tmp_path / "a")


def test_a_full_disk_fails_loudly_and_keeps_what_was_saved(command, tmp_path, monkeypatch):
    def full(file):
        if any(tmp_path.glob("a/checkpoints/*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stopped_at(STEPS, tmp_path / "a", 25)
    before = contents(tmp_path / "a/checkpoints")
    monkeypatch.setattr(os, "fsync", full)
    run = command("run", STEPS, "--out", "a")
    assert run.exit_code == 1 and "No space left" in run.stderr
    assert contents(tmp_path / "a/checkpoints") == before


def test_more_steps_go_on_at_the_final_rate(command, tmp_path):
    def run(out, *settings):
        options = [word for setting in settings for word in ("--set", f"optimizer.{setting}")]
        assert command("run", STEPS, "--out", out, *options).exit_code == 0
        return log_in(tmp_path / out)

    first = run("a", "final_rate_fraction=0")
    trained = vmc.load("a").params
    longer = run("a", "final_rate_fraction=0", "steps=70")
    assert longer[:60] == first and len(longer) == 70
    assert result_in(tmp_path / "a")["resumed_from"] == [60]
    np.testing.assert_array_equal(
        vmc.load("a").params["params"]["weights"], trained["params"]["weights"]
    )

    run("b"), run("b", "steps=70"), run("b", "steps=90")
    assert cli("run", "b/config.toml", "--out", "repeated").exit_code == 0
    assert outcome(tmp_path / "repeated") == outcome(tmp_path / "b")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("optimizer.steps=59", "optimizer.steps: 60 there, 59 here"),
        ("seed=1", "seed: 0 there, 1 here"),
        ("optimizer.solver=cg", '"cg" here'),
        ("ansatz.chunk_size=3", "3 here"),
        ("optimizer.horizon=30", "optimizer.horizon: not set there, 30 here"),
        ("symmetry.spin_inversion=1", 'symmetry.spin_inversion: "none" there, 1 here'),
    ],
)
def test_any_other_change_is_refused_and_shown(setting, words, command, tmp_path):
    stopped_at(STEPS, tmp_path / "a", 1)
    before = contents(tmp_path / "a")
    run = command("run", STEPS, "--out", "a", "--set", setting)
    assert run.exit_code == 2 and words in run.stderr
    assert contents(tmp_path / "a") == before


def test_the_config_in_the_folder_may_be_edited_for_more_steps_alone(tmp_path):
    run_until(STEPS, tmp_path)
    path = tmp_path / "config.toml"
    written = path.read_text()
    path.write_text(written.replace("J = 1.0", "J = 3.0"))
    assert "hamiltonian.j: 1.0 there, 3.0 here" in cli("run", path, "--out", tmp_path).stderr
    path.write_text(written.replace("steps = 60", "steps = 70"))
    assert cli("run", path, "--out", tmp_path).exit_code == 0 and steps_logged(tmp_path) == 70
    shutil.rmtree(tmp_path / "checkpoints")
    refused = cli("run", path, "--out", tmp_path, "--set", "optimizer.steps=80")
    assert "no sound checkpoint" in refused.stderr and result_in(tmp_path)["steps"] == 70


def test_another_machine_keeps_the_chunk_size_and_the_solver(tmp_path, monkeypatch):
    stopped_at(STEPS, tmp_path / "a", 1)
    before = (tmp_path / "a/config.toml").read_text()
    monkeypatch.setattr("ansatz.core.wavefunction.pick_chunk_size", lambda *_: 5)
    monkeypatch.setattr(
        "vmc.optimizers.settings.choose_solve_space", lambda asked, *_: asked.replace("auto", "cg")
    )
    assert run_until(STEPS, tmp_path / "a").steps == 60
    assert (tmp_path / "a/config.toml").read_text() == before


def test_a_live_folder_is_refused(command, tmp_path):
    with locked(tmp_path / "a"):
        run = command("run", STEPS, "--out", "a")
    assert run.exit_code == 2 and "another process" in run.stderr


def test_a_config_in_the_folder_is_not_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text(STEPS)
    assert cli("run", tmp_path / "config.toml", "--out", tmp_path).exit_code == 2
    assert (tmp_path / "config.toml").read_text() == STEPS


OWN = """
import flax.linen as nn
class Net(nn.Module):
    @nn.compact
    def __call__(self, s):
        return nn.tanh(nn.Dense(2)(s)).sum(axis=-1)
"""


def test_your_own_model_is_found_again_and_refused_once_edited(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "resumed_net.py").write_text(OWN)
    config = STEPS + "[ansatz]\nkind = 'resumed_net:Net'"
    assert command("run", config, "--out", "a", "--set", "optimizer.steps=0").exit_code == 0
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    sys.path.remove(str(tmp_path))
    del sys.modules["resumed_net"]
    assert "Dense_0" in vmc.load(tmp_path / "a").params["params"]
    del sys.modules["resumed_net"]
    (tmp_path / "resumed_net.py").write_text(OWN.replace("tanh", "gelu"))
    with pytest.raises(vmc.InputError, match="computes something else"):
        vmc.load(tmp_path / "a")


def test_a_stored_run_opens_and_goes_on(tmp_path):
    """The folder was written by format 1, and must never be written again."""
    model, params = vmc.load(STORED)
    hamiltonian = j1j2(chain(6), J2=0.3)
    matrix, configs = sector_matrix(hamiltonian)
    stored = result_in(STORED)
    true = rayleigh(matrix, model.apply(params, configs))
    assert abs(true - stored["energy"]) < 4 * stored["error"] < 0.01
    shutil.copytree(STORED, tmp_path / "a")
    more = "--out", tmp_path / "a", "--set", "optimizer.steps=45"
    assert cli("run", STORED / "config.toml", *more).exit_code == 0
    assert log_in(tmp_path / "a")[:40] == log_in(STORED)
    assert result_in(tmp_path / "a")["energy"] == pytest.approx(true, abs=0.01)


@thorough
def test_a_stored_run_of_format_2_opens_in_its_sector(x64):
    """Four bosons on a ring of four, each of whose sites is its own neighbour too."""
    folder = STORED.with_name("format_2")
    model, params = vmc.load(folder)
    b = annihilators(4, 3, are_fermions=False)
    n = [each.T @ each for each in b]
    hops = sum(b[i].T @ b[i - 1] for i in range(4))
    matrix = (sum(2 * (x @ x - x) - x for x in n) - hops - hops.T).toarray()
    true, stored = rayleigh(matrix, model.apply(params, basis(4, 3))), result_in(folder)
    assert stored["particles"] == 4
    assert abs(true - stored["energy"]) < 4 * stored["error"] < 0.1


def test_loading_says_what_is_amiss(tmp_path):
    with pytest.raises(vmc.InputError, match="is not a run"):
        vmc.load(tmp_path)
    stopped_at(STEPS, tmp_path / "a", 1)
    with pytest.warns(vmc.ModelWarning, match="not finished"):
        vmc.load(tmp_path / "a")
    assert json.loads((tmp_path / "a/run.json").read_text())["format"] == 2


@pytest.mark.parametrize(
    ("late", "error", "diverged"), [(-1.7, 0.01, True), (-1.9, 0.01, False), (-1.7, 0.1, False)]
)
def test_only_a_large_rise_outside_the_noise_is_divergence(late, error, diverged):
    energies = [-1.0] * 25 + [-2.0] * 25 + [late] * 20 + [5.0] * 5
    same = {"step": 1, "error": error, "skipped": False, "acceptance": 0.5, "variance": 0.1}
    rows = [same | {"energy": energy} for energy in energies]
    assert bool(symptom(rows, heisenberg(chain(4)))) == diverged


@pytest.mark.parametrize(("late", "diverged"), [(0.5, False), (1e4, True)])
def test_a_leap_of_the_variance_is_divergence_though_the_energy_falls(late, diverged):
    sound = {"step": 1, "energy": -2.0, "error": 0.01, "skipped": False, "acceptance": 0.5}
    rows = [sound | {"variance": 0.001}] * 40 + [sound | {"energy": -50.0, "variance": late}] * 10
    assert bool(symptom(rows, heisenberg(chain(4)))) == diverged


@pytest.mark.parametrize(
    "hamiltonian", [ising(chain(4), h=0), slow(heisenberg(chain(4), J=-1, total_sz="any"))]
)
def test_settling_in_a_classical_ground_state_is_no_divergence(hamiltonian):
    sampler = vmc.Metropolis(samples=32, final_samples=1024)
    result = vmc.ground_state(hamiltonian, sampler=sampler, steps=200, progress=False)
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-2)
    assert not any("diverged" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        ("[sampler]\nsamples = 16\n[optimizer]\nkind = 'sr'\nsteps = 0", "", None),
        (
            "[optimizer]\nsteps = 0",
            "[sampler]\nsamples = 16",
            "sampler.samples: 512 there, 16 here",
        ),
        ("J = 2\n[optimizer]\nsteps = 0", "", "hamiltonian.j: 2 there, 1.0 here"),
        ("[symmetry]\nmomentum = 1\n[optimizer]\nsteps = 0", "", 'momentum: 1 there, "none" here'),
        (
            "[[stages]]\nsteps = 1\n[[stages]]\nsteps = 1\noptimizer.learning_rate = 0.1",
            "[[stages]]\nsteps = 1\n[[stages]]\nsteps = 1\noptimizer.learning_rate = 0.2",
            "stages.2.optimizer.learning_rate: 0.1 there, 0.2 here",
        ),
    ],
    ids=["settings left out", "settings changed", "coupling", "quantum number", "stage"],
)
def test_keys_that_are_left_out_keep_their_values_unless_they_state_the_problem(
    first, then, words, tmp_path
):
    ring = SMALL.split("[sampler]")[0]
    with full_precision():
        stored = planned(tomllib.loads(ring + first), tmp_path)[1]
        held = Stored(RunFolder(tmp_path), info={"format": 2}, checkpoint=None, damage=[])
        arguments = held, stored, tomllib.loads(ring + then), tmp_path
        if words is None:
            assert steps_asked(*arguments) == 0
        else:
            with pytest.raises(vmc.InputError, match=re.escape(words)):
                steps_asked(*arguments)


def test_a_run_and_its_resume_each_prepare_their_stage_once(command):
    with (
        mock.patch("vmc.training.plan.prepare_stage", wraps=prepare_stage) as planned_once,
        mock.patch.object(Checkpoint, "decode", wraps=Checkpoint.decode) as decoded,
    ):
        for runs, steps in enumerate((2, 3), 1):
            run = command("run", SMALL, "--out", "a", "--set", f"optimizer.steps={steps}")
            assert run.exit_code == 0 and planned_once.call_count == runs
    assert decoded.call_count == 1
