"""The tables that `vmc status` and `vmc measure` print of a sweep."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from vmc.storage.best_energy import VARIATIONAL
from vmc.storage.folder import RunFolder
from vmc.support.errors import RunError
from vmc.support.formatting import trust_text, with_error
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import (
    BEST_ENERGY,
    energy_columns,
    energy_method,
    is_of_evolution,
    with_best_energies,
)
from vmc.sweeps.finalists import ranking
from vmc.sweeps.records import FIGURES, VERDICT, SweepFolder, estimates_in, standing
from vmc.sweeps.results import SweepResults, load_sweep

MOST_COLUMNS = 5


def show_status(path: Path) -> None:
    """Print how a run stands, or a sweep, whose results.csv is brought up to date."""
    if SweepFolder(path).holds_sweep:
        results = load_sweep(path)
        with contextlib.suppress(RunError):  # Someone else's sweep can still be looked at.
            results.save()
        return print_sweep(results)
    state, steps, result, note = standing(RunFolder(path).required().path)
    row = {key: result.get(key) for key in [*FIGURES, *VERDICT, "time", "trusted_until"]}
    row |= {"steps": steps, "status": state, "note": note, "folder": str(path)}
    print_status(with_best_energies([row | energy_columns(result)]))


def print_sweep(results: SweepResults) -> None:
    print_status(results.rows)
    search = SweepFolder(results.path).plan().search
    winners = ranking(SweepFolder(results.path), search.minimize) if search else []
    for line in [*results.summary(), *winners]:
        print(_plain(line))


def status_cells(rows: list[Table]) -> tuple[list[list[str]], list[str]]:
    """A table with its heading, and the notes that its last column points to."""
    keys = list(itertools.takewhile(FIGURES[0].__ne__, rows[0] if rows else []))
    headings = {"energy": "energy"}
    if (method := energy_method(rows)) not in (None, VARIATIONAL):
        headings = {BEST_ENERGY: f"energy ({method})", "energy": f"energy ({VARIATIONAL})"}
    lines: list[list[object]] = [
        [*keys, "status", "steps", *headings.values(), "V-score", "verdict", "note"]
    ]
    notes: list[str] = []
    for row in rows:
        if row["note"]:
            notes.append(_plain(f"[{len(notes) + 1}] {row['folder']}: {row['note']}"))
        found = estimates_in(row)
        energies = [with_error(*found[name]) if name in found else None for name in headings]
        v_score = None if row["v_score"] is None else f"{row['v_score']:.2g}"
        rest = [row["status"], row["steps"], *energies, v_score, _verdict(row)]
        rest.append(row["note"] and f"[{len(notes)}]")
        lines.append([*(row[key] for key in keys), *rest])
    return [list(map(_plain, line)) for line in lines], notes


def _verdict(row: Table) -> str | None:
    return trust_text(row["trusted_until"], row["time"]) if is_of_evolution(row) else row["verdict"]


def print_status(rows: list[Table]) -> None:
    """Print the table and its notes, as `Text`, in which brackets are no markup."""
    if not rows:
        return
    cells, notes = status_cells(rows)
    _print_cells(cells)
    for note in notes:
        Console().print(Text(note), soft_wrap=True)


def print_measured(results: SweepResults, names: Iterable[str]) -> None:
    """Those of these numbers that any run has, but for the ones that vanish in all."""
    rows = results.averages or results.finished
    keys = [key for key in results.keys if rows and key in rows[0]]
    each = list(map(estimates_in, rows))
    shown = [
        name
        for name in dict.fromkeys(names)
        if any(abs(own[name][0]) > 1e-12 for own in each if name in own)
    ]
    for start in range(0, len(shown), MOST_COLUMNS):
        some = shown[start : start + MOST_COLUMNS]
        lines = [
            [*(row[key] for key in keys), *(with_error(*own[x]) if x in own else "" for x in some)]
            for row, own in zip(rows, each, strict=True)
        ]
        print()
        _print_cells([list(map(_plain, line)) for line in [keys + some, *lines]])


def _print_cells(cells: list[list[str]]) -> None:
    headings, *lines = cells
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    for line in lines:
        table.add_row(*map(Text, line))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _plain(value: object) -> str:
    """Without terminal codes."""
    text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else " " for letter in text)
