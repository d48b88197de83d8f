"""The reasons to doubt a run that its plan alone shows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ansatz.core.wrappers import unwrap
from ansatz.derivatives.coordinates import Coordinates
from vmc.exact.diagonalization import is_quick
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.symmetry.declared import own_eigenvalues
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.training.plan import RunPlan


def plan_warnings(plan: RunPlan) -> Iterator[str]:
    yield from plan.request.notes
    hamiltonian = on_lattice(plan.hamiltonian)
    if not hamiltonian:  # The rest is about sectors and signs of spins.
        return
    if survey := plan.request.survey:
        yield from survey.warnings(plan.sector)
    if keys := unsearched_symmetries(plan):
        yield (
            f"The sectors of {' and '.join(keys)} were not searched one by one, so a lower "
            'level may have been passed over. Set them to "auto" under [symmetry], which gives '
            "each sector a short trial, or name the one you mean."
        )
    networks = unwrap(plan.stages[-1].network).network.networks
    if not (hamiltonian.is_even or any(getattr(x.source, "bias", True) for x in networks)):
        yield (
            "With bias = false the model cannot tell up from down, and this Hamiltonian can. The "
            "energy may stay well above the ground state's. Leave bias out."
        )
    if plan.sectors.is_positive:
        return
    last = plan.stages[-1]
    has_own_signs = last.prepared.psi.model.has_own_signs
    if last.prepared.step_plan.coordinates is Coordinates.REAL and (
        hamiltonian.is_complex or not has_own_signs
    ):
        yield (
            "The model that you gave is real, so it has only the signs of the sign rule, and "
            "those do not fit every term of this Hamiltonian. The energy may stay well above "
            "the ground state's. Use complex parameters, or another sign rule."
        )
    is_unprojected = plan.symmetry(-1).momentum == "none"
    if is_unprojected and not has_own_signs and _fixes_momentum(hamiltonian, last.network):
        yield (
            "The network is invariant under translations, which limits the state's momentum, "
            "and a frustrated ground state may have another. Set symmetry.momentum to 'auto', "
            "or to the one you mean."
        )


def unsearched_symmetries(plan: RunPlan) -> list[str]:
    """The symmetries in whose sectors an excited state's level could have been missed."""
    if not plan.lower or plan.family.solver or is_quick(plan.hamiltonian):
        return []
    symmetry = plan.symmetry(-1)
    left_out = [key for key, value in vars(symmetry).items() if value == "none"]
    if symmetry.momentum != "none" and "point_group" in left_out:
        left_out.remove("point_group")  # Few momenta keep any of it.
    groups = {
        key: Symmetries(plan.hamiltonian, [Symmetry.open_in([key])]).group for key in left_out
    }
    return [key for key, group in groups.items() if len(group) > 1]


def _fixes_momentum(hamiltonian: LatticeHamiltonian, model: Any) -> bool:
    """Whether a network is known to be invariant under some translation."""
    network, _, projection = unwrap(model)
    if projection or not (crystal := hamiltonian.crystal):
        return False
    eigenvalue = own_eigenvalues(hamiltonian, network)
    shifts = np.unique(crystal.cells * crystal.periodic, axis=0)
    return any(eigenvalue(crystal.translation(s), False) for s in shifts if s.any())
