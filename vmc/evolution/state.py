"""Where an evolution stands, and that as a checkpoint."""

import dataclasses

from jaxtyping import PyTree

from vmc.engine.blocks import LogRow
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.stepping.trajectory import Point, StepControl
from vmc.observables.jackknife import Arrays
from vmc.storage.checkpoint import Checkpoint, encode
from vmc.support.devices import replicated
from vmc.support.tables import Table

# What a checkpoint calls these fields of a `StepControl`. It calls a trajectory a track.
STORED_NAMES = {"error_estimate": "doubt", "stage": "rung"}
FIELD_NAMES = {stored: field for field, stored in STORED_NAMES.items()}


@dataclasses.dataclass(frozen=True)
class Evolving:
    """All that changes during an evolution, and so what a checkpoint holds.

    points: one for each trajectory. rows: of the curve. history: a line for each step.
    distrust: why the trust has ended, if it has. stalled: why no step can be taken, if so.
    """

    points: list[Point]
    rows: list[Arrays]
    history: list[LogRow]
    notes: list[str]
    distrust: str | None = None
    stalled: str | None = None


def _renamed(table: Table, names: dict[str, str]) -> Table:
    return {names.get(key, key): value for key, value in table.items()}


def as_checkpoint(run: Evolving) -> bytes:
    """Arrays are named by the numbers of their trajectory, or of their row and column."""
    trees: dict[str, PyTree] = {f"row {k}/": list(row.values()) for k, row in enumerate(run.rows)}
    trees |= {f"track {k}/": [point.state, point.velocity] for k, point in enumerate(run.points)}
    record = {
        "courses": [_renamed(point.control._asdict(), STORED_NAMES) for point in run.points],
        "columns": [list(row) for row in run.rows],
        "history": run.history,
        "notes": run.notes,
        "distrust": run.distrust,
    }
    return encode(trees, record)


def resume(plan: EvolutionPlan, checkpoint: Checkpoint) -> Evolving:
    record, points = checkpoint.record, []
    for trajectory, stored in zip(plan.trajectories, record["courses"], strict=True):
        control = StepControl(**_renamed(stored, FIELD_NAMES))
        like = trajectory.first_state(control.stage)
        found = checkpoint.restored([like, like.psi.params], f"track {trajectory.number}/")
        state, velocity = replicated(found, trajectory.model(control.stage).geometry.mesh)
        points.append(Point(state, velocity, control))
    rows = [
        {name: checkpoint.arrays[f"row {k}/{column}"] for column, name in enumerate(names)}
        for k, names in enumerate(record["columns"])
    ]
    return Evolving(points, rows, list(record["history"]), record["notes"], record["distrust"])
