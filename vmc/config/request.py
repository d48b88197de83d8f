"""A config builds the same objects as the Python interface; its keys are their arguments."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from vmc.config.file import RUN_TABLES
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.stages import read_stage, read_stages, read_symmetry, stage_tables
from vmc.config.user_models import build_user_model
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import SignRuleChoice
from vmc.storage.checkpoint import Checkpoint, latest
from vmc.storage.folder import RunFolder
from vmc.support.checks import Count, Index, validate
from vmc.support.errors import InputError
from vmc.support.tables import (
    Table,
    optional_settings,
    overridden,
    section,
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
    """

    request: RunRequest
    tables: Table
    own_model: Table
    start_from: str | None

    def filled(self, plan: RunPlan) -> Table:
        """The config with every default spelled out, as a plan of its request has them."""
        request, tables = self.request, dict(self.tables)
        if plan.sz_survey and plan.sz_survey.narrowed:
            tables["hamiltonian"] = tables["hamiltonian"] | plan.hamiltonian.space.charges
        tables["ansatz"] = self.own_model | plan.model_table
        tables["ansatz"] |= {"sign_rule": request.sign_rule, "chunk_size": plan.chunk_size}
        if self.start_from:
            tables["ansatz"]["start_from"] = self.start_from
        tables |= stage_tables([stage.settings for stage in plan.stages])
        if request.extra_steps:
            tables["optimizer"] |= {"steps": plan.total_steps, "horizon": request.steps}
        if request.excited and plan.lower:
            tables["excited"] = {"above": request.excited.above, "penalty": plan.lower.penalty}
        if request.early_stopping:
            tables["early_stopping"] = without_none(vars(request.early_stopping))
        return {"seed": request.seed, **tables}


def read_request(
    config: Table,
    modules: Path,
    open_run: Callable[[Any], Trained],
    checkpoint: Checkpoint | None = None,
) -> ConfiguredRun:
    """The request that a config makes.

    modules: the folder of the user's own code. open_run: opens the folders of `excited.above`.
    checkpoint: the run's own, which takes the place of `start_from`.
    """
    setup = build_hamiltonian(config, modules)
    config = with_known_keys(config, RUN_TABLES)
    seed = validate("seed", config.get("seed", 0), Index)
    damage: list[str] = []
    with section(config, "ansatz") as table:
        start_from = validate("start_from", take(table, "start_from"), FolderName | None)
        if start_from and not checkpoint:
            earlier, checkpoint, damage = _earlier_run(Path(start_from))
            table = overridden(_inherited(earlier["ansatz"], setup.hamiltonian, config), table)
            config = _with_inherited_symmetry(config)
        chunk_size = validate("chunk_size", take(table, "chunk_size"), Count | None)
        sign_rule = take(table, "sign_rule", "auto")
        sign_rule = validate("sign_rule", "120" if sign_rule == 120 else sign_rule, SignRuleChoice)
        model, own_model = _ansatz(table, modules, seed)
    steps, extra_steps = _steps(config)
    stages = read_stages(config)
    request = RunRequest(
        hamiltonian=setup.hamiltonian,
        model=model,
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
        takes_total_sz="total_sz" in setup.filled["hamiltonian"],
        notes=(*setup.warnings, *damage),
    )
    return ConfiguredRun(request, setup.filled, own_model, start_from)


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


def _earlier_run(path: Path) -> tuple[Table, Checkpoint, list[str]]:
    try:
        checkpoint, damage = latest(RunFolder(path))
        return RunFolder(path).required().config(), checkpoint, damage
    except InputError as error:
        raise InputError(f"start_from: {error}") from None


def _inherited(ansatz: Table, hamiltonian: AnyHamiltonian, config: Table) -> Table:
    """Another run's keys, but for the savings that its own Hamiltonian allowed."""
    dropped = ["start_from", "chunk_size"]
    if ":" not in ansatz["kind"]:  # A built-in network chooses these for the new Hamiltonian.
        tells_up_from_down = isinstance(hamiltonian, Hamiltonian) and not hamiltonian.is_even
        if tells_up_from_down or "excited" in config:
            dropped.append("bias")
        if ansatz.get("dtype") == "float32":
            dropped.append("dtype")
    return {key: value for key, value in ansatz.items() if key not in dropped}


def _ansatz(table: Table, folder: Path, seed: int) -> tuple[Any, Table]:
    """The user's own model and its keys in full, or the table of a built-in one."""
    if not (isinstance(kind := take(dict(table), "kind"), str) and ":" in kind):
        return table, {}
    others = ["kind", "sign_rule", "chunk_size", "start_from"]
    model, arguments = build_user_model(take(table, "kind"), table, others, folder, seed)
    return model, {"kind": kind, **arguments}
