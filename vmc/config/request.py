"""A config builds the same objects as the Python interface; its keys are their arguments."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from vmc.config.earlier_runs import earlier_state
from vmc.config.file import RUN_TABLES
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.passed import held_by, is_passed
from vmc.config.stages import read_stage, read_stages, read_symmetry
from vmc.config.user_models import with_own_models
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained
from vmc.families.catalogue import RUN_KEYS, family_of
from vmc.operators.signs import SignRuleChoice
from vmc.storage.checkpoint import Checkpoint
from vmc.storage.folder import RunFolder
from vmc.support.checks import Count, Index, validate
from vmc.support.tables import (
    Table,
    optional_settings,
    overridden,
    section,
    take,
    with_known_keys,
)
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited
from vmc.training.number_sectors import lowest_sector
from vmc.training.request import RunRequest

FolderName = Annotated[str, "the path of a run's folder"]
FolderNames = Annotated[list[str], "a list of the paths of runs' folders"]


def leaves_model_open(config: Table) -> bool:
    """Whether [ansatz] has no keys but those that the run reads, for any model."""
    with section({"ansatz": take(dict(config), "ansatz", {})}, "ansatz") as table:
        return all(key.casefold() in RUN_KEYS or _are_params(key, x) for key, x in table.items())


def _are_params(key: str, value: Any) -> bool:
    return key.casefold() == "params" and is_passed(value)


def build_symmetry(config: Table) -> Symmetry:
    """The symmetry that a run of this config ends in, as far as the config says."""
    config = _with_inherited_symmetry(with_known_keys(config, RUN_TABLES))
    stages = read_stages(config)
    return (stages[-1].symmetry if stages else None) or read_symmetry(config) or Symmetry()


def _with_inherited_symmetry(config: Table) -> Table:
    """The config, with the symmetry of the run that it starts from unless it has its own."""
    with section(config, "ansatz") as table:
        start_from = validate("start_from", take(table, "start_from"), FolderName | None)
        if not start_from or "symmetry" in config:
            return config
        earlier = RunFolder(Path(start_from)).required().config()
    return config | {"symmetry": vars(build_symmetry(earlier))}


def build_excited(config: Table) -> Excited | None:
    excited = optional_settings(with_known_keys(config, RUN_TABLES), "excited", Excited)
    if excited:
        validate("[excited] above", excited.above, FolderNames)
    return excited


def read_request(
    config: Table,
    modules: Path,
    open_run: Callable[[Any], Trained],
    checkpoint: Checkpoint | None = None,
    may_try: bool = True,
) -> RunRequest:
    """The request that a config makes.

    modules: the folder of the user's own code. open_run: opens the folders of `excited.above`.
    checkpoint: the run's own, which takes the place of `start_from`.
    may_try: whether trials may find the sector, to see if the state of `start_from` lies in it.
    """
    setup = build_hamiltonian(config, modules)
    config = with_known_keys(config, RUN_TABLES)
    seed = validate("seed", config.get("seed", 0), Index)
    notes = list(setup.warnings)
    with section(config, "ansatz") as table:
        start_from = validate("start_from", take(table, "start_from"), FolderName | None)
        params = held_by(name) if (name := take(table, "params")) and is_passed(name) else None
        if params is None and name is not None:
            table["params"] = name  # It is an argument of the user's class.
        is_left_open = leaves_model_open(config)
        if start_from and not checkpoint:
            is_run = RunFolder(Path(start_from)).holds_run  # The next call says so if it is none.
            named = build_symmetry(config).named if is_run else Symmetry()
            search = functools.partial(lowest_sector, symmetry=named, may_try=may_try)
            keys, checkpoint, warnings = earlier_state(
                Path(start_from), setup.hamiltonian, config, search
            )
            table, notes = overridden(keys, table), notes + warnings
            config = _with_inherited_symmetry(config) if checkpoint else config
        chunk_size = validate("chunk_size", take(table, "chunk_size"), Count | None)
        sign_rule = take(table, "sign_rule", "auto")
        sign_rule = validate("sign_rule", "120" if sign_rule == 120 else sign_rule, SignRuleChoice)
        model = None
        if checkpoint or not is_left_open:
            model = family_of(setup.hamiltonian, with_own_models(table, modules, seed))
    steps, extra_steps = _steps(config)
    stages = read_stages(config, lambda keys: with_own_models(keys, modules, seed))
    return RunRequest(
        hamiltonian=setup.hamiltonian,
        model=model,
        effort=config.get("effort", "normal"),
        lanczos=config.get("lanczos"),
        gfmc=config.get("gfmc"),
        start_from=start_from,
        params=params,
        stored=checkpoint,
        sign_rule=sign_rule,
        settings=Stage(steps=0) if stages else read_stage(config, steps=0),
        stages=stages,
        steps=steps,
        extra_steps=extra_steps,
        seed=seed,
        chunk_size=chunk_size,
        excited=build_excited(config),
        open_run=open_run,
        early_stopping=optional_settings(config, "early_stopping", EarlyStopping),
        notes=tuple(notes),
    )


def _steps(config: Table) -> tuple[int | None, int]:
    """The steps that the schedule spans, and how many follow it."""
    with section(config, "optimizer") as table:
        steps = validate("steps", take(table, "steps"), Index | None)
        horizon = validate("horizon", take(table, "horizon"), Index | None)
    if steps is None:
        return horizon, 0
    if horizon is None or horizon >= steps:
        return steps, 0
    return horizon, steps - horizon
