"""A sweep's numbers: its table, its best run, and averages over disorder."""

import dataclasses
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vmc.storage.best_energy import VARIATIONAL
from vmc.storage.folder import RunFolder
from vmc.support.errors import InputError
from vmc.support.formatting import with_error
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import (
    BEST_METHOD,
    best_source,
    energy_method,
    unused_projection_warnings,
)
from vmc.sweeps.finalists import first_score, fresh_score
from vmc.sweeps.records import SweepFolder, estimates_in

AVERAGES = "averages.csv"
DISORDER_KEYS = ("disorder.seed", "disorder_seed")
VERDICTS = ["converged", "approximate", "unconverged"]
MOST_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class SweepResults:
    """rows: a dict for each run, as in results.csv. keys: those that are swept."""

    path: Path
    keys: list[str]
    rows: list[Table]

    def __repr__(self) -> str:
        return f"SweepResults({len(self.rows)} runs over {', '.join(self.keys)}, in {self.path})"

    @property
    def finished(self) -> list[Table]:
        return [row for row in self.rows if row["status"] == "finished"]

    @property
    def best(self) -> Table:
        """The row of the lowest variational energy plus two error bars.

        `path / row["folder"]` is its run.
        """
        groups = self._by_problem()
        if len(groups) != 1:
            raise InputError(
                f"The finished runs of {self.path} solve {len(groups)} different Hamiltonians, so "
                "none is the best. Choose among the rows."
            )
        return self._lowest(groups[0])

    def _by_problem(self) -> list[list[Table]]:
        """The runs whose energies can be compared: those of one Hamiltonian, in any sector."""
        groups = defaultdict(list)
        for row in self.finished:
            if (run := RunFolder(self.path / row["folder"])).holds_run and not run.holds_evolution:
                config = run.config()
                config["hamiltonian"].pop("total_sz", None)
                problem = [config.get(name) for name in ("lattice", "hamiltonian", "excited")]
                if ":" in config["hamiltonian"]["model"]:  # Its name does not say what it computes.
                    constants = [round(x, 5) for x in run.info().get("constants") or []]
                    problem += [run.info()["fingerprint"], constants]
                groups[json.dumps(problem, sort_keys=True)].append(row)
        return list(groups.values())

    def _lowest(self, rows: list[Table]) -> Table:
        """A search's finalists count by their fresh measurement."""
        fresh = [(fresh_score(self.path / row["folder"], "energy"), row) for row in rows]
        scored = [(score, row) for score, row in fresh if score]
        scored = scored or [(first_score(row, "energy"), row) for row in rows]
        return min(scored, key=lambda pair: pair[0].upper)[1]

    @property
    def disorder_key(self) -> str | None:
        return next((key for key in self.keys if key.casefold().endswith(DISORDER_KEYS)), None)

    @property
    def averages(self) -> list[Table]:
        """A row for each value of the other keys, with the means over the disorder's seed."""
        others = [key for key in self.keys if key != self.disorder_key]
        groups = defaultdict(list)
        for row in self.rows if self.disorder_key else []:
            groups[json.dumps([row[key] for key in others])].append(row)
        means = (
            {key: rows[0][key] for key in others} | _averaged(rows) for rows in groups.values()
        )
        return [row for row in means if row["realisations"]]

    def summary(self) -> Iterator[str]:
        """The lines that follow the table: the averages, or else each best run."""
        column, method = best_source(self.finished, "energy")
        is_improved = method not in (None, VARIATIONAL)
        for row in self.averages:
            point = "".join(f"{key} = {row[key]}: " for key in self.keys if key in row)
            value, error = estimates_in(row).get(column, (0, 0))
            mean = f"E {with_error(value, error)}" if error else "means"
            mean += f" ({method})" if error and is_improved else ""
            missing = f", and {row['missing']} are missing" if row["missing"] else ""
            yield f"{point}{mean} over {row['realisations']} realisations{missing}"
        if not SweepFolder(self.path).plan().search:
            for rows in [each for each in self._by_problem() if len(each) > 1][:MOST_SHOWN]:
                best = self._lowest(rows)
                energy = with_error(best["energy"], best["error"] or 0)
                energy += f" ({VARIATIONAL})" if is_improved else ""
                yield f"best of {len(rows)} runs: {best['folder']}, with E {energy}"
        yield from unused_projection_warnings(self.finished, "energy")

    def save(self) -> None:
        folder = SweepFolder(self.path)
        folder.write_table(self.rows)
        if averages := self.averages:
            folder.write_table(averages, AVERAGES)


def _averaged(rows: list[Table]) -> Table:
    """The scatter between realisations holds their sampling noise too, which is its floor."""
    done = [row for row in rows if row["status"] == "finished"]
    mean: Table = {"realisations": len(done), "missing": len(rows) - len(done)}
    each = list(map(estimates_in, done))
    for name in each[0] if each else []:
        if all(name in own for own in each):
            values, errors = zip(*(own[name] for own in each), strict=True)
            noise = math.hypot(*errors) / len(done)
            scatter = statistics.stdev(values) / len(done) ** 0.5 if len(done) > 1 else None
            error = None if scatter is None else max(scatter, noise)
            error_name = "error" if name == "energy" else f"{name}_error"
            mean |= {name: statistics.fmean(values), error_name: error}
    for name in ("n_sites", "v_score", "exact_energy", "excess"):
        if done and all(row[name] is not None for row in done):
            mean[name] = statistics.mean(row[name] for row in done)
    if method := energy_method(done):
        mean[BEST_METHOD] = method
    verdicts = [row["verdict"] for row in done if row["verdict"]]
    return mean | {"verdict": max(verdicts, key=VERDICTS.index, default=None)}


def load_sweep(folder: str | os.PathLike[str]) -> SweepResults:
    """The table of a sweep, as far as its runs have come.

    It has the `rows`, which `pandas.DataFrame` takes, the disorder `averages`, the row that is
    `best`, and its `path`. A row's `energy` is the variational one. Its `best_energy` is by the
    best method that all finished runs have, which `best_method` names.
    """
    if not (sweep := SweepFolder(Path(folder))).holds_sweep:
        raise InputError(f"{folder} holds no sweep. Name the folder that the sweep got as its out.")
    keys = dict.fromkeys(key for point in sweep.points().values() for key in point)
    return SweepResults(sweep.path, list(keys), sweep.rows())
