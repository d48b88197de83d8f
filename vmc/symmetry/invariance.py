"""Which rotations and transformations keep a Hamiltonian."""

import functools
import math
from collections import defaultdict

import numpy as np
from scipy.sparse import coo_array

from vmc.operators.algebra import Operator, Sx, Sy, Sz, Term, gain_of
from vmc.operators.expansion import Expansion, Product, on_modes, sorting_sign
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.symmetry.transformations import Transformation

Coefficients = dict[Product, complex]

# Of a coefficient, and of the largest one. The second is above the rounding of a turn.
TOLERANCE, FLOOR = 1e-9, 1e-12
# The terms on this many sites are compared before all of H is.
TRIED_SITES = 3


class Invariance:
    """The tests of one Hamiltonian, from the cheapest to the whole."""

    def __init__(self, hamiltonian: LatticeHamiltonian) -> None:
        self._hamiltonian, self._space = hamiltonian, hamiltonian.space
        self.of_spins = not self._space.has_particles
        self.has_spin = self._space.can_turn_spins
        self._coefficients = {k: x for k, x in hamiltonian.expansion.coefficients.items() if k}
        self._largest = max(map(abs, self._coefficients.values()), default=1.0)
        self._terms_on: dict[int, list[Term]] = defaultdict(list)
        for term in hamiltonian.operator.terms:
            for site in {site for _, site in term.factors}:
                self._terms_on[site].append(term)

    @property
    def number_step(self) -> int:
        """H changes the number of particles by its multiples."""
        if self._space.boson_stride and "bosons" not in self._space.charges:
            return 1
        if self._space.charges:
            return 0
        terms = self._hamiltonian.operator.terms
        return math.gcd(*(sum(gain_of(symbol) for symbol, _ in t.factors) for t in terms))

    def axes(self) -> np.ndarray:
        """Those n for which Σ n·Sᵢ commutes with H: none, one or three."""
        hamiltonian = self._hamiltonian
        if not self.has_spin:
            return np.zeros((0, 3))
        commutators: dict[Product, np.ndarray] = defaultdict(lambda: np.zeros(3, complex))
        for site, terms in self._terms_on.items():
            for axis, spin in enumerate((Sx, Sy, Sz)):
                commutator = spin(site) @ Operator(terms) - Operator(terms) @ spin(site)
                for product, value in self._expanded(commutator).items():
                    commutators[product][axis] += value
        rows = np.array([*commutators.values(), *np.zeros((3, 3))])
        _, sizes, axes = np.linalg.svd(np.concatenate([rows.real, rows.imag]), full_matrices=False)
        axes = axes[sizes < FLOOR * self._largest * len(rows) ** 0.5]
        if hamiltonian.constraints_single_out_z:
            return np.eye(3)[2 : 2 + int(np.linalg.norm(axes[:, 2]) > 1 - FLOOR)]
        if len(axes) != 1:
            return np.eye(3)[: 3 * bool(len(axes))]
        return np.where(abs(axes) > FLOOR, axes, 0) * np.sign(axes[0, abs(axes).argmax()]) + 0

    @functools.cached_property
    def _strengths(self) -> np.ndarray:
        """Σ |coefficient|² of the products on each pair of sites, which no turn or phase alters."""
        rows, columns = list[int](), list[int]()
        for row, product in enumerate(self._coefficients):
            sites = {mode // self._space.modes_per_site for mode, _ in product}
            rows += [row] * len(sites)
            columns += sites
        sizes = np.abs([*self._coefficients.values()])[rows]
        shape = len(self._coefficients), self._hamiltonian.n_sites
        on_sites = coo_array((sizes, (rows, columns)), shape).tocsr()
        return (on_sites.T @ on_sites).toarray()

    @functools.cached_property
    def _joined(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(self._strengths)

    def may_keep(self, sites: np.ndarray) -> bool:
        """Whether a permutation keeps the space, and the strengths of H."""
        (i, j), strengths = self._joined, self._strengths
        floor = (FLOOR * self._largest) ** 2
        if not np.allclose(strengths[sites[i], sites[j]], strengths[i, j], 10 * TOLERANCE, floor):
            return False
        levels = np.array(self._space.site_levels)[:: self._space.modes_per_site]
        is_alike = (levels[sites] == levels).all()
        return is_alike and self._keeps_constraints(sites, reverses=False)

    def _keeps_constraints(self, sites: np.ndarray, reverses: bool) -> bool:
        modes, (swapped, flips) = self._space.on_modes(sites), self._space.spin_reversal
        image = (modes[swapped], flips) if reverses else (modes, False)
        return not self._hamiltonian.constraint_set.changed_by(*image)

    def symmetry(self, sites: np.ndarray, spin: np.ndarray) -> Transformation | None:
        """With the phases that make it keep H, if there are any."""
        hamiltonian, g = self._hamiltonian, Transformation(sites, spin, np.zeros(len(sites)))
        is_axial = hamiltonian.constraints_single_out_z
        if is_axial and abs(spin[2, 2]) < 0.5:
            return None
        if not self._keeps_constraints(sites, reverses=is_axial and spin[2, 2] < 0):
            return None
        if not all(self._keeps_near(g, site) for site in range(0, len(sites), self._stride)):
            return None
        if not self.of_spins:
            g = g._replace(angles=self._gauge(g))
        image = self._expanded(g.of(hamiltonian.operator, self.of_spins))
        return g if self._are_equal(image, self._coefficients) else None

    @property
    def _stride(self) -> int:
        return math.ceil(self._hamiltonian.n_sites / TRIED_SITES)

    def _keeps_near(self, g: Transformation, site: int) -> bool:
        """Whether the terms on a site that move no particle go to those on its image."""
        target, width = g.sites[site], self._space.modes_per_site
        here, there = (Operator(filter(_is_neutral, self._terms_on[i])) for i in (site, target))
        ours, theirs = (
            {k: x for k, x in self._expanded(each).items() if target in (m // width for m, _ in k)}
            for each in (g.of(here, self.of_spins), there)
        )
        return self._are_equal(ours, theirs)

    def _expanded(self, operator: Operator) -> Coefficients:
        return {k: x for k, x in Expansion(operator, self._space).coefficients.items() if k}

    def _are_equal(self, ours: Coefficients, theirs: Coefficients) -> bool:
        pairs = ((ours.get(k, 0), theirs.get(k, 0)) for k in ours.keys() | theirs.keys())
        return all(abs(a - b) <= TOLERANCE * abs(b) + FLOOR * self._largest for a, b in pairs)

    def _gauge(self, g: Transformation) -> np.ndarray:
        """The phases that bring the image of the hopping back to that of H, as a flux needs.

        They follow from site to site along the hops. Pairing or a drive fixes their common part.
        """
        terms = self._hamiltonian.operator.terms
        quadratic = Operator(t for t in terms if len(t.factors) <= 2 and not _is_neutral(t))
        wanted, found = self._amplitudes(quadratic), self._amplitudes(g.of(quadratic, False))
        hops, sources = defaultdict(list), []
        for key in wanted.keys() & found.keys():
            angle, gains = np.angle(wanted[key] / found[key]), [gain for gain, _ in key]
            sites = [mode // self._space.modes_per_site for _, mode in key]
            if sum(gains):
                sources.append((gains, sites, angle))
            else:  # The conjugate term gives the way back.
                hops[sites[0]].append((sites[1], angle))
        angles = np.full(len(g.sites), np.nan)
        while np.isnan(angles).any():
            reached = [int(np.isnan(angles).argmax())]
            angles[reached] = 0
            for site in reached:
                for other, angle in hops[site]:
                    if np.isnan(angles[other]):
                        angles[other] = angles[site] + angle
                        reached.append(other)
        if sources:
            gains, sites, angle = min(sources, key=lambda source: abs(sum(source[0])))
            angles += (angle - angles[sites] @ gains) / sum(gains)
        return angles[g.sites]

    def _amplitudes(self, operator: Operator) -> dict[tuple[tuple[int, int], ...], complex]:
        """Of the products of c and c†, by their pairs of gain and mode in increasing order."""
        found: dict[tuple[tuple[int, int], ...], complex] = defaultdict(complex)
        for term in operator.terms:
            for coupling, factors in on_modes(term, self._space):
                key = [(gain_of(symbol), mode) for symbol, mode in factors]
                if len(key) <= 2 and all(gain for gain, _ in key):
                    sign = sorting_sign(key) if self._space.is_fermionic else 1  # type: ignore[arg-type]
                    found[tuple(sorted(key))] += sign * coupling
        return {key: x for key, x in found.items() if abs(x) > TOLERANCE * self._largest}


def _is_neutral(term: Term) -> bool:
    """Whether it keeps the number of particles on each site."""
    gains: dict[int, int] = defaultdict(int)
    for symbol, site in term.factors:
        gains[site] += gain_of(symbol)
    return not any(gains.values())
