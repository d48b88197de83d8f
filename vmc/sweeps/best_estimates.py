"""The best estimate that some runs all have. A curve that mixed methods would bend by itself."""

from typing import NamedTuple

from vmc.storage.best_energy import EXACT, EXACT_VALUE, FIXED_NODE, VARIATIONAL, best_energies
from vmc.support.tables import Table

BEST_ENERGY, BEST_METHOD = "best_energy", "best_method"
# After the name of an observable, for its estimate by forward walking, by the projection's kind.
PURE, OF_FIXED_NODE = "_pure", "_fixed_node"
ENDINGS = {"exact": PURE, "fixed_node": OF_FIXED_NODE}
EFFECTIVE = "fixed-node effective Hamiltonian"
PREFIXES = ("lanczos", "lanczos2", "gfmc")


class Source(NamedTuple):
    """The column that stands for a number, and the method behind it, if that can be told."""

    column: str
    method: str | None


def energy_columns(result: Table) -> Table:
    """A result's further energies. Their errors are named as those of measured numbers are."""
    found: Table = {}
    for prefix in PREFIXES:
        if (energy := result.get(name := f"{prefix}_energy")) is not None:
            found |= {name: energy, f"{name}_error": result[f"{prefix}_error"]}
    if result.get("gfmc_kind"):
        found |= {key: result[key] for key in ("gfmc_kind", "excess_scale")}
    return found


def _as_result(row: Table) -> Table:
    """The reverse. An energy with no error is a function's own, whatever its name."""
    result = dict(row)
    for prefix in PREFIXES:
        if (error := row.get(f"{prefix}_energy_error")) is None:
            result[f"{prefix}_energy"] = None
        result[f"{prefix}_error"] = error
    return result


def is_of_evolution(row: Table) -> bool:
    return row.get("time") is not None and "trusted_until" in row


def with_best_energies(rows: list[Table]) -> list[Table]:
    """With the best energy that these runs share. That of an evolution or a function has none."""
    with_energy = [k for k, row in enumerate(rows) if row.get("energy") is not None]
    if any(rows[k].get("variance") is None or is_of_evolution(rows[k]) for k in with_energy):
        return rows
    energies = best_energies([_as_result(rows[k]) for k in with_energy])
    best = {
        k: {BEST_ENERGY: value, f"{BEST_ENERGY}_error": error, BEST_METHOD: method}
        for k, (value, error, method) in zip(with_energy, energies, strict=True)
    }
    return [row | best.get(k, {}) for k, row in enumerate(rows)]


def energy_method(rows: list[Table]) -> str | None:
    """The one name for their best energies. Exact values only stand beside exact projections."""
    method = next((row[BEST_METHOD] for row in rows if row.get(BEST_METHOD)), None)
    return EXACT if method == EXACT_VALUE else method


def best_source(rows: list[Table], name: str) -> Source:
    """Of "energy" or a measured number. Fixed-node observables are never chosen, only named."""
    if name == "energy":
        method = energy_method(rows)
        return Source(BEST_ENERGY if method else name, method)
    if not any(row.get("gfmc_kind") for row in rows):
        return Source(name, None)
    if name.endswith((PURE, OF_FIXED_NODE)):
        return Source(name, EXACT if name.endswith(PURE) else EFFECTIVE)
    varied, pure, fixed_node = (_having(rows, name + end) for end in ("", PURE, OF_FIXED_NODE))
    if pure and varied <= pure:
        return Source(name + PURE, EXACT)
    return Source(name, VARIATIONAL if pure or fixed_node else None)


def unused_projection_warnings(rows: list[Table], name: str) -> list[str]:
    """One, if only some runs have a projected value, which the others hold back."""
    column, method = best_source(rows, name)
    if method in (None, EXACT, FIXED_NODE):
        return []
    if name == "energy":
        known = ["exact" if row["exact_energy"] is not None else None for row in rows]
        kinds = {row.get("gfmc_kind") or exact for row, exact in zip(rows, known, strict=True)}
        is_partial = len(kinds) > 1 and any(row.get("gfmc_kind") for row in rows)
    else:
        is_partial = bool(_having(rows, column + PURE))
    warning = (
        f"No projected {name} is used, since the runs do not all have one of the same kind. "
        "vmc gfmc adds those that are missing."
    )
    return [warning] if is_partial else []


def _having(rows: list[Table], column: str) -> set[int]:
    return {k for k, row in enumerate(rows) if row.get(column) is not None}
