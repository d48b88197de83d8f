"""Conjugate gradients that report how far they got, which JAX's own do not."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def conjugate_gradients(
    matvec: Callable[[Array], Array], target: Array, tolerance: float, max_steps: int
) -> tuple[Array, Array]:
    """Solve M x = b for a positive-definite M. Returns x and ‖b − M x‖ / ‖b‖."""

    def inner(a: Array, b: Array) -> Array:
        return (a.conj() * b).real.sum()

    size = inner(target, target)

    def unfinished(carry: tuple[Array, ...]) -> Array:
        step, _, residual, _ = carry
        return (step < max_steps) & (inner(residual, residual) > tolerance**2 * size)

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        step, solution, residual, direction = carry
        image, before = matvec(direction), inner(residual, residual)
        length = before / inner(direction, image)
        residual = residual - length * image
        following = residual + inner(residual, residual) / before * direction
        return step + 1, solution + length * direction, residual, following

    # 0·b is zero, or NaN if b is, so that a bad right-hand side cannot pass for a solved one.
    start: tuple[Array, ...] = (jnp.zeros((), jnp.int32), 0 * target, target, target)
    _, solution, residual, _ = jax.lax.while_loop(unfinished, improve, start)
    return solution, jnp.sqrt(inner(residual, residual) / jnp.where(size > 0, size, 1))
