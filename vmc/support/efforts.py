"""How much time a run may trade for accuracy."""

from typing import Annotated, Literal, get_args

Effort = Literal["quick", "normal", "high"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
LanczosSteps = Annotated[bool | Literal[2], "true for one step, 2 for two, or false"]


def efforts_between(done: Effort | None, wanted: Effort) -> tuple[Effort, ...]:
    """Those that are still to be taken, in order. Each goes on from where the last has ended."""
    return EFFORTS[EFFORTS.index(done) + 1 if done else 0 : EFFORTS.index(wanted) + 1]
