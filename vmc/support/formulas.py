"""Arithmetic in the user's text. It is parsed and worked out here, and never run as code."""

import ast
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from vmc.support.checks import pick
from vmc.support.errors import InputError

LONGEST = 100_000

ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.MatMult: operator.matmul,
    ast.Pow: lambda base, power: (1.0 * base) ** power,  # Whole numbers could fill the memory.
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS = ("sqrt", "exp", "log", "cos", "sin", "tan", "tanh", "abs")
MATHEMATICS: dict[str, Any] = {"pi": np.pi} | {name: getattr(np, name) for name in FUNCTIONS}


def parsed(text: str) -> ast.expr:
    if len(text) > LONGEST:
        raise InputError(f"A formula is past the limit of {LONGEST:,} characters. Split it.")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise _invalid(text, error) from None


def names_in(text: str) -> set[str]:
    return {node.id for node in ast.walk(parsed(text)) if isinstance(node, ast.Name)}


def evaluated(text: str, names: Mapping[str, Any]) -> Any:
    """The value of a formula in these names, pi and the usual functions."""
    try:
        with np.errstate(all="ignore"):  # The caller sees what is not finite.
            return _value(parsed(text), MATHEMATICS | dict(names))
    except (SyntaxError, TypeError, ArithmeticError, RecursionError) as error:
        raise _invalid(text, error) from None


def _invalid(text: str, error: BaseException) -> InputError:
    texts = (part.rstrip(".") for part in error.args if isinstance(part, str))
    cause = next(texts, "it is nested too deeply")
    return InputError(
        f"The formula {text!r} is not valid: {cause}. Write it as in Python, with ** for a power."
    )


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() | float() | complex() as number):
            return number
        case ast.Name(id=name):
            if callable(value := names[pick("The name", name, names)]):
                raise SyntaxError(f"{name} is a function, and has no argument")
            return value
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]):
            functions = [known for known, value in names.items() if callable(value)]
            return names[pick("The function", name, functions)](_value(argument, names))
        case ast.Subscript(value=array, slice=index):
            array, index = _value(array, names), _value(index, names)
            if not -len(array) <= index < len(array):
                raise SyntaxError(f"there are only {len(array)} entries")
            return array[index]
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            return ARITHMETIC[type(op)](_value(left, names), _value(right, names))
        case ast.UnaryOp(op, operand) if type(op) in ARITHMETIC:
            return ARITHMETIC[type(op)](_value(operand, names))
    raise SyntaxError(f"{ast.unparse(node)} is no number, name, sum, product or power")
