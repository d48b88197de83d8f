"""What a model's traced program shows without being run: its memory and operations."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxtyping import PyTree

from samplers.support.hardware import CPU_CACHE_BUDGET, H100, hardware, shaped_for

Shaped = jax.Array | jax.ShapeDtypeStruct

FACTORISATIONS = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
UNFUSED = {*FACTORISATIONS, "conv_general_dilated", "dot_general", "scan", "sort", "while"}
# With no backward pass, at most about this many arrays of the largest size are held at once.
LIVE_ARRAYS = 8
MOVES_ONLY = {
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "squeeze", "transpose"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "slice", "split"),
}


def rows_like(batch: PyTree, rows: int) -> PyTree:
    """The shapes of a batch with another number of rows."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (rows, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype)
        ),
        batch,
    )


def zeros_like(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def _bytes_of(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0


def _within(equation: JaxprEqn) -> list[JaxprEqn]:
    return [each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns]


def intermediate_bytes(fun: Callable[..., PyTree], *args: PyTree) -> int:
    """The size of every array that `fun` computes: a generous bound on its working memory."""

    def of_equation(equation: JaxprEqn, is_kept: bool) -> int:
        # A backward pass keeps what every turn of a scan computed, unless a rule takes its place.
        name = equation.primitive.name
        turns = equation.params["length"] if is_kept and name == "scan" else 1
        inner = (of_equation(x, is_kept and name != "custom_jvp_call") for x in _within(equation))
        return sum(map(_bytes_of, equation.outvars)) + turns * sum(inner)

    return sum(of_equation(each, True) for each in jax.make_jaxpr(fun)(*args).jaxpr.eqns)


def _stored_bytes(equation: JaxprEqn) -> int:
    """Of its largest array that reaches memory. What only feeds a sum stays within a kernel."""
    name = equation.primitive.name
    stored: list[Any] = list(equation.outvars) if name.startswith("reduce") else []
    if name in UNFUSED:
        stored = [*equation.invars, *equation.outvars]
    return max((_bytes_of(var) for var in stored), default=0)


def side_by_side(count: int, fun: Callable[..., PyTree], *args: PyTree) -> int:
    """How many of `count` calls like this one to make at once. It divides `count`.

    A CPU takes them in turn. A GPU, which pays for each launch, takes as many as fit.
    """
    if hardware().is_cpu:
        return 1
    program = jax.make_jaxpr(fun)(*args).jaxpr
    equations = list(program.eqns)
    for equation in equations:  # The list grows to hold all that are nested.
        equations.extend(_within(equation))
    branches = [each.params for each in equations if each.primitive.name == "cond"]
    if any(not params.get("branches_platforms") for params in branches):
        return 1  # Side by side, every branch would be taken. One on the platform is no real one.
    largest = max(*map(_stored_bytes, equations), *map(_bytes_of, program.outvars))
    fitting = hardware().rows_that_fit(LIVE_ARRAYS * largest)
    return max(size for size in range(1, min(fitting, count) + 1) if count % size == 0)


def tree_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def pick_chunk_size(fun: Callable[[PyTree], PyTree], batch: PyTree, hidden_bytes: int = 0) -> int:
    """How many rows of `batch` to give `fun` at a time. hidden_bytes: more that a row needs."""

    def cost(rows: int) -> int:
        return intermediate_bytes(fun, rows_like(batch, rows))

    return hardware().rows_that_fit(cost(2) - cost(1) + hidden_bytes, CPU_CACHE_BUDGET)


def flop_count(fun: Callable[..., PyTree], *args: PyTree) -> float:
    """The operations in `fun`, or two for each input number if that is more.

    They are counted here, as XLA gives no count for a GPU. A loop of unknown length counts once.
    """
    with shaped_for(H100):  # A CPU's kernels would hide their work.
        equations = jax.make_jaxpr(fun)(*args).jaxpr.eqns
    return max(operations_in(equations), 2 * sum(x.size for x in jax.tree.leaves(args)))


def operations_in(equations: list[JaxprEqn]) -> float:
    return sum(map(_operations, equations))


def _operations(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if inner := [operations_in(jaxpr.eqns) for jaxpr in jaxprs_in_params(params)]:
        return max(inner) * params.get("length", 1)
    if name in MOVES_ONLY:
        return 0
    shapes: list[Any] = [
        getattr(var.aval, "shape", ()) for var in (*equation.invars, *equation.outvars)
    ]
    results = math.prod(shapes[-1]) if shapes else 0
    if name == "dot_general":
        return 2 * results * math.prod(shapes[0][k] for k in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        filters = shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return 2 * results * math.prod(shapes[1]) / filters
    if name in FACTORISATIONS:
        return math.prod(shapes[0]) * shapes[0][-1]
    return max(map(math.prod, shapes), default=0)
