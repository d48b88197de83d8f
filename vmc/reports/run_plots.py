"""The figures of one run."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm
from scipy.spatial import KDTree

from vmc.reports.plots import Plot, logarithmic, numbers, panels
from vmc.reports.references import Reference
from vmc.support.tables import Table

MOST_POINTS = 400


def training_plots(log: list[Table], result: Table, reference: Reference | None) -> Iterator[Plot]:
    if not log:
        return
    size = -(-len(log) // MOST_POINTS)
    averaged = f" Each point is a mean over {size} steps." if size > 1 else ""

    def series(key: str) -> np.ndarray:
        values = numbers([row[key] for row in log])
        return values[len(values) % size :].reshape(-1, size).mean(axis=1)

    steps, energies = series("step"), series("energy")
    figure, axes = panels(2 if reference else 1)
    axes[0].plot(steps, energies, lw=1, label="training")
    axes[0].set(xlabel="step", ylabel="energy")
    if result:
        final = result["steps"], result["energy"], result["error"] or 0
        axes[0].errorbar(*final, fmt="o", color="C1", label="final measurement")
    if reference:
        axes[0].axhline(reference.energy, color="black", ls="--", lw=1, label=reference.label)
        scale = result.get("excess_scale") or abs(reference.energy) or 1
        _on_log_scale(axes[1], steps, abs(energies - reference.energy) / scale)
        axes[1].set(ylabel="relative distance from the dashed line")
    axes[0].legend(frameon=False)
    yield Plot("convergence", f"The energy in training.{averaged}", figure)

    acceptance, correlations = series("acceptance"), result.get("autocorrelation")
    has_chains = bool(np.isfinite(acceptance).any())
    figure, axes = panels(1 + has_chains + bool(correlations))
    _on_log_scale(axes[0], steps, series("variance"))
    axes[0].set(ylabel="variance of H")
    if has_chains:
        axes[1].plot(steps, acceptance, lw=1)
        axes[1].set(xlabel="step", ylabel="acceptance", ylim=(0, 1))
    if correlations:
        axes[-1].plot(correlations, "o-", ms=3, lw=1)
        axes[-1].axhline(0, color="black", lw=0.5)
        axes[-1].set(xlabel="lag in sweeps", ylabel="autocorrelation of the energy")
        axes[-1].xaxis.get_major_locator().set_params(integer=True)
    later = "" if result else " The autocorrelation comes with the final measurement."
    yield Plot("sampling", f"The variance vanishes in an eigenstate.{later}", figure)


def _on_log_scale(axes: Any, steps: np.ndarray, values: np.ndarray) -> None:
    axes.plot(steps, values, lw=1)
    axes.set(xlabel="step")
    if (values > 0).any():
        logarithmic(axes.yaxis)


def measured_plots(measured: Table) -> Iterator[Plot]:
    found = measured["observables"]
    if "ss" not in found:
        return
    n_sites = len(found["ss"]["value"])
    is_chain = not measured["positions"] or len(measured["positions"][0]) == 1
    names = {"ss": "⟨S₀·Sⱼ⟩", "szsz": "⟨Sᶻ₀Sᶻⱼ⟩"}
    with_dimers = "dimer" in found and not is_chain
    figure, axes = panels(2 + with_dimers)
    for (name, label), own in zip(names.items(), axes, strict=False):
        first_row = {
            key: found[name][key] and found[name][key][0] for key in ("value", "error", "exact")
        }
        if is_chain:
            _along_line(own, np.arange(n_sites), first_row)
            own.set(xlabel="site j", ylabel=label)
        else:
            _on_sites(own, measured, numbers(first_row["value"]), label)
    if with_dimers:
        _on_bonds(axes[2], measured, numbers(found["dimer"]["value"]))
    caption = "Correlations with site 0" + ("" if is_chain else " and with bond 0, both in black.")
    yield Plot("correlations", caption.removesuffix(".") + ".", figure)

    if "structure_factor" in found:
        vectors, (figure, axes) = numbers(measured["wave_vectors"]) / np.pi, panels(2)
        names = {"structure_factor": "S(q)", "structure_factor_z": "Sᶻᶻ(q)"}
        for (name, label), own in zip(names.items(), axes, strict=True):
            if is_chain:
                _along_line(own, vectors[:, 0], found[name])
                own.set(xlabel="q / π", ylabel=label)
            else:
                periods = numbers(measured["zone_periods"]) / np.pi
                _over_zone(own, vectors, periods, numbers(found[name]["value"]), label)
        deep = " The largest value over the third axis is shown." if vectors.shape[1] > 2 else ""
        yield Plot("structure_factor", f"At the wave vectors that fit the cluster.{deep}", figure)


def _along_line(axes: Any, x: np.ndarray, entry: Table) -> None:
    order = np.argsort(x)
    value, error = (numbers(entry[key])[order] for key in ("value", "error"))
    axes.errorbar(x[order], value, error, fmt="o-", ms=4, lw=1, label="measured")
    if entry["exact"]:
        axes.plot(x, entry["exact"], "o", mfc="none", ms=9, color="black", mew=0.7, label="exact")
        axes.legend(frameon=False)


def _flat(measured: Table, axes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Sites in the plane, a third axis slanted, and which bonds do not wrap around an edge."""
    positions, bonds = (
        numbers(measured["positions"]),
        np.array(measured["bonds"], int).reshape(-1, 2),
    )
    lengths = np.linalg.norm(positions[bonds[:, 0]] - positions[bonds[:, 1]], axis=1)
    plane = positions[:, :2] + positions[:, 2:].sum(axis=1, keepdims=True) * [0.4, 0.25]
    axes.set(aspect="equal")
    axes.margins(0.1)
    axes.axis("off")
    return plane, lengths < 1.01 * lengths.min(initial=np.inf)


def _on_sites(axes: Any, measured: Table, values: np.ndarray, label: str) -> None:
    plane, inner = _flat(measured, axes)
    bonds = np.array(measured["bonds"], int).reshape(-1, 2)[inner]
    axes.add_collection(LineCollection(list(plane[bonds]), colors="0.8", linewidths=1, zorder=0))
    size = min(7000 / len(plane), 400)
    shown = {"cmap": "RdBu_r", "norm": CenteredNorm(), "edgecolors": "0.5", "linewidths": 0.5}
    dots = axes.scatter(*plane[1:].T, size, values[1:], clip_on=False, **shown)
    axes.scatter(*plane[0], size, "black", clip_on=False)
    axes.figure.colorbar(dots, ax=axes, label=label, shrink=0.8)


def _on_bonds(axes: Any, measured: Table, values: np.ndarray) -> None:
    (plane, inner), bonds = _flat(measured, axes), np.array(measured["bonds"])
    inner[0] = False
    width = min(30 / len(plane) ** 0.5, 6)
    lines = LineCollection(list(plane[bonds[inner]]), array=values[inner], linewidths=width)
    lines.set(cmap="coolwarm", norm=CenteredNorm())
    axes.add_collection(lines)
    axes.plot(*plane[bonds[0]].T, color="black", lw=width)
    axes.figure.colorbar(lines, ax=axes, label="⟨B₀ B⟩ − ⟨B₀⟩⟨B⟩", shrink=0.8)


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
    axes.set(xlabel="qx / π", ylabel="qy / π")
    axes.figure.colorbar(mesh, ax=axes, label=label, shrink=0.8)
