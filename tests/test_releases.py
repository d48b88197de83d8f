"""Programs written against a release keep working, and what it stored keeps opening.

Each folder of tests/releases was written by that release, through tests/releases/pin.py.
"""

import json
import shutil
import sys
import warnings

import jax
import numpy as np
import pandas as pd
import public_surface
import pytest
from commands import cli, contents, log_in, result_in
from oracles import ROOT, thorough

import ansatz
import vmc
from vmc.optimizers import settings as optimizers
from vmc.presets import defaults

RELEASES = sorted(path.parent for path in ROOT.glob("tests/releases/*/runs.json"))
QUICK_TO_TRAIN = ("rbm", "own_model", "unfinished")
# Since the release, on purpose. The changelog has each.
CHANGED_DEFAULTS = {("vmc.measure", "max_samples"): "None"}


def pinned(release, name):
    return json.loads((release / f"{name}.json").read_text())


RUNS = [
    (release, name, recorded)
    for release in RELEASES
    for name, recorded in pinned(release, "runs").items()
    if recorded
]


@pytest.fixture
def project(release, tmp_path, monkeypatch):
    """A copy of the release's folder, at another path, and under other defaults."""
    shutil.copytree(release, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(optimizers, "SHIFT", 0.5)
    monkeypatch.setattr(optimizers.SR, "_relative_rate", lambda *_: 0.123)
    monkeypatch.setattr(defaults, "symmetry", lambda *_: vmc.Symmetry(spin_inversion="auto"))
    return tmp_path / "project"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_name_takes_the_arguments_that_it_took(release):
    today = public_surface.names()
    for name, then in pinned(release, "names").items():
        assert set(then.get("members", [])) <= set(today[name].get("members", [])), name
        old, new = then.get("arguments", []), today[name].get("arguments", [])
        by_position = [entry[:2] for entry in old if entry[1].startswith("POSITIONAL")]
        assert [entry[:2] for entry in new[: len(by_position)]] == by_position, name
        defaults_today = {argument: default for argument, _, default in new}
        for argument, _, default in old:
            default = CHANGED_DEFAULTS.get((name, argument), default)
            assert defaults_today.pop(argument) == default or default is None, (name, argument)
        assert None not in defaults_today.values(), f"{name} has a new argument with no default"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("kind", ["flags", "config_keys"])
def test_every_flag_and_config_key_is_still_taken(release, kind):
    today = getattr(public_surface, kind)()
    for place, then in pinned(release, kind).items():
        assert set(then) <= set(today[place]), place


def cases(quick):
    return [
        pytest.param(*run, id=f"{run[0].name}-{run[1]}", marks=[] if quick(run[1]) else thorough)
        for run in RUNS
    ]


@pytest.mark.parametrize(("release", "name", "recorded"), cases(lambda name: "flow" not in name))
def test_a_stored_run_holds_the_same_state_and_prints_the_same_result(project, name, recorded):
    before = contents(project / "runs")
    with warnings.catch_warnings(action="ignore", category=vmc.ModelWarning):
        model, params = vmc.load(f"runs/{name}")
    with jax.enable_x64(True):
        log_psi = np.asarray(model.apply(params, np.array(recorded["configs"])), complex)
    real, imaginary = np.array(recorded["log_psi"])
    np.testing.assert_allclose(np.exp(log_psi - real - 1j * imaginary), 1, atol=3e-4)  # float32
    if recorded["printed"]:
        assert cli("run", f"{name}.toml", "--out", f"runs/{name}").stdout == recorded["printed"]
        assert vmc.Result(**result_in(project / "runs" / name)).verdict is None
    after = contents(project / "runs")
    assert {path: after[path] for path in before} == before


@pytest.mark.parametrize(("release", "name", "recorded"), cases(QUICK_TO_TRAIN.__contains__))
def test_a_stored_run_trains_on_from_its_first_config(project, name, recorded):
    out = project / "runs" / name
    log, more = log_in(out), ["--set", "optimizer.steps=70"] if recorded["printed"] else []
    config = (out / "config.toml").read_text()
    run = cli("run", f"{name}.toml", "--out", out, *more)
    assert run.exit_code == 0, run.stderr
    longer, result = log_in(out), result_in(out)
    assert longer[: len(log)] == log and len(longer) == (70 if more else 60)
    changed = set(config.splitlines()) - set((out / "config.toml").read_text().splitlines())
    assert all(line.startswith("steps = ") for line in changed)
    noise = np.hypot(np.median([row["error"] for row in log[-5:]]), result["error"])
    assert result["energy"] < np.median([row["energy"] for row in log[-5:]]) + 4 * noise
    assert result["resumed_from"] == [len(log)] and result["verdict"]


@thorough
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["sweep", "search"])
def test_a_stored_sweep_lists_the_same_results_and_trains_on(project, name):
    def table():
        return pd.read_csv(project / "runs" / name / "results.csv")

    then = table()
    assert cli("status", f"runs/{name}").exit_code == 0
    pd.testing.assert_frame_equal(table()[then.columns], then)
    assert table()["verdict"].isna().all()
    run = cli("sweep", f"{name}.toml", "--out", f"runs/{name}", "--set", "optimizer.steps=25")
    assert run.exit_code == 0, run.stdout
    assert table()["steps"].tolist() == [25, 25] and table()["verdict"].notna().all()
    assert table()["energy"].tolist() == pytest.approx(then["energy"].tolist(), rel=0.05)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_a_stored_flow_follows_the_callers_precision_without_a_warning(release, project):
    recorded, (model, params) = pinned(release, "runs")["gaussian"], vmc.load("runs/gaussian")
    configs = np.array(recorded["configs"])
    for log_psi in (model.apply(params, configs), ansatz.chunked_apply(model, params, configs)):
        np.testing.assert_allclose(log_psi, recorded["log_psi"][0], rtol=1e-5)
    assert model.draw(params, jax.random.key(0), (2, 3)).dtype == np.float32


@thorough
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_stored_observables_are_reported_and_kept(project):
    path = project / "runs/rbm/observables.json"
    then = json.loads(path.read_text())["observables"]
    assert cli("report", "runs/rbm").exit_code == 0
    assert "renyi2" in (project / "runs/rbm/report.html").read_text()
    assert cli("measure", "runs/rbm", "--only", "none").exit_code == 0
    assert json.loads(path.read_text())["observables"]["ss"] == then["ss"]
