"""Short runs whose only use is to be compared with each other."""

import numpy as np

from vmc.driving.blocks import Stepper
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.step import State

TRIAL_STEPS = 150


def trial(stage: PreparedStage, state: State, steps: int) -> tuple[State, float]:
    """The state after some steps, and the median energy of their last quarter.

    It is never rolled back: a trial that diverges loses.
    """
    state, stepper, energies = stage.thermalized(state), Stepper(), list[float]()
    while len(energies) < steps:
        state, rows = stepper.next_block(stage, state, most=steps - len(energies))
        energies += [np.inf if row["energy"] is None else row["energy"] for row in rows]
    return state, float(np.median(energies[3 * steps // 4 :]))
