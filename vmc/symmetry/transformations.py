"""What a symmetry does to operators: it moves sites, turns spins, and puts phases on particles."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from vmc.operators.algebra import (
    ADJOINTS,
    ANNIHILATORS,
    Operator,
    Term,
    check_term_count,
    collected,
    gain_of,
)

Turns = Float[np.ndarray, "turns 3 3"]
Word = tuple[str, ...]

NEGLIGIBLE = 1e-13
# In the symbols Sx, Sy, Sz and n, which together with the spinors below are closed under turns.
VECTORS = {
    "Sx": (1, 0, 0, 0),
    "Sy": (0, 1, 0, 0),
    "Sz": (0, 0, 1, 0),
    "X": (2, 0, 0, 0),
    "Y": (0, 2, 0, 0),
    "Z": (0, 0, 2, 0),
    "Sp": (1, 1j, 0, 0),
    "Sm": (1, -1j, 0, 0),
    "n_up": (0, 0, 1, 0.5),
    "n_down": (0, 0, -1, 0.5),
}
CREATORS = ("cdag_up", "cdag_down")
SPINORS = (CREATORS, tuple(ANNIHILATORS[symbol] for symbol in CREATORS))


class Transformation(NamedTuple):
    """Sᵃᵢ → Σ spin[a, b] Sᵇⱼ and c†ᵢ → exp(i·angles[i]) c†ⱼ, where j = sites[i].

    A `spin` of determinant −1 is a rotation times time reversal, which conjugates all numbers.
    """

    sites: Int[np.ndarray, " sites"]
    spin: Float[np.ndarray, "3 3"]
    angles: Float[np.ndarray, " sites"]

    @classmethod
    def identity(cls, n_sites: int) -> "Transformation":
        return cls(np.arange(n_sites), np.eye(3), np.zeros(n_sites))

    @property
    def conjugates(self) -> bool:
        return bool(np.linalg.det(self.spin) < 0)

    def then(self, other: "Transformation") -> "Transformation":
        angles = (-1 if other.conjugates else 1) * self.angles + other.angles[self.sites]
        return Transformation(other.sites[self.sites], self.spin @ other.spin, angles)

    def of(self, operator: Operator, of_spins: bool) -> Operator:
        """of_spins: whether the sites hold spins, so that n is Sᶻ + S."""
        sites, angles, conjugates = self.sites.tolist(), self.angles.tolist(), self.conjugates
        gain_by = {symbol: gain_of(symbol) for symbol in ADJOINTS}
        terms = []
        for coupling, factors in operator.terms:
            coupling = coupling.conjugate() if conjugates else coupling
            gains = [(gain, site) for symbol, site in factors if (gain := gain_by[symbol])]
            moved = [(symbol, sites[site]) for symbol, site in factors]
            if gains:
                coupling *= np.exp(1j * sum(gain * angles[site] for gain, site in gains))
            else:  # They commute between sites, and in one order equal terms can be collected.
                moved.sort(key=lambda factor: factor[1])
            terms.append(Term(complex(coupling), tuple(moved)))
        if np.array_equal(self.spin, np.eye(3)):
            return Operator(terms)
        return turned(Operator(terms), self.spin[None], np.ones(1), of_spins)


def turned(operator: Operator, turns: Turns, weights: np.ndarray, of_spins: bool) -> Operator:
    """Σ weight × the operator with its symbols turned. Its couplings are not conjugated."""

    @functools.cache
    def of_symbol(symbol: str) -> tuple[list[str], np.ndarray]:
        symbols, shares = _turned_symbol(symbol, turns, of_spins)
        kept = abs(shares).max(axis=0) > NEGLIGIBLE
        return list(itertools.compress(symbols, kept)), shares[:, kept]

    @functools.cache
    def of_word(word: Word) -> list[tuple[complex, Word]]:
        symbols, shares = [of_symbol(s)[0] for s in word], [of_symbol(s)[1] for s in word]
        check_term_count(math.prod(map(len, symbols)))
        each = zip(weights, *shares, strict=True)
        tensor = np.ravel(sum(functools.reduce(np.multiply.outer, own) for own in each))
        images = zip(tensor.tolist(), itertools.product(*symbols), strict=True)
        return [(share, image) for share, image in images if abs(share) > NEGLIGIBLE]

    terms: list[Term] = []
    for coupling, factors in operator.terms:
        sites = [site for _, site in factors]
        for share, word in of_word(tuple(symbol for symbol, _ in factors)):
            terms.append(Term(coupling * share, tuple(zip(word, sites, strict=True))))
        check_term_count(len(terms))
    return collected(Operator(terms))


def _turned_symbol(symbol: str, turns: Turns, of_spins: bool) -> tuple[Word, np.ndarray]:
    """The symbols of its image, and their shares under each turn."""
    conjugates = (np.linalg.det(turns) < 0)[:, None]
    for is_removing, pair in enumerate(SPINORS):
        if symbol in pair:
            shares = _on_spinors(turns)[..., pair.index(symbol)]
            return pair, shares.conj() if is_removing else shares
    if symbol not in VECTORS and not (symbol == "n" and of_spins):
        return (symbol,), np.ones((len(turns), 1))
    *vector, number = VECTORS.get(symbol, (0, 0, 1, 1))
    shares = np.where(conjugates, np.conj(vector), vector)[:, None] @ turns
    shares = shares[:, 0] - (np.array(vector) if symbol == "n" else 0)
    return ("Sx", "Sy", "Sz", "n"), np.column_stack([shares, np.full(len(turns), number)])


def _on_spinors(turns: Turns) -> np.ndarray:
    """The u of c†(σ) → Σ c†(τ) u[τ, σ]. Time reversal sends up to down, and down to −up."""
    signs = np.sign(np.linalg.det(turns))[:, None, None]
    x, y, z, w = Rotation.from_matrix((signs * turns).swapaxes(1, 2)).as_quat().T
    spinors = np.moveaxis(np.array([[w - 1j * z, -y - 1j * x], [y - 1j * x, w + 1j * z]]), -1, 0)
    return np.where(signs < 0, spinors @ [[0, -1], [1, 0]], spinors)


def rotations_about(axes: np.ndarray, degree: int) -> tuple[Turns, np.ndarray]:
    """Rotations and weights, whose sum is the exact mean of any product of `degree` spins.

    axes: none, one, or three for all rotations.
    """
    if not len(axes):
        return np.eye(3)[None], np.ones(1)
    angles = 2 * np.pi * np.arange(degree + 1) / (degree + 1)
    if len(axes) == 1:
        turns, weights = Rotation.from_rotvec(np.outer(angles, axes[0])), np.ones(len(angles))
    else:
        cosines, shares = np.polynomial.legendre.leggauss(degree // 2 + 1)
        turns = Rotation.from_euler("zyz", [*itertools.product(angles, np.arccos(cosines), angles)])
        weights = np.tile(shares.repeat(len(angles)), len(angles))
    return turns.as_matrix(), weights / weights.sum()


def turns_beside(axes: np.ndarray) -> Iterator[np.ndarray]:
    """The turns to try beside the rotations about `axes`, the identity first.

    They permute and reverse x, y and z. With one axis, they reverse it or a direction across it.
    """
    if len(axes) == 3:
        yield from (np.eye(3), -np.eye(3))
    elif len(axes) == 1:
        across = np.cross(axes[0], np.eye(3)[abs(axes[0]).argmin()])
        mirrors = [np.eye(3) - 2 * np.outer(n, n) / (n @ n) for n in (across, axes[0])]
        yield from (np.eye(3), *mirrors, mirrors[0] @ mirrors[1])
    else:
        for order in itertools.permutations(range(3)):
            for signs in itertools.product((1, -1), repeat=3):
                yield np.eye(3)[list(order)] * signs
