"""Fast updates of a determinant: a ratio is a small minor, and an accepted move costs O(N²).

These are in plain JAX, with loops of known length. A CPU's kernels take their place where they can.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact, Int

from ansatz.core.updates import Carried
from ansatz.networks.determinants import greens_function
from ansatz.networks.determinants.backflow import row_weights
from ansatz.networks.determinants.by_kernel import ByKernel
from ansatz.networks.determinants.greens_function import Exchange, GreensFunction, NewRows
from ansatz.numerics.chunking import map_chunks
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal, choose, made_for
from samplers.support.hardware import CPU_CACHE_BUDGET, hardware


class DeterminantUpdates(ByKernel):
    """The `LocalUpdates` with no backflow. It caches the Green's function anew at every sweep."""

    @property
    def widest_move(self) -> float:
        return math.inf if self.has_kernels else greens_function.WIDEST_MOVE

    widest_ratio = widest_move

    @property
    def _sources_and_links(self) -> tuple[Array, Array]:
        sources, links = self.stencil.sources_and_links(self.holes)
        return jnp.asarray(sources), jnp.asarray(links.astype(self.orbitals.dtype))

    def _solved(self, config: Array) -> tuple[Array, GreensFunction]:
        holes = jnp.asarray(self.holes)
        return greens_function.solved(self.orbitals, holes, *self._sources_and_links, config)

    def _ratio(
        self, config: Array, green: GreensFunction, modes: Array, is_flipped: Array
    ) -> Array:
        exchange = Exchange.of(green, modes, is_flipped)
        return exchange.minor(green) * exchange.sign(config)

    def _ratio_bytes(self, width: int) -> int:
        return 256

    def evaluate(self, configs: Array) -> Evaluation:
        logs, green = jax.vmap(self._solved)(configs)
        return Evaluation(2 * logs.real, green)

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        exchange = jax.vmap(Exchange.of)(before.cache, change.sites, change.old != change.new)
        minors = jax.vmap(Exchange.minor)(exchange, before.cache)
        return Proposal(jnp.log(abs(minors) ** 2), exchange)

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        exchange = proposal.pending._replace(is_made=proposal.pending.is_made & accepted[:, None])
        log_density = before.log_density + jnp.where(accepted, proposal.log_ratio, 0)
        return Evaluation(log_density, jax.vmap(Exchange.applied)(exchange, before.cache))

    def can_carry(self, moves: Moves, is_image: bool) -> bool:
        """With backflow the minors take nine tenths of a hop, and an update much of the rest."""
        return self.backflow is None and (self.has_kernels or not is_image)

    def carried(self, table: Any, configs: Array, change: Change, moves: Moves) -> Carried:
        if self.has_kernels:
            return super().carried(table, configs, change, moves)
        after = change.apply(configs)
        if table is None:
            _, green = jax.vmap(self._solved)(after)
        else:
            exchange = jax.vmap(Exchange.of)(table, change.sites, change.old != change.new)
            green = jax.vmap(Exchange.applied)(exchange, table)
        read = jax.vmap(jax.vmap(self._ratio, (None, None, 0, 0)), (0, 0, None, None))
        ratios = read(after, green, moves.sites[0], jnp.asarray(moves.shifts) != 0)
        return Carried(jnp.full(len(configs), jnp.nan), ratios, green)

    def logs_and_ratios(self, configs: Array, moves: Moves, wanted: Array) -> tuple[Array, Array]:
        if self.has_kernels:
            return super().logs_and_ratios(configs, moves, wanted)
        own = made_for(self, moves)

        def of_one(config: Array) -> tuple[Array, Array]:
            log_psi, green = own._solved(config)
            each = jax.vmap(functools.partial(own._ratio, config, green))
            return log_psi, each(jnp.asarray(moves.sites), jnp.asarray(moves.shifts) != 0)

        row_bytes = 4 * self.orbitals.nbytes + len(moves) * own._ratio_bytes(moves.sites.shape[1])
        rows = hardware().rows_that_fit(row_bytes, CPU_CACHE_BUDGET)
        return map_chunks(jax.vmap(of_one), configs, rows)


class _Move(NamedTuple):
    """log_ratio: of ψ, but for the sign of the exchange."""

    exchange: Exchange
    rows: NewRows
    log_ratio: Inexact[Array, ""]


@dataclasses.dataclass(frozen=True, eq=False)
class BackflowUpdates(DeterminantUpdates):
    """The `LocalUpdates` with backflow. A move changes only the rows of the sites near it.

    sites_moved: the most sites whose state a move changes, or 0 if each of its modes may have one.
    """

    sites_moved: int = 0

    @property
    def _spins(self) -> int:
        return len(self.holes) // len(self.stencil.neighbours)

    def for_moves(self, moves: Moves) -> Self:
        return dataclasses.replace(self, sites_moved=moves.pairs if self._spins == 2 else 0)

    def _sizes(self, width: int) -> tuple[int, int]:
        """The most sites near a move of this width, and the most rows of A that they hold."""
        sites = min((self.sites_moved or width) * self.stencil.width, len(self.stencil.neighbours))
        return sites, min(self._spins * sites, self.orbitals.shape[1])

    def _ratio_bytes(self, width: int) -> int:
        """The minor and its factors, and the hidden units before and after the move."""
        assert self.backflow
        (sites, rows), hidden = self._sizes(width), self.backflow.biases.shape[1]
        return 2 * rows**2 * self.orbitals.itemsize + 16 * sites * hidden

    def _solved(self, config: Array) -> tuple[Array, GreensFunction]:
        assert self.backflow
        (sources, links), holes = self._sources_and_links, jnp.asarray(self.holes)
        logs, changes = self.backflow(self.stencil, config[None])
        weights = row_weights(changes[0], links)
        log_psi, green = greens_function.solved(self.orbitals, holes, sources, weights, config)
        return logs[0] + log_psi, green

    def _move(self, config: Array, green: GreensFunction, modes: Array, is_flipped: Array) -> _Move:
        assert self.backflow
        (sources, links), spins = self._sources_and_links, self._spins
        site_count, row_count = self._sizes(len(modes))
        is_changed = ((jnp.arange(len(config)) == modes[:, None]) & is_flipped[:, None]).any(axis=0)
        seen = jnp.array(self.stencil.neighbours, jnp.int32)[modes // spins]
        is_seen = (jnp.arange(len(config) // spins) == seen[..., None]) & is_flipped[:, None, None]
        near, is_near = _listed(is_seen.any(axis=(0, 1)), site_count)

        old_logs, _ = self.backflow.at_sites(self.stencil, config, near)
        moved = jnp.where(is_changed, -config, config)
        logs, changes = self.backflow.at_sites(self.stencil, moved, near)

        exchange = Exchange.of(green, modes, is_flipped)
        near_modes = (spins * near[:, None] + jnp.arange(spins)).ravel()
        columns = exchange.columns_after(green.columns)[near_modes]
        places, is_used = _listed(jnp.repeat(is_near, spins) & (columns >= 0), row_count)
        own = near_modes[places]
        weights = row_weights(changes.reshape(len(near_modes), -1)[places], links[own])
        rows = NewRows(sources[own], weights, jnp.where(is_used, columns[places], -1))

        log_ratio = greens_function.log_determinant(rows.block(green.entries))
        log_ratio += jnp.where(is_near, logs - old_logs, 0).sum()
        return _Move(exchange, rows, jnp.where(exchange.keeps_count, log_ratio, -jnp.inf))

    def _ratio(
        self, config: Array, green: GreensFunction, modes: Array, is_flipped: Array
    ) -> Array:
        move = self._move(config, green, modes, is_flipped)
        ratio = jnp.exp(move.log_ratio) * move.exchange.sign(config)
        return ratio if jnp.iscomplexobj(self.orbitals) else ratio.real

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        configs = change._replace(old=change.new, new=change.old).apply(moved)
        move = jax.vmap(self._move)(configs, before.cache, change.sites, change.old != change.new)
        return Proposal(2 * move.log_ratio.real, move)

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        (entries, columns), move = before.cache, proposal.pending
        green = GreensFunction(
            jax.vmap(NewRows.applied)(move.rows, entries),
            jax.vmap(Exchange.columns_after)(move.exchange, columns),
        )
        return choose(accepted, Evaluation(before.log_density + proposal.log_ratio, green), before)


def _listed(is_chosen: Array, count: int) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """The first `count` places that are chosen, and which of them exist. No scatter finds them."""
    places = (jnp.cumsum(is_chosen) <= jnp.arange(count)[:, None]).sum(axis=1, dtype=jnp.int32)
    return jnp.minimum(places, len(is_chosen) - 1), places < len(is_chosen)
