"""Where a step's configurations come from: Markov chains, the model itself, or a sum over all."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from ansatz.core.updates import is_summed_by_image, local_updates
from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import without_nodes
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.inspection import tree_bytes
from ansatz.numerics.sharding import Shards
from ansatz.numerics.sums import log_sum_and_shares
from samplers.mcmc.hops import Hops
from samplers.mcmc.metropolis import Draws, Kernel, whole_sweep
from samplers.mcmc.moves import Moves
from samplers.mcmc.statistics import Statistics, chain_statistics, weighted_statistics
from samplers.support.hardware import CPU_BUDGET, hardware
from samplers.support.pytree import pytree, static

WANTED_ACCEPTANCE = 0.25
USUAL_EFFECTIVE_SHARE, LEAST_EFFECTIVE_SHARE = 0.75, 0.4
LOWEST_POWER = 0.2
POWER_RATE = 0.2
# In roundings of its terms, the size below which a sum of images is a zero of ψ.
NODE = 100
# A sweep reads its chains' caches at every proposal, so a CPU takes as many as stay in its own.
CACHE_COPIES = 2
CPU_SWEEP_BUDGET = 2**22


class Batch(NamedTuple):
    """Configurations, chain by chain, and weights that sum to 1.

    log_total: of the weights before they were normalised, which weighs one batch against another.
    log_mean_ratio: of r over the samples, from chains that can make a `mixture`.
    """

    configs: Real[Array, "samples sites"]
    weights: Float[Array, " samples"]
    acceptance: Float[Array, " chains"]
    log_total: Float[Array, ""] | float = 0.0
    log_mean_ratio: Float[Array, ""] | None = None


class Walkers(NamedTuple):
    """What one draw hands to the next.

    power: of |ψ|, that the chains sample.
    stride: the factor on the step size of continuous moves.
    """

    configs: Real[Array, "chains sites"]
    power: Float[Array, ""]
    stride: Float[Array, ""]

    @classmethod
    def at(cls, configs: Array) -> "Walkers":
        return cls(configs, jnp.asarray(np.float64(2)), jnp.asarray(np.float64(1)))


class BatchSampler(Protocol):
    """All that a step knows of a sampler. It is a pytree.

    A class that inherits from this one gets the defaults of a sampler with nothing to tune.
    """

    @property
    def is_exact(self) -> bool:
        """Whether a batch is a sum over every state, with no noise."""
        return False

    @property
    def adapts_power(self) -> bool:
        """Whether `adapt` chooses the power of |ψ| that is sampled."""
        return False

    def flattened(self) -> "BatchSampler":
        """The same, adapting to the lowest power of |ψ| that the weights allow, if it adapts."""
        return self

    def unweighted(self) -> "BatchSampler":
        """The same, sampling |ψ|² itself."""
        return self

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Walkers, discard: int | Array, shards: Shards
    ) -> tuple[Batch, Walkers]:
        """A batch whose weighted means are those of |ψ|², after `discard` extra sweeps."""

    def adapt(self, walkers: Walkers, batch: Batch) -> Walkers:
        """Tune the next draw. A measurement does not."""
        return walkers

    def statistics(self, values: Array, batch: Batch) -> Statistics:
        """The mean and its error, from one value for each configuration of the batch."""
        chains = len(batch.acceptance)
        return chain_statistics(values.reshape(chains, -1), batch.weights.reshape(chains, -1))


@pytree
class ChainBatches(BatchSampler):
    """Samples of |ψ|ᵅ with weights |ψ|^(2 − α); `power` is α, or None to adapt it.

    flattest: whether α is to be as low as the weights allow. A ψ with phases needs that: it comes
        near zero where Hψ does not, and those configurations add O(|ψ|) to the energy. |ψ|² would
        all but never draw them, and leave them out of both the gradient and the error bar.
    may_sample_an_image: whether the chains of a projected state may follow one of its terms.
    """

    chains: Kernel
    power: float | None
    length: int = static()
    flattest: bool = static(default=False)
    may_sample_an_image: bool = static(default=True)

    @property
    def adapts_power(self) -> bool:
        return self.power is None

    def flattened(self) -> "ChainBatches":
        return dataclasses.replace(self, flattest=self.adapts_power)

    def unweighted(self) -> "ChainBatches":
        return dataclasses.replace(self, power=2.0, may_sample_an_image=False)

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Walkers, discard: int | Array, shards: Shards
    ) -> tuple[Batch, Walkers]:
        if self.power is not None:
            walkers = walkers._replace(power=jnp.asarray(self.power, float))
        beta, chains = walkers.power / 2, self.chains.with_stride(walkers.stride)

        def run(own: tuple[Array, Array]) -> tuple[Draws, Array]:
            keys, starts = own[0].ravel(), jax.lax.collapse(own[1], 0, 2)
            kept = self._kernel(chains).sample(keys, target, starts, self.length, discard, beta)
            first_replicas = jax.tree.map(lambda array: array[:: chains.replicas], kept)
            return first_replicas, kept.configs[:, -1].reshape(own[1].shape)

        starts = walkers.configs.reshape(-1, chains.replicas, walkers.configs.shape[1])
        keys = jax.random.split(key, starts.shape[:2])
        by_image = self.may_sample_an_image and is_summed_by_image(psi)
        target = local_updates(psi.without_projection() if by_image else psi, chains.widest_move)
        cached = tree_bytes(jax.eval_shape(target.evaluate, starts[0]))
        has_kernel = whole_sweep(target, Moves) or whole_sweep(target, Hops)
        budget = CPU_BUDGET if has_kernel else CPU_SWEEP_BUDGET
        # For a lone chain XLA turns the gathers into nested slices, which JAX 0.10 miscompiles.
        together = max(hardware().rows_that_fit(CACHE_COPIES * cached, budget), 2)
        (configs, log_density, acceptance), ends = shards.map(
            lambda own: map_chunks(run, own, together), (keys, starts)
        )
        configs, log_density = jax.lax.collapse(configs, 0, 2), log_density.ravel()
        followed, mixture_logs, log_mean_ratio = self._followed(beta, log_density)
        logs = log_ratios(log_density, followed)
        if by_image:
            configs, logs = _spread_over_images(key, psi, configs, followed, shards)
        logs += mixture_logs
        weights, log_total = jax.nn.softmax(logs), jax.nn.logsumexp(logs)
        configs = without_nodes(configs, weights) if by_image else configs
        batch = Batch(configs, weights, acceptance, log_total, log_mean_ratio)
        return batch, walkers._replace(configs=ends.reshape(walkers.configs.shape))

    def _kernel(self, chains: Kernel) -> Kernel:
        return chains

    def _followed(self, beta: Array, log_p: Array) -> tuple[Array, Array | float, Array | None]:
        """The power of p = |ψ|² that samples follow with these log weights, and log_mean_ratio."""
        return beta, 0.0, None

    def adapt(self, walkers: Walkers, batch: Batch) -> Walkers:
        """Flatten |ψ|² a little, and further until the chains move, while the weights allow.

        Otherwise a configuration whose amplitude has fallen too far is never seen again, and
        training settles without it. Continuous moves change their length instead.
        """
        acceptance = batch.acceptance.mean()
        walkers = walkers._replace(stride=self.chains.tuned_stride(walkers.stride, acceptance))
        if not self.adapts_power:
            return walkers
        # Each push is positive where it asks for a higher power.
        effective_share = 1 / (len(batch.weights) * (batch.weights**2).sum())
        push_of_acceptance = acceptance / WANTED_ACCEPTANCE - 1
        push_of_weights = 1 - effective_share / USUAL_EFFECTIVE_SHARE
        wish = -1 if self.flattest else jnp.minimum(push_of_acceptance, push_of_weights)
        push = jnp.maximum(wish, 1 - effective_share / LEAST_EFFECTIVE_SHARE)
        change = jnp.exp(POWER_RATE * jnp.minimum(jnp.nan_to_num(push, nan=1), 1))
        return walkers._replace(power=jnp.clip(walkers.power * change, LOWEST_POWER, 2))


def log_ratios(log_p: Array, beta: float | Array) -> Array:
    """Of r = p/pᵝ, which weighs a sample of pᵝ."""
    return jnp.where(beta == 1, 0, (1 - beta) * log_p)


def _spread_over_images(
    key: Array, psi: Wavefunction, configs: Array, beta: Array, shards: Shards
) -> tuple[Array, Array]:
    """Samples for ψ = Σ c_g f(s_g) and their log weights, from samples of |f|^2β alone.

    Each is taken as a random image of a configuration s, so that s follows Σ |f(s_g)|^2β. The
    weights are bounded. A chain then updates one table in place of one for each image, and it
    also visits the zeros of ψ. Where the terms cancel to within rounding, the weight is zero.
    """
    projection = psi.projection
    assert projection is not None
    choice_key = jax.random.fold_in(key, len(configs))
    image = jax.random.randint(choice_key, (len(configs),), 0, len(projection), jnp.int32)
    configs = projection.from_image(image, configs)

    def log_weights(chunk: Array) -> Array:
        terms = psi.log_terms(chunk)
        rounding = jax.nn.logsumexp(terms.real, axis=1) + np.log(NODE * jnp.finfo(terms.dtype).eps)
        terms = terms.astype(jnp.promote_types(terms.dtype, float))
        drawn = jax.nn.logsumexp(2 * beta * terms.real, axis=1)
        log_psi = log_sum_and_shares(terms)[0].real
        return jnp.where(log_psi < rounding, -jnp.inf, 2 * log_psi - drawn)

    return configs, shards.map(lambda own: map_chunks(log_weights, own, psi.chunk_size), configs)


@pytree
class DirectBatches(BatchSampler):
    """Independent samples from the model's own `draw`. The walkers are merely the latest ones."""

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Walkers, discard: int | Array, shards: Shards
    ) -> tuple[Batch, Walkers]:
        count, sites = walkers.configs.shape
        draw = jax.vmap(lambda key: psi.model.source.draw(psi.variables, key, (1, sites))[0])
        configs = shards.map(
            lambda keys: map_chunks(draw, keys, psi.chunk_size), jax.random.split(key, count)
        ).astype(walkers.configs.dtype)
        no_acceptance = jnp.full(count, jnp.nan, jnp.float32)
        batch = Batch(configs, jnp.full(count, 1 / count, float), no_acceptance)
        return batch, walkers._replace(configs=configs)


@pytree
class SummedBatches(BatchSampler):
    """The walkers are all the states of the space, and never move."""

    @property
    def is_exact(self) -> bool:
        return True

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Walkers, discard: int | Array, shards: Shards
    ) -> tuple[Batch, Walkers]:
        weights = jax.nn.softmax(
            2 * shards.map(psi.log_network, walkers.configs).real.astype(float)
        )
        no_acceptance = jnp.full(1, jnp.nan, jnp.float32)
        return Batch(without_nodes(walkers.configs, weights), weights, no_acceptance), walkers

    def statistics(self, values: Array, batch: Batch) -> Statistics:
        return weighted_statistics(values, batch.weights)
