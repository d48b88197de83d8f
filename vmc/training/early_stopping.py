"""Ending a run once it has converged."""

import dataclasses

import numpy as np

from vmc.driving.blocks import LogRow
from vmc.operators.protocol import AnyHamiltonian, depth, v_score
from vmc.support.checks import Count, Positive, Settings
from vmc.support.errors import InputError
from vmc.training.divergence import WINDOW


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStopping(Settings):
    """End the last stage once either test is met. They are made every 25 steps.

    v_score: the mean V-score of those steps is below this.
    patience: the mean energy of this many steps is no lower than that of as many before, by more
        than `tolerance` times its distance from E∞.
    """

    v_score: Positive | None = None
    patience: Count | None = None
    tolerance: Positive = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.v_score or self.patience):
            raise InputError("Early stopping has no test. Set v_score, patience or both.")

    def is_met(self, rows: list[LogRow], hamiltonian: AnyHamiltonian) -> bool:
        """Whether to stop. It reads one stage's rows alone, so a resumed run decides the same."""

        def mean(key: str, rows: list[LogRow]) -> float:
            return float(np.array([row[key] for row in rows], float).mean())

        if not rows or len(rows) % WINDOW:
            return False
        score = v_score(
            hamiltonian, mean("energy", rows[-WINDOW:]), mean("variance", rows[-WINDOW:])
        )
        if self.v_score and score is not None and score < self.v_score:
            return True
        if not self.patience or len(rows) < 2 * self.patience:
            return False
        before = mean("energy", rows[-2 * self.patience : -self.patience])
        fall = before - mean("energy", rows[-self.patience :])
        return fall <= self.tolerance * depth(hamiltonian, before)
