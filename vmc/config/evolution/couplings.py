"""[hamiltonian] with numbers that depend on time: formulas in t, tables, or Python functions."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from vmc.config.file import set_key
from vmc.config.hamiltonian import PARTICLE_KEYS, Setup, build_hamiltonian
from vmc.config.passed import held_by, is_passed
from vmc.config.user_models import import_named
from vmc.evolution.schedule import Drive, Schedule
from vmc.models.common_terms import linear_parts
from vmc.operators.algebra import Operator, collected, total
from vmc.operators.on_lattice import on_lattice
from vmc.support import formulas
from vmc.support.checks import Real, checked
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for, errors_under, section, spelling_in

Numbers = Annotated[list[Real], Field(min_length=2), "a list of at least two numbers"]

NO_COUPLINGS = ("model", "spin", "total_sz", "terms", "constraints", "moves", "disorder")


class Driven(NamedTuple):
    """tables: [lattice] and [hamiltonian] in full."""

    schedule: Schedule
    tables: Table
    warnings: tuple[str, ...]


def read_schedule(config: Table, modules: Path, end: float) -> Driven:
    with section(config, "hamiltonian") as table:
        driven = dict(_driven_keys(table))

    def built(values: Any) -> Setup:
        tables = copy.deepcopy({key: config.get(key, {}) for key in ("lattice", "hamiltonian")})
        for key, value in zip(driven, values, strict=True):
            set_key(tables["hamiltonian"], key, float(value))
        setup = build_hamiltonian(tables, modules)
        if not on_lattice(setup.hamiltonian):
            raise InputError(
                f"Only a lattice model can be evolved, and this is {setup.hamiltonian.space}."
            )
        return setup

    setup = built(np.ones(len(driven)))
    fixed: Any = setup.hamiltonian
    tables, drives = copy.deepcopy(setup.filled), list[Drive]()
    with errors_under("hamiltonian"):
        if driven:
            for key, value in driven.items():
                coupling, knots = _coupling(key, value, modules, end)
                drives.append(Drive(key, coupling, Operator(), knots))  # With no operator yet.
                set_key(tables["hamiltonian"], key, value)
            survey = np.array([drive.survey(end) for drive in drives])
            extremes = survey.T[np.unique([0, *survey.argmin(axis=1), *survey.argmax(axis=1)])]
            _, slopes = linear_parts(lambda x: built(x).hamiltonian, len(driven), extremes)  # type: ignore[arg-type, return-value]
            if slopes is None:
                raise InputError(
                    f"H is not linear in {' and '.join(driven)}, so that cannot depend on time. "
                    "Write it as terms, each with its own coupling as a factor."
                )
            drives = [x._replace(operator=slope) for x, slope in zip(drives, slopes, strict=True)]
            fixed = fixed.replaced(operator=collected(fixed.operator - total(slopes)))
        if spelling_in(table, "total_sz") not in table:  # The start sets it.
            tables["hamiltonian"].pop("total_sz", None)
        schedule = Schedule(fixed, drives, end)
    fixed.recipe = schedule.hamiltonian.recipe = (
        built(schedule.couplings(0)[1:]).filled if driven else setup.filled
    )
    has_own_t = spelling_in(table, "t") in table
    formulas_in_t = [key for key, x in driven.items() if isinstance(x, str) and ":" not in x]
    warnings = [
        f"In the formula of {key}, t is the time, and not the key t of [hamiltonian]. If you meant "
        "that key, write its number instead."
        for key in formulas_in_t
        if has_own_t and key.casefold() != "t"
    ]
    return Driven(schedule, tables, (*setup.warnings, *warnings))


def _driven_keys(table: Table) -> Iterator[tuple[str, Any]]:
    """By dotted name, as `field.3`."""
    for key, value in table.items():
        if key.casefold() not in (*NO_COUPLINGS, *PARTICLE_KEYS):
            entries = {key: value}
            if isinstance(value, list):
                entries = {f"{key}.{number}": entry for number, entry in enumerate(value, 1)}
            yield from ((name, x) for name, x in entries.items() if isinstance(x, str | dict))


def _coupling(key: str, value: Any, modules: Path, end: float) -> tuple[Callable, list[float]]:
    """The function of time, and the times of its kinks."""
    if isinstance(value, dict):
        with errors_under(key):
            return _tabulated(end, **arguments_for(_tabulated, value, skip=["end"]))
    if is_passed(value):
        return held_by(value), []
    if ":" in value:
        return import_named(key, value, modules), []
    if strangers := formulas.names_in(value) - {"t", *formulas.MATHEMATICS}:
        raise InputError(
            f"{key} = {value!r} has the name {min(strangers)}. Use a number, or a formula in the "
            "time t alone."
        )
    return lambda time: formulas.evaluated(value, {"t": np.float64(time)}), []


@checked
def _tabulated(end: Any, times: Numbers, values: Numbers) -> tuple[Callable, list[float]]:
    """Straight lines between the points."""
    if len(times) != len(values) or (np.diff(times) <= 0).any():
        raise InputError(
            f"It has {len(times)} times and {len(values)} values. Give a value for each time, "
            "with the times in increasing order."
        )
    if times[0] > 0 or times[-1] < end:
        raise InputError(
            f"The table runs from t = {times[0]:g} to {times[-1]:g}, and the evolution from 0 to "
            f"{end:g}. Extend the table, or shorten the time."
        )
    return functools.partial(np.interp, xp=times, fp=values), times
