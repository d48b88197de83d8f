"""The natural gradient with a memory of its earlier directions: SR, SPRING and MARCH."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from ansatz.geometry.solve_space import SolveSpace
from ansatz.geometry.solver import least_squares
from ansatz.geometry.tensor import GeometricTensor
from samplers.support.pytree import pytree, static

# Keeps MARCH from giving an unbounded scale to a parameter whose direction never changes.
SMALLEST_RELATIVE_MOMENT = 1e-4


class Past(NamedTuple):
    """The last direction, and MARCH's second moment. Either is None if it is not kept."""

    direction: PyTree | None = None
    moment: PyTree | None = None


class Direction(NamedTuple):
    """past: for the next step. inexact: as in `Solution`. seen: (O − ⟨O⟩)·δₖ₋₁, if that is kept."""

    tangent: PyTree
    past: Past
    inexact: Array
    seen: Inexact[Array, " samples"] | None


@pytree
class NaturalGradient:
    """δₖ = argmin ⟨|(O − ⟨O⟩)·δ − r|²⟩ + shift·|D⁻¹(δ − μ δₖ₋₁)|², for residuals r.

    SR has μ = 0 and D = 1, and SPRING has μ > 0. MARCH also has D = (v / mean v)^(−1/4), where
    vₖ = β vₖ₋₁ + |δₖ − δₖ₋₁|². `space` is that of the solve.
    """

    shift: Any
    momentum: float | None
    beta: float | None
    space: SolveSpace = static()
    product_dtype: str = static(default="float32")

    @property
    def kept(self) -> float:
        return 0.0 if self.momentum is None else self.momentum

    def init(self, params: PyTree) -> Past:
        zeros = jax.tree.map(jnp.zeros_like, params)
        moment = None if self.beta is None else jax.tree.map(jnp.real, zeros)
        return Past(None if self.momentum is None else zeros, moment)

    def direction(
        self, past: Past, tensor: GeometricTensor, residuals: Array, force: PyTree | None = None
    ) -> Direction:
        """force: any part of the gradient beside ⟨O† r⟩, as a tree like the parameters."""
        scale = None if self.beta is None else _march_scale(past.moment)
        tensor = dataclasses.replace(tensor, product_dtype=self.product_dtype, scale=scale)
        tensor, shift = tensor.ready_for(self.space), jnp.asarray(self.shift)
        if past.direction is None:
            tangent, inexact = least_squares(tensor, residuals, shift, self.space, force)
            return Direction(tangent, past, inexact, None)
        seen = dataclasses.replace(tensor, scale=None).jvp(past.direction)
        unexplained = residuals - self.kept * seen
        tangent, inexact = least_squares(tensor, unexplained, shift, self.space, force)
        tangent = jax.tree.map(jnp.add, tangent, times(self.kept, past.direction))
        moment = past.moment
        if self.beta is not None:
            moment = jax.tree.map(
                lambda v, new, old: v + abs(new - old) ** 2,
                times(self.beta, moment),
                tangent,
                past.direction,
            )
        return Direction(tangent, Past(tangent, moment), inexact, seen)


def times(factor: Any, tree: PyTree) -> PyTree:
    """In the tree's own dtypes."""
    return jax.tree.map(lambda leaf: (factor * leaf).astype(leaf.dtype), tree)


def _march_scale(moment: PyTree) -> PyTree:
    leaves = jax.tree.leaves(moment)
    mean = sum(v.sum() for v in leaves) / sum(v.size for v in leaves)

    def scale(v: Array) -> Array:
        relative = jnp.where(mean > 0, v / mean, 1)
        return (jnp.maximum(relative, SMALLEST_RELATIVE_MOMENT) ** -0.25).astype(v.dtype)

    return jax.tree.map(scale, moment)
