"""The symmetry sectors that a run's network can be projected on."""

import dataclasses
from typing import Any

from ansatz.core.wrappers import unwrap
from vmc.support.errors import InputError
from vmc.symmetry.groups import Sector
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry


@dataclasses.dataclass(frozen=True)
class Sectors:
    """The sectors of every symmetry that any stage asks for.

    network: the model before the projector gives it a sign rule and a projection.
    signs: a projector with the Hamiltonian's sign rule, even if the network holds its own signs.
    """

    symmetries: Symmetries
    projector: Projector
    network: Any
    signs: Projector

    def named(self, symmetry: Symmetry) -> Sector:
        """The sector of the quantum numbers that are named, with those on "auto" left open."""
        return self.symmetries.sector(symmetry)

    def is_reached(self, sector: Sector) -> bool:
        """Whether anything is left of the network in a sector."""
        return self.projector.reaches(self.network, sector)

    def candidates(self, symmetry: Symmetry) -> list[Sector]:
        """The sectors among which "auto" has to choose."""
        reached = list(filter(self.is_reached, self.symmetries.refinements(symmetry)))
        return reached or [self.named(symmetry)]

    def model_in(self, sector: Sector) -> Any:
        """The network with its sign rule, projected on a sector."""
        return self.projector.project(self.network, sector)

    def check_reach(self, symmetry: Symmetry) -> None:
        if len(self.symmetries.group) > 1 and unwrap(self.network).projection:
            raise InputError("The model is projected already. Leave symmetry out.")
        if not self.is_reached(self.named(symmetry)):
            reason = "holds nothing of this model, whose own symmetry puts it in another"
            raise self.symmetries.refusal(symmetry, reason, self.is_reached)
