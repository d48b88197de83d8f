"""The graph of a Hamiltonian's exchange terms, from which starts and networks take their shapes."""

import numpy as np

from vmc.operators.on_lattice import LatticeHamiltonian


def exchange_strengths(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """For each pair of spins ½, the size of the terms that reverse both, with the largest at 1."""
    moves, strengths = hamiltonian.elements.moves, hamiltonian.elements.move_terms.strengths
    is_pair = (np.asarray(moves.shifts) != 0).sum(axis=1) == 2
    matrix = np.zeros((hamiltonian.n_sites,) * 2)
    if is_pair.any():
        first, second = np.asarray(moves.sites)[is_pair, :2].T
        relative = strengths[is_pair] / strengths[is_pair].max()
        matrix[first, second] = matrix[second, first] = relative
    return matrix


def jastrow_shapes(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """Two matrices over the sites: the exchange itself, and the 1/|q| of spin waves.

    The second is L^(−1/2), with L the Laplacian of the graph of exchanges.
    """
    strengths = exchange_strengths(hamiltonian)
    levels, modes = np.linalg.eigh(np.diag(strengths.sum(axis=1)) - strengths)
    levels, modes = (x[..., levels > 1e-9] for x in (levels, modes))
    return np.stack([strengths, (modes / np.sqrt(levels)) @ modes.T])
