"""Where an operation takes its numbers from, found by applying it to arrays of their labels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from ansatz.numerics.any_network.real_program import aval_of
from samplers.programs.tracing import evaluate

# The label of the constant 0, which pads.
ZERO = 0

Arrangement = Callable[[Any], Any]


def moved(equation: JaxprEqn, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """An operation that only moves numbers. One that is indexed out of bounds gives −1.

    JAX could apply them all, but it compiles for each, so NumPy takes the common ones.
    """
    name, params, first = equation.primitive.name, equation.params, arrays[0]
    shape = aval_of(equation.outvars[0]).shape
    if name in ("convert_element_type", "copy", "squeeze", "stop_gradient") or (
        name == "reshape" and params["dimensions"] is None
    ):
        return [first.reshape(shape)]
    if name == "transpose":
        return [first.transpose(params["permutation"])]
    if name == "concatenate":
        return [np.concatenate(arrays, params["dimension"])]
    if name == "slice":
        ends = (
            params["start_indices"],
            params["limit_indices"],
            params["strides"] or [1] * first.ndim,
        )
        return [first[tuple(map(slice, *ends))]]
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        spread = np.moveaxis(
            first.reshape(first.shape + (1,) * (len(shape) - first.ndim)), range(first.ndim), axes
        )
        return [np.broadcast_to(spread, shape)]
    if name == "gather":
        equation = equation.replace(params=params | {"fill_value": -1})
    with jax.ensure_compile_time_eval():
        return list(map(np.asarray, evaluate(equation, arrays)))


def scattered(equation: JaxprEqn, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """What a scatter adds to each entry, along a first axis that `ZERO` pads."""
    target = aval_of(equation.outvars[0])
    if equation.params["mode"] != GatherScatterMode.CLIP:  # Or the transpose would clip.
        equation = equation.replace(
            params=equation.params | {"mode": GatherScatterMode.FILL_OR_DROP}
        )
    with jax.ensure_compile_time_eval():
        zeros = np.zeros(target.shape, target.dtype)
        transposed = jax.linear_transpose(
            lambda updates: evaluate(equation, [zeros, indices, updates])[0],
            jax.ShapeDtypeStruct(updates.shape, target.dtype),
        )
        # Each update learns the number of its entry, or 0 if it is dropped.
        (entries,) = transposed(
            np.arange(1, zeros.size + 1, dtype=zeros.dtype).reshape(zeros.shape)
        )
    order = np.argsort(np.ravel(entries), kind="stable")
    entries = np.ravel(entries).astype(int)[order]
    ranks = np.arange(len(entries)) - np.searchsorted(entries, entries)
    order, entries, ranks = (x[entries > 0] for x in (order, entries, ranks))
    table = np.full((ranks.max(initial=0) + 1, zeros.size), ZERO, updates.dtype)
    table[ranks, entries - 1] = updates.ravel()[order]
    return table.reshape(-1, *zeros.shape)


def as_matrices(equation: JaxprEqn) -> tuple[Arrangement, Arrangement, Arrangement]:
    """A product or a convolution as a stack of matrix products, Σₖ left[m, i, k] right[m, j, k].

    These arrange its two operands in that form, and then the result [m, i, j] in its own.
    """
    shapes = [aval_of(var).shape for var in (*equation.invars, *equation.outvars)]
    if equation.primitive.name == "dot_general":
        summed, stacked = equation.params["dimension_numbers"]
        left, right = (functools.partial(_matrices, *x) for x in zip(stacked, summed, strict=True))
        return left, right, lambda result: result.reshape(shapes[2])
    inputs, filters, outputs = equation.params["dimension_numbers"]
    groups = equation.params["feature_group_count"]
    batch, _, *positions = (shapes[2][axis] for axis in outputs)
    window = [shapes[1][axis] for axis in filters[2:]]

    def windows(labels: np.ndarray) -> np.ndarray:
        seen = _windows(labels.transpose(inputs), positions, window, equation.params)
        seen = seen.reshape(batch, groups, -1, math.prod(positions), math.prod(window))
        return seen.transpose(1, 0, 3, 2, 4).reshape(groups, batch * math.prod(positions), -1)

    def by_feature(weights: Any) -> Any:
        return weights.transpose(filters).reshape(groups, shapes[1][filters[0]] // groups, -1)

    def restored(result: np.ndarray) -> np.ndarray:
        result = result.reshape(groups, batch, math.prod(positions), -1).transpose(1, 0, 3, 2)
        return result.reshape(batch, -1, *positions).transpose(np.argsort(outputs))

    return windows, by_feature, restored


def _matrices(stacked: tuple[int, ...], summed: tuple[int, ...], array: Any) -> Any:
    free = [axis for axis in range(array.ndim) if axis not in (*stacked, *summed)]
    sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (stacked, free, summed)]
    return array.transpose([*stacked, *free, *summed]).reshape(sizes)


def _windows(
    labels: np.ndarray, positions: list[int], window: list[int], params: Any
) -> np.ndarray:
    """From the axes (batch, feature, *space) to (batch, feature, *positions, *window)."""
    labels = np.pad(labels, [(0, 0), (0, 0), *[(0, 1)] * len(window)], constant_values=ZERO)
    indices = []
    for axis, (count, width) in enumerate(zip(positions, window, strict=True)):
        starts = np.arange(count) * params["window_strides"][axis] - params["padding"][axis][0]
        places = starts[:, None] + np.arange(width) * params["rhs_dilation"][axis]
        index, gap = np.divmod(places, params["lhs_dilation"][axis])
        beyond = labels.shape[2 + axis] - 1
        shape = np.ones((2, len(window)), int)
        shape[:, axis] = count, width
        is_inside = (gap == 0) & (index >= 0) & (index < beyond)
        indices.append(np.where(is_inside, index, beyond).reshape(shape.ravel()))
    return labels[:, :, *indices]


def in_tiles(matrices: Any, size: int) -> Any:
    """From the axes (matrix, row, term) to (matrix, tile, term, row), with zeros for padding."""
    count, rows, terms = matrices.shape
    padded = matrices.__array_namespace__().pad(matrices, [(0, 0), (0, -rows % size), (0, 0)])
    return padded.reshape(count, -1, size, terms).swapaxes(2, 3)
