"""Draws of a trained state, and of the exact one nearest to it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.sharding import ONE_DEVICE
from samplers.mcmc.statistics import chain_statistics
from vmc.engine.measurement import resolution
from vmc.engine.prepared_stage import prepare_stage
from vmc.engine.sampling_warnings import frozen_chain_warnings, series_flaws
from vmc.engine.stages import Stage
from vmc.engine.step import State, StepPlan, Stream, draw_batch, tuned
from vmc.engine.trained import Trained
from vmc.exact.diagonalization import ExactState, is_quick, levels
from vmc.exact.sector_theorems import DEGENERATE
from vmc.observables.energies import ROUNDING
from vmc.observables.jackknife import BLOCKS, Draw
from vmc.optimizers.settings import Gradient
from vmc.sampling.batches import Batch
from vmc.sampling.mixture import MixedBatches, mixable
from vmc.spaces.spins import SpinSpace
from vmc.support.devices import compiled, replicated
from vmc.symmetry.orbits import Orbits, can_tabulate
from vmc.symmetry.quantum_numbers import Symmetry

MOST_CHAINS = 1024
SETTLING_TIMES = 5
# Sweeps by which chains catch up with the last change of their power.
CATCHING_UP = 4
MOST_CHECKED_DRAWS = 1024
MOST_EXACT_ENTRIES = 4 * 10**7
MOST_LEVELS = 24


class DrawSource(Protocol):
    """size: the samples of each draw."""

    size: int

    def __next__(self) -> Draw: ...


class BatchSeries:
    """Batches at frozen parameters, with weights on the scale of the first.

    settling: the sweeps that are discarded before that. Chains that can make a mixture do so.
    """

    def __init__(self, plan: StepPlan, state: State, settling: int) -> None:
        self.state, self.count = state, 0
        self._plan, self._settling, self._scale = plan, settling, math.nan
        if isinstance(plan.batches, MixedBatches):
            batch, _, self.state = draw_batch(plan, state, Stream.THERMALIZING, 0, CATCHING_UP)
            mixing = replicated(plan.batches.mixing(batch), plan.mesh)
            self._plan = dataclasses.replace(plan, batches=mixing)

    def next(self) -> tuple[Batch, np.ndarray]:
        """A batch on the host, and its local energies."""
        discard = 0 if self.count else self._settling
        *found, self.state = draw_batch(
            self._plan, self.state, Stream.OBSERVING, self.count, discard
        )
        batch, energies = jax.device_get(found)
        self._scale = self._scale if self.count else float(batch.log_total)
        self.count += 1
        weights = batch.weights * math.exp(batch.log_total - self._scale)
        return batch._replace(weights=weights), energies


class Draws(Iterator[Draw]):
    """An endless iterator over draws of a trained state, from chains of its own.

    joined: the samples to put in one draw, if the chains give fewer at a time.
    mixed: whether |ψ|² itself is mixed into what is sampled. Whatever grows with |ψ|, as an order
        parameter does, needs that. The moments of H alone do not.
    """

    def __init__(
        self, trained: Trained, seed: int, role: int = 0, joined: int = 0, mixed: bool = True
    ) -> None:
        old, before = trained.stage, trained.state
        sampler = old.sampling.settings.independent(_chain_count(old.sampling.samples))
        variables = jax.device_get(before.psi.variables)
        stage = prepare_stage(
            old.hamiltonian,
            old.model,
            variables,
            Stage(steps=0, sampler=sampler, optimizer=Gradient()),
            chunk_size=old.psi.model_rows,
        )
        # In an ordered state, or near convergence, rare configurations carry many an observable.
        batches = stage.step_plan.batches.flattened()
        stage = stage.with_step(batches=mixable(batches) if mixed else batches)
        self._stage = stage = stage.tabulating(trained.sector)
        # Chains that training has brought to equilibrium are a better start than random ones.
        enough = old.sampling.walkers >= BLOCKS
        state = stage.first_state(seed, variables, before.walkers.configs if enough else None)
        key = jax.random.fold_in(jax.random.fold_in(state.key, Stream.OBSERVING), role)
        walkers = state.walkers._replace(power=before.walkers.power)
        first = replicated(state._replace(key=key, walkers=walkers), stage.step_plan.mesh)
        if mixed and not enough:  # The mixture's shares come from the first samples.
            first = stage.thermalized(first)
        first = tuned(stage.step_plan, first)
        self._series = BatchSeries(stage.step_plan, first, stage.sampling.thermalization)
        self.psi = jax.device_get(state.psi)
        if stage.step_plan.orbits:
            self.psi = tabulated(jax.device_get(stage.step_plan.orbits), self.psi)
        self.is_sum = stage.step_plan.batches.is_exact
        self._batches = 1 if self.is_sum else max(joined // stage.sampling.samples, 1)
        self.size = self._batches * stage.sampling.samples
        self._seen: list[tuple[np.ndarray, ...]] = []
        self._seed = seed

    def __next__(self) -> Draw:
        number = self._series.count // self._batches
        batches = [self._batch() for _ in range(self._batches)]
        configs, weights, energies = (
            np.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])
            for parts in zip(*batches, strict=True)
        )
        return Draw(self.psi, configs, weights, energies, self.is_sum, self._seed, number)

    def _batch(self) -> tuple[np.ndarray, ...]:
        batch, energies = self._series.next()
        weights = np.asarray(batch.weights)
        if not self.is_sum and len(self._seen) < MOST_CHECKED_DRAWS:
            # From before the blur, whose noise would hide a part of the autocorrelation.
            walkers = np.asarray(self._series.state.walkers.configs)
            order = walkers[:: self._stage.sampling.replicas].mean(axis=1) ** 2
            self._seen.append((energies.real, order, weights, np.asarray(batch.acceptance)))
        return np.asarray(batch.configs), weights, energies

    def warnings(self) -> list[str]:
        """From the series of the energy and of the squared magnetisation, which is often slower."""
        if self.is_sum:
            return []
        energies, order, energy_weights, acceptance = np.array(self._seen, float).transpose(1, 2, 0)
        configs = np.asarray(self._series.state.walkers.configs)
        sweeps = self._stage.sampling.thermalization
        found = frozen_chain_warnings(acceptance.mean(axis=1), configs)
        for series, weights in [(energies, energy_weights), (order, np.ones_like(order))]:
            statistics = jax.tree.map(float, jax.jit(chain_statistics)(series, weights))
            # These chains are short, which raises R-hat and does no harm once they have settled.
            if SETTLING_TIMES * statistics.autocorrelation_time < min(sweeps, 2 * series.shape[1]):
                statistics = statistics._replace(r_hat=1.0)
            if statistics.error > ROUNDING * abs(statistics.mean):
                shares = weights / weights.sum()
                flaws = series_flaws(statistics, series, shares).values()
                found = found or [f"{flaw} Take more samples." for flaw in flaws]
        return found


@compiled
def tabulated(orbits: Orbits, psi: Wavefunction) -> Wavefunction:
    return orbits.tabulated(psi, ONE_DEVICE)


def _chain_count(samples: int) -> int:
    """About a step's samples, with an even number of chains in each block."""
    return min(2 * BLOCKS * math.ceil(samples / (2 * BLOCKS)), MOST_CHAINS)


def exact_draw(trained: Trained) -> Draw | None:
    """That of `exact_state`, if it takes only seconds."""
    hamiltonian = trained.spin_hamiltonian
    space = hamiltonian.space
    small = space.dimension * math.comb(space.n_sites, 2) <= MOST_EXACT_ENTRIES
    is_in_reach = small and is_quick(hamiltonian) and can_tabulate(space)
    if not (is_in_reach and (state := exact_state(trained))):
        return None
    energies = np.full(len(state.configs), state.energy - hamiltonian.constant)
    return summed_draw(space, state.configs.astype(space.config_dtype), state.amplitudes, energies)


def exact_state(trained: Trained) -> ExactState | None:
    """The eigenstate that the run aimed at. Of a degenerate level, the one nearest to the run's."""
    hamiltonian = trained.spin_hamiltonian
    if trained.is_excited and trained.exact_energy is None:
        return None
    energy, multiplet = trained.exact_energy, []
    for level in itertools.islice(levels(hamiltonian, Symmetry.of(trained.sector)), MOST_LEVELS):
        energy = level.energy if energy is None else energy
        if abs(level.energy - energy) <= DEGENERATE * hamiltonian.energy_scale + resolution(energy):
            multiplet.append(level)
        elif level.energy > energy:
            break
    if not multiplet or len(multiplet) == MOST_LEVELS:
        return None
    if len(multiplet) == 1:
        return multiplet[0]
    basis = np.array([level.amplitudes for level in multiplet])
    amplitudes = (basis.conj() @ trained.amplitudes(multiplet[0].configs)) @ basis
    return multiplet[0]._replace(amplitudes=amplitudes / np.linalg.norm(amplitudes))


def summed_draw(
    space: SpinSpace, configs: np.ndarray, amplitudes: np.ndarray, energies: np.ndarray
) -> Draw:
    """The draw of a vector over all of the space's configurations."""
    weights = abs(amplitudes) ** 2 / np.vdot(amplitudes, amplitudes).real
    kept = weights > 1e-28
    psi = looked_up(space, amplitudes)
    return Draw(psi, configs[kept], weights[kept], energies[kept], is_sum=True)


def looked_up(space: SpinSpace, amplitudes: np.ndarray) -> Wavefunction:
    return Orbits.of_each(space).looking_up(jnp.log(amplitudes.astype(complex)))
