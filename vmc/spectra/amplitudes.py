"""The amplitudes of every excitation, and of its commutator with H, at sampled configurations.

Oψ may lie in another sector than ψ, or be large at its nodes. So a sample s of |ψ|² first crosses a
*bridge*: it goes to an x from which a generator leads back to s. The density of the x is then a sum
over the generators, and every amplitude is divided by its root, which bounds the estimators.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from ansatz.core.updates import amplitude_ratios, has_own_updates
from ansatz.core.wavefunction import Wavefunction
from samplers.mcmc.moves import Moves
from samplers.support.hardware import hardware
from vmc.spectra.tables import ExcitationTable, Products, joined
from vmc.support.devices import compiled

# The samples whose values a CPU works on together, within its caches.
CPU_SAMPLES = 32


class Crossings(NamedTuple):
    """Groups of samples. A group shares its bridge, which is a generator's row, or −1 for none."""

    configs: Int[Any, "groups samples modes"]
    weights: Float[Any, "groups samples"]
    bridges: Int[Any, " groups"]


class Amplitudes(NamedTuple):
    """ψ, Oψ and [H, O]ψ, each times √(weight / density). densities: over that of the anchor."""

    state: Inexact[Array, " samples"]
    excited: Inexact[Array, "translations operators samples"]
    commutator: Inexact[Array, "translations operators samples"]
    densities: Float[Array, " samples"]


def _crossed(moves: Moves, configs: Array, bridges: Array) -> Array:
    """Where each configuration is led, which is nowhere if the bridge does not start there."""
    after = moves.change(configs, jnp.maximum(bridges, 0)).apply(configs)
    return jnp.where(bridges[:, None] < 0, configs, after)


@compiled
def can_cross(table: ExcitationTable, configs: Array, bridge: Array) -> Bool[Array, " samples"]:
    """Whether the bridge starts at each configuration, and its generator leads back there."""
    steps = jax.tree.map(jnp.asarray, table.first_steps)
    after = _crossed(table.bridges, configs, jnp.full(len(configs), bridge))
    is_within = jnp.ravel(jnp.asarray(table.bridges.permits(configs, bridge[None])))
    return is_within & (steps.off_diagonal(after, bridge[None])[0] != 0) & (after != configs).any(1)


@compiled(static_argnums=3)
def amplitudes(
    table: ExcitationTable, psi: Wavefunction, crossings: Crossings, from_start: bool
) -> Amplitudes:
    """from_start: whether the anchor of the ratios is s, before the bridge, and not x.

    That takes wider moves, and is needed where ψ(x) is zero.
    """
    if has_own_updates(psi):  # They have been checked on the Hamiltonian's moves alone.
        psi = psi.without_fast_paths()
    starts, (groups, size) = jax.lax.collapse(crossings.configs, 0, 2), crossings.weights.shape
    configs = _crossed(table.bridges, starts, crossings.bridges.repeat(size))

    def of_group(group: tuple[Array, Array, Array]) -> Array:
        start, end, bridge = group
        own, moves = table.bridges, table.moves
        across = own.sites[bridge], own.shifts[bridge] * (bridge >= 0)
        sites, shifts = joined(moves.sites, moves.shifts, *across, moves.levels)
        whole = Moves(sites, shifts, moves.levels, pairs=moves.pairs + own.pairs)
        return _ratios(table, psi, start, whole, end)

    if from_start:
        each = crossings.configs, configs.reshape(groups, size, -1), crossings.bridges
        together = None if hardware().is_cpu else groups
        ratios = jax.lax.collapse(jax.lax.map(of_group, each, batch_size=together), 0, 2)
    else:
        ratios = _ratios(table, psi, configs, table.moves, configs)

    def of_chunk(chunk: tuple[Array, ...]) -> Amplitudes:
        return _from_ratios(table, *chunk)

    batch = configs, ratios, crossings.weights.ravel()
    if not hardware().is_cpu:
        return of_chunk(batch)
    found = jax.lax.map(of_chunk, tuple(x.reshape(-1, CPU_SAMPLES, *x.shape[1:]) for x in batch))
    return Amplitudes(*(jax.lax.collapse(jnp.moveaxis(x, 0, -2), -2) for x in found))


def _ratios(
    table: ExcitationTable, psi: Wavefunction, anchors: Array, moves: Moves, configs: Array
) -> Inexact[Array, "samples moves"]:
    """ψ after each move over ψ at the anchor, or 0 where the move would leave the space of ψ."""
    moves = Moves(moves.sites, moves.shifts, moves.levels, pairs=moves.pairs)
    change = moves.changes(anchors)
    is_within = (abs(change.new) < moves.levels).all(axis=-1)
    is_within &= jnp.transpose(jnp.asarray(table.moves.permits(configs)))
    for weights in table.charge_weights:
        is_within &= ((change.new - change.old) * weights[moves.sites]).sum(axis=-1) == 0
    is_moving = moves.shifts.any(axis=1)
    return jnp.where(is_moving, amplitude_ratios(psi, anchors, moves, is_within & is_moving), 1)


def _from_ratios(
    table: ExcitationTable, configs: Array, ratios: Array, weights: Array
) -> Amplitudes:
    count, ratios = len(table.generator_moves), ratios.T
    steps = table.first_steps.off_diagonal(configs)
    ends = jnp.where(steps[:count] != 0, ratios[table.generator_moves], 0)
    # The first move shifts nothing, if ψ itself lies in the sector.
    here = jnp.where(table.chances[-1] > 0, ratios[0], 0)
    densities = table.chances @ abs(jnp.vstack([ends, here[None]])).astype(float) ** 2
    scales = jnp.where(weights > 0, jnp.sqrt(weights / densities), 0)

    def scaled(values: Array) -> Array:
        values = jnp.where(weights > 0, values * scales, 0)
        return values.astype(jnp.complex64 if jnp.iscomplexobj(values) else jnp.float32)

    h_first = steps[table.of_h] * table.generator_after.off_diagonal(configs)
    h_last = steps[table.of_generator] * table.h_after.off_diagonal(configs)
    there = jnp.where((h_first != 0) | (h_last != 0), ratios[table.pair_moves], 0)
    commutators = jax.ops.segment_sum(
        scaled((h_first - h_last) * there), table.of_generator, count, indices_are_sorted=True
    )
    hops = jnp.pad(scaled(h_first * there), ((0, 1), (0, 0)))
    shifts = jnp.arange(-table.largest_shift, table.largest_shift + 1)[:, None, None]
    values = table.moves.shifted(configs.T, shifts.astype(configs.dtype))
    values = ((values - table.centre) / table.spread).astype(jnp.float32)
    known = hardware().apart((scaled(steps[:count] * ends), commutators, hops, values))
    each = [_of_products(products, *known) for products in table.products]
    excited, commutator = (jnp.hstack(own)[:, table.order] for own in zip(*each, strict=True))
    return Amplitudes(scaled(here), excited, commutator, densities)


def _of_products(
    products: Products, generated: Array, commutators: Array, hops: Array, values: Array
) -> tuple[Array, Array]:
    """D Gψ, and [H, D G]ψ = D [H, G]ψ + Σ ⟨x|H|x′⟩ (D(x′) − D(x)) (Gψ)(x′)."""
    unshifted, shifted = values[len(values) // 2], jax.lax.collapse(values, 0, 2)

    def product(values: Array, places: Array) -> Array:
        factors = (values[places[..., k]] for k in range(places.shape[-1]))
        return functools.reduce(operator.mul, factors, jnp.float32(1))

    diagonal = product(unshifted, products.factors)
    changes = product(shifted, products.moved) - jnp.expand_dims(
        diagonal, -2 if diagonal.ndim else 0
    )
    commutator = diagonal * commutators[products.generators]
    commutator += (hops[products.pairs] * changes).sum(axis=-2)
    return diagonal * generated[products.generators], commutator
