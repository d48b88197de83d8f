"""From a request to the config that says the same, so that its run can live in a folder."""

import dataclasses
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import ansatz
from vmc.config.passed import Passed
from vmc.config.stages import OPTIMIZERS, SAMPLERS, TABLES
from vmc.engine.result import Result
from vmc.engine.stages import Stage
from vmc.families.catalogue import RUN_KEYS
from vmc.families.family import Family
from vmc.families.own import OwnFamily
from vmc.operators.algebra import Operator, Term
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.optimizers.settings import Gradient
from vmc.support.checks import Settings
from vmc.support.errors import InputError
from vmc.support.tables import Table, mapped, without_none
from vmc.training.request import RunRequest

PROBING_STEPS = 3
TAKEN_BY_THE_RUN = ("kind", "params", *RUN_KEYS)


def plan_config(request: RunRequest) -> Table:
    """The config of a plan's request, with every default spelled out."""
    family = cast(Family, request.model)
    tables: Table = {"ansatz": family.table | {"sign_rule": request.sign_rule} | _run_keys(request)}
    # Without a list of stages, such a config would be given its family's schedule again.
    tables |= _stage_tables(request, lists_one=family.holds_signs)
    if request.extra_steps:
        horizon = tables["optimizer"]["steps"]
        tables["optimizer"] |= {"steps": horizon + request.extra_steps, "horizon": horizon}
    return _whole(request, (request.hamiltonian.recipe or {}) | tables)


def _run_keys(request: RunRequest) -> Table:
    rule = None if request.sign_rule == "auto" else request.sign_rule
    keys = {"sign_rule": rule, "chunk_size": request.chunk_size, "start_from": request.start_from}
    return without_none(keys)


def _whole(request: RunRequest, tables: Table) -> Table:
    config: Table = {"seed": request.seed, "effort": request.effort, "lanczos": request.lanczos}
    config |= {"gfmc": request.gfmc} | tables
    if excited := request.excited:
        above = [folder_of("excited.above", run) for run in excited.above]
        config["excited"] = without_none({"above": above, "penalty": excited.penalty})
    if request.early_stopping:
        config["early_stopping"] = without_none(vars(request.early_stopping))
    return mapped(without_none(config), plain)


def _stage_tables(request: RunRequest, lists_one: bool) -> Table:
    """What all stages share, and then what is each one's own."""
    each = list(map(_settings_tables, request.stages))
    tables: Table = {
        name: {k: v for k, v in first.items() if all(own[name].get(k) == v for own in each)}
        for name, first in each[0].items()
    }
    rest, source = [], request.own_model
    for stage, own in zip(request.stages, each, strict=True):
        changes = {
            name: {k: v for k, v in own[name].items() if k not in tables[name]} for name in own
        }
        if stage.model is not None:
            changes["ansatz"] = stage.model.table
            if source is not None and stage.model.own_model is source:  # It is not made anew.
                changes["ansatz"] = {"factors": changes["ansatz"].get("factors", [])}
            source = stage.model.own_model
        rest.append({"steps": stage.steps} | {name: x for name, x in changes.items() if x})
    tables["optimizer"]["steps"] = sum(stage.steps for stage in request.stages)
    return tables | {"stages": rest} if len(rest) > 1 or lists_one else tables


def _settings_tables(stage: Stage) -> Table:
    given = without_none({name: getattr(stage, name) for name in TABLES})
    return {name: settings_table(each) for name, each in given.items()}


def settings_table(settings: Any) -> Table:
    """The table that would give a symmetry, a sampler or an optimiser."""
    if not isinstance(settings, Settings):
        raise InputError("A sampler of your own cannot be saved. Leave out out.")
    table = without_none(vars(settings))
    if not isinstance(table.get("optax", ""), str):
        table["optax"] = _optimizer_name(table["optax"])
    kinds = {factory: kind for kind, factory in (SAMPLERS | OPTIMIZERS).items()}
    kind = table.pop("optax") if type(settings) is Gradient else kinds.get(type(settings))
    return {"kind": kind} | table if kind else table


def model_table(model: Any) -> Any:
    """The keys of what `Writer.named` has given."""
    if isinstance(model, Mapping):
        return {key: model_table(x) if key == "factors" else x for key, x in model.items()}
    if isinstance(model, list | tuple):
        return list(map(model_table, model))
    if isinstance(model, OwnFamily):
        return model.keys | ({"factors": model_table(model.factors)} if model.factors else {})
    return model


class Writer:
    """Names what a call from Python holds. `modules` is then the folder of the user's own code."""

    def __init__(self) -> None:
        self.modules, self._count = Path.cwd(), 0

    def config(self, request: RunRequest, model: Any) -> Table:
        """The keys that the call has given, and no others. model: as `named` has given it."""
        tables = dict(self.hamiltonian_tables(request.hamiltonian))
        params = {} if request.params is None else {"params": Passed("params", request.params)}
        if ansatz := model_table(model or {}) | _run_keys(request) | params:
            tables["ansatz"] = ansatz
        if request.stages:
            tables["stages"] = [
                without_none({"steps": stage.steps, "ansatz": model_table(stage.model)})
                | _settings_tables(stage)
                for stage in request.whole_stages
            ]
        else:
            tables |= _settings_tables(request.settings)
        if request.steps is not None:
            tables.setdefault("optimizer", {})["steps"] = request.steps
        return _whole(request, tables)

    def hamiltonian_tables(self, hamiltonian: AnyHamiltonian) -> Table:
        if hamiltonian.recipe:
            return hamiltonian.recipe
        lattice = {"kind": "sites", "n_sites": hamiltonian.n_sites}
        lattice = hamiltonian.lattice.recipe if hamiltonian.lattice else lattice
        if on_sites := on_lattice(hamiltonian):
            if "twist" in lattice:  # The couplings that are spelled out hold its phases.
                lattice = lattice | {"own_phases": True}
            return {"lattice": lattice, "hamiltonian": _spelled_out(on_sites)}
        if not (potential := hamiltonian.given_potential):
            raise InputError(f"A {type(hamiltonian).__name__} cannot be saved. Leave out out.")
        keys = {
            "model": self._import_name(potential) or Passed("potential", potential),
            "mass": cast(ContinuousHamiltonian, hamiltonian).mass,
            "period": hamiltonian.space.period,
            "energy_scale": hamiltonian.energy_scale,
        }
        return {"lattice": lattice, "hamiltonian": without_none(keys)}

    def named(self, model: Any) -> Any:
        """A model or its keys, with a name for each part that the user has made."""
        if model is None or isinstance(model, str):
            return model
        if isinstance(model, Mapping):
            keys = without_none(dict(model))
            if isinstance(factors := keys.get("factors"), list | tuple):
                keys["factors"] = list(map(self.named, factors))
            return keys
        is_product = type(model) is ansatz.Product and len(model.factors) > 1
        parts = model.factors if is_product else [model]
        names = list(map(self._importable, parts))
        if all(names) and not (is_product and "factors" in (names[0] or {})):
            first, *others = (
                OwnFamily(source=x, named=k) for x, k in zip(parts, names, strict=True)
            )
            return dataclasses.replace(first, factors=others or None)
        self._count += 1
        name = "model" if self._count == 1 else f"model_{self._count}"
        return OwnFamily(source=model, named={"kind": Passed(name, model)})

    def _importable(self, model: Any) -> Table | None:
        """The keys of a Linen module, if its class can be imported and its fields are plain."""
        if not (isinstance(model, nn.Module) and (kind := self._import_name(type(model)))):
            return None
        keys: Table = {"kind": kind}
        for field in dataclasses.fields(model):
            value = getattr(model, field.name)
            if field.name in ("parent", "name") or value is field.default:
                continue
            if isinstance(value, np.dtype | type) and field.name.endswith("dtype"):
                value = jnp.dtype(value).name
            if field.name in TAKEN_BY_THE_RUN or not _is_plain(value):
                return None
            keys[field.name] = value
        return keys

    def _import_name(self, member: Any) -> str | None:
        """As `module:name`. Importing the running script would run it again."""
        name, module = getattr(member, "__name__", ""), sys.modules.get(member.__module__)
        if getattr(ansatz, name, None) is member:
            return f"ansatz:{name}"
        file = getattr(module, "__file__", None)
        if not (module and file) or module.__name__ in ("__main__", "__mp_main__"):
            return None
        if name.startswith("_") or getattr(module, name, None) is not member:
            return None
        depth = module.__name__.count(".") + (Path(file).stem == "__init__")
        if "site-packages" not in Path(file).parts:
            self.modules = Path(file).resolve().parents[depth]
        return f"{module.__name__}:{name}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)


def plain(value: Any) -> Any:
    """As TOML would give it back."""
    if isinstance(value, tuple):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def folder_of(key: str, run: Any) -> str:
    if isinstance(run, Result) and run._trained and run._trained.folder:
        return str(run._trained.folder)
    if not isinstance(run, str | os.PathLike):
        raise InputError(
            f"{key} needs a run that was saved. Give that run out=DIR, and pass its result or DIR."
        )
    return os.fspath(run)


def _optimizer_name(optimizer: Any) -> Passed:
    """With a digest of its first steps, so that a rerun notices another rate."""
    params = jnp.linspace(1, 2, 4, dtype=jnp.float32)
    try:
        state = optimizer.init(params)
        for _ in range(PROBING_STEPS):
            change, state = optimizer.update(jnp.sin(7 * params), state, params)
            params += change
        steps = [f"{x:.3e}" for x in np.asarray(change)]
    except (TypeError, ValueError, KeyError, AttributeError):  # It needs the model's own tree.
        steps = []
    return Passed(f"optimizer_{hashlib.sha256(str(steps).encode()).hexdigest()[:6]}", optimizer)


def _spelled_out(hamiltonian: LatticeHamiltonian) -> Table:
    keys = {
        "model": "custom",
        **hamiltonian.space_keys,
        "terms": term_tables(hamiltonian.operator),
        "constraints": [
            {"terms": term_tables(operator), **without_none(constraint.bounds)}
            for constraint in hamiltonian.constraints
            for operator in constraint.operators
        ]
        or None,
        "moves": term_tables(hamiltonian.own_moves) if hamiltonian.own_moves else None,
    }
    return without_none(keys)


def term_tables(operator: Operator) -> list[Table]:
    """One for all terms with the same symbols."""
    alike = defaultdict(list)
    for coupling, factors in operator.terms or [Term(0j, ())]:
        number = [coupling.real, coupling.imag] if coupling.imag else coupling.real
        alike[" ".join(symbol for symbol, _ in factors)].append(([i for _, i in factors], number))
    tables = []
    for operators, rows in alike.items():
        sites, couplings = map(list, zip(*rows, strict=True))
        is_uniform = couplings.count(couplings[0]) == len(couplings)
        strength = {"coupling": couplings[0]} if is_uniform else {"couplings": couplings}
        tables.append({"operators": operators, **strength, "sites": sites})
    return tables
