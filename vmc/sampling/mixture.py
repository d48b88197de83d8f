"""Chains that sample a mixture of p = |ψ|² and the flatter pᵝ.

Alone, pᵝ reaches rare configurations, but its weights r = p^(1 − β) have no bound. Near a critical
point it all but misses the ordered configurations, which carry the largest weights. The mixture

    p/c + pᵝ    has the weights    r / (r + c),

which are below 1. Any c gives the right means. It only sets how much of the mixture is p.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.mcmc.metropolis import Draws, Kernel, folded
from samplers.mcmc.targets import Target
from samplers.support.pytree import pytree
from vmc.sampling.batches import Batch, BatchSampler, ChainBatches, log_ratios

# The share of p. No variance is then over three times that of p, or 1.5 times that of pᵝ.
SHARE = 1 / 3
# Of the random numbers for the choice, beyond those that a kernel numbers its parts with.
CHOICE = 2**20


def log_weights(log_p: Array, beta: float | Array, log_c: float | Array) -> Array:
    """Of r / (r + c), which is also the chance that a configuration is from p."""
    return jax.nn.log_sigmoid(log_ratios(log_p, beta) - log_c)


@pytree
class Mixed(Kernel):
    """Before each sweep a chain draws whether to follow p or pᵝ. Further replicas keep to pᵝ."""

    kernel: Kernel
    log_c: float | Array

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        def follows_p() -> Array:
            chance = jnp.exp(log_weights(target.evaluate(configs).log_density, beta, self.log_c))
            is_first = np.arange(len(configs)) % self.kernel.replicas == 0
            return is_first & jax.vmap(jax.random.bernoulli)(folded(keys, CHOICE), chance)

        chosen = jax.lax.cond(self.log_c < math.inf, follows_p, lambda: np.zeros(len(keys), bool))
        return self.kernel.sweep(keys, target, configs, jnp.where(chosen, 1, beta))


@pytree
class MixedBatches(ChainBatches):
    """They sample pᵝ alone while c is infinite, with the same compiled program. That tunes β."""

    log_c: float | Array = math.inf

    def mixing(self, batch: Batch) -> "MixedBatches":
        """The same, with the c that a batch of pᵝ alone suggests."""
        assert batch.log_mean_ratio is not None
        log_c = float(batch.log_mean_ratio) + math.log(1 / SHARE - 1)
        return dataclasses.replace(self, log_c=log_c if math.isfinite(log_c) else math.inf)

    def _kernel(self, chains: Kernel) -> Kernel:
        return Mixed(chains, self.log_c)

    def _followed(self, beta: Array, log_p: Array) -> tuple[Array, Array, Array]:
        is_mixed = self.log_c < math.inf
        logs = jnp.where(is_mixed, log_weights(log_p, beta, self.log_c), 0)
        log_mean_ratio = jax.nn.logsumexp(log_ratios(log_p, beta)) - math.log(len(log_p))
        return jnp.where(is_mixed, 1, beta), logs, log_mean_ratio


def mixable(batches: BatchSampler) -> BatchSampler:
    """A power that the user gave is kept as it is."""
    if isinstance(batches, ChainBatches) and batches.adapts_power:
        return MixedBatches(**vars(batches))
    return batches
