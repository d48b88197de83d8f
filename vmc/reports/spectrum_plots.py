"""The figures of a ground state's spectrum: its broadened map, and its gaps."""

from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm

from vmc.reports.plots import Plot, numbers, panels
from vmc.reports.sweep_plots import LONGEST_LABEL
from vmc.storage.spectra import broadened, frequency_grid
from vmc.support.tables import Table

# The colours follow the root of the weight, or else a Bragg peak's neighbours would hide the rest.
COLOUR_POWER = 0.5


def spectrum_plot(stem: str, spectrum: Table) -> Plot:
    """Along the path through the zone, or else site by site."""
    if path := spectrum["path"]:
        points, places = map(list, zip(*path["points"], strict=True))
    else:
        points, places = list(range(len(spectrum["poles"]))), spectrum["sites"]
    every = [(numbers(own["omega"]), numbers(own["weight"])) for own in spectrum["poles"]]
    width, fermi_level = spectrum["broadening"], spectrum["fermi_level"]
    frequencies, _ = frequency_grid(every, width, width)
    shown = [every[point] for point in points]
    values = np.transpose([broadened(x, weight, frequencies, width) for x, weight in shown])

    figure, (whole, gaps) = panels(2)
    name = spectrum["operator"][:LONGEST_LABEL]
    norm = PowerNorm(COLOUR_POWER, 0, values.max() or 1)
    image = whole.pcolormesh(_edges(places), _edges(frequencies), values, norm=norm, cmap="magma")
    image.set_rasterized(True)
    figure.colorbar(image, label=f"spectrum of {name}, on a nonlinear scale")
    whole.set(ylabel="ω")
    if fermi_level is not None:
        whole.axhline(fermi_level, c="white", ls="--", lw=0.7)
    gap, error = (numbers(spectrum["gap"][part])[points] for part in ("value", "error"))
    gaps.errorbar(places, gap, error, fmt="o-", ms=4, lw=1)
    gaps.set(ylabel="lowest pole" if fermi_level is None else "distance from the Fermi level")
    gaps.set_ylim(bottom=np.nanmin([0, *(gap - error)]))
    for axes in (whole, gaps):
        _label_places(axes, path)
    caption = f"The spectrum of {name}, with each pole broadened by {width:g}, and its gaps"
    return Plot(stem, caption + (". Dashed: the Fermi level" * (fermi_level is not None)), figure)


def _edges(centres: Any) -> np.ndarray:
    """Halfway between them."""
    centres = numbers(centres)
    first, last = np.diff(centres)[[0, -1]] if len(centres) > 1 else (1, 1)
    padded = np.array([centres[0] - first, *centres, centres[-1] + last])
    return (padded[1:] + padded[:-1]) / 2


def _label_places(axes: Any, path: Table | None) -> None:
    if path:
        labels, places = zip(*path["corners"], strict=True)
        axes.set_xticks(places, labels)
    axes.set(xlabel="wave vector" if path else "site")
