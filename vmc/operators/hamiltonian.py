"""The Hamiltonian of spins: a Hermitian operator on a definite space."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from jaxtyping import Array
from pydantic import Field

from ansatz.core.particle_signs import ParticleImages
from ansatz.core.wavefunction import Wavefunction
from vmc.lattices.crystal import Crystal, smallest_repeat
from vmc.lattices.lattice import Lattice, check_site_count
from vmc.operators.algebra import Operator
from vmc.operators.constraints import Constraint, ConstraintSet, as_conditions
from vmc.operators.expansion import Expansion, Product
from vmc.operators.matrix_elements import MatrixElements, rows_by_move, tabulate
from vmc.operators.move_choice import choose_chains, next_odd
from vmc.operators.protocol import AnyHamiltonian, MarkovChain, MoveChoice, too_many_terms
from vmc.operators.spin_estimator import SpinEstimator
from vmc.operators.traced import TracedSum
from vmc.spaces.restricted import RestrictedSpace
from vmc.spaces.spins import SpinSpace
from vmc.support.checks import Count, Real, Spin, checked
from vmc.support.errors import InputError
from vmc.support.tables import Table

SiteSpins = Spin | Annotated[list[Spin], Field(min_length=1), "a list of them, such as [0.5, 1]"]
Constraints = Annotated[list[Constraint], "a list of vmc.Constraint"]
TotalSz = Real | Literal["any", "lowest"] | None
# What names a sector: a total Sᶻ, a number of particles, or the numbers with spin up and down.
Charge = float | tuple[int, int]
# What `left_open` is if the space is to be the lowest sector alone, whatever the model.
ONE_SECTOR = ("default", "lowest")


class Hamiltonian:
    """An operator of spins, checked and bound to its sites and to a sector of Sᶻ.

    An operator that is not Hermitian, or that leaves the sector, is refused. `hamiltonian +
    operator` adds terms.

    lattice: a lattice or a number of sites. By default it reaches to the highest site that is
        named.
    spin: that of all sites. A list repeats over the sites, so [0.5, 1] makes a ferrimagnetic chain.
    total_sz: the sector, if H conserves Sᶻ. By default, or with "lowest", it is that of the lowest
        state. "any" lets a model of your own span all sectors.
    constraints, moves: as in `constrained`.
    """

    # It knows no closed form, and runs no code of the user's.
    exact_energy = None
    fingerprint = ""
    # The tables [lattice] and [hamiltonian] that build it, if it has a name or a config.
    recipe: Table | None = None
    # The key under [hamiltonian] that names its sector.
    sector_key = "total_sz"

    @checked
    def __init__(
        self,
        operator: Operator,
        lattice: Lattice | Count | None = None,
        spin: SiteSpins = 0.5,
        total_sz: TotalSz = None,
        *,
        constraints: Constraints | None = None,
        moves: Operator | None = None,
    ) -> None:
        self.operator, self.constraints, self.own_moves = operator, constraints or [], moves
        self.lattice = lattice if isinstance(lattice, Lattice) else None
        self.requested_sz = total_sz
        if moves and not constraints:
            raise InputError("moves are those of a constrained space. Add a constraint too.")
        others = [each for constraint in self.constraints for each in constraint.operators]
        n_sites = site_count([operator, moves or Operator(), *others], lattice)
        self.space = _space(
            n_sites, spin, None if isinstance(total_sz, str) else total_sz, self.constraints
        )
        self.constraint_set = ConstraintSet(self.constraints, self.space)
        if moves and not any(rows_by_move(Expansion(moves, self.space.site_levels))):
            raise InputError("What moves lists changes no spin. Use X, Sp or Sm, or remove it.")
        if self.lattice and self.lattice.twist is not None:
            raise InputError("twist is for fermions and bosons, and these are spins. Remove it.")
        self.expansion = self._hermitian_expansion()
        offender = self.expansion.breaks_conservation_of("Sz")
        if offender and self.space.total_sz is not None:
            raise InputError(
                f"total_sz = {total_sz:g} fixes a sector, but the term {offender} leaves it. "
                "Remove total_sz, or the terms that change Sz."
            )
        self.elements = tabulate(self.expansion, self.space, conserves_sz=not offender)
        self.conserves_sz = not offender
        if total_sz is None and self.has_sz_sectors:
            # It stands in for the lowest sector, which is looked for once a state is wanted.
            self.space = dataclasses.replace(self.space, total_sz=next(self.sectors(), None))
        self.space.first_config()  # Constraints that contradict each other fail here.

    def _hermitian_expansion(self) -> Expansion:
        expansion = Expansion(self.operator, self.space)
        if term := expansion.not_hermitian():
            raise InputError(
                f"The Hamiltonian is not Hermitian: the term {term} lacks its conjugate. Add the "
                "conjugate term (term.dagger() in Python, add_conjugate = true in a config)."
            )
        return expansion

    def __repr__(self) -> str:
        return f"Hamiltonian({self.operator!r}; {self.space})"

    def __add__(self, other: Any) -> "Hamiltonian":
        if isinstance(other, TracedSum):
            return NotImplemented
        return self.replaced(operator=self.operator + other)

    __radd__ = __add__

    def replaced(self, **changes: Any) -> "Hamiltonian":
        """A new one, with these arguments changed."""
        arguments = {
            "operator": self.operator,
            "lattice": self.lattice or self.n_sites,
            "spin": np.array(self.space.spin).tolist(),
            "total_sz": self.requested_sz,
            "constraints": self.constraints,
            "moves": self.own_moves,
        }
        return Hamiltonian(**arguments | changes)

    def constrained(self, *constraints: Constraint, moves: Operator | None = None) -> "Hamiltonian":
        """PHP, where P keeps the configurations that meet these constraints too.

        moves: an operator whose terms change spins as the chains should. By default those of H do.
        """
        every = [*self.constraints, *constraints]
        return self.replaced(constraints=every, moves=moves or self.own_moves)

    def restricting(self, operator: Operator) -> "Hamiltonian":
        """POP for a Hermitian O, with P the projector on this space, which O may leave."""
        restricted = self.replaced(operator=operator, total_sz="any", moves=None)
        restricted.space = space = self.space
        if space.total_sz is not None and not restricted.conserves_sz:
            guarding = RestrictedSpace(
                **{x.name: getattr(space, x.name) for x in dataclasses.fields(space)}
            )
            for name in ("elements", "traceless_elements"):
                elements = getattr(restricted, name)
                moves = guarding.guarded(elements.moves, keeps_sz=False)
                setattr(restricted, name, dataclasses.replace(elements, moves=moves))
        return restricted

    def changed_by(self, permutation: np.ndarray, flip: bool) -> str | None:
        """What breaks the symmetry that sends site i to `permutation[i]`, and s to −s if `flip`."""
        levels = np.array(self.space.site_levels)
        if (levels[permutation] != levels).any():
            return "the pattern of spins"
        if term := self.expansion.changed_by(permutation, flip):
            return f"the term {term}"
        constraint = self.constraint_set.changed_by(permutation, flip)
        return f"the constraint {constraint}" if constraint else None

    @functools.cached_property
    def repeat(self) -> np.ndarray | None:
        """The edges of the smallest cell over which it repeats, or None without translations."""
        if not (crystal := self.crystal):
            return None
        return smallest_repeat(crystal, lambda moved: not self.changed_by(moved, False))

    def __sub__(self, other: Any) -> "Hamiltonian":
        return self + -other

    @property
    def n_sites(self) -> int:
        return self.space.n_sites

    @property
    def crystal(self) -> Crystal | None:
        """The cells of its lattice, if that has any."""
        return self.lattice.crystal if self.lattice else None

    @property
    def particle_images(self) -> ParticleImages | None:
        """What a symmetry does beside permuting a configuration, which for spins is nothing."""
        return None

    @property
    def has_sz_sectors(self) -> bool:
        """Whether H moves spins, and never from one total Sᶻ to another."""
        return self.conserves_sz and len(self.elements.moves) > 0

    @property
    def smallest_sz(self) -> float:
        return self.space.highest_sz % 1

    @property
    def left_open(self) -> str | None:
        """What the user gave for a number that H conserves, if that names no one sector."""
        if not self.has_sz_sectors or not isinstance(self.requested_sz, str | None):
            return None
        return self.requested_sz or "default"

    @property
    def sector(self) -> Charge | None:
        """That of its space, or None if no number is fixed."""
        return self.space.total_sz

    def sectors(self) -> Iterator[Any]:
        """Those that hold a state, the least polarised first, and up before down."""
        every = np.arange(-self.space.highest_sz, self.space.highest_sz + 0.5).tolist()
        for total_sz in sorted(every, key=lambda total_sz: (abs(total_sz), -total_sz)):
            space = dataclasses.replace(self.space, total_sz=total_sz)
            if not space.is_constrained or space.dimension:
                yield total_sz

    def in_sector(self, sector: Any) -> "Hamiltonian":
        """The same operator in one of its `sectors`."""
        narrowed = copy.copy(self)
        narrowed.space = dataclasses.replace(self.space, total_sz=sector)
        narrowed.requested_sz = sector
        narrowed.recipe = self._recipe_with(sector)
        return narrowed

    def _recipe_with(self, sector: Any) -> Table | None:
        if not self.recipe:
            return None
        return self.recipe | {"hamiltonian": self.recipe["hamiltonian"] | {self.sector_key: sector}}

    @property
    def sector_keys(self) -> Table:
        """Its sector, as the key of a config. It is empty if no number is fixed."""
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
    def infinite_temperature_energy(self) -> float:
        """The same within any constraints, where past a few thousand states it is an estimate."""
        if not (isinstance(self.space, RestrictedSpace) and self.space.is_constrained):
            return self.constant
        examples = dataclasses.replace(self.space, total_sz=None).examples()
        chunks = np.array_split(examples, math.ceil(len(examples) / 64))
        return float(np.concatenate([self.elements.diagonal(x).real for x in chunks]).mean())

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

    def markov_chain(
        self, moves: MoveChoice, sweep_size: int | None, step_size: float | None
    ) -> MarkovChain:
        if step_size:
            raise InputError("step_size is for real coordinates, not for spins. Remove it.")
        sweep_size = sweep_size or next_odd(self.n_sites)
        own = None
        if self.own_moves:
            own = [
                row
                for row in rows_by_move(Expansion(self.own_moves, self.space.site_levels))
                if row
            ]
        is_even = not self.constraint_set.changed_by(np.arange(self.n_sites), flip=True)
        chains = choose_chains(self.space, self.elements, moves, sweep_size, own, is_even)
        return MarkovChain(chains, sweep_size)

    def check_whole(self) -> None:
        """Refuse what a further term could have mended, now that none will come."""

    def check_wavefunction(self, psi: Wavefunction, config: Array, is_drawn: bool) -> None:
        """Any function of spins will do."""


def with_open_sector(hamiltonian: AnyHamiltonian) -> Hamiltonian | None:
    """The same Hamiltonian if it conserves a number that is left open, and otherwise None."""
    return hamiltonian if isinstance(hamiltonian, Hamiltonian) and hamiltonian.left_open else None


def as_hamiltonian(hamiltonian: Any) -> AnyHamiltonian:
    if isinstance(hamiltonian, Operator):
        return Hamiltonian(hamiltonian)
    if isinstance(hamiltonian, TracedSum):
        raise InputError("Only vmc.energy takes couplings that JAX traces. Use plain numbers here.")
    if not isinstance(hamiltonian, AnyHamiltonian):
        raise InputError(
            f"hamiltonian is a {type(hamiltonian).__name__}, not a Hamiltonian or an operator. "
            "Build one with vmc.models or from vmc.X, vmc.Z and the like."
        )
    if isinstance(hamiltonian, Hamiltonian):
        hamiltonian.check_whole()
    return hamiltonian


def _space(
    n_sites: int, spin: float | list[float], total_sz: float | None, constraints: list[Constraint]
) -> SpinSpace:
    if n_sites % np.size(spin):
        raise InputError(
            f"spin has {np.size(spin)} values, which do not repeat evenly over {n_sites} sites. "
            "Give one for each site of the cell, or of the lattice."
        )
    each = np.resize(spin, n_sites).tolist()
    if len(set(each)) == 1 and not constraints:
        return SpinSpace(n_sites, each[0], total_sz)
    free = RestrictedSpace(n_sites, tuple(each) if len(set(each)) > 1 else each[0], total_sz)
    return dataclasses.replace(free, conditions=as_conditions(constraints, free))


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
