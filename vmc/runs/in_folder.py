"""A run that lives in a folder: start or resume it, save it as it goes, and stop when asked."""

import contextlib
import copy
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tomli_w

from vmc.config.file import set_key
from vmc.config.request import build_job
from vmc.driving.display import progress_display
from vmc.driving.tensorboard import tensorboard_log
from vmc.engine.result import Result
from vmc.runs.load import own_code_warnings, versions
from vmc.runs.rerun import steps_asked
from vmc.storage.checkpoint import Checkpoint, newest_sound
from vmc.storage.folder import RESULT, RunFolder, locked, stored_survey, write_json
from vmc.strategy.sz_sectors import check_default_sector, in_lowest_sector
from vmc.support.devices import full_precision
from vmc.support.errors import InputError, Stopped
from vmc.support.processes import by_leader, is_leader, largest
from vmc.support.signals import GRACE
from vmc.support.tables import Table, flattened
from vmc.training.diagnostics import conclude
from vmc.training.loop import train
from vmc.training.plan import Job
from vmc.training.state import Progress, Row, as_checkpoint, begin, resume

SHORTEST_GAP, LONGEST_GAP, SHARE_AT_RISK = 2.0, 60.0, 0.1
LARGEST_SAVING_SHARE = 0.01
# A step is saved by itself only if it takes this many times as long as saving does.
SLOW_IN_SAVES = 10


class _Opened(NamedTuple):
    job: Job
    config: Table
    info: Table
    checkpoint: Checkpoint | None = None
    result: Table | None = None


def run_in_folder(
    config: Table,
    modules: Path,
    out: Path,
    should_stop: Callable[[], bool],
    save_every: float | None = None,
    verbose: bool = True,
    tensorboard: bool = False,
    is_pruned: Callable[[], bool] = lambda: False,
) -> Result:
    """Do what is missing of a run.

    modules: the folder of the user's own code.
    is_pruned: stops the run as `should_stop` does, but never once it has taken its last step.
    """
    folder, verbose = RunFolder(out), verbose and is_leader()
    with full_precision(), contextlib.ExitStack() as held:

        def lock() -> None:
            by_leader(lambda: held.enter_context(locked(out)))

        _check_same_request(config, out)
        if resuming := by_leader(lambda: folder.holds_run):
            lock()
            job, filled, info, checkpoint, stored = _reopened(folder, config, modules)
        else:
            job, filled, info, checkpoint, stored = _new(config, modules)
        if stored:
            if checkpoint and is_leader() and len(folder.log()) < checkpoint.step:
                folder.write_log(checkpoint.record["history"], append=False)
            if verbose:
                print(f"{out} already holds this run, finished.")
            return Result(**stored)
        # What was found before the first step is kept, so that a resumed run warns of the same.
        survey = job.sz_survey and dataclasses.asdict(job.sz_survey)
        info |= {"notes": job.notes, "sz_survey": survey}
        if verbose and job.sz_survey:
            for line in job.sz_survey.announcements(job.hamiltonian.space):  # type: ignore[arg-type]
                print(line, flush=True)
        progress = resume(job, checkpoint) if checkpoint else begin(job)
        if resuming:
            info["resumed_from"].append(len(progress.history))
            by_leader(lambda: folder.save(filled, info))
            if verbose:
                print(f"resuming from step {len(progress.history)}")
        else:
            lock()
            by_leader(lambda: folder.create(filled, info))

        keeper = _Keeper(folder, progress, should_stop, save_every)
        keeper.stop_if_asked()

        def prune(progress: Progress, rows: list[Row]) -> None:
            if len(progress.history) < job.ends[-1] and is_pruned():
                keeper.save(progress)
                raise Stopped("The trial was pruned.")

        events = out / "tensorboard" if tensorboard and is_leader() else None
        with (
            tensorboard_log(events, progress) as log,
            progress_display(job, progress, verbose) as show,
        ):
            progress = train(job, progress, [show, log, keeper.record, prune])
        keeper.save(progress)
        result = conclude(job, progress, keeper.stop_if_asked, info["resumed_from"])
        by_leader(lambda: write_json(out / RESULT, result.summary()))
        return result


def _check_same_request(config: Table, out: Path) -> None:
    request = f"{out.resolve()}\n{tomli_w.dumps(config)}"
    if largest(request != by_leader(lambda: request)):
        raise InputError(
            "The processes of one run were given different configs or folders. If they are "
            "separate runs under one srun, pass --processes 1 to each."
        )


def _new(config: Table, modules: Path) -> _Opened:
    job, filled = build_job(config, modules)

    def rebuilt(total_sz: float) -> Job:
        nonlocal filled
        narrowed = copy.deepcopy(config)
        set_key(narrowed, "hamiltonian.total_sz", total_sz)
        job, filled = build_job(narrowed, modules)
        return job

    job = in_lowest_sector(job, rebuilt)
    info = {
        "versions": versions(),
        "fingerprint": job.fingerprint,
        "resumed_from": [],
        "modules": job.fingerprint and str(modules.resolve()),
    }
    return _Opened(job, filled, info)


def _reopened(folder: RunFolder, config: Table, modules: Path) -> _Opened:
    """The job as it was started, whatever today's defaults are, and perhaps longer."""
    stored, info, result, (data, damage) = by_leader(
        lambda: (folder.config(), folder.info(), folder.sound_result(), newest_sound(folder))
    )
    checkpoint = Checkpoint.decode(folder.path, data) if data else None
    if info["modules"] and modules.resolve() == folder.path.resolve():
        modules = Path(info["modules"])
    survey = stored_survey(info)
    steps = steps_asked(folder, stored, config, modules, survey, has_checkpoint=bool(checkpoint))
    if steps > stored["optimizer"]["steps"]:
        if result and not checkpoint:
            raise InputError(
                f"{folder.path} is finished and has no sound checkpoint, so it cannot go on. "
                "Restore its checkpoints, or start again in another folder."
            )
        stored["optimizer"].setdefault("horizon", stored["optimizer"]["steps"])
        stored["optimizer"]["steps"], result = steps, None
    if result and checkpoint and checkpoint.step != result["steps"]:
        result = None  # Its final state is lost, and the steps are taken again.
    job, _ = build_job(stored, modules, checkpoint)
    job.notes, job.sz_survey = list(info.get("notes", job.notes)), survey
    if not (result or "sz_survey" in info or "hamiltonian.total_sz" in flattened(config)):
        check_default_sector(job)  # The release that began this run made no survey.
    for warning in [*damage, *own_code_warnings(job, info, folder.path)]:
        if warning not in job.notes:
            job.notes.append(warning)
        if is_leader():
            print(f"warning: {warning}", file=sys.stderr)
    return _Opened(job, stored, info, checkpoint, result)


class _Keeper:
    """Keeps the log and the checkpoints up with a run."""

    def __init__(
        self,
        folder: RunFolder,
        progress: Progress,
        should_stop: Callable[[], bool],
        save_every: float | None,
    ) -> None:
        self._folder, self._should_stop, self._save_every = folder, should_stop, save_every
        self._started, self._due = time.monotonic(), math.inf
        self._recorded = self._started
        by_leader(lambda: folder.write_log(progress.history, append=False))
        self.save(progress)

    def record(self, progress: Progress, rows: list[Row]) -> None:
        """With no new rows, the run has rolled back."""
        by_leader(lambda: self._folder.write_log(rows or progress.history, append=bool(rows)))
        # A signal does not wait for a slow step, nor for the next stage to compile.
        is_slow = time.monotonic() - self._recorded > max(GRACE / 3, SLOW_IN_SAVES * self._saving)
        is_exposed = is_slow or len(progress.history) == progress.leg.end
        is_due = time.monotonic() >= self._due or (is_exposed and self._save_every is None)
        if largest(is_due or self._should_stop()):
            self.save(progress)
            self.stop_if_asked()
        self._recorded = time.monotonic()

    def save(self, progress: Progress) -> None:
        before, self._saved_step = time.monotonic(), len(progress.history)
        by_leader(lambda: self._folder.save_checkpoint(self._saved_step, as_checkpoint(progress)))
        now = time.monotonic()
        self._saving = now - before
        gap = min(max(SHARE_AT_RISK * (now - self._started), SHORTEST_GAP), LONGEST_GAP)
        gap = max(gap, self._saving / LARGEST_SAVING_SHARE)
        self._due = now + (gap if self._save_every is None else self._save_every)

    def stop_if_asked(self) -> None:
        """Call it only while the last checkpoint is current."""
        if largest(self._should_stop()):
            raise Stopped(f"Saved at step {self._saved_step}. Run the same command to go on.")
