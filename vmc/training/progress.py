"""What a run's log and its modelled cost say of how it is getting on."""

import math
from typing import NamedTuple

import numpy as np

from vmc.engine.blocks import LogRow
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian, depth
from vmc.training.plan import RunPlan

# Successive steps share their chains and nearly their parameters, so this many count as one.
CORRELATED_STEPS = 3
# The excess as a share of the energy is about this times the V-score.
EXCESS_PER_V_SCORE = 0.2


class Level(NamedTuple):
    """The mean energy of some steps, its error, and their median variance of H."""

    energy: float
    error: float
    variance: float


def level_of(rows: list[LogRow]) -> Level:
    known = [(row["energy"], row["variance"]) for row in rows if not row["skipped"]]
    energies, variances = np.array(known, float).reshape(-1, 2).T
    if len(energies) < 3 or not np.isfinite(energies).all():
        return Level(math.inf, 0.0, math.inf)
    # From the differences of successive steps, in which a steady fall is no noise.
    error = (np.diff(energies).var() / 2 * CORRELATED_STEPS / len(energies)) ** 0.5
    return Level(float(energies.mean()), float(error), float(np.median(variances)))


def energy_at_stake(hamiltonian: AnyHamiltonian, energy: float) -> float:
    """Huge diagonal terms, as of a blockade, add nothing to it."""
    on_sites, whole = on_lattice(hamiltonian), depth(hamiltonian, energy)
    return min(whole, on_sites.off_diagonal_norm or whole) if on_sites else whole


def rough_excess(hamiltonian: AnyHamiltonian, level: Level) -> float:
    """E − E₀, as far as the variance tells."""
    scale = energy_at_stake(hamiltonian, level.energy)
    return EXCESS_PER_V_SCORE * hamiltonian.n_sites * level.variance / scale if scale else math.nan


def stage_seconds(plan: RunPlan, index: int, steps: float | None = None, factor: int = 1) -> float:
    """Of one core, for this many steps or for all. NaN for a model that has not been timed.

    factor: on the samples.
    """
    stage = plan.stages[index]
    if not (cost := stage.family.cost(plan.hamiltonian)):
        return math.nan
    prepared = stage.prepared
    samples, images = factor * prepared.sampling.samples, len(prepared.psi.projection or [None])
    if prepared.tabulating(stage.sector).step_plan.orbits:  # No state is evaluated twice.
        images = 1
    steps = prepared.end - prepared.start if steps is None else steps
    return steps * samples * cost.per_sample(images, samples)
