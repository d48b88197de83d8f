"""A model made ready to be sampled and moved, with no optimiser."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from samplers.mcmc.metropolis import Chains
from vmc.engine.model_checks import traced_psi
from vmc.engine.prepared_stage import PreparedStage, prepare_stage
from vmc.engine.stages import Stage
from vmc.engine.step import State, Stream, adapted, draw_batch
from vmc.evolution.stepping.samples import Geometry, Samples, kept_samples
from vmc.observables.jackknife import BLOCKS
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.protocol import LocalEstimator
from vmc.optimizers.settings import Gradient
from vmc.sampling.batches import Batch
from vmc.sampling.mixture import mixable
from vmc.sampling.settings import Direct, Metropolis, SampleCounts, SamplerSettings
from vmc.support.devices import replicated
from vmc.support.errors import InputError
from vmc.symmetry.groups import Sector
from vmc.symmetry.orbits import can_tabulate

SAMPLES_PER_PARAMETER, FEWEST_SAMPLES, MOST_SAMPLES = 12, 2048, 2**16
# Samples cost little where chains read a table, and those of one orbit are merged.
MERGED_SAMPLES, MOST_MERGED_ORBITS = 2**13, 2**14
CHAIN_LENGTH, FEWEST_CHAINS = 4, 256
# Sweeps by which the chains catch up with a step.
CATCHING_UP = 2
TUNING_DRAWS, MOST_REDRAWS = 12, 8
LEAST_EFFECTIVE_SHARE, RAISING = 0.25, 1.4


class Drawn(NamedTuple):
    """state: with its chains moved on."""

    state: State
    batch: Batch
    energies: jax.Array
    samples: Samples


class VariationalState(NamedTuple):
    """A model with its sampler. The parameters and the chains come in a `State`."""

    stage: PreparedStage
    geometry: Geometry

    @classmethod
    def of(
        cls,
        hamiltonian: LatticeHamiltonian,
        model: Any,
        params: PyTree | None,
        sector: Sector,
        sampler: SamplerSettings | SampleCounts | None,
        chunk_size: int | None,
    ) -> "VariationalState":
        if sampler is None:
            leaves = jax.tree.leaves(traced_psi(hamiltonian, model, params, chunk_size).params)
            wanted = samples_for(sum(leaf.size for leaf in leaves))
            orbits = hamiltonian.space.dimension / len(sector.members)
            if can_tabulate(hamiltonian.space) and orbits < MOST_MERGED_ORBITS:
                wanted = max(wanted, round(1.5 * orbits), MERGED_SAMPLES)
            sampler = SampleCounts(samples=wanted)
        if isinstance(sampler, SampleCounts):
            sampler = SampleCounts(samples=sampler.samples).chosen(hamiltonian, model)
        settings = Stage(steps=0, sampler=_in_blocks(sampler), optimizer=Gradient())
        stage = prepare_stage(hamiltonian, model, params, settings, chunk_size=chunk_size)
        stage = stage.with_step(batches=mixable(stage.step_plan.batches)).tabulating(sector)
        return cls(stage, Geometry.of(stage))

    def with_estimator(self, estimator: LocalEstimator) -> "VariationalState":
        return self._replace(stage=self.stage.with_step(estimator=estimator))

    def without_reversal(self) -> "VariationalState":
        """With chains that never jump from s to −s.

        Far from a state's own samples a model is unchecked, and may hold a peak that is not real.
        """

        def local(node: Any) -> Any:
            return dataclasses.replace(node, invert=False) if isinstance(node, Chains) else node

        batches = self.stage.step_plan.batches
        batches = jax.tree.map(local, batches, is_leaf=lambda node: isinstance(node, Chains))
        return self._replace(stage=self.stage.with_step(batches=batches))

    def settled(self, state: State) -> State:
        """With its chains in equilibrium, at a power of |ψ| that suits the state."""
        plan = self.stage.step_plan
        key = jax.random.fold_in(state.key, Stream.TUNING)
        tuning = self.stage.thermalized(state)._replace(key=replicated(key, plan.mesh))
        tuning = adapted(plan, tuning, Stream.EVOLVING, TUNING_DRAWS, CATCHING_UP)
        return state._replace(walkers=tuning.walkers)

    def drawn(self, state: State, number: int) -> Drawn:
        """A blurred batch. Each number has random numbers of its own."""
        state, batch, energies = self.retuned(state, number)
        return Drawn(state, batch, energies, kept_samples(self.geometry, state.psi, batch))

    def retuned(self, state: State, number: int) -> tuple[State, Batch, jax.Array]:
        """Draw until the weights are even enough. One step can spoil the power for them."""
        plan = self.stage.step_plan
        for attempt in range(MOST_REDRAWS):
            index = (number * MOST_REDRAWS + attempt) % 2**31
            batch, energies, state = draw_batch(plan, state, Stream.EVOLVING, index, CATCHING_UP)
            weights, power = jax.device_get((batch.weights, state.walkers.power))
            is_even = effective_samples(weights) > LEAST_EFFECTIVE_SHARE * len(weights)
            if is_even or not plan.batches.adapts_power:
                break
            raised = replicated(np.float64(min(RAISING * power, (power + 2) / 2)), plan.mesh)
            state = state._replace(walkers=state.walkers._replace(power=raised))
        return state, batch, energies


def samples_for(parameters: int) -> int:
    return min(max(SAMPLES_PER_PARAMETER * parameters, FEWEST_SAMPLES), MOST_SAMPLES)


def effective_samples(weights: np.ndarray) -> float:
    return weights.sum() ** 2 / (weights**2).sum()


def _in_blocks(sampler: SamplerSettings) -> SamplerSettings:
    """With whole chains in each block of the jackknife, so that one program also measures."""
    if isinstance(sampler, Direct):
        return Direct(samples=_rounded_up(sampler.samples, 2 * BLOCKS))
    if not isinstance(sampler, Metropolis):
        return sampler
    if sampler.chains is None:
        length = min(max(sampler.samples // FEWEST_CHAINS, 1), CHAIN_LENGTH)
        chains = _rounded_up(sampler.samples / length, 2 * BLOCKS)
        return dataclasses.replace(sampler, samples=length * chains, chains=chains)
    if sampler.chains % (2 * BLOCKS):
        raise InputError(
            f"[sampler] chains = {sampler.chains} does not divide into the blocks of the error "
            f"bars. Use a multiple of {2 * BLOCKS}, or leave it out."
        )
    return sampler


def _rounded_up(count: float, unit: int) -> int:
    return unit * math.ceil(count / unit)
