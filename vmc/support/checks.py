"""Argument checks driven by annotations, so that Python calls and configs obey the same rules.

A string in an `Annotated` type says, for the error message, what to pass instead.
"""

import dataclasses
import difflib
import functools
import inspect
import reprlib
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from vmc.support.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return value


NUMBER = BeforeValidator(_not_a_flag)
Real = Annotated[float, Field(allow_inf_nan=False), NUMBER, "a finite number"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NUMBER, "a finite number above 0"]
AtLeastZero = Annotated[
    float, Field(ge=0, allow_inf_nan=False), NUMBER, "a finite number of at least 0"
]
Limit = Annotated[float, Field(gt=0), NUMBER, "a number above 0, or inf for no limit"]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER, "a number from 0 to 1"]
Decay = Annotated[float, Field(ge=0, lt=1), NUMBER, "a number of at least 0 and below 1"]
Precision = Annotated[float, Field(ge=1e-7, lt=1), NUMBER, "a relative error from 1e-7 to below 1"]
Count = Annotated[int, Field(ge=1, lt=2**31), NUMBER, "a whole number from 1 to 2³¹ − 1"]
Index = Annotated[int, Field(ge=0, lt=2**31), NUMBER, "a whole number from 0 to 2³¹ − 1"]
Whole = Annotated[int, Field(gt=-(2**31), lt=2**31), NUMBER, "a whole number"]
DType = Literal["float32", "float64", "complex64", "complex128"]
Spin = Annotated[
    float, Field(ge=0.5, le=10, multiple_of=0.5), NUMBER, "a multiple of 0.5, from 0.5 to 10"
]


def pick(key: str, name: Any, known: Iterable[str]) -> str:
    """The known name that `name` spells, in any letter case."""
    known = list(known)
    by_spelling = {option.casefold(): option for option in known}
    spelling = str(name).strip().casefold()
    if name in known:
        return name
    if spelling in by_spelling:
        return by_spelling[spelling]
    nearest = difflib.get_close_matches(spelling, by_spelling, n=1, cutoff=0.5)
    is_telling = nearest and len(nearest[0]) > 1  # One letter is near to any short name.
    hint = f" Did you mean {by_spelling[nearest[0]]!r}?" if is_telling else ""
    raise InputError(f"{key} {name!r} is unknown.{hint} Use one of: {', '.join(known) or 'none'}.")


def _alternatives(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [option for option in typing.get_args(annotation) if option is not type(None)]
    return [annotation]


def _describe(annotation: Any) -> str:
    if typing.get_origin(annotation) is Annotated:
        return next(note for note in reversed(annotation.__metadata__) if isinstance(note, str))
    if typing.get_origin(annotation) is Literal:
        return "one of " + ", ".join(map(repr, typing.get_args(annotation)))
    return "true or false" if annotation is bool else f"an instance of {annotation.__name__}"


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter:
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, defer_build=False)
    return pydantic.TypeAdapter(tuple[annotation], config=config)


def validate(key: str, value: Any, annotation: Any) -> Any:
    """`value` as its annotation wants it, or an error with the key, the value and the cure."""
    options = _alternatives(annotation)
    names = [n for o in options if typing.get_origin(o) is Literal for n in typing.get_args(o)]
    plain = value.tolist() if hasattr(value, "tolist") else value
    if names and isinstance(value, str):
        plain = value.strip().casefold()
    try:
        return _adapter(annotation).validate_python((plain,))[0]
    except pydantic.ValidationError:
        if isinstance(value, str) and names and len(options) == 1:
            pick(f"{key} =", value, names)
        cure = ", or ".join(map(_describe, options))
        raise InputError(f"{key} = {reprlib.repr(value)} is not valid. Use {cure}.") from None


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Validate a function's arguments against their annotations at each call."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if annotation not in (inspect.Parameter.empty, Any):
                bound.arguments[name] = validate(name, value, annotation)
        return function(*bound.args, **bound.kwargs)

    return wrapper


class Settings:
    """A base for frozen dataclasses whose fields are validated against their annotations."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value = validate(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
