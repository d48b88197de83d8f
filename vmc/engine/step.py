"""One immutable state, and one pure step: sample → local energies → update."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from ansatz.derivatives.coordinates import Coordinates
from ansatz.derivatives.surrogate import energy_residuals
from ansatz.geometry.tensor import GeometricTensor
from ansatz.numerics.sharding import Shards
from samplers.programs.plates import plate
from samplers.support.hardware import hardware
from samplers.support.pytree import pytree, static
from vmc.engine.objective import Loss, Objective
from vmc.operators.blur import BLUR
from vmc.operators.protocol import LocalEstimator
from vmc.optimizers.update import OptimizerState, UpdateRule
from vmc.sampling.batches import Batch, BatchSampler, Walkers
from vmc.support.devices import on_mesh
from vmc.support.errors import InputError
from vmc.symmetry.orbits import Orbits

MAX_BLOCK = 32
TUNING_BATCHES = 8


class Stream:
    """Independent streams of random numbers, each numbered by step or batch.

    A resumed run relies on these values.
    """

    PARAMETERS = 0
    WALKERS = 1
    TRAINING = 2
    THERMALIZING = 3
    MEASURING = 4
    TERMS = 5
    MINIBATCH = 6
    RANKING = 7
    TUNING = 8
    OBSERVING = 9
    OBJECTIVE = 10
    BLURRING = 11
    EVOLVING = 12
    PROJECTING = 13


class State(NamedTuple):
    """All that changes during a run. The key does not: each step folds its number into it."""

    psi: Wavefunction
    optimizer: OptimizerState
    walkers: Walkers
    key: Array
    step: Array


@pytree
class StepPlan:
    """All that stays fixed during a stage. Its numbers are traced, so new ones compile nothing.

    subsampled_estimator: a cheaper, noisier one for the steps before `subsampled_until`, or None.
    orbits: for tabulating ψ, where that pays.
    minibatch: how many of the samples the gradient takes, or None for all.
    learns: whether there are any steps to take.
    """

    batches: BatchSampler
    estimator: LocalEstimator
    subsampled_estimator: LocalEstimator | None
    subsampled_until: int
    objective: Objective
    clip_energies: float
    rule: UpdateRule
    orbits: Orbits | None
    minibatch: int | None = static()
    learns: bool = static()
    coordinates: Coordinates = static()
    block_size: int = static()
    mesh: Mesh = static()

    @property
    def shards(self) -> Shards:
        return Shards(self.mesh.size)


class Record(NamedTuple):
    """A step's estimates, at the parameters that it started from, and less H's constant.

    loss: the value of a `Loss`, and NaN for any other objective.
    """

    energy: Array
    error: Array
    variance: Array
    acceptance: Array
    skipped: Array
    inexact_solve: Array
    loss: Array


def _key(state: State, stream: int, index: int | Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, stream), index)


def _energies(
    estimator: LocalEstimator, plan: StepPlan, state: State, configs: Array
) -> tuple[Array, Array]:
    """The local energies, and the oversampling that a blur would cause."""
    keys = jax.random.split(_key(state, Stream.TERMS, state.step), len(configs))
    found = plan.shards.map(
        lambda own: estimator.with_oversampling(state.psi, *own), (configs, keys)
    )
    # The barrier keeps XLA from recomputing the energies inside each of their consumers.
    return jax.lax.optimization_barrier(found)


def _reweighted(
    drawn: Batch, blurred: Array, energies: Array, oversampling: Array
) -> tuple[Batch, Array]:
    """The blurred batch. A sample that has landed on a zero of ψ goes back, with no weight."""
    on_zero = (blurred != drawn.configs).any(axis=1) & ~jnp.isfinite(energies * oversampling)
    weights = jnp.where(on_zero, 0, drawn.weights / oversampling)
    batch = drawn._replace(
        configs=jnp.where(on_zero[:, None], drawn.configs, blurred),
        weights=weights / weights.sum(),
        log_total=drawn.log_total + jnp.log(weights.sum()),
    )
    return batch, jnp.where(on_zero, 0, energies)


def _minibatch(plan: StepPlan, state: State, batch: Batch, residuals: Array) -> tuple[Array, ...]:
    """Configurations, weights w that sum to 1, and residuals r, with Σ w O† r unbiased."""
    if plan.minibatch is None:
        return batch.configs, batch.weights, residuals
    key = _key(state, Stream.MINIBATCH, state.step)
    rows = plate(key, len(residuals), plan.minibatch, weights=batch.weights, name="minibatch")
    configs, weights, residuals = rows.gather((batch.configs, batch.weights, residuals))
    total = rows.sum(weights)
    return configs, rows.scale * weights / total, total * residuals


def tabulated(plan: StepPlan, state: State) -> State:
    """The state with ψ as a table of amplitudes, if the plan has one."""
    if plan.orbits is None:
        return state
    return state._replace(psi=plan.orbits.tabulated(state.psi, plan.shards))


class _Samples(NamedTuple):
    """psi: the wavefunction that was sampled, which is a table of amplitudes where that pays."""

    batch: Batch
    energies: Array
    walkers: Walkers
    psi: Wavefunction


@jax.jit
def _observe(plan: StepPlan, state: State, key: Array, discard: int, stream: int) -> _Samples:
    """A batch and its local energies, after `discard` extra sweeps. Training's are not blurred."""
    state = tabulated(plan, state)
    batch, walkers = plan.batches.draw(key, state.psi, state.walkers, discard, plan.shards)
    batch = batch._replace(log_total=jnp.asarray(batch.log_total, float))

    is_measurement = (stream == Stream.MEASURING) | (stream == Stream.OBSERVING)
    is_blurred = (is_measurement | (stream == Stream.EVOLVING)) & (not plan.batches.is_exact)
    uniform = jax.random.uniform(
        jax.random.fold_in(key, Stream.BLURRING), batch.weights.shape, float
    )
    blur = functools.partial(plan.estimator.blurred, batch.configs, uniform, jnp.asarray(BLUR))
    configs = jax.lax.cond(is_blurred, blur, lambda: batch.configs)

    from_all_terms = functools.partial(_energies, plan.estimator, plan, state, configs)
    if plan.subsampled_estimator is None:
        energies, oversampling = from_all_terms()
    else:
        from_some = functools.partial(_energies, plan.subsampled_estimator, plan, state, configs)
        is_subsampled = (stream == Stream.TRAINING) & (state.step < plan.subsampled_until)
        energies, oversampling = jax.lax.cond(is_subsampled, from_some, from_all_terms)

    reweighted = _reweighted(batch, configs, energies, oversampling)
    batch, energies = optax.tree.where(is_blurred, reweighted, (batch, energies))
    return _Samples(batch, energies, walkers, state.psi)


def _learn(plan: StepPlan, state: State, samples: _Samples) -> tuple[State, Array]:
    """The state after one update, and the step's `Record` as a vector.

    A step that is not finite is skipped: it moves the chains and nothing else.
    """
    batch, key = samples.batch, _key(state, Stream.OBJECTIVE, state.step)
    values = plan.objective.local_values(key, samples.psi, batch, samples.energies)
    if (shape := getattr(values, "shape", None)) != samples.energies.shape:
        raise InputError(
            f"The objective's local_values has the shape {shape}. Return one value for each "
            f"sample, in an array of shape {samples.energies.shape}."
        )
    residuals = energy_residuals(values, batch.weights, plan.batches.is_exact, plan.clip_energies)
    configs, weights, residuals = _minibatch(plan, state, batch, residuals)
    if plan.orbits:
        configs, weights, residuals = plan.orbits.merged(configs, weights, residuals)

    tensor = GeometricTensor(
        state.psi, configs, weights, None, plan.coordinates, plan.block_size, plan.shards
    )
    loss, force = jnp.full((), jnp.nan), None
    if isinstance(plan.objective, Loss):
        loss, force = plan.objective.value_and_gradient(state.psi, batch)
    params, optimizer, is_inexact = plan.rule.apply(
        state.optimizer, tensor, residuals, state.step, force
    )
    is_finite = _all_finite((values, params, optimizer))
    before = state.psi.params, state.optimizer
    params, optimizer = optax.tree.where(is_finite, (params, optimizer), before)

    statistics = plan.batches.statistics(samples.energies, batch)
    record = Record(
        energy=statistics.mean,
        error=statistics.error,
        variance=statistics.variance,
        acceptance=batch.acceptance.mean(),
        skipped=~is_finite,
        inexact_solve=is_inexact,
        loss=loss,
    )
    psi = state.psi.with_params(params)
    state = state._replace(psi=psi, optimizer=optimizer, step=state.step + 1)
    return state, jnp.array(record, float)


def _block_of_steps(
    plan: StepPlan, state: State, stream: int, first: int | Array, count: int, discard: int
) -> tuple[State, Array, Batch, Array]:
    """Draw `count` batches of a stream, and learn from each if it is the training stream.

    It returns the state, the steps' records, and the last batch with its local energies. One
    program serves training and measuring, so that the sampler and the estimator compile once.
    """
    is_training = stream == Stream.TRAINING
    is_adapting = is_training | (stream == Stream.TUNING) | (stream == Stream.EVOLVING)
    no_record = jnp.zeros(len(Record._fields), float)

    def turn(index: Array, carry: Any) -> Any:
        state, records, _, _ = carry
        samples = _observe(plan, state, _key(state, stream, first + index), discard, stream)
        retuned = plan.batches.adapt(samples.walkers, samples.batch)
        state = state._replace(walkers=optax.tree.where(is_adapting, retuned, samples.walkers))
        if plan.learns:
            state, record = jax.lax.cond(
                is_training, lambda: _learn(plan, state, samples), lambda: (state, no_record)
            )
            records = records.at[index].set(record)
        return state, records, samples.batch, samples.energies

    shapes = jax.eval_shape(_observe, plan, state, state.key, discard, stream)
    batch, energies = jax.tree.map(jnp.zeros_like, (shapes.batch, shapes.energies))
    records = jnp.tile(no_record, (MAX_BLOCK, 1))
    return jax.lax.fori_loop(0, count, turn, (state, records, batch, energies))


block_of_steps = on_mesh(_block_of_steps)


def take_step(plan: StepPlan, state: State) -> tuple[State, Array]:
    """One step, and its record. With the stream and the counts fixed, it never waits."""
    state, records, _, _ = _block_of_steps(plan, state, Stream.TRAINING, state.step, 1, 0)
    return state, records[0]


def sampling_step(
    plan: StepPlan, state: State, stream: int, index: int, discard: int
) -> tuple[Batch, Array, State]:
    """A step that learns nothing. With `discard` fixed, its loops have known lengths."""
    state, _, batch, energies = _block_of_steps(
        dataclasses.replace(plan, learns=False), state, stream, index, 1, discard
    )
    return batch, energies, state


training_step, _sampling_step = on_mesh(take_step), on_mesh(sampling_step, static_argnums=4)


def advance(plan: StepPlan, state: State, steps: int) -> tuple[State, np.ndarray]:
    """Take up to `MAX_BLOCK` steps with no host round trip; row k holds step k's `Record`."""
    if hardware().is_cpu:
        state, records, _, _ = block_of_steps(
            plan, state, Stream.TRAINING, int(state.step), steps, 0
        )
        return state, np.asarray(records)[:steps]
    queued = []
    for _ in range(steps):  # The host runs ahead, and the device always has the next step.
        state, record = training_step(plan, state)
        queued.append(record)
    return state, np.array(jax.device_get(queued))


def draw_batch(
    plan: StepPlan, state: State, stream: int, index: int, discard: int
) -> tuple[Batch, Array, State]:
    """A batch and its local energies at frozen parameters, after `discard` extra sweeps.

    The energies are less H's constant.
    """
    if not hardware().is_cpu:
        return _sampling_step(plan, state, stream, index, discard)
    state, _, batch, energies = block_of_steps(plan, state, stream, index, 1, discard)
    return batch, energies, state


def adapted(plan: StepPlan, state: State, stream: int, batches: int, discard: int) -> State:
    """The state after some batches of a stream that tunes the chains."""
    for index in range(batches):
        _, _, state = draw_batch(plan, state, stream, index, discard)
    return state


def tuned(plan: StepPlan, state: State) -> State:
    """The state with its power of |ψ| fit for measuring, however few steps have adapted it."""
    if not plan.batches.adapts_power:
        return state
    return adapted(plan, state, Stream.TUNING, TUNING_BATCHES, 0)


@on_mesh
def evaluate(plan: StepPlan, state: State, configs: Array) -> tuple[Array, Array]:
    """log ψ and the local energies of given configurations."""
    state = tabulated(plan, state)
    log_psi = plan.shards.map(functools.partial(log_amplitudes, state.psi), configs)
    return log_psi, _energies(plan.estimator, plan, state, configs)[0]


def _all_finite(tree: PyTree) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
