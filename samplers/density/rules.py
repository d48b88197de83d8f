"""Inverses of elementwise operations in one operand, given the others."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jaxtyping import Array

from samplers.bijectors import Autodiff, Exp, Interval, Softplus
from samplers.bijectors.base import Inverted
from samplers.density.graph import Cell, Node
from samplers.programs.tracing import library_name, trace
from samplers.support.parameters import is_close

# From the output and the other operands. A log-determinant of None is zero.
Rule = Callable[..., tuple[Array, Array | None, Any]]


def _between(
    low: float, high: float, inverse: Callable[[Array], Array], log_slope: Callable[[Array], Array]
) -> Rule:
    """For a function onto (low, high). Outside, an inner point keeps the gradients finite."""

    def rule(y: Array) -> Inverted:
        valid = (low < y) & (y < high)
        y = jnp.where(valid, y, 0.5)
        return Inverted(inverse(y), log_slope(y), valid)

    return rule


def _root(y: Array, power: Any, odd: Any) -> Inverted:
    """Of an odd power, or of any other power of a positive number. The slope at zero is a limit."""
    size = jnp.log(jnp.where(y == 0, 1, abs(y)))
    slope = (1 / power - 1) * size - jnp.log(jnp.abs(power))
    at_zero = jnp.where(power == 1, 0, jnp.where(power > 1, jnp.inf, -jnp.inf))
    valid = (y > 0) | (odd & ((y < 0) | (power > 0)))
    return Inverted(jnp.sign(y) * jnp.exp(size / power), jnp.where(y == 0, at_zero, slope), valid)


def _base(y: Array, power: Array) -> Inverted:
    """A traced power that turns out to be even has two roots, and gives NaN."""
    x, log_det, valid = _root(y, power, power % 2 == 1)
    return Inverted(x, jnp.where(power % 2 == 0, jnp.nan, log_det), valid)


def _exponent(y: Array, base: Any) -> Inverted:
    x, log_det, valid = Exp()._undo_forward(y, y)
    return Inverted(x / jnp.log(base), log_det - jnp.log(abs(jnp.log(base))), valid)


def _denominator(y: Array, numerator: Array) -> Inverted:
    safe = jnp.where(y == 0, 1, y)
    return Inverted(numerator / safe, jnp.log(abs(numerator)) - 2 * jnp.log(abs(safe)), y != 0)


def _factor(y: Array, other: Array) -> tuple[Array, Array | None, Any]:
    if jnp.issubdtype(y.dtype, jnp.integer):
        return y // other, None, y % other == 0
    return y / other, -jnp.log(abs(other)), True


def converted(y: Array, dtype: Any) -> tuple[Array, None, Any]:
    """The value of another dtype that converts to y, if there is one."""
    if jnp.issubdtype(dtype, jnp.floating):
        return y.astype(dtype), None, True
    x = (jnp.round(y) if jnp.issubdtype(y.dtype, jnp.floating) else y).astype(dtype)
    return x, None, is_close(y, x.astype(y.dtype)) & (abs(y * 1.0 - x) < 0.01)


_INF, _LOG2 = math.inf, math.log(2)
_EXACT: dict[tuple[str, int], Rule] = {
    ("neg", 0): lambda y: (-y, None, True),
    ("sub", 0): lambda y, other: (y + other, None, True),
    ("sub", 1): lambda y, other: (other - y, None, True),
    **{("add", k): lambda y, other: (y - other, None, True) for k in (0, 1)},
    **{("mul", k): _factor for k in (0, 1)},
}
_REAL: dict[tuple[str, int], Rule] = {
    ("div", 0): lambda y, other: (y * other, jnp.log(abs(other)), True),
    ("div", 1): _denominator,
    ("pow", 0): _base,
    ("pow", 1): _exponent,
    ("exp", 0): lambda y: Exp()._undo_forward(y, y),
    ("exp2", 0): lambda y: _exponent(y, 2.0),
    ("expm1", 0): _between(-1, _INF, jnp.log1p, lambda y: -jnp.log1p(y)),
    ("log", 0): lambda y: (jnp.exp(y), y, True),
    ("log2", 0): lambda y: (jnp.exp2(y), _LOG2 * y + math.log(_LOG2), True),
    ("log1p", 0): lambda y: (jnp.expm1(y), y, True),
    ("sqrt", 0): _between(0, _INF, jnp.square, lambda y: jnp.log(2 * y)),
    ("rsqrt", 0): lambda y: _root(y, -0.5, False),
    ("cbrt", 0): lambda y: _root(y, 1 / 3, True),
    ("tanh", 0): _between(-1, 1, jnp.arctanh, lambda y: -jnp.log1p(-y) - jnp.log1p(y)),
    ("atanh", 0): lambda y: (jnp.tanh(y), 2 * (_LOG2 - jnp.logaddexp(y, -y)), True),
    ("atan", 0): _between(-math.pi / 2, math.pi / 2, jnp.tan, lambda y: -2 * jnp.log(jnp.cos(y))),
    ("sinh", 0): lambda y: (jnp.arcsinh(y), -0.5 * jnp.log1p(y**2), True),
    ("asinh", 0): lambda y: (jnp.sinh(y), jnp.logaddexp(y, -y) - _LOG2, True),
    ("logistic", 0): lambda y: Interval()._undo_forward(y, y),
    ("logit", 0): lambda y: Interval()._undo_inverse(y, y),
    ("softplus", 0): lambda y: Softplus()._undo_forward(y, y),
}


def rule_for(node: Node, position: int) -> Rule | None:
    """How to find operand `position`, if the operation is one-to-one in it."""
    before, after = node.inputs[position].dtype, node.outputs[0].dtype
    kinds = [jnp.bool_, jnp.integer, jnp.floating]
    ranks = [k for dtype in (before, after) for k in range(3) if jnp.issubdtype(dtype, kinds[k])]
    if len(ranks) < 2 or ranks[0] > ranks[1]:
        return None
    if node.name == "convert_element_type":
        return lambda y: converted(y, before)
    if ranks[0] < 2:
        return _EXACT.get((node.name, position)) if ranks == [1, 1] else None
    if node.name == "integer_pow":
        power = node.equation.params["y"]
        return (lambda y: _root(y, float(power), True)) if power % 2 else None
    if (node.name, position) == ("pow", 0) and node.inputs[1].value.fixed:
        return None if (node.inputs[1].value.concrete() % 2 == 0).any() else _base
    return _EXACT.get((node.name, position)) or _REAL.get((node.name, position))


def shortcut(node: Node, others: list[Cell]) -> tuple[Rule, list[Cell]] | None:
    """Undo a factor exp(s), as in a coupling layer, from s: no logarithm, and no overflow."""
    factor = others[0].producer if node.name == "mul" else None
    if factor is None or factor.name != "exp" or not factor.inputs[0].complete:
        return None
    return (lambda y, s: (y * jnp.exp(-s), -s, True)), factor.inputs


def register_inverse(
    operation: Callable[[Array], Array] | Primitive, inverse: Callable[[Array], Array]
) -> None:
    """Teach `log_prob` the inverse of a one-to-one elementwise function or primitive of JAX's.

    The Jacobian comes from autodiff. For a function of your own, use `bijectors.Autodiff`.
    """
    function = operation.bind if isinstance(operation, Primitive) else operation
    equations = trace(function, jax.ShapeDtypeStruct((), jnp.float32))[0].jaxpr.eqns
    names = [library_name(equation) or equation.primitive.name for equation in equations]
    if len(names) != 1 or len(equations[0].invars) != 1 or names[0] in ("jit", "custom_jvp_call"):
        raise ValueError(
            f"{operation!r} traces to {names}, expected one operation of JAX's with one operand. "
            "Give it an inverse with samplers.bijectors.Autodiff(function, inverse) instead."
        )
    bijector = Autodiff(function, inverse)
    _REAL[names[0], 0] = lambda y: bijector._undo_forward(y, y)
