"""An attempt at one step, by either integrator, with what is needed to judge it."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ansatz.core.wavefunction import Wavefunction
from vmc.evolution.schedule import Schedule
from vmc.evolution.stepping.projection import FIRST_DAMPING, Goal, closer, infidelity
from vmc.evolution.stepping.samples import Reweighted, Samples, local_values
from vmc.evolution.stepping.tdvp import STAGE_TIMES, WEIGHTS, tdvp_step
from vmc.evolution.stepping.variational_state import Drawn, VariationalState

# Of the weights, the share that may move before the samples no longer stand for the state.
LARGEST_CHANGE = 1.0
MOST_ITERATIONS, LEAST_GAIN = 12, 0.9
# ‖K³ψ‖ over ‖K²ψ‖²/‖Kψ‖, for the Gaussian spread of energies that a large system has.
GAUSSIAN_FACTOR = math.sqrt(15) / 3


class Attempt(NamedTuple):
    """velocity: of the parameters, at the end.

    The lengths are in the state's own metric, and per unit of time.
    residual: of the motion that the model misses, on samples that it was not fitted to.
    noise: the same as the next fit should expect it.
    error: of the integration.
    weight_change: over the largest allowed, so above 1 if the step is too long for its samples.
    profile: the mean configuration at the end, as the step's own samples have it.
    """

    params: PyTree
    velocity: PyTree
    residual: float
    noise: float
    error: float
    weight_change: float
    profile: np.ndarray


class Step(NamedTuple):
    """What both integrators start from. velocity, noise: of the last `Attempt`.

    number: of a draw that is not used otherwise.
    """

    schedule: Schedule
    model: VariationalState
    drawn: Drawn
    time: float
    velocity: PyTree
    noise: float
    cutoff: float
    number: int


def by_tdvp(step: Step, dt: float) -> Attempt:
    each = [step.schedule.estimator(step.time + dt * share) for share in STAGE_TIMES]
    estimators = jax.tree.map(lambda *arrays: np.stack(arrays), *each)
    noise = step.noise * np.linalg.norm(step.drawn.batch.weights)
    if step.model.stage.step_plan.batches.is_exact:
        noise = 0
    numbers = np.float64(dt), step.velocity, np.float64(noise), np.float64(step.cutoff)
    params, velocity, stages = tdvp_step(
        step.model.geometry, step.drawn.state.psi, step.drawn.samples, estimators, *numbers
    )
    fitted, held_out, error, change, profiles = jax.device_get(stages)
    unseen = max(held_out[0] ** 2 - fitted[0] ** 2, 0)
    residual = math.sqrt(unseen + WEIGHTS @ fitted**2)
    # A fit flatters the residual by the factor by which its noise then raises it.
    expected = math.sqrt(fitted[-1] * math.sqrt(unseen + fitted[-1] ** 2))
    weight_change = change.max() / LARGEST_CHANGE
    return Attempt(params, velocity, residual, expected, error[-1], weight_change, profiles[-1])


def by_projection(step: Step, dt: float) -> Attempt:
    """Crank and Nicolson's rule, (1 + iK dt/2) ψ′ ∝ (1 − iK dt/2) ψ with K = H − ⟨H⟩.

    It is unitary, and its error is dt³ ‖K³ψ‖/12, for which ‖K²ψ‖²/‖Kψ‖ stands.
    """
    geometry, old, samples = step.model.geometry, step.drawn.state.psi, step.drawn.samples
    first, last = (step.schedule.estimator(step.time + x) for x in (0, dt))

    def goal_on(samples: Samples, energy: float | None) -> tuple[Goal, Reweighted]:
        at_old = jax.device_get(local_values(geometry, old, samples, first))
        energy = float(at_old.weights @ at_old.energies.real) if energy is None else energy
        logs = at_old.logs + np.log(1 - 0.5j * dt * (at_old.energies - energy))
        return Goal(logs, last, np.float64(dt / 2), np.float64(energy)), at_old

    goal, before = goal_on(samples, None)
    guess = old.with_params(jax.tree.map(lambda x, v: x + dt * v, old.params, step.velocity))
    psi = min(
        old, guess, key=lambda psi: np.nan_to_num(infidelity(geometry, psi, samples, goal), nan=1)
    )
    psi = _converged(step, psi, goal)

    after = jax.device_get(local_values(geometry, psi, samples, last))
    fresh = step.model.drawn(step.drawn.state._replace(psi=psi), step.number).samples
    missed = infidelity(geometry, psi, fresh, goal_on(fresh, float(goal.energy))[0])
    residual = math.sqrt(missed) / dt
    velocity = jax.tree.map(lambda new, x: (new - x) / dt, psi.params, old.params)
    weight_change = float(abs(after.weights - before.weights).sum() / LARGEST_CHANGE)
    profile = np.asarray(after.weights) @ np.asarray(samples.configs)
    error = dt**2 / 12 * GAUSSIAN_FACTOR * _third_moment(before, after, float(goal.energy), dt)
    return Attempt(psi.params, velocity, residual, residual, error, weight_change, profile)


def _converged(step: Step, psi: Wavefunction, goal: Goal) -> Wavefunction:
    damping = FIRST_DAMPING
    for _ in range(MOST_ITERATIONS):
        psi, before, after, damping = closer(
            step.model.geometry, psi, step.drawn.samples, goal, damping
        )
        if LEAST_GAIN * before < after < before or not before:
            break
    return psi


def _third_moment(before: Reweighted, after: Reweighted, energy: float, dt: float) -> float:
    """‖K²ψ‖²/‖Kψ‖, with K²ψ from the change of Kψ over the step."""
    weights = np.asarray(before.weights)
    moved = np.exp(after.logs - before.logs - weights @ (after.logs - before.logs).real)
    overlap = weights @ moved
    moved = moved / np.sqrt(weights @ abs(moved) ** 2) * np.exp(-1j * np.angle(overlap))
    first, last = before.energies - energy, moved * (after.energies - energy)
    mean = math.sqrt(weights @ (abs(first) ** 2 + abs(last) ** 2) / 2)
    return float(weights @ abs(last - first) ** 2 / dt**2 / mean) if mean else 0.0
