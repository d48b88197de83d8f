"""Measured values drawn along a line, on the sites or bonds of a lattice, or over its zone."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from vmc.reports.plots import numbers, panels
from vmc.support.tables import Table

# For each observable: its label, the key of its wave vectors, and their letter.
IN_THE_ZONE = {
    "structure_factor": ("S(q)", "wave_vectors", "q"),
    "structure_factor_z": ("Sᶻᶻ(q)", "wave_vectors", "q"),
    "charge_structure_factor": ("N(q)", "wave_vectors", "q"),
    "momentum_distribution": ("n(k)", "momenta", "k"),
}


def is_chain(measured: Table) -> bool:
    return not measured.get("positions") or len(measured["positions"][0]) == 1


def along_line(axes: Any, x: np.ndarray, entry: Table, xlabel: str, ylabel: str) -> None:
    order = np.argsort(x)
    value, error = (numbers(entry[key])[order] for key in ("value", "error"))
    axes.errorbar(x[order], value, error, fmt="o-", ms=4, lw=1, label="measured")
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if entry.get("exact"):
        axes.plot(x, entry["exact"], "o", mfc="none", ms=9, color="black", mew=0.7, label="exact")
        axes.legend(frameon=False)


def _flat(measured: Table, axes: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sites in the plane, a third axis slanted; the bonds; and which do not wrap around an edge."""
    positions = numbers(measured["positions"])
    bonds = np.array(measured["bonds"], int).reshape(-1, 2)
    lengths = np.linalg.norm(positions[bonds[:, 0]] - positions[bonds[:, 1]], axis=1)
    plane = positions[:, :2] + positions[:, 2:].sum(axis=1, keepdims=True) * [0.4, 0.25]
    axes.set(aspect="equal")
    axes.margins(0.1)
    axes.axis("off")
    return plane, bonds, lengths < 1.01 * lengths.min(initial=np.inf)


def on_sites(
    axes: Any, measured: Table, values: np.ndarray, label: str, has_origin: bool = True
) -> None:
    """has_origin: whether they are correlations with site 0, which is then black."""
    plane, bonds, inner = _flat(measured, axes)
    lines = list(plane[bonds[inner]])
    axes.add_collection(LineCollection(lines, colors="0.8", linewidths=1, zorder=0))
    size = min(7000 / len(plane), 400)
    shown = {"cmap": "RdBu_r", "norm": CenteredNorm(), "edgecolors": "0.5", "linewidths": 0.5}
    first = int(has_origin)
    dots = axes.scatter(*plane[first:].T, size, values[first:], clip_on=False, **shown)
    axes.scatter(*plane[:first].T, size, "black", clip_on=False)
    axes.figure.colorbar(dots, ax=axes, label=label, shrink=0.8)


def on_bonds(axes: Any, measured: Table, values: np.ndarray, label: str) -> None:
    plane, bonds, inner = _flat(measured, axes)
    inner[0] = False
    width = min(30 / len(plane) ** 0.5, 6)
    lines = LineCollection(list(plane[bonds[inner]]), array=values[inner], linewidths=width)
    lines.set(cmap="coolwarm", norm=CenteredNorm())
    axes.add_collection(lines)
    axes.plot(*plane[bonds[0]].T, color="black", lw=width)
    axes.figure.colorbar(lines, ax=axes, label=label, shrink=0.8)


def zone_figure(measured: Table, names: list[str]) -> Figure:
    """A panel for each of these observables, against its wave vectors."""
    figure, panel_axes = panels(len(names))
    for name, axes in zip(names, panel_axes, strict=True):
        label, key, letter = IN_THE_ZONE[name]
        vectors, entry = numbers(measured[key]) / np.pi, measured["observables"][name]
        if is_chain(measured):
            along_line(axes, vectors[:, 0], entry, f"{letter} / π", label)
        else:
            periods = numbers(measured["zone_periods"]) / np.pi
            _over_zone(axes, vectors, periods, numbers(entry["value"]), label)
            axes.set(xlabel=f"{letter}x / π", ylabel=f"{letter}y / π")
    return figure


def _over_zone(
    axes: Any, vectors: np.ndarray, periods: np.ndarray, values: np.ndarray, label: str
) -> None:
    """A wave vector on the zone's edge is drawn on every edge. Each pixel takes the nearest."""
    shifts = np.array([*product((-1, 0, 1), repeat=len(periods))]) @ periods
    images = vectors[:, None] + shifts
    lengths = np.linalg.norm(images, axis=-1)
    rows, columns = np.nonzero(lengths < lengths.min(axis=1, keepdims=True) + 1e-6)
    order = np.argsort(-values[rows])
    points, values = images[rows, columns, :2][order], values[rows][order]
    points, first = np.unique(points.round(9), axis=0, return_index=True)
    gaps = np.linalg.norm(points[:, None] - points, axis=-1)
    reach = np.where(gaps > 0, gaps, gaps.max() or 1).min(axis=1).max() / 2
    x = np.linspace(-1, 1, 200) * (abs(points).max() + reach)
    pixels = np.stack(np.meshgrid(x, x), axis=-1)
    # The zone lies within the plane halfway to each of its neighbours, here with a margin.
    normals = shifts[shifts.any(axis=1) & ~shifts[:, 2:].any(axis=1), :2]
    sizes = np.linalg.norm(normals, axis=1)
    inside = (pixels @ normals.T / sizes <= sizes / 2 + reach).all(axis=-1)
    image = np.where(inside, values[first][KDTree(points).query(pixels)[1]], np.nan)
    mesh = axes.imshow(image, origin="lower", extent=[x[0], x[-1]] * 2, cmap="magma", vmin=0)
    axes.figure.colorbar(mesh, ax=axes, label=label, shrink=0.8)
