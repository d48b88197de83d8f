"""What `vmc measure` is given as NAME=TEXT. The text is parsed, and never run."""

import tomllib
from collections.abc import Callable
from typing import Any

from vmc.config.expressions import function_in, operator_in, order_in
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


def _term(text: str) -> Table:
    table = text if text.startswith("{") else f"{{{text}}}"
    return tomllib.loads(f"term = {table}")["term"]


OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "--operator": (operator_in, '"zz=Z(0) @ Z(3) + 0.5 * X(1)"'),
    "--term": (_term, "\"bond={operators='S.S', shell=1}\""),
    "--order": (order_in, '"neel=S at pi, pi"'),
    "--function": (function_in, '"spread=mean(x**2)"'),
}
