"""Opening a run from its folder alone."""

import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from vmc.config.passed import PREFIX, Passed, passed_in, with_passed
from vmc.config.request import read_request
from vmc.engine.result import Result
from vmc.engine.trained import Trained, trained_state
from vmc.operators.signs import Signs
from vmc.runs.migration import lacks_later_keys, migrated, own_code_warnings
from vmc.storage.checkpoint import Checkpoint, latest, lost_end_warning
from vmc.storage.folder import RunFolder, stored_survey
from vmc.support.devices import full_precision
from vmc.support.efforts import Reserve
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import Table, without_none
from vmc.training.driver import stored_stage, stored_state
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest

Run: TypeAlias = Result | str | os.PathLike[str] | Trained


class Loaded(NamedTuple):
    model: Any
    params: PyTree


def load(
    folder: str | os.PathLike[str], model: Any = None, params: Any = None, potential: Any = None
) -> Loaded:
    """A run's model, with its sign rule and projection, and its newest parameters.

    `model.apply(params, configs)` is log ψ. Code that the run names is imported only if it is your
    own. For any other, an error gives the `vmc trust` command that allows it.

    model, params, potential: what the run was given in Python, if it cannot be imported. Only a
        plain function needs `params`. Stages with models of their own need a list of all models.
    """
    with full_precision():
        plan, checkpoint = _reopen(Path(folder), named(model, params, potential), Path())
        for note in plan.request.notes:
            warnings.warn(note, ModelWarning, stacklevel=2)
        stage, _ = stored_stage(plan, checkpoint)
        return Loaded(plan.as_given(stage.model), jax.tree.map(jnp.asarray, plan.params))


def named(model: Any, params: Any, potential: Any) -> Table:
    """Objects by the names that a stored config has for them."""
    first, *others = model if isinstance(model, list) else [model]
    held = {"model": first, "params": params, "potential": potential}
    held |= {f"model_{number}": each for number, each in enumerate(others, 2)}
    names = (Passed(name, each) for name, each in without_none(held).items())
    return {str(name): name for name in names}


def read_run(
    config: Table, modules: Path, checkpoint: Checkpoint | None = None, may_try: bool = True
) -> RunRequest:
    """A config's request, able to open the runs that it names. Call it inside `full_precision`."""
    return read_request(
        config, modules, functools.partial(as_trained, modules=modules), checkpoint, may_try
    )


def stored_plan(
    config: Table, info: Table, modules: Path, checkpoint: Checkpoint | None
) -> RunPlan:
    """What a folder's config and run.json say, whatever the defaults are by now."""
    request = read_run(config, modules, checkpoint)
    request = dataclasses.replace(request, reserve=Reserve(**info.get("reserve") or {}))
    if signs := info.get("signs"):
        angles = tuple(signs["angles"] or ()) or None
        request = dataclasses.replace(request, signs=Signs(angles, signs["positive"]))
    return plan_run(request) if lacks_later_keys(info) else RunPlan.as_stored(request)


def as_trained(run: Run, passed: Table | None = None, modules: Path = Path()) -> Trained:
    """The state of a result, or of a run's folder. Call it inside `full_precision`.

    modules: the folder of the user's own config, if they gave one.
    """
    if isinstance(run, Trained):
        return run
    if isinstance(run, str | os.PathLike):
        return _trained_in(Path(run), passed or {}, modules)
    return trained_state(run)


def _trained_in(path: Path, passed: Table, modules: Path) -> Trained:
    plan, checkpoint = _reopen(path, passed, modules)
    if lost := lost_end_warning(RunFolder(path), checkpoint):
        raise InputError(lost)
    run, summary = stored_state(plan, checkpoint, to_train=False), RunFolder(path).result()
    model, params = plan.as_given(run.stage.model), run.state.psi.variables
    result = Result(**summary, model=model, params=params, history=run.history) if summary else None
    trained = plan.trained(run.stage_index, run.stage, run.state, run.sector)
    notes = plan.request.notes
    return dataclasses.replace(trained, result=result, name=str(path), notes=notes, folder=path)


def _reopen(path: Path, passed: Table, modules: Path) -> tuple[RunPlan, Checkpoint]:
    """A run's plan and newest checkpoint. The plan's notes say if that is not the run's end."""
    folder = RunFolder(path).required()
    config, info, (checkpoint, notes) = folder.config(), folder.info(), latest(folder)
    # Any optimiser will do for a state that is not trained further.
    idle = Passed("optimizer", optax.identity())
    optimizers = {name: idle for name in passed_in(config) if name.startswith(idle)}
    config = with_passed(config, optimizers | passed)
    if (potential := passed.get(PREFIX + "potential")) and ":" in config["hamiltonian"]["model"]:
        config["hamiltonian"]["model"] = potential
    config, of_its_age = migrated(config, info, path, modules)
    plan = stored_plan(config, info, modules, checkpoint)
    notes += of_its_age + own_code_warnings(plan, info, path)
    if folder.sound_result() is None:
        notes.append(f"{path} is not finished: this is its state at step {checkpoint.step}.")
    return plan.with_findings(notes=tuple(notes), survey=stored_survey(info)), checkpoint
