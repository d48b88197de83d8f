"""A config builds the same objects as the Python interface; its keys are their arguments."""

import dataclasses
import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

from vmc import defaults, lattices, models
from vmc.checks import Count, Index, Spin, pick, validate
from vmc.config_file import Table, arguments_for, section, take, with_known_keys
from vmc.config_terms import listed_terms
from vmc.continuum import ContinuousHamiltonian
from vmc.errors import InputError, ModelWarning
from vmc.hamiltonian import AnyHamiltonian, Hamiltonian, TotalSz
from vmc.job import Job, prepare
from vmc.operators import Operator
from vmc.optimizers import MARCH, OPTAX_NAMES, SPRING, SR, Gradient
from vmc.sampling import Direct, ExactSum, Metropolis, draws
from vmc.signs import SignRuleChoice, Signs, choose_signs
from vmc.user_models import build_user_model, import_named


def _custom(
    lattice: lattices.Lattice, *, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    return Hamiltonian(Operator(), lattice, spin, total_sz)


TOP_LEVEL = ["seed", "lattice", "hamiltonian", "ansatz", "sampler", "optimizer"]
LATTICES = {name: getattr(lattices, name) for name in lattices.__all__}
MODELS = {name: getattr(models, name) for name in models.__all__} | {"custom": _custom}
SAMPLERS: dict[str, Any] = {"metropolis": Metropolis, "direct": Direct, "exact": ExactSum}
OPTIMIZERS: dict[str, Any] = {"sr": SR, "spring": SPRING, "march": MARCH}


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a config describes, with the config itself spelled out in full."""

    hamiltonian: AnyHamiltonian
    warnings: tuple[str, ...]
    filled: Table


def build_hamiltonian(config: Table, folder: Path = Path()) -> Setup:
    config = with_known_keys(config, TOP_LEVEL)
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


def build_job(config: Table, folder: Path) -> tuple[Job, Table]:
    """The job, and its config with every default filled in. `folder` holds the user's modules."""
    setup = build_hamiltonian(config, folder)
    config = with_known_keys(config, TOP_LEVEL)
    seed = validate("seed", config.get("seed", 0), Index)
    with section(config, "ansatz") as table:
        chunk_size = validate("chunk_size", take(table, "chunk_size"), Count | None)
        sign_rule = take(table, "sign_rule", "auto")
        sign_rule = validate("sign_rule", "120" if sign_rule == 120 else sign_rule, SignRuleChoice)
        signs = choose_signs(setup.hamiltonian, sign_rule)
        model, model_table = _ansatz(setup.hamiltonian, signs, table, folder, seed)
    with section(config, "sampler") as table:
        sampler_kind = pick(
            "kind =", take(table, "kind", "direct" if draws(model) else "metropolis"), SAMPLERS
        )
        factory = SAMPLERS[sampler_kind]
        sampler = factory(**arguments_for(factory, table, others=["kind"]))
        sampler = sampler.resolve(setup.hamiltonian, model).settings
    with section(config, "optimizer") as table:
        steps = validate("steps", take(table, "steps", defaults.DEFAULT_STEPS), Index)
        optimizer_kind, optimizer = _optimizer(table)
    job = prepare(
        setup.hamiltonian, model, None, signs, sampler, optimizer, steps, seed, chunk_size
    )
    optimizer_table = _given(job.optimizer)
    if optimizer_kind not in OPTIMIZERS:
        del optimizer_table["optax"]
    filled = {
        "seed": seed,
        **setup.filled,
        "ansatz": {**model_table, "sign_rule": sign_rule, "chunk_size": job.chunk_size},
        "sampler": {"kind": sampler_kind, **_given(sampler)},
        "optimizer": {"kind": optimizer_kind, "steps": steps, **optimizer_table},
    }
    return dataclasses.replace(job, warnings=setup.warnings + job.warnings), filled


def _given(settings: Any) -> Table:
    """TOML has no null."""
    return {key: value for key, value in dataclasses.asdict(settings).items() if value is not None}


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
        filled["total_sz"] = "any" if total_sz is None else total_sz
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


def _ansatz(
    hamiltonian: AnyHamiltonian, signs: Signs, table: Table, folder: Path, seed: int
) -> tuple[Any, Table]:
    kind = take(table, "kind", defaults.kind(hamiltonian))
    others = ["kind", "sign_rule", "chunk_size"]
    if isinstance(kind, str) and ":" in kind:
        model, arguments = build_user_model(kind, table, others, folder, seed)
        return model, {"kind": kind, **arguments}
    kind = pick("kind =", kind, [*defaults.kinds(hamiltonian), "your_module:YourClass"])
    arguments = arguments_for(defaults.ANSATZE[kind], table, ["hamiltonian", "signs"], others)
    model = defaults.ANSATZE[kind](hamiltonian, signs, **arguments)
    keys = list(inspect.signature(defaults.ANSATZE[kind]).parameters)[2:]
    return model, {"kind": kind, **{key: getattr(model, key) for key in keys}}


def _optimizer(table: Table) -> tuple[str, Gradient]:
    kind = pick("kind =", take(table, "kind", "spring"), [*OPTIMIZERS, *OPTAX_NAMES])
    others = ["kind", "steps"]
    if kind in OPTIMIZERS:
        return kind, OPTIMIZERS[kind](**arguments_for(OPTIMIZERS[kind], table, others=others))
    return kind, Gradient(optax=kind, **arguments_for(Gradient, table, ["optax"], others))
