"""The sweep and the ratios of `by_kernel.py`, as CPU kernels."""

from typing import Any

import numpy as np
from numba import carray

from ansatz.numerics.kernels.foreign import data, kernel, length, outer_kernel, workers
from ansatz.numerics.kernels.lanes import WIDTH, load, product, smaller, smallest, store

RATIOS, SWEEP = range(2)
TABLES, P, Q, PREFACTORS, SHARES, CONFIGS, MOVES, OWN = range(8)
# Numbers below this are too near the end of float32's range to be trusted.
TINY = 1e-34
Array = np.ndarray


@outer_kernel
def _arrays(frame: int, like: Array) -> Any:
    """What both kernels are given. `tables` and `prefactors` have a row for each site and spin."""
    batch, sites = length(frame, CONFIGS, 0), length(frame, CONFIGS, 1)
    images, rows = length(frame, P, 1), 2 * (sites + 1)
    units = images * length(frame, P, 2) * WIDTH
    return (
        carray(data(frame, TABLES), (rows, units), like.dtype),
        carray(data(frame, PREFACTORS), (rows, images), np.complex128),
        carray(data(frame, P), (batch, units), like.dtype),
        carray(data(frame, Q), (batch, units), like.dtype),
        carray(data(frame, SHARES), (batch, images), np.complex128),
        carray(data(frame, CONFIGS), (batch, sites), np.int32),
        carray(data(frame, MOVES), (length(frame, MOVES, 0), 2), np.uint32),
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


@kernel
def _row(spins: Array, site: int) -> int:
    return 2 * site + (spins[site] > 0)


@outer_kernel
def _ratios(frame: int, first: int, last: int, like: Array) -> None:
    tables, prefactors, p, q, shares, configs, moves = _arrays(frame, like)
    wanted = carray(data(frame, OWN), (len(configs), len(moves)), np.int8)
    found = carray(data(frame, OWN + 1), wanted.shape, np.complex128)
    spins, terms = np.zeros(configs.shape[1] + 1, np.int32), np.empty_like(shares[0])
    chosen = np.empty(len(moves) + 1, np.uint32)
    for row in range(first, last):
        _ratios_of_one(
            (tables, prefactors),
            (p[row], q[row], shares[row]),
            (configs[row], moves, wanted[row]),
            (spins, terms, chosen),
            found[row],
        )


@kernel
def _ratios_of_one(model: Any, state: Any, question: Any, scratch: Any, found: Array) -> None:
    (config, moves, wanted), (spins, terms, chosen) = question, scratch
    for site in range(len(config)):
        spins[site] = config[site]
    count, is_in_range = 0, _is_in_range(state[0], state[1])
    for move in range(len(moves)):  # With no branch, which half of the moves would mislead.
        found[move], chosen[count] = 0, move
        count += wanted[move]
    for move in chosen[:count]:
        one, other = _row(spins, moves[move, 0]), _row(spins, moves[move, 1])
        found[move] = _ratio(model, state, one, other, terms) if is_in_range else np.nan


@outer_kernel
def _partners(moves: Array, sites: int) -> Array:
    """For each site, those that it can be exchanged with, padded with the one that has no spin."""
    counts = np.zeros(sites + 1, np.int64)
    for move in range(len(moves)):
        counts[moves[move, 0]] += 1
        counts[moves[move, 1]] += 1
    most = 0
    for site in range(sites):
        most = max(most, counts[site])
    partners = np.full((sites, most), sites, np.uint32)
    for move in range(len(moves)):
        for end in range(2):
            site = moves[move, end]
            if site < sites:
                counts[site] -= 1
                partners[site, counts[site]] = moves[move, 1 - end]
    return partners


@kernel
def _reverse(spins: Array, site: int, partners: Array) -> int:
    """Reverse a spin, and return by how much that raises the number of forbidden exchanges."""
    spins[site], field = -spins[site], 0
    for k in range(partners.shape[1]):
        field += spins[partners[site, k]]
    return spins[site] * field


@kernel
def _run_chain(model: Any, state: Any, table: Any, noise: Any, spins: Array, terms: Array) -> Any:
    """The proposals of `Chains.sweep`. It returns the change of log |ψ|², and the moves made."""
    (moves, partners, log_chances), (drawn, thresholds, beta) = table, noise
    (p, q, shares), only_exchanges = state, drawn.shape[1] > 1
    change, made, forbidden = 0.0, 0, 0
    if not _is_in_range(p, q):
        return np.nan, 0
    for move in range(len(moves) if only_exchanges else 0):
        forbidden += spins[moves[move, 0]] == spins[moves[move, 1]]

    for step in range(len(thresholds)):
        move = drawn[step, -1]
        for k in range(drawn.shape[1] - 2, -1, -1):
            candidate = drawn[step, k]
            move = candidate if spins[moves[candidate, 0]] != spins[moves[candidate, 1]] else move
        i, j = moves[move, 0], moves[move, 1]
        if only_exchanges and spins[i] == spins[j]:
            continue
        first, second = _row(spins, i), _row(spins, j)
        ratio = _ratio(model, state, first, second, terms)
        density = ratio.real**2 + ratio.imag**2
        if not density < np.inf:
            return np.nan, 0
        log_ratio, after = np.log(density), forbidden
        if only_exchanges:
            after += _reverse(spins, i, partners) + _reverse(spins, j, partners)
        else:
            spins[i], spins[j] = -spins[i], -spins[j]
        if thresholds[step] < beta * log_ratio + (log_chances[after] - log_chances[forbidden]):
            if not _accept(p, q, model[0][first], model[0][second]):
                return np.nan, 0
            for image in range(len(shares)):
                shares[image] = terms[image] * ratio.conjugate() * (1 / density)
            change, made, forbidden = change + log_ratio, made + 1, after
        else:
            spins[i], spins[j] = -spins[i], -spins[j]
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
    log_chances = carray(data(frame, OWN + 3), len(moves) + 1, np.float32)
    ends = carray(data(frame, OWN + 4), (chains, sites), np.int32)
    outcomes = carray(data(frame, OWN + 5), (chains, 2), np.float64)

    table = moves, _partners(moves, sites), log_chances
    state = np.empty_like(p[0]), np.empty_like(q[0]), np.empty_like(shares[0])
    spins, terms = np.zeros(sites + 1, np.int32), np.empty_like(shares[0])
    for chain in range(first, last):
        _copy(p[chain], state[0])
        _copy(q[chain], state[1])
        _copy(shares[chain], state[2])
        _copy(configs[chain], spins)
        noise = drawn[chain], thresholds[chain], betas[chain]
        change, made = _run_chain((tables, prefactors), state, table, noise, spins, terms)
        outcomes[chain, 0], outcomes[chain, 1] = change, made
        _copy(spins, ends[chain])


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    if operation == SWEEP:
        _sweep(frame, first, last, like)
    else:
        _ratios(frame, first, last, like)


worker = workers("machines", _operate)
