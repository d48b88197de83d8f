"""An autoregressive wavefunction: normalised, and sampled directly with no Markov chain."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int, PyTree

from ansatz.networks.encoding import (
    check_configs,
    check_parameter_dtype,
    level_count,
    sector_quanta,
    site_features,
)
from ansatz.numerics.products import dot
from samplers.distributions import Categorical
from samplers.mcmc.moves import CONFIG_DTYPE, level_index, level_values
from samplers.programs.sites import sample

# From a site's conditional logits and its own entry of the inputs, to its level in each row.
Choice = Callable[[Float[Array, "batch levels"], Any], Int[Array, " batch"]]


class Autoregressive(nn.Module):
    """|ψ(s)|² = Πᵢ p(sᵢ | s₀ … sᵢ₋₁), with p ∝ exp(xᵢ · (Vᵢ tanh aᵢ + bᵢ)) and aᵢ = c + Σⱼ<ᵢ xⱼWⱼ.

    x holds the features of a site (s for spin ½). The running sum a is the cached state, so drawing
    a sample costs one forward pass, O(sites · hidden).

    hidden: the length of a.
    phase: whether a second head Vᵢ′ tanh aᵢ + bᵢ′ gives each site a phase. Parameters are real.
    bias: whether b and c exist. Without them a spin-½ state is even under s → −s.
    total_sz: give probability zero to every configuration outside this sector.
    """

    hidden: int = 64
    phase: bool = False
    dtype: Any = jnp.float32
    bias: bool = True
    spin: float = 0.5
    total_sz: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.hidden, int) and self.hidden >= 1):
            raise ValueError(f"hidden={self.hidden!r} is not valid. Use a whole number above 0.")
        check_parameter_dtype(self.dtype)
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            raise ValueError(f"dtype={self.dtype!r} is complex. Use a real one, with phase=True.")
        level_count(self.spin)
        super().__post_init__()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        self.check_configs(configs)
        sites, levels = configs.shape[-1], level_count(self.spin)
        outputs = (1 + self.phase) * (levels - 1)
        layouts: dict[str, tuple[float, tuple[int, ...]]] = {
            "encoder": (1 / math.sqrt(sites), (sites, levels - 1, self.hidden)),
            "decoder": (0.1 / math.sqrt(self.hidden), (sites, self.hidden, outputs)),
        }
        if self.bias:
            layouts["hidden_bias"] = 0.3, (self.hidden,)
            layouts["output_bias"] = 0, (sites, outputs)
        params = {
            name: self.param(name, nn.initializers.normal(scale), shape, self.dtype)
            for name, (scale, shape) in layouts.items()
        }
        rows = level_index(jnp.asarray(configs, CONFIG_DTYPE).reshape(-1, sites), levels)
        log_psi = self._unroll(params, len(rows), rows.T, lambda _, level: level)[1]
        return log_psi.reshape(configs.shape[:-1])

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_configs(configs, self.spin)

    @nn.nowrap
    def draw(self, variables: PyTree, key: Array, shape: tuple[int, int]) -> Array:
        """Independent samples of |ψ|², of shape (count, sites), through `samplers.sample`."""
        count, sites = shape
        if sites != (expected := len(variables["params"]["encoder"])):
            raise ValueError(
                f"shape={shape} is not valid. Use (count, {expected}), for these sites."
            )

        def choose(logits: Array, key: Array) -> Array:
            return sample(key, Categorical(logits=logits), name="spins")

        levels = self._unroll(variables["params"], count, jax.random.split(key, sites), choose)[0]
        return 2 * levels.T - (level_count(self.spin) - 1)

    @nn.nowrap
    def _unroll(
        self, params: PyTree, count: int, inputs: Array, choose: Choice
    ) -> tuple[Array, ...]:
        """Visit the sites in order. Returns their levels, (sites, count), and log ψ."""
        levels, sites, dtype = level_count(self.spin), len(inputs), params["encoder"].dtype
        features = site_features(jnp.asarray(level_values(levels)), levels, dtype)
        options = jnp.arange(levels, dtype=CONFIG_DTYPE)

        def visit(carry: tuple[Array, Array], site: Any) -> tuple[tuple[Array, Array], Any]:
            (state, unplaced), (encoder, decoder, bias, later, given) = carry, site
            fields = (dot(jnp.tanh(state), decoder) + bias).reshape(count, -1, levels - 1)
            logits, *phases = dot(fields, features.T).swapaxes(0, 1)
            possible = jnp.ones_like(logits, bool)
            if self.total_sz is not None:
                left = unplaced[:, None] - options
                possible = (left >= 0) & (left <= later * (levels - 1))
            # Outside the sector no level is possible, and −inf throughout would give NaN.
            logits = jnp.where(possible | ~possible.any(-1, keepdims=True), logits, -jnp.inf)
            level = choose(logits, given)
            chosen = level[:, None] == options
            log_p = jnp.where(possible, jax.nn.log_softmax(logits), -jnp.inf)
            parts = [jnp.where(chosen, part, 0).sum(axis=-1) for part in (log_p / 2, *phases)]
            state += (features[level][..., None] * encoder).sum(axis=1)
            return (state, unplaced - level), (level, parts)

        state = jnp.zeros((count, self.hidden), dtype) + params.get("hidden_bias", 0)
        quanta = 0 if self.total_sz is None else sector_quanta(self.total_sz, sites, self.spin)
        start = state, jnp.full(count, quanta, CONFIG_DTYPE)
        later = jnp.arange(sites, dtype=CONFIG_DTYPE)[::-1]
        bias = params.get("output_bias", jnp.zeros(sites, dtype))
        per_site = params["encoder"], params["decoder"], bias, later, inputs
        chosen, parts = jax.lax.scan(visit, start, per_site)[1]
        totals = [part.sum(axis=0) for part in parts]
        return chosen, jax.lax.complex(*totals) if self.phase else totals[0]
