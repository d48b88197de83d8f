"""A determinant's amplitudes, derivatives, ratios and sweeps, as CPU kernels.

A move changes the backflow only on the sites near it, so its ratio is a minor of a few rows.
"""

from typing import Any

import numpy as np
from numba import carray

from ansatz.networks.determinants.elimination import (
    add_multiple,
    minor,
    new_matrix,
    new_rows,
    replace,
    squared,
)
from ansatz.networks.determinants.greens_function import Operation
from ansatz.numerics.kernels.drift import keeps_digits, passes_node
from ansatz.numerics.kernels.foreign import data, inlined, kernel, length, outer_kernel, workers
from ansatz.numerics.kernels.lanes import WIDTH, hypotenuse, load, store, total

AMPLITUDES, DERIVATIVES, RATIOS, SWEEP, HOP = map(int, Operation)
# The operands of every call, and then those of ratios and sweeps.
CONFIGS, ORBITALS, HOLES, SOURCES, WEIGHTS = range(5)
NEIGHBOURS, KINDS, BIASES, EMBEDDING, READOUT, UNITS, MOVES, OWN = range(5, 13)
Array = np.ndarray


@outer_kernel
def _common(frame: int, like: Array) -> Any:
    modes, count = length(frame, ORBITALS, 0), length(frame, ORBITALS, 1)
    return (
        carray(data(frame, CONFIGS), (length(frame, CONFIGS, 0), modes), np.int32),
        carray(data(frame, ORBITALS), (modes, count), like.dtype),
        carray(data(frame, HOLES), modes, np.int32),
        carray(data(frame, SOURCES), (modes, length(frame, SOURCES, 1)), np.uint32),
    )


@kernel
def _pick(config: Array, holes: Array, picked: Array) -> float:
    """List the modes whose rows make up A, the even ones first. Returns ψ/det A as an angle.

    It is NaN if their number is not that of the orbitals.
    """
    count = swaps = holes_below = odd_below = 0
    for mode in range(len(config)):
        if (config[mode] > 0) != holes[mode]:
            swaps += holes_below + (0 if mode % 2 else odd_below)
            count, odd_below = count + 1, odd_below + mode % 2
        holes_below += holes[mode]
    if count != len(picked):
        return np.nan
    count = 0
    for parity in range(2):
        for mode in range(parity, len(config), 2):
            if (config[mode] > 0) != holes[mode]:
                picked[count], count = mode, count + 1
    return np.pi * (swaps % 2)


@outer_kernel
def _amplitudes(frame: int, has_slopes: bool, first: int, last: int, like: Array) -> None:
    """From each sample's own weights to log ψ, and its slopes in the orbitals and those weights."""
    configs, orbitals, holes, sources = _common(frame, like)
    batch, (modes, count), width = len(configs), orbitals.shape, sources.shape[1]
    weights = carray(data(frame, WEIGHTS), (batch, modes, width), like.dtype)
    logs = carray(data(frame, WEIGHTS + 1), batch, np.complex128)
    orbital_slopes = carray(data(frame, WEIGHTS + 2), (batch, modes, count), like.dtype)
    weight_slopes = carray(data(frame, WEIGHTS + 3), (batch, modes, width), like.dtype)
    # A, and below it the identity, which becomes A⁻¹.
    matrix = new_matrix(count * (1 + has_slopes), count, like)
    rows, picked = new_rows(count, 1, like), np.empty(count, np.uint32)
    inverse = np.empty(count, like.dtype)
    for sample in range(first, last):
        angle = _pick(configs[sample], holes, picked)
        logs[sample], matrix[:] = -np.inf, 0
        if not np.isnan(angle):
            for row, mode in enumerate(picked):
                rows[0][row, 0], rows[1][row, 0], rows[2][row] = row, 1, row
                _add_rows(matrix[row], weights[sample, mode], orbitals, sources[mode])
                if has_slopes:
                    matrix[count + row, row] = 1
            logs[sample] = replace(matrix, rows, count, np.bool_(True)) + 1j * angle
        if has_slopes:
            orbital_slopes[sample], weight_slopes[sample] = 0, 0
            for row in range(0 if logs[sample].real == -np.inf else count):
                mode = picked[row]
                for orbital in range(count):
                    inverse[orbital] = matrix[count + orbital, rows[2][row]]
                own = sources[mode], weights[sample, mode], weight_slopes[sample, mode]
                _add_slopes(orbitals, inverse, own, orbital_slopes[sample])


@kernel
def _add_rows(row: Array, weights: Array, orbitals: Array, sources: Array) -> None:
    for k in range(len(sources)):
        add_multiple(row, weights[k], orbitals[sources[k]])


@kernel
def _add_slopes(orbitals: Array, inverse: Array, own: Any, orbital_slopes: Array) -> None:
    """Those of one row of A, from its column of A⁻¹."""
    sources, weights, weight_slopes = own
    for k in range(len(sources)):
        add_multiple(orbital_slopes[sources[k]], weights[k], inverse)
        slope = orbitals.dtype.type(0)
        for orbital in range(len(inverse)):
            slope += orbitals[sources[k], orbital] * inverse[orbital]
        weight_slopes[k] = slope


@outer_kernel
def _network(frame: int, like: Array) -> Any:
    """The arrays of `Backflow`, and room for one site's hidden units. With none it does nothing."""
    sites, width = length(frame, NEIGHBOURS, 0), length(frame, NEIGHBOURS, 1)
    return (
        carray(data(frame, NEIGHBOURS), (sites, width), np.uint32),
        carray(data(frame, KINDS), sites, np.int32),
        carray(data(frame, BIASES), (sites, length(frame, BIASES, 1)), np.float32),
        carray(data(frame, EMBEDDING), 1, np.float32),
        carray(data(frame, READOUT), 1, np.float32),
        carray(data(frame, UNITS), length(frame, UNITS, 0), like.dtype),
        np.zeros(length(frame, BIASES, 1), np.float32),
    )


@inlined
def _activate(network: Any, states: Array, site: int) -> None:
    neighbours, kinds, biases, embedding, _, _, hidden = network
    width, blocks, options = neighbours.shape[1], len(hidden) // WIDTH, states[-1] + 1
    for block in range(blocks):
        theta = load(biases, site * blocks + block)
        for k in range(width):
            row = (kinds[site] * width + k) * options + states[neighbours[site, k]]
            theta = theta + load(embedding, row * blocks + block)
        store(hidden, block, theta + hypotenuse(theta))


@inlined
def _output(network: Any, number: int) -> Any:
    """One number from the hidden units, with the outputs of all kinds of site numbered in turn."""
    _, _, _, _, readout, units, hidden = network
    blocks, value = len(hidden) // WIDTH, units.dtype.type(0)
    for part in range(len(units) if blocks else 0):
        start = (number * len(units) + part) * blocks
        sums = load(readout, start) * load(hidden, 0)
        for block in range(1, blocks):
            sums = sums + load(readout, start + block) * load(hidden, block)
        value += units[part] * total(sums)
    return value


@inlined
def _site_log(model: Any, states: Array, site: int) -> Any:
    """The site's own term of log ψ. It leaves its hidden units for `_fill_row`."""
    holes, sources, _, network = model
    _activate(network, states, site)
    outputs = 1 + sources.shape[1] * (len(holes) // len(network[1]))
    return _output(network, network[1][site] * outputs)


@inlined
def _fill_row(model: Any, site: int, spin: int, rows: Any, row: int) -> None:
    holes, sources, links, network = model
    spins, width = len(holes) // len(network[1]), sources.shape[1]
    mode, first = spins * site + spin, network[1][site] * (1 + spins * width) + 1 + spin * width
    for k in range(width):
        rows[0][row, k] = sources[mode, k]
        rows[1][row, k] = links[mode, k] * ((k == 0) + _output(network, first + k))


@outer_kernel
def _workspace(orbitals: Array, sites: int, width: int, like: Array) -> Any:
    """For a configuration, and for a move from it.

    states: of each site, with a bit for each spin. A last one stands for a site that is not there.
    columns: of each mode's row, or −1. holders: the mode of each new row.
    """
    modes, count = orbitals.shape
    green, columns = new_matrix(modes, count, like), np.empty(modes, np.int64)
    states, site_logs = np.full(sites + 1, 2 ** (modes // sites)), np.zeros(sites, like.dtype)
    near, near_logs = np.empty(sites + 1, np.int64), np.zeros(sites, like.dtype)
    holders, room = np.empty(count, np.uint32), np.zeros((count, count + 4), like.dtype)
    is_near = np.arange(sites + 1) == sites
    move = new_rows(count, width, like), holders, near, near_logs, is_near, room
    return (green, columns, states, site_logs), move


@kernel
def _fill_states(config: Array, states: Array) -> None:
    spins = len(config) // (len(states) - 1)
    for site in range(len(states) - 1):
        states[site] = 0
        for spin in range(spins):
            states[site] += (config[spins * site + spin] > 0) << spin


@kernel
def _solve(orbitals: Array, model: Any, config: Array, state: Any, move: Any) -> complex:
    """log ψ and its Green's function, from scratch."""
    (green, columns, states, site_logs), rows, picked = state, move[0], move[1]
    sites, angle = len(site_logs), _pick(config, model[0], picked)
    spins = len(config) // sites
    if np.isnan(angle):
        return complex(-np.inf, 0)
    _fill_states(config, states)
    for mode in range(len(config)):
        columns[mode] = -1
        for orbital in range(orbitals.shape[1]):
            green[mode, orbital] = orbitals[mode, orbital]
    for row in range(len(picked)):
        columns[picked[row]], rows[2][row] = row, row
    log_psi = 1j * angle
    for site in range(sites):
        site_logs[site] = _site_log(model, states, site)
        log_psi += site_logs[site]
        for spin in range(spins):
            if columns[spins * site + spin] >= 0:
                _fill_row(model, site, spin, rows, columns[spins * site + spin])
    log_psi += replace(green, rows, len(picked), np.bool_(False))
    for row in range(len(picked)):
        columns[picked[row]] = rows[2][row]
    return log_psi


@inlined
def _flip(states: Array, spins: int, flipped: Array) -> None:
    for mode in flipped:
        states[mode >> (spins - 1)] ^= 1 << (mode & (spins - 1))


@inlined
def _propose(model: Any, state: Any, flipped: Array, move: Any) -> Any:
    """ψ(s′)/ψ(s) but for the sign of the move, the number of new rows, and that of sites near it.

    It reorders `flipped`, as a mode that loses its row, the one that gains it, and so on.
    """
    holes, neighbours, has_backflow = model[0], model[3][0], len(model[3][6]) >= WIDTH
    green, columns, states, site_logs = state
    rows, holders, near, near_logs, is_near, room = move
    spins, lost, count, sites = len(columns) // len(site_logs), 0, 0, 0
    for mode in flipped:
        lost += columns[mode] >= 0
    if 2 * lost != len(flipped):
        return green.dtype.type(0), 0, 0
    for mode in flipped:
        for site in neighbours[mode >> (spins - 1)]:
            near[sites], sites = site, sites + (not is_near[site])
            is_near[site] = True
    _flip(states, spins, flipped)
    log_factor, pairs = green.dtype.type(0), 0
    for k in range(sites):
        site = near[k]
        is_near[site], near_logs[k] = False, _site_log(model, states, site)
        log_factor += near_logs[k] - site_logs[site]
        for spin in range(spins):
            mode = spins * site + spin
            has_no_row = (states[site] >> spin) & 1 == holes[mode]
            if has_no_row or (columns[mode] >= 0 and not has_backflow):
                continue
            _fill_row(model, site, spin, rows, count)
            holders[count], rows[2][count] = mode, columns[mode]
            if columns[mode] < 0:
                rows[2][count], pairs = _pair_up(flipped[2 * pairs :], columns, mode), pairs + 1
            count += 1
    _flip(states, spins, flipped)
    ratio = minor(green, rows, count, room)
    return ratio * np.exp(log_factor) if has_backflow else ratio, count, sites


@inlined
def _pair_up(flipped: Array, columns: Array, gaining: int) -> int:
    """Put a mode that loses its row first, and `gaining` second. Returns that row's column."""
    for place in range(2):
        for k in range(place, len(flipped)):
            if flipped[k] == gaining if place else columns[flipped[k]] >= 0:
                flipped[place], flipped[k] = flipped[k], flipped[place]
                break
    return columns[flipped[0]]


@kernel
def _accept(state: Any, flipped: Array, move: Any, count: int, sites: int) -> None:
    (green, columns, states, site_logs), (rows, holders, near, near_logs, _, _) = state, move
    replace(green, rows, count, np.bool_(False))
    _flip(states, len(columns) // len(site_logs), flipped)
    for mode in flipped:
        columns[mode] = -1
    for row in range(count):
        columns[holders[row]] = rows[2][row]
    for k in range(sites):
        site_logs[near[k]] = near_logs[k]


@inlined
def _list_flipped(move: Array, flipped: Array) -> int:
    """List the modes that a row of (mode, shift, ...) entries changes, and count them."""
    count = 0
    for k in range(len(move)):
        flipped[count] = move[k, 0]
        count += move[k, 1] != 0
    return count


@inlined
def _sign(below: Array, flipped: Array) -> int:
    """As `flipping_sign`, from the number of particles below each mode."""
    swaps = 0
    for k in range(len(flipped)):
        swaps += below[flipped[k]]
        for earlier in range(k):
            swaps += flipped[earlier] < flipped[k]
    return 1 - 2 * (swaps & 1)


@kernel
def _count_below(config: Array, below: Array) -> None:
    for mode in range(len(config)):
        below[mode + 1] = below[mode] + (config[mode] > 0)


@outer_kernel
def _prepared(frame: int, like: Array) -> Any:
    """What ratios and sweeps share. A move lists (mode, shift), and for a sweep what it needs."""
    configs, orbitals, holes, sources = _common(frame, like)
    links, network = carray(data(frame, WEIGHTS), sources.shape, like.dtype), _network(frame, like)
    shape = length(frame, MOVES, 0), length(frame, MOVES, 1), length(frame, MOVES, 2)
    moves, flipped = carray(data(frame, MOVES), shape, np.int32), np.empty(shape[1], np.int64)
    state, move = _workspace(orbitals, len(network[1]), sources.shape[1], like)
    return configs, orbitals, (holes, sources, links, network), moves, flipped, state, move


@outer_kernel
def _ratios(frame: int, first: int, last: int, like: Array) -> None:
    configs, orbitals, model, moves, room, state, move = _prepared(frame, like)
    wanted = carray(data(frame, OWN), (len(configs), len(moves)), np.bool_)
    logs = carray(data(frame, OWN + 1), len(configs), np.complex128)
    ratios = carray(data(frame, OWN + 2), wanted.shape, like.dtype)
    below = np.zeros(len(orbitals) + 1, np.int64)
    for sample in range(first, last):
        logs[sample], ratios[sample] = _solve(orbitals, model, configs[sample], state, move), 0
        _count_below(configs[sample], below)
        if np.isfinite(logs[sample].real):
            _fill_ratios(model, state, move, (moves, wanted[sample], room, below), ratios[sample])
        else:
            ratios[sample] = np.nan


@kernel
def _fill_ratios(model: Any, state: Any, move: Any, asked: Any, ratios: Array) -> None:
    moves, wanted, room, below = asked
    green, columns, has_backflow = state[0], state[1], len(model[3][6]) >= WIDTH
    for number in range(len(moves)):
        if not wanted[number]:
            continue
        flipped = room[: _list_flipped(moves[number], room)]
        if has_backflow or len(flipped) != 2:
            ratios[number] = _propose(model, state, flipped, move)[0] * _sign(below, flipped)
            continue
        # One entry of G. With no branch on the configuration, it is several times as fast.
        i, j = flipped[0], flipped[1]
        lost = i + (j - i) * (columns[i] < 0)
        gained, is_hop = i + j - lost, (columns[i] < 0) != (columns[j] < 0)
        sign = 1 - 2 * ((below[i] + below[j] + (lost < gained)) & 1)
        ratios[number] = is_hop * sign * green[gained, max(columns[lost], 0)]


@outer_kernel
def _hop(frame: int, first: int, last: int, like: Array) -> None:
    """As `ByKernel.carried`. It reads the ratios while the update has G in the cache."""
    configs, orbitals, model, moves, room, own, move = _prepared(frame, like)
    rows, count = len(configs), length(frame, OWN + 8, 1)
    before = carray(data(frame, OWN + 3), configs.shape, np.int32)
    made = carray(data(frame, OWN + 4), (rows, len(room), 2), np.int32)
    logs = carray(data(frame, OWN + 5), rows, np.complex128)
    greens = carray(data(frame, OWN + 6), (rows, *own[0].shape), like.dtype)
    columns = carray(data(frame, OWN + 7), configs.shape, np.int64)
    ratios = carray(data(frame, OWN + 8), (rows, count), like.dtype)
    below, every = np.zeros(len(orbitals) + 1, np.int64), np.ones(count, np.bool_)
    for k in range(first, last):
        state = greens[k], columns[k], own[2], own[3]
        flipped, ratio = room[: _list_flipped(made[k], room)], like.dtype.type(0)
        if np.isfinite(logs[k].real) and keeps_digits(greens[k]):
            _fill_states(before[k], state[2])
            ratio, replaced, sites = _propose(model, state, flipped, move)
        if passes_node(ratio):
            greens[k] = 0  # Its padding too, which may have met a NaN.
            logs[k] = _solve(orbitals, model, configs[k], state, move)
        else:
            _count_below(before[k], below)
            logs[k] += np.log(complex(ratio * _sign(below, flipped)))
            _accept(state, flipped, move, replaced, sites)
        _count_below(configs[k], below)
        ratios[k], image = np.nan, k * (len(moves) // count) // rows
        if np.isfinite(logs[k].real):
            asked = moves[image * count : (image + 1) * count], every, room, below
            _fill_ratios(model, state, move, asked, ratios[k])


@outer_kernel
def _needs_by_mode(moves: Array, modes: int) -> Any:
    """For each mode, the moves that need a value there, and those values."""
    counts = np.zeros(modes, np.int64)
    for entry in moves.reshape(-1, 3):
        counts[entry[0]] += entry[2] != 0
    needs = np.zeros((modes, counts.max(), 2), np.int32)
    counts[:] = 0
    for number in range(len(moves)):
        for entry in moves[number]:
            if entry[2]:
                needs[entry[0], counts[entry[0]], 0] = number
                needs[entry[0], counts[entry[0]], 1] = entry[2]
                counts[entry[0]] += 1
    return needs


@inlined
def _flip_in(config: Array, flipped: Array, needs: Array, unmet: Array) -> int:
    """Flip modes, keep count of each move's unmet needs, and return the gain in possible moves."""
    gain = 0
    for mode in flipped:
        config[mode] = -config[mode]
        for k in range(needs.shape[1]):
            number = np.uint32(needs[mode, k, 0])
            gain -= unmet[number] == 0
            unmet[number] -= needs[mode, k, 1] * config[mode]
            gain += unmet[number] == 0
    return gain


@kernel
def _possible_move(unmet: Array, rank: int) -> int:
    """The number of the possible move of this rank."""
    start = 0
    while True:
        found = 0
        for k in range(32):
            found += unmet[np.uint64(start + k)] == 0
        if found > rank:
            break
        start, rank = start + 32, rank - found
    while rank or unmet[start]:
        start, rank = start + 1, rank - (unmet[start] == 0)
    return start


@inlined
def _jastrow_change(
    couplings: Array, field: Array, states: Array, flipped: Array, room: Array
) -> Any:
    """Of ½ xᵀCx, where x marks each site's state. room: gets the places in x, before and after."""
    options = states[-1]
    spins, change = options // 2, 0.0
    for k, mode in enumerate(flipped):
        site = mode >> (spins - 1)
        old = options * site + states[site]
        _flip(states, spins, flipped[k : k + 1])
        new = options * site + states[site]
        room[k, 0], room[k, 1] = old, new
        change += field[new] - field[old]
        change += (couplings[new, new] + couplings[old, old]) / 2 - couplings[new, old]
        for earlier in range(k):
            before, after = room[earlier, 0], room[earlier, 1]
            change += couplings[after, new] - couplings[after, old]
            change -= couplings[before, new] - couplings[before, old]
    _flip(states, spins, flipped)
    return change


@outer_kernel
def _sweep(frame: int, first: int, last: int, like: Array) -> None:
    """The proposals of `Chains.sweep` with `Hops`, and a Jastrow factor carried along."""
    starts, orbitals, model, moves, room, state, move = _prepared(frame, like)
    chains, size, proposals = len(starts), length(frame, OWN, 0), length(frame, OWN + 1, 1)
    couplings = carray(data(frame, OWN), (size, size), np.float64)
    drawn = carray(data(frame, OWN + 1), (chains, proposals), np.int32)
    thresholds = carray(data(frame, OWN + 2), (chains, proposals), np.float64)
    betas = carray(data(frame, OWN + 3), chains, np.float64)
    configs = carray(data(frame, OWN + 4), starts.shape, np.int32)
    outcomes = carray(data(frame, OWN + 5), (chains, 2), np.float64)
    needs, unmet = _needs_by_mode(moves, len(orbitals)), np.ones(len(moves) + 32, np.int8)
    field, places, states = np.empty(size), np.empty((len(room), 2), np.int64), state[2]
    log_counts = np.log(np.maximum(np.arange(len(moves) + 1), 1))
    for chain in range(first, last):
        config, accepted, possible = configs[chain], 0, 0
        log_density = 2 * _solve(orbitals, model, config, state, move).real
        for number in range(len(moves)):
            unmet[number] = 0
            for k in range(moves.shape[1]):
                unmet[number] += moves[number, k, 2] * config[moves[number, k, 0]] < 0
            possible += unmet[number] == 0
        field[:] = 0
        for site in range(len(states) - 1):
            add_multiple(field, 1.0, couplings[states[-1] * site + states[site]])
        for site in range(len(states) - 1):
            log_density += field[states[-1] * site + states[site]]
        for step in range(proposals if possible and np.isfinite(log_density) else 0):
            number = _possible_move(unmet, drawn[chain, step] % possible)
            flipped = room[: _list_flipped(moves[number], room)]
            ratio, count, sites = _propose(model, state, flipped, move)
            log_ratio = np.log(squared(ratio))
            log_ratio += 2 * _jastrow_change(couplings, field, states, flipped, places)
            margin = betas[chain] * log_ratio + log_counts[possible] - thresholds[chain, step]
            # Most proposals fail even with the fewest moves that can be left after them.
            if not margin > log_counts[max(possible - len(flipped) * needs.shape[1], 0)]:
                continue
            after = possible + _flip_in(config, flipped, needs, unmet)
            if not margin > log_counts[after]:
                _flip_in(config, flipped, needs, unmet)
                continue
            _accept(state, flipped, move, count, sites)
            for k in range(len(flipped)):
                add_multiple(field, -1.0, couplings[places[k, 0]])
                add_multiple(field, 1.0, couplings[places[k, 1]])
            log_density, possible = log_density + log_ratio, after
            accepted += len(flipped) > 0
        outcomes[chain, 0], outcomes[chain, 1] = log_density, accepted


def _operate(frame: int, operation: int, first: int, last: int, like: Array) -> None:
    if operation == SWEEP:
        _sweep(frame, first, last, like)
    elif operation == RATIOS:
        _ratios(frame, first, last, like)
    elif operation == HOP:
        _hop(frame, first, last, like)
    else:
        _amplitudes(frame, operation == DERIVATIVES, first, last, like)


worker = workers("determinants", _operate)
