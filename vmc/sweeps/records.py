"""A sweep's folder: its list of runs, how each stands, and results.csv."""

import contextlib
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import tomli_w

from vmc.config.file import read_config
from vmc.storage.best_energy import EXACT
from vmc.storage.file_shapes import Points, Returned, Versioned, reading
from vmc.storage.folder import (
    FORMAT_VERSION,
    POINTS,
    SWEEP_CONFIG,
    RunFolder,
    check_format,
    read_json,
    write_atomically,
    write_csv,
)
from vmc.storage.stored_names import as_stored
from vmc.support.errors import DamagedFile, InputError
from vmc.support.locks import is_locked
from vmc.support.tables import Table, flattened
from vmc.sweeps.best_estimates import (
    BEST_ENERGY,
    ENDINGS,
    PURE,
    best_source,
    energy_columns,
    energy_method,
    with_best_energies,
)
from vmc.sweeps.plan import BACK, Sweep, read_sweep
from vmc.symmetry.sector_survey import SECTOR_KEYS

CONFIG, RESULTS, RUNS = SWEEP_CONFIG, "results.csv", "runs"
FAILURE, PRUNED, REMEASURED = "failure.txt", "pruned", "remeasured.json"
FIGURES = ["energy", "error", "variance", "v_score", "exact_energy", "n_sites"]
VERDICT = ["verdict", "excess"]
# After the name of a mean over symmetries, for the state's own value.
OWN_COLUMN = "_own"
COLUMNS = [*FIGURES, *VERDICT, "steps", "status", "note", "folder", "way", "other_energy"]
COLUMNS += ["gfmc_energy", "excess_scale"]  # No curves: the first may be of either kind.
# What a Python function returned. Until it has, the file is empty.
RETURNED = "returned.json"


class Standing(NamedTuple):
    """state: finished, running, stopped, waiting, failed or pruned. note: why, or warnings."""

    state: str
    steps: int
    result: Table
    note: str


def standing(path: Path) -> Standing:
    folder = RunFolder(path)
    failure, returned = _text_if_any(path / FAILURE), _text_if_any(path / RETURNED)
    try:
        result = folder.result()
        if result or folder.holds_run:
            folder.any_config()
        if returned == "":
            result = None
        elif returned and result is None:
            return Standing("finished", 0, {}, "")
    except InputError as error:
        result, failure = None, str(error)
    if result:
        notes = result["warnings"] if failure is None else [failure, *result["warnings"]]
        return Standing("finished", result["steps"], result, " ".join(notes))
    if failure is not None:
        reason = failure or "The reason is lost. Run the sweep again."
        return Standing("failed", len(folder.log()), {}, reason)
    if (path / PRUNED).exists():
        state = "pruned"
    else:
        state = "running" if is_locked(path) else "stopped" if folder.holds_run else "waiting"
    return Standing(state, len(folder.log()), {}, "")


def _text_if_any(path: Path) -> str | None:
    """In one look, since a worker may make or delete the file between two."""
    try:
        return path.read_text("utf-8", "replace")
    except (FileNotFoundError, NotADirectoryError):
        return None


def sector_columns(result: Table) -> Table:
    """A result's total Sᶻ or numbers of particles, as single numbers."""
    found = {key: result[key] for key in SECTOR_KEYS if result.get(key) is not None}
    if isinstance(electrons := found.get("electrons"), list):
        found |= {"electrons": sum(electrons), "total_sz": (electrons[0] - electrons[1]) / 2}
    return found


def _single_numbers(observables: Table) -> Table:
    return {
        name: entry
        for name, entry in observables.items()
        if name not in COLUMNS and not isinstance(entry["value"], list)
    }


def measured_numbers(path: Path, step: int | None) -> Table:
    """The entries of the single numbers that were measured on the state at this step."""
    with contextlib.suppress(DamagedFile):  # The report says so, and the run itself is sound.
        measured = RunFolder(path).observables()
        if measured and measured["step"] == step:
            return _single_numbers(measured["observables"])
    return {}


def _estimate(column: str, entry: Table) -> Table:
    return {column: entry["value"], f"{column}_error": entry["error"]}


def _further_numbers(path: Path, result: Table, projection: Table | None) -> Table:
    """A finished run's gap and sector, what was measured or projected, and what was returned."""
    found = {key: result[key] for key in ("gap", "gap_error") if result.get(key) is not None}
    found |= sector_columns(result)
    if "final" in result:
        found |= {key: result[key] for key in ("time", "trusted_until")} | result["final"]
    found |= energy_columns(result)
    for name, entry in measured_numbers(path, result.get("steps")).items():
        found |= _estimate(name, entry)
        if own := entry.get("own"):
            found |= _estimate(name + OWN_COLUMN, own)
    if projection:
        for name, entry in _single_numbers(projection["observables"]).items():
            found |= _estimate(name + ENDINGS[projection["kind"]], entry)
    if (path / RETURNED).exists():
        found |= read_json(path / RETURNED, Returned, "Delete it, and run the sweep again.")
    return found


def estimates_in(row: Table) -> dict[str, tuple[float, float]]:
    """The energy and the further numbers of a row, each with its error, or with 0."""
    columns = list(row)
    further = columns[columns.index("excess") + 1 :] if "status" in row else []
    names = [key for key in row if f"{key}_error" in row or key in further]
    names = [name for name in names if name not in COLUMNS and not name.endswith("_error")]
    errors = {"energy": "error"} | {name: f"{name}_error" for name in names}
    return {
        name: (row[name], row.get(error) or 0)
        for name, error in errors.items()
        if type(row.get(name)) in (int, float)
    }


def names_in(rows: list[Table]) -> list[str]:
    """The numbers that can be drawn or fitted. NAME is one even where only NAME_pure is there."""
    names = []
    for column in dict.fromkeys(column for row in rows for column in estimates_in(row)):
        if best_source(rows, column).method == EXACT:
            names.append(column.removesuffix(PURE))
        if column != BEST_ENERGY or not energy_method(rows):
            names.append(column)
    return list(dict.fromkeys(names))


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

    def plan(self) -> Sweep:
        path = self.path / CONFIG
        try:
            return read_sweep(read_config(path))
        except InputError:
            raise DamagedFile(
                f"{path} is missing or damaged. Copy the config that started the sweep there."
            ) from None

    def points(self) -> dict[str, Table]:
        """The runs by name. A list that is cut short can still be valid, so it is checked."""
        sweep, path = self.plan(), self.path / POINTS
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
        return as_stored(points, self.path)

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
        """For each point: the swept keys, its figures, how it stands, and its further numbers."""
        points = self.points()
        blank = {key: None for point in points.values() for key in point}
        rows = {name: blank | point | self._row(name, blank) for name, point in points.items()}
        kept = [
            _lower_way(row, rows[name + BACK]) if name + BACK in rows else row
            for name, row in rows.items()
            if not name.endswith(BACK)
        ]
        kept = self._with_exact_values(_with_own_values_apart(kept))
        if not any(BEST_ENERGY in row for row in kept):  # A function may have its own.
            kept = with_best_energies(kept)
        blank = {key: None for row in kept for key in row}
        return [blank | row for row in kept]

    def _row(self, name: str, swept: Table) -> Table:
        state, steps, result, note = standing(self.run(name))
        projection = RunFolder(self.run(name)).projection(steps) if result else None
        later = [x for x in projection["warnings"] if x not in note] if projection else []
        note = " ".join([note, *later]).strip()
        row = {key: result.get(key) for key in FIGURES}
        row |= {"steps": steps, "status": state, "note": note, "folder": f"{RUNS}/{name}"}
        row |= {key: result.get(key) for key in VERDICT}
        is_done = state == "finished"
        further = _further_numbers(self.run(name), result, projection) if is_done else {}
        return row | {k: x for k, x in further.items() if row.get(k) is None and k not in swept}

    def _with_exact_values(self, rows: list[Table]) -> list[Table]:
        """Beside the pure estimates of other runs, one that was diagonalised gives its value."""
        projected = (row for row in rows if row.get("gfmc_kind") == "exact")
        pure = {key for row in projected for key in row if key.endswith(PURE)}

        def exact_values(row: Table) -> Table:
            found: Table = {}
            if row["status"] == "finished" and (missing := pure - row.keys()):
                for name, entry in measured_numbers(
                    self.path / row["folder"], row["steps"]
                ).items():
                    if name + PURE in missing and entry["exact"] is not None:
                        found |= _estimate(name + PURE, {"value": entry["exact"], "error": 0.0})
            return found

        return [row | exact_values(row) for row in rows]

    def write_table(self, rows: list[Table], name: str = RESULTS) -> None:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        write_csv(self.path / name, [columns, *([row.get(key) for key in columns] for row in rows)])


def _with_own_values_apart(rows: list[Table]) -> list[Table]:
    """A column that holds means over symmetries gives up the values that are a state's own."""
    means = {
        key.removesuffix(OWN_COLUMN) for row in rows for key in row if key.endswith(OWN_COLUMN)
    }

    def column(key: str, row: Table) -> str:
        name = key.removesuffix("_error")
        is_own = name in means and name + OWN_COLUMN not in row
        return name + OWN_COLUMN + key[len(name) :] if is_own else key

    return [{column(key, row): value for key, value in row.items()} for row in rows]


def _lower_way(there: Table, back: Table) -> Table:
    """Of a point's two runs, the lower. The point is finished only once both are."""
    both: list[Table] = [there | {"way": "forward"}, back | {"way": "back"}]
    if unfinished := [row for row in both if row["status"] != "finished"]:
        return unfinished[0] | {"other_energy": None}
    if there["energy"] is None or back["energy"] is None:
        return both[0] | {
            "other_energy": None,
            "note": "With no energy, the ways were not compared.",
        }
    lower, other = sorted(both, key=lambda row: row["energy"] + 2 * (row["error"] or 0))
    return lower | {"other_energy": other["energy"]}


def runs_in(path: Path) -> list[Path]:
    """The one run that a folder holds, or a sweep's finished ones, with a warning of the rest."""
    sweep = SweepFolder(path)
    if not sweep.holds_sweep:
        return [RunFolder(path).required().path]
    finished = []
    for row in sweep.rows():
        run, state = path / row["folder"], row["status"]
        if state == "finished":
            finished += [run] if RunFolder(run).holds_run else []
        elif state != "pruned":
            warning = f"warning: {run} is left out, as it is {state}. {row['note']}"
            print(warning.strip(), file=sys.stderr)
    return finished
