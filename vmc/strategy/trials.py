"""Short runs whose only use is to be compared with each other."""

import numpy as np

from vmc.engine.prepared_stage import Leg
from vmc.engine.step import MAX_BLOCK, THERMALIZING, Record, State, advance, measure

TRIAL_STEPS = 150


def trial(leg: Leg, state: State, steps: int) -> tuple[State, float]:
    """The state after some steps, and the median energy of their last quarter."""
    state, energies = measure(leg.plan, state, THERMALIZING, 0, leg.sampling.thermalization)[2], []
    for done in range(0, steps, MAX_BLOCK):
        count = min(MAX_BLOCK, steps - done)
        state, records = advance(leg.plan, state, count)
        energies += Record(*np.asarray(records)[:count].T).energy.tolist()
    energy = np.median(np.nan_to_num(energies[3 * steps // 4 :], nan=np.inf))
    return state, float(energy) + leg.hamiltonian.constant
