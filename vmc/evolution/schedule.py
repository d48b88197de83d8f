"""A Hamiltonian whose couplings depend on time: H(t) = H₀ + Σ cₖ(t) Hₖ."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from vmc.operators.algebra import Operator, collected, total
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.parts import LinearParts
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.errors import InputError

# The couplings are looked at this often before the run. A shorter pulse could be missed.
SURVEYED_TIMES = 4097
# Of a coupling's largest size, how far it may stray within a step from a cubic.
LARGEST_WIGGLE = 1e-3


class Drive(NamedTuple):
    """c(t) Hₖ. knots: the times at which c has a kink."""

    name: str
    coupling: Callable[[float], Any]
    operator: Operator
    knots: Sequence[float] = ()

    def at(self, time: float) -> float:
        try:
            value = self.coupling(float(time))
        except InputError:
            raise
        except Exception as error:  # The user's function may raise anything.
            raise InputError(
                f"{self.name} failed at t = {time:g} with {error!r}. Make it a function of the "
                "time alone, with a value at every time."
            ) from error
        value = value.item() if getattr(value, "shape", None) == () else value
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise InputError(
                f"{self.name} is {value!r} at t = {time:g}. Make it a finite real number at every "
                "time. A complex coupling is two real ones, each with a Hermitian operator."
            )
        return float(value)

    def survey(self, end: float) -> np.ndarray:
        return np.array(list(map(self.at, np.linspace(0, end, SURVEYED_TIMES))))


class Schedule:
    """H(t) up to the time `end`. Its tables keep their shapes, so one program serves all times.

    hamiltonian: holds every term that H ever has, at about its largest size. It has the space, the
        moves and the symmetries of the whole evolution.
    """

    def __init__(self, fixed: LatticeHamiltonian, drives: Sequence[Drive], end: float) -> None:
        self.fixed, self.drives, self.end = fixed, list(drives), end
        self._times = np.linspace(0, end, SURVEYED_TIMES)
        self.survey = np.array([drive.survey(end) for drive in drives])
        self.hamiltonian = fixed
        if drives:
            # Irrational factors keep the terms of one drive from cancelling those of another.
            sizes = abs(self.survey).max(axis=1)
            self._sizes = np.where(sizes, sizes, 1) * (1 + np.log(2 + np.arange(len(sizes))) / 100)
            self.hamiltonian = self._with_couplings(self._sizes)
            self.hamiltonian.recipe = fixed.recipe

    def _with_couplings(self, couplings: Any) -> LatticeHamiltonian:
        driven = (c * drive.operator for c, drive in zip(couplings, self.drives, strict=True))
        return self.fixed.replaced(operator=collected(total([self.fixed.operator, *driven])))

    def in_space(self, **keys: Any) -> "Schedule":
        """keys: the total Sᶻ, or the numbers of particles."""
        fixed = self.fixed.replaced(**keys)
        fixed.recipe = self.fixed.recipe
        return Schedule(fixed, self.drives, self.end)

    def couplings(self, time: float) -> np.ndarray:
        """The factor of each part, of which the first is H₀."""
        return np.array([1, *(drive.at(time) for drive in self.drives)])

    @property
    def operators(self) -> list[Operator]:
        return [self.fixed.operator, *(drive.operator for drive in self.drives)]

    @functools.cached_property
    def _parts(self) -> LinearParts:
        return LinearParts(self.hamiltonian, self.operators)

    def estimator(self, time: float) -> SpinEstimator:
        """Of H(t) less its constant."""
        elements = self.hamiltonian.traceless_elements
        if self.drives:
            elements = self._parts.elements(self.couplings(time))
        return SpinEstimator(jax.tree.map(np.copy, elements))

    def constant(self, time: float) -> float:
        return float(self.couplings(time) @ self._parts.constants)

    def stops(self, start: float, end: float) -> list[float]:
        """The kinks between two times, but for any within rounding of either, and then `end`."""
        knots, margin = {knot for drive in self.drives for knot in drive.knots}, 1e-12 * self.end
        return [*sorted(knot for knot in knots if start + margin < knot < end - margin), end]

    def is_smooth(self, time: float, dt: float) -> bool:
        """Whether a step sees all that the couplings do within it, as far as the survey shows."""
        inside = (self._times > time) & (self._times < time + dt)
        if not (self.drives and inside.any()):
            return True
        nodes = np.linspace(0, 1, 4)
        cubics = np.polyfit(nodes, [self.couplings(time + dt * x)[1:] for x in nodes], 3)
        expected = np.vander((self._times[inside] - time) / dt, 4) @ cubics
        return bool((abs(expected - self.survey.T[inside]) <= LARGEST_WIGGLE * self._sizes).all())
