"""A projection in a run's folder, and at the end of a run."""

import itertools
import json
import shutil
import signal
import tomllib
from pathlib import Path

import pytest
from commands import cli, ended, planned, result_in, run_stopping, started, steps_logged, wait_for
from oracles import thorough

import vmc
from vmc.runs.projection import project_run
from vmc.runs.runner import Watching
from vmc.storage.folder import RunFolder
from vmc.support.devices import full_precision
from vmc.support.errors import Stopped

# The Heisenberg rings of 10 and 32, by the Bethe ansatz.
EXACT = {10: -4.515446354, 32: -14.2065274}


def ring(sites, top="", model='"heisenberg"'):
    return f"""{top}
[lattice]
kind = "chain"
extent = [{sites}]
[hamiltonian]
model = {model}
[ansatz]
kind = "rbm"
alpha = 1
[sampler]
samples = 128
final_samples = 4096
[optimizer]
steps = 40
"""


def projected(folder):
    return json.loads((folder / "gfmc.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    run_stopping(ring(10), folder, None, verbose=False)
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    return lambda name: Path(shutil.copytree(trained, tmp_path / name))


@thorough
def test_a_stopped_or_killed_projection_resumes_to_the_same_result(copy):
    whole, broken, arguments = copy("whole"), copy("broken"), ["--precision", 1e-4]
    assert cli("gfmc", whole, *arguments).exit_code == 0
    for asks in (1, 4, 3):
        count = itertools.count()
        stop = Watching(
            verbose=False, should_stop=lambda count=count, asks=asks: next(count) >= asks
        )
        with pytest.raises(Stopped):
            project_run(broken, precision=1e-4, watching=stop)
    (folder,) = (broken / "gfmc").iterdir()
    goal = steps_logged(folder) + 4
    process = started("gfmc", broken, *arguments, "--save-every", 0)
    wait_for(lambda: steps_logged(folder) >= goal, process)
    process.kill()
    assert ended(process)[0] == -signal.SIGKILL and not (broken / "gfmc.json").exists()
    assert cli("gfmc", broken, *arguments).exit_code == 0
    assert projected(broken) == projected(whole)
    assert projected(whole)["energy"] == pytest.approx(EXACT[10], abs=4 * projected(whole)["error"])


@thorough
def test_a_finer_precision_goes_on_and_a_coarser_one_takes_nothing_away(copy):
    folder = copy("run")
    before = result_in(folder)
    coarse, fine, again = (vmc.gfmc(folder, x, progress=False) for x in (1e-3, 1e-4, 1e-3))
    assert fine.error <= 1e-4 * abs(fine.energy) and fine.hops > 2 * coarse.hops
    assert again.summary() == fine.summary() == projected(folder)
    assert len(list((folder / "gfmc").iterdir())) == 1
    assert result_in(folder) == before and RunFolder(folder).result()["gfmc_energy"] == fine.energy

    options = {"functions": {"odd": lambda s: s[0]}, "walkers": 128, "progress": False}
    poorer = vmc.gfmc(folder, {"energy": 1e-2, "odd": 0.1}, **options)
    assert "no precision fits" in poorer.warnings[0] and "keeps" in poorer.warnings[1]
    stored = projected(folder)
    assert stored["energy"] == fine.energy and {"odd", "szsz"} <= stored["observables"].keys()


@thorough
def test_a_run_too_large_to_diagonalise_ends_with_it_and_measures_its_verdict(command, monkeypatch):
    monkeypatch.setattr("vmc.training.ending.SHARE_OF_BUDGET", 0.02)
    printed = command("run", ring(32), "--out", "run").output
    result = result_in(Path("run"))
    energy, error = result["gfmc_energy"], result["gfmc_error"]
    assert energy == pytest.approx(EXACT[32], abs=4 * error) and error < 1e-3 * abs(energy)
    assert result["energy"] > energy + 0.1 and projected(Path("run"))["energy"] == energy
    assert result["excess"] == pytest.approx((result["energy"] - energy) / result["excess_scale"])
    first = next(line for line in printed.splitlines() if line.startswith("energy"))
    assert first.endswith("by exact projection")


@pytest.mark.parametrize(
    ("config", "is_projected"),
    [
        (ring(32), True),
        (ring(32, "gfmc = false"), False),
        (ring(32, "effort = 'quick'"), False),
        (ring(10), False),
        (ring(10, "gfmc = 1e-4"), True),
        (ring(32, model="'j1j2'\nJ2 = 0.3"), False),
        (ring(32, "effort = 'high'", model="'j1j2'\nJ2 = 0.3"), True),
    ],
    ids=["default", "off", "quick", "small", "asked", "frustrated", "frustrated at high effort"],
)
def test_when_a_run_ends_with_it(config, is_projected):
    with full_precision():
        assert planned(tomllib.loads(config), Path())[0].may_project == is_projected
