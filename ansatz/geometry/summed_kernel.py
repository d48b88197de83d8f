"""A CPU's kernel for the products of a dense layer's columns, Σₜ leftₜ ⊗ rightₜ, in real numbers.

A vector holds one column for 16 samples. Each thread forms its own columns, in panels that stay in
its cache, and adds up their products.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from ansatz.numerics.kernels.foreign import data, kernel, length, workers
from ansatz.numerics.kernels.lanes import WIDTH, filled, load, store
from ansatz.numerics.kernels.vectors import Vector, tile_columns, tile_of_products

LEFT, RIGHT, CENTRE, SCALE, TOTALS, PANELS = range(6)
# A panel takes so many entries of each factor, and a tile of products so many vectors of samples.
SIDE, TILE_ROWS = 16, 2


@intrinsic
def _add_tile(typing_context: Any, total: Any, left: Any, right: Any, count: Any) -> Any:
    """total[i, j] += Σₖ left[i, k] · (lane j of right[k]), over the first `count` columns k."""
    dtype = np.dtype(total.dtype.name)
    columns = tile_columns(dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = zip(signature.args[:3], arguments[:3], strict=True)
        total, left, right = (
            context.make_array(kind)(context, builder, x).data for kind, x in arrays
        )
        count = arguments[3]

        def at(array: Any, vector: Any, offset: int) -> Any:
            first = builder.mul(vector, count.type(WIDTH))
            return builder.gep(array, [builder.add(first, count.type(offset))])

        for lane in range(0, WIDTH, columns):
            factors = (
                lambda k, i: Vector.loaded(builder, at(left, k, i * SIDE**2 * WIDTH), dtype),
                lambda k, j, lane=lane: Vector.filled(builder, at(right, k, lane + j), dtype),
            )
            sums = tile_of_products(builder, dtype, (TILE_ROWS, columns), count, factors)
            for (i, j), found in zip(np.ndindex(TILE_ROWS, columns), sums, strict=True):
                address = at(total, count.type(i * WIDTH + lane + j), 0)
                (found + Vector.loaded(builder, address, dtype)).store(address)

    return types.void(total, left, right, types.intp), generate


@kernel
def _form(
    left: np.ndarray,
    right: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    corner: Any,
    panel: np.ndarray,
) -> int:
    """One vector's columns, from this corner of the layer. It returns their count."""
    count, (narrow, wide), terms = 0, scale.shape, left.shape[1]
    for i in range(corner[0], min(corner[0] + SIDE, narrow)):
        for j in range(corner[1], min(corner[1] + SIDE, wide)):
            column = filled(-centre[i, j])
            for term in range(terms):
                column = column + load(left, i * terms + term) * load(right, j * terms + term)
            store(panel, count, column * filled(scale[i, j]))
            count += 1
    return count


def _operate(frame: int, operation: int, thread: int, stop: int, like: np.ndarray) -> None:
    """The factors have the axes (part, vector, entry, term, lane). Only a triangle is summed."""
    parts, share, narrow = length(frame, LEFT, 0), length(frame, LEFT, 1), length(frame, LEFT, 2)
    terms, wide = length(frame, LEFT, 3), length(frame, RIGHT, 2)
    threads, vectors = length(frame, PANELS, 0), parts * share
    left = numba.carray(data(frame, LEFT), (vectors, narrow, terms, WIDTH), like.dtype)
    right = numba.carray(data(frame, RIGHT), (vectors, wide, terms, WIDTH), like.dtype)
    centre = numba.carray(data(frame, CENTRE), (parts, narrow, wide), like.dtype)
    scale = numba.carray(data(frame, SCALE), (narrow, wide), like.dtype)
    shape = threads, vectors, vectors, WIDTH * WIDTH
    total = numba.carray(data(frame, TOTALS), shape, like.dtype)[thread]
    panel = numba.carray(data(frame, PANELS), (threads, vectors, SIDE**2 * WIDTH), like.dtype)[
        thread
    ]

    total.reshape(-1)[:] = 0
    across = -(-wide // SIDE)
    panels = -(-narrow // SIDE) * across
    for number in range(panels * thread // threads, panels * (thread + 1) // threads):
        corner, count = (number // across * SIDE, number % across * SIDE), 0
        for own in range(vectors):
            count = _form(left[own], right[own], centre[own // share], scale, corner, panel[own])
        for top in range(0, vectors, TILE_ROWS):
            for other in range(top, vectors):
                _add_tile(total[other, top], panel[top], panel[other], count)


worker = workers("gram", _operate)
