"""How a config differs from the one that a folder was started with."""

import json
from collections.abc import Iterable
from pathlib import Path

from vmc.config.file import EVOLUTION
from vmc.support.checks import validate
from vmc.support.efforts import Effort, multiple
from vmc.support.errors import InputError
from vmc.support.tables import Table, flattened

MOST_SHOWN = 12


def effort_asked(folder: Path, stored: Table, config: Table) -> Effort:
    """The effort that a config asks of a stored run. None asks for at least the normal one."""
    done = validate("effort", stored.get("effort", "normal"), Effort)
    if (given := flattened(config).get("effort")) is None:
        return max(done, "normal", key=multiple)
    if multiple(wanted := validate("effort", given, Effort)) < multiple(done):
        refuse_changes(folder, {"effort": done}, {"effort": wanted}, [], "Choose another folder.")
    return max(done, wanted, key=multiple)


def refuse_changes(folder: Path, old: Table, new: Table, free: Iterable[str], cure: str) -> None:
    """Raise an error that lists what differs, but for dotted keys with an ending in `free`."""
    old, new, endings = flattened(old), flattened(new), tuple(free)

    def shown(table: Table, key: str) -> str:
        return json.dumps(table[key], default=str) if key in table else "not set"

    changes = [
        f"\n  {key}: {shown(old, key)} there, {shown(new, key)} here"
        for key in old | new
        if old.get(key) != new.get(key) and not key.endswith(endings)
    ]
    if changes:
        is_evolution = any(key.startswith(f"{EVOLUTION}.") for key in old)
        raisable = "evolution.time" if is_evolution else "effort and optimizer.steps"
        more = "\n  and more" if len(changes) > MOST_SHOWN else ""
        raise InputError(
            f"{folder} was started with another config:{''.join(changes[:MOST_SHOWN])}{more}\n"
            f"Nothing was changed. Only {raisable} may be raised. {cure}"
        )
