"""The geometric solve: the change of parameters that best reproduces a change of log ψ."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from ansatz.geometry.features import FeatureTensor
from ansatz.geometry.solve_space import CG_STEPS, CG_TOLERANCE, SolveSpace
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.centring import centred
from ansatz.numerics.cholesky import cholesky_solve
from ansatz.numerics.products import real_dot
from ansatz.numerics.sharding import ONE_DEVICE, Shards

Tensor = GeometricTensor | FeatureTensor

CG_ACCEPTABLE = 0.05
# A direction is half kept where its signal is this many times its noise.
SIGNAL_TO_NOISE = 1.5


class Solution(NamedTuple):
    """`inexact`: the shift had to be raised, or conjugate gradients stopped far from the answer."""

    tangent: PyTree
    inexact: Array


def least_squares(
    tensor: Tensor,
    target: Inexact[Array, " samples"],
    shift: Array,
    space: SolveSpace,
    force: PyTree | None = None,
) -> Solution:
    """The δ that minimises ⟨|(O − ⟨O⟩)·δ − target|²⟩ + shift·|δ|², for any complex target.

    With b = √p · target, δ = (A†A + shift)⁻¹ A†b = A†(AA† + shift)⁻¹ b. If the tensor has a scale
    D, A stands for AD and the result is Dδ.

    force: a tree like the parameters, which is added to A†b.
    """
    if space == "cg" or force is not None:
        whole = tensor.vjp(tensor.weights * centred(target, tensor.weights))
        if force is not None:
            whole = jax.tree.map(jnp.add, whole, tensor.scaled(force))
        tangent, residual = cast(GeometricTensor, tensor).solve_in(
            space, whole, shift, CG_TOLERANCE, CG_STEPS
        )
        return Solution(tensor.scaled(tangent), residual > CG_ACCEPTABLE)

    def inverted(rows: Array, right: Array, shards: Shards) -> tuple[Array, Array]:
        rows = rows.astype(complex) if jnp.iscomplexobj(right) else rows
        return cholesky_solve(rows, right, shift, shards)

    return _solved_by(inverted, tensor, target, space)


def filtered_least_squares(
    tensor: Tensor,
    target: Inexact[Array, " samples"],
    noise: Array,
    cutoff: Array,
    space: SolveSpace,
) -> PyTree:
    """The same fit with no shift, in the directions in which the samples determine it.

    A direction with the eigenvalue λ of S, along which b has the part β, counts with the factor
    1/(1 + (cutoff · λmax/λ)⁶) · 1/(1 + (1.5 · noise/|β|)⁶), after Schmitt and Heyl.
    noise: the standard deviation of a β, which is the fit's residual over √samples.
    """

    def inverted(rows: Array, right: Array, shards: Shards) -> tuple[Array, Array]:
        matrix, right = shards.joined((rows, right), shards.count * len(rows))
        values, vectors = jnp.linalg.eigh(matrix)
        parts = real_dot(vectors.conj().T, right)
        signals = abs(parts) if space == "samples" else abs(parts) / jnp.sqrt(abs(values))
        kept = _above(values, cutoff * values[-1]) * _above(signals, SIGNAL_TO_NOISE * noise)
        return real_dot(vectors, jnp.where(kept > 0, kept * parts / values, 0)), jnp.zeros((), bool)

    return _solved_by(inverted, tensor, target, space).tangent


def _above(values: Array, threshold: Array) -> Array:
    """A soft step from 0 to 1, which is 0 where a value is not positive."""
    return jnp.where(values > 0, 1 / (1 + (threshold / values) ** 6), 0)


def _solved_by(
    inverted: Callable[[Array, Array, Shards], tuple[Array, Array]],
    tensor: Tensor,
    target: Array,
    space: SolveSpace,
) -> Solution:
    """inverted: from each device's rows of a matrix and of a vector, to the whole solution."""
    target = centred(target, tensor.weights)
    if space == "samples":
        whole = cast(GeometricTensor, tensor)
        rows, inexact = inverted(whole.gram(), whole.to_gram_rows(target), tensor.shards)
        tangent = whole.from_gram_rows(rows)
    else:
        force = tensor.ravel(tensor.vjp(tensor.weights * target))
        columns, inexact = inverted(tensor.dense(), force, ONE_DEVICE)
        tangent = tensor.unravel(columns)
    return Solution(tensor.scaled(tangent), inexact)
