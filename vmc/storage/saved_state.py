"""A run's state as a checkpoint, and back."""

from vmc.engine.prepared_stage import PreparedStage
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


def resume(plan: RunPlan, checkpoint: Checkpoint) -> RunState:
    """The inverse of `as_checkpoint`, for a plan that was made with that checkpoint."""
    record = checkpoint.record
    stage, sector = stored_stage(plan, checkpoint)
    stage = stage.tabulating(sector)
    like = stage.first_state(plan.request.seed, plan.params)
    state, older, newer = (
        replicated(checkpoint.restored(like, prefix), stage.step_plan.mesh) for prefix in PREFIXES
    )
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
