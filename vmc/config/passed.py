"""Objects that no config can hold, and that a Python caller therefore passes in each time."""

from collections.abc import Mapping
from typing import Any, Self

from vmc.support.errors import InputError
from vmc.support.tables import mapped

PREFIX = "python:"


class Passed(str):
    """The name "python:NAME", which is all that is stored, with the object behind it."""

    held: Any

    def __new__(cls, name: str, held: Any) -> Self:
        passed = super().__new__(cls, PREFIX + name)
        passed.held = held
        return passed

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def is_passed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PREFIX)


def held_by(name: str) -> Any:
    if not isinstance(name, Passed):
        what = name.removeprefix(PREFIX).split("_")[0]
        raise InputError(
            f"The run's {what} was passed in from Python, and cannot be imported. Repeat the call "
            "that made it, which resumes the run or returns its result. vmc.measure and "
            "vmc.load also take the run's model, params and potential."
        )
    return name.held


def passed_in(config: Any) -> dict[str, Any]:
    """The names that a config holds, in order, with any objects behind them."""
    found: dict[str, Any] = {}
    mapped(config, lambda value: is_passed(value) and found.setdefault(str(value), value))
    return found


def with_passed(config: Any, passed: Mapping[str, Any]) -> Any:
    """A stored config, with these names in place of the bare ones."""
    config = mapped(config, lambda value: passed.get(value, value) if is_passed(value) else value)
    if params := passed.get(PREFIX + "params"):  # They only start a run, and so are not stored.
        config["ansatz"]["params"] = params
    return config
