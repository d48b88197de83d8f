"""Fast updates of the restricted Boltzmann machine: a move costs O(hidden), not O(sites·hidden)."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from ansatz.encoding import config_features, dot, site_features
from ansatz.updates import choose_by_level
from samplers.metropolis import Evaluation
from samplers.moves import Change, Moves, level_index, level_values

# XLA's product over an axis is slow on a CPU; this many factors, written out, vectorise.
UNROLLED_UNITS = 16
WIDEST_TABULATED_MOVE = 4


@jax.custom_jvp
def log_cosh(theta: Array) -> Array:
    """log cosh θ = ±θ + log(1 + e^{∓2θ}) − log 2, with the sign that cannot overflow."""
    theta = jnp.where(theta.real < 0, -theta, theta)
    return theta + jnp.log1p(jnp.exp(-2 * theta)) - math.log(2)


log_cosh.defjvps(lambda tangent, _, theta: jnp.tanh(theta) * tangent)


class RBMUpdates(NamedTuple):
    """The `LocalUpdates` of log ψ = a·x + Σⱼ log cosh θⱼ."""

    weights: Inexact[Array, "visible hidden"]
    hidden_bias: Inexact[Array, " hidden"]
    visible_bias: Inexact[Array, " visible"]
    levels: int

    def theta(self, configs: Array) -> Inexact[Array, "batch hidden"]:
        x = config_features(configs, self.levels, self.weights.dtype)
        return dot(x, self.weights) + self.hidden_bias

    def evaluate(self, configs: Array) -> Evaluation:
        """The cache is θ itself, which stays accurate at any weights; tanh θ would saturate."""
        x = config_features(configs, self.levels, self.weights.dtype)
        return _evaluation(dot(x, self.visible_bias.real), _parts(self.theta(configs)))

    def reevaluate(self, before: Evaluation, change: Change, configs: Array) -> Evaluation:
        linear, theta = before.cache
        parts = zip(theta, _parts(self.weights), strict=True)
        return _evaluation(
            linear + self._step(self.visible_bias.real[:, None], change)[:, 0],
            tuple(part + self._step(weights, change) for part, weights in parts),
        )

    def _step(self, weights: Array, change: Change) -> Array:
        """(x′ − x) · weights, from the rows of the changed sites alone."""
        features = functools.partial(site_features, levels=self.levels, dtype=weights.dtype)
        step = features(change.new) - features(change.old)
        rows = (
            step[..., k, f, None] * weights[change.sites[..., k] * (self.levels - 1) + f]
            for k in range(change.sites.shape[-1])
            for f in range(self.levels - 1)
        )
        return functools.reduce(operator.add, rows)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        if moves.sites.shape[1] > WIDEST_TABULATED_MOVE:
            return self._ratios_in_logs(configs, moves)
        in_range = self._products_stay_in_range(moves)
        return jax.lax.cond(
            in_range, self._ratios_from_tables, self._ratios_in_logs, configs, moves
        )

    def _wide_dtype(self) -> jnp.dtype:
        return jnp.promote_types(self.weights.dtype, jax.dtypes.canonicalize_dtype(float))

    def _by_level(self, weights: Array) -> Inexact[Array, "sites levels columns"]:
        """What a site adds to x · weights at each of its levels."""
        features = site_features(jnp.asarray(level_values(self.levels)), self.levels, weights.dtype)
        return dot(features, weights.reshape(-1, self.levels - 1, weights.shape[-1]))

    def _products_stay_in_range(self, moves: Moves) -> Array:
        """Each factor of `_ratios_from_tables` lies within e^{±2|Re Δθ|}."""
        swing = 2 * moves.sites.shape[1] * jnp.ptp(self._by_level(self.weights.real), axis=1)
        blocks = _in_blocks(swing, 0).sum(axis=1)
        return (blocks.max() < 0.8 * math.log(jnp.finfo(self.weights.dtype).max)) & (
            swing.sum(axis=1).max() < 0.8 * math.log(jnp.finfo(self._wide_dtype()).max)
        )

    def _ratios_from_tables(self, configs: Array, moves: Moves) -> Array:
        """ψ′/ψ = exp(a·Δx + Σⱼ Δθⱼ) Πⱼ (Pⱼ + Qⱼ e^{−2Δθⱼ}), with P, Q = sigmoid(±2θ).

        The exponentials depend on the move and not on the sample, so they are tabulated. For real
        weights no term is negative, so nothing cancels, unlike in cosh Δθ + tanh θ sinh Δθ.
        """
        wide = self._wide_dtype()
        deciding_sites = moves.sites[:, :1] if moves.antiparallel else moves.sites
        levels = level_index(configs, self.levels)[:, deciding_sites].transpose(2, 0, 1)

        def lookup(tables: Array) -> Array:
            return functools.reduce(operator.mul, map(choose_by_level, levels, tables))

        def multiply_block(product: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
            p, q, weights = block
            tables = jnp.exp(-2 * self._move_steps(weights.T, moves))
            # Without the barrier XLA recomputes the exponentials for every sample.
            tables = jax.lax.optimization_barrier(tables)
            factors = (
                p[j, :, None] + q[j, :, None] * lookup(tables[j]) for j in range(UNROLLED_UNITS)
            )
            return product * functools.reduce(operator.mul, factors), None

        linear = self.visible_bias + self.weights.astype(wide).sum(axis=1)
        prefactor = lookup(jnp.exp(self._move_steps(linear[:, None], moves)[0]))
        p, q = _sigmoids(self.theta(configs))
        blocks = _in_blocks(p, 1), _in_blocks(q, 0), _in_blocks(self.weights, 0)
        return prefactor * jax.lax.scan(multiply_block, jnp.ones_like(prefactor), blocks)[0]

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

    def _ratios_in_logs(self, configs: Array, moves: Moves) -> Array:
        """Slower than the tables, and safe at any weights."""
        theta = self.theta(configs)
        before = log_cosh(theta)

        def ratio(move: Array) -> Array:
            change = moves.change(configs, jnp.full(len(configs), move))
            hidden = log_cosh(theta + self._step(self.weights, change)) - before
            linear = self._step(self.visible_bias[:, None], change)[:, 0]
            return jnp.exp((linear + hidden.sum(axis=-1)).astype(self._wide_dtype()))

        return jax.lax.map(ratio, jnp.arange(len(moves))).T


def _parts(array: Array) -> tuple[Array, ...]:
    """Separate real and imaginary arrays, which vectorise better than a complex one."""
    return (array.real, array.imag) if jnp.iscomplexobj(array) else (array,)


def _in_blocks(array: Array, fill: int) -> Inexact[Array, "blocks units rows"]:
    """Split the hidden units, the last axis, into blocks padded with `fill`."""
    padded = jnp.pad(array, ((0, 0), (0, -array.shape[1] % UNROLLED_UNITS)), constant_values=fill)
    return padded.T.reshape(-1, UNROLLED_UNITS, len(array))


def _sigmoids(theta: Array) -> tuple[Array, Array]:
    positive = theta.real >= 0
    small = jnp.exp(-2 * jnp.where(positive, theta, -theta))
    large = 1 / (1 + small)
    return jnp.where(positive, large, small * large), jnp.where(positive, small * large, large)


def _evaluation(linear: Array, theta: tuple[Array, ...]) -> Evaluation:
    """log |ψ|², from |cosh(x + iy)|² = e^{2|x|} ((1 − e)²/4 + e cos² y) with e = e^{−2|x|}."""
    groups = math.gcd(theta[0].shape[-1], 8)  # One logarithm serves this many factors.
    exponent: Any = 0
    product: Any = 1
    for x, *y in zip(*(jnp.split(part, groups, axis=-1) for part in theta), strict=True):
        e = jnp.exp(-2 * abs(x))
        exponent += abs(x)
        product *= (0.5 - 0.5 * e) ** 2 + e * _cos_squared(y[0]) if y else (0.5 + 0.5 * e) ** 2
    terms = 2 * exponent + jnp.log(product)
    # As a sum, all of the above would join XLA's reduction kernel, which is three times slower.
    total = dot(terms, jnp.ones(terms.shape[-1], terms.dtype))
    return Evaluation(2 * linear + total, (linear, theta))


def _cos_squared(y: Float[Array, "..."]) -> Array:
    """The Taylor series of sin² about the nearest zero of cos; XLA's cosine is not vectorised."""
    u = y - math.pi * (jnp.floor(y / math.pi) + 0.5)
    series = 0.0
    for n in reversed(range(6 if y.dtype == jnp.float32 else 11)):
        series = series * u * u + (-1) ** n / math.factorial(2 * n + 1)
    return (u * series) ** 2
