"""What a user has asked of a run, from Python or in a config."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jaxtyping import PyTree

from ansatz.core.wavefunction import Wavefunction
from vmc.engine.objective import LowestEnergy, Objective
from vmc.engine.stages import Stage
from vmc.engine.trained import Trained, trained_state
from vmc.exact.sector_survey import SectorSurvey
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import SignRuleChoice
from vmc.presets.ladders import Effort
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited


class StoredVariables(Protocol):
    """Parameters that were saved, and have yet to be fitted into a model's tree."""

    @property
    def stage(self) -> int:
        """The index of the stage whose model they are for."""

    def variables_for(self, psi: Wavefunction) -> PyTree: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunRequest:
    """The arguments of a run, as `vmc.ground_state` describes them. None asks for a default.

    model: one of the user's, the table of a built-in one, or None to choose its family.
    lanczos: whether to end with a Lanczos step; by default only at high effort.
    stored: parameters to start from, in place of `params`.
    settings: for the one stage of a run that has no `stages`, and for what those leave out.
    steps: the total, over which the stages are stretched.
    extra_steps: beyond those, at the last stage's final rate.
    open_run: gives the state of each entry of `excited.above`.
    survey: the search that has put the Hamiltonian in its sector, if the user left that open.
    notes: warnings that arose while the request was read.
    reasons: why the model is what it is, if the user has left it open.
    """

    hamiltonian: AnyHamiltonian
    model: Any = None
    effort: Effort = "normal"
    lanczos: bool | None = None
    params: PyTree | None = None
    stored: StoredVariables | None = None
    sign_rule: SignRuleChoice = "auto"
    objective: Objective = dataclasses.field(default_factory=LowestEnergy)
    settings: Stage = dataclasses.field(default_factory=lambda: Stage(steps=0))
    stages: Sequence[Stage] = ()
    steps: int | None = None
    extra_steps: int = 0
    seed: int = 0
    chunk_size: int | None = None
    excited: Excited | None = None
    open_run: Callable[[Any], Trained] = trained_state
    early_stopping: EarlyStopping | None = None
    survey: SectorSurvey | None = None
    notes: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()

    @property
    def is_built_in(self) -> bool:
        """Whether the network is ours to build."""
        return self.model is None or isinstance(self.model, Mapping)

    @property
    def starts_afresh(self) -> bool:
        return self.params is None and self.stored is None
