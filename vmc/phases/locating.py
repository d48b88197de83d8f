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

    def root(self, reach: float) -> tuple[float, float]:
        """The nearest one, with its error. With none within reach, it is 0 ± that."""
        roots = np.asarray(self.polynomial.roots(), complex)
        roots = roots[np.isreal(roots) & (abs(roots) <= reach)].real
        if not len(roots):
            return 0.0, reach
        root = roots[abs(roots).argmin()]
        powers = root ** np.arange(len(self.covariance))
        noise = np.sqrt(powers @ self.covariance @ powers)
        return float(root), float(min(noise / abs(self.polynomial.deriv()(root)), reach))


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
                found.append(_zero(lambda *at: _near(curve, *at) - _near(other, *at), start, reach))
    return found


def peaks(curve: Curve) -> list[Place]:
    """Where it is highest, if it is clearly lower on either side."""
    top, errors = int(curve.values.argmax()), uncertainties(curve)
    is_lower = curve.values[top] - curve.values > SIGNIFICANT * np.hypot(errors, errors[top])
    if not (is_lower[:top].any() and is_lower[top:].any()):
        return []
    left, right = np.flatnonzero(is_lower[:top])[-1], top + np.flatnonzero(is_lower[top:])[0]
    reach = (curve.couplings[right] - curve.couplings[left]) / 2
    if len(curve.couplings) == 3:  # They tell nothing of how lopsided the peak is.
        step, error = _near(curve, curve.couplings[top], 0, 1).slope.root(reach)
        return [Place(curve.couplings[top] + step, float(np.hypot(error, reach / 4)))]
    return [_zero(lambda at, less: _near(curve, at, less, 1).slope, curve.couplings[top], reach)]


def _zero(fit: Callable[[float, int], _Fit], start: float, reach: float) -> Place:
    """Its error includes half of the change when the polynomials lose a degree."""
    start += fit(start, 0).root(reach)[0]
    (step, error), (rougher, _) = (fit(start, less).root(reach) for less in (0, 1))
    return Place(float(start + step), float(np.hypot(error, (step - rougher) / 2)))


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
