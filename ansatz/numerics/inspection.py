"""What a model's traced program shows without being run: its memory and operations."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxtyping import PyTree

Shaped = jax.Array | jax.ShapeDtypeStruct

CPU_BUDGET = 12 * 10**8
# Larger chunks gain nothing on a CPU, whose caches they overflow.
CPU_CACHE_BUDGET = 2**28
LARGEST_CHUNK = 2**16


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
    """Bytes that one device can hold. Not what is free now, or no run could be repeated."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats.get("bytes_limit") or psutil.virtual_memory().total)


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def rows_that_fit(row_bytes: int, cpu_budget: int = CPU_BUDGET) -> int:
    """The largest power of two of rows within an eighth of the memory available."""
    budget = memory_available() // 8
    if jax.default_backend() == "cpu":
        budget = min(budget, cpu_budget)
    return min(2 ** int(math.log2(max(budget // max(row_bytes, 1), 1))), LARGEST_CHUNK)


def pick_chunk_size(fun: Callable[[PyTree], PyTree], batch: PyTree, hidden_bytes: int = 0) -> int:
    """How many rows of `batch` to give `fun` at a time. hidden_bytes: more that a row needs."""

    def cost(rows: int) -> int:
        return intermediate_bytes(fun, rows_like(batch, rows))

    return rows_that_fit(cost(2) - cost(1) + hidden_bytes, CPU_CACHE_BUDGET)


def flop_count(fun: Callable[..., PyTree], *args: PyTree) -> float:
    """XLA's count of the operations in `fun`, or two for each input number if that is more."""
    analysis: Any = jax.jit(fun).lower(*args).cost_analysis() or {}
    return max(analysis.get("flops", 0), 2 * sum(x.size for x in jax.tree.leaves(args)))
