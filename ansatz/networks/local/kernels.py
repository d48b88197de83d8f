"""The values, the ratios and the sweep of a `LocalNetwork`, as CPU kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numba import carray

from ansatz.networks.local.changes import Layer, Model, State, begin, keep, log_psi, tried, undo
from ansatz.numerics.kernels.foreign import data, inlined, kernel, length, outer_kernel, workers
from ansatz.numerics.kernels.lanes import WIDTH
from ansatz.numerics.kernels.move_lists import moves_by_site
from ansatz.numerics.products import contract
from samplers.mcmc.hops import Hops, value_bounds
from samplers.mcmc.moves import level_index, move_table

LOGS, RATIOS, SWEEP = range(3)
EMBEDDING, MIXING, BY_SITE, ON_SITE, PAIRS, VALUES, LISTS, CONFIGS, SITES, SHIFTS, OWN = range(11)
STRIDE = 16
Array = np.ndarray


def _lists(weights: Any) -> Array:
    """`sees`, `seen_by` and `mixed_by` of a `Model`."""
    (sites, width), nearest = weights.neighbours.shape, weights.mixing.shape[1]
    viewers, slots = np.nonzero(weights.neighbours < sites)
    seen, kinds, is_near = (
        weights.neighbours[viewers, slots],
        weights.kinds[viewers],
        slots < nearest,
    )
    embedded = (viewers if weights.gains.shape[-1] > 1 else kinds) * width + slots
    entries = [
        (viewers, seen, embedded),
        (seen, viewers, embedded),
        (seen[is_near], viewers[is_near], (kinds * nearest + slots)[is_near]),
    ]
    lists = np.zeros((3, sites, max(np.bincount(seen).max(), width) + 1, 2), int)
    for rows, (owners, *columns) in zip(lists, entries, strict=True):
        for site, row in enumerate(rows):
            own = np.column_stack(columns)[owners == site]
            row[0], row[1 : len(own) + 1] = len(own), own
    return lists


def _operands(weights: Any, configs: Any, moves: Any) -> tuple[Any, ...]:
    def padded(array: Any, axes: int = 1) -> Any:
        padding = 0, -array.shape[-1] % WIDTH
        return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + [padding] * axes)

    embedding, gains = weights.embedding, weights.gains
    embedding = embedding.reshape(*embedding.shape[:3], gains.shape[-1], -1, embedding.shape[-1])
    embedding = contract("ns,kwsgih,mi->kwgnmh", weights.sides, embedding, weights.inputs)
    if gains.shape[-1] > 1:  # No two sites then have the same weights.
        embedding = contract("swg,swgnmh->swnmh", gains, embedding[weights.kinds])
    by_site = jnp.concatenate([weights.biases, weights.readout], axis=1).swapaxes(0, 1)
    units = padded(embedding).ravel(), padded(weights.mixing, 2).ravel(), padded(by_site)
    numbers = _lists(weights), level_index(configs, len(weights.values)), moves.sites, moves.shifts
    floats = *units, weights.on_site, weights.pairs, weights.values
    return *floats, *(jnp.asarray(each, jnp.int32) for each in numbers)


def _work(weights: Any) -> int:
    return 2 * weights.neighbours.shape[1] * weights.mixing[0].size


def logs(weights: Any, configs: Any) -> Any:
    """log ψ."""
    operands = _operands(weights, configs, move_table([((0, 0),)], 2, antiparallel=False))
    result = jax.ShapeDtypeStruct(configs.shape[:1], jnp.float32)
    work = configs.shape[1] * weights.mixing[0].size
    return worker(np.dtype("float32"))(LOGS, operands, [result], work)[0]


def log_ratios(weights: Any, configs: Any, moves: Any, wanted: Any) -> Any:
    """log ψ(s′) − log ψ(s) where `wanted`."""
    operands = *_operands(weights, configs, moves), wanted.astype(jnp.int8)
    result = jax.ShapeDtypeStruct(wanted.shape, jnp.float64)
    return worker(np.dtype("float32"))(RATIOS, operands, [result], len(moves) * _work(weights))[0]


def swept(weights: Any, configs: Any, sweep: Any) -> tuple[Any, Any]:
    """The configurations after the proposals of `Chains.sweep`, and the moves made."""
    moves, levels = sweep.moves, len(weights.values)
    possible = jnp.arange(len(moves) + 1, dtype=jnp.float32)
    if is_ranked := isinstance(moves, Hops):
        bounds, log_chances = (moves.lowest, moves.highest), -jnp.log(jnp.maximum(possible, 1))
    else:
        bounds = value_bounds(moves.shifts * (levels > 2), levels)
        log_chances = moves.log_chance_at(1 - possible / len(moves))
    operands = (
        *_operands(weights, configs, moves),
        level_index(jnp.stack(bounds, axis=-1).astype(jnp.int32), levels),
        log_chances,
        np.array([is_ranked, moves.antiparallel], np.int32),
        sweep.candidates.transpose(2, 0, 1),
        jnp.log1p(-sweep.uniform).T,
        jnp.broadcast_to(sweep.beta, len(configs)).astype(float),
    )
    results = [
        jax.ShapeDtypeStruct(configs.shape, jnp.int32),
        jax.ShapeDtypeStruct((len(configs),), jnp.float32),
    ]
    work = len(sweep.uniform) * _work(weights)
    after, made = worker(np.dtype("float32"))(SWEEP, operands, results, work)
    return (2 * after - (levels - 1)).astype(configs.dtype), made


@outer_kernel
def _layer(sites: int, hidden: int) -> Layer:
    units = np.empty((4, sites * hidden), np.float32)
    touched, is_touched = np.empty(sites + 2, np.uint32), np.zeros(sites, np.bool_)
    return Layer(units[0], units[1], units[2], units[3], touched, is_touched)


@outer_kernel
def _arrays(frame: int) -> Any:
    """The model, room for the state of one configuration, and the sites and shifts of the moves."""
    sites, levels = length(frame, ON_SITE, 0), length(frame, ON_SITE, 1)
    hidden, shape = length(frame, BY_SITE, 2), (length(frame, SITES, 0), length(frame, SITES, 1))
    by_site = carray(data(frame, BY_SITE), (4, sites * hidden), np.float32)
    lists = carray(data(frame, LISTS), (3, sites, length(frame, LISTS, 2), 2), np.uint32)
    model = Model(
        embedding=carray(data(frame, EMBEDDING), length(frame, EMBEDDING, 0), np.float32),
        mixing=carray(data(frame, MIXING), length(frame, MIXING, 0), np.float32),
        first_biases=by_site[0],
        second_biases=by_site[1],
        first_readout=by_site[2],
        second_readout=by_site[3],
        on_site=carray(data(frame, ON_SITE), (sites, levels), np.float32),
        pairs=carray(data(frame, PAIRS), (sites, sites), np.float32),
        values=carray(data(frame, VALUES), levels, np.float32),
        sees=lists[0],
        seen_by=lists[1],
        mixed_by=lists[2],
        blocks=hidden // WIDTH,
    )
    state = State(
        levels=np.empty(sites, np.int32),
        field=np.empty(sites, np.float32),
        first=_layer(sites, hidden),
        second=_layer(sites, hidden),
        old=np.empty(shape[1], np.int32),
        rise=np.empty(hidden, np.float32),
    )
    moved = carray(data(frame, SITES), shape, np.int32)
    return model, state, (moved, carray(data(frame, SHIFTS), shape, np.int32))


@outer_kernel
def _logs(frame: int, first: int, last: int) -> None:
    model, state, _ = _arrays(frame)
    configs = carray(data(frame, CONFIGS), (length(frame, CONFIGS, 0), len(state.levels)), np.int32)
    found = carray(data(frame, OWN), len(configs), np.float32)
    for row in range(first, last):
        begin(model, state, configs[row])
        found[row] = log_psi(model, state)


@kernel
def _ratios_of_one(model: Model, state: State, moves: Any, wanted: Array, found: Array) -> None:
    sites, shifts = moves
    for move in range(len(wanted)):
        found[move] = 0
        if wanted[move]:
            found[move] = tried(model, state, sites[move], shifts[move])
            undo(state, sites[move], shifts[move])


@outer_kernel
def _ratios(frame: int, first: int, last: int) -> None:
    model, state, moves = _arrays(frame)
    configs = carray(data(frame, CONFIGS), (length(frame, CONFIGS, 0), len(state.levels)), np.int32)
    wanted = carray(data(frame, OWN), (len(configs), len(moves[0])), np.int8)
    found = carray(data(frame, OWN + 1), wanted.shape, np.float64)
    for row in range(first, last):
        begin(model, state, configs[row])
        _ratios_of_one(model, state, moves, wanted[row], found[row])


@inlined
def _is_possible(levels: Array, sites: Array, table: Any, move: int) -> int:
    bounds, is_antiparallel = table[:2]
    if is_antiparallel:
        return 1 if levels[sites[move, 0]] != levels[sites[move, 1]] else 0
    is_possible = True
    for end in range(sites.shape[1]):
        level = levels[sites[move, end]]
        is_possible &= (bounds[move, end, 0] <= level) & (level <= bounds[move, end, 1])
    return 1 if is_possible else 0


@inlined
def _recount(levels: Array, moves: Any, move: int, table: Any) -> int:
    """After a move was made or undone: how many more moves are possible."""
    (sites, shifts), (by_site, possible), more = moves, table[2:], 0
    for end in range(sites.shape[1]):
        site = sites[move, end]
        for k in range(1, by_site[site, 0] + 1 if shifts[move, end] else 0):
            other = by_site[site, k]
            now = _is_possible(levels, sites, table, other)
            more, possible[other] = more + now - possible[other], now
    return more


@inlined
def _proposed(drawn: Array, is_ranked: bool, possible: Array, count: int) -> int:
    """As `propose` of `Hops` or of `Moves` does."""
    if is_ranked:
        move, rank = 0, drawn[0] % count
        while move + STRIDE < len(possible):  # Whole strides are summed at once.
            within = 0
            for k in range(STRIDE):
                within += possible[np.uint64(move + k)]
            if within > rank:
                break
            move, rank = move + STRIDE, rank - within
        while rank >= possible[move]:
            move, rank = move + 1, rank - possible[move]
        return move
    move = drawn[-1]
    for k in range(len(drawn) - 2, -1, -1):
        move = drawn[k] if possible[drawn[k]] else move
    return move


@kernel
def _run_chain(model: Model, state: State, moves: Any, table: Any, rule: Any, noise: Any) -> int:
    (sites, shifts), possible, levels = moves, table[3], state.levels
    (is_ranked, log_chances), (drawn, thresholds, beta) = rule, noise
    count, made = 0, 0
    for move in range(len(possible)):
        possible[move] = _is_possible(levels, sites, table, move)
        count += possible[move]
    for step in range(len(drawn) if count else 0):
        move = _proposed(drawn[step], is_ranked, possible, count)
        if not possible[move]:
            continue
        change = tried(model, state, sites[move], shifts[move])
        after = count + _recount(levels, moves, move, table)
        if thresholds[step] < 2 * beta * change + (log_chances[after] - log_chances[count]):
            keep(model, state, sites[move], shifts[move])
            count, made = after, made + 1
        else:
            undo(state, sites[move], shifts[move])
            _recount(levels, moves, move, table)
    return made


@outer_kernel
def _sweep(frame: int, first: int, last: int) -> None:
    model, state, moves = _arrays(frame)
    chains, sites, count = length(frame, CONFIGS, 0), len(state.levels), len(moves[0])
    proposals, candidates = length(frame, OWN + 3, 1), length(frame, OWN + 3, 2)
    configs = carray(data(frame, CONFIGS), (chains, sites), np.int32)
    bounds = carray(data(frame, OWN), (count, moves[0].shape[1], 2), np.int32)
    log_chances = carray(data(frame, OWN + 1), count + 1, np.float32)
    is_ranked, is_antiparallel = carray(data(frame, OWN + 2), 2, np.int32)
    drawn = carray(data(frame, OWN + 3), (chains, proposals, candidates), np.int32)
    thresholds = carray(data(frame, OWN + 4), (chains, proposals), np.float32)
    betas = carray(data(frame, OWN + 5), chains, np.float64)
    ends = carray(data(frame, OWN + 6), (chains, sites), np.int32)
    made = carray(data(frame, OWN + 7), chains, np.float32)
    table = bounds, is_antiparallel, moves_by_site(moves[0], sites), np.empty(count, np.int8)
    for chain in range(first, last):
        begin(model, state, configs[chain])
        noise = drawn[chain], thresholds[chain], betas[chain]
        made[chain] = _run_chain(model, state, moves, table, (is_ranked, log_chances), noise)
        for site in range(sites):
            ends[chain, site] = state.levels[site]


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    if operation == SWEEP:
        _sweep(frame, first, last)
    elif operation == RATIOS:
        _ratios(frame, first, last)
    else:
        _logs(frame, first, last)


worker = workers("local", _operate)
