"""A Jastrow factor as a guide: its hops cost hundreds of times less than a network's.

With no sign problem every positive guide gives the same answer, and only the noise differs.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ansatz.numerics.products import dot
from samplers.mcmc.moves import Change, Moves, level_index
from samplers.support.pytree import pytree, static


@pytree
class JastrowGuide:
    """log ψ = a·x + ½ xᵀWx, where x has a 1 for the level of each site, and 0 for its others.

    weights: W, which is zero between the levels of one site. bias: a.
    """

    weights: Float[Any, "features features"]
    bias: Float[Any, " features"]
    levels: int = static()

    def features(self, configs: Array) -> Float[Array, "batch features"]:
        x = jax.nn.one_hot(level_index(configs, self.levels), self.levels, dtype=self.bias.dtype)
        return x.reshape(len(configs), -1)

    def places(self, change: Change) -> tuple[Any, Any]:
        """Where in x a change removes a 1, and where it adds one."""
        old, new = (level_index(values, self.levels) for values in (change.old, change.new))
        first = change.sites * self.levels
        return first + old, first + new.clip(0, self.levels - 1)

    def times(self, matrix: np.ndarray, vector: np.ndarray) -> "JastrowGuide":
        """With a further factor exp(sᵀAs + b·s), for a symmetric A."""
        values, own = np.arange(1 - self.levels, self.levels, 2), np.diag(matrix)
        weights = self.weights + 2 * np.kron(matrix - np.diag(own), np.outer(values, values))
        bias = self.bias + np.kron(own, values**2) + np.kron(vector, values)
        return JastrowGuide(weights.astype(np.float32), bias.astype(np.float32), self.levels)

    def __call__(self, configs: Array) -> Float[Array, " batch"]:
        x = self.features(configs)
        return ((self.bias + dot(x, self.weights) / 2) * x).sum(axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class JastrowWalk:
    """Its `Walk`, with no sign rule. The cache is the field h = a + Wx."""

    guide: JastrowGuide
    moves: Moves

    def start(self, configs: Int[Array, "walkers sites"]) -> Array:
        return self.guide.bias + dot(self.guide.features(configs), self.guide.weights)

    def ratios(self, field: Array, configs: Array, wanted: Array) -> Array:
        """log(ψ′/ψ) = h·Δx + ½ ΔxᵀWΔx."""
        old, new = (x.transpose(2, 0, 1) for x in self.guide.places(self.moves.changes(configs)))
        walker, w = jnp.arange(len(configs))[:, None], self.guide.weights
        logs = sum(field[walker, b] - field[walker, a] for a, b in zip(old, new, strict=True))
        for j, k in itertools.combinations(range(len(old)), 2):
            logs += w[new[j], new[k]] - w[new[j], old[k]] - w[old[j], new[k]] + w[old[j], old[k]]
        return jnp.where(wanted, jnp.exp(logs), 0)

    def moved(self, field: Array, configs: Array, change: Change) -> Array:
        old, new = self.guide.places(change)
        return field + (self.guide.weights[new] - self.guide.weights[old]).sum(axis=1)
