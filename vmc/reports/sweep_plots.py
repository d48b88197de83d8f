"""The figures of a sweep: each number against the swept key."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vmc.reports.plots import Plot, logarithmic, numbers, panels
from vmc.storage.best_energy import VARIATIONAL
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import PURE, Source, best_source
from vmc.sweeps.finite_size import SizeFit
from vmc.sweeps.plan import is_method_key
from vmc.sweeps.records import OWN_COLUMN, estimates_in, names_in
from vmc.symmetry.sector_survey import SECTOR_KEYS

MOST_LABELS = 8
LONGEST_LABEL = 40
PER_SITE = "energy per site"


def drawn_sources(runs: list[Table], keys: list[str]) -> dict[str, Source]:
    """What a sweep over these keys draws, by name: the best estimates, and then the others."""
    # Trainings are compared by their own states, as an exact projection is the same for all.
    compares_trainings = all(map(is_method_key, keys))
    sources, others = {}, {}
    for name in names_in(runs):
        best, trained = best_source(runs, name), Source(name, VARIATIONAL)
        label = PER_SITE if name == "energy" and any(row.get("n_sites") for row in runs) else name
        is_improved = best.column != name and best.method != VARIATIONAL
        sources[label] = trained if is_improved and compares_trainings else best
        if is_improved and not compares_trainings:
            others[f"{VARIATIONAL} {label}"] = trained
    once: dict[Source, str] = {}  # NAME_pure is left out where NAME already draws it.
    for name, source in (sources | others).items():
        once.setdefault(source, name)
    return {name: source for source, name in once.items()}


def scalars(row: Table, measured: Table | None, sources: dict[str, Source]) -> Table:
    """(value, error, exact) by name, for a finished run or a mean over some."""
    entries, estimates = measured["observables"] if measured else {}, estimates_in(row)
    found = {}
    for name, (column, _) in sources.items():
        if column not in estimates:
            continue
        value, error = estimates[column]
        if not name.endswith(PER_SITE):
            found[name] = value, error, entries.get(column.removesuffix(PURE), {}).get("exact")
        elif sites := row.get("n_sites"):
            exact = row.get("exact_energy")
            found[name] = value / sites, error / sites, exact and exact / sites
    if PER_SITE not in found:
        return found
    return {PER_SITE: found[PER_SITE], "V-score": (row.get("v_score"), 0, None)} | found


def size_plot(fits: list[SizeFit]) -> Plot:
    """Each curve against its leading power of 1/L, with its limit at zero."""
    figure, (axes,) = panels(1)
    name, power = fits[0].name[:LONGEST_LABEL], fits[0].powers[0]
    methods = list(dict.fromkeys(fit.method for fit in fits if fit.method))
    for number, fit in enumerate(fits):
        inverse, colour = 1 / np.array(fit.lengths), f"C{number}"
        smooth = np.linspace(0, inverse.max(), 100)
        curve = fit.limit + smooth[:, None] ** np.array(fit.powers) @ fit.coefficients
        label = fit.label[: 2 * LONGEST_LABEL] + (f" ({fit.method})" if methods[1:] else "")
        axes.errorbar(inverse**power, fit.values, fit.errors, fmt="o", ms=4, c=colour, label=label)
        axes.plot(smooth**power, curve, lw=1, c=colour)
        axes.errorbar(0, fit.limit, fit.error, fmt="s", ms=4, c=colour, mfc="white", capsize=3)
    axes.set(xlabel="1/L" if power == 1 else f"1/L^{power:g}", ylabel=name)
    axes.set_title(" or ".join(methods), fontsize="small")
    if 1 < len(fits) <= MOST_LABELS:
        axes.legend(frameon=False, fontsize="small")
    return Plot(f"finite_size_{name}", f"{name} against the size", figure)


def sweep_plots(
    points: list[Table], found: list[Table], sources: Mapping[str, Source], is_search: bool
) -> Iterator[Plot]:
    """Curves run along the numeric key with most values. A search is drawn against every key."""
    methods = {name: method for name, (_, method) in sources.items() if method}
    keys = list(dict.fromkeys(key for point in points for key in point))

    def rank(key: str) -> tuple[bool, bool, int]:
        values = [point.get(key) for point in points]
        distinct = len(set(map(_text, values)))
        return distinct > 1 and key.casefold() != "seed", all(map(_is_number, values)), distinct

    names = drawn_names(found)
    for number, key in enumerate(keys if is_search else [max(keys, key=rank)], 1):
        others = [] if is_search else [other for other in keys if other != key]
        first = names[:2] if "V-score" in names else []
        for group in filter(None, [first] + [[name] for name in names[len(first) :]]):
            figure, axes = panels(len(group))
            for name, own in zip(group, axes, strict=True):
                entries = numbers([each.get(name, (None,) * 3) for each in found])
                _curves(own, points, entries, key, others, joined=not is_search)
                own.set(xlabel=key[:LONGEST_LABEL], ylabel=name[:LONGEST_LABEL])
                own.set_title(methods.get(name, ""), fontsize="small")
                if name == "V-score" and (entries[:, 0] > 0).any():
                    logarithmic(own.yaxis)
            stem = "energy" if group == first else group[0]
            caption = f"{' and '.join(group)} against {key}"
            caption += f", {methods[group[0]]}" if group[0] in methods else ""
            yield Plot(stem + (f"_{number}" if is_search else ""), caption, figure)


def drawn_names(found: list[Table]) -> list[str]:
    """Of the numbers that are worth a plot. A sector is only if it changes."""
    names = list(dict.fromkeys(name for own in found for name in own))
    names = [name for name in names if not all(_repeats_a_mean(name, own) for own in found)]
    return [
        x for x in names if x not in SECTOR_KEYS or len({own[x] for own in found if x in own}) > 1
    ]


def _repeats_a_mean(name: str, found: Table) -> bool:
    """Whether it is the state's own value, and says nothing beside the mean over symmetries."""
    if not name.endswith(OWN_COLUMN):
        return False
    own, mean = found.get(name), found.get(name.removesuffix(OWN_COLUMN))
    if not (own and mean):
        return not own
    return abs(own[0] - mean[0]) <= 3 * np.hypot(own[1], mean[1]) + 1e-9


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
