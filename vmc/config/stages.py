"""The tables [sampler], [optimizer] and [symmetry], and the [[stages]] that override them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vmc.config.passed import held_by, is_passed
from vmc.engine.stages import Stage
from vmc.optimizers.settings import BUILT_OPTIMIZERS, MARCH, OPTAX_NAMES, SPRING, SR, Gradient
from vmc.sampling.settings import Direct, ExactSum, Metropolis, SampleCounts, SamplerSettings
from vmc.support.checks import pick
from vmc.support.errors import InputError
from vmc.support.tables import (
    Table,
    arguments_for,
    optional_settings,
    overridden,
    section,
    take,
    with_known_keys,
)
from vmc.symmetry.quantum_numbers import Symmetry

TABLES = ["symmetry", "sampler", "optimizer"]
SAMPLERS: dict[str, Any] = {"metropolis": Metropolis, "direct": Direct, "exact": ExactSum}
OPTIMIZERS: dict[str, Any] = {"sr": SR, "spring": SPRING, "march": MARCH}


def read_stage(config: Table, steps: Any) -> Stage:
    """An empty table leaves its settings to the run."""
    with section(config, "sampler") as table:
        sampler = read_sampler(table) if table else None
    with section(config, "optimizer") as table:
        for key in ("steps", "horizon"):  # They belong to the run, and not to the optimiser.
            take(table, key)
        optimizer = _optimizer(table) if table else None
    return Stage(steps=steps, sampler=sampler, optimizer=optimizer, symmetry=read_symmetry(config))


def read_symmetry(config: Table) -> Symmetry | None:
    return optional_settings(config, "symmetry", Symmetry)


def read_stages(config: Table, read_model: Callable[[Table], Any] = dict) -> list[Stage]:
    """read_model: turns the keys of a stage's [ansatz] into its `model`."""
    tables = config.get("stages", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"stages = {tables!r} is not valid. Write each one under [[stages]].")
    stages = []
    for number, table in enumerate(tables, 1):
        try:
            own = with_known_keys(table, ["steps", "ansatz", *TABLES])
            with section(own, "optimizer") as optimizer:
                if "steps" not in own or {"steps", "horizon"} & {*map(str.casefold, optimizer)}:
                    raise InputError("A stage's length is a line `steps = ...` of its own.")
            merged = {}
            for name in TABLES:
                with section(config, name) as base, section(own, name) as changes:
                    merged[name] = overridden(base, changes)
            with section(own, "ansatz") as changes:
                model = read_model(changes) if changes else None
            stages.append(dataclasses.replace(read_stage(merged, own["steps"]), model=model))
        except InputError as error:
            raise InputError(f"Stage {number}: {error}") from None
    return stages


def read_sampler(table: Table) -> SamplerSettings | SampleCounts:
    if {key.casefold() for key in table} <= {"samples", "final_samples"}:
        return SampleCounts(**arguments_for(SampleCounts, table))
    factory = SAMPLERS[pick("kind =", take(table, "kind", "metropolis"), SAMPLERS)]
    return factory(**arguments_for(factory, table, others=["kind"]))


def _optimizer(table: Table) -> Gradient:
    table = {key: held_by(value) if is_passed(value) else value for key, value in table.items()}
    kind, others = take(table, "kind", "spring"), ["kind", "steps", "horizon"]
    if not isinstance(kind, BUILT_OPTIMIZERS):
        kind = pick("kind =", kind, [*OPTIMIZERS, *OPTAX_NAMES])
    if kind in OPTIMIZERS:
        return OPTIMIZERS[kind](**arguments_for(OPTIMIZERS[kind], table, others=others))
    return Gradient(optax=kind, **arguments_for(Gradient, table, ["optax"], others))
