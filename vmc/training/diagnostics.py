"""The outcome of training: its final measurement, its verdict, and every warning."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from vmc.engine.blocks import LogRow
from vmc.engine.measurement import Measurement, measure_energy, resolution
from vmc.engine.result import Result, finite_or_none
from vmc.engine.sampling_warnings import COLLAPSE_WARNING
from vmc.exact.diagonalization import known_energy
from vmc.exact.grid import AGREEMENT
from vmc.operators.protocol import AnyHamiltonian, v_score
from vmc.support.errors import RunError
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.ending import CarryOut, final_projection
from vmc.training.excited import Findings
from vmc.training.further import needed_batches
from vmc.training.lanczos_step import LanczosStep, lanczos_step
from vmc.training.plan import RunPlan
from vmc.training.plan_warnings import plan_warnings
from vmc.training.state import RunState
from vmc.training.verdict import judge

LARGEST_INEXACT_SHARE = 0.1
LARGEST_V_SCORE = 0.5


def conclude(
    plan: RunPlan,
    run: RunState,
    between_batches: Callable[[], None] = lambda: None,
    project: CarryOut | None = None,
) -> Result:
    """Measure the trained state, judge it, and gather every reason to doubt the number."""
    hamiltonian, stage, state = plan.hamiltonian, run.stage, run.state
    if fault := stage.false_claim(state.psi, state.walkers.configs):
        raise RunError(f"On the trained parameters, {fault}")
    measurement = measure_energy(stage, state, between_batches, needed_batches(plan, run))
    if not math.isfinite(measurement.energy):
        raise RunError(
            f"The final energy is {measurement.energy}. Lower optimizer.learning_rate, or check "
            "that the model's log ψ is finite."
        )
    level = plan.exact_state(run.stage_index)
    known = known_energy(hamiltonian) if plan.seeks_ground_state else None
    exact_energy = level.energy if level else known
    trained = plan.trained(run.stage_index, stage, state, run.sector)
    excited = plan.lower.findings(trained, measurement) if plan.lower else Findings([], [])
    lanczos, lanczos_warnings = LanczosStep(), list[str]()
    if plan.ends_with_lanczos:
        seed, asked = plan.request.seed, plan.request.lanczos
        lanczos, lanczos_warnings = lanczos_step(trained, measurement, seed, between_batches, asked)
    warnings = [
        *plan_warnings(plan),
        *run.notes,
        *_training_warnings(run.history),
        *measurement.warnings,
        *(rollback.warning for rollback in run.rollbacks if not rollback.is_restart),
        *excited.warnings,
        *_energy_warnings(plan, measurement, exact_energy),
        *lanczos_warnings,
    ]
    result = Result(
        energy=measurement.energy,
        error=finite_or_none(measurement.error),
        variance=measurement.variance,
        v_score=v_score(hamiltonian, measurement.energy, measurement.variance),
        exact_energy=exact_energy,
        r_hat=finite_or_none(measurement.r_hat),
        autocorrelation_time=finite_or_none(measurement.autocorrelation_time),
        autocorrelation=measurement.autocorrelation,
        acceptance=finite_or_none(measurement.acceptance),
        n_sites=hamiltonian.n_sites,
        **hamiltonian.sector_keys,
        species=hamiltonian.shares,
        symmetry=Symmetry.of(run.sector).asked,
        steps=run.steps_done,
        stopped_early=run.steps_done < plan.total_steps,
        devices=stage.step_plan.mesh.size,
        resumed_from=[],
        warnings=warnings,
        excess_scale=measurement.scale,
        gap=excited.gap,
        gap_error=excited.gap_error,
        overlaps=excited.overlaps,
        **lanczos._asdict(),
        model=plan.as_given(stage.model),
        params=state.psi.variables,
        history=run.history,
        _trained=trained,
    )
    projected, doubts = final_projection(plan, trained, result, project) if project else (None, [])
    if projected:
        result = dataclasses.replace(
            result,
            gfmc_energy=projected.energy,
            gfmc_error=projected.error,
            gfmc_kind=projected.kind,
        )
    judgement = judge(plan, run, measurement, exact_energy, projected)
    if exact_energy is not None and judgement.verdict == "converged":
        # Samples that have collapsed onto the right energy show a classical level.
        warnings = [warning for warning in warnings if warning != COLLAPSE_WARNING]
    judgement = judgement._replace(warnings=warnings + doubts + judgement.warnings)
    return dataclasses.replace(result, **judgement._asdict())


def _energy_warnings(
    plan: RunPlan, measurement: Measurement, exact_energy: float | None
) -> Iterator[str]:
    score = v_score(plan.hamiltonian, measurement.energy, measurement.variance)
    if score is not None and score > LARGEST_V_SCORE:
        yield (
            f"The V-score is {score:.2g}, so the state is far from any eigenstate, whatever the "
            "error bar says. Train for more steps, or use a larger model."
        )
    # An excited state's energy is no bound, as the states below it are not exact.
    if exact_energy is None or plan.lower:
        return
    if measurement.energy < exact_energy - _slack(plan.hamiltonian, measurement):
        yield (
            f"The energy is below the exact {exact_energy:.10g} by more than 4 error bars, which "
            "no true expectation value can be. The sampling has missed configurations: do not use "
            "it."
        )


def _slack(hamiltonian: AnyHamiltonian, measurement: Measurement) -> float:
    """How far below the exact energy noise and rounding can take an estimate."""
    if hamiltonian.space.dimension < math.inf:
        rounding = 1e-6 * abs(measurement.energy - hamiltonian.constant)
    else:  # The exact energy may come from a grid.
        rounding = AGREEMENT * measurement.scale
    return 4 * measurement.error + rounding + resolution(measurement.energy)


def _training_warnings(history: list[LogRow]) -> Iterator[str]:
    if skipped := sum(row["skipped"] for row in history):
        yield f"{skipped} of {len(history)} steps were not finite, and were skipped."
    inexact = sum(row["inexact_solve"] for row in history)
    if inexact > LARGEST_INEXACT_SHARE * len(history):
        yield (
            f"In {inexact} of {len(history)} steps the natural gradient could not be solved at the "
            "given shift, which slows training but does not bias the energy. Raise "
            "optimizer.diag_shift, or set gram_precision = 'float64'."
        )
