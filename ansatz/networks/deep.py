"""Deep networks on patches of a lattice: a residual convolutional one, and a transformer."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Int

from ansatz.networks.encoding import (
    Spins,
    Table,
    check_configs,
    check_site_table,
    level_count,
    site_features,
)
from ansatz.numerics.hyperbolic import log_cosh_sum

# Small enough that a fresh state is nearly flat, and large enough that every weight has a gradient.
READOUT_SCALE = 0.2


class _PatchNetwork(nn.Module):
    """log ψ = Σⱼ log cosh (A z + i B z)ⱼ, with z the normalised mean of the patches' features.

    patches: a row of sites for each patch, in the same order within each.
    offsets: entry (p, q) numbers the displacement from patch p to patch q, from 0.
    width: features of each patch. depth: residual blocks. phase: whether B exists.
    """

    patches: Table
    offsets: Table
    width: int = 16
    depth: int = 2
    phase: bool = True
    dtype: Any = jnp.float32
    spin: Spins = 0.5

    @nn.nowrap
    def _dense(self, features: int, x: Array, scale: float = 1.0) -> Array:
        init = nn.initializers.variance_scaling(scale**2, "fan_in", "normal")
        return nn.Dense(features, dtype=self.dtype, param_dtype=self.dtype, kernel_init=init)(x)

    @nn.nowrap
    def _norm(self, x: Array) -> Array:
        return nn.LayerNorm(dtype=self.dtype, param_dtype=self.dtype, epsilon=1e-3)(x)

    @nn.nowrap
    def _tokens(self, configs: Array) -> Inexact[Array, "batch patches features"]:
        self.check_configs(configs)
        rows = jnp.reshape(configs, (-1, configs.shape[-1]))[:, np.array(self.patches, np.int32)]
        return site_features(rows, level_count(self.spin), self.dtype).reshape(*rows.shape[:2], -1)

    @nn.nowrap
    def _readout(self, x: Array) -> Inexact[Array, " batch"]:
        z = self._norm(x.mean(axis=1))
        theta = self._dense(self.width, z, READOUT_SCALE)
        if self.phase:
            theta = lax.complex(theta, self._dense(self.width, z, READOUT_SCALE))
        return log_cosh_sum(theta)

    @nn.nowrap
    def check_configs(self, configs: Array) -> None:
        check_site_table("patches", self.patches, np.size(self.patches), configs)
        check_configs(configs, self.spin)

    @nn.nowrap
    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> bool:
        """It is 1 if patches go to patches whole, and keep their displacements."""
        numbers = {patch: number for number, patch in enumerate(self.patches)}
        moved = [
            numbers.get(tuple(row), -1) for row in permutation[np.array(self.patches)].tolist()
        ]
        offsets = np.array(self.offsets)
        return not flip and -1 not in moved and (offsets[moved][:, moved] == offsets).all()


class ResNet(_PatchNetwork):
    """Blocks x + conv(gelu(conv(norm x))), invariant under translations by whole patches.

    kernel: the numbers, in `offsets`, of the displacements that a convolution spans.
    """

    kernel: tuple[int, ...] = (0,)

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        within = np.array(self.offsets)[:, None] == np.array(self.kernel)[:, None]
        neighbours, present = within.argmax(axis=-1).astype(np.int32), within.any(axis=-1)

        taps = len(self.kernel)
        init = nn.initializers.variance_scaling(1 / taps, "fan_in", "normal")
        sources = taps * neighbours + np.arange(taps, dtype=np.int32)

        def convolve(x: Array, name: str) -> Array:
            # The product comes first: XLA would fuse a gather with the activation before it, and
            # compute that once for each tap, unvectorised.
            weights = self.param(name, init, (x.shape[-1], taps * self.width), self.dtype)
            bias = self.param(f"{name}_bias", nn.initializers.zeros, (self.width,), self.dtype)
            terms = (x @ weights).reshape(len(x), -1, self.width)
            gathered = (terms[:, sources[:, tap]] * present[:, tap, None] for tap in range(taps))
            return sum(gathered, bias)

        x = convolve(self._tokens(configs), "embedding")
        for block in range(self.depth):
            x += convolve(nn.gelu(convolve(self._norm(x), f"inner_{block}")), f"outer_{block}")
        return self._readout(nn.gelu(x)).reshape(configs.shape[:-1])

    eigenvalue, check_configs = _PatchNetwork.eigenvalue, _PatchNetwork.check_configs


class Transformer(_PatchNetwork):
    """An encoder with factored attention: a head's weight for patch q at patch p is a parameter
    that depends on their displacement alone, and not on the spins.
    """

    width: int = 32
    heads: int = 4

    def __post_init__(self) -> None:
        if self.width % self.heads:
            divisors = [n for n in range(1, self.width + 1) if self.width % n == 0]
            raise ValueError(
                f"heads = {self.heads} does not divide width = {self.width}. Use one of {divisors}."
            )
        super().__post_init__()

    @nn.compact
    def __call__(self, configs: Int[Array, "*batch sites"]) -> Inexact[Array, "*batch"]:
        offsets = np.array(self.offsets, np.int32)
        normal = nn.initializers.normal(1 / math.sqrt(len(offsets)))
        dense = functools.partial(self._dense, self.width)
        x = dense(self._tokens(configs))
        for block in range(self.depth):
            shape = self.heads, offsets.max() + 1
            attention = self.param(f"attention_{block}", normal, shape, self.dtype)[:, offsets]
            values = dense(self._norm(x)).reshape(*x.shape[:2], self.heads, -1)
            x += dense(jnp.einsum("hpq,bqhd->bphd", attention, values).reshape(x.shape))
            x += dense(nn.gelu(self._dense(2 * self.width, self._norm(x))))
        return self._readout(x).reshape(configs.shape[:-1])

    eigenvalue, check_configs = _PatchNetwork.eigenvalue, _PatchNetwork.check_configs
