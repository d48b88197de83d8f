"""The total Sᶻ or the numbers of particles that a run takes, if H conserves them and they are open.

A theorem decides where there is one, and diagonalisation where it is quick. Otherwise DMRG or
short trials walk downhill from the likely sectors.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ansatz.core.wrappers import InSector
from vmc.engine.measurement import measure_energy
from vmc.engine.race import TRIAL_STEPS, trial
from vmc.engine.stages import Stage, symmetry_of
from vmc.exact.diagonalization import exact_energy, is_quick
from vmc.exact.dmrg import SETTLED, swept
from vmc.exact.dmrg_starts import best_start
from vmc.exact.lowest_sector import Estimate, SectorSearch, joins_sectors
from vmc.exact.operator_chain import is_narrow
from vmc.exact.product_states import best_product_state
from vmc.families.catalogue import suggestion_for
from vmc.families.family import Family, Need
from vmc.families.fermions.family import SlaterFamily
from vmc.families.matrix_product import MatrixProductFamily
from vmc.families.rbm import RBMFamily
from vmc.operators.on_lattice import ONE_SECTOR, LatticeHamiltonian, with_open_sector
from vmc.operators.particles.hamiltonian import ParticleHamiltonian, of_fermions
from vmc.operators.particles.mean_field import levels_and_orbitals
from vmc.operators.protocol import Charge
from vmc.sampling.settings import Metropolis, SampleCounts
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.symmetry.sector_survey import SectorSurvey
from vmc.training.driver import TrainingDriver
from vmc.training.excited import LowerStates
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest
from vmc.training.residual import estimated_excess
from vmc.training.species import in_lowest_shares, with_open_species

TRIAL_SAMPLER = Metropolis(samples=256, thermalization=20, final_samples=4096)
TRIAL_BOND, CLOSER_BOND = 32, 64
# The sectors that the default model or a larger bond then compares, if the first look cannot.
MOST_CLOSER_LOOKS, CLOSER_COUNTS = 5, SampleCounts(samples=256, final_samples=4096)
# Of the scale. A state that is further from any eigenstate says little of where the lowest one is.
LARGEST_TRUSTED_EXCESS = 0.1
# Rounds of Hartree–Fock for a first guess at the filling, and the share of each new density.
FILLING_ROUNDS, FILLING_MIXING = 30, 0.2

# By Hamiltonian and quantum numbers, so that no search is made twice.
_SURVEYS = weakref.WeakKeyDictionary[LatticeHamiltonian, dict[str, SectorSurvey]]()


def in_lowest_sector(request: RunRequest, may_try: bool = True) -> RunRequest:
    """The request in the sector that holds its level, with the survey that has found it.

    may_try: whether to go beyond theorems and quick diagonalisations.
    """
    request = _with_lowest_totals(request, may_try)
    hamiltonian = with_open_species(request.hamiltonian)
    symmetry = symmetry_of(request.whole_stages[-1]).named
    is_own_model = not isinstance(request.own_model, InSector | None)
    # A start, a named symmetry or a lower state may belong to any way of sharing.
    if not hamiltonian or is_own_model or request.excited or symmetry.asked:
        return request
    if not request.starts_afresh or not (may_try or is_quick(hamiltonian)):
        return request

    def estimate(narrowed: LatticeHamiltonian) -> Estimate:
        if is_quick(narrowed):
            return Estimate(exact_energy(narrowed, symmetry))
        return _by_small_model(narrowed, symmetry)

    narrowed, warnings = in_lowest_shares(hamiltonian, estimate)
    return dataclasses.replace(request, hamiltonian=narrowed, notes=(*request.notes, *warnings))


def _with_lowest_totals(request: RunRequest, may_try: bool) -> RunRequest:
    hamiltonian = with_open_sector(request.hamiltonian)
    if hamiltonian is None:
        return request
    symmetry = symmetry_of(request.whole_stages[-1]).named
    lower = None
    if request.excited:
        lower = LowerStates(request.excited, hamiltonian, request.seed, request.open_run)
        lower.check()
    if _spans_sectors(request, hamiltonian, symmetry, lower):
        if lower or symmetry.asked or is_quick(hamiltonian):
            return request
        # The verdict then knows how low the state should go.
        survey = dataclasses.replace(lowest_sector(hamiltonian, symmetry, may_try), narrowed=False)
        return dataclasses.replace(request, survey=survey)

    def check_input(guess: LatticeHamiltonian) -> None:
        if request.starts_afresh:
            plan_run(dataclasses.replace(request, hamiltonian=guess))

    if lower:
        survey = next_level_survey(hamiltonian, symmetry, lower, is_quick)
    else:
        survey = lowest_sector(hamiltonian, symmetry, may_try, check_input)
    narrowed = hamiltonian.in_sector(survey.lowest)
    return dataclasses.replace(request, hamiltonian=narrowed, survey=survey)


def _spans_sectors(
    request: RunRequest,
    hamiltonian: LatticeHamiltonian,
    symmetry: Symmetry,
    lower: LowerStates | None,
) -> bool:
    """Whether the user has asked for one state over all sectors, with "any" and what needs it."""
    is_own_model = not isinstance(request.own_model, InSector | None)
    has_flips = any(_flips_spins(stage.sampler) for stage in (request.settings, *request.stages))
    if hamiltonian.left_open not in ONE_SECTOR and (is_own_model or has_flips):
        return True
    return needs_all_sectors(hamiltonian, symmetry, lower)


def needs_all_sectors(
    hamiltonian: LatticeHamiltonian, symmetry: Symmetry, lower: LowerStates | None
) -> bool:
    """Whether, with "any", the level that is asked for is to be one of the whole space."""
    if lower and hamiltonian.space.has_particles:
        return any(state.spin_hamiltonian.left_open for state in lower.states)
    return bool(lower and hamiltonian.left_open == "any") or joins_sectors(hamiltonian, symmetry)


def _flips_spins(sampler: Any) -> bool:
    if not isinstance(sampler, Metropolis):
        return False
    return sampler.moves == "flip" or (isinstance(sampler.moves, dict) and "flip" in sampler.moves)


def lowest_sector(
    hamiltonian: LatticeHamiltonian,
    symmetry: Symmetry,
    may_try: bool = True,
    before_trials: Callable[[LatticeHamiltonian], None] = lambda guess: None,
) -> SectorSurvey:
    """Where the lowest state with these quantum numbers lies. Call it inside `full_precision`.

    before_trials: gets H in a likely sector, before a search that takes long.
    """
    known = _SURVEYS.setdefault(hamiltonian, {})
    if str(symmetry) in known:
        return known[str(symmetry)]
    search = SectorSearch(hamiltonian, symmetry)
    if search.is_settled or is_quick(search.largest):
        known[str(symmetry)] = search.exact_survey()
    elif may_try:
        before_trials(search.largest)
        known[str(symmetry)] = _by_descent(search)
    else:
        return dataclasses.replace(search.survey("nothing"), lowest=_likely(search)[-1])
    return known[str(symmetry)]


def next_level_survey(
    hamiltonian: LatticeHamiltonian,
    symmetry: Symmetry,
    lower: LowerStates,
    can_diagonalise: Callable[[LatticeHamiltonian], bool],
) -> SectorSurvey:
    """Where the first level above some runs lies. A large system stays in their sector."""
    search = SectorSearch(hamiltonian, symmetry, is_excited=True)
    theirs: list[Any] = [state.spin_hamiltonian.sector for state in lower.states]
    if hamiltonian.is_even and theirs[0] is not None and theirs[0] < 0:
        search.sectors = [-sector for sector in search.sectors]  # type: ignore[operator]
    if search.is_settled or can_diagonalise(search.largest):

        def first_free(narrowed: LatticeHamiltonian) -> Estimate:
            own = lower.within(narrowed)
            own.check()
            level = own.exact_state(symmetry)
            return Estimate(level.energy if level else math.inf)

        return search.exact_survey(first_free)
    own = search.sectors[0] if theirs[0] is None else theirs[0]
    survey = search.survey("nothing")
    return dataclasses.replace(survey, lowest=own, narrowed=own != hamiltonian.sector)


def _by_descent(search: SectorSearch) -> SectorSurvey:
    largest, symmetry = search.largest, search.symmetry
    suits_dmrg = is_narrow(largest) and not (symmetry.asked or largest.space.is_fermionic)
    roughly = _by_dmrg if suits_dmrg else functools.partial(_by_small_model, symmetry=symmetry)

    def estimate(hamiltonian: LatticeHamiltonian) -> Estimate:
        return search.exactly(hamiltonian) if is_quick(hamiltonian) else roughly(hamiltonian)

    search.look_at(_likely(search), estimate)
    search.descend(estimate)
    if not symmetry.asked:
        closely = functools.partial(_by_dmrg, bond=CLOSER_BOND) if suits_dmrg else _by_default_model
        search.look_closer(closely, MOST_CLOSER_LOOKS)
    return search.survey("DMRG" if suits_dmrg else "short trials")


def _likely(search: SectorSearch) -> list[Charge]:
    """The sectors at both ends, the one in the middle, and last that of a mean field."""
    hamiltonian, sectors = search.hamiltonian, search.sectors
    if fermions := of_fermions(hamiltonian):
        mean_field: Any = _hartree_fock_filling(fermions)
    else:
        mean_field = best_product_state(hamiltonian).total_sz
        if hamiltonian.space.has_particles:
            mean_field += hamiltonian.space.highest_sz
        elif hamiltonian.is_even:
            mean_field = abs(mean_field)
    middle: Any = search.largest.sector
    return [min(sectors), max(sectors), middle, search.nearest(mean_field)]


def _hartree_fock_filling(hamiltonian: ParticleHamiltonian) -> list[float]:
    """The conserved numbers when every level below zero is filled, in its own mean field."""
    blocks, modes = hamiltonian.conserved_numbers, hamiltonian.space.n_sites
    density = np.eye(modes) / 2
    for _ in range(FILLING_ROUNDS):
        found = levels_and_orbitals(hamiltonian.mean_field.one_body(density), blocks)
        filled = np.hstack([orbitals[:, levels < 0] for levels, orbitals in found])
        density = density + FILLING_MIXING * (filled @ filled.conj().T - density)
    return [np.diagonal(density)[block::blocks].real.sum() for block in range(blocks)]


def _by_small_model(hamiltonian: LatticeHamiltonian, symmetry: Symmetry) -> Estimate:
    model: Family = RBMFamily(alpha=hamiltonian.space.levels - 1, bias=True)
    sampler = TRIAL_SAMPLER
    if hamiltonian.space.is_fermionic:
        model = SlaterFamily()
    elif not (hamiltonian.space.has_particles or hamiltonian.constraints):
        # With no proposals s → −s, the trials of all sectors share one compiled step.
        sampler = dataclasses.replace(sampler, moves="exchange")
    return _by_trial(hamiltonian, model, Stage(steps=0, sampler=sampler, symmetry=symmetry))


def _by_default_model(hamiltonian: LatticeHamiltonian) -> Estimate:
    family = suggestion_for(hamiltonian).family
    model = better.family if (better := family.searched(None, hamiltonian, seed=0)) else family
    return _by_trial(hamiltonian, model, Stage(steps=0, sampler=CLOSER_COUNTS, symmetry=Symmetry()))


def _by_trial(hamiltonian: LatticeHamiltonian, model: Family, settings: Stage) -> Estimate:
    """The energy after a short training, less its estimated excess.

    The excess is taken as known to a half, and the energy to two error bars.
    """
    request = RunRequest(
        hamiltonian=hamiltonian, model=model, effort="quick", settings=settings, steps=TRIAL_STEPS
    )
    start = TrainingDriver(plan_run(request)).init()
    state, _ = trial(start.stage, start.state, TRIAL_STEPS)
    measurement = measure_energy(start.stage, state)
    if not math.isfinite(measurement.energy):
        return Estimate(math.inf)
    excess = estimated_excess(start.stage, state, measurement)
    excess = min(excess, LARGEST_TRUSTED_EXCESS * measurement.scale)
    return Estimate(measurement.energy - excess, excess / 2 + 2 * measurement.error)


def _by_dmrg(hamiltonian: LatticeHamiltonian, bond: int = TRIAL_BOND) -> Estimate:
    """The energy at a small bond, and what the last doubling of that bond gained."""
    model = MatrixProductFamily(bond=bond).filled(Need(hamiltonian)).network(hamiltonian)
    start = best_start(hamiltonian, model, seed=0)
    *_, before, energy = start.energy, *swept(hamiltonian, model, start.state)[1]
    scale = hamiltonian.scale_of(energy - hamiltonian.constant)
    return Estimate(energy, max(before - energy, SETTLED * scale))
