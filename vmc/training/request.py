"""The one description of a run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Protocol

from jaxtyping import PyTree
from pydantic import StrictBool

from ansatz.core.wavefunction import Wavefunction
from vmc.engine.objective import LowestEnergy, Objective
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained, trained_state
from vmc.families.family import Family
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import SignRuleChoice, Signs
from vmc.support.checks import Count, Index, Precision, validate
from vmc.support.efforts import Effort, LanczosSteps, Reserve
from vmc.symmetry.sector_survey import SectorSurvey
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited

Projecting = Annotated[
    StrictBool | Precision, "true, false, or a relative error from 1e-7 to below 1"
]
CHECKED_FIELDS = (
    "effort",
    "lanczos",
    "gfmc",
    "sign_rule",
    "steps",
    "seed",
    "chunk_size",
    "early_stopping",
)


class StoredVariables(Protocol):
    """Parameters that were saved, and have yet to be fitted into a model's tree."""

    @property
    def stage(self) -> int:
        """The index of the stage whose model they are for."""

    def variables_for(self, psi: Wavefunction) -> PyTree: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunRequest:
    """A run as Python, a config and a folder all describe it. `vmc.ground_state` has the meanings.

    None asks for a default. A plan's request has them all filled in, and is what a folder stores.

    stored: parameters to start from, in place of `params`: the run's own, or from `start_from`.
    signs: what the sign rule came to, if that has been settled, as in a stored run.
    settings: for the one stage of a run that has no `stages`, and for what those leave out.
    steps: the total, over which the stages are stretched.
    extra_steps: beyond those, at the last stage's final rate.
    open_run: gives the state of each entry of `excited.above`.
    survey: the search that has put the Hamiltonian in its sector, if the user left that open.
    reserve: what is left of its effort, for stages that are added as it goes.
    notes: warnings that arose while the request was read.
    reasons: why the model is what it is, if the user has left it open.
    """

    hamiltonian: AnyHamiltonian
    model: Family | None = None
    effort: Effort = "normal"
    lanczos: LanczosSteps | None = None
    gfmc: Projecting | None = None
    params: PyTree | None = None
    stored: StoredVariables | None = None
    start_from: str | None = None
    sign_rule: SignRuleChoice = "auto"
    signs: Signs | None = None
    objective: Objective = dataclasses.field(default_factory=LowestEnergy)
    settings: Stage = dataclasses.field(default_factory=lambda: Stage(steps=0))
    stages: Sequence[Stage] = ()
    steps: Index | None = None
    extra_steps: int = 0
    seed: Index = 0
    chunk_size: Count | None = None
    excited: Excited | None = None
    open_run: Callable[[Any], Trained] = trained_state
    early_stopping: EarlyStopping | None = None
    survey: SectorSurvey | None = None
    reserve: Reserve = dataclasses.field(default_factory=Reserve)
    notes: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in CHECKED_FIELDS:
            value = validate(name, getattr(self, name), RunRequest.__annotations__[name])
            object.__setattr__(self, name, value)

    @property
    def family(self) -> Family:
        """The model, once it has been chosen."""
        assert self.model
        return self.model

    @property
    def own_model(self) -> Any:
        """The model, if the user has made it."""
        return self.model.own_model if self.model else None

    @property
    def whole_stages(self) -> list[Stage]:
        """The stages, each with the run's own settings where it has none."""
        return [stage.over(self.settings) for stage in self.stages] or [self.settings]

    @property
    def starts_afresh(self) -> bool:
        return self.params is None and self.stored is None
