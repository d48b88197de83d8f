"""The operator whose spectrum is wanted, at each wave vector or on each site."""

import dataclasses
import itertools
import re
from collections import defaultdict
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from vmc.lattices.lattice import Lattice
from vmc.lattices.periodic_images import nearest_steps
from vmc.lattices.zone import wave_vectors
from vmc.models.terms import pattern_of, placed
from vmc.observables.spins import check_sites
from vmc.operators.algebra import ADJOINTS, ANNIHILATORS, Operator, Term
from vmc.operators.expansion import Expansion, on_modes
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.spectra.words import Word, as_words, particles_added
from vmc.support.checks import pick
from vmc.support.errors import InputError

By = Literal["momentum", "site"]

SPECTRAL_FUNCTION = "A"
# Names for the sum of several spectra, in lower case.
SUMS = {"s": ["Sx", "Sy", "Sz"], "transverse": ["Sx", "Sy"]}


class Part(NamedTuple):
    """At each point, the operator Σ coefficients[point, w] words[w].

    sign: −1 where frequencies count downwards, as for the removal of a particle in A(k, ω).
    """

    words: list[Word]
    coefficients: Complex[np.ndarray, "points words"]
    sign: int = 1


@dataclasses.dataclass(frozen=True)
class Probed:
    """The spectrum is the sum of those of its `parts`. A point is a wave vector or a site."""

    name: str
    parts: list[Part]
    wave_vectors: Float[np.ndarray, "points axes"] | None
    sites: list[int] | None

    @property
    def points(self) -> int:
        return len(self.parts[0].coefficients)


def usual_operator(hamiltonian: LatticeHamiltonian) -> str:
    return "Sz" if hamiltonian.space.can_turn_spins else "n"


def usual_by(hamiltonian: LatticeHamiltonian) -> By:
    crystal = hamiltonian.lattice.crystal if hamiltonian.lattice else None
    return "momentum" if crystal and crystal.periodic.any() else "site"


def probed(
    hamiltonian: LatticeHamiltonian, operator: str | Operator, name: str | None, by: By | None
) -> Probed:
    """operator: a sum of local terms, a name, or the text of an operator on one site."""
    _check_space(hamiltonian)
    lattice = hamiltonian.lattice
    crystal = lattice.crystal if lattice else None
    if by == "momentum" and not crystal:
        raise InputError("Momenta need a whole lattice of unit cells. Ask for sites instead.")
    is_by_site = (by or usual_by(hamiltonian)) == "site"
    if isinstance(operator, str):
        name, operators = _named(hamiltonian, operator.strip())
    else:
        name, operators = name or "the operator", [(operator, 1)]
    places = [_by_place(hamiltonian, each, name) for each, _ in operators]
    signs = [sign for _, sign in operators]
    if lattice is None or crystal is None or is_by_site:
        sites = sorted({place[0] for each in places for place in each})
        factors = [np.equal.outer(sites, [place[0] for place in each]) for each in places]
        return Probed(name, list(map(_part, places, factors, signs)), None, sites)
    vectors, added = wave_vectors(crystal), particles_added(next(iter(_first(places[0]))))
    if added and lattice.twist is not None:
        vectors = vectors - added * lattice.twist_across(np.eye(vectors.shape[1]))
    factors = [np.exp(-1j * vectors @ _centres(lattice, [*each]).T) for each in places]
    if name == SPECTRAL_FUNCTION:  # The particle is added with the momentum that it is removed at.
        factors = [x.conj() if sign > 0 else x for x, sign in zip(factors, signs, strict=True)]
    factors = [x / hamiltonian.n_sites**0.5 for x in factors]
    return Probed(name, list(map(_part, places, factors, signs)), vectors, None)


def summed(hamiltonian: LatticeHamiltonian, operator: Operator) -> Probed:
    """The whole operator over √N, as one point."""
    _check_space(hamiltonian)
    places = _by_place(hamiltonian, operator, "∂H")
    factors = np.full((1, len(places)), hamiltonian.n_sites**-0.5)
    return Probed("∂H", [_part(places, factors, 1)], None, [0])


def _check_space(hamiltonian: LatticeHamiltonian) -> None:
    if hamiltonian.space.boson_stride:
        raise InputError("Fermions beside bosons have no spectra here. Compare sectors instead.")


def _first(places: dict[tuple[int, ...], dict[Word, complex]]) -> dict[Word, complex]:
    return next(iter(places.values()))


def _named(hamiltonian: LatticeHamiltonian, text: str) -> tuple[str, list[tuple[Operator, int]]]:
    """The name as it is printed, and the operator and the sign of each part."""
    space, sites = hamiltonian.space, np.arange(hamiltonian.n_sites)[:, None]

    def everywhere(symbols: str, coupling: float = 1.0) -> Operator:
        return placed(pattern_of(symbols, 1), sites, coupling)

    if re.search(r"[a-zA-Z]\(\s*\d", text):
        raise InputError(f"An operator on named sites needs a name. Write NAME={text}.")
    if text.isidentifier():
        pick("The operator", text, ["S", "transverse", SPECTRAL_FUNCTION, *ADJOINTS])
    if text.casefold() != SPECTRAL_FUNCTION.casefold():
        return text, [(everywhere(each), 1) for each in SUMS.get(text.casefold(), [text])]
    if not space.has_particles:
        raise InputError(
            "A(k, ω) adds and removes a particle, and the sites hold spins. Use Sz, S or "
            "transverse."
        )
    adding = [symbol for symbol in ANNIHILATORS if symbol in space.operators]
    share = len(adding) ** -0.5  # The mean over both spins.
    removing = [(everywhere(ANNIHILATORS[symbol], share), -1) for symbol in adding]
    return SPECTRAL_FUNCTION, removing + [(everywhere(symbol, share), 1) for symbol in adding]


def _by_place(
    hamiltonian: LatticeHamiltonian, operator: Operator, name: str
) -> dict[tuple[int, ...], dict[Word, complex]]:
    """The words on each set of sites. The site of a term's first factor comes first."""
    space, check = hamiltonian.space, Expansion(Operator(), hamiltonian.space)
    check_sites(name, operator, space)
    terms: dict[tuple[int, ...], list[Term]] = defaultdict(list)
    for term in operator.terms:
        if not np.isfinite(term.coupling):
            raise InputError(f"The term {term} is not finite. Use a finite coupling.")
        for part in on_modes(term, space, may_be_odd=True):
            list(check.products(part))  # It refuses a symbol that the sites do not have.
        if term.factors:  # A constant excites nothing.
            terms[tuple(dict.fromkeys(site for _, site in term.factors))].append(term)
    places = {place: words for place, own in terms.items() if (words := as_words(Operator(own)))}
    if not places:
        raise InputError(f"The operator {name} acts on no site. Give it a term that does.")
    if len({particles_added(word) for words in places.values() for word in words}) > 1:
        raise InputError(
            f"The terms of {name} add different numbers of particles. Take the spectrum of each "
            "kind in turn, or use A for adding and removing one."
        )
    _check_keeps_species(hamiltonian, [word for own in places.values() for word in own], name)
    return places


def _check_keeps_species(hamiltonian: LatticeHamiltonian, words: list[Word], name: str) -> None:
    """Their numbers are held as constraints, which would project such an operator to zero."""
    if not isinstance(hamiltonian, ParticleHamiltonian) or not hamiltonian.shares:
        return
    for part, word in itertools.product(map(set, hamiltonian.species), words):
        if particles_added(tuple(factor for factor in word if factor[1] in part)):
            raise InputError(
                f"The operator {name} changes the numbers of the species, {hamiltonian.shares}, "
                "and a spectrum cannot leave them. For the gap, compare runs with other `species`."
            )


def _centres(lattice: Lattice, places: list[tuple[int, ...]]) -> Float[np.ndarray, "places axes"]:
    """The mean position of the sites of each place, also across a periodic boundary."""
    assert lattice.crystal
    owners = np.repeat(np.arange(len(places)), [*map(len, places)])
    firsts = np.array([place[0] for place in places])
    steps, _ = nearest_steps(lattice.crystal, firsts[owners], np.concatenate(places))
    centres = lattice.crystal.positions[firsts]
    np.add.at(centres, owners, steps / np.bincount(owners)[owners, None])
    return centres


def _part(
    places: dict[tuple[int, ...], dict[Word, complex]], factors: np.ndarray, sign: int
) -> Part:
    """factors: of each place at each point, with axes (point, place)."""
    words = list(dict.fromkeys(word for own in places.values() for word in own))
    columns = {word: column for column, word in enumerate(words)}
    coefficients = np.zeros((len(factors), len(words)), complex)
    for factor, own in zip(factors.T, places.values(), strict=True):
        for word, share in own.items():
            coefficients[:, columns[word]] += share * factor
    return Part(words, coefficients, sign)
