"""A transition: where the curves of each size put it, and where that tends to at infinite size."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from vmc.phases.locating import Place, crossings, peaks
from vmc.phases.scan import Family, label_of
from vmc.support.formatting import with_error
from vmc.support.tables import Table

Kind = Literal["crossing", "level crossing", "peak"]

# Ratios cross with a drift in 1/L^(1/ν + ω), which is 2.2 to 2.8 in the Ising and O(N) classes.
USUAL_POWERS: dict[Kind, float] = {"crossing": 2.5, "level crossing": 2.0, "peak": 2.0}
# χ² per degree of freedom.
LARGEST_MISFIT = 4


class Sighting(NamedTuple):
    """The coupling at which one size, or two that cross, show a transition."""

    lengths: tuple[float, ...]
    coupling: float
    error: float

    @property
    def length(self) -> float:
        """Of two sizes, the geometric mean."""
        return float(np.prod(self.lengths) ** (1 / len(self.lengths)))


@dataclasses.dataclass(frozen=True)
class Transition:
    """coupling(L) = coupling + drift / L^power, through the `sightings`.

    name: of the number whose curves show it. along: the key of the coupling.
    point: the other swept keys.
    error: includes half of the step from the last sighting to infinite size.
    drift: None with one sighting, whose coupling is then given as it is.
    """

    name: str
    kind: Kind
    along: str
    point: Table
    coupling: float
    error: float
    drift: float | None
    power: float
    sightings: list[Sighting]
    method: str | None
    warnings: list[str]

    def __str__(self) -> str:
        key, where = self.along.split(".", 1)[-1], label_of(self.point)
        title = f"{self.kind} of {self.name}" + (f", at {where}" if where else "")
        lines = [title + (f" ({self.method})" if self.method else "")]
        for lengths, coupling, error in self.sightings:
            sizes = " and ".join(f"{length:.3g}" for length in lengths)
            lines.append(f"  L = {sizes}: {key} = {with_error(coupling, error)}")
        if self.drift is not None:
            limit = with_error(self.coupling, self.error)
            lines.append(f"  infinite size: {key} = {limit}, fitted in 1/L^{self.power:g}")
        return "\n".join([*lines, *(f"  warning: {each}" for each in self.warnings)])


def transitions_of(family: Family, kind: Kind, along: str, power: float) -> Iterator[Transition]:
    """One for each sighting of the largest size that has any. The others join the nearest."""
    sizes = [[Sighting(lengths, *x) for x in own] for lengths, own in _places(family, kind)]
    last = next((own for own in sizes[::-1] if own), [])

    def nearest(sightings: list[Sighting], to: Sighting) -> Sighting:
        return min(sightings, key=lambda each: abs(each.coupling - to.coupling))

    for end in last:
        sightings = [nearest(own, end) for own in sizes if own]
        sightings = [each for each in sightings if nearest(last, each) == end]
        (coupling, error, drift, left_out), warnings = _extrapolated(sightings, power), []
        swept = np.concatenate([curve.couplings for curve in family.curves])
        if left_out:
            warnings.append(
                f"Its smallest sizes, up to L = {sightings[left_out - 1].length:.3g}, do not fit "
                "the drift of the others, and are left out of it. Add a larger size."
            )
        if not swept.min() <= coupling <= swept.max():
            warnings.append("It tends to a coupling past those that were swept. Widen their range.")
        if drift is None:
            warnings.append("Its drift with size is unknown, and is not in its error. Add a size.")
        if not sizes[-1]:
            warnings.append(
                f"The largest size shows no {kind}, so this one may be an effect of small sizes. "
                "Widen the range of the coupling, or measure more precisely."
            )
        found = coupling, error, drift, power, sightings, family.method, warnings
        yield Transition(family.name, kind, along, family.point, *found)


def _places(family: Family, kind: Kind) -> list[tuple[tuple[float, ...], list[Place]]]:
    if kind == "crossing":
        pairs = itertools.pairwise(family.curves)
        return [((small.length, large.length), crossings(large, small)) for small, large in pairs]
    find = peaks if kind == "peak" else crossings
    return [((x.length,), [*find(x)]) for x in family.curves]


def _extrapolated(
    sightings: list[Sighting], power: float, left_out: int = 0
) -> tuple[float, float, float | None, int]:
    """The coupling at infinite size, its error, its drift, and the small sizes that misfit."""
    last = sightings[-1]
    if len(sightings) == 1:
        return last.coupling, last.error, None, left_out
    lengths, values, errors = np.array([(x.length, x.coupling, x.error) for x in sightings]).T
    design = (lengths[:, None] / last.length) ** [0, -power] / errors[:, None]
    solver = np.linalg.pinv(design)
    limit, step = solver @ (values / errors)
    misses = design @ [limit, step] - values / errors
    misfit = misses @ misses / (len(values) - 2) if len(values) > 2 else 0
    if misfit > LARGEST_MISFIT:
        return _extrapolated(sightings[1:], power, left_out + 1)
    # The power is only a guess, and so the step to infinite size is.
    error = np.hypot(np.linalg.norm(solver[0]) * max(misfit, 1) ** 0.5, step / 2)
    return float(limit), float(error), float(step * last.length**power), left_out
