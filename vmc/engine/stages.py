"""The stages of a run, each with its own sampler, optimiser, symmetry and model."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from vmc.optimizers.settings import as_settings
from vmc.sampling.own import Sampler
from vmc.sampling.settings import OwnChains, SampleCounts, SamplerSettings
from vmc.support.checks import Index, Settings
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetry

AnySampler = Annotated[
    SamplerSettings | SampleCounts | OwnChains,
    "vmc.Metropolis(), vmc.Direct(), vmc.ExactSum(), or a vmc.Sampler with both init and step",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Settings):
    """Some steps of a run. What is left out is as in the run's own arguments.

    A stage keeps the parameters and the chains of the one before, and starts its optimiser and its
    schedule afresh. With no steps it only projects.

    model: a larger one from here on, which takes over the state: a `Product` with further
        factors, or the keys of a built-in model that change, such as its cell.
    """

    steps: Index
    sampler: AnySampler | None = None
    optimizer: Any = None
    symmetry: Symmetry | None = None
    model: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.sampler, Sampler):
            object.__setattr__(self, "sampler", OwnChains(self.sampler))
        super().__post_init__()
        if self.optimizer is not None:
            object.__setattr__(self, "optimizer", as_settings(self.optimizer))

    def over(self, base: "Stage") -> "Stage":
        """This stage, with the settings of `base` where it has none."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(base, **given)


def symmetry_of(stage: Stage) -> Symmetry:
    """The symmetry that a stage asks for, which is none if it has no such setting."""
    return stage.symmetry or Symmetry()


def scaled_to(total: int | None, stages: list[Stage]) -> list[Stage]:
    """The stages with their steps in the same proportions, summing to `total`."""
    ends = np.cumsum([0] + [stage.steps for stage in stages])
    if total is None or total == ends[-1]:
        return stages
    if not ends[-1]:
        raise InputError(f"steps = {total} cannot be shared by stages that all have steps = 0.")
    steps = np.diff(np.round(ends * total / ends[-1])).astype(int).tolist()
    return [dataclasses.replace(s, steps=n) for s, n in zip(stages, steps, strict=True)]
