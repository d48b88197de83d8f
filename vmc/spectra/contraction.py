"""A large basis boiled down to the few combinations that carry the poles, and their solution.

Noise in a nearly singular overlap matrix makes false states of any energy. So the large matrices
only choose the combinations. Their poles are then measured on other samples, where a false state
shows its true energy and no weight.
"""

import numpy as np
import scipy.linalg
from jaxtyping import Inexact

from vmc.spectra.poles import Lines

# Combinations for each seed: at most, and at least.
DEEPEST, SHALLOWEST = 10, 2
MOST_COMBINATIONS = 300
# Of an operator's own norm. A combination with less is left to rounding and to the flaws of ψ.
RIDGE, LIFT = 1e-4, 10
SMALLEST_NORM = 1e-6
# Of a combination's norm on the samples that chose it. With less on the others, it was noise.
SMALLEST_SHARE = 1e-2


def depth_for(seeds: int) -> int:
    return int(np.clip(MOST_COMBINATIONS // seeds, SHALLOWEST, DEEPEST))


def combinations(
    overlaps: np.ndarray, energies: np.ndarray, seeds: int, frequency: float
) -> Inexact[np.ndarray, "combinations operators"]:
    """The states (H − E + ω)⁻ⁿ Aψ within the basis, for n from 1, orthonormal to all before them.

    K is left as it was sampled, and not made Hermitian. An eigenstate that the basis holds is then
    found with no noise at all.

    overlaps, energies: of operators with norms of about 1, of which the first are the seeds.
    frequency: ω, below which the states are told apart best.
    """
    metric = (overlaps + overlaps.conj().T) / 2 + RIDGE * np.eye(len(overlaps))
    # The ridge also counts as an energy, which lifts what it holds above the poles that matter.
    lifted = energies + frequency * (metric + LIFT * RIDGE * np.eye(len(overlaps)))
    inverse = scipy.linalg.lu_factor(lifted)
    blocks = [_orthonormal(np.eye(len(overlaps), seeds), metric, 0)]
    for _ in range(depth_for(seeds)):
        new, earlier = scipy.linalg.lu_solve(inverse, overlaps @ blocks[-1]), np.hstack(blocks)
        size = np.linalg.norm(new)
        for _ in range(2):  # Once leaves too much rounding.
            new = new - earlier @ (earlier.conj().T @ (metric @ new))
        blocks.append(_orthonormal(new, metric, 1e-10 * size**2))
    return np.hstack(blocks[1:]).T


def _orthonormal(vectors: np.ndarray, metric: np.ndarray, least: float) -> np.ndarray:
    """With zeros in place of the columns whose squared norm would be under `least`."""
    norms, mixtures = np.linalg.eigh(vectors.conj().T @ metric @ vectors)
    return vectors @ (mixtures / np.sqrt(np.where(norms > least, norms, np.inf)))


def solved(
    overlaps: np.ndarray, energies: np.ndarray, chosen: np.ndarray, seeds: int
) -> tuple[np.ndarray, Inexact[np.ndarray, "replicas states seeds"]]:
    """The ω of K c = ω S c among the seeds and the chosen, and the overlaps with the seeds.

    The matrices have a first axis of replicas, and the seeds come first in them.
    """
    places = np.eye(overlaps.shape[-1])
    blocks = (places[:, :seeds], SMALLEST_NORM), (places[:, chosen], SMALLEST_SHARE)
    kept = np.hstack([_orthonormal(own, overlaps[0], least) for own, least in blocks])
    kept = kept[:, kept.any(axis=0)]
    norms, directions = np.linalg.eigh(_adjoint(kept) @ overlaps @ kept)
    whitened = kept @ (directions / np.sqrt(np.maximum(norms, SMALLEST_NORM))[:, None])
    hermitian = (energies + _adjoint(energies)) / 2
    omega, states = np.linalg.eigh(_adjoint(whitened) @ hermitian @ whitened)
    return omega, _adjoint(whitened @ states) @ overlaps[..., :seeds]


def lines_of(solution: tuple[np.ndarray, np.ndarray], vector: np.ndarray) -> Lines:
    """Those of one combination of the seeds."""
    omega, overlaps = solution
    return Lines(omega, abs(overlaps @ vector) ** 2)


def _adjoint(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().swapaxes(-1, -2)
