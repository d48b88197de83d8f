"""Telling from the log and the exact energy that a small system has settled on the wrong state.

That is another level, or a state that has lost the configurations whose signs it had wrong. No
gradient leads out of either, so the run starts again.
"""

import numpy as np

from vmc.engine.result import CONVERGED_BELOW
from vmc.training.divergence import WINDOW, Rollback
from vmc.training.plan import RunPlan
from vmc.training.state import RunState

# About half of the starts fall into a trap where there is one, so six leave a chance of 2%.
MOST_RESTARTS = 5
# The lowest level has a weight of at most Var(H) / (E − E₀)² in a state.
LEAST_WEIGHT = 0.25
# Of the excess, within a third of a window. A state that is still far off has a small weight too.
LARGEST_FALL = 0.05
# Far from the seeds that users give.
SEED_STRIDE = 2**31


def is_trapped(plan: RunPlan, run: RunState) -> bool:
    """Whether the last window of steps shows it, in a run that may yet start again."""
    is_ours = plan.family.may_restart and plan.request.params is None
    is_in_time = run.stage_index == 0 and WINDOW <= run.steps_done <= plan.stages[0].settings.steps
    if not (is_ours and is_in_time) or plan.lower or run.restarts == MOST_RESTARTS:
        return False
    rows = [(row["energy"], row["variance"]) for row in run.history[-WINDOW:]]
    energy, variance = np.median(np.array(rows, float), axis=0)
    hamiltonian = plan.hamiltonian
    if not (exact := plan.exact_state(0)):
        return False
    excess = energy - exact.energy
    is_high = excess > CONVERGED_BELOW * hamiltonian.scale_of(exact.energy - hamiltonian.constant)
    _, earlier, latest = map(np.median, np.array_split(np.array(rows, float)[:, 0], 3))
    has_settled = earlier - latest < LARGEST_FALL * excess
    return bool(is_high and has_settled and variance < LEAST_WEIGHT * excess**2)


def restarted(plan: RunPlan, run: RunState) -> RunState:
    """The run before its first step, with other random parameters."""
    state = run.stage.first_state(plan.request.seed + SEED_STRIDE * (run.restarts + 1), None)
    reason = f"The state had settled above the exact energy by step {run.steps_done}."
    restart = Rollback(0, f"{reason} It starts again from other parameters.", is_restart=True)
    rollbacks = (*run.rollbacks, restart)
    return run._replace(state=state, anchors=(state, state), history=[], rollbacks=rollbacks)
