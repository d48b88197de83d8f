"""Ending a run once it has converged."""

import dataclasses

import numpy as np

from vmc.engine.blocks import LogRow
from vmc.operators.protocol import AnyHamiltonian, depth, v_score
from vmc.support.checks import Count, Positive, Settings
from vmc.support.errors import InputError
from vmc.training.divergence import WINDOW


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStopping(Settings):
    """Ends the last stage once either test is met. The tests are made every 25 steps.

    The schedule still spans all steps, so a run that stops early ends at a higher rate, and with
    more noise. More steps do not restart it.

    v_score: stop when the mean V-score of those 25 steps is below this.
    patience: stop when the mean energy of this many steps is no lower than that of as many before.
    tolerance: the fall that counts as lower, in units of |E − E∞|. For real coordinates the unit is
        `energy_scale` × sites / 2.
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
        window = rows[-WINDOW:]
        score = v_score(hamiltonian, mean("energy", window), mean("variance", window))
        if self.v_score and score is not None and score < self.v_score:
            return True
        if not self.patience or len(rows) < 2 * self.patience:
            return False
        before = mean("energy", rows[-2 * self.patience : -self.patience])
        fall = before - mean("energy", rows[-self.patience :])
        return fall <= self.tolerance * depth(hamiltonian, before)
