"""How far a state lies above the eigenstate that it is near, from its residual (H − E)ψ.

Let ψ hold small weights w of states that lie ω higher, so that E − E₀ = Σ wω. With δ = E_loc − E,
adding the best multiple of x(s) ψ(s) to the state lowers its energy by

    gain = ⟨x* δ⟩² / ⟨xψ|H − E|xψ⟩.

For x = δ that is (Σ wω²)² / Σ wω³: a Lanczos step, in a form that grows with the system. It equals
E − E₀ if all ω are alike, and is less otherwise. A few configurations with huge δ would hide the
low ω, so x is also taken as δ cut off at lower and lower sizes.

The lowest ω show in the chains instead. To second order, E − E₀ = ∫ ⟨δ(0) δ(τ)⟩ dτ along a walk
that hops at the rates |⟨s|H|s′⟩ ψ(s′)/ψ(s)|, and a Metropolis chain is much like that walk. So the
autocorrelation that outlasts a sweep adds a slow part.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.numerics.chunking import map_chunks
from vmc.engine.measurement import Measurement, resolution
from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.step import State, StepPlan, evaluate, tabulated
from vmc.operators import blur
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.on_lattice import on_lattice
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.devices import on_mesh

# Factors on the gain and on the slow part, fixed on half of scripts/benchmarks/verdict/cases.py.
FAST_FACTOR, SLOW_FACTOR = 1.5, 0.7
NOISY_CORRELATION = 0.01
# In standard deviations of the local energy.
CUTOFFS = (np.inf, 10.0, 1.0)
# The step of a finite difference, in widths of the state.
NUDGE = 0.01


class _Pairs(NamedTuple):
    """δ at each sample and at a neighbour.

    stiffness: from x at both, each sample's term of ⟨xψ|H − E|xψ⟩.
    hopping: the mean rate at which the walk leaves a configuration, for spins.
    """

    here: np.ndarray
    there: np.ndarray
    stiffness: Callable[[np.ndarray, np.ndarray], np.ndarray]
    hopping: float = np.inf


class _Surroundings(NamedTuple):
    """Of a configuration s, with t = ⟨s|H|s′⟩ ψ(s′)/ψ(s) for each move.

    hopping: Σ |t|. term, density, chance, neighbour: t, |ψ(s′)/ψ(s)|², and s′ of one random move.
    """

    diagonal: Array
    energy: Array
    oversampling: Array
    hopping: Array
    term: Array
    density: Array
    chance: Array
    neighbour: Array


@on_mesh
def _surroundings(plan: StepPlan, state: State, configs: Array, uniform: Array) -> _Surroundings:
    psi, estimator = tabulated(plan, state).psi, cast(SpinEstimator, plan.estimator)
    table = jax.tree.map(jnp.asarray, estimator.elements)

    def of_chunk(chunk: tuple[Array, Array]) -> _Surroundings:
        configs, uniform = chunk
        connected = estimator.connected(psi, configs)
        possible, terms = connected.elements != 0, connected.elements * connected.ratios
        chances = possible * blur.chances(table)
        ends = jnp.cumsum(chances, axis=1)
        move = (ends > uniform[:, None] * ends[:, -1:]).argmax(axis=1)
        chosen = jnp.arange(len(move)), move
        return _Surroundings(
            connected.diagonal,
            connected.energies,
            blur.oversampling(table, possible, connected.densities),
            abs(terms).sum(axis=1),
            terms[chosen],
            connected.densities[chosen],
            chances[chosen] / ends[:, -1],
            table.moves.change(configs, move).apply(configs),
        )

    return plan.shards.map(
        lambda own: map_chunks(of_chunk, own, estimator.chunk_size), (configs, uniform)
    )


def _spin_pairs(
    stage: PreparedStage, state: State, configs: np.ndarray, weights: np.ndarray
) -> _Pairs:
    """⟨xψ|H − E|xψ⟩ = ⟨(⟨s|H|s⟩ − E)|x|² + Σ Re t x* x′⟩, from one random move of each sample.

    The two parts grow with the system and nearly cancel, so the first is shared out among the
    moves, as ⟨s|H|s⟩ − E = Σ d. A pair of configurations then adds d|x|² + d′|x′|² + 2 Re t x* x′,
    both d per unit of |ψ(s)|². Its end s counts the share q(s) / (q(s) + q(s′)) of that, with q the
    density of the blurred samples, which keeps the estimate bounded.
    """
    uniform = np.random.default_rng(0).random(len(configs))
    here = jax.device_get(_surroundings(stage.step_plan, state, configs, uniform))
    there = jax.device_get(_surroundings(stage.step_plan, state, here.neighbour, uniform))
    energy, term = weights @ here.energy.real, here.term

    def diagonal_share(end: _Surroundings) -> np.ndarray:
        """d = Re δ · |t|/Σ|t| − Re t. Near a zero, where δ is huge, (⟨s|H|s⟩ − E) |t|/Σ|t|."""
        delta, height, portion = end.energy - energy, end.diagonal - energy, abs(term) / end.hopping
        near_zero = abs(delta) > abs(height) / 2
        return np.where(near_zero, height * portion, delta.real * portion - term.real)

    def stiffness(x: np.ndarray, x_there: np.ndarray) -> np.ndarray:
        diagonal = diagonal_share(here) * abs(x) ** 2 + diagonal_share(there) * abs(x_there) ** 2
        share = here.oversampling / (here.oversampling + here.density * there.oversampling)
        return (diagonal + 2 * (term * x.conj() * x_there).real) * share / here.chance

    return _Pairs(
        here.energy - energy, there.energy - energy, stiffness, float(weights @ here.hopping)
    )


def _continuous_pairs(
    stage: PreparedStage, state: State, configs: np.ndarray, weights: np.ndarray, kinetic: float
) -> _Pairs:
    """⟨xψ|H − E|xψ⟩ = ⟨|x|² Re δ + |∇x|²/2m⟩, with the slope along a random direction."""
    mass = cast(ContinuousHamiltonian, stage.hamiltonian).mass
    nudge = NUDGE * (stage.hamiltonian.n_sites / (8 * mass * kinetic)) ** 0.5
    directions = np.random.default_rng(0).choice([-1.0, 1.0], configs.shape)
    here, there = (
        np.asarray(evaluate(stage.step_plan, state, points)[1])
        for points in (configs, configs + nudge * directions)
    )
    energy = weights @ here.real

    def stiffness(x: np.ndarray, x_there: np.ndarray) -> np.ndarray:
        slopes = (x_there - x) / nudge
        return abs(x) ** 2 * (here.real - energy) + abs(slopes) ** 2 / (2 * mass)

    return _Pairs(here - energy, there - energy, stiffness)


def _gain(pairs: _Pairs, weights: np.ndarray, cutoff: float) -> float:
    with np.errstate(all="ignore"):
        x, x_there = (d / np.hypot(1, abs(d) / cutoff) for d in (pairs.here, pairs.there))
        x, x_there = x - weights @ x, x_there - weights @ x
        terms = weights * pairs.stiffness(x, x_there)
    terms = terms[np.isfinite(terms)]  # A pair that ends on a zero of ψ adds nothing.
    error = np.linalg.norm(terms - terms.sum() / len(weights))
    stiffness = max(terms.sum(), error)
    return float((weights @ (x.conj() * pairs.here).real) ** 2 / stiffness) if stiffness else 0.0


def _slow_part(stage: PreparedStage, measurement: Measurement, hopping: float) -> float:
    """Σ ⟨δ(0) δ(n)⟩ over n ≥ 1 sweeps, times the τ in which the walk makes a sweep's hops."""
    chain = stage.sampling.chain
    if not (chain and hopping):
        return 0.0
    lasting = itertools.takewhile(lambda x: x > NOISY_CORRELATION, measurement.autocorrelation[1:])
    sweep_time = measurement.acceptance * chain.sweep_size / hopping
    return measurement.variance * sum(lasting) * sweep_time


def estimated_excess(stage: PreparedStage, state: State, measurement: Measurement) -> float:
    """E − E₀ in units of energy, for the eigenstate nearest to the state."""
    hamiltonian, spread = stage.hamiltonian, measurement.variance**0.5
    if spread <= resolution(measurement.energy - hamiltonian.constant):
        return 0.0
    configs, weights = measurement.few_samples()
    if hamiltonian.given_potential:
        pairs = _continuous_pairs(stage, state, configs, weights, measurement.scale)
    elif not (on_sites := on_lattice(hamiltonian)):
        return spread  # For any H, some eigenvalue lies within one standard deviation of E.
    elif len(on_sites.elements.moves):
        pairs = _spin_pairs(stage, state, configs, weights)
    else:  # No move joins the configurations, and the lowest one drawn is a state by itself.
        energies = on_sites.elements.diagonal(configs).real
        return float(weights @ energies - energies.min())
    fast = max(_gain(pairs, weights, cutoff * spread) for cutoff in CUTOFFS)
    return FAST_FACTOR * fast + SLOW_FACTOR * _slow_part(stage, measurement, pairs.hopping)
