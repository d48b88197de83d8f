"""The Jastrow wavefunction and its fast updates."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int, PyTree

from ansatz.networks.encoding import (
    check_configs,
    check_parameter_dtype,
    config_features,
    level_count,
    site_features,
)
from ansatz.numerics.products import dot
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal, choose


class Jastrow(nn.Module):
    """log ψ(s) = a·x + Σᵢ<ⱼ Wᵢⱼ xᵢ xⱼ, with x the features of s (s itself for spin ½).

    dtype: of the parameters. A real Jastrow factor is positive; a complex one is holomorphic.
    bias: whether a exists. Without it a spin-½ state is even under s → −s.
    init_scale: the initial weights have standard deviation `init_scale / len(x)`.
    """

    dtype: Any = jnp.float32
    bias: bool = True
    spin: float = 0.5
    init_scale: float = 0.2

    def __post_init__(self) -> None:
        check_parameter_dtype(self.dtype)
        level_count(self.spin)
        super().__post_init__()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        x = config_features(jnp.asarray(configs), level_count(self.spin), self.dtype)
        size = x.shape[-1]
        normal = nn.initializers.normal(self.init_scale / size)
        weights = self.param("weights", normal, (size * (size - 1) // 2,), self.dtype)
        log_psi = (dot(x, _upper_triangle(weights)) * x).sum(axis=-1)
        if self.bias:
            log_psi += dot(x, self.param("bias", nn.initializers.zeros, (size,), self.dtype))
        return log_psi

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, level_count(self.spin))

    @nn.nowrap
    def is_invariant(self, permutation: np.ndarray, flip: bool) -> bool:
        even = not self.bias and self.spin == 0.5
        return (even or not flip) and bool((np.diff(permutation) == 1).all())

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> "JastrowUpdates":
        upper = _upper_triangle(variables["params"]["weights"])
        bias = variables["params"]["bias"] if self.bias else jnp.zeros_like(upper[0])
        return JastrowUpdates(upper + upper.T, bias, level_count(self.spin))


def _upper_triangle(weights: Array) -> Array:
    size = int(np.sqrt(2 * len(weights))) + 1
    return jnp.zeros((size, size), weights.dtype).at[np.triu_indices(size, 1)].set(weights)


class JastrowUpdates(NamedTuple):
    """The `LocalUpdates` of log ψ = a·x + ½ xᵀWx: log(ψ′/ψ) = h·Δx + ½ ΔxᵀWΔx, with h = a + Wx."""

    weights: Inexact[Array, "features features"]
    bias: Inexact[Array, " features"]
    levels: int

    def evaluate(self, configs: Array) -> Evaluation:
        x = config_features(configs, self.levels, self.weights.dtype)
        field = self.bias.real + dot(x, self.weights.real)
        return Evaluation(((field + self.bias.real) * x).sum(axis=-1), field)

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        """In O(1), from the field on the changed sites alone."""
        rows, step = self._feature_steps(change)
        field = jnp.take_along_axis(before.cache, rows, axis=1)
        return Proposal(2 * _log_ratio(self.weights.real, rows, step, field), (rows, step))

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        """In O(N), since every site feels the change."""
        rows, step = proposal.pending
        field = before.cache + (step[..., None] * self.weights.real[rows]).sum(axis=1)
        after = Evaluation(before.log_density + proposal.log_ratio, field)
        return choose(accepted, after, before)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        x = config_features(configs, self.levels, self.weights.dtype)
        field = self.bias + dot(x, self.weights)
        rows, step = self._feature_steps(moves.changes(configs))
        return jnp.exp(_log_ratio(self.weights, rows, step, field[:, rows]))

    def _feature_steps(self, change: Change) -> tuple[Array, Array]:
        """The positions in x that a change touches, and Δx there."""
        per_site = self.levels - 1
        rows = change.sites[..., None] * per_site + jnp.arange(per_site, dtype=jnp.int32)
        old, new = (site_features(v, self.levels, self.weights.dtype) for v in change[1:])
        return rows.reshape(*rows.shape[:-2], -1), (new - old).reshape(*old.shape[:-2], -1)


def _log_ratio(weights: Array, rows: Array, step: Array, field: Array) -> Array:
    """h·Δx + ½ ΔxᵀWΔx, with Δx = `step` and h = `field` at the positions `rows` of x."""
    among_changed = weights[rows[:, :, None], rows[:, None, :]]
    response = (step[..., None] * among_changed).sum(axis=-2)
    return ((field + response / 2) * step).sum(axis=-1)
