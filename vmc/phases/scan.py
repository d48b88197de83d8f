"""The finished runs of a sweep, as curves along one coupling, with one for each size."""

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vmc.storage.best_energy import EXACT
from vmc.support.checks import pick
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import PURE, best_source
from vmc.sweeps.records import estimates_in, measured_numbers
from vmc.sweeps.results import SweepResults
from vmc.sweeps.sizes import energy_excess, growing_axes, is_physical, lowest_by
from vmc.symmetry.sector_survey import SECTOR_KEYS

DIAGONALISED = "exact"
# Keys that choose a level of one Hamiltonian, by how they begin or end.
LEVEL_TABLES = ("symmetry.", "excited.")
LEVEL_ENDINGS = (*SECTOR_KEYS, "momentum", "point_group", "spin_inversion")


class Curve(NamedTuple):
    """A number against the coupling, at one length L. The couplings rise."""

    length: float
    couplings: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, length: float, points: Iterable[tuple[float, float, float]]) -> "Curve":
        return cls(length, *np.array(sorted(points), float).reshape(-1, 3).T)


class Family(NamedTuple):
    """The curves of one number, from the smallest size on.

    point: the other swept keys, which they have in common. method: as in a fit over sizes.
    """

    name: str
    point: Table
    curves: list[Curve]
    method: str | None


@dataclasses.dataclass(frozen=True)
class Scan:
    """named_coupling: the key that the user wants curves along, if any."""

    results: SweepResults
    named_coupling: str | None = None

    @functools.cached_property
    def rows(self) -> list[Table]:
        """Means over any disorder."""
        return _sized(self.results.averages) or self.runs

    @functools.cached_property
    def runs(self) -> list[Table]:
        return _sized(self.results.finished)

    @functools.cached_property
    def _physical_keys(self) -> list[str]:
        keys = [key for key in self.results.keys if key != self.results.disorder_key]
        return [key for key in keys if is_physical(key, self.rows)]

    @functools.cached_property
    def level_keys(self) -> list[str]:
        def is_level(key: str) -> bool:
            return key.startswith(LEVEL_TABLES) or key.endswith(LEVEL_ENDINGS)

        return [key for key in self._physical_keys if is_level(key.casefold())]

    @property
    def model_keys(self) -> list[str]:
        """Those that change the Hamiltonian, but for its size."""
        return [key for key in self._physical_keys if key not in self.level_keys]

    @functools.cached_property
    def couplings(self) -> list[str]:
        """The keys whose values are numbers, from that with the most values."""
        keys = [k for k in self.model_keys if all(type(x[k]) in (int, float) for x in self.rows)]
        return sorted(keys, key=lambda key: -len({row[key] for row in self.rows}))

    @functools.cached_property
    def along(self) -> str:
        """The coupling of the curves, or "" if the sweep has none."""
        if self.named_coupling is None:
            return next(iter(self.couplings), "")
        short = {key.split(".", 1)[-1]: key for key in self.couplings}
        name = self.named_coupling
        return short[pick("along =", name.split(".", 1)[-1] if "." in name else name, short)]

    @functools.cached_property
    def dimensions(self) -> int | None:
        """The number of axes that grow, if the runs hold their lattices."""
        geometry = growing_axes(self.results)
        return geometry[0] if geometry else None

    def length(self, row: Table) -> float:
        if self.dimensions is None:
            return float(row.get("L") or row["n_sites"])
        return round(row["n_sites"] ** (1 / self.dimensions), 9)

    def groups(self, keys: Iterable[str]) -> Iterator[tuple[Table, list[Table]]]:
        """The rows that share their values of these keys, the coupling apart."""
        return grouped(self.rows, [key for key in keys if key != self.along])

    def by_length(self, rows: list[Table]) -> list[tuple[float, list[Table]]]:
        found = defaultdict(list)
        for row in rows:
            found[self.length(row)].append(row)
        return sorted(found.items())

    def families(self, name: str) -> Iterator[Family]:
        """Of a measured number. Of several levels or trainings, the lowest in energy counts."""
        column, method = best_source(self.results.finished, name)
        for point, rows in self.groups(self.model_keys) if self.along else []:
            curves = []
            for length, own in self.by_length(rows):
                lowest = [(row, estimates_in(row)) for row in lowest_by(own, self.along)]
                points = [(row[self.along], *x[column]) for row, x in lowest if column in x]
                curves += [Curve.of(length, points)] if len(points) > 1 else []
            if curves:
                yield Family(name, point, curves, method)

    @functools.cached_property
    def energy_method(self) -> str | None:
        if not self.results.averages and all(x["exact_energy"] is not None for x in self.rows):
            return DIAGONALISED
        return best_source(self.results.finished, "energy").method

    def energy(self, row: Table) -> tuple[float, float]:
        """The exact one, or else the best that all runs have, as uncertain as its verdict says."""
        if row.get("exact_energy") is not None and "realisations" not in row:
            return row["exact_energy"], 0.0
        value, error = estimates_in(row)[self._energy_column]
        is_exact = self.energy_method == EXACT
        return value, error if is_exact else math.hypot(error, energy_excess(row))

    def has_energy(self, row: Table) -> bool:
        return self._energy_column in estimates_in(row)

    @functools.cached_property
    def _energy_column(self) -> str:
        return best_source(self.results.finished, "energy").column


def _sized(rows: list[Table]) -> list[Table]:
    """A function that saves no run has its size in a key L."""
    sized = (row | {"n_sites": row.get("n_sites") or row.get("L") or 1} for row in rows)
    return [{"verdict": None} | row for row in sized]


def with_exact_values(results: SweepResults) -> SweepResults:
    """A run that was diagonalised gives those numbers, since even a good state shifts a ratio."""

    def columns(row: Table) -> Iterator[tuple[str, float]]:
        step = row["steps"] if row["status"] == "finished" else None
        for name, entry in measured_numbers(results.path / row["folder"], step).items():
            for column in (name, name + PURE) if entry["exact"] is not None else ():
                if row.get(column) is not None:
                    yield from ((column, entry["exact"]), (f"{column}_error", 0.0))

    return dataclasses.replace(results, rows=[row | dict(columns(row)) for row in results.rows])


def grouped(rows: list[Table], keys: list[str]) -> Iterator[tuple[Table, list[Table]]]:
    found = defaultdict(list)
    for row in rows:
        found[json.dumps({key: row.get(key) for key in keys})].append(row)
    return ((json.loads(point), own) for point, own in found.items())


def label_of(point: Table) -> str:
    return ", ".join(f"{key.split('.', 1)[-1]} = {value}" for key, value in point.items())
