"""Which pair state a run takes: its boundaries, and whether it has magnetic order."""

import dataclasses
from typing import cast

from vmc.operators.hamiltonian import Hamiltonian
from vmc.presets.families import twists, with_order
from vmc.strategy.pair_starts import best_fluxes, best_order
from vmc.support.tables import Table, spelling_in
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run

# Of the energy. A smaller gain is one that a determinant finds by itself, at far less cost.
CLEAR_GAIN = 0.01


def with_best_pair_state(plan: RunPlan) -> RunPlan:
    """The plan for the pair state with the lowest start, as far as the user has left that open."""
    asked, keys = plan.request, plan.model_table
    if not (asked.starts_afresh and keys.get("start") == "search"):
        return plan
    given = dict(asked.model or {})
    if spelling_in(given, "antiperiodic") in given:
        return plan
    hamiltonian, seed = cast(Hamiltonian, plan.hamiltonian), asked.seed
    own: Table = {key: keys[key] for key in ("kind", "cell", "dtype") if key in keys}
    table = min(twists(hamiltonian, own), key=lambda x: best_fluxes(hamiltonian, x, seed).energy)
    reason = "its fluxes and boundaries are those of the lowest start"
    if given:
        table = given | {"antiperiodic": table["antiperiodic"]}
    elif pfaffian := with_order(hamiltonian, table):
        energy = best_fluxes(hamiltonian, table, seed).energy
        ordered = best_order(hamiltonian, pfaffian, seed)
        if ordered and (gain := (energy - ordered.energy) / abs(energy)) > CLEAR_GAIN:
            table, reason = pfaffian, f"{reason}, which magnetic order lowers by {gain:.1%}"
    reasons = (*plan.reasons, reason) if plan.reasons else ()
    request = dataclasses.replace(asked, model=table, reasons=reasons)
    return dataclasses.replace(plan_run(request), sz_survey=plan.sz_survey)
