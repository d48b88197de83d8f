"""Bijectors of single numbers. Parameters broadcast against the input, and so does the log-det."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from samplers.bijectors.base import Bijector, Mapped, Marked, just_above, nudged
from samplers.support.logistic import log_sigmoid, softplus
from samplers.support.parameters import require
from samplers.support.pytree import pytree


@pytree
class Shift(Bijector):
    """y = x + shift."""

    shift: ArrayLike

    def forward(self, x: ArrayLike) -> Mapped:
        y = self._events(x, 0) + jnp.asarray(self.shift)
        return y, jnp.zeros_like(y)

    def inverse(self, y: ArrayLike) -> Mapped:
        return Shift(-jnp.asarray(self.shift)).forward(y)


@pytree
class Scale(Bijector):
    """y = scale · x, for a scale of either sign."""

    scale: ArrayLike

    def forward(self, x: ArrayLike) -> Mapped:
        y = self._events(x, 0) * self._checked()
        return y, jnp.broadcast_to(jnp.log(abs(self._checked().astype(y.dtype))), y.shape)

    def inverse(self, y: ArrayLike) -> Mapped:
        x = self._events(y, 0) / self._checked()
        return x, -self.forward(x)[1]

    def _checked(self) -> Array:
        require(lambda scale: scale != 0, "Use a scale other than zero.", self, "scale")
        return jnp.asarray(self.scale)


@pytree
class Exp(Marked):
    """y = eˣ."""

    def _forward(self, x: Array) -> Mapped:
        return jnp.exp(x), x

    def _inverse(self, y: Array) -> Mapped:
        return jnp.log(y), -jnp.log(y)

    def _reaches(self, y: Array) -> Array:
        return y > 0


@pytree
class Softplus(Marked):
    """y = log(1 + eˣ)."""

    def _forward(self, x: Array) -> Mapped:
        return softplus(x), log_sigmoid(x)

    def _inverse(self, y: Array) -> Mapped:
        # log(1 − e⁻ʸ), in whichever form does not cancel.
        small = y < math.log(2)
        near, far = jnp.where(small, y, 1), jnp.where(small, 1, y)
        gap = jnp.where(small, jnp.log(-jnp.expm1(-near)), jnp.log1p(-jnp.exp(-far)))
        return y + gap, -gap

    def _reaches(self, y: Array) -> Array:
        return y > 0


@pytree
class Interval(Marked):
    """y = low + (high − low) · sigmoid(x), strictly inside the bounds even after rounding.

    With one bound infinite, y = low + eˣ or high − eˣ. With both, y = x.
    """

    low: ArrayLike = 0.0
    high: ArrayLike = 1.0

    def _bounds(self, like: Array) -> tuple[Array, ...]:
        """Whether each bound is finite, the bounds with zero for infinity, and a finite width."""
        require(lambda low, high: low < high, "Use low < high.", self, "low", "high")
        low, high = jnp.asarray(self.low), jnp.asarray(self.high)
        low, high = (bound.astype(jnp.result_type(like, low, high)) for bound in (low, high))
        below, above = jnp.isfinite(low), jnp.isfinite(high)
        low, high = jnp.where(below, low, 0), jnp.where(above, high, 0)
        return below, above, low, high, jnp.where(below & above, high - low, 1)

    def _forward(self, x: Array) -> Mapped:
        below, above, low, high, width = self._bounds(x)
        up, down, both = log_sigmoid(x), log_sigmoid(-x), below & above
        from_high = jnp.where(both, x > 0, above)
        log_gap = jnp.where(both, jnp.where(x > 0, down, up), jnp.where(below | above, x, 0))
        gap = width * jnp.exp(log_gap)
        y = jnp.where(below | above, jnp.where(from_high, high - gap, low + gap), x)
        least = jnp.where(below, just_above(low), -jnp.inf)
        most = jnp.where(above, -just_above(-high), jnp.inf)
        log_det = jnp.where(both, jnp.log(width) + up + down, log_gap)
        return nudged(y, jnp.clip(y, least, most)), log_det

    def _inverse(self, y: Array) -> Mapped:
        below, above, low, high, width = self._bounds(y)
        left, right = jnp.log(jnp.where(below, y - low, 1)), jnp.log(jnp.where(above, high - y, 1))
        x = jnp.where(below, left - right, jnp.where(above, right, y))
        return x, jnp.log(width) - left - right

    def _reaches(self, y: Array) -> Array:
        return (jnp.asarray(self.low) < y) & (y < jnp.asarray(self.high))
