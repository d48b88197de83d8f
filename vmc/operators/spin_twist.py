"""A twist for spins: they turn by θ about z from one end of the lattice to the other.

Each bond takes its share of the angle. That gives the energies of a twist at the boundary alone, as
long as H conserves Sᶻ, and H keeps its translations.
"""

import itertools
import math
from collections import defaultdict

import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.lattices.periodic_images import nearest_steps
from vmc.operators.algebra import LADDERS, Operator, Term, collected
from vmc.support.errors import InputError

RAISES = {"Sp": 1, "Sm": -1}


def twisted(operator: Operator, lattice: Lattice) -> Operator:
    """With the factor exp(−iφ) on each S⁺, where φ is the part of the twist from the first site."""
    assert lattice.crystal and lattice.twist is not None
    by_symbols: dict[tuple[str, ...], list[Term]] = defaultdict(list)
    for term in _with_ladders(operator).terms:
        by_symbols[tuple(symbol for symbol, _ in term.factors)].append(term)
    found: list[Term] = []
    for symbols, terms in by_symbols.items():
        raised = np.array([RAISES.get(symbol, 0) for symbol in symbols], int)
        if raised.sum():
            raise InputError(
                f"A twist turns the spins about z, and the term {terms[0]} changes the total Sz. "
                "Remove one of the two."
            )
        angles = np.zeros(len(terms))
        sites = np.array([[site for _, site in term.factors] for term in terms], int)
        moved = sites[:, raised != 0].T
        for others, gain in zip(moved, raised[raised != 0], strict=True):
            steps, ties = nearest_steps(lattice.crystal, moved[0], others)
            if (is_tied := (ties & (lattice.twist != 0)).any(axis=1)).any():
                raise InputError(
                    f"The sites {sites[is_tied][0].tolist()} are equally near both ways round a "
                    "twisted axis, so their term has two possible phases. Use a longer axis."
                )
            angles -= gain * lattice.twist_across(steps)
        factors = np.exp(1j * angles).tolist()
        found += (x._replace(coupling=x.coupling * f) for x, f in zip(terms, factors, strict=True))
    return Operator(found)


def _with_ladders(operator: Operator) -> Operator:
    """The same with S⁺ and S⁻ for Sˣ and Sʸ, in the order of the sites, so that parts cancel."""
    terms = []
    for coupling, factors in operator.terms:
        factors = tuple(sorted(factors, key=lambda factor: factor[1]))
        for choice in itertools.product(*(LADDERS.get(s, [(1, s)]) for s, _ in factors)):
            word = tuple((new, site) for (_, new), (_, site) in zip(choice, factors, strict=True))
            terms.append(Term(coupling * math.prod(share for share, _ in choice), word))
    return Operator(term for term in collected(Operator(terms)).terms if term.coupling)
