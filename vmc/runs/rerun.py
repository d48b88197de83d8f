"""Whether a config asks for the run that a folder holds, whatever the defaults are by now."""

import contextlib
import copy
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from vmc.config.changes import effort_asked, refuse_changes
from vmc.config.file import RUN_TABLES, set_key
from vmc.config.request import leaves_model_open
from vmc.config.stages import TABLES, read_stage
from vmc.config.writing import plan_config
from vmc.operators.on_lattice import with_open_sector
from vmc.runs.load import read_run, stored_plan
from vmc.runs.migration import how_sector_was_left, migrated
from vmc.runs.runner import Stored
from vmc.storage.folder import CONFIG, RunFolder, stored_survey
from vmc.support.checks import Index, validate
from vmc.support.efforts import LanczosSteps
from vmc.support.errors import InputError
from vmc.support.tables import Table, flattened, overridden, section, with_known_keys
from vmc.training.defaults import with_more_effort
from vmc.training.further import with_reserve
from vmc.training.number_sectors import in_lowest_sector
from vmc.training.planning import plan_run
from vmc.training.request import Projecting, RunRequest
from vmc.training.species import with_open_species

# Their "auto" is stored as what it came to.
WORKED_OUT = ("optimizer.solver", "sampler.power", "ansatz.start")
MAY_BE_RAISED = ("optimizer.steps", "effort", "lanczos", "gfmc")


def config_digest(config: Table) -> str:
    """A digest of the keys that may not change, by which a command that is repeated is known."""
    keys = {key: value for key, value in flattened(config).items() if key not in MAY_BE_RAISED}
    return hashlib.sha256(json.dumps(keys, sort_keys=True, default=str).encode()).hexdigest()


def steps_asked(held: Stored, stored: Table, config: Table, modules: Path) -> int:
    """The total steps that a config asks of a stored run. Any other change is refused.

    A key that is left out keeps its stored value. That does not hold for those which say what is
    being solved: the lattice, the Hamiltonian, named quantum numbers and `excited.above`.
    """
    folder, info = held.folder, held.info
    given, total = flattened(config), stored["optimizer"]["steps"]
    steps = validate("[optimizer] steps", given.get("optimizer.steps"), Index | None)
    if steps is not None and steps == info.get("steps_before_more_effort"):
        steps = None
    is_shortened = steps is not None and steps < total
    if config_digest(config) == info.get("config_digest") and not is_shortened:
        return total if steps is None else steps
    config = migrated(config, info, folder.path, modules).config
    if steps is not None and config_digest(config) == config_digest(stored):
        today = config
    else:
        today = _filled_today(held, stored, config, modules)
    config, today = (with_known_keys(each, RUN_TABLES) for each in (config, today))
    keys = _keys_that_count(config, stored)
    if steps is None or steps > total:
        keys.discard("optimizer.steps")
    old, new = (_compared(each, keys, "stages" in config) for each in (stored, today))
    cure = f"Choose another folder, or go on with {folder.path / CONFIG} as it was written."
    refuse_changes(folder.path, old, new, [], cure)
    return total if steps is None else steps


def with_effort_asked(
    held: Stored, stored: Table, config: Table, modules: Path
) -> tuple[Table, Table]:
    """A stored config with further stages if this one asks for more effort, and its reserve."""
    config, done = with_known_keys(config, RUN_TABLES), stored.get("effort", "normal")
    if (lanczos := validate("lanczos", config.get("lanczos"), LanczosSteps | None)) is not None:
        stored = stored | {"lanczos": lanczos}
    if (gfmc := validate("gfmc", config.get("gfmc"), Projecting | None)) is not None:
        stored = stored | {"gfmc": gfmc}
    if (wanted := effort_asked(held.folder.path, stored, config)) == done:
        return stored, {}
    plan = stored_plan(stored, held.info, modules, held.checkpoint)
    # The tables of a config with stages, such as the stored one, speak only of those stages.
    own = {} if "stages" in config else config
    asked = flattened(own.get("ansatz", {}))
    given = read_stage(own, steps=0)
    raised = plan_run(with_more_effort(plan, wanted, given, asked))
    request = with_reserve(raised, given, not leaves_model_open(own), before=plan).request
    return plan_config(request), {"reserve": dataclasses.asdict(request.reserve)}


def _filled_today(held: Stored, stored: Table, config: Table, modules: Path) -> Table:
    """The config in the spelling that a run stores."""
    config, given = with_known_keys(copy.deepcopy(config), RUN_TABLES), flattened(config)
    for name in ("ansatz", "sampler", "optimizer"):
        if kind := stored[name].get("kind"):
            with section(config, name) as table:
                config[name] = overridden({"kind": kind}, table)
    if "optimizer.steps" in given and "optimizer.horizon" not in given:
        first_length = stored["optimizer"].get("horizon", stored["optimizer"]["steps"])
        set_key(config, "optimizer.horizon", first_length)
    origin = given.get("ansatz.start_from")
    if held.checkpoint and isinstance(origin, str) and not RunFolder(Path(origin)).holds_run:
        # What the run took from a folder that has gone, it now takes from its own.
        set_key(config, "ansatz.start_from", str(held.folder.path))
    request = _in_its_sector(read_run(config, modules), stored, held.info)
    shares = stored["hamiltonian"].get("species")
    if shares and (open_species := with_open_species(request.hamiltonian)):
        with contextlib.suppress(InputError):  # Other numbers are then named as the difference.
            request = dataclasses.replace(request, hamiltonian=open_species.with_species(shares))
    filled = plan_config(plan_run(request).request)
    if origin:
        filled["ansatz"]["start_from"] = origin
    return filled


def _in_its_sector(request: RunRequest, stored: Table, info: Table) -> RunRequest:
    """If the stored run left its sector open in the same way, the request takes that run's."""
    hamiltonian = with_open_sector(request.hamiltonian)
    if hamiltonian is None:
        return request
    own, survey = stored["hamiltonian"].get(hamiltonian.sector_key), stored_survey(info)
    if own is None or str(own) == hamiltonian.left_open:  # It spans all sectors.
        return request
    own = tuple(own) if isinstance(own, list) else own
    if how_sector_was_left(info) != hamiltonian.left_open or own not in hamiltonian.sectors():
        return in_lowest_sector(request)
    return dataclasses.replace(request, hamiltonian=hamiltonian.in_sector(own), survey=survey)


def _keys_that_count(config: Table, stored: Table) -> set[str]:
    """The keys that must agree, as `table.key`, in whichever stage they stand."""

    def pairs(whole: Table) -> list[tuple[str, Any]]:
        return [
            (f"{name}.{key}".casefold(), value)
            for place in (whole, *whole.get("stages", []))
            for name, table in place.items()
            if isinstance(table, dict)
            for key, value in table.items()
        ]

    keys = {
        key
        for key, value in pairs(config)
        if not (key in WORKED_OUT and str(value).casefold() == "auto")
    }
    for key, value in pairs(stored):
        is_named = key.startswith("symmetry.") and value not in ("auto", "none")
        if key == "excited.above" or (is_named and "ansatz.start_from" not in keys):
            keys.add(key)
    return keys | ({"seed"} & config.keys())


def _compared(filled: Table, keys: set[str], by_stage: bool) -> Table:
    """The part of a filled config that must agree. Without `by_stage`, its last stage speaks."""

    def chosen(tables: Table) -> Table:
        return {
            name: {key: value for key, value in table.items() if f"{name}.{key}".casefold() in keys}
            for name, table in tables.items()
            if isinstance(table, dict)
        }

    def of_stage(stage: Table) -> Table:
        tables = {name: filled.get(name, {}) | stage.get(name, {}) for name in TABLES}
        return chosen(tables | {"ansatz": stage.get("ansatz", {})})

    stages = filled.get("stages", [{}])
    compared = chosen(filled) | {name: filled[name] for name in ("lattice", "hamiltonian")}
    if "seed" in keys:
        compared["seed"] = filled["seed"]
    if not (by_stage and len(stages) > 1):
        return compared | {name: of_stage(stages[-1])[name] for name in TABLES}
    return {name: table for name, table in compared.items() if name not in TABLES} | {
        "stages": [of_stage(stage) | {"steps": stage["steps"]} for stage in stages]
    }
