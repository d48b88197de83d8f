"""The correlator product state, and its fast updates."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int, PyTree

from ansatz.networks.correlators.layout import Layout
from ansatz.networks.encoding import site_features
from ansatz.networks.jastrow import JastrowUpdates
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.products import dot
from samplers.mcmc.moves import Change, Moves, level_index
from samplers.mcmc.targets import Evaluation, Proposal, choose
from samplers.support.hardware import hardware

CPU_RATIO_BUDGET, CPU_FEATURE_BUDGET = 2**21, 2**22
# A cluster of k sites takes part in a change that a smaller one could make in proportion to 1/kᵖ.
SIZE_POWER = 4
# Rarer entries of a large table leave their changes to the small ones. Those carry over to the
# configurations that are not yet sampled, which could otherwise grow unseen.
RARE_COUNT = 1e-3


class Correlator(nn.Module):
    """ψ(s) = exp(Σᵢ<ⱼ Wᵢⱼ xᵢ xⱼ) Π_c T_c[s on the cluster c], with x = m/S. It starts at ψ = 1.

    The entries of a table T are amplitudes and not their logarithms, so they can pass through zero.
    """

    layout: Layout
    dtype: Any = jnp.complex128

    @nn.compact
    def __call__(self, configs: Int[Array, "batch sites"]) -> Complex[Array, " batch"]:
        layout = self.layout
        params = {
            "pairs": self.param("pairs", nn.initializers.zeros, layout.pair_count, self.dtype),
            "tables": self.param(
                "tables", nn.initializers.ones, len(layout.cluster_sizes), self.dtype
            ),
        }
        return self.local_updates({"params": params}).log_psi(jnp.asarray(configs))

    @nn.nowrap
    def local_updates(self, variables: PyTree) -> "CorrelatorUpdates":
        params, layout = variables["params"], self.layout
        logs = hardware().apart(jnp.log(params["tables"]))[layout.numbers]
        weights = jnp.append(params["pairs"], 0)[layout.pair_numbers]
        return CorrelatorUpdates(layout, *hardware().apart((logs, weights)))

    @nn.nowrap
    def features(self, configs: Array) -> Float[Array, "batch parameters"]:
        """f in log ψ = f·(W, log T): sums of xᵢ xⱼ, and how often each entry is read."""
        layout = self.layout
        left, right = np.nonzero(np.triu(layout.pair_numbers < layout.pair_count))

        def of_chunk(configs: Array) -> Array:
            x = _spins(configs, layout.levels, jnp.float32).T
            numbers = layout.pair_numbers[left, right]
            pairs = jax.ops.segment_sum(x[left] * x[right], numbers, layout.pair_count).T
            read = jnp.asarray(layout.numbers)[_entries(layout, configs)]
            counts = jnp.zeros((len(configs), len(layout.cluster_sizes)), jnp.float32)
            return jnp.hstack([pairs, counts.at[jnp.arange(len(configs))[:, None], read].add(1)])

        row_bytes = 4 * (len(left) + layout.parameter_count)
        return map_chunks(
            of_chunk, configs, hardware().rows_that_fit(row_bytes, CPU_FEATURE_BUDGET)
        )

    @nn.nowrap
    def feature_steps(self, variables: PyTree) -> Complex[Array, " parameters"]:
        """The change of each parameter that adds its feature to log ψ."""
        params = variables["params"]
        return jnp.concatenate([jnp.ones_like(params["pairs"]), params["tables"]])

    @nn.nowrap
    def feature_scales(self, means: Float[Array, " parameters"]) -> Float[Array, " parameters"]:
        """Factors that leave rare entries free to move, and small tables the freest."""
        layout = self.layout
        pairs = np.bincount(layout.pair_numbers.ravel())[: layout.pair_count] / 2
        entries = means[layout.pair_count :] + RARE_COUNT * (layout.cluster_sizes > 2)
        counts = jnp.concatenate([pairs, entries])
        sizes = np.concatenate([np.full(layout.pair_count, 2.0), layout.cluster_sizes])
        return jnp.where(counts > 0, (counts * sizes**SIZE_POWER) ** -0.5, 0)


def _spins(configs: Array, levels: int, dtype: Any) -> Array:
    return site_features(configs, levels, dtype)[..., 0]


def _entries(layout: Layout, configs: Array) -> Int[Array, "batch clusters"]:
    """By a product in float32, which is exact for any table that fits in memory."""
    levels = level_index(configs, layout.levels).astype(jnp.float32)
    return dot(levels, jnp.asarray(layout.places, jnp.float32)).astype(jnp.int32) + layout.offsets


@dataclasses.dataclass(frozen=True, eq=False)
class CorrelatorUpdates:
    """The `LocalUpdates` of a correlator state. A move reads only the clusters of its sites.

    logs: log T at every entry. weights: W, as a symmetric matrix.
    """

    layout: Layout
    logs: Complex[Array, " entries"]
    weights: Complex[Array, "sites sites"]

    @property
    def _pairs(self) -> JastrowUpdates:
        first = np.eye(self.layout.levels - 1, 1, dtype=np.float32)
        weights = jnp.kron(self.weights, first * first.T)
        return JastrowUpdates(weights, jnp.zeros_like(weights[0]), self.layout.levels)

    def log_psi(self, configs: Array) -> Array:
        x = _spins(configs, self.layout.levels, self.logs.dtype)
        pairs = (dot(x, self.weights) * x).sum(axis=-1) / 2
        return pairs + self.logs[_entries(self.layout, configs)].sum(axis=-1)

    def evaluate(self, configs: Array) -> Evaluation:
        entries, pairs = _entries(self.layout, configs), self._pairs.evaluate(configs)
        log_density = pairs.log_density + 2 * self.logs.real[entries].sum(axis=-1)
        return Evaluation(log_density, (entries, pairs))

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        (entries, pairs), steps = before.cache, (change.new - change.old) // 2
        clusters, places = self._touched(change.sites)
        old = jnp.take_along_axis(entries, clusters, axis=1, mode="promise_in_bounds")
        new = old + sum(steps[:, k, None] * places[:, k] for k in range(steps.shape[1]))
        of_pairs, logs = self._pairs.ratio(pairs, change, moved), self.logs.real
        log_ratio = of_pairs.log_ratio + 2 * (_read(logs, new) - _read(logs, old)).sum(axis=1)
        return Proposal(log_ratio, (change.sites, steps, of_pairs))

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        (entries, pairs), (sites, steps, of_pairs) = before.cache, proposal.pending
        places, steps = jnp.asarray(self.layout.places), jnp.where(accepted[:, None], steps, 0)
        entries += sum(steps[:, k, None] * places[sites[:, k]] for k in range(steps.shape[1]))
        log_density = choose(accepted, before.log_density + proposal.log_ratio, before.log_density)
        return Evaluation(log_density, (entries, self._pairs.commit(pairs, of_pairs, accepted)))

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        clusters, places = hardware().apart(self._touched(moves.sites))

        def of_chunk(configs: Array) -> Array:
            change = moves.changes(configs)
            steps = ((change.new - change.old) // 2).transpose(2, 1, 0)[:, :, None]
            entries, steps = hardware().apart((_entries(self.layout, configs).T, steps))
            old = entries[clusters]
            new = old + sum(step * places[:, k, :, None] for k, step in enumerate(steps))
            logs = (_read(self.logs, new) - _read(self.logs, old)).sum(axis=1).T
            return jnp.exp(logs + self._pairs.log_ratios(configs, moves))

        rows = hardware().rows_that_fit(4 * clusters.size, CPU_RATIO_BUDGET)
        return map_chunks(of_chunk, configs, max(rows, 16))

    def _touched(self, sites: Int[Array, "moves width"]) -> tuple[Array, Array]:
        """The clusters of each move, and the place value in each of each of the move's sites.

        The values are zero where a cluster is padding, or has been listed for an earlier site.
        """
        clusters = jnp.asarray(self.layout.touching)[sites]
        places = jnp.asarray(self.layout.places)[sites[:, :, None, None], clusters[:, None]]
        width = sites.shape[1]
        is_first = jnp.argmax(places != 0, axis=1) == np.arange(width)[:, None]
        places = jnp.where(is_first[:, None], places, 0)
        return clusters.reshape(len(sites), -1), places.reshape(len(sites), width, -1)


def _read(logs: Array, entries: Array) -> Array:
    """A move that is not allowed may point past the table."""
    return jnp.take(logs, entries, mode="clip")
