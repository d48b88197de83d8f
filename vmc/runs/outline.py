"""What a run is about to do, and about how long that takes."""

import math

from ansatz.core.wrappers import unwrap
from vmc.operators.hamiltonian import Hamiltonian
from vmc.presets import costs
from vmc.training.lanczos_step import RELATIVE_COST
from vmc.training.plan import PlannedStage, RunPlan
from vmc.training.state import RunState

COMPILING_SECONDS = 10
# What a second core brings a pair state. The other models keep to one.
TWO_CORES = 1.5


def outline(plan: RunPlan, run: RunState) -> list[str]:
    """A line for each stage, and one for the time that is left, where that can be told."""
    stages = plan.stages[run.stage_index :]
    lines = [
        f"  {number}. {_described(stage)}"
        for number, stage in enumerate(stages, run.stage_index + 1)
    ]
    lines += ["  then a Lanczos step"] * plan.ends_with_lanczos
    seconds = sum(_seconds(plan, stage, run) for stage in stages)
    time = "" if math.isnan(seconds) else f", about {_minutes(seconds)} more on two fast cores"
    return [f"the plan{time}:", *lines]


def _minutes(seconds: float) -> str:
    return (
        f"{round(seconds / 60)} minutes" if seconds >= 90 else f"{round(seconds, -1):.0f} seconds"
    )


def _described(stage: PlannedStage) -> str:
    prepared, keys = stage.prepared, stage.model_table
    network, _, projection = unwrap(prepared.model)
    text = f"{prepared.end - prepared.start:,} steps of {network.name}"
    if keys.get("start") == "dmrg":
        text += f" after DMRG at a bond of {keys['bond']}"
    return text + (f", projected with up to {len(projection)} images" if projection else "")


def _seconds(plan: RunPlan, stage: PlannedStage, run: RunState) -> float:
    """NaN for a model that has not been timed."""
    hamiltonian, prepared, keys = plan.hamiltonian, stage.prepared, stage.model_table
    cost = costs.cost_of(hamiltonian, keys) if isinstance(hamiltonian, Hamiltonian) else None
    if cost is None or not isinstance(hamiltonian, Hamiltonian):
        return math.nan
    sampling, images = prepared.sampling, len(prepared.psi.projection or [None])
    if prepared.tabulating(stage.sector).step_plan.orbits:  # No state is evaluated twice.
        images = 1
    batches: float = prepared.end - max(prepared.start, run.steps_done)
    if stage is plan.stages[-1]:
        passes = 1 + plan.ends_with_lanczos * RELATIVE_COST
        batches += costs.MEASURING_SHARE * passes * sampling.final_batches
    seconds = batches * sampling.samples * cost.per_sample(images, sampling.samples)
    if keys.get("start") == "dmrg" and stage is not plan.stages[run.stage_index]:
        seconds += costs.dmrg_seconds(hamiltonian, keys["bond"])
    return COMPILING_SECONDS + seconds / (TWO_CORES if keys["kind"] in costs.PAIR_KINDS else 1)
