"""What the Hamiltonians of spins and of particles share: terms, matrix elements and sectors."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

import numpy as np

from ansatz.core.particle_signs import ParticleImages
from vmc.lattices.crystal import Crystal, smallest_repeat
from vmc.lattices.lattice import Lattice, check_site_count
from vmc.operators.algebra import Operator
from vmc.operators.constraints import Constraint, ConstraintSet
from vmc.operators.expansion import Expansion, Product
from vmc.operators.matrix_elements import MatrixElements, tabulate
from vmc.operators.protocol import AnyHamiltonian, too_many_terms
from vmc.operators.spin_estimator import SpinEstimator
from vmc.operators.traced import TracedSum
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import Table

# What `left_open` is if the space is to be the lowest sector alone, whatever the model.
ONE_SECTOR = ("default", "lowest")


class LatticeHamiltonian(AnyHamiltonian):
    """A sum of products of operators on sites, each of which has a few levels.

    conserves_sz: whether H keeps the sum over a configuration, which is Sᶻ or a number.
    sector_key: the key under [hamiltonian] that names its sector.
    space_keys: the keys of [hamiltonian] that say what the sites hold.
    """

    space: SpinSpace
    operator: Operator
    expansion: Expansion
    elements: MatrixElements
    conserves_sz: bool
    sector_key: str
    space_keys: Table
    constraint_set: ConstraintSet
    constraints: Sequence[Constraint] = ()
    own_moves: Operator | None = None

    @property
    def requested_sz(self) -> float | str | None:
        return self.space_keys.get("total_sz")

    @property
    def conserved(self) -> list[str]:
        """What H conserves on each site's own space, in words."""
        raise NotImplementedError

    def has_space_of(self, other: "LatticeHamiltonian") -> bool:
        are_alike = self.space.unconstrained() == other.space.unconstrained()
        return are_alike and self.constraint_set.forms == other.constraint_set.forms

    @property
    def has_sz_sectors(self) -> bool:
        return False

    @property
    def smallest_sz(self) -> float:
        return self.space.highest_sz % 1

    def replaced(self, **changes: Any) -> Self:
        """A new one, with these arguments changed."""
        raise NotImplementedError

    def constrained(self, *constraints: Constraint, moves: Operator | None = None) -> Self:
        """PHP, where P keeps the configurations that meet these constraints too.

        moves: an operator whose terms change spins as the chains should. By default those of H do.
        """
        every = [*self.constraints, *constraints]
        return self.replaced(constraints=every, moves=moves or self.own_moves)

    @property
    def constraints_single_out_z(self) -> bool:
        """Whether its constraints allow no rotation of the spins but those about z."""
        return bool(self.constraints)

    def with_twist(self, operator: Operator) -> Operator:
        """Further terms as they enter H. Those of particles have their phases already."""
        return operator

    def restricting(self, operator: Operator) -> Self:
        """POP for a Hermitian O, with P the projector on this space, which O may leave."""
        raise NotImplementedError

    def changed_by(self, permutation: np.ndarray, flip: bool) -> str | None:
        """What breaks the symmetry that sends site i to `permutation[i]`, and s to −s if `flip`."""
        raise NotImplementedError

    def sectors(self) -> Iterator[Any]:
        """The values of the conserved number that hold a state."""
        raise NotImplementedError

    def in_sector(self, sector: Any) -> Self:
        """The same operator in one of its `sectors`."""
        raise NotImplementedError

    def _keep_moves_within(self, space: SpinSpace) -> None:
        self.elements, self.traceless_elements = (
            dataclasses.replace(each, moves=space.guarded(each.moves, keeps_sz=False))
            for each in (self.elements, self.traceless_elements)
        )

    def _tabulate(self) -> None:
        self.expansion = Expansion(self.operator, self.space)
        if term := self.expansion.not_hermitian():
            raise InputError(
                f"The Hamiltonian is not Hermitian: the term {term} lacks its conjugate. Add the "
                "conjugate term (term.dagger() in Python, add_conjugate = true in a config)."
            )
        self.conserves_sz = not self.expansion.breaks_conservation_of("Sz")
        self.elements = tabulate(self.expansion, self.space, self.conserves_sz)

    def _mean_diagonal(self, configs: np.ndarray) -> float:
        chunks = np.array_split(configs, math.ceil(len(configs) / 64))
        return float(np.concatenate([self.elements.diagonal(x).real for x in chunks]).mean())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.operator!r}; {self.space})"

    def __add__(self, other: Any) -> Self:
        if isinstance(other, TracedSum):
            return NotImplemented
        other = self.with_twist(other) if isinstance(other, Operator) else other
        return self.replaced(operator=self.operator + other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Self:
        return self + -other

    @functools.cached_property
    def repeat(self) -> np.ndarray | None:
        """The edges of the smallest cell over which it repeats, or None without translations."""
        if not (crystal := self.crystal):
            return None
        return smallest_repeat(crystal, lambda moved: not self.changed_by(moved, flip=False))

    @property
    def crystal(self) -> Crystal | None:
        """The cells of its lattice, if that has any."""
        return self.lattice.crystal if self.lattice else None

    @property
    def particle_images(self) -> ParticleImages | None:
        """What a symmetry does beside permuting a configuration, which for spins is nothing."""
        return None

    def _recipe_with(self, sector: Any) -> Table | None:
        if not self.recipe:
            return None
        return self.recipe | {"hamiltonian": self.recipe["hamiltonian"] | {self.sector_key: sector}}

    @property
    def sector_keys(self) -> Table:
        sector = self.sector
        return {} if sector is None else {self.sector_key: np.array(sector).tolist()}

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether H is symmetric under s → −s."""
        return not self.changed_by(np.arange(self.space.n_sites), flip=True)

    @property
    def is_complex(self) -> bool:
        """Whether any matrix element is."""
        return np.iscomplexobj(self.elements.move_terms.coefficients)

    @property
    def constant(self) -> float:
        """Tr H / dim over all configurations."""
        return self.expansion.coefficients.get((), 0j).real

    @functools.cached_property
    def traceless_elements(self) -> MatrixElements:
        """The elements of H − E∞."""
        if not self.constant:
            return self.elements
        return tabulate(self.expansion, self.space, self.conserves_sz, traceless=True)

    @functools.cached_property
    def term_norms(self) -> dict[Product, float]:
        """The norm of each term."""
        norms = abs(self.expansion.basis.matrices).max(axis=(1, 2)).tolist()
        return {
            product: math.prod((norms[index] for _, index in product), start=abs(coefficient))
            for product, coefficient in self.expansion.coefficients.items()
        }

    @functools.cached_property
    def energy_scale(self) -> float:
        """The largest summed norm of the terms on one site: about the cost of disturbing it."""
        per_site = np.zeros(self.space.n_sites)
        for product, norm in self.term_norms.items():
            for site, _ in product:
                per_site[site] += norm
        return float(per_site.max()) or 1.0

    @functools.cached_property
    def off_diagonal_norm(self) -> float:
        """The summed norm of the terms that move spins."""
        shifts = self.expansion.basis.shifts.tolist()
        return sum(
            norm
            for product, norm in self.term_norms.items()
            if any(shifts[index] for _, index in product)
        )

    def scale_of(self, energy_less_constant: float) -> float:
        """The size of an energy E − E∞, which neither a constant nor a huge diagonal term inflates.

        It is the smaller of |E − E∞| and the summed norm of any off-diagonal terms.
        """
        sizes = abs(energy_less_constant), self.off_diagonal_norm
        return min((size for size in sizes if size), default=self.energy_scale)

    def estimator(self, terms: int | None = None) -> SpinEstimator:
        if terms and terms > len(self.elements.moves):
            raise too_many_terms(terms, len(self.elements.moves))
        return SpinEstimator(self.traceless_elements, terms)


def on_lattice(hamiltonian: Any) -> LatticeHamiltonian | None:
    """The same Hamiltonian if it has matrix elements between configurations, or else None."""
    return hamiltonian if isinstance(hamiltonian, LatticeHamiltonian) else None


def with_sites(hamiltonian: AnyHamiltonian) -> LatticeHamiltonian:
    """As `on_lattice`, for what cannot be done with real coordinates."""
    if not isinstance(hamiltonian, LatticeHamiltonian):
        raise InputError(
            f"The state is one of {hamiltonian.space}, and this needs spins. Measure functions of "
            "its coordinates instead."
        )
    return hamiltonian


def with_open_sector(hamiltonian: AnyHamiltonian) -> LatticeHamiltonian | None:
    """The same Hamiltonian if it conserves a number that is left open, and otherwise None."""
    return cast(LatticeHamiltonian, hamiltonian) if hamiltonian.left_open else None


def site_count(operators: list[Operator], lattice: Lattice | int | None) -> int:
    highest, term = max(
        ((site, term) for each in operators for term in each.terms for _, site in term.factors),
        key=lambda pair: pair[0],
        default=(0, None),
    )
    n_sites = lattice.n_sites if isinstance(lattice, Lattice) else lattice or highest + 1
    check_site_count("The number of sites", n_sites, n_sites)
    if highest >= n_sites:
        raise InputError(
            f"The term {term} acts on site {highest}, but the sites are 0 to {n_sites - 1}. "
            "Correct the site, or use a larger lattice."
        )
    return n_sites
