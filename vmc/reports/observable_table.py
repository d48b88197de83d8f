"""The table of a run's measured numbers, and what they are means over."""

from typing import Any

from vmc.observables.estimates import INVARIANT
from vmc.support.formatting import with_error
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import EFFECTIVE

# What the observables of a projection are called, by its kind.
PROJECTED = {"exact": "Pure estimate, by exact projection", "fixed_node": f"Of the {EFFECTIVE}"}


def observable_rows(entries: Table) -> list[list[str]]:
    """An entry that is not `averaged` is the state's own, and stands in that column alone."""
    rows = [["Observable", "Mean over symmetries", "The state's own", "Exact", "Samples"]]
    for name, entry in entries.items():
        if isinstance(entry["error"], float):
            mean = _text(entry) if entry.get("averaged") or name in INVARIANT else ""
            own = _text(entry.get("own") or entry)
            rows.append([name, mean, own, _number(entry["exact"]), f"{entry['samples']:,}"])
    return rows


def with_projected(rows: list[list[str]], projection: Table) -> list[list[str]]:
    """The projection's numbers, before those of the trained state if the table has any."""
    entries = projection["observables"]
    projected = {name: _text(x) for name, x in entries.items() if isinstance(x["error"], float)}
    if not projected:
        return rows
    trained = {name: cells for name, *cells in rows[1:]}
    headings = [x if x == "Exact" else f"{x} (variational)" for x in rows[0][1:]] if rows else []
    return [["Observable", PROJECTED[projection["kind"]], *headings]] + [
        [name, projected.get(name, ""), *trained.get(name, [""] * len(headings))]
        for name in projected | trained
    ]


def symmetry_sentences(entries: Table) -> list[str]:
    said = [sentence for entry in entries.values() for sentence in entry.get("symmetry", [])]
    if own := [k for k, x in entries.items() if not x.get("averaged") and k not in INVARIANT]:
        said.append(f"The state's own, with no mean over symmetries: {', '.join(own)}.")
    return list(dict.fromkeys(said))


def _text(entry: Table) -> str:
    value, error = entry["value"], entry["error"]
    if value is None or error is None:
        return ""
    return (
        with_error(value, error) if isinstance(value, float) else f"{_number(value)} ± {error:.2g}"
    )


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"{complex(*value):.6g}"
    return "" if value is None else f"{round(value, 12) + 0.0:.8g}"
