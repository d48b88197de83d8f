"""The choices that take trials: the sector before the plan is made, and the model after."""

import dataclasses

from vmc.training.contest import Outcome, raced
from vmc.training.further import with_reserve
from vmc.training.number_sectors import in_lowest_sector
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest
from vmc.training.state import check_growth


def choose_run(asked: RunRequest) -> Outcome:
    """The plan to train, with any steps that a race has taken. Call it inside `full_precision`."""
    request = in_lowest_sector(asked)
    favourite = _searched(request)
    is_open = request.model is None and request.starts_afresh and request.sign_rule == "auto"
    outcome = Outcome(favourite)
    if is_open and not (request.stages or request.settings.symmetry or request.excited):
        outcome = raced(request, favourite)
    if request.stages or request.steps is not None:
        return outcome
    is_named = request.model is not None
    plan = with_reserve(outcome.plan, request.settings, is_named, raced=outcome.seconds)
    return outcome._replace(plan=plan)


def choose_plan(asked: RunRequest) -> RunPlan:
    return choose_run(asked).plan


def _searched(request: RunRequest) -> RunPlan:
    """With the keys that its family's own trials find."""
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
