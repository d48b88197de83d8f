"""Conjugate gradients that report how far they got, which JAX's own do not."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def conjugate_gradients(
    matvec: Callable[[Array], Array],
    target: Array,
    tolerance: float,
    max_steps: int,
    guess: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """Solve M x = b for a positive-definite M. Returns x and ‖b − M x‖ / ‖b‖.

    guess: a preconditioner, which is any rough M⁻¹.
    """

    def inner(a: Array, b: Array) -> Array:
        return (a.conj() * b).real.sum()

    size = inner(target, target)

    def unfinished(carry: tuple[Array, ...]) -> Array:
        step, _, residual, *_ = carry
        return (step < max_steps) & (inner(residual, residual) > tolerance**2 * size)

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        step, solution, residual, last, last_image = carry
        direction = guess(residual).astype(target.dtype)
        # Made conjugate to the last one explicitly, which holds even if the guess is noisy.
        overlap = inner(last_image, direction) / inner(last_image, last)
        direction -= jnp.where(step > 0, overlap, 0) * last
        image = matvec(direction).astype(target.dtype)
        length = inner(direction, residual) / inner(direction, image)
        return step + 1, solution + length * direction, residual - length * image, direction, image

    # 0·b is zero, or NaN if b is, so that a bad right-hand side cannot pass for a solved one.
    start: tuple[Array, ...] = (jnp.zeros((), jnp.int32), 0 * target, target, target, target)
    _, solution, residual, *_ = jax.lax.while_loop(unfinished, improve, start)
    return solution, jnp.sqrt(inner(residual, residual) / jnp.where(size > 0, size, 1))
