"""Subsets of fixed size, drawn without replacement, and their exact inclusion probabilities."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Below this share of the range, redrawing repeats is cheaper than shuffling.
SMALL_SHARE = 0.25
TICKETS = 2**29
LARGEST_WEIGHTED_SIZE = 2**26


@functools.partial(jax.jit, static_argnums=(1, 2))
def uniform_subset(key: Array, size: int, count: int) -> Int[Array, " count"]:
    """A small draw replaces repeats until none is left, which treats every index alike."""
    if count > SMALL_SHARE * size:
        return jax.random.permutation(key, jnp.arange(size, dtype=jnp.int32))[:count]

    def redraw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, indices, repeated = carry
        key, fresh_key = jax.random.split(key)
        fresh = jax.random.randint(fresh_key, (count,), 0, size, jnp.int32)
        indices = jnp.where(repeated, fresh, indices)
        order = jnp.argsort(indices)
        again = jnp.diff(indices[order], prepend=-1) == 0
        return key, indices, jnp.zeros_like(repeated).at[order].set(again)

    start = key, jnp.zeros(count, jnp.int32), jnp.ones(count, bool)
    return jax.lax.while_loop(lambda carry: carry[2].any(), redraw, start)[1]


class Lottery(NamedTuple):
    """Inclusion probabilities min(1, c·weight) that sum to the count, by systematic sampling.

    The `heavy` first items of `order` are always kept. The others hold tickets on a circle, and
    the remaining picks are evenly spaced on it from a random start. Tickets are whole numbers, so
    rounding can neither repeat an item nor make its probability differ from the one reported.
    """

    order: Int[Array, " size"]
    heavy: Int[Array, ""]
    ends: Int[Array, " size"]  # of each item's run of tickets, in that order
    inverse_probabilities: Float[Array, " size"]

    def draw(self, key: Array, count: int) -> Int[Array, " count"]:
        slots, total = jnp.arange(count, dtype=jnp.int32), self.ends[-1]
        start = jax.random.randint(key, (), 0, total, jnp.int32)
        picks = (start + (slots - self.heavy) * (total // (count - self.heavy))) % total
        ranks = jnp.searchsorted(self.ends, picks, side="right")
        return self.order[jnp.where(slots < self.heavy, slots, ranks)]


@functools.partial(jax.jit, static_argnums=1)
def lottery(weights: Float[Array, " size"], count: int) -> Lottery:
    order = jnp.argsort(-weights).astype(jnp.int32)
    ranked = weights[order] / weights.max()
    tails, ranks = jnp.cumsum(ranked[::-1])[::-1], jnp.arange(len(ranked), dtype=jnp.int32)
    # The margin keeps every share of the circle narrower than the gap between two picks.
    certain = (count - ranks) * ranked > (1 - 1e-5 - 4 * count / TICKETS) * tails
    heavy = jnp.argmin(certain & (ranks < count - 1)).astype(jnp.int32)
    shares = jnp.where(tails[heavy] > 0, ranked / tails[heavy], 0)
    tickets = jnp.where(ranks < heavy, 0, (TICKETS * jnp.minimum(shares, 1)).astype(jnp.int32) + 1)
    ends = jnp.cumsum(tickets, dtype=jnp.int32)
    inverse = jnp.where(ranks < heavy, 1, ends[-1] / tickets.astype(float) / (count - heavy))
    return Lottery(order, heavy, ends, jnp.zeros_like(inverse).at[order].set(inverse))
