"""A proposal that draws only among the moves that are possible, so that none is wasted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from samplers.mcmc.moves import Change, Moves, move_table
from samplers.support.pytree import pytree


@pytree
class Hops(Moves):
    """Moves with one direction each. A proposal is equally likely to be any that is possible.

    lowest, highest: for each site of a move, the values from which it can be made. A site with a
        shift of 0 may have such bounds too.
    """

    lowest: Any = None
    highest: Any = None

    @property
    def candidates(self) -> int:
        return 1

    def drawn(self, bits: Array) -> Array:
        """Large random numbers, as how many moves are possible is not yet known."""
        return (bits >> 1).astype(jnp.int32)

    def possible(self, configs: Int[Array, "chains sites"]) -> Bool[Array, "moves chains"]:
        old = configs.T.astype(jnp.int8)[self.sites]
        return ((old >= self.lowest[..., None]) & (old <= self.highest[..., None])).all(axis=1)

    def log_chance(self, configs: Array) -> Float[Array, " chains"]:
        return -jnp.log(jnp.maximum(self.possible(configs).sum(axis=0, dtype=jnp.float32), 1))

    def propose(self, candidates: Array, configs: Array) -> Change:
        counts = jax.lax.associative_scan(jnp.add, self.possible(configs).astype(jnp.int32))
        rank = candidates[0] % jnp.maximum(counts[-1], 1)
        change = self.change(configs, (counts[:-1] <= rank).sum(axis=0, dtype=jnp.int32))
        return change._replace(new=jnp.where(counts[-1, :, None] > 0, change.new, change.old))


def value_bounds(shifts: Any, levels: Any) -> tuple[Any, Any]:
    """The lowest and the highest value from which each shift stays within the levels."""
    return 1 - levels - 2 * shifts * (shifts < 0), levels - 1 - 2 * shifts * (shifts > 0)


def hop_table(
    rows: list[tuple[tuple[int, int], ...]], levels: int, site_levels: np.ndarray | None = None
) -> Hops:
    """From rows of (site, shift) pairs. A site that is listed with no shift must be empty.

    site_levels: of each site, if some have fewer than `levels`.
    """
    moves = move_table(rows, levels, antiparallel=False)
    shifts, own = (
        np.asarray(moves.shifts),
        levels if site_levels is None else site_levels[moves.sites],
    )
    (lowest, highest), top = value_bounds(shifts, own), own - 1
    is_listed = np.arange(shifts.shape[1]) < np.array([*map(len, rows)])[:, None]
    highest = np.where(is_listed & (shifts == 0), -top, highest)
    return Hops(**vars(moves), lowest=lowest.astype(np.int8), highest=highest.astype(np.int8))
