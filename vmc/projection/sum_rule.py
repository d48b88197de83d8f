"""A sum rule of a singlet: if H = Σ Jᵢⱼ Sᵢ·Sⱼ, its diagonal part V holds a third of the energy.

A guide for an ordered magnet points somewhere, and the walkers take a time of order N to turn its
order evenly over the sphere. The rule tells how far they have come, and corrects for the rest.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from vmc.observables.jackknife import Arrays
from vmc.operators.on_lattice import LatticeHamiltonian

# Each symbol that is linear in the spin, with its diagonal entry over that of the configuration.
LINEAR = {"Sz": 0.5, "Z": 1.0, "Sx": 0, "Sy": 0, "X": 0, "Y": 0, "Sp": 0, "Sm": 0}
# The share of a correction that counts as its error, since fast noise in V flattens the regression.
UNCERTAIN_SHARE = 0.1


def couplings_along_z(hamiltonian: LatticeHamiltonian) -> sparse.csr_array | None:
    """The K of V(s) = sᵀKs, if each term of H is a product of two spins."""
    matrix = sparse.dok_array((hamiltonian.n_sites,) * 2)
    for coupling, factors in hamiltonian.operator.terms:
        if not factors:
            continue
        if len(factors) != 2 or any(symbol not in LINEAR for symbol, _ in factors):
            return None
        (first, i), (second, j) = factors
        if i == j:
            return None
        matrix[i, j] += np.real(coupling) * LINEAR[first] * LINEAR[second]
    return matrix.tocsr()


class Corrected(NamedTuple):
    """The sums, and what the correction adds to the errors at each lag.

    inflation: of the noise, by that of the slope. share: of the correction, which is its own error.
    """

    sums: Arrays
    inflation: np.ndarray
    share: np.ndarray


def corrected(sums: Arrays, energy: float, error: float) -> Corrected:
    """With V − E/3 as a control variate. The sums have the axes (block, lag, ...)."""
    weights = sums["weight"]
    misses = sums["potential"] - weights * energy / 3
    mean = misses.sum(axis=0) / weights.sum(axis=0)
    centred = misses - weights * mean
    squares = (centred**2).sum(axis=0) + 1e-300

    def less_the_miss(x: np.ndarray) -> np.ndarray:
        flat = x.reshape(*weights.shape, -1)
        residuals = flat - weights[..., None] * flat.sum(axis=0) / weights.sum(axis=0)[:, None]
        slopes = np.einsum("blk,bl->lk", residuals, centred) / squares[:, None]
        return (flat - misses[..., None] * slopes).reshape(x.shape)

    inflation = np.sqrt(1 + (2 + misses.sum(axis=0) ** 2 / squares) / len(weights))
    share = np.hypot(UNCERTAIN_SHARE, error / 3 / (abs(mean) + 1e-300))
    return Corrected({name: less_the_miss(x) for name, x in sums.items()}, inflation, share)
