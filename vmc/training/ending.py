"""The projection that a run may end with."""

import dataclasses
from collections.abc import Callable

from vmc.engine.result import Result
from vmc.engine.trained import Trained
from vmc.families.budgets import BUDGETS, NORMAL_SECONDS
from vmc.projection.case import case_of, why_not
from vmc.projection.control import Goal
from vmc.projection.driver import Options, ProjectionDriver
from vmc.projection.result import GFMCResult
from vmc.storage.best_energy import best_energies
from vmc.support.efforts import level, multiple
from vmc.support.errors import InputError, RunError
from vmc.training.plan import RunPlan

# It takes a projection to its end, in memory or in the run's folder.
CarryOut = Callable[[ProjectionDriver], GFMCResult | None]

SHARE_OF_BUDGET = 1 / 3


def budget(plan: RunPlan) -> float:
    """Seconds of one core. Quick effort, which projects only if asked, gets those of normal."""
    training = NORMAL_SECONDS * max(multiple(plan.request.effort), 1)
    return SHARE_OF_BUDGET * (training + BUDGETS["normal"].measuring)


def final_projection(
    plan: RunPlan, trained: Trained, unjudged: Result, carry_out: CarryOut
) -> tuple[GFMCResult | None, list[str]]:
    """The projection, if it is wanted and its bias is under control, and its warnings."""
    is_default = plan.request.gfmc is None
    is_cut_short = unjudged.stopped_early and not plan.request.early_stopping
    if not plan.may_project or (is_default and (is_cut_short or why_not(trained))):
        return None, []
    try:
        driver = _driver(plan, trained, unjudged)
        found = driver and carry_out(driver)
    except (InputError, RunError) as error:  # The trained state is worth a result all the same.
        warning = f"There is no projection at the end of this run. {error}"
        return None, [warning]
    if found and not is_default:
        return found if found.is_controlled else None, found.warnings
    if found and found.is_controlled:  # Nobody asked for a precision, or for observables.
        return found, [text for text in found.warnings if "not finite" in text]
    if driver and driver.case.is_exact:
        warning = (
            "A projection could not bring its bias under control within the run's budget, so the "
            "energy is variational. vmc gfmc takes longer, and either succeeds or says why not."
        )
        return None, [warning]
    return None, []


def _driver(plan: RunPlan, trained: Trained, unjudged: Result) -> ProjectionDriver | None:
    asked, case, seconds, rival = plan.request.gfmc, case_of(trained), budget(plan), None
    if asked is None and not case.is_exact:
        if level(plan.request.effort) != "high":
            return None
        # It competes with the Lanczos steps, and so gets about their time.
        seconds, rival = seconds / 2, best_energies([unjudged.summary()])[0].value
    precision = {} if isinstance(asked, bool | None) else {"energy": asked}
    goal = Goal(precision=precision, seconds=seconds, is_optional=asked is None, rival=rival)
    trained = dataclasses.replace(trained, result=unjudged)
    return ProjectionDriver(trained, Options(seed=plan.request.seed), goal, case)
