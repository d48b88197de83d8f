"""The verdict on an energy: how far above the level that was asked for it may lie, and the cure."""

import math
from typing import NamedTuple, cast

import jax
import numpy as np

from ansatz.core.particle_signs import fermion_modes
from ansatz.derivatives.batched import log_amplitudes
from vmc.engine.measurement import Measurement
from vmc.engine.result import APPROXIMATE_BELOW, CONVERGED_BELOW, Verdict
from vmc.exact.operator_chain import is_narrow
from vmc.exact.product_states import best_product_state, product_bound
from vmc.exact.wells import gain_from_other_wells, has_several_wells
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice, with_open_sector
from vmc.operators.particles.hamiltonian import ParticleHamiltonian, of_fermions
from vmc.operators.particles.mean_field import fermi_gap, lowest_orbitals
from vmc.projection.control import CLEAR
from vmc.projection.result import GFMCResult
from vmc.support import activity
from vmc.support.efforts import MULTIPLES, multiple
from vmc.training.plan import RunPlan
from vmc.training.plan_warnings import unsearched_symmetries
from vmc.training.residual import estimated_excess
from vmc.training.state import RunState

# Of the excess, the share that a cause must explain to be named.
TELLING_SHARE = 0.3
MORE_STEPS, FEWEST_STEPS = 4, 100
# In units of one over the energy scale.
STABLE_RATE = 0.4
# A state whose mean sign, beside the sign rule, is below this has learned signs of its own.
LEAST_MEAN_SIGN = 0.9
# How far apart the lowest levels of a frustrated magnet lie, in units of one site's energy.
LEVEL_SPACING = 0.25


class Judgement(NamedTuple):
    """evidence: estimates of (E − E₀)/scale by their source. The excess is the largest of them."""

    verdict: Verdict
    excess: float
    evidence: dict[str, float]
    warnings: list[str]


def judge(
    plan: RunPlan,
    run: RunState,
    measurement: Measurement,
    exact: float | None,
    projected: GFMCResult | None = None,
) -> Judgement:
    """The verdict on a measured energy, with a warning that names the cure unless it is the best.

    exact: the energy of the level that was asked for, within the run's own sector.
    projected: a projection of the state. An exact one turns the estimate into a measurement.
    """
    activity.doing("judging the result")
    found = {"error_bar": np.nan_to_num(measurement.error), **_other_sz(plan, measurement)}
    if exact is None:
        found |= _without_exact_energy(plan, run, measurement, projected)
    else:
        found["exact"] = abs(measurement.energy - exact)
    evidence = {source: max(float(size), 0) / measurement.scale for source, size in found.items()}
    excess = max(evidence.values())
    if excess < CONVERGED_BELOW:
        return Judgement("converged", excess, evidence, [])
    verdict: Verdict = "approximate" if excess < APPROXIMATE_BELOW else "unconverged"
    # The exact energy tells how far off a state is, and only the other evidence tells why.
    clues = found if exact is None else found | _lower_states(plan, measurement)
    size = excess * measurement.scale
    if clues.get("learned_signs", 0) < max(clues.values()):  # Cure the larger doubt first.
        clues.pop("learned_signs", None)
    causes = {source for source, clue in clues.items() if clue >= TELLING_SHARE * size}
    level = "level that was asked for" if not plan.seeks_ground_state else "ground state"
    cure = _cure(plan, run, measurement, causes, size)
    if (
        projected
        and projected.kind == "exact"
        and max(found, key=found.__getitem__) == "projection"
    ):
        warning = (
            f"The trained state is {verdict}: it lies {size:.2g} above the projected energy. That "
            f"matters only for what is measured in the state itself. {cure}"
        )
    else:
        warning = (
            f"The result is {verdict}: it may lie about {size:.2g} from the {level}, whatever the "
            f"error bar says. {cure}"
        )
    return Judgement(verdict, excess, evidence, [warning])


def _without_exact_energy(
    plan: RunPlan, run: RunState, measurement: Measurement, projected: GFMCResult | None
) -> dict[str, float]:
    if projected is None:
        return _estimated(plan, run, measurement)
    gain, error = measurement.energy - projected.energy, projected.error
    is_clear = gain > CLEAR * math.hypot(error, np.nan_to_num(measurement.error))
    if projected.kind != "exact":  # The ground state lies at least this far down.
        return _estimated(plan, run, measurement) | {"projection": gain * is_clear}
    # A state from DMRG can be nearer to the ground state than a projection can tell.
    if not is_clear and max((found := _estimated(plan, run, measurement)).values()) < error:
        return found
    return {"projection": max(gain, error)} | _lower_states(plan, measurement)


def _estimated(plan: RunPlan, run: RunState, measurement: Measurement) -> dict[str, float]:
    found = {"residual": estimated_excess(run.stage, run.state, measurement)}
    found |= _lower_states(plan, measurement)
    if measurement.is_doubtful:
        found["sampling"] = _unknown_excess(measurement)
    if unsearched_symmetries(plan):
        found["level_order"] = _unknown_excess(measurement)
    if plan.family.solver and plan.seeks_ground_state:
        lowest, is_confirmed = plan.family.lowest_start(plan.hamiltonian, plan.request.seed)
        least = 0 if is_confirmed else _unknown_excess(measurement)
        found["other_start"] = max(measurement.energy - lowest, least)
    if _may_be_another_level(plan, run, measurement):
        found["learned_signs"] = LEVEL_SPACING * measurement.scale / plan.hamiltonian.n_sites
    return found


def _may_be_another_level(plan: RunPlan, run: RunState, measurement: Measurement) -> bool:
    """Whether nothing says that the eigenstate near this state is the ground state.

    Two states with nearly the same signs cannot be orthogonal, so one that keeps to the sign rule
    is safe. One that has learned its signs can settle on any low level, with a residual as small.
    """
    is_sector_settled = run.sector.labels and not run.notes
    if plan.sectors.is_positive or is_sector_settled or not plan.seeks_ground_state:
        return False
    # The solver's starts have been compared.
    if plan.family.solver and is_narrow(cast(LatticeHamiltonian, plan.hamiltonian)):
        return False
    configs, weights = measurement.few_samples()
    are_fermions = fermion_modes(np.arange(configs.shape[1]), plan.hamiltonian.space.boson_stride)
    if not np.all(are_fermions):  # The signs of the bosons' clouds are built in, and not learned.
        configs = np.where(are_fermions, configs, configs.min(axis=0))
    phases = np.asarray(log_amplitudes(jax.device_get(run.state.psi), configs)).imag
    if fermions := of_fermions(plan.hamiltonian):
        if (free := _free_phases(fermions, configs[:, are_fermions])) is None:
            return True
        phases = phases - free
    elif angles := plan.sign_rule or plan.sectors.signs.angles:
        phases = phases - configs @ np.array(angles) / 2
    return bool(abs(weights @ np.exp(1j * phases)) < LEAST_MEAN_SIGN)


def _free_phases(hamiltonian: ParticleHamiltonian, configs: np.ndarray) -> np.ndarray | None:
    """Those of the Fermi sea, which stand for a sign rule, or None if its shell is open."""
    one_body, numbers = hamiltonian.mean_field.free_levels(), hamiltonian.space.numbers
    if not numbers or fermi_gap(one_body, numbers) < 1e-6 * hamiltonian.energy_scale:
        return None
    orbitals = lowest_orbitals(one_body, numbers)
    return np.angle([np.linalg.slogdet(orbitals[config > 0])[0] for config in configs])


def _unknown_excess(measurement: Measurement) -> float:
    """The excess that stands for a doubt of no known size: it just rules out converged."""
    return CONVERGED_BELOW * measurement.scale * (1 + 1e-9)


def _lower_states(plan: RunPlan, measurement: Measurement) -> dict[str, float]:
    """How far above other states this one lies. An excited state has a small variance too."""
    if not plan.seeks_ground_state:
        return {}
    if has_several_wells(plan.hamiltonian):
        wells = cast(ContinuousHamiltonian, plan.hamiltonian)
        gain = gain_from_other_wells(wells, measurement.configs, measurement.weights)
        return {"other_well": gain}
    hamiltonian = on_lattice(plan.hamiltonian)
    bound = product_bound(hamiltonian) if hamiltonian else None
    return {} if bound is None else {"product_state": measurement.energy - bound}


def _other_sz(plan: RunPlan, measurement: Measurement) -> dict[str, float]:
    """How far another sector lies lower, or may, unless the user has chosen the sector."""
    if not (survey := plan.request.survey):
        return {}
    hamiltonian = cast(LatticeHamiltonian, plan.hamiltonian)
    own, energy = plan.sector, measurement.energy
    if survey.is_unmeasured(own):
        if not plan.seeks_ground_state or hamiltonian.space.is_fermionic:
            return {"other_sz": _unknown_excess(measurement)}
        above_product = energy - best_product_state(hamiltonian).energy
        return {"other_sz": max(above_product, _unknown_excess(measurement))}
    if not (lowest := survey.level(survey.lowest)):
        return {}
    above = 0 if own == survey.lowest else energy - lowest.energy - 2 * lowest.uncertainty
    return {"other_sz": max(above, 0 if own is None else survey.possible_gain(own))}


def _cure(
    plan: RunPlan, run: RunState, measurement: Measurement, causes: set[str], size: float
) -> str:
    hamiltonian, survey = plan.hamiltonian, plan.request.survey
    spanning = with_open_sector(hamiltonian)
    one_sector = f"Give {spanning.sector_key} a number." if spanning else ""
    if spanning and spanning.sector_key == "total_sz":
        one_sector = 'Set total_sz = "lowest".'
    if "other_sz" in causes and survey:
        cure = one_sector or "The other warnings say which."
        return f"Another sector of {survey.key} lies lower, or may. {cure}"
    if "other_start" in causes:
        return (
            "DMRG ends in different states from different starts, so a lower one may exist. Try "
            "other seeds, each in a new folder, and compare."
        )
    if "other_well" in causes:
        return (
            "The state misses a well of the potential that the ground state occupies. Set "
            'ansatz.kind = "wells_flow", or raise its ansatz.wells.'
        )
    if "learned_signs" in causes:
        return (
            "The state has learned signs of its own, so it may have settled on a level above the "
            "lowest. Name each likely sector under [symmetry], or try other seeds, and compare."
        )
    if measurement.error > size / 2:
        return "The error bar is too large to tell more. Raise sampler.final_samples."
    if causes <= {"sampling", "level_order", "error_bar"}:
        return "The other warnings say why."
    effort, has_schedule = plan.request.effort, plan.family.holds_signs and plan.family.is_scheduled
    if has_schedule and "product_state" not in causes:
        names = [f'"{name}"' for name, size in MULTIPLES.items() if size > multiple(effort)]
        higher = names[0] if names else f"{MORE_STEPS * multiple(effort):g}"
        return f"Set effort = {higher}. In the same folder, that goes on from this state."
    is_falling = _fall(run) > TELLING_SHARE * size or run.steps_done < FEWEST_STEPS
    if spanning and not (plan.lower or is_falling):
        return f"Training across sectors sticks between them. {one_sector}"
    optimizer = run.stage.optimizer
    stable = STABLE_RATE / hamiltonian.energy_scale
    if optimizer.optax == "sgd" and (optimizer.learning_rate or 0) > 2 * stable:
        return (
            "Steps this long overshoot on the largest terms of H. Leave optimizer.learning_rate "
            f"out, or set it below {stable:.2g}."
        )
    steps = max(MORE_STEPS * run.steps_done, 1000)
    longer = f"run again in a new folder with optimizer.steps = {steps}"
    if "product_state" in causes and not plan.family.starts_classical:
        return (
            "A mere product state lies lower, so training has stuck or stopped too soon. Use the "
            f'built-in RBM with ansatz.start = "product", or {longer}.'
        )
    if is_falling:
        return f"The energy was still falling, so {longer}. Or raise effort in the same folder."
    if plan.lower and not plan.symmetry(-1).asked:
        return 'Training may have found a higher level. Set each key of [symmetry] to "auto".'
    return (
        "The energy has settled, so this model goes no lower from this start. Use a larger one"
        f"{_larger(plan)}, or another seed."
    )


def _fall(run: RunState) -> float:
    """How far the energy fell from the second quarter of the last stage to its last quarter."""
    rows = run.stage_history
    energies = np.array([row["energy"] for row in rows if row["energy"] is not None])
    if len(energies) < 4:
        return np.inf
    _, second, _, last = map(np.median, np.array_split(energies, 4))
    return float(second - last)


def _larger(plan: RunPlan) -> str:
    family = plan.stages[-1].family
    key = family.size_key
    size = f", as with ansatz.{key} = {2 * family.keys[key]:g}" if key else ""
    can_project = on_lattice(plan.hamiltonian) and not plan.is_projected
    return f"{size}, or a projection under [symmetry]" if can_project else size
