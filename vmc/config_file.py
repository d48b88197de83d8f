"""Reading a TOML config, with `--set` overrides, and matching its tables to Python calls."""

import contextlib
import inspect
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from vmc.checks import pick
from vmc.errors import InputError

Table = dict[str, Any]
T = TypeVar("T")

RUN_TABLES = [
    "seed",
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
    for override in overrides:
        _apply_override(config, override)
    return config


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
    for name in parents:
        if isinstance(node, list):
            node = node[int(name) - 1] if name.isdecimal() and 0 < int(name) <= len(node) else None
        elif isinstance(node, dict):
            node = node.setdefault(_spelling_in(node, name), {})
    if not isinstance(node, dict):
        raise InputError(
            f"{dotted} cannot be set: {'.'.join(parents)} is not a table. Name a key as in "
            "optimizer.steps, or in a list of tables as in stages.1.steps."
        )
    node[_spelling_in(node, last)] = value


def _spelling_in(table: Table, name: str) -> str:
    return next((key for key in table if key.casefold() == name.casefold()), name)


def take(table: Table, key: str, default: Any = None) -> Any:
    """Remove a key, in any letter case, and return its value."""
    return table.pop(_spelling_in(table, key), default)


def with_known_keys(table: Table, known: Iterable[str]) -> Table:
    """The table with each key spelled as in `known`."""
    known, spelled = list(known), {}
    for key, value in table.items():
        name = pick("The key", key, known)
        if name in spelled:
            raise InputError(f"The key {name} is given twice, once as {key}. Keep one.")
        spelled[name] = value
    return spelled


def arguments_for(
    function: Callable[..., Any], table: Table, skip: Iterable[str] = (), others: Iterable[str] = ()
) -> Table:
    """Keyword arguments from a table, with the function's own defaults filled in.

    skip: parameters that the caller supplies. others: keys that it has already taken.
    """
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in skip
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    given = with_known_keys(table, [*parameters, *others])
    if repeated := given.keys() - parameters.keys():
        raise InputError(f"The key {repeated.pop()} is given twice. Keep one.")
    arguments = {}
    for name, parameter in parameters.items():
        if name in given:
            arguments[name] = given[name]
        elif parameter.default is parameter.empty:
            raise InputError(f"The key {name} is missing. Add a line `{name} = ...`.")
        elif isinstance(parameter.default, bool | int | float | str):
            arguments[name] = parameter.default
    return arguments


def optional_settings(config: Table, name: str, kind: Callable[..., T]) -> T | None:
    """The object whose arguments a table holds, if there is such a table."""
    with section(config, name) as table:
        return kind(**arguments_for(kind, table)) if name in config else None


@contextlib.contextmanager
def section(config: Table, name: str) -> Iterator[Table]:
    """A copy of one table. Errors raised meanwhile get the table's name."""
    table = config.get(name, {})
    if not isinstance(table, dict):
        raise InputError(f"{name} = {table!r} is not valid. Write it as a table, under [{name}].")
    try:
        yield dict(table)
    except InputError as error:
        raise InputError(f"[{name}] {error}") from None
