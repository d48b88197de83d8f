"""The tables [lattice] and [hamiltonian], whose keys are the arguments of the named functions."""

import dataclasses
import functools
import inspect
import warnings
from pathlib import Path
from typing import Any, cast

from vmc import lattices, models
from vmc.config.file import RUN_TABLES
from vmc.config.terms import constraint_of, parameter_names, read_list, term_of
from vmc.config.user_models import import_named
from vmc.lattices.lattice import sites
from vmc.models.common_terms import spin_model
from vmc.models.disorder import disordered
from vmc.models.named import named_model
from vmc.operators.algebra import Operator, total
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import Hamiltonian, SiteSpins, TotalSz, as_hamiltonian
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.particles.hamiltonian import (
    Electrons,
    Occupations,
    ParticleHamiltonian,
    Particles,
)
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.checks import Real, pick, validate
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import (
    Table,
    arguments_for,
    section,
    spelling_in,
    take,
    with_known_keys,
    without_none,
)
from vmc.symmetry.sector_survey import SECTOR_KEYS


@spin_model
def _custom(
    lattice: lattices.Lattice, *, spin: SiteSpins = 0.5, total_sz: TotalSz = None
) -> LatticeHamiltonian:
    return Hamiltonian(Operator(), lattice, spin, total_sz)


@named_model
def _custom_particles(
    lattice: lattices.Lattice,
    *,
    electrons: Electrons | None = None,
    particles: Particles | None = None,
    max_occupation: Occupations | None = None,
    double_occupancy: bool = True,
    bosons: Particles | None = None,
) -> LatticeHamiltonian:
    keys: Table = {"electrons": electrons, "particles": particles, "max_occupation": max_occupation}
    keys["bosons"] = bosons
    return ParticleHamiltonian(Operator(), lattice, double_occupancy=double_occupancy, **keys)


PARTICLE_KEYS = list(inspect.signature(_custom_particles).parameters)[1:]
LATTICES = {name: getattr(lattices, name) for name in lattices.__all__} | {"sites": sites}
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
        lattice, lattice_keys = build_lattice(config)
        with section(config, "hamiltonian") as table:
            hamiltonian, filled = _hamiltonian(lattice, table, folder)
            as_hamiltonian(hamiltonian)
    notes = dict.fromkeys(str(w.message) for w in caught if w.category is ModelWarning)
    tables = {"lattice": lattice_keys, "hamiltonian": filled}
    hamiltonian.recipe = tables
    return Setup(hamiltonian, tuple(notes), tables)


def build_lattice(config: Table) -> tuple[lattices.Lattice, Table]:
    """With its table in full."""
    with section(config, "lattice") as table:
        kind = _required_name(table, "kind", LATTICES)
        removed, twist = take(table, "without"), take(table, "twist")
        own_phases, layers = take(table, "own_phases"), take(table, "layers")
        others = ["kind", "without", "twist", "layers"]
        arguments = arguments_for(LATTICES[kind], table, others=[*others, "own_phases"])
        lattice = LATTICES[kind](**arguments)
        if twist is not None:
            lattice = lattice.twisted(twist, own_phases)
            arguments |= without_none({"twist": twist, "own_phases": own_phases})
        elif own_phases is not None:
            raise InputError("own_phases is about a twist, and there is none. Remove it.")
        if layers is not None:
            lattice, arguments = lattice.layered(layers), arguments | {"layers": layers}
        if removed is not None:
            lattice, arguments = lattice.without(removed), arguments | {"without": removed}
    return lattice, {"kind": kind, **arguments}


def _required_name(table: Table, key: str, known: Table, default: str | None = None) -> str:
    name = take(table, key, default)
    if name is None:
        raise InputError(f"The key {key} is missing. Set it to one of: {', '.join(known)}.")
    return pick(f"{key} =", name, known)


def _hamiltonian(
    lattice: lattices.Lattice, table: Table, folder: Path
) -> tuple[LatticeHamiltonian | ContinuousHamiltonian, Table]:
    if isinstance(named := take(dict(table), "model"), str) and ":" in named:
        return _own_potential(lattice, take(table, "model"), table, folder)
    lists = {name: take(table, name, []) for name in ("terms", "constraints", "moves")}
    disorder, species = take(table, "disorder"), take(table, "species")
    model = _required_name(table, "model", MODELS, "custom" if lists["terms"] else None)
    build = MODELS[model]
    if model == "custom" and any(key.casefold() in PARTICLE_KEYS for key in table):
        build = _custom_particles
    # A model with no such key flips spins, but with the user's terms H may yet conserve Sᶻ.
    names_sector = inspect.signature(build).parameters.keys() & SECTOR_KEYS
    late_sz = None if names_sector else take(table, "total_sz")
    parameters, named = _own_parameters(table, build, parameter_names(lists["terms"]))
    others = ["model", "disorder", "species", *lists, *parameters]
    arguments = arguments_for(build, table, skip=["lattice"], others=others)
    if model == "custom" and not lists["terms"]:
        raise InputError("model = 'custom' has no terms. Add a [[hamiltonian.terms]] table.")
    hamiltonian = build(lattice, **arguments)
    filled = {"model": model, **arguments, **parameters}
    if not on_lattice(hamiltonian):
        if (disorder, late_sz, species) != (None,) * 3 or any(lists.values()):
            raise InputError(f"model = {model!r} has no spins for terms to act on. Remove them.")
        return hamiltonian, filled

    numbers = {
        key: validate(key, value, Real) for key, value in filled.items() if key.casefold() in named
    }
    hamiltonian, listed = _with_lists(hamiltonian, hamiltonian.lattice or lattice, lists, numbers)
    if disorder is not None:
        if not isinstance(disorder, dict):
            raise InputError("disorder is a table. Put its keys under [hamiltonian.disorder].")
        with section({"disorder": disorder}, "disorder") as keys:
            listed["disorder"] = arguments_for(disordered, keys, skip=["hamiltonian"])
            hamiltonian = disordered(hamiltonian, **listed["disorder"])
    if species is not None:
        if not hamiltonian.space.has_particles:
            raise InputError("species counts particles, and the sites hold spins. Remove it.")
        hamiltonian = cast(ParticleHamiltonian, hamiltonian).with_species(species)
        listed["species"] = species
    if late_sz is not None:
        hamiltonian = hamiltonian.replaced(total_sz=late_sz)
    if "spin" in arguments or late_sz is not None:  # A model that takes a spin takes a total_sz.
        total_sz: Any = hamiltonian.space.total_sz
        if total_sz is None:
            total_sz = hamiltonian.requested_sz if hamiltonian.has_sz_sectors else "any"
        filled["total_sz"] = total_sz
    return hamiltonian, filled | listed


def _own_parameters(table: Table, model: Any, used: set[str]) -> tuple[Table, set[str]]:
    """Take out the numbers that only formulas use. With them: all names used, in lower case."""
    of_model = {key.casefold(): key for key in inspect.signature(model).parameters}
    named = {name.casefold() for name in used}
    # These only stand for a term, so one that the user's own terms name must not count twice.
    shorthands = {"mu", "field"} if "mu" in of_model else set()
    shorthands |= {"jz", "jxy"} if spelling_in(table, "delta") in table else set()
    of_model = {key: name for key, name in of_model.items() if key not in shorthands & named}
    for name in sorted(used):
        alike = {key for key in table if key.casefold() == name.casefold()}
        if not alike and name.casefold() not in of_model:
            raise InputError(
                f"In a coupling, the name {name!r} is unknown. Give it a number under "
                "[hamiltonian], or correct its spelling."
            )
        if name in table and name.casefold() in of_model:
            alike.add(of_model[name.casefold()])
        if len(alike) > 1:
            raise InputError(
                f"{' and '.join(sorted(alike))} are one key, as keys ignore case. Give a parameter "
                "of your own another name, and spell a model's key as the model does."
            )
    own = [key for key in table if key.casefold() in named - of_model.keys()]
    return {key: validate(key, table.pop(key), Real) for key in own}, named


def _with_lists(
    hamiltonian: LatticeHamiltonian, lattice: lattices.Lattice, lists: Table, parameters: Table
) -> tuple[LatticeHamiltonian, Table]:
    """The Hamiltonian with the user's terms, constraints and moves, and their tables in full."""
    if not any(lists.values()):
        return hamiltonian, {}
    read_term = functools.partial(term_of, lattice, parameters=parameters)
    terms, term_tables = read_list("terms", lists["terms"], read_term)
    moves, move_tables = read_list("moves", lists["moves"], read_term)
    read_constraint = functools.partial(constraint_of, lattice)
    constraints, constraint_tables = read_list("constraints", lists["constraints"], read_constraint)
    changed = hamiltonian.replaced(
        operator=total([hamiltonian.operator, *map(hamiltonian.with_twist, terms)]),
        constraints=[*hamiltonian.constraints, *constraints],
        moves=total(moves) if moves else None,
    )
    return changed, term_tables | constraint_tables | move_tables


def _own_potential(
    lattice: lattices.Lattice, name: str, table: Table, folder: Path
) -> tuple[LatticeHamiltonian | ContinuousHamiltonian, Table]:
    """The Hamiltonian of the user's potential, to which the table's other keys are passed."""
    potential, keys = import_named("model", name, folder), ["mass", "period", "energy_scale"]
    own = {key: value for key in keys if (value := take(table, key)) is not None}
    first = list(inspect.signature(potential).parameters)[:1]
    arguments = arguments_for(potential, table, first, ["model", *keys])
    hamiltonian = ContinuousHamiltonian(functools.partial(potential, **arguments), lattice, **own)
    own |= {"mass": hamiltonian.mass, "energy_scale": hamiltonian.energy_scale}
    return hamiltonian, {"model": name, **arguments, **own}
