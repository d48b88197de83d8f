"""One immutable state, and one pure step: sample → local energies → update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ansatz.coordinates import Coordinates
from ansatz.geometry import GeometricTensor
from ansatz.wavefunction import Wavefunction
from samplers.pytree import pytree, static
from vmc.devices import per_device, replicated, sharded
from vmc.estimator import LocalEstimator
from vmc.sources import Batch, Source, Walkers
from vmc.surrogate import energy_residuals
from vmc.update import OptimizerState, UpdateRule

MAX_BLOCK = 128

# Independent streams of random numbers, each numbered by step or batch.
PARAMETERS, WALKERS, TRAINING, THERMALIZING, MEASURING = range(5)


class State(NamedTuple):
    """All that changes during a run. The key does not: each step folds its number into it."""

    psi: Wavefunction
    optimizer: OptimizerState
    walkers: Walkers
    key: Array
    step: Array


@pytree
class Plan:
    """All that stays fixed during a run. Its numbers are traced, so new ones compile nothing."""

    estimator: LocalEstimator
    source: Source
    rule: UpdateRule
    clip_energies: float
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


def _observe(
    plan: Plan, state: State, key: Array, discard: int | Array
) -> tuple[Batch, Array, Walkers]:
    batch, walkers = plan.source.draw(key, state.psi, state.walkers, discard)
    local = per_device(lambda shared, configs: shared[0](shared[1], configs), plan.mesh)
    # The barrier keeps XLA from recomputing the energies inside each of their consumers.
    energies = jax.lax.optimization_barrier(local((plan.estimator, state.psi), batch.configs))
    return batch, energies, walkers


@jax.jit
def measure(
    plan: Plan, state: State, stream: int, index: int, discard: int
) -> tuple[Batch, Array, State]:
    """A batch of |ψ|² and its local energies at frozen parameters, after `discard` extra sweeps."""
    state = state._replace(walkers=state.walkers._replace(power=jnp.asarray(2.0, float)))
    key = jax.random.fold_in(jax.random.fold_in(state.key, stream), index)
    batch, energies, walkers = _observe(plan, state, key, discard)
    return batch, energies, place(state._replace(walkers=walkers), plan.mesh)


def step(plan: Plan, state: State) -> tuple[State, Record]:
    """A step that is not finite is skipped: it moves the chains and nothing else."""
    key = jax.random.fold_in(jax.random.fold_in(state.key, TRAINING), state.step)
    batch, energies, walkers = _observe(plan, state, key, 0)
    walkers = plan.source.adapt(walkers, batch)
    statistics = plan.source.statistics(energies, batch)
    residuals = energy_residuals(energies, batch.weights, plan.source.is_exact, plan.clip_energies)
    tensor = GeometricTensor(
        state.psi, batch.configs, batch.weights, None, plan.coordinates, plan.block_size
    )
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


@jax.jit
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
