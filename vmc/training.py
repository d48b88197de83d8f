"""The training loop around the compiled step, and the whole job in one call."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from jaxtyping import PyTree

from vmc.checks import Count, Index, validate
from vmc.devices import full_precision
from vmc.display import progress_display
from vmc.divergence import MOST_ROLLBACKS, STEP_FACTOR, WINDOW, Rollback, symptom
from vmc.errors import RunError
from vmc.hamiltonian import AnyHamiltonian, Hamiltonian, as_hamiltonian, sector_warnings
from vmc.job import Job
from vmc.measurement import measure_energy
from vmc.operators import Operator
from vmc.processes import largest
from vmc.progress import Progress, Row, begin, enter
from vmc.result import Result, finite_or_none
from vmc.sampling import Sampler
from vmc.signs import SignRuleChoice
from vmc.stages import Stage
from vmc.step import THERMALIZING, Record, advance, measure
from vmc.symmetry import Symmetry

Listener = Callable[[Progress, list[Row]], None]
Stages = Annotated[list[Stage], "a list of vmc.Stage"]

SECONDS_PER_BLOCK = 0.25
LARGEST_INEXACT_SHARE = 0.1
LARGEST_V_SCORE = 0.5


def ground_state(
    hamiltonian: AnyHamiltonian | Operator,
    model: Any = None,
    *,
    params: PyTree | None = None,
    sampler: Sampler | None = None,
    optimizer: Any = None,
    symmetry: Symmetry | None = None,
    stages: Sequence[Stage] = (),
    steps: int | None = None,
    sign_rule: SignRuleChoice = "auto",
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Minimise the energy of `model`, then measure it on fresh samples.

    model: a Linen or NNX module, or a function (params, configs) -> log ψ. Or the keys of a
        built-in model, as in {"kind": "resnet"}: by default an RBM, or for real coordinates a flow.
    params: where to start, as `model.init` returns them. A plain function needs them.
    sampler: `Metropolis()`, `ExactSum()`, or `Direct()`, the default for models that allow it.
    optimizer: `SPRING()`, the default, `SR()`, `MARCH()`, `Gradient()` or any Optax optimiser.
    symmetry: the sector to project on. By default only a built-in RBM with signs to learn is.
    stages: parts of the run with settings of their own.
    steps: in all; by default the stages' sum, or else 1000, and down to 300 if projected.
    sign_rule: "auto", "none", "marshall", "120" or an angle for each site. It multiplies the
        model, so pass "none" if yours has one built in. An `ansatz.SignRule` keeps its own.
    chunk_size: the most configurations that the model sees at once; by default set by the memory.
    """
    with full_precision():
        job = Job(
            as_hamiltonian(hamiltonian),
            {} if model is None else model,
            params,
            validate("sign_rule", sign_rule, SignRuleChoice),
            Stage(steps=0, sampler=sampler, optimizer=optimizer, symmetry=symmetry),
            validate("stages", stages, Stages),
            validate("steps", steps, Index | None),
            validate("seed", seed, Index),
            validate("chunk_size", chunk_size, Count | None),
        )
        start = begin(job)
        with progress_display(job, start, progress) as show:
            return conclude(job, train(job, start, [show]))


def train(job: Job, progress: Progress, listeners: Sequence[Listener]) -> Progress:
    """Run the rest, giving listeners each block's rows of the log, or none if it rolled back."""
    while True:
        progress = _train_stage(progress, listeners)
        if progress.stage + 1 == len(job.stages):
            return progress
        progress = enter(job, progress.stage + 1, progress)


def _train_stage(progress: Progress, listeners: Sequence[Listener]) -> Progress:
    block = 1
    while (done := len(progress.history)) < progress.leg.end:
        leg, state = progress.leg, progress.state
        if done == leg.start:
            state = measure(leg.plan, state, THERMALIZING, done, leg.sampling.thermalization)[2]
        review = min(done + WINDOW - (done - leg.start) % WINDOW, leg.end)
        count, started = min(block, review - done), time.perf_counter()
        state, records = advance(leg.plan, state, count)
        progress.history.extend(_rows(np.asarray(records)[:count], done))
        # Block sizes follow the clock, and change no result: keys depend on the step number alone.
        block = largest(math.ceil(SECONDS_PER_BLOCK * count / (time.perf_counter() - started)))
        progress = progress._replace(state=state)
        if done + count == review:
            progress = _reviewed(progress)
        for listener in listeners:
            listener(progress, progress.history[done:])
    return progress


def _reviewed(progress: Progress) -> Progress:
    """Go on from a sound window. After a diverging one, go back and take smaller steps."""
    rows, (older, newer) = progress.history[progress.leg.start :], progress.anchors
    if not (found := symptom(rows, progress.leg.hamiltonian)):
        return (
            progress if len(rows) % WINDOW else progress._replace(anchors=(newer, progress.state))
        )
    if progress.retries == MOST_ROLLBACKS:
        raise RunError(
            f"Training diverged: {found}, even after {MOST_ROLLBACKS} rollbacks with ever smaller "
            "steps. Lower optimizer.learning_rate or max_step_norm, raise diag_shift, or check "
            "that the model's log ψ and its gradient are finite."
        )
    del progress.history[int(older.step) :]
    warning = (
        f"Training diverged: {found}. It rolled back to step {int(older.step)}, and went on with "
        f"steps at least {STEP_FACTOR ** -(progress.retries + 1):.0f} times smaller."
    )
    rollbacks = (*progress.rollbacks, Rollback(progress.stage, warning))
    return progress._replace(state=older, anchors=(older, older)).with_rollbacks(rollbacks)


def _rows(records: np.ndarray, steps_before: int) -> Iterator[Row]:
    for step, values in enumerate(records, steps_before + 1):
        row = dict(zip(Record._fields, map(finite_or_none, values), strict=True))
        flags = {name: bool(row[name]) for name in ("skipped", "inexact_solve")}
        yield {"step": step, **row, **flags}


def conclude(
    job: Job,
    progress: Progress,
    between_batches: Callable[[], None] = lambda: None,
    resumed_from: Sequence[int] = (),
) -> Result:
    """Measure the trained state, and gather every reason to doubt the number."""
    hamiltonian, leg, state, history = (
        job.hamiltonian,
        progress.leg,
        progress.state,
        progress.history,
    )
    statistics, acceptance, sampling_warnings = measure_energy(leg, state, between_batches)
    energy, error, variance = map(float, statistics[:3])
    if not math.isfinite(energy):
        raise RunError(
            f"The final energy is {energy}. Lower optimizer.learning_rate, or check that the "
            "model's log ψ is finite."
        )
    lowest, v_score = job.exact_state(progress.stage), None
    exact = lowest.energy if lowest else getattr(hamiltonian, "exact_energy", None)
    if isinstance(hamiltonian, Hamiltonian):
        gap = energy - hamiltonian.infinite_temperature_energy
        v_score = hamiltonian.n_sites * variance / gap**2 if gap**2 else None
    warnings = [*job.warnings(), *progress.notes, *_training_warnings(history), *sampling_warnings]
    warnings += [rollback.warning for rollback in progress.rollbacks]
    warnings += sector_warnings(hamiltonian, energy - 4 * error)
    if v_score is not None and v_score > LARGEST_V_SCORE:
        warnings.append(
            f"The V-score is {v_score:.2g}, so the state is far from any eigenstate, whatever the "
            "error bar says. Train for more steps, or use a larger model."
        )
    if exact is not None and energy < exact - 4 * error - 1e-6 * abs(exact):
        warnings.append(
            f"The energy is below the exact {exact:.10g} by more than 4 error bars, which no true "
            "expectation value can be. The sampling has missed configurations: do not use it."
        )
    return Result(
        energy=energy,
        error=finite_or_none(error),
        variance=variance,
        v_score=v_score,
        exact_energy=exact,
        r_hat=finite_or_none(statistics.r_hat),
        autocorrelation_time=finite_or_none(statistics.autocorrelation_time),
        acceptance=finite_or_none(acceptance),
        n_sites=hamiltonian.n_sites,
        total_sz=hamiltonian.space.total_sz,
        symmetry=Symmetry.of(progress.sector).asked,
        steps=len(history),
        devices=leg.plan.mesh.size,
        resumed_from=list(resumed_from),
        warnings=warnings,
        model=leg.model,
        params=state.psi.variables,
        history=history,
    )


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
