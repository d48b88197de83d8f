"""The energy that a run is set against: the exact one, or the best that VarBench lists.

varbench.csv holds figures from VarBench (Wu et al., Science 386, 296, 2024; Apache-2.0), converted
from Pauli matrices to this package's units.
"""

import csv
from importlib import resources
from typing import NamedTuple

import numpy as np

from vmc.storage.folder import RunFolder
from vmc.support.tables import Table

COUPLINGS = {"heisenberg": None, "j1j2": "J2", "ising": "h"}


class Reference(NamedTuple):
    energy: float
    label: str


def reference(folder: RunFolder) -> Reference | None:
    config, result = folder.config(), folder.result()
    exact = result["exact_energy"] if result else _exact_energy(config)
    return published(config) if exact is None else Reference(exact, "exact")


def _exact_energy(config: Table) -> float | None:
    """Of a run that has not yet worked it out."""
    from vmc.config.hamiltonian import build_hamiltonian
    from vmc.config.request import build_symmetry
    from vmc.exact.diagonalization import exact_energy, is_quick, known_energy

    if ":" in config["hamiltonian"]["model"]:  # The potential is code, and a report runs none.
        return None
    hamiltonian = build_hamiltonian(config).hamiltonian
    if "excited" in config or not is_quick(hamiltonian):
        return known_energy(hamiltonian)
    return exact_energy(hamiltonian, build_symmetry(config).named)


def published(config: Table) -> Reference | None:
    """The ground state's, if a config with its defaults filled in has a listed Hamiltonian."""
    lattice, model = config["lattice"], config["hamiltonian"]
    plain = {"J": 1, "spin": 0.5, "total_sz": 0}
    further = model.keys() - {"model", *COUPLINGS.values()}
    if "excited" in config or any(model[key] != plain.get(key) for key in further):
        return None
    if model["model"] not in COUPLINGS or lattice.get("double_bonds") or "extent" not in lattice:
        return None
    boundaries = {"P" if axis else "O" for axis in np.ravel(lattice["periodic"])}
    sides = sorted(np.ravel(lattice["extent"]).tolist()) if np.ndim(lattice["extent"]) < 2 else []
    table = resources.files(__package__).joinpath("varbench.csv").read_text("utf-8")
    for row in csv.DictReader(table.splitlines()):
        extent, key = list(map(int, row["extent"].split("x"))), COUPLINGS[row["model"]]
        if (
            (row["model"], row["lattice"]) == (model["model"], lattice["kind"])
            and extent in (sides, 2 * sides)
            and boundaries == {row["boundary"]}
            and (key is None or float(row["coupling"]) == model[key])
        ):
            kind = "exact" if row["method"] == "exact" else f"best ({row['method']})"
            return Reference(float(row["energy"]), f"VarBench's {kind} ground state")
    return None
