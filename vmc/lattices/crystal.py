"""Where a cluster's cells and sites lie, and which of them a displacement reaches."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

# Relative, and wide enough for cell vectors typed to six digits.
DISTANCE_TOLERANCE = 1e-5


def cell_count(periods: np.ndarray) -> int:
    return round(abs(np.linalg.det(periods)))


def cells_within(periods: np.ndarray) -> np.ndarray:
    """The integer points of the half-open box spanned by the rows of `periods`, in C order."""
    count, scaled_inverse = cell_count(periods), _scaled_inverse(periods)
    # Fractional coordinates form a group under addition modulo 1, which single steps generate.
    found = np.zeros((1, len(periods)), int)
    for step in scaled_inverse:
        multiples = np.arange(count // np.gcd.reduce([count, *step]))[:, None, None] * step
        found = np.unique((found + multiples).reshape(-1, len(periods)) % count, axis=0)
    return np.unique(found @ periods // count, axis=0)


def _scaled_inverse(periods: np.ndarray) -> np.ndarray:
    """Integers that turn a cell into its fractional coordinates times the number of cells."""
    return np.round(np.linalg.inv(periods) * cell_count(periods)).astype(int)


class Crystal:
    """Cells spanned by `vectors`, with sites at `basis`, that fill the box of `periods`.

    periods: a row of whole cells for each axis, along which the cluster wraps if it is `periodic`.
    """

    def __init__(
        self, vectors: np.ndarray, basis: np.ndarray, periods: np.ndarray, periodic: np.ndarray
    ) -> None:
        self.vectors, self.basis, self.periods, self.periodic = vectors, basis, periods, periodic
        # If it is layers along a further axis: one of them in that space, and the step between.
        self.stack: tuple[Crystal, np.ndarray] | None = None
        self.cells = cells_within(periods)
        self.positions = ((self.cells @ vectors)[:, None] + basis).reshape(-1, basis.shape[1])
        codes = self._codes(self.cells)
        self._order = np.argsort(codes)
        self._sorted_codes = codes[self._order]

    def layered(self, count: int) -> "Crystal":
        """With so many copies of each site, a nearest distance apart along a further axis.

        In three dimensions there is none, so the copies lie close by, along the first vector.
        """
        nearby = (self.steps @ self.vectors)[:, None, None] + self.basis[:, None] - self.basis
        lengths = np.linalg.norm(nearby, axis=-1)
        nearest, vectors, basis = lengths[lengths > 0].min(), self.vectors, self.basis
        if basis.shape[1] < 3:
            vectors, basis = (np.pad(each, ((0, 0), (0, 1))) for each in (vectors, basis))
            step = nearest * np.eye(basis.shape[1])[-1]
        else:
            step = 0.1 * nearest / count * vectors[0] / np.linalg.norm(vectors[0])
        copies = basis[:, None] + np.arange(count)[:, None] * step
        whole = Crystal(vectors, copies.reshape(-1, basis.shape[1]), self.periods, self.periodic)
        if basis is not self.basis:
            whole.stack = Crystal(vectors, basis, self.periods, self.periodic), step
        return whole

    def _codes(self, cells: np.ndarray) -> np.ndarray:
        """One number for a cell and its periodic images, and −1 past an open edge."""
        count, fractions = len(self.cells), cells @ _scaled_inverse(self.periods)
        fractions = np.where(self.periodic, fractions % count, fractions)
        inside = ((fractions >= 0) & (fractions < count)).all(axis=-1)
        return np.where(inside, fractions @ count ** np.arange(len(self.periods)), -1)

    def cell_index(self, cells: np.ndarray) -> np.ndarray:
        """The row of `self.cells` that each cell is an image of, or −1."""
        codes = self._codes(cells)
        return np.where(codes < 0, -1, self._order[np.searchsorted(self._sorted_codes, codes)])

    def site_index(self, positions: np.ndarray) -> np.ndarray:
        """The site at each Cartesian position, or −1."""
        sites = np.full(positions.shape[:-1], -1)
        tolerance = 10 * DISTANCE_TOLERANCE * max(np.ptp(self.positions), abs(self.vectors).max())
        for member, offset in enumerate(self.basis):
            cells = np.round((positions - offset) @ np.linalg.pinv(self.vectors)).astype(int)
            close = abs(cells @ self.vectors + offset - positions).max(axis=-1) < tolerance
            index = self.cell_index(cells)
            sites = np.where(close & (index >= 0), index * len(self.basis) + member, sites)
        return sites

    def translation(self, shift: np.ndarray) -> np.ndarray:
        """Where each site goes when moved by whole cells along periodic axes."""
        first = self.cell_index(self.cells + shift) * len(self.basis)
        return (first[:, None] + np.arange(len(self.basis))).ravel()

    @property
    def wraps(self) -> np.ndarray:
        """The Cartesian period of each periodic axis."""
        return (self.periods @ self.vectors)[self.periodic]

    @functools.cached_property
    def to_laps(self) -> np.ndarray:
        """The matrix that turns Cartesian rows into multiples of the periods."""
        return np.linalg.pinv(self.periods @ self.vectors)

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The shifts by at most one cell along each axis."""
        return np.array(list(itertools.product((-1, 0, 1), repeat=len(self.periods))))


def smallest_repeat(crystal: Crystal, keeps: Callable[[np.ndarray], bool]) -> np.ndarray | None:
    """The edges of the cell of those translations that `keeps` accepts, or None if it takes none.

    They form a group, so a sum of accepted ones is not asked about.
    """
    kept, to_edges = list[np.ndarray](), np.linalg.inv(crystal.periods)
    for shift in np.unique(crystal.cells * crystal.periodic, axis=0):
        multiples = shift @ to_edges
        if abs(multiples - multiples.round()).max() > 1e-9 and keeps(crystal.translation(shift)):
            kept.append(shift)
            to_edges = np.linalg.inv(spanned_by(crystal, np.array(kept)))
    return spanned_by(crystal, np.array(kept)) if kept else None


def spanned_by(crystal: Crystal, shifts: np.ndarray) -> np.ndarray:
    """The edges of the smallest cell whose translations are generated by these shifts."""
    rows, edges = np.concatenate([shifts, crystal.periods]), []
    for axis in reversed(range(rows.shape[1])):  # Euclid's algorithm, on one column at a time.
        while len(live := np.flatnonzero(rows[:, axis])) > 1:
            least = rows[live[abs(rows[live, axis]).argmin()]].copy()
            rows = np.vstack([rows - np.outer(rows[:, axis] // least[axis], least), least])
        edges.append(rows[live[0]] * np.sign(rows[live[0], axis]))
        rows = np.delete(rows, live[0], axis=0)
    lower = np.array(edges[::-1])
    for row in range(len(lower)):
        for axis in reversed(range(row)):
            lower[row] -= lower[row, axis] // lower[axis, axis] * lower[axis]
    return lower
