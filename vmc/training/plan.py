"""The plan of a run: every default worked out, every check passed, and nothing compiled yet."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
from jaxtyping import PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.core.wrappers import InSector
from ansatz.numerics.inspection import zeros_like
from vmc.engine.objective import Objective
from vmc.engine.penalty import Penalised
from vmc.engine.prepared_stage import PreparedStage, prepare_stage
from vmc.engine.stages import Stage, symmetry_of
from vmc.exact.diagonalization import ExactState, is_quick, lowest_level
from vmc.exact.sector_survey import SectorSurvey
from vmc.operators.hamiltonian import Charge, Hamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.presets.ladders import starts_exact
from vmc.support import activity
from vmc.support.tables import Table
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.excited import LowerStates
from vmc.training.request import RunRequest
from vmc.training.sectors import Sectors


class PlannedStage(NamedTuple):
    """A stage's settings with their defaults filled in, and the stage as it was checked.

    sector: that of `prepared`, which is the largest that the stage may be projected on.
    model_table: the keys of a built-in network with their defaults, and empty for the user's own.
    """

    settings: Stage
    sector: Sector
    prepared: PreparedStage
    sectors: Sectors
    model_table: Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All that is settled before the first step. `plan_run` makes it.

    hamiltonian: the request's, in the sector that the run is in.
    params: where to start, or None for fresh ones. A checkpoint's are those of its own stage.
    sign_rule: the angle of each site, or None.
    has_hidden_rule: whether "auto" found the rule in the model's values, and so added none.
    is_positive: whether the state that is sought is a sign rule times a positive function.
    reasons: why the defaults are what they are, to be printed.
    lower: the states that an excited one must stay above.
    notes: warnings from before the plan was made.
    """

    request: RunRequest
    hamiltonian: AnyHamiltonian
    params: PyTree | None
    sign_rule: tuple[float, ...] | None
    has_hidden_rule: bool
    is_positive: bool
    stages: tuple[PlannedStage, ...]
    lower: LowerStates | None
    notes: tuple[str, ...]
    reasons: tuple[str, ...] = ()
    survey: SectorSurvey | None = None
    # Diagonalisations by their quantum numbers, so that none is made twice.
    _exact_states: dict[str, ExactState | None] = dataclasses.field(default_factory=dict)

    @property
    def sector(self) -> Charge | None:
        """The total Sᶻ or the numbers of particles that are fixed, unless it spans sectors."""
        hamiltonian = self.hamiltonian
        is_in_one = isinstance(hamiltonian, Hamiltonian) and not hamiltonian.left_open
        return cast(Hamiltonian, hamiltonian).sector if is_in_one else None

    @property
    def sector_keys(self) -> Table:
        """The numbers that are fixed, as the keys of a config."""
        return self.hamiltonian.sector_keys if isinstance(self.hamiltonian, Hamiltonian) else {}

    @property
    def total_steps(self) -> int:
        return self.stages[-1].prepared.end

    @property
    def model_table(self) -> Table:
        """The keys of the network that the run starts with."""
        return self.stages[0].model_table

    @property
    def _traced_psi(self) -> Wavefunction:
        return self.stages[-1].prepared.psi

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self._traced_psi.params))

    @property
    def chunk_size(self) -> int:
        return self.stages[0].prepared.psi.model_rows

    @property
    def fingerprint(self) -> str:
        """A digest of the user's own model and potential, and empty if both are built in."""
        return self._traced_psi.model.fingerprint + self.hamiltonian.fingerprint

    @property
    def starts_from_product(self) -> bool:
        return self.params is None and self.model_table.get("start") == "product"

    @property
    def starts_from_dmrg(self) -> bool:
        return self.model_table.get("start") == "dmrg"

    @property
    def ends_with_lanczos(self) -> bool:
        if self.request.lanczos is not None:
            return self.request.lanczos
        is_possible = isinstance(self.hamiltonian, Hamiltonian) and not self.lower
        is_exact = self.seeks_ground_state and starts_exact(self.hamiltonian, self.model_table)
        return is_possible and not is_exact and self.request.effort == "high"

    @property
    def named_symmetry(self) -> Symmetry:
        """The quantum numbers that the user wants the final state to have."""
        return self.symmetry(-1).named

    @property
    def seeks_ground_state(self) -> bool:
        return not (self.lower or self.named_symmetry.asked)

    def symmetry(self, index: int) -> Symmetry:
        return symmetry_of(self.stages[index].settings)

    def objective(self) -> Objective:
        """What the steps minimise. For an excited state this opens and samples the lower ones."""
        if self.lower is None:
            return self.request.objective
        return Penalised(self.request.objective, self.lower.penalties)

    def stage_in(self, index: int, sector: Sector) -> PreparedStage:
        """A stage, with its model projected on this sector."""
        settings, checked_sector, checked, sectors, _ = self.stages[index]
        if Symmetry.of(sector) == Symmetry.of(checked_sector):
            return checked
        return prepare_stage(
            self.hamiltonian,
            sectors.model_in(sector),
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
        if self.survey and self.survey.narrowed and isinstance(self.hamiltonian, Hamiltonian):
            return InSector(model, self.hamiltonian.space.fixed_sums)
        return model
