"""Metropolis–Hastings chains, advanced together along a leading chain axis."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

from samplers.mcmc.moves import Moves
from samplers.mcmc.targets import Evaluation, Target, choose, made_for
from samplers.support.hardware import hardware
from samplers.support.pytree import pytree, static


class _Walkers(NamedTuple):
    configs: Int[Array, "chains sites"]
    evaluation: Evaluation
    log_chance: Float[Array, " chains"]


class Draws(NamedTuple):
    """Samples, whose last entry continues each chain, and log p at each of them."""

    configs: Real[Array, "chains length sites"]
    log_density: Float[Array, "chains length"]
    acceptance: Float[Array, " chains"]


class Sweep(NamedTuple):
    """The random numbers of a sweep of `Chains`, and what it makes of them.

    plainly: makes the sweep proposal by proposal, for a faster way to fall back on.
    """

    moves: Moves
    candidates: Int[Array, "proposals candidates chains"]
    uniform: Float[Array, "proposals chains"]
    beta: float | Array
    plainly: Callable[[], Draws]


class Kernel:
    """A sweep of a Markov chain, and the loop that keeps its samples.

    replicas: consecutive rows that make up one chain, whose first row follows the target.
    """

    replicas = 1

    @property
    def proposals(self) -> int:
        """How many each row makes in a sweep."""
        raise NotImplementedError

    @property
    def widest_move(self) -> int:
        """The most sites that a proposal's `Change` names, if it makes local changes."""
        return 0

    def with_stride(self, stride: Array) -> "Kernel":
        """The same, with its moves longer by this factor, if they have a length."""
        return self

    def tuned_stride(self, stride: Array, acceptance: Array) -> Array:
        """The factor to use next, after a sweep with this mean acceptance."""
        return stride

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

    @property
    def proposals(self) -> int:
        return self.sweep_size

    @property
    def widest_move(self) -> int:
        return self.moves.sites.shape[1]

    def sweep(self, keys: Array, target: Target, configs: Array, beta: float | Array) -> Draws:
        target = made_for(target, self.moves)
        shape = self.sweep_size + 1, self.moves.candidates + 1
        bits = jax.vmap(lambda key: _bits(key, shape), out_axes=-1)(keys)

        def fresh(configs: Array) -> _Walkers:
            return _Walkers(configs, target.evaluate(configs), self.moves.log_chance(configs))

        def step(carry: tuple[_Walkers, Array], noise: tuple[Array, Array]) -> tuple[tuple, None]:
            walkers, (candidates, uniform) = carry[0], noise
            change = hardware().apart(self.moves.propose(candidates, walkers.configs))
            moved = change.apply(walkers.configs)
            proposal = target.ratio(walkers.evaluation, change, moved)
            log_chance = self.moves.log_chance(moved)
            log_odds = beta * proposal.log_ratio + (log_chance - walkers.log_chance)
            accepted = accepts(walkers.evaluation.log_density, log_odds, uniform)
            walkers = _Walkers(
                choose(accepted, moved, walkers.configs),
                target.commit(walkers.evaluation, proposal, accepted),
                choose(accepted, log_chance, walkers.log_chance),
            )
            return (walkers, carry[1] + (accepted & change.is_move)), None

        # Starting each sweep from scratch keeps rounding in a cache from building up.
        walkers = fresh(configs)
        if self.invert:
            coin, uniform = _uniform(bits[0, :2])
            inverted = fresh(-configs)
            log_density = walkers.evaluation.log_density
            log_ratio = inverted.evaluation.log_density - log_density
            accepted = (coin < 0.5) & accepts(log_density, beta * log_ratio, uniform)
            walkers = choose(accepted, inverted, walkers)
        noise = self.moves.drawn(bits[1:, 1:]), _uniform(bits[1:, 0])

        def plainly() -> Draws:
            start = walkers, jnp.zeros(len(configs), jnp.float32)
            unroll = hardware().proposals_per_turn(walkers.evaluation.cache)
            (end, made), _ = jax.lax.scan(step, start, noise, unroll=unroll)
            return Draws(end.configs, end.evaluation.log_density, made / self.sweep_size)

        if by_itself := whole_sweep(target, type(self.moves)):
            return by_itself(Sweep(self.moves, *noise, beta, plainly), walkers.configs)
        return plainly()


# From a sweep's random numbers and the configurations before it.
WholeSweep = Callable[[Sweep, Array], Draws]


@runtime_checkable
class Sweeping(Protocol):
    """A target that can make the same proposals as a chain would, by faster means."""

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        """That for this class of moves, if it has one. times: a target that multiplies it."""


def whole_sweep(target: Any, kind: type[Moves], times: Any = None) -> WholeSweep | None:
    return target.whole_sweep(kind, times) if isinstance(target, Sweeping) else None


def accepts(log_density: Array, log_odds: Array, uniform: Array) -> Array:
    """Metropolis's test. A chain that starts where p = 0 must be free to wander out."""
    return (jnp.log1p(-uniform) < log_odds) | jnp.isneginf(log_density)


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
