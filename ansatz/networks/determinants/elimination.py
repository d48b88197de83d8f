"""The linear algebra of a determinant's Green's function, as CPU kernels.

That is G = Φ A⁻¹, where each row of A is a sum of a few rows of Φ. Column c of G belongs
to the row of A that is held there. Replacing rows of A multiplies its determinant by a minor.
"""

from typing import Any

import numpy as np

from ansatz.numerics.kernels.foreign import inlined, kernel, outer_kernel
from ansatz.numerics.kernels.lanes import WIDTH, filled, load, store, total

# The rows that are replaced in one pass through G.
BLOCK = 4
CACHE_LINE = 64
Array = np.ndarray
# The first, and one past the last.
Lanes = tuple[int, int]


@outer_kernel
def new_matrix(rows: int, orbitals: int, like: Array) -> Array:
    """Its rows are padded with zeros to whole lanes, and start on a line of the cache."""
    # Half a lane more, as rows a power of two apart would evict each other from the cache.
    width = orbitals + -orbitals % WIDTH + WIDTH // 2
    room = np.zeros(rows * width + CACHE_LINE, like.dtype)
    start = -np.int64(room.ctypes.data) % CACHE_LINE // like.itemsize
    return room[start : start + rows * width].reshape(rows, width)


@outer_kernel
def new_rows(orbitals: int, width: int, like: Array) -> Any:
    """Room for new rows of A: the rows of Φ in each, their weights, and the columns they take."""
    sources = np.zeros((orbitals, width), np.uint32)
    weights = np.zeros((orbitals, width), like.dtype)
    return sources, weights, np.zeros(orbitals, np.uint32), new_matrix(BLOCK, orbitals, like)


@inlined
def squared(number: Any) -> float:
    return number.real * number.real + number.imag * number.imag


@inlined
def _inverse(number: Any) -> Any:
    return np.conj(number) * (1 / squared(number))


@inlined
def add_multiple(row: Array, factor: Any, other: Array) -> None:
    for j in range(len(other)):
        row[j] += factor * other[j]


@inlined
def _add_one(row: Array, factor: Any, other: Array, lanes: Lanes) -> None:
    """row += factor · other, in these lanes."""
    if isinstance(factor, complex):
        for n in range(np.uint64(lanes[0] * WIDTH), np.uint64(lanes[1] * WIDTH)):
            row[n] += factor * other[n]
    else:
        for lane in range(lanes[0], lanes[1]):
            store(row, lane, load(row, lane) + filled(factor) * load(other, lane))


@inlined
def _scale(row: Array, factor: Any, lanes: Lanes) -> None:
    if isinstance(factor, complex):
        for n in range(np.uint64(lanes[0] * WIDTH), np.uint64(lanes[1] * WIDTH)):
            row[n] *= factor
    else:
        for lane in range(lanes[0], lanes[1]):
            store(row, lane, filled(factor) * load(row, lane))


@inlined
def _add_four(row: Array, factors: Any, block: Array, lanes: Lanes) -> None:
    """row += factors · block, in these lanes."""
    a, b, c, d = factors
    if isinstance(a, complex):
        for n in range(np.uint64(lanes[0] * WIDTH), np.uint64(lanes[1] * WIDTH)):
            row[n] += a * block[0, n] + b * block[1, n] + c * block[2, n] + d * block[3, n]
    else:
        for lane in range(lanes[0], lanes[1]):
            sums = load(row, lane) + filled(a) * load(block[0], lane)
            sums = sums + filled(b) * load(block[1], lane) + filled(c) * load(block[2], lane)
            store(row, lane, sums + filled(d) * load(block[3], lane))


@inlined
def _is_zero(block: Array, lane: int) -> bool:
    if isinstance(block[0, 0], complex):
        return not block[:, lane * WIDTH : (lane + 1) * WIDTH].any()
    else:
        a, b = load(block[0], lane), load(block[1], lane)
        c, d = load(block[2], lane), load(block[3], lane)
        return total(a * a + b * b + c * c + d * d) == 0


@inlined
def _lanes_in_use(block: Array) -> Lanes:
    """Orbitals of one spin leave the other's columns empty."""
    first, last = 0, block.shape[1] // WIDTH
    while first < last and _is_zero(block, first):
        first += 1
    while first < last and _is_zero(block, last - 1):
        last -= 1
    return first, last


@kernel
def _reduce(block: Array, count: int, columns: Array, lanes: Lanes) -> Any:
    """Gauss–Jordan elimination, which moves each row's best column to its place in `columns`.

    With K the block in those columns, it leaves K⁻¹ (block − 1) and returns ± det K.
    """
    product = block.dtype.type(1)
    for a in range(count):
        best, largest, row = a, 0.0, block[a]
        for other in range(a, len(columns)):
            size = squared(row[columns[other]])
            best, largest = (other, size) if size > largest else (best, largest)
        columns[a], columns[best] = columns[best], columns[a]
        pivot = row[columns[a]]
        if pivot == 0:
            return pivot
        product *= pivot if best == a else -pivot
        row[columns[a]], inverse = 1, _inverse(pivot)
        _scale(row, inverse, lanes)
        for b in range(count):
            if b != a:
                factor, block[b, columns[a]] = block[b, columns[a]], 0
                _add_one(block[b], -factor, row, lanes)
    for a in range(count):
        for b in range(count):
            block[a, columns[b]] = (a == b) - block[a, columns[b]]
    return product


@kernel
def _subtract(green: Array, block: Array, columns: Array, lanes: Lanes) -> None:
    """green −= green[:, columns] · block. Rows of the block beyond its columns are zero."""
    most = len(columns) - 1
    i, j, k, m = columns[0], columns[min(1, most)], columns[min(2, most)], columns[min(3, most)]
    if most == 0:
        for r in range(len(green)):
            if green[r, i] != 0:
                _add_one(green[r], -green[r, i], block[0], lanes)
        return
    for r in range(len(green)):
        a, b, c, d = green[r, i], green[r, j], green[r, k], green[r, m]
        if squared(a) + squared(b) + squared(c) + squared(d) != 0:
            _add_four(green[r], (-a, -b, -c, -d), block, lanes)


@kernel
def replace(green: Array, rows: Any, count: int, drops_used: bool) -> complex:
    """Put the first `count` new rows in their columns, in the best order. Returns the minor's log.

    drops_used: `green` starts with the new rows themselves, which are not kept up to date.
    """
    sources, weights, columns, block = rows
    log_modulus, phase, every = 0.0, 1 + 0j, (0, block.shape[1] // WIDTH)
    for first in range(0, count, BLOCK):
        size = min(BLOCK, count - first)
        for a in range(BLOCK):
            for j in range(block.shape[1]):
                block[a, j] = 0
        for a in range(size):
            for k in range(sources.shape[1]):
                _add_one(block[a], weights[first + a, k], green[sources[first + a, k]], every)
        lanes = _lanes_in_use(block)
        product = _reduce(block, size, columns[first:count], lanes)
        if product == 0:
            return complex(-np.inf, 0)
        kept = green[first + size if drops_used else 0 :]
        _subtract(kept, block, columns[first : first + size], lanes)
        modulus = np.sqrt(squared(product))
        log_modulus, phase = log_modulus + np.log(modulus), phase * product * (1 / modulus)
    return complex(log_modulus, np.arctan2(phase.imag, phase.real))


@inlined
def _subtract_in_fours(row: Array, factor: Any, other: Array, count: int) -> None:
    """From at least `count` entries. Too few to pay for a loop that the compiler lays out."""
    for block in range((count + 3) >> 2):
        i, j = np.uint64(4 * block), np.uint64(4 * block + 1)
        k, m = np.uint64(4 * block + 2), np.uint64(4 * block + 3)
        a, b = row[i] - factor * other[i], row[j] - factor * other[j]
        c, d = row[k] - factor * other[k], row[m] - factor * other[m]
        row[i], row[j], row[k], row[m] = a, b, c, d


@inlined
def minor(green: Array, rows: Any, count: int, room: Array) -> Any:
    """The factor by which `replace` would change the determinant, with each row in its column."""
    sources, weights, columns, _ = rows
    product = green.dtype.type(1)
    if count == 1 and sources.shape[1] == 1:
        return weights[0, 0] * green[sources[0, 0], columns[0]]
    for b in range(0, count, BLOCK):  # Four sums at once, as each waits for its own last term.
        i, j = columns[b], columns[min(b + 1, count - 1)]
        k, m = columns[min(b + 2, count - 1)], columns[min(b + 3, count - 1)]
        for a in range(count):
            first = second = third = fourth = green.dtype.type(0)
            for slot in range(sources.shape[1]):
                weight, row = weights[a, slot], green[sources[a, slot]]
                first, second = first + weight * row[i], second + weight * row[j]
                third, fourth = third + weight * row[k], fourth + weight * row[m]
            room[a, b], room[a, b + 1] = first, second
            room[a, b + 2], room[a, b + 3] = third, fourth
    for last in range(count - 1, -1, -1):
        best, largest = last, squared(room[last, last])
        for a in range(last):
            if squared(room[a, last]) > 4 * largest:
                best, largest = a, squared(room[a, last])
        if best != last:
            product = -product
            for b in range(last + 1):
                room[best, b], room[last, b] = room[last, b], room[best, b]
        product *= room[last, last]
        if largest == 0:
            break
        inverse = _inverse(room[last, last])
        for a in range(last):
            factor = room[a, last] * inverse
            _subtract_in_fours(room[a], factor, room[last], last)
    return product
