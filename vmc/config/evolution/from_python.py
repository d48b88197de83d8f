"""The config that says the same as a call of `vmc.evolve`."""

import copy
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from vmc.config.passed import Passed, passed_in
from vmc.config.writing import Writer, model_table, plain, settings_table, term_tables
from vmc.engine.result import Result
from vmc.exact.diagonalization import ExactState
from vmc.operators.algebra import Operator
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.storage.folder import RunFolder
from vmc.support.checks import validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, mapped, without_none

Drives = Annotated[
    list[tuple[Any, Operator | LatticeHamiltonian]],
    "pairs of a coupling and an operator, such as [(math.sin, X(0))]",
]
Keys = Annotated[dict[str, Any], 'arguments of vmc.measure, such as {"region": [0, 1]}']


def evolution_config(
    writer: Writer,
    hamiltonian: LatticeHamiltonian,
    drives: Any,
    ansatz: Table,
    settings: Table,
    keys: Table,
) -> Table:
    """ansatz: the model, its params and the chunk size. settings: the sampler and the symmetry."""
    config = copy.deepcopy(writer.hamiltonian_tables(hamiltonian))
    table = config["hamiltonian"]
    for number, (coupling, operator) in enumerate(validate("drives", drives, Drives), 1):
        table[f"drive_{number}"] = _coupling(f"drive_{number}", coupling)
        table["terms"] = [*table.get("terms", []), *_driven_terms(f"drive_{number}", operator)]
    params = None if ansatz["params"] is None else Passed("params", ansatz["params"])
    own = {"chunk_size": ansatz["chunk_size"], "params": params}
    config["ansatz"] = model_table(writer.named(ansatz["model"]) or {}) | without_none(own)
    config |= {name: settings_table(each) for name, each in without_none(settings).items()}
    written = {
        "start": _run("start", keys["start"]),
        "operator": _operator(keys["operator"]),
        "measure": keys["measure"] and _measure(validate("measure", keys["measure"], Keys)),
    }
    config["evolution"] = without_none(keys | written)
    return mapped(config, plain)


def _coupling(name: str, coupling: Any) -> Any:
    if callable(coupling):
        return Passed(name, coupling)
    if isinstance(coupling, tuple | list) and len(coupling) == 2:
        return dict(zip(("times", "values"), map(np.asarray, coupling), strict=True))
    return coupling


def _driven_terms(name: str, operator: Operator | LatticeHamiltonian) -> list[Table]:
    by_coupling = defaultdict(list)
    for term in (operator if isinstance(operator, Operator) else operator.operator).terms:
        by_coupling[term.coupling].append(term)
    return [
        table | {"coupling": f"{coupling if coupling.imag else coupling.real!r} * {name}"}
        for coupling, terms in by_coupling.items()
        for table in term_tables(Operator(terms))
    ]


def _operator(operator: Any) -> Any:
    operator = operator.operator if on_lattice(operator) else operator
    return term_tables(operator) if isinstance(operator, Operator) else operator


def _run(name: str, run: Any) -> Any:
    if isinstance(run, ExactState) or (hasattr(run, "params") and not isinstance(run, Result)):
        raise InputError(
            f"{name} cannot be a {type(run).__name__}. To begin at a state, pass its model and its "
            "params, and no start. vmc.fit gives those for a vector."
        )
    if isinstance(run, Result):
        folder = run._trained.folder if run._trained else None
        is_self_contained = folder and not passed_in(RunFolder(folder).config())
        return str(folder) if is_self_contained else Passed(name, run)
    return os.fspath(run) if isinstance(run, os.PathLike) else run


def _measure(keys: Table) -> Table:
    changed = {"fidelity_with": _run("fidelity_with", keys.get("fidelity_with"))}
    if isinstance(operators := keys.get("operators"), Mapping):
        changed["operators"] = {name: _operator(each) for name, each in operators.items()}
    if isinstance(functions := keys.get("functions"), Mapping):
        changed["functions"] = {
            name: Passed(f"function_{name}", each) if callable(each) else each
            for name, each in functions.items()
        }
    if isinstance(keys.get("region"), range):
        changed["region"] = list(keys["region"])
    return without_none(keys | changed)
