"""Operators to measure that are written as in a config: a term, or the slope of H in a key."""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vmc.config.file import set_key
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.terms import PLACE_KEYS, term_of
from vmc.models.terms import places
from vmc.observables.built_operators import lattice_of
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian
from vmc.support.checks import pick
from vmc.support.errors import InputError, ModelWarning
from vmc.support.tables import Table

# Relative. A difference is exact for a key that H is linear in, and good to 10⁻⁷ for any other.
NUDGE = 1e-4


def _numbers(hamiltonian: Hamiltonian) -> Table:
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


def mean_term(hamiltonian: Hamiltonian, table: Table) -> Operator:
    """A term over the number of its places. Its formula may name the Hamiltonian's keys."""
    lattice = lattice_of(hamiltonian, "A term")
    with warnings.catch_warnings(action="ignore", category=ModelWarning):
        operator, filled = term_of(lattice, table, _numbers(hamiltonian))
        rows = places(lattice, **{key: filled[key] for key in filled.keys() & PLACE_KEYS}).sites
    return operator / max(len(rows), 1)


def slope(hamiltonian: Hamiltonian, key: str) -> tuple[str, Operator]:
    """The key as the config spells it, and ∂H/∂key."""
    not_couplings = ("spin", "total_sz", "blockade", "disorder.seed", "disorder.dilution")
    couplings = {k: x for k, x in _numbers(hamiltonian).items() if not k.startswith(not_couplings)}
    if not couplings:
        raise InputError(
            "This Hamiltonian was built from operators, and has no keys. Measure the operator "
            "that the coupling multiplies."
        )
    key = pick("The key", key.removeprefix("hamiltonian."), couplings)
    step = NUDGE * (abs(couplings[key]) or 1)

    def at(value: float) -> Any:
        config = copy.deepcopy(hamiltonian.recipe or {})
        set_key(config, f"hamiltonian.{key}", value)
        if "total_sz" in config["hamiltonian"]:  # The new term may leave the sector.
            config["hamiltonian"]["total_sz"] = "any"
        return build_hamiltonian(config, Path()).hamiltonian

    low, high = couplings[key] - step, couplings[key] + step
    if key == "disorder.bonds":  # It cannot be negative, and H is linear in it.
        low = couplings[key]
    return key, (at(high).operator - at(low).operator) / (high - low)
