"""A small space's amplitudes as a table, where chains would keep recomputing the same ones.

The samples and the step stay the same. ψ is evaluated once on each orbit of its symmetries.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ansatz.core.model import Model
from ansatz.core.updates import has_fast_updates
from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes, without_nodes
from ansatz.numerics.sharding import Shards
from samplers.mcmc.moves import CONFIG_DTYPE, level_index
from samplers.support.hardware import LARGEST_CHUNK
from samplers.support.pytree import pytree, static
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.basis import Basis
from vmc.symmetry.groups import Group, Sector

MAX_CODES = 2**22
# How many fast updates cost as much as evaluating the network once.
UPDATES_PER_EVALUATION = 4


@pytree
class Orbits:
    """configs: one of each orbit. By a configuration's code: the `numbers` of its orbit, one past
    the last where symmetry makes ψ vanish, and the `phases` by which its ψ differs.
    """

    configs: Int[Array, "orbits sites"]
    numbers: Int[Array, " codes"]
    phases: Float[Array, " codes"]
    levels: int = static()

    @classmethod
    def of(cls, space: SpinSpace, sector: Sector) -> "Orbits":
        basis = Basis(space)
        firsts, states = basis.orbits(sector)
        entries = states.tocoo()
        numbers = np.full(space.levels**space.n_sites, len(firsts), np.int32)
        phases = np.zeros(len(numbers))
        numbers[basis.codes[entries.row]] = entries.col
        phases[basis.codes[entries.row]] = np.angle(entries.data)
        return cls(basis.configs[firsts].astype(CONFIG_DTYPE), numbers, phases, space.levels)  # type: ignore[arg-type]

    @classmethod
    def of_each(cls, space: SpinSpace) -> "Orbits":
        """With no symmetry, so that `configs` holds the whole space in order."""
        return cls.of(space, Sector.everything(Group(space.n_sites, [])))

    def _codes(self, configs: Array) -> Array:
        place_values = self.levels ** np.arange(configs.shape[-1], dtype=np.int32)[::-1]
        return (level_index(configs, self.levels) * place_values).sum(axis=-1)

    def tabulated(self, psi: Wavefunction, shards: Shards) -> Wavefunction:
        """The same function, sign rule and projection included, as a lookup."""
        return self.looking_up(shards.map(lambda own: log_amplitudes(psi, own), self.configs))

    def looking_up(self, logs: Array) -> Wavefunction:
        """The wavefunction with this log ψ at `configs`."""
        table = jnp.append(logs, -jnp.inf)
        nothing = jax.tree.map(lambda _: None, (self, table))
        return Wavefunction((self, table), nothing, Model(_look_up), None, None, LARGEST_CHUNK)

    def merged(self, configs: Array, weights: Array, residuals: Array) -> tuple[Array, ...]:
        """Samples of one orbit as one, with their total weight and mean residual, if fewer."""
        count = len(self.configs)
        if count >= len(configs):
            return configs, weights, residuals
        numbers = self.numbers[self._codes(configs)]
        totals = jax.ops.segment_sum(weights, numbers, count)
        sums = jax.ops.segment_sum(weights * residuals, numbers, count)
        return without_nodes(self.configs, totals), totals, sums / jnp.where(totals > 0, totals, 1)


def _look_up(variables: PyTree, configs: Array) -> Array:
    orbits, table = variables
    codes = orbits._codes(configs)
    log_psi = table[orbits.numbers[codes]]
    return jax.lax.complex(log_psi.real.astype(float), log_psi.imag + orbits.phases[codes])


def can_tabulate(space: SpinSpace) -> bool:
    return space.levels**space.n_sites <= MAX_CODES


def pays(space: SpinSpace, sector: Sector, psi: Wavefunction, evaluations: int) -> bool:
    """Whether a table takes less work than the `evaluations` of ψ that a step would make."""
    cost = space.dimension * (UPDATES_PER_EVALUATION if has_fast_updates(psi) else 1)
    return can_tabulate(space) and cost < evaluations * len(sector.members)
