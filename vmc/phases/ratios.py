"""Correlation ratios R = 1 − S(Q + δq) / S(Q), from the structure factors that runs have stored.

R tends to 1 where there is order at Q and to 0 where there is none, so its curves cross between.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vmc.storage.folder import RunFolder
from vmc.support.errors import DamagedFile
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import PURE
from vmc.sweeps.results import SweepResults

RATIO, ORDER = "correlation ratio of ", "squared order of "
MOST_WAVE_VECTORS = 4


class StructureFactor(NamedTuple):
    """periods: of S(q), in reciprocal space."""

    wave_vectors: np.ndarray
    periods: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    @property
    def peak(self) -> np.ndarray:
        """Of those that are equal within their errors, the furthest along the axes."""
        highest = np.flatnonzero(self.values >= self.values.max() - 1e-9)
        return max(self.wave_vectors[highest], key=lambda q: tuple(q.round(6)))

    def distances(self, q: np.ndarray) -> np.ndarray:
        steps = np.array([*itertools.product((-1, 0, 1), repeat=len(self.periods))]) @ self.periods
        return np.linalg.norm(self.wave_vectors[:, None] + steps - q, axis=-1).min(axis=1)

    def at(self, q: np.ndarray, sites: int) -> dict[str, tuple[float, float]]:
        """The ratio and S(Q) / N, if the cluster has that wave vector."""
        distances = self.distances(q)
        is_peak = distances < 1e-6
        if not is_peak.any() or is_peak.all() or (peak := self.values[is_peak][0]) <= 1e-12:
            return {}
        is_next = ~is_peak & (distances < distances[~is_peak].min() + 1e-6)
        share, error = self.values[is_next].mean() / peak, self.errors[is_peak][0]
        # A sum rule makes the two move against each other, so their errors add.
        ratio = 1 - share, (self.errors[is_next].mean() + abs(share) * error) / peak
        return {RATIO: ratio, ORDER: (peak / sites, error / sites)}


def with_correlation_ratios(results: SweepResults) -> SweepResults:
    """With columns for each wave vector at which a run of the largest size has its peak."""
    each = [_structure_factors(results, row) for row in results.rows]
    largest = max(
        (row["n_sites"] for row, own in zip(results.rows, each, strict=True) if own), default=0
    )
    peaks: dict[str, tuple[str, np.ndarray]] = {}
    for row, own in zip(results.rows, each, strict=True):
        for (kind, _), factor in own.items() if row["n_sites"] == largest else []:
            if sum(known == kind for known, _ in peaks.values()) < MOST_WAVE_VECTORS:
                where = ", ".join(f"{round(x / np.pi, 6) + 0:.3g}" for x in factor.peak)
                peaks[f"{kind} at q/π = ({where})"] = kind, factor.peak

    def columns(row: Table, own: dict[tuple[str, str], StructureFactor]) -> Iterator[tuple]:
        for (name, (kind, q)), ending in itertools.product(peaks.items(), ("", PURE)):
            found = own[kind, ending].at(q, row["n_sites"]) if (kind, ending) in own else {}
            for prefix, (value, error) in found.items():
                yield prefix + name + ending, float(value)
                yield f"{prefix}{name}{ending}_error", float(error)

    rows = [row | dict(columns(row, own)) for row, own in zip(results.rows, each, strict=True)]
    return dataclasses.replace(results, rows=rows)


def _structure_factors(results: SweepResults, row: Table) -> dict[tuple[str, str], StructureFactor]:
    """By what is correlated, and by the ending of its columns."""
    folder = RunFolder(results.path / row["folder"])
    found: dict[tuple[str, str], StructureFactor] = {}
    if row["status"] != "finished" or not folder.holds_run:
        return {}
    with contextlib.suppress(DamagedFile):  # The report says so.
        measured, projected = folder.observables(), folder.projection(row["steps"])
        if measured and measured["step"] == row["steps"]:
            found |= {(kind, ""): x for kind, x in _stored(measured)}
        if projected and projected["kind"] == "exact":
            found |= {(kind, PURE): x for kind, x in _stored(projected)}
    return found


def _values_and_errors(entry: Table) -> np.ndarray:
    if (exact := entry.get("exact")) is not None:
        return np.array([exact, np.zeros(len(exact))], float)
    return np.array([entry["value"], entry["error"]], float)


def _stored(content: Table) -> Iterator[tuple[str, StructureFactor]]:
    entries = content["observables"]
    grid = np.array(content.get("wave_vectors")), np.array(content.get("zone_periods"))
    arrays = {
        name: _values_and_errors(entries[name])
        for name in ("structure_factor_z", "structure_factor", "charge_structure_factor")
        if name in entries
    }
    if "charge_structure_factor" in arrays:
        yield "n", StructureFactor(*grid, *arrays["charge_structure_factor"])
    if (along_z := arrays.get("structure_factor_z")) is not None:
        yield "Sz", StructureFactor(*grid, *along_z)
        whole = arrays.get("structure_factor", 3 * along_z)
        if not np.allclose(whole[0], 3 * along_z[0]):  # Else the spins are isotropic.
            errors = np.hypot(whole[1], along_z[1])
            yield "Sx and Sy", StructureFactor(*grid, whole[0] - along_z[0], errors)
