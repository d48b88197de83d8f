"""The choices that take trials: the sector before the plan is made, and a family's keys after."""

import dataclasses

from vmc.training.number_sectors import in_lowest_sector
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest
from vmc.training.state import check_growth


def choose_plan(asked: RunRequest) -> RunPlan:
    """The plan to train. Call it inside `full_precision`."""
    request = in_lowest_sector(asked)
    plan = plan_run(request)  # Bad input fails before a family's own trials.
    if not request.starts_afresh:
        return plan
    if request.stages:
        check_growth(plan)
    if not (better := plan.family.searched(request.model, plan.hamiltonian, request.seed)):
        return plan
    reasons = (*plan.request.reasons, better.reason) if plan.request.reasons else ()
    return plan_run(dataclasses.replace(request, model=better.family, reasons=reasons))


def likely_plan(asked: RunRequest) -> RunPlan:
    """The plan as far as it can be told without trials, for checking the input."""
    return plan_run(in_lowest_sector(asked, may_try=False))
