"""A density as a chain sees it: evaluated once, and then updated move by move."""

import abc
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from samplers.mcmc.moves import Change, Moves


class Evaluation(NamedTuple):
    """An unnormalised log-density, and whatever makes the next one cheap to compute."""

    log_density: Float[Array, " chains"]
    cache: Any = None


class Proposal(NamedTuple):
    """log p(s′)/p(s) for a proposed move, and whatever accepting it will need."""

    log_ratio: Float[Array, " chains"]
    pending: Any = None


class Target(Protocol):
    """A density to sample. It gets no key, so no subsampled quantity can enter an accept ratio.

    `ratio` is apart from `commit`, since a ratio can cost far less than an update of the cache.
    """

    def evaluate(self, configs: Array) -> Evaluation:
        """The density at each configuration, from scratch."""

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        """The ratio for a `change`, which leads from the configurations of `before` to `moved`."""

    def commit(
        self, before: Evaluation, proposal: Proposal, accepted: Bool[Array, " chains"]
    ) -> Evaluation:
        """The evaluation after the move where it is `accepted`, and `before` elsewhere."""


@runtime_checkable
class Specialising(Protocol):
    def for_moves(self, moves: Moves) -> Any:
        """A form of this target that is cheaper, and serves only these moves."""


def made_for(target: Any, moves: Moves) -> Any:
    return target.for_moves(moves) if isinstance(target, Specialising) else target


class Reevaluating(abc.ABC):
    """A `Target` whose ratio costs as much as its update, so that it does both at once."""

    @abc.abstractmethod
    def evaluate(self, configs: Array) -> Evaluation: ...

    def reevaluate(self, before: Evaluation, change: Change, moved: Array) -> Evaluation:
        """The evaluation after a move; by default from scratch."""
        return self.evaluate(moved)

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        after = self.reevaluate(before, change, moved)
        return Proposal(after.log_density - before.log_density, pending=after)

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        return choose(accepted, proposal.pending, before)


def choose(accepted: Array, trial: PyTree, current: PyTree) -> PyTree:
    """For each chain, its trial state or its current one."""

    def pick(new: Array, old: Array) -> Array:
        return jnp.where(accepted.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(pick, trial, current)
