"""A run that lives in a folder: start it, or do what is missing of it."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import tomli_w

from vmc.config.passed import is_passed, passed_in, with_passed
from vmc.config.trust import remember_names
from vmc.driving.blocks import LogRow
from vmc.engine.result import Result
from vmc.runs.fingerprints import OwnCode
from vmc.runs.keeper import Keeper
from vmc.runs.load import read_run
from vmc.runs.migration import migrated, missing_survey
from vmc.runs.rerun import config_digest, steps_asked, with_effort_asked
from vmc.runs.watching import train_watched
from vmc.storage.checkpoint import Checkpoint, encode, newest_sound
from vmc.storage.folder import RESULT, RunFolder, stored_survey, write_json
from vmc.storage.saved_state import as_checkpoint, resume
from vmc.storage.stored_names import as_stored
from vmc.strategy.steering import begin, choose_plan, conclude
from vmc.support.devices import full_precision
from vmc.support.errors import InputError, Stopped
from vmc.support.locks import locked
from vmc.support.processes import by_leader, is_leader, largest
from vmc.support.tables import Table
from vmc.training.loop import Listener
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.state import RunState


class _Opened(NamedTuple):
    """config: with its defaults filled in. info: for run.json. result: of a finished run."""

    plan: RunPlan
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
    tensorboard: Path | None = None,
    is_pruned: Callable[[], bool] = lambda: False,
    listener: Listener | None = None,
) -> Result:
    """Do what is missing of a run.

    modules: the folder of the user's own code.
    is_pruned: stops the run as `should_stop` does, but never once it has taken its last step.
    listener: is called after every step.
    """
    folder, verbose = RunFolder(out), verbose and is_leader()
    with full_precision(), contextlib.ExitStack() as held:

        def lock() -> None:
            by_leader(lambda: held.enter_context(locked(out)))

        check_same_request(config, out)
        remember_names(config, modules)
        if by_leader(lambda: folder.holds_run):
            lock()
            opened = _reopened(folder, config, modules)
            if opened.result:
                return _finished(folder, opened.result, opened.checkpoint, verbose)
            run = _first_state(opened)
            opened.info["resumed_from"].append(run.steps_done)
            by_leader(lambda: folder.save(opened.config, _with_findings(opened)))
            if verbose:
                print(f"resuming from step {run.steps_done}")
        else:
            # Bad input must leave no folder behind, so the first state comes before the lock.
            opened = _new(config, modules)
            run = _first_state(opened)
            lock()
            by_leader(lambda: folder.create(opened.config, _with_findings(opened)))

        def save(run: RunState) -> None:
            folder.save_checkpoint(run.steps_done, as_checkpoint(run))

        plan, keeper = opened.plan, Keeper(folder, run, save, should_stop, save_every)
        keeper.stop_if_asked()

        def prune(run: RunState, rows: list[LogRow]) -> None:
            if run.steps_done < plan.total_steps and is_pruned():
                keeper.save(run)
                raise Stopped("The trial was pruned.")

        run = train_watched(
            plan,
            run,
            [keeper.record, prune, *filter(None, [listener])],
            verbose=verbose,
            tensorboard=tensorboard if is_leader() else None,
            stepwise=listener is not None,
        )
        keeper.save(run)
        result = conclude(plan, run, between_batches=keeper.stop_if_asked)
        result = dataclasses.replace(result, resumed_from=opened.info["resumed_from"])
        by_leader(lambda: write_json(out / RESULT, result.summary()))
        return result


def check_same_request(config: Table, out: Path) -> None:
    request = f"{out.resolve()}\n{tomli_w.dumps(config)}"
    if largest(request != by_leader(lambda: request)):
        raise InputError(
            "The processes of one run were given different configs or folders. If they are "
            "separate runs under one srun, pass --processes 1 to each."
        )


def _new(config: Table, modules: Path) -> _Opened:
    configured = read_run(config, modules)
    plan = choose_plan(configured.request)
    info = OwnCode.of(plan).stored() | {
        "resumed_from": [],
        "modules": str(modules.resolve()) if plan.fingerprint else "",
        "config_digest": config_digest(config),
    }
    return _Opened(plan, configured.filled(plan), info)


def _reopened(folder: RunFolder, config: Table, modules: Path) -> _Opened:
    """The run as it was started, whatever today's defaults are, and perhaps longer."""
    stored, info, result = by_leader(
        lambda: (folder.config(), folder.info(), folder.sound_result())
    )
    checkpoint, damage = newest_checkpoint(folder)
    stored = as_stored(stored, folder.path, info["modules"])  # Other processes get plain text.
    stored = with_passed(stored, passed_in(config))
    stored, of_its_age = migrated(stored, info, folder.path, modules)
    steps = steps_asked(folder, stored, info, config, modules, has_checkpoint=bool(checkpoint))
    before = copy.deepcopy(stored)
    if steps > stored["optimizer"]["steps"]:
        stored["optimizer"].setdefault("horizon", stored["optimizer"]["steps"])
        stored["optimizer"]["steps"] = steps
    stored = with_effort_asked(folder, stored, config, modules)
    if stored.get("effort") != before.get("effort"):
        info.setdefault("steps_before_more_effort", steps)
    if result and stored != before:
        if not checkpoint:
            raise InputError(
                f"{folder.path} is finished and has no sound checkpoint, so it cannot go on. "
                "Restore its checkpoints, or start again in another folder."
            )
        result = None
    if result and checkpoint and checkpoint.step != result["steps"]:
        result = None  # Its final state is lost, and the steps are taken again.

    plan = plan_run(read_run(stored, modules, checkpoint).request)
    notes = list(info.get("notes", plan.notes))
    for warning in [*damage, *of_its_age, *OwnCode.of(plan).warnings(info, folder.path)]:
        if warning not in notes:
            notes.append(warning)
        if is_leader():
            print(f"warning: {warning}", file=sys.stderr)
    survey = stored_survey(info) or (None if result else missing_survey(plan, info, config))
    plan = dataclasses.replace(plan, notes=tuple(notes), survey=survey)
    if is_passed(stored["ansatz"].get("params")):
        del stored["ansatz"]["params"]
    return _Opened(plan, stored, info, checkpoint, result)


def newest_checkpoint(folder: RunFolder) -> tuple[Checkpoint | None, list[str]]:
    """The newest sound one, which the first process reads for all, and warnings of newer ones."""
    if jax.process_count() == 1:
        return newest_sound(folder)

    def as_bytes() -> tuple[bytes | None, list[str]]:
        checkpoint, damage = newest_sound(folder)
        return encode({"": checkpoint.arrays}, checkpoint.record) if checkpoint else None, damage

    data, damage = by_leader(as_bytes)
    return Checkpoint.decode(folder.path, data) if data else None, damage


def _finished(
    folder: RunFolder, result: Table, checkpoint: Checkpoint | None, verbose: bool
) -> Result:
    """The stored result, once a log that has lost some lines is whole again."""
    if checkpoint and is_leader() and len(folder.log()) < checkpoint.step:
        folder.write_log(checkpoint.record["history"], append=False)
    if verbose:
        print(f"{folder.path} already holds this run, finished.")
    return Result(**result)


def _first_state(opened: _Opened) -> RunState:
    return resume(opened.plan, opened.checkpoint) if opened.checkpoint else begin(opened.plan)


def _with_findings(opened: _Opened) -> Table:
    """run.json with what was found before the first step, so that a resume warns of the same."""
    survey = opened.plan.survey
    stored_form = dataclasses.asdict(survey) if survey else None
    return opened.info | {"notes": list(opened.plan.notes), "sz_survey": stored_form}
