"""Fast updates of a pair state: a ratio costs O(1), and an accepted move O(N²)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ansatz.core.updates import Carried
from ansatz.networks.jastrow import JastrowUpdates
from ansatz.networks.pairs import amplitudes, tables
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.products import contract
from ansatz.numerics.sums import log_sum_and_shares
from samplers.mcmc.metropolis import Draws, Sweep, WholeSweep
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal, choose
from samplers.support.hardware import CPU_CACHE_BUDGET, hardware

# The changes of log |ψ|² past which a move leaves or enters a zero that only the jitter has lifted.
LEAVING_A_ZERO, ENTERING_A_ZERO = 14.0, -25.0


@dataclasses.dataclass(frozen=True, eq=False)
class PairUpdates:
    """The `LocalUpdates` of ψ = Σₖ wₖ ψₖ, a sum of pair states. The cache holds each one's table.

    A chain builds its tables anew at every sweep, so rounding has no time to grow.
    padded: adds the sites that hold unpaired spins' partners to some configurations.
    has_parity: whether ψ is zero, but for its jitter, at one parity of the spins that are up,
        and perhaps in other whole sectors.
    """

    pairs: amplitudes.Pairs
    weights: Float[np.ndarray, " terms"]
    padded: Callable[[Array], Array]
    is_skew: bool
    has_parity: bool = False

    widest_move, widest_ratio = 2, 4

    def _summed(self, logs: Array) -> tuple[Array, Inexact[Array, "batch terms"]]:
        log_psi, shares = log_sum_and_shares(logs + np.log(self.weights + 0j).astype(logs.dtype))
        return log_psi, shares if jnp.iscomplexobj(self.pairs) else shares.real

    def evaluate(self, configs: Array) -> Evaluation:
        logs, table = amplitudes.solved(self.pairs, self.padded(configs))
        log_psi, shares = self._summed(logs)
        return Evaluation(2 * log_psi.real, (table, shares, self.padded(configs)))

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        table, shares, configs = before.cache
        is_changed = change.old != change.new
        sites, old = (_first_and_last(values, is_changed) for values in change[:2])
        terms = shares * jax.vmap(jax.vmap(tables.ratio, (0, None, None)))(table, configs, sites)
        log_ratio = jnp.log(abs(terms.sum(axis=1)) ** 2)
        if not self.is_skew:  # A determinant is zero at any other Sᶻ.
            log_ratio = jnp.where(old[:, 0] != old[:, 1], log_ratio, -jnp.inf)
        if self.has_parity:  # A table would not survive there, so chains may only leave.
            least = jnp.where(sites[:, 0] == sites[:, 1], LEAVING_A_ZERO, ENTERING_A_ZERO)
            log_ratio = jnp.where(log_ratio < least, -jnp.inf, log_ratio)
        is_move = is_changed.any(axis=1)
        return Proposal(jnp.where(is_move, log_ratio, 0), (is_move, sites, terms, moved))

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        (table, shares, configs), (is_move, sites, terms, moved) = before.cache, proposal.pending
        accepted = accepted & is_move
        table = amplitudes.updated(table, configs, jnp.where(accepted[:, None], sites, -1))
        if len(self.weights) > 1:
            shares = choose(accepted, terms / terms.sum(axis=1, keepdims=True), shares)
        log_density = before.log_density + jnp.where(accepted, proposal.log_ratio, 0)
        configs = choose(accepted, self.padded(moved), configs)
        return Evaluation(log_density, (table, shares, configs))

    def whole_sweep(self, kind: type[Moves], times: Any = None) -> WholeSweep | None:
        has_kernel = len(self.weights) == 1 and amplitudes.has_kernels(self.pairs.dtype)
        quadratic = times.quadratic if isinstance(times, JastrowUpdates) else None
        is_served = (
            has_kernel and kind is Moves and not self.has_parity and (times is None or quadratic)
        )
        return functools.partial(self._swept, quadratic=quadratic) if is_served else None

    def _swept(
        self, sweep: Sweep, configs: Array, quadratic: tuple[Array, Array] | None = None
    ) -> Draws:
        """All of a sweep in one kernel.

        quadratic: W and a of a further factor, for which log |ψ| = a·s + ½ sᵀWs.
        """
        moves, sites = sweep.moves, configs.shape[1]
        padded = self.padded(configs)
        size = padded.shape[1]
        ends = _first_and_last(jnp.asarray(moves.sites), jnp.asarray(moves.shifts) != 0)
        # The share of the exchanges that are forbidden is ½ + ½ sᵀWs, with this W.
        share = 0 if moves.balanced else 0.5 / len(moves)
        bonds = jnp.zeros((size, size)).at[ends[:, 0], ends[:, 1]].add(share)
        weights, bias = quadratic or (jnp.zeros((sites, sites)), jnp.zeros(sites))
        weights, bias = (jnp.pad(x.astype(float), (0, size - sites)) for x in (weights, bias))
        forms = jnp.stack([weights, bonds + bonds.T])
        fields = contract("kij,cj->cki", forms, padded.astype(float)).at[:, 0].add(bias)

        after, outcomes = amplitudes.swept(
            self.pairs[0],
            padded,
            forms,
            fields,
            ends.astype(jnp.int32),
            sweep.candidates.transpose(2, 0, 1),
            jnp.log1p(-sweep.uniform).T.astype(float),
            jnp.broadcast_to(sweep.beta, len(configs)).astype(float),
        )
        log_density = outcomes[:, 0] + ((fields[:, 0] + bias) * padded).sum(axis=1)
        acceptance = (outcomes[:, 1] / len(sweep.uniform)).astype(jnp.float32)
        return Draws(after[:, :sites].astype(configs.dtype), log_density, acceptance)

    def can_carry(self, moves: Moves, is_image: bool) -> bool:
        if moves.sites.shape[1] > self.widest_move or not (self.is_skew or moves.antiparallel):
            return False
        return amplitudes.has_kernels(self.pairs.dtype) or not (is_image or len(self.weights) > 1)

    def carried(self, table: Any, configs: Array, change: Change, moves: Moves) -> Carried:
        both = jnp.stack([self.padded(configs), self.padded(change.apply(configs))])
        made = _first_and_last(change.sites, change.old != change.new)
        made = jnp.where(change.is_move[:, None], made, -1)
        sites = jax.vmap(_first_and_last, (0, None))(moves.sites, jnp.asarray(moves.shifts) != 0)
        logs, table, ratios = amplitudes.hopped(self.pairs, table, both, made, sites)
        log_psi, shares = self._summed(logs)
        return Carried(log_psi, (shares[..., None] * ratios).sum(axis=1), (logs, table))

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        return self.logs_and_ratios(configs, moves, wanted)[1]

    def logs_and_ratios(self, configs: Array, moves: Moves, wanted: Array) -> tuple[Array, Array]:
        """log ψ comes with the table, at no cost."""
        if moves.sites.shape[1] > self.widest_move:
            return self._logs_and_wide_ratios(configs, moves)
        sites = _first_and_last(jnp.asarray(moves.sites), jnp.asarray(moves.shifts) != 0)

        def of_chunk(configs: Array) -> tuple[Array, Array]:
            logs, ratios = amplitudes.ratios(self.pairs, self.padded(configs), sites)
            log_psi, shares = self._summed(logs)
            ratios = (shares[..., None] * ratios).sum(axis=1)
            if not (self.is_skew or moves.antiparallel):
                ratios = jnp.where(configs[:, sites].sum(axis=-1) == 0, ratios, 0)
            return log_psi, ratios

        if amplitudes.has_kernels(self.pairs.dtype):  # They hold one table at a time.
            return of_chunk(configs)
        return map_chunks(of_chunk, configs, hardware().rows_that_fit(4 * self.pairs.nbytes))

    def _logs_and_wide_ratios(self, configs: Array, moves: Moves) -> tuple[Array, Array]:
        sites, is_flipped = jnp.asarray(moves.sites), jnp.asarray(moves.shifts) != 0

        def of_table(table: tables.Table, config: Array) -> Array:
            return jax.vmap(functools.partial(tables.wide_ratio, table, config))(sites, is_flipped)

        def of_chunk(configs: Array) -> tuple[Array, Array]:
            logs, table = amplitudes.solved(self.pairs, self.padded(configs))
            log_psi, shares = self._summed(logs)
            ratios = jax.vmap(jax.vmap(of_table, (0, None)))(table, self.padded(configs))
            return log_psi, (shares[..., None] * ratios).sum(axis=1)

        minors = len(self.pairs) * len(moves) * (2 * self.widest_ratio) ** 2 * self.pairs.itemsize
        rows = hardware().rows_that_fit(4 * self.pairs.nbytes + minors, CPU_CACHE_BUDGET)
        return map_chunks(of_chunk, configs, rows)


def _first_and_last(values: Array, is_changed: Array) -> Array:
    """The values at the two sites that each move changes, or twice that at the only one."""
    first = jnp.where(is_changed[:, 0], values[:, 0], values[:, -1])
    return jnp.stack([first, jnp.where(is_changed[:, -1], values[:, -1], first)], axis=1)
