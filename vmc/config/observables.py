"""The observables that a table of a config asks for, as the arguments of `vmc.measure`."""

import functools
from typing import Annotated, Any

from vmc.config.expressions import function_in, operator_in, order_in
from vmc.config.passed import held_by, is_passed
from vmc.config.terms import read_list, term_of
from vmc.lattices.lattice import sites
from vmc.operators.algebra import Operator, total
from vmc.operators.on_lattice import with_sites
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.checks import validate
from vmc.support.errors import InputError
from vmc.support.tables import Table

Named = Annotated[dict[str, Any], 'a table by name, such as {zz = "Z(0) @ Z(1)"}']

OWN_KEYS = ["operators", "terms", "orders", "functions"]
OBSERVABLE_KEYS = ["groups", *OWN_KEYS, "derivatives", "region"]


def read_own_observables(keys: Table, hamiltonian: AnyHamiltonian) -> Table:
    """The arguments of `own_observables`. Their texts are parsed, and never run."""
    operators, terms, orders, functions = (validate(k, keys.get(k) or {}, Named) for k in OWN_KEYS)
    return {
        "operators": {k: read_operator(k, x, hamiltonian) for k, x in operators.items()},
        "terms": terms,
        "orders": {k: order_in(x) if isinstance(x, str) else x for k, x in orders.items()},
        "functions": {
            name: held_by(x) if is_passed(x) else function_in(x) if isinstance(x, str) else x
            for name, x in functions.items()
        },
        "derivatives": keys.get("derivatives") or [],
    }


def read_operator(key: str, value: Any, hamiltonian: AnyHamiltonian) -> Operator:
    """From a text such as "Sz(0)", or from a list of terms."""
    if isinstance(value, str):
        return operator_in(value)
    if not (isinstance(value, list) and value and all(isinstance(x, dict) for x in value)):
        raise InputError(f'{key} = {value!r} is not valid. Use a text such as "Sz(0)", or terms.')
    lattice = hamiltonian.lattice or sites(with_sites(hamiltonian).n_sites)
    return total(read_list(key, value, functools.partial(term_of, lattice, parameters={}))[0])
