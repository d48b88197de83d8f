"""What a move does to a `LocalNetwork`, for the CPU's kernels.

It changes each layer only on the sites that see a change, so it costs the same on any lattice.
"""

from typing import Any, NamedTuple

import numpy as np

from ansatz.numerics.kernels.foreign import inlined, kernel
from ansatz.numerics.kernels.lanes import WIDTH, filled, hypotenuse, load, store, total

Array = np.ndarray


class Model(NamedTuple):
    """`Weights`, with the hidden units of the sites one after another, in blocks of `WIDTH`.

    embedding: a row for each kind or site, slot, own level, and level that is seen.
    mixing: one for each kind, slot and unit that is seen.
    sees, seen_by, mixed_by: for each site, how many rows follow, and then rows of another site and
        the number of the kind and slot.
    """

    embedding: Array
    mixing: Array
    first_biases: Array
    second_biases: Array
    first_readout: Array
    second_readout: Array
    on_site: Array
    pairs: Array
    values: Array
    sees: Array
    seen_by: Array
    mixed_by: Array
    blocks: int


class Layer(NamedTuple):
    """Its inputs and activations, and those after a trial move on the sites that this touches.

    touched: how many those are, and then their list.
    """

    inputs: Array
    active: Array
    new_inputs: Array
    new_active: Array
    touched: Array
    is_touched: Array


class State(NamedTuple):
    """field: of the Jastrow factor. old: the levels that a trial move has replaced."""

    levels: Array
    field: Array
    first: Layer
    second: Layer
    old: Array
    rise: Array


@inlined
def _activation(x: Any) -> Any:
    return x + hypotenuse(x) + filled(np.float32(-1))


@inlined
def _touch(layer: Layer, site: int) -> bool:
    """List a site, and say whether it was listed before."""
    was_touched = layer.is_touched[site]
    layer.touched[layer.touched[0] + 1], layer.is_touched[site] = site, True
    layer.touched[0] += not was_touched
    return was_touched


@inlined
def _embed(model: Model, levels: Array, site: int, inputs: Array, blocks: int) -> None:
    """A site's θ from scratch."""
    count = len(model.values)
    for b in range(blocks):
        theta = load(model.first_biases, site * blocks + b)
        for k in range(1, model.sees[site, 0, 0] + 1):
            other = model.sees[site, k, 0]
            row = (model.sees[site, k, 1] * count + levels[site]) * count + levels[other]
            theta = theta + load(model.embedding, row * blocks + b)
        store(inputs, site * blocks + b, theta)


@inlined
def _mixed(model: Model, slot: int, b: int, units: Array, start: Any, blocks: int) -> Any:
    """One block of start + W · units. Four sums, so that none waits for its last term."""
    one = start
    two = three = four = filled(np.float32(0))
    for group in range(blocks):
        for k in range(0, WIDTH, 4):
            unit = np.uint64(group * WIDTH + k)
            at = (slot * blocks * WIDTH + group * WIDTH + k) * blocks + b
            one = one + filled(units[unit]) * load(model.mixing, at)
            two = two + filled(units[unit + np.uint64(1)]) * load(model.mixing, at + blocks)
            three = three + filled(units[unit + np.uint64(2)]) * load(model.mixing, at + 2 * blocks)
            four = four + filled(units[unit + np.uint64(3)]) * load(model.mixing, at + 3 * blocks)
    return (one + two) + (three + four)


@kernel
def begin(model: Model, state: State, config: Array) -> None:
    levels, first, second, blocks = state.levels, state.first, state.second, model.blocks
    for site in range(len(levels)):
        levels[site], state.field[site] = config[site], 0
    for k in range(len(second.inputs)):
        second.inputs[k] = model.second_biases[k]
    for site in range(len(levels)):
        _embed(model, levels, site, first.inputs, blocks)
        for b in range(blocks):
            active = _activation(load(first.inputs, site * blocks + b))
            store(first.active, site * blocks + b, active)
            store(state.rise, b, active)
        for k in range(1, model.mixed_by[site, 0, 0] + 1):
            viewer = model.mixed_by[site, k, 0]
            for b in range(blocks):
                phi = load(second.inputs, viewer * blocks + b)
                phi = _mixed(model, model.mixed_by[site, k, 1], b, state.rise, phi, blocks)
                store(second.inputs, viewer * blocks + b, phi)
        for other in range(len(levels)):
            state.field[other] += model.pairs[site, other] * model.values[levels[site]]
    for b in range(len(levels) * blocks):
        store(second.active, b, _activation(load(second.inputs, b)))


@kernel
def log_psi(model: Model, state: State) -> float:
    network, rest = filled(np.float32(0)), 0.0
    for b in range(len(state.levels) * model.blocks):
        network = network + load(model.first_readout, b) * load(state.first.active, b)
        network = network + load(model.second_readout, b) * load(state.second.active, b)
    for site, level in enumerate(state.levels):
        rest += model.on_site[site, level] + state.field[site] * model.values[level] / 2
    return rest + total(network)


@kernel
def tried(model: Model, state: State, sites: Array, shifts: Array) -> float:
    """Make a move in the levels alone, and return its change of log ψ. `keep` or `undo` follows."""
    if model.blocks == 1:  # The usual case is compiled without the loops over blocks.
        return _tried(model, state, sites, shifts, 1)
    return _tried(model, state, sites, shifts, model.blocks)


@inlined
def _tried(model: Model, state: State, sites: Array, shifts: Array, blocks: int) -> float:
    levels, first, second = state.levels, state.first, state.second
    values, count, minus, change = model.values, len(model.values), filled(np.float32(-1)), 0.0
    first.touched[0] = second.touched[0] = 0
    for end in range(len(sites)):
        site = sites[end]
        old = state.old[end] = levels[site]
        if shifts[end] == 0:
            continue
        new = levels[site] = 1 - old if count == 2 else old + shifts[end]
        field = state.field[site] + model.pairs[site, site] * (values[new] - values[old]) / 2
        for earlier in range(end):
            step = values[levels[sites[earlier]]] - values[state.old[earlier]]
            field += model.pairs[site, sites[earlier]] * step * (shifts[earlier] != 0)
        change += model.on_site[site, new] - model.on_site[site, old]
        change += (values[new] - values[old]) * field
        for k in range(1, model.seen_by[site, 0, 0] + 1):
            viewer = model.seen_by[site, k, 0]
            row = (model.seen_by[site, k, 1] * count + levels[viewer]) * count
            source = first.new_inputs if _touch(first, viewer) else first.inputs
            for b in range(blocks):
                theta = load(source, viewer * blocks + b)
                theta = theta + load(model.embedding, (row + new) * blocks + b)
                theta = theta + minus * load(model.embedding, (row + old) * blocks + b)
                store(first.new_inputs, viewer * blocks + b, theta)
        _embed(model, levels, site, first.new_inputs, blocks)  # Its weights depend on its level.

    network = filled(np.float32(0))
    for place in range(1, first.touched[0] + 1):
        site = first.touched[place]
        first.is_touched[site] = False
        for b in range(blocks):
            at = site * blocks + b
            active = _activation(load(first.new_inputs, at))
            store(first.new_active, at, active)
            store(state.rise, b, active + minus * load(first.active, at))
            network = network + load(model.first_readout, at) * load(state.rise, b)
        for k in range(1, model.mixed_by[site, 0, 0] + 1):
            viewer = model.mixed_by[site, k, 0]
            source = second.new_inputs if _touch(second, viewer) else second.inputs
            for b in range(blocks):
                phi = load(source, viewer * blocks + b)
                phi = _mixed(model, model.mixed_by[site, k, 1], b, state.rise, phi, blocks)
                store(second.new_inputs, viewer * blocks + b, phi)
    for place in range(1, second.touched[0] + 1):
        site = second.touched[place]
        second.is_touched[site] = False
        for at in range(site * blocks, (site + 1) * blocks):
            active = _activation(load(second.new_inputs, at))
            store(second.new_active, at, active)
            rise = active + minus * load(second.active, at)
            network = network + load(model.second_readout, at) * rise
    return change + total(network)


@inlined
def undo(state: State, sites: Array, shifts: Array) -> None:
    for end in range(len(sites)):
        if shifts[end]:
            state.levels[sites[end]] = state.old[end]


@inlined
def keep(model: Model, state: State, sites: Array, shifts: Array) -> None:
    for layer in (state.first, state.second):
        for place in range(1, layer.touched[0] + 1):
            site = layer.touched[place]
            for at in range(site * model.blocks, (site + 1) * model.blocks):
                store(layer.inputs, at, load(layer.new_inputs, at))
                store(layer.active, at, load(layer.new_active, at))
    for end in range(len(sites)):
        if shifts[end]:
            rise = model.values[state.levels[sites[end]]] - model.values[state.old[end]]
            for other in range(len(state.field)):
                state.field[other] += model.pairs[sites[end], other] * rise
