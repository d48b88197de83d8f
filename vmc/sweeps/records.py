"""A sweep's folder: its list of runs, how each stands, and results.csv."""

import csv
import io
import json
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from vmc.config_file import Table, read_config
from vmc.errors import InputError
from vmc.folder import FORMAT_VERSION, RunFolder, check_format, is_locked, write_atomically

CONFIG, POINTS, RESULTS, RUNS = "sweep.toml", "points.toml", "results.csv", "runs"
FAILURE, PRUNED = "failure.txt", "pruned"
FIGURES = ["energy", "error", "variance", "v_score", "exact_energy", "n_sites"]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Standing(NamedTuple):
    """state: finished, running, stopped, waiting, failed or pruned. note: why, or warnings."""

    state: str
    steps: int
    result: Table
    note: str


def standing(path: Path) -> Standing:
    folder = RunFolder(path)
    failure = [(path / FAILURE).read_text("utf-8")] if (path / FAILURE).exists() else []
    try:
        result = folder.result()
    except InputError as error:
        result, failure = None, [str(error)]
    if result:
        return Standing("finished", result["steps"], result, " ".join(failure + result["warnings"]))
    if failure:
        return Standing("failed", folder.steps_logged(), {}, failure[0])
    if (path / PRUNED).exists():
        state = "pruned"
    else:
        state = "running" if is_locked(path) else "stopped" if folder.holds_run else "waiting"
    return Standing(state, folder.steps_logged(), {}, "")


def mark_failed(path: Path, reason: str) -> None:
    write_atomically(path / FAILURE, reason.encode(errors="replace"))


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def holds_sweep(self) -> bool:
        return (self.path / POINTS).is_file()

    def run(self, name: str) -> Path:
        return self.path / RUNS / name

    def config(self) -> Table:
        return read_config(self.path / CONFIG)

    def points(self) -> dict[str, Table]:
        stored = tomllib.loads((self.path / POINTS).read_text("utf-8"))
        check_format(stored["format"], self.path)
        return stored["points"]

    def save(self, config: Table, points: dict[str, Table]) -> None:
        listing = {"format": FORMAT_VERSION, "points": points}
        write_atomically(self.path / POINTS, tomli_w.dumps(listing).encode())
        write_atomically(self.path / CONFIG, tomli_w.dumps(config).encode())

    def rows(self) -> list[Table]:
        """For each run: the swept keys, its figures, and how it stands."""
        points, rows = self.points(), []
        blank = {key: None for point in points.values() for key in point}
        for name, point in points.items():
            state, steps, result, note = standing(self.run(name))
            rest = {"steps": steps, "status": state, "note": note, "folder": f"{RUNS}/{name}"}
            rows.append(blank | point | {key: result.get(key) for key in FIGURES} | rest)
        return rows

    def write_results(self, rows: list[Table]) -> None:
        text = io.StringIO()
        lines = [*rows[:1], *(row.values() for row in rows)]
        csv.writer(text).writerows(map(_cell, line) for line in lines)
        # Without the byte order mark, Excel does not read the file as UTF-8.
        write_atomically(self.path / RESULTS, text.getvalue().encode("utf-8-sig"))


def runs_in(path: Path) -> list[Path]:
    """The finished runs of a sweep, or the one run that a folder holds."""
    sweep = SweepFolder(path)
    if not sweep.holds_sweep:
        return [RunFolder(path).required().path]
    return [run for run in map(sweep.run, sweep.points()) if standing(run).state == "finished"]


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    is_formula = isinstance(value, str) and any(
        text.startswith(FORMULA_STARTS) for text in (value, value.lstrip())
    )
    return "'" + value if is_formula else value
