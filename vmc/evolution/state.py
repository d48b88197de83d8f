"""Where an evolution stands, and that as a checkpoint."""

import dataclasses

import jax
from jaxtyping import PyTree

from vmc.engine.blocks import LogRow
from vmc.engine.step import State
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.stepping.track import Course, Point
from vmc.observables.jackknife import Arrays
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.support.devices import replicated


@dataclasses.dataclass(frozen=True)
class Evolving:
    """All that changes during an evolution, and so what a checkpoint holds.

    points: one for each track. rows: of the curve. history: a line for each step.
    distrust: why the trust has ended, if it has. stalled: why no step can be taken, if so.
    """

    points: list[Point]
    rows: list[Arrays]
    history: list[LogRow]
    notes: list[str]
    distrust: str | None = None
    stalled: str | None = None

    @property
    def steps_done(self) -> int:
        return len(self.history)


def first_state(plan: EvolutionPlan, number: int, rung: int) -> State:
    """Of one track, with chains that have not settled."""
    track, start = plan.tracks[number], plan.starts[number]
    chains = start.chains(plan.hamiltonian.space) if start else None
    model, variables = track.model(rung), track.ladder.rungs[rung].variables
    state = model.stage.first_state(plan.request.seed, variables, chains)
    return state._replace(
        key=replicated(jax.random.fold_in(state.key, number), model.geometry.mesh)
    )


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
