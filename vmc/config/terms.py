"""The user's own terms, from [[hamiltonian.terms]] tables."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from vmc.lattices.lattice import Lattice
from vmc.models.spins import summed
from vmc.operators.algebra import ADJOINTS, Operator
from vmc.support.checks import Count, Index, Real, checked, pick
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for

Symbols = Annotated[str, "names separated by spaces, such as 'X Z'"]
Coupling = Real | Annotated[tuple[Real, Real], "[real part, imaginary part]"]
Sites = (
    Literal["all"]
    | Annotated[list[Index], "a site for each operator, such as [0, 1]"]
    | Annotated[list[list[Index]], Field(min_length=1), "a list of such lists"]
)


@checked
def _term(
    lattice: Lattice,
    operators: Symbols,
    coupling: Coupling = 1.0,
    sites: Sites | None = None,
    shell: Count | None = None,
    add_conjugate: bool = False,
) -> Operator:
    symbols = tuple(
        pick("In operators, which are separated by spaces, the name", name, ADJOINTS)
        for name in operators.split()
    )
    if (sites is None) == (shell is None):
        raise InputError(
            "Give either sites ([0, 1], a list of such lists, or 'all' for a one-site operator) "
            "or shell (1 for a two-site operator on every nearest bond)."
        )
    rows: list[Any]
    if shell:
        rows = lattice.bonds(shell).tolist()
    elif isinstance(sites, list):
        rows = sites if sites and isinstance(sites[0], list) else [sites]
    else:
        rows = [[site] for site in range(lattice.n_sites)]
    if misfits := [row for row in rows if len(row) != len(symbols)]:
        raise InputError(
            f"operators = {operators!r} has {len(symbols)} factors, but is put on the "
            f"{len(misfits[0])} sites {misfits[0]}. Give one site for each factor; for several "
            "places, a list of such lists."
        )
    number = complex(*coupling) if isinstance(coupling, tuple) else coupling
    operator = summed(symbols, np.array(rows, int), number)
    return operator + operator.dagger() if add_conjugate else operator


def listed_terms(lattice: Lattice, tables: Any) -> tuple[Operator, list[Table]]:
    """The sum of the terms, and their tables with the defaults filled in."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(
            f"terms = {tables!r} is not valid. Start each term with [[hamiltonian.terms]]."
        )
    total, filled = Operator(), []
    for number, table in enumerate(tables, 1):
        try:
            filled.append(arguments_for(_term, table, skip=["lattice"]))
            total += _term(lattice, **filled[-1])
        except InputError as error:
            raise InputError(f"terms, entry {number}: {error}") from None
    return total, filled
