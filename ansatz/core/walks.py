"""Amplitude ratios along a walk, on which every proposed move is made."""

import dataclasses
from typing import Any, Protocol

from jaxtyping import Array, Bool, Inexact, Int

from ansatz.core.updates import amplitude_ratios
from ansatz.core.wavefunction import Wavefunction
from samplers.mcmc.moves import Change, Moves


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


def walk(psi: Wavefunction, moves: Moves) -> Walk:
    return Afresh(psi, moves)
