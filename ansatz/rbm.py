"""The restricted Boltzmann machine."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int, PyTree

from ansatz.encoding import check_configs, check_parameter_dtype, config_features, dot, level_count
from ansatz.rbm_updates import RBMUpdates, log_cosh


class RBM(nn.Module):
    """log ψ(s) = a·x + Σⱼ log cosh θⱼ, with θ = x W + b and x the features of s (s for spin ½).

    alpha: hidden units per site.
    dtype: of the parameters. A real machine is positive; a complex one is holomorphic.
    bias: whether a and b exist. Without them a spin-½ machine is even under s → −s.
    init_scale: the initial weights have standard deviation `init_scale / √len(x)`.
    anchor: for spin ½, hidden unit j starts with this weight on site j mod N. That leaves ψ flat,
        makes it linear in the other weights, and seeds local filters, which large lattices find
        slowly. Higher spins get none, as it would favour large |m|.
    """

    alpha: float = 2
    dtype: Any = jnp.float32
    bias: bool = True
    spin: float = 0.5
    init_scale: float = 0.1
    anchor: float = 0.8

    def __post_init__(self) -> None:
        if not (math.isfinite(self.alpha) and self.alpha > 0):
            raise ValueError(f"alpha={self.alpha!r} gives no hidden units. Use a positive number.")
        check_parameter_dtype(self.dtype)
        level_count(self.spin)
        super().__post_init__()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        x = config_features(jnp.asarray(configs), level_count(self.spin), self.dtype)
        visible, hidden = x.shape[-1], max(round(self.alpha * configs.shape[-1]), 1)
        normal = nn.initializers.normal(self.init_scale / math.sqrt(visible))

        def anchored(key: Array) -> Array:
            units, weights = jnp.arange(hidden), normal(key, (visible, hidden), self.dtype)
            return weights.at[units % visible, units].add(self.anchor if self.spin == 0.5 else 0)

        theta = dot(x, self.param("weights", anchored))
        if not self.bias:
            return log_cosh(theta).sum(axis=-1)
        theta = theta + self.param("hidden_bias", normal, (hidden,), self.dtype)
        visible_bias = self.param("visible_bias", nn.initializers.zeros, (visible,), self.dtype)
        return dot(x, visible_bias) + log_cosh(theta).sum(axis=-1)

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, level_count(self.spin))

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> RBMUpdates:
        params = variables["params"]
        weights = params["weights"]
        return RBMUpdates(
            weights,
            params["hidden_bias"] if self.bias else jnp.zeros_like(weights[0]),
            params["visible_bias"] if self.bias else jnp.zeros_like(weights[:, 0]),
            level_count(self.spin),
        )

    @nn.nowrap
    def gram(self, variables: PyTree, configs: Array, real_dtype: Any) -> Array:
        """O O† with no Jacobian: (x·x′ + 1)(t·t̄′) + x·x′, where t = tanh θ."""
        machine = self.local_updates(variables)
        x = config_features(configs, machine.levels, real_dtype)
        t = jnp.tanh(machine.theta(configs))
        t = t.astype(jnp.promote_types(t.dtype, real_dtype))
        overlap, hidden = jax.lax.optimization_barrier((dot(x, x.T), dot(t, t.conj().T)))
        return (overlap + 1) * hidden + overlap if self.bias else overlap * hidden
