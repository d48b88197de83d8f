"""The verdict on an energy: how far above the level that was asked for it may lie, and the cure."""

from typing import NamedTuple

import numpy as np

from vmc.engine.measurement import Measurement
from vmc.engine.result import APPROXIMATE_BELOW, CONVERGED_BELOW, Verdict
from vmc.exact.product_states import best_product_state
from vmc.exact.wells import gain_from_other_wells, has_several_wells
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import Hamiltonian
from vmc.strategy.residual import estimated_excess
from vmc.support import activity
from vmc.training.plan import Job
from vmc.training.state import Progress

# Of the excess, the share that a cause must explain to be named.
TELLING_SHARE = 0.3
MORE_STEPS, FEWEST_STEPS = 4, 100
# In units of one over the energy scale.
STABLE_RATE = 0.4


class Judgement(NamedTuple):
    """evidence: estimates of (E − E₀)/scale by their source. The excess is the largest of them."""

    verdict: Verdict
    excess: float
    evidence: dict[str, float]
    warnings: list[str]


def judge(job: Job, progress: Progress, measurement: Measurement, exact: float | None) -> Judgement:
    """exact: the energy of the level that was asked for, within the run's own Sᶻ sector."""
    activity.doing("judging the result")
    found = {"error_bar": np.nan_to_num(measurement.error), **_other_sz(job, measurement)}
    if exact is None:
        found |= _without_exact_energy(job, progress, measurement)
    else:
        found["exact"] = abs(measurement.energy - exact)
    evidence = {source: max(float(size), 0) / measurement.scale for source, size in found.items()}
    excess = max(evidence.values())
    if excess < CONVERGED_BELOW:
        return Judgement("converged", excess, evidence, [])
    verdict: Verdict = "approximate" if excess < APPROXIMATE_BELOW else "unconverged"
    # The exact energy tells how far off a state is, and only the other evidence tells why.
    clues = found if exact is None else found | _lower_states(job, measurement)
    size = excess * measurement.scale
    causes = {source for source, clue in clues.items() if clue >= TELLING_SHARE * size}
    level = "level that was asked for" if not job.seeks_ground_state else "ground state"
    warning = (
        f"The result is {verdict}: it may lie about {size:.2g} from the {level}, whatever the "
        f"error bar says. {_cure(job, progress, measurement, causes, size)}"
    )
    return Judgement(verdict, excess, evidence, [warning])


def _without_exact_energy(
    job: Job, progress: Progress, measurement: Measurement
) -> dict[str, float]:
    found = {"residual": estimated_excess(progress.leg, progress.state, measurement)}
    found |= _lower_states(job, measurement)
    if measurement.is_doubtful:
        found["sampling"] = _doubt(measurement)
    if job.unsearched_symmetries:
        found["level_order"] = _doubt(measurement)
    return found


def _doubt(measurement: Measurement) -> float:
    """For a doubt that has no size: just enough to rule out the best verdict."""
    return CONVERGED_BELOW * measurement.scale * (1 + 1e-9)


def _lower_states(job: Job, measurement: Measurement) -> dict[str, float]:
    """How far above other states this one lies. An excited state has a small variance too."""
    hamiltonian = job.hamiltonian
    if not job.seeks_ground_state:
        return {}
    if isinstance(hamiltonian, ContinuousHamiltonian):
        if not has_several_wells(hamiltonian):
            return {}
        gain = gain_from_other_wells(hamiltonian, measurement.configs, measurement.weights)
        return {"other_well": gain}
    best = best_product_state(hamiltonian)
    if hamiltonian.space.total_sz is None:
        return {"product_state": measurement.energy - best.energy}
    if not hamiltonian.space.holds(best.config):
        return {}
    classical = hamiltonian.elements.diagonal(best.config[None])[0].real
    return {"product_state": measurement.energy - classical}


def _other_sz(job: Job, measurement: Measurement) -> dict[str, float]:
    """How far another Sᶻ sector lies lower, or may, unless the user has chosen the sector."""
    survey, own, energy = job.sz_survey, job.hamiltonian.space.total_sz, measurement.energy
    if not survey:
        return {}
    if survey.is_unmeasured(own):
        if not (job.seeks_ground_state and isinstance(job.hamiltonian, Hamiltonian)):
            return {"other_sz": _doubt(measurement)}
        above_product = energy - best_product_state(job.hamiltonian).energy
        return {"other_sz": max(above_product, _doubt(measurement))}
    if not (lowest := survey.level(survey.lowest)):
        return {}
    above = 0 if own == survey.lowest else energy - lowest.energy - 2 * lowest.uncertainty
    return {"other_sz": max(above, 0 if own is None else survey.possible_gain(own))}


def _cure(
    job: Job, progress: Progress, measurement: Measurement, causes: set[str], size: float
) -> str:
    hamiltonian, survey = job.hamiltonian, job.sz_survey
    choose_sz = 'Set total_sz = "lowest"'
    if not job.takes_total_sz:
        choose_sz += ', with every term under model = "custom"'
    if "other_sz" in causes and survey and survey.is_excited:
        return "The next level lies in another Sz sector, or may, as the other warnings say."
    if "other_sz" in causes and survey and not survey.narrowed:
        return f"Another Sz sector lies lower, or may. {choose_sz}."
    if "other_sz" in causes:
        return "Another Sz sector may lie lower. Set total_sz to each in turn, and compare."
    if "other_well" in causes:
        return (
            "The state misses a well of the potential that the ground state occupies. Set "
            'ansatz.kind = "wells_flow", or raise its ansatz.wells.'
        )
    if measurement.error > size / 2:
        return "The error bar is too large to tell more. Raise sampler.final_samples."
    if causes <= {"sampling", "level_order", "error_bar"}:
        return "The other warnings say why."
    is_falling = _fall(progress) > TELLING_SHARE * size or len(progress.history) < FEWEST_STEPS
    has_sectors = isinstance(hamiltonian, Hamiltonian) and hamiltonian.has_sz_sectors
    if has_sectors and hamiltonian.space.total_sz is None and not (job.lower or is_falling):
        return f"Training across Sz sectors sticks between them. {choose_sz}."
    optimizer = progress.leg.optimizer
    stable = STABLE_RATE / hamiltonian.energy_scale
    if optimizer.optax == "sgd" and (optimizer.learning_rate or 0) > 2 * stable:
        return (
            "Steps this long overshoot on the largest terms of H. Leave optimizer.learning_rate "
            f"out, or set it below {stable:.2g}."
        )
    steps = max(MORE_STEPS * len(progress.history), 1000)
    longer = f"run again in a new folder with optimizer.steps = {steps}"
    if "product_state" in causes and job.model_table.get("start") != "product":
        return (
            "A mere product state lies lower, so training has stuck or stopped too soon. Use the "
            f'built-in RBM with ansatz.start = "product", or {longer}.'
        )
    if is_falling:
        return f"The energy was still falling, so {longer}."
    if job.lower and not any(job.stages[-1].symmetry.asked):  # type: ignore[union-attr]
        return 'Training may have found a higher level. Set each key of [symmetry] to "auto".'
    return (
        "The energy has settled, so this model goes no lower from this start. Use a larger one"
        f"{_larger(job)}, or another seed."
    )


def _fall(progress: Progress) -> float:
    """From the second quarter of the last stage to its last quarter."""
    rows = progress.history[progress.leg.start :]
    energies = np.array([row["energy"] for row in rows if row["energy"] is not None])
    if len(energies) < 4:
        return np.inf
    _, second, _, last = map(np.median, np.array_split(energies, 4))
    return float(second - last)


def _larger(job: Job) -> str:
    key = next((key for key in ("alpha", "width", "hidden") if key in job.model_table), None)
    size = f", as with ansatz.{key} = {2 * job.model_table[key]:g}" if key else ""
    is_spins = isinstance(job.hamiltonian, Hamiltonian)
    is_projected = any(stage.symmetry and stage.symmetry.asked for stage in job.stages)
    return f"{size}, or a projection under [symmetry]" if is_spins and not is_projected else size
