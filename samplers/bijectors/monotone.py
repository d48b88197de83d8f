"""Flexible, infinitely smooth maps of the line and the circle, which are inverted numerically."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from samplers.bijectors.base import Mapped, Marked
from samplers.pytree import pytree

# Each differentiable Newton step doubles the order of the root's first wrong derivative.
NEWTON_STEPS = 2


def _solve(increasing: Callable[[Array], Mapped], y: Array, reach: Array | float) -> Mapped:
    """The inverse of a map that moves no point further than `reach`, exact to third derivatives."""
    stop = jax.lax.stop_gradient

    def bisect(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        middle, step = carry
        return middle + jnp.sign(stop(y - increasing(middle)[0])) * step, step / 2

    like = jax.eval_shape(increasing, y)[0]
    start = stop((jnp.full_like(like, y), jnp.full_like(like, reach / 2)))
    x = jax.lax.fori_loop(0, jnp.finfo(like.dtype).nmant + 12, bisect, start)[0]
    for _ in range(NEWTON_STEPS):
        value, log_slope = increasing(x)
        x = x - ((value - y) - stop(value - y)) * jnp.exp(-log_slope)
    return x, -increasing(x)[1]


@pytree
class Monotone(Marked):
    """y = x + meanₖ (e^hₖ − 1) wₖ tanh((x − cₖ)/wₖ): slope near e^hₖ around cₖ, and 1 far away.

    The last axis of `log_slopes` h, `centres` c and `log_widths` log w runs over k.
    """

    log_slopes: ArrayLike
    centres: ArrayLike
    log_widths: ArrayLike = 0.0

    def _terms(self, like: Array) -> list[Array]:
        fields = [jnp.asarray(f) for f in (self.log_slopes, self.centres, self.log_widths)]
        dtype = jnp.result_type(like, *fields)
        return list(jnp.broadcast_arrays(*(jnp.atleast_1d(f.astype(dtype)) for f in fields)))

    def _forward(self, x: Array) -> Mapped:
        log_slopes, centres, log_widths = self._terms(x)
        u = (x[..., None] - centres) * jnp.exp(-log_widths)
        small = jnp.exp(-2 * jnp.where(u > 0, u, -u))
        tanh, sech_squared = jnp.tanh(u), 4 * small / (1 + small) ** 2
        bumps = jnp.expm1(log_slopes) * jnp.exp(log_widths) * tanh
        slopes = tanh**2 + jnp.exp(log_slopes) * sech_squared
        return x + bumps.mean(axis=-1), jnp.log(slopes.mean(axis=-1))

    def _inverse(self, y: Array) -> Mapped:
        log_slopes, _, log_widths = self._terms(y)
        reach = abs(jnp.expm1(log_slopes) * jnp.exp(log_widths)).mean(axis=-1)
        return _solve(self._forward, y, reach)


@pytree
class Circle(Marked):
    """A mixture of Möbius maps, from angles to [−π, π): y = x − 2 meanₖ arg(1 − ω̄ₖ eⁱˣ).

    points: free vectors v of shape (..., k, 2), with ω = v / √(1 + |v|²). Angles near the direction
        of v are spread out, and zeros give the identity.
    """

    points: ArrayLike
    _periodic = True

    def _lifted(self, x: Array) -> Mapped:
        """The map of the whole line, which gains 2π with each turn."""
        points = jnp.asarray(self.points)
        if points.ndim < 2 or points.shape[-1] != 2:
            raise ValueError(f"Circle got points of shape {points.shape}, expected (..., k, 2).")
        points = points.astype(jnp.result_type(x, points))
        cos, sin = jnp.cos(x)[..., None], jnp.sin(x)[..., None]
        along = points[..., 0] * cos + points[..., 1] * sin
        across = points[..., 0] * sin - points[..., 1] * cos
        # √(1 + |v|²) − along, without cancellation.
        total = jnp.sqrt(1 + (points**2).sum(axis=-1)) + jnp.where(along > 0, along, -along)
        gap = jnp.where(along > 0, (1 + across**2) / total, total)
        slopes = 1 / (gap**2 + across**2)
        return x + 2 * jnp.arctan(across / gap).mean(axis=-1), jnp.log(slopes.mean(axis=-1))

    def _forward(self, x: Array) -> Mapped:
        y, log_det = self._lifted(x)
        return _wrapped(y), log_det

    def _inverse(self, y: Array) -> Mapped:
        x, log_det = _solve(self._lifted, y, math.pi)
        return _wrapped(x), log_det

    def _reaches(self, y: Array) -> Array:
        return abs(y) <= math.pi


def _wrapped(angle: Array) -> Array:
    return angle - 2 * math.pi * jnp.floor(angle / (2 * math.pi) + 0.5)
