"""One realisation of disorder in any Hamiltonian on a lattice."""

from typing import Literal

import numpy as np

from vmc.models.common_terms import Vector, components
from vmc.models.terms import pattern_of, placed
from vmc.operators.algebra import Operator, Term, total
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.checks import AtLeastZero, Decay, Index, Real, checked
from vmc.support.errors import InputError

Distribution = Literal["uniform", "normal", "binary"]

# Each has random numbers of its own, so that adding one kind of disorder changes no other.
# So has each size, since a fit over sizes takes them to be independent.
FIELDS, BONDS, VACANCIES, POTENTIALS = range(4)


@checked
def disordered(
    hamiltonian: LatticeHamiltonian,
    *,
    seed: Index = 0,
    field: Vector = 0.0,
    bonds: AtLeastZero = 0.0,
    bond_mean: Real = 1.0,
    dilution: Decay = 0.0,
    distribution: Distribution = "uniform",
    potential: AtLeastZero | None = None,
) -> LatticeHamiltonian:
    """The Hamiltonian with random fields, random bonds or vacancies.

    seed: picks the realisation, and nothing else. Each size has its own.
    field: adds −Σ field · uᵢ Sᶻᵢ with random uᵢ. Three numbers give an independent field along each
        axis.
    bonds, bond_mean: all terms on the same two or more sites are multiplied by `bond_mean` +
        `bonds` · u.
    dilution: the share of the sites that are removed with their terms. The others are numbered
        anew, in the same order.
    distribution: of each u. It is "uniform" from −1 to 1, "normal", or "binary" for ±1.
    potential: adds Σ potential · uᵢ nᵢ.
    """

    def generator(stream: int) -> np.random.Generator:
        return np.random.default_rng([seed, stream, hamiltonian.n_sites])

    def drawn(stream: int, shape: tuple[int, ...]) -> np.ndarray:
        rng = generator(stream)
        if distribution == "normal":
            return rng.normal(size=shape)
        uniform = rng.uniform(-1, 1, shape)
        return np.copysign(1, uniform) if distribution == "binary" else uniform

    def joined(term: Term) -> tuple[int, ...]:
        return tuple(sorted({site for _, site in term.factors}))

    terms, sites = hamiltonian.operator.terms, np.arange(hamiltonian.n_sites)
    groups = sorted({group for group in map(joined, terms) if len(group) > 1})
    scales = (bond_mean + bonds * drawn(BONDS, (len(groups),))).tolist()
    scale = dict(zip(groups, scales, strict=True))
    parts = [Operator(Term(t.coupling * scale.get(joined(t), 1), t.factors) for t in terms)]
    for axis, width in components(field):
        fields = width * drawn(FIELDS, (len(sites), 3))[:, axis]
        parts.append(placed(pattern_of("S" + "xyz"[axis], 1), sites[:, None], -fields))
    if potential:
        energies = potential * drawn(POTENTIALS, (len(sites),))
        parts.append(placed(pattern_of("n", 1), sites[:, None], energies))
    if not (vacancies := round(dilution * len(sites))):
        if dilution:
            raise InputError(
                f"dilution = {dilution:g} rounds to none of the {len(sites)} sites. Use at least "
                f"{1 / len(sites):.3g} or more sites to remove one, or 0 to keep all."
            )
        return hamiltonian.replaced(operator=total(parts))
    kept = np.sort(generator(VACANCIES).permutation(sites)[vacancies:])
    return _on_sites(hamiltonian, total(parts), kept)


def _on_sites(
    hamiltonian: LatticeHamiltonian, operator: Operator, kept: np.ndarray
) -> LatticeHamiltonian:
    if len(kept) < 2:
        raise InputError(f"The dilution leaves {len(kept)} of the sites. Use a smaller one.")
    number = {site: new for new, site in enumerate(kept.tolist())}

    def remaining(operator: Operator) -> Operator:
        return Operator(
            Term(coupling, tuple((symbol, number[site]) for symbol, site in factors))
            for coupling, factors in operator.terms
            if all(site in number for _, site in factors)
        )

    constraints = [left for each in hamiltonian.constraints if (left := each.on(remaining))]
    removed = np.setdiff1d(np.arange(hamiltonian.n_sites), kept).tolist()
    lattice = hamiltonian.lattice.without(removed) if hamiltonian.lattice else len(kept)
    if hamiltonian.space.has_particles:
        return hamiltonian.replaced(operator=remaining(operator), lattice=lattice)
    return hamiltonian.replaced(
        operator=remaining(operator),
        lattice=lattice,
        spin=(hamiltonian.space.values[kept, -1] / 2).tolist(),
        constraints=constraints,
        moves=remaining(hamiltonian.own_moves) if hamiltonian.own_moves and constraints else None,
    )
