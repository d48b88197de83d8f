"""`vmc sweep`: hand the missing runs to a backend, and watch them."""

import contextlib
import dataclasses
import math
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from vmc.config.changes import effort_asked, refuse_changes
from vmc.config.file import is_evolution
from vmc.config.trust import remember_names
from vmc.runs.migration import newly_spelled_out
from vmc.storage.folder import CHECKPOINTS, INFO, RunFolder
from vmc.support import activity
from vmc.support.errors import DamagedFile, InputError, RunError, Stopped
from vmc.support.extras import need_extra
from vmc.support.formatting import trust_text, with_error
from vmc.support.locks import locked
from vmc.support.signals import StopRequest
from vmc.support.tables import Table, flattened
from vmc.sweeps.finalists import finalists, fresh_score
from vmc.sweeps.local import SPAWN, Local, bequeathing
from vmc.sweeps.plan import FUNCTION, Search, Sweep, read_sweep
from vmc.sweeps.records import (
    CONFIG,
    FAILURE,
    PRUNED,
    RESULTS,
    RUNS,
    SweepFolder,
    measured_numbers,
    standing,
)
from vmc.sweeps.results import load_sweep
from vmc.sweeps.table import print_measured, print_sweep
from vmc.sweeps.worker import Assignment, Backend, Call, Machine, Task, survey

SURVEYED_POINTS = 20
RESULTS_EVERY = 10.0


def run_sweep(
    config: Table,
    modules: Path,
    out: Path,
    wait: bool,
    stop: StopRequest,
    function: bytes | None = None,
) -> None:
    """modules: the folder of the user's own code. wait: for Slurm jobs to end.

    function: pickled, to be called at each point in place of a run of the config.
    """
    if FUNCTION in config and function is None:
        raise InputError("This is a sweep of a Python function. Repeat its call of vmc.sweep.")
    sweep, folder = read_sweep(config), SweepFolder(out.resolve())
    _check_tools(sweep, folder, wait)
    remember_names({} if function else config, modules)
    runs = _Runs(config, sweep, folder, modules.resolve(), _points(sweep, folder), function)
    to_come = max(sweep.search.trials - len(runs.points), 0) if sweep.search else 0
    to_do = len(runs.missing()) + to_come
    total = len(runs.points) + to_come
    machine = runs.surveyed(stop) if to_do or sweep.search else Machine()
    with locked(folder.path), contextlib.closing(_backend(runs, machine, total, stop)) as backend:
        print(f"{total} runs, {to_do} to do", flush=True)
        if unlisted := {path.name for path in folder.path.glob(f"{RUNS}/*")} - runs.points.keys():
            print(f"{len(unlisted)} earlier runs are not in this [sweep]. Their folders stay.")
        queued = backend.busy()
        for name in runs.points.keys() - queued:
            (folder.run(name) / FAILURE).unlink(missing_ok=True)
        busy = queued | runs.submit(backend, runs.missing() - queued)
        if wait:
            _watch(runs, backend, busy, queued & runs.points.keys(), stop)
        if sweep.search and not stop.number:
            _measure_finalists(runs, sweep.search, backend, stop)
    _conclude(runs, stop)


@dataclasses.dataclass(frozen=True)
class _Runs:
    config: Table
    sweep: Sweep
    folder: SweepFolder
    modules: Path
    points: dict[str, Table]
    function: bytes | None

    def missing(self) -> set[str]:
        return set(filter(self.is_missing, self.points))

    def is_missing(self, name: str) -> bool:
        run = RunFolder(self.folder.run(name))
        if self.function:
            return standing(run.path).state != "finished"
        keys = flattened(config := self.sweep.config(self.points[name]))
        if is_evolution(config):
            reached = standing(run.path).result.get("time")
            return reached is None or reached != keys.get("evolution.time")
        steps = keys.get("optimizer.steps")
        try:
            filled, info = run.config(), run.info()
        except DamagedFile:  # It has not begun, or its worker will say what is wrong.
            return not (run.path / PRUNED).exists()
        stored = filled["optimizer"]["steps"]
        steps = None if steps == info.get("steps_before_more_effort") else steps
        is_raised = effort_asked(run.path, filled, config) != filled.get("effort", "normal")
        if isinstance(steps, int) and 0 <= steps < stored:
            raise InputError(
                f"optimizer.steps = {steps} is below the {stored} of {run.path}. Nothing was "
                "changed. Raise it, or choose another folder."
            )
        if (result := run.sound_result()) is None:
            return not (run.path / PRUNED).exists()
        is_short = is_raised or steps not in (None, stored) or run.has_lost_its_end(result)
        return is_short or self.lacks_measurement(run.path, result["steps"])

    def lacks_measurement(self, path: Path, step: int) -> bool:
        if self.sweep.measure is None:
            return False
        with contextlib.suppress(DamagedFile):  # Its worker will say what is wrong.
            if measured := RunFolder(path).observables():
                return (measured["step"], measured.get("request")) != (step, self.sweep.measure)
        return True

    def surveyed(self, stop: StopRequest) -> Machine:
        """In a process of its own, since one that has seen the GPUs holds on to them."""
        points = list(self.points.values()) or [self.sweep.corner(0), self.sweep.corner(-1)]
        configs = list(map(self.sweep.config, points[:: math.ceil(len(points) / SURVEYED_POINTS)]))
        saved = self.folder.path.glob(f"{RUNS}/*/{CHECKPOINTS}")
        sound = (path.parent for path in saved if standing(path.parent).state != "failed")
        begun = next((path for path in sound if RunFolder(path).holds_run), None)
        if self.function:  # Only its own call can tell whether it is sound.
            configs, begun = [], None
        environment = {"JAX_PLATFORMS": "cpu"} if self.sweep.slurm else {}
        with ProcessPoolExecutor(max_workers=1, mp_context=SPAWN) as pool, bequeathing(environment):
            outcome = pool.submit(survey, configs, self.modules, begun, self.sweep.measure)
        if stop.number:
            raise Stopped("No run had been started. Run the same command to go on.")
        if self.function and isinstance(outcome.exception(), BrokenProcessPool):
            raise InputError(
                "A worker could not import the script, for the reason above. Put the call of "
                'vmc.sweep under `if __name__ == "__main__":`.'
            )
        return outcome.result()

    def submit(self, backend: Backend, names: set[str]) -> set[str]:
        call = Call(self.function, bool(self.sweep.warm_start)) if self.function else None

        after: Table = {"call": call, "measure": self.sweep.measure}

        def task(chain: list[str]) -> Task:
            paths = list(map(self.folder.run, chain))
            points = (self.points[name] for name in chain)
            configs = points if self.function else map(self.sweep.config, points)
            return [
                Assignment(paths[k], config, self.modules, paths[:k][::-1], **after)
                for k, config in enumerate(configs)
                if chain[k] in names
            ]

        self.folder.save(self.config, self.points)
        backend.submit(list(filter(None, map(task, self.sweep.chains(self.points)))))
        return names


def _check_tools(sweep: Sweep, folder: SweepFolder, wait: bool) -> None:
    if not wait and (sweep.search or not sweep.slurm):
        raise InputError(
            "--no-wait is for a grid with [sweep.slurm]. Local runs and searches need this "
            "command to go on, so leave the flag out."
        )
    if sweep.search:
        need_extra("optuna", "sweep", "[sweep.search]")
    if sweep.slurm:
        need_extra("submitit", "sweep", "[sweep.slurm]")
        from vmc.sweeps.slurm import check_usable

        check_usable(folder.path)


def _points(sweep: Sweep, folder: SweepFolder) -> dict[str, Table]:
    """Once a run has begun, only [sweep], the effort and the length may change."""
    if not folder.holds_sweep:
        taken = [name for name in (CONFIG, RESULTS, INFO) if (folder.path / name).exists()]
        if taken:
            raise InputError(
                f"--out {folder.path} already holds a {taken[0]}, and no sweep. Nothing was "
                "changed. Choose another folder."
            )
    paths = list(folder.path.glob(f"{RUNS}/*"))
    if not any(RunFolder(path).holds_run or standing(path).state == "finished" for path in paths):
        return {} if sweep.search else sweep.grid()
    old = folder.plan() if folder.holds_sweep else None
    if old is None or bool(old.search) != bool(sweep.search):
        raise InputError(
            f"--out {folder.path} holds other runs than this sweep's. Choose another folder."
        )
    free = ["evolution.time"] if is_evolution(sweep.base) else ["effort"]
    free += ["optimizer.steps", *newly_spelled_out(paths, old.base, sweep.base)]
    refuse_changes(folder.path, old.base, sweep.base, free, "Choose another folder.")
    if not sweep.search:
        return sweep.grid()
    try:
        return folder.points()
    except DamagedFile:
        return folder.begun_trials(old)


def _backend(runs: _Runs, machine: Machine, total: int, stop: StopRequest) -> Backend:
    if runs.sweep.slurm is None:
        return Local(runs.sweep.workers, machine, total, stop)
    from vmc.sweeps.slurm import Cluster

    return Cluster(runs.folder, runs.sweep.slurm, runs.sweep.workers, stop)


def _watch(
    runs: _Runs, backend: Backend, busy: set[str], inherited: set[str], stop: StopRequest
) -> None:
    study, written = None, time.monotonic()
    if runs.sweep.search:
        from vmc.sweeps.search import Study

        study = Study(runs.sweep, runs.sweep.search, runs.folder, runs.points)
    while not stop.number:
        if study:
            study.review(busy)
            if new := study.propose(backend.slots - len(busy)):
                busy |= runs.submit(backend, set(new))
        if not busy:
            return
        activity.doing(f"waiting for {len(busy)} runs")
        before, busy = busy, backend.busy()
        for name in sorted(before - busy):
            state, _, result, _ = standing(runs.folder.run(name))
            energy = f", E {with_error(result['energy'], result['error'] or 0)}" if result else ""
            verdict = f", {result['verdict']}" if result.get("verdict") else ""
            if "trusted_until" in result:
                verdict = f", {trust_text(result['trusted_until'], result['time'])}"
            print(f"{name}: {state}{energy}{verdict}", flush=True)
            activity.spoke()
            # A job that was queued before the steps were raised has done the old number.
            if name in inherited and result and runs.is_missing(name):
                busy |= runs.submit(backend, {name})
            inherited.discard(name)
        if before - busy and time.monotonic() > written + RESULTS_EVERY:
            runs.folder.write_table(runs.folder.rows())
            written = time.monotonic()


def _measure_finalists(runs: _Runs, search: Search, backend: Backend, stop: StopRequest) -> None:
    """The lowest of many noisy numbers is low by luck, so it is measured again before it wins."""
    paths = map(runs.folder.run, finalists(runs.folder, search.minimize))
    missing = [path for path in paths if fresh_score(path, search.minimize) is None]
    if missing:
        print(f"measuring {len(missing)} finalists afresh", flush=True)
        backend.submit(
            [[Assignment(path, {}, runs.modules, [], remeasure=True)] for path in missing]
        )
        while not stop.number and (busy := backend.busy()):
            activity.doing(f"waiting for {len(busy)} finalists")


def _conclude(runs: _Runs, stop: StopRequest) -> None:
    results = load_sweep(runs.folder.path)
    rows = results.rows
    results.save()
    print_sweep(results)
    done = [(results.path / row["folder"], row["steps"]) for row in results.finished]
    if runs.sweep.measure is not None:
        print_measured(results, [name for run in done for name in measured_numbers(*run)])
    print(f"saved in {runs.folder.path / RESULTS}")
    if stop.number:
        fate = "The Slurm jobs go on" if runs.sweep.slurm else "The runs under way were saved"
        raise Stopped(f"{fate}. Run the same command to do what is missing.")
    if failed := sum(row["status"] == "failed" for row in rows):
        raise RunError(f"{failed} of {len(rows)} runs failed, for the reasons above.")
    if lacking := sum((x / FAILURE).exists() and runs.lacks_measurement(x, k) for x, k in done):
        raise RunError(f"{lacking} of {len(rows)} runs were not measured, for the reasons above.")
