"""Draws of a trained state, and of the exact one nearest to it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.sharding import ONE_DEVICE
from samplers.mcmc.statistics import chain_statistics
from vmc.engine.measurement import frozen_chain_warnings, resolution, series_warnings
from vmc.engine.prepared_stage import Leg, plan_leg
from vmc.engine.stages import Stage
from vmc.engine.step import OBSERVING, measure, tuned
from vmc.engine.trained import Trained
from vmc.exact.diagonalization import is_quick, levels
from vmc.observables.energies import ROUNDING
from vmc.observables.jackknife import BLOCKS, Draw
from vmc.operators.hamiltonian import Hamiltonian
from vmc.optimizers.settings import Gradient
from vmc.sampling.batches import ChainSource
from vmc.sampling.settings import Direct, ExactSum, Metropolis, Sampler
from vmc.support.devices import compiled, replicated
from vmc.symmetry.groups import Group, Sector
from vmc.symmetry.orbits import Orbits, can_tabulate
from vmc.symmetry.quantum_numbers import Symmetry

MOST_CHAINS = 1024
SETTLING_TIMES = 5
MOST_CHECKED_DRAWS = 1024
MOST_EXACT_ENTRIES = 4 * 10**7
MOST_LEVELS = 24
DEGENERATE = 1e-8


class Draws:
    """An endless iterator, from chains of its own."""

    def __init__(self, trained: Trained, seed: int, role: int = 0) -> None:
        old, before = trained.leg, trained.state
        stage = Stage(steps=0, sampler=_in_blocks(old.sampling.settings), optimizer=Gradient())
        variables = jax.device_get(before.psi.variables)
        leg = plan_leg(old.hamiltonian, old.model, variables, stage, 0, 0, old.psi.model_rows)
        self._leg = leg = _flattest(leg).tabulating(trained.sector)
        # Chains that training has brought to equilibrium are a better start than random ones.
        enough = old.sampling.walkers >= BLOCKS
        state = leg.first_state(seed, variables, before.walkers.configs if enough else None)
        key = jax.random.fold_in(jax.random.fold_in(state.key, OBSERVING), role)
        walkers = state.walkers._replace(power=before.walkers.power)
        self._state = replicated(state._replace(key=key, walkers=walkers), leg.plan.mesh)
        self._state = tuned(leg.plan, self._state)
        self.psi = jax.device_get(state.psi)
        if leg.plan.orbits:
            self.psi = _tabulated(jax.device_get(leg.plan.orbits), self.psi)
        self.is_sum, self.size = leg.plan.source.is_exact, leg.sampling.samples
        self._seen: list[tuple[np.ndarray, ...]] = []
        self._count, self._scale = 0, math.nan

    def __iter__(self) -> Iterator[Draw]:
        return self

    def __next__(self) -> Draw:
        leg, discard = self._leg, 0 if self._count else self._leg.sampling.thermalization
        batch, energies, self._state = measure(
            leg.plan, self._state, OBSERVING, self._count, discard
        )
        batch, energies = jax.device_get((batch, energies))
        self._scale = self._scale if self._count else float(batch.log_total)
        self._count += 1
        weights = batch.weights * math.exp(batch.log_total - self._scale)
        draw = Draw(self.psi, np.asarray(batch.configs), np.asarray(weights), energies, self.is_sum)
        if not self.is_sum and len(self._seen) < MOST_CHECKED_DRAWS:
            order = draw.configs.mean(axis=1) ** 2
            self._seen.append((energies.real, order, draw.weights, np.asarray(batch.acceptance)))
        return draw

    def warnings(self) -> list[str]:
        """From the series of the energy and of the squared magnetisation, which is often slower."""
        if self.is_sum:
            return []
        *observed, weights, acceptance = np.array(self._seen, float).transpose(1, 2, 0)
        configs, sweeps = np.asarray(self._state.walkers.configs), self._leg.sampling.thermalization
        found = frozen_chain_warnings(acceptance.mean(axis=1), configs)
        for series in observed:
            statistics = jax.tree.map(float, jax.jit(chain_statistics)(series, weights))
            # These chains are short, which raises R-hat and does no harm once they have settled.
            if SETTLING_TIMES * statistics.autocorrelation_time < min(sweeps, 2 * series.shape[1]):
                statistics = statistics._replace(r_hat=1.0)
            if statistics.error > ROUNDING * abs(statistics.mean):
                shares = weights / weights.sum()
                found = found or series_warnings(statistics, series, shares, "Take more samples.")
        return found


@compiled
def _tabulated(orbits: Orbits, psi: Wavefunction) -> Wavefunction:
    return orbits.tabulated(psi, ONE_DEVICE)


def _flattest(leg: Leg) -> Leg:
    """Sampling the lowest power of |ψ| that the weights allow, unless the run has fixed it.

    In an ordered state, or near convergence, rare configurations carry many an observable.
    """
    source = leg.plan.source
    if not (isinstance(source, ChainSource) and source.power is None):
        return leg
    source = dataclasses.replace(source, flattest=True)
    return dataclasses.replace(leg, plan=dataclasses.replace(leg.plan, source=source))


def _in_blocks(settings: Sampler) -> Sampler:
    """One sample from each chain, and an even number of chains in each block."""
    if isinstance(settings, ExactSum):
        return settings
    samples = min(2 * BLOCKS * math.ceil(settings.samples / (2 * BLOCKS)), MOST_CHAINS)
    if isinstance(settings, Direct):
        return Direct(samples=samples)
    assert isinstance(settings, Metropolis) and settings.chains
    # Few, long chains were chosen for a reason: give each new one as long to settle.
    sweeps = settings.thermalization + settings.samples // settings.chains - 1
    return dataclasses.replace(settings, samples=samples, chains=samples, thermalization=sweeps)


def exact_draw(trained: Trained) -> Draw | None:
    """The eigenstate that the run aimed at. Of a degenerate level, the one nearest to the run's."""
    hamiltonian = trained.leg.hamiltonian
    assert isinstance(hamiltonian, Hamiltonian)
    space = hamiltonian.space
    small = space.dimension * math.comb(space.n_sites, 2) <= MOST_EXACT_ENTRIES
    if not (small and is_quick(hamiltonian) and can_tabulate(space)):
        return None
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
    configs = multiplet[0].configs.astype(space.config_dtype)
    basis, own = np.array([level.amplitudes for level in multiplet]), trained.amplitudes(configs)
    amplitudes = basis[0] if len(basis) == 1 else (basis.conj() @ own) @ basis
    table = jnp.log(amplitudes.astype(complex))
    psi = Orbits.of(space, Sector.everything(Group(space.n_sites, []))).looking_up(table)
    weights = abs(amplitudes) ** 2 / np.vdot(amplitudes, amplitudes).real
    kept = weights > 1e-28
    energies = np.full(kept.sum(), multiplet[0].energy - hamiltonian.constant)
    return Draw(psi, configs[kept], weights[kept], energies, True)
