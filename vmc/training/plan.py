"""The plan of a run: a request with every choice made, and the stages that it builds."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

from jaxtyping import PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.core.wrappers import InSector
from ansatz.numerics.inspection import zeros_like
from vmc.engine.model_checks import traced_psi
from vmc.engine.objective import Objective
from vmc.engine.penalty import Penalised
from vmc.engine.prepared_stage import PreparedStage, prepare_stage
from vmc.engine.stages import Stage, scaled_to, symmetry_of
from vmc.engine.step import State
from vmc.engine.trained import Trained
from vmc.exact.diagonalization import ExactState, is_quick, lowest_level
from vmc.families.catalogue import changed
from vmc.families.costs import MEASURING_SHARE
from vmc.families.family import Family
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian, Charge
from vmc.operators.signs import choose_signs
from vmc.spaces.spins import SpinSpace
from vmc.support import activity
from vmc.support.efforts import level
from vmc.support.errors import InputError
from vmc.support.tables import errors_under
from vmc.symmetry.groups import Sector
from vmc.symmetry.named_sector import NamedSector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.excited import LowerStates
from vmc.training.request import RunRequest
from vmc.training.sectors import Rule, Sectors


class PlannedStage(NamedTuple):
    """A stage's settings with their defaults filled in, and the stage as it was checked.

    sector: that of `prepared`, which is the largest that the stage may be projected on.
    network: the model of `family`, before it gets a sign rule and a projection.
    """

    settings: Stage
    sector: Sector
    prepared: PreparedStage
    network: Any
    family: Family


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All that is settled before the first step. Nothing is compiled yet.

    request: with its defaults filled in, which is what a folder stores.
    params: where to start, or None for fresh ones. A checkpoint's are those of its own stage.
    lower: the states that an excited one must stay above.
    has_own_stages: whether the stages were given, and so do not follow the effort.
    """

    request: RunRequest
    params: PyTree | None
    sectors: Sectors
    stages: tuple[PlannedStage, ...]
    lower: LowerStates | None
    has_own_stages: bool = False
    # Diagonalisations by their quantum numbers, so that none is made twice.
    _exact_states: dict[str, ExactState | None] = dataclasses.field(default_factory=dict)

    @classmethod
    def as_stored(cls, request: RunRequest) -> "RunPlan":
        """What a stored plan says, whatever the defaults are by now."""
        stages = request.whole_stages
        if not request.stages:
            stages = [dataclasses.replace(stages[0], steps=request.steps or 0)]
        request = dataclasses.replace(request, stages=scaled_to(request.steps, stages), steps=None)
        return cls.of(request, Sectors(request, stages, Rule.of(request)), lower_states(request))

    @classmethod
    def of(cls, request: RunRequest, sectors: Sectors, lower: LowerStates | None) -> "RunPlan":
        """Build the stages of a request whose model and stages are chosen."""
        stages, params = _built_stages(request, sectors), request.params
        if request.stored:
            network = stages[request.stored.stage].network
            # A plain function cannot make parameters, and so its first ones give their shapes.
            like = params if network is stages[0].network else None
            params = request.stored.variables_for(
                traced_psi(request.hamiltonian, network, like, None)
            )
        filled = dataclasses.replace(
            request,
            settings=Stage(steps=0),
            stages=[stage.settings for stage in stages],
            chunk_size=stages[0].prepared.psi.model_rows,
            excited=lower.settings if lower else None,
        )
        return cls(request=filled, params=params, sectors=sectors, stages=stages, lower=lower)

    def with_findings(self, **fields: Any) -> "RunPlan":
        """The same, with other `notes` or another `survey` in its request."""
        return dataclasses.replace(self, request=dataclasses.replace(self.request, **fields))

    @property
    def hamiltonian(self) -> AnyHamiltonian:
        """In the sector that the run is in."""
        return self.request.hamiltonian

    @property
    def family(self) -> Family:
        """That of the model that the run starts with."""
        return self.stages[0].family

    @property
    def sign_rule(self) -> tuple[float, ...] | None:
        """The angle of each site, or None."""
        rule = self.sectors.rule
        return None if rule.is_left_out else rule.signs.angles

    @property
    def sector(self) -> Charge | None:
        """The total Sᶻ or the numbers of particles that are fixed, unless it spans sectors."""
        return None if self.hamiltonian.left_open else self.hamiltonian.sector

    @property
    def named_sector(self) -> NamedSector:
        """A stored config spells out a sector that the run found, but then the run has a survey."""
        has_sz = self.hamiltonian.names_sz and not self.request.survey
        return NamedSector(self.named_symmetry, has_sz)

    @property
    def total_steps(self) -> int:
        return self.stages[-1].prepared.end

    @property
    def own_psi(self) -> Wavefunction:
        """The wavefunction that holds any code of the user's, with shapes for its arrays."""
        return self.stages[-1].prepared.psi

    @property
    def ends_with_lanczos(self) -> bool:
        if self.request.lanczos is not None:
            return bool(self.request.lanczos)
        is_possible = on_lattice(self.hamiltonian) is not None and not self.lower
        is_exact = self.seeks_ground_state and self.family.starts_exact(self.hamiltonian)
        return is_possible and not is_exact and level(self.request.effort) == "high"

    @property
    def may_project(self) -> bool:
        """Whether Green's function Monte Carlo is to follow. It may yet prove to be too costly."""
        if self.request.gfmc is not None:
            return bool(self.request.gfmc)
        hamiltonian, effort = on_lattice(self.hamiltonian), level(self.request.effort)
        if not hamiltonian or self.lower or effort == "quick" or is_quick(hamiltonian):
            return False
        if not len(hamiltonian.elements.moves) or self.family.starts_exact(hamiltonian):
            return False
        return effort == "high" or choose_signs(hamiltonian, "auto").positive

    @property
    def named_symmetry(self) -> Symmetry:
        """The quantum numbers that the user wants the final state to have."""
        return self.symmetry(-1).named

    @property
    def seeks_ground_state(self) -> bool:
        return not (self.lower or self.named_symmetry.asked)

    @property
    def is_projected(self) -> bool:
        return any(symmetry_of(stage.settings).asked for stage in self.stages)

    def trained(self, index: int, stage: PreparedStage, state: State, sector: Sector) -> Trained:
        """A state of one of its stages."""
        cost, images = self.stages[index].family.cost(self.hamiltonian), stage.psi.projection
        return Trained(
            stage=stage,
            state=state,
            sector=sector,
            is_excited=self.lower is not None,
            named=self.named_sector,
            seconds_per_energy=cost and MEASURING_SHARE * cost.image * len(images or [None]),
        )

    def symmetry(self, index: int) -> Symmetry:
        return symmetry_of(self.stages[index].settings)

    def objective(self) -> Objective:
        """What the steps minimise. For an excited state this opens and samples the lower ones."""
        if self.lower is None:
            return self.request.objective
        return Penalised(self.request.objective, self.lower.penalties)

    def stage_in(self, index: int, sector: Sector) -> PreparedStage:
        """A stage, with its model projected on this sector."""
        settings, checked_sector, checked, network, _ = self.stages[index]
        if Symmetry.of(sector) == Symmetry.of(checked_sector):
            return checked
        return prepare_stage(
            self.hamiltonian,
            self.sectors.projector.project(network, sector),
            zeros_like(checked.psi.variables),
            settings,
            start=checked.start,
            extra_steps=checked.end - checked.start - settings.steps,
            chunk_size=checked.psi.model_rows,
        )

    def exact_state(self, index: int) -> ExactState | None:
        """The level that a stage aims at, if diagonalisation takes only seconds."""
        named = self.symmetry(index).named
        if str(named) not in self._exact_states and is_quick(self.hamiltonian):
            activity.doing("diagonalising")
            lowest = functools.partial(lowest_level, self.hamiltonian)
            find = self.lower.exact_state if self.lower else lowest
            self._exact_states[str(named)] = find(named)
        return self._exact_states.get(str(named))

    def as_given(self, model: Any) -> Any:
        """A trained model as a function on the space that the user's Hamiltonian has."""
        if self.request.survey and self.request.survey.narrowed:
            return InSector(model, cast(SpinSpace, self.hamiltonian.space).fixed_sums)
        return model


def lower_states(request: RunRequest) -> LowerStates | None:
    hamiltonian = on_lattice(request.hamiltonian)
    if request.lanczos and (request.excited or not hamiltonian):
        raise InputError(
            "A Lanczos step is for the lowest state of a lattice model. Leave lanczos out."
        )
    if request.gfmc and (request.excited or not hamiltonian):
        raise InputError("A projection is for the lowest state of a lattice model. Leave gfmc out.")
    if hamiltonian and request.excited:
        return LowerStates(request.excited, hamiltonian, request.seed, request.open_run)
    has_v_score = request.hamiltonian.infinite_temperature_energy is not None
    needs_v_score = request.early_stopping and request.early_stopping.v_score
    if request.excited or (needs_v_score and not has_v_score):
        raise InputError(
            "Excited states and the V-score are not for real coordinates. Leave them out."
        )
    return None


def _built_stages(request: RunRequest, sectors: Sectors) -> tuple[PlannedStage, ...]:
    """Each is checked in its largest sector, where its sampler and optimiser are filled in."""
    hamiltonian, family = request.hamiltonian, request.family
    planned, start, chunk_size = list[PlannedStage](), 0, request.chunk_size
    for number, stage in enumerate(request.stages, 1):
        if stage.model is not None or not planned:
            with errors_under(f"stages.{number}.ansatz" if planned else "ansatz"):
                family = changed(hamiltonian, family, stage.model) if planned else family
                network = sectors.rule.model_of(family, hamiltonian)
        sectors.check_reach(network, symmetry_of(stage))
        candidates = sectors.candidates(network, symmetry_of(stage))
        sector = max(candidates, key=lambda each: len(each.members))
        prepared = prepare_stage(
            hamiltonian,
            sectors.projector.project(network, sector),
            request.params if family is request.model else None,
            stage,
            start=start,
            extra_steps=request.extra_steps if number == len(request.stages) else 0,
            chunk_size=chunk_size,
        )
        settings = dataclasses.replace(
            stage,
            sampler=prepared.sampling.settings,
            optimizer=prepared.optimizer,
            model=None if stage.model is None else family,
        )
        planned.append(PlannedStage(settings, sector, prepared, network, family))
        start, chunk_size = prepared.end, prepared.psi.model_rows
    return tuple(planned)
