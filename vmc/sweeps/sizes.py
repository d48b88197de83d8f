"""How the runs of a sweep fall into sizes and curves."""

import json

import numpy as np

from vmc.storage.folder import RunFolder
from vmc.support.tables import Table
from vmc.sweeps.plan import is_method_key
from vmc.sweeps.results import SweepResults

DIMENSIONS = {"chain": 1, "cubic": 3, "pyrochlore": 3}


def is_physical(key: str, rows: list[Table]) -> bool:
    """Whether a key makes curves of its own: it is no setting, and does not follow the size."""
    if is_method_key(key) or key.casefold() == "lattice.extent":
        return False
    pairs = {(row["n_sites"], json.dumps(row[key])) for row in rows}
    return len(pairs) > len({size for size, _ in pairs})


def lowest_by(rows: list[Table], key: str) -> list[Table]:
    """Of the runs that share a value of this key, the one with the lowest variational energy."""
    ranked = sorted(rows, key=lambda row: (row.get("energy") or 0) + 2 * (row.get("error") or 0))
    return list({json.dumps(row[key]): row for row in ranked[::-1]}.values())[::-1]


def energy_excess(row: Table) -> float:
    """How far the verdict allows the energy to be off."""
    return (row.get("excess") or 0) * abs(row.get("energy") or 0)


def growing_axes(results: SweepResults) -> tuple[int, bool] | None:
    """The number of axes that grow, and whether they are periodic, if the runs tell."""
    folders = (RunFolder(results.path / row["folder"]) for row in results.finished)
    tables = [folder.config()["lattice"] for folder in folders if folder.holds_run]
    if not tables or any("extent" not in table for table in tables):
        return None
    axes = len(tables[0].get("vectors", [])) or DIMENSIONS.get(tables[0]["kind"], 2)
    extents = [np.array(table["extent"]) for table in tables]
    sides = [
        np.linalg.norm(x, axis=1) if x.ndim == 2 else np.broadcast_to(x, axes) for x in extents
    ]
    grows = np.ptp(sides, axis=0) > 0
    wraps = np.array([np.broadcast_to(table.get("periodic", True), axes) for table in tables])
    return max(int(grows.sum()), 1), bool(wraps[:, grows].all())
