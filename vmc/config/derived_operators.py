"""Operators to measure that are written as in a config: a term, or the slope of H in a key."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from vmc.config.file import set_key
from vmc.config.hamiltonian import PARTICLE_KEYS, build_hamiltonian
from vmc.config.terms import PLACE_KEYS, term_of
from vmc.models.common_terms import linear_parts
from vmc.models.terms import places
from vmc.observables.built_operators import lattice_of, squared_order
from vmc.operators.algebra import Operator
from vmc.operators.on_lattice import LatticeHamiltonian, with_sites
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.traced import TracedSum
from vmc.support.checks import Real, pick, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, errors_under

Operators = Annotated[
    dict[str, Operator | LatticeHamiltonian], 'operators by name, such as {"zz": Z(0) @ Z(1)}'
]
Terms = Annotated[
    dict[str, dict[str, Any]], 'terms by name, such as {"bond": {"operators": "S.S", "shell": 1}}'
]
Orders = Annotated[
    dict[str, tuple[str, Real | list[Real]]],
    'an operator and a wave vector by name, such as {"neel": ("S", [3.14, 3.14])}',
]
Keys = Annotated[list[str], 'a list of keys, such as ["J2"]']
Functions = Annotated[dict[str, Callable[[Any], Any]], "functions of one configuration, by name"]

# Relative. A difference is exact for a key that H is linear in, and good to 10⁻⁷ for any other.
NUDGE = 1e-4
NO_COUPLINGS = (
    "spin",
    "total_sz",
    "blockade",
    "disorder.seed",
    "disorder.dilution",
    *PARTICLE_KEYS,
)


def _numbers(hamiltonian: LatticeHamiltonian) -> Table:
    """The keys of [hamiltonian] that are numbers. Entries of a list are numbered from 1."""

    def within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple):
            value = dict(enumerate(value, 1))
        if isinstance(value, dict):
            for key, entry in value.items():
                yield from within(f"{name}.{key}", entry)
        elif type(value) in (int, float):
            yield name, value

    table = (hamiltonian.recipe or {}).get("hamiltonian", {})
    keys = [key for key in table if key not in ("terms", "constraints", "moves")]
    return {name: value for key in keys for name, value in within(key, table[key])}


def summed_term(hamiltonian: LatticeHamiltonian, table: Table) -> tuple[Operator, int]:
    """A term, and the number of its places. Its formula may name the Hamiltonian's keys."""
    lattice = lattice_of(hamiltonian, "A term")
    if lattice.double_bonds is None:  # H did not need it, and a mean weighs all joinings alike.
        lattice = lattice.counting("nearest")
    operator, filled = term_of(lattice, table, _numbers(hamiltonian))
    rows = places(lattice, **{key: filled[key] for key in filled.keys() & PLACE_KEYS}).sites
    return operator, len(rows)


def _coupling_named(hamiltonian: LatticeHamiltonian, key: str) -> tuple[str, float]:
    """The key as the config spells it, and its value."""
    couplings = {k: x for k, x in _numbers(hamiltonian).items() if not k.startswith(NO_COUPLINGS)}
    if not couplings:
        raise InputError(
            "This Hamiltonian was built from operators, and has no keys. Use the operator that "
            "the coupling multiplies."
        )
    key = pick("The key", key.removeprefix("hamiltonian."), couplings)
    return key, couplings[key]


def _with_keys(hamiltonian: LatticeHamiltonian, keys: Iterable[tuple[str, float]]) -> Any:
    config = copy.deepcopy(hamiltonian.recipe or {})
    for key, value in keys:
        set_key(config, f"hamiltonian.{key}", float(value))
    if "total_sz" in config["hamiltonian"]:  # A new term may leave the sector.
        config["hamiltonian"]["total_sz"] = "any"
    return build_hamiltonian(config, Path()).hamiltonian


def slope(hamiltonian: LatticeHamiltonian, key: str) -> tuple[str, Operator]:
    """The key as the config spells it, and ∂H/∂key."""
    key, value = _coupling_named(hamiltonian, key)
    step = NUDGE * (abs(value) or 1)
    # The strength of disorder cannot be negative, and H is linear in it.
    ends = value - step * (key != "disorder.bonds"), value + step
    low, high = (_with_keys(hamiltonian, [(key, end)]).operator for end in ends)
    return key, (high - low) / (ends[1] - ends[0])


def slopes_in(hamiltonian: AnyHamiltonian, keys: Any) -> dict[str, Operator]:
    """∂H/∂key for each susceptibility that is asked for, by the key as the config spells it."""
    keys = validate("susceptibilities", keys, Keys)
    return dict(slope(with_sites(hamiltonian), key) for key in keys)


def with_couplings(hamiltonian: LatticeHamiltonian, couplings: Mapping[str, Any]) -> TracedSum:
    """H with other values for some of its keys, which JAX may be tracing."""
    keys, own = zip(*(_coupling_named(hamiltonian, key) for key in couplings), strict=True)
    _, slopes = linear_parts(
        lambda x: _with_keys(hamiltonian, zip(keys, x, strict=True)), len(keys)
    )
    if slopes is None:
        raise InputError(
            f"H is not linear in {' and '.join(keys)}. Make a Training for each value."
        )
    changes = zip(couplings.values(), own, slopes, strict=True)
    return TracedSum([(1.0, hamiltonian), *((new - old, part) for new, old, part in changes)])


def own_observables(
    hamiltonian: AnyHamiltonian,
    operators: Any,
    terms: Any,
    orders: Any,
    derivatives: Any,
    functions: Any,
) -> Table:
    """The operators and functions that these arguments of `vmc.measure` stand for, by name."""
    functions = validate("functions", functions, Functions)
    named: list[tuple[str, Any]] = []
    for name, each in validate("operators", operators, Operators).items():
        named.append((name, each if isinstance(each, Operator) else each.operator))
    for name, table in validate("terms", terms, Terms).items():
        with errors_under(name):
            operator, count = summed_term(with_sites(hamiltonian), table)
        named.append((name, operator / count))
    for name, (operator, wave_vector) in validate("orders", orders, Orders).items():
        lattice = lattice_of(with_sites(hamiltonian), "An order parameter")
        with errors_under(name):
            order = squared_order(lattice, operator, np.atleast_1d(wave_vector).tolist())
        named.append((name, order))
    for key in validate("derivatives", derivatives, Keys):
        key, operator = slope(with_sites(hamiltonian), key)
        named.append((f"dE/d{key}", operator))
    found = {}
    for name, each in [*named, *functions.items()]:
        if name in found:
            raise InputError(f"Two observables have the name {name}. Give each its own.")
        found[name] = each
    return found
