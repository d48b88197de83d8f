"""Sums of amplitudes that are known by their logarithms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact


def log_sum_and_shares(
    logs: Inexact[Array, "batch terms"],
) -> tuple[Inexact[Array, " batch"], Inexact[Array, "batch terms"]]:
    """log Σ exp(logs), and each term divided by that sum."""
    if logs.shape[1] == 1:
        return logs[:, 0], jnp.ones_like(logs)
    largest = jnp.nan_to_num(jax.lax.stop_gradient(logs).real.max(axis=-1), neginf=0)
    terms = jnp.exp(logs - largest[:, None])
    total = terms.sum(axis=-1)
    return largest + jnp.log(total), terms / total[:, None]
