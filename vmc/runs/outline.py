"""What a run is about to do, and about how long that takes."""

import math

import jax

from ansatz.core.wrappers import unwrap
from ansatz.numerics.inspection import tree_bytes
from samplers.support.hardware import hardware
from vmc.engine.model_checks import PARAMETER_COPIES
from vmc.engine.prepared_stage import PreparedStage
from vmc.evolution.plan import EvolutionPlan
from vmc.operators.hamiltonian import Hamiltonian
from vmc.presets import costs
from vmc.support.formatting import count_text
from vmc.training.lanczos_step import RELATIVE_COST
from vmc.training.plan import PlannedStage, RunPlan

COMPILING_SECONDS = 10
# What a second core brings a pair state or a determinant. The other models keep to one.
TWO_CORES = 1.5
# With fewer, most of a large card's threads have no chain to work on.
GPU_SAMPLES = 4096
BASE_BYTES, BYTES_PER_STAGE, BYTES_PER_FINAL_SAMPLE = 6e8, 2e8, 140


def introduction(
    plan: RunPlan, stage: PreparedStage, stage_index: int, steps_done: int
) -> list[str]:
    """The space, the model, and what is left of the plan for a run that stands in this stage."""
    space, network = plan.hamiltonian.space, unwrap(stage.model).network
    rule = "a sign rule" if plan.sign_rule else "no sign rule"
    parameters = sum(leaf.size for leaf in jax.tree.leaves(stage.psi.params))
    lines = [
        f"{space}: {count_text(space.dimension)} states",
        *(plan.survey.announcements(plan.sector) if plan.survey else []),
        *plan.reasons,
        f"{network.name} with {parameters:,} parameters and {rule}",
    ]
    if network.own_fast_paths:
        lines.append(f"its own fast paths: {', '.join(network.own_fast_paths)}")
        if stage.step_plan.orbits:
            lines.append("at this size a table of all amplitudes takes the place of fast updates")
    if plan.starts_from_product:
        lines.append("starting from the best product state")
    return lines + _outline(plan, stage_index, steps_done)


def _outline(plan: RunPlan, stage_index: int, steps_done: int) -> list[str]:
    """A line for each stage, and one for the time that is left, where that can be told."""
    stages = plan.stages[stage_index:]
    lines = [f"  {n}. {_described(stage)}" for n, stage in enumerate(stages, stage_index + 1)]
    lines += ["  then a Lanczos step"] * plan.ends_with_lanczos
    seconds = sum(_seconds(plan, stage, stage is stages[0], steps_done) for stage in stages)
    time = "" if math.isnan(seconds) else f", about {_minutes(seconds)} more on two fast cores"
    return [f"the plan{time}:", *lines, *_how_to_spend_a_gpu(plan)]


def _how_to_spend_a_gpu(plan: RunPlan) -> list[str]:
    """A default plan is the same on any machine, and so it is small for a card."""
    request, sampling = plan.request, plan.stages[-1].prepared.sampling
    if hardware().is_cpu or sampling.samples >= GPU_SAMPLES or sampling.batches.is_exact:
        return []
    if plan.starts_from_dmrg:
        return ["DMRG does most of this plan on the CPU, so the GPU gains little at any effort"]
    cures = ['effort = "high"'] if request.effort != "high" and not request.stages else []
    cures.append(f"sampler.samples = {GPU_SAMPLES}")
    return [f"this plan is sized for a CPU: to make use of the GPU, set {' and '.join(cures)}"]


def expected_bytes(plan: RunPlan) -> float:
    """The libraries and their programs, and the largest arrays of any stage."""

    def of_stage(stage: PreparedStage) -> float:
        samples, params = stage.sampling.samples, stage.psi.params
        side = min(samples, sum(leaf.size for leaf in jax.tree.leaves(params)))
        rows = 0 if stage.psi.capability("gram") else min(samples, stage.psi.model_rows)
        final = BYTES_PER_FINAL_SAMPLE * samples * stage.sampling.final_batches
        return (PARAMETER_COPIES + 4 * rows) * tree_bytes(params) + 64 * side**2 + final

    arrays = max(of_stage(stage.prepared) for stage in plan.stages)
    return BASE_BYTES + BYTES_PER_STAGE * len(plan.stages) + arrays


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


def _seconds(plan: RunPlan, stage: PlannedStage, has_begun: bool, steps_done: int) -> float:
    """NaN for a model that has not been timed."""
    hamiltonian, prepared, keys = plan.hamiltonian, stage.prepared, stage.model_table
    cost = costs.cost_of(hamiltonian, keys) if isinstance(hamiltonian, Hamiltonian) else None
    if cost is None or not isinstance(hamiltonian, Hamiltonian):
        return math.nan
    sampling, images = prepared.sampling, len(prepared.psi.projection or [None])
    if prepared.tabulating(stage.sector).step_plan.orbits:  # No state is evaluated twice.
        images = 1
    batches: float = prepared.end - max(prepared.start, steps_done)
    if stage is plan.stages[-1]:
        passes = 1 + plan.ends_with_lanczos * RELATIVE_COST
        batches += costs.MEASURING_SHARE * passes * sampling.final_batches
    seconds = batches * sampling.samples * cost.per_sample(images, sampling.samples)
    if keys.get("start") == "dmrg" and not has_begun:
        seconds += costs.dmrg_seconds(hamiltonian, keys["bond"])
    has_threads = keys["kind"] in (*costs.PAIR_KINDS, *costs.DETERMINANT_KINDS)
    return COMPILING_SECONDS + seconds / (TWO_CORES if has_threads else 1)


def evolution_outline(plan: EvolutionPlan) -> list[str]:
    """What is about to evolve, and how."""
    space, track, integration = plan.hamiltonian.space, plan.tracks[0], plan.request.integration
    stage, lines = track.model(0).stage, [f"{space}: {count_text(space.dimension)} states"]
    if sizes := [layout.parameter_count for layout in track.ladder.layouts]:
        growth = f", and up to {sizes[-1]:,} as the residual grows" if sizes[1:] else ""
        lines.append(f"the start times a correlator state with {sizes[0]:,} parameters{growth}")
    else:
        count = sum(leaf.size for leaf in jax.tree.leaves(stage.psi.params))
        fitted = ", fitted to the start" if plan.targets[0] else ""
        lines.append(f"{stage.psi.model.name} with {count:,} parameters{fitted}")
    if plan.sources:
        lines.append(f"and a kicked copy for each of the sites {plan.sources}")
    if drives := [drive.name for drive in plan.schedule.drives]:
        lines.append(f"in time: {', '.join(drives)}")
    terms = "states summed exactly" if stage.step_plan.batches.is_exact else "samples per step"
    devices = f"{stage.step_plan.mesh.size} {jax.default_backend()}"
    how = f"by {integration.method}, with {stage.sampling.samples:,} {terms}, on {devices}"
    return [*lines, f"{len(integration.times):,} rows up to t = {integration.time:g}, {how}"]
