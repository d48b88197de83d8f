"""The Hamiltonian of spins: a Hermitian operator on a definite space."""

import copy
import functools
import math
import warnings
from typing import Any, Literal

import numpy as np
from jaxtyping import Array

from ansatz.core.wavefunction import Wavefunction
from vmc.lattices.crystal import Crystal
from vmc.lattices.lattice import Lattice, check_site_count
from vmc.operators.algebra import Operator
from vmc.operators.expansion import Expansion, Product
from vmc.operators.matrix_elements import MatrixElements, tabulate
from vmc.operators.move_choice import choose_chains, next_odd
from vmc.operators.protocol import AnyHamiltonian, MarkovChain, MoveChoice, too_many_terms
from vmc.operators.spin_estimator import SpinEstimator
from vmc.spaces.spins import SpinSpace
from vmc.support.checks import Count, Real, Spin, checked
from vmc.support.errors import InputError, SectorWarning

TotalSz = Real | Literal["any", "lowest"] | None


class Hamiltonian:
    """An operator, checked and bound to its sites, their spin and a sector.

    lattice: a `Lattice` or a number of sites; by default, up to the highest site named.
    total_sz: a number; "any" for all sectors at once; or "lowest", which has a run find the sector
        of the ground state. By default, the smallest sector that is not negative if the operator
        moves spins and conserves Sᶻ, and otherwise "any".

    `hamiltonian + operator` adds terms.
    """

    # It knows no closed form, and runs no code of the user's.
    exact_energy = None
    fingerprint = ""

    @checked
    def __init__(
        self,
        operator: Operator,
        lattice: Lattice | Count | None = None,
        spin: Spin = 0.5,
        total_sz: TotalSz = None,
    ) -> None:
        self.operator = operator
        self.lattice = lattice if isinstance(lattice, Lattice) else None
        self.requested_sz = total_sz
        n_sites = _site_count(operator, lattice)
        self.space = SpinSpace(n_sites, spin, None if isinstance(total_sz, str) else total_sz)
        self.expansion = Expansion(operator, self.space.levels)
        if term := self.expansion.not_hermitian():
            raise InputError(
                f"The Hamiltonian is not Hermitian: the term {term} lacks its conjugate. Add the "
                "conjugate term (term.dagger() in Python, add_conjugate = true in a config)."
            )
        offender = self.expansion.breaks_conservation_of("Sz")
        if offender and self.space.total_sz is not None:
            raise InputError(
                f"total_sz = {total_sz:g} fixes a sector, but the term {offender} leaves it. "
                "Remove total_sz, or the terms that change Sz."
            )
        self.elements = tabulate(self.expansion, n_sites, conserves_sz=not offender)
        self.conserves_sz = not offender
        if total_sz is None and self.has_sz_sectors:
            self.space = SpinSpace(n_sites, spin, self.smallest_sz)
            if not self.is_even:
                warnings.warn(
                    f"total_sz was not given, so it is {self.space.total_sz:g}. This Hamiltonian "
                    "is not symmetric under reversing all spins, so its ground state may lie in "
                    'another sector. Set total_sz to a number, or to "lowest".',
                    SectorWarning,
                    stacklevel=3,
                )

    def __repr__(self) -> str:
        return f"Hamiltonian({self.operator!r}; {self.space})"

    def __add__(self, other: Any) -> "Hamiltonian":
        sites = self.lattice or self.n_sites
        return Hamiltonian(self.operator + other, sites, self.space.spin, self.requested_sz)

    __radd__ = __add__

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
    def has_sz_sectors(self) -> bool:
        """Whether H moves spins, and never from one total Sᶻ to another."""
        return self.conserves_sz and len(self.elements.moves) > 0

    @property
    def smallest_sz(self) -> float:
        return self.n_sites * self.space.spin % 1

    def in_sector(self, total_sz: float) -> "Hamiltonian":
        """The same operator at this total Sᶻ, which it must conserve."""
        narrowed = copy.copy(self)
        narrowed.space = SpinSpace(self.n_sites, self.space.spin, total_sz)
        narrowed.requested_sz = total_sz
        return narrowed

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether H is symmetric under s → −s."""
        return self.expansion.is_even()

    @property
    def is_complex(self) -> bool:
        """Whether any matrix element is."""
        return np.iscomplexobj(self.elements.move_terms.coefficients)

    @property
    def infinite_temperature_energy(self) -> float:
        """Tr H / dim over the full space."""
        return self.expansion.coefficients.get((), 0j).real

    constant = infinite_temperature_energy

    @functools.cached_property
    def traceless_elements(self) -> MatrixElements:
        """The elements of H − E∞."""
        if not self.constant:
            return self.elements
        return tabulate(self.expansion, self.n_sites, self.conserves_sz, traceless=True)

    @functools.cached_property
    def _norms(self) -> dict[Product, float]:
        """The norm of each term."""
        norms = abs(self.expansion.basis.matrices).max(axis=(1, 2)).tolist()
        return {
            product: math.prod((norms[index] for _, index in product), start=abs(coefficient))
            for product, coefficient in self.expansion.coefficients.items()
        }

    @functools.cached_property
    def energy_scale(self) -> float:
        """The largest summed norm of the terms on one site: about the cost of disturbing it."""
        per_site = np.zeros(self.n_sites)
        for product, norm in self._norms.items():
            for site, _ in product:
                per_site[site] += norm
        return float(per_site.max()) or 1.0

    @functools.cached_property
    def off_diagonal_norm(self) -> float:
        """The summed norm of the terms that move spins."""
        shifts = self.expansion.basis.shifts.tolist()
        return sum(
            norm
            for product, norm in self._norms.items()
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
        return MarkovChain(choose_chains(self.space, self.elements, moves, sweep_size), sweep_size)

    def check_wavefunction(self, psi: Wavefunction, config: Array, is_drawn: bool) -> None:
        """Any function of spins will do."""


def with_sz_sectors(hamiltonian: AnyHamiltonian) -> Hamiltonian | None:
    """The same Hamiltonian if it is of spins and has sectors of total Sᶻ, and otherwise None."""
    if isinstance(hamiltonian, Hamiltonian) and hamiltonian.has_sz_sectors:
        return hamiltonian
    return None


def as_hamiltonian(hamiltonian: Any) -> AnyHamiltonian:
    if isinstance(hamiltonian, Operator):
        return Hamiltonian(hamiltonian)
    if not isinstance(hamiltonian, AnyHamiltonian):
        raise InputError(
            f"hamiltonian is a {type(hamiltonian).__name__}, not a Hamiltonian or an operator. "
            "Build one with vmc.models or from vmc.X, vmc.Z and the like."
        )
    return hamiltonian


def _site_count(operator: Operator, lattice: Lattice | int | None) -> int:
    highest, term = max(
        ((site, term) for term in operator.terms for _, site in term.factors),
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
