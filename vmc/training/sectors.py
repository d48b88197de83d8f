"""What a run puts around its network: a sign rule, and a projection on a symmetry sector."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ansatz.core.wrappers import InSector, SignRule, own_rule, unwrap
from vmc.engine.stages import Stage, symmetry_of
from vmc.families.family import Family
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import Signs, choose_signs, holds_rule
from vmc.support.errors import InputError
from vmc.support.tables import errors_under
from vmc.symmetry.groups import Sector
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.training.request import RunRequest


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
        has_own_signs = model is not None and unwrap(model).network.has_own_signs
        is_left_out = choice == "auto" and (request.family.holds_signs or has_own_signs)
        return cls(signs, signs.angles, given, model, is_left_out)

    def model_of(self, family: Family, hamiltonian: AnyHamiltonian) -> Any:
        if family.own_model is not None and family.own_model is self.given:
            family = dataclasses.replace(family, source=self.bare)  # type: ignore[call-arg]
        return family.model(hamiltonian)


class Sectors:
    """The sectors of every symmetry that any stage asks for.

    projector: gives a network its sign rule, and projects it on a sector.
    signs: a projector with the Hamiltonian's sign rule, even if the network holds its own signs.
    is_positive: whether the state that is sought is a sign rule times a positive function.
    """

    def __init__(self, request: RunRequest, stages: Sequence[Stage], rule: Rule) -> None:
        with errors_under("symmetry"):
            self.symmetries = Symmetries(request.hamiltonian, map(symmetry_of, stages))
            named = [self.symmetries.sector(symmetry_of(stage)) for stage in stages]
        self.rule = rule
        self.signs = Projector(self.symmetries, rule.outer_angles)
        self.projector = Projector(self.symmetries, None) if rule.is_left_out else self.signs
        # Only the ground state is free of signs.
        may_be_positive = rule.signs.positive and not request.excited
        self.is_positive = may_be_positive and all(map(self.signs.holds_rule, named))

    def candidates(self, network: Any, symmetry: Symmetry) -> list[Sector]:
        """The sectors among which "auto" has to choose: those that hold some of the network."""
        refinements = self.symmetries.refinements(symmetry)
        reached = [sector for sector in refinements if self.projector.reaches(network, sector)]
        return reached or [self.symmetries.sector(symmetry)]

    def check_reach(self, network: Any, symmetry: Symmetry) -> None:
        if len(self.symmetries.group) > 1 and unwrap(network).projection:
            raise InputError("The model is projected already. Leave symmetry out.")
        is_reached = functools.partial(self.projector.reaches, network)
        if not is_reached(self.symmetries.sector(symmetry)):
            reason = "holds nothing of this model, whose own symmetry puts it in another"
            raise self.symmetries.refusal(symmetry, reason, is_reached)
