"""Extending the trust where a second model gives the same curve.

A residual need not reach the observables: in a ring of free fermions a large one hardly does. Only
another model can tell, and it is asked only about rows with a moderate error estimate.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from vmc.evolution.plan import EvolutionPlan, plan_evolution
from vmc.evolution.request import Measuring
from vmc.evolution.state import Evolving
from vmc.evolution.states.models import BUDGETS
from vmc.evolution.stepping.variational_state import samples_for
from vmc.evolution.trust import for_accuracy, objection, spin_length
from vmc.observables.energies import Energy
from vmc.observables.jackknife import Arrays
from vmc.sampling.settings import ExactSum, SampleCounts

CONFIRMABLE_ESTIMATE = 0.05
# Over the length 2S of a spin. Noisier rows confirm nothing.
AGREEMENT, LARGEST_NOISE, STANDARD_ERRORS = 0.004, 0.005, 3
SMALLER_BY = 3


def confirmed(
    plan: EvolutionPlan, run: Evolving, followed: Callable[[EvolutionPlan], Evolving]
) -> Evolving:
    """The run, trusted as far as the two models have agreed from the start.

    followed: gives the end of another plan.
    """
    start, trusted = plan.request.start, sum(bool(row["trusted"]) for row in run.rows)
    objections = [objection(plan, row, run.rows[0], CONFIRMABLE_ESTIMATE) for row in run.rows]
    last = next((k for k, reason in enumerate(objections) if reason), len(run.rows))
    # From other starts the mean spins may vanish by symmetry, and would agree whatever happens.
    if not (0 < trusted < last and start and start.is_product) or plan.sources:
        return run
    if plan.hamiltonian.space.has_particles:  # The agreement has been calibrated on spins alone.
        return run
    if (second := _second_plan(plan, run, time=float(run.rows[last - 1]["time"]))) is None:
        return run
    other = followed(second)
    agreed = [_agree(plan, *rows) for rows in zip(run.rows, other.rows, strict=False)]
    if (count := [*agreed, False].index(False)) <= trusted:
        return run
    rows = [row | {"trusted": np.array(k < count)} for k, row in enumerate(run.rows)]
    reason = (
        f"a second model gives another curve. {for_accuracy(plan)}"
        if count < last
        else [*objections, None][last]
    )
    return dataclasses.replace(run, rows=rows, distrust=reason)


def _second_plan(plan: EvolutionPlan, run: Evolving, time: float) -> EvolutionPlan | None:
    """With the default model, and if that was the first then a much smaller one."""
    layouts = plan.models.layouts
    own = layouts[run.points[0].control.stage] if layouts else None
    budget = own.parameter_count // SMALLER_BY if own else BUDGETS["quick"][0]
    is_summed = isinstance(plan.request.sampler, ExactSum)
    plain = {"time": time, "method": "tdvp", "tolerance": None, "exact": False}
    request = dataclasses.replace(
        plan.request,
        integration=dataclasses.replace(plan.request.integration, **plain),  # type: ignore[arg-type]
        probes=lambda state: [Energy()],
        measuring=Measuring(),
        fidelity_with=None,
        model={"parameters": max(budget, 1)},
        params=None,
        symmetry=None,
        sampler=ExactSum() if is_summed else SampleCounts(samples=samples_for(budget)),
        seed=plan.request.seed + 1,
    )
    second = plan_evolution(request)
    largest = second.models.layouts[-1].cluster_sizes.max()
    return None if own and largest >= own.cluster_sizes.max() else second


def _agree(plan: EvolutionPlan, ours: Arrays, theirs: Arrays) -> bool:
    """In the mean spin along each axis, and along the start's own directions."""

    def both(name: str) -> tuple[np.ndarray, np.ndarray]:
        return ours[name] - theirs[name], np.hypot(ours[f"{name}_error"], theirs[f"{name}_error"])

    assert plan.request.start
    directions, length = np.asarray(plan.request.start.source), spin_length(plan.hamiltonian)
    means = [both(f"m{axis}") for axis in "xyz"]
    if (directions != directions[0]).any():
        apart, errors = np.array([both(f"s{axis}") for axis in "xyz"]).transpose(1, 2, 0)
        # The sites' errors may be correlated, so half of their mean stands for that of the sum.
        error = abs(errors * directions).sum(axis=1).mean() / 2
        means.append(((apart * directions).sum(axis=1).mean(), error))
    return all(
        abs(apart) <= AGREEMENT * length + STANDARD_ERRORS * error
        and error <= LARGEST_NOISE * length
        for apart, error in means
    )
