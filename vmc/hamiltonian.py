"""A Hermitian operator on a definite space."""

import functools
import warnings
from typing import Any, Literal

import numpy as np

from vmc.checks import Count, Real, Spin, checked
from vmc.continuum import ContinuousHamiltonian
from vmc.errors import InputError, ModelWarning
from vmc.expansion import Expansion
from vmc.lattices import Lattice, check_site_count
from vmc.matrix_elements import tabulate
from vmc.operators import Operator
from vmc.space import Space

TotalSz = Real | Literal["any"] | None


class Hamiltonian:
    """An operator, checked and bound to its sites, their spin and a sector.

    lattice: a `Lattice` or a number of sites; by default, up to the highest site named.
    total_sz: a number, or "any" for all sectors at once. By default, the smallest sector that is
        not negative if the operator moves spins and conserves Sᶻ, and otherwise "any".

    `hamiltonian + operator` adds terms.
    """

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
        self._requested_sz = total_sz
        n_sites = _site_count(operator, lattice)
        self.space = Space(n_sites, spin, None if total_sz == "any" else total_sz)
        self.expansion = Expansion(operator, self.space.levels)
        if term := self.expansion.not_hermitian():
            raise InputError(
                f"The Hamiltonian is not Hermitian: the term {term} lacks its conjugate. Add the "
                "conjugate term (term.dagger() in Python, add_conjugate = true in a config)."
            )
        offender = self.expansion.changes_total_sz()
        if offender and self.space.total_sz is not None:
            raise InputError(
                f"total_sz = {total_sz:g} fixes a sector, but the term {offender} leaves it. "
                "Remove total_sz, or the terms that change Sz."
            )
        self.elements = tabulate(self.expansion, n_sites, conserves_sz=not offender)
        if total_sz is None and not offender and len(self.elements.moves):
            self.space = Space(n_sites, spin, n_sites * spin % 1)
            if not self.is_even:
                warnings.warn(
                    f"total_sz was not given, so it is {self.space.total_sz:g}. This Hamiltonian "
                    "is not symmetric under reversing all spins, so its ground state may lie in "
                    'another sector. Set total_sz to a number, or to "any" for all sectors.',
                    ModelWarning,
                    stacklevel=3,
                )

    def __repr__(self) -> str:
        return f"Hamiltonian({self.operator!r}; {self.space})"

    def __add__(self, other: Any) -> "Hamiltonian":
        sites = self.lattice or self.n_sites
        return Hamiltonian(self.operator + other, sites, self.space.spin, self._requested_sz)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Hamiltonian":
        return self + -other

    @property
    def n_sites(self) -> int:
        return self.space.n_sites

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether H is symmetric under s → −s."""
        return self.expansion.is_even()

    @property
    def infinite_temperature_energy(self) -> float:
        """Tr H / dim over the full space."""
        return self.expansion.coefficients.get((), 0j).real

    @functools.cached_property
    def energy_scale(self) -> float:
        """The largest summed norm of the terms on one site: about the cost of disturbing it."""
        norms = abs(self.expansion.basis.matrices).max(axis=(1, 2)).tolist()
        per_site = np.zeros(self.n_sites)
        for product, coefficient in self.expansion.coefficients.items():
            size = abs(coefficient)
            for _, index in product:
                size *= norms[index]
            for site, _ in product:
                per_site[site] += size
        return float(per_site.max()) or 1.0


AnyHamiltonian = Hamiltonian | ContinuousHamiltonian


def v_score(hamiltonian: AnyHamiltonian, energy: float, variance: float) -> float | None:
    """N · Var(H) / (E − E∞)², which real coordinates do not have."""
    if not isinstance(hamiltonian, Hamiltonian):
        return None
    gap = energy - hamiltonian.infinite_temperature_energy
    return hamiltonian.n_sites * variance / gap**2 if gap**2 else None


def sector_warnings(hamiltonian: AnyHamiltonian, energy: float) -> list[str]:
    """Whether the fully polarised state, outside a sector chosen by default, lies clearly lower."""
    if not isinstance(hamiltonian, Hamiltonian) or hamiltonian._requested_sz is not None:
        return []
    space = hamiltonian.space
    all_up = np.full((1, space.n_sites), space.levels - 1)
    polarised = float(hamiltonian.elements.diagonal(all_up)[0].real)
    if space.total_sz is None or polarised >= energy - 0.01 * abs(energy):
        return []
    return [
        f"This energy is for total_sz = {space.total_sz:g}, the default, and the fully polarised "
        f'state lies lower, at {polarised:.6g}. Set total_sz to a number, or to "any".'
    ]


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
