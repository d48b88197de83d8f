"""A scaling collapse: the exponents with which the curves of all sizes become one.

With u = (x − x_c) L^(1/ν), a ratio is f(u), and a squared order parameter is L^(−2β/ν) g(u).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from vmc.phases.locating import SIGNIFICANT, uncertainties
from vmc.phases.scan import Family
from vmc.phases.transitions import Transition
from vmc.support.formatting import with_error
from vmc.support.tables import Table

FEWEST_SIZES = 3
# Of the polynomials that stand for f and for log g.
DEGREE = 3
# Of the range of the values. No cubic follows a scaling function more closely.
CUBIC_MISS = 3e-3
# The window in u shrinks by this factor, for as long as that halves a misfit.
NARROWING = 0.7
GOOD_MISFIT, POOR_MISFIT = 2, 4


@dataclasses.dataclass(frozen=True)
class Collapse:
    """Each estimate is a pair (value, error).

    name, order: of the ratio, and of any squared order parameter that was fitted with it.
    two_beta_over_nu: None with no order parameter. It equals d + z − 2 + η.
    misfit: χ² per degree of freedom. The errors grow with it, and include the change when the
        smallest size is left out, and half of that when x_c is held at the crossings' limit.
    window: the largest |u| of the points that were fitted.
    """

    name: str
    order: str | None
    along: str
    point: Table
    coupling: tuple[float, float]
    nu: tuple[float, float]
    two_beta_over_nu: tuple[float, float] | None
    misfit: float
    window: float
    warnings: list[str]

    def __str__(self) -> str:
        found = {self.along.split(".", 1)[-1]: self.coupling, "ν": self.nu}
        found |= {"2β/ν": self.two_beta_over_nu} if self.two_beta_over_nu else {}
        figures = ", ".join(f"{name} = {with_error(*each)}" for name, each in found.items())
        names = " and ".join(filter(None, [self.name, self.order]))
        lines = [f"  collapse of {names}: {figures}"]
        return "\n".join([*lines, *(f"  warning: {each}" for each in self.warnings)])


class _Points(NamedTuple):
    """is_order: whether the value is the logarithm of an order parameter, and not a ratio."""

    lengths: np.ndarray
    couplings: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    is_order: np.ndarray

    def where(self, is_kept: np.ndarray) -> "_Points":
        return _Points(*(each[is_kept] for each in self))

    def scaled(self, exponents: np.ndarray) -> np.ndarray:
        return (self.couplings - exponents[0]) * self.lengths ** exponents[1]


class _Fit(NamedTuple):
    """exponents: x_c, 1/ν and any 2β/ν. noise: the part of their errors that is from sampling."""

    exponents: np.ndarray
    errors: np.ndarray
    noise: np.ndarray
    misfit: float


def collapse_of(ratio: Family, order: Family | None, transition: Transition) -> Collapse | None:
    """None if there are too few sizes or couplings for the exponents and their errors."""
    if order and not all((curve.values > 0).all() for curve in order.curves):
        order = None
    points, start = _points(ratio, order), [transition.sightings[-1].coupling, 1.0, 1.0]
    if not (best := _checked(points, np.array(start[: 2 + bool(order)]))):
        return None
    # Far from the transition only the largest size has points, and they tell nothing.
    reach, kept = abs(points.scaled(best.exponents)), points
    window = reach[points.lengths < points.lengths.max()].max()
    while fit := _checked(inner := points.where(reach <= window), best.exponents):
        is_better = best.misfit > GOOD_MISFIT and fit.misfit < best.misfit / 2
        if not (is_better or kept is points):
            break
        best, kept, window = fit, inner, NARROWING * window
    # Corrections to scaling make the crossings drift, and move the exponents too.
    at_limit = np.array([transition.coupling, *best.exponents[1:]])
    if pinned := _fitted(kept, at_limit, FEWEST_SIZES, is_pinned=True):
        best = best._replace(errors=np.hypot(best.errors, (pinned.exponents - best.exponents) / 2))
    if best.exponents[1] <= best.errors[1]:
        return None
    coupling, (inverse, error), *others = zip(
        best.exponents.tolist(), best.errors.tolist(), strict=True
    )
    ratios = kept.where(kept.is_order == 0)
    miss = best.misfit**0.5 * np.median(ratios.errors) / np.ptp(ratios.values)
    warning = (
        f"The curves do not collapse, by about {miss:.1%} of their range, so these "
        "exponents hold only for these sizes. Use larger ones, nearer to the transition."
    )
    return Collapse(
        name=ratio.name,
        order=order.name if order else None,
        along=transition.along,
        point=ratio.point,
        coupling=coupling,
        nu=(1 / inverse, error / inverse**2),
        two_beta_over_nu=others[0] if others else None,
        misfit=best.misfit,
        window=float(abs(kept.scaled(best.exponents)).max()),
        warnings=[warning] if best.misfit > POOR_MISFIT and miss > CUBIC_MISS else [],
    )


def _points(ratio: Family, order: Family | None) -> _Points:
    columns = []
    for is_order, family in enumerate(filter(None, [ratio, order])):
        for curve in family.curves:
            values, errors = curve.values, uncertainties(curve)
            values, errors = (np.log(values), errors / values) if is_order else (values, errors)
            columns.append(np.broadcast_arrays(*curve[:2], values, errors, is_order))
    points = _Points(*np.hstack(columns))
    # Exact values of the smallest size must not outweigh the others, which scale better.
    for kind in np.unique(points.is_order):
        own = points.is_order == kind
        points.errors[own] = np.maximum(points.errors[own], np.median(points.errors[own]))
    return points


def _checked(points: _Points, start: np.ndarray) -> _Fit | None:
    """With errors that include the change when the smallest size is left out."""
    if not (fit := _fitted(points, start, FEWEST_SIZES)):
        return None
    larger = points.where(points.lengths > points.lengths.min())
    if not (other := _fitted(larger, fit.exponents, FEWEST_SIZES - 1)):
        return None
    # A change that is no noise goes on with size, and corrections may fall as slowly as 1/L.
    change = abs(fit.exponents - other.exponents)
    smaller, greater = (np.exp(np.log(x.lengths).mean()) for x in (points, larger))
    to_come = np.maximum(change - SIGNIFICANT * other.noise, 0) * smaller / (greater - smaller)
    return fit._replace(errors=np.hypot(fit.errors, change + to_come))


def _fitted(points: _Points, start: np.ndarray, sizes: int, is_pinned: bool = False) -> _Fit | None:
    """sizes: the fewest that must have several points each. is_pinned: whether x_c stays."""
    kinds = [points.where(points.is_order == kind) for kind in range(len(start) - 1)]
    freedom = len(points.values) - len(start) - len(kinds) * (DEGREE + 1)
    counts = (np.unique(kind.lengths, return_counts=True)[1] for kind in kinds)
    if freedom < 2 or any((own > 1).sum() < sizes for own in counts):
        return None

    def misses(exponents: np.ndarray) -> np.ndarray:
        found = []
        for kind, power in zip(kinds, [0, *exponents[2:]], strict=True):
            u = kind.scaled(exponents)
            design = np.vander(u / abs(u).max(), DEGREE + 1) / kind.errors[:, None]
            targets = (kind.values + power * np.log(kind.lengths)) / kind.errors
            found.append(design @ np.linalg.lstsq(design, targets)[0] - targets)
        return np.concatenate(found)

    reach = 1e-9 * np.ptp(points.couplings) if is_pinned else np.inf
    bounds = np.array([(start[0] - reach, start[0] + reach), (0, 10), (-10, 10)][: len(start)]).T
    found = least_squares(misses, start, bounds=bounds, x_scale="jac")
    misfit = 2 * found.cost / freedom
    # What noise cannot explain is systematic, and does not average out over the points.
    growth = max(misfit, 1) + max(misfit - GOOD_MISFIT, 0) * freedom
    noise = np.linalg.norm(np.linalg.pinv(found.jac), axis=1)
    return _Fit(found.x, noise * growth**0.5, noise, float(misfit))
