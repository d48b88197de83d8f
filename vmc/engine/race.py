"""A race: candidates are compared in rounds, and only the lowest go on to the next."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from vmc.engine.blocks import Stepper
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.step import State

C = TypeVar("C")

# Enough for a small model to settle.
TRIAL_STEPS = 150


class Entry(NamedTuple, Generic[C]):
    """A candidate as a round has left it, such as a start, a sector or a family."""

    energy: float
    candidate: C


class Round(NamedTuple):
    """compare: gives an entry for each candidate that can run. kept: how many enter, if not all."""

    compare: Callable[[list[Any]], list[Entry[Any]]]
    kept: int | None = None


def race(candidates: Iterable[C], rounds: Iterable[Round]) -> list[Entry[C]]:
    """Those that ran in the last round, the lowest first. The earlier candidate wins a tie."""
    ranking = [Entry(math.inf, candidate) for candidate in candidates]
    for compare, kept in rounds:
        entries = compare([entry.candidate for entry in ranking[:kept]])
        ranking = sorted(entries, key=lambda entry: entry.energy)
    return ranking


def trial(stage: PreparedStage, state: State, steps: int) -> tuple[State, float]:
    """The state after some steps, and the median energy of their last quarter.

    It is never rolled back: a trial that diverges loses.
    """
    state, stepper, energies = stage.thermalized(state), Stepper(), list[float]()
    while len(energies) < steps:
        state, rows = stepper.next_block(stage, state, most=steps - len(energies))
        energies += [np.inf if row["energy"] is None else row["energy"] for row in rows]
    return state, float(np.median(energies[3 * steps // 4 :]))
