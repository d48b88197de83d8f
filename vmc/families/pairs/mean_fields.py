"""Mean fields that a pair state may start from, read off the Hamiltonian's couplings alone."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from ansatz.networks.sharing import Sharing, sharing
from vmc.exact.product_states import best_product_state
from vmc.families import cells
from vmc.families.exchange import exchange_strengths
from vmc.lattices.crystal import Crystal, spanned_by
from vmc.lattices.periodic_images import shortest_jumps
from vmc.operators.on_lattice import LatticeHamiltonian

# A shell of bonds holds those within this factor of its strongest, and the next down to a half.
SHELL, WEAKEST_SHELL = 0.9, 0.45
# Of a search over hoppings: its multiplications, and the patterns that it looks at.
BUDGET, FEWEST_PATTERNS, MOST_PATTERNS = 3 * 10**8, 40, 1500
DOUBLED_AXES = (1, 3)
SMEARING, EVEN_FILLING, FILLING_STEPS = 0.02, 0.01, 40
# The share of Σ|S|² that a classical state may have off its line or its plane.
OUT_OF_LINE = 0.02
SAME_DIRECTION, SAME_ENERGY = 0.05, 1e-3


class Order(NamedTuple):
    """A classical state. directions: unit vectors. cell: over which they repeat, or None."""

    directions: np.ndarray
    cell: list[Any] | None

    @property
    def is_real(self) -> bool:
        return not self.directions[:, 1].any()

    def as_seen_by(self, is_pfaffian: bool) -> np.ndarray:
        """A determinant can hold a line of spins only if that is turned to z."""
        is_along_x = not self.directions[:, 1:].any()
        return self.directions[:, ::-1] if is_along_x and not is_pfaffian else self.directions


def _hopping_sizes(strengths: np.ndarray) -> list[np.ndarray]:
    """The strongest bonds alone, and if others come near, those alone and both together."""
    first = np.where(strengths >= SHELL, strengths, 0)
    rest = np.where(strengths >= WEAKEST_SHELL, strengths - first, 0)
    return [first, rest, first + rest] if rest.any() else [first]


def _bond_classes(
    hamiltonian: LatticeHamiltonian, cell: Any, antiperiodic: Any, doubled: int
) -> Sharing:
    """The bonds that repeat over a cell with this many axes doubled, and over the model's cell.

    An open cluster is taken as a part of a larger torus.
    """
    crystal, sites = hamiltonian.crystal, hamiltonian.n_sites
    if crystal is None:
        return sharing((), (), sites, parity=1)
    repeat = 1 + (np.arange(len(crystal.periods)) < doubled)
    if cell is None:
        return _classes_with_a_seam(crystal, repeat, exchange_strengths(hamiltonian))
    padding = np.diag(~crystal.periodic * (2 + np.diag(crystal.periods) % 2))
    everywhere = np.ones_like(crystal.periodic)
    torus = Crystal(crystal.vectors, crystal.basis, crystal.periods + padding, everywhere)
    edges = np.vstack([np.diag(repeat), cells.edges_of(crystal, cell)[crystal.periodic]])
    pattern_cell = spanned_by(torus, edges)
    moved = cells.translations(torus, pattern_cell)
    signs = cells.boundary_signs(torus, pattern_cell, antiperiodic * crystal.periodic)
    tables = cells.as_table(moved), cells.as_table(signs)
    numbers, signs = sharing(*tables, len(torus.positions), parity=1)
    block = np.ix_(*[torus.site_index(crystal.positions)] * 2)
    return Sharing(numbers[block], signs[block])


def _classes_with_a_seam(crystal: Crystal, repeat: np.ndarray, strengths: np.ndarray) -> Sharing:
    """The bonds that repeat over this many cells, as far as the cluster's extent allows."""
    first, second = np.nonzero(strengths)
    from_cell, from_member = np.divmod(first, len(crystal.basis))
    to_member = second % len(crystal.basis)
    shortest = shortest_jumps(crystal, first, second).cells
    kinds = np.column_stack([from_member, to_member, shortest, crystal.cells[from_cell] % repeat])
    numbers = np.zeros(strengths.shape, int)
    numbers[first, second] = np.unique(kinds, axis=0, return_inverse=True)[1]
    return Sharing(np.minimum(numbers, numbers.T), np.ones_like(numbers))


def _wick_energy(hopping: np.ndarray, strengths: np.ndarray) -> float:
    """−Σ J |⟨c†ᵢcⱼ⟩| in the half-filled band. The square would favour dimers too much."""
    levels, orbitals = np.linalg.eigh(-hopping)
    filled = (orbitals * expit((np.median(levels) - levels) / SMEARING)) @ orbitals.T
    return -float((strengths * abs(filled)).sum())


def flux_patterns(
    hamiltonian: LatticeHamiltonian,
    cell: Any,
    antiperiodic: Any,
    count: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Real hoppings with fluxes of 0 and π: of each size, the `count` lowest in mean-field energy.

    From random signs, one class of bonds after another is reversed while that lowers the energy.
    Those that fill the sites unevenly come a second time, with potentials that mend it.
    """
    strengths = exchange_strengths(hamiltonian)
    tries = min(max(BUDGET // hamiltonian.n_sites**3, FEWEST_PATTERNS), MOST_PATTERNS)
    patterns: dict[float, np.ndarray] = {}
    for sizes, doubled in itertools.product(_hopping_sizes(strengths), DOUBLED_AXES):
        classes = _bond_classes(hamiltonian, cell, antiperiodic, doubled)
        found = _descents(sizes * classes.signs, classes.numbers, strengths, tries, rng)
        patterns |= {energy: found[energy] for energy in sorted(found)[:count]}
        if found and cell is None:  # Single bonds can mend a seam.
            single = sharing((), (), len(sizes), parity=1).numbers
            found = _descents(found[min(found)], single, strengths, tries, rng)
            patterns[min(found)] = found[min(found)]
    evened = [each for each in map(_evenly_filled, patterns.values()) if each is not None]
    return [*patterns.values(), *evened]


def _evenly_filled(hopping: np.ndarray) -> np.ndarray | None:
    """The hopping with potentials μ on its diagonal that put one fermion on each site, on average.

    An edge or a seam of a frustrated lattice gathers charge, which the projection then has to undo.
    μ minimises T Σ log(1 + exp(−ε/T)) − ½ Σ μ, over the levels ε. None if no μ is needed.
    """

    def cost(potentials: np.ndarray) -> tuple[float, np.ndarray]:
        levels, orbitals = np.linalg.eigh(-hopping - np.diag(potentials))
        value = SMEARING * np.logaddexp(0, -levels / SMEARING).sum() - potentials.sum() / 2
        return value, orbitals**2 @ expit(-levels / SMEARING) - 0.5

    uniform = np.full(len(hopping), np.median(np.linalg.eigvalsh(-hopping)))
    if np.ptp(cost(uniform)[1]) < EVEN_FILLING:
        return None
    options = {"maxfun": FILLING_STEPS, "gtol": EVEN_FILLING / 2}
    found = minimize(cost, uniform, jac=True, method="L-BFGS-B", options=options)
    return hopping + np.diag(found.x)


def _descents(
    sizes: np.ndarray,
    numbers: np.ndarray,
    strengths: np.ndarray,
    tries: int,
    rng: np.random.Generator,
) -> dict[float, np.ndarray]:
    """The hoppings that were seen, by their energies, which those in another gauge share."""
    found: dict[float, np.ndarray] = {}
    free = np.unique(numbers[sizes != 0])
    signs, lowest, failures = np.ones(numbers.max() + 1), np.inf, 0
    for number in itertools.islice(itertools.cycle(rng.permutation(free)), tries):
        if failures == len(free):
            signs, lowest = rng.choice([-1.0, 1.0], len(signs)), np.inf
        signs[number] *= -1
        hopping = sizes * signs[numbers]
        energy = round(_wick_energy(hopping, strengths), 7)
        found.setdefault(energy, hopping)
        if energy < lowest:
            lowest, failures = energy, 0
        else:
            signs[number], failures = -signs[number], failures + 1
    return found


@functools.lru_cache(maxsize=4)
def classical_order(hamiltonian: LatticeHamiltonian) -> Order | None:
    """The best product state of spins ½, if it lies along a line or in a plane.

    As far as H allows, it is turned into the plane normal to z. There a Jastrow factor gives it the
    zero-point motion of spin waves.
    """
    down, up = best_product_state(hamiltonian).amplitudes.T
    across = 2 * up.conj() * down
    spins = np.stack([across.real, across.imag, abs(up) ** 2 - abs(down) ** 2], axis=1)
    is_isotropic = hamiltonian.expansion.breaks_conservation_of("Sx") is None
    free_axes = (3 if is_isotropic else 2) if hamiltonian.conserves_sz else 0
    if is_isotropic:
        spins = _lined_up(hamiltonian, spins)
    if free_axes:
        spins[:, :free_axes] = spins[:, :free_axes] @ np.linalg.svd(spins[:, :free_axes])[2].T
    spins *= (spins**2).mean(axis=0) > OUT_OF_LINE
    if is_isotropic and spins[:, 2].any():
        return None
    crystal, cell = hamiltonian.crystal, cells.pair_cells(hamiltonian)[-1]
    if not (crystal and cell):
        return Order(spins, None)
    edges = cells.keeping(crystal, cell, spins, SAME_DIRECTION)
    return Order(spins[cells.translations(crystal, edges)].mean(axis=0), cells.as_key(edges))


def _lined_up(hamiltonian: LatticeHamiltonian, spins: np.ndarray) -> np.ndarray:
    """The spins all along one line if that costs nothing, as quantum fluctuations then prefer."""
    signs = np.where(spins @ np.linalg.svd(spins)[2][0] > 0, 1, -1)
    energy = hamiltonian.elements.diagonal(signs[None])[0].real
    best = best_product_state(hamiltonian)
    is_as_low = energy - best.energy < SAME_ENERGY * abs(best.energy - hamiltonian.constant)
    return np.outer(signs, [1.0, 0, 0]) if is_as_low else spins
