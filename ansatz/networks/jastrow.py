"""The Jastrow wavefunction and its fast updates."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int, PyTree

from ansatz.networks.encoding import (
    Spins,
    Table,
    check_configs,
    check_parameter_dtype,
    check_site_table,
    config_features,
    level_count,
    site_features,
)
from ansatz.networks.sharing import Sharing, sharing, site_orbits
from ansatz.numerics.products import dot
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal, choose


class Jastrow(nn.Module):
    """log ψ(s) = a·x + Σᵢ<ⱼ Wᵢⱼ xᵢ xⱼ, with x the features of s (s itself for spin ½).

    dtype: of the parameters. A real Jastrow factor is positive; a complex one is holomorphic.
    bias: whether a exists. Without it a spin-½ state is even under s → −s.
    init_scale: the initial weights have standard deviation `init_scale / len(x)`.
    translations: a row for each, which says where every site goes. They leave the factor as it is.
    """

    dtype: Any = jnp.float32
    bias: bool = True
    spin: Spins = 0.5
    init_scale: float = 0.2
    translations: Table = dataclasses.field(default=(), kw_only=True)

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
        weights, biases = size * (size - 1) // 2, size
        if self.translations:
            weights, biases = self._sharing().parameter_count, self._bias_numbers().max() + 1
        upper = self._upper_triangle(self.param("weights", normal, (weights,), self.dtype))
        log_psi = (dot(x, upper) * x).sum(axis=-1)
        if self.bias:
            bias = self.param("bias", nn.initializers.zeros, (biases,), self.dtype)
            log_psi += dot(x, self._whole_bias(bias))
        return log_psi

    @nn.nowrap
    def _sharing(self) -> Sharing:
        sites, per_site = len(self.translations[0]), level_count(self.spin) - 1
        return sharing(self.translations, (), sites, per_site, parity=1)

    @nn.nowrap
    def _bias_numbers(self) -> np.ndarray:
        per_site = level_count(self.spin) - 1
        orbits = site_orbits(self.translations, len(self.translations[0]))
        return (orbits[:, None] * per_site + np.arange(per_site)).ravel().astype(np.int32)

    @nn.nowrap
    def _whole_bias(self, bias: Array) -> Array:
        return bias[self._bias_numbers()] if self.translations else bias

    @nn.nowrap
    def _upper_triangle(self, weights: Array) -> Array:
        if self.translations:
            return jnp.triu(weights[self._sharing().numbers], 1)
        size = int(np.sqrt(2 * len(weights))) + 1
        # Added, since a GPU sets complex128 entries one after another.
        return jnp.zeros((size, size), weights.dtype).at[np.triu_indices(size, 1)].add(weights)

    @nn.nowrap
    def grown_from(
        self, smaller: nn.Module, variables: PyTree, fresh: PyTree, sites: int
    ) -> PyTree:
        """The variables for the same factor as one with more translations, or a real one."""
        if not isinstance(smaller, Jastrow) or (smaller.bias and not self.bias):
            return None
        weights, bias, _ = jax.device_get(smaller.local_updates(variables))
        params = {"weights": weights[np.triu_indices(len(weights), 1)], "bias": bias}
        if self.translations:
            firsts = np.unique(self._bias_numbers(), return_index=True)[1]
            params = {"weights": self._sharing().fitted(weights), "bias": bias[firsts]}
        grown = {"params": {name: params[name] for name in fresh["params"]}}
        kept = self.local_updates(grown)
        is_same = np.allclose(kept[0], weights, atol=1e-6) and np.allclose(kept[1], bias, atol=1e-6)
        return grown if is_same else None

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        if self.translations:
            check_site_table("translations", self.translations, len(self.translations[0]), configs)
        check_configs(configs, self.spin)

    @nn.nowrap
    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> bool:
        even = not self.bias and self.spin == 0.5
        kept = self.translations or (tuple(range(len(permutation))),)
        return (even or not flip) and tuple(permutation.tolist()) in kept

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> "JastrowUpdates":
        params = variables["params"]
        upper = self._upper_triangle(params["weights"])
        bias = self._whole_bias(params["bias"]) if self.bias else jnp.zeros_like(upper[0])
        return JastrowUpdates(upper + upper.T, bias, level_count(self.spin))


class JastrowUpdates(NamedTuple):
    """The `LocalUpdates` of log ψ = a·x + ½ xᵀWx: log(ψ′/ψ) = h·Δx + ½ ΔxᵀWΔx, with h = a + Wx."""

    weights: Inexact[Array, "features features"]
    bias: Inexact[Array, " features"]
    levels: int

    @property
    def quadratic(self) -> tuple[Array, Array] | None:
        """W and a of log |ψ| = a·s + ½ sᵀWs, for spins ½."""
        return (self.weights.real, self.bias.real) if self.levels == 2 else None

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
        return jnp.exp(self.log_ratios(configs, moves))

    def log_ratios(self, configs: Array, moves: Moves) -> Array:
        x = config_features(configs, self.levels, self.weights.dtype)
        field = self.bias + dot(x, self.weights)
        rows, step = self._feature_steps(moves.changes(configs))
        return _log_ratio(self.weights, rows, step, field[:, rows])

    def _feature_steps(self, change: Change) -> tuple[Array, Array]:
        """The positions in x that a change touches, and Δx there."""
        per_site = self.levels - 1
        rows = change.sites[..., None] * per_site + jnp.arange(per_site, dtype=jnp.int32)
        old, new = (site_features(v, self.levels, self.weights.dtype) for v in change[1:])
        return rows.reshape(*rows.shape[:-2], -1), (new - old).reshape(*old.shape[:-2], -1)


def _log_ratio(weights: Array, rows: Array, step: Array, field: Array) -> Array:
    """h·Δx + ½ ΔxᵀWΔx, with Δx = `step` and h = `field` at the positions `rows` of x."""
    among_changed = weights[rows[:, :, None], rows[:, None, :]]
    # Written out, the sums join one kernel. As reductions they take a CPU far longer.
    each = range(rows.shape[-1])
    response = sum(step[..., k, None] * among_changed[..., k, :] for k in each)
    terms = (field + response / 2) * step
    return sum(terms[..., k] for k in each)  # type: ignore[return-value]
