"""The hops of `step.py` under a Jastrow guide, as a CPU kernel. `by_kernel.py` has its tables.

Its cached code is sealed with this file and `ansatz`, so it may read no constant from elsewhere.
"""

from typing import Any

import numpy as np
from numba import carray

from ansatz.numerics.kernels.foreign import data, inlined, kernel, length, outer_kernel, workers

(
    LEVELS,
    RATIOS,
    UNIFORM,
    CLOCK,
    INFLUENCE,
    TARGETS,
    MOVED,
    READ,
    SIZES,
    NEARBY,
    ENTRIES,
    COEFFICIENTS,
    FACTORS,
    ALL_COEFFICIENTS,
    ALL_FACTORS,
    NEW_LEVELS,
    SUMS,
) = range(17)
# The rates are summed in runs of this many, so that a search for one of them is short.
RUN = 32
Array = np.ndarray


@inlined
def _refresh(move: int, tables: Any, walker: Any) -> None:
    """A move's steps, and its rate but for their own ratios."""
    (moved, read, sizes, influence), (levels, steps, rates) = tables, walker
    row = read[move, 0, 0]
    for k in range(1, read.shape[1]):
        row += read[move, k, 1] * levels[read[move, k, 0]]
    rate = sizes[row]
    for k in range(moved.shape[1]):
        steps[k, move] = moved[move, k, 1] + moved[move, k, 2] * levels[moved[move, k, 0]]
        for earlier in range(k):
            rate *= influence[steps[earlier, move], steps[k, move]]
    rates[move] = rate


@inlined
def _summed_rates(bare: Array, steps: Array, ratios: Array, rates: Array, runs: Array) -> float:
    first, second = steps[0], steps[1]
    for move in range(len(bare)):
        rates[move] = bare[move] * ratios[first[move]] * ratios[second[move]]
    for k in range(2, len(steps)):
        for move in range(len(bare)):
            rates[move] *= ratios[steps[k, move]]
    total = 0.0
    for run in range(len(runs)):
        part, own = np.float32(0), rates[run * RUN :]
        for k in range(RUN):
            part += own[k]
        runs[run] = part
        total += float(part)
    return total


@inlined
def _chosen(mark: float, rates: Array, runs: Array) -> int:
    """The move at which the running sum of the rates passes the mark, or −1 if none does."""
    for run in range(len(runs)):
        if mark < runs[run]:
            for move in range(run * RUN, (run + 1) * RUN):
                mark -= rates[move]
                if mark < 0:
                    return move
            return -1
        mark -= runs[run]
    return -1


@inlined
def _terms_at(site: int, terms: Any, features: Array) -> float:
    """The sum of the diagonal terms that hold a site."""
    (coefficients, factors), total = terms, 0.0
    for term in range(coefficients.shape[1]):
        product = coefficients[site, term]
        for k in range(factors.shape[2]):
            product *= features[factors[site, term, k]]
        total += product
    return total


@inlined
def _set_features(site: int, levels: Array, entries: Array, features: Array) -> None:
    for matrix in range(len(entries)):
        features[matrix * len(levels) + site] = entries[matrix, levels[site]]


@kernel
def _walk(tables: Any, terms: Any, given: Any, scratch: Any, levels: Array, sums: Array) -> None:
    """One walker's hops. `ratios` holds ψ′/ψ for each step that a site could make alone."""
    (moved, _, _, influence), (by_site, all_terms, entries, nearby, targets) = tables, terms
    uniform, clock = given
    ratios, steps, bare, rates, runs, features = scratch
    reference, least_rate, slowing = clock[0], clock[1], clock[2]
    walker = levels, steps, bare
    for move in range(len(moved)):
        _refresh(move, tables, walker)
    for site in range(len(levels)):
        _set_features(site, levels, entries, features)

    diagonal, weight, time = _terms_at(0, all_terms, features), 1.0, 0.0
    for hop in range(len(uniform)):
        excess = diagonal - reference - _summed_rates(bare, steps, ratios, rates, runs)
        pace = slowing * max(diagonal - reference, least_rate)
        if hop == 0:
            sums[2] = 1 / pace
        time += weight / pace
        weight *= 1 - excess / pace
        move = _chosen(uniform[hop] * (pace - excess), rates, runs)
        if move < 0:
            continue
        for k in range(moved.shape[1]):
            if moved[move, k, 2]:
                site, step = moved[move, k, 0], steps[k, move]
                diagonal -= _terms_at(site, by_site, features)
                levels[site] = targets[step]
                _set_features(site, levels, entries, features)
                diagonal += _terms_at(site, by_site, features)
                own = influence[step]
                for other in range(len(ratios)):
                    ratios[other] *= own[other]
        for k in range(moved.shape[1]):
            if moved[move, k, 2]:
                for near in nearby[moved[move, k, 0]]:
                    _refresh(near, tables, walker)
    sums[0], sums[1] = weight, time


@outer_kernel
def _vector(frame: int, number: int, dtype: Any) -> Array:
    return carray(data(frame, number), length(frame, number, 0), dtype)


@outer_kernel
def _matrix(frame: int, number: int, dtype: Any) -> Array:
    return carray(data(frame, number), (length(frame, number, 0), length(frame, number, 1)), dtype)


@outer_kernel
def _indices(frame: int, number: int) -> Array:
    shape = length(frame, number, 0), length(frame, number, 1), length(frame, number, 2)
    return carray(data(frame, number), shape, np.uint32)


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    levels, new_levels = _matrix(frame, LEVELS, np.uint32), _matrix(frame, NEW_LEVELS, np.uint32)
    first_ratios, sums = _matrix(frame, RATIOS, np.float32), _matrix(frame, SUMS, np.float64)
    uniform = _matrix(frame, UNIFORM, np.float64)
    moved, entries = _indices(frame, MOVED), _matrix(frame, ENTRIES, np.float64)
    sizes, influence = _vector(frame, SIZES, np.float32), _matrix(frame, INFLUENCE, np.float32)
    tables = moved, _indices(frame, READ), sizes, influence
    terms = (
        (_matrix(frame, COEFFICIENTS, np.float64), _indices(frame, FACTORS)),
        (_matrix(frame, ALL_COEFFICIENTS, np.float64), _indices(frame, ALL_FACTORS)),
        entries,
        _matrix(frame, NEARBY, np.uint32),
        _vector(frame, TARGETS, np.uint32),
    )
    runs, ratios = -(-len(moved) // RUN), np.empty(len(influence), np.float32)
    scratch = (
        ratios,
        np.empty((moved.shape[1], len(moved)), np.uint32),
        np.empty(len(moved), np.float32),
        np.zeros(runs * RUN, np.float32),
        np.empty(runs, np.float32),
        np.empty(len(entries) * levels.shape[1]),
    )
    for row in range(first, last):
        for step in range(len(ratios)):
            ratios[step] = first_ratios[row, step]
        for site in range(levels.shape[1]):
            new_levels[row, site] = levels[row, site]
        given = uniform[row], _vector(frame, CLOCK, np.float64)
        _walk(tables, terms, given, scratch, new_levels[row], sums[row])


worker = workers("projection", _operate)
