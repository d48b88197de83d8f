"""What a model can be fitted to. Each gives log φ, samples to begin from, and an infidelity."""

import itertools
from typing import Any, cast

import numpy as np

from ansatz.core.wrappers import own_rule
from vmc.engine.trained import Trained
from vmc.evolution.exact_curve import vector_infidelity
from vmc.evolution.fitting import CHECKING_DRAWS, mean_and_error
from vmc.evolution.states.starts import FIRST_CHAINS, Bound
from vmc.exact.diagonalization import MAX_STATES
from vmc.observables.drawing import Draws
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.errors import InputError
from vmc.symmetry.basis import Basis

MOST_PROBED = 2**12


def _infidelity(log_ratios: np.ndarray, weights: np.ndarray) -> float:
    """1 − |⟨r⟩|²/⟨|r|²⟩, for r = ψ/φ over |φ|²."""
    ratios, weights = np.exp(log_ratios - log_ratios.real.max()), weights / weights.sum()
    return float(weights @ abs(ratios - weights @ ratios) ** 2 / (weights @ abs(ratios) ** 2))


class TrainedTarget:
    """The target of a run. angles: of its sign rule."""

    def __init__(self, trained: Trained, hamiltonian: LatticeHamiltonian | None, seed: int) -> None:
        self._trained, self._seed = trained, seed
        self.hamiltonian = hamiltonian or trained.spin_hamiltonian
        if not self.hamiltonian.has_space_of(trained.spin_hamiltonian):
            raise InputError(
                f"The hamiltonian has {self.hamiltonian.space}, and the target has "
                f"{trained.spin_hamiltonian.space}. Leave the hamiltonian out."
            )
        self.configs = np.asarray(trained.state.walkers.configs)
        self.logs, self.angles = Bound.of(trained).logs, own_rule(trained.stage.model)

    def infidelity(self, state: Bound) -> tuple[float, float]:
        draws = itertools.islice(Draws(self._trained, self._seed), CHECKING_DRAWS)
        return mean_and_error(
            [_infidelity(state.logs(x.configs) - self.logs(x.configs), x.weights) for x in draws]
        )


class VectorTarget:
    """The target of amplitudes at listed configurations, which is zero at all others."""

    def __init__(self, target: tuple | list, hamiltonian: LatticeHamiltonian | None) -> None:
        amplitudes, configs = (
            map(np.asarray, target[-2:]) if len(target) in (2, 3) else [np.zeros(0)] * 2
        )
        is_shaped = configs.ndim == 2 and amplitudes.shape == configs.shape[:1]
        is_shaped = is_shaped and amplitudes.dtype.kind in "iufc" and configs.dtype.kind in "iuf"
        if not (is_shaped and np.isfinite(amplitudes).all() and amplitudes.any()):
            raise InputError(
                f"The target has amplitudes of shape {amplitudes.shape} and configs of shape "
                f"{configs.shape}. Give a finite amplitude for each row of configs, not all zero."
            )
        self.hamiltonian = hamiltonian or _smallest_space(configs)
        space = self.hamiltonian.space
        if space.dimension > MAX_STATES:
            raise InputError(f"A vector on {space} is past the limit of {MAX_STATES:,} states.")
        try:
            space.check(cast(Any, configs))
        except ValueError as error:
            raise InputError(str(error)) from None
        self._basis = Basis(space)
        if len(np.unique(self._basis.index(configs))) < len(configs):
            raise InputError("A configuration occurs twice in the target. List each one once.")
        self._amplitudes = np.zeros(len(self._basis), complex)
        self._amplitudes[self._basis.index(configs)] = amplitudes / np.linalg.norm(amplitudes)
        chances = abs(amplitudes) ** 2 / np.linalg.norm(amplitudes) ** 2
        rng = np.random.default_rng(0)
        self.configs = rng.choice(configs, FIRST_CHAINS, p=chances).astype(space.config_dtype)

    @property
    def angles(self) -> tuple[float, ...] | None:
        """The turns about z that best align the spins' parts in the plane, if any are needed.

        They are the phases of the leading eigenvector of ⟨S⁺ᵢ S⁻ⱼ⟩, here with unit matrix elements.
        """
        space, held = self.hamiltonian.space, np.flatnonzero(self._amplitudes)
        if space.is_fermionic:
            return None
        held = held[np.argsort(-abs(self._amplitudes[held]))[:MOST_PROBED]]
        configs, amplitudes = self._basis.configs[held], self._amplitudes[held]
        # A last, imaginary site lets a single spin turn over.
        steps = 2 * np.eye(space.n_sites + 1, space.n_sites, dtype=configs.dtype)
        overlaps = np.zeros((len(steps), len(steps)), complex)
        for i, j in itertools.permutations(range(len(steps)), 2):
            moved = configs + steps[i] - steps[j]
            inside = (abs(moved) <= space.values[:, -1]).all(axis=1)
            inside[inside] = space.holds(moved[inside])
            reached = self._amplitudes[self._basis.index(moved[inside])]
            overlaps[i, j] = np.vdot(amplitudes[inside], reached)
        overlaps = np.real_if_close(overlaps + overlaps.conj().T)
        leading = np.linalg.eigh(overlaps)[1][:, -1]
        angles = np.angle(leading[:-1] * leading[-1 if space.total_sz is None else 0].conj())
        return tuple(angles.tolist()) if abs(angles).max() > 1e-9 else None

    def logs(self, configs: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self._amplitudes[self._basis.index(np.asarray(configs))])

    def infidelity(self, state: Bound) -> tuple[float, float]:
        logs = state.logs(self._basis.configs.astype(self.configs.dtype))
        return vector_infidelity(self._amplitudes, logs), 0.0


def _smallest_space(configs: np.ndarray) -> LatticeHamiltonian:
    """A Hamiltonian with no terms, on the spins and the sector that the configurations show."""
    totals, spins = np.unique(configs.sum(axis=1)) / 2, abs(configs).max(axis=0) / 2
    total_sz: Any = float(totals[0]) if len(totals) == 1 else "any"
    return Hamiltonian(Operator(), configs.shape[1], spins.tolist(), total_sz)
