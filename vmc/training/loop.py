"""The loop that trains one stage, and rolls it back if it diverges or is trapped."""

from collections.abc import Callable, Sequence

from vmc.driving.blocks import LogRow, Stepper
from vmc.support import activity
from vmc.support.errors import RunError
from vmc.training.divergence import MOST_ROLLBACKS, STEP_FACTOR, WINDOW, Rollback, symptom
from vmc.training.plan import RunPlan
from vmc.training.state import RunState
from vmc.training.traps import is_trapped, restarted

# It gets the run after each block, with that block's rows of the log, or with none if the run has
# rolled back. It may return True to end the training.
Listener = Callable[[RunState, list[LogRow]], bool | None]


def train_stage(
    plan: RunPlan, run: RunState, listeners: Sequence[Listener], stepwise: bool = False
) -> tuple[RunState, bool]:
    """The run after the rest of its stage, and whether a listener has ended the training.

    stepwise: call the listeners after every step.
    """
    # The log grows in place, and so is a copy of the caller's.
    run = run._replace(
        stage=run.stage.with_step(objective=plan.objective()), history=list(run.history)
    )
    is_last = run.stage_index == len(plan.stages) - 1
    early_stopping = plan.request.early_stopping if is_last else None
    stepper = Stepper(stepwise)
    while (done := run.steps_done) < run.stage.end:
        stage, state = run.stage, run.state
        if early_stopping and early_stopping.is_met(run.stage_history, plan.hamiltonian):
            break
        if done == stage.start:
            activity.doing("compiling the step and thermalising the chains")
            state = stage.thermalized(state)

        activity.doing(f"taking step {done + 1}")
        end_of_window = min(done + WINDOW - (done - stage.start) % WINDOW, stage.end)
        state, rows = stepper.next_block(stage, state, most=end_of_window - done)
        run.history.extend(rows)
        run = run._replace(state=state)
        if run.steps_done == end_of_window:
            run = _reviewed(plan, run)

        answers = [listener(run, run.history[done:]) for listener in listeners]
        if any(answers):
            return run, True
    return run, False


def _reviewed(plan: RunPlan, run: RunState) -> RunState:
    """The run after a window of steps: as it is if that was sound, and otherwise rolled back."""
    rows, (older, newer) = run.stage_history, run.anchors
    may_rise = run.stage.step_plan.objective.may_raise_energy
    found = symptom(rows, run.stage.hamiltonian, may_rise)
    if found is None:
        if is_trapped(plan, run):
            return restarted(plan, run)
        is_whole_window = len(rows) % WINDOW == 0
        return run._replace(anchors=(newer, run.state)) if is_whole_window else run
    if run.retries == MOST_ROLLBACKS:
        raise RunError(
            f"Training diverged: {found}, even after {MOST_ROLLBACKS} rollbacks with ever smaller "
            "steps. Lower optimizer.learning_rate or max_step_norm, raise diag_shift, or check "
            "that the model's log ψ and its gradient are finite."
        )
    del run.history[int(older.step) :]
    warning = (
        f"Training diverged: {found}. It rolled back to step {int(older.step)}, and went on with "
        f"steps at least {STEP_FACTOR ** -(run.retries + 1):.0f} times smaller."
    )
    rollbacks = (*run.rollbacks, Rollback(run.stage_index, warning))
    return run._replace(state=older, anchors=(older, older)).with_rollbacks(rollbacks)
