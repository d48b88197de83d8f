"""What a run is about to do, and about how long that takes."""

import math

from ansatz.core.wrappers import unwrap
from ansatz.numerics.inspection import tree_bytes
from samplers.support.hardware import hardware
from vmc.engine.model_checks import PARAMETER_COPIES
from vmc.engine.prepared_stage import PreparedStage
from vmc.families.costs import MEASURING_SHARE
from vmc.support.efforts import level
from vmc.support.formatting import count_text
from vmc.training.ending import budget
from vmc.training.further import may_go_on
from vmc.training.lanczos_step import RELATIVE_COST, second_cost
from vmc.training.plan import PlannedStage, RunPlan
from vmc.training.progress import stage_seconds
from vmc.training.symmetry_sectors import likely_trials, trial_steps

COMPILING_SECONDS = 10
# What a second core brings a pair state or a determinant. The other models keep to one.
TWO_CORES = 1.5
# With fewer, most of a large card's threads have no chain to work on.
GPU_SAMPLES = 4096
# A smaller system ends close to its exact energy on the default plan.
GPU_SITES = 24
BASE_BYTES, BYTES_PER_STAGE, BYTES_PER_FINAL_SAMPLE = 6e8, 2e8, 140


def introduction(
    plan: RunPlan, stage: PreparedStage, stage_index: int, steps_done: int
) -> list[str]:
    """The space, the model, and what is left of the plan for a run that stands in this stage."""
    space, network = plan.hamiltonian.space, unwrap(stage.model).network
    survey, rule = plan.request.survey, "a sign rule" if plan.sign_rule else "no sign rule"
    lines = [
        f"{space}: {count_text(space.dimension)} states",
        *(survey.announcements(plan.sector) if survey else []),
        *plan.request.reasons,
        f"{network.name} with {stage.parameter_count:,} parameters and {rule}",
    ]
    if network.own_fast_paths:
        lines.append(f"its own fast paths: {', '.join(network.own_fast_paths)}")
        if stage.step_plan.orbits:
            lines.append("at this size a table of all amplitudes takes the place of fast updates")
    if plan.family.starts_classical and plan.params is None:
        lines.append("starting from the best product state")
    return lines + _outline(plan, stage_index, steps_done)


def _outline(plan: RunPlan, stage_index: int, steps_done: int) -> list[str]:
    """A line for each stage, and one for the time that is left, where that can be told."""
    stages = plan.stages[stage_index:]
    lines = [f"  {n}. {described(stage)}" for n, stage in enumerate(stages, stage_index + 1)]
    if may_go_on(plan):
        most = _minutes(plan.request.reserve.seconds / _cores(plan))
        time = f", for up to about {most} on top" if plan.family.cost(plan.hamiltonian) else ""
        lines.append(f"  then further stages while they pay{time}")
    lanczos = "two Lanczos steps" if plan.request.lanczos == 2 else "a Lanczos step"
    lines += [f"  then {lanczos}"] * plan.ends_with_lanczos
    indices = range(stage_index, len(plan.stages))
    seconds = sum(_seconds(plan, index, index == stage_index, steps_done) for index in indices)
    if plan.may_project:
        lines.append("  then a projection by Green's function Monte Carlo")
        seconds += COMPILING_SECONDS + budget(plan) / TWO_CORES / (
            1 if plan.sectors.is_positive else 2
        )
    time = "" if math.isnan(seconds) else f", about {_minutes(seconds)} more on two fast cores"
    return [f"the plan{time}:", *lines, *_how_to_spend_a_gpu(plan)]


def _how_to_spend_a_gpu(plan: RunPlan) -> list[str]:
    """A default plan is the same on any machine, and so it is small for a card."""
    request, sampling = plan.request, plan.stages[-1].prepared.sampling
    if hardware().is_cpu or sampling.batches.is_exact or plan.hamiltonian.n_sites < GPU_SITES:
        return []
    if plan.family.solver:
        return [f"{plan.family.solver} does most of this plan on the CPU, whatever the effort"]
    cures = (
        ['effort = "high"'] if level(request.effort) != "high" and not plan.has_own_stages else []
    )
    cures += [f"sampler.samples = {GPU_SAMPLES}"] * (sampling.samples < GPU_SAMPLES)
    advice = f"this plan is sized for a CPU: to make use of the GPU, set {' and '.join(cures)}"
    return [advice] if cures else []


def expected_bytes(plan: RunPlan) -> float:
    """The libraries and their programs, and the largest arrays of any stage."""

    def of_stage(stage: PreparedStage) -> float:
        samples, params = stage.sampling.samples, stage.psi.params
        side = min(samples, stage.parameter_count)
        rows = 0 if stage.psi.fast_gram else min(samples, stage.psi.model_rows)
        final = BYTES_PER_FINAL_SAMPLE * samples * stage.sampling.final_batches
        return (PARAMETER_COPIES + 4 * rows) * tree_bytes(params) + 64 * side**2 + final

    arrays = max(of_stage(stage.prepared) for stage in plan.stages)
    return BASE_BYTES + BYTES_PER_STAGE * len(plan.stages) + arrays


def _minutes(seconds: float) -> str:
    if seconds >= 90:
        return f"{round(seconds / 60)} minutes"
    return f"{round(seconds, -1):.0f} seconds"


def described(stage: PlannedStage) -> str:
    prepared = stage.prepared
    network, _, projection = unwrap(prepared.model)
    text = f"{prepared.end - prepared.start:,} steps of {network.name}"
    if solver := stage.family.solver:
        text += f" after {solver}"
    return text + (f", projected with up to {len(projection)} images" if projection else "")


def _seconds(plan: RunPlan, index: int, has_begun: bool, steps_done: int) -> float:
    """NaN for a model that has not been timed."""
    prepared, family = plan.stages[index].prepared, plan.stages[index].family
    if not (cost := family.cost(plan.hamiltonian)):
        return math.nan
    batches: float = prepared.end - max(prepared.start, steps_done)
    if index == len(plan.stages) - 1:
        second = second_cost(plan.request.lanczos, prepared.sampling.batches.is_exact)
        passes = 1 + plan.ends_with_lanczos * RELATIVE_COST * (1 + second)
        batches += MEASURING_SHARE * passes * prepared.sampling.final_batches
    trials = 0 if has_begun else likely_trials(plan, index)
    batches += trials * trial_steps(plan, index)
    seconds = stage_seconds(plan, index, batches) + (0 if has_begun else cost.solver)
    return max(trials, 1) * COMPILING_SECONDS + seconds / _cores(plan)


def _cores(plan: RunPlan) -> float:
    return TWO_CORES if plan.family.has_threads else 1
