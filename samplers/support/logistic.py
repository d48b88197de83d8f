"""Softplus and log-sigmoid whose plain derivatives are right to every order, at zero too.

JAX's own lean on a custom rule, which a second derivative through `scan` drops.
"""

import jax.numpy as jnp
from jaxtyping import Array


def softplus(x: Array) -> Array:
    """log(1 + eˣ)."""
    positive = x > 0
    return jnp.where(positive, x, 0) + jnp.log1p(jnp.exp(jnp.where(positive, -x, x)))


def log_sigmoid(x: Array) -> Array:
    return -softplus(-x)
