"""The exact states of a small system, at the times of the rows."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from vmc.evolution.plan import EvolutionPlan
from vmc.exact.diagonalization import matrix_entries
from vmc.exact.dynamics import Propagator
from vmc.observables.drawing import MOST_EXACT_ENTRIES, looked_up, summed_draw
from vmc.observables.jackknife import Draw
from vmc.symmetry.orbits import can_tabulate

# Entries of the matrix × its norm × the time: a few seconds' work.
MOST_WORK = 3e9
# With its dozen stages, a step then sees any pulse that the survey of the couplings does.
FEWEST_DRIVEN_STEPS = 512


class ExactRow(NamedTuple):
    """kicked: the copies of a correlation. variance: of H, which a draw misses at the zeros."""

    draw: Draw
    kicked: list[Wavefunction]
    amplitudes: np.ndarray
    variance: float


def has_exact_curve(plan: EvolutionPlan) -> bool:
    hamiltonian, space = plan.hamiltonian, plan.hamiltonian.space
    if not (plan.request.integration.exact and can_tabulate(space)):
        return False
    turns = hamiltonian.energy_scale * space.n_sites * plan.schedule.end * len(plan.trajectories)
    is_small = space.dimension * math.comb(space.n_sites, 2) <= MOST_EXACT_ENTRIES
    return is_small and matrix_entries(hamiltonian) * turns <= MOST_WORK


class ExactCurve:
    """It takes the rows one by one even after a resume, which then repeats every digit."""

    def __init__(self, plan: EvolutionPlan) -> None:
        schedule, self._space = plan.schedule, plan.hamiltonian.space
        self._propagator = Propagator(plan.hamiltonian, schedule.operators, schedule.couplings)
        self.configs = self._propagator.basis.configs.astype(self._space.config_dtype)
        given, starts = plan.models.stages[0], (x.start for x in plan.trajectories)
        states = (start.state(self._space, soft=False) if start else given for start in starts)
        self._vectors = np.transpose([normalised(state.logs(self.configs)) for state in states])
        self._schedule = schedule
        self._times, self._row = plan.request.integration.times, 0
        self._longest = schedule.end / FEWEST_DRIVEN_STEPS if schedule.drives else math.inf

    def at(self, row: int) -> ExactRow:
        for first, last in itertools.pairwise(self._times[self._row : row + 1]):
            for start, end in itertools.pairwise([first, *self._schedule.stops(first, last)]):
                self._vectors = self._propagator.evolved(self._vectors, start, end, self._longest)
        self._row = row
        amplitudes, *kicked = self._vectors.T / np.linalg.norm(self._vectors[:, 0])
        applied = self._propagator.times(self._times[row], amplitudes[:, None])[:, 0]
        variance = np.linalg.norm(applied - np.vdot(amplitudes, applied) * amplitudes) ** 2
        energies = np.divide(applied, amplitudes, out=0 * applied, where=amplitudes != 0)
        draw = summed_draw(self._space, self.configs, amplitudes, energies)
        copies = [looked_up(self._space, vector) for vector in kicked]
        return ExactRow(draw, copies, amplitudes, float(variance))

    def infidelity(self, exact: ExactRow, psi: Wavefunction) -> float:
        logs = np.asarray(log_amplitudes(psi, self.configs), complex)
        return vector_infidelity(exact.amplitudes, logs)


def vector_infidelity(amplitudes: np.ndarray, logs: np.ndarray) -> float:
    """1 − |⟨φ|ψ⟩|², for a normalised φ and log ψ at the same configurations."""
    own = normalised(logs)
    return float(np.linalg.norm(own - np.vdot(amplitudes, own) * amplitudes) ** 2)


def normalised(logs: np.ndarray) -> np.ndarray:
    amplitudes = np.exp(logs.real - logs.real.max() + 1j * np.nan_to_num(logs.imag))
    return amplitudes / np.linalg.norm(amplitudes)
