"""Fast updates of the restricted Boltzmann machine: a move costs O(hidden), not O(sites·hidden)."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from ansatz.core.updates import choose_by_level
from ansatz.networks.encoding import config_features, site_features
from ansatz.networks.machines.by_kernel import Machines, has_kernels, serves
from ansatz.numerics.chunking import in_chunks, map_chunks
from ansatz.numerics.hyperbolic import (
    Parts,
    log_cosh_change,
    log_cosh_sum,
    log_squared_cosh,
    parts,
    sigmoids,
)
from ansatz.numerics.products import dot
from samplers.mcmc.metropolis import WholeSweep
from samplers.mcmc.moves import Change, Moves, level_index, level_values
from samplers.mcmc.targets import Evaluation, Reevaluating
from samplers.support.hardware import hardware

# XLA's product over an axis is slow on a CPU; this many factors, written out, vectorise.
UNROLLED_UNITS = 16
WIDEST_TABULATED_MOVE = 4
# Every sample reads a block's tables, so they should stay in a CPU's nearest cache.
CPU_TABLE_BUDGET = 2**16
CPU_STEP_BUDGET = 2**20


def feature_step(weights: Array, change: Change, levels: int) -> Array:
    """(x′ − x) · weights over the first axis, from the rows of the changed sites alone."""
    features = functools.partial(site_features, levels=levels, dtype=weights.dtype)
    step = features(change.new) - features(change.old)
    rows = (
        jnp.expand_dims(step[..., k, f], range(1 - weights.ndim, 0))
        * weights[change.sites[..., k] * (levels - 1) + f]
        for k in range(change.sites.shape[-1])
        for f in range(levels - 1)
    )
    return functools.reduce(operator.add, rows)


@dataclasses.dataclass(frozen=True, eq=False)
class RBMUpdates(Reevaluating):
    """The `LocalUpdates` of log ψ = a·x + Σⱼ log cosh θⱼ."""

    weights: Inexact[Array, "visible hidden"]
    hidden_bias: Inexact[Array, " hidden"]
    visible_bias: Inexact[Array, " visible"]
    levels: int
    weight_parts: Parts = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        # Here, or a GPU would split the weights anew at every proposal.
        object.__setattr__(self, "weight_parts", parts(self.weights))

    def theta(self, configs: Array) -> Inexact[Array, "batch hidden"]:
        x = config_features(configs, self.levels, self.weights.dtype)
        return dot(x, self.weights) + self.hidden_bias

    def theta_parts(self, configs: Array) -> Parts:
        """The same by real products, which are far faster, but hide that θ is holomorphic."""
        x = config_features(configs, self.levels, self.weights.dtype)
        products = (dot(x, weights) for weights in self.weight_parts)
        return tuple(map(jnp.add, products, parts(self.hidden_bias)))

    def log_psi(self, configs: Array) -> Array:
        x = config_features(configs, self.levels, self.weights.dtype)
        return dot(x, self.visible_bias) + log_cosh_sum(self.theta(configs))

    def evaluate(self, configs: Array) -> Evaluation:
        """The cache is θ itself, which stays accurate at any weights; tanh θ would saturate."""
        x = config_features(configs, self.levels, self.weights.dtype)
        return _evaluation(dot(x, self.visible_bias.real), self.theta_parts(configs))

    def reevaluate(self, before: Evaluation, change: Change, moved: Array) -> Evaluation:
        linear, theta = before.cache
        steps = (feature_step(part, change, self.levels) for part in self.weight_parts)
        return _evaluation(
            linear + feature_step(self.visible_bias.real, change, self.levels),
            tuple(map(jnp.add, theta, steps)),
        )

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        is_served = kind is Moves and times is None and has_kernels(self.weights, self.levels)
        return self._machines().swept if is_served else None

    def _machines(self) -> Machines:
        def shares(configs: Array) -> tuple[Array, Array]:
            return self.evaluate(configs).log_density, jnp.ones((len(configs), 1))

        weights, visible_bias = self.weights[:, None], self.visible_bias[:, None]
        return Machines(weights, self.hidden_bias, visible_bias, shares, self.levels)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        if has_kernels(self.weights, self.levels) and serves(moves):
            safely = functools.partial(self.ratios_in_logs, configs, moves)
            return self._machines().ratios(configs, moves, wanted, safely)
        if moves.sites.shape[1] > WIDEST_TABULATED_MOVE or not hardware().is_cpu:
            return self.ratios_in_logs(configs, moves)
        in_range = self._products_stay_in_range(moves)
        return jax.lax.cond(in_range, self._ratios_from_tables, self.ratios_in_logs, configs, moves)

    def _wide_dtype(self) -> jnp.dtype:
        return jnp.result_type(
            self.weights, self.visible_bias, jax.dtypes.canonicalize_dtype(float)
        )

    def _by_level(self, weights: Array) -> Inexact[Array, "sites levels columns"]:
        """What a site adds to x · weights at each of its levels."""
        features = site_features(jnp.asarray(level_values(self.levels)), self.levels, weights.dtype)
        return dot(features, weights.reshape(-1, self.levels - 1, weights.shape[-1]))

    def _products_stay_in_range(self, moves: Moves) -> Array:
        """Each factor of `_ratios_from_tables` lies within e^{±2|Re Δθ|}."""
        swing = 2 * jnp.ptp(self._by_level(self.weights.real), axis=1)
        blocks = in_chunks(swing.T, UNROLLED_UNITS).sum(axis=1)[:, moves.sites].sum(axis=-1)
        return (blocks.max() < 0.8 * math.log(jnp.finfo(self.weights.dtype).max)) & (
            blocks.sum(axis=0).max() < 0.8 * math.log(jnp.finfo(self._wide_dtype()).max)
        )

    def _ratios_from_tables(self, configs: Array, moves: Moves) -> Array:
        """ψ′/ψ = exp(a·Δx + Σⱼ Δθⱼ) Πⱼ (Pⱼ + Qⱼ e^{−2Δθⱼ}), with P, Q = sigmoid(±2θ).

        The exponentials depend on the move and not on the sample, so they are tabulated. For real
        weights no term is negative, so nothing cancels, unlike in cosh Δθ + tanh θ sinh Δθ.
        """
        x = config_features(configs, self.levels, self.weights.dtype)
        by_unit = zip(parts(self.weights.T), parts(self.hidden_bias[:, None]), strict=True)
        p, q = sigmoids(tuple(dot(weights, x.T) + bias for weights, bias in by_unit))
        in_blocks = functools.partial(in_chunks, chunk_size=UNROLLED_UNITS)
        blocks = in_blocks(p, fill=1), in_blocks(q), in_blocks(self.weights.T)
        linear = self.visible_bias + self.weights.astype(self._wide_dtype()).sum(axis=1)
        move_bytes = UNROLLED_UNITS * self.levels * self.weights.dtype.itemsize
        return map_chunks(
            lambda some: self._products(configs, some, blocks, linear).T,
            moves,
            hardware().rows_that_fit(move_bytes, CPU_TABLE_BUDGET),
        ).T

    def _products(
        self, configs: Array, moves: Moves, blocks: tuple[Array, ...], linear: Array
    ) -> Array:
        """blocks: P, Q and the weights, by block of hidden units. linear: a + Σⱼ Wⱼ."""
        deciding_sites = moves.sites[:, :1] if moves.antiparallel else moves.sites
        levels = level_index(configs, self.levels)[:, deciding_sites].transpose(2, 0, 1)

        def lookup(tables: Array) -> Array:
            return functools.reduce(operator.mul, map(choose_by_level, levels, tables))

        def multiply_block(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """The wide product lags by a block, which keeps it out of the narrow one's kernel."""
            p, q, weights = (block[turn] for block in blocks)
            tables = jnp.exp(-2 * self._move_steps(weights.T, moves))
            # Without the barrier XLA recomputes the exponentials for every sample.
            p, q, tables = jax.lax.optimization_barrier((p, q, tables))
            factors = (p[j, :, None] + q[j, :, None] * lookup(tables[j]) for j in range(len(p)))
            return carry[0] * carry[1], functools.reduce(operator.mul, factors)

        exponents = self._move_steps(linear[:, None], moves)[0]
        prefactor = lookup(hardware().unfused_loop(1, lambda _, table: jnp.exp(table), exponents))
        start = prefactor, jnp.ones(prefactor.shape, self.weights.dtype)
        return operator.mul(*hardware().unfused_loop(len(blocks[0]), multiply_block, start))

    def _move_steps(self, weights: Array, moves: Moves) -> Array:
        """Δx · weights for each column, site of a move, level of that site, and move."""
        values = jnp.asarray(level_values(self.levels))
        after = level_index(moves.shifted(values, moves.shifts[..., None]), self.levels)
        by_level = self._by_level(weights)
        reached = by_level[moves.sites[..., None], jnp.clip(after, 0, self.levels - 1)]
        steps = reached - by_level[moves.sites]
        if moves.antiparallel:  # The first site's level decides the second's.
            steps = steps[:, :1] + steps[:, 1:, ::-1]
        return steps.transpose(3, 1, 2, 0)

    def ratios_in_logs(self, configs: Array, moves: Moves) -> Array:
        """Safe at any weights, with no branch. A CPU is faster with the tables."""

        def of_chunk(configs: Array) -> Array:
            change = moves.changes(configs)
            steps = tuple(feature_step(part, change, self.levels) for part in self.weight_parts)
            hidden = log_cosh_change(parts(self.theta(configs)[:, None]), steps)
            linear = feature_step(self.visible_bias, change, self.levels)
            return jnp.exp((linear + hidden).astype(self._wide_dtype()))

        row_bytes = len(moves) * self.weights.shape[1] * self.weights.dtype.itemsize
        return map_chunks(of_chunk, configs, hardware().rows_that_fit(row_bytes, CPU_STEP_BUDGET))


def _evaluation(linear: Array, theta: Parts) -> Evaluation:
    return Evaluation(2 * linear + log_squared_cosh(theta), (linear, theta))
