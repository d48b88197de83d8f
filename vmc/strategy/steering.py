"""The one way from a request to a result, which every command and script takes.

    plan = choose_plan(request)
    run = train(plan, begin(plan))
    result = conclude(plan, run)

Call them inside `full_precision`.
"""

import dataclasses
from collections.abc import Callable, Sequence

from vmc.engine.result import Result
from vmc.engine.sampling_warnings import COLLAPSE_WARNING
from vmc.strategy.number_sectors import in_lowest_sector
from vmc.strategy.pair_choice import with_best_pair_state
from vmc.strategy.starts import with_larger_bond_swept, with_start
from vmc.strategy.symmetry_sectors import enter_best_sector
from vmc.strategy.verdict import judge
from vmc.training.diagnostics import diagnose
from vmc.training.loop import Listener, train_stage
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest
from vmc.training.state import RunState, check_growth


def choose_plan(request: RunRequest) -> RunPlan:
    """The plan to train. Choosing its sector and its pair state may take trials."""
    plan = plan_run(in_lowest_sector(request))
    if request.stages and request.starts_afresh:
        check_growth(plan)
    return with_best_pair_state(plan)


def begin(plan: RunPlan) -> RunState:
    """The run before its first step."""
    if plan.lower:
        plan.lower.check()
    return enter_best_sector(with_start(plan), 0, None)


def train(
    plan: RunPlan, run: RunState, listeners: Sequence[Listener] = (), stepwise: bool = False
) -> RunState:
    """The run after all the stages that are left, each in a sector chosen as it starts."""
    while True:
        run, was_ended = train_stage(plan, run, listeners, stepwise)
        next_index = run.stage_index + 1
        if was_ended or next_index == len(plan.stages):
            return run
        run = with_larger_bond_swept(plan, enter_best_sector(plan, next_index, run))


def conclude(
    plan: RunPlan, run: RunState, between_batches: Callable[[], None] = lambda: None
) -> Result:
    """The measured result, with its warnings and its verdict."""
    result, measurement = diagnose(plan, run, between_batches)
    judgement = judge(plan, run, measurement, result.exact_energy)
    warnings = result.warnings
    if result.exact_energy is not None and judgement.verdict == "converged":
        # Samples that have collapsed onto the right energy show a classical level.
        warnings = [warning for warning in warnings if warning != COLLAPSE_WARNING]
    return dataclasses.replace(
        result,
        verdict=judgement.verdict,
        excess=judgement.excess,
        evidence=judgement.evidence,
        warnings=warnings + judgement.warnings,
    )
