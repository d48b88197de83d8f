"""Amplitude ratios along a walk, on which every proposed move is made."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact, Int, PyTree

from ansatz.core.projection import Projection
from ansatz.core.updates import (
    Carried,
    Carrying,
    ImageUpdates,
    ProductUpdates,
    amplitude_ratios,
    local_updates,
)
from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.inspection import tree_bytes
from samplers.mcmc.moves import Change, Moves
from samplers.support.hardware import hardware


class Walk(Protocol):
    """ψ(s′)/ψ(s) for one table of moves, from a cache that follows the walkers."""

    def start(self, configs: Int[Array, "walkers sites"]) -> Any:
        """The cache, from scratch."""

    def ratios(
        self, cache: Any, configs: Array, wanted: Bool[Array, "walkers moves"]
    ) -> Inexact[Array, "walkers moves"]:
        """As `amplitude_ratios`: with the sign rule, and exactly zero where not `wanted`."""

    def moved(self, cache: Any, configs: Array, change: Change) -> Any:
        """The cache after this change to `configs`. A walker may also stay where it is."""


@dataclasses.dataclass(frozen=True, eq=False)
class Afresh:
    """The `Walk` of any model, which keeps nothing from one hop to the next."""

    psi: Wavefunction
    moves: Moves

    def start(self, configs: Array) -> None:
        return None

    def ratios(self, cache: None, configs: Array, wanted: Array) -> Array:
        return amplitude_ratios(self.psi, configs, self.moves, wanted)

    def moved(self, cache: None, configs: Array, change: Change) -> None:
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class _Carrier:
    """One factor that carries its table, for each image of any projection around it."""

    updates: Carrying
    moves: Moves
    projection: Projection | None

    def after(self, table: Any, configs: Array, change: Change) -> Carried:
        sites, signs = np.arange(configs.shape[1], dtype=np.int32)[None], jnp.ones(1, jnp.int32)
        if self.projection:
            sites, signs = self.projection.sites, jnp.asarray(self.projection.signs)
        sources, signs = jnp.asarray(np.argsort(sites, axis=1), jnp.int32), signs[:, None, None]
        images = signs * configs[:, sites].swapaxes(0, 1)
        changes = Change(sources[:, change.sites], signs * change.old, signs * change.new)
        configs, change = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (images, changes))
        moves = dataclasses.replace(self.moves, sites=sources[:, self.moves.sites])
        return self.updates.carried(table, configs, change, moves)

    def start(self, configs: Array) -> Carried | None:
        """None if the tables drift, as in float32, or do not fit."""
        stay = Change(*[jnp.zeros((len(configs), self.moves.sites.shape[1]), jnp.int32)] * 3)
        shapes = jax.eval_shape(self.after, None, configs, stay)
        is_wide = jnp.finfo(shapes.ratios.dtype).bits == 64
        fits = tree_bytes(shapes) <= hardware().memory // 8
        return self.after(None, configs, stay) if is_wide and fits else None

    def moved(self, cache: Carried | None, configs: Array, change: Change) -> Carried | None:
        return cache and self.after(cache.table, configs, change)


@dataclasses.dataclass(frozen=True, eq=False)
class CarryingWalk:
    """The `Walk` of a state with determinants or pair states among its factors.

    carriers: nested as the factors are, with None for one that starts afresh. So is the cache.
    """

    psi: Wavefunction
    moves: Moves
    carriers: PyTree

    def start(self, configs: Array) -> PyTree:
        return jax.tree.map(lambda each: each.start(configs), self.carriers)

    def ratios(self, cache: PyTree, configs: Array, wanted: Array) -> Array:
        return amplitude_ratios(self.psi, configs, self.moves, wanted, cache=cache)

    def moved(self, cache: PyTree, configs: Array, change: Change) -> PyTree:
        return jax.tree.map(lambda x, own: x.moved(own, configs, change), self.carriers, cache)


def _carriers(psi: Wavefunction, moves: Moves, around: Projection | None) -> PyTree:
    updates = local_updates(psi, moves.sites.shape[1], for_chain=False)
    if isinstance(updates, ProductUpdates):
        return [_carriers(factor, moves, around) for factor in psi.factors]
    if isinstance(updates, ImageUpdates) and not around:
        return _carriers(psi.without_projection(), moves, psi.projection)
    if isinstance(updates, Carrying) and updates.can_carry(moves, is_image=bool(around)):
        return _Carrier(updates, moves, around)
    return None


def walk(psi: Wavefunction, moves: Moves) -> Walk:
    carriers = _carriers(psi, moves, None) if len(moves) else None
    return CarryingWalk(psi, moves, carriers) if jax.tree.leaves(carriers) else Afresh(psi, moves)
