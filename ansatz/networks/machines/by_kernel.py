"""A sum of machines of spins ½, as the CPU's kernels take it.

Reversing spin i multiplies a machine by gᵢ Πⱼ (Pⱼ + Qⱼ Tᵢⱼ), where P, Q = sigmoid(±2θ),
Tᵢⱼ = exp(4 sᵢ Wᵢⱼ) and gᵢ = exp(−2 sᵢ (aᵢ + Σⱼ Wᵢⱼ)). For two spins, g and T are products. After a
move, P and Q T are divided by their sum. So a whole sweep takes no exponential.

A kernel gives NaN where a number has left the range of its dtype, and the plain path steps in.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact

from ansatz.numerics.hyperbolic import Parts, parts, sigmoids, unit
from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import dot
from samplers.mcmc.metropolis import Draws, Sweep
from samplers.mcmc.moves import Moves
from samplers.mcmc.targets import choose

# A smaller machine's step takes less time than the kernels take to load.
FEWEST_WEIGHTS = 4096
# Past this, one factor of T could lose its digits while the product does not.
LARGEST_WEIGHT = 10.0


def has_kernels(weights: Array, levels: int) -> bool:
    return levels == 2 and weights.size >= FEWEST_WEIGHTS and can_call_kernels()


def serves(moves: Moves) -> bool:
    return moves.sites.shape[1] <= 2


@dataclasses.dataclass(frozen=True)
class Machines:
    """shares: from configurations to log |ψ|², and to each machine's part of ψ."""

    weights: Inexact[Array, "sites images hidden"]
    hidden_bias: Inexact[Array, " hidden"]
    visible_bias: Inexact[Array, "sites images"]
    shares: Callable[[Array], tuple[Array, Array]]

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
            after.astype(configs.dtype),
            (before + outcomes[:, 0]).astype(before.dtype),
            outcomes[:, 1].astype(jnp.float32) / proposals,
        )
        is_lost = ~jnp.isfinite(found.log_density)
        return jax.lax.cond(
            is_lost.any(), lambda: choose(is_lost, sweep.plainly(), found), lambda: found
        )

    def _operands(self, configs: Array, moves: Moves) -> tuple[Array, ...]:
        """What both kernels begin with. A last site that does not exist pads moves of one spin."""
        from ansatz.numerics.kernels.lanes import WIDTH, packed

        padding = 0, -self.weights.shape[-1] % WIDTH
        weights = jnp.pad(self.weights, [(0, 1), (0, 0), padding])
        linear = jnp.pad(self.visible_bias, [(0, 1), (0, 0)]) + weights.astype(complex).sum(axis=-1)
        signs = jnp.array([-1, 1], jnp.float32)[:, None]
        is_tame = abs(weights.real).max() < LARGEST_WEIGHT
        tables = _exp(tuple(4 * signs[..., None] * part[:, None] for part in parts(weights)))
        prefactors = jnp.where(is_tame, jnp.exp(-2 * signs * linear[:, None]), jnp.nan)

        x = configs.astype(weights.real.dtype)
        by_part = zip(parts(weights[:-1]), parts(jnp.pad(self.hidden_bias, padding)), strict=True)
        theta = tuple(
            dot(x, part.reshape(len(part), -1)).reshape(len(x), *part.shape[1:]) + bias
            for part, bias in by_part
        )
        sites = jnp.where(jnp.asarray(moves.shifts) != 0, moves.sites, configs.shape[1])
        sites = jnp.pad(sites, [(0, 0), (0, 2 - sites.shape[1])], constant_values=configs.shape[1])
        shares = self.shares(configs)[1].astype(complex)
        # The kernels check neither a dtype nor an index.
        assert all(part.dtype == x.dtype for part in theta)
        spins = jnp.where(configs > 0, jnp.int32(1), jnp.int32(-1))
        cache: Any = map(packed, (tables, *sigmoids(theta)))
        return *cache, prefactors, shares, spins, sites.astype(jnp.int32)


def _exp(exponent: Parts) -> Array:
    modulus = jnp.exp(exponent[0])
    return modulus * unit(exponent[1]) if len(exponent) == 2 else modulus
