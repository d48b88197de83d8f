"""The operations of `tables.py` as CPU kernels, which skip what that file can only mask.

Exchanges are delayed: a table stands for `table − Σₘ left[m] ⊗ right[m]` until a few have gathered,
and one matrix product applies them all.
"""

from typing import Any

import numpy as np
from numba import carray

from ansatz.networks.pairs.tables import Operation
from ansatz.numerics.kernels.drift import keeps_digits, passes_node
from ansatz.numerics.kernels.foreign import (
    data,
    inlined,
    kernel,
    length,
    outer_kernel,
    product_scratch,
    subtract_products,
    workers,
)

DELAY = 4
# OpenBLAS takes a lock for each product, for which threads with small tables would queue.
MOST_BYTES_WITHOUT_BLAS = 2**13
AMPLITUDES, DERIVATIVES, TABLES, RATIOS, EXCHANGE, SWEEP, HOP = map(int, Operation)
Array = np.ndarray


@outer_kernel
def _workspace(size: int, like: Array) -> Any:
    """The delayed exchanges, their count, and room for BLAS."""
    left, right = np.zeros((DELAY, size), like.dtype), np.zeros((DELAY, size), like.dtype)
    return left, right, np.zeros(1, np.int64), product_scratch()


@kernel
def _take_column(table: Array, column: int, left: Array, right: Array, count: int) -> None:
    """Move a column, with the delayed exchanges applied, from the table to `left[count]`."""
    a, b, c = right[0, column], right[1, column], right[2, column]
    for i in range(len(table)):
        left[count, i] = table[i, column] - a * left[0, i] - b * left[1, i] - c * left[2, i]
        table[i, column] = 0
    right[0, column] = right[1, column] = right[2, column] = 0


@kernel
def _take_row(table: Array, row: int, column: int, left: Array, right: Array, count: int) -> Any:
    """Complete the exchange that `_take_column` began, and return its pivot."""
    pivot, source, taken = left[count, row], table[row], right[count]
    inverse = np.conj(pivot) * (1 / _squared(pivot))
    left[count, row] = 0
    a, b, c = left[0, row], left[1, row], left[2, row]
    for j in range(len(source)):
        source[j] -= a * right[0, j] + b * right[1, j] + c * right[2, j]
    for j in range(len(source)):
        taken[j] = source[j] * inverse
        source[j] = 0
    left[0, row] = left[1, row] = left[2, row] = 0
    left[count, row], taken[column] = 1, -inverse
    return pivot


@kernel
def _clear(matrix: Array) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


@kernel
def _squared(number: Any) -> float:
    return number.real * number.real + number.imag * number.imag


@kernel
def _subtract_delayed(table: Array, left: Array, right: Array) -> None:
    for i in range(len(table)):
        a, b, c, d = left[0, i], left[1, i], left[2, i], left[3, i]
        for j in range(len(table)):
            table[i, j] -= a * right[0, j] + b * right[1, j] + c * right[2, j] + d * right[3, j]


@kernel
def _settle(table: Array, work: Any) -> None:
    """Apply the delayed exchanges."""
    left, right, delayed, scratch = work
    if delayed[0]:
        if table.size * table.itemsize > MOST_BYTES_WITHOUT_BLAS:
            subtract_products(table, left, right, delayed[0], scratch)
        else:
            _subtract_delayed(table, left, right)
        _clear(left)
        _clear(right)
        delayed[0] = 0


@kernel
def _exchange(
    table: Array, places: Array, dependent: Array, independent: Array, is_skew: bool, work: Any
) -> complex:
    """Exchange all of these variables. Returns the log of their block's determinant or Pfaffian."""
    left, right, delayed, _ = work
    log_modulus, product = 0.0, 1 + 0j
    for step in range(len(dependent)):
        column, count = places[independent[step]], delayed[0]
        _take_column(table, column, left, right, count)

        partner = step ^ 1 if is_skew else step
        is_forced = partner < step
        if not is_forced:
            best, largest = partner, 0.0
            for other in range(partner, len(dependent)):
                size = _squared(left[count, places[dependent[other]]])
                if size > largest:
                    best, largest = other, size
            dependent[partner], dependent[best] = dependent[best], dependent[partner]
            if is_skew:
                independent[partner], independent[best] = independent[best], independent[partner]
            if (best != partner) != is_skew:
                product = -product

        row = places[dependent[partner]]
        pivot = _take_row(table, row, column, left, right, count)
        places[dependent[partner]], places[independent[step]] = column, row
        if not is_forced:
            product *= pivot

        delayed[0] += 1
        if delayed[0] == DELAY:
            _settle(table, work)
            modulus = np.sqrt(_squared(product))
            log_modulus, product = log_modulus + np.log(modulus), product * (1 / modulus)
    log_modulus += np.log(_squared(product)) / 2
    return complex(log_modulus, np.arctan2(product.imag, product.real))


@kernel
def _occupied(config: Array, is_skew: bool, rows: Array, columns: Array) -> float:
    """Fill in a configuration's rows and columns of F. Returns the phase of their order, or NaN."""
    ups = downs = swaps = 0
    for site in range(len(config)):
        if is_skew:
            rows[site] = columns[site] = 2 * site + (config[site] < 0)
        elif config[site] > 0 and ups < len(rows):
            rows[ups] = site
            swaps, ups = swaps + abs(downs - ups) % 2, ups + 1
        elif config[site] < 0 and downs < len(columns):
            columns[downs] = site
            downs += 1
        else:
            return np.nan
    return np.pi * (swaps % 2)


@kernel
def _solve(
    pairs: Array, config: Array, is_skew: bool, table: Array, places: Array, lists: Array, work: Any
) -> complex:
    """log ψ, with its table. One that is smaller than F gets only the inverse of the block."""
    size, rows, columns, dependent, independent = len(pairs), lists[0], lists[1], lists[2], lists[3]
    phase = _occupied(config, is_skew, rows, columns)
    is_whole = len(table) == size
    for i in range(size):
        places[i] = places[size + i] = i if is_whole else 0
    if np.isnan(phase):
        _clear(table)
        _clear(lists)
        return complex(-np.inf, 0)

    for i in range(len(rows)):
        dependent[i], independent[i] = size + rows[i], columns[i]
    for i in range(len(table)):
        target, source = table[i], pairs[i if is_whole else rows[i]]
        if is_whole:
            for j in range(size):
                target[j] = source[j]
        else:
            places[dependent[i]] = places[independent[i]] = i
            for j in range(len(target)):
                target[j] = source[columns[j]]
    log_psi = _exchange(table, places, dependent, independent, is_skew, work) + 1j * phase
    _settle(table, work)
    return log_psi


@kernel
def _add_derivatives(
    inverse: Array, places: Array, lists: Array, numbers: Array, signs: Array, sums: Array
) -> None:
    size, rows, columns = len(numbers), lists[0], lists[1]
    for k in range(len(sums)):
        sums[k] = 0
    for row in rows:
        place, own_numbers, own_signs = places[size + row], numbers[row], signs[row]
        for column in columns:
            sums[own_numbers[column]] += own_signs[column] * inverse[places[column], place]


@inlined
def _entry(table: Array, row: int, column: int, work: Any) -> Any:
    """Between moves, at most two exchanges are delayed."""
    left, right = work[0], work[1]
    return table[row, column] - left[0, row] * right[0, column] - left[1, row] * right[1, column]


@inlined
def _minor(table: Array, rows: Any, columns: Any, work: Any) -> Any:
    (a, b), (c, d) = rows, columns
    along = _entry(table, a, c, work) * _entry(table, b, d, work)
    return along - _entry(table, a, d, work) * _entry(table, b, c, work)


@inlined
def _ratio(table: Array, places: Array, config: Array, i: int, j: int, work: Any) -> Any:
    """For reversing the spins i and j, or i alone if they are the same."""
    size, i, j = len(table), np.int64(i), np.int64(j)  # type: ignore[assignment]
    if size == len(config):
        up, down = (i, j) if config[i] > 0 else (j, i)
        rows = places[down], places[size + down]
        return _minor(table, rows, (places[up], places[size + up]), work)
    old_i, old_j = 2 * i + (config[i] < 0), 2 * j + (config[j] < 0)
    new_i, new_j = places[size + (old_i ^ 1)], places[size + (old_j ^ 1)]
    at_i, at_j = places[size + old_i], places[size + old_j]
    if i == j:
        return _entry(table, new_i, at_i, work)
    removed = _entry(table, places[old_i], at_j, work)
    added = _entry(table, new_i, places[old_j ^ 1], work)
    return _minor(table, (new_i, new_j), (at_i, at_j), work) - removed * added


@kernel
def _fill_ratios(
    table: Array, places: Array, config: Array, moves: Array, ratios: Array, work: Any
) -> None:
    for m in range(len(ratios)):
        ratios[m] = _ratio(table, places, config, moves[m, 0], moves[m, 1], work)


@outer_kernel
def _from_scratch(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    """From F, the configurations and two more operands, to log ψ and two more results."""
    terms, size = length(frame, 0, 0), length(frame, 0, 1)
    batch, sites = length(frame, 1, 0), length(frame, 1, 1)
    pairs = carray(data(frame, 0), (terms, size, size), like.dtype)
    configs = carray(data(frame, 1), (batch, sites), np.int32)
    logs = carray(data(frame, 4), (batch, terms), np.complex128)
    outputs = carray(data(frame, 5), (batch, terms, length(frame, 5, 2)), like.dtype)

    is_skew, side = size > sites, size if operation in (TABLES, RATIOS) else size // 2
    table, places = np.empty((side, side), like.dtype), np.empty(2 * size, np.uint32)
    lists, work = np.zeros((4, size // 2), np.uint32), _workspace(side, like)
    for row in range(first, last):
        for term in range(terms):
            config, output = configs[row], outputs[row, term]
            if operation == TABLES:
                table = carray(data(frame, 5), (batch, terms, size, size), like.dtype)[row, term]
                places = carray(data(frame, 6), (batch, terms, 2 * size), np.uint32)[row, term]
            logs[row, term] = _solve(pairs[term], config, is_skew, table, places, lists, work)
            if operation == DERIVATIVES:
                numbers = carray(data(frame, 2), (size, size), np.uint32)
                signs = carray(data(frame, 3), (size, size), np.float64)
                _add_derivatives(table, places, lists, numbers, signs, output)
            elif operation == RATIOS:
                moves = carray(data(frame, 3), (len(output), 2), np.uint32)
                _fill_ratios(table, places, config, moves, output, work)


@kernel
def _reverse(
    table: Array, places: Array, config: Array, i: int, j: int, lists: Array, work: Any
) -> complex:
    """Update the table for reversing the spins i and j, or i alone if they are the same.

    Returns the log of ± the ratio, or for a Pfaffian of ± its square.
    """
    size, dependent, independent = len(table), lists[2], lists[3]
    count = 2 if size == len(config) or i == j else 4
    if size == len(config):
        up, down = (i, j) if config[i] > 0 else (j, i)
        dependent[0], dependent[1] = down, size + down
        independent[0], independent[1] = up, size + up
    else:
        for k in range(0, count, 2):
            site = j if k else i
            old = 2 * site + (config[site] < 0)
            dependent[k], dependent[k + 1] = size + (old ^ 1), old
            independent[k], independent[k + 1] = size + old, old ^ 1
    return _exchange(table, places, dependent[:count], independent[:count], np.bool_(False), work)


@outer_kernel
def _update(frame: int, first: int, last: int, like: Array) -> None:
    """From tables, places, configurations and the two sites of a move or −1, to the first two."""
    chains, terms, size = length(frame, 0, 0), length(frame, 0, 1), length(frame, 0, 2)
    configs = carray(data(frame, 2), (chains, length(frame, 2, 1)), np.int32)
    moves = carray(data(frame, 3), (chains, 2), np.int32)
    tables = carray(data(frame, 4), (chains, terms, size, size), like.dtype)
    places = carray(data(frame, 5), (chains, terms, 2 * size), np.uint32)
    lists, work = np.empty((4, 4), np.uint32), _workspace(size, like)
    for chain in range(first, last):
        i, j = np.int64(moves[chain, 0]), np.int64(moves[chain, 1])
        for term in range(terms if i >= 0 else 0):
            _reverse(tables[chain, term], places[chain, term], configs[chain], i, j, lists, work)
            _settle(tables[chain, term], work)


@outer_kernel
def _hop(frame: int, first: int, last: int, like: Array) -> None:
    """As `amplitudes.hopped`. It reads the ratios while the update has the table in the cache."""
    rows, terms, size = length(frame, 1, 0), length(frame, 1, 1), length(frame, 1, 2)
    sites, images, count = length(frame, 4, 2), length(frame, 6, 0), length(frame, 6, 1)
    pairs = carray(data(frame, 3), (terms, size, size), like.dtype)
    configs = carray(data(frame, 4), (2, rows, sites), np.int32)
    made = carray(data(frame, 5), (rows, 2), np.int32)
    moves = carray(data(frame, 6), (images, count, 2), np.uint32)
    logs = carray(data(frame, 7), (rows, terms), np.complex128)
    tables = carray(data(frame, 8), (rows, terms, size, size), like.dtype)
    all_places = carray(data(frame, 9), (rows, terms, 2 * size), np.uint32)
    ratios = carray(data(frame, 10), (rows, terms, count), like.dtype)
    lists, moving = np.zeros((4, size // 2), np.uint32), np.empty((4, 4), np.uint32)
    work = _workspace(size, like)
    for row in range(first, last):
        i, j = np.int64(made[row, 0]), np.int64(made[row, 1])
        old, new = configs[0, row], configs[1, row]
        for term in range(terms):
            table, places, ratio = tables[row, term], all_places[row, term], like.dtype.type(0)
            if np.isfinite(logs[row, term].real) and keeps_digits(table):
                ratio = _ratio(table, places, old, i, j, work) if i >= 0 else like.dtype.type(1)
            if passes_node(ratio):
                logs[row, term] = _solve(pairs[term], new, size > sites, table, places, lists, work)
            elif i >= 0:
                # The pivots share the table's rounding, so a log made of them does not drift
                # from it. The ratio only chooses among the roots.
                power = 4 if size > sites else 2
                step = 2 / power * _reverse(table, places, old, i, j, moving, work)
                turns = np.rint((np.angle(ratio) - step.imag) * power / (2 * np.pi))
                logs[row, term] += step + 2j * np.pi * turns / power
                _settle(table, work)
            _fill_ratios(table, places, new, moves[row * images // rows], ratios[row, term], work)


@kernel
def _change(form: Array, field: Array, config: Array, i: int, j: int) -> float:
    """Of a·s + ½ sᵀWs on reversing the spins i and j, from W and the field a + Ws."""
    one = -2 * config[i] * field[i]
    return (
        one if i == j else one - 2 * config[j] * field[j] + 4 * config[i] * config[j] * form[i, j]
    )


@kernel
def _add_row(field: Array, factor: float, row: Array) -> None:
    for k in range(len(field)):
        field[k] += factor * row[k]


@kernel
def _chance(forbidden: float, candidates: int) -> float:
    """As `Moves.log_chance`, without the logarithm."""
    chance = 0.0
    for _ in range(candidates):
        chance = 1 + forbidden * chance
    return chance


@outer_kernel
def _sweep(frame: int, first: int, last: int, like: Array) -> None:
    """The proposals of `Chains.sweep`, with one table at a time, which stays in the cache.

    It carries two quadratic forms along: the log of a Jastrow factor, and the share of the moves
    that are forbidden.
    """
    size, chains, sites = length(frame, 0, 0), length(frame, 1, 0), length(frame, 1, 1)
    proposals, candidates = length(frame, 5, 1), length(frame, 5, 2)
    pairs = carray(data(frame, 0), (size, size), like.dtype)
    forms = carray(data(frame, 2), (2, sites, sites), np.float64)
    start_fields = carray(data(frame, 3), (chains, 2, sites), np.float64)
    moves = carray(data(frame, 4), (length(frame, 4, 0), 2), np.int32)
    drawn = carray(data(frame, 5), (chains, proposals, candidates), np.int32)
    thresholds = carray(data(frame, 6), (chains, proposals), np.float64)
    betas = carray(data(frame, 7), chains, np.float64)
    configs = carray(data(frame, 8), (chains, sites), np.int32)
    outcomes = carray(data(frame, 9), (chains, 2), np.float64)

    is_skew, only_exchanges = size > sites, candidates > 1
    table, places = np.empty((size, size), like.dtype), np.empty(2 * size, np.uint32)
    lists, work = np.zeros((4, size // 2), np.uint32), _workspace(size, like)
    moving = np.empty((4, 4), np.uint32)
    for chain in range(first, last):
        config, fields = configs[chain], start_fields[chain].copy()
        log_density = 2 * _solve(pairs, config, is_skew, table, places, lists, work).real
        forbidden, accepted = 0.5, 0
        for site in range(sites):
            forbidden += config[site] * fields[1, site] / 2

        for step in range(proposals if np.isfinite(log_density) else 0):
            i = j = 0
            for move in drawn[chain, step]:
                i, j = np.int64(moves[move, 0]), np.int64(moves[move, 1])  # type: ignore[assignment]
                if config[i] != config[j]:
                    break
            if config[i] == config[j] and (only_exchanges or not is_skew):
                continue
            log_ratio = np.log(_squared(_ratio(table, places, config, i, j, work)))
            log_ratio += 2 * _change(forms[0], fields[0], config, i, j)
            after = forbidden + _change(forms[1], fields[1], config, i, j)
            hastings = np.log(_chance(after, candidates) / _chance(forbidden, candidates))
            if not thresholds[chain, step] < betas[chain] * log_ratio + hastings:
                continue
            _reverse(table, places, config, i, j, moving, work)
            for k in range(1 if i == j else 2):
                site = j if k else i
                config[site] = -config[site]
                _add_row(fields[0], 2.0 * config[site], forms[0, site])
                _add_row(fields[1], 2.0 * config[site], forms[1, site])
            log_density, forbidden, accepted = log_density + log_ratio, after, accepted + 1
        _settle(table, work)
        outcomes[chain, 0], outcomes[chain, 1] = log_density, accepted


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    if operation == EXCHANGE:
        _update(frame, first, last, like)
    elif operation == SWEEP:
        _sweep(frame, first, last, like)
    elif operation == HOP:
        _hop(frame, first, last, like)
    else:
        _from_scratch(frame, operation, first, last, like)


worker = workers("pairs", _operate)
