"""A twist for spins: they turn by θ about z from one end of the lattice to the other.

Each bond takes its share of the angle. That gives the energies of a twist at the boundary alone, as
long as H conserves Sᶻ, and H keeps its translations.

A hop takes its phase where it is placed. S·S cannot, as between electrons it has none. So placing
only records each site's image, and a Hamiltonian of spins applies the twist.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.lattices.periodic_images import nearest_steps
from vmc.operators.algebra import LADDERS, Operator, Term, collected
from vmc.support.errors import InputError

RAISES = {"Sp": 1, "Sm": -1}


class SiteImage(int):
    """The number of a site, with the part of the twist from its term's first site to it."""

    angle: float

    def __new__(cls, site: int, angle: float = 0.0) -> Self:
        image = super().__new__(cls, site)
        image.angle = angle
        return image


def twisted(operator: Operator, lattice: Lattice) -> Operator:
    """With the factor exp(−iφ) on each S⁺, where φ is the part of the twist at its site."""
    placed, listed = list[Term](), list[Term]()
    for term in operator.terms:
        is_placed = all(isinstance(site, SiteImage) for _, site in term.factors)
        (placed if is_placed else listed).append(term)
    kept = listed if lattice.own_phases else []
    turned = [*_turned(placed), *_turned([] if kept else _at_nearest_images(listed, lattice))]
    plain = (Term(x, tuple((s, int(site)) for s, site in own)) for x, own in turned)
    return collected(Operator(plain)) + Operator(kept)


def _turned(terms: Any) -> Iterator[Term]:
    for term in _with_ladders(terms):
        gains = [(RAISES.get(symbol, 0), site) for symbol, site in term.factors]
        if sum(gain for gain, _ in gains):
            raise InputError(
                f"A twist turns the spins about z, and the term {term} changes the total Sz. "
                "Remove one of the two."
            )
        angle = sum(gain * site.angle for gain, site in gains if gain)  # type: ignore[attr-defined]
        yield term._replace(coupling=term.coupling * complex(np.exp(-1j * angle)))


def _at_nearest_images(terms: list[Term], lattice: Lattice) -> Iterator[Term]:
    """The spins that a term turns over are joined by the shorter way round."""
    assert lattice.crystal and lattice.twist is not None
    by_symbols: dict[tuple[str, ...], list[Term]] = defaultdict(list)
    for term in _with_ladders(terms):
        by_symbols[tuple(symbol for symbol, _ in term.factors)].append(term)
    for symbols, alike in by_symbols.items():
        sites = np.array([[site for _, site in term.factors] for term in alike], int)
        angles: np.ndarray = np.zeros(sites.shape)
        moved = [k for k, x in enumerate(symbols) if x in RAISES]
        for k in moved:
            steps, ties = nearest_steps(lattice.crystal, sites[:, moved[0]], sites[:, k])
            if (is_tied := (ties & (lattice.twist != 0)).any(axis=1)).any():
                raise InputError(
                    f"The sites {sites[is_tied][0].tolist()} are equally near both ways round a "
                    "twisted axis, so their term has two possible phases. Place it by shell or "
                    "displacement."
                )
            angles[:, k] = lattice.twist_across(steps)
        for term, own, turns in zip(alike, sites.tolist(), angles.tolist(), strict=True):
            yield term._replace(
                factors=tuple(zip(symbols, map(SiteImage, own, turns), strict=True))
            )


def _with_ladders(terms: Any) -> Iterator[Term]:
    """The same with S⁺ and S⁻ for Sˣ and Sʸ. Parts that cancel on the same images are left out."""
    alike: dict[Any, list[Term]] = defaultdict(list)
    for coupling, factors in terms:
        factors = tuple(sorted(factors, key=lambda factor: factor[1]))
        angles = np.array([getattr(site, "angle", 0) for _, site in factors])
        images = tuple((angles - angles[:1]).round(9).tolist())
        for choice in itertools.product(*(LADDERS.get(s, [(1, s)]) for s, _ in factors)):
            word = tuple((new, site) for (_, new), (_, site) in zip(choice, factors, strict=True))
            alike[images].append(Term(coupling * math.prod(share for share, _ in choice), word))
    return (term for own in alike.values() for term in collected(Operator(own)).terms)
