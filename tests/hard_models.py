"""Hamiltonians whose training is apt to stick."""

import itertools

import vmc
from vmc import X, Z


def rydberg(sites, delta, radius):
    n = [(1 + Z(i)) / 2 for i in range(sites)]
    pairs = itertools.combinations(range(sites), 2)
    repulsion = sum((radius / (j - i)) ** 6 * n[i] @ n[j] for i, j in pairs)
    drive = sum(X(i) / 2 - delta * n[i] for i in range(sites))
    return vmc.Hamiltonian(drive + repulsion, vmc.lattices.chain(sites, periodic=False))


def double_well(depth, tilt=0.0, sites=1):
    return vmc.ContinuousHamiltonian(lambda x: ((x**2 - depth) ** 2 + tilt * x).sum(), sites)
