"""How a network of fermions reads a configuration that has an entry of bosons after each site's."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array

from ansatz.core.particle_signs import fermion_modes
from samplers.mcmc.moves import Change, Moves
from samplers.mcmc.targets import Evaluation, Proposal, made_for


def without_bosons(configs: Any, spins: int) -> Any:
    """spins: the modes of fermions on each site."""
    batch, sites = configs.shape[:-1], configs.shape[-1] // (spins + 1)
    return configs.reshape(*batch, sites, spins + 1)[..., :spins].reshape(*batch, sites * spins)


@dataclasses.dataclass(frozen=True, eq=False)
class FermionUpdates:
    """The `LocalUpdates` of such a network, to which a change of bosons is padding."""

    own: Any
    spins: int

    def _modes(self, modes: Array) -> tuple[Array, Array]:
        """Their places among the fermions', and whether they have one."""
        is_kept = fermion_modes(modes, self.spins + 1)
        return jnp.where(is_kept, modes - modes // (self.spins + 1), 0), is_kept

    def _moves(self, moves: Moves) -> Moves:
        sites, is_kept = self._modes(moves.sites)
        return Moves(sites, jnp.where(is_kept, moves.shifts, 0), levels=2)

    def for_moves(self, moves: Moves) -> Self:
        return dataclasses.replace(self, own=made_for(self.own, self._moves(moves)))

    def evaluate(self, configs: Array) -> Evaluation:
        return self.own.evaluate(without_bosons(configs, self.spins))

    def ratio(self, before: Evaluation, change: Change, moved: Array) -> Proposal:
        (sites, is_kept), moved = self._modes(change.sites), without_bosons(moved, self.spins)
        old, new = (jnp.where(is_kept, values, moved[:, :1]) for values in change[1:])
        return self.own.ratio(before, Change(sites, old, new), moved)

    def commit(self, before: Evaluation, proposal: Proposal, accepted: Array) -> Evaluation:
        return self.own.commit(before, proposal, accepted)

    def ratios(self, configs: Array, moves: Moves, wanted: Array) -> Array:
        return self.own.ratios(without_bosons(configs, self.spins), self._moves(moves), wanted)


class LowRankFermionUpdates(FermionUpdates):
    """The same, for `LowRankUpdates`."""

    # A chain takes whole passes. On a CPU those are kernels, and ten times quicker than an update.
    widest_move = 0

    @property
    def widest_ratio(self) -> float:
        return self.own.widest_ratio

    def logs_and_ratios(self, configs: Array, moves: Moves, wanted: Array) -> tuple[Array, Array]:
        configs = without_bosons(configs, self.spins)
        return self.own.logs_and_ratios(configs, self._moves(moves), wanted)
