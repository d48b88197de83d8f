"""One immutable state, and one pure step: sample → local energies → update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from ansatz.derivatives.coordinates import Coordinates
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.sharding import Shards
from samplers.programs.plates import plate
from samplers.support.pytree import pytree, static
from vmc.engine.penalty import Penalty
from vmc.engine.surrogate import energy_residuals
from vmc.operators.blur import BLUR
from vmc.operators.estimator import LocalEstimator
from vmc.optimizers.update import OptimizerState, UpdateRule
from vmc.sampling.batches import Batch, ChainSource, Source, Walkers
from vmc.support.devices import on_mesh
from vmc.symmetry.orbits import Orbits

MAX_BLOCK = 32
TUNING_BATCHES = 8

# Independent streams of random numbers, each numbered by step or batch.
PARAMETERS, WALKERS, TRAINING, THERMALIZING, MEASURING, TERMS, MINIBATCH, RANKING, TUNING = range(9)
OBSERVING, PENALTY, BLURRING = 9, 10, 11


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
    orbits: for tabulating ψ, where that pays.
    minibatch: how many of the samples the gradient takes, or None for all.
    learns: whether there are any steps to take.
    penalties: one for each lower state, if an excited one is wanted.
    """

    estimator: LocalEstimator
    rough_estimator: LocalEstimator | None
    rough_steps: int
    orbits: Orbits | None
    source: Source
    rule: UpdateRule
    clip_energies: float
    minibatch: int | None = static()
    learns: bool = static()
    coordinates: Coordinates = static()
    block_size: int = static()
    mesh: Mesh = static()
    penalties: tuple[Penalty, ...] = ()

    @property
    def shards(self) -> Shards:
        return Shards(self.mesh.size)


class Record(NamedTuple):
    """A step's estimates, at the parameters that it started from, and less H's constant."""

    energy: Array
    error: Array
    variance: Array
    acceptance: Array
    skipped: Array
    inexact_solve: Array


def _key(state: State, stream: int, index: int | Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, stream), index)


def _energies(
    estimator: LocalEstimator, plan: Plan, state: State, configs: Array
) -> tuple[Array, Array]:
    """The local energies, and the crowding that a blur would cause."""
    keys = jax.random.split(_key(state, TERMS, state.step), len(configs))
    found = plan.shards.map(lambda own: estimator.with_crowding(state.psi, *own), (configs, keys))
    # The barrier keeps XLA from recomputing the energies inside each of their consumers.
    return jax.lax.optimization_barrier(found)


def _reweighted(
    drawn: Batch, blurred: Array, energies: Array, crowding: Array
) -> tuple[Batch, Array]:
    """The blurred batch. A sample that has landed on a zero of ψ goes back, with no weight."""
    on_zero = (blurred != drawn.configs).any(axis=1) & ~jnp.isfinite(energies * crowding)
    weights = jnp.where(on_zero, 0, drawn.weights / crowding)
    batch = drawn._replace(
        configs=jnp.where(on_zero[:, None], drawn.configs, blurred),
        weights=weights / weights.sum(),
        log_total=drawn.log_total + jnp.log(weights.sum()),
    )
    return batch, jnp.where(on_zero, 0, energies)


def _minibatch(plan: Plan, state: State, batch: Batch, residuals: Array) -> tuple[Array, ...]:
    """Configurations, weights w that sum to 1, and residuals r, with Σ w O† r unbiased."""
    if plan.minibatch is None:
        return batch.configs, batch.weights, residuals
    key = _key(state, MINIBATCH, state.step)
    rows = plate(key, len(residuals), plan.minibatch, weights=batch.weights, name="minibatch")
    configs, weights, residuals = rows.gather((batch.configs, batch.weights, residuals))
    total = rows.sum(weights)
    return configs, rows.scale * weights / total, total * residuals


def tabulated(plan: Plan, state: State) -> State:
    if plan.orbits is None:
        return state
    return state._replace(psi=plan.orbits.tabulated(state.psi, plan.shards))


@jax.jit
def _observe(
    plan: Plan, state: State, key: Array, discard: int, stream: int
) -> tuple[Batch, Array, Walkers]:
    """A batch and its local energies, after `discard` extra sweeps. A measurement is blurred."""
    state, training = tabulated(plan, state), stream == TRAINING
    fixed = getattr(plan.source, "power", None)
    power = state.walkers.power if fixed is None else fixed
    walkers = state.walkers._replace(power=jnp.asarray(power, float))
    batch, walkers = plan.source.draw(key, state.psi, walkers, discard, plan.shards)
    batch = batch._replace(log_total=jnp.asarray(batch.log_total, float))

    blurs = ((stream == MEASURING) | (stream == OBSERVING)) & (not plan.source.is_exact)
    uniform = jax.random.uniform(jax.random.fold_in(key, BLURRING), batch.weights.shape, float)
    configs = plan.estimator.blurred(batch.configs, uniform, jnp.where(blurs, BLUR, 0))

    exact = functools.partial(_energies, plan.estimator, plan, state, configs)
    if plan.rough_estimator is None:
        energies, crowding = exact()
    else:
        rough = functools.partial(_energies, plan.rough_estimator, plan, state, configs)
        energies, crowding = jax.lax.cond(training & (state.step < plan.rough_steps), rough, exact)
    if_blurring = functools.partial(jnp.where, blurs)
    reweighted = _reweighted(batch, configs, energies, crowding)
    batch, energies = jax.tree.map(if_blurring, reweighted, (batch, energies))
    return batch, energies, walkers


def _learn(plan: Plan, state: State, batch: Batch, energies: Array) -> tuple[State, Array]:
    """A step that is not finite is skipped: it moves the chains and nothing else."""
    statistics = plan.source.statistics(energies, batch)
    if plan.penalties:
        key, psi = _key(state, PENALTY, state.step), tabulated(plan, state).psi
        for penalty in plan.penalties:
            energies += penalty.local_values(key, psi, batch, plan.shards)
    residuals = energy_residuals(energies, batch.weights, plan.source.is_exact, plan.clip_energies)
    configs, weights, residuals = _minibatch(plan, state, batch, residuals)
    if plan.orbits:
        configs, weights, residuals = plan.orbits.merged(configs, weights, residuals)
    tensor = GeometricTensor(
        state.psi, configs, weights, None, plan.coordinates, plan.block_size, plan.shards
    )
    params, optimizer, inexact = plan.rule.apply(state.optimizer, tensor, residuals, state.step)
    finite = _all_finite((energies, params, optimizer))
    params, optimizer = jax.tree.map(
        lambda new, old: jnp.where(finite, new, old),
        (params, optimizer),
        (state.psi.params, state.optimizer),
    )
    record = Record(*statistics[:3], batch.acceptance.mean(), ~finite, inexact)
    psi = state.psi.with_params(params)
    state = state._replace(psi=psi, optimizer=optimizer, step=state.step + 1)
    return state, jnp.array(record, float)


@on_mesh
def cycle(
    plan: Plan, state: State, stream: int, first: int, count: int, discard: int
) -> tuple[State, Array, Batch, Array]:
    """Draw batches of a stream, and learn from those of the training stream.

    One program serves both uses, so that the sampler and the estimator compile once.
    """
    training = stream == TRAINING
    blank = jnp.zeros(len(Record._fields), float)

    def turn(index: Array, carry: Any) -> Any:
        state, records, *_ = carry
        key = _key(state, stream, first + index)
        batch, energies, walkers = _observe(plan, state, key, discard, stream)
        if_adapting = functools.partial(jnp.where, training | (stream == TUNING))
        walkers = jax.tree.map(if_adapting, plan.source.adapt(walkers, batch), walkers)
        state = state._replace(walkers=walkers)
        if plan.learns:
            learn = functools.partial(_learn, plan, state, batch, energies)
            state, record = jax.lax.cond(training, learn, lambda: (state, blank))
            records = records.at[index].set(record)
        return state, records, batch, energies

    shapes = jax.eval_shape(_observe, plan, state, state.key, discard, stream)[:2]
    start = state, jnp.tile(blank, (MAX_BLOCK, 1)), *jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.fori_loop(0, count, turn, start)


def advance(plan: Plan, state: State, steps: int) -> tuple[State, Array]:
    """Take up to `MAX_BLOCK` steps with no host round trip; row k holds step k's `Record`."""
    return cycle(plan, state, TRAINING, int(state.step), steps, 0)[:2]


def measure(
    plan: Plan, state: State, stream: int, index: int, discard: int
) -> tuple[Batch, Array, State]:
    """A batch and its local energies at frozen parameters, after `discard` extra sweeps.

    The energies are less H's constant.
    """
    state, _, batch, energies = cycle(plan, state, stream, index, 1, discard)
    return batch, energies, state


def tuned(plan: Plan, state: State) -> State:
    """The state with its power of |ψ| fit for measuring, however few steps have adapted it."""
    if not (isinstance(plan.source, ChainSource) and plan.source.power is None):
        return state
    return cycle(plan, state, TUNING, 0, TUNING_BATCHES, 0)[0]


@on_mesh
def evaluate(plan: Plan, state: State, configs: Array) -> tuple[Array, Array]:
    """log ψ and the local energies of given configurations."""
    state = tabulated(plan, state)
    log_psi = plan.shards.map(functools.partial(log_amplitudes, state.psi), configs)
    return log_psi, _energies(plan.estimator, plan, state, configs)[0]


def _all_finite(tree: PyTree) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
