"""The exact ground-state energy of up to three real coordinates, by diagonalising on a grid."""

import functools
import math

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from vmc.exact.wells import find_wells, potential_at
from vmc.operators.continuous import ContinuousHamiltonian

# By the number of coordinates. The second grid is finer and wider, and checks the first.
POINTS = {1: (201, 301), 2: (65, 91), 3: (31, 39)}
WIDTHS_AROUND = (6, 7)
AGREEMENT = 1e-5


def _kinetic(points: int, length: float, mass: float) -> np.ndarray:
    """p²/2m on a periodic grid, which is exact for the plane waves that fit it."""
    momenta = 2 * math.pi * np.fft.fftfreq(points, length / points)
    return linalg.circulant(np.fft.ifft(momenta**2 / (2 * mass)).real)


def _lowest(
    hamiltonian: ContinuousHamiltonian, low: np.ndarray, high: np.ndarray, points: int
) -> tuple[float, float]:
    """The lowest energy within a box, and its kinetic part."""
    axes = (low + (np.arange(points)[:, None] + 0.5) / points * (high - low)).T
    mesh = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    values = potential_at(hamiltonian, mesh.reshape(-1, len(axes)))
    if not np.isfinite(values).all():
        return math.nan, math.nan
    matrices = [_kinetic(points, length, hamiltonian.mass) for length in high - low]
    # The state never reaches the steep corners of the box, and they would slow the iteration.
    heights = np.minimum(values - values.min(), 10 * sum(matrix[0, 0] for matrix in matrices))

    def kinetic(vector: np.ndarray) -> np.ndarray:
        psi = vector.reshape(mesh.shape[:-1])
        along = (np.moveaxis(np.tensordot(m, psi, (1, k)), 0, k) for k, m in enumerate(matrices))
        return functools.reduce(np.add, along).ravel()

    heights += hamiltonian.energy_scale  # ARPACK misses an eigenvalue of zero.
    matrix = LinearOperator((len(values),) * 2, lambda v: kinetic(v) + heights * v, dtype=float)
    psi = eigsh(matrix, k=1, which="SA", v0=np.ones(len(values)), ncv=40, tol=1e-8)[1][:, 0]
    return float(psi @ kinetic(psi) + values @ psi**2), float(psi @ kinetic(psi))


@functools.lru_cache(maxsize=4)
def energy_on_grid(hamiltonian: ContinuousHamiltonian) -> float | None:
    """None for more coordinates, or where two grids disagree, as they do at a singularity."""
    sites, period = hamiltonian.n_sites, hamiltonian.space.period
    if sites not in POINTS or not (period or find_wells(hamiltonian)):
        return None
    found = []
    for points, widths in zip(POINTS[sites], WIDTHS_AROUND, strict=True):
        if period:
            low, high = np.full(sites, -period / 2), np.full(sites, period / 2)
        else:
            wells = find_wells(hamiltonian)
            low = np.min([well.centre - widths * well.widths for well in wells], axis=0)
            high = np.max([well.centre + widths * well.widths for well in wells], axis=0)
        found.append(_lowest(hamiltonian, low, high, points))
    (coarse, _), (energy, kinetic) = found
    return energy if abs(energy - coarse) < AGREEMENT * kinetic else None
