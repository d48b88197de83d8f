"""cosh and tanh of complex arrays in real arithmetic.

XLA's complex functions, and its sine and cosine, are not vectorised on a CPU. With θ = x + iy,
σ = sign x and e = exp(−2|x|), everything here follows from

    cosh θ = exp|x| · ((1 + e) cos y + iσ (1 − e) sin y) / 2.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from samplers.support.hardware import hardware

Parts = tuple[Array, ...]

# One logarithm serves up to this many factors, whose product stays far inside float32's range.
FACTORS_PER_LOG = 8
FACTORS_PER_TURN = 4


def parts(array: Array) -> Parts:
    """Separate real and imaginary arrays, which vectorise better than a complex one."""
    return (array.real, array.imag) if jnp.iscomplexobj(array) else (array,)


def has_imaginary(array: Parts) -> bool:
    return len(array) == 2


def joined(array: Parts) -> Array:
    """The inverse of `parts`."""
    return jax.lax.complex(*array) if has_imaginary(array) else array[0]


def _reduced(y: Array) -> tuple[Array, Array]:
    """y less the nearest multiple of π, and which multiple that is."""
    half_turns = jnp.floor(y * (1 / math.pi) + 0.5)
    return y - math.pi * half_turns, half_turns


def _series(u: Array, odd: int) -> Array:
    """Taylor's series of sin u or cos u, to rounding for |u| ≤ π/2."""
    total: Any = 0.0
    for n in reversed(range(7 - odd if u.dtype == jnp.float32 else 11)):
        total = total * (u * u) + (-1) ** n / math.factorial(2 * n + odd)
    return u * total if odd else total


def _sign(half_turns: Array) -> Array:
    return 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))


def unit(angle: Array) -> Array:
    """exp(i · angle)."""
    u, half_turns = _reduced(angle)
    return jax.lax.complex(_sign(half_turns) * _series(u, 0), _sign(half_turns) * _series(u, 1))


def _squared_cos(y: Array) -> Array:
    """As a sine, which keeps its relative precision near a zero."""
    return _series(_reduced(y + math.pi / 2)[0], 1) ** 2


def tanh(theta: Array) -> Array:
    if not jnp.iscomplexobj(theta):
        return jnp.tanh(theta)
    t, u = jnp.tanh(theta.real), _reduced(theta.imag)[0]
    cos, sin = _series(u, 0), _series(u, 1)
    scale = 1 / (cos**2 + (t * sin) ** 2)
    return jax.lax.complex(t * scale, (1 - t**2) * sin * cos * scale)


def sigmoids(theta: Parts) -> tuple[Array, Array]:
    """1/(1 + exp(∓2θ)), each to its own relative precision."""
    positive = theta[0] >= 0
    small = jnp.exp(-2 * abs(theta[0]))
    if has_imaginary(theta):
        turn = unit(jnp.where(positive, -2, 2) * theta[1])
        x, y = small * turn.real, small * turn.imag
        scale = 1 / ((1 + x) ** 2 + y**2)
        small, large = jax.lax.complex(x, y), jax.lax.complex((1 + x) * scale, -y * scale)
    else:
        large = 1 / (1 + small)
    return jnp.where(positive, large, small * large), jnp.where(positive, small * large, large)


def _group_size(units: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if units % n == 0)


@jax.jit  # Like `cosh_product`, it is long to trace and has many callers.
def log_squared_cosh(theta: Parts) -> Array:
    """Σ log |cosh θ|² over the last axis."""
    if not hardware().is_cpu:
        return 2 * _log_cosh(theta)[0].sum(axis=-1)
    exponent: Any = 0
    product: Any = 1
    count = _group_size(theta[0].shape[-1], FACTORS_PER_LOG)
    for x, *y in zip(*(jnp.split(part, count, axis=-1) for part in theta), strict=True):
        e = jnp.exp(-2 * abs(x))
        exponent += abs(x)
        if y:
            product *= (0.5 - 0.5 * e) ** 2 + e * _squared_cos(y[0])
        else:
            product *= (0.5 + 0.5 * e) ** 2
    terms = 2 * exponent + jnp.log(product)
    # As a sum, all of the above would join XLA's reduction kernel, which is three times slower.
    return jnp.matmul(terms, jnp.ones(terms.shape[-1], terms.dtype), precision="highest")


def _split_cosh(theta: Parts) -> tuple[Array, Array]:
    """|x|, and cosh θ / exp|x|."""
    x, e = theta[0], jnp.exp(-2 * abs(theta[0]))
    even, odd = 0.5 + 0.5 * e, 0.5 - 0.5 * e
    if not has_imaginary(theta):
        return abs(x), even
    cos, sin = parts(unit(theta[1]))
    return abs(x), jax.lax.complex(even * cos, jnp.where(x < 0, -odd, odd) * sin)


def _normalised(logs: Array, product: Array) -> tuple[Array, Array]:
    """exp(logs) · product, as the logarithm of its modulus and its phase factor."""
    squared = product.real**2 + product.imag**2 + jnp.finfo(product.dtype).tiny
    return logs + jnp.log(squared) / 2, _scaled(product, jax.lax.rsqrt(squared))


def _log_cosh(theta: Parts) -> tuple[Array, Array]:
    """log |cosh θ| and its angle, unit by unit. A GPU fuses their sums, but no complex product."""
    x, e = abs(theta[0]), jnp.exp(-2 * abs(theta[0]))
    if not has_imaginary(theta):
        return x + jnp.log(0.5 + 0.5 * e), jnp.zeros_like(x)
    # XLA would store a cosine that both results shared.
    angle = jnp.arctan2(jnp.tanh(theta[0]) * jnp.sin(theta[1]), jnp.cos(theta[1]))
    return x + jnp.log((0.5 - 0.5 * e) ** 2 + e * _squared_cos(theta[1])) / 2, angle


@jax.jit
def cosh_product(theta: Parts) -> tuple[Array, Array]:
    """Π cosh θ over the last axis but one, as the logarithm of its modulus and its phase factor."""
    if not hardware().is_cpu:
        log_modulus, angle = (each.sum(axis=-2) for each in _log_cosh(theta))
        return log_modulus, unit(angle) if has_imaginary(theta) else jnp.ones_like(angle)
    units = theta[0].shape[-2]
    size = _group_size(units, FACTORS_PER_TURN)

    def multiply(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        logs, product = _normalised(*carry)
        for k in range(size):
            own = tuple(jax.lax.dynamic_index_in_dim(p, turn * size + k, -2, False) for p in theta)
            exponent, factor = _split_cosh(own)
            logs, product = logs + exponent, product * factor
        return logs, product

    zeros = jnp.zeros_like(theta[0][..., 0, :])
    ones = jax.lax.complex(zeros + 1, zeros) if has_imaginary(theta) else zeros + 1
    return _normalised(*hardware().unfused_loop(units // size, multiply, (zeros, ones)))


def log_cosh_change(theta: Parts, step: Parts) -> Array:
    """Σ log cosh(θ + step) − log cosh θ over the last axis, up to a multiple of 2πi."""
    moved = tuple(map(jnp.add, theta, step))
    if hardware().is_cpu:
        return log_cosh_sum(joined(moved)) - log_cosh_sum(joined(theta))
    # Subtracting unit by unit keeps the digits that two large sums would lose.
    changes = map(jnp.subtract, _log_cosh(moved), _log_cosh(theta))
    return joined(tuple(change.sum(axis=-1) for change in changes)[: len(theta)])


def _scaled(array: Array, factor: Array) -> Array:
    return joined(tuple(part * factor for part in parts(array)))


@jax.custom_jvp
def log_cosh_sum(theta: Array) -> Array:
    """Σ log cosh θ over the last axis, up to a multiple of 2πi."""
    if not jnp.iscomplexobj(theta):
        return log_squared_cosh((theta,)) / 2
    log_modulus, phase = cosh_product(parts(theta.reshape(-1, theta.shape[-1]).T))
    return jax.lax.complex(log_modulus, jnp.angle(phase)).reshape(theta.shape[:-1])


@log_cosh_sum.defjvp
def _log_cosh_sum_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return log_cosh_sum(primals[0]), (tanh(primals[0]) * tangents[0]).sum(axis=-1)
