"""Which total Sᶻ holds the lowest state: by a theorem, by diagonalisation, or by short trials."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ansatz.core.wrappers import InSector
from vmc.engine.measurement import measure_energy
from vmc.engine.stages import Stage
from vmc.exact.diagonalization import diagonalize, is_quick
from vmc.exact.dmrg import SETTLED, first_state, swept
from vmc.exact.operator_chain import is_narrow
from vmc.exact.product_states import best_product_state
from vmc.exact.sz_theorems import proven_sector
from vmc.operators.hamiltonian import Hamiltonian, with_sz_sectors
from vmc.operators.signs import Signs
from vmc.presets.ladders import has_ladder
from vmc.presets.networks import mps
from vmc.sampling.settings import Metropolis
from vmc.strategy.residual import estimated_excess
from vmc.strategy.symmetry_sectors import enter_best_sector
from vmc.strategy.trials import TRIAL_STEPS, trial
from vmc.support import activity
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.training.plan import RunPlan
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest
from vmc.training.sz_survey import Level, Method, SzSurvey

# A check of a run's sector gives each trial this share of the run's steps, if that is enough.
TRIAL_SHARE, FEWEST_TRIAL_STEPS = 0.15, 40
# With no proposals s → −s, the trials of all sectors share one compiled step.
TRIAL_SAMPLER = Metropolis(samples=256, moves="exchange", thermalization=20, final_samples=4096)
TRIAL_BOND = 32
DEGENERATE = 1e-8
# Of the scale. A state that is further from any eigenstate says little of where the lowest one is.
LARGEST_TRUSTED_EXCESS = 0.1


def _by_trial(hamiltonian: Hamiltonian, symmetry: Symmetry, steps: int) -> tuple[float, float]:
    """The energy of a small RBM less its estimated excess, and the uncertainty of that.

    The excess is taken as known to a half, and the energy to two error bars.
    """
    model = {"alpha": hamiltonian.space.levels - 1, "bias": True}
    settings = Stage(steps=0, sampler=TRIAL_SAMPLER, symmetry=symmetry)
    request = RunRequest(hamiltonian=hamiltonian, model=model, settings=settings, steps=steps)
    start = enter_best_sector(plan_run(request), 0, None)
    state, _ = trial(start.stage, start.state, steps)
    measurement = measure_energy(start.stage, state)
    excess = estimated_excess(start.stage, state, measurement)
    excess = min(excess, LARGEST_TRUSTED_EXCESS * measurement.scale)
    return measurement.energy - excess, excess / 2 + 2 * measurement.error


def _by_dmrg(hamiltonian: Hamiltonian) -> tuple[float, float]:
    """The energy at a small bond, and what the last doubling of that bond gained."""
    model = mps(hamiltonian, Signs(None, False), bond=TRIAL_BOND)
    _, (*_, before, energy) = swept(hamiltonian, model, first_state(hamiltonian, model, 0))
    scale = hamiltonian.scale_of(energy - hamiltonian.constant)
    return energy, max(before - energy, SETTLED * scale)


def _all_sectors(hamiltonian: Hamiltonian, symmetry: Symmetry) -> list[float]:
    """Those with a state of this symmetry. If H is even under s → −s, none that is negative."""
    highest = hamiltonian.space.highest_sz
    lowest = hamiltonian.smallest_sz if hamiltonian.is_even else -highest
    sectors = np.arange(lowest, highest + 0.5).tolist()
    if hamiltonian.space.is_constrained:
        sectors = [sz for sz in sectors if hamiltonian.in_sector(sz).space.dimension]
    if not symmetry.asked:
        return sectors
    named = Symmetries(hamiltonian, [symmetry]).sector(symmetry)
    return [sz for sz in sectors if not named.is_empty(hamiltonian.in_sector(sz).space)]


class _Search:
    """steps: of each trial, or None to diagonalise every sector."""

    def __init__(self, hamiltonian: Hamiltonian, symmetry: Symmetry, steps: int | None) -> None:
        self._hamiltonian, self._symmetry, self._steps = hamiltonian, symmetry, steps
        self.sectors = _all_sectors(hamiltonian, symmetry)
        self.levels: dict[float, Level] = {}

    def look_at(self, sectors: Iterable[float]) -> bool:
        """Returns whether any of them was new."""
        new = sorted(({*sectors} & {*self.sectors}) - {*self.levels})
        for total_sz in new:
            activity.doing(f"looking for the lowest state with total_sz = {total_sz:g}")
            hamiltonian = self._hamiltonian.in_sector(total_sz)
            if self._steps is None or is_quick(hamiltonian):
                energy, uncertainty = diagonalize(hamiltonian, self._symmetry).energy, 0.0
            elif is_narrow(hamiltonian) and not self._symmetry.asked:
                energy, uncertainty = _by_dmrg(hamiltonian)
            else:
                energy, uncertainty = _by_trial(hamiltonian, self._symmetry, self._steps)
            self.levels[total_sz] = Level(total_sz, energy, uncertainty)
        return bool(new)

    def lowest(self, own: float | None) -> float:
        """Of equally low sectors: `own`, or the one nearest to zero that is not negative."""
        floor = min(level.energy for level in self.levels.values())
        floor += DEGENERATE * self._hamiltonian.energy_scale
        equal = [total_sz for total_sz, level in self.levels.items() if level.energy <= floor]
        return min(equal, key=lambda total_sz: (total_sz != own, abs(total_sz), -total_sz))

    def likely(self) -> list[float]:
        """The default sector, the polarised ones, and that of the best product state."""
        mean_field = best_product_state(self._hamiltonian).total_sz
        if self._hamiltonian.is_even:
            mean_field = abs(mean_field)
        nearest = min(self.sectors, key=lambda total_sz: abs(total_sz - mean_field))
        return [self._hamiltonian.smallest_sz, self.sectors[0], self.sectors[-1], nearest]


def survey_sectors(
    hamiltonian: Hamiltonian,
    asked: Any,
    own: float | None,
    steps: int | None,
    own_energy: float | None = None,
    symmetry: Symmetry | None = None,
    is_excited: bool = False,
) -> SzSurvey:
    """Look for the sector in which the level that was asked for lies lowest.

    asked: what total_sz was: "any", "lowest" or "default".
    own: the sector that the run is in regardless, if any, and `own_energy` its exact energy.
    steps: of each trial, or None to diagonalise every sector.
    symmetry: the quantum numbers that the level must have.
    is_excited: whether the level is to lie above other states of the run's own sector.
    """
    found = functools.partial(SzSurvey, asked=asked, is_excited=is_excited)
    symmetry = symmetry or Symmetry()
    if symmetry.spin_inversion != "none":  # No other sector has that quantum number.
        return found(method="a theorem", lowest=hamiltonian.smallest_sz)
    proven = proven_sector(hamiltonian, of_ground_state=not (symmetry.asked or is_excited))
    if proven is not None and own in (None, proven):
        return found(method="a theorem", lowest=proven)
    is_exact = steps is None or is_quick(hamiltonian.in_sector(hamiltonian.smallest_sz))
    can_try = not is_excited and (steps or 0) >= FEWEST_TRIAL_STEPS
    if not (is_exact or can_try) or (is_excited and own_energy is None):
        if proven is not None:
            return found(method="a theorem", lowest=proven)
        return found(method="nothing", lowest=hamiltonian.smallest_sz if own is None else own)

    search = _Search(hamiltonian, symmetry, steps)
    if own is not None and own_energy is not None:
        search.levels[own] = Level(own, own_energy, 0.0)
    method: Method
    if proven is not None and own is not None:
        search.look_at([own, proven])
        method, lowest = "a theorem", proven
    elif is_exact:
        search.look_at(search.sectors)
        method, lowest = "diagonalisation", search.lowest(own)
    else:
        search.look_at(search.likely())
        lowest = search.lowest(own)
        # A check of the run's own sector ends at the first that is lower.
        while own in (None, lowest) and search.look_at([lowest - 1, lowest + 1]):
            lowest = search.lowest(own)
        method = "short trials"
    return found(method=method, lowest=lowest, levels=tuple(sorted(search.levels.values())))


def with_sz_survey(plan: RunPlan) -> RunPlan:
    """The plan with its survey of the sectors, or a new plan in the lowest if the run may move."""
    hamiltonian = with_sz_sectors(plan.request.hamiltonian)
    if hamiltonian is None:
        return plan
    asked = hamiltonian.requested_sz
    if asked is None:
        return with_default_sector_checked(plan)
    if asked == "lowest" or (asked == "any" and _may_narrow(plan)):
        return _in_lowest_sector(plan, hamiltonian)
    if asked == "any" and plan.seeks_ground_state and not is_quick(hamiltonian):
        survey = survey_sectors(hamiltonian, "any", None, _steps_for_check(plan))
        return dataclasses.replace(plan, sz_survey=survey)
    return plan


def with_default_sector_checked(plan: RunPlan) -> RunPlan:
    """The plan of a run whose total_sz was left out, with its survey."""
    return dataclasses.replace(plan, sz_survey=_own_sector_checked(plan, "default"))


def _may_narrow(plan: RunPlan) -> bool:
    """Whether "any" may be trained in the lowest sector: only if the user chose nothing wider."""
    request = plan.request
    is_ours = request.is_built_in or isinstance(request.model, InSector)
    has_flips = any(_flips_spins(stage.settings.sampler) for stage in plan.stages)
    spans_sectors = has_flips or plan.lower or plan.named_symmetry.spin_inversion != "none"
    return request.takes_total_sz and is_ours and not spans_sectors


def _flips_spins(sampler: Any) -> bool:
    if not isinstance(sampler, Metropolis):
        return False
    return sampler.moves == "flip" or (isinstance(sampler.moves, dict) and "flip" in sampler.moves)


def _in_lowest_sector(plan: RunPlan, hamiltonian: Hamiltonian) -> RunPlan:
    asked = hamiltonian.requested_sz
    # An excited state goes where the states below it are, which is the ground state's sector.
    symmetry = Symmetry() if plan.lower else plan.named_symmetry
    survey = survey_sectors(hamiltonian, asked, None, TRIAL_STEPS, symmetry=symmetry)
    if survey.lowest != plan.hamiltonian.space.charges.get("total_sz"):
        narrowed = hamiltonian.in_sector(float(survey.lowest))
        plan = plan_run(dataclasses.replace(plan.request, hamiltonian=narrowed))
    if plan.lower:
        survey = _own_sector_checked(plan, asked) or survey
    return dataclasses.replace(plan, sz_survey=dataclasses.replace(survey, narrowed=True))


def _own_sector_checked(plan: RunPlan, asked: Any) -> SzSurvey | None:
    """The plan's own sector, set against the others, if there are any."""
    hamiltonian = with_sz_sectors(plan.hamiltonian)
    if hamiltonian is None:
        return None
    if plan.lower:
        plan.lower.check()
    exact = plan.exact_state(-1)
    return survey_sectors(
        hamiltonian,
        asked,
        own=hamiltonian.space.total_sz,
        steps=_steps_for_check(plan),
        own_energy=exact.energy if exact else None,
        symmetry=plan.named_symmetry,
        is_excited=plan.lower is not None,
    )


def _steps_for_check(plan: RunPlan) -> int:
    steps = min(round(TRIAL_SHARE * plan.total_steps), TRIAL_STEPS)
    # A ladder's steps are few, and cost far more than a trial's.
    return max(steps, FEWEST_TRIAL_STEPS) if has_ladder(plan.model_table) else steps
