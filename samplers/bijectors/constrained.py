"""Bijectors from free vectors onto constrained vectors and matrices, worked in logarithms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.bijectors.base import Mapped, Marked, just_above, nudged, positive
from samplers.support.logistic import log_sigmoid, softplus
from samplers.support.parameters import is_close
from samplers.support.pytree import pytree


def _sums_after(array: Array) -> Array:
    """Σ over the later entries of the last axis, for each entry but the last."""
    return jax.lax.cumsum(array[..., 1:], array.ndim - 1, reverse=True)


def _sums_before(array: Array) -> Array:
    """Σ over the earlier entries of the last axis, for each entry and one more."""
    return jnp.cumulative_sum(array, axis=-1, include_initial=True)


@pytree
class Ordered(Marked):
    """y₀ = x₀ and yₖ = yₖ₋₁ + exp xₖ: strictly increasing, even after rounding."""

    input_ndim = 1

    def _forward(self, x: Array) -> Mapped:
        y = jnp.concatenate([x[..., :1], jnp.exp(x[..., 1:])], axis=-1).cumsum(axis=-1)

        def raise_tie(least: Array, value: Array) -> tuple[Array, Array]:
            value = jnp.maximum(value, least)
            return just_above(value), value

        columns = jnp.moveaxis(jax.lax.stop_gradient(y), -1, 0)
        strict = jax.lax.scan(raise_tie, columns[0], columns)[1]
        return nudged(y, jnp.moveaxis(strict, 0, -1)), x[..., 1:].sum(axis=-1)

    def _inverse(self, y: Array) -> Mapped:
        log_steps = jnp.log(jnp.diff(y))
        return jnp.concatenate([y[..., :1], log_steps], axis=-1), -log_steps.sum(axis=-1)

    def _reaches(self, y: Array) -> Array:
        return (jnp.diff(y) > 0).all(axis=-1)


@pytree
class Simplex(Marked):
    """K − 1 numbers to K positive ones that sum to 1, with zeros going to the centre.

    Entry k takes the share sigmoid(xₖ − log(K − 1 − k)) of what is left. The determinant, of the
    first K − 1 entries, is the product of all K.
    """

    input_ndim = 1

    def _forward(self, x: Array) -> Mapped:
        shares = x - jnp.log(jnp.arange(x.shape[-1], 0, -1, dtype=x.dtype))
        log_y = _sums_before(log_sigmoid(-shares)).at[..., :-1].add(log_sigmoid(shares))
        return positive(jnp.exp(log_y)), log_y.sum(axis=-1)

    def _inverse(self, y: Array) -> Mapped:
        later = _sums_after(y) / jnp.arange(y.shape[-1] - 1, 0, -1, dtype=y.dtype)
        return jnp.log(y[..., :-1]) - jnp.log(later), -jnp.log(y).sum(axis=-1)

    def _reaches(self, y: Array) -> Array:
        return (y > 0).all(axis=-1) & is_close(y.sum(axis=-1), 1)

    def _free(self, event: tuple[int, ...]) -> np.ndarray:
        return np.arange(event[0] - 1)


class _ToMatrices(Marked):
    input_ndim = 1
    output_ndim = 2

    def _side(self, length: int) -> int:
        """The n with n(n + 1)/2 = length."""
        side = (math.isqrt(8 * length + 1) - 1) // 2
        if side * (side + 1) // 2 != length:
            raise ValueError(
                f"{type(self).__name__} got vectors of length {length}, which fill no triangle. "
                f"Use {side * (side + 1) // 2} or {(side + 1) * (side + 2) // 2}."
            )
        return side

    def _square_side(self, y: Array) -> int:
        if y.shape[-1] != y.shape[-2]:
            raise ValueError(f"{type(self).__name__} got shape {y.shape}, expected (..., n, n).")
        return y.shape[-1]


def _below_diagonal(entries: Array, side: int) -> Array:
    zeros = jnp.zeros((*entries.shape[:-1], side, side), entries.dtype)
    return zeros.at[..., *np.tril_indices(side, -1)].set(entries, unique_indices=True)


@pytree
class PositiveDefinite(_ToMatrices):
    """n(n + 1)/2 numbers to y = L Lᵀ: L's entries below the diagonal by rows, then log diag L.

    The determinant, of y's lower triangle, is 2ⁿ Πᵢ Lᵢᵢ^(n + 1 − i), with i from 0.
    """

    def _forward(self, x: Array) -> Mapped:
        side = self._side(x.shape[-1])
        diagonal = jnp.exp(x[..., -side:, None]) * jnp.eye(side, dtype=x.dtype)
        factor = _below_diagonal(x[..., :-side], side) + diagonal
        return jnp.matmul(factor, factor.mT, precision="highest"), self._log_det(x[..., -side:])

    def _inverse(self, y: Array) -> Mapped:
        below, factor = np.tril_indices(self._square_side(y), -1), jnp.linalg.cholesky(y)
        log_diagonal = jnp.log(jnp.linalg.diagonal(factor))
        x = jnp.concatenate([factor[..., *below], log_diagonal], axis=-1)
        return x, -self._log_det(log_diagonal)

    def _log_det(self, log_diagonal: Array) -> Array:
        side = log_diagonal.shape[-1]
        powers = jnp.arange(side + 1, 1, -1, dtype=log_diagonal.dtype)
        return side * math.log(2) + (powers * log_diagonal).sum(axis=-1)

    def _reaches(self, y: Array) -> Array:
        y = jax.lax.stop_gradient(y)
        pivots = jnp.linalg.diagonal(jnp.linalg.cholesky(y))
        return is_close(y, y.mT).all(axis=(-2, -1)) & (pivots > 0).all(axis=-1)

    def _free(self, event: tuple[int, ...]) -> np.ndarray:
        return np.flatnonzero(np.tri(event[0]))


def _log_sech(x: Array) -> Array:
    return math.log(2) + x - softplus(2 * x)


@jax.custom_jvp
def _tanh(x: Array) -> Array:
    """Autodiff takes the slope as 1 − tanh², which cancels to nothing beyond |x| = 8."""
    return jnp.tanh(x)


_tanh.defjvps(lambda tangent, _, x: tangent * jnp.exp(2 * _log_sech(x)))


@pytree
class CorrelationCholesky(_ToMatrices):
    """n(n − 1)/2 numbers to the Cholesky factor L of a correlation matrix, row by row.

    Lᵢⱼ = tanh xᵢⱼ · Πₖ<ⱼ sech xᵢₖ. The determinant is of the entries below the diagonal.
    """

    def _forward(self, x: Array) -> Mapped:
        side = self._side(x.shape[-1]) + 1
        log_left = _sums_before(_below_diagonal(_log_sech(x), side))[..., :-1]
        left, identity = positive(jnp.exp(log_left)), jnp.eye(side, dtype=x.dtype)
        log_det = (2 * _log_sech(x) + log_left[..., *np.tril_indices(side, -1)]).sum(axis=-1)
        return (_below_diagonal(_tanh(x), side) + identity) * left, log_det

    def _inverse(self, y: Array) -> Mapped:
        below = np.tril_indices(self._square_side(y), -1)
        x = jnp.arcsinh(y[..., *below] / jnp.sqrt(positive(_sums_after(y**2)[..., *below])))
        return x, -self._forward(x)[1]

    def _reaches(self, y: Array) -> Array:
        rows = is_close((y**2).sum(axis=-1), 1) & (jnp.linalg.diagonal(y) > 0)
        return (rows & (jnp.triu(y, 1) == 0).all(axis=-1)).all(axis=-1)

    def _free(self, event: tuple[int, ...]) -> np.ndarray:
        return np.flatnonzero(np.tri(event[0], k=-1))
