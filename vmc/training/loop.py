"""The training loop around the compiled step, and the whole job in one call."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from jaxtyping import PyTree

from vmc.driving.display import progress_display
from vmc.driving.tensorboard import tensorboard_log
from vmc.engine.result import Result, finite_or_none
from vmc.engine.stages import Stage
from vmc.engine.step import THERMALIZING, Record, advance, measure
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import AnyHamiltonian, as_hamiltonian
from vmc.operators.signs import SignRuleChoice
from vmc.sampling.settings import Sampler
from vmc.strategy.sz_sectors import in_lowest_sector
from vmc.support import activity
from vmc.support.checks import Count, Index, validate
from vmc.support.devices import full_precision
from vmc.support.errors import RunError
from vmc.support.processes import largest
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.diagnostics import conclude
from vmc.training.divergence import MOST_ROLLBACKS, STEP_FACTOR, WINDOW, Rollback, symptom
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited
from vmc.training.plan import Job
from vmc.training.state import Progress, Row, begin, enter

Listener = Callable[[Progress, list[Row]], bool | None]
Callback = Callable[[Row, Any, PyTree], Any]
Callbacks = Annotated[list[Callback], "a list of functions (row, model, params)"]
Stages = Annotated[list[Stage], "a list of vmc.Stage"]

SECONDS_PER_BLOCK = 0.25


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
    excited: Excited | None = None,
    early_stopping: EarlyStopping | None = None,
    callbacks: Sequence[Callback] = (),
    tensorboard: str | os.PathLike[str] | None = None,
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
        model, so pass "none" if yours has one built in. A trained model keeps its own.
    chunk_size: the most configurations that the model sees at once; by default set by the memory.
    excited: earlier runs to stay orthogonal to.
    callbacks: each gets (row of the log, model, params) after every step, and may return True to
        end the training.
    tensorboard: a folder to log into.
    """
    with full_precision(), activity.breaking_silence("planning", "stdout" if progress else None):
        hamiltonian, callbacks = (
            as_hamiltonian(hamiltonian),
            validate("callbacks", callbacks, Callbacks),
        )

        def planned(hamiltonian: AnyHamiltonian) -> Job:
            return Job(
                hamiltonian,
                {} if model is None else model,
                params,
                validate("sign_rule", sign_rule, SignRuleChoice),
                Stage(steps=0, sampler=sampler, optimizer=optimizer, symmetry=symmetry),
                validate("stages", stages, Stages),
                validate("steps", steps, Index | None),
                validate("seed", seed, Index),
                validate("chunk_size", chunk_size, Count | None),
                validate("excited", excited, Excited | None),
                validate("early_stopping", early_stopping, EarlyStopping | None),
            )

        job = in_lowest_sector(planned(hamiltonian), lambda sz: planned(hamiltonian.in_sector(sz)))  # type: ignore[union-attr]
        start = begin(job)
        with (
            tensorboard_log(tensorboard, start) as log,
            progress_display(job, start, progress) as show,
        ):
            end = train(job, start, [show, log, _calling(callbacks)], stepwise=bool(callbacks))
        result = conclude(job, end)
    if progress:
        print(result.lines()[-1])
    return result


def _calling(callbacks: Sequence[Callback]) -> Listener:
    def listener(progress: Progress, rows: list[Row]) -> bool:
        model, params = progress.leg.model, progress.state.psi.variables
        answers = [callback(dict(row), model, params) for row in rows for callback in callbacks]
        # Not any true value: `file.write`, for one, returns a count.
        return any(
            answer is True or (getattr(answer, "dtype", None) == np.bool_ and answer)
            for answer in answers
        )

    return listener


def train(
    job: Job, progress: Progress, listeners: Sequence[Listener], stepwise: bool = False
) -> Progress:
    """Run the rest, giving listeners each block's rows of the log, or none if it rolled back.

    A listener that returns True ends the training. stepwise: make each block a single step.
    """
    while True:
        last = progress.stage + 1 == len(job.stages)
        if job.lower:
            progress = progress._replace(leg=progress.leg.penalised(job.lower.penalties))
        for block in _blocks(progress, job.early_stopping if last else None, stepwise):
            progress, rows = block
            answers = [listener(progress, rows) for listener in listeners]
            if any(answers):
                return progress
        if last:
            return progress
        progress = enter(job, progress.stage + 1, progress)


def _blocks(
    progress: Progress, stopping: EarlyStopping | None, stepwise: bool
) -> Iterator[tuple[Progress, list[Row]]]:
    """The rest of a stage."""
    block = 1
    while (done := len(progress.history)) < progress.leg.end:
        leg, state = progress.leg, progress.state
        if stopping and stopping.is_met(progress.history[leg.start :], leg.hamiltonian):
            return
        if done == leg.start:
            activity.doing("compiling the step and thermalising the chains")
            state = measure(leg.plan, state, THERMALIZING, done, leg.sampling.thermalization)[2]
        review = min(done + WINDOW - (done - leg.start) % WINDOW, leg.end)
        count, started = min(1 if stepwise else block, review - done), time.perf_counter()
        activity.doing(f"taking step {done + 1}")
        state, records = advance(leg.plan, state, count)
        progress.history.extend(_rows(np.asarray(records)[:count], done, leg.hamiltonian.constant))
        # Block sizes follow the clock, and change no result: keys depend on the step number alone.
        block = largest(math.ceil(SECONDS_PER_BLOCK * count / (time.perf_counter() - started)))
        progress = progress._replace(state=state)
        if done + count == review:
            progress = _reviewed(progress)
        yield progress, progress.history[done:]


def _reviewed(progress: Progress) -> Progress:
    """Go on from a sound window. After a diverging one, go back and take smaller steps."""
    rows, (older, newer) = progress.history[progress.leg.start :], progress.anchors
    if not (
        found := symptom(rows, progress.leg.hamiltonian, may_rise=bool(progress.leg.plan.penalties))
    ):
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


def _rows(records: np.ndarray, steps_before: int, constant: float) -> Iterator[Row]:
    for step, record in enumerate(map(Record._make, records), steps_before + 1):
        values = record._replace(energy=record.energy + constant)
        row = dict(zip(Record._fields, map(finite_or_none, values), strict=True))
        flags = {name: bool(row[name]) for name in ("skipped", "inexact_solve")}
        yield {"step": step, **row, **flags}
