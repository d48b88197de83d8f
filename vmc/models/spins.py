"""Named Hamiltonians of spins."""

import numpy as np
from numpy.typing import ArrayLike

from vmc.lattices.lattice import Lattice
from vmc.operators.algebra import Operator, Term, check_term_count
from vmc.operators.hamiltonian import Hamiltonian, TotalSz
from vmc.support.checks import Real, Spin, checked
from vmc.support.errors import InputError


def summed(symbols: tuple[str, ...], sites: np.ndarray, couplings: ArrayLike) -> Operator:
    """Σ coupling × the product of `symbols`, over the rows of `sites`."""
    check_term_count(len(sites))
    rows = zip(np.broadcast_to(couplings, len(sites)).tolist(), sites.tolist(), strict=True)
    return Operator(Term(complex(c), tuple(zip(symbols, row, strict=True))) for c, row in rows)


def exchange(bonds: np.ndarray, couplings: ArrayLike, along_z: ArrayLike | None = None) -> Operator:
    """Σ J (SˣSˣ + SʸSʸ) + Jᶻ SᶻSᶻ, where Jᶻ is J unless it is given."""
    check_term_count(3 * len(bonds))
    in_plane = summed(("Sx", "Sx"), bonds, couplings) + summed(("Sy", "Sy"), bonds, couplings)
    return in_plane + summed(("Sz", "Sz"), bonds, couplings if along_z is None else along_z)


def _ising(lattice: Lattice, bonds: np.ndarray, couplings: ArrayLike, h: float) -> Hamiltonian:
    field = summed(("X",), np.arange(lattice.n_sites)[:, None], h)
    return Hamiltonian(-summed(("Z", "Z"), bonds, couplings) - field, lattice, total_sz="any")


@checked
def ising(lattice: Lattice, *, h: Real, J: Real = 1.0) -> Hamiltonian:
    """H = −J Σ ZᵢZⱼ − h Σ Xᵢ."""
    return _ising(lattice, lattice.bonds(), J, h)


@checked
def long_range_ising(lattice: Lattice, *, h: Real, alpha: Real, J: Real = 1.0) -> Hamiltonian:
    """H = −J Σᵢ<ⱼ ZᵢZⱼ / r^α − h Σ Xᵢ."""
    pairs, distances = lattice.pairs()
    return _ising(lattice, pairs, J * distances**-alpha, h)


@checked
def heisenberg(
    lattice: Lattice, *, J: Real = 1.0, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σ Sᵢ·Sⱼ."""
    return Hamiltonian(exchange(lattice.bonds(), J), lattice, spin, total_sz)


@checked
def j1j2(
    lattice: Lattice, *, J2: Real, J: Real = 1.0, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σ Sᵢ·Sⱼ over the first distance shell + J2 Σ Sᵢ·Sⱼ over the second."""
    operator = exchange(lattice.bonds(1), J) + exchange(lattice.bonds(2), J2)
    return Hamiltonian(operator, lattice, spin, total_sz)


@checked
def xxz(
    lattice: Lattice, *, delta: Real, J: Real = 1.0, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σ (SˣSˣ + SʸSʸ + Δ SᶻSᶻ)."""
    return Hamiltonian(exchange(lattice.bonds(), J, J * delta), lattice, spin, total_sz)


@checked
def long_range_heisenberg(
    lattice: Lattice, *, alpha: Real, J: Real = 1.0, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σᵢ<ⱼ Sᵢ·Sⱼ / r^α."""
    pairs, distances = lattice.pairs()
    return Hamiltonian(exchange(pairs, J * distances**-alpha), lattice, spin, total_sz)


@checked
def haldane_shastry(
    lattice: Lattice, *, J: Real = 1.0, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    """H = J Σᵢ<ⱼ Sᵢ·Sⱼ / d² on a ring, with the chord d = (N/π) sin(π|i − j|/N)."""
    pairs, distances = lattice.pairs()
    n, apart = lattice.n_sites, abs(pairs[:, 0] - pairs[:, 1])
    if len(pairs) != n * (n - 1) // 2 or not np.allclose(distances, np.minimum(apart, n - apart)):
        raise InputError(
            "model = 'haldane_shastry' is defined on a ring, and this lattice is not one. "
            "Use kind = 'chain' with periodic = true, or the model long_range_heisenberg."
        )
    chords = n / np.pi * np.sin(np.pi * apart / n)
    return Hamiltonian(exchange(pairs, J / chords**2), lattice, spin, total_sz)
