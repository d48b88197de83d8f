"""Projection on a total spin, as a weighted sum over rotations of all spins."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact
from scipy.special import lpmv


class Rotations(NamedTuple):
    matrices: Inexact[np.ndarray, "terms 2 2"]
    weights: Float[np.ndarray, " terms"]


def projector(total_spin: int, total_sz: int, angles: int, turns: int) -> Rotations:
    """The rotations that take a state's part with this S and Sᶻ = 0 to the same S at `total_sz`.

    P = ∫ dβ sin β · d(β) · exp(−iβSʸ), with d the Wigner function of S from 0 to `total_sz`. The
    integral takes this many Gauss–Legendre `angles`, and is exact on N sites from (N/2 + S + 1)/2.
    Before it come `turns` rotations about z, which remove any Sᶻ ≠ 0 that is smaller than that.
    """
    cosines, weights = np.polynomial.legendre.leggauss(angles)
    c, s = np.sqrt((1 + cosines) / 2), np.sqrt((1 - cosines) / 2)
    about_y = np.moveaxis(np.array([[c, -s], [s, c]]), -1, 0)
    weights = weights * lpmv(abs(total_sz), total_spin, cosines)
    phases = np.exp(1j * np.pi * np.outer(np.arange(turns) / turns, [-1, 1]))
    matrices = (about_y[:, None] * phases[:, None]).reshape(-1, 2, 2)
    weights = np.repeat(weights, turns)
    kept = abs(weights) > 1e-14 * abs(weights).max()
    return Rotations(np.real_if_close(matrices[kept]), weights[kept])
