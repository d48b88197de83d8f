"""The projection that a run may end with."""

import dataclasses
from collections.abc import Callable

from vmc.engine.result import Result
from vmc.engine.trained import Trained
from vmc.families.schedule import BUDGETS
from vmc.projection.case import why_not
from vmc.projection.control import Goal
from vmc.projection.driver import Options, ProjectionDriver
from vmc.projection.result import GFMCResult
from vmc.storage.best_energy import best_energies
from vmc.support.efforts import efforts_between
from vmc.support.errors import InputError, RunError
from vmc.training.plan import RunPlan

# It takes a projection to its end, in memory or in the run's folder.
CarryOut = Callable[[ProjectionDriver], GFMCResult | None]

SHARE_OF_BUDGET = 1 / 3


def budget(plan: RunPlan) -> float:
    """Seconds of one core. Quick effort, which projects only if asked, gets those of normal."""
    efforts = efforts_between(None, "high" if plan.request.effort == "high" else "normal")
    training = sum(BUDGETS[effort].training for effort in efforts)
    return SHARE_OF_BUDGET * (training + BUDGETS[efforts[-1]].measuring)


def final_projection(
    plan: RunPlan, trained: Trained, unjudged: Result, carry_out: CarryOut
) -> tuple[GFMCResult | None, list[str]]:
    """The projection, if it is wanted and its bias is under control, and its warnings."""
    asked, is_default = plan.request.gfmc, plan.request.gfmc is None
    is_cut_short = unjudged.stopped_early and not plan.request.early_stopping
    if not plan.may_project or (is_default and is_cut_short):
        return None, []
    if reason := why_not(trained):
        return None, [] if is_default else [f"There is no projection. {reason}"]
    goal = Goal(
        precision={} if isinstance(asked, bool | None) else {"energy": asked},
        seconds=budget(plan),
        is_optional=is_default,
    )
    trained = dataclasses.replace(trained, result=unjudged)
    driver = ProjectionDriver(trained, Options(seed=plan.request.seed), goal)
    if is_default and not driver.case.is_exact:
        if plan.request.effort != "high":
            return None, []
        # It competes with the Lanczos steps, and so gets about their time.
        rival = best_energies([unjudged.summary()])[0].value
        driver.goal = dataclasses.replace(goal, seconds=goal.seconds / 2, rival=rival)
    try:
        found = carry_out(driver)
    except (InputError, RunError) as error:  # The trained state is worth a result all the same.
        return None, [f"There is no projection. {error}"]
    if found and (found.is_controlled or not is_default):
        return found if found.is_controlled else None, [] if is_default else found.warnings
    return None, [
        "The run's budget was too small to bring a projection's bias under control, so its energy "
        "is variational. vmc gfmc takes longer, and may succeed."
    ] * driver.case.is_exact
