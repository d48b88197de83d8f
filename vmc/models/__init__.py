"""Named Hamiltonians. X and Z are Pauli matrices, S the spin matrices, and r the distance.

It imports only `operators` and the rooms below that.
"""

from vmc.models.continuous import oscillators, rotors, sutherland
from vmc.models.particles import bose_hubbard, hubbard, kondo, t_j, t_v
from vmc.models.spins import (
    haldane_shastry,
    heisenberg,
    ising,
    j1j2,
    kitaev,
    long_range_heisenberg,
    long_range_ising,
    rydberg,
    shastry_sutherland,
    xxz,
)

__all__ = [
    "bose_hubbard",
    "haldane_shastry",
    "heisenberg",
    "hubbard",
    "ising",
    "j1j2",
    "kitaev",
    "kondo",
    "long_range_heisenberg",
    "long_range_ising",
    "oscillators",
    "rotors",
    "rydberg",
    "shastry_sutherland",
    "sutherland",
    "t_j",
    "t_v",
    "xxz",
]
