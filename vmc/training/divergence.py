"""Telling from the log that training has diverged."""

import math
from typing import NamedTuple

import numpy as np

from vmc.engine.blocks import LogRow
from vmc.operators.protocol import AnyHamiltonian, depth

# The log is judged every so many steps. Not by the clock, so that a resumed run does the same.
WINDOW = 25
MOST_SKIPS_IN_A_ROW = 10
LARGEST_RISE, RISE_IN_ERRORS = 0.1, 5
MOST_ROLLBACKS, STEP_FACTOR = 5, 0.2
COLLAPSE_STEPS, COLLAPSE_FACTOR, LEAST_LIVELY_ACCEPTANCE = 5, 50, 0.1
OUTBURST_STEPS, OUTBURST_FACTOR = 9, 30


class Rollback(NamedTuple):
    """is_restart: whether it went back to the start, which leaves nothing to warn of."""

    stage: int
    warning: str
    is_restart: bool = False


def symptom(rows: list[LogRow], hamiltonian: AnyHamiltonian, may_rise: bool = False) -> str | None:
    """What is wrong with the last window of a stage's rows, if anything is.

    may_rise: whether the objective allows the energy to rise.
    """
    streak = 0
    for row in rows[-(WINDOW + MOST_SKIPS_IN_A_ROW - 1) :]:
        streak = streak + 1 if row["skipped"] else 0
        if streak == MOST_SKIPS_IN_A_ROW:
            return f"the {streak} steps up to step {row['step']} were not finite"
    if len(rows) < WINDOW:
        return None
    rise = None if may_rise else _rise(rows, hamiltonian)
    return rise or _collapse(rows) or _outburst(rows, hamiltonian)


def _outburst(rows: list[LogRow], hamiltonian: AnyHamiltonian) -> str | None:
    """A message if the variance of H has leapt, and is of the size of the energy itself.

    Chains that find a spurious peak of |ψ| can give any energy, also one far below the true.
    """

    def variance_of(some: list[LogRow]) -> float:
        return float(np.median([row["variance"] or 0 for row in some]))

    before, latest = variance_of(rows[-2 * WINDOW :][:WINDOW]), variance_of(rows[-OUTBURST_STEPS:])
    scale = depth(hamiltonian, _medians(rows[-2 * WINDOW :][:WINDOW])[0])
    if latest > max(OUTBURST_FACTOR * before, scale**2 / hamiltonian.n_sites):
        return f"the variance rose from {before:.3g} to {latest:.3g} by step {rows[-1]['step']}"
    return None


def _collapse(rows: list[LogRow]) -> str | None:
    """A message if the chains have frozen within a few steps.

    A wild step leaves a few spikes of |ψ|, on which they stop at once. An ordered state freezes
    them too, but over many steps.
    """
    recent = rows[-2 * WINDOW :]
    rates = np.array([row["acceptance"] for row in recent], float)
    for k, rate in enumerate(rates[: -2 * COLLAPSE_STEPS]):
        later = rates[k + COLLAPSE_STEPS :]
        if rate > max(LEAST_LIVELY_ACCEPTANCE, COLLAPSE_FACTOR * later.mean()):
            return f"the chains froze within {COLLAPSE_STEPS} steps of step {recent[k]['step']}"
    return None


def _rise(rows: list[LogRow], hamiltonian: AnyHamiltonian) -> str | None:
    """A message if the window's median energy lies above the lowest one before it.

    A rise counts if it is well outside the noise, and a tenth of the way to infinite temperature.
    """
    # Forty windows back are enough to see a rise, and keep a long run's checks cheap.
    starts = range(len(rows) - 2 * WINDOW, -1, -WINDOW)[:40]
    earlier = [rows[:1], *(rows[start : start + WINDOW] for start in starts)]
    (best, best_error), (latest, error) = min(map(_medians, earlier)), _medians(rows[-WINDOW:])
    scale = depth(hamiltonian, best)
    if latest - best > max(LARGEST_RISE * scale, RISE_IN_ERRORS * math.hypot(error, best_error)):
        return f"the energy rose from {best:.6g} to {latest:.6g} by step {rows[-1]['step']}"
    return None


def _medians(rows: list[LogRow]) -> tuple[float, float]:
    known = [(row["energy"], row["error"] or 0) for row in rows if row["energy"] is not None]
    energy, error = np.median(known or [(math.inf, math.inf)], axis=0)
    return energy, error
