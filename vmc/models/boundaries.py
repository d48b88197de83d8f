"""What a periodic boundary does to a term: the twist's phase, and a site's own images."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from vmc.lattices.joinings import Places
from vmc.lattices.lattice import Lattice
from vmc.lattices.periodic_images import nearest_steps, shortest_jumps
from vmc.lattices.places import crystal_of
from vmc.operators.algebra import Operator, Term, collected, gain_of
from vmc.operators.spin_twist import SiteImage
from vmc.support.errors import InputError


def on_own_images(
    pattern: Operator, found: Places, text: str, is_twisted: bool
) -> list[tuple[Operator, np.ndarray]]:
    """The pattern for each way in which places hold a site twice, and the numbers of those places.

    On distinct sites the order of factors means nothing. So on one site they take the mean of all
    orders: Sˣᵢ Sʸⱼ becomes (SˣSʸ + SʸSˣ)/2. A hop c†ᵢ cⱼ becomes n.
    """
    first_alike = (found.sites[:, :, None] == found.sites[:, None]).argmax(axis=2)
    ways, way = np.unique(first_alike, axis=0, return_inverse=True)
    parts = []
    for number, slots in enumerate(ways.tolist()):
        terms = [x for term in pattern.terms for x in _orders(term, slots, text, is_twisted)]
        parts.append((collected(Operator(terms)), np.flatnonzero(way == number)))
    return parts


def _orders(term: Term, first_alike: list[int], text: str, is_twisted: bool) -> Iterator[Term]:
    """first_alike: for each site of the pattern, the first that falls on the same site.

    is_twisted: whether the images of a site differ, so that each factor has to keep its own.
    """
    words: list[list[str]] = [[] for _ in first_alike]
    for symbol, k in term.factors:
        words[k].append(symbol)
    gains = [sum(map(gain_of, word)) for word in words]
    for a, b in itertools.combinations(range(len(words)), 2):
        if first_alike[a] == first_alike[b] and gains[a] < 0 < gains[b]:
            raise InputError(
                f"operators = {text!r} removes a particle before it adds one, and a short periodic "
                "axis puts both on one site, where their order matters. Write the factors that add "
                "particles first, or list the sites to have the product as it stands."
            )
    movable = defaultdict(list)
    for k, first in enumerate(first_alike):
        if not gains[k]:
            movable[first].append(k)
    slots = [k for own in movable.values() for k in own]
    orders = list(itertools.product(*map(itertools.permutations, movable.values())))
    for order in orders:
        source = dict(zip(slots, itertools.chain(*order), strict=True))
        taken = ((k, source.get(k, k)) for k in range(len(words)))
        factors = ((s, own if is_twisted else k) for k, own in taken for s in words[own])
        yield Term(term.coupling / len(orders), tuple(factors))


def _gains(term: Term) -> dict[int, int]:
    """The particles that a product adds on each site of its pattern after the first, if any."""
    gains: dict[int, int] = defaultdict(int)
    for symbol, k in term.factors:
        gains[k] += gain_of(symbol)
    return {k: gain for k, gain in gains.items() if k and gain}


def _steps_to(found: Places, k: int) -> np.ndarray:
    assert found.steps is not None
    if k == 1:
        return found.steps
    assert found.further_steps is not None
    return found.further_steps[:, k - 2]


def site_images(lattice: Lattice, found: Places) -> np.ndarray:
    """The sites of these places, each as a `SiteImage` if the steps between them are known."""
    if found.steps is None:
        return found.sites
    further = range(1, found.sites.shape[1])
    angles = [
        0.0 * found.sites[:, 0],
        *(lattice.twist_across(_steps_to(found, k)) for k in further),
    ]
    return np.frompyfunc(SiteImage, 2, 1)(found.sites, np.transpose(angles))


def twist_phases(lattice: Lattice, found: Places, term: Term) -> np.ndarray:
    """The phase at each place, from the particles that a product carries across the boundary."""
    first, phases = found.sites[:, 0], np.ones(len(found.sites))
    for k, gain in _gains(term).items():
        one = lattice.boundary_phases(first, found.sites[:, k], _steps_to(found, k))
        phases = phases * one**-gain
    return phases


def with_steps(
    lattice: Lattice, found: Places, pattern: Operator, listed: np.ndarray | None
) -> Places:
    """Places that were given by their sites alone, with the steps to the nearest images.

    listed: the couplings, if the user has listed the sites.
    """
    carried = {k for term in pattern.terms for k in _gains(term)}
    if not carried:
        return found
    crystal, first, steps = crystal_of(lattice, "twist"), found.sites[:, 0], []
    for k, other in enumerate(found.sites.T[1:], 1):
        nearest, ties = nearest_steps(crystal, first, other)
        is_tied = (ties & lattice.has_phase).any(axis=1) & (k in carried)
        if is_tied.any():
            if listed is not None or not lattice.own_phases:
                raise _two_ways_round(found.sites[is_tied][0].tolist(), listed is not None)
            nearest[is_tied] = shortest_jumps(crystal, first[is_tied], other[is_tied]).vectors
        steps.append(nearest)
    found = Places(found.sites, steps[0], np.stack(steps, axis=1)[:, 1:])
    if listed is not None and lattice.own_phases is None:
        for term in pattern.terms:
            _check_lack_of_phases(found, listed, twist_phases(lattice, found, term))
    return found


def _two_ways_round(sites: list[int], is_listed: bool) -> InputError:
    other = "leave them out with within"
    if is_listed:
        other = "put the phases into the couplings and give the lattice own_phases = true"
    return InputError(
        f"The sites {sites} are equally near both ways round a twisted axis, so the term has two "
        f"possible phases there. Place it by shell or displacement, or {other}."
    )


def _check_lack_of_phases(found: Places, couplings: np.ndarray, phases: np.ndarray) -> None:
    """One real coupling, both across the boundary and away from it, cannot hold the twist."""
    crosses = abs(phases - 1) > 1e-9
    is_plain = not np.imag(couplings).any() and (couplings == couplings[0]).all()
    if crosses.any() and (crosses.all() or not is_plain):
        raise InputError(
            f"The sites {found.sites[crosses][0].tolist()} lie across a twisted boundary, and "
            "their coupling may or may not hold its phase already. Give the lattice own_phases = "
            "false to have the phase added, or own_phases = true to take the couplings as written."
        )


def check_crossings(lattice: Lattice, pattern: Operator, kept: Places, every: Places) -> None:
    """Refuse a term of which `double_bonds` has left out all that crosses a twisted axis."""

    def crossed(found: Places) -> np.ndarray:
        axes = np.zeros(len(lattice.has_phase), bool)
        for k in {k for term in pattern.terms for k in _gains(term)}:
            laps = lattice.twisted_laps(found.sites[:, 0], found.sites[:, k], _steps_to(found, k))
            axes |= laps.any(axis=0)
        return axes

    if (lost := crossed(every) & ~crossed(kept)).any():
        raise InputError(
            f"The term does not feel the twist of axis {lost.argmax() + 1}, as double_bonds leaves "
            "out every bond across it. Set double_bonds = true, or set that axis's twist to 0."
        )
