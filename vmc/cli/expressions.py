"""An operator from its text on a command line. The text is parsed, and never run."""

import ast
import operator
from typing import Any

from vmc.operators import algebra as operators
from vmc.support.checks import pick
from vmc.support.errors import InputError

ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
}


def named_operator(text: str) -> tuple[str, operators.Operator]:
    """From `NAME=EXPRESSION`."""
    name, _, expression = text.partition("=")
    try:
        if not name.strip():
            raise SyntaxError("it has no name")
        return name.strip(), operators.Operator() + _value(
            ast.parse(expression.strip(), mode="eval").body
        )
    except (SyntaxError, TypeError, ArithmeticError, RecursionError) as error:
        raise InputError(
            f"--operator {text!r} is not valid: {str(error.args[0]).rstrip('.')}. Write it as in "
            '"zz=Z(0) @ Z(3) + 0.5 * X(1)".'
        ) from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() | complex() as number):
            return number
        case ast.Call(func=ast.Name(id=symbol), args=[site], keywords=[]):
            return getattr(operators, pick("The operator", symbol, operators.ADJOINTS))(
                _value(site)
            )
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            return ARITHMETIC[type(op)](_value(left), _value(right))
        case ast.UnaryOp(op, operand) if type(op) in ARITHMETIC:
            return ARITHMETIC[type(op)](_value(operand))
    raise SyntaxError(f"{ast.unparse(node)} is no number, spin operator, sum or product")
