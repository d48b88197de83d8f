"""Which case a trained state is in: whether it can be projected, and whether that is exact."""

from typing import NamedTuple

import numpy as np

from vmc.engine.trained import Trained
from vmc.exact.diagonalization import known_energy
from vmc.exact.sector_theorems import DEGENERATE
from vmc.operators.move_tables import proven_sign_rule
from vmc.operators.on_lattice import on_lattice
from vmc.projection.symmetries import Symmetries, is_singlet
from vmc.support import activity
from vmc.support.errors import InputError
from vmc.symmetry import quantum_numbers
from vmc.symmetry.projecting import Projector


class Case(NamedTuple):
    """is_exact: whether H is proven to have no sign problem. is_singlet: of its ground state."""

    is_exact: bool
    is_singlet: bool
    symmetries: Symmetries

    @property
    def reason(self) -> str:
        if self.is_exact:
            return "H has no sign problem, so the result is exact"
        return "no sign rule is proven to fit H, so the nodes are fixed, which gives an upper bound"

    def statements(self) -> list[str]:
        """What the observables are means over."""
        if not self.symmetries.space.can_turn_spins:
            return ["Values are means over the symmetries of H."]
        said = ["Values are means over the symmetries of H that keep the z axis."]
        sz = self.symmetries.space.fixed_sz
        if self.is_singlet:
            said.append("The ground state is a singlet, so ss is 3 szsz, and so for S(q).")
        elif sz is not None and (sz or self.symmetries.is_isotropic):
            said.append(f"They are those at total Sz = {sz:g}, with no mean over other sectors.")
        return said


def why_not(trained: Trained) -> str | None:
    """Why a state cannot be projected, with the cure."""
    if not (hamiltonian := on_lattice(trained.stage.hamiltonian)):
        return "Green's function Monte Carlo is for lattice models. Quote the variational energy."
    if not len(hamiltonian.elements.moves):
        return "H is diagonal, so no walker could hop. Quote the variational energy."
    if hamiltonian.space.boson_stride:
        return "Fermions beside bosons cannot be projected. Quote the variational energy."
    if trained.is_excited:
        return _excited(trained, "It was trained to stay above other states")
    if not trained.named.symmetry.asked:
        return None
    named, own = trained.named.symmetry, trained.exact_energy
    angles = proven_sign_rule(hamiltonian)
    if angles is not None and not hamiltonian.particle_images:
        symmetries = quantum_numbers.Symmetries(hamiltonian, [named])
        projector = Projector(symmetries, tuple(angles.tolist()))
        is_above = not projector.holds_rule(symmetries.sector(named))
    else:
        lowest = None if own is None else known_energy(hamiltonian)
        is_above = bool(own and lowest and own - lowest > DEGENERATE * hamiltonian.energy_scale)
    return _excited(trained, f"The ground state has no {named}") if is_above else None


def _excited(trained: Trained, reason: str) -> str:
    return (
        f"{reason}, so {trained.name} is an excited state, which a projection would pull down to "
        "the ground state. Quote its variational energy, or project a ground state's run."
    )


def case_of(trained: Trained) -> Case:
    if reason := why_not(trained):
        raise InputError(reason)
    activity.doing("looking for a sign problem")
    hamiltonian, named = trained.spin_hamiltonian, trained.named.symmetry
    # Under a twist, the sign rule's own sector is not known. Fixed nodes keep to the named one.
    is_unknown = named.asked and hamiltonian.particle_images
    angles: np.ndarray | None = None if is_unknown else proven_sign_rule(hamiltonian)
    symmetries = Symmetries(hamiltonian, named)
    if angles is None:
        return Case(False, False, symmetries)
    return Case(True, symmetries.is_isotropic and is_singlet(hamiltonian, angles), symmetries)
