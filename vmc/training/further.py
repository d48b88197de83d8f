"""Training until it stops paying: the stages that follow the planned ones, while budget is left.

Each is chosen from the log of the last one. If the energy was still falling, the model goes on as
it is. Otherwise it is enlarged, if the budget can train that. If not, and noise held the energy
up, it gets more samples.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from vmc.engine.stages import Stage, symmetry_of
from vmc.exact.diagonalization import is_quick
from vmc.families.budgets import NORMAL_SECONDS, SAMPLES_PER_PARAMETER
from vmc.families.catalogue import changed
from vmc.families.family import Need
from vmc.families.schedule import (
    MOST_PLAIN_STEPS,
    ScheduledFamily,
    with_more_samples,
)
from vmc.optimizers.settings import SR
from vmc.sampling.settings import Metropolis
from vmc.support.efforts import Effort, Reserve, level, multiple
from vmc.support.errors import InputError
from vmc.training.divergence import WINDOW
from vmc.training.plan import RunPlan
from vmc.training.progress import Level, energy_at_stake, level_of, rough_excess, stage_seconds
from vmc.training.sectors import Sectors
from vmc.training.state import RunState

# A stage takes this many times all that came before, so that a few reach any effort.
GROWTH = 3
# Of the stage before. A shorter one could not settle as far as that did.
SHORTEST = 0.5
# At normal effort, the share of the energy that is not worth more training.
NEGLIGIBLE = 5e-5
# A change of the energy counts from this many errors, and this share of the excess.
CLEAR, TELLING_SHARE = 2.0, 0.25
# The parts of a stage. A plateau of the rate ends with the third.
PARTS, SHORTEST_LOG = 6, 24
# Of a stage, and against the one before.
FEWEST_STEPS, MOST_STEPS, MOST_STEPS_FACTOR = 100, 10**5, 2
# Past this the solve of the natural gradient outgrows the rest of a step.
MOST_SAMPLES = 2**13
# The error that a final measurement aims at: of the excess, and at most of the energy.
ERROR_SHARE, LARGEST_ERROR = 0.05, 2e-4
CORRELATED_SAMPLES, FEWEST_FINAL_SAMPLES = 1.5, 2**13
COUNTS = ("samples", "chains")


def with_reserve(
    plan: RunPlan, given: Stage, is_named: bool, before: RunPlan | None = None, raced: float = 0.0
) -> RunPlan:
    """The plan, with what its effort leaves for further stages.

    given, is_named: the user's settings, and whether they chose the model. Those must hold.
    before: the plan whose effort this one raises. raced: the seconds of a race's losers.
    """
    effort, hamiltonian, family = plan.request.effort, plan.hamiltonian, plan.stages[-1].family
    if family.solver or family.starts_exact(hamiltonian):
        return plan
    done, first = (before.request.effort, len(before.stages)) if before else (None, 0)
    planned = sum(_seconds(plan, index) for index in range(first, len(plan.stages)))
    if is_quick(hamiltonian) or not family.cost(hamiltonian) or plan.lower:
        # Their stages are not sized by the cost, and stand for their named effort.
        planned = seconds_of(level(effort)) - (seconds_of(level(done)) if done else 0)
    added = seconds_of(effort) - (seconds_of(done) if done else 0)
    left = before.request.reserve.seconds if before else 0
    counts = vars(given.sampler) if given.sampler else {}
    has_counts = any(counts.get(key) for key in COUNTS)
    reserve = Reserve(
        seconds=max(left + added - planned - raced, 0),
        may_enlarge=not is_named or (family.is_scheduled and family.is_scheduled_when_named),
        may_project=given.symmetry is None,
        may_add_samples=not has_counts and getattr(given.optimizer, "solver", "auto") == "auto",
        may_measure_less=not counts.get("final_samples"),
    )
    return plan.with_findings(reserve=reserve)


def _seconds(plan: RunPlan, index: int, steps: int | None = None, factor: int = 1) -> float:
    """`stage_seconds`. A model that has not been timed spends normal effort on its usual run."""
    if not math.isnan(seconds := stage_seconds(plan, index, steps, factor)):
        return seconds
    prepared = plan.stages[index].prepared
    samples = (steps or prepared.end - prepared.start) * factor * prepared.sampling.samples
    return NORMAL_SECONDS * samples / (MOST_PLAIN_STEPS * Metropolis.samples)


def seconds_of(effort: Effort) -> float:
    """Of one core, for all training."""
    return NORMAL_SECONDS * multiple(effort)


class Trend(NamedTuple):
    """What the log says of the stage that has just ended."""

    is_negligible: bool
    has_gained: bool
    is_falling: bool
    is_noisy: bool

    @classmethod
    def of(cls, plan: RunPlan, run: RunState) -> "Trend":
        def parts(start: int, end: int) -> list[Level]:
            edges = np.linspace(start, end, PARTS + 1).astype(int)
            return [level_of(run.history[a:b]) for a, b in itertools.pairwise(edges)]

        _, early, plateau, *_, end = parts(run.stage.start, run.stage.end)
        earlier = plan.stages[run.stage_index - 1].prepared
        before = parts(earlier.start, earlier.end)[-1] if run.stage_index else early
        scale = energy_at_stake(plan.hamiltonian, end.energy)
        excess = rough_excess(plan.hamiltonian, end)

        def fell(first: Level, second: Level, least: float) -> bool:
            error = float(np.hypot(first.error, second.error))
            return first.energy - second.energy > max(CLEAR * error, least)

        return cls(
            is_negligible=not excess > NEGLIGIBLE * scale / multiple(plan.request.effort),
            has_gained=fell(before, end, 0),
            is_falling=fell(early, plateau, TELLING_SHARE * excess),
            is_noisy=fell(plateau, end, TELLING_SHARE * excess),
        )


def needed_batches(plan: RunPlan, run: RunState) -> int:
    """Of the final measurement: enough for an error well below the excess, and at most the plan's.

    It goes by the log, since a measurement that chose its own length would be biased.
    """
    sampling, latest = run.stage.sampling, level_of(run.stage_history[-WINDOW:])
    excess, scale = (
        rough_excess(plan.hamiltonian, latest),
        energy_at_stake(plan.hamiltonian, latest.energy),
    )
    error = min(ERROR_SHARE * excess, LARGEST_ERROR * scale) / multiple(plan.request.effort) ** 0.5
    if not (plan.request.reserve.may_measure_less and 0 < error < math.inf):
        return sampling.final_batches
    samples = max(CORRELATED_SAMPLES * latest.variance / error**2, FEWEST_FINAL_SAMPLES)
    return min(math.ceil(samples / sampling.samples), sampling.final_batches)


def may_go_on(plan: RunPlan) -> bool:
    """Whether enough is left for a further stage."""
    request = plan.request
    if not request.reserve.seconds or request.extra_steps or request.early_stopping:
        return False
    return request.reserve.seconds >= SHORTEST * _seconds(plan, -1)


def extended(plan: RunPlan, run: RunState) -> RunPlan | None:
    """For a run at the end of its plan: the plan with one more stage, if that would pay."""
    if not may_go_on(plan) or len(run.stage_history) < SHORTEST_LOG:
        return None
    reserve, spent = plan.request.reserve, sum(_seconds(plan, k) for k in range(len(plan.stages)))
    is_last = reserve.seconds < (1 + SHORTEST) * GROWTH * spent
    seconds = reserve.seconds if is_last else GROWTH * spent
    if (trend := Trend.of(plan, run)).is_negligible:
        return None
    settings = plan.stages[-1].settings
    same = dataclasses.replace(settings, model=None)
    was_enlarged_in_vain = settings.model is not None and not trend.has_gained
    may_enlarge = not (trend.is_falling or was_enlarged_in_vain)
    if may_enlarge and (longer := _with_larger_model(plan, same, seconds)):
        reason = "the energy had stopped falling, so the state is enlarged"
    elif trend.has_gained or trend.is_falling or trend.is_noisy:
        longer = _with_stage(plan, same)
        reason = "noise held the energy up" if trend.is_noisy else "the last stage still gained"
    else:
        return None
    most_steps = max(settings.steps, FEWEST_STEPS) * (1 if trend.is_noisy else MOST_STEPS_FACTOR)
    longer = _with_stage(plan, _sized(longer, seconds, most_steps))
    left = dataclasses.replace(reserve, seconds=reserve.seconds - seconds)
    return longer.with_findings(reserve=left, reasons=(reason,))


def _with_stage(plan: RunPlan, stage: Stage) -> RunPlan:
    request = dataclasses.replace(plan.request, stages=[*plan.request.stages, stage])
    return RunPlan.of(request, Sectors(request, request.stages, plan.sectors.rule), plan.lower)


def _with_larger_model(plan: RunPlan, same: Stage, seconds: float) -> RunPlan | None:
    """With more parameters or a larger projection, if these seconds are enough to train it."""
    hamiltonian, family, reserve = plan.hamiltonian, plan.stages[-1].family, plan.request.reserve
    if not reserve.may_enlarge or plan.lower:
        return None
    budget, stage = family.budget(hamiltonian, "normal").stretched(seconds), same
    if changes := family.enlarged(hamiltonian, budget):
        signs = plan.sectors.rule.signs._replace(positive=plan.sectors.is_positive)
        family = changed(hamiltonian, family, changes).filled(Need(hamiltonian, signs))
        stage = dataclasses.replace(stage, model=family)
    if reserve.may_project and isinstance(family, ScheduledFamily):
        symmetry, before = family.largest_projection(hamiltonian, budget)[0], symmetry_of(same)
        if symmetry.asked.keys() > before.asked.keys() and not before.named.asked:
            stage = dataclasses.replace(stage, symmetry=symmetry)
    if stage is same:
        return None
    try:
        longer = _with_stage(plan, stage)
    except InputError:  # It is past a limit.
        return None
    prepared, steps = longer.stages[-1].prepared, seconds / _seconds(longer, -1, steps=1)
    is_fed = steps * prepared.sampling.samples >= SAMPLES_PER_PARAMETER * prepared.parameter_count
    return longer if is_fed and steps >= FEWEST_STEPS else None


def _sized(plan: RunPlan, seconds: float, most_steps: int) -> Stage:
    """Its last stage for these seconds, with the samples doubled while the steps are too many."""
    stage, sampling, factor = plan.stages[-1].settings, plan.stages[-1].prepared.sampling, 1
    may_add = plan.request.reserve.may_add_samples and not sampling.batches.is_exact
    while may_add and 2 * factor * sampling.samples <= MOST_SAMPLES:
        if seconds < most_steps * _seconds(plan, -1, 1, 2 * factor):
            break
        factor *= 2
    steps = int(np.clip(seconds / _seconds(plan, -1, 1, factor), SHORTEST_LOG, MOST_STEPS))
    optimizer = stage.optimizer
    if isinstance(optimizer, SR) and plan.request.reserve.may_add_samples:  # It may change.
        optimizer = dataclasses.replace(optimizer, solver="auto")
    sampler = with_more_samples(stage.sampler, factor)
    return dataclasses.replace(stage, steps=steps, sampler=sampler, optimizer=optimizer)
