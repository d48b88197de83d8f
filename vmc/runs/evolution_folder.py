"""An evolution that lives in a folder: start it, or do what is missing of it."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from vmc.config.changes import refuse_changes
from vmc.config.evolution.request import read_evolution
from vmc.config.file import EVOLUTION, RUN_TABLES
from vmc.config.trust import remember_names
from vmc.engine.trained import Trained
from vmc.evolution.driver import Evolving, begin, with_row
from vmc.evolution.observing import Observer
from vmc.evolution.plan import EvolutionPlan, plan_evolution
from vmc.evolution.result import Evolution, concluded
from vmc.evolution.second_opinion import confirmed
from vmc.evolution.stepping.track import FIRST_STEP
from vmc.runs.fingerprints import OwnCode
from vmc.runs.in_folder import check_same_request, newest_checkpoint
from vmc.runs.keeper import Keeper
from vmc.runs.load import as_trained
from vmc.runs.migration import migrated
from vmc.runs.watching import evolve_watched
from vmc.storage.curve import write_curve
from vmc.storage.folder import RESULT, RunFolder, write_json
from vmc.storage.saved_evolution import as_checkpoint, resume
from vmc.storage.stored_names import as_stored
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.locks import locked
from vmc.support.processes import by_leader, is_leader
from vmc.support.tables import Table, overridden, section, with_known_keys

# What may change for the rest of an evolution that has not finished.
STEPPING_KEYS = ("tolerance", "method", "cutoff")


def evolve_in_folder(
    config: Table,
    modules: Path,
    out: Path,
    should_stop: Callable[[], bool],
    save_every: float | None = None,
    verbose: bool = True,
    tensorboard: Path | None = None,
) -> Evolution:
    """One that stalls keeps its curve, and has no result.json."""
    folder, verbose = RunFolder(out), verbose and is_leader()
    with full_precision(), contextlib.ExitStack() as held:

        def lock() -> None:
            by_leader(lambda: held.enter_context(locked(out)))

        check_same_request(config, out)
        remember_names(config, modules)
        if by_leader(lambda: folder.holds_run):
            lock()
            plan, filled, info, run = _reopened(folder, config, modules)
            observer = Observer(plan, run.points[0])
            if len(run.rows) == len(plan.request.integration.times) and by_leader(
                lambda: (out / RESULT).exists()
            ):
                if verbose:
                    print(f"{out} already holds this evolution, finished.")
                return _written(folder, concluded(plan, run, info["resumed_from"]))
            info["resumed_from"].append(run.steps_done)
            by_leader(lambda: folder.save(filled, info))
            if verbose:
                print(f"resuming from t = {run.points[0].course.time:.6g}")
        else:
            # Bad input must leave no folder behind, so the first row comes before the lock.
            plan, filled = planned(config, modules)
            run, observer = first_row(plan)
            info = OwnCode.of(plan).stored() | {"resumed_from": []}
            info |= {"modules": str(modules.resolve()), "inputs": _inputs(plan, plan.schedule.end)}
            lock()
            by_leader(lambda: folder.create(filled, info))

        def save(run: Evolving) -> None:
            folder.save_checkpoint(run.steps_done, as_checkpoint(run))
            so_far = concluded(plan, run, [])
            write_curve(out, so_far.columns, so_far.spectrum)

        keeper = Keeper(folder, run, save, should_stop, save_every)
        keeper.stop_if_asked()
        events = tensorboard if is_leader() else None
        run = evolve_watched(plan, run, observer, [keeper.record], verbose, events)
        keeper.save(run)
        keeper.save(run := confirmed(plan, run, keeper.stop_if_asked))
        return _written(folder, concluded(plan, run, info["resumed_from"]))


def planned(config: Table, modules: Path) -> tuple[EvolutionPlan, Table]:
    """A config's plan, and the config filled in. Call it inside `full_precision`."""
    configured = read_evolution(config, modules, functools.partial(as_trained, modules=modules))
    plan = plan_evolution(configured.request)
    return plan, configured.filled(plan)


def first_row(plan: EvolutionPlan) -> tuple[Evolving, Observer]:
    run = begin(plan)
    observer = Observer(plan, run.points[0])
    return with_row(plan, run, observer), observer


def _written(folder: RunFolder, result: Evolution) -> Evolution:
    def write() -> None:
        write_curve(folder.path, result.columns, result.spectrum)
        folder.write_log(result.history, append=False)
        if not result.stalled:
            write_json(folder.path / RESULT, result.summary())

    by_leader(write)
    return result


def _reopened(
    folder: RunFolder, config: Table, modules: Path
) -> tuple[EvolutionPlan, Table, Table, Evolving]:
    """A key of [evolution] or [ansatz] that is left out keeps its stored value."""
    stored, info, is_finished = by_leader(
        lambda: (folder.any_config(), folder.info(), (folder.path / RESULT).exists())
    )
    if EVOLUTION not in stored:
        raise InputError(
            f"--out {folder.path} holds a ground-state run. Nothing was changed. Choose another "
            f'folder, and to start from this one set start = "{folder.path}".'
        )
    stored = as_stored(stored, folder.path, info["modules"])  # Other processes get plain text.
    stored, notes = migrated(stored, info, folder.path, modules)
    config = migrated(config, info, folder.path, modules).config
    config = with_known_keys(config, [*RUN_TABLES, EVOLUTION])
    defaults = {EVOLUTION: ("every", "method", "cutoff", "exact"), "ansatz": ("parameters",)}
    for name, keys in defaults.items():
        with section(config, name) as table:
            kept = {key: stored[name][key] for key in keys if key in stored[name]}
            is_same_kind = name == EVOLUTION or {*map(str.casefold, table)} <= {"chunk_size"}
            config[name] = overridden(kept, table) if is_same_kind else table
    plan, filled = planned(config, modules)

    old, new = stored[EVOLUTION], filled[EVOLUTION]
    free = [] if is_finished and new["time"] <= old["time"] else list(STEPPING_KEYS)
    free += ["time"] if new["time"] > old["time"] else []
    cure = "Choose another folder."
    refuse_changes(folder.path, stored, filled, [f"{EVOLUTION}.{key}" for key in free], cure)
    if _inputs(plan, info["inputs"]["end"]) != info["inputs"]:
        raise InputError(
            f"The start of {folder.path}, or a coupling in time, is not what it was when that "
            "began. Nothing was changed. Restore it, or choose another folder."
        )
    notes += OwnCode.of(plan).warnings(info, folder.path)
    checkpoint, damage = newest_checkpoint(folder)
    run = resume(plan, checkpoint) if checkpoint else first_row(plan)[0]
    run = dataclasses.replace(run, notes=list(dict.fromkeys([*run.notes, *notes, *damage])))
    if any(old.get(key) != new.get(key) for key in STEPPING_KEYS):
        afresh: Table = {"tiny_steps": 0, "dt": FIRST_STEP / plan.hamiltonian.energy_scale}
        points = [point._replace(course=point.course._replace(**afresh)) for point in run.points]
        run = dataclasses.replace(run, points=points)
    # An earlier end that is no multiple of `every` has no row in a longer curve.
    times = plan.request.integration.times
    rows = [
        row
        for row, time in zip(run.rows, times, strict=False)
        if np.isclose(row["time"], time, 1e-9, 0)
    ]
    distrust = None if rows[-1]["trusted"] else run.distrust
    return plan, filled, info, dataclasses.replace(run, rows=rows, distrust=distrust)


def _inputs(plan: EvolutionPlan, end: float) -> Table:
    """A digest of what a config only names: the parameters of the start, and the couplings."""
    start, digest = plan.request.start, hashlib.sha256()
    given = (
        start.source.state.psi.variables if start and isinstance(start.source, Trained) else None
    )
    for leaf in jax.tree.leaves(jax.device_get([given, plan.request.params])):
        digest.update(np.asarray(leaf).tobytes())
    for drive in plan.schedule.drives:
        digest.update(" ".join(f"{value:.9g}" for value in drive.survey(end)).encode())
    return {"end": end, "digest": digest.hexdigest()}
