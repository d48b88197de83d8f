"""Opening a folder for an evolution: a new plan, or the stored one, perhaps made longer."""

import dataclasses
import functools
import hashlib
from pathlib import Path

import jax
import numpy as np

from vmc.config.changes import refuse_changes
from vmc.config.evolution.request import read_evolution
from vmc.config.file import EVOLUTION, RUN_TABLES
from vmc.evolution.driver import EvolutionDriver
from vmc.evolution.plan import EvolutionPlan, plan_evolution
from vmc.evolution.result import Evolution, concluded
from vmc.evolution.stepping.trajectory import FIRST_STEP
from vmc.runs.fingerprints import OwnCode
from vmc.runs.load import as_trained
from vmc.runs.migration import migrated, own_code_warnings
from vmc.runs.runner import Opened, Stored, Watching, run_in_folder
from vmc.storage.folder import RESULT
from vmc.storage.stored_names import as_stored
from vmc.support.errors import InputError
from vmc.support.processes import by_leader
from vmc.support.tables import Table, overridden, section, with_known_keys

# What may change for the rest of an evolution that has not finished.
STEPPING_KEYS = ("tolerance", "method", "cutoff")


def evolve_in_folder(config: Table, modules: Path, out: Path, watching: Watching) -> Evolution:
    def open_run(stored: Stored | None) -> Opened:
        if stored:
            return _reopened(stored, config, modules)
        plan, filled = planned(config, modules)
        info = {"modules": str(modules.resolve()), "inputs": _inputs(plan, plan.schedule.end)}
        return Opened(EvolutionDriver(plan), filled, OwnCode.of(plan).stored() | info)

    return run_in_folder(out, config, modules, open_run, watching)


def planned(config: Table, modules: Path) -> tuple[EvolutionPlan, Table]:
    """A config's plan, and the config filled in. Call it inside `full_precision`.

    The defaults are spelled out, but for the samples, which follow the model's size.
    """
    open_run = functools.partial(as_trained, modules=modules)
    request, tables = read_evolution(config, modules, open_run)
    plan = plan_evolution(request)
    return plan, tables | {"ansatz": plan.models.table | tables["ansatz"]}


def _reopened(held: Stored, config: Table, modules: Path) -> Opened:
    """A key of [evolution] or [ansatz] that is left out keeps its stored value."""
    folder, info, checkpoint, damage = held
    stored, is_finished = by_leader(lambda: (folder.any_config(), (folder.path / RESULT).exists()))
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
    notes += own_code_warnings(plan, info, folder.path)
    driver = EvolutionDriver(plan)
    run = driver.restored(checkpoint) if checkpoint else driver.init()
    run = dataclasses.replace(run, notes=list(dict.fromkeys([*run.notes, *notes, *damage])))
    if any(old.get(key) != new.get(key) for key in STEPPING_KEYS):
        afresh: Table = {"tiny_steps": 0, "dt": FIRST_STEP / plan.hamiltonian.energy_scale}
        points = [point._replace(control=point.control._replace(**afresh)) for point in run.points]
        run = dataclasses.replace(run, points=points)
    # An earlier end that is no multiple of `every` has no row in a longer curve.
    times = plan.request.integration.times
    rows = [
        row
        for row, time in zip(run.rows, times, strict=False)
        if np.isclose(row["time"], time, 1e-9, 0)
    ]
    distrust = None if rows[-1]["trusted"] else run.distrust
    run = dataclasses.replace(run, rows=rows, distrust=distrust)
    if not (is_finished and driver.is_finished(run)):
        return Opened(driver, filled, state=run, is_compared=True)
    result = concluded(plan, run, info["resumed_from"])
    by_leader(lambda: driver.write_result(folder, result))  # It mends any damaged file.
    return Opened(driver, filled, result=result, is_compared=True)


def _inputs(plan: EvolutionPlan, end: float) -> Table:
    """A digest of what a config only names: the parameters of the start, and the couplings."""
    start, digest = plan.request.start, hashlib.sha256()
    given = start.trained.state.psi.variables if start and start.trained else None
    for leaf in jax.tree.leaves(jax.device_get([given, plan.request.params])):
        digest.update(np.asarray(leaf).tobytes())
    for drive in plan.schedule.drives:
        digest.update(" ".join(f"{value:.9g}" for value in drive.survey(end)).encode())
    return {"end": end, "digest": digest.hexdigest()}
