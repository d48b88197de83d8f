"""The winner of a search: its best trials are measured afresh, and ranked with their errors."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vmc.storage.file_shapes import Remeasured
from vmc.storage.folder import read_json
from vmc.support.errors import DamagedFile
from vmc.support.formatting import with_error
from vmc.support.tables import Table
from vmc.sweeps.records import REMEASURED, RUNS, SweepFolder, standing

FINALISTS = 3
ERROR_BARS = 2


class Score(NamedTuple):
    value: float
    error: float

    @property
    def upper(self) -> float:
        """What a trial is ranked by. A noisy one cannot win by luck."""
        return self.value + ERROR_BARS * self.error


def first_score(result: Table, goal: str) -> Score:
    """By the run's own result, which has no error for the V-score."""
    return Score(result[goal], (result["error"] or 0) if goal == "energy" else 0)


def fresh_score(path: Path, goal: str) -> Score | None:
    """None if the trial has still to be measured afresh in its present state."""
    try:
        stored = read_json(path / REMEASURED, Remeasured, "")
    except DamagedFile:
        return None
    is_current = stored["steps"] == standing(path).steps
    return Score(*stored[goal]) if is_current and stored[goal] else None


def finalists(folder: SweepFolder, goal: str) -> list[str]:
    results = {name: standing(folder.run(name)).result for name in folder.points()}
    scored = [name for name, result in results.items() if result.get(goal) is not None]
    return sorted(scored, key=lambda name: first_score(results[name], goal).upper)[:FINALISTS]


def ranking(folder: SweepFolder, goal: str) -> Iterator[str]:
    """The lines that name the winner, and those that it cannot be told from."""
    scores = {name: fresh_score(folder.run(name), goal) for name in finalists(folder, goal)}
    ranked = sorted((score.upper, name, score) for name, score in scores.items() if score)
    for place, (_, name, score) in enumerate(ranked):
        best, line = ranked[0][2], f"{RUNS}/{name}, measured afresh: {with_error(*score)}"
        line += ", with warnings" if standing(folder.run(name)).note else ""
        margin = ERROR_BARS * (score.error**2 + best.error**2) ** 0.5
        if place == 0:
            yield f"lowest {goal}: {line}"
        elif score.value - best.value < margin:
            yield f"as low, within the errors: {line}"
        else:
            yield f"higher: {line}"
