"""The files of a ground state's spectra. Nothing here needs JAX."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vmc.storage.file_shapes import StoredSpectrum
from vmc.storage.folder import read_json, write_csv, write_json
from vmc.support.errors import InputError
from vmc.support.tables import Table

# The grid holds this share of the weight, and reaches so many widths past it.
HELD, MARGIN = 0.99, 4
# Of the range of the frequencies.
USUAL_BROADENING = 0.015
STEPS_PER_WIDTH, MOST_FREQUENCIES = 3, 10_000


def frequency_grid(
    poles: list[tuple[np.ndarray, np.ndarray]], broadening: float | None, scale: float
) -> tuple[np.ndarray, float]:
    """It returns the broadening too. poles: the frequencies and the weights at each point.

    scale: an energy, for a spectrum that has no range of its own.
    """
    ends = [0.0]
    for omega, weight in poles:
        shares = np.cumsum(weight) / (weight.sum() or 1)
        is_held = (shares > (1 - HELD) / 2) & (np.append(0, shares[:-1]) < (1 + HELD) / 2)
        ends += [*omega[is_held]]
    low, high = min(ends), max(ends)
    broadening = broadening or float(f"{USUAL_BROADENING * (high - low or scale):.2g}")
    step = broadening / STEPS_PER_WIDTH
    first, last = np.floor(low / step), np.ceil(high / step)
    if last - first > MOST_FREQUENCIES:
        raise InputError(
            f"broadening = {broadening:g} would take over {MOST_FREQUENCIES:,} frequencies. Use at "
            f"least {1.1 * STEPS_PER_WIDTH * (high - low) / MOST_FREQUENCIES:.2g}."
        )
    beyond = MARGIN * STEPS_PER_WIDTH
    return (step * np.arange(first - beyond, last + beyond + 1)).round(12), broadening


def broadened(
    omega: np.ndarray, weight: np.ndarray, frequencies: np.ndarray, width: float
) -> np.ndarray:
    """Σ weight × a Gaussian of unit area at each pole. The poles lie along the last axis."""
    peaks = np.exp(-0.5 * ((frequencies - omega[..., None]) / width) ** 2)
    return (weight[..., None] * peaks).sum(axis=-2) / (width * np.sqrt(2 * np.pi))


def ending_for(label: str) -> str:
    """Of the names of a spectrum's files. The usual spectrum has no label, and so none."""
    return label and "_" + re.sub(r"[^A-Za-z0-9]+", "_", label)[:60]


def write_spectrum(folder: Path, label: str, spectrum: Any) -> Path:
    """It returns the file of the poles."""
    if spectrum.wave_vectors is None:
        names, points = ["site"], [[site] for site in spectrum.sites]
    else:
        points = spectrum.wave_vectors.tolist()
        names = [f"q{axis}" for axis in "xyzw"[: len(points[0])]]
    tables = {"poles": _pole_rows, "gaps": _gap_rows, "spectrum": _broadened_rows}
    ending = ending_for(label)
    for stem, rows in tables.items():
        heading, *lines = rows(spectrum, points)
        # They hold numbers alone, and NumPy would read a byte order mark into the first name.
        write_csv(folder / f"{stem}{ending}.csv", [names + heading, *lines], "ascii")
    write_json(folder / f"spectrum{ending}.json", spectrum.summary())
    return folder / f"poles{ending}.csv"


def _pole_rows(spectrum: Any, points: list[list]) -> Iterator[list]:
    """A point with no pole has one row of zeros, so that every point is listed."""
    yield ["omega", "omega_error", "weight", "weight_error", "shift"]
    for point, poles in zip(points, spectrum.poles, strict=True):
        yield from (point + row for row in np.transpose(poles).tolist() or [[0.0] * len(poles)])


def _gap_rows(spectrum: Any, points: list[list]) -> Iterator[list]:
    names = ["gap", "weight", "elastic"]
    yield [name + ending for name in names for ending in ("", "_error")]
    columns = [part for name in names for part in getattr(spectrum, name)[:2]]
    yield from (x + row for x, row in zip(points, np.transpose(columns).tolist(), strict=True))


def _broadened_rows(spectrum: Any, points: list[list]) -> Iterator[list]:
    yield ["omega", "S", "S_error"]
    for point, value, error in zip(points, *spectrum.broadened[:2], strict=True):
        yield from (point + x for x in np.transpose([spectrum.frequencies, value, error]).tolist())


def read_spectra(folder: Path, step: int) -> dict[str, Table]:
    """Those of the state at this step, by the stems of their files."""
    cure = "Run vmc spectrum again, which writes it anew."
    paths = sorted([*folder.glob("spectrum.json"), *folder.glob("spectrum_*.json")])
    found = {path.stem: read_json(path, StoredSpectrum, cure) for path in paths}
    return {stem: own for stem, own in found.items() if own["step"] == step}
