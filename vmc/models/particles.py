"""Named Hamiltonians of fermions and bosons."""

from vmc.lattices.lattice import Lattice
from vmc.models.common_terms import particle_model
from vmc.models.terms import term
from vmc.operators.algebra import Operator, n
from vmc.operators.constraints import Constraint
from vmc.operators.particles.hamiltonian import (
    Electrons,
    Occupations,
    ParticleHamiltonian,
    Particles,
    UpAndDown,
)
from vmc.support.checks import Real
from vmc.support.errors import InputError


def _hopping(lattice: Lattice, t: float, shell: int = 1, operators: str = "cdag c") -> Operator:
    return term(lattice, operators, -t, shell=shell, add_conjugate=True)


@particle_model
def hubbard(
    lattice: Lattice, *, U: Real, electrons: Electrons, t: Real = 1.0, t2: Real = 0.0
) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) − t2 Σ the same over the second distance shell + U Σ n↑n↓."""
    operator = _hopping(lattice, t) + term(lattice, "n_up*n_down", U, sites="all")
    if t2:
        operator += _hopping(lattice, t2, shell=2)
    return ParticleHamiltonian(operator, lattice, electrons=electrons)


@particle_model
def t_v(lattice: Lattice, *, V: Real, particles: Particles, t: Real = 1.0) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) + V Σ nᵢnⱼ, for spinless fermions."""
    operator = _hopping(lattice, t) + term(lattice, "n n", V, shell=1)
    return ParticleHamiltonian(operator, lattice, particles=particles)


@particle_model
def t_j(lattice: Lattice, *, J: Real, electrons: Electrons, t: Real = 1.0) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) + J Σ (Sᵢ·Sⱼ − nᵢnⱼ/4), with no double occupancy."""
    exchange = term(lattice, "S.S", J, shell=1) - term(lattice, "n n", J / 4, shell=1)
    operator = _hopping(lattice, t) + exchange
    return ParticleHamiltonian(operator, lattice, electrons=electrons, double_occupancy=False)


@particle_model
def bose_hubbard(
    lattice: Lattice, *, U: Real, particles: Particles, max_occupation: Occupations, t: Real = 1.0
) -> ParticleHamiltonian:
    """H = −t Σ (b†b + h.c.) + (U/2) Σ n(n − 1)."""
    repulsion = term(lattice, "bdag^2*b^2", U / 2, sites="all")
    operator = _hopping(lattice, t, operators="bdag b") + repulsion
    return ParticleHamiltonian(
        operator, lattice, particles=particles, max_occupation=max_occupation
    )


@particle_model
def kondo(
    lattice: Lattice,
    *,
    J: Real,
    t: Real = 1.0,
    U: Real = 0.0,
    mu: Real | None = None,
    conduction: Particles | None = None,
    electrons: UpAndDown | None = None,
) -> ParticleHamiltonian:
    """H = −t Σ (c†c + h.c.) + U Σ n↑n↓ + J Σ sᵢ·Sᵢ, with a local spin ½ on each site.

    The conduction electrons are in layer 0. The local spins are in layer 1, as one electron each.

    mu: a chemical potential μ of the conduction electrons.
    conduction: the number of conduction electrons, or "any". By default it is one for each site.
    electrons: the numbers [up, down] with the local spins counted in, which fix the total Sᶻ.
    """
    if lattice.flat:
        raise InputError("kondo adds its own second layer. Remove layers from the lattice.")
    both, sites = lattice.layered(2), lattice.n_sites
    operator = term(both, "cdag c", -t, shell=1, layer=0, add_conjugate=True)
    operator += term(both, "S.S", J, layer=[0, 1])
    operator += term(both, "n_up*n_down", U, layer=0) if U else Operator()
    operator += term(both, "n", -mu, layer=0) if mu else Operator()
    conduction_count = sites if conduction is None else conduction
    total: Electrons = "any" if conduction_count == "any" else sites + conduction_count
    if electrons and conduction not in (None, "any") and sum(electrons) != total:
        raise InputError(
            f"electrons = {list(electrons)} does not add up to {conduction} conduction electrons "
            f"and {sites} local spins. Correct it, or leave it out."
        )
    local = Constraint([n(2 * site + 1) for site in range(sites)], equals=1)
    return ParticleHamiltonian(operator, both, electrons=electrons or total, constraints=[local])
