"""Chains in twos, of which one samples p = |ψ|² and the other the flatter pᵝ.

Alone, pᵝ reaches rare configurations, but its weights r = p^(1 − β) have no bound. Near a critical
point it all but misses the ordered configurations, which carry the largest weights. With a partner
s′, a sample s has the weight

    r(s) / (r(s) + r(s′)),

which is the chance that s is the one from p. That is below 1, and needs neither density's norm.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def log_shares(log_density: Float[Array, "chains ..."], beta: Array) -> Float[Array, "chains ..."]:
    """The logarithm of that weight. Chains 2k and 2k + 1 are partners."""
    twos = log_density.reshape(-1, 2, *log_density.shape[1:])
    log_odds = jnp.nan_to_num((1 - beta) * (twos - twos[:, ::-1])).reshape(log_density.shape)
    return jnp.where(jnp.isneginf(log_density), -jnp.inf, jax.nn.log_sigmoid(log_odds))


def roles(key: Array, log_density: Float[Array, " chains"], beta: Array) -> Float[Array, " chains"]:
    """The power of p for each chain's next sweep. Partners trade them, so that neither freezes."""
    is_first = jax.random.bernoulli(key, jnp.exp(log_shares(log_density, beta)[::2]))
    return jnp.where(jnp.stack([is_first, ~is_first], axis=1).ravel(), 1, beta)
