"""Where a step's configurations come from: Markov chains, or a sum over every state."""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ansatz.geometry import without_nodes
from ansatz.updates import local_updates
from ansatz.wavefunction import Wavefunction
from samplers.metropolis import Chains
from samplers.moves import CONFIG_DTYPE
from samplers.pytree import pytree, static
from samplers.statistics import Statistics, chain_statistics, weighted_statistics
from vmc.checks import Count, Index, Settings
from vmc.errors import InputError
from vmc.hamiltonian import Hamiltonian
from vmc.move_choice import MoveChoice, choose_moves

MAX_SUMMED_STATES = 2**20
MAX_SAMPLED_SPINS = 2**28
MAX_FINAL_SAMPLES = 2**27


class Batch(NamedTuple):
    """Configurations, chain by chain, and weights that sum to 1."""

    configs: Int[Array, "samples sites"]
    weights: Float[Array, " samples"]
    acceptance: Float[Array, " chains"]


class Source(Protocol):
    """A pytree that draws batches. What it carries from one draw to the next is `walkers`."""

    @property
    def is_exact(self) -> bool: ...

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Array, discard: int | Array
    ) -> tuple[Batch, Array]:
        """A batch from |ψ|² after `discard` extra sweeps, and the walkers to go on from."""

    def statistics(self, values: Array, batch: Batch) -> Statistics:
        """Of one value for each configuration of the batch."""


@pytree
class ChainSource:
    chains: Chains
    length: int = static()

    @property
    def is_exact(self) -> bool:
        return False

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Array, discard: int | Array
    ) -> tuple[Batch, Array]:
        kept, acceptance = self.chains.sample(
            key, local_updates(psi), walkers, self.length, discard
        )
        configs = kept.reshape(-1, kept.shape[-1])
        weights = jnp.full(len(configs), 1 / len(configs), float)
        return Batch(configs, weights, acceptance), kept[:, -1]

    def statistics(self, values: Array, batch: Batch) -> Statistics:
        return chain_statistics(values.reshape(len(batch.acceptance), -1))


@pytree
class SumSource:
    """The walkers are all the states of the space, and never move."""

    @property
    def is_exact(self) -> bool:
        return True

    def draw(
        self, key: Array, psi: Wavefunction, walkers: Array, discard: int | Array
    ) -> tuple[Batch, Array]:
        weights = jax.nn.softmax(2 * psi.log_network(walkers).real.astype(float))
        no_acceptance = jnp.full(1, jnp.nan, jnp.float32)
        return Batch(without_nodes(walkers, weights), weights, no_acceptance), walkers

    def statistics(self, values: Array, batch: Batch) -> Statistics:
        return weighted_statistics(values, batch.weights)


class Sampling(NamedTuple):
    """Sampler settings worked out for one Hamiltonian."""

    settings: "Metropolis | ExactSum"
    source: Source
    walkers: int
    samples: int
    thermalization: int
    final_batches: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metropolis(Settings):
    """Sample |ψ|² with Markov chains.

    samples: per step; a multiple of `chains`.
    chains: by default one for each sample.
    moves: "flip", "exchange" (of antiparallel spins), or "auto" to fit the Hamiltonian.
    sweep_size: proposals between two kept samples; by default the number of sites, made odd.
    thermalization: sweeps discarded before training, and again before the final measurement.
    final_samples: behind the reported energy; by default 256 × `samples`.
    """

    samples: Count = 512
    chains: Count | None = None
    moves: MoveChoice = "auto"
    sweep_size: Count | None = None
    thermalization: Index = 50
    final_samples: Count | None = None

    def resolve(self, hamiltonian: Hamiltonian) -> Sampling:
        chains = self.chains or self.samples
        final_samples = self.final_samples or min(256 * self.samples, MAX_FINAL_SAMPLES)
        if self.samples < 2:
            raise InputError("samples = 1 gives no gradient and no error bar. Use at least 2.")
        if self.samples % chains:
            raise InputError(
                f"samples = {self.samples} is not a multiple of chains = {chains}. "
                f"Use samples = {chains * math.ceil(self.samples / chains)}, or leave chains out."
            )
        if self.samples * hamiltonian.n_sites > MAX_SAMPLED_SPINS:
            raise InputError(
                f"samples = {self.samples} is past the limit of {MAX_SAMPLED_SPINS:,} for samples "
                f"× sites. Use at most {MAX_SAMPLED_SPINS // hamiltonian.n_sites:,}."
            )
        if final_samples > MAX_FINAL_SAMPLES:
            raise InputError(
                f"final_samples = {final_samples} is past the limit. Use at most "
                f"{MAX_FINAL_SAMPLES:,}."
            )
        # With an even count, chains that accept every move would never change parity.
        sweep_size = self.sweep_size or hamiltonian.n_sites | 1
        invert = self.moves == "auto" and not hamiltonian.space.total_sz
        kernel = Chains(choose_moves(hamiltonian, self.moves), sweep_size, invert)
        return Sampling(
            dataclasses.replace(
                self, chains=chains, sweep_size=sweep_size, final_samples=final_samples
            ),
            ChainSource(kernel, self.samples // chains),
            walkers=chains,
            samples=self.samples,
            thermalization=self.thermalization,
            final_batches=math.ceil(final_samples / self.samples),
        )

    def start(self, key: Array, hamiltonian: Hamiltonian) -> Array:
        return hamiltonian.space.random_configs(key, self.chains or self.samples)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExactSum(Settings):
    """Sum over every state with its weight |ψ|²: no noise, for small systems."""

    def resolve(self, hamiltonian: Hamiltonian) -> Sampling:
        space = hamiltonian.space
        limit = min(MAX_SUMMED_STATES, MAX_SAMPLED_SPINS // space.n_sites)
        if space.dimension > limit:
            raise InputError(
                f"kind = 'exact' would sum over {space.dimension_text} states, past the limit of "
                f"{limit:,}. Use kind = 'metropolis', or a smaller lattice."
            )
        size = space.dimension
        return Sampling(self, SumSource(), size, samples=size, thermalization=0, final_batches=1)

    def start(self, key: Array, hamiltonian: Hamiltonian) -> Array:
        return jnp.asarray(hamiltonian.space.all_configs().astype(CONFIG_DTYPE))
