"""Chains in twos, of which one samples p = |ψ|² and the other the flatter pᵝ.

Alone, pᵝ reaches rare configurations, but its weights r = p^(1 − β) have no bound. Near a critical
point it all but misses the ordered configurations, which carry the largest weights. With a partner
s′, a sample s has the weight

    r(s) / (r(s) + r(s′)),

which is the chance that s is the one from p. That is below 1, and needs neither density's norm.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from samplers.support.pytree import pytree
from vmc.sampling.batches import BatchSampler, ChainBatches


@pytree
class PartnerBatches(ChainBatches):
    """is_observing: whether the chains go in twos yet. Until then all sample pᵝ, which tunes β.

    It is not static, so that both share a compiled program.
    """

    is_observing: bool = False

    def observing(self) -> "PartnerBatches":
        return dataclasses.replace(self, is_observing=True)

    def _betas(self, key: Array, beta: Array, count: int, log_p: Callable[[], Array]) -> Array:
        # Partners trade their powers before each draw, so that neither freezes.
        chances = jnp.exp(log_shares(log_p(), beta)[::2])
        is_first = jax.random.bernoulli(jax.random.fold_in(key, count + 1), chances)
        samples_p = jnp.stack([is_first, ~is_first], axis=1).ravel()
        return jnp.where(self.is_observing & samples_p, 1, beta)

    def _as_one_beta(self, beta: Array, log_p: Array) -> tuple[Array, Array]:
        shares = log_shares(log_p, beta).ravel()
        return jnp.where(self.is_observing, 1, beta), jnp.where(self.is_observing, shares, 0)


def with_partners(batches: BatchSampler) -> BatchSampler:
    """A power that the user gave holds for all chains. Their number must be even."""
    if isinstance(batches, ChainBatches) and batches.adapts_power:
        return PartnerBatches(**vars(batches))
    return batches


def log_shares(log_density: Float[Array, "chains ..."], beta: Array) -> Float[Array, "chains ..."]:
    """The logarithm of that weight. Chains 2k and 2k + 1 are partners."""
    twos = log_density.reshape(-1, 2, *log_density.shape[1:])
    log_odds = jnp.nan_to_num((1 - beta) * (twos - twos[:, ::-1])).reshape(log_density.shape)
    return jnp.where(jnp.isneginf(log_density), -jnp.inf, jax.nn.log_sigmoid(log_odds))
