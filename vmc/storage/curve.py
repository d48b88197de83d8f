"""An evolution's curve and spectrum as files. Nothing here needs JAX."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vmc.storage.folder import write_atomically, write_csv
from vmc.support.errors import DamagedFile

CURVE, ARRAYS, SPECTRUM = "evolution.csv", "evolution.npz", "spectrum.csv"
# Before the names of a spectrum's arrays.
SPECTRUM_PREFIX = "spectrum/"
MOST_COLUMNS = 2**14  # A spreadsheet's limit.

Arrays = dict[str, np.ndarray]


def write_curve(folder: Path, columns: Arrays, spectrum: Any) -> None:
    """The table takes the entries of an array as columns of their own, as far as they fit."""
    table: Arrays = {}
    for name in columns:
        stem, _, ending = name.rpartition("_")
        if not (stem in columns and ending in ("error", "exact")):
            group = [key for key in (name, f"{name}_error", f"{name}_exact") if key in columns]
            if len(table) + 2 * len(group) * columns[name][0].size <= MOST_COLUMNS:
                table |= dict(_entries(name, {key[len(name) :]: columns[key] for key in group}))
    write_csv(
        folder / CURVE, [list(table), *zip(*(x.tolist() for x in table.values()), strict=True)]
    )

    arrays = dict(columns)
    if spectrum:
        known = {key: x for key, x in spectrum._asdict().items() if x is not None}
        arrays |= {SPECTRUM_PREFIX + key: np.asarray(x) for key, x in known.items()}
        write_csv(folder / SPECTRUM, list(_spectrum_lines(spectrum)))
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:  # np.savez would take "file" for its own argument.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    write_atomically(folder / ARRAYS, data.getvalue())


def _entries(name: str, by_ending: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    for index in np.ndindex(by_ending[""].shape[1:]):
        stem = "_".join([name, *map(str, index)])
        for ending, array in by_ending.items():
            column = array[:, *index]
            if np.iscomplexobj(column):
                yield f"{stem}_real{ending}", column.real
                yield f"{stem}_imag{ending}", column.imag
            else:
                yield stem + ending, column * 1


def _spectrum_lines(spectrum: Any) -> Iterator[list[Any]]:
    arrays = {"S": spectrum.value, "S_error": spectrum.error, "S_exact": spectrum.exact}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    yield [*(f"q{axis}" for axis in "xyzw"[: spectrum.wave_vectors.shape[1]]), "omega", *arrays]
    for q, vector in enumerate(spectrum.wave_vectors.tolist()):
        for w, omega in enumerate(spectrum.frequencies.tolist()):
            yield [*vector, omega, *(float(array[q, w]) for array in arrays.values())]


def read_curve(folder: Path) -> Arrays:
    """The columns and any spectrum, or nothing before the first row."""
    if not (folder / ARRAYS).exists():
        return {}
    try:
        with np.load(folder / ARRAYS) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise DamagedFile(
            f"{folder / ARRAYS} is damaged. Repeat the command that made it, which writes it anew."
        ) from None
