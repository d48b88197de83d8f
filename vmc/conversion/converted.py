"""A converted model, and its config as a person would write it."""

import dataclasses
import itertools
import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vmc.support.errors import InputError
from vmc.support.tables import Table

AXES = "xyz"
# Of the shortest cell vector. Two sites cannot be in one place.
NUDGE = 0.01


@dataclasses.dataclass(frozen=True, repr=False)
class Converted:
    """Another program's model.

    config: its tables `lattice` and `hamiltonian`.
    conventions: sentences on how the file was read, and on what was left out.
    """

    config: Table
    conventions: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.conventions)

    def text(self) -> str:
        """As TOML, with the conventions as comments."""
        said = ("".join(x if x.isprintable() else " " for x in each) for each in self.conventions)
        lines = [f"# {line}" for each in said for line in textwrap.wrap(each, 98)]
        for name, table in self.config.items():
            lines += ["", f"[{name}]"]
            for key, value in table.items():
                if isinstance(value, list) and value and isinstance(value[0], dict):
                    lines += [f"{key} = [", *(f"    {_inline(each)}," for each in value), "]"]
                else:
                    lines.append(f"{key} = {_inline(value)}")
        return "\n".join([*lines, ""])


def _inline(value: Any) -> str:
    """tomli-w gives each entry of a list a line of its own. Here JSON and TOML agree."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_inline(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def tidy(values: Any) -> Any:
    """Without the last digits, which are rounding."""
    return np.vectorize(lambda x: float(f"{x:.13g}") + 0.0, [float])(values).tolist()


def coupling_of(value: complex) -> float | list[float]:
    return tidy([value.real, value.imag]) if value.imag else tidy(value.real)


def between(first: int, second: int, cells: Sequence[int], members: int) -> Table:
    """The keys that place a term from one site of a cell to one so many cells on."""
    return {"displacement": list(cells)} | ({"sublattice": [first, second]} if members > 1 else {})


def on_member(member: int, members: int) -> Table:
    return {"sublattice": member} if members > 1 else {"sites": "all"}


def cluster(vectors: np.ndarray, basis: np.ndarray, extent: Any) -> tuple[Table, int, list[str]]:
    """The table [lattice] of a crystal, the number of its axes, and what is to be said of it."""
    extent = [extent] if isinstance(extent, int) else extent
    if not extent or len(extent) > len(vectors):
        raise InputError(
            "Give extent, the cells of the cluster along one, two or three axes, such as 4,4."
        )
    said, basis = [], basis.copy()
    step = NUDGE * np.linalg.norm(vectors, axis=1).min() * vectors[0] / np.linalg.norm(vectors[0])
    for member in range(len(basis)):
        while _is_taken(basis[member], basis[:member], vectors):
            basis[member] += step
            said = ["Sites that share a place were moved a little apart, which changes no energy."]
    table = {"kind": "unit_cell", "vectors": tidy(vectors[: len(extent)]), "basis": tidy(basis)}
    said.append("Every joining of two sites counts, and so does that of a site to its own image.")
    return table | {"extent": extent, "double_bonds": True}, len(extent), said


def _is_taken(position: np.ndarray, others: np.ndarray, vectors: np.ndarray) -> bool:
    cells = (others - position) @ np.linalg.inv(vectors)
    return bool((np.linalg.norm(cells - cells.round(), axis=1) < NUDGE / 10).any())


def exchange_terms(tensor: np.ndarray) -> Iterator[tuple[str, float]]:
    """Σ Sᵃᵢ Jₐᵦ Sᵇⱼ as its isotropic part, its Dzyaloshinskii–Moriya vector, and the rest."""
    isotropic = np.trace(tensor) / 3
    parts = [("S.S", isotropic)]
    parts += [(f"S{a} S{a}", tensor[k, k] - isotropic) for k, a in enumerate(AXES)]
    for (j, a), (k, b) in itertools.combinations(enumerate(AXES), 2):
        parts.append((f"S{a} S{b} - S{b} S{a}", (tensor[j, k] - tensor[k, j]) / 2))
        parts.append((f"S{a} S{b} + S{b} S{a}", (tensor[j, k] + tensor[k, j]) / 2))
    return ((name, tidy(x)) for name, x in parts if abs(x) > 1e-13 * abs(tensor).max())
