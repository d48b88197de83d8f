"""Programs written against a release keep working, and what it stored keeps opening.

Each folder of tests/releases was written by that release, through tests/releases/pin.py.
"""

import json
import re
import shutil
import sys
import warnings

import jax
import numpy as np
import pandas as pd
import public_surface
import pytest
from commands import cli, contents, log_in, result_in
from oracles import ROOT, further, slow, thorough

import ansatz
import vmc
from vmc.families.rbm import RBMFamily
from vmc.optimizers import settings as optimizers

RELEASES = sorted(path.parent for path in ROOT.glob("tests/releases/*/runs.json"))
FIRST, SECOND = (ROOT / "tests/releases" / name for name in ("842655e", "062e8ad"))
# The runs that the quick tests take, and those that the thorough ones do. None stands for all the
# others, which are otherwise slow.
TO_OPEN = {
    FIRST: (None, ("circle_flow", "coupling_flow", "ring_flow")),
    SECOND: (("own_factor", "own_potential", "ring_in_a_field"), None),
}
TO_TRAIN = {
    FIRST: (("rbm", "own_model", "unfinished"), None),
    SECOND: ((), ("own_factor", "unfinished_in_a_field")),
}
TO_MEASURE = {FIRST: ((), ()), SECOND: ((), ("matrix_product", "own_model"))}
later_releases_are_slow = pytest.mark.parametrize(
    "release", [FIRST, slow(SECOND)], ids=lambda path: path.name
)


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
    monkeypatch.delitem(sys.modules, "own_code", raising=False)  # Each release has its own.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(optimizers, "SHIFT", 0.5)
    monkeypatch.setattr(optimizers.SR, "_relative_rate", lambda *_: 0.123)
    monkeypatch.setattr(
        RBMFamily, "default_symmetry", lambda *_: vmc.Symmetry(spin_inversion="auto")
    )
    return tmp_path / "project"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("kind", ["flags", "config_keys"])
def test_every_flag_and_config_key_is_still_taken(release, kind):
    today = getattr(public_surface, kind)()
    for place, then in pinned(release, kind).items():
        assert set(then) <= set(today[place]), place


def cases(chosen):
    def marks(release, name):
        quick, in_ci = chosen[release]
        if name in (in_ci or ()):
            return thorough
        if quick is None or name in quick:
            return []
        return thorough if in_ci is None else pytest.mark.slow

    return [pytest.param(*run, id=f"{run[0].name}-{run[1]}", marks=marks(*run[:2])) for run in RUNS]


@pytest.mark.parametrize(("release", "name", "recorded"), cases(TO_OPEN))
def test_a_stored_run_holds_the_same_state_and_prints_the_same_result(
    release, project, name, recorded
):
    before = contents(project / "runs")
    with warnings.catch_warnings(action="ignore", category=vmc.ModelWarning):
        model, params = vmc.load(f"runs/{name}")
    with jax.enable_x64(True):
        log_psi = np.asarray(model.apply(params, np.array(recorded["configs"])), complex)
    real, imaginary = np.array(recorded["log_psi"])
    is_node = np.isneginf(real)
    assert (log_psi.real[is_node] < real.max() - 10).all()
    ratios = np.exp(log_psi[~is_node] - (real + 1j * imaginary)[~is_node])
    np.testing.assert_allclose(ratios, 1, atol=3e-4)  # float32
    if recorded["printed"]:
        printed = cli("run", f"{name}.toml", "--out", f"runs/{name}").stdout
        # Today the line of the sector names the total Sᶻ too.
        printed = re.sub(
            r"(?m)^sector +total_sz = [-.\d]+\n|total_sz = [-.\d]+, (?=[a-z_]+ = )", "", printed
        )
        assert printed == recorded["printed"].replace("the other Sz sectors", "the other sectors")
        assert (vmc.Result(**result_in(project / "runs" / name)).verdict is None) == (
            release == FIRST
        )
    after = contents(project / "runs")
    assert {path: after[path] for path in before} == before


# The lines that must be written otherwise today, to mean the Hamiltonian that they meant.
MIGRATED = {"own_image": ["double_bonds"], "within_no_pair": ["terms", '{ operators = "Sz Sz"']}


@pytest.mark.parametrize(("release", "name", "recorded"), cases(TO_TRAIN))
def test_a_stored_run_trains_on_from_its_first_config(project, name, recorded):
    out = project / "runs" / name
    log, more = log_in(out), ["--set", "optimizer.steps=70"] if recorded["printed"] else []
    config = (out / "config.toml").read_text()
    run = cli("run", f"{name}.toml", "--out", out, *more)
    assert run.exit_code == 0, run.stderr
    longer, result = log_in(out), result_in(out)
    assert longer[: len(log)] == log and len(longer) == (70 if more else 60)
    changed = set(config.splitlines()) - set((out / "config.toml").read_text().splitlines())
    assert all(line.lstrip().startswith(("steps = ", *MIGRATED.get(name, ()))) for line in changed)
    noise = np.hypot(np.median([row["error"] for row in log[-5:]]), result["error"])
    assert result["energy"] < np.median([row["energy"] for row in log[-5:]]) + 4 * noise
    assert result["resumed_from"] == [len(log)] and result["verdict"]


@pytest.mark.parametrize(("release", "name", "recorded"), cases(TO_MEASURE))
def test_a_stored_run_is_measured_at_the_energy_that_it_had(project, name, recorded):
    out = project / "runs" / name
    run = cli("measure", out, "--only", "none", "--samples", 2048)
    assert run.exit_code == 0, run.stderr
    found = json.loads((out / "observables.json").read_text())["observables"]["energy"]
    then = result_in(out) if recorded["printed"] else log_in(out)[-1]
    noise = np.hypot(found["error"], then["error"]) + 1e-4 * abs(then["energy"])
    # An unfinished run has taken a step since its last row.
    assert abs(found["value"] - then["energy"]) < 5 * noise + (0 if recorded["printed"] else 0.05)
    if recorded["printed"] and then["exact_energy"] is not None and found["exact"] is not None:
        assert found["exact"] == pytest.approx(then["exact_energy"])  # It is the same H.


@thorough
@pytest.mark.parametrize("release", [SECOND], ids=lambda path: path.name)
def test_a_stored_evolution_keeps_its_curve_and_goes_on(project):
    out = project / "runs/quench"
    then = pd.read_csv(out / "evolution.csv")
    assert cli("status", out).exit_code == 0
    run = cli("evolve", "quench.toml", "--out", out, "--set", "evolution.time=0.3")
    assert run.exit_code == 0, run.stderr
    curve = pd.read_csv(out / "evolution.csv")
    pd.testing.assert_frame_equal(curve[then.columns][:3], then)
    assert curve["time"].tolist() == pytest.approx([0, 0.1, 0.2, 0.3])
    assert curve["mx"][3] == pytest.approx(curve["mx_exact"][3], abs=0.05)


@thorough
@later_releases_are_slow
@pytest.mark.parametrize("name", ["sweep", "search"])
def test_a_stored_sweep_lists_the_same_results_and_trains_on(release, project, name):
    def table():
        return pd.read_csv(project / "runs" / name / "results.csv")

    then = table()
    assert cli("status", f"runs/{name}").exit_code == 0
    pd.testing.assert_frame_equal(table()[then.columns], then)
    assert table()["verdict"].isna().all() == (release == FIRST)
    run = cli("sweep", f"{name}.toml", "--out", f"runs/{name}", "--set", "optimizer.steps=25")
    assert run.exit_code == 0, run.stdout
    assert table()["steps"].tolist() == [25, 25] and table()["verdict"].notna().all()
    assert table()["energy"].tolist() == pytest.approx(then["energy"].tolist(), rel=0.05)


@later_releases_are_slow
@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_a_stored_flow_follows_the_callers_precision_without_a_warning(release, project):
    recorded, (model, params) = pinned(release, "runs")["gaussian"], vmc.load("runs/gaussian")
    configs = np.array(recorded["configs"])
    for log_psi in (model.apply(params, configs), ansatz.chunked_apply(model, params, configs)):
        np.testing.assert_allclose(log_psi, recorded["log_psi"][0], rtol=1e-5)
    assert model.draw(params, jax.random.key(0), (2, 3)).dtype == np.float32


@thorough
@later_releases_are_slow
def test_stored_observables_are_reported_and_kept(project):
    path = project / "runs/rbm/observables.json"
    then = json.loads(path.read_text())["observables"]
    assert cli("report", "runs/rbm").exit_code == 0
    assert "renyi2" in (project / "runs/rbm/report.html").read_text()
    assert cli("measure", "runs/rbm", "--only", "none").exit_code == 0
    assert json.loads(path.read_text())["observables"]["ss"] == then["ss"]


@thorough
@pytest.mark.parametrize("release", [SECOND], ids=lambda path: path.name)
def test_a_stored_run_keeps_its_sector_and_says_that_another_is_lower(project):
    out = project / "runs/unfinished_in_a_field"
    assert cli("run", out / "config.toml", "--out", out).exit_code == 0
    result = result_in(out)
    assert (result["total_sz"], result["verdict"]) == (0, "unconverged")
    assert any("total_sz = 1 lies lower" in warning for warning in result["warnings"])
    lowest = "--set", "hamiltonian.total_sz=lowest"
    assert "0.0 there, 1.0 here" in cli("run", f"{out.name}.toml", "--out", out, *lowest).stderr


@pytest.mark.parametrize("release", [SECOND], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("name", "is_another_today"),
    [
        ("joined_twice", False),
        further("within_no_pair", False),
        further("own_image", True),
        further("twist_on_listed_sites", True),
        further("open_bosons", False),
    ],
)
def test_a_stored_run_goes_on_with_the_hamiltonian_that_it_had(project, name, is_another_today):
    out = project / "runs" / name
    then = result_in(out)
    run = cli("run", out / "config.toml", "--out", out, "--set", "optimizer.steps=21")
    assert run.exit_code == 0, run.stderr
    result = result_in(out)
    assert result["exact_energy"] == pytest.approx(then["exact_energy"])
    assert any("keeps the Hamiltonian" in x for x in result["warnings"]) == is_another_today
    assert (
        "already holds"
        in cli("run", f"{name}.toml", "--out", out, "--set", "optimizer.steps=21").stdout
    )
