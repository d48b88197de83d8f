"""A traced program as one list of equations on real numbers, which is all that the kernel knows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from samplers.programs.tracing import CALLS, Program, called_program, evaluate, library_name, trace

PRODUCTS = ("dot_general", "conv_general_dilated")
MOVES = {
    *("broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "stop_gradient", "tile", "transpose", "unstack"),
}
# Their first operand is moved, by indices in the others.
INDEXING = {"gather", "dynamic_slice"}
# They act on the real and the imaginary parts alike.
LINEAR = {
    *MOVES,
    *INDEXING,
    "add",
    "add_any",
    "neg",
    "reduce_sum",
    "scatter-add",
    "select_n",
    "sub",
}


class Parts(NamedTuple):
    """A complex array. An imaginary part that is known to vanish is None, which saves products."""

    real: Any
    imag: Any


def _both(z: Any) -> Parts:
    real, imag = z.real, z.imag
    return Parts(real, jnp.zeros_like(real) if imag is None else imag)


def _joined(z: Any) -> Any:
    return lax.complex(*_both(z)) if isinstance(z, Parts) else z


def _product(times: Callable[[Any, Any], Any], z: Any, w: Any) -> Parts:
    terms: dict[int, Any] = {}
    for (i, a), (j, b) in itertools.product(
        enumerate((z.real, z.imag)), enumerate((w.real, w.imag))
    ):
        if a is not None and b is not None:
            terms[i + j] = terms[i + j] + times(a, b) if i + j in terms else times(a, b)
    return Parts(terms[0] - terms[2] if 2 in terms else terms[0], terms.get(1))


def _times(z: Any, w: Any) -> Parts:
    """Even a part that vanishes is multiplied. The sign of its zero picks the branch of a log."""
    return _product(jnp.multiply, _both(z), _both(w))


def _converted(z: Any, real_dtype: Any) -> Parts:
    parts = (z.real, z.imag) if isinstance(z, Parts) or jnp.iscomplexobj(z) else (z, None)
    return Parts(*(x if x is None else lax.convert_element_type(x, real_dtype) for x in parts))


def _cosh(z: Parts) -> Parts:
    """The sum turns −0 into 0, as the sum of two exponentials does in JAX."""
    real, imag = _turned(jnp.cosh(z.real), jnp.sinh(z.real), z.imag)
    return Parts(real, imag + 0)


def _scaled(z: Parts) -> tuple[Any, Any, Any]:
    """The larger part's size, and both parts in that unit, whose squares cannot overflow."""
    size = jnp.maximum(abs(z.real), abs(z.imag))
    unit = lax.select((size > 0) & jnp.isfinite(size), size, jnp.ones_like(size))
    return unit, z.real / unit, z.imag / unit


def _abs(z: Parts) -> Any:
    unit, a, b = _scaled(z)
    return unit * jnp.sqrt(a * a + b * b)


def _quotient(z: Parts, w: Parts) -> Parts:
    unit, a, b = _scaled(w)
    norm = unit * (a * a + b * b)
    return _product(jnp.multiply, z, Parts(a / norm, -b / norm))


def _turned(real: Any, imag: Any, angle: Any) -> Parts:
    return Parts(real * jnp.cos(angle), imag * jnp.sin(angle))


def _log1p(z: Parts) -> Parts:
    (a, b), shifted = z, Parts(1 + z.real, z.imag)
    near_one = jnp.log1p(a * (2 + a) + b * b) / 2
    modulus = lax.select(abs(a) + abs(b) < 0.5, near_one, jnp.log(_abs(shifted)))
    return Parts(modulus, jnp.arctan2(b, shifted.real))


def _tanh(z: Parts) -> Parts:
    tanh, cos, sin = jnp.tanh(z.real), jnp.cos(z.imag), jnp.sin(z.imag)
    return _quotient(Parts(tanh * cos, sin), Parts(cos, tanh * sin))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": lambda z: Parts(z.real, -z.imag),
    "abs": _abs,
    "div": _quotient,
    "square": lambda z: _times(z, z),
    "one_minus_square": lambda z: _times(Parts(1 - z.real, -z.imag), Parts(1 + z.real, z.imag)),
    "exp": lambda z: _turned(size := jnp.exp(z.real), size, z.imag),
    "cosh": _cosh,
    "sinh": lambda z: _turned(jnp.sinh(z.real), jnp.cosh(z.real), z.imag),
    "tanh": _tanh,
    "log": lambda z: Parts(jnp.log(_abs(z)), jnp.arctan2(z.imag, z.real)),
    "log1p": _log1p,
}


def _in_parts(equation: JaxprEqn, inputs: list[Any]) -> list[Any] | None:
    """The results of an equation on complex numbers, or None if there is no rule for it."""
    name, params = equation.primitive.name, equation.params
    is_complex = [jnp.iscomplexobj(var.aval) for var in equation.invars]
    result = aval_of(equation.outvars[0])
    real_dtype = jnp.finfo(result.dtype).dtype if jnp.iscomplexobj(result) else None
    # A literal's parts would otherwise be Python's numbers, with no precision of their own.
    inputs = [
        jnp.asarray(x, aval_of(var).dtype) if isinstance(var, Literal) else x
        for var, x in zip(equation.invars, inputs, strict=True)
    ]
    if name == "complex":
        return [Parts(*jnp.broadcast_arrays(*inputs))]
    if name == "convert_element_type" and real_dtype:
        return [_converted(inputs[0], real_dtype)]
    if name == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
        return evaluate(equation, [inputs[0].real])
    if not any(is_complex):
        return None
    if name in FUNCTIONS and all(is_complex):
        return [FUNCTIONS[name](*map(_both, inputs))]
    if name == "integer_pow" and params["y"]:
        power = functools.reduce(_times, inputs * abs(params["y"]))
        return [power if params["y"] > 0 else _quotient(Parts(1, 0), _both(power))]
    if name == "mul" and all(is_complex):
        return [_times(*inputs)]
    if name in PRODUCTS and real_dtype:
        inputs = [_converted(x, real_dtype) for x in inputs]
        real = equation.replace(params=params | {"preferred_element_type": real_dtype})
        return [_product(lambda *factors: evaluate(real, factors)[0], *inputs)]
    if name in LINEAR:
        each = [_both(x) if own else (x, x) for x, own in zip(inputs, is_complex, strict=True)]
        real, imag = (_on_part(equation, [x[part] for x in each], part) for part in range(2))
        return list(map(Parts, real, imag))
    return None


def _on_part(equation: JaxprEqn, inputs: list[Any], part: int) -> list[Any]:
    params = equation.params
    if equation.primitive.name == "scatter-add":  # Its own sum is traced for complex numbers.
        keys = "indices_are_sorted", "unique_indices", "mode"
        options = {key: params[key] for key in keys}
        return [lax.scatter_add(*inputs, params["dimension_numbers"], **options)]  # type: ignore[call-arg]
    if (fill := params.get("fill_value")) is not None:
        equation = equation.replace(params=params | {"fill_value": (fill.real, fill.imag)[part]})
    return evaluate(equation, inputs)


def _results(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    if library_name(equation) == "signbit" and jnp.issubdtype(inputs[0].dtype, jnp.floating):
        return [(inputs[0] < 0) | (1 / inputs[0] < 0)]  # JAX reads the bits, as an integer.
    if equation.primitive.name in CALLS:
        return _run(called_program(equation), *inputs)
    if equation.primitive.name in PRODUCTS:  # Such as integers times real weights.
        dtype = aval_of(equation.outvars[0]).dtype
        if jnp.issubdtype(dtype, jnp.floating):
            inputs = [lax.convert_element_type(x, dtype) for x in inputs]
    has_complex = any(jnp.iscomplexobj(var.aval) for var in (*equation.invars, *equation.outvars))
    found = _in_parts(equation, inputs) if has_complex and equation.outvars else None
    return found or evaluate(equation, list(map(_joined, inputs)))


def _run(program: Program, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))
    return values_of(jaxpr.outvars, worked_out(jaxpr.eqns, known, _results))


def worked_out(
    equations: list[JaxprEqn], known: dict[Var, Any], rule: Callable[..., list[Any]] = evaluate
) -> dict[Var, Any]:
    """What is known, and the results of these equations."""
    known = dict(known)
    for equation in equations:
        results = rule(equation, values_of(equation.invars, known))
        known.update(zip(equation.outvars, results, strict=True))
    return known


def aval_of(var: Any) -> Any:
    """Its shape and dtype."""
    return var.aval


def values_of(variables: Sequence[Any], known: dict[Var, Any]) -> list[Any]:
    return [known[var] if isinstance(var, Var) else var.val for var in variables]


def in_real_numbers(program: Program) -> Program:
    """The same values, with no calls and no equation that is of no use.

    Only what has no rule here stays complex. Derivatives may differ, as custom rules are lost.
    """
    shapes = [var.aval for var in program.jaxpr.invars]
    (jaxpr, consts), _ = trace(lambda *args: list(map(_joined, _run(program, *args))), *shapes)
    needed, kept = {var for var in jaxpr.outvars if isinstance(var, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed.update(var for var in equation.invars if isinstance(var, Var))
            kept.append(equation)
    return Program(jaxpr.replace(eqns=kept[::-1]), consts)
