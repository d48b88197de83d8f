"""Fitting a model to a target state, on fresh samples at every step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vmc.engine.step import State
from vmc.evolution.stepping.projection import FIRST_DAMPING, Goal, closer, infidelity
from vmc.evolution.stepping.variational_state import VariationalState
from vmc.support import activity

USUAL_STEPS = 300
# It ends once this many steps have not lowered the infidelity by a tenth.
PATIENCE, LEAST_GAIN = 30, 0.9
CHECKING_DRAWS = 8

Logs = Callable[[Any], np.ndarray]


class Fit(NamedTuple):
    """history: the infidelity before each step, on samples that no step had seen."""

    state: State
    history: list[float]


def fitted(
    model: VariationalState, state: State, target: Logs, steps: int, tolerance: float
) -> Fit:
    """target: gives log φ. The state is the one with the lowest infidelity."""
    damping, history, lowest, gained_at = FIRST_DAMPING, list[float](), math.inf, 0
    best = state = model.settled(state)
    for number in range(steps):
        activity.doing(f"fitting the model, at step {number} and an infidelity of {lowest:.1e}")
        state, _, _, samples = model.drawn(state, number)
        goal = Goal(target(samples.configs))  # type: ignore[arg-type]
        psi, before, _, damping = closer(model.geometry, state.psi, samples, goal, damping)
        history.append(before)
        # Far from the target it is near 1 whatever is gained, so there the latest is the best.
        if not before > min(lowest, 0.5) or lowest > 0.5:
            gained_at = number if not before > LEAST_GAIN * lowest or before > 0.5 else gained_at
            best, lowest = state, before if math.isfinite(before) else lowest
        if before < tolerance or number - gained_at >= PATIENCE:
            break
        state = state._replace(psi=psi)
    return Fit(best, history)


def sampled_infidelity(model: VariationalState, state: State, target: Logs) -> tuple[float, float]:
    """And its error, from samples of the model alone. They miss any part of φ that it lacks."""
    values = []
    for number in range(CHECKING_DRAWS):
        state, _, _, samples = model.drawn(state, 2**27 + number)
        goal = Goal(target(samples.configs))  # type: ignore[arg-type]
        values.append(float(infidelity(model.geometry, state.psi, samples, goal)))
    return mean_and_error(np.nan_to_num(values, nan=1).tolist())


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / math.sqrt(len(values)))
