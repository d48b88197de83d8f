"""Amplitude ratios for local moves: the interface of a fast update, and its generic fallback."""

import dataclasses
import math
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact, Int

from ansatz.core.own_updates import OwnUpdates
from ansatz.core.wavefunction import Wavefunction
from samplers.mcmc.moves import Moves, level_index, level_values
from samplers.mcmc.targets import Evaluation, Reevaluating, Target


class LocalUpdates(Target, Protocol):
    """|ψ|² as a target to sample, and ψ(s′)/ψ(s) for a table of moves.

    A model offers it through a method `local_updates(variables)`, beside its `__call__`.
    """

    def ratios(
        self, configs: Int[Array, "batch sites"], moves: Moves, wanted: Bool[Array, "batch moves"]
    ) -> Inexact[Array, "batch moves"]:
        """ψ(s′)/ψ(s) where `wanted`, and anything elsewhere. Wanted moves are allowed ones."""


@dataclasses.dataclass(frozen=True, eq=False)
class FullEvaluation(Reevaluating):
    """`LocalUpdates` for any model, by running the network on each new configuration."""

    psi: Wavefunction

    def evaluate(self, configs: Array) -> Evaluation:
        return Evaluation(2 * self.psi.log_network(configs).real)

    def ratios(
        self, configs: Array, moves: Moves, wanted: Array, chosen: Array | None = None
    ) -> Array:
        """Pack the wanted pairs into chunks, and loop over only as many as they fill."""
        log_psi = self.psi.log_network(configs)
        # A part-filled last chunk is wasted work, so keep chunks small beside the whole.
        size = min(self.psi.chunk_size, max(math.ceil(wanted.size / 16), 1))
        capacity = size * math.ceil(wanted.size / size)
        (pairs,) = jnp.nonzero(wanted.ravel(), size=capacity, fill_value=wanted.size)

        def evaluate_chunk(index: Array, ratios: Array) -> Array:
            chunk = jax.lax.dynamic_slice_in_dim(pairs, index * size, size)
            row, column = jnp.divmod(
                jnp.where(chunk < wanted.size, chunk, chunk[0]), wanted.shape[1]
            )
            move = column if chosen is None else chosen[row, column]
            moved = moves.change(configs[row], move).apply(configs[row])
            ratio = jnp.exp(self.psi.network(self.psi.params, moved) - log_psi[row])
            return ratios.at[chunk].set(ratio, mode="drop")

        chunks = (wanted.sum() + size - 1) // size
        ratios = jax.lax.fori_loop(0, chunks, evaluate_chunk, jnp.zeros(wanted.size, log_psi.dtype))
        return ratios.reshape(wanted.shape)


def local_updates(psi: Wavefunction) -> LocalUpdates:
    """The model's own fast updates if it has them. Either way the sign rule is left out."""
    fast = psi.model.capability(updates_name(psi))
    if fast is None:
        return FullEvaluation(psi)
    updates = fast(psi.variables, psi.projection) if psi.projection else fast(psi.variables)
    if has_own_updates(psi):
        return OwnUpdates(updates, f"{psi.model.name}.{updates_name(psi)}(...)")
    return updates


def has_own_updates(psi: Wavefunction) -> bool:
    """Whether its ratios come from fast updates that the user has written."""
    return updates_name(psi) in psi.model.own_fast_paths


def updates_name(psi: Wavefunction) -> str:
    """The method through which its model would offer fast updates."""
    return "projected_updates" if psi.projection else "local_updates"


def amplitude_ratios(
    psi: Wavefunction, configs: Array, moves: Moves, wanted: Array, chosen: Array | None = None
) -> Array:
    """ψ(s′)/ψ(s), sign rule included, where `wanted`, and exactly zero elsewhere.

    chosen: each configuration's own moves, in place of the whole table, which fast updates need.
    """
    if chosen is None:
        ratios = local_updates(psi).ratios(configs, moves, wanted)
    else:
        ratios = FullEvaluation(psi).ratios(configs, moves, wanted, chosen)
    ratios = jnp.where(wanted, ratios, 0)
    if psi.angles is None:
        return ratios
    values = level_values(moves.levels)
    steps = moves.shifted(jnp.asarray(values), moves.shifts[..., None]) - values
    # A table by site and shift, or XLA takes the exponentials anew for each sample.
    table = np.exp(1j * np.outer(psi.angles, np.arange(1 - moves.levels, moves.levels)))
    table = table.real if all(angle % math.pi == 0 for angle in psi.angles) else table
    turns = jnp.asarray(table)[moves.sites[..., None], steps // 2 + moves.levels - 1]
    levels = level_index(configs, moves.levels)
    if chosen is None:
        levels = levels[:, moves.sites]
    else:
        levels, turns = jax.vmap(jnp.take)(levels, moves.sites[chosen]), turns[chosen]
    for k in range(moves.sites.shape[1]):
        ratios = ratios * choose_by_level(levels[..., k], jnp.moveaxis(turns[..., k, :], -1, 0))
    return ratios


def choose_by_level(level: Int[Array, "batch moves"], options: Array) -> Array:
    """`options[level[b, m], m]`, by selects, which vectorise where a gather does not."""
    chosen = options[0]
    for index in range(1, len(options)):
        chosen = jnp.where(level == index, options[index], chosen)
    return chosen
