"""The overlap penalty that keeps a state away from lower ones."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int

from ansatz.core.wavefunction import Wavefunction
from ansatz.core.wrappers import FixedSums
from ansatz.derivatives.batched import log_amplitudes
from ansatz.numerics.sharding import Shards
from samplers.support.pytree import pytree, static
from vmc.engine.objective import Objective
from vmc.sampling.batches import Batch

FEWEST_DRAWS = 1024


@pytree
class Penalty:
    """The term strength · |φ⟩⟨φ| / ⟨φ|φ⟩, added to H in the gradient alone.

    pool: samples of |φ|² with equal weights, drawn once. logs: log φ at each.
    sector: of φ, whose network means nothing outside it.
    """

    lower: Wavefunction
    pool: Int[Array, "pool sites"]
    logs: Inexact[Array, " pool"]
    strength: float
    sector: FixedSums = static()

    def local_values(
        self, key: Array, psi: Wavefunction, batch: Batch
    ) -> Inexact[Array, " samples"]:
        """strength · φ(s)/ψ(s) · ⟨ψ/φ⟩, with the mean over a random part of the pool."""
        shards = Shards(jax.device_count())

        def logs(state: Wavefunction, configs: Array) -> Array:
            return shards.map(lambda own: log_amplitudes(state, own), configs).astype(complex)

        draws = max(len(batch.weights), FEWEST_DRAWS)
        chosen = jax.random.randint(key, (draws,), 0, len(self.pool))
        back = logs(psi, self.pool[chosen]) - self.logs[chosen]
        there = logs(self.lower, batch.configs) - logs(psi, batch.configs)
        there = jnp.where(self.sector.hold(batch.configs), there, -jnp.inf)
        shift = back.real.max()
        return self.strength * jnp.exp(there + shift) * jnp.exp(back - shift).mean()


@pytree
class Penalised:
    """The `Objective` of an excited state: another one, plus a penalty for each lower state."""

    objective: Objective
    penalties: tuple[Penalty, ...]

    def local_values(self, key: Array, psi: Wavefunction, batch: Batch, energies: Array) -> Array:
        values = self.objective.local_values(key, psi, batch, energies)
        for penalty in self.penalties:
            values += penalty.local_values(key, psi, batch)
        return values
