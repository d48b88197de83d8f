"""What the templates work out from the lines that the benchmarks printed, and how they write it."""

import math
import statistics
from typing import Any, NamedTuple

Lines = list[dict[str, Any]]
# Of the energy: clearly too high for `converged`, and clearly good enough.
HIGH, GOOD = 3e-3, 3e-4


def number(value: float, digits: int = 2) -> str:
    """To so many significant digits, but with every digit before the point."""
    decimals = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:z,.{max(decimals, 0)}f}".replace("-", "−")


def fixed(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}".replace("-", "−")


def with_error(value: float, error: float, per: float = 1) -> str:
    """As in −0.4372(5), where the bracket holds the error in the last digits."""
    value, error = value / per, max(error / per, 1e-9)
    decimals = max(-math.floor(math.log10(error / 2)), 0)
    return f"{fixed(value, decimals)}({round(error * 10**decimals)})"


def duration(seconds: float) -> str:
    return f"{number(seconds)} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def best_step(lines: Lines, engine: str) -> str:
    """The step of an engine at its fastest settings, if it was timed."""
    times = [x["step_s"] for x in lines if x.get("engine", "").startswith(engine)]
    return duration(min(times)) if times else ""


def seconds_to_goal(lines: Lines, engine: str) -> str:
    """The median over the seeds, with an empty cache and then with a full one."""
    cells = []
    for cache in ("empty", "full"):
        if runs := [x for x in lines if (x.get("engine"), x.get("cache")) == (engine, cache)]:
            over = "" if all(x["reached"] for x in runs) else "over "
            cells.append(over + number(statistics.median(x["s"] for x in runs)))
    return ", ".join(cells)


class Tally(NamedTuple):
    """missed: of the high runs, those called converged. doubted: of the good ones, those not."""

    high: int
    missed: int
    good: int
    doubted: int
    ratios: list[float]


def tally(runs: Lines) -> Tally:
    """An upper bound can show that a run is high, but not that it is good."""
    high = [x["verdict"] == "converged" for x in runs if x["true_excess"] > HIGH]
    known = [x for x in runs if "upper bound" not in x.get("source", "")]
    good = [x["verdict"] != "converged" for x in known if x["true_excess"] < GOOD]
    ratios = [x["excess"] / x["true_excess"] for x in known if 1e-3 < x["true_excess"] < 0.1]
    return Tally(len(high), sum(high), len(good), sum(good), ratios)


def with_estimated_verdicts(runs: Lines) -> Lines:
    """After an exact projection the verdict is measured, which would be no test of it."""
    return [x for x in runs if x.get("gfmc_kind") != "exact"]
