"""The best product state, by mean-field sweeps from many starts.

Its energy bounds the ground state's from above, whatever a trained state's variance says.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ansatz.networks.encoding import own_levels
from vmc.operators.algebra import total
from vmc.operators.on_lattice import LatticeHamiltonian

STARTS = 32
LONGEST_PERIOD, DILUTE_PERIODS = 4, range(3, 9)
MOST_SWEEPS, FEWEST_SWEEPS = 120, 8
# Multiplications, which keep the search to about a second.
BUDGET = 10**8
COLDEST = 0.02
SAME_ENERGY = 1e-5
# Tunnelling between two states falls at least this much with each spin in which they differ.
TUNNELLING_PER_SPIN = 0.85
# Of the off-diagonal terms' norm to the energy that the product state gains.
WEAK_FLUCTUATIONS = 0.5
SMALLEST_AMPLITUDE = 1e-3
# In units of the energy scale: of a level that a site lacks, and of a broken constraint.
BARRIER, PENALTY = 100.0, 4.0


class ProductState(NamedTuple):
    """amplitudes, values: of each site and level.

    rivals: the likeliest configurations of the states that are low enough to mix with it.
    """

    energy: float
    amplitudes: np.ndarray
    values: np.ndarray
    rivals: np.ndarray

    @property
    def config(self) -> np.ndarray:
        """The likeliest configuration."""
        return _likeliest(self.amplitudes[:, None], self.values)[0]

    @property
    def total_sz(self) -> float:
        return float((abs(self.amplitudes) ** 2 * self.values).sum() / 2)


def _likeliest(states: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A configuration for each state, from amplitudes with axes (site, state, level)."""
    return np.take_along_axis(values, abs(states).argmax(axis=-1), axis=1).T


class _MeanField:
    """⟨H⟩ = Σ c Π ⟨B⟩ over the terms, for many product states at once.

    `means` holds ⟨B⟩ for each site and basis matrix in a row, and each state in a column.
    """

    def __init__(self, hamiltonian: LatticeHamiltonian) -> None:
        terms = {p: c for p, c in hamiltonian.expansion.coefficients.items() if p}
        used = sorted({0} | {index for product in terms for _, index in product})
        column = {index: position for position, index in enumerate(used)}
        self.matrices = hamiltonian.expansion.basis.matrices[used]
        self.coefficients = np.array(list(terms.values()), complex) / hamiltonian.energy_scale
        # Rows of `means`. The padding points to site 0's identity.
        self.factors = np.zeros((len(terms), max(map(len, terms), default=1)), int)
        for row, product in zip(self.factors, terms, strict=True):
            row[: len(product)] = [site * len(used) + column[index] for site, index in product]
        self.absent = ~own_levels(hamiltonian.space.spin, hamiltonian.n_sites)
        self.groups = [self._group(sites) for sites in self._independent(hamiltonian.n_sites)]

    def _independent(self, n_sites: int) -> list[np.ndarray]:
        """Sets of sites that share no term, and so can be updated together."""
        term, place = np.nonzero(self.factors)
        sites = self.factors[term, place] // len(self.matrices)
        acts = sparse.csr_array((np.ones(len(term)), (sites, term)), (n_sites, len(self.factors)))
        joined, colours = (acts @ acts.T).tolil().rows, np.full(n_sites, -1)
        for site in range(n_sites):
            taken = set(colours[joined[site]].tolist())
            colours[site] = next(colour for colour in itertools.count() if colour not in taken)
        return [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]

    def _group(self, sites: np.ndarray) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
        """The sites, the sum that gives their fields, and the other factors of each summand."""
        size = len(self.matrices)
        term, place = np.nonzero(np.isin(self.factors // size, sites) & (self.factors > 0))
        site, matrix = np.divmod(self.factors[term, place], size)
        rows = np.searchsorted(sites, site) * size + matrix
        entries = self.coefficients[term], (rows, np.arange(len(term)))
        others = self.factors[term]
        others[np.arange(len(term)), place] = 0
        return sites, sparse.csr_array(entries, (len(sites) * size, len(term))), others

    def means(self, states: np.ndarray) -> np.ndarray:
        """From amplitudes with axes (site, state, level)."""
        density = states.conj()[..., None] * states[..., None, :]
        return np.tensordot(density, self.matrices, ((2, 3), (1, 2))).swapaxes(1, 2).copy()

    def energies(self, states: np.ndarray) -> np.ndarray:
        """Less E∞, and in units of the energy scale."""
        means = self.means(states).reshape(-1, states.shape[1])
        return (self.coefficients @ means[self.factors].prod(axis=1)).real

    def sweep(self, states: np.ndarray, temperatures: np.ndarray, rng: np.random.Generator) -> None:
        """Put each site in an eigenstate of its field, drawn with Boltzmann's weights."""
        means, count = self.means(states), states.shape[1]
        for sites, summation, others in self.groups:
            fields = summation @ means.reshape(-1, count)[others].prod(axis=1)
            local = np.tensordot(fields.reshape(len(sites), -1, count), self.matrices, (1, 0))
            barred = self.absent[sites, None, None] * np.eye(local.shape[-1])
            energies, vectors = np.linalg.eigh(local + BARRIER * barred)
            chosen = (energies - temperatures[:, None] * rng.gumbel(size=energies.shape)).argmin(-1)
            states[sites] = np.take_along_axis(vectors, chosen[..., None, None], -1)[..., 0]
            means[sites] = self.means(states[sites])


def _crystalline_starts(hamiltonian: LatticeHamiltonian, rng: np.random.Generator) -> np.ndarray:
    """Random states that repeat every few cells. Annealing would leave defects in a crystal."""
    n, levels = hamiltonian.n_sites, hamiltonian.space.levels
    crystal = hamiltonian.crystal
    cells = crystal.cells if crystal else np.arange(n)[:, None]
    per_cell, starts = n // len(cells), []
    for number in range(STARTS):
        period = 1 + number % LONGEST_PERIOD
        kinds = np.unique(cells % period, axis=0, return_inverse=True)[1].ravel()
        pattern = np.eye(levels)[rng.integers(levels, size=(kinds.max() + 1, per_cell))]
        pattern = pattern + 0.2 * rng.normal(size=(*pattern.shape, 2)) @ [1, 1j]
        starts.append(pattern[kinds].reshape(n, levels))
    states = np.stack(starts, axis=1)
    return states / np.linalg.norm(states, axis=-1, keepdims=True)


def _dilute_starts(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """One cell in every few against all others, from the first, as in a Rydberg crystal."""
    n, levels, crystal = hamiltonian.n_sites, hamiltonian.space.levels, hamiltonian.crystal
    cells = np.repeat(crystal.cells, len(crystal.basis), 0) if crystal else np.arange(n)[:, None]
    marked = np.transpose([~(cells % period).any(axis=1) for period in DILUTE_PERIODS])
    states = np.eye(levels)[np.hstack([marked, ~marked]) * (levels - 1)] + 0.1
    return states / np.linalg.norm(states, axis=-1, keepdims=True)


@functools.lru_cache(maxsize=4)
def best_product_state(hamiltonian: LatticeHamiltonian) -> ProductState:
    """Over all Sᶻ sectors at once. It is the best that was found, and no proven minimum.

    Under constraints it is found with a penalty in their place, so its energy is no bound.
    """
    if hamiltonian.constraints:
        penalty = total(constraint.violation() for constraint in hamiltonian.constraints)
        operator = hamiltonian.operator + PENALTY * hamiltonian.energy_scale * penalty
        free = hamiltonian.replaced(operator=operator, constraints=[], moves=None)
        return best_product_state(free)
    field, rng = _MeanField(hamiltonian), np.random.default_rng(0)
    work_per_state = 2 * field.factors.size + 20 * hamiltonian.n_sites * hamiltonian.space.levels**2
    sweeps = min(max(BUDGET // (2 * STARTS * work_per_state), FEWEST_SWEEPS), MOST_SWEEPS)
    states = np.tile(_crystalline_starts(hamiltonian, rng), (1, 2, 1))
    # The first half is quenched. The second is annealed, each state from its own temperature.
    hottest = np.concatenate([np.zeros(STARTS), np.geomspace(1, 0.01, STARTS)])
    if not hamiltonian.conserves_sz:
        states = np.concatenate([states, _dilute_starts(hamiltonian)], axis=1)
        hottest = np.pad(hottest, (0, states.shape[1] - len(hottest)))
    for cooled in np.geomspace(1, COLDEST, 2 * sweeps // 3):
        field.sweep(states, cooled * hottest, rng)
    for _ in range(sweeps // 3):
        field.sweep(states, 0 * hottest, rng)
    energies = field.energies(states)
    best = int(energies.argmin())
    configs = _likeliest(states, hamiltonian.space.values)
    flipping = hamiltonian.off_diagonal_norm / hamiltonian.n_sites / hamiltonian.energy_scale
    tunnelling = flipping * TUNNELLING_PER_SPIN ** (configs != configs[best]).sum(axis=1)
    rivals = configs[energies <= energies[best] + SAME_ENERGY + tunnelling]
    return ProductState(
        hamiltonian.constant + float(energies[best]) * hamiltonian.energy_scale,
        states[:, best],
        hamiltonian.space.values,
        np.unique(rivals, axis=0),
    )


def is_near_classical(hamiltonian: LatticeHamiltonian) -> bool:
    """Whether the ground state is one product state, or that and its inverse, weakly dressed.

    Training from a flat state then freezes into defects, and so starts from that one instead.
    """
    fluctuations = hamiltonian.off_diagonal_norm
    largest_gain = hamiltonian.n_sites * hamiltonian.energy_scale - fluctuations
    if hamiltonian.conserves_sz or fluctuations > WEAK_FLUCTUATIONS * largest_gain:
        return False
    best = best_product_state(hamiltonian)
    is_unique = len(best.rivals) <= (2 if hamiltonian.is_even else 1)
    return is_unique and fluctuations < WEAK_FLUCTUATIONS * (hamiltonian.constant - best.energy)


def starting_amplitudes(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """log |amplitude| of the best product state, for each site and level.

    Training cannot revive an amplitude that starts far too small. The mean field misses what moves
    of several sites add, so each of their sites gets the square root of that at least.
    """
    moves, strengths = hamiltonian.elements.moves, hamiltonian.elements.move_terms.strengths
    moved = np.asarray(moves.shifts) != 0
    joint = moved * (strengths * (moved.sum(axis=1) > 1))[:, None]
    on_site = np.bincount(np.ravel(moves.sites), joint.ravel(), hamiltonian.n_sites)
    least = np.maximum(np.sqrt(on_site / hamiltonian.energy_scale) / 2, SMALLEST_AMPLITUDE)
    return np.log(np.maximum(abs(best_product_state(hamiltonian).amplitudes), least[:, None]))


def product_bound(hamiltonian: LatticeHamiltonian) -> float | None:
    """The energy of a product state within H's own space, which the ground state cannot exceed."""
    if hamiltonian.space.is_fermionic:
        return None
    best = best_product_state(hamiltonian)
    if hamiltonian.space.total_sz is None and not hamiltonian.space.is_constrained:
        return best.energy
    if not hamiltonian.space.holds(best.config):
        return None
    return float(hamiltonian.elements.diagonal(best.config[None])[0].real)
