"""`vmc.fit`: a model brought as close as it can come to a given state."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.derivatives.batched import chunked_apply
from vmc.evolution.exact_curve import normalised
from vmc.evolution.fitting import CHECKING_DRAWS, USUAL_STEPS, fitted, sampled_infidelity
from vmc.evolution.starts import FIRST_CHAINS, Bound
from vmc.evolution.stepping.stages import Movable
from vmc.exact.diagonalization import MAX_STATES, ExactState
from vmc.observables.drawing import Draws
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.signs import Signs
from vmc.presets.building import build
from vmc.runs.load import Run, as_trained
from vmc.sampling.settings import Sampler
from vmc.support import activity
from vmc.support.checks import Count, Index, Positive, validate
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.formatting import with_error
from vmc.symmetry.basis import Basis
from vmc.symmetry.groups import Group, Sector


@dataclasses.dataclass(frozen=True)
class Fitted:
    """infidelity: 1 − |⟨φ|ψ⟩|² of the normalised states, from fresh samples or an exact sum.

    history: the infidelity before each step.
    """

    infidelity: float
    error: float
    model: Any = dataclasses.field(repr=False)
    params: PyTree = dataclasses.field(repr=False)
    history: list[float] = dataclasses.field(repr=False)

    def log_psi(self, configs: Array) -> Array:
        with jax.enable_x64(True):
            return chunked_apply(self.model, self.params, configs)


def fit(
    model: Any,
    target: Run | ExactState,
    *,
    params: PyTree | None = None,
    hamiltonian: Hamiltonian | None = None,
    sampler: Sampler | None = None,
    steps: int = USUAL_STEPS,
    tolerance: float = 1e-8,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Fitted:
    """Minimise the infidelity of a model with a target, by natural gradients.

    model: as in `ground_state`. No sign rule is added, so it needs phases if the target has any.
    target: a result or its folder, what `diagonalize` returns, or a pair (amplitudes, configs).
    hamiltonian: gives the space and the moves of the chains. By default that of the target's run,
        or for a vector the smallest space that holds it.
    steps: at most. It ends sooner below the infidelity `tolerance`, or once it gains no more.
    """
    steps, tolerance = validate("steps", steps, Count), validate("tolerance", tolerance, Positive)
    seed, sampler = validate("seed", seed, Index), validate("sampler", sampler, Sampler | None)
    hamiltonian = validate("hamiltonian", hamiltonian, Hamiltonian | None)
    with full_precision(), activity.breaking_silence("planning", "stdout" if progress else None):
        goal = (
            _Vector(target, hamiltonian)
            if isinstance(target, tuple)
            else _State(target, hamiltonian, seed)
        )
        spins = goal.hamiltonian
        if isinstance(model, Mapping):
            model = build(spins, Signs(None, positive=False), 1, model).model
        everything = Sector.everything(Group(spins.n_sites, []))
        movable = Movable.of(
            spins,
            model,
            params,
            everything,
            sampler,
            validate("chunk_size", chunk_size, Count | None),
        )
        first = movable.stage.first_state(seed, params, goal.configs)
        state, history = fitted(movable, first, goal.logs, steps, tolerance)
        found = Bound(model, jax.device_get(state.psi.variables))
        infidelity, error = goal.infidelity(found)
        if isinstance(
            goal, _State
        ):  # Each state's samples miss the part of the other that it lacks.
            infidelity, error = max(
                (infidelity, error), sampled_infidelity(movable, state, goal.logs)
            )
    if progress:
        print(f"infidelity {with_error(infidelity, error)}, after {len(history)} steps")
    return Fitted(infidelity, error, *found, history)


def _infidelity(log_ratios: np.ndarray, weights: np.ndarray) -> float:
    """1 − |⟨r⟩|²/⟨|r|²⟩, for r = ψ/φ over |φ|²."""
    ratios, weights = np.exp(log_ratios - log_ratios.real.max()), weights / weights.sum()
    return float(weights @ abs(ratios - weights @ ratios) ** 2 / (weights @ abs(ratios) ** 2))


class _State:
    """The target of a run."""

    def __init__(self, run: Any, hamiltonian: Hamiltonian | None, seed: int) -> None:
        self._trained, self._seed = as_trained(run), seed
        self.hamiltonian = hamiltonian or self._trained.spin_hamiltonian
        if self.hamiltonian.space != self._trained.spin_hamiltonian.space:
            raise InputError(
                f"The hamiltonian has {self.hamiltonian.space}, and the target has "
                f"{self._trained.spin_hamiltonian.space}. Leave the hamiltonian out."
            )
        self.configs = np.asarray(self._trained.state.walkers.configs)
        self.logs = Bound(
            self._trained.stage.model, jax.device_get(self._trained.state.psi.variables)
        ).logs

    def infidelity(self, state: Bound) -> tuple[float, float]:
        draws = itertools.islice(Draws(self._trained, self._seed), CHECKING_DRAWS)
        values = [
            _infidelity(state.logs(x.configs) - self.logs(x.configs), x.weights) for x in draws
        ]
        return float(np.mean(values)), float(np.std(values, ddof=1) / math.sqrt(len(values)))


class _Vector:
    """The target of amplitudes at listed configurations, which is zero at all others."""

    def __init__(self, target: tuple, hamiltonian: Hamiltonian | None) -> None:
        amplitudes, configs = (
            map(np.asarray, target[-2:]) if len(target) in (2, 3) else [np.zeros(0)] * 2
        )
        is_shaped = configs.ndim == 2 and amplitudes.shape == configs.shape[:1]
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
            space.check(configs)
        except ValueError as error:
            raise InputError(str(error)) from None
        self._basis = Basis(space)
        self._amplitudes = np.zeros(len(self._basis), complex)
        self._amplitudes[self._basis.index(configs)] = amplitudes / np.linalg.norm(amplitudes)
        chances = abs(amplitudes) ** 2 / np.linalg.norm(amplitudes) ** 2
        self.configs = (
            np.random.default_rng(0)
            .choice(configs, FIRST_CHAINS, p=chances)
            .astype(space.config_dtype)
        )

    def logs(self, configs: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self._amplitudes[self._basis.index(np.asarray(configs))])

    def infidelity(self, state: Bound) -> tuple[float, float]:
        own = normalised(state.logs(self._basis.configs.astype(self.configs.dtype)))
        return float(
            np.linalg.norm(own - np.vdot(self._amplitudes, own) * self._amplitudes) ** 2
        ), 0.0


def _smallest_space(configs: np.ndarray) -> Hamiltonian:
    """A Hamiltonian with no terms, on the spins and the sector that the configurations show."""
    totals, spins = np.unique(configs.sum(axis=1)) / 2, abs(configs).max(axis=0) / 2
    total_sz = float(totals[0]) if len(totals) == 1 else "any"
    return Hamiltonian(Operator(), configs.shape[1], spins.tolist(), total_sz)
