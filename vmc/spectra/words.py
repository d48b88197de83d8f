"""Products of ladder operators, each of which changes the conserved numbers by a fixed amount."""

import itertools
import math
from collections import defaultdict

import numpy as np

from samplers.mcmc.moves import move_table
from vmc.operators.algebra import LADDERS, Operator, Term, gain_of
from vmc.operators.expansion import Expansion, Product, sorting_sign
from vmc.operators.matrix_elements import Coefficients, MatrixElements, tabulated_rows
from vmc.spaces.spins import SpinSpace

# The (symbol, site) factors of a product, in the order of their sites.
Word = tuple[tuple[str, int], ...]
# A move, and the coefficients from which its matrix element follows.
Row = tuple[Product, Coefficients]


def ordered(factors: Word) -> tuple[Word, int]:
    """The factors in the order of their sites, and the sign that fermions get on the way."""
    sign = sorting_sign([site for symbol, site in factors if symbol.startswith("c")])
    return tuple(sorted(factors, key=lambda factor: factor[1])), sign


def as_words(operator: Operator) -> dict[Word, complex]:
    """The same operator with S⁺ and S⁻ for Sˣ and Sʸ, and with equal products added up."""
    found: dict[Word, complex] = defaultdict(complex)
    for coupling, factors in operator.terms:
        for choice in itertools.product(*(LADDERS.get(s, [(1, s)]) for s, _ in factors)):
            sites = (site for _, site in factors)
            word, sign = ordered(tuple(zip((s for _, s in choice), sites, strict=True)))
            found[word] += sign * coupling * math.prod(share for share, _ in choice)
    return {word: share for word, share in found.items() if abs(share) > 1e-13}


def particles_added(word: Word) -> int:
    return sum(gain_of(symbol) for symbol, _ in word)


def charge_of(word: Word, space: SpinSpace) -> tuple[int, ...]:
    """By how much a word on modes changes each number that the space fixes."""
    steps = [(gain_of(s) + (s == "Sp") - (s == "Sm"), mode) for s, mode in word]
    return tuple(int(sum(step * row[mode] for step, mode in steps)) for row in space.charge_weights)


def tabulated(rows: list[Row], space: SpinSpace, expansion: Expansion) -> MatrixElements:
    """With a move for each row. That of a diagonal one shifts nothing."""
    moves = move_table([move or ((0, 0),) for move, _ in rows], space.levels, antiparallel=False)
    coefficients = [own for _, own in rows]
    return tabulated_rows(space.guarded(moves), [], coefficients, expansion.basis, space.n_sites)


def row_of(word: Word, factor: complex, expansion: Expansion) -> Row:
    """A word on modes makes one move at most. expansion: any on the same space."""
    coefficients = dict(expansion.products(Term(complex(np.round(factor, 14)), word)))
    shifts = expansion.basis.shifts.tolist()
    move = tuple((mode, shifts[b]) for mode, b in next(iter(coefficients), ()) if shifts[b])
    return move, coefficients
