"""A sum of machines, as the CPU's kernels take it.

A change of one site's level multiplies a machine by g Πⱼ (Pⱼ + Qⱼ Tⱼ), where P, Q = sigmoid(±2θ),
Tⱼ = exp(−2Δθⱼ) and g = exp(a·Δx + Σⱼ Δθⱼ). For two sites, g and T are products. After a move, P and
Q T are divided by their sum. So a whole sweep takes no exponential.

A kernel gives NaN where a number has left the range of its dtype, and the plain path steps in.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact

from ansatz.networks.encoding import config_features, site_features
from ansatz.numerics.hyperbolic import Parts, parts, sigmoids, unit
from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import dot
from samplers.mcmc.metropolis import Draws, Sweep
from samplers.mcmc.moves import Moves, level_index, level_values
from samplers.mcmc.targets import choose

# A smaller machine's step takes less time than the kernels take to load.
FEWEST_WEIGHTS = 4096
# Of θ. Past this, one factor of T could lose its digits while the product does not.
LARGEST_STEP = 20.0
# The tables grow as the square of the levels.
MOST_LEVELS = 6


def has_kernels(weights: Array, levels: int) -> bool:
    return levels <= MOST_LEVELS and weights.size >= FEWEST_WEIGHTS and can_call_kernels()


def serves(moves: Moves) -> bool:
    return moves.sites.shape[1] <= 2


@dataclasses.dataclass(frozen=True)
class Machines:
    """shares: from configurations to log |ψ|², and to each machine's part of ψ."""

    weights: Inexact[Array, "visible images hidden"]
    hidden_bias: Inexact[Array, " hidden"]
    visible_bias: Inexact[Array, "visible images"]
    shares: Callable[[Array], tuple[Array, Array]]
    levels: int

    def ratios(
        self, configs: Array, moves: Moves, wanted: Bool[Array, "batch moves"], plainly: Callable
    ) -> Array:
        """ψ(s′)/ψ(s) where `wanted`. plainly: gives the same by the plain path."""
        from ansatz.networks.machines import kernels  # Numba is slow to import.

        shape = jax.eval_shape(plainly)
        operands = *self._operands(configs, moves), wanted.astype(jnp.int8)
        result = jax.ShapeDtypeStruct(wanted.shape, jnp.complex128)
        work = len(moves) * self.weights[0].size
        (found,) = kernels.worker(self.weights.dtype)(kernels.RATIOS, operands, [result], work)
        found = (found if jnp.iscomplexobj(shape) else found.real).astype(shape.dtype)
        is_lost = jnp.isnan(found)
        return jax.lax.cond(
            is_lost.any(), lambda: jnp.where(is_lost, plainly(), found), lambda: found
        )

    def swept(self, sweep: Sweep, configs: Array) -> Draws:
        """All of a sweep in one kernel."""
        from ansatz.networks.machines import kernels

        moves, proposals = sweep.moves, len(sweep.uniform)
        if not serves(moves):
            return sweep.plainly()
        operands = (
            *self._operands(configs, moves),
            sweep.candidates.transpose(2, 0, 1),
            jnp.log1p(-sweep.uniform).T,
            jnp.broadcast_to(sweep.beta, len(configs)).astype(float),
            moves.log_chance_at(jnp.arange(len(moves) + 1, dtype=jnp.float32) / len(moves)),
        )
        results = [
            jax.ShapeDtypeStruct(configs.shape, jnp.int32),
            jax.ShapeDtypeStruct((len(configs), 2), jnp.float64),
        ]
        work = 4 * proposals * self.weights[0].size
        after, outcomes = kernels.worker(self.weights.dtype)(kernels.SWEEP, operands, results, work)
        before = self.shares(configs)[0]
        found = Draws(
            (2 * after - (self.levels - 1)).astype(configs.dtype),
            (before + outcomes[:, 0]).astype(before.dtype),
            outcomes[:, 1].astype(jnp.float32) / proposals,
        )
        is_lost = ~jnp.isfinite(found.log_density)
        return jax.lax.cond(
            is_lost.any(), lambda: choose(is_lost, sweep.plainly(), found), lambda: found
        )

    def _steps(self, weights: Array) -> Inexact[Array, "sites changes *columns"]:
        """Δx · weights for each site, old level and other level. A last site does not exist."""
        values, others = jnp.asarray(level_values(self.levels)), ~np.eye(self.levels, dtype=bool)
        features = site_features(values, self.levels, weights.dtype)
        old, new = np.nonzero(others)
        by_site = weights.reshape(-1, self.levels - 1, *weights.shape[1:])
        by_site = jnp.pad(by_site, [(0, 1), *[(0, 0)] * weights.ndim])
        steps = (features[new] - features[old]).reshape(len(old), -1, *[1] * (weights.ndim - 1))
        return sum(steps[:, k] * by_site[:, None, k] for k in range(self.levels - 1))  # type: ignore[return-value]

    def _operands(self, configs: Array, moves: Moves) -> tuple[Array, ...]:
        """What both kernels begin with. The site that does not exist pads moves of one site."""
        from ansatz.numerics.kernels.lanes import WIDTH, packed

        padding = 0, -self.weights.shape[-1] % WIDTH
        weights = jnp.pad(self.weights, [(0, 0), (0, 0), padding])
        steps = tuple(map(self._steps, parts(weights)))
        tables = _exp(tuple(-2 * part for part in steps))
        linear = self._steps(self.visible_bias + weights.astype(complex).sum(axis=-1))
        prefactors = jnp.where(abs(steps[0]).max() < LARGEST_STEP, jnp.exp(linear), jnp.nan)

        x = config_features(configs, self.levels, weights.dtype)
        by_part = zip(parts(weights), parts(jnp.pad(self.hidden_bias, padding)), strict=True)
        theta = tuple(
            dot(x, part.reshape(len(part), -1)).reshape(len(x), *part.shape[1:]) + bias
            for part, bias in by_part
        )
        shifts = jnp.pad(jnp.asarray(moves.shifts), [(0, 0), (0, 2 - moves.shifts.shape[1])])
        sites = jnp.pad(moves.sites, [(0, 0), (0, 2 - moves.sites.shape[1])])
        sites = jnp.where(shifts != 0, sites, configs.shape[1])
        shares = self.shares(configs)[1].astype(complex)
        # The kernels check neither a dtype nor an index.
        assert all(part.dtype == x.dtype for part in theta)
        levels = jnp.clip(level_index(configs.astype(jnp.int32), self.levels), 0, self.levels - 1)
        cache: Any = map(packed, (tables, *sigmoids(theta)))
        table = sites.astype(jnp.int32), shifts.astype(jnp.int32)
        return *cache, prefactors, shares, levels, *table


def _exp(exponent: Parts) -> Array:
    modulus = jnp.exp(exponent[0])
    return modulus * unit(exponent[1]) if len(exponent) == 2 else modulus
