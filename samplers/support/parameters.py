"""Checks that distributions and bijectors share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike


def require(test: Callable[..., Any], cure: str, owner: object, *names: str) -> None:
    """Refuse fields that fail a test. Traced ones cannot be looked at, and pass."""
    values = {name: getattr(owner, name) for name in names}
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values)):
        return
    if not np.all(test(*map(np.asarray, values.values()))):
        given = ", ".join(f"{name}={value}" for name, value in values.items())
        raise ValueError(f"{type(owner).__name__}({given}) is not valid. {cure}")


def is_close(a: Array, b: ArrayLike, floor: float = 1.0) -> Array:
    """Equal to half of the digits, at most six, counted from `floor` for numbers below it."""
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return a == b
    tolerance = max(float(jnp.finfo(a.dtype).eps) ** 0.5, 1e-6)
    return abs(a - b) <= tolerance * (floor + jnp.minimum(abs(a), jnp.abs(b)))
