"""Plates: sums over a random subset of a range, scaled so that they are unbiased."""

import contextvars
import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from samplers.programs.marks import Note, mark
from samplers.programs.subsets import LARGEST_WEIGHTED_SIZE, lottery, uniform_subset
from samplers.support.pytree import pytree, static

LARGEST_SIZE = 2**31 - 1

_entered: contextvars.ContextVar[tuple["Plate", ...]] = contextvars.ContextVar("plates", default=())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PlateEdge(Note):
    """Where a `with` block opens or closes. The mark's value is the plate's scale."""

    opens: bool
    axis: int
    weighted: bool


@pytree
class Plate:
    """`indices` of a range of `size`, and for each its `scale`, the inverse of its probability.

    Arrays meet the plate along `axis`. A negative one counts from the last axis before the events.
    """

    indices: Int[Array, " count"]
    scale: Float[Array, " count"]
    size: int = static()
    axis: int = static()
    name: str = static()
    _weighted: bool = static()

    def gather(self, tree: PyTree, event_ndim: int = 0) -> PyTree:
        """The drawn rows of each array. One that lacks the axis, or has length 1 on it, stays."""

        def rows(array: ArrayLike) -> Array:
            array = jnp.asarray(array)
            axis = self._axis_of(array, event_ndim)
            if axis is None or array.shape[axis] == 1 != self.size:
                return array
            self._check_length(array, axis, self.size, "gather takes arrays over the whole range")
            indices = jnp.where(self.indices < 0, self.size, self.indices)
            return jnp.take(array, indices, axis, mode="fill")

        return jax.tree.map(rows, tree)

    def sum(self, tree: PyTree, event_ndim: int = 0, keepdims: bool = False) -> PyTree:
        """Σᵢ scaleᵢ · xᵢ over the drawn rows x: an unbiased estimate of the sum over all rows."""

        def total(array: ArrayLike) -> Array:
            array = jnp.asarray(array)
            axis = self._axis_of(array, event_ndim)
            self._check_length(array, axis, len(self.indices), "sum takes the drawn rows alone")
            assert axis is not None
            scale = self.scale.astype(jnp.finfo(jnp.result_type(array, float)).dtype)
            scale = scale.reshape(-1, *[1] * (array.ndim - axis - 1))
            return (scale * array).sum(axis, keepdims=keepdims)

        return jax.tree.map(total, tree)

    def __enter__(self) -> "Plate":
        for other in _entered.get():
            if other.axis == self.axis or (other.axis < 0) != (self.axis < 0):
                raise ValueError(
                    f"The plates {other.name} and {self.name} are nested on axes {other.axis} and "
                    f"{self.axis}, so may be on one axis. Give each its own, counted from one end."
                )
        _entered.set((*_entered.get(), self))
        self._mark(opens=True)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.set(_entered.get()[:-1])
        self._mark(opens=False)

    def _mark(self, opens: bool) -> None:
        # In the program and not in a Python variable, since `jit` reuses traces across blocks.
        edge = PlateEdge(
            name=self.name,
            function=jnp.asarray,
            opens=opens,
            axis=self.axis,
            weighted=self._weighted,
        )
        mark(edge, [self.scale])

    def _axis_of(self, array: Array, event_ndim: int) -> int | None:
        if not 0 <= event_ndim <= array.ndim:
            raise ValueError(
                f"Plate {self.name}: event_ndim={event_ndim} does not fit an array of shape "
                f"{array.shape}. Give the number of its trailing axes that make up one event."
            )
        batch_axes = array.ndim - event_ndim
        return self.axis % batch_axes if -batch_axes <= self.axis < batch_axes else None

    def _check_length(self, array: Array, axis: int | None, expected: int, reason: str) -> None:
        if axis is None or array.shape[axis] != expected:
            raise ValueError(
                f"Plate {self.name}: an array has shape {array.shape}, expected length {expected} "
                f"on axis {self.axis}, since {reason}. Check the array, axis and event_ndim; "
                "after another plate's sum, keepdims=True keeps the axes in place."
            )


def plate(
    key: Array | None,
    size: int,
    subsample_size: int | None = None,
    *,
    weights: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    axis: int = 0,
    name: str | None = None,
) -> Plate:
    """Draw `subsample_size` of `size` indices without replacement; by default, take them all.

    weights: include index i with probability min(1, c·weightᵢ). They get no gradient.
    indices: use these instead of a draw. The key may then be None.
    """
    if not (key is None or hasattr(key, "dtype")):
        raise ValueError(f"Plate {key!r}: the first argument is a JAX key. Give a name as name=.")
    name = repr(name) if name else f"(unnamed, of size {size})"
    largest = LARGEST_SIZE if weights is None else LARGEST_WEIGHTED_SIZE
    size = _whole(name, "size", size, least=1, most=largest)
    axis = _whole(name, "axis", axis, least=-64, most=63)
    if indices is not None:
        indices = _checked_indices(name, indices, size, subsample_size)
        subsample_size = len(indices)
    count = size if subsample_size is None else subsample_size
    count = _whole(name, "subsample_size", count, least=1, most=size)
    draw = None
    if weights is not None:
        with jax.ensure_compile_time_eval():  # Fixed weights are sorted once, not at every draw.
            weights = _checked_weights(name, weights, size)
            draw = lottery(weights, count) if count < size else None
            usable = are_weights(weights)
    if indices is not None:
        chosen = jnp.asarray(indices)
    elif count == size:
        chosen = jnp.arange(size, dtype=jnp.int32)
    elif key is None:
        raise ValueError(f"Plate {name}: key is None. Pass a key to draw with, or the indices.")
    else:
        chosen = uniform_subset(key, size, count) if draw is None else draw.draw(key, count)
    valid: Any = indices is None or (chosen >= 0) & (chosen < size)
    scale = jnp.full(count, size / count, float)
    if draw is not None:
        scale = draw.inverse_probabilities[chosen]
        valid &= usable
    return Plate(chosen, jnp.where(valid, scale, jnp.nan), size, axis, name, draw is not None)


def _whole(name: str, key: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        value = value if isinstance(value, Tracer) else repr(value)
    elif least <= int(value) <= most:
        return int(value)
    raise ValueError(
        f"Plate {name}: {key}={value} is not valid. Use a Python integer from {least} to {most:,}."
    )


def _concrete_or_traced(array: Any) -> Any:
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(array))
    return jnp.asarray(array) if traced else np.asarray(array)


def _checked_indices(name: str, indices: Any, size: int, count: int | None) -> Any:
    indices = _concrete_or_traced(indices)
    if indices.ndim != 1 or not len(indices) or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(
            f"Plate {name}: indices is {indices.dtype}{list(indices.shape)}, expected a vector of "
            "at least one integer."
        )
    if count is not None and count != len(indices):
        raise ValueError(
            f"Plate {name}: there are {len(indices)} indices, but subsample_size={count}. Leave "
            "subsample_size out."
        )
    if isinstance(indices, Tracer):
        return indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    if (strays := indices[(indices < 0) | (indices >= size)]).size:
        raise ValueError(f"Plate {name}: index {strays[0]} is out of range. Use 0 to {size - 1}.")
    return indices.astype(np.int32)


def are_weights(weights: Any) -> Any:
    return ((weights >= 0) & (weights < np.inf)).all() & (weights > 0).any()


def _checked_weights(name: str, weights: Any, size: int) -> Array:
    weights = _concrete_or_traced(weights)
    if weights.shape != (size,) or jnp.iscomplexobj(weights):
        raise ValueError(
            f"Plate {name}: weights is {weights.dtype}{list(weights.shape)}, expected one real "
            f"number for each of the {size} indices."
        )
    if not isinstance(weights, Tracer) and not are_weights(weights):
        raise ValueError(
            f"Plate {name}: the weights run from {weights.min()} to {weights.max()}. Use finite "
            "ones, none negative and not all zero, such as absolute values."
        )
    return jax.lax.stop_gradient(jnp.asarray(weights / abs(weights).max(), float))
