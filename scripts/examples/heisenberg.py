"""A Heisenberg ladder written as operators, with stronger rungs than legs."""

import vmc
from vmc import Sx, Sy, Sz

RUNGS = 6


def exchange(i: int, j: int) -> vmc.Operator:
    return Sx(i) @ Sx(j) + Sy(i) @ Sy(j) + Sz(i) @ Sz(j)


legs = [exchange(i, (i + 2) % (2 * RUNGS)) for i in range(2 * RUNGS)]
rungs = [1.5 * exchange(2 * i, 2 * i + 1) for i in range(RUNGS)]
hamiltonian = vmc.Hamiltonian(sum(legs + rungs, vmc.Operator()), total_sz=0)

print(vmc.ground_state(hamiltonian, steps=500))
