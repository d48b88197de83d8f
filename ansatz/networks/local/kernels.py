"""The ratios and the sweep of a `LocalNetwork`, as CPU kernels.

A move changes θ only on the sites that see one of its own, so it costs the same on any lattice.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numba import carray

from ansatz.numerics.kernels.foreign import data, inlined, kernel, length, outer_kernel, workers
from ansatz.numerics.kernels.lanes import WIDTH, filled, hypotenuse, load, store, total
from ansatz.numerics.kernels.move_lists import moves_by_site
from samplers.mcmc.moves import level_index

RATIOS, SWEEP = range(2)
EMBEDDING, BIASES, READOUT, ON_SITE, PAIRS, VALUES, SEEN_BY, CONFIGS, SITES, SHIFTS, OWN = range(11)
Array = np.ndarray


def _operands(weights: Any, configs: Any, moves: Any) -> tuple[Any, ...]:
    """Each site is seen by a list of (site, row of the embedding), which a site of −1 ends."""
    (sites, width), (kinds, _, levels, hidden) = weights.neighbours.shape, weights.embedding.shape
    seen_by = np.full((sites, np.bincount(weights.neighbours.ravel())[:sites].max() + 1, 2), -1)
    for site, rows in enumerate(seen_by):
        viewers, slots = np.nonzero(weights.neighbours == site)
        rows[: len(viewers)] = np.column_stack(
            [viewers, (viewers % kinds * width + slots) * levels]
        )

    def padded(array: Any) -> Any:
        return jnp.pad(array.reshape(-1, hidden), ((0, 0), (0, -hidden % WIDTH)))

    by_site = padded(weights.embedding), padded(weights.biases)
    readout = padded(jnp.tile(weights.readout, (sites // kinds, 1)))
    numbers = seen_by, level_index(configs, levels), moves.sites, moves.shifts
    floats = *by_site, readout, weights.on_site, weights.pairs, weights.values
    return *floats, *(jnp.asarray(each, jnp.int32) for each in numbers)


def _work(weights: Any) -> int:
    return 8 * weights.embedding[0, :, 0].size


def log_ratios(weights: Any, configs: Any, moves: Any, wanted: Any) -> Any:
    """log ψ(s′) − log ψ(s) where `wanted`."""
    operands = *_operands(weights, configs, moves), wanted.astype(jnp.int8)
    result = jax.ShapeDtypeStruct(wanted.shape, jnp.float64)
    return worker(np.dtype("float32"))(RATIOS, operands, [result], len(moves) * _work(weights))[0]


def swept(weights: Any, configs: Any, sweep: Any) -> tuple[Any, Any]:
    """The configurations after the proposals of `Chains.sweep` with `Hops`, and the moves made."""
    moves, levels = sweep.moves, len(weights.values)
    bounds = jnp.stack([moves.lowest, moves.highest], axis=-1).astype(jnp.int32)
    operands = (
        *_operands(weights, configs, moves),
        level_index(bounds, levels),
        sweep.candidates[:, 0].T,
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
def _arrays(frame: int) -> Any:
    """The model, the moves, and room for one configuration's state and for a trial move."""
    sites, levels = length(frame, ON_SITE, 0), length(frame, ON_SITE, 1)
    hidden, shape = length(frame, BIASES, 1), (length(frame, SITES, 0), length(frame, SITES, 1))
    model = (
        carray(data(frame, EMBEDDING), length(frame, EMBEDDING, 0) * hidden, np.float32),
        carray(data(frame, BIASES), sites * hidden, np.float32),
        carray(data(frame, READOUT), sites * hidden, np.float32),
        carray(data(frame, ON_SITE), (sites, levels), np.float32),
        carray(data(frame, PAIRS), (sites, sites), np.float32),
        carray(data(frame, VALUES), levels, np.float32),
        carray(data(frame, SEEN_BY), (sites, length(frame, SEEN_BY, 1), 2), np.int32),
    )
    moves = (
        carray(data(frame, SITES), shape, np.int32),
        carray(data(frame, SHIFTS), shape, np.int32),
    )
    # The levels, θ, its activation, and the field of the pairs.
    units, field = np.empty((4, sites * hidden), np.float32), np.empty(sites, np.float32)
    state = np.empty(sites, np.int32), units[0], units[1], field
    # The sites that are touched and whether each is, their θ and its activation, and new levels.
    touched, new = np.empty(sites, np.int32), np.empty(shape[1], np.int32)
    return model, moves, state, (touched, np.zeros(sites, np.bool_), units[2], units[3], new)


@kernel
def _begin(model: Any, state: Any, config: Array) -> None:
    (embedding, biases, _, _, pairs, values, seen_by), (levels, theta, active, field) = model, state
    blocks = len(theta) // len(levels) // WIDTH
    for k in range(len(theta)):
        theta[k] = biases[k]
    for site in range(len(levels)):
        levels[site], field[site] = config[site], 0
    for site in range(len(levels)):
        k = 0
        while seen_by[site, k, 0] >= 0:
            to, row = seen_by[site, k, 0] * blocks, (seen_by[site, k, 1] + levels[site]) * blocks
            for b in range(blocks):
                store(theta, to + b, load(theta, to + b) + load(embedding, row + b))
            k += 1
        for other in range(len(levels)):
            field[other] += pairs[site, other] * values[levels[site]]
    for b in range(len(theta) // WIDTH):
        store(active, b, load(theta, b) + hypotenuse(load(theta, b)))


@inlined
def _try(model: Any, state: Any, moves: Any, move: int, trial: Any) -> tuple[float, int]:
    """The change of log ψ, and how many sites the move touches."""
    embedding, _, readout, on_site, pairs, values, seen_by = model
    (levels, theta, active, field), (touched, is_touched, new_theta, new_active, new) = state, trial
    (sites, shifts), blocks = moves, len(theta) // len(levels) // WIDTH
    minus, count, change = filled(np.float32(-1)), 0, 0.0
    for end in range(len(new)):
        site, shift = sites[move, end], shifts[move, end]
        old = levels[site]
        new[end] = old if shift == 0 else 1 - old if len(values) == 2 else old + shift
        if shift == 0:
            continue
        step = values[new[end]] - values[old]
        change += on_site[site, new[end]] - on_site[site, old]
        change += step * (field[site] + pairs[site, site] * step / 2)
        for earlier in range(end):
            other = sites[move, earlier]
            change += step * pairs[site, other] * (values[new[earlier]] - values[levels[other]])
        k = 0
        while seen_by[site, k, 0] >= 0:
            viewer, row = seen_by[site, k, 0], seen_by[site, k, 1]
            source = new_theta if is_touched[viewer] else theta
            for b in range(blocks):
                gained = load(embedding, (row + new[end]) * blocks + b)
                moved = gained + minus * load(embedding, (row + old) * blocks + b)
                store(new_theta, viewer * blocks + b, load(source, viewer * blocks + b) + moved)
            if not is_touched[viewer]:
                touched[count], is_touched[viewer] = viewer, True
                count += 1
            k += 1
    network = filled(np.float32(0))
    for k in range(count):
        is_touched[touched[k]] = False
        for b in range(touched[k] * blocks, (touched[k] + 1) * blocks):
            after = load(new_theta, b) + hypotenuse(load(new_theta, b))
            store(new_active, b, after)
            network = network + load(readout, b) * (after + minus * load(active, b))
    return change + total(network), count


@kernel
def _ratios_of_one(model: Any, state: Any, moves: Any, trial: Any, wanted: Any, found: Any) -> None:
    for move in range(len(wanted)):
        found[move] = _try(model, state, moves, move, trial)[0] if wanted[move] else 0.0


@outer_kernel
def _ratios(frame: int, first: int, last: int) -> None:
    model, moves, state, trial = _arrays(frame)
    configs = carray(data(frame, CONFIGS), (length(frame, CONFIGS, 0), len(state[0])), np.int32)
    wanted = carray(data(frame, OWN), (len(configs), len(moves[0])), np.int8)
    found = carray(data(frame, OWN + 1), wanted.shape, np.float64)
    for row in range(first, last):
        _begin(model, state, configs[row])
        _ratios_of_one(model, state, moves, trial, wanted[row], found[row])


@inlined
def _is_possible(levels: Array, sites: Array, bounds: Array, move: int) -> int:
    is_possible = True
    for end in range(sites.shape[1]):
        level = levels[sites[move, end]]
        is_possible &= (bounds[move, end, 0] <= level) & (level <= bounds[move, end, 1])
    return 1 if is_possible else 0


@inlined
def _swap_levels(levels: Array, moves: Any, move: int, new: Array, table: Any) -> int:
    """Exchange a move's levels with `new`, and return how many more moves are then possible."""
    (sites, shifts), (bounds, by_site, possible), more = moves, table, 0
    for end in range(len(new)):
        if shifts[move, end]:
            levels[sites[move, end]], new[end] = new[end], levels[sites[move, end]]
    for end in range(len(new)):
        site = sites[move, end]
        for k in range(1, by_site[site, 0] + 1):
            other = by_site[site, k]
            now = _is_possible(levels, sites, bounds, other)
            more, possible[other] = more + now - possible[other], now
    return more


@kernel
def _run_chain(model: Any, state: Any, moves: Any, trial: Any, table: Any, noise: Any) -> int:
    (pairs, values), (levels, theta, active, field) = model[4:6], state
    (touched, _, new_theta, new_active, new), (bounds, _, possible) = trial, table
    (drawn, thresholds, beta), blocks = noise, len(theta) // len(levels) // WIDTH
    count, made = 0, 0
    for move in range(len(possible)):
        possible[move] = _is_possible(levels, moves[0], bounds, move)
        count += possible[move]
    for step in range(len(drawn) if count else 0):
        move, rank = -1, drawn[step] % count
        while rank >= 0:
            move += 1
            rank -= possible[move]
        change, near = _try(model, state, moves, move, trial)
        after = count + _swap_levels(levels, moves, move, new, table)
        if not thresholds[step] < 2 * beta * change + np.log(count / after):
            _swap_levels(levels, moves, move, new, table)
            continue
        for k in range(near):
            for b in range(touched[k] * blocks, (touched[k] + 1) * blocks):
                store(theta, b, load(new_theta, b))
                store(active, b, load(new_active, b))
        for end in range(len(new)):
            if moves[1][move, end]:
                site = moves[0][move, end]
                rise = values[levels[site]] - values[new[end]]
                for other in range(len(levels)):
                    field[other] += pairs[site, other] * rise
        count, made = after, made + 1
    return made


@outer_kernel
def _sweep(frame: int, first: int, last: int) -> None:
    model, moves, state, trial = _arrays(frame)
    chains, sites, proposals = length(frame, CONFIGS, 0), len(state[0]), length(frame, OWN + 1, 1)
    configs = carray(data(frame, CONFIGS), (chains, sites), np.int32)
    bounds = carray(data(frame, OWN), (len(moves[0]), moves[0].shape[1], 2), np.int32)
    drawn = carray(data(frame, OWN + 1), (chains, proposals), np.int32)
    thresholds = carray(data(frame, OWN + 2), (chains, proposals), np.float32)
    betas = carray(data(frame, OWN + 3), chains, np.float64)
    ends = carray(data(frame, OWN + 4), (chains, sites), np.int32)
    made = carray(data(frame, OWN + 5), chains, np.float32)
    table = bounds, moves_by_site(moves[0], sites), np.empty(len(bounds), np.int8)
    for chain in range(first, last):
        _begin(model, state, configs[chain])
        noise = drawn[chain], thresholds[chain], betas[chain]
        made[chain] = _run_chain(model, state, moves, trial, table, noise)
        for site in range(sites):
            ends[chain, site] = state[0][site]


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    if operation == SWEEP:
        _sweep(frame, first, last)
    else:
        _ratios(frame, first, last)


worker = workers("local", _operate)
