"""Whether an operator carries the twist of its lattice, and the symmetries that it then has."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.lattices.periodic_images import nearest_steps
from vmc.operators.algebra import Operator, Term, collected, gain_of
from vmc.operators.expansion import Expansion
from vmc.spaces.particles import ParticleSpace
from vmc.support.errors import InputError


class _Hops(NamedTuple):
    """Terms with the same symbols. The arrays have the axes (term, factor that moves a particle).

    steps, ties, laps: from the first such factor to the nearest image of each.
    """

    terms: list[Term]
    gains: np.ndarray
    steps: np.ndarray
    ties: np.ndarray
    laps: np.ndarray


def _hops(operator: Operator, lattice: Lattice) -> Iterator[_Hops]:
    assert lattice.crystal
    by_symbols: dict[tuple[str, ...], list[Term]] = defaultdict(list)
    for term in operator.terms:
        by_symbols[tuple(symbol for symbol, _ in term.factors)].append(term)
    for symbols, terms in by_symbols.items():
        if (gains := np.array([*map(gain_of, symbols)])).any():
            sites = np.array([[site for _, site in term.factors] for term in terms])[:, gains != 0]
            first, others = sites[:, 0].repeat(sites.shape[1]), sites.ravel()
            steps, ties = nearest_steps(lattice.crystal, first, others)
            arrays = steps, ties & lattice.has_phase, lattice.twisted_laps(first, others, steps)
            yield _Hops(terms, gains[gains != 0], *(x.reshape(*sites.shape, -1) for x in arrays))


def check_phases(operator: Operator, lattice: Lattice | None) -> None:
    """Refuse a term that crosses a twisted boundary, and yet has the phase of all its copies."""
    if lattice is None or lattice.twist is None or lattice.own_phases:
        return
    for terms, gains, steps, ties, laps in _hops(collected(operator), lattice):
        is_crossing = abs(np.exp(1j * (laps @ lattice.twist) @ gains) - 1) > 1e-9
        couplings = np.array([term.coupling / abs(term.coupling) for term in terms])
        shapes = np.unique(steps.reshape(len(terms), -1).round(6) + 0, axis=0, return_inverse=True)
        for shape in range(len(shapes[0])):
            copies = np.flatnonzero((shapes[1] == shape) & ~ties.any(axis=(1, 2)))
            is_mixed = is_crossing[copies].any() and not is_crossing[copies].all()
            if is_mixed and np.allclose(
                couplings[copies], couplings[copies[0]], rtol=0, atol=1e-12
            ):
                term = terms[copies[is_crossing[copies]][0]]
                raise InputError(
                    f"The lattice has a twist, and H does not: {term} crosses the boundary with no "
                    "phase. Write the hopping with vmc.term, which adds the phase, or give the "
                    "lattice own_phases = true to take H as written."
                )


def check_twist_is_felt(operator: Operator, lattice: Lattice | None) -> None:
    """Refuse a whole Hamiltonian in which no particle crosses some twisted axis."""
    if lattice is None or lattice.twist is None or lattice.own_phases:
        return
    assert lattice.crystal
    # A hop may have wound round an axis of one cell, or to its own image, and left no trace.
    is_unfelt, is_thin = lattice.has_phase, abs(lattice.crystal.periods).sum(axis=1) == 1
    for hops in _hops(operator, lattice):
        if lattice.double_bonds is True and not hops.steps.round(6).any(axis=(1, 2)).all():
            return
        is_unfelt = is_unfelt & ~(is_thin | (hops.ties | (hops.laps != 0)).any(axis=(0, 1)))
    if is_unfelt.any():
        raise InputError(
            f"No term feels the twist of axis {is_unfelt.argmax() + 1}, as none carries a particle "
            "across that boundary. Add a hop across it, or set that axis's twist to 0."
        )


def charge_of(term: Term) -> int:
    """How many particles it adds."""
    return sum(gain_of(symbol) for symbol, _ in term.factors)


class Untwisted:
    """H in the gauge where every bond has its share of the twist, and no boundary shows.

    gauge: the angle φ of each site. A term that adds q particles then carries exp(−iqφ), and so a
        translation multiplies it by a phase. If the twist is a multiple of 2π/q, as π is for
        pairing, a turn of all particles by one angle undoes that.
    modulus: that q, of which the number of particles changes by multiples. Otherwise it is 0.
    """

    def __init__(self, operator: Operator, space: ParticleSpace, lattice: Lattice) -> None:
        gauge = lattice.twist_across(lattice.positions)
        self.gauge = gauge.repeat(space.modes_per_site)
        terms = collected(operator).terms
        charges = 0 if space.numbers else math.gcd(*map(charge_of, terms))
        assert lattice.twist is not None
        is_multiple = np.allclose(np.exp(1j * charges * lattice.twist), 1, rtol=0, atol=1e-12)
        self.modulus = charges if is_multiple else 0
        by_charge: dict[int, list[Term]] = defaultdict(list)
        for term in terms:
            angle = sum(gain_of(symbol) * gauge[site] for symbol, site in term.factors)
            turned = term._replace(coupling=complex(term.coupling * np.exp(-1j * angle)))
            by_charge[charge_of(term) if self.modulus else 0].append(turned)
        self._parts = {q: Expansion(Operator(own), space) for q, own in by_charge.items()}

    def changed_by(self, permutation: np.ndarray) -> str | None:
        """What breaks the symmetry that sends mode i to `permutation[i]`."""
        turns = self.gauge[permutation] - self.gauge
        if not np.allclose(np.exp(1j * self.modulus * (turns - turns[0])), 1, rtol=0, atol=1e-9):
            return "the twist"
        for charge, part in self._parts.items():
            phase = np.exp(-1j * charge * turns[0])
            if term := part.changed_by(permutation, flip=False, phase=phase):
                return f"the term {term}"
        return None
