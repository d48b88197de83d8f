"""Each file of a run and of a sweep, damaged in each way, under each command."""

import json
import shutil
import tomllib

import pandas as pd
import pytest
import tomli_w
from commands import cli, log_in, result_in
from oracles import ROOT, thorough

RELEASE = ROOT / "tests/releases/842655e"
LAST = "checkpoints/step_0000000060.msgpack"
RUN_FILES = ["run.json", "result.json", "observables.json", "log.jsonl", "config.toml", LAST]
SWEEP_FILES = ["points.toml", "sweep.toml", "results.csv", "RUN/result.json", "RUN/run.json"]


def with_other_types(path):
    """The same keys, each with a list for its value."""
    if path.suffix == ".toml":
        return tomli_w.dumps(dict.fromkeys(tomllib.loads(path.read_text()), (1,))).encode()
    if path.suffix != ".json":
        return b'{"step": "one"}\n'
    return json.dumps(dict.fromkeys(json.loads(path.read_text()), (1,))).encode()


DAMAGE = {
    "removed": None,
    "empty": lambda path: b"",
    "halved": lambda path: path.read_bytes()[: path.stat().st_size // 2],
    "cut at a line": lambda path: b"".join(path.read_bytes().splitlines(True)[:4]),
    "no keys": lambda path: b"a = 1\n" if path.suffix == ".toml" else b"{}\n",
    "a list": lambda path: b"[1, 2]\n",
    "other types": with_other_types,
    "not text": lambda path: b"\xff\xfe\x00\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("vmc.reports.page._images", lambda path, plots: list(plots)[:0])
    return tmp_path / "project"


def damage(path, how):
    if DAMAGE[how]:
        path.write_bytes(DAMAGE[how](path))
    else:
        path.unlink()


def cases(files, quick):
    return [
        pytest.param(name, how, marks=[] if (name, how) in quick else thorough)
        for name in files
        for how in DAMAGE
    ]


def is_clear_refusal(run, name):
    """`cli` lets any other exception through, so there has been no traceback."""
    return run.exit_code == 2 and (name.split("/")[-1] in run.stderr or "checkpoint" in run.stderr)


QUICK_RUN = [("result.json", "no keys"), ("log.jsonl", "halved"), (LAST, "removed")]


@pytest.mark.parametrize(("name", "how"), cases(RUN_FILES, QUICK_RUN))
def test_each_command_on_a_damaged_run_is_right_or_refuses(name, how, project):
    out = project / "runs/rbm"
    result, log = result_in(out), log_in(out)
    measured = json.loads((out / "observables.json").read_text())["observables"]
    damage(out / name, how)

    status = cli("status", out)
    if (name, how) == ("result.json", "removed"):
        assert status.exit_code == 0 and "finished" not in status.stdout
    elif not is_clear_refusal(status, name):
        assert name in status.stdout or f"{result['energy']:.7f}" in status.stdout
    if not is_clear_refusal(report := cli("report", out), name):
        assert report.exit_code == 0 and "at step 60 of 60" in (out / "report.html").read_text()
    if not is_clear_refusal(measure := cli("measure", out, "--only", "none", "--no-exact"), name):
        assert measure.exit_code == 0 and name != LAST
        now = json.loads((out / "observables.json").read_text())
        assert now["step"] == 60 and now["observables"]["energy"]["value"] < -1.999
    if name != "observables.json":
        assert (
            json.loads((out / "observables.json").read_text())["observables"]["ss"]
            == measured["ss"]
        )

    run = cli("run", "rbm.toml", "--out", out)
    if name == "run.json":
        assert is_clear_refusal(run, name)
    else:
        assert run.exit_code == 0 and len(log_in(out)) == len(log) and (out / LAST).exists()
        assert result_in(out)["energy"] == pytest.approx(result["energy"], abs=1e-3)


@pytest.mark.parametrize(("name", "how"), cases(SWEEP_FILES, [("points.toml", "cut at a line")]))
def test_each_command_on_a_damaged_sweep_is_right_or_refuses(name, how, project):
    out = project / "runs/sweep"
    first = min(out.glob("runs/*"))
    damage(out / name.replace("RUN", f"runs/{first.name}"), how)
    file = name.split("/")[-1]

    if not is_clear_refusal(status := cli("status", out), file):
        assert status.exit_code == 0 and len(pd.read_csv(out / "results.csv")) == 2
    if not is_clear_refusal(report := cli("report", out), file):
        assert report.exit_code == 0 and " of 2 runs" in (out / "report.html").read_text()
    if not is_clear_refusal(measure := cli("measure", out, "--only", "none", "--no-exact"), file):
        assert measure.exit_code == 0
        assert (
            first / "observables.json"
        ).exists() or f"{first.name} is left out" in measure.stderr


@thorough
@pytest.mark.parametrize(
    ("name", "how", "exit_code"),
    [
        ("RUN/result.json", "no keys", 0),
        ("RUN/checkpoints/step_0000000020.msgpack", "halved", 0),
        ("points.toml", "cut at a line", 0),
        ("RUN/run.json", "halved", 1),
        ("sweep.toml", "empty", 2),
    ],
)
def test_a_sweep_mends_what_it_can_and_says_what_it_cannot(name, how, exit_code, project):
    out = project / "runs/sweep"
    damage(out / name.replace("RUN", f"runs/{min(out.glob('runs/*')).name}"), how)
    run = cli("sweep", "sweep.toml", "--out", out)
    assert run.exit_code == exit_code
    if exit_code:
        assert name.split("/")[-1] in run.stdout + run.stderr
    else:
        assert pd.read_csv(out / "results.csv")["energy"].tolist() == pytest.approx(
            [-2, -4], rel=0.03
        )
        assert cli("measure", out, "--only", "none", "--no-exact").exit_code == 0


def test_a_search_rebuilds_its_list_of_trials(project):
    from vmc.sweeps.records import SweepFolder

    folder = SweepFolder(project / "runs/search")
    assert folder.begun_trials(folder.plan()) == folder.points()


def test_what_was_measured_on_an_earlier_state_is_kept(project):
    out = project / "runs/rbm"
    before = (out / "observables.json").read_bytes()
    assert cli("run", "rbm.toml", "--out", out, "--set", "optimizer.steps=61").exit_code == 0
    assert cli("measure", out, "--only", "none", "--no-exact").exit_code == 0
    assert (out / "observables_step_60.json").read_bytes() == before
    assert "ss" not in json.loads((out / "observables.json").read_text())["observables"]
