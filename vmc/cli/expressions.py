"""What `vmc measure` is given as NAME=TEXT. The text is parsed, and never run."""

import tomllib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from vmc.operators import algebra
from vmc.support import formulas
from vmc.support.errors import InputError
from vmc.support.tables import Table


def by_name(flag: str, texts: list[str]) -> Table:
    """What each text of an option stands for."""
    read, example = OPTIONS[flag]
    found = {}
    for text in texts:
        name, equals, rest = (part.strip() for part in text.partition("="))
        try:
            if not (name and equals):
                raise InputError("It has no name.")
            if name in found:
                raise InputError("Another has the same name.")
            found[name] = read(rest)
        except (InputError, tomllib.TOMLDecodeError) as error:
            cause = str(error).rstrip(".")
            raise InputError(
                f"{flag} {text!r} is not valid. {cause}. An example: {example}"
            ) from None
    return found


def _operator(text: str) -> algebra.Operator:
    symbols = {symbol: getattr(algebra, symbol) for symbol in algebra.ADJOINTS}
    return algebra.Operator() + formulas.evaluated(text, symbols)


def _term(text: str) -> Table:
    table = text if text.startswith("{") else f"{{{text}}}"
    return tomllib.loads(f"term = {table}")["term"]


def _order(text: str) -> tuple[str, list[float]]:
    operator, at, vector = text.partition(" at ")
    if not at:
        raise InputError("It names no wave vector.")
    return operator, [formulas.evaluated(part, {}) for part in vector.split(",")]


def _function(text: str) -> Callable[[Any], Any]:
    formulas.parsed(text)
    functions = {name: getattr(jnp, name) for name in (*formulas.FUNCTIONS, "sum", "mean")}
    return lambda x: formulas.evaluated(text, functions | {"x": x})


OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "--operator": (_operator, '"zz=Z(0) @ Z(3) + 0.5 * X(1)"'),
    "--term": (_term, "\"bond={operators='S.S', shell=1}\""),
    "--order": (_order, '"neel=S at pi, pi"'),
    "--function": (_function, '"spread=mean(x**2)"'),
}
