"""The pair matrix of a mean field's ground state."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

# In bandwidths. The levels of an open shell share its particles, which keeps F symmetric.
TEMPERATURE = 2e-3
PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
SINGLET = np.array([[0, 1], [-1, 0]])


def _checked(name: str, given: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    array = np.zeros(shape) if given is None else np.asarray(given)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(
            f"{name} has shape {array.shape}, expected finite numbers of shape {shape}."
        )
    return array


def _by_orbital(name: str, given: Any, sites: int, in_spin: ArrayLike) -> np.ndarray:
    """A matrix over (site, spin), from one over the sites or one that has those four axes."""
    if np.ndim(given) == 4:
        return _checked(name, given, (sites, 2, sites, 2)).reshape(2 * sites, 2 * sites)
    return np.kron(_checked(name, given, (sites, sites)), np.asarray(in_spin))


def _filled(one_body: np.ndarray, particles: int) -> np.ndarray:
    """The projector on the lowest levels."""
    levels, orbitals = np.linalg.eigh(one_body)
    padded = np.concatenate([[-np.inf], levels, [np.inf]])
    fermi_level = padded[particles : particles + 2].mean()
    filling = expit((fermi_level - levels) / (TEMPERATURE * (np.ptp(levels) or 1)))
    return (orbitals * filling) @ orbitals.conj().T


def pair_matrix(
    hopping: ArrayLike,
    pairing: Any,
    field: ArrayLike | None,
    ups: int | None,
) -> np.ndarray:
    """The antisymmetric F over the orbitals (site, spin), and two more for each unpaired spin.

    H = −Σ tᵢⱼ c†ᵢ·cⱼ + Σ (Δᵢⱼ c†ᵢ↑ c†ⱼ↓ + h.c.) − Σ hᵢ·(c†ᵢ σ cᵢ)/2, at one particle for each site.
    ups: how many of those are up, or None if that is left to H.
    """
    sites = len(np.atleast_1d(hopping))
    if 4 in (np.ndim(hopping), np.ndim(pairing)) and ups is not None:
        raise ValueError("A matrix with axes for the spins mixes up and down. Use the Pfaffian.")
    hopping = _by_orbital("hopping", hopping, sites, np.eye(2))
    pairing = _by_orbital("pairing", pairing, sites, [[0, 1], [0, 0]])
    field = _checked("field", field, (sites, 3))
    if not (np.allclose(hopping, hopping.conj().T) and hopping.any() | pairing.any() | field.any()):
        raise ValueError(
            "The mean field is zero, or its hopping is not Hermitian. Give both t[i, j] and "
            "t[j, i], its conjugate."
        )
    if ups is not None and field[:, :2].any():
        raise ValueError("A field along x or y mixes up and down. Use the Pfaffian for that.")
    zeeman = np.einsum("ij,ia,ast->isjt", np.eye(sites), field / 2, PAULI)
    one_body = -hopping - zeeman.reshape(2 * sites, 2 * sites)

    if ups is None:
        filled = _filled(one_body, sites)
    else:
        filled = np.zeros_like(one_body)
        filled[::2, ::2] = _filled(one_body[::2, ::2], ups)
        filled[1::2, 1::2] = _filled(one_body[1::2, 1::2], sites - ups)
    if pairing.any():
        pairs = _bogoliubov(one_body, pairing)
    else:
        pairs = filled @ np.kron(np.eye(sites), SINGLET) @ filled.T

    # An unpaired spin takes any orbital within the filled ones.
    unpaired = sites % 2 if ups is None else abs(2 * ups - sites)
    orbitals = filled @ np.random.default_rng(0).normal(size=(2 * sites, 2 * unpaired))
    orbitals *= pairs.std() / (orbitals.std() if unpaired else 1)
    return np.block([[pairs, orbitals], [-orbitals.T, np.zeros((2 * unpaired,) * 2)]])


def _bogoliubov(one_body: np.ndarray, up_down: np.ndarray) -> np.ndarray:
    """F for which each quasiparticle u†c + v†c† annihilates exp(½ c† F c†)|0⟩: u†F + v† = 0."""
    size, gap = len(one_body), up_down - up_down.T
    nambu = np.block([[one_body, gap], [gap.conj().T, -one_body.conj()]])
    # The projector on the quasiparticles holds u u† and u v†.
    projector = _filled(-nambu, size)
    uu, uv = projector[:size, :size], projector[:size, size:]
    # A level that is certain to be filled would make F infinite.
    pairs = -np.linalg.solve(uu + TEMPERATURE**2 * np.eye(size), uv)
    return (pairs - pairs.T) / 2
