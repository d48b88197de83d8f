"""Bogoliubov's quasiparticles, for fermions whose number H does not conserve.

Operators are numbered as in `MeanField`: of M modes, operator m is c†ₘ and operator M + m is cₘ.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Inexact

from vmc.operators.particles.mean_field import MeanField

OfOperators = Inexact[np.ndarray, "operators operators"]

# Relative. It gives a mode of zero energy a definite quasiparticle.
SPLITTING = 1e-9
ITERATIONS, MIXING = 60, 0.5


class Vacuum(NamedTuple):
    """The state that M quasiparticle operators annihilate. Each is a row, the softest first."""

    annihilators: Inexact[np.ndarray, "modes operators"]

    @classmethod
    def of(cls, couplings: OfOperators) -> "Vacuum":
        """The ground state of Σ couplings[a, b] · a b."""
        noise = np.random.default_rng(0).normal(size=couplings.shape)
        couplings = couplings + SPLITTING * (abs(couplings).max() or 1) * noise
        on_the_left = _conjugate_places(couplings - couplings.T, axis=0)
        _, vectors = np.linalg.eigh(on_the_left + on_the_left.conj().T)
        return cls(vectors[:, len(vectors) // 2 :].conj().T)

    @property
    def contractions(self) -> OfOperators:
        """⟨a b⟩ for each pair of operators."""
        return _conjugate_places(self.annihilators.conj().T @ self.annihilators, axis=1)

    def of_other_parity(self) -> "Vacuum":
        """With its softest quasiparticle present."""
        creator = _conjugate_places(self.annihilators[:1].conj(), axis=1)
        return Vacuum(np.vstack([creator, self.annihilators[1:]]))

    def likely_occupations(self) -> np.ndarray:
        """Mode by mode, the likelier one given those before it. So its amplitude is not zero."""
        left, occupied = self.annihilators.copy(), list[bool]()
        for mode in range(len(left)):
            if_occupied, if_empty = left[:, mode], left[:, len(left) + mode]
            occupied.append(bool(np.linalg.norm(if_occupied) > np.linalg.norm(if_empty)))
            column = if_occupied if occupied[-1] else if_empty
            left = left - np.outer(column, column.conj() @ left) / np.vdot(column, column)
        return np.array(occupied)

    @property
    def is_odd(self) -> bool:
        return bool(self.likely_occupations().sum() % 2)

    def pair_amplitudes(self, occupied: np.ndarray) -> Inexact[np.ndarray, "modes modes"]:
        """G with ψ(n) = ψ(`occupied`) · Pf G[the modes in which n differs from that].

        Changing a mode's occupation swaps its c and c†, and reverses the signs of all later ones.
        """
        creating, removing = np.split(self.annihilators, 2, axis=1)
        signs = (-1) ** (np.cumsum(occupied) - occupied)
        u = signs * np.where(occupied, creating, removing)
        v = signs * np.where(occupied, removing, creating)
        return -np.linalg.solve(u, v)


def _conjugate_places(array: np.ndarray, axis: int) -> np.ndarray:
    """With the places of each c† and its c swapped."""
    return np.roll(array, array.shape[axis] // 2, axis)


def self_consistent_vacuum(mean_field: MeanField, strength: float) -> Vacuum:
    """By Hartree–Fock–Bogoliubov theory, with this share of the interaction."""
    contractions = _conjugate_places(np.eye(2 * mean_field.space.n_sites) / 2, axis=1)  # T = ∞.
    for _ in range(1 if mean_field.is_free else ITERATIONS):
        vacuum = Vacuum.of(mean_field.couplings(contractions, strength))
        contractions = contractions + MIXING * (vacuum.contractions - contractions)
    return vacuum
