"""Matrix products at full precision, which recent GPUs otherwise round to ten bits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def dot(a: Array, b: Array) -> Array:
    """The matrix product."""
    return jnp.matmul(a, b, precision="highest")


def real_dot(matrix: Array, vector: Array) -> Array:
    """The same, with no complex copy of a real matrix."""
    if jnp.iscomplexobj(matrix) or not jnp.iscomplexobj(vector):
        return dot(matrix, vector)
    return jax.lax.complex(*dot(matrix, jnp.stack([vector.real, vector.imag], axis=1)).T)


def row_products(a: Array, b: Array) -> Array:
    """a b†. Four real products take a CPU under half the time of a complex one."""
    if not jnp.iscomplexobj(a):
        return contract("ai,bi->ab", a, b)
    if a is b:  # The real part is symmetric and the other antisymmetric, so their sum holds both.
        left, right = jnp.hstack([a.real + a.imag, a.imag - a.real]), jnp.hstack([a.real, a.imag])
        both = row_products(left / 2, right)
        return jax.lax.complex(both + both.T, both - both.T)
    real = row_products(a.real, b.real) + row_products(a.imag, b.imag)
    return jax.lax.complex(real, row_products(a.imag, b.real) - row_products(a.real, b.imag))


def contract(subscripts: str, *arrays: Array) -> Array:
    """The sum of products that `subscripts` spell, as for `einsum`."""
    return jnp.einsum(subscripts, *arrays, precision="highest")


def weighted_sum(subscripts: str, weights: Array, *arrays: Array) -> Array:
    """A contraction with weights, in the precision of the arrays and not that of the weights."""
    return contract(subscripts, weights.astype(arrays[0].real.dtype), *arrays)
