"""What a sweep's processes do. JAX is imported only in them, once they have their devices."""

import contextlib
import dataclasses
import inspect
import pickle
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vmc.config.file import is_evolution, set_key
from vmc.storage.folder import RunFolder, write_atomically, write_json
from vmc.support.errors import InputError, RunError, Stopped
from vmc.support.signals import OUTER_STOP
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import energy_columns
from vmc.sweeps.records import (
    COLUMNS,
    FIGURES,
    PRUNED,
    REMEASURED,
    RETURNED,
    VERDICT,
    mark_failed,
    sector_columns,
    standing,
)
from vmc.symmetry.sector_survey import SECTOR_KEYS

# How many times the samples of its result a finalist gets.
LONGER = 4
OUTPUT = "output.txt"


class Call(NamedTuple):
    """A pickled function, and whether it takes `start_from`."""

    function: bytes
    is_warm: bool


class Assignment(NamedTuple):
    """neighbours: runs to start from, the nearest first. modules: holds the user's own code.

    remeasure: only measure the finished run afresh, as a search's finalist.
    call: takes the place of a run. `config` then holds its arguments.
    measure: what to measure once the run has finished.
    """

    path: Path
    config: Table
    modules: Path
    neighbours: list[Path]
    remeasure: bool = False
    call: Call | None = None
    measure: Table | None = None


Task = list[Assignment]


class Machine(NamedTuple):
    """What a sweep may use. card_share: of each GPU's memory."""

    cores: int = 1
    memory: int = 0
    gpus: int = 0
    card_share: float = 0.0


class Backend(Protocol):
    """Takes tasks, each a list of runs to do in turn, `slots` of them at a time."""

    slots: int

    def submit(self, tasks: list[Task]) -> None: ...

    def busy(self) -> set[str]:
        """The names of the runs that are queued or under way, after a short wait."""

    def close(self) -> None: ...


def carry_out(assignment: Assignment, should_stop: Callable[[], bool]) -> None:
    """Any failure is written into the run's folder. A request to stop raises `Stopped`."""
    from vmc.runs.evolution_folder import evolve_in_folder
    from vmc.runs.runner import Watching
    from vmc.runs.training_folder import train_in_folder
    from vmc.support.compile_cache import keep_compiled_programs
    from vmc.support.devices import keep_to_allowed_cores

    path, config, modules, neighbours, remeasure, call, measure = assignment
    keep_compiled_programs()
    keep_to_allowed_cores()
    watching = Watching(verbose=False, should_stop=should_stop)
    try:
        if remeasure:
            return _measure_afresh(path, modules)
        if is_evolution(config) and not call:
            if stalled := evolve_in_folder(config, modules, path, watching).stalled:
                raise RunError(stalled)
            return None
        start = _start_from(RunFolder(path), neighbours)
        if call:
            return _make_call(call, config, path, start, should_stop)
        if start:
            set_key(config, "ansatz.start_from", start)
        pruned = path / PRUNED
        watching = dataclasses.replace(watching, is_pruned=pruned.exists)
        train_in_folder(config, modules, path, watching)
        pruned.unlink(missing_ok=True)  # It came too late.
        if measure is not None:
            _measure(path, modules, measure)
    except Stopped:
        if should_stop():
            raise
    except (InputError, RunError) as error:
        mark_failed(path, str(error))
    except Exception as error:  # The user's own model may raise anything.
        traceback.print_exc()
        mark_failed(path, repr(error))


def _make_call(
    call: Call, point: Table, path: Path, start: str | None, should_stop: Callable[[], bool]
) -> None:
    from vmc.engine.result import Result

    function = pickle.loads(call.function)
    supplied: Table = {"start_from": start} if call.is_warm else {}
    if call.is_warm or "out" in inspect.signature(function).parameters:
        supplied["out"] = path
    write_atomically(path / RETURNED, b"")
    OUTER_STOP.set(should_stop)
    with (
        open(path / OUTPUT, "a", buffering=1, encoding="utf-8") as output,
        contextlib.redirect_stdout(output),
    ):
        returned = function(**point, **supplied)
    columns = dict(_columns("", returned))
    for key in point.keys() & SECTOR_KEYS if isinstance(returned, Result) else []:
        columns.pop(key, None)  # The point names it already.
    result = RunFolder(path).sound_result() or {}
    for key in energy_columns(result) if isinstance(returned, Result) else []:
        columns.pop(key, None)  # The folder has it, and may get a newer projection.
    taken = point | {name: result[name] for name in COLUMNS if result.get(name) is not None}
    for name, value in columns.items():
        if name in ("status", "note", "folder", "steps") or taken.get(name, value) != value:
            raise InputError(
                f"The function returned {name}, but the table has a column of that name for the "
                "point or its run. Return it under another name."
            )
    write_json(path / RETURNED, columns)


def _columns(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a function has returned, as single values by name. Arrays are left out."""
    import numpy as np

    from vmc.engine.result import Result, finite_or_none
    from vmc.evolution.result import Evolution
    from vmc.observables.estimates import Estimate

    if isinstance(value, Evolution):
        summary = value.summary()
        kept = {key: summary[key] for key in ("energy", "error", "time", "trusted_until")}
        yield from _columns(name, kept | summary["final"])
    elif isinstance(value, Result) and not name:
        yield from ((key, getattr(value, key)) for key in FIGURES + VERDICT)
        yield from (sector_columns(value.summary()) | energy_columns(value.summary())).items()
    elif isinstance(value, Result):
        yield from _columns(name, Estimate(value.energy, value.error))
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _columns(f"{name}.{key}" if name else str(key), each)
    elif isinstance(value, Estimate):
        name = name or "value"
        yield from _columns(name, value.value)
        yield from _columns("error" if name == "energy" else f"{name}_error", value.error)
    elif isinstance(value, str):
        yield name or "value", value
    elif value is not None and np.ndim(value) == 0:
        if np.asarray(value).dtype.kind not in "biuf":
            raise InputError(
                f"The function returned a {type(value).__name__}, which fits no column. Return a "
                "result, a real number, or a dict of numbers and estimates."
            )
        number = np.asarray(value).item()
        yield name or "value", finite_or_none(number) if isinstance(number, float) else number


def _measure(path: Path, modules: Path, request: Table) -> None:
    """Each run has random numbers of its own, so that a fit sees independent errors."""
    from vmc.runs.load import as_trained
    from vmc.runs.measured_folder import measure_into, requested_options
    from vmc.support.devices import full_precision

    with full_precision():
        trained = as_trained(path, modules=modules)
        options = requested_options(request, trained.stage.hamiltonian)
    seed = zlib.crc32(path.name.encode()) // 2
    measure_into(path, trained, options | {"seed": seed}, request)


def _measure_afresh(path: Path, modules: Path) -> None:
    """Measure a finalist on random numbers that neither chose it nor are another trial's."""
    import jax

    from vmc.engine.measurement import measure_energy
    from vmc.operators.protocol import v_score
    from vmc.runs.load import as_trained
    from vmc.support.devices import full_precision, replicated

    with full_precision():
        trained = as_trained(path, modules=modules)
        stage, sampling = trained.stage, trained.stage.sampling
        longer = sampling._replace(final_batches=LONGER * sampling.final_batches)
        key = jax.random.fold_in(trained.state.key, zlib.crc32(path.name.encode()))
        state = trained.state._replace(key=replicated(key, stage.step_plan.mesh))
        found = measure_energy(dataclasses.replace(stage, sampling=longer), state)
    energy, error, variance = found.energy, found.error, found.variance
    scores = [v_score(stage.hamiltonian, energy, x) for x in (variance, found.variance_error)]
    content = {"energy": [energy, error], "v_score": None if None in scores else scores}
    write_json(path / REMEASURED, {"steps": int(trained.state.step), **content})


def _start_from(folder: RunFolder, neighbours: list[Path]) -> str | None:
    """A run that has begun keeps its origin, even if it has a nearer neighbour by now."""
    if folder.holds_run:
        return folder.any_config()["ansatz"].get("start_from")
    return next((str(path) for path in neighbours if standing(path).state == "finished"), None)


def survey(
    configs: list[Table], modules: Path, begun: Path | None, measure: Table | None = None
) -> Machine:
    """Refuse the sweep if none of these configs is valid, and see what this machine has.

    begun: one of its runs, to see that the user's own code has not been edited since.
    """
    import jax

    from samplers.support.hardware import card_share
    from samplers.support.limits import core_count, host_memory
    from vmc.runs.evolution_folder import planned
    from vmc.runs.load import read_run, stored_plan
    from vmc.runs.measured_folder import requested_options
    from vmc.runs.migration import migrated, own_code_warnings
    from vmc.support.devices import full_precision
    from vmc.training.choosing import likely_plan

    def as_then(config: Table) -> Table:
        return migrated(config, RunFolder(begun).info(), begun, modules).config if begun else config

    # An evolution looks for that itself, when it is resumed.
    is_training = begun and not RunFolder(begun).holds_evolution
    if begun and is_training and (info := RunFolder(begun).info())["fingerprint"]:
        config = as_then(RunFolder(begun).config())
        config["ansatz"].pop("start_from", None)
        with full_precision():
            own_code_warnings(stored_plan(config, info, modules, None), info, begun)
    errors = []
    for config in map(as_then, configs):
        try:
            with full_precision():
                if is_evolution(config):
                    planned(config, modules)
                else:
                    request = read_run(config, modules, may_try=False)
                    requested_options(measure or {}, request.hamiltonian)
                    likely_plan(request)
            break
        except InputError as error:
            errors.append(error)
    if errors and len(errors) == len(configs):
        raise errors[0]
    gpus = jax.device_count() if jax.default_backend() == "gpu" else 0
    return Machine(core_count(), host_memory(), gpus, card_share())
