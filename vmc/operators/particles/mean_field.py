"""Hartree–Fock theory of any Hamiltonian of fermions, by Wick's theorem."""

import numpy as np
from jaxtyping import Inexact

from vmc.operators.algebra import Operator
from vmc.operators.expansion import on_modes
from vmc.spaces.particles import FermionSpace

Matrix = Inexact[np.ndarray, "modes modes"]
# Of the interaction. With all of it, Hartree–Fock orders far more than the true state does.
STRENGTH = 0.5
# The ways to contract two of four operators: their sign, the two that are left, and the others.
PAIRINGS = [(1, [0, 1], [2, 3]), (-1, [0, 2], [1, 3]), (1, [0, 3], [1, 2])]
CONTRACTIONS = PAIRINGS + [(sign, second, first) for sign, first, second in PAIRINGS]


class MeanField:
    """H as a constant plus products of two and of four operators. Longer ones are left out.

    Of M modes, operator m is c†ₘ and operator M + m is cₘ. A state is known by ρ[i, j] = ⟨c†ⱼ cᵢ⟩,
    or if it has pairing, by the larger matrix of all ⟨a b⟩.
    """

    def __init__(self, operator: Operator, space: FermionSpace) -> None:
        self.space, size = space, space.n_sites
        offsets = {"cdag": [0], "c": [size], "n": [0, size]}
        by_length: dict[int, list[tuple[complex, list[int]]]] = {0: [], 2: [], 4: []}
        for term in operator.terms:
            for coupling, factors in on_modes(term, space) if term.coupling else []:
                numbers = [mode + each for symbol, mode in factors for each in offsets[symbol]]
                by_length.setdefault(len(numbers), []).append((coupling, numbers))
        self.is_free = not any(terms for length, terms in by_length.items() if length > 2)
        self._constant = sum(coupling.real for coupling, _ in by_length[0])
        self._two, self._four = (_as_arrays(by_length[length], length) for length in (2, 4))

    def _contractions(self, density: Matrix, pairs: np.ndarray) -> np.ndarray:
        """⟨a b⟩ for each pair of operators."""
        if len(density) > self.space.n_sites:
            return density[tuple(pairs)]
        (a_removes, b_removes), (i, j) = np.divmod(pairs, len(density))
        values = np.where(a_removes, (i == j) - density[i, j], density[j, i])
        return values * (a_removes != b_removes)

    def _decoupled(self, state: Matrix, strength: float) -> tuple[np.ndarray, ...]:
        """The couplings and the pairs of operators that are left when two of four are averaged."""
        parts, (couplings, operators) = [self._two], self._four
        for sign, left, others in CONTRACTIONS:
            values = sign * strength * couplings * self._contractions(state, operators[others])
            parts.append((values, operators[left]))
        return tuple(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))

    def couplings(self, state: Matrix, strength: float = 1.0) -> np.ndarray:
        """The K of Σ K[a, b] · a b over all operators, which holds pairing too."""
        values, pairs = self._decoupled(state, strength)
        matrix = np.zeros((2 * self.space.n_sites,) * 2, complex)
        np.add.at(matrix, tuple(pairs), values)
        return np.real_if_close(matrix)

    def one_body(self, density: Matrix, strength: float = 1.0) -> Matrix:
        """The h of Σ h[i, j] c†ᵢ cⱼ, with this share of the interaction."""
        values, pairs = self._decoupled(density, strength)
        (a_removes, b_removes), modes = np.divmod(pairs, len(density))
        values = np.real_if_close(values * (b_removes - a_removes))
        matrix = np.zeros(density.shape, values.dtype)
        np.add.at(matrix, tuple(np.where(a_removes, modes[::-1], modes)), values)
        return np.real_if_close(matrix)

    def energy(self, density: Matrix, strength: float = 1.0) -> float:
        couplings, operators = self._four
        energy = self._constant + self._two[0] @ self._contractions(density, self._two[1])
        for sign, left, others in PAIRINGS:
            first, second = (self._contractions(density, operators[x]) for x in (left, others))
            energy += sign * strength * couplings @ (first * second)
        return float(energy.real)

    def free_levels(self) -> Matrix:
        """`one_body` with no interaction."""
        return self.one_body(np.zeros((self.space.n_sites,) * 2), 0.0)


def _as_arrays(terms: list[tuple[complex, list[int]]], length: int) -> tuple[np.ndarray, ...]:
    couplings = np.array([coupling for coupling, _ in terms], complex)
    return couplings, np.array([numbers for _, numbers in terms], int).reshape(-1, length).T


def levels_and_orbitals(one_body: Matrix, blocks: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Of all modes together, or with two blocks of each spin apart. An orbital spans all modes."""
    found = []
    for block in range(blocks):
        levels, vectors = np.linalg.eigh(one_body[block::blocks, block::blocks])
        orbitals = np.zeros((len(one_body), len(levels)), vectors.dtype)
        orbitals[block::blocks] = vectors
        found.append((levels, orbitals))
    return found


def lowest_orbitals(one_body: Matrix, numbers: tuple[int, ...]) -> np.ndarray:
    """As columns: this many in all, or of each spin."""
    blocks = zip(levels_and_orbitals(one_body, len(numbers)), numbers, strict=True)
    return np.hstack([orbitals[:, :number] for (_, orbitals), number in blocks])


def fermi_gap(one_body: Matrix, numbers: tuple[int, ...]) -> float:
    """From the highest of those levels to the next. It is zero for an open shell."""
    blocks = zip(levels_and_orbitals(one_body, len(numbers)), numbers, strict=True)
    gaps = (levels[n] - levels[n - 1] for (levels, _), n in blocks if 0 < n < len(levels))
    return float(min(gaps, default=np.inf))
