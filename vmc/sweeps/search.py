"""An Optuna search. The study is rebuilt from the run folders, so it survives any kill."""

import json
import statistics
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from vmc.storage.folder import RunFolder
from vmc.support.errors import DamagedFile
from vmc.support.tables import Table
from vmc.sweeps.finalists import first_score
from vmc.sweeps.plan import Range, Search, Sweep
from vmc.sweeps.records import PRUNED, SweepFolder, standing

# A trial is judged at each tenth of its steps, from the third, once four trials have finished.
PARTS, FIRST_JUDGED_PART, TRIALS_BEFORE_PRUNING = 10, 3, 4
RANDOM_TRIALS = 6


class Study:
    """points: of the trials so far, by name."""

    def __init__(
        self, sweep: Sweep, search: Search, folder: SweepFolder, points: dict[str, Table]
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.points, self._axes, self._search, self._folder = points, sweep.axes, search, folder
        # Only the V-score can be compared between Hamiltonians, and the log does not hold it.
        self._prunes = search.prune and not sweep.varies_hamiltonian
        self._distributions = {key: _distribution(axis) for key, axis in sweep.axes.items()}
        self._study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(
                seed=len(points),  # Or a search that is run again would repeat its first trials.
                n_startup_trials=RANDOM_TRIALS,
                constant_liar=True,  # Trials under way count as poor, so the next go elsewhere.
            ),
            pruner=optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, FIRST_JUDGED_PART),
        )
        self._open: dict[str, optuna.Trial] = {}
        for name, point in points.items():
            if all(_holds(self._axes[key], point.get(key)) for key in self._axes):
                self._study.enqueue_trial({key: self._coded(key, point[key]) for key in self._axes})
                self._open[name] = self._study.ask(self._distributions)

    def propose(self, free_slots: int) -> list[str]:
        """The names of new trials, whose points are added to `points`."""
        names = [f"trial_{k:04d}" for k in range(self._search.trials)]
        names = [name for name in names if name not in self.points][: max(free_slots, 0)]
        for name in names:
            trial = self._open[name] = self._study.ask(self._distributions)
            self.points[name] = {
                key: json.loads(value) if isinstance(value, str) else value
                for key, value in trial.params.items()
            }
        return names

    def review(self, busy: set[str]) -> None:
        """Tell Optuna how the trials stand, and ask those that lag to stop."""
        for name, trial in list(self._open.items()):
            path = self._folder.run(name)
            self._report(trial, RunFolder(path))
            if name in busy:
                if self._prunes and trial.should_prune() and not _has_finished(path):
                    (path / PRUNED).touch()
                continue
            state, _, result, _ = standing(path)
            if result.get(self._search.minimize) is not None:
                self._study.tell(trial, first_score(result, self._search.minimize).upper)
            else:
                ending = TrialState.PRUNED if state == "pruned" else TrialState.FAIL
                self._study.tell(trial, state=ending)
            del self._open[name]

    def _report(self, trial: optuna.Trial, folder: RunFolder) -> None:
        """The median over each part."""
        try:
            rows, steps = folder.log(), folder.config()["optimizer"]["steps"]
        except DamagedFile:  # Or not yet written.
            return
        known = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        for part in range(1, PARTS):
            start, end = (part - 1) * steps // PARTS, part * steps // PARTS
            sound = [row for row in rows[start:end] if None not in (row["energy"], row["variance"])]
            if sound and end <= len(rows) and part not in known:
                values = [_score(row, self._search.minimize) for row in sound]
                trial.report(statistics.median(values), part)

    def _coded(self, key: str, value: Any) -> Any:
        return value if isinstance(self._axes[key], Range) else json.dumps(value)


def _has_finished(path: Path) -> bool:
    """Its steps, at some length. A trial that is being extended has a result to lose."""
    folder = RunFolder(path)
    optimizer = folder.config()["optimizer"]
    has_trained = folder.steps_logged() >= optimizer["steps"]
    return has_trained or bool(folder.sound_result()) or "horizon" in optimizer


def _score(row: Table, goal: str) -> float:
    """With its error, or a noisy trial would win by luck. Var(H) stands in for the V-score."""
    return row["energy"] + (row["error"] or 0) if goal == "energy" else row["variance"]


def _holds(axis: list[Any] | Range, value: Any) -> bool:
    """An earlier trial may lie outside ranges that have since been edited."""
    if isinstance(axis, list):
        return json.dumps(value) in map(json.dumps, axis)
    return type(value) is type(axis.low) and axis.low <= value <= axis.high


def _distribution(axis: list[Any] | Range) -> optuna.distributions.BaseDistribution:
    if isinstance(axis, list):  # Optuna's choices cannot be lists or tables.
        return CategoricalDistribution(list(map(json.dumps, axis)))
    kind: Any = IntDistribution if isinstance(axis.low, int) else FloatDistribution
    return kind(axis.low, axis.high, log=axis.log)
