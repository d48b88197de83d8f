"""A user's own fast updates, held to the shapes and types of the protocol as they are traced."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal

METHODS = ("evaluate", "ratio", "commit", "ratios")


class MalformedUpdatesError(ValueError):
    """Fast updates that lack a method, or whose method returns the wrong kind of thing."""


class OwnUpdates:
    """The same `LocalUpdates`. name: of the call that made them, for messages."""

    def __init__(self, updates: Any, name: str) -> None:
        self._updates, self._name = updates, name
        for method in METHODS:
            if not callable(getattr(updates, method, None)):
                raise MalformedUpdatesError(
                    f"{name} has no method {method}. Give it all of {', '.join(METHODS)}."
                )

    def evaluate(self, configs: Array) -> Evaluation:
        evaluation = self._updates.evaluate(configs)
        self._check_logarithm("evaluate", evaluation, Evaluation, len(configs))
        if any(jnp.shape(leaf)[:1] != (len(configs),) for leaf in jax.tree.leaves(evaluation)):
            raise self._error(
                "evaluate",
                f"the cache {_layout(evaluation.cache)}",
                f"arrays that have the {len(configs)} chains as their first axis",
            )
        return evaluation

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        proposal = self._updates.ratio(before, change, moved)
        self._check_logarithm("ratio", proposal, Proposal, len(moved))
        return proposal

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        after = self._updates.commit(before, proposal, accepted)
        self._check_logarithm("commit", after, Evaluation, len(accepted))
        if _layout(after) != _layout(before):
            wanted = f"the shapes and dtypes that evaluate gives, {_layout(before)}"
            raise self._error("commit", str(_layout(after)), wanted)
        return after

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        ratios = self._updates.ratios(configs, moves, wanted)
        if getattr(ratios, "shape", None) != wanted.shape:
            shape = f"an array of shape (batch, moves) = {wanted.shape}"
            raise self._error("ratios", str(_layout(ratios)), shape)
        return ratios

    def _check_logarithm(self, method: str, returned: Any, kind: Any, chains: int) -> None:
        """`returned` must be of this kind, and begin with one real number for each chain."""
        if not isinstance(returned, kind):
            raise self._error(method, f"a {type(returned).__name__}", f"samplers.{kind.__name__}")
        logarithm = returned[0]
        if jnp.shape(logarithm) != (chains,) or jnp.iscomplexobj(logarithm):
            raise self._error(
                method,
                f"a {kind._fields[0]} of {_layout(logarithm)}",
                f"one real number for each of the {chains} chains: twice the real part of the log",
            )

    def _error(self, method: str, came: str, wanted: str) -> MalformedUpdatesError:
        return MalformedUpdatesError(f"{self._name}.{method} returned {came}. Return {wanted}.")


def _layout(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", arrays)
