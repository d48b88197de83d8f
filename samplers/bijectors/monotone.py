"""Flexible, infinitely smooth maps of the line and the circle, which are inverted numerically."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from samplers.bijectors.base import Mapped, Marked
from samplers.support.hardware import hardware
from samplers.support.pytree import pytree

# Each differentiable Newton step doubles the order of the root's first wrong derivative.
NEWTON_STEPS = 2
USUAL_ITERATIONS, MAX_ITERATIONS = 16, 200
LEAST_SLOPE = 1e-6


def _solve(increasing: Callable[[Array], Mapped], y: Array, reach: Array | float) -> Mapped:
    """The inverse of a map that moves no point further than `reach`, exact to third derivatives."""
    stop = jax.lax.stop_gradient

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return carry[3].any() & (carry[4] < MAX_ITERATIONS)

    def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """Newton's step if it lands well inside the bracket, and otherwise a bisection."""
        x, low, high, moving, count = carry
        value, log_slope = increasing(x)
        excess, slope = stop((value - y, jnp.exp(log_slope)))
        low, high = jnp.where(excess < 0, x, low), jnp.where(excess > 0, x, high)
        jump = excess / slope
        new = jnp.where(abs(jump) <= (high - low) / 2, x - jump, (low + high) / 2)
        unsettled = abs(new - x) > jnp.finfo(x.dtype).eps ** 0.75 * (1 + abs(x))
        return jnp.where(moving, new, x), low, high, moving & unsettled, count + 1

    like = jax.eval_shape(increasing, y)[0]
    bracket = [stop(jnp.full_like(like, y + side * reach)) for side in (0, -1, 1)]
    start = *bracket, jnp.ones(like.shape, bool), jnp.zeros((), jnp.int32)
    x = hardware().loop_while(unfinished, refine, start, USUAL_ITERATIONS)[0]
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


def _waves(angles: Array, degree: int) -> Array:
    """cos mx for m = 0 … degree, then sin mx for m = 1 … degree, along a new last axis."""
    multiples = angles[..., None] * jnp.arange(degree + 1, dtype=angles.dtype)
    return jnp.concatenate([jnp.cos(multiples), jnp.sin(multiples[..., 1:])], axis=-1)


@functools.cache
def _fourier_tables(points: int) -> tuple[np.ndarray, ...]:
    """From values at even angles to their series; from that to a finer grid; and to its series."""

    def waves(count: int, degree: int) -> np.ndarray:
        multiples = np.outer(2 * np.pi * np.arange(count) / count, np.arange(degree + 1))
        return np.hstack([np.cos(multiples), np.sin(multiples[:, 1:])]).T

    degree = points // 2
    fine = 4 * degree + 1
    to_series = np.linalg.pinv(waves(points, degree))
    return to_series, waves(fine, degree), np.linalg.inv(waves(fine, 2 * degree))


@pytree
class Circle(Marked):
    """From angles to [−π, π), with slope ∝ a(x)² + ε, integrated in closed form.

    log_slopes: h, of shape (..., n). The trigonometric polynomial a passes through exp(hⱼ/2) at the
        angles 2πj/n, and ε is 10⁻⁶ of the mean of a². Zeros give the identity.
    """

    log_slopes: ArrayLike
    _periodic = True

    def _lift(self, like: Array) -> Callable[[Array], Mapped]:
        """The map of the whole line, which gains 2π with each turn."""
        log_slopes = self._events(self.log_slopes, 1)
        log_slopes = log_slopes.astype(jnp.result_type(like, log_slopes))
        degree, dtype = log_slopes.shape[-1] // 2, log_slopes.dtype
        to_series, to_fine, from_fine = (
            t.astype(dtype) for t in _fourier_tables(log_slopes.shape[-1])
        )
        dot = functools.partial(jnp.matmul, precision="highest")
        peak = jax.lax.stop_gradient(log_slopes.max(axis=-1, keepdims=True))
        root = dot(jnp.exp((log_slopes - peak) / 2), to_series)
        mean, cosines, sines = jnp.split(
            dot(dot(root, to_fine) ** 2, from_fine), [1, 2 * degree + 1], -1
        )
        orders = jnp.arange(1, 2 * degree + 1, dtype=dtype)
        integral = jnp.concatenate([0 * mean, -sines / orders, cosines / orders], axis=-1) / mean

        def lifted(x: Array) -> Mapped:
            x = x.astype(dtype)
            slope = (root * _waves(x, degree)).sum(axis=-1) ** 2 / mean[..., 0]
            turn = (integral * _waves(x, 2 * degree)).sum(axis=-1)
            return x + turn / (1 + LEAST_SLOPE), jnp.log((slope + LEAST_SLOPE) / (1 + LEAST_SLOPE))

        return lifted

    def _forward(self, x: Array) -> Mapped:
        y, log_det = self._lift(x)(x)
        return _wrapped(y), log_det

    def _inverse(self, y: Array) -> Mapped:
        x, log_det = _solve(self._lift(y), y, math.pi)
        return _wrapped(x), log_det

    def _reaches(self, y: Array) -> Array:
        return abs(y) <= math.pi


def _wrapped(angle: Array) -> Array:
    return angle - 2 * math.pi * jnp.floor(angle / (2 * math.pi) + 0.5)
