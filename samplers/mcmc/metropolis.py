"""Metropolis–Hastings chains, advanced together along a leading chain axis."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, Real

from samplers.mcmc.moves import Change, Moves
from samplers.support.pytree import pytree, static


class Evaluation(NamedTuple):
    """An unnormalised log-density, and whatever makes the next one cheap to compute."""

    log_density: Float[Array, " chains"]
    cache: Any = None


class Target(Protocol):
    """A density to sample. It gets no key, so no subsampled quantity can enter an accept ratio."""

    def evaluate(self, configs: Array) -> Evaluation:
        """From scratch."""

    def reevaluate(self, before: Evaluation, change: Change, configs: Array) -> Evaluation:
        """At `configs`, which differ by `change` from those that `before` describes."""


class Density(NamedTuple):
    """The `Target` of a plain function from a batch of configurations to their log-densities."""

    log_density: Callable[[Array], Array]

    def evaluate(self, configs: Array) -> Evaluation:
        return Evaluation(self.log_density(configs))

    def reevaluate(self, before: Evaluation, change: Change, configs: Array) -> Evaluation:
        return self.evaluate(configs)


class _Walkers(NamedTuple):
    configs: Int[Array, "chains sites"]
    evaluation: Evaluation
    log_chance: Float[Array, " chains"]


class Draws(NamedTuple):
    """Samples, whose last entry continues each chain, and log p at each of them."""

    configs: Real[Array, "chains length sites"]
    log_density: Float[Array, "chains length"]
    acceptance: Float[Array, " chains"]


class Kernel:
    """A sweep of a Markov chain, and the loop that keeps its samples.

    replicas: consecutive rows that make up one chain, whose first row follows the target.
    """

    replicas = 1

    def sample(
        self,
        key: Array,
        target: Target,
        configs: Array,
        length: int,
        discard: int | Array = 0,
        beta: float | Array = 1.0,
    ) -> Draws:
        """Run `discard` sweeps, then keep the outcome of each of `length` more.

        With a key for each row, a chain draws the same whichever others run beside it.
        """
        keys = key if key.ndim else jax.random.split(key, len(configs))

        def advance(index: Array, carry: tuple[Array, Draws]) -> tuple[Array, Draws]:
            latest = self.sweep(folded(keys, index), target, carry[0], beta)
            slot = jnp.maximum(index - discard, 0)
            kept = jax.tree.map(
                lambda past, new: past.at[:, slot].set(new.astype(past.dtype)), carry[1], latest
            )
            return latest.configs, kept

        shape = len(configs), length
        empty = Draws(
            jnp.zeros((*shape, configs.shape[1]), configs.dtype),
            jnp.zeros(shape, float),
            jnp.zeros(shape, jnp.float32),
        )
        _, kept = jax.lax.fori_loop(0, discard + length, advance, (configs, empty))
        return kept._replace(acceptance=kept.acceptance.mean(axis=1))

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        raise NotImplementedError


@pytree
class Chains(Kernel):
    """Sample pᵝ, accepting s → s′ with probability min(1, (p(s′)/p(s))ᵝ · q(s′→s)/q(s→s′)).

    A sweep is `sweep_size` proposals from `moves`. With `invert` it opens with a proposal s → −s,
    made half of the time, which carries a chain between the two basins of an ordered state.
    """

    moves: Moves
    sweep_size: int = static()
    invert: bool = static(default=False)

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        shape = self.sweep_size + 1, self.moves.candidates + 1
        bits = jax.vmap(lambda key: _bits(key, shape), out_axes=-1)(keys)

        def accepts(current: _Walkers, trial: _Walkers, uniform: Array, hastings: Any) -> Array:
            before, after = current.evaluation.log_density, trial.evaluation.log_density
            # A chain that starts where p = 0 must be free to wander out.
            return (jnp.log1p(-uniform) < beta * (after - before) + hastings) | jnp.isneginf(before)

        def fresh(configs: Array) -> _Walkers:
            return _Walkers(configs, target.evaluate(configs), self.moves.log_chance(configs))

        def step(walkers: _Walkers, noise: tuple[Array, Array]) -> tuple[_Walkers, Array]:
            candidates, uniform = noise
            change = jax.lax.optimization_barrier(self.moves.propose(candidates, walkers.configs))
            moved = change.apply(walkers.configs)
            evaluation = target.reevaluate(walkers.evaluation, change, moved)
            trial = _Walkers(moved, evaluation, self.moves.log_chance(moved))
            accepted = accepts(walkers, trial, uniform, trial.log_chance - walkers.log_chance)
            changed = accepted & (change.old != change.new).any(axis=-1)
            return choose(accepted, trial, walkers), changed

        # Starting each sweep from scratch keeps rounding in a cache from building up.
        walkers = fresh(configs)
        if self.invert:
            coin, uniform = _uniform(bits[0, :2])
            trial = fresh(-configs)
            accepted = (coin < 0.5) & accepts(walkers, trial, uniform, 0)
            walkers = choose(accepted, trial, walkers)
        noise = (bits[1:, 1:] % len(self.moves)).astype(jnp.int32), _uniform(bits[1:, 0])
        walkers, changed = jax.lax.scan(step, walkers, noise)
        acceptance = changed.mean(axis=0, dtype=jnp.float32)
        return Draws(walkers.configs, walkers.evaluation.log_density, acceptance)


def _bits(key: Array, shape: tuple[int, ...]) -> Array:
    """By the four-word Threefry, which a CPU runs three times as fast as the default one.

    Keys are not derived with it, as XLA fuses a chain of those and repeats their work.
    """
    words = jnp.resize(jax.random.key_data(key), (4,))
    return jax.random.bits(jax.random.wrap_key_data(words, impl="threefry4x32"), shape, jnp.uint32)


def _uniform(bits: Array) -> Array:
    return (bits >> 8).astype(jnp.float32) * 2.0**-24


def folded(keys: Array, number: int | Array) -> Array:
    """New keys, independent for each number."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def choose(accepted: Array, trial: PyTree, current: PyTree) -> PyTree:
    """For each chain, its trial state or its current one."""

    def pick(new: Array, old: Array) -> Array:
        return jnp.where(accepted.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(pick, trial, current)
