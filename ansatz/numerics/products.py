"""Matrix products at full precision, which recent GPUs otherwise round to ten bits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision; recent GPUs otherwise round float32 to ten bits."""
    return jnp.matmul(a, b, precision="highest")


def row_products(a: Array, b: Array) -> Array:
    """a b†. Four real products take a CPU under half the time of a complex one."""
    if not jnp.iscomplexobj(a):
        return jnp.einsum("ai,bi->ab", a, b, precision="highest")
    real = row_products(a.real, b.real) + row_products(a.imag, b.imag)
    return jax.lax.complex(real, row_products(a.imag, b.real) - row_products(a.real, b.imag))
