"""Where curves cross or peak, with errors, from polynomials through the nearest points."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from vmc.phases.scan import Curve

# A change of sign, or a peak, counts only if it stands out by so many errors on either side.
SIGNIFICANT = 2
# Of the largest value of a curve.
ROUNDING = 1e-9
HIGHEST_DEGREE = 3


class Place(NamedTuple):
    coupling: float
    error: float


class _Fit(NamedTuple):
    """A polynomial in the distance from some coupling, and the covariance of its coefficients."""

    polynomial: Polynomial
    covariance: np.ndarray

    def __sub__(self, other: "_Fit") -> "_Fit":
        size = max(len(self.covariance), len(other.covariance))
        padded = (np.pad(x.covariance, (0, size - len(x.covariance))) for x in (self, other))
        return _Fit(self.polynomial - other.polynomial, np.add(*padded))

    @property
    def slope(self) -> "_Fit":
        powers = np.arange(1, len(self.covariance))
        return _Fit(self.polynomial.deriv(), self.covariance[1:, 1:] * np.outer(powers, powers))

    def root(self, low: float, high: float) -> Place | None:
        """Of those between these bounds, the nearest to zero."""
        roots = np.asarray(self.polynomial.roots(), complex)
        roots = roots[np.isreal(roots) & (roots.real >= low) & (roots.real <= high)].real
        if not len(roots):
            return None
        root = roots[abs(roots).argmin()]
        powers = root ** np.arange(len(self.covariance))
        noise = np.sqrt(powers @ self.covariance @ powers)
        return Place(
            float(root), float(min(noise / abs(self.polynomial.deriv()(root)), high - low))
        )


def uncertainties(curve: Curve) -> np.ndarray:
    """An exact value among sampled ones counts as the most precise of those."""
    floor = min(curve.errors[curve.errors > 0], default=0)
    return np.maximum(curve.errors, max(floor, ROUNDING * (abs(curve.values).max() or 1)))


def crossings(curve: Curve, other: Curve | None = None) -> list[Place]:
    """Where a curve crosses another, or else zero."""
    other = other or curve._replace(values=0 * curve.values, errors=0 * curve.errors)
    low, high = (
        max(curve.couplings[0], other.couplings[0]),
        min(x.couplings[-1] for x in (curve, other)),
    )
    grid = np.union1d(curve.couplings, other.couplings)
    grid = grid[(grid >= low) & (grid <= high)]
    values = [np.interp(grid, x.couplings, x.values) for x in (curve, other)]
    errors = np.hypot(*(np.interp(grid, x.couplings, uncertainties(x)) for x in (curve, other)))
    differences, found = np.subtract(*values), []
    clear = np.flatnonzero(abs(differences) > SIGNIFICANT * errors)
    for left, right in itertools.pairwise(clear):
        if differences[left] * differences[right] < 0:
            share = differences[left] / (differences[left] - differences[right])
            reach = grid[right] - grid[left]
            start = grid[left] + share * reach
            if min(len(curve.couplings), len(other.couplings)) == 2:
                # Two points tell nothing of a bend, so the slope may change by as much as it is.
                noise = errors[[left, right]].max() / abs(differences[left] - differences[right])
                found.append(Place(start, reach * np.hypot(noise, share * (1 - share))))
            else:
                bracket = grid[left], grid[right]
                at, error = _zero(lambda *x: _near(curve, *x) - _near(other, *x), start, bracket)
                # Two degrees may agree by chance, so a part of the bend counts too.
                found.append(Place(at, float(np.hypot(error, (at - start) / 4))))
    return found


def peaks(curve: Curve) -> Iterator[Place]:
    """Each maximum from which it clearly falls on either side, before it rises higher."""
    couplings, values, errors = curve.couplings, curve.values, uncertainties(curve)
    for top in range(1, len(values) - 1):
        is_lower = values[top] - values > SIGNIFICANT * np.hypot(errors, errors[top])
        before = np.flatnonzero((is_lower | (values >= values[top]))[:top])
        after = top + np.flatnonzero((is_lower | (values > values[top]))[top:])
        if not (len(before) and len(after) and is_lower[before[-1]] and is_lower[after[0]]):
            continue
        bracket = couplings[before[-1]], couplings[after[0]]
        place = _zero(lambda at, less: _near(curve, at, less, 1).slope, couplings[top], bracket)
        if len(couplings) == 3:  # They tell nothing of how lopsided the peak is.
            place = place._replace(error=float(np.hypot(place.error, np.ptp(bracket) / 8)))
        yield place


def _zero(fit: Callable[[float, int], _Fit], start: float, bracket: tuple[float, float]) -> Place:
    """Its error includes half of the change when the polynomials lose a degree.

    If they have no zero between the two points that bracket it, it may be anywhere there.
    """

    def root(around: float, less: int) -> Place | None:
        step = fit(around, less).root(bracket[0] - around, bracket[1] - around)
        return step and step._replace(coupling=float(around + step.coupling))

    if not (first := root(start, 0)):
        return Place(float(start), float(np.ptp(bracket) / 2))
    best, rougher = root(first.coupling, 0) or first, root(first.coupling, 1)
    change = best.coupling - (rougher.coupling if rougher else start)
    return best._replace(error=float(np.hypot(best.error, change / 2)))


def _near(curve: Curve, coupling: float, less: int, derivative: int = 0) -> _Fit:
    """Through as many of the nearest points as give the smallest error there.

    less: degrees fewer than the points allow. derivative: whose error is meant.
    """
    degree = min(len(curve.couplings) - 1, HIGHEST_DEGREE + derivative) - less
    # A point to spare shows how far the curve scatters. The rougher fit is only for comparison.
    fits = _fits(curve, coupling, degree, fewest=degree + 2 - less)
    return min(fits, key=lambda fit: fit.covariance[derivative, derivative])


def _fits(curve: Curve, coupling: float, degree: int, fewest: int) -> Iterator[_Fit]:
    """Errors grow with any misfit, as from the scatter between trainings."""
    order = np.argsort(abs(curve.couplings - coupling))
    span, weights = np.ptp(curve.couplings), 1 / uncertainties(curve)[order]
    powers = np.arange(degree + 1)
    design = ((curve.couplings[order, None] - coupling) / span) ** powers * weights[:, None]
    targets = curve.values[order] * weights
    for count in range(min(fewest, len(order)), len(order) + 1):
        solver = np.linalg.pinv(design[:count])
        misses = design[:count] @ solver @ targets[:count] - targets[:count]
        misfit = misses @ misses / max(count - degree - 1, 1)
        solver = solver / span ** powers[:, None]
        yield _Fit(Polynomial(solver @ targets[:count]), solver @ solver.T * max(misfit, 1))
