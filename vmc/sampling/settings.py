"""Sampler settings, and the batch sampler that each stands for."""

import dataclasses
import functools
import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array
from pydantic import Field

from ansatz.core.protocols import Drawing
from ansatz.core.wrappers import unwrap
from samplers.mcmc.composite import Tempered
from vmc.operators.protocol import AnyHamiltonian, MarkovChain, MoveChoice
from vmc.sampling.batches import BatchSampler, ChainBatches, DirectBatches, SummedBatches
from vmc.sampling.own import OwnBatches
from vmc.support.checks import NUMBER, Count, Index, Positive, Settings
from vmc.support.errors import InputError
from vmc.support.formatting import count_text
from vmc.support.tables import without_none

Power = Annotated[float, Field(gt=0, le=2), NUMBER, "a number above 0 and at most 2"]

FINAL_BATCHES = 256
# A projected state costs far more to sample, and has a far lower variance.
PROJECTED_FINAL_BATCHES = 48
MAX_SUMMED_STATES = 2**20
MAX_SAMPLED_SPINS = 2**28
MAX_FINAL_SAMPLES = 2**27


class Sampling(NamedTuple):
    """Sampler settings worked out for one Hamiltonian.

    chain: the sweep of each replica, or None if no Markov chain is behind the samples.
    """

    settings: "SamplerSettings | OwnChains"
    batches: BatchSampler
    walkers: int
    samples: int
    thermalization: int
    final_batches: int
    chain: MarkovChain | None = None
    replicas: int = 1

    @property
    def is_drawn(self) -> bool:
        """Whether the model draws its own samples."""
        return isinstance(self.settings, Direct)

    @property
    def proposals_per_sample(self) -> int:
        return self.chain.sweep_size * self.replicas if self.chain else 0


def _final_samples(
    samples: int, requested: int | None, hamiltonian: AnyHamiltonian, model: Any
) -> int:
    """Check both sample counts, and give the final one its default."""
    if samples < 2:
        raise InputError("samples = 1 gives no gradient and no error bar. Use at least 2.")
    if samples * hamiltonian.space.n_sites > MAX_SAMPLED_SPINS:
        raise InputError(
            f"samples = {samples} is past the limit of {MAX_SAMPLED_SPINS:,} for samples × sites. "
            f"Use at most {MAX_SAMPLED_SPINS // hamiltonian.space.n_sites:,}."
        )
    if requested and requested > MAX_FINAL_SAMPLES:
        raise InputError(
            f"final_samples = {requested} is past the limit. Use at most {MAX_FINAL_SAMPLES:,}."
        )
    batches = PROJECTED_FINAL_BATCHES if unwrap(model).projection else FINAL_BATCHES
    return requested or min(batches * samples, MAX_FINAL_SAMPLES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metropolis(Settings):
    """Markov chains, whose weighted samples follow |ψ|².

    samples: the configurations of one step. It must be a multiple of `chains`.
    chains: the number of Markov chains. By default there is one for each sample.
    moves: how a chain proposes. "flip" turns one spin, "exchange" swaps the antiparallel spins of a
        bond, and "far_exchange" swaps any two. A table of shares mixes those. "gaussian" and
        "langevin" move all real coordinates at once. "auto" fits the Hamiltonian.
    replicas: copies of each chain, for parallel tempering. They sample ever lower powers of |ψ|.
    sweep_size: the proposals between two samples. By default it is the number of sites, made odd,
        or 10 for real coordinates.
    step_size: the first length of a move of real coordinates. Training tunes it.
    power: samples are drawn from |ψ|^power and reweighted. A power below 2 visits rare
        configurations more often. "auto" lowers it as far as the weights allow.
    thermalization: the sweeps that are discarded before training, and again before measuring.
    final_samples: the samples behind the reported energy. By default 256 × `samples`, or 48 × for a
        projected state. More are drawn if these cannot support an error bar. A default run may
        take fewer than its default, if they give all the precision that its state deserves.
    """

    samples: Count = 512
    chains: Count | None = None
    moves: MoveChoice = "auto"
    replicas: Annotated[int, Field(ge=1, le=256), NUMBER, "a whole number from 1 to 256"] = 1
    sweep_size: Count | None = None
    step_size: Positive | None = None
    power: Power | Literal["auto"] = "auto"
    thermalization: Index = 50
    final_samples: Count | None = None

    def resolve(self, hamiltonian: AnyHamiltonian, model: Any) -> Sampling:
        chains = self.chains or self.samples
        final_samples = _final_samples(self.samples, self.final_samples, hamiltonian, model)
        if self.samples % chains:
            raise InputError(
                f"samples = {self.samples} is not a multiple of chains = {chains}. "
                f"Use samples = {chains * math.ceil(self.samples / chains)}, or leave chains out."
            )
        chain = hamiltonian.markov_chain(self.moves, self.sweep_size, self.step_size)
        if self.replicas > 1 and not chain.can_temper:
            raise InputError(f"replicas = {self.replicas} is for spins. Remove it.")
        kernel = Tempered(chain.kernel, self.replicas) if self.replicas > 1 else chain.kernel
        power = 2.0 if self.power == "auto" and not chain.can_temper else self.power
        filled = dataclasses.replace(
            self,
            chains=chains,
            sweep_size=chain.sweep_size,
            step_size=chain.step_size,
            power=power,
            final_samples=final_samples,
        )
        return Sampling(
            filled,
            ChainBatches(kernel, None if power == "auto" else power, self.samples // chains),
            walkers=chains,
            samples=self.samples,
            thermalization=self.thermalization,
            final_batches=math.ceil(final_samples / self.samples),
            chain=chain,
            replicas=self.replicas,
        )

    def independent(self, samples: int) -> Self:
        """These settings, with one sample from each of this many chains."""
        # Few, long chains were chosen for a reason: give each new one as long to settle.
        length = self.samples // (self.chains or self.samples)
        sweeps = self.thermalization + length - 1
        return dataclasses.replace(self, samples=samples, chains=samples, thermalization=sweeps)

    def start(self, key: Array, hamiltonian: AnyHamiltonian) -> Array:
        return hamiltonian.space.random_configs(key, (self.chains or self.samples) * self.replicas)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Direct(Settings):
    """Independent samples from a normalised model, for which it is the default.

    samples: the configurations of one step.
    final_samples: the samples behind the reported energy. By default 256 × `samples`.
    """

    samples: Count = 512
    final_samples: Count | None = None

    def resolve(self, hamiltonian: AnyHamiltonian, model: Any) -> Sampling:
        if not draws(model):
            raise InputError(
                "kind = 'direct' needs a model that draws its own samples, such as a flow or "
                "the autoregressive one, with no projection. Use kind = 'metropolis'."
            )
        hamiltonian.space.check_model(unwrap(model).network, drawing=True)
        final_samples = _final_samples(self.samples, self.final_samples, hamiltonian, model)
        return Sampling(
            dataclasses.replace(self, final_samples=final_samples),
            DirectBatches(),
            walkers=self.samples,
            samples=self.samples,
            thermalization=0,
            final_batches=math.ceil(final_samples / self.samples),
        )

    def independent(self, samples: int) -> "Direct":
        return Direct(samples=samples)

    def start(self, key: Array, hamiltonian: AnyHamiltonian) -> Array:
        return hamiltonian.space.random_configs(key, self.samples)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExactSum(Settings):
    """A sum over every configuration with its weight |ψ|². It has no noise, and suits small
    systems.
    """

    def resolve(self, hamiltonian: AnyHamiltonian, model: Any) -> Sampling:
        space = hamiltonian.space
        limit = min(MAX_SUMMED_STATES, MAX_SAMPLED_SPINS // space.n_sites)
        if space.dimension > limit:
            raise InputError(
                f"kind = 'exact' would sum over {count_text(space.dimension)} states, past the "
                f"limit of {limit:,}. Use kind = 'metropolis', or a smaller lattice."
            )
        size = int(space.dimension)
        return Sampling(
            self, SummedBatches(), size, samples=size, thermalization=0, final_batches=1
        )

    def independent(self, samples: int) -> Self:
        return self

    def start(self, key: Array, hamiltonian: AnyHamiltonian) -> Array:
        space = hamiltonian.space
        return jnp.asarray(space.all_configs().astype(space.config_dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleCounts(Settings):
    """`Direct` for a model that draws its own samples, and otherwise `Metropolis`."""

    samples: Count | None = None
    final_samples: Count | None = None

    def chosen(self, hamiltonian: AnyHamiltonian, model: Any) -> Direct | Metropolis:
        is_direct = draws(model) and not hamiltonian.space.is_constrained
        return (Direct if is_direct else Metropolis)(**without_none(vars(self)))

    def resolve(self, hamiltonian: AnyHamiltonian, model: Any) -> Sampling:
        return self.chosen(hamiltonian, model).resolve(hamiltonian, model)


@dataclasses.dataclass(frozen=True)
class OwnChains:
    """The settings that a `Sampler` of the user's stands for."""

    sampler: Any

    def resolve(self, hamiltonian: AnyHamiltonian, model: Any) -> Sampling:
        shape = jax.eval_shape(self.sampler.init, jax.random.key(0)).shape
        if shape[1:] != (hamiltonian.space.n_sites,):
            raise InputError(
                f"Its init gives the shape {shape}. Return (chains, {hamiltonian.space.n_sites})."
            )
        final = _final_samples(shape[0], None, hamiltonian, model) // shape[0]
        # A new function each time, or a sampler that has changed would meet its old program.
        batches = OwnBatches(functools.partial(self.sampler.step))
        return Sampling(self, batches, shape[0], shape[0], Metropolis.thermalization, final)

    def independent(self, samples: int) -> Metropolis:
        """Observables are measured on chains of ours."""
        return Metropolis(samples=samples)

    def start(self, key: Array, hamiltonian: AnyHamiltonian) -> Array:
        configs = self.sampler.init(key)
        hamiltonian.space.check(configs)
        return jnp.asarray(configs, hamiltonian.space.config_dtype)

    def check_sweep(self, hamiltonian: AnyHamiltonian, psi: Any, configs: Array) -> None:
        """Outside its space, a configuration's local energy means nothing."""
        moved = self.sampler.step(jax.random.key(0), psi, configs)
        try:
            if jnp.shape(moved) != configs.shape:
                raise ValueError(f"The shape is {jnp.shape(moved)}, and was {configs.shape}.")
            hamiltonian.space.check(moved)
        except ValueError as error:
            raise InputError(f"The sampler's step leaves {hamiltonian.space}. {error}") from None


SamplerSettings = Metropolis | Direct | ExactSum


def draws(model: Any) -> bool:
    """Whether a model can be sampled directly."""
    network, _, projection = unwrap(model)
    return projection is None and network.offering(Drawing) is not None
