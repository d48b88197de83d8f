"""Kernels made of others: several kinds of move in turn, and parallel tempering."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.mcmc.metropolis import Chains, Draws, Kernel, folded
from samplers.mcmc.targets import Target
from samplers.support.pytree import pytree, static


@pytree
class InTurn(Kernel):
    """Each part's sweep after the other. Each keeps the target stationary, and so do all."""

    parts: tuple[Chains, ...]

    @property
    def proposals(self) -> int:
        return sum(part.sweep_size for part in self.parts)

    @property
    def widest_move(self) -> int:
        return max(part.widest_move for part in self.parts)

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        accepted = jnp.zeros(len(configs), jnp.float32)
        for number, part in enumerate(self.parts):
            configs, log_density, acceptance = part.sweep(
                folded(keys, number), target, configs, beta
            )
            accepted += part.sweep_size * acceptance
        return Draws(configs, log_density, accepted / self.proposals)


@pytree
class Tempered(Kernel):
    """Replica r of R samples p to the power βᵣ = β (1 − r/R).

    After a sweep, neighbours swap with probability min(1, (p(sᵣ₊₁)/p(sᵣ))^(βᵣ − βᵣ₊₁)): first the
    even pairs, then the odd. The swaps count as one more proposal in the acceptance.
    """

    kernel: Kernel
    replicas: int = static()

    @property
    def proposals(self) -> int:
        return self.kernel.proposals + 1

    @property
    def widest_move(self) -> int:
        return self.kernel.widest_move

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        shape, ranks = (len(configs) // self.replicas, self.replicas), np.arange(self.replicas)
        ladder = jnp.asarray(1 - ranks / self.replicas, jnp.float32)
        betas = jnp.broadcast_to(beta, len(configs)).reshape(shape) * ladder
        swept = self.kernel.sweep(folded(keys, 0), target, configs, betas.ravel())
        rows, log_p = swept.configs.reshape(*shape, -1), swept.log_density.reshape(shape)
        uniform = jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32))(folded(keys, 1))
        uniform = uniform.reshape(shape)
        for parity in (0, 1):
            partner = np.clip(((ranks + parity) ^ 1) - parity, 0, ranks[-1]).astype(np.int32)
            gain = (betas - betas[:, partner]) * (log_p[:, partner] - log_p)
            swap = jnp.log1p(-uniform[:, np.minimum(ranks, partner).astype(np.int32)]) < gain
            rows = jnp.where(swap[..., None], rows[:, partner], rows)
            log_p = jnp.where(swap, log_p[:, partner], log_p)
        rows = rows.reshape(configs.shape)
        accepted = self.kernel.proposals * swept.acceptance + (rows != swept.configs).any(axis=-1)
        return Draws(rows, log_p.ravel(), accepted / self.proposals)
