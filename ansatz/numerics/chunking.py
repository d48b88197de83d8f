"""Loops over a batch in chunks, so that peak memory is set by the chunk and not by the batch."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, PyTree


def check_chunk_size(chunk_size: Any) -> None:
    whole = isinstance(chunk_size, numbers.Integral) and not isinstance(chunk_size, bool)
    if chunk_size is not None and not (whole and chunk_size >= 1):
        raise ValueError(
            f"chunk_size={chunk_size!r} is not valid: expected a whole number of at least 1, "
            "or None to pick one from the memory available."
        )


def batch_length(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def depends_on_batch(fun: Callable[[PyTree], Array], batch: PyTree, *inputs: PyTree) -> bool:
    """Whether the value of the first or the last row changes with its neighbour, or its place.

    If the batch or the function's other `inputs` are traced, nothing can be seen.
    """
    leaves = jax.tree.leaves((batch, inputs))
    if any(isinstance(leaf, Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        return False
    ends = jax.tree.map(lambda x: x[np.array([0, -1])], batch)
    orders = np.array([[0, 1], [1, 0], [0, 0], [1, 1]])
    values = [fun(jax.tree.map(operator.itemgetter(order), ends)) for order in orders]
    if any(isinstance(value, Tracer) for value in values):
        return False
    seen = np.array(values)
    tolerance = float(jnp.finfo(seen.dtype).eps) ** 0.5
    return not np.allclose(seen, seen[0][orders], tolerance, tolerance, equal_nan=True)


def even_chunks(length: int, chunk_size: int) -> tuple[int, int]:
    """Count and size of the fewest equal chunks, none above `chunk_size`, that cover a batch."""
    count = max(math.ceil(length / chunk_size), 1)
    return count, math.ceil(length / count)


def in_chunks(array: Array, chunk_size: int, fill: int = 0) -> Array:
    """The first axis split in two, by `even_chunks`. The last chunk is padded with `fill`."""
    count, size = even_chunks(len(array), chunk_size)
    padding = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=fill).reshape(count, size, *array.shape[1:])


def take_chunk(batch: PyTree, index: Array, size: int) -> tuple[PyTree, Array]:
    """One chunk and its first row. The last chunk overlaps the one before, so none is padded."""
    start = jnp.minimum(index * size, batch_length(batch) - size)
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), batch), start


def map_chunks(fun: Callable[[PyTree], PyTree], batch: PyTree, chunk_size: int) -> PyTree:
    """`fun(batch)`, for a `fun` that treats the rows of the leading axis independently."""
    length = batch_length(batch)
    count, size = even_chunks(length, chunk_size)
    if count == 1:
        return fun(batch)
    fun = jax.jit(fun)  # Traced once, for the shapes and for the loop.

    def fill(results: PyTree, index: Array) -> tuple[PyTree, None]:
        chunk, start = take_chunk(batch, index, size)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            fun(chunk),
        ), None

    shapes = jax.eval_shape(fun, jax.tree.map(lambda x: x[:size], batch))
    empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), shapes)
    return jax.lax.scan(fill, empty, jnp.arange(count, dtype=jnp.int32))[0]


def sum_chunks(
    fun: Callable[[PyTree, Bool[Array, " chunk"]], PyTree], batch: PyTree, chunk_size: int
) -> PyTree:
    """Σ over chunks of `fun(chunk, counted)`; `fun` must leave out rows that are not `counted`."""
    length = batch_length(batch)
    count, size = even_chunks(length, chunk_size)
    if count == 1:
        return fun(batch, jnp.ones(length, bool))

    @jax.jit
    def term(index: Array) -> PyTree:
        chunk, start = take_chunk(batch, index, size)
        return fun(chunk, start + jnp.arange(size, dtype=jnp.int32) >= index * size)

    def add(total: PyTree, index: Array) -> tuple[PyTree, None]:
        return jax.tree.map(operator.add, total, term(index)), None

    indices = jnp.arange(count, dtype=jnp.int32)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, indices[0]))
    return jax.lax.scan(add, zero, indices)[0]
