"""The limit of infinite size, from a sweep over sizes."""

import dataclasses
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from vmc.storage.best_energy import EXACT, FIXED_NODE
from vmc.storage.folder import RunFolder
from vmc.support.checks import Positive, pick, validate
from vmc.support.errors import InputError
from vmc.support.formatting import with_error
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import (
    EFFECTIVE,
    best_source,
    unused_projection_warnings,
    with_best_energies,
)
from vmc.sweeps.records import estimates_in, names_in
from vmc.sweeps.results import SweepResults, load_sweep
from vmc.sweeps.sizes import energy_excess, growing_axes, is_physical, lowest_by

Powers = Annotated[list[Positive], Field(min_length=1), "a list of powers of 1/L, such as [1, 2]"]

SECTOR_KEYS = ("total_sz", "momentum", "point_group", "spin_inversion")


@dataclasses.dataclass(frozen=True)
class SizeFit:
    """value(L) = limit + Σ coefficients[k] / L^powers[k], through one curve of a sweep.

    error: of the limit. It includes the change when the smallest size is left out.
    point: the swept keys that the curve has in common.
    method: that gave all the values, such as "variational" or "exact projection". It is None for
        a function's own numbers, and for an observable that no run has projected.
    """

    name: str
    point: Table
    limit: float
    error: float
    powers: list[float]
    coefficients: list[float]
    lengths: list[float]
    values: list[float]
    errors: list[float]
    warnings: list[str]
    method: str | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{key} = {value}" for key, value in self.point.items())

    def __str__(self) -> str:
        where = f" at {self.label}" if self.point else ""
        form = " and ".join(f"1/L^{power:g}" for power in self.powers)
        line = f"{self.name}{where}: {with_error(self.limit, self.error)} at infinite size"
        sizes = (
            f"from L = {', '.join(f'{length:.3g}' for length in self.lengths)}, fitted in {form}"
        )
        line += f", {sizes}" + (f" ({self.method})" if self.method else "")
        return "\n".join([line, *(f"warning: {each}" for each in self.warnings)])


class _Point(NamedTuple):
    """excess: how far the verdicts allow the value to be off, if it is an energy or a gap."""

    n_sites: float
    value: float
    error: float
    excess: float
    verdict: str | None


def finite_size(
    sweep: SweepResults | str | os.PathLike[str],
    of: str = "energy",
    powers: Sequence[float] | None = None,
) -> list[SizeFit]:
    """Fit a sweep over sizes: one fit for each value of its other physical keys.

    Each fit takes the best estimate that all its runs have, and names it as its `method`.

    of: "energy", which is per site; "gap"; or the name of a number that was measured or projected.
    powers: of 1/L. By default d + 1 for the energy of a torus in d dimensions, and otherwise 1,
        with 2 too from five sizes on.
    """
    results = sweep if isinstance(sweep, SweepResults) else load_sweep(sweep)
    given = validate("powers", powers, Powers | None)
    rows = _with_sizes(results)
    keys = [key for key in results.keys if key != results.disorder_key]
    if len({row["n_sites"] for row in rows}) < 2:
        raise InputError(
            f"{results.path} has no finished runs of different sizes. Sweep lattice.extent."
        )
    names = names_in(results.finished)
    name, across = pick("of =", of, sorted({*names, "gap"})), None
    if name not in names:
        across = _sector_key(keys, rows)
    others = [key for key in keys if key != across and is_physical(key, rows)]
    curves = defaultdict(list)
    for row in results.finished:
        if row.get("n_sites"):
            curves[json.dumps({key: row[key] for key in others})].append(row)
    geometry = growing_axes(results)
    if geometry is None and not ("L" in keys and given):
        raise InputError(
            "The runs hold no lattice of cells, so their length and its powers are unknown. Have "
            "each call save its run with out, or name the swept length L and give the powers."
        )
    dimensions, is_torus = geometry or (0, False)
    lengths = {r["n_sites"]: r["n_sites"] ** (1 / dimensions) if geometry else r["L"] for r in rows}
    fits = []
    for point, runs in curves.items():
        needed = "energy" if across else name
        # This curve may have a better energy than the whole sweep has.
        runs = with_best_energies(runs) if needed == "energy" else runs
        column, method = best_source(runs, needed)
        own = _with_sizes(dataclasses.replace(results, rows=runs))
        points = _gaps(own, across, column) if across else _points(own, name, column)
        warnings = unused_projection_warnings(runs, needed)
        if method in (EXACT, FIXED_NODE, EFFECTIVE):
            warnings += _projection_warnings(results.path, runs)
        usual = [1.0, 2.0][: 1 + (len(points) >= 5)]
        chosen = given or ([dimensions + 1.0] if name == "energy" and is_torus else usual)
        label = "energy per site" if name == "energy" else name
        fits.append(_fitted(label, json.loads(point), points, lengths, chosen, method, warnings))
    return fits


def _with_sizes(results: SweepResults) -> list[Table]:
    return [row for row in results.averages or results.finished if row.get("n_sites")]


def _projection_warnings(path: Path, runs: list[Table]) -> list[str]:
    sizes = set()
    for row in runs:
        projection = RunFolder(path / row["folder"]).projection(row["steps"])
        if projection and projection["warnings"]:
            sizes.add(row["n_sites"])
    listed = ", ".join(map(str, sorted(sizes)))
    return [f"The projections of {listed} sites have warnings. See vmc status."] if sizes else []


def _sector_key(keys: list[str], rows: list[Table]) -> str:
    for key in keys:
        if key.casefold().endswith(SECTOR_KEYS) and is_physical(key, rows):
            return key
    raise InputError(
        "A gap needs two levels at each size. Sweep two values of hamiltonian.total_sz or of a key "
        "of [symmetry] too, or sweep excited states."
    )


def _points(rows: list[Table], name: str, column: str) -> list[_Point]:
    points = []
    for row in lowest_by([row for row in rows if column in estimates_in(row)], "n_sites"):
        (value, error), per = estimates_in(row)[column], row["n_sites"] if name == "energy" else 1
        excess = energy_excess(row) if name in ("energy", "gap") else 0
        points.append(
            _Point(row["n_sites"], value / per, error / per, excess / per, row["verdict"])
        )
    return sorted(points)


def _gaps(rows: list[Table], key: str, column: str) -> list[_Point]:
    """Between the two lowest sectors of each size, by the energies of this column."""
    points = []
    for size in sorted({row["n_sites"] for row in rows}):
        sectors = lowest_by([row for row in rows if row["n_sites"] == size], key)
        levels = sorted(sectors, key=lambda row: estimates_in(row)[column])[:2]
        if len(levels) == 2:
            (lower, upper), errors = zip(*(estimates_in(x)[column] for x in levels), strict=True)
            gap, worst = upper - lower, max(levels, key=energy_excess)
            points.append(
                _Point(size, gap, math.hypot(*errors), energy_excess(worst), worst["verdict"])
            )
    return points


def _fitted(
    name: str,
    point: Table,
    points: list[_Point],
    length_of: dict[float, float],
    powers: list[float],
    method: str | None,
    warnings: list[str],
) -> SizeFit:
    if len(points) < len(powers) + 2:
        too_few = (
            f"A fit of {name} in {len(powers)} powers needs {len(powers) + 2} sizes for its error, "
            f"and there are {len(points)}. Add sizes, or use fewer powers."
        )
        raise InputError(" ".join([too_few, *warnings]))
    sizes, values, errors, excesses = np.array([each[:4] for each in points], float).T
    lengths = np.array([length_of[size] for size in sizes], float)
    design = lengths[:, None] ** -np.array([0, *powers])
    if method == EXACT:
        # The verdicts judge only the guides. An exact value counts as the most precise projection:
        # the curve is no exact form, and must not be pinned to the smallest size.
        uncertainties = np.maximum(errors, min(errors[errors > 0], default=0))
    else:  # A run is as uncertain as its verdict says, however small its error bar is.
        uncertainties = np.hypot(errors, excesses)
    is_weighted = uncertainties.all()
    weights = 1 / uncertainties if is_weighted else np.ones(len(values))
    solver, shorter = (np.linalg.pinv((design * weights[:, None])[k:]) for k in (0, 1))
    solution = solver @ (values * weights)
    misfit = (((design @ solution - values) * weights) ** 2).sum() / (len(values) - len(solution))
    error = np.linalg.norm(solver[0]) * np.sqrt(max(misfit, 1) if is_weighted else misfit)
    change = shorter[0] @ (values * weights)[1:] - solution[0]
    warnings = list(warnings)
    if is_weighted and misfit > 4:
        warnings.append(
            f"The points miss the curve, with χ² = {misfit:.2g} per degree of freedom, so the "
            "limit depends on its form. Try other powers, or larger sizes."
        )
    poor = [f"{each.n_sites:g}" for each in points if each.verdict not in (None, "converged")]
    if poor and method != EXACT:
        warnings.append(
            f"The runs of {', '.join(poor)} sites are not converged, which may bias the limit. "
            "Raise their effort."
        )
    limit, *coefficients = solution.tolist()
    total = float(np.hypot(error, change))
    data = lengths.tolist(), values.tolist(), errors.tolist()
    return SizeFit(name, point, limit, total, powers, coefficients, *data, warnings, method)
