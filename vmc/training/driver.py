"""Training as a driver: stage after stage, in blocks of steps that roll back if they diverge."""

import dataclasses
from collections.abc import Callable

from vmc.engine.blocks import Stepper
from vmc.engine.driver import Driver, Pause
from vmc.engine.objective import LowestEnergy
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.result import Result
from vmc.engine.step import State
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.storage.folder import RESULT, RunFolder, write_json
from vmc.support import activity
from vmc.support.devices import replicated
from vmc.support.errors import RunError
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.diagnostics import conclude
from vmc.training.divergence import MOST_ROLLBACKS, STEP_FACTOR, WINDOW, Rollback, symptom
from vmc.training.ending import CarryOut
from vmc.training.further import extended
from vmc.training.outline import described, introduction
from vmc.training.plan import RunPlan
from vmc.training.state import RunState, after_growth, first_parameters
from vmc.training.symmetry_sectors import enter_best_sector
from vmc.training.traps import is_trapped, restarted

# Before the names of a checkpoint's arrays: of the state, and of its two anchors.
PREFIXES = ("", "older/", "newer/")


class TrainingDriver(Driver[RunState]):
    """Call it inside `full_precision`.

    stepwise: whether a block is a single step. project: without it, no projection follows.
    head_start: the run after its first steps, if a race has taken those.
    keep: stores the plan whenever that gains a stage.
    """

    def __init__(
        self,
        plan: RunPlan,
        stepwise: bool = False,
        project: CarryOut | None = None,
        head_start: RunState | None = None,
        keep: Callable[[RunPlan], None] = lambda plan: None,
    ) -> None:
        self._project, self._head_start, self._keep = project, head_start, keep
        self._longer: RunPlan | None = None
        self.plan, self.end, self._stepwise = plan, plan.total_steps, stepwise
        self._stepper, self._planned_stages, self._reason = Stepper(stepwise), len(plan.stages), ""

    def init(self) -> RunState:
        if self._head_start:
            return self._head_start
        if self.plan.lower:
            self.plan.lower.check()
        started = dataclasses.replace(self.plan, params=first_parameters(self.plan))
        return self._ready(enter_best_sector(started, 0, None))

    def _ready(self, run: RunState) -> RunState:
        self._stepper = Stepper(self._stepwise)
        return run._replace(stage=run.stage.with_step(objective=self.plan.objective()))

    def step(self, run: RunState, most: int = WINDOW) -> RunState:
        stage, state, done = run.stage, run.state, run.steps_done
        if run.ends_stage:
            if run.stage_index == len(self.plan.stages) - 1:
                run = self._with_further_stage(run)
            entered = enter_best_sector(self.plan, run.stage_index + 1, run)
            return self._ready(after_growth(self.plan, entered))
        if done == stage.start:
            activity.doing("compiling the step and thermalising the chains")
            state = stage.thermalized(state)
        activity.doing(f"taking step {done + 1}")
        end_of_window = min(done + WINDOW - (done - stage.start) % WINDOW, stage.end)
        state, rows = self._stepper.next_block(stage, state, min(most, end_of_window - done))
        run = run._replace(state=state, history=run.history + rows)
        return _after_window(self.plan, run) if run.steps_done == end_of_window else run

    def is_finished(self, run: RunState) -> bool:
        if run.stage_index < len(self.plan.stages) - 1:
            return False
        early = self.plan.request.early_stopping
        is_converged = early is not None and early.is_met(run.stage_history, self.plan.hamiltonian)
        if not run.ends_stage:
            return is_converged
        self._longer = self._longer or extended(self.plan, run)
        return self._longer is None

    def _with_further_stage(self, run: RunState) -> RunState:
        assert self._longer
        self.plan, self.end, self._longer = self._longer, self._longer.total_steps, None
        self._keep(self.plan)
        self._reason = f"{self.plan.request.reasons[0]}: {described(self.plan.stages[-1])} follow"
        return run._replace(sector=self.plan.sectors.symmetries.sector(Symmetry.of(run.sector)))

    def result(self, run: RunState, pause: Pause, resumed_from: list[int]) -> Result:
        result = conclude(self.plan, run, pause, self._project)
        return dataclasses.replace(result, resumed_from=resumed_from)

    def write_result(self, folder: RunFolder, result: Result) -> None:
        write_json(folder.path / RESULT, result.summary())

    def save(self, folder: RunFolder, run: RunState) -> None:
        record = {
            "stage": run.stage_index,
            "notes": run.notes,
            "history": run.history,
            "rollbacks": run.rollbacks,
            "sector": Symmetry.of(run.sector).asked,
        }
        states = dict(zip(PREFIXES, (run.state, *run.anchors), strict=True))
        folder.save_checkpoint(run.steps_done, encode(states, record))

    def restored(self, checkpoint: Checkpoint) -> RunState:
        return self._ready(stored_state(self.plan, checkpoint))

    def is_before_a_wait(self, run: RunState) -> bool:
        return run.ends_stage  # The next one compiles.

    def introduction(self, run: RunState) -> list[str]:
        lines = introduction(self.plan, run.stage, run.stage_index, run.steps_done)
        return [*lines, self._heading(run)]

    def news(self, before: RunState, after: RunState) -> str | None:
        if after.rollbacks != before.rollbacks:
            _, text, is_restart = after.rollbacks[-1]
            return text if is_restart else f"warning: {text}"
        if after.stage_index == before.stage_index:
            return None
        reason = [self._reason] if after.stage_index >= self._planned_stages else []
        return "\n".join([*reason, self._heading(after)])

    def _heading(self, run: RunState) -> str:
        text, stages = run.stage.description, len(self.plan.stages)
        if run.sector.labels:
            text += f", in the sector {Symmetry.of(run.sector)}"
        return f"stage {run.stage_index + 1}/{stages}: {text}" if stages > 1 else text


def _after_window(plan: RunPlan, run: RunState) -> RunState:
    """The run after a window of steps: as it is if that was sound, and otherwise rolled back."""
    rows, (older, newer) = run.stage_history, run.anchors
    may_rise = not isinstance(run.stage.step_plan.objective, LowestEnergy)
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
    warning = (
        f"Training diverged: {found}. It rolled back to step {int(older.step)}, and went on with "
        f"steps at least {STEP_FACTOR ** -(run.retries + 1):.0f} times smaller."
    )
    rollbacks = (*run.rollbacks, Rollback(run.stage_index, warning))
    run = run._replace(state=older, anchors=(older, older), history=run.history[: int(older.step)])
    return run.with_rollbacks(rollbacks)


def stored_stage(plan: RunPlan, checkpoint: Checkpoint) -> tuple[PreparedStage, Sector]:
    """The stage that a checkpoint was saved in, and its sector."""
    sector = plan.sectors.symmetries.sector(Symmetry(**checkpoint.record["sector"]))
    return plan.stage_in(checkpoint.record["stage"], sector), sector


def stored_state(plan: RunPlan, checkpoint: Checkpoint, to_train: bool = True) -> RunState:
    """The run at a checkpoint, for a plan that was built with that.

    to_train: whether the optimiser's memory is needed.
    """
    record = checkpoint.record
    stage, sector = stored_stage(plan, checkpoint)
    stage = stage.tabulating(sector)
    like = stage.first_state(plan.request.seed, plan.params)

    def restored(prefix: str) -> State:
        if to_train:
            return checkpoint.restored(like, prefix)
        found = checkpoint.restored(like._replace(optimizer=None), prefix)  # type: ignore[arg-type]
        return found._replace(optimizer=like.optimizer)

    state, older, newer = (replicated(restored(each), stage.step_plan.mesh) for each in PREFIXES)
    run = RunState(
        stage_index=record["stage"],
        sector=sector,
        notes=tuple(record["notes"]),
        stage=stage,
        state=state,
        history=list(record["history"]),
        anchors=(older, newer),
        rollbacks=(),
    )
    return run.with_rollbacks(tuple(Rollback(*each) for each in record["rollbacks"]))
