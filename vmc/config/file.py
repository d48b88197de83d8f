"""Reading a TOML config, with `--set` overrides."""

import contextlib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vmc.storage.folder import CONFIG, SWEEP_CONFIG, RunFolder, is_output
from vmc.storage.stored_names import as_stored
from vmc.support.errors import InputError
from vmc.support.tables import Table, spelling_in

EVOLUTION = "evolution"
RUN_TABLES = [
    "seed",
    "effort",
    "lanczos",
    "gfmc",
    "lattice",
    "hamiltonian",
    "ansatz",
    "symmetry",
    "sampler",
    "optimizer",
    "stages",
    "excited",
    "early_stopping",
]


def is_evolution(config: Table) -> bool:
    return spelling_in(config, EVOLUTION) in config


def read_config(path: Path, overrides: Sequence[str] = ()) -> Table:
    try:
        # Only comments have reason to hold anything but ASCII, so their encoding does not matter.
        config = tomllib.loads(path.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes, write true and false "
            "in lower case and decimals as 0.5, and save the file as UTF-8."
        ) from None
    if path.name in (CONFIG, SWEEP_CONFIG) and is_output(path.parent):
        config = _as_folders_copy(config, path.parent)
    for override in overrides:
        _apply_override(config, override)
    return config


def _as_folders_copy(config: Table, folder: Path) -> Table:
    """The code that it names was named by whoever made the folder."""
    modules = ""
    with contextlib.suppress(InputError):
        modules = RunFolder(folder).info()["modules"]
    return as_stored(config, folder, modules)


def _apply_override(config: Table, override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set {override} has no value. Write it as --set optimizer.steps=50.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip()  # The shell has eaten the quotes of a name.
    set_key(config, dotted, value)


def set_key(config: Table, dotted: str, value: Any) -> None:
    """Set a key such as `optimizer.steps`. A number picks from a list, as in `stages.2.steps`."""
    node: Any = config
    *parents, last = (name.strip() for name in dotted.split("."))

    def place(name: str) -> Any:
        if isinstance(node, list) and name.isdecimal() and 0 < int(name) <= len(node):
            return int(name) - 1
        if not isinstance(node, dict) or (name.isdecimal() and not node):
            raise InputError(
                f"{dotted} cannot be set: what comes before {name} is not a table, nor a list that "
                "long. Name a key as in optimizer.steps, or an entry as in stages.1.steps. The "
                "config must hold the list, as in field = [0, 0, 0]."
            )
        return spelling_in(node, name)

    for name in parents:
        node = node.setdefault(place(name), {}) if isinstance(node, dict) else node[place(name)]
    node[place(last)] = value
