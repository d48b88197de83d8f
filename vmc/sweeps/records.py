"""A sweep's folder: its list of runs, how each stands, and results.csv."""

import contextlib
import csv
import io
import json
import sys
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from vmc.config.file import read_config
from vmc.storage.file_shapes import Points, Versioned, reading
from vmc.storage.folder import FORMAT_VERSION, RunFolder, check_format, is_locked, write_atomically
from vmc.support.errors import DamagedFile, InputError
from vmc.support.tables import Table, flattened
from vmc.sweeps.plan import Sweep, read_sweep

CONFIG, POINTS, RESULTS, RUNS = "sweep.toml", "points.toml", "results.csv", "runs"
FAILURE, PRUNED, REMEASURED = "failure.txt", "pruned", "remeasured.json"
FIGURES = ["energy", "error", "variance", "v_score", "exact_energy", "n_sites"]
VERDICT = ["verdict", "excess"]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Standing(NamedTuple):
    """state: finished, running, stopped, waiting, failed or pruned. note: why, or warnings."""

    state: str
    steps: int
    result: Table
    note: str


def standing(path: Path) -> Standing:
    folder = RunFolder(path)
    failure = [(path / FAILURE).read_text("utf-8", "replace")] if (path / FAILURE).exists() else []
    try:
        result = folder.result()
        if result or folder.holds_run:
            folder.config()
    except InputError as error:
        result, failure = None, [str(error)]
    if result:
        return Standing("finished", result["steps"], result, " ".join(failure + result["warnings"]))
    if failure:
        reason = failure[0] or "The reason is lost. Run the sweep again."
        return Standing("failed", len(folder.log()), {}, reason)
    if (path / PRUNED).exists():
        state = "pruned"
    else:
        state = "running" if is_locked(path) else "stopped" if folder.holds_run else "waiting"
    return Standing(state, len(folder.log()), {}, "")


def mark_failed(path: Path, reason: str) -> None:
    write_atomically(path / FAILURE, reason.encode(errors="replace"))


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def holds_sweep(self) -> bool:
        return (self.path / POINTS).is_file() or (
            (self.path / CONFIG).is_file() and (self.path / RUNS).is_dir()
        )

    def run(self, name: str) -> Path:
        return self.path / RUNS / name

    def config(self) -> Table:
        path = self.path / CONFIG
        try:
            read_sweep(config := read_config(path))
        except InputError:
            raise DamagedFile(
                f"{path} is missing or damaged. Copy the config that started the sweep there."
            ) from None
        return config

    def points(self) -> dict[str, Table]:
        """The runs by name. A list that is cut short can still be valid, so it is checked."""
        sweep, path = read_sweep(self.config()), self.path / POINTS
        cure = "Run the sweep again, which writes it anew."
        with reading(path, cure):
            stored = tomllib.loads(path.read_text("utf-8"))
            check_format(Versioned.model_validate(stored).format, self.path)
            points = Points.model_validate(stored).points
        expected = self.begun_trials(sweep) if sweep.search else sweep.grid()
        if any(not points.get(name) for name in expected) or (
            not sweep.search and tomli_w.dumps(points) != tomli_w.dumps(expected)
        ):
            raise DamagedFile(f"{path} does not list the runs of {self.path / CONFIG}. {cure}")
        return points

    def begun_trials(self, sweep: Sweep) -> dict[str, Table]:
        """The points of a search, as far as its runs' own configs hold them."""
        points = {}
        for path in sorted(self.path.glob(f"{RUNS}/trial_*")):
            with contextlib.suppress(DamagedFile):
                config = flattened(RunFolder(path).config())
                keys = [key for key in sweep.axes if key.casefold() in config]
                points[path.name] = {key: config[key.casefold()] for key in keys}
        return points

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
            figures, verdict = (
                {key: result.get(key) for key in keys} for keys in (FIGURES, VERDICT)
            )
            rows.append(blank | point | figures | rest | verdict)
        return rows

    def write_results(self, rows: list[Table]) -> None:
        text = io.StringIO()
        lines = [*rows[:1], *(row.values() for row in rows)]
        csv.writer(text).writerows(map(_cell, line) for line in lines)
        # Without the byte order mark, Excel does not read the file as UTF-8.
        write_atomically(self.path / RESULTS, text.getvalue().encode("utf-8-sig"))


def runs_in(path: Path) -> list[Path]:
    """The one run that a folder holds, or a sweep's finished ones, with a warning of the rest."""
    sweep = SweepFolder(path)
    if not sweep.holds_sweep:
        return [RunFolder(path).required().path]
    finished = []
    for run in map(sweep.run, sweep.points()):
        state, _, _, note = standing(run)
        if state == "finished":
            finished.append(run)
        elif state != "pruned":
            print(f"warning: {run} is left out, as it is {state}. {note}".strip(), file=sys.stderr)
    return finished


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    is_formula = isinstance(value, str) and any(
        text.startswith(FORMULA_STARTS) for text in (value, value.lstrip())
    )
    return "'" + value if is_formula else value
