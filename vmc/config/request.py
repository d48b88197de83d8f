"""A config builds the same objects as the Python interface; its keys are their arguments."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from vmc.config.earlier_runs import earlier_state
from vmc.config.file import RUN_TABLES
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.passed import Passed, held_by, is_passed, passed_in
from vmc.config.stages import read_stage, read_stages, read_symmetry, stage_tables
from vmc.config.user_models import read_ansatz, read_stage_model
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained
from vmc.operators.signs import SignRuleChoice
from vmc.presets.ladders import Effort, has_ladder
from vmc.storage.checkpoint import Checkpoint
from vmc.storage.folder import RunFolder
from vmc.strategy.number_sectors import lowest_sector
from vmc.support.checks import Count, Index, validate
from vmc.support.tables import (
    Table,
    optional_settings,
    overridden,
    section,
    spelling_in,
    take,
    with_known_keys,
    without_none,
)
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited
from vmc.training.plan import RunPlan
from vmc.training.request import RunRequest

FolderName = Annotated[str, "the path of a run's folder"]
FolderNames = Annotated[list[str], "a list of the paths of runs' folders"]

FOR_ANY_MODEL = ("chunk_size", "sign_rule", "start_from")


def leaves_model_open(config: Table) -> bool:
    """Whether [ansatz] is missing, or has only keys for any model. An empty one is an RBM."""
    table = config.get(spelling_in(config, "ansatz"))
    if not (table and isinstance(table, dict)):
        return table is None
    return all(key.casefold() in FOR_ANY_MODEL or _are_params(key, x) for key, x in table.items())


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


@dataclasses.dataclass(frozen=True)
class ConfiguredRun:
    """A config's request, and the keys of it that no plan holds.

    tables: [lattice] and [hamiltonian] in full. own_model: the keys of a model of the user's.
    passed: the names of what came from Python.
    """

    request: RunRequest
    tables: Table
    own_model: Table
    start_from: str | None
    passed: list[Passed]

    def _name_of(self, held: Any) -> str:
        return next(name for name in self.passed if name.held is held)

    def filled(self, plan: RunPlan) -> Table:
        """The config with every default spelled out, as a plan of its request has them."""
        request, tables = self.request, dict(self.tables)
        if plan.survey and plan.sector is not None:
            tables["hamiltonian"] = tables["hamiltonian"] | plan.sector_keys
        tables["ansatz"] = self.own_model | plan.model_table
        sign_rule = "none" if plan.has_hidden_rule else request.sign_rule
        tables["ansatz"] |= {"sign_rule": sign_rule, "chunk_size": plan.chunk_size}
        if self.start_from:
            tables["ansatz"]["start_from"] = self.start_from
        stages = [
            dataclasses.replace(settings, model=keys if number and settings.model else None)
            for number, (settings, *_, keys) in enumerate(plan.stages)
        ]
        tables |= stage_tables(stages, has_ladder(plan.model_table), self._name_of)
        if request.extra_steps:
            tables["optimizer"] |= {"steps": plan.total_steps, "horizon": request.steps}
        if request.excited and plan.lower:
            tables["excited"] = {"above": request.excited.above, "penalty": plan.lower.penalty}
        if request.early_stopping:
            tables["early_stopping"] = without_none(vars(request.early_stopping))
        choices = {"seed": request.seed, "effort": request.effort, "lanczos": request.lanczos}
        return without_none(choices) | tables


def read_request(
    config: Table,
    modules: Path,
    open_run: Callable[[Any], Trained],
    checkpoint: Checkpoint | None = None,
    may_try: bool = True,
) -> ConfiguredRun:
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
            keys, checkpoint, doubts = earlier_state(
                Path(start_from), setup.hamiltonian, config, search
            )
            table, notes = overridden(keys, table), notes + doubts
            config = _with_inherited_symmetry(config) if checkpoint else config
        chunk_size = validate("chunk_size", take(table, "chunk_size"), Count | None)
        sign_rule = take(table, "sign_rule", "auto")
        sign_rule = validate("sign_rule", "120" if sign_rule == 120 else sign_rule, SignRuleChoice)
        model, own_model, factors = read_ansatz(table, modules, seed)
    if is_left_open and not checkpoint:
        model = None
    steps, extra_steps = _steps(config)
    stages = read_stages(
        config, lambda keys: read_stage_model(setup.hamiltonian, keys, modules, seed)
    )
    settings = Stage(steps=0, model=factors)
    if stages:
        stages[0], settings = stages[0].over(settings), Stage(steps=0)
    else:
        settings = read_stage(config, steps=0).over(settings)
    request = RunRequest(
        hamiltonian=setup.hamiltonian,
        model=model,
        effort=validate("effort", config.get("effort", "normal"), Effort),
        lanczos=validate("lanczos", config.get("lanczos"), bool | None),
        params=params,
        stored=checkpoint,
        sign_rule=sign_rule,
        settings=settings,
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
    return ConfiguredRun(
        request, setup.filled, own_model, start_from, [*passed_in(config).values()]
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
