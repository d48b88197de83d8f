"""Exact evolution of a vector of amplitudes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp

from vmc.exact.diagonalization import sparse_bands, sparse_product
from vmc.operators.algebra import Operator
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.symmetry.basis import Basis

TOLERANCE = 1e-6


class Propagator:
    """For H(t) = Σ cₖ(t) Hₖ on the space of `hamiltonian`, less each part's constant."""

    def __init__(
        self,
        hamiltonian: LatticeHamiltonian,
        parts: Sequence[Operator],
        couplings: Callable[[float], np.ndarray],
    ) -> None:
        self.basis, self._couplings = Basis(hamiltonian.space), couplings
        rows = np.arange(len(self.basis))
        with ThreadPoolExecutor(1) as pool:
            each = (sparse_bands(hamiltonian.restricting(x), self.basis, rows, pool) for x in parts)
            self._matrices = [sparse.vstack(bands, format="csr") for bands in each]

    def times(self, time: float, vectors: np.ndarray) -> np.ndarray:
        """H(t) times each column."""
        each = zip(self._couplings(time), self._matrices, strict=True)
        return np.sum(
            [coupling * sparse_product(matrix, vectors) for coupling, matrix in each], axis=0
        )

    def evolved(self, vectors: np.ndarray, start: float, end: float, longest: float) -> np.ndarray:
        """Each column at the time `end`, up to a phase, in steps of at most `longest`."""
        # The steps need only follow the frequencies about the mean energy.
        mean = np.vdot(vectors[:, 0], self.times(start, vectors)[:, 0]).real

        def slope(time: float, flat: np.ndarray) -> np.ndarray:
            return -1j * (self.times(time, flat.reshape(vectors.shape)).ravel() - mean * flat)

        settings = {"rtol": TOLERANCE, "atol": TOLERANCE / len(vectors) ** 0.5, "max_step": longest}
        solution = solve_ivp(slope, (start, end), vectors.ravel(), "DOP853", [end], **settings)
        return solution.y[:, 0].reshape(vectors.shape)
