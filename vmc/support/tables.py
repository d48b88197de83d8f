"""Tables of keys, as a config holds them, and matching them to Python calls."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from vmc.support.checks import pick
from vmc.support.errors import InputError

Table = dict[str, Any]


T = TypeVar("T")


def spelling_in(table: Table, name: str) -> str:
    return next((key for key in table if key.casefold() == name.casefold()), name)


def take(table: Table, key: str, default: Any = None) -> Any:
    """Remove a key, in any letter case, and return its value."""
    return table.pop(spelling_in(table, key), default)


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


def given_keys(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Table:
    """The arguments of a call by their names, as a config would give them."""
    return without_none(inspect.signature(function).bind(*args, **kwargs).arguments)


def overridden(base: Table, own: Table) -> Table:
    """The base with these keys changed, or these alone if they name another kind."""
    kinds = {str(kind).casefold() for table in (base, own) if (kind := take(dict(table), "kind"))}
    replaced = {key.casefold() for key in own}
    kept = {key: value for key, value in base.items() if key.casefold() not in replaced}
    return own if len(kinds) > 1 else kept | own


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
    with errors_under(name):
        yield dict(table)


@contextlib.contextmanager
def errors_under(name: str) -> Iterator[None]:
    """Put the name of a config's table before any error that is raised meanwhile."""
    try:
        yield
    except InputError as error:
        raise InputError(f"[{name}] {error}") from None


def flattened(table: Table, prefix: str = "") -> Table:
    """Values by their dotted keys, in lower case. A list of tables is numbered from 1."""
    flat: Table = {}
    for key, value in table.items():
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
            value = {str(number): row for number, row in enumerate(value, 1)}
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[(prefix + key).casefold()] = value
    return flat


def mapped(config: Any, change: Callable[[Any], Any]) -> Any:
    """A config with each of its values changed."""
    if isinstance(config, dict):
        return {key: mapped(value, change) for key, value in config.items()}
    if isinstance(config, list):
        return [mapped(value, change) for value in config]
    return change(config)


def without_none(table: Table) -> Table:
    """The keys that have a value. TOML cannot hold the others."""
    return {key: value for key, value in table.items() if value is not None}
