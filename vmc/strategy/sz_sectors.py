"""Which total Sᶻ holds the ground state: by a theorem, by diagonalisation, or by short trials."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vmc import activity
from vmc.exact import diagonalize, is_quick
from vmc.hamiltonian import Hamiltonian
from vmc.job import Job
from vmc.measurement import measure_energy
from vmc.product_states import best_product_state
from vmc.progress import begin
from vmc.sampling import Metropolis
from vmc.stages import Stage
from vmc.strategy.residual import estimated_excess
from vmc.strategy.sz_theorems import proven_sector
from vmc.symmetry import Symmetry
from vmc.sz_survey import Level, Method, SzSurvey
from vmc.trials import TRIAL_STEPS, trial

# A check of a run's sector gives each trial this share of the run's steps, if that is enough.
TRIAL_SHARE, FEWEST_TRIAL_STEPS = 0.15, 40
# With no proposals s → −s, the trials of all sectors share one compiled step.
TRIAL_SAMPLER = Metropolis(samples=256, moves="exchange", thermalization=20, final_samples=4096)
DEGENERATE = 1e-8


def _by_trial(hamiltonian: Hamiltonian, steps: int) -> tuple[float, float]:
    """The energy of a small RBM less its estimated excess, and the uncertainty of that."""
    model = {"alpha": hamiltonian.space.levels - 1, "bias": True}
    settings = Stage(steps=0, sampler=TRIAL_SAMPLER, symmetry=Symmetry())
    start = begin(Job(hamiltonian, model, None, "auto", settings, [], steps, 0, None))
    state, _ = trial(start.leg, start.state, steps)
    measurement = measure_energy(start.leg, state)
    # A state that is far from any eigenstate says little of where the lowest one is.
    excess = min(estimated_excess(start.leg, state, measurement), 0.1 * measurement.scale)
    return measurement.energy - excess, excess / 2 + 2 * measurement.error


def _all_sectors(hamiltonian: Hamiltonian) -> list[float]:
    """If H is symmetric under s → −s, those that are not negative."""
    highest = hamiltonian.n_sites * hamiltonian.space.spin
    lowest = hamiltonian.smallest_sz if hamiltonian.is_even else -highest
    return np.arange(lowest, highest + 0.5).tolist()


class _Search:
    """steps: of each trial, or None to diagonalise every sector."""

    def __init__(self, hamiltonian: Hamiltonian, steps: int | None) -> None:
        self._hamiltonian, self._steps = hamiltonian, steps
        self.sectors, self.levels = _all_sectors(hamiltonian), dict[float, Level]()

    def look_at(self, sectors: Iterable[float]) -> bool:
        """Returns whether any of them was new."""
        new = sorted(({*sectors} & {*self.sectors}) - {*self.levels})
        for total_sz in new:
            activity.doing(f"looking for the lowest state with total_sz = {total_sz:g}")
            hamiltonian = self._hamiltonian.in_sector(total_sz)
            if self._steps is None or is_quick(hamiltonian):
                self.levels[total_sz] = Level(total_sz, diagonalize(hamiltonian).energy, 0.0)
            else:
                self.levels[total_sz] = Level(total_sz, *_by_trial(hamiltonian, self._steps))
        return bool(new)

    @property
    def lowest(self) -> float:
        """Of equally low sectors, the one nearest to zero that is not negative."""
        floor = min(level.energy for level in self.levels.values())
        floor += DEGENERATE * self._hamiltonian.energy_scale
        equal = [total_sz for total_sz, level in self.levels.items() if level.energy <= floor]
        return min(equal, key=lambda total_sz: (abs(total_sz), -total_sz))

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
) -> SzSurvey:
    """Look for the lowest sector.

    asked: what total_sz was: "any", "lowest" or "default".
    own: the sector that the run is in regardless, if any, and `own_energy` its exact energy.
    steps: of each trial, or None to diagonalise every sector.
    """
    proven, search = proven_sector(hamiltonian), _Search(hamiltonian, steps)
    if proven is not None and own in (None, proven):
        return SzSurvey(asked=asked, method="a theorem", lowest=proven)
    if own is not None and own_energy is not None:
        search.levels[own] = Level(own, own_energy, 0.0)
    is_exact = steps is None or is_quick(hamiltonian.in_sector(hamiltonian.smallest_sz))
    if not is_exact and (steps or 0) < FEWEST_TRIAL_STEPS:
        guess = hamiltonian.smallest_sz if proven is None else proven
        return SzSurvey(
            asked=asked, method="nothing" if proven is None else "a theorem", lowest=guess
        )

    method: Method
    if proven is not None and own is not None:
        search.look_at([own, proven])
        method, lowest = "a theorem", proven
    elif is_exact:
        search.look_at(search.sectors)
        method, lowest = "diagonalisation", search.lowest
    else:
        search.look_at(search.likely())
        while own in (None, search.lowest) and search.look_at(
            [search.lowest - 1, search.lowest + 1]
        ):
            pass
        method, lowest = "short trials", search.lowest
    levels = tuple(sorted(search.levels.values()))
    return SzSurvey(asked=asked, method=method, lowest=lowest, levels=levels)


def in_lowest_sector(job: Job, rebuilt: Callable[[float], Job]) -> Job:
    """The job with its survey of sectors, and moved into the lowest if it may be.

    rebuilt: gives the same job at a fixed total Sᶻ.
    """
    hamiltonian = job.hamiltonian
    if not (isinstance(hamiltonian, Hamiltonian) and hamiltonian.has_sz_sectors):
        return job
    if job.may_choose_sz:
        survey = survey_sectors(hamiltonian, job.requested_sz, None, TRIAL_STEPS)
        job = rebuilt(survey.lowest)
        job.sz_survey = dataclasses.replace(survey, narrowed=True)
    elif job.requested_sz is None:
        check_default_sector(job)
    elif job.requested_sz == "any" and not (job.lower or is_quick(hamiltonian)):
        job.sz_survey = survey_sectors(hamiltonian, "any", None, _steps_for_check(job))
    return job


def check_default_sector(job: Job) -> None:
    """Give a job whose total_sz was left out its survey."""
    hamiltonian = job.hamiltonian
    if isinstance(hamiltonian, Hamiltonian) and hamiltonian.has_sz_sectors:
        own, steps = hamiltonian.space.total_sz, _steps_for_check(job)
        exact = job.exact_state(-1) if job.seeks_ground_state else None
        job.sz_survey = survey_sectors(hamiltonian, "default", own, steps, exact and exact.energy)


def _steps_for_check(job: Job) -> int:
    return min(round(TRIAL_SHARE * job.ends[-1]), TRIAL_STEPS)
