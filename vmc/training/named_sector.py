"""Which of a run's quantum numbers the user named."""

import numbers

from vmc.operators.hamiltonian import Hamiltonian
from vmc.spaces.particles import ParticleSpace
from vmc.symmetry.named_sector import NamedSector
from vmc.training.plan import RunPlan


def named_sector(plan: RunPlan) -> NamedSector:
    return NamedSector(plan.named_symmetry, has_named_sz(plan))


def has_named_sz(plan: RunPlan) -> bool:
    """A stored config spells out a sector that the run found, but then the run has a survey."""
    hamiltonian = plan.hamiltonian
    if plan.survey or not isinstance(hamiltonian, Hamiltonian):
        return False
    if isinstance(hamiltonian.space, ParticleSpace):
        return len(hamiltonian.space.numbers) == 2
    return isinstance(hamiltonian.requested_sz, numbers.Real)
