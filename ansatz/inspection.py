"""What a model's traced program shows without being run: holomorphy and memory needs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import psutil
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import PyTree

from ansatz.pullback import is_complex

Shaped = jax.Array | jax.ShapeDtypeStruct

CPU_BUDGET = 12 * 10**8
# Larger chunks gain nothing on a CPU, whose caches they overflow.
CPU_CACHE_BUDGET = 2**27
LARGEST_CHUNK = 2**16


def rows_like(batch: PyTree, rows: int) -> PyTree:
    """The shapes of a batch with another number of rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def is_holomorphic(fun: Callable[..., PyTree], primal: PyTree, *others: PyTree) -> bool:
    """Whether the derivative of `fun` in the complex leaves of `primal` is always complex-linear.

    The linearised program is real-linear by construction. It is complex-linear too if it never
    conjugates a tangent or makes a real number of one. No value is looked at, so parameters at
    which a non-holomorphic part happens to vanish cannot mislead the test.
    """
    verdict = []

    def inspect(primal: PyTree, *others: PyTree) -> None:
        leaves, structure = jax.tree.flatten(primal)

        def of_complex_leaves(chosen: list[Any]) -> PyTree:
            replacements = iter(chosen)
            merged = [next(replacements) if is_complex(leaf) else leaf for leaf in leaves]
            return fun(jax.tree.unflatten(structure, merged), *others)

        chosen = [leaf for leaf in leaves if is_complex(leaf)]
        out, linear = jax.linearize(of_complex_leaves, chosen)
        equations = _equations(jax.make_jaxpr(linear)(chosen).jaxpr)
        complex_out = all(map(is_complex, jax.tree.leaves(out)))
        verdict.append(complex_out and all(map(_is_complex_linear, equations)))

    jax.eval_shape(inspect, primal, *others)
    return verdict[0]


def _is_complex_linear(equation: JaxprEqn) -> bool:
    # A hand-written backward rule (custom_lin) cannot be seen into.
    if equation.primitive.name in ("conj", "real", "imag", "abs", "custom_lin"):
        return False
    if equation.primitive.name == "convert_element_type" and is_complex(equation.invars[0].aval):
        return is_complex(equation.outvars[0].aval)
    return True


def intermediate_bytes(fun: Callable[..., PyTree], *args: PyTree) -> int:
    """The size of every array that `fun` computes: a generous bound on its working memory."""

    def of_equation(equation: JaxprEqn) -> int:
        arrays: list[Any] = [var.aval for var in equation.outvars]
        inner = [eqn for jaxpr in jaxprs_in_params(equation.params) for eqn in jaxpr.eqns]
        # A backward pass keeps what every turn of a scan computed.
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        own = sum(x.size * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))
        return own + turns * sum(map(of_equation, inner))

    return sum(map(of_equation, jax.make_jaxpr(fun)(*args).jaxpr.eqns))


def tree_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def memory_available() -> int:
    """Bytes that one device can hold."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats.get("bytes_limit") or psutil.virtual_memory().available)


def rows_that_fit(row_bytes: int, cpu_budget: int = CPU_BUDGET) -> int:
    """The largest power of two of rows within an eighth of the memory available."""
    budget = memory_available() // 8
    if jax.default_backend() == "cpu":
        budget = min(budget, cpu_budget)
    return min(2 ** int(math.log2(max(budget // max(row_bytes, 1), 1))), LARGEST_CHUNK)


def pick_chunk_size(fun: Callable[[PyTree], PyTree], batch: PyTree) -> int:
    """How many rows of `batch` to give `fun` at a time."""

    def cost(rows: int) -> int:
        return intermediate_bytes(fun, rows_like(batch, rows))

    return rows_that_fit(cost(2) - cost(1), CPU_CACHE_BUDGET)


def flop_count(fun: Callable[..., PyTree], *args: PyTree) -> float:
    """XLA's count of the operations in `fun`, or two for each input number if that is more."""
    analysis: Any = jax.jit(fun).lower(*args).cost_analysis() or {}
    return max(analysis.get("flops", 0), 2 * sum(x.size for x in jax.tree.leaves(args)))
