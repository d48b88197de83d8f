"""What a run puts around its network: a sign rule, and a projection on a symmetry sector."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ansatz.core.wrappers import InSector, SignRule, own_rule, unwrap
from vmc.engine.stages import Stage, symmetry_of
from vmc.families.family import Family
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import Signs, choose_signs, holds_rule
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import errors_under
from vmc.symmetry.groups import Sector
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.training.request import RunRequest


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


def without_sector(model: Any) -> Any:
    return model.source if isinstance(model, InSector) else model


class Rule(NamedTuple):
    """A run's sign rule. One that the user's model has around it is taken off, to go on again.

    outer_angles: of the rule that is still to be put around the network.
    given, bare: the user's own model, and the same without that rule.
    is_left_out: whether the network needs no rule, and the user has asked for none.
    """

    signs: Signs
    outer_angles: tuple[float, ...] | None
    given: Any
    bare: Any
    is_left_out: bool = False

    @classmethod
    def of(cls, request: RunRequest) -> "Rule":
        hamiltonian, choice, given = request.hamiltonian, request.sign_rule, request.own_model
        model = without_sector(given)
        if holds_rule(hamiltonian, model, choice):
            signs = choose_signs(hamiltonian, list(own_rule(model) or ()))
            if isinstance(model, SignRule) and own_rule(model.model) is None:
                return cls(signs, signs.angles, given, model.model)
            return cls(signs, None, given, model)
        signs = request.signs or choose_signs(hamiltonian, choice)
        holds_signs = cast(Family, request.model).holds_signs
        holds_signs |= model is not None and unwrap(model).network.has_own_signs
        return cls(signs, signs.angles, given, model, holds_signs and choice == "auto")

    def model_of(self, family: Family, hamiltonian: AnyHamiltonian) -> Any:
        if family.own_model is not None and family.own_model is self.given:
            family = dataclasses.replace(family, source=self.bare)  # type: ignore[call-arg]
        return family.model(hamiltonian)


class Projections(NamedTuple):
    """The symmetries that any stage asks for, as `Sectors` holds them for each network.

    is_positive: whether the state that is sought is a sign rule times a positive function.
    """

    rule: Rule
    symmetries: Symmetries
    projector: Projector
    signs: Projector
    is_positive: bool

    @classmethod
    def of(cls, request: RunRequest, stages: Sequence[Stage], rule: Rule) -> "Projections":
        with errors_under("symmetry"):
            symmetries = Symmetries(request.hamiltonian, map(symmetry_of, stages))
            named = [symmetries.sector(symmetry_of(stage)) for stage in stages]
        space = cast(SpinSpace, request.hamiltonian.space)
        signs = Projector(symmetries.group, space, rule.outer_angles)
        projector = Projector(symmetries.group, space, None) if rule.is_left_out else signs
        # Only the ground state is free of signs.
        is_positive = rule.signs.positive and not request.excited
        is_positive = is_positive and all(map(signs.holds_rule, named))
        return cls(rule, symmetries, projector, signs, is_positive)

    def of_model(self, network: Any) -> Sectors:
        return Sectors(self.symmetries, self.projector, network, self.signs)
