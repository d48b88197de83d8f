"""Conditions that a configuration must meet, and moves that keep to them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from scipy import sparse

from samplers.mcmc.moves import Change, Moves, level_index
from samplers.support.pytree import pytree


@pytree
class Conditions:
    """Rows of low ≤ Σₜ Π_f factors[t, f, level of sites[t, f]] ≤ high.

    sites has axes (..., row, term, factor), and factors a further one over the levels.
    """

    sites: Any
    factors: Any
    low: Any
    high: Any

    def hold(self, configs: Any) -> Any:
        """Whether all rows do, with axes (..., batch), in NumPy or JAX."""
        xp = configs.__array_namespace__()
        levels = level_index(configs.T, self.factors.shape[-1])[self.sites]
        values = xp.asarray(self.factors)[..., :1]
        for level in range(1, self.factors.shape[-1]):
            values = xp.where(levels == level, self.factors[..., level, None], values)
        totals = values.prod(axis=-2).sum(axis=-2)
        return ((totals >= self.low[..., None]) & (totals <= self.high[..., None])).all(axis=-2)

    def rows_changed_by(self, moves: Moves) -> Int[np.ndarray, "moves rows"]:
        """For each move, the rows that read its sites. The padding repeats row 0."""
        size = max(self.sites.max(), np.max(moves.sites)) + 1

        def incidence(sites: np.ndarray, counts: np.ndarray) -> sparse.csr_array:
            owners = np.nonzero(counts)[0]
            return sparse.csr_array(
                (np.ones(len(owners)), (owners, sites[counts])), (len(sites), size)
            )

        moved = incidence(np.asarray(moves.sites), np.asarray(moves.shifts) != 0)
        read = incidence(self.sites, np.ptp(self.factors, axis=-1) > 0)
        touched = (moved @ read.T).tolil().rows
        width = max(*map(len, touched), 1)
        return np.array([row + [0] * (width - len(row)) for row in touched])

    def after(self, moves: Moves, rows: Int[np.ndarray, "moves rows"]) -> "Conditions":
        """For each move: its `rows` on the new configuration, as functions of the old one."""
        sites, levels = self.sites[rows], self.factors.shape[-1]
        shifts = np.zeros(sites.shape, int)
        for site, shift in zip(np.transpose(moves.sites), np.transpose(moves.shifts), strict=True):
            shifts += (sites == site[:, None, None, None]) * shift[:, None, None, None]
        reached = (np.arange(levels) + shifts[..., None]) % levels
        factors = np.take_along_axis(self.factors[rows], reached, axis=-1)
        return Conditions(sites, factors, self.low[rows], self.high[rows])


@pytree
class GuardedMoves(Moves):
    """Moves that are rejected where they would break a condition.

    guards: `Conditions.after` these moves.
    """

    guards: tuple[Conditions, ...] = ()

    def permits(self, configs: Any, chosen: Any = slice(None)) -> Any:
        own = jax.tree.map(lambda table: table[chosen], self.guards)
        return functools.reduce(operator.and_, (guard.hold(configs) for guard in own))

    def propose(self, candidates: Array, configs: Array) -> Change:
        move, table = self.first_allowed(candidates, configs), jax.tree.map(jnp.asarray, self)
        permitted = jax.vmap(table.permits)(configs[:, None], move)
        change = self.change(configs, move)
        return change._replace(new=jnp.where(permitted, change.new, change.old))
