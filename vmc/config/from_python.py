"""The config that says the same as a request from Python, so that its run can live in a folder."""

import dataclasses
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import ansatz
from vmc.config.passed import Passed
from vmc.config.stages import TABLES, settings_table
from vmc.engine.result import Result
from vmc.engine.stages import Stage
from vmc.operators.algebra import Operator, Term
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.presets.building import kind_of
from vmc.support.errors import InputError
from vmc.support.tables import Table, mapped, without_none
from vmc.training.request import RunRequest

PROBING_STEPS = 3
TAKEN_BY_THE_RUN = ("kind", "sign_rule", "chunk_size", "start_from", "params")


class Writer:
    """Spells out a request. `modules` is then the folder of the user's own code, if it has any."""

    def __init__(self) -> None:
        self.modules = Path.cwd()
        self._models: list[Any] = []

    def config(self, request: RunRequest, start_from: Any) -> Table:
        config = without_none(
            {"seed": request.seed, "effort": request.effort, "lanczos": request.lanczos}
        )
        config |= self.hamiltonian_tables(request.hamiltonian)
        keys = {} if request.model is None else self.model_table(request.model)
        of_any_model = without_none(
            {
                "sign_rule": None if request.sign_rule == "auto" else request.sign_rule,
                "chunk_size": request.chunk_size,
                "start_from": None if start_from is None else folder_of("start_from", start_from),
                "params": None if request.params is None else Passed("params", request.params),
            }
        )
        if request.model is not None and not keys and of_any_model and start_from is None:
            keys = {"kind": kind_of(request.hamiltonian, {})}  # Or the model would be left open.
        if of_any_model or request.model is not None:
            config["ansatz"] = keys | of_any_model
        if request.stages:
            config["stages"] = [self._stage(stage, request.settings) for stage in request.stages]
        else:
            config |= self._settings(request.settings)
        if request.steps is not None:
            config.setdefault("optimizer", {})["steps"] = request.steps
        if excited := request.excited:
            above = [folder_of("excited.above", run) for run in excited.above]
            config["excited"] = without_none({"above": above, "penalty": excited.penalty})
        if request.early_stopping:
            config["early_stopping"] = without_none(vars(request.early_stopping))
        return mapped(config, plain)

    def _settings(self, stage: Stage) -> Table:
        given = without_none({name: getattr(stage, name) for name in TABLES})
        return {name: settings_table(each, _optimizer_name) for name, each in given.items()}

    def _stage(self, stage: Stage, whole: Stage) -> Table:
        table = {"steps": stage.steps} | self._settings(stage.over(whole))
        return table if stage.model is None else table | {"ansatz": self.model_table(stage.model)}

    def hamiltonian_tables(self, hamiltonian: AnyHamiltonian) -> Table:
        if not isinstance(hamiltonian, Hamiltonian | ContinuousHamiltonian):
            raise InputError(f"A {type(hamiltonian).__name__} cannot be saved. Leave out out.")
        if hamiltonian.recipe:
            return hamiltonian.recipe
        lattice = {"kind": "sites", "n_sites": hamiltonian.n_sites}
        lattice = hamiltonian.lattice.recipe if hamiltonian.lattice else lattice
        if isinstance(hamiltonian, Hamiltonian):
            if "twist" in lattice:  # The couplings that are spelled out hold its phases.
                lattice = lattice | {"own_phases": True}
            return {"lattice": lattice, "hamiltonian": _spelled_out(hamiltonian)}
        potential = hamiltonian.given_potential
        keys = {
            "model": self._import_name(potential) or Passed("potential", potential),
            "mass": hamiltonian.mass,
            "period": hamiltonian.space.period,
            "energy_scale": hamiltonian.energy_scale,
        }
        return {"lattice": lattice, "hamiltonian": without_none(keys)}

    def model_table(self, model: Any) -> Table:
        if isinstance(model, Mapping):
            keys = without_none(dict(model))
            if isinstance(factors := keys.get("factors"), list | tuple):
                keys["factors"] = [
                    x if isinstance(x, str) else self.model_table(x) for x in factors
                ]
            return keys
        is_product = isinstance(model, ansatz.Product) and len(model.factors) > 1
        first, *factors = map(self._importable, model.factors if is_product else [model])
        if first and all(factors) and not (factors and "factors" in first):
            return first | ({"factors": factors} if factors else {})
        self._models.append(model)
        count = len(self._models)
        return {"kind": Passed("model" if count == 1 else f"model_{count}", model)}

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


def _spelled_out(hamiltonian: Hamiltonian) -> Table:
    if isinstance(hamiltonian, ParticleHamiltonian):
        terms = term_tables(hamiltonian.operator)
        return {"model": "custom", **hamiltonian.space_keys, "terms": terms}
    keys = {
        "model": "custom",
        "spin": hamiltonian.space.spin,
        "total_sz": hamiltonian.requested_sz,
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
