"""One immutable state, and one pure step: sample → local energies → update."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ansatz.coordinates import Coordinates
from ansatz.geometry import GeometricTensor
from ansatz.wavefunction import Wavefunction
from samplers.plates import plate
from samplers.pytree import pytree, static
from vmc.devices import compiled, per_device, replicated, sharded
from vmc.estimator import LocalEstimator
from vmc.sources import Batch, Source, Walkers
from vmc.surrogate import energy_residuals
from vmc.update import OptimizerState, UpdateRule

MAX_BLOCK = 128

# Independent streams of random numbers, each numbered by step or batch.
PARAMETERS, WALKERS, TRAINING, THERMALIZING, MEASURING, TERMS, MINIBATCH = range(7)


class State(NamedTuple):
    """All that changes during a run. The key does not: each step folds its number into it."""

    psi: Wavefunction
    optimizer: OptimizerState
    walkers: Walkers
    key: Array
    step: Array


@pytree
class Plan:
    """All that stays fixed during a run. Its numbers are traced, so new ones compile nothing.

    rough_estimator: a cheaper, noisier one for the first `rough_steps` steps, or None.
    minibatch: how many of the samples the gradient takes, or None for all.
    """

    estimator: LocalEstimator
    rough_estimator: LocalEstimator | None
    rough_steps: int
    source: Source
    rule: UpdateRule
    clip_energies: float
    minibatch: int | None = static()
    coordinates: Coordinates = static()
    block_size: int = static()
    mesh: Mesh = static()


class Record(NamedTuple):
    """A step's estimates, at the parameters that it started from."""

    energy: Array
    error: Array
    variance: Array
    acceptance: Array
    skipped: Array
    inexact_solve: Array


def place(state: State, mesh: Mesh) -> State:
    """Shard the chains, and give every device the rest."""
    configs = sharded(state.walkers.configs, mesh)
    state = replicated(state._replace(walkers=state.walkers._replace(configs=None)), mesh)  # type: ignore[arg-type]
    return state._replace(walkers=state.walkers._replace(configs=configs))


def _key(state: State, stream: int, index: int | Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, stream), index)


def _energies(estimator: LocalEstimator, plan: Plan, state: State, batch: Batch) -> Array:
    keys = jax.random.split(_key(state, TERMS, state.step), len(batch.configs))
    local = per_device(lambda shared, rows: shared[0](shared[1], *rows), plan.mesh)
    # The barrier keeps XLA from recomputing the energies inside each of their consumers.
    return jax.lax.optimization_barrier(local((estimator, state.psi), (batch.configs, keys)))


def _training_energies(plan: Plan, state: State, batch: Batch) -> Array:
    exact = functools.partial(_energies, plan.estimator, plan, state, batch)
    if plan.rough_estimator is None:
        return exact()
    rough = functools.partial(_energies, plan.rough_estimator, plan, state, batch)
    return jax.lax.cond(state.step < plan.rough_steps, rough, exact)


def _minibatch(plan: Plan, state: State, batch: Batch, residuals: Array) -> tuple[Array, ...]:
    """Configurations, weights w that sum to 1, and residuals r, with Σ w O† r unbiased."""
    if plan.minibatch is None:
        return batch.configs, batch.weights, residuals
    key = _key(state, MINIBATCH, state.step)
    rows = plate(key, len(residuals), plan.minibatch, weights=batch.weights, name="minibatch")
    configs, weights, residuals = rows.gather((batch.configs, batch.weights, residuals))
    total = rows.sum(weights)
    return configs, rows.scale * weights / total, total * residuals


@compiled
def measure(
    plan: Plan, state: State, stream: int, index: int, discard: int
) -> tuple[Batch, Array, State]:
    """A batch of |ψ|² and its local energies at frozen parameters, after `discard` extra sweeps."""
    state = state._replace(walkers=state.walkers._replace(power=jnp.asarray(2.0, float)))
    batch, walkers = plan.source.draw(_key(state, stream, index), state.psi, state.walkers, discard)
    energies = _energies(plan.estimator, plan, state, batch)
    return batch, energies, place(state._replace(walkers=walkers), plan.mesh)


def step(plan: Plan, state: State) -> tuple[State, Record]:
    """A step that is not finite is skipped: it moves the chains and nothing else."""
    batch, walkers = plan.source.draw(
        _key(state, TRAINING, state.step), state.psi, state.walkers, 0
    )
    energies = _training_energies(plan, state, batch)
    walkers = plan.source.adapt(walkers, batch)
    statistics = plan.source.statistics(energies, batch)
    residuals = energy_residuals(energies, batch.weights, plan.source.is_exact, plan.clip_energies)
    configs, weights, residuals = _minibatch(plan, state, batch, residuals)
    tensor = GeometricTensor(state.psi, configs, weights, None, plan.coordinates, plan.block_size)
    params, optimizer, inexact = plan.rule.apply(state.optimizer, tensor, residuals, state.step)
    finite = _all_finite((energies, params, optimizer))
    params, optimizer = jax.tree.map(
        lambda new, old: jnp.where(finite, new, old),
        (params, optimizer),
        (state.psi.params, state.optimizer),
    )
    record = Record(*statistics[:3], batch.acceptance.mean(), ~finite, inexact)
    return State(
        state.psi.with_params(params), optimizer, walkers, state.key, state.step + 1
    ), record


@compiled
def advance(plan: Plan, state: State, steps: int) -> tuple[State, Array]:
    """Take up to `MAX_BLOCK` steps with no host round trip; row k holds step k's `Record`."""

    def take(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, record = step(plan, carry[0])
        return state, carry[1].at[index].set(jnp.array(record, float))

    records = jnp.zeros((MAX_BLOCK, len(Record._fields)), float)
    state, records = jax.lax.fori_loop(0, steps, take, (state, records))
    return place(state, plan.mesh), records


def _all_finite(tree: PyTree) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
