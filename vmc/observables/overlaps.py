"""What takes two sets of samples: the Rényi entropy, and the fidelity of two states."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from ansatz.core.particle_signs import occupied
from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from vmc.observables.jackknife import BLOCKS, Arrays, Draw, Probe
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import Table


def _logs(psi: Wavefunction, space: SpinSpace, configs: np.ndarray) -> np.ndarray:
    """log ψ, and −∞ outside the sector, where a network's value means nothing."""
    logs = np.asarray(log_amplitudes(psi, configs), complex)
    return np.where(space.holds(configs), logs, -np.inf)


def _shared(log_ratios: np.ndarray) -> np.ndarray:
    """r / (1 + |r|²), from log r. Unlike r it is bounded, so no rare sample carries its mean."""
    with np.errstate(all="ignore"):
        return np.exp(1j * log_ratios.imag) / (2 * np.cosh(log_ratios.real))


class Renyi(Probe):
    """S₂ = −ln Tr ρ_A², where Tr ρ_A² is the mean of the operator that swaps A between two chains.

    Its estimator is 2 Re r / (1 + |r|²), with r = ψ(a′b) ψ(ab′) / ψ(ab) ψ(a′b′).
    """

    def __init__(self, region: list[int], space: SpinSpace) -> None:
        site_of = np.arange(space.n_sites) // space.modes_per_site
        if strays := [site for site in region if not 0 <= site <= site_of[-1]]:
            raise InputError(
                f"The region holds site {strays[0]}, outside the lattice, whose sites are 0 to "
                f"{site_of[-1]}. Correct it."
            )
        if not region or len(set(region)) < len(region):
            raise InputError(f"region = {region} is not valid. Name one site or more, each once.")
        self._inside, self._space = np.isin(site_of, region), space
        self.about: Table = {"region": region}

    def sums(self, draw: Draw) -> Arrays:
        logs = self._ordered_logs(draw.psi, draw.configs)
        if draw.is_sum:
            purity = self._purity(draw.configs, np.sqrt(draw.weights) * np.exp(1j * logs.imag))
            return {"swap": np.full(BLOCKS, purity), "pairs": np.ones(BLOCKS)}
        # The two halves of a block are different chains.
        partners = np.arange(len(logs)).reshape(BLOCKS, 2, -1)[:, ::-1].ravel()
        swapped = np.where(self._inside, draw.configs[partners], draw.configs)
        halves = self._ordered_logs(draw.psi, swapped) - logs
        ratios, weights = 2 * _shared(halves + halves[partners]).real, draw.weights[partners]
        return {"swap": draw.block_sums(weights * ratios), "pairs": draw.block_sums(weights)}

    def _ordered_logs(self, psi: Wavefunction, configs: np.ndarray) -> np.ndarray:
        """log ψ, for fermions with those of the region moved ahead of the others."""
        logs = _logs(psi, self._space, configs)
        if not self._space.is_fermionic:
            return logs
        filled = occupied(configs, self._space.boson_stride)
        outside_below = (filled & ~self._inside).cumsum(axis=1)
        return logs + 1j * np.pi * (outside_below * (filled & self._inside)).sum(axis=1)

    def _purity(self, configs: np.ndarray, amplitudes: np.ndarray) -> float:
        parts = configs[:, self._inside], configs[:, ~self._inside]
        rows, columns = (np.unique(part, axis=0, return_inverse=True)[1].ravel() for part in parts)
        matrix = np.zeros((rows.max() + 1, columns.max() + 1), complex)
        np.add.at(matrix, (rows, columns), amplitudes / np.linalg.norm(amplitudes))
        return float((np.linalg.svdvals(matrix) ** 4).sum())

    def values(self, means: Arrays) -> Arrays:
        return {"renyi2": -np.log(means["swap"] / means["pairs"])}


class Fidelity(Probe):
    """|⟨φ|ψ⟩|² / ⟨φ|φ⟩⟨ψ|ψ⟩, from samples of both states, by Bennett's acceptance ratio.

    Each configuration is shared between the two sets of samples as |ψ|² : |φ|². With r = φ/ψ,

        z = ⟨φ|φ⟩/⟨ψ|ψ⟩ = ⟨|r|²/(1 + |r|²)⟩_ψ / ⟨1/(1 + |r|²)⟩_φ,
        ⟨ψ|φ⟩/⟨ψ|ψ⟩ = ⟨r/(1 + |r|²)⟩_ψ + z ⟨r/(1 + |r|²)⟩_φ.
    """

    has_exact = False

    def __init__(
        self, others: Iterator[Draw], space: SpinSpace, other_space: SpinSpace, name: str
    ) -> None:
        self._others, self._spaces = others, (space, other_space)
        self.about: Table = {"fidelity_with": name}
        self._shift: float | None = None

    def sums(self, draw: Draw) -> Arrays:
        other, (space, other_space) = next(self._others), self._spaces
        ours, theirs = (
            _logs(other.psi, other_space, each.configs) - _logs(draw.psi, space, each.configs)
            for each in (draw, other)
        )
        if self._shift is None:  # The norms are arbitrary, and the estimate is best at z = 1.
            logs = np.concatenate([ours, theirs]).real
            weights = np.concatenate([each.weights / each.weights.sum() for each in (draw, other)])
            both = np.isfinite(logs) & (weights > 0)
            self._shift = np.average(logs[both], weights=weights[both]) if both.any() else 0.0
        ours, theirs = ours - self._shift, theirs - self._shift
        return {
            "our overlap": draw.block_sums(_shared(ours)),
            "their overlap": other.block_sums(_shared(theirs)),
            "our share": draw.block_sums(expit(2 * ours.real)),
            "their share": other.block_sums(expit(-2 * theirs.real)),
            "their weight": other.block_sums(np.ones(len(theirs))),
        }

    def values(self, means: Arrays) -> Arrays:
        their_overlap, their_share = (
            means[name] / means["their weight"] for name in ("their overlap", "their share")
        )
        norms = means["our share"] / their_share
        fidelity = abs(means["our overlap"] + norms * their_overlap) ** 2 / norms
        # States that have no configuration in common are orthogonal.
        return {"fidelity": np.where(means["our share"] * their_share > 0, fidelity, 0)}
