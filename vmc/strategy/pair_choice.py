"""Which pair state a run takes: its cell and boundaries, and whether it has magnetic order."""

import dataclasses
import operator
from typing import cast

from vmc.operators.hamiltonian import Hamiltonian
from vmc.presets.cells import pair_cells
from vmc.presets.families import twists, with_order
from vmc.strategy.pair_starts import best_fluxes, best_order
from vmc.support.tables import Table, spelling_in
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run

# Of the energy. A smaller gain is one that the simpler state finds by itself, at far less cost.
CLEAR_GAIN = 0.01
# Up to this size a run draws tens of samples for each entry of F, enough to train them all.
MOST_SITES_UNSHARED = 64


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

    def best_twist(keys: Table) -> tuple[float, Table]:
        tried = ((best_fluxes(hamiltonian, x, seed).energy, x) for x in twists(hamiltonian, keys))
        return min(tried, key=operator.itemgetter(0))

    energy, table = best_twist(own)
    is_large = hamiltonian.n_sites > MOST_SITES_UNSHARED
    if is_large and "cell" not in own and (cell := pair_cells(hamiltonian)[-1]):
        # On an odd torus. Shared parameters train far sooner, so the whole cluster has to pay.
        shared = best_twist(own | {"cell": cell})
        if shared[0] - energy < CLEAR_GAIN * abs(energy):
            energy, table = shared
    reason = "its fluxes and boundaries are those of the lowest start"
    if given:
        left_open = (
            key for key in ("antiperiodic", "cell") if spelling_in(given, key) not in given
        )
        table = given | {key: table[key] for key in left_open if key in table}
    elif pfaffian := with_order(hamiltonian, table):
        ordered = best_order(hamiltonian, pfaffian, seed)
        if ordered and (gain := (energy - ordered.energy) / abs(energy)) > CLEAR_GAIN:
            table, reason = pfaffian, f"{reason}, which magnetic order lowers by {gain:.1%}"
    reasons = (*plan.reasons, reason) if plan.reasons else ()
    request = dataclasses.replace(asked, model=table, reasons=reasons)
    return plan_run(request)
