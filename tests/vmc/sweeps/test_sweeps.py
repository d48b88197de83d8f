import itertools
import re
import signal
import tomllib

import pandas as pd
import psutil
import pytest
from commands import SMALL, cli, contents, ended, log_in, result_in, started, steps_logged, wait_for
from oracles import ROOT, further, slow, thorough

from vmc.storage.folder import RunFolder, write_json
from vmc.sweeps.finalists import finalists, ranking
from vmc.sweeps.plan import read_sweep
from vmc.sweeps.records import PRUNED, REMEASURED, SweepFolder, standing
from vmc.sweeps.search import Study
from vmc.sweeps.worker import Assignment, carry_out

BASE = SMALL + "[optimizer]\nsteps = 60\n[sweep]\nworkers = 1\n"
STORED_RUN = ROOT / "tests/releases/842655e/runs/rbm"
HOSTILE = "=HYPERLINK(\"x\", 'é') [red] ../\x1b"


def table(folder):
    return pd.read_csv(folder / "results.csv")


def points(text):
    return list(read_sweep(tomllib.loads(BASE + text)).grid().values())


def test_grids_ranges_and_listed_points():
    assert points("seed = [0, 1, 1]\nhamiltonian.J = {low = -1, high = 0.2, count = 3}") == [
        {"seed": seed, "hamiltonian.J": J} for seed in (0, 1) for J in (-1, -0.4, 0.2)
    ]
    rates = points('"optimizer.diag_shift" = {low = 1e-4, high = 1, count = 3, log = true}')
    assert [point["optimizer.diag_shift"] for point in rates] == [1e-4, 0.01, 1]
    listed = "[[sweep.points]]\nlattice.extent = [6]\n[[sweep.points]]\nansatz = {alpha = 1}"
    assert points("seed = [3]\n" + listed) == [
        {"lattice.extent": [6], "seed": 3},
        {"ansatz.alpha": 1, "seed": 3},
    ]


@thorough
def test_a_sweep_outlives_a_failure_and_then_does_only_what_is_missing(command, tmp_path):
    hostile = HOSTILE.replace('"', '\\"').replace("\x1b", "\\u001b")
    config = BASE + f'warm_start = "hamiltonian.J"\n"hamiltonian.J" = [1.0, "{hostile}", 2.0]'
    run, rows = command("sweep", config, "--out", "s"), table(tmp_path / "s")
    assert run.exit_code == 1 and "1 of 3 runs failed" in run.stderr
    assert rows["status"].tolist() == ["finished", "failed", "finished"]
    assert rows["energy"][[0, 2]].tolist() == pytest.approx([-2, -4], rel=0.01)
    assert rows["hamiltonian.J"][1] == "'" + HOSTILE and "finite number" in rows["note"][1]
    first, failed, last = (tmp_path / "s" / name for name in rows["folder"])
    assert failed.resolve().parent == first.parent
    assert rows["error"][2] == pytest.approx(result_in(last)["error"], rel=1e-9)
    assert log_in(last)[0]["energy"] / 2 < -1.98 < -1.9 < log_in(first)[0]["energy"]
    status = cli("status", "s").stdout
    assert "[red]" in status and "\x1b" not in status and "finite number" in status

    before = contents(first), contents(last)
    grown = BASE + '"hamiltonian.J" = [1.0, 1.5, 2.0]'
    assert "3 runs, 1 to do" in command("sweep", grown, "--out", "s").stdout
    assert table(tmp_path / "s")["energy"].tolist() == pytest.approx([-2, -3, -4], rel=0.01)
    assert (contents(first), contents(last)) == before
    assert "0 to do" in command("sweep", grown, "--out", "s").stdout
    changed = command("sweep", grown, "--out", "s", "--set", "sampler.samples=64")
    assert changed.exit_code == 2 and "sampler.samples: 32 there, 64 here" in changed.stderr
    fewer = command("sweep", grown, "--out", "s", "--set", "optimizer.steps=50")
    assert fewer.exit_code == 2 and "below the 60" in fewer.stderr
    assert (
        "2 earlier runs" in command("sweep", BASE + "hamiltonian.J = [1, 2]", "--out", "s").stdout
    )
    (last / "result.json").write_text("{")
    assert "not valid JSON" in cli("status", "s").stdout
    assert "finished" in cli("status", first).stdout and cli("status", tmp_path).exit_code == 2


@thorough
def test_a_killed_worker_fails_one_run_and_a_signal_stops_the_rest(tmp_path):
    (tmp_path / "c.toml").write_text(BASE.replace("60", "1000000") + "seed = [0, 1, 2]")
    sweep = started("sweep", tmp_path / "c.toml", "--out", tmp_path / "s")

    def running():
        return sum(bool(steps_logged(path)) for path in tmp_path.glob("s/runs/*"))

    wait_for(running, sweep)
    children = psutil.Process(sweep.pid).children()
    next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
    wait_for(lambda: running() == 2, sweep)
    assert "running" in cli("status", tmp_path / "s").stdout
    sweep.send_signal(signal.SIGTERM)
    assert ended(sweep)[0] == 75
    rows = table(tmp_path / "s")
    assert rows["status"].tolist() == ["failed", "stopped", "waiting"]
    assert "signal 9" in rows["note"][0]
    saved = RunFolder(tmp_path / "s" / rows["folder"][1]).checkpoints()[0]
    assert int(saved.stem[5:]) == rows["steps"][1]


SEARCH = """
"optimizer.learning_rate" = {low = 1e-5, high = 0.05, log = true}
"optimizer.schedule" = ["constant"]
[sweep.search]
trials = 8
"""


@pytest.mark.slow
@pytest.mark.parametrize("goal", [further("energy"), slow("v_score")])
def test_a_search_finds_a_good_rate_and_can_go_on(goal, command, tmp_path):
    config = BASE + SEARCH + f"minimize = '{goal}'"
    assert command("sweep", config, "--out", "s", "--set", "sweep.search.trials=3").exit_code == 0
    first = table(tmp_path / "s")
    run, rows = command("sweep", config, "--out", "s"), table(tmp_path / "s")
    assert rows["energy"][:3].tolist() == first["energy"].tolist()
    assert rows["optimizer.learning_rate"].nunique() == 8
    winner = re.search(rf"lowest {goal}: (runs/trial_\d+), measured afresh", run.stdout)[1]
    assert rows.set_index("folder")["energy"][winner] < -1.99
    assert len(list(tmp_path.glob(f"s/runs/*/{REMEASURED}"))) >= 3


def fake_trial(path, energy, error=0.1, steps=60, fresh=None):
    """A run of 60 steps as far as its files say."""
    stored, run = RunFolder(STORED_RUN), RunFolder(path)
    run.create(stored.config(), stored.info())
    row = {"energy": energy, "error": error, "variance": 1.0, "acceptance": 0.5}
    run.write_log([row | {"step": step + 1} for step in range(steps)], append=False)
    if steps == 60:
        write_json(path / "result.json", stored.result() | {"energy": energy, "error": error})
    if fresh:
        write_json(path / REMEASURED, {"steps": 60, "energy": fresh, "v_score": None})
    return run


def test_a_noisy_trial_does_not_win_by_luck(tmp_path):
    config, folder = tomllib.loads(BASE + SEARCH), SweepFolder(tmp_path)
    trials = [
        (-2.004, 0.003, [-1.9990, 0.001]),
        (-1.9999, 0.0001, [-1.99992, 0.00005]),
        (-2.01, 0.1, None),
        (-1.9998, 0.0001, [-1.99990, 0.00005]),
    ]
    points = {f"trial_{k:04d}": {"seed": k} for k in range(len(trials))}
    folder.save(config, points)
    for name, (energy, error, fresh) in zip(points, trials, strict=True):
        fake_trial(folder.run(name), energy, error, fresh=fresh)
    assert finalists(folder, "energy") == ["trial_0001", "trial_0003", "trial_0000"]
    winner, second, _ = ranking(folder, "energy")
    assert winner.startswith("lowest energy: runs/trial_0001") and "-1.999920 ± " in winner
    assert second.startswith("as low, within the errors: runs/trial_0003")


def test_a_trial_that_is_pruned_after_its_last_step_still_finishes(tmp_path):
    config = tomllib.loads(SMALL + "[optimizer]\nsteps = 60")
    early, late = tmp_path / "early", tmp_path / "late"

    def pruning(path, step):
        if steps_logged(path) >= step:
            (path / PRUNED).touch()
        return False

    carry_out(Assignment(early, config, tmp_path, []), lambda: pruning(early, 1))
    carry_out(Assignment(late, config, tmp_path, []), lambda: pruning(late, 60))
    assert [standing(path).state for path in (early, late)] == ["pruned", "finished"]
    assert not (late / PRUNED).exists()


def test_a_job_that_was_queued_before_the_steps_were_raised_is_followed_by_another(
    command, tmp_path, monkeypatch
):
    class Queue:
        """Holds the jobs of an earlier command, and does one at each look."""

        slots = 1

        def submit(self, tasks):
            jobs.extend(assignment for task in tasks for assignment in task)

        def busy(self):
            if next(looks) and jobs:
                carry_out(jobs.pop(0), lambda: False)
            return {assignment.path.name for assignment in jobs}

        def close(self):
            pass

    sweep = read_sweep(tomllib.loads(BASE + "seed = [0]"))
    ((name, point),) = sweep.grid().items()
    out, looks = tmp_path / "s/runs" / name, itertools.count()
    jobs = [Assignment(out, sweep.config(point), tmp_path, [])]
    monkeypatch.setattr("vmc.sweeps.driver._backend", lambda *_: Queue())
    monkeypatch.setattr("vmc.sweeps.driver._Runs.surveyed", lambda *_: 0)
    run = command("sweep", BASE + "seed = [0]", "--out", "s", "--set", "optimizer.steps=70")
    assert run.exit_code == 0 and (result_in(out)["steps"], result_in(out)["resumed_from"]) == (
        70,
        [60],
    )


@pytest.mark.slow
def test_a_model_that_was_edited_in_the_middle_of_a_sweep_is_refused(
    command, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    source = (STORED_RUN.parents[1] / "own_code.py").read_text()
    config = BASE.replace("[sweep]", "[ansatz]\nkind = 'edited:Net'\n[sweep]")
    (tmp_path / "edited.py").write_text(source)
    assert command("sweep", config + "seed = [0]", "--out", "s").exit_code == 0
    (tmp_path / "edited.py").write_text(source.replace("tanh", "gelu"))
    before, run = contents(tmp_path / "s"), command("sweep", config + "seed = [0, 1]", "--out", "s")
    assert run.exit_code == 2 and "computes something else" in run.stderr
    assert contents(tmp_path / "s") == before


def test_a_trial_that_lags_is_pruned_and_one_that_leads_is_not(tmp_path):
    sweep, folder = read_sweep(tomllib.loads(BASE + SEARCH)), SweepFolder(tmp_path)
    study = Study(sweep, sweep.search, folder, {})
    names = study.propose(6)
    for name, energy in zip(names, [-1, -2, -3, -4, -0.5, -5], strict=True):
        fake_trial(folder.run(name), energy, steps=60 if name < names[4] else 30)
    for current in (study, Study(sweep, sweep.search, folder, dict(study.points))):
        current.review(set(names[4:]))
        assert [path.parent.name for path in tmp_path.glob(f"runs/*/{PRUNED}")] == [names[4]]
        (folder.run(names[4]) / PRUNED).unlink()
    run = RunFolder(folder.run(names[4]))
    run.save(run.config() | {"optimizer": {"steps": 60, "horizon": 30}}, run.info())
    current.review(set(names[4:]))
    assert not (run.path / PRUNED).exists()  # It had finished, and is being extended.
    assert current.propose(9) == ["trial_0006", "trial_0007"]
    assert len({point["optimizer.learning_rate"] for point in current.points.values()}) == 8


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no key to vary"),
        ('"hamiltonain.J" = [1]', "mean 'hamiltonian'"),
        ("worker = 2", "mean 'workers'"),
        ("seed = 1", "list of values"),
        ("seed = []", "list of values"),
        ("seed = {low = 0, high = 5}", "count"),
        ("seed = {low = 5, high = 0, count = 2}", "below high"),
        ("seed = {low = 0, high = 9, count = 1000000000}", "10,000"),
        (f"seed = {[*range(200)]}\nhamiltonian.J = {[*range(200)]}", "40,000 runs"),
        ("seed = [0]\nwarm_start = 'hamiltonian.J'", "Use one of: seed"),
        ("seed = [0]\n[[sweep.points]]\nseed = 1", "twice"),
        ("stages.3.steps = [1]", "stages"),
        ("hamiltonian.J = [1, 2]\n[sweep.search]\ntrials = 2", "cannot be compared"),
        ('seed = [0]\n[sweep.slurm]\npartition = "a\\nrm x"', "one line"),
        ('seed = [0]\n[sweep.slurm]\noptions = {"a\\nb" = 1}', "sbatch options"),
        ("seed = [0]\n[sweep.slurm]\ntime = '5:00'", "12:00:00"),
        ("optimizer.lerning_rate = [0.1]", "mean 'learning_rate'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_sweep_is_refused_before_any_run(text, words, command, tmp_path):
    run = command("sweep", BASE + text, "--out", "s")
    assert run.exit_code == 2 and words in run.stderr and not (tmp_path / "s").exists()
