"""A config builds the same objects as the Python interface; its keys are their arguments."""

import dataclasses
import functools
import inspect
import warnings
from pathlib import Path
from typing import Annotated, Any

from vmc import lattices, models
from vmc.config.file import RUN_TABLES
from vmc.config.stages import overridden, read_stage, read_stages, read_symmetry, stage_tables
from vmc.config.terms import listed_terms
from vmc.config.user_models import build_user_model, import_named
from vmc.engine.stages import Stage
from vmc.operators.algebra import Operator
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import AnyHamiltonian, Hamiltonian, TotalSz
from vmc.operators.signs import SignRuleChoice
from vmc.storage.checkpoint import Checkpoint, latest
from vmc.storage.folder import RunFolder
from vmc.support.checks import Count, Index, Spin, pick, validate
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import (
    Table,
    arguments_for,
    optional_settings,
    section,
    take,
    with_known_keys,
)
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited
from vmc.training.plan import Job


def _custom(
    lattice: lattices.Lattice, *, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    return Hamiltonian(Operator(), lattice, spin, total_sz)


LATTICES = {name: getattr(lattices, name) for name in lattices.__all__}
MODELS = {name: getattr(models, name) for name in models.__all__} | {"custom": _custom}

FolderName = Annotated[str, "the path of a run's folder"]
FolderNames = Annotated[list[str], "a list of the paths of runs' folders"]


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a config describes, with the config itself spelled out in full."""

    hamiltonian: AnyHamiltonian
    warnings: tuple[str, ...]
    filled: Table


def build_hamiltonian(config: Table, folder: Path = Path()) -> Setup:
    config = with_known_keys(config, RUN_TABLES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ModelWarning)
        with section(config, "lattice") as table:
            kind = _required_name(table, "kind", LATTICES)
            arguments = arguments_for(LATTICES[kind], table, others=["kind"])
            lattice = LATTICES[kind](**arguments)
        with section(config, "hamiltonian") as table:
            hamiltonian, filled = _hamiltonian(lattice, table, folder)
    notes = dict.fromkeys(str(w.message) for w in caught if w.category is ModelWarning)
    return Setup(
        hamiltonian, tuple(notes), {"lattice": {"kind": kind, **arguments}, "hamiltonian": filled}
    )


def build_symmetry(config: Table) -> Symmetry:
    """The symmetry that a run of this config ends in, as far as the config says."""
    config = _with_inherited_symmetry(with_known_keys(config, RUN_TABLES))
    stages = read_stages(config)
    return (stages[-1].symmetry if stages else None) or read_symmetry(config) or Symmetry()


def _with_inherited_symmetry(config: Table) -> Table:
    """A run that starts from another ends in that one's symmetry, unless it has its own."""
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


def build_job(
    config: Table, folder: Path, checkpoint: Checkpoint | None = None
) -> tuple[Job, Table]:
    """The job, and its config with every default filled in.

    folder: holds the user's modules. checkpoint: the run's own, which replaces `start_from`.
    """
    setup = build_hamiltonian(config, folder)
    config = with_known_keys(config, RUN_TABLES)
    seed = validate("seed", config.get("seed", 0), Index)
    with section(config, "ansatz") as table:
        start_from = validate("start_from", take(table, "start_from"), FolderName | None)
        damage: list[str] = []
        if start_from and not checkpoint:
            earlier, checkpoint, damage = _earlier_run(Path(start_from))
            table = overridden(_inherited(earlier["ansatz"], setup.hamiltonian, config), table)
            config = _with_inherited_symmetry(config)
        chunk_size = validate("chunk_size", take(table, "chunk_size"), Count | None)
        sign_rule = take(table, "sign_rule", "auto")
        sign_rule = validate("sign_rule", "120" if sign_rule == 120 else sign_rule, SignRuleChoice)
        model, own_table = _ansatz(table, folder, seed)
    with section(config, "optimizer") as table:
        steps = validate("steps", take(table, "steps"), Index | None)
        horizon = validate("horizon", take(table, "horizon"), Index | None)
    if horizon is None or steps is None:
        horizon = steps = horizon if steps is None else steps
    stages = read_stages(config)
    settings = Stage(steps=0) if stages else read_stage(config, steps=0)
    excited = build_excited(config)
    stopping = optional_settings(config, "early_stopping", EarlyStopping)
    planned = steps and min(steps, horizon)
    job = Job(
        setup.hamiltonian,
        model,
        checkpoint,
        sign_rule,
        settings,
        stages,
        planned,
        seed,
        chunk_size,
        excited,
        stopping,
    )
    job.extra_steps = steps - planned if steps else 0
    job.notes += [*setup.warnings, *damage]
    job.takes_total_sz = "total_sz" in setup.filled["hamiltonian"]
    ansatz = {**own_table, **job.model_table, "sign_rule": sign_rule, "chunk_size": job.chunk_size}
    if start_from:
        ansatz["start_from"] = start_from
    tables = stage_tables(job.stages)
    if job.extra_steps:
        tables["optimizer"] |= {"steps": steps, "horizon": horizon}
    if excited and job.lower:
        tables["excited"] = {"above": excited.above, "penalty": job.lower.penalty}
    if stopping:
        tables["early_stopping"] = {k: v for k, v in vars(stopping).items() if v is not None}
    return job, {"seed": seed, **setup.filled, "ansatz": ansatz, **tables}


def _earlier_run(path: Path) -> tuple[Table, Checkpoint, list[str]]:
    try:
        checkpoint, damage = latest(RunFolder(path))
        return RunFolder(path).required().config(), checkpoint, damage
    except InputError as error:
        raise InputError(f"start_from: {error}") from None


def _inherited(ansatz: Table, hamiltonian: AnyHamiltonian, config: Table) -> Table:
    """Another run's keys, but for the savings that its own Hamiltonian allowed."""
    dropped = ["start_from", "chunk_size"]
    if ":" not in ansatz["kind"]:
        even = getattr(hamiltonian, "is_even", True) and "excited" not in config
        dropped += ["bias"] * (not even) + ["dtype"] * (ansatz.get("dtype") == "float32")
    return {key: value for key, value in ansatz.items() if key not in dropped}


def _required_name(table: Table, key: str, known: Table, default: str | None = None) -> str:
    name = take(table, key, default)
    if name is None:
        raise InputError(f"The key {key} is missing. Set it to one of: {', '.join(known)}.")
    return pick(f"{key} =", name, known)


def _hamiltonian(
    lattice: lattices.Lattice, table: Table, folder: Path
) -> tuple[AnyHamiltonian, Table]:
    if isinstance(named := take(dict(table), "model"), str) and ":" in named:
        return _own_potential(lattice, take(table, "model"), table, folder)
    terms, term_tables = listed_terms(lattice, take(table, "terms", []))
    model = _required_name(table, "model", MODELS, "custom" if term_tables else None)
    arguments = arguments_for(MODELS[model], table, skip=["lattice"], others=["model", "terms"])
    if model == "custom" and not term_tables:
        raise InputError("model = 'custom' has no terms. Add a [[hamiltonian.terms]] table.")
    hamiltonian = MODELS[model](lattice, **arguments)
    if term_tables and isinstance(hamiltonian, ContinuousHamiltonian):
        raise InputError(f"model = {model!r} has no spins for terms to act on. Remove the terms.")
    if term_tables:
        hamiltonian += terms
    filled = {"model": model, **arguments}
    if "spin" in arguments:
        total_sz = hamiltonian.space.total_sz
        if total_sz is None:
            total_sz = hamiltonian.requested_sz if hamiltonian.has_sz_sectors else "any"
        filled["total_sz"] = total_sz
    return hamiltonian, filled | ({"terms": term_tables} if term_tables else {})


def _own_potential(
    lattice: lattices.Lattice, name: str, table: Table, folder: Path
) -> tuple[AnyHamiltonian, Table]:
    """The table's other keys go to the user's function, after the configuration."""
    potential, keys = import_named("model", name, folder), ["mass", "period", "energy_scale"]
    own = {key: value for key in keys if (value := take(table, key)) is not None}
    first = list(inspect.signature(potential).parameters)[:1]
    arguments = arguments_for(potential, table, first, ["model", *keys])
    hamiltonian = ContinuousHamiltonian(functools.partial(potential, **arguments), lattice, **own)
    own |= {"mass": hamiltonian.mass, "energy_scale": hamiltonian.energy_scale}
    return hamiltonian, {"model": name, **arguments, **own}


def _ansatz(table: Table, folder: Path, seed: int) -> tuple[Any, Table]:
    """The user's own model and its keys in full, or the table of a built-in one."""
    if not (isinstance(kind := take(dict(table), "kind"), str) and ":" in kind):
        return table, {}
    others = ["kind", "sign_rule", "chunk_size", "start_from"]
    model, arguments = build_user_model(take(table, "kind"), table, others, folder, seed)
    return model, {"kind": kind, **arguments}
