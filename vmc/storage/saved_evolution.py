"""An evolution's state as a checkpoint, and back."""

from jaxtyping import PyTree

from vmc.evolution.driver import Evolving, first_state
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.stepping.track import Course, Point
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.support.devices import replicated


def as_checkpoint(run: Evolving) -> bytes:
    """Arrays are named by the numbers of their track, or of their row and column."""
    trees: dict[str, PyTree] = {f"row {k}/": list(row.values()) for k, row in enumerate(run.rows)}
    trees |= {f"track {k}/": [point.state, point.velocity] for k, point in enumerate(run.points)}
    record = {
        "courses": [point.course._asdict() for point in run.points],
        "columns": [list(row) for row in run.rows],
        "history": run.history,
        "notes": run.notes,
        "distrust": run.distrust,
    }
    return encode(trees, record)


def resume(plan: EvolutionPlan, checkpoint: Checkpoint) -> Evolving:
    record, points = checkpoint.record, []
    for number, course in enumerate(Course(**each) for each in record["courses"]):
        like = first_state(plan, number, course.rung)
        found = checkpoint.restored([like, like.psi.params], f"track {number}/")
        state, velocity = replicated(found, plan.tracks[number].model(course.rung).geometry.mesh)
        points.append(Point(state, velocity, course))
    rows = [
        {name: checkpoint.arrays[f"row {k}/{column}"] for column, name in enumerate(names)}
        for k, names in enumerate(record["columns"])
    ]
    return Evolving(points, rows, list(record["history"]), record["notes"], record["distrust"])
