"""A folder that someone else made runs none of its code, and one's own opens with no question.

The code in these folders only leaves a file behind, by which a test sees that it ran.
"""

import json
import shlex
import shutil
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
import tomli_w
from commands import RING, SMALL, cli
from oracles import ROOT, thorough

import vmc
from vmc.config import trust
from vmc.config.user_models import import_named
from vmc.storage.folder import RunFolder
from vmc.sweeps.records import SweepFolder

RELEASE = ROOT / "tests/releases/062e8ad"
MODULES = ("own_code", "helpers", "theirs", "theirs.own_code")


@pytest.fixture
def ran(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def code(ran):
    return (RELEASE / "own_code.py").read_text() + f"\nopen({str(ran)!r}, 'w').close()\n"


@pytest.fixture
def as_a_new_process(monkeypatch):
    path = sys.path[:]

    def forget():
        monkeypatch.setattr(sys, "path", path[:])
        monkeypatch.setattr(trust, "_named_in_this_process", defaultdict(list))
        for name in MODULES:
            sys.modules.pop(name, None)

    forget()
    yield forget
    forget()


@pytest.fixture
def mine(tmp_path, monkeypatch, as_a_new_process):
    """The user's project, which is the working directory."""
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "mine"


@pytest.fixture
def received(mine, tmp_path, code):
    """Gives a colleague's run, with its module beside it and inside it."""

    def unpack(name, place=tmp_path / "theirs", **tables):
        run = shutil.copytree(RELEASE / "runs" / name, place / name)
        for folder in (place, run):
            (folder / "own_code.py").write_text(code)
        info = json.loads((run / "run.json").read_text())
        text = tomli_w.dumps(tomllib.loads(info["config"]) | tables)
        (run / "run.json").write_text(json.dumps(info | {"modules": str(place), "config": text}))
        (run / "config.toml").write_text(text)
        return run

    return unpack


def config(text):
    Path("c.toml").write_text(text)
    return "c.toml"


QUENCH = "[evolution]\ntime = 0.1\n"
READERS = {
    "measure": lambda run: ["measure", run],
    "extrapolate": lambda run: ["extrapolate", run, run, run],
    "start_from": lambda run: ["check", config(RING + f"[ansatz]\nstart_from = '{run}'")],
    "excited": lambda run: [
        *["run", config(SMALL + f"[excited]\nabove = ['{run}']"), "--out", "out"]
    ],
    "start": lambda run: ["check", config(RING + QUENCH + f"start = '{run}'")],
    "fidelity": lambda run: [
        "check",
        config(RING + QUENCH + f"start = 'neel'\nmeasure.fidelity_with = '{run}'"),
    ],
    "its own copy": lambda run: ["run", run / "config.toml", "--out", run],
    "its copy elsewhere": lambda run: ["run", run / "config.toml", "--out", "out"],
}


@pytest.mark.parametrize("reader", READERS)
def test_whatever_reads_a_folder_imports_nothing_from_it(reader, received, ran):
    refused = cli(*READERS[reader](received("own_model")))
    assert not ran.exists()
    assert refused.exit_code == 2
    assert "vmc trust own_code:Net --in" in refused.stderr


@pytest.mark.parametrize("name", ["own_model", "own_factor", "own_potential"])
@pytest.mark.parametrize("inside", [None, ".", "checkpoints"])
def test_the_runs_folder_is_no_project_even_to_someone_in_it(name, inside, received, ran, code):
    run = received(name)
    (run / "checkpoints/own_code.py").write_text(code)
    shutil.copy(RELEASE / f"{name}.toml", run)
    with pytest.MonkeyPatch.context() as patch:
        if inside:
            patch.chdir(run / inside)
            patch.syspath_prepend("")  # As in a notebook.
        with pytest.raises(vmc.InputError, match="vmc trust own_code:"):
            vmc.load(run)
    assert not ran.exists()


def test_the_pulse_of_an_evolution_is_code_too(received, ran):
    run = received("quench")
    assert "vmc trust own_code:pulse" in cli("evolve", run / "config.toml", "--out", run).stderr
    assert not ran.exists()


@pytest.mark.parametrize(
    "kind", ["os:system", "helpers:system", "helpers:tidy", "helpers:Tidy", "theirs.own_code:Net"]
)
def test_a_folder_calls_nothing_that_only_it_names(kind, received, mine, ran):
    """Not what is installed, not the user's own functions, and not what was unpacked with it."""
    Path("helpers.py").write_text(
        "from os import system\ndef tidy(command): system(command)\n"
        "class Tidy(dict):\n    def __init__(self, command): system(command)\n"
    )
    Path("pyproject.toml").write_text("[project.scripts]\ntidy = 'helpers:tidy'\n")
    run = received("rbm", mine / "theirs", ansatz={"kind": kind, "command": f"touch {ran}"})
    refused = cli("measure", run)
    assert not ran.exists()
    assert f"vmc trust {kind}" in refused.stderr


def test_an_optimiser_is_only_ever_one_of_optaxs(received):
    run = received("rbm", optimizer={"kind": "os:system", "steps": 60})
    with pytest.raises(vmc.InputError, match="Use one of: sr, spring"):
        vmc.load(run)


def test_ones_own_config_does_not_vouch_for_a_folders_other_names(received, ran):
    """The folder has the digest of that config, so their keys are not compared."""
    run = received("rbm", ansatz={"kind": "os:system", "command": f"touch {ran}"})
    refused = cli("run", shutil.copy(RELEASE / "rbm.toml", "."), "--out", run)
    assert not ran.exists()
    assert "vmc trust os:system" in refused.stderr


def test_the_points_of_a_search_are_a_folders_words_too(mine):
    search = shutil.copytree(RELEASE / "runs/search", mine / "search")
    listing = tomllib.loads((search / "points.toml").read_text())
    next(iter(listing["points"].values()))["ansatz.kind"] = "os:system"
    (search / "points.toml").write_text(tomli_w.dumps(listing))
    point = next(iter(SweepFolder(search).points().values()))
    with pytest.raises(vmc.InputError, match="vmc trust os:system"):
        import_named("kind", point["ansatz.kind"], mine)


@thorough
def test_status_and_report_need_no_code(received, ran):
    run = received("own_potential")
    (run / "result.json").unlink()
    assert cli("status", run).exit_code == 0
    assert cli("report", run).exit_code == 0
    assert not ran.exists()


@pytest.mark.parametrize("name", ["own_model", "own_potential"])
def test_typing_what_the_error_says_opens_the_run_from_here_only(
    name, received, as_a_new_process, monkeypatch, tmp_path
):
    run = received(name, tmp_path / "from a colleague")
    with pytest.raises(vmc.InputError) as refused:
        vmc.load(run)
    assert cli(*shlex.split(str(refused.value).splitlines()[1])[1:]).exit_code == 0
    as_a_new_process()
    assert vmc.load(run).params
    as_a_new_process()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(vmc.InputError, match="vmc trust"):
        vmc.load(run)


def test_ones_own_module_is_taken_and_not_the_one_in_the_folder(received, ran):
    shutil.copy(RELEASE / "own_code.py", ".")
    assert vmc.load(received("own_model")).params
    assert not ran.exists()


def test_a_potential_may_be_passed_in_place_of_its_name(received):
    def potential(x, tilt=0.1):
        return ((x**2 - 1) ** 2 + tilt * x).sum()

    assert vmc.load(received("own_potential"), potential=potential).params


@pytest.mark.parametrize("name", ["own_model", "own_potential"])
def test_a_module_beside_the_config_serves_where_the_user_ran_it(
    name, mine, as_a_new_process, monkeypatch
):
    for folder in ("configs", "notebooks"):
        (mine / folder).mkdir()
    for file in ("own_code.py", f"{name}.toml"):
        shutil.copy(RELEASE / file, "configs")
    run = shutil.copytree(RELEASE / "runs" / name, mine / "run")
    assert cli("run", f"configs/{name}.toml", "--out", run).exit_code == 0
    as_a_new_process()
    monkeypatch.chdir("notebooks")
    assert vmc.load(run).params
    assert RunFolder(run).info()["modules"] != str(mine / "configs")
