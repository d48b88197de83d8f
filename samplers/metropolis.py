"""Metropolis–Hastings chains, advanced together along a leading chain axis."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from samplers.moves import Change, Moves
from samplers.pytree import pytree, static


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


@pytree
class Chains:
    """Sample p, accepting s → s′ with probability min(1, p(s′) q(s′→s) / (p(s) q(s→s′))).

    A sweep is `sweep_size` proposals from `moves`. With `invert` it opens with a proposal s → −s,
    made half of the time, which carries a chain between the two basins of an ordered state.
    """

    moves: Moves
    sweep_size: int = static()
    invert: bool = static(default=False)

    def sample(
        self, key: Array, target: Target, configs: Array, length: int, discard: int | Array = 0
    ) -> tuple[Int[Array, "chains length sites"], Float[Array, " chains"]]:
        """Run `discard` sweeps, then keep the outcome of each of `length` more.

        Returns the samples, whose last entry continues each chain, and the acceptance rates.
        """

        def advance(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            current, kept, rates = carry
            current, rate = self._sweep(jax.random.fold_in(key, index), target, current)
            slot = jnp.maximum(index - discard, 0)
            return current, kept.at[slot].set(current), rates.at[slot].set(rate)

        kept = jnp.broadcast_to(configs, (length, *configs.shape))
        rates = jnp.zeros((length, len(configs)), jnp.float32)
        _, kept, rates = jax.lax.fori_loop(0, discard + length, advance, (configs, kept, rates))
        return kept.swapaxes(0, 1), rates.mean(axis=0)

    def _sweep(self, key: Array, target: Target, configs: Array) -> tuple[Array, Array]:
        move_key, accept_key, invert_key = jax.random.split(key, 3)

        def fresh(configs: Array) -> _Walkers:
            return _Walkers(configs, target.evaluate(configs), self.moves.log_chance(configs))

        def step(walkers: _Walkers, noise: tuple[Array, Array]) -> tuple[_Walkers, Array]:
            candidates, threshold = noise
            change = jax.lax.optimization_barrier(self.moves.propose(candidates, walkers.configs))
            moved = change.apply(walkers.configs)
            evaluation = target.reevaluate(walkers.evaluation, change, moved)
            trial = _Walkers(moved, evaluation, self.moves.log_chance(moved))
            accepted = _accepts(walkers, trial, threshold - (trial.log_chance - walkers.log_chance))
            changed = accepted & (change.old != change.new).any(axis=-1)
            return _choose(accepted, trial, walkers), changed

        # Starting each sweep from scratch keeps rounding in a cache from building up.
        walkers = fresh(configs)
        if self.invert:
            coin, uniform = jax.random.uniform(invert_key, (2, len(configs)), jnp.float32)
            trial = fresh(-configs)
            accepted = (coin < 0.5) & _accepts(walkers, trial, jnp.log1p(-uniform))
            walkers = _choose(accepted, trial, walkers)
        uniform = jax.random.uniform(accept_key, (self.sweep_size, len(configs)), jnp.float32)
        noise = self.moves.noise(move_key, self.sweep_size, len(configs)), jnp.log1p(-uniform)
        walkers, changed = jax.lax.scan(step, walkers, noise)
        return walkers.configs, changed.mean(axis=0, dtype=jnp.float32)


def _accepts(current: _Walkers, trial: _Walkers, threshold: Array) -> Bool[Array, " chains"]:
    before, after = current.evaluation.log_density, trial.evaluation.log_density
    # A chain that starts where p = 0 must be free to wander out.
    return (threshold < after - before) | jnp.isneginf(before)


def _choose(accepted: Array, trial: _Walkers, current: _Walkers) -> _Walkers:
    def pick(new: Array, old: Array) -> Array:
        return jnp.where(accepted.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(pick, trial, current)
