"""The sweep and the ratios of `by_kernel.py`, as CPU kernels."""

from typing import Any

import numpy as np
from numba import carray

from ansatz.numerics.kernels.foreign import data, inlined, kernel, length, outer_kernel, workers
from ansatz.numerics.kernels.lanes import WIDTH, load, product, smaller, smallest, store
from ansatz.numerics.kernels.move_lists import moves_by_site

RATIOS, SWEEP = range(2)
TABLES, P, Q, PREFACTORS, SHARES, CONFIGS, MOVES, SHIFTS, OWN = range(9)
# Numbers below this are too near the end of float32's range to be trusted.
TINY = 1e-34
Array = np.ndarray


@outer_kernel
def _arrays(frame: int, like: Array) -> Any:
    """What both kernels get. `tables` and `prefactors` have a row for each site and change."""
    batch, sites = length(frame, CONFIGS, 0), length(frame, CONFIGS, 1)
    images, changes, count = length(frame, P, 1), length(frame, TABLES, 1), length(frame, MOVES, 0)
    rows, top = changes * (sites + 1), int(changes**0.5)  # There are top · (top + 1) changes.
    units = images * length(frame, P, 2) * WIDTH
    return (
        carray(data(frame, TABLES), (rows, units), like.dtype),
        carray(data(frame, PREFACTORS), (rows, images), np.complex128),
        carray(data(frame, P), (batch, units), like.dtype),
        carray(data(frame, Q), (batch, units), like.dtype),
        carray(data(frame, SHARES), (batch, images), np.complex128),
        carray(data(frame, CONFIGS), (batch, sites), np.int32),
        (
            carray(data(frame, MOVES), (count, 2), np.uint32),
            carray(data(frame, SHIFTS), (count, 2), np.int32),
            top,
        ),
    )


@kernel
def _is_in_range(p: Array, q: Array) -> bool:
    least = load(p, 0)
    for block in range(len(p) // WIDTH):
        least = smaller(least, smaller(load(p, block), load(q, block)))
    return smallest(least).real > TINY


@kernel
def _ratio(model: Any, state: Any, first: int, second: int, terms: Array) -> complex:
    """For the move that these two rows of the tables make. It fills in each machine's term."""
    (tables, prefactors), (p, q, shares) = model, state
    one, other, blocks = tables[first], tables[second], len(p) // WIDTH // len(shares)
    total = 0j
    for image in range(len(shares)):
        k = image * blocks
        factors = load(p, k) + load(q, k) * (load(one, k) * load(other, k))
        for k in range(image * blocks + 1, (image + 1) * blocks):
            factors = factors * (load(p, k) + load(q, k) * (load(one, k) * load(other, k)))
        hidden = product(factors)
        if not TINY < abs(hidden.real) + abs(hidden.imag) < np.inf:
            return np.nan
        terms[image] = shares[image] * prefactors[first, image] * prefactors[second, image] * hidden
        total += terms[image]
    return total


@kernel
def _accept(p: Array, q: Array, one: Array, other: Array) -> bool:
    """Update P and Q, and say whether they are still in range."""
    least = load(p, 0)
    for k in range(len(p) // WIDTH):
        old, turned = load(p, k), load(q, k) * (load(one, k) * load(other, k))
        total = old + turned
        new_p, new_q = old / total, turned / total
        store(p, k, new_p)
        store(q, k, new_q)
        least = smaller(least, smaller(new_p, new_q))
    return smallest(least).real > TINY


@inlined
def _row(levels: Array, moves: Any, move: int, end: int) -> int:
    """Of the tables, for what a move does to one of its two sites."""
    sites, shifts, top = moves
    site, shift = np.int64(sites[move, end]), shifts[move, end]
    if top == 1:
        return 2 * site + levels[site]
    return (site * (top + 1) + levels[site]) * top + levels[site] + shift - (shift > 0)


@outer_kernel
def _ratios(frame: int, first: int, last: int, like: Array) -> None:
    tables, prefactors, p, q, shares, configs, moves = _arrays(frame, like)
    wanted = carray(data(frame, OWN), (len(configs), len(moves[0])), np.int8)
    found = carray(data(frame, OWN + 1), wanted.shape, np.complex128)
    levels, terms = np.zeros(configs.shape[1] + 1, np.int32), np.empty_like(shares[0])
    chosen = np.empty(len(moves[0]) + 1, np.uint32)
    for row in range(first, last):
        _ratios_of_one(
            (tables, prefactors),
            (p[row], q[row], shares[row]),
            (configs[row], moves, wanted[row]),
            (levels, terms, chosen),
            found[row],
        )


@kernel
def _ratios_of_one(model: Any, state: Any, question: Any, scratch: Any, found: Array) -> None:
    (config, moves, wanted), (levels, terms, chosen) = question, scratch
    _copy(config, levels)
    count, is_in_range = 0, _is_in_range(state[0], state[1])
    for move in range(len(wanted)):  # With no branch, which half of the moves would mislead.
        found[move], chosen[count] = 0, move
        count += wanted[move]
    for move in chosen[:count]:
        one, other = _row(levels, moves, move, 0), _row(levels, moves, move, 1)
        found[move] = _ratio(model, state, one, other, terms) if is_in_range else np.nan


@inlined
def _is_allowed(levels: Array, moves: Any, move: int) -> bool:
    """Of a move that can be forbidden, which for spins ½ is an exchange."""
    sites, shifts, top = moves
    one, other = levels[sites[move, 0]], levels[sites[move, 1]]
    if top == 1:
        return one != other
    one, other = one + shifts[move, 0], other + shifts[move, 1]
    return (one >= 0) & (one <= top) & (other >= 0) & (other <= top)


@inlined
def _make(levels: Array, moves: Any, move: int, direction: int, by_site: Array) -> int:
    """Make a move or take it back, and return how many more of those listed are then forbidden."""
    (sites, shifts, top), more = moves, 0
    for end in range(2):
        site = sites[move, end]
        if shifts[move, end] == 0:
            continue
        listed, allowed = by_site[site, 0], 0
        for k in range(1, listed + 1):
            allowed += _is_allowed(levels, moves, by_site[site, k])
        if top == 1:  # Each exchange of a reversed spin is allowed just if it was not.
            levels[site], more = 1 - levels[site], more + 2 * allowed - listed
            continue
        levels[site], more = levels[site] + direction * shifts[move, end], more + allowed
        for k in range(1, listed + 1):
            more -= _is_allowed(levels, moves, by_site[site, k])
    return more


@kernel
def _run_chain(model: Any, state: Any, table: Any, noise: Any, levels: Array, terms: Array) -> Any:
    """The proposals of `Chains.sweep`. It returns the change of log |ψ|², and the moves made."""
    (moves, by_site, unlisted, log_chances), (drawn, thresholds, beta) = table, noise
    (p, q, shares), can_be_forbidden = state, drawn.shape[1] > 1
    change, made, forbidden = 0.0, 0, 0
    if not _is_in_range(p, q):
        return np.nan, 0
    for move in range(len(moves[0]) if can_be_forbidden else 0):
        forbidden += not _is_allowed(levels, moves, move)

    for step in range(len(thresholds)):
        move = drawn[step, -1]
        for k in range(drawn.shape[1] - 2, -1, -1):
            move = drawn[step, k] if _is_allowed(levels, moves, drawn[step, k]) else move
        if can_be_forbidden and not _is_allowed(levels, moves, move):
            continue
        first, second = _row(levels, moves, move, 0), _row(levels, moves, move, 1)
        ratio = _ratio(model, state, first, second, terms)
        density = ratio.real**2 + ratio.imag**2
        if not density < np.inf:
            return np.nan, 0
        log_ratio = np.log(density)
        after = forbidden + _make(levels, moves, move, 1, by_site if can_be_forbidden else unlisted)
        if thresholds[step] < beta * log_ratio + (log_chances[after] - log_chances[forbidden]):
            if not _accept(p, q, model[0][first], model[0][second]):
                return np.nan, 0
            for image in range(len(shares)):
                shares[image] = terms[image] * ratio.conjugate() * (1 / density)
            change, made, forbidden = change + log_ratio, made + 1, after
        else:
            _make(levels, moves, move, -1, unlisted)
    return change, made


@kernel
def _copy(source: Array, copy: Array) -> None:
    for k in range(min(len(source), len(copy))):
        copy[k] = source[k]


@outer_kernel
def _sweep(frame: int, first: int, last: int, like: Array) -> None:
    tables, prefactors, p, q, shares, configs, moves = _arrays(frame, like)
    (chains, sites), proposals = configs.shape, length(frame, OWN, 1)
    drawn = carray(data(frame, OWN), (chains, proposals, length(frame, OWN, 2)), np.uint32)
    thresholds = carray(data(frame, OWN + 1), (chains, proposals), np.float32)
    betas = carray(data(frame, OWN + 2), chains, np.float64)
    log_chances = carray(data(frame, OWN + 3), len(moves[0]) + 1, np.float32)
    ends = carray(data(frame, OWN + 4), (chains, sites), np.int32)
    outcomes = carray(data(frame, OWN + 5), (chains, 2), np.float64)

    by_site = moves_by_site(moves[0], sites)
    table = moves, by_site, np.zeros_like(by_site), log_chances
    state = np.empty_like(p[0]), np.empty_like(q[0]), np.empty_like(shares[0])
    levels, terms = np.zeros(sites + 1, np.int32), np.empty_like(shares[0])
    for chain in range(first, last):
        _copy(p[chain], state[0])
        _copy(q[chain], state[1])
        _copy(shares[chain], state[2])
        _copy(configs[chain], levels)
        noise = drawn[chain], thresholds[chain], betas[chain]
        change, made = _run_chain((tables, prefactors), state, table, noise, levels, terms)
        outcomes[chain, 0], outcomes[chain, 1] = change, made
        _copy(levels, ends[chain])


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    if operation == SWEEP:
        _sweep(frame, first, last, like)
    else:
        _ratios(frame, first, last, like)


worker = workers("machines", _operate)
