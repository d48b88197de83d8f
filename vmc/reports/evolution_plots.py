"""The figures of an evolution."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vmc.reports.plots import Plot, logarithmic, panels
from vmc.reports.sweep_plots import LONGEST_LABEL, MOST_LABELS
from vmc.storage.curve import SPECTRUM_PREFIX, Arrays

FIRST = ["double_occupancy", "imbalance", "mx", "my", "mz", "energy"]
PANELS_PER_FIGURE, MOST_CUTS = 6, 6
AXES = dict.fromkeys(["sx", "sy", "sz", "density"], "site") | {"bond_ss": "bond", "dimer": "bond"}


def trusted_time(curve: Arrays) -> float | None:
    times = curve["time"][curve["trusted"]]
    return float(times[-1]) if len(times) else None


def _measured(curve: Arrays, dimensions: int) -> list[str]:
    return [name for name, x in curve.items() if f"{name}_error" in curve and x.ndim == dimensions]


def single_numbers(curve: Arrays) -> list[str]:
    """The real observables that have one value at each time."""
    return [name for name in _measured(curve, 1) if np.isrealobj(curve[name])]


def _shade(axes: Any, curve: Arrays) -> None:
    axes.set(xlabel="time")
    if not curve["trusted"].all():
        span = trusted_time(curve) or 0, curve["time"][-1]
        axes.axvspan(*span, color="C3", alpha=0.12, lw=0, label="not trusted")


def curve_plots(curve: Arrays) -> Iterator[Plot]:
    others = [name for name in _measured(curve, 1) if name not in FIRST]
    groups = [others[k : k + PANELS_PER_FIGURE] for k in range(0, len(others), PANELS_PER_FIGURE)]
    for number, names in enumerate([[name for name in FIRST if name in curve], *groups]):
        figure, axes = panels(len(names))
        for name, own in zip(names, axes, strict=True):
            parts = {"real part": np.real, "imaginary part": np.imag}
            for label, part in (parts if np.iscomplexobj(curve[name]) else {"": np.real}).items():
                points = curve["time"], part(curve[name]), curve[f"{name}_error"]
                own.errorbar(*points, fmt="o-", ms=3, lw=1, label=label)
                if f"{name}_exact" in curve:
                    exact = part(curve[f"{name}_exact"])
                    own.plot(curve["time"], exact, "--", c="black", lw=1, label="exact", zorder=3)
            own.set(ylabel=name[:LONGEST_LABEL])
            _shade(own, curve)
        if axes[0].get_legend_handles_labels()[0]:
            axes[0].legend(frameon=False)
        yield Plot(f"observables_{number}" if number else "evolution", ", ".join(names), figure)
    yield from _maps(curve)


def _maps(curve: Arrays) -> Iterator[Plot]:
    """Each list of numbers against the time, unless its entries are equal within their errors."""
    lists = {name: (curve[name], curve[f"{name}_error"]) for name in _measured(curve, 2)}
    lists.pop("correlation_q", None)
    for name in [name for name in lists if np.iscomplexobj(curve[name])]:
        lists[f"|{name}|"] = abs(curve[name]), lists.pop(name)[1]
    if "correlation" in curve:
        lists["|correlation|"] = abs(curve["correlation"][:, 0]), curve["correlation_error"][:, 0]
    for name, (values, errors) in lists.items():
        if len(values) > 1 and np.ptp(values, axis=1).max() > 10 * errors.max() + 1e-9:
            figure, (axes,) = panels(1)
            image = axes.pcolormesh(
                curve["time"], np.arange(values.shape[1]), values.T, rasterized=True
            )
            figure.colorbar(image, label=name)
            axes.set(
                xlabel="time", ylabel=AXES.get(name, "site" if name == "|correlation|" else "entry")
            )
            if not curve["trusted"].all():
                axes.axvline(trusted_time(curve) or 0, c="C3", ls="--")
            yield Plot(name.strip("|"), f"{name}; any red line is the trusted time", figure)


def trust_plots(curve: Arrays) -> Iterator[Plot]:
    figure, (residual, infidelity, drift) = panels(3)
    time = curve["time"]
    residual.plot(time[1:], curve["residual"][1:], "o-", ms=3, lw=1)
    residual.set(ylabel="residual")
    for name, label in {"infidelity": "estimate", "infidelity_exact": "exact"}.items():
        if name in curve:
            infidelity.plot(time[1:], curve[name][1:], "o-", ms=3, lw=1, label=label)
    infidelity.set(ylabel="infidelity")
    if (curve["infidelity"][1:] > 0).any():
        logarithmic(infidelity.yaxis)
    for name in (name for name in FIRST if f"{name}_drift" in curve):
        errors = np.hypot(curve[f"{name}_error"], curve[f"{name}_error"][0])
        drift.errorbar(time, curve[f"{name}_drift"], errors, fmt="o-", ms=3, lw=1, label=name)
    drift.set(ylabel="drift of what H conserves")
    for axes in (residual, infidelity, drift):
        _shade(axes, curve)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False)
    caption = "The residual is the part of Hψ that the model misses, and the estimate its integral."
    yield Plot("trust", caption, figure)


def spectrum_plots(curve: Arrays) -> Iterator[Plot]:
    found = {
        k.removeprefix(SPECTRUM_PREFIX): x
        for k, x in curve.items()
        if k.startswith(SPECTRUM_PREFIX)
    }
    if not found:
        return
    vectors, omega, value = found["wave_vectors"], found["frequencies"], found["value"]
    order = np.lexsort(vectors.T[::-1])
    figure, (whole, cuts) = panels(2)
    is_line = vectors.shape[1] == 1
    places = vectors[order, 0] / np.pi if is_line else np.arange(len(order))
    figure.colorbar(
        whole.pcolormesh(places, omega, value[order].T, rasterized=True), label="S(q, ω)"
    )
    whole.set(xlabel="q / π" if is_line else "wave vector, by qx and then qy", ylabel="ω")
    # Symmetry makes many of them alike, so each cut has a length of its own.
    distinct = np.unique(np.linalg.norm(vectors, axis=1).round(6), return_index=True)[1]
    for q in distinct[::-1][:: -(-len(distinct) // MOST_CUTS)]:
        label = "q/π = " + ", ".join(f"{x / np.pi + 0:.3g}" for x in vectors[q])
        cuts.plot(omega, value[q], lw=1, label=label)
        cuts.fill_between(omega, *(value[q] + s * found["error"][q] for s in (-1, 1)), alpha=0.3)
        if "exact" in found:
            cuts.plot(omega, found["exact"][q], "--", c="black", lw=0.7)
    cuts.set(xlabel="ω", title="S(q, ω) at some q")
    cuts.legend(frameon=False, fontsize="small")
    width, shift = found["broadening"], found["line_error"]
    caption = f"Each line is broadened by {width:.2g}, and may be misplaced by up to {shift:.2g}."
    yield Plot("spectrum", caption + (" Dashed: exact." if "exact" in found else ""), figure)


def compared_plots(labels: list[str], curves: list[Arrays]) -> Iterator[Plot]:
    """The runs of a sweep, with a figure for each observable."""
    for name in dict.fromkeys(name for curve in curves if curve for name in single_numbers(curve)):
        figure, (axes,) = panels(1)
        for number, (label, curve) in enumerate(zip(labels, curves, strict=True)):
            if name in curve:
                time, value, error = (curve[key] for key in ("time", name, f"{name}_error"))
                kept, style = curve["trusted"], {"c": f"C{number}", "lw": 1}
                axes.plot(time, value, ":", **style)
                axes.errorbar(
                    time[kept], value[kept], error[kept], label=label[: 2 * LONGEST_LABEL], **style
                )
        axes.set(xlabel="time", ylabel=name[:LONGEST_LABEL])
        if len(curves) <= MOST_LABELS:
            axes.legend(frameon=False, fontsize="small")
        yield Plot(name, f"{name} against the time", figure)
