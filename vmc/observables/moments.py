"""The second and fourth moments of a magnetisation, as means over a group that turns z away."""

import itertools
from collections.abc import Sequence

import numpy as np

from vmc.observables.jackknife import Draw
from vmc.observables.operator_table import OperatorTable
from vmc.observables.squares import overlap_sums
from vmc.operators.algebra import Operator, Term
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.full_group import Z_AXIS, FullGroup

# The square of a magnetisation then has nearly as many terms as an operator may.
MOST_MODES = 512
# With more moves, only some samples are used. M·M scatters far less than its z part does.
MOVES_PER_SAMPLE, MOST_THINNING = 1536, 8
SYMBOLS = ("Sx", "Sy", "Sz")

Words = Sequence[tuple[float, str, str]]


def _squared(signs: np.ndarray, words: Words) -> Operator:
    """Σᵢⱼ εᵢεⱼ Σ weight AᵢBⱼ, for words that are the same with A and B exchanged."""
    pairs = itertools.combinations_with_replacement(enumerate(signs.tolist()), 2)
    return Operator(
        Term(complex((1 + (i != j)) * left * right * weight), ((a, i), (b, j)))
        for (i, left), (j, right) in pairs
        for weight, a, b in words
    )


def _scalar_square(signs: np.ndarray, space: SpinSpace) -> Operator:
    """M·M, in the symbols that expand into the fewest products."""
    in_plane = [(1.0, "Sx", "Sx"), (1.0, "Sy", "Sy")]
    if space.has_electrons:
        in_plane = [(0.5, "Sp", "Sm"), (0.5, "Sm", "Sp")]
    return _squared(signs, [*in_plane, (1, "Sz", "Sz")])


def total_spin_squared(space: SpinSpace, draw: Draw) -> tuple[float, float]:
    """The mean of S², and its standard deviation in the state."""
    signs = np.ones(space.n_sites // space.modes_per_site)
    table = OperatorTable.of([_scalar_square(signs, space)], space)
    sums = overlap_sums(table, space, draw).sum(axis=0)
    mean, square = sums[1] / sums[0, 0]
    return mean, max(square - mean**2, 0) ** 0.5


class TurnedMoments:
    """⟨(n·M)²⟩ and ⟨(n·M)⁴⟩ for M = Σ εᵢ Sᵢ, as means over the axes n that a group turns z to.

    Over all rotations they are ⟨M·M⟩/3 and ⟨3(M·M)² − 4M·M + 3S²⟩/15, with S the total spin.

    patterns: the signs ε. The first is uniform.
    """

    def __init__(self, space: SpinSpace, patterns: list[np.ndarray], group: FullGroup) -> None:
        self._space, self._count, self._shares = space, len(patterns), None
        if group.is_isotropic:
            operators = [_scalar_square(signs, space) for signs in patterns]
        else:
            axes, (a, b) = group.images_of(Z_AXIS), np.triu_indices(3)
            shares = axes[:, a] * axes[:, b] * (1 + (a != b))
            used = abs(shares).max(axis=0) > 1e-12
            self._shares = shares[:, used]
            operators = [
                _squared(signs, [(0.5, SYMBOLS[x], SYMBOLS[y]), (0.5, SYMBOLS[y], SYMBOLS[x])])
                for signs in patterns
                for x, y in zip(a[used], b[used], strict=True)
            ]
        self._table = OperatorTable.of(operators, space)

    def sums(self, draw: Draw) -> np.ndarray:
        if not draw.is_sum:
            stride = min(1 + len(self._table.guarded) // MOVES_PER_SAMPLE, MOST_THINNING)
            draw = draw.thinned(stride)
        return overlap_sums(self._table, self._space, draw)

    def values(self, overlaps: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Both moments of each pattern."""
        overlaps = overlaps / overlaps[:, :1, :1]
        means, products = overlaps[:, 0, 1:], overlaps[:, 1:, 1:]
        if (shares := self._shares) is None:
            fourth = (3 * np.einsum("rpp->rp", products) - 4 * means + 3 * means[:, :1]) / 15
            return list(zip(means.T / 3, fourth.T, strict=True))
        products = products.reshape(len(means), self._count, shares.shape[1], self._count, -1)
        second = means.reshape(len(means), self._count, -1) @ shares.mean(axis=0)
        fourth = np.einsum("rpapb,na,nb->rp", products, shares, shares) / len(shares)
        return list(zip(second.T, fourth.T, strict=True))
