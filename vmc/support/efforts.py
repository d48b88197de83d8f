"""How much time a run may trade for accuracy, as a multiple of the normal effort or by name."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field

from vmc.support.checks import NUMBER

Level = Literal["quick", "normal", "high"]
MULTIPLES: dict[Level, float] = {"quick": 0.25, "normal": 1, "high": 15}
Multiple = Annotated[
    float,
    Field(ge=MULTIPLES["quick"], allow_inf_nan=False),
    NUMBER,
    "a multiple of the normal effort, from 0.25 up",
]
Effort = Level | Multiple
LanczosSteps = Annotated[bool | Literal[2], "true for one step, 2 for two, or false"]


@dataclasses.dataclass(frozen=True)
class Reserve:
    """The seconds of one core that a plan leaves unspent, and what the run may yet change."""

    seconds: float = 0.0
    may_enlarge: bool = False
    may_project: bool = False
    may_add_samples: bool = False
    may_measure_less: bool = False


def multiple(effort: Effort) -> float:
    return MULTIPLES[effort] if isinstance(effort, str) else effort


def levels_between(done: Effort | None, wanted: Effort) -> list[Level]:
    """The named efforts that are still to be passed, in order. Each goes on from the last."""
    least = multiple(done) if done else 0
    return [name for name, size in MULTIPLES.items() if least < size <= multiple(wanted)]


def level(effort: Effort) -> Level:
    """The highest named effort that it reaches."""
    return levels_between(None, effort)[-1]
