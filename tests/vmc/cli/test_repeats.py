"""An option that is given twice, and a command that is repeated without an option."""

import json
import shutil
import tomllib

import pytest
from commands import RING, cli, log_in
from oracles import ROOT, thorough

from vmc.cli.measure import parsed_options
from vmc.config import changes
from vmc.support.errors import InputError

RELEASE = ROOT / "tests/releases/062e8ad"
EXACTLY = RING + "[sampler]\nkind = 'exact'\n[optimizer]\nsteps = 2\n"


@thorough
def test_each_only_is_measured(tmp_path):
    run = shutil.copytree(RELEASE / "runs/rbm", tmp_path / "run")
    (run / "observables.json").unlink()
    flags = ["--only", "magnetization", "--only", "dimers", "--region", "0", "--region", "2"]
    assert cli("measure", run, *flags, "--samples", 64).exit_code == 0
    measured = json.loads((run / "observables.json").read_text())
    assert {"mz", "dimer"} <= measured["observables"].keys()
    assert measured["region"] == [0, 2]


def test_repeats_add_up_or_are_refused():
    assert parsed_options(["a,b", "none", "c"], {}, None, [])["groups"] == ["a", "b", "c"]
    with pytest.raises(InputError, match="two errors"):
        parsed_options(None, {}, None, ["mz=0.1", "mz=0.2"])
    assert (
        "takes one path" in cli("measure", ".", *["--fidelity-with=a", "--fidelity-with=b"]).stderr
    )
    assert "takes one path" in cli("check", RELEASE / "rbm.toml", "--draw=a", "--draw=b").stderr


@pytest.mark.parametrize(
    ("done", "wanted"), [("quick", "normal"), ("normal", "normal"), ("high", "high")]
)
def test_a_config_with_no_effort_asks_for_at_least_the_normal_one(done, wanted, tmp_path):
    assert changes.effort_asked(tmp_path, {"effort": done}, {}) == wanted


def effort_in(run):
    return tomllib.loads((run / "config.toml").read_text())["effort"]


@thorough
def test_a_quick_run_goes_on_to_normal_effort(command, tmp_path):
    assert command("run", EXACTLY, "--out", "run", "--set", "effort=quick").exit_code == 0
    quick = log_in(tmp_path / "run")
    assert command("run", EXACTLY, "--out", "run").exit_code == 0
    normal = log_in(tmp_path / "run")
    assert effort_in(tmp_path / "run") == "normal"
    assert normal[:2] == quick != normal
    assert "already holds" in command("run", EXACTLY, "--out", "run").stdout


@pytest.mark.slow
def test_so_does_a_quick_sweep(command, tmp_path):
    config = EXACTLY + "[sweep]\n'hamiltonian.J' = [1.0]\n"
    assert command("sweep", config, "--out", "scan", "--set", "effort=quick").exit_code == 0
    assert "1 to do" in command("sweep", config, "--out", "scan").stdout
    (run,) = tmp_path.glob("scan/runs/*")
    assert effort_in(run) == "normal"
    assert "0 to do" in command("sweep", config, "--out", "scan").stdout
    assert command("sweep", config, "--out", "scan", "--set", "effort=quick").exit_code == 2
