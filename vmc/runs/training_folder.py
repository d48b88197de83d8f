"""Opening a folder for training: a new plan, or the stored one, perhaps made longer."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.passed import is_passed, passed_in, with_passed
from vmc.config.writing import plan_config
from vmc.engine.result import Result
from vmc.runs.fingerprints import OwnCode
from vmc.runs.load import read_run, stored_plan
from vmc.runs.migration import migrated, missing_survey, own_code_warnings
from vmc.runs.projection import carry_out
from vmc.runs.rerun import config_digest, steps_asked, with_effort_asked
from vmc.runs.runner import Opened, Stored, Watching, run_in_folder
from vmc.storage.folder import RunFolder, stored_survey
from vmc.storage.stored_names import as_stored
from vmc.support.errors import InputError
from vmc.support.processes import by_leader, is_leader
from vmc.support.tables import Table
from vmc.training.choosing import choose_run
from vmc.training.driver import TrainingDriver
from vmc.training.plan import RunPlan
from vmc.training.request import RunRequest


def train_in_folder(
    config: Table, modules: Path, out: Path, watching: Watching, request: RunRequest | None = None
) -> Result:
    """request: the same as the config, from a caller in Python."""
    project = functools.partial(carry_out, out=out, watching=watching)

    def keep(plan: RunPlan) -> None:
        config, folder = plan_config(plan.request), RunFolder(out)
        by_leader(lambda: folder.save(config, folder.info() | _findings(plan)))

    driver_of = functools.partial(
        TrainingDriver, stepwise=bool(watching.listeners), project=project, keep=keep
    )

    def open_run(stored: Stored | None) -> Opened:
        if stored:
            return _reopened(stored, config, modules, driver_of)
        plan, head_start, _ = choose_run(_as_written(request, config, modules))
        info = OwnCode.of(plan).stored() | _findings(plan)
        info["modules"] = str(modules.resolve()) if info["fingerprint"] else ""
        info["config_digest"] = config_digest(config)
        driver = driver_of(plan, head_start=None if watching.sees_every_step else head_start)
        return Opened(driver, plan_config(plan.request), info)

    return run_in_folder(out, config, modules, open_run, watching)


def _as_written(request: RunRequest | None, config: Table, modules: Path) -> RunRequest:
    """H is built from its tables, so that its terms have the order that a resumed run finds."""
    if request is None:
        return read_run(config, modules)
    setup = build_hamiltonian(config, modules)
    return dataclasses.replace(request, hamiltonian=setup.hamiltonian, notes=setup.warnings)


def _reopened(
    held: Stored, config: Table, modules: Path, driver_of: Callable[[RunPlan], TrainingDriver]
) -> Opened:
    folder, info, checkpoint, damage = held
    stored, result = by_leader(lambda: (folder.config(), folder.sound_result()))
    stored = as_stored(stored, folder.path, info["modules"])  # Other processes get plain text.
    stored = with_passed(stored, passed_in(config))
    stored, of_its_age = migrated(stored, info, folder.path, modules)
    steps = steps_asked(held, stored, config, modules)
    before = copy.deepcopy(stored)
    if steps > stored["optimizer"]["steps"]:
        stored["optimizer"].setdefault("horizon", stored["optimizer"]["steps"])
        stored["optimizer"]["steps"] = steps
    stored, raised = with_effort_asked(held, stored, config, modules)
    info |= raised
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

    plan = stored_plan(stored, info, modules, checkpoint)
    notes = list(info.get("notes", plan.request.notes))
    for warning in [*damage, *of_its_age, *own_code_warnings(plan, info, folder.path)]:
        if warning not in notes:
            notes.append(warning)
        if is_leader():
            print(f"warning: {warning}", file=sys.stderr)
    survey = stored_survey(info) or (None if result else missing_survey(plan, info, config))
    plan = plan.with_findings(notes=tuple(notes), survey=survey)
    if is_passed(stored["ansatz"].get("params")):
        del stored["ansatz"]["params"]
    if result and checkpoint and is_leader() and len(folder.log()) < checkpoint.step:
        folder.write_log(checkpoint.record["history"], append=False)  # It has lost some lines.
    finished = Result(**result) if result else None
    return Opened(driver_of(plan), stored, _findings(plan), result=finished, is_compared=True)


def _findings(plan: RunPlan) -> Table:
    """What a plan holds beyond its config, as keys of run.json."""
    request = plan.request
    survey = dataclasses.asdict(request.survey) if request.survey else None
    signs = request.signs and {"angles": request.signs.angles, "positive": request.signs.positive}
    return {
        "notes": list(request.notes),
        "sz_survey": survey,
        "signs": signs,
        "reserve": dataclasses.asdict(request.reserve),
    }
