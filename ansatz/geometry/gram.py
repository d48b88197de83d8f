"""O O† for any model, with as little of the Jacobian O in memory as the model allows.

A block of samples is a list of groups of columns, whose arrays lead with (samples, parts). Each
group is taken less a constant near its mean, which the caller's exact centring removes again: in
float32, products of uncentred rows would lose the small eigenvalues.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.numerics.chunking import even_chunks, in_chunks, sum_chunks, take_chunk
from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import row_products, weighted_sum
from ansatz.numerics.sharding import Shards
from samplers.support.hardware import hardware

# Products are taken between strips of rows, so that those above the diagonal can be mirrored.
MOST_STRIPS = 4
NARROWEST_STRIP = 128
# Two strips of this many columns stay in a CPU's second-level cache.
COLUMNS_AT_ONCE = 2048
# From this many multiplications in a layer, the kernel saves more time than it takes to load.
KERNEL_WORK = 10**8

Pairs = list[tuple[int, int]]


class Written(NamedTuple):
    """Columns in full."""

    values: Array

    def mean(self, weights: Array) -> PyTree:
        return weighted_sum("s,spi->pi", weights, self.values)

    @staticmethod
    def products(strips: list["Written"], centres: list[Array], pairs: Pairs) -> list[Array]:
        return _paired([s.values - c for s, c in zip(strips, centres, strict=True)], pairs)


class Outer(NamedTuple):
    """The columns left ⊗ right, never formed: (l ⊗ r)·(l′ ⊗ r′) = (l·l′)(r·r′)."""

    left: Array
    right: Array

    def mean(self, weights: Array) -> PyTree:
        return [weighted_sum("s,spi->pi", weights, factor) for factor in self]

    @staticmethod
    def products(strips: list["Outer"], centres: list[PyTree], pairs: Pairs) -> list[Array]:
        """Of l ⊗ r − l̄ ⊗ r̄ = (l − l̄) ⊗ r + l̄ ⊗ (r − r̄)."""
        terms = [
            [(strip.left - left, strip.right), (left[None], strip.right - right)]
            for strip, (left, right) in zip(strips, centres, strict=True)
        ]
        return [
            _total(row_products(a, c) * row_products(b, d) for a, b in one for c, d in other)
            for one, other in ((terms[i], terms[j]) for i, j in pairs)
        ]


class Summed(NamedTuple):
    """The columns scale · Σₜ leftₜ ⊗ rightₜ, formed a few at a time."""

    left: Array
    right: Array
    scale: Array | None

    def mean(self, weights: Array) -> PyTree:
        return weighted_sum("s,spti,sptj->pij", weights, self.left, self.right)

    @staticmethod
    def products(strips: list["Summed"], centres: list[Array], pairs: Pairs) -> list[Array]:
        wide = centres[0].shape[1]
        by_turn = functools.partial(in_chunks, chunk_size=max(COLUMNS_AT_ONCE // wide, 1))

        def add(totals: list[Array], turn: PyTree) -> tuple[list[Array], None]:
            lefts, centres, scale = turn
            columns = []
            for left, strip, centre in zip(lefts, strips, centres, strict=True):
                # Written out, the sum is one vectorised kernel; as a product it is many small ones.
                terms = range(left.shape[1])
                formed = _total(left[:, t].T[..., None] * strip.right[:, t, None] for t in terms)
                columns.append((formed - centre) if scale is None else (formed - centre) * scale)
            return list(map(operator.add, totals, _paired(columns, pairs))), None

        shapes = [(len(strips[i].left), len(strips[j].left)) for i, j in pairs]
        zeros = [jnp.zeros(shape, centres[0].dtype) for shape in shapes]
        inputs = [strip.left.T for strip in strips], centres, strips[0].scale
        return jax.lax.scan(add, zeros, jax.tree.map(by_turn, inputs))[0]

    def square_by_kernel(self, centre: Array) -> Array | None:
        """The products of its own rows, part after part, or None if the kernel does not serve."""
        dtype, (samples, parts, _, narrow), wide = centre.dtype, self.left.shape, centre.shape[-1]
        rows = samples * parts
        is_large = rows**2 * narrow * wide >= KERNEL_WORK
        if not (
            is_large and dtype in (np.float32, np.float64) and can_call_kernels(in_double=False)
        ):
            return None
        from ansatz.geometry.summed_kernel import SIDE, TILE_ROWS, WIDTH, worker

        def in_vectors(factor: Array) -> Array:
            padding = [(0, -samples % (TILE_ROWS * WIDTH)), (0, 0), (0, 0), (0, 0)]
            factor = jnp.pad(factor.astype(dtype), padding)
            return factor.reshape(-1, WIDTH, *factor.shape[1:]).transpose(2, 0, 4, 3, 1)

        left, right = in_vectors(self.left), in_vectors(self.right)
        scale = jnp.ones((narrow, wide), dtype) if self.scale is None else self.scale.astype(dtype)
        vectors = parts * left.shape[1]
        threads = worker(dtype).threads(narrow * wide // SIDE**2, rows**2 * SIDE**2 // WIDTH)
        threads = min(
            threads, hardware().rows_that_fit(rows**2 * dtype.itemsize)
        )  # Each has a sum.
        shapes = (threads, vectors, vectors, WIDTH, WIDTH), (threads, vectors, SIDE**2, WIDTH)
        results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        tiles = worker(dtype).on_threads(0, (left, right, centre, scale), results, threads)[0]
        lower = jnp.tril(tiles.sum(axis=0).swapaxes(1, 2).reshape(vectors * WIDTH, -1))
        square = (lower + jnp.tril(lower, -1).T).reshape(parts, -1, parts, len(lower) // parts)
        return square[:, :samples, :, :samples].reshape(rows, rows)


Group = Written | Outer | Summed


def jacobian_products(
    groups_of: Callable[[Array], list[Group]],
    configs: Array,
    weights: Array,
    block_size: int,
    shards: Shards,
) -> Array:
    """Products of this device's rows with all rows, with axes (part, own sample, part, sample).

    groups_of: from a block of configurations to this device's share of their columns. A block takes
        up to `block_size` of each device's samples.
    """
    devices, share = shards.count, len(configs) // shards.count
    blocks, block_size = even_chunks(share, block_size)
    if blocks % 2 == 0 and not hardware().is_cpu:  # So that each block has equally many partners.
        blocks += 1
        block_size = math.ceil(share / blocks)
    if blocks == 1:
        groups = groups_of(configs)
        return shards.own_total(_tile(groups, None, [group.mean(weights) for group in groups]), 1)
    configs = configs.reshape(devices, share, -1).swapaxes(0, 1)

    @jax.jit
    def groups_in(block: Array) -> list[Group]:
        return groups_of(block.swapaxes(0, 1).reshape(devices * block_size, -1))

    def partial_means(block: tuple[Array, Array], counted: Array) -> list[PyTree]:
        return [g.mean(jnp.where(counted, block[1].T, 0).ravel()) for g in groups_in(block[0])]

    centres = sum_chunks(partial_means, (configs, weights.reshape(devices, share).T), block_size)
    leaves = jax.tree.leaves(centres)
    parts = len(leaves[0])

    def with_tile(products: Array, tile: Array, top: Array, left: Array) -> Array:
        own = shards.own_total(tile, 1).reshape(parts, block_size, parts, devices, block_size)
        zero = jnp.zeros_like(top)
        return jax.lax.dynamic_update_slice(products, own, (zero, top, zero, zero, left))

    def fill_row(i: Array, products: Array) -> Array:
        held_configs, top = take_chunk(configs, i, block_size)
        held = groups_in(held_configs)

        def fill_tile(j: Array, products: Array) -> Array:
            other_configs, start = take_chunk(configs, j, block_size)
            tile = _tile(held, groups_in(other_configs), centres)
            products = with_tile(products, tile, top, start)
            return with_tile(products, tile.conj().transpose(2, 3, 0, 1), start, top)

        def fill_round(distance: Array, products: Array) -> Array:
            return fill_tile((i + 1 + distance) % blocks, products)

        if hardware().is_cpu:
            products = jax.lax.fori_loop(jnp.zeros_like(i), i, fill_tile, products)
        else:  # The same pairs, in loops of known length.
            products = jax.lax.fori_loop(np.int32(0), np.int32(blocks // 2), fill_round, products)
        return with_tile(products, _tile(held, None, centres), top, top)

    empty = jnp.zeros((parts, share, parts, devices, share), jnp.result_type(*leaves))
    products = jax.lax.fori_loop(np.int32(0), np.int32(blocks), fill_row, empty)
    return products.reshape(parts, share, parts, -1)


def held_products(columns: list[Written], shards: Shards) -> Array:
    """The same, for a Jacobian that is in memory and centred already."""
    zeros = [jnp.zeros_like(group.values[0]) for group in columns]
    return shards.own_total(_tile(columns, None, zeros), 1)


@jax.jit
def _tile(groups: list[Group], others: list[Group] | None, centres: list[PyTree]) -> Array:
    """The products of one block's rows with another's, or with its own."""
    samples, parts = groups[0][0].shape[:2]
    cuts = 1 if others else max(min(MOST_STRIPS // parts, samples // NARROWEST_STRIP), 1)
    edges = [samples * cut // cuts for cut in range(cuts + 1)]
    places = [(slice(*edges[k : k + 2]), part) for part in range(parts) for k in range(cuts)]
    count = len(places)
    every = [(i, j) for i in range(count) for j in range(count)]
    pairs = [(i, count + j) for i, j in every] if others else [(i, j) for i, j in every if j <= i]

    totals, squares = list[Array](), list[Array]()
    for index, centre in enumerate(centres):
        group = groups[index]
        square = (
            group.square_by_kernel(centre) if isinstance(group, Summed) and not others else None
        )
        if square is not None:
            squares.append(square)
            continue
        blocks = [groups[index], others[index]] if others else [groups[index]]
        strips = [_strip(block, place) for block in blocks for place in places]
        # One group at a time, so that each reuses the memory of the one before.
        totals, strips = jax.lax.optimization_barrier((totals, strips))
        own = [jax.tree.map(operator.itemgetter(part), centre) for _, part in places * len(blocks)]
        products = blocks[0].products(strips, own, pairs)
        totals = list(map(operator.add, totals, products)) if totals else products
    if totals:
        found = {(i, j % count): total for (i, j), total in zip(pairs, totals, strict=True)}
        tiles = [found[i, j] if (i, j) in found else found[j, i].conj().T for i, j in every]
        squares.append(jnp.block([tiles[i * count : (i + 1) * count] for i in range(count)]))
    return _total(squares).reshape(parts, samples, parts, samples)


def _strip(group: Group, place: tuple[slice, int]) -> Group:
    if isinstance(group, Summed):
        return Summed(group.left[place], group.right[place], group.scale)
    return jax.tree.map(operator.itemgetter(place), group)


def _paired(strips: list[Array], pairs: Pairs) -> list[Array]:
    # Without the barrier XLA forms a strip anew, or transposed, for each product.
    matrices = [strip.reshape(len(strip), -1) for strip in jax.lax.optimization_barrier(strips)]
    return [row_products(matrices[i], matrices[j]) for i, j in pairs]


_total = functools.partial(functools.reduce, operator.add)
