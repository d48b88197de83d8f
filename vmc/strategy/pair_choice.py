"""Which pair state a default run takes: its boundaries, and whether it has magnetic order."""

import dataclasses
from typing import cast

from vmc.operators.hamiltonian import Hamiltonian
from vmc.presets.families import twists, with_order
from vmc.strategy.pair_starts import best_fluxes, best_order
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run

# Of the energy. A smaller gain is one that a determinant finds by itself, at far less cost.
CLEAR_GAIN = 0.01


def with_best_pair_state(plan: RunPlan) -> RunPlan:
    """The plan for the pair state with the lowest start, if the family was ours to choose."""
    is_left_open = plan.request.model is None and plan.request.starts_afresh
    if not is_left_open or plan.model_table.get("kind") != "pairs":
        return plan
    hamiltonian, seed = cast(Hamiltonian, plan.hamiltonian), plan.request.seed
    table = min(twists(hamiltonian), key=lambda each: best_fluxes(hamiltonian, each, seed).energy)
    energy = best_fluxes(hamiltonian, table, seed).energy
    reason = "its fluxes and boundaries are those of the lowest start"
    pfaffian = with_order(hamiltonian, table)
    ordered = pfaffian and best_order(hamiltonian, pfaffian, seed)
    if pfaffian and ordered and (gain := (energy - ordered.energy) / abs(energy)) > CLEAR_GAIN:
        table, reason = pfaffian, f"{reason}, which magnetic order lowers by {gain:.1%}"
    request = dataclasses.replace(plan.request, model=table, reasons=(*plan.reasons, reason))
    return dataclasses.replace(plan_run(request), sz_survey=plan.sz_survey)
