"""The figures of a sweep: each number against the swept key."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from vmc.reports.plots import Plot, logarithmic, numbers, panels
from vmc.support.tables import Table

MOST_LABELS = 8
LONGEST_LABEL = 40
# The run's own measurement of these is drawn already.
NOT_DRAWN = ("energy", "variance")


def scalars(row: Table, result: Table, measured: Table | None) -> Table:
    """(value, error, exact) by name, for a finished run."""
    sites, exact = row["n_sites"], row["exact_energy"]
    per_site = row["energy"] / sites, (row["error"] or 0) / sites, exact and exact / sites
    found = {"energy per site": per_site, "V-score": (row["v_score"], 0, None)}
    if result.get("gap") is not None:
        found["gap"] = result["gap"], result["gap_error"], None
    for name, entry in (measured or {"observables": {}})["observables"].items():
        if name not in NOT_DRAWN and not isinstance(entry["value"], list):
            found[name] = entry["value"], entry["error"], entry["exact"]
    return found


def sweep_plots(points: list[Table], found: list[Table], is_search: bool) -> Iterator[Plot]:
    """Curves run along the numeric key with most values. A search is drawn against every key."""
    keys = list(dict.fromkeys(key for point in points for key in point))

    def rank(key: str) -> tuple[bool, bool, int]:
        values = [point.get(key) for point in points]
        distinct = len(set(map(_text, values)))
        return distinct > 1 and key.casefold() != "seed", all(map(_is_number, values)), distinct

    names = list(dict.fromkeys(name for own in found for name in own))
    for number, key in enumerate(keys if is_search else [max(keys, key=rank)], 1):
        others = [] if is_search else [other for other in keys if other != key]
        for group in [names[:2]] + [[name] for name in names[2:]]:
            figure, axes = panels(len(group))
            for name, own in zip(group, axes, strict=True):
                entries = numbers([each.get(name, (None,) * 3) for each in found])
                _curves(own, points, entries, key, others, joined=not is_search)
                own.set(xlabel=key[:LONGEST_LABEL], ylabel=name[:LONGEST_LABEL])
                if name == "V-score" and (entries[:, 0] > 0).any():
                    logarithmic(own.yaxis)
            stem = "energy" if group == names[:2] else group[0]
            caption = f"{' and '.join(group)} against {key}"
            yield Plot(stem + (f"_{number}" if is_search else ""), caption, figure)


def _curves(
    axes: Any, points: list[Table], entries: np.ndarray, key: str, others: list[str], joined: bool
) -> None:
    values = [point.get(key) for point in points]
    if all(map(_is_number, values)):
        x = numbers(values)
    else:
        labels = list(dict.fromkeys(map(_text, values)))
        x, joined = numbers([labels.index(_text(value)) for value in values]), False
        axes.set_xticks(range(len(labels)), [label[:LONGEST_LABEL] for label in labels])
    curves = np.array([", ".join(f"{k} = {_text(p.get(k))}" for k in others) for p in points])
    for label in dict.fromkeys(curves):
        rows = np.flatnonzero(curves == label)
        rows = rows[np.argsort(x[rows])]
        value, error, _ = entries[rows].T
        style = {"fmt": "o-" if joined else "o", "ms": 4, "lw": 1}
        axes.errorbar(x[rows], value, error, label=label[: 2 * LONGEST_LABEL], **style)
    if np.isfinite(entries[:, 2]).any():
        axes.plot(x, entries[:, 2], "o", mfc="none", ms=9, color="black", mew=0.5, label="exact")
    if 0 < len(axes.get_legend_handles_labels()[0]) <= MOST_LABELS:
        axes.legend(frameon=False, fontsize="small")
    if x.min() > 0 and x.max() > 50 * x.min():
        logarithmic(axes.xaxis)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
