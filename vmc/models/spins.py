"""Named Hamiltonians of spins."""

from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from vmc.lattices.crystal import DISTANCE_TOLERANCE
from vmc.lattices.lattice import Lattice
from vmc.lattices.places import bonds_by_kind
from vmc.models.common_terms import spin_model
from vmc.models.terms import pattern_of, placed, term
from vmc.operators.algebra import Operator, check_term_count, n, total
from vmc.operators.constraints import Constraint
from vmc.operators.hamiltonian import Hamiltonian, SiteSpins, TotalSz
from vmc.support.checks import NUMBER, Positive, Real
from vmc.support.errors import InputError

KitaevCouplings = Real | Annotated[tuple[Real, Real, Real], "three, for the x, y and z bonds"]
Radius = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER, "a distance of at least 0"]


def summed(operators: str, sites: np.ndarray, couplings: ArrayLike) -> Operator:
    """Σ coupling × the operators, over the rows of `sites`."""
    return placed(pattern_of(operators, sites.shape[1]), sites, couplings)


def exchange(bonds: np.ndarray, couplings: ArrayLike, along_z: ArrayLike | None = None) -> Operator:
    """Σ J (SˣSˣ + SʸSʸ) + Jᶻ SᶻSᶻ, where Jᶻ is J unless it is given."""
    check_term_count(3 * len(bonds))
    in_plane = summed("Sx Sx", bonds, couplings) + summed("Sy Sy", bonds, couplings)
    return in_plane + summed("Sz Sz", bonds, couplings if along_z is None else along_z)


def _ising(lattice: Lattice, bonds: np.ndarray, couplings: ArrayLike, h: float) -> Hamiltonian:
    field = summed("X", np.arange(lattice.n_sites)[:, None], h)
    return Hamiltonian(-summed("Z Z", bonds, couplings) - field, lattice, total_sz="any")


@spin_model
def ising(lattice: Lattice, *, h: Real, J: Real = 1.0) -> Hamiltonian:
    """H = −J Σ ZᵢZⱼ − h Σ Xᵢ, with Pauli matrices."""
    return _ising(lattice, lattice.bonds(), J, h)


@spin_model
def long_range_ising(lattice: Lattice, *, h: Real, alpha: Real, J: Real = 1.0) -> Hamiltonian:
    """H = −J Σᵢ<ⱼ ZᵢZⱼ / r^α − h Σ Xᵢ, with Pauli matrices."""
    pairs, distances = lattice.pairs()
    return _ising(lattice, pairs, J * distances**-alpha, h)


@spin_model
def heisenberg(
    lattice: Lattice, *, J: Real = 1.0, spin: SiteSpins = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σ Sᵢ·Sⱼ."""
    return Hamiltonian(term(lattice, "S.S", J, shell=1), lattice, spin, total_sz)


@spin_model
def j1j2(
    lattice: Lattice, *, J2: Real, J: Real = 1.0, spin: SiteSpins = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σ Sᵢ·Sⱼ over the first distance shell + J2 Σ Sᵢ·Sⱼ over the second."""
    operator = term(lattice, "S.S", J, shell=1) + term(lattice, "S.S", J2, shell=2)
    return Hamiltonian(operator, lattice, spin, total_sz)


@spin_model
def xxz(
    lattice: Lattice,
    *,
    delta: Real | None = None,
    J: Real = 1.0,
    Jz: Real | None = None,
    Jxy: Real | None = None,
    spin: SiteSpins = 0.5,
    total_sz: TotalSz = None,
) -> Hamiltonian:
    """H = J Σ (SˣSˣ + SʸSʸ + Δ SᶻSᶻ), or H = Σ Jxy (SˣSˣ + SʸSʸ) + Jz SᶻSᶻ."""
    if delta is not None and Jz is None and Jxy is None:
        Jxy, Jz = J, J * delta
    elif delta is not None or Jz is None or Jxy is None or J != 1:
        raise InputError("xxz takes either delta and J, or both Jz and Jxy. Give one of the two.")
    operator = term(lattice, "Sx Sx + Sy Sy", Jxy, shell=1) + term(lattice, "Sz Sz", Jz, shell=1)
    return Hamiltonian(operator, lattice, spin, total_sz)


@spin_model
def long_range_heisenberg(
    lattice: Lattice, *, alpha: Real, J: Real = 1.0, spin: SiteSpins = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σᵢ<ⱼ Sᵢ·Sⱼ / r^α."""
    pairs, distances = lattice.pairs()
    return Hamiltonian(exchange(pairs, J * distances**-alpha), lattice, spin, total_sz)


@spin_model
def haldane_shastry(
    lattice: Lattice, *, J: Real = 1.0, spin: SiteSpins = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σᵢ<ⱼ Sᵢ·Sⱼ / d² on a ring, with the chord d = (N/π) sin(π|i − j|/N)."""
    pairs, distances = lattice.pairs()
    size, apart = lattice.n_sites, abs(pairs[:, 0] - pairs[:, 1])
    if len(pairs) != size * (size - 1) // 2 or not np.allclose(
        distances, np.minimum(apart, size - apart)
    ):
        raise InputError(
            "model = 'haldane_shastry' is defined on a ring, and this lattice is not one. "
            "Use kind = 'chain' with periodic = true, or the model long_range_heisenberg."
        )
    chords = size / np.pi * np.sin(np.pi * apart / size)
    return Hamiltonian(exchange(pairs, J / chords**2), lattice, spin, total_sz)


@spin_model
def kitaev(
    lattice: Lattice,
    *,
    K: KitaevCouplings,
    J: Real = 0.0,
    gamma: Real = 0.0,
    spin: SiteSpins = 0.5,
    total_sz: TotalSz = None,
) -> Hamiltonian:
    """H = K Σ SᵞSᵞ + J Σ S·S + Γ Σ (SᵅSᵝ + SᵝSᵅ), where γ is the kind of a honeycomb bond.

    K: one number, or one for each kind of bond.
    """
    bonds = bonds_by_kind(lattice, 1) if lattice.crystal and lattice.n_sites > 1 else None
    if bonds is None or len(bonds.vectors) != 3:
        raise InputError(
            "model = 'kitaev' needs three kinds of nearest bond, and this lattice does not have "
            "them. Use kind = 'honeycomb', or write the terms for its own kinds."
        )
    parts = [term(lattice, "S.S", J, shell=1)] if J else []
    for kind, coupling in enumerate(np.broadcast_to(K, 3)):
        own, (c, a, b) = bonds.sites[bonds.kinds == kind], np.roll(["Sx", "Sy", "Sz"], -kind)
        parts.append(summed(f"{c} {c}", own, coupling))
        parts += [summed(f"{a} {b} + {b} {a}", own, gamma)] if gamma else []
    return Hamiltonian(total(parts), lattice, spin, total_sz)


@spin_model
def shastry_sutherland(
    lattice: Lattice, *, J: Real, JD: Real = 1.0, spin: SiteSpins = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σ S·S over the bonds of a square lattice + JD Σ S·S over orthogonal diagonal dimers.

    The dimers join (x, y) to (x + 1, y + 1) for even x and y, and to (x + 1, y − 1) for odd x and
    even y.
    """
    crystal = lattice.crystal
    is_square = crystal and len(crystal.basis) == 1 and np.array_equal(crystal.vectors, np.eye(2))
    if not (crystal and is_square) or (crystal.periods[crystal.periodic] % 2).any():
        raise InputError(
            "model = 'shastry_sutherland' needs a square lattice whose periods are even. Use "
            "kind = 'square' with an extent such as [4, 4]."
        )
    first = np.flatnonzero(crystal.cells[:, 1] % 2 == 0)
    steps = np.where(crystal.cells[first, :1] % 2 == 0, [1, 1], [1, -1])
    dimers = np.stack([first, crystal.cell_index(crystal.cells[first] + steps)], axis=1)
    operator = term(lattice, "S.S", J, shell=1) + exchange(dimers[dimers[:, 1] >= 0], JD)
    return Hamiltonian(operator, lattice, spin, total_sz)


@spin_model
def rydberg(
    lattice: Lattice, *, delta: Real, radius: Positive, omega: Real = 1.0, blockade: Radius = 0.0
) -> Hamiltonian:
    """H = (Ω/2) Σ Xᵢ − Δ Σ nᵢ + Ω Σᵢ<ⱼ (R/r)⁶ nᵢnⱼ, with R the `radius` and n = (1 + Z)/2.

    blockade: the space holds no two excited atoms at this distance or less.
    """
    (pairs, distances), sites = lattice.pairs(), np.arange(lattice.n_sites)[:, None]
    is_near = distances <= blockade * (1 + DISTANCE_TOLERANCE)
    repulsion = summed("n n", pairs[~is_near], omega * (radius / distances[~is_near]) ** 6)
    operator = summed("X", sites, omega / 2) - summed("n", sites, delta) + repulsion
    barred = [n(i) @ n(j) for i, j in pairs[is_near].tolist()]
    constraints = [Constraint(barred, equals=0)] if barred else []
    return Hamiltonian(operator, lattice, total_sz="any", constraints=constraints)
