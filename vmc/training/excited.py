"""Excited states: the lowest state that is orthogonal to those of earlier runs."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from pydantic import Field

from ansatz.derivatives.batched import log_amplitudes
from vmc.engine.measurement import Measurement
from vmc.engine.penalty import Penalty
from vmc.engine.trained import Trained, check_same_hamiltonian
from vmc.exact.diagonalization import ExactState, levels
from vmc.exact.sector_theorems import DEGENERATE
from vmc.observables.drawing import Draws
from vmc.observables.energies import Energy
from vmc.observables.measuring import DEFAULT_SAMPLES, observe
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.checks import Positive, Settings
from vmc.support.tables import errors_under
from vmc.symmetry.basis import Basis
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetry

POOL = 2**15
RELATIVE_PENALTY = 2.0
LARGEST_OVERLAP = 0.02
LARGEST_EXCESS = 5e-3

Runs = Annotated[list[Any], Field(min_length=1), 'a list of runs, such as ["runs/ground"]']


@dataclasses.dataclass(frozen=True, kw_only=True)
class Excited(Settings):
    """Finds an excited state, by minimising E + penalty · Σ |⟨φ|ψ⟩|² over lower states φ.

    above: the runs that hold those states, as results or folders. They must have the same
        Hamiltonian.
    penalty: it must exceed the gap. By default it is twice the summed norm of the terms on one
        site.
    """

    above: Runs
    penalty: Positive | None = None


class Findings(NamedTuple):
    """overlaps: |⟨φ|ψ⟩|² with each lower state. gap: above the lowest that has finished."""

    overlaps: list[float]
    warnings: list[str]
    gap: float | None = None
    gap_error: float | None = None


class LowerStates:
    """The states of the runs that an excited state must stay above.

    They are opened on first use, since a finished excited state loads without them.
    """

    def __init__(
        self,
        settings: Excited,
        hamiltonian: LatticeHamiltonian,
        seed: int,
        open_run: Callable[[Any], Trained],
    ) -> None:
        self._open_run = open_run
        self._hamiltonian, self._seed = hamiltonian, seed
        self.penalty = settings.penalty or RELATIVE_PENALTY * hamiltonian.energy_scale
        self.settings = dataclasses.replace(settings, penalty=self.penalty)

    @functools.cached_property
    def states(self) -> list[Trained]:
        return list(map(self._open_run, self.settings.above))

    @property
    def rivals(self) -> list[Trained]:
        """Those that the state can overlap. One in another sector is orthogonal to it anyway."""
        space = self._hamiltonian.space
        return [
            x for x in self.states if space.holds(x.spin_hamiltonian.space.first_config()[None])[0]
        ]

    def within(self, hamiltonian: LatticeHamiltonian) -> "LowerStates":
        """The same states, for a level in this sector of H."""
        narrowed = copy.copy(self)
        narrowed._hamiltonian, narrowed.states = hamiltonian, self.states
        return narrowed

    def check(self) -> None:
        with errors_under("excited"):
            for state in self.states:
                check_same_hamiltonian(self._hamiltonian, state)

    @functools.cached_property
    def penalties(self) -> tuple[Penalty, ...]:
        return tuple(self._penalty(state, role) for role, state in enumerate(self.rivals, 2))

    def _penalty(self, state: Trained, role: int) -> Penalty:
        source = Draws(state, self._seed, role)
        count = 1 if source.is_sum else math.ceil(POOL / source.size)
        draws = list(itertools.islice(source, count))
        # Evenly spaced points on the running sum of the weights give samples of equal weight.
        ends = np.concatenate([draw.weights for draw in draws]).cumsum()
        chosen = np.searchsorted(ends, (np.arange(POOL) + 0.5) * ends[-1] / POOL)
        pool = np.concatenate([draw.configs for draw in draws])[chosen]
        logs = np.asarray(log_amplitudes(source.psi, pool), complex)
        sector = state.spin_hamiltonian.space.fixed_sums
        return Penalty(jax.device_get(source.psi), pool, logs, self.penalty, sector)  # type: ignore[arg-type]

    def _basis(self, configs: np.ndarray) -> np.ndarray:
        """Orthonormal columns that span the lower states."""
        amplitudes = [state.amplitudes(configs) for state in self.rivals]
        columns = np.reshape(amplitudes, (-1, len(configs))).T
        return np.linalg.qr(columns)[0]

    def exact_state(self, symmetry: Symmetry) -> ExactState | None:
        """The first level that the lower states do not fill, and the part of it that they leave."""
        lower, filled, found = None, 0.0, list[ExactState]()
        for level in levels(self._hamiltonian, symmetry):
            lower = self._basis(level.configs) if lower is None else lower
            found.append(level)
            filled += np.linalg.norm(level.amplitudes.conj() @ lower) ** 2
            if filled < len(found) - 0.5:
                break
        else:
            return None
        same = DEGENERATE * self._hamiltonian.energy_scale
        multiplet = np.array([x.amplitudes for x in found if x.energy > level.energy - same]).T
        overlaps = lower.conj().T @ multiplet
        least = np.linalg.eigh(overlaps.conj().T @ overlaps)[1][:, 0]
        return level._replace(amplitudes=multiplet @ least)

    def leaves_free(self, exact: ExactState, sector: Sector) -> bool:
        """Whether the part of an exact state in a sector is orthogonal to the lower states."""
        _, states = Basis(self._hamiltonian.space).orbits(sector)
        part = states @ (states.conj().T @ exact.amplitudes)
        overlap = np.linalg.norm(part.conj() @ self._basis(exact.configs)) / np.linalg.norm(part)
        return bool(overlap**2 < LARGEST_OVERLAP)

    def findings(self, trained: Trained, measurement: Measurement) -> Findings:
        """How a trained state stands to the lower ones."""
        warnings, overlaps = [note for state in self.states for note in state.notes], []
        for state in self.states:
            if not any(state is rival for rival in self.rivals):
                overlaps.append(0.0)
                continue
            found = observe(
                trained,
                [Energy()],
                fidelity_with=state,
                max_samples=DEFAULT_SAMPLES,  # The variance is not wanted here.
                seed=self._seed,
            )
            overlaps.append(found["fidelity"].value)
            if overlaps[-1] > LARGEST_OVERLAP:
                warnings.append(
                    f"The overlap with {state.name} is {overlaps[-1]:.2g}, so the energy is too "
                    f"low for an excited state. Raise excited.penalty from {self.penalty:g}, or "
                    "train for longer."
                )
        finished = [state.result for state in self.states if state.result]
        if not finished:
            return Findings(overlaps, warnings)
        lowest = min(finished, key=lambda result: result.energy)
        gap = measurement.energy - lowest.energy
        gap_error = math.hypot(measurement.error, lowest.error or 0)
        if gap < -4 * gap_error - LARGEST_EXCESS * measurement.scale:
            warnings.append(
                "This state lies below the runs that it was to stay above, so none of them is "
                "the ground state. Add this run to excited.above, and run again."
            )
        return Findings(overlaps, warnings, gap, gap_error)
