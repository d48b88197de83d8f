"""What an evolution is asked to do."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from jaxtyping import PyTree
from pydantic import Field

from vmc.engine.trained import Trained
from vmc.evolution.schedule import Schedule
from vmc.evolution.states.starts import Start
from vmc.observables.jackknife import Probe
from vmc.sampling.settings import MAX_FINAL_SAMPLES, SampleCounts, SamplerSettings
from vmc.support.checks import Count, Fraction, Index, Positive, Settings
from vmc.support.efforts import Effort
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetry

Axis = Literal["x", "y", "z"]
Sites = Annotated[list[Index], Field(min_length=1), "a list of sites, such as [0]"]
Precisions = Annotated[dict[str, Positive], 'errors by name, such as {"mx": 0.001}']

USUAL_ROWS, MOST_ROWS = 20, 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Integration(Settings):
    """How far a state is followed in time, and by which steps.

    time: the time to reach.
    every: the time between two rows of the curve; by default a twentieth of `time`. The last row is
        at `time` itself.
    method: "tdvp" for the time-dependent variational principle. "projected" takes shorter steps,
        and is for where that stalls.
    tolerance: the angle per site to which the steps' own errors may add up. By default 0.01, or
        more where the model's error is larger.
    cutoff: the smallest eigenvalue of the geometric tensor that "tdvp" uses, relative to the
        largest.
    exact: whether to add the exact curve, up to about 18 spins.
    correlation: the axis a of ⟨Sᵃᵣ(t) Sᵃⱼ(0)⟩. It adds that correlation, and S(q, ω).
    sources: its sites j. By default they are those of one unit cell.
    """

    time: Positive
    every: Positive | None = None
    method: Literal["tdvp", "projected"] = "tdvp"
    tolerance: Positive | None = None
    cutoff: Fraction = 1e-9
    exact: bool = True
    correlation: Axis | None = None
    sources: Sites | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "every", self.every or self.time / USUAL_ROWS)
        if self.time / self.spacing > MOST_ROWS:
            raise InputError(
                f"time = {self.time:g} and every = {self.every:g} make more than the limit of "
                f"{MOST_ROWS:,} rows. Raise every."
            )
        if self.sources and not self.correlation:
            raise InputError('sources are the sites of a correlation. Add correlation = "z".')

    @property
    def spacing(self) -> float:
        return self.every or self.time

    @property
    def times(self) -> list[float]:
        """Of the rows: each multiple of `every`, and last `time` itself."""
        before_the_end = np.arange(max(math.ceil(self.time / self.spacing - 1e-6), 1))
        return [*(float(f"{t:.12g}") for t in before_the_end * self.spacing), self.time]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measuring(Settings):
    """What each row of a curve measures.

    samples: the fewest for each row. By default 2¹⁹ / sites, and at least 4,096. A small lattice
        takes 131,072 or more, and the first row of a correlation 32 times the usual.
    precision: sample on until the errors are this small. Give one number, or some by name. What
        would take over 2²⁷ samples is refused.
    max_samples: stop short of the precision after this many, with a warning.
    """

    samples: Count | None = None
    precision: Positive | Precisions | None = None
    max_samples: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.samples or 0, self.max_samples or 0) > MAX_FINAL_SAMPLES:
            raise InputError(f"The samples are past the limit. Use at most {MAX_FINAL_SAMPLES:,}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvolutionRequest:
    """start: None if the model begins at `params`, and otherwise what it is to begin as.

    model: None for the default, the keys of a built-in one, or a model.
    probes: gives those of the observables, for a state.
    """

    schedule: Schedule
    integration: Integration
    start: Start | None
    probes: Callable[[Trained], list[Probe]]
    measuring: Measuring = dataclasses.field(default_factory=Measuring)
    fidelity_with: Trained | None = None
    model: Any = None
    params: PyTree | None = None
    symmetry: Symmetry | None = None
    sampler: SamplerSettings | SampleCounts | None = None
    effort: Effort = "normal"
    chunk_size: int | None = None
    seed: int = 0
    notes: tuple[str, ...] = ()
