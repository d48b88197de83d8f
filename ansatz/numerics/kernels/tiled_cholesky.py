"""Cholesky's solve on a CPU's cores, in square tiles.

OpenBLAS's own threads spin while they wait for each other, which makes two runs on the same cores
ten times slower. Here each tile is one thread's call of BLAS. The tiles are the same for any
number of threads, and so is every bit of the result.

BLAS reads a matrix by columns. To it, the rows of L here are the columns of U, with U†U = conj(A).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numba import carray

from ansatz.numerics.kernels.foreign import data, from_scipy, kernel, length, outer_kernel, workers

COLUMN, SUBSTITUTE = range(2)
# Larger tiles make faster products, and leave fewer for the threads to share.
SMALLEST_TILE, LARGEST_TILE, FEWEST_TILES = 64, 256, 16

_dgemm, _zgemm = (from_scipy("blas", name, 13) for name in ("dgemm", "zgemm"))
_dtrsm, _ztrsm = (from_scipy("blas", name, 11) for name in ("dtrsm", "ztrsm"))
_dtrsv, _ztrsv = (from_scipy("blas", name, 8) for name in ("dtrsv", "ztrsv"))
_dpotrf, _zpotrf = (from_scipy("lapack", name, 5) for name in ("dpotrf", "zpotrf"))


@outer_kernel
def _scratch() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Room for the arguments of BLAS, which takes them all by address."""
    letters = np.array([ord("C"), ord("N"), ord("U"), ord("L")], np.int32)
    return np.zeros(5, np.int32), letters, np.array([-1.0, 0.0, 1.0, 0.0])


@kernel
def _addresses(numbers: np.ndarray) -> Any:
    """Of the first four."""
    first, step = np.intp(numbers.ctypes.data), numbers.itemsize
    return first, first + step, first + 2 * step, first + 3 * step


@kernel
def _fill_tile(problem: Any, top: int, left: int, tile: int, scratch: Any) -> None:
    """One tile of L, from those to its left, and from the row of tiles that ends above it."""
    (matrix, factor, shift), (counts, letters, numbers) = problem, scratch
    size, is_complex = len(matrix), matrix.itemsize == 16
    height, width = min(tile, size - top), min(tile, size - left)
    for row in range(top, top + height):
        source, copy = matrix[row, left : left + width], factor[row, left : left + width]
        for column in range(width):
            copy[column] = source[column]
        if top == left:
            factor[row, row] += shift

    counts[0], counts[1], counts[2], counts[3], counts[4] = width, height, left, factor.shape[1], 0
    columns, rows, depth, stride = _addresses(counts)
    adjoint, as_it_is, upper, from_left = _addresses(letters)
    minus_one, _, one, _ = _addresses(numbers)
    own, above = np.intp(factor[top].ctypes.data), np.intp(factor[left].ctypes.data)
    this, diagonal = own + left * matrix.itemsize, above + left * matrix.itemsize

    shape = (adjoint, as_it_is, columns, rows, depth)
    arrays = (minus_one, above, stride, own, stride, one, this, stride)
    _zgemm(*(shape + arrays)) if is_complex else _dgemm(*(shape + arrays))
    if top == left:
        root = (upper, columns, this, stride, stride + 4)
        _zpotrf(*root) if is_complex else _dpotrf(*root)
        if counts[4]:
            factor[top, top] = np.nan
    else:
        form = (from_left, upper, adjoint, as_it_is, columns, rows)
        blocks = (one, diagonal, stride, this, stride)
        _ztrsm(*(form + blocks)) if is_complex else _dtrsm(*(form + blocks))


@outer_kernel
def _fill_column(frame: int, thread: int, like: np.ndarray) -> None:
    """One thread's tiles below a diagonal one. Thread 0 also gets the next diagonal one ready."""
    size = length(frame, 0, 0)
    matrix = carray(data(frame, 0), (size, size), like.dtype)
    shift = carray(data(frame, 2), 1, np.float64)[0]
    left, tile, threads = carray(data(frame, 3), 3, np.int64)
    factor = carray(data(frame, 4), (size, length(frame, 4, 1)), like.dtype)
    problem, scratch = (matrix, factor, shift), _scratch()
    for turn, top in enumerate(range(left + tile, size, tile)):
        # The first tile counts twice, for the diagonal one that follows it.
        if (turn + (turn >= threads)) % threads == thread:
            if left >= 0:
                _fill_tile(problem, top, left, tile, scratch)
            if turn == 0:
                _fill_tile(problem, top, top, tile, scratch)


@outer_kernel
def _substitute(frame: int, like: np.ndarray, scratch: Any) -> None:
    """(U†U)⁻¹ b, in place."""
    counts, letters, _ = scratch
    counts[0], counts[1], counts[2] = length(frame, 0, 0), length(frame, 0, 1), 1
    (size, stride, step, _), (adjoint, as_it_is, upper, _) = _addresses(counts), _addresses(letters)
    factor = np.intp(carray(data(frame, 0), 1, like.dtype).ctypes.data)
    vector = np.intp(carray(data(frame, 2), 1, like.dtype).ctypes.data)
    for form in (adjoint, as_it_is):
        arguments = (upper, form, as_it_is, size, factor, stride, vector, step)
        _ztrsv(*arguments) if like.itemsize == 16 else _dtrsv(*arguments)


def _operate(frame: int, operation: int, thread: int, last: int, like: np.ndarray) -> None:
    if operation == COLUMN:
        _fill_column(frame, thread, like)
    else:
        _substitute(frame, like, _scratch())


_worker = workers("cholesky", _operate)


def solve(matrix: Array, target: Array, shift: Array) -> Array:
    """(matrix + shift)⁻¹ target in double precision, or NaN if that matrix is not positive."""
    size, worker = len(matrix), _worker(matrix.dtype)
    wanted = size // FEWEST_TILES // SMALLEST_TILE * SMALLEST_TILE
    tile = int(np.clip(wanted, SMALLEST_TILE, LARGEST_TILE))
    tiles = -(-size // tile)
    threads = worker.threads(tiles // 2, size * tile**2)

    def numbers(column: Any) -> Array:
        return jnp.array([column * tile, tile, threads], jnp.int64)

    def fill(column: Array, factor: Array) -> Array:
        operands = matrix, factor, shift, numbers(column)
        return worker.on_threads(COLUMN, operands, [factor], threads, in_place=[1])[0]

    # Rows that lie a power of two apart would compete for the same lines of the cache.
    room = jax.ShapeDtypeStruct((size, size // 16 * 16 + 24), matrix.dtype)
    # The first tile has no factor to go on from. The upper half is never touched, or paged in.
    (begun,) = worker.on_threads(COLUMN, (matrix, 0, shift, numbers(-1)), [room], threads=1)
    factor = jax.lax.fori_loop(0, tiles - 1, fill, begun)
    operands = factor, target.conj()
    return worker.on_threads(SUBSTITUTE, operands, [target], threads=1, in_place=[1])[0].conj()
