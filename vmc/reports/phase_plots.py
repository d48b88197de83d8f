"""The figures of a phase diagram: crossings and their drift, collapses, m(h), and heat maps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vmc.phases.collapse import Collapse
from vmc.phases.diagram import Finding, PhaseDiagram
from vmc.phases.scan import Family, Scan, grouped, label_of
from vmc.phases.staircases import SYMBOLS, Staircase
from vmc.phases.transitions import Transition
from vmc.reports.plots import Plot, numbers, panels
from vmc.reports.sweep_plots import LONGEST_LABEL, MOST_LABELS
from vmc.support.formatting import with_error
from vmc.support.tables import Table
from vmc.sweeps.sizes import lowest_by

MOST_FINDINGS, MOST_MAPS = 12, 6
POINTS = {"ms": 4, "lw": 1}


def phase_plots(diagram: PhaseDiagram) -> Iterator[Plot]:
    for finding in [each for each in diagram.findings if each.transitions][:MOST_FINDINGS]:
        yield _transition_plot(finding, diagram.along.split(".", 1)[-1][:LONGEST_LABEL])
        if finding.collapse:
            yield _collapse_plot(finding, finding.collapse)
    for number in SYMBOLS:
        if own := [each for each in diagram.staircases if each.number == number]:
            yield _staircase_plot(own)


def _legend(axes: Any) -> None:
    if 0 < len(axes.get_legend_handles_labels()[0]) <= MOST_LABELS:
        axes.legend(frameon=False, fontsize="small")


def _axis_name(finding: Finding) -> str:
    is_of_levels = finding.kind == "level crossing"
    return "difference of the levels" if is_of_levels else finding.family.name.split(" at ")[0]


def _caption(finding: Finding) -> str:
    family = finding.family
    parts = [family.name, label_of(family.point), family.method]
    return ", ".join(filter(None, parts))


def _transition_plot(finding: Finding, key: str) -> Plot:
    figure, (curves, drift) = panels(2)
    for length, *points in finding.family.curves:
        curves.errorbar(*points, fmt="o-", label=f"L = {length:.3g}", **POINTS)
    if finding.kind == "level crossing":
        curves.axhline(0, c="grey", lw=0.5)
    for each in finding.transitions:
        span = each.coupling - each.error, each.coupling + each.error
        curves.axvspan(*span, color="black", alpha=0.15, lw=0)
        _draw_drift(drift, each, key)
    curves.set(xlabel=key, ylabel=_axis_name(finding)[:LONGEST_LABEL])
    drift.set(xlabel=f"1/L^{finding.transitions[0].power:g}", ylabel=f"{key} of the {finding.kind}")
    drift.locator_params(axis="x", nbins=4)
    _legend(curves)
    _legend(drift)
    caption = f"The {finding.kind} of {_caption(finding)}, and its drift with size"
    name = "levels" if finding.kind == "level crossing" else _axis_name(finding)
    return Plot(f"transition_{name}", caption, figure)


def _draw_drift(axes: Any, transition: Transition, key: str) -> None:
    lengths, *points = np.array([(x.length, x.coupling, x.error) for x in transition.sightings]).T
    inverse = lengths**-transition.power
    colour = axes.errorbar(inverse, *points, fmt="o", **POINTS).lines[0].get_color()
    if transition.drift is not None:
        ends = np.array([0, inverse.max()])
        axes.plot(ends, transition.coupling + transition.drift * ends, lw=1, c=colour)
        limit = transition.coupling, transition.error
        label = f"{key} = {with_error(*limit)}"
        axes.errorbar(0, *limit, fmt="s", c=colour, mfc="white", capsize=3, label=label, **POINTS)


def _collapse_plot(finding: Finding, collapse: Collapse) -> Plot:
    key = collapse.along.split(".", 1)[-1][:LONGEST_LABEL]
    drawn: list[tuple[Family, float, str]] = [(finding.family, 0, _axis_name(finding))]
    titles = [f"ν = {with_error(*collapse.nu)}"]
    if finding.order and collapse.two_beta_over_nu:
        name = finding.order.name.split(" at ")[0]
        drawn.append((finding.order, collapse.two_beta_over_nu[0], f"{name} × L^(2β/ν)"))
        titles.append(f"2β/ν = {with_error(*collapse.two_beta_over_nu)}")
    figure, axes = panels(len(drawn))
    for own, (family, power, name), title in zip(axes, drawn, titles, strict=True):
        for length, couplings, values, errors in family.curves:
            scaled = (couplings - collapse.coupling[0]) * length ** (1 / collapse.nu[0])
            points = scaled, values * length**power, errors * length**power
            own.errorbar(*points, fmt="o", label=f"L = {length:.3g}", **POINTS)
        own.set(xlabel=f"({key} − {collapse.coupling[0]:.4g}) L^(1/ν)", ylabel=name[:LONGEST_LABEL])
        own.set_title(title, fontsize="small")
    _legend(axes[0])
    caption = f"The collapse of {_caption(finding)}, fitted within ±{collapse.window:.2g}"
    return Plot(f"collapse_{_axis_name(finding)}", caption, figure)


def _staircase_plot(staircases: list[Staircase]) -> Plot:
    """Each ends a little past its last step, since the next one is unknown."""
    figure, (axes,) = panels(1)
    for each in staircases:
        fields, errors, before, after = np.array(each.steps).T
        margin = 0.1 * (np.ptp(fields) or abs(fields[0]) or 1)
        first = (
            min(fields[0], 0) if each.number == "total_sz" and not before[0] else fields[0] - margin
        )
        edges, heights = [first, *fields, fields[-1] + margin], [before[0], *after, after[-1]]
        label = each.label[: 2 * LONGEST_LABEL]
        (line,) = axes.step(
            edges, np.divide(heights, each.n_sites), where="post", lw=1, label=label
        )
        middles = (before + after) / 2 / each.n_sites
        axes.errorbar(fields, middles, xerr=errors, fmt=".", c=line.get_color(), **POINTS)
    density, field = SYMBOLS[staircases[0].number]
    axes.set(xlabel=field, ylabel=f"{density} = {staircases[0].number} / sites")
    _legend(axes)
    caption = f"{staircases[0].name}, from the energies of the sectors"
    return Plot("magnetization_curve" if density == "m" else "density_curve", caption, figure)


def heat_maps(scan: Scan, found: list[Table], transitions: list[Transition]) -> Iterator[Plot]:
    """Each number over the first two couplings, on the largest size.

    found: for each row of the scan, its numbers by name.
    """
    if len(scan.couplings) < 2:
        return
    across, up = scan.couplings[:2]
    rows: list[Table] = [row | {"numbers": own} for row, own in zip(scan.rows, found, strict=True)]
    others = [key for key in scan.model_keys if key not in (across, up)]
    groups = list(grouped(scan.by_length(rows)[-1][1], others))[:MOST_MAPS]
    for name in dict.fromkeys(name for own in found for name in own):
        maps = [_grid(own, across, up, name) for _, own in groups]
        values = np.concatenate([each[2].ravel() for each in maps])
        if not np.isfinite(values).any() or np.nanmax(values) - np.nanmin(values) < 1e-12:
            continue
        figure, axes = panels(len(groups))
        for own, (point, _), grid in zip(axes, groups, maps, strict=True):
            figure.colorbar(own.pcolormesh(*grid, shading="nearest"), label=name[:LONGEST_LABEL])
            own.set(xlabel=across[:LONGEST_LABEL], ylabel=up[:LONGEST_LABEL])
            own.set_title(label_of(point)[: 2 * LONGEST_LABEL], fontsize="small")
            own.set(xlim=own.get_xlim(), ylim=own.get_ylim())  # No transition widens them.
            for each in (x for x in transitions if point.items() <= x.point.items()):
                own.errorbar(
                    each.coupling, each.point[up], xerr=each.error, fmt="o", c="red", **POINTS
                )
        caption = f"{name} on {max(row['n_sites'] for row in rows):g} sites"
        yield Plot(f"map_{name}", caption + (". Red: transitions" if transitions else ""), figure)


def _grid(rows: list[Table], across: str, up: str, name: str) -> tuple[list, list, np.ndarray]:
    """Of several sectors or trainings, the lowest in energy is drawn."""
    xs, ys = (sorted({row[key] for row in rows}) for key in (across, up))
    cells = lowest_by([row | {"cell": [row[across], row[up]]} for row in rows], "cell")
    values = {tuple(row["cell"]): row["numbers"].get(name, [None])[0] for row in cells}
    return xs, ys, numbers([[values.get((x, y)) for x in xs] for y in ys])
