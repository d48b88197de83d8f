"""Which of several sectors holds the lowest state: by an exact state, or by a trained one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vmc.exact.diagonalization import ExactState
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.basis import Basis
from vmc.symmetry.groups import Sector

EXACT_PROBES = 256
LEAST_WEIGHT = 1e-4


def _weights_and_energies(
    sectors: list[Sector], amplitudes: np.ndarray, energies: Any, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """⟨ψ|P|ψ⟩ and ⟨ψ|PH|ψ⟩ for each sector, from ψ and E_loc at every image of samples of |ψ|².

    The summands are symmetric, so each may be divided by the mean |ψ|² of the images in place of
    the sample's own. That bounds them, and resolves sectors in which ψ has little weight.
    """
    projectors = np.array([s.characters.conj() / len(s.members) for s in sectors])
    densities = abs(projectors) @ abs(amplitudes) ** 2
    projected = projectors @ amplitudes
    bra = projected.conj() * weights / densities
    ket = projectors @ np.nan_to_num(amplitudes * energies)
    return (bra * projected).sum(axis=1).real, (bra * ket).sum(axis=1).real


def sectors_holding(exact: ExactState, sectors: list[Sector], space: SpinSpace) -> list[Sector]:
    """Those in which an exact state has weight, the largest group first."""
    group, basis = sectors[0].group, Basis(space)
    chances = abs(exact.amplitudes) ** 2
    probes = np.random.default_rng(0).choice(basis.configs, EXACT_PROBES, p=chances / chances.sum())
    amplitudes = np.zeros((len(group), EXACT_PROBES), complex)
    for element in range(len(group)):
        images = group.images(element, probes)
        factors = np.exp(1j * group.angles(element, images))
        amplitudes[element] = factors * exact.amplitudes[basis.index(images)]
    shares, _ = _weights_and_energies(sectors, amplitudes, 0, np.array(1 / EXACT_PROBES))
    holding = [s for s, share in zip(sectors, shares, strict=True) if share > LEAST_WEIGHT]
    return sorted(holding, key=lambda sector: -len(sector.members))


def rank_sectors(
    sectors: list[Sector], own: Sector, weights: np.ndarray, at_images: Callable[[np.ndarray], Any]
) -> list[tuple[float, Sector]]:
    """The energy of a state's projection on each sector where it has weight, the lowest first.

    own: the sector that the state is in already. weights: of its samples.
    at_images: gives log Uψ and the local energies of Uψ at those, for each U of some elements.
    """
    group = own.group
    log_psi, energies = np.full((2, len(group), len(weights)), np.nan, complex)
    needed = np.unique(np.concatenate([sector.members for sector in sectors]))
    cosets = group.cosets(needed, own.members)
    log_psi[cosets], energies[cosets] = np.asarray(at_images(cosets[:, 0]))[:, :, None]
    log_psi[cosets] += np.log(own.characters[own.members])[:, None]
    amplitudes = np.nan_to_num(np.exp(log_psi - np.nanmax(log_psi.real, axis=0)))
    shares, totals = _weights_and_energies(sectors, amplitudes, energies, weights / weights.sum())
    found = np.flatnonzero(shares > LEAST_WEIGHT)
    return sorted(((totals[k] / shares[k], sectors[k]) for k in found), key=lambda pair: pair[0])
