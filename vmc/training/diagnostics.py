"""The end of a run: its final measurement, and every warning."""

import math
from collections.abc import Callable, Iterator, Sequence

from vmc.engine.measurement import COLLAPSED, Measurement, measure_energy, resolution
from vmc.engine.result import Result, finite_or_none
from vmc.engine.trained import Trained
from vmc.exact.diagonalization import continuous_energy
from vmc.exact.grid import AGREEMENT
from vmc.operators.hamiltonian import Hamiltonian, v_score
from vmc.strategy.verdict import judge
from vmc.support.errors import RunError
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.plan import Job
from vmc.training.state import Progress, Row

LARGEST_INEXACT_SHARE = 0.1
LARGEST_V_SCORE = 0.5


def conclude(
    job: Job,
    progress: Progress,
    between_batches: Callable[[], None] = lambda: None,
    resumed_from: Sequence[int] = (),
) -> Result:
    """Measure the trained state, and gather every reason to doubt the number."""
    hamiltonian, leg, state = job.hamiltonian, progress.leg, progress.state
    history, measurement = progress.history, measure_energy(leg, state, between_batches)
    energy, error, variance = measurement.energy, measurement.error, measurement.variance
    if not math.isfinite(energy):
        raise RunError(
            f"The final energy is {energy}. Lower optimizer.learning_rate, or check that the "
            "model's log ψ is finite."
        )
    lowest, score = job.exact_state(progress.stage), v_score(hamiltonian, energy, variance)
    exact = lowest.energy if lowest else continuous_energy(hamiltonian)
    trained = Trained(leg, state, progress.sector, is_excited=bool(job.lower))
    found = job.lower.findings(trained, energy, error, measurement.scale) if job.lower else {}
    warnings = [*job.warnings(), *progress.notes, *_training_warnings(history)]
    warnings += measurement.warnings + [rollback.warning for rollback in progress.rollbacks]
    warnings += found.pop("warnings", [])
    if score is not None and score > LARGEST_V_SCORE:
        warnings.append(
            f"The V-score is {score:.2g}, so the state is far from any eigenstate, whatever the "
            "error bar says. Train for more steps, or use a larger model."
        )
    # An excited state's energy is no bound, as the states below it are not exact.
    if exact is not None and not job.lower and energy < exact - _slack(job, measurement):
        warnings.append(
            f"The energy is below the exact {exact:.10g} by more than 4 error bars, which no true "
            "expectation value can be. The sampling has missed configurations: do not use it."
        )
    judgement = judge(job, progress, measurement, exact)
    if exact is not None and judgement.verdict == "converged" and COLLAPSED in warnings:
        warnings.remove(COLLAPSED)  # The level is classical.
    return Result(
        energy=energy,
        error=finite_or_none(error),
        variance=variance,
        v_score=score,
        exact_energy=exact,
        r_hat=finite_or_none(measurement.r_hat),
        autocorrelation_time=finite_or_none(measurement.autocorrelation_time),
        acceptance=finite_or_none(measurement.acceptance),
        n_sites=hamiltonian.n_sites,
        total_sz=hamiltonian.space.total_sz,
        symmetry=Symmetry.of(progress.sector).asked,
        steps=len(history),
        devices=leg.plan.mesh.size,
        resumed_from=list(resumed_from),
        warnings=warnings + judgement.warnings,
        verdict=judgement.verdict,
        excess=judgement.excess,
        excess_scale=measurement.scale,
        evidence=judgement.evidence,
        model=job.as_given(leg.model),
        params=state.psi.variables,
        history=history,
        stopped_early=len(history) < job.ends[-1],
        autocorrelation=measurement.autocorrelation,
        _trained=trained,
        **found,
    )


def _slack(job: Job, measurement: Measurement) -> float:
    """How far below the exact energy noise and rounding can take an estimate."""
    hamiltonian, energy, error = job.hamiltonian, measurement.energy, measurement.error
    is_spins = isinstance(hamiltonian, Hamiltonian)
    rounding = (
        1e-6 * abs(energy - hamiltonian.constant) if is_spins else AGREEMENT * measurement.scale
    )
    return 4 * error + rounding + resolution(energy)


def _training_warnings(history: list[Row]) -> Iterator[str]:
    if skipped := sum(row["skipped"] for row in history):
        yield f"{skipped} of {len(history)} steps were not finite, and were skipped."
    inexact = sum(row["inexact_solve"] for row in history)
    if inexact > LARGEST_INEXACT_SHARE * len(history):
        yield (
            f"In {inexact} of {len(history)} steps the natural gradient could not be solved at the "
            "given shift, which slows training but does not bias the energy. Raise "
            "optimizer.diag_shift, or set gram_precision = 'float64'."
        )
