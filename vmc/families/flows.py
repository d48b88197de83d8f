"""The flows, for real coordinates."""

import dataclasses
from typing import Any, Self

import numpy as np

from ansatz.networks.flows import CircleFlow, CouplingFlow, GaussianFlow, RingFlow
from ansatz.networks.mixtures import WellsFlow
from vmc.exact.wells import find_wells, ground_shares, has_several_wells
from vmc.families.family import Family, Need, Suggestion
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.support.checks import Count, Index, Positive
from vmc.support.errors import InputError

# A well gets a flow if it holds this share of the state, or lies this many ħω above the best.
MOST_WELLS, LEAST_SHARE, NEAR_IN_QUANTA = 8, 1e-3, 0.1


class FlowFamily(Family):
    spaces = ("coordinates",)


class GaussianFamily(FlowFamily):
    """Any Gaussian, which is exact for harmonic oscillators."""

    kind = "gaussian"

    def network(self, hamiltonian: Any) -> GaussianFlow:
        return GaussianFlow()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CouplingFlowFamily(FlowFamily):
    """A flow on the line, where it is the default.

    layers: the number of coupling layers.
    hidden: the width of each layer's network.
    bumps: how finely one coordinate is bent.
    """

    layers: Index = CouplingFlow.layers
    hidden: Count = CouplingFlow.hidden
    bumps: Count = CouplingFlow.bumps

    kind = "coupling_flow"
    size_key = "hidden"

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion:
        return Suggestion(cls(), "the coordinates lie on the line, so the model is a coupling flow")

    def network(self, hamiltonian: Any) -> CouplingFlow:
        return CouplingFlow(self.layers, self.hidden, self.bumps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WellsFlowFamily(FlowFamily):
    """A flow for each well. It is the default for a potential of your own with several.

    wells: their number. By default it takes those that matter, up to 8.
    """

    wells: Count | None = None
    layers: Index = CouplingFlow.layers
    hidden: Count = CouplingFlow.hidden
    bumps: Count = CouplingFlow.bumps

    kind = "wells_flow"
    size_key = "hidden"

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        reason = "the potential has several wells, so the model has a flow for each"
        return Suggestion(cls(), reason) if has_several_wells(hamiltonian) else None

    def with_defaults(self, need: Need) -> Self:
        mattering = int((_shares(need.hamiltonian) >= LEAST_SHARE).sum())
        return self.filling(wells=min(mattering, MOST_WELLS))

    def network(self, hamiltonian: Any) -> WellsFlow:
        shares, found = _shares(hamiltonian), find_wells(hamiltonian)
        chosen = np.resize(np.argsort(-shares.round(6), kind="stable"), self.wells or 1)
        return WellsFlow(
            tuple(tuple(found[k].centre.tolist()) for k in chosen),
            tuple(tuple(found[k].widths.tolist()) for k in chosen),
            tuple(np.maximum(shares[chosen], LEAST_SHARE).tolist()),
            **self.picked("layers", "hidden", "bumps"),
        )


def _shares(hamiltonian: ContinuousHamiltonian) -> np.ndarray:
    """Of the ground state, in each well."""
    if hamiltonian.space.period or not (found := find_wells(hamiltonian)):
        raise InputError(
            "kind = 'wells_flow' needs a potential on the line with a minimum, and none was found. "
            "Leave kind out."
        )
    # The wells' energies are rough, so one that seems a little higher may yet be the deepest.
    quantum = (found[0].widths ** -2).mean() / (2 * hamiltonian.mass)
    near = np.array([well.energy - found[0].energy for well in found]) < NEAR_IN_QUANTA * quantum
    return np.maximum(ground_shares(hamiltonian), LEAST_SHARE * near)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CircleFlowFamily(FlowFamily):
    """A flow of angles, which is the default where coordinates have a period.

    harmonics: how finely one angle is bent.
    """

    layers: Count = CircleFlow.layers
    hidden: Count = CircleFlow.hidden
    harmonics: Count = CircleFlow.harmonics

    kind = "circle_flow"
    size_key = "hidden"

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        reason = "the coordinates have a period, so the model is a flow of angles"
        return Suggestion(cls(), reason) if hamiltonian.space.period else None

    def network(self, hamiltonian: Any) -> CircleFlow:
        period = hamiltonian.space.period or CircleFlow.period
        return CircleFlow(self.layers, self.hidden, self.harmonics, period)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RingFlowFamily(FlowFamily):
    """A flow of the gaps between bosons on a ring, which is the default for `sutherland`.

    exponent: ψ vanishes with this power of the gap where two meet. By default it is the
        Hamiltonian's.
    """

    exponent: Positive | None = None
    layers: Count = RingFlow.layers
    hidden: Count = RingFlow.hidden
    bumps: Count = RingFlow.bumps

    kind = "ring_flow"
    size_key = "hidden"

    @classmethod
    def suggest(cls, hamiltonian: Any) -> Suggestion | None:
        reason = "the bosons avoid each other on a ring, so the model is a flow of their gaps"
        return Suggestion(cls(), reason) if hamiltonian.contact_exponent else None

    def with_defaults(self, need: Need) -> Self:
        return self.filling(exponent=need.hamiltonian.contact_exponent or RingFlow.exponent)

    def network(self, hamiltonian: Any) -> RingFlow:
        period = hamiltonian.space.period or RingFlow.period
        return RingFlow(period, **self.picked("exponent", "layers", "hidden", "bumps"))
