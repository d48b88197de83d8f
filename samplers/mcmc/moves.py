"""Local changes of discrete configurations, and the proposal that draws among them.

A site with d levels holds one of −(d−1), −(d−3), …, d−1, so ±1 when d = 2.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from samplers.support.hardware import hardware
from samplers.support.pytree import pytree, static

CONFIG_DTYPE = np.int32

# Drawing a few moves and keeping the first allowed one needs no running sum over the table.
CANDIDATES = 6


def level_values(levels: int) -> np.ndarray:
    """The values a site can hold, in increasing order."""
    return np.arange(1 - levels, levels, 2, dtype=CONFIG_DTYPE)


def level_index(values: Any, levels: int) -> Any:
    """The position of each value in `level_values`."""
    return (values + (levels - 1)) >> 1


class Change(NamedTuple):
    """New values for a few sites of each configuration. Padding has `old == new`."""

    sites: Int[Array, "*batch width"]
    old: Int[Array, "*batch width"]
    new: Int[Array, "*batch width"]

    @property
    def is_move(self) -> Bool[Array, "*batch"]:
        """Whether anything changes. Written out, it joins the kernel before it."""
        changed = self.old != self.new
        return functools.reduce(operator.or_, (changed[..., k] for k in range(changed.shape[-1])))

    def apply(self, configs: Int[Array, "*batch sites"]) -> Int[Array, "*batch sites"]:
        everywhere = jnp.arange(configs.shape[-1], dtype=self.sites.dtype)
        for k in range(self.sites.shape[-1]):
            step = (self.new - self.old)[..., k, None]
            configs = configs + jnp.where(everywhere == self.sites[..., k, None], step, 0)
        return configs


@pytree
class Moves:
    """A table of moves: row m raises site `sites[m, k]` by `shifts[m, k]` levels.

    A shift of 0 pads a row. With two levels a nonzero shift is a flip, whichever way is open, and
    `antiparallel` restricts every row to the exchange of two opposite values.

    As a Metropolis proposal the table must hold the reverse of each of its moves. It is `balanced`
    if no move changes how many are allowed.

    pairs: the most pairs of sites (2i, 2i + 1) that a row changes, or 0 if that is not known.
    """

    sites: Int[Array, "moves width"]
    shifts: Int[Array, "moves width"]
    levels: int = static()
    antiparallel: bool = static(default=False)
    balanced: bool = static(default=False)
    pairs: int = static(default=0)

    def __len__(self) -> int:
        return len(self.sites)

    @property
    def always_allowed(self) -> bool:
        return self.levels == 2 and not self.antiparallel

    @property
    def candidates(self) -> int:
        """How many moves a proposal draws."""
        return 1 if self.always_allowed else CANDIDATES

    def drawn(self, bits: Array) -> Array:
        """Candidates for `propose`, from random bits."""
        return (bits % len(self)).astype(jnp.int32)

    def shifted(self, old: Any, shifts: Any) -> Any:
        """The values after a shift, in NumPy or JAX. Above two levels they may leave the range."""
        if self.levels == 2:
            return old * (1 - 2 * (shifts != 0).astype(old.dtype))
        return old + 2 * shifts

    @jax.jit  # A proposal calls it for each candidate, and so it is traced once.
    def change(self, configs: Int[Array, "batch sites"], move: Int[Array, " batch"]) -> Change:
        """What its own move does to each configuration. A forbidden move changes nothing."""
        sites, shifts = jnp.asarray(self.sites)[move], jnp.asarray(self.shifts)[move]
        old = jnp.take_along_axis(configs, sites, axis=-1, mode="promise_in_bounds")
        allowed = self._allows(old.T, shifts.T)
        return Change(sites, old, jnp.where(allowed[:, None], self.shifted(old, shifts), old))

    def changes(self, configs: Int[Array, "batch sites"]) -> Change:
        """What every move would do, allowed or not.

        `sites` has axes (move, width), and `old` and `new` have axes (batch, move, width).
        """
        old = configs[:, self.sites]
        return Change(self.sites, old, self.shifted(old, self.shifts))

    def _allows(self, old: Array, shifts: Array) -> Bool[Array, "..."]:
        """Whether moves are possible; the leading axis runs over the sites of a move."""
        if self.antiparallel:
            return old[0] != old[1]
        return functools.reduce(operator.and_, abs(self.shifted(old, shifts)) < self.levels)

    def log_chance(self, configs: Int[Array, "chains sites"]) -> Float[Array, " chains"]:
        """log q, up to a constant, where q is the chance of proposing one given allowed move.

        With a fraction f of the table allowed and R candidates, q ∝ (1 − (1 − f)ᴿ) / f.
        """
        if self.always_allowed or self.balanced:
            return jnp.zeros(len(configs), jnp.float32)
        by_site = hardware().apart(configs.T.astype(jnp.int8))
        allowed = self._allows(by_site[self.sites.T], self.shifts.T[..., None])
        return self.log_chance_at(1 - allowed.sum(axis=0, dtype=jnp.float32) / len(self))

    def log_chance_at(self, forbidden: Float[Array, "..."]) -> Float[Array, "..."]:
        """The same, where this share of the table is forbidden."""
        return jnp.log(jnp.polyval(jnp.ones(CANDIDATES, jnp.float32), forbidden))

    def permits(self, configs: Any, chosen: Any = slice(None)) -> Any:
        """Whether each allowed move also keeps to any conditions, with axes (move, batch)."""
        return True

    def propose(
        self, candidates: Int[Array, "_ chains"], configs: Int[Array, "chains sites"]
    ) -> Change:
        """Take each chain's first allowed candidate; with none, the chain stays."""
        return self.change(configs, self.first_allowed(candidates, configs))

    def first_allowed(self, candidates: Array, configs: Array) -> Int[Array, " chains"]:
        move = candidates[-1]
        for candidate in candidates[:-1][::-1]:
            move = jnp.where(self.change(configs, candidate).is_move, candidate, move)
        return move


def move_table(rows: list[tuple[tuple[int, int], ...]], levels: int, antiparallel: bool) -> Moves:
    """Build a table from rows of (site, shift) pairs, padded to one width."""
    width = max(map(len, rows), default=1)
    padded = [row + ((0, 0),) * (width - len(row)) for row in rows]
    table = np.array(padded, np.int32).reshape(len(rows), width, 2)
    pairs = max((len({site // 2 for site, shift in row if shift}) for row in rows), default=0)
    return Moves(table[..., 0], table[..., 1], levels, antiparallel and levels == 2, pairs=pairs)  # type: ignore[arg-type]
