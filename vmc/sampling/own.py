"""A sampler that the user has written."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.sharding import Shards
from samplers.support.pytree import pytree, static
from vmc.sampling.batches import Batch, BatchSampler, Walkers


@runtime_checkable
class Sampler(Protocol):
    """Markov chains of your own, as two pure functions. Each chain gives one sample a step."""

    def init(self, key: Array) -> Array:
        """The first configuration of each chain, of shape (chains, sites)."""

    def step(self, key: Array, psi: Callable[[Array], Array], configs: Array) -> Array:
        """The chains after a sweep that keeps |ψ|² as it is. `psi(configs)` is log ψ."""


@pytree
class OwnBatches(BatchSampler):
    step: Callable[..., Array] = static()

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Walkers, discard: int | Array, shards: Shards
    ) -> tuple[Batch, Walkers]:
        def sweep(index: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            moved = self.step(jax.random.fold_in(key, index), psi, pair[1])
            return pair[1], moved.astype(pair[1].dtype)

        before, configs = jax.lax.fori_loop(0, discard + 1, sweep, (walkers.configs,) * 2)
        has_moved = (configs != before).any(axis=1).astype(jnp.float32)
        batch = Batch(configs, jnp.full(len(configs), 1 / len(configs), float), has_moved)
        return batch, walkers._replace(configs=configs)
