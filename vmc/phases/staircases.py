"""m(h) and n(μ), from the lowest energy E(Q) of each sector of a conserved number Q.

With −hQ added to H, the ground state lies in the sector where E(Q) − hQ is lowest. So only the
lower convex hull of E(Q) is ever reached, and the slopes of its edges are the fields of the steps.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from vmc.phases.locating import SIGNIFICANT
from vmc.phases.scan import Scan, grouped, label_of
from vmc.support.formatting import with_error
from vmc.support.tables import Table
from vmc.sweeps.sizes import lowest_by

NUMBERS = ("particles", "electrons")
# The density of each conserved number, and the field that couples to it.
SYMBOLS = {"total_sz": ("m", "h")} | dict.fromkeys(NUMBERS, ("n", "μ"))
MOST_PRINTED = 20


class Step(NamedTuple):
    """At this field, the ground state goes from one value of the conserved number to a higher."""

    field: float
    error: float
    before: float
    after: float


class _Level(NamedTuple):
    number: float
    energy: float
    error: float


@dataclasses.dataclass(frozen=True)
class Staircase:
    """number: "total_sz", "particles" or "electrons". point: the other swept keys.

    skipped: the sectors that were run, and that no field makes the ground state.
    """

    number: str
    n_sites: int
    point: Table
    steps: list[Step]
    skipped: list[float]
    method: str | None
    warnings: list[str]

    @property
    def name(self) -> str:
        return "{}({})".format(*SYMBOLS[self.number])

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [f"{self.n_sites:g} sites", label_of(self.point)]))

    def __str__(self) -> str:
        density, field = SYMBOLS[self.number]
        lines = [f"{self.name} on {self.label}" + (f" ({self.method})" if self.method else "")]
        lines += [
            f"  {field} = {with_error(value, error)}: {self.number} {before:g} to {after:g}, "
            f"{density} = {after / self.n_sites:.4g}"
            for value, error, before, after in self.steps[:MOST_PRINTED]
        ]
        lines += (
            [f"  and {len(self.steps) - MOST_PRINTED} more"] if self.steps[MOST_PRINTED:] else []
        )
        return "\n".join([*lines, *(f"  warning: {each}" for each in self.warnings)])


def staircases(scan: Scan, fewest: int) -> Iterator[Staircase]:
    """fewest: sectors. Sᶻ is followed at each number of particles, and that over all Sᶻ."""
    realisation = [key for key in [scan.results.disorder_key] if key]
    for number in SYMBOLS if scan.level_keys else []:
        rows = [x for x in scan.runs if type(x.get(number)) in (int, float) and scan.has_energy(x)]
        fixed = [key for key in NUMBERS if number == "total_sz" and any(x.get(key) for x in rows)]
        for point, own in grouped(rows, [*scan.model_keys, *fixed, "n_sites"]):
            sites, each = point.pop("n_sites"), []
            for _, runs in grouped(own, realisation):
                levels = sorted(_Level(x[number], *scan.energy(x)) for x in lowest_by(runs, number))
                if len(levels) >= fewest:
                    each.append(_staircase(number, sites, point, levels, scan.energy_method))
            if each:
                yield _mean_of(each)


def _mean_of(each: list[Staircase]) -> Staircase:
    """Over realisations of the disorder, whose steps lie at different fields."""
    steps, height = [], sum(own.steps[0].before for own in each) / len(each)
    for step in sorted(step for own in each for step in own.steps):
        rise = (step.after - step.before) / len(each)
        steps.append(step._replace(before=height, after=(height := height + rise)))
    skipped = sorted(set.intersection(*(set(own.skipped) for own in each)))
    warnings = [*dict.fromkeys(warning for own in each for warning in own.warnings)]
    return dataclasses.replace(each[0], steps=steps, skipped=skipped, warnings=warnings)


def _staircase(
    number: str, sites: int, point: Table, levels: list[_Level], method: str | None
) -> Staircase:
    hull: list[_Level] = []
    for level in levels:
        while len(hull) > 1 and _height(hull[-1], hull[-2], level)[0] >= 0:
            hull.pop()
        hull.append(level)
    steps, skipped, doubtful = [], [], []
    for low, high in itertools.pairwise(hull):
        width = high.number - low.number
        field, error = (high.energy - low.energy) / width, math.hypot(low.error, high.error) / width
        steps.append(Step(field, error, low.number, high.number))
        for level in (each for each in levels if low.number < each.number < high.number):
            height, error = _height(level, low, high)
            skipped.append(level.number)
            doubtful += [f"{level.number:g}"] if height < SIGNIFICANT * error else []
    warning = (
        f"The curve jumps over {number} = {', '.join(doubtful)}, but by less than the energies "
        "may be off. Raise the effort."
    )
    return Staircase(number, sites, point, steps, skipped, method, [warning] if doubtful else [])


def _height(level: _Level, low: _Level, high: _Level) -> tuple[float, float]:
    """Above the line between two others, with its error."""
    share = (level.number - low.number) / (high.number - low.number)
    height = level.energy - (1 - share) * low.energy - share * high.energy
    return height, math.hypot(level.error, (1 - share) * low.error, share * high.error)
