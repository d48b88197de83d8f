"""A run's state as a checkpoint, and back."""

from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.step import State
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.support.devices import replicated
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.divergence import Rollback
from vmc.training.plan import RunPlan
from vmc.training.state import RunState

# Before the names of the arrays of the state, and of its two anchors.
PREFIXES = ("", "older/", "newer/")


def as_checkpoint(run: RunState) -> bytes:
    record = {
        "stage": run.stage_index,
        "notes": run.notes,
        "history": run.history,
        "rollbacks": run.rollbacks,
        "sector": Symmetry.of(run.sector).asked,
    }
    return encode(dict(zip(PREFIXES, (run.state, *run.anchors), strict=True)), record)


def stored_stage(plan: RunPlan, checkpoint: Checkpoint) -> tuple[PreparedStage, Sector]:
    """The stage that a checkpoint was saved in, and its sector."""
    index = checkpoint.record["stage"]
    sector = plan.stages[index].sectors.named(Symmetry(**checkpoint.record["sector"]))
    return plan.stage_in(index, sector), sector


def resume(plan: RunPlan, checkpoint: Checkpoint, to_train: bool = True) -> RunState:
    """The inverse of `as_checkpoint`, for a plan that was made with that checkpoint.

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
