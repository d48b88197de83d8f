"""What takes two sets of samples: the Rényi entropy, and the fidelity of two states."""

from collections.abc import Iterator

import numpy as np

from ansatz.derivatives import log_amplitudes
from ansatz.wavefunction import Wavefunction
from vmc.config_file import Table
from vmc.errors import InputError
from vmc.observables.jackknife import BLOCKS, Arrays, Draw
from vmc.space import Space


def _logs(psi: Wavefunction, space: Space, configs: np.ndarray) -> np.ndarray:
    """log ψ, and −∞ outside the sector, where a network's value means nothing."""
    logs = np.asarray(log_amplitudes(psi, configs), complex)
    return np.where(space.holds(configs), logs, -np.inf)


class Renyi:
    """S₂ = −ln Tr ρ_A², with Tr ρ_A² = ⟨ψ(a′b) ψ(ab′) / ψ(ab) ψ(a′b′)⟩ over pairs of chains."""

    has_exact = True

    def __init__(self, region: list[int], space: Space) -> None:
        if strays := [site for site in region if not 0 <= site < space.n_sites]:
            raise InputError(
                f"The region holds site {strays[0]}, outside the lattice, whose sites are 0 to "
                f"{space.n_sites - 1}. Correct it."
            )
        if not region or len(set(region)) < len(region):
            raise InputError(f"region = {region} is not valid. Name one site or more, each once.")
        self._inside, self._space = np.isin(np.arange(space.n_sites), region), space
        self.about: Table = {"region": region}

    def sums(self, draw: Draw) -> Arrays:
        logs = _logs(draw.psi, self._space, draw.configs)
        if draw.is_sum:
            purity = self._purity(draw.configs, np.sqrt(draw.weights) * np.exp(1j * logs.imag))
            return {"swap": np.full(BLOCKS, purity), "pairs": np.ones(BLOCKS)}
        # The two halves of a block are different chains.
        partners = np.arange(len(logs)).reshape(BLOCKS, 2, -1)[:, ::-1].ravel()
        swapped = np.where(self._inside, draw.configs[partners], draw.configs)
        halves = _logs(draw.psi, self._space, swapped) - logs
        ratios, weights = np.exp(halves + halves[partners]).real, draw.weights[partners]
        return {"swap": draw.block_sums(weights * ratios), "pairs": draw.block_sums(weights)}

    def _purity(self, configs: np.ndarray, amplitudes: np.ndarray) -> float:
        parts = configs[:, self._inside], configs[:, ~self._inside]
        rows, columns = (np.unique(part, axis=0, return_inverse=True)[1].ravel() for part in parts)
        matrix = np.zeros((rows.max() + 1, columns.max() + 1), complex)
        np.add.at(matrix, (rows, columns), amplitudes / np.linalg.norm(amplitudes))
        return float((np.linalg.svdvals(matrix) ** 4).sum())

    def values(self, means: Arrays) -> Arrays:
        return {"renyi2": -np.log(means["swap"] / means["pairs"])}


class Fidelity:
    """|⟨φ|ψ⟩|² / ⟨φ|φ⟩⟨ψ|ψ⟩ = ⟨φ/ψ⟩ over |ψ|², times ⟨ψ/φ⟩ over |φ|²."""

    has_exact = False

    def __init__(self, others: Iterator[Draw], space: Space, other_space: Space, name: str) -> None:
        self._others, self._spaces = others, (space, other_space)
        self.about: Table = {"fidelity_with": name}
        self._shift: float | None = None

    def sums(self, draw: Draw) -> Arrays:
        other, (space, other_space) = next(self._others), self._spaces
        there = _logs(other.psi, other_space, draw.configs) - _logs(draw.psi, space, draw.configs)
        back = _logs(draw.psi, space, other.configs) - _logs(other.psi, other_space, other.configs)
        if self._shift is None:  # The norms are arbitrary, and their ratio may overflow.
            self._shift = float(np.nan_to_num(there.real.max(), neginf=0))
        return {
            "there": draw.block_sums(np.exp(there - self._shift)),
            "back": other.block_sums(np.exp(back + self._shift)),
            "other weight": other.block_sums(np.ones(len(back))),
        }

    def values(self, means: Arrays) -> Arrays:
        return {"fidelity": (means["there"] * means["back"]).real / means["other weight"]}
