"""Named Hamiltonians of fermions and bosons."""

from vmc.lattices.lattice import Lattice
from vmc.models.common_terms import traceable_model
from vmc.models.terms import term
from vmc.operators.algebra import Operator
from vmc.operators.particles.hamiltonian import (
    Electrons,
    Occupation,
    ParticleHamiltonian,
    Particles,
)
from vmc.support.checks import Real


def _hopping(lattice: Lattice, t: float, shell: int = 1, operators: str = "cdag c") -> Operator:
    return term(lattice, operators, -t, shell=shell, add_conjugate=True)


@traceable_model
def hubbard(
    lattice: Lattice, *, U: Real, electrons: Electrons, t: Real = 1.0, t2: Real = 0.0
) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) − t2 Σ the same over the second distance shell + U Σ n↑n↓."""
    operator = _hopping(lattice, t) + term(lattice, "n_up*n_down", U, sites="all")
    if t2:
        operator += _hopping(lattice, t2, shell=2)
    return ParticleHamiltonian(operator, lattice, electrons=electrons)


@traceable_model
def t_v(lattice: Lattice, *, V: Real, particles: Particles, t: Real = 1.0) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) + V Σ nᵢnⱼ, for spinless fermions."""
    operator = _hopping(lattice, t) + term(lattice, "n n", V, shell=1)
    return ParticleHamiltonian(operator, lattice, particles=particles)


@traceable_model
def t_j(lattice: Lattice, *, J: Real, electrons: Electrons, t: Real = 1.0) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) + J Σ (Sᵢ·Sⱼ − nᵢnⱼ/4), with no double occupancy."""
    exchange = term(lattice, "S.S", J, shell=1) - term(lattice, "n n", J / 4, shell=1)
    operator = _hopping(lattice, t) + exchange
    return ParticleHamiltonian(operator, lattice, electrons=electrons, double_occupancy=False)


@traceable_model
def bose_hubbard(
    lattice: Lattice, *, U: Real, particles: Particles, max_occupation: Occupation, t: Real = 1.0
) -> ParticleHamiltonian:
    """H = −t Σ (b†b + h.c.) + (U/2) Σ n(n − 1)."""
    repulsion = term(lattice, "bdag^2*b^2", U / 2, sites="all")
    operator = _hopping(lattice, t, operators="bdag b") + repulsion
    return ParticleHamiltonian(
        operator, lattice, particles=particles, max_occupation=max_occupation
    )
