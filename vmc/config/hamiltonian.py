"""The tables [lattice] and [hamiltonian], whose keys are the arguments of the named functions."""

import dataclasses
import functools
import inspect
import warnings
from pathlib import Path

from vmc import lattices, models
from vmc.config.file import RUN_TABLES
from vmc.config.terms import listed_terms
from vmc.config.user_models import import_named
from vmc.operators.algebra import Operator
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import Hamiltonian, TotalSz
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.checks import Spin, pick
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import Table, arguments_for, section, take, with_known_keys


def _custom(
    lattice: lattices.Lattice, *, spin: Spin = 0.5, total_sz: TotalSz = None
) -> Hamiltonian:
    return Hamiltonian(Operator(), lattice, spin, total_sz)


LATTICES = {name: getattr(lattices, name) for name in lattices.__all__}
MODELS = {name: getattr(models, name) for name in models.__all__} | {"custom": _custom}


@dataclasses.dataclass(frozen=True)
class Setup:
    """A config's Hamiltonian, the warnings from building it, and its two tables in full."""

    hamiltonian: AnyHamiltonian
    warnings: tuple[str, ...]
    filled: Table


def build_hamiltonian(config: Table, folder: Path = Path()) -> Setup:
    config = with_known_keys(config, RUN_TABLES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ModelWarning)
        with section(config, "lattice") as table:
            kind = _required_name(table, "kind", LATTICES)
            arguments = arguments_for(LATTICES[kind], table, others=["kind"])
            lattice = LATTICES[kind](**arguments)
        with section(config, "hamiltonian") as table:
            hamiltonian, filled = _hamiltonian(lattice, table, folder)
    notes = dict.fromkeys(str(w.message) for w in caught if w.category is ModelWarning)
    return Setup(
        hamiltonian, tuple(notes), {"lattice": {"kind": kind, **arguments}, "hamiltonian": filled}
    )


def _required_name(table: Table, key: str, known: Table, default: str | None = None) -> str:
    name = take(table, key, default)
    if name is None:
        raise InputError(f"The key {key} is missing. Set it to one of: {', '.join(known)}.")
    return pick(f"{key} =", name, known)


def _hamiltonian(
    lattice: lattices.Lattice, table: Table, folder: Path
) -> tuple[AnyHamiltonian, Table]:
    if isinstance(named := take(dict(table), "model"), str) and ":" in named:
        return _own_potential(lattice, take(table, "model"), table, folder)
    terms, term_tables = listed_terms(lattice, take(table, "terms", []))
    model = _required_name(table, "model", MODELS, "custom" if term_tables else None)
    arguments = arguments_for(MODELS[model], table, skip=["lattice"], others=["model", "terms"])
    if model == "custom" and not term_tables:
        raise InputError("model = 'custom' has no terms. Add a [[hamiltonian.terms]] table.")
    hamiltonian = MODELS[model](lattice, **arguments)
    if term_tables and isinstance(hamiltonian, ContinuousHamiltonian):
        raise InputError(f"model = {model!r} has no spins for terms to act on. Remove the terms.")
    if term_tables:
        hamiltonian += terms
    filled = {"model": model, **arguments}
    if "spin" in arguments:  # Every model that takes a spin takes a total_sz.
        total_sz = hamiltonian.space.total_sz
        if total_sz is None:
            total_sz = hamiltonian.requested_sz if hamiltonian.has_sz_sectors else "any"
        filled["total_sz"] = total_sz
    return hamiltonian, filled | ({"terms": term_tables} if term_tables else {})


def _own_potential(
    lattice: lattices.Lattice, name: str, table: Table, folder: Path
) -> tuple[AnyHamiltonian, Table]:
    """The Hamiltonian of the user's potential, to which the table's other keys are passed."""
    potential, keys = import_named("model", name, folder), ["mass", "period", "energy_scale"]
    own = {key: value for key in keys if (value := take(table, key)) is not None}
    first = list(inspect.signature(potential).parameters)[:1]
    arguments = arguments_for(potential, table, first, ["model", *keys])
    hamiltonian = ContinuousHamiltonian(functools.partial(potential, **arguments), lattice, **own)
    own |= {"mass": hamiltonian.mass, "energy_scale": hamiltonian.energy_scale}
    return hamiltonian, {"model": name, **arguments, **own}
