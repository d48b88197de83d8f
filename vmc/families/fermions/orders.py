"""The ordered states that unrestricted Hartree–Fock finds, on cells up to the whole cluster."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from vmc.families import cells
from vmc.families.fermions import mean_fields
from vmc.families.fermions.bloch import repeating_cell
from vmc.families.fermions.mean_fields import HartreeFock, hartree_fock
from vmc.lattices.crystal import spanned_by
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.particles.mean_field import Matrix, lowest_orbitals
from vmc.support import activity

# A cell with more modes takes the search too long.
MOST_MODES = 320
SEEDS = 2
# In bandwidths: the weakest field that is order, the same field, and a closed shell's gap.
LEAST_FIELD, SAME_FIELD, LEAST_GAP = 0.01, 0.003, 1e-3
# For each site, in bandwidths.
SAME_ENERGY = 2e-5
# The share of Σ|field|² that collinear spins may have off their line.
OUT_OF_LINE = 0.02


class Order(NamedTuple):
    """cell: the smallest over which its orbitals repeat."""

    state: HartreeFock
    cell: Any
    name: str
    has_spins: bool


def _cells(hamiltonian: ParticleHamiltonian) -> list[Any]:
    """H's own times 2 or 3, that times 2 and stretched across the cluster, and all of that."""
    crystal, own = hamiltonian.crystal, repeating_cell(hamiltonian)
    if not (crystal and own):
        return [None] * (hamiltonian.space.n_sites <= MOST_MODES)
    edges = cells.edges_of(crystal, own)
    axes, found = len(edges), list[Any]()
    for factors in [[2] * axes, [3] * axes, *(2 - 2 * np.eye(axes, dtype=int)), [0] * axes]:
        cell = cells.as_key(spanned_by(crystal, np.array(factors)[:, None] * edges))
        modes = hamiltonian.space.n_sites // cells.copies_of(crystal, cell)
        found += [cell] * (cell not in found and modes <= MOST_MODES)
    return found


def resolution(hamiltonian: ParticleHamiltonian) -> float:
    """States whose energies differ by less count as one."""
    return SAME_ENERGY * mean_fields.bandwidth(hamiltonian) * hamiltonian.n_sites


@functools.lru_cache(maxsize=8)
def ordered_states(hamiltonian: ParticleHamiltonian) -> list[Order]:
    """Those that differ in energy, the lowest first."""
    activity.doing("searching for ordered mean fields")
    width, numbers = mean_fields.bandwidth(hamiltonian), hamiltonian.space.numbers
    can_tilt = len(numbers) == 2 and numbers[0] == numbers[1]
    tries = [(False, seed) for seed in range(SEEDS)] + [(True, 0)] * can_tilt
    uniform = hartree_fock(hamiltonian, repeating_cell(hamiltonian), may_order=False).one_body
    found, same = list[Order](), resolution(hamiltonian)
    for cell, (mixes_spins, seed) in itertools.product(_cells(hamiltonian), tries):
        state = hartree_fock(hamiltonian, cell, mixes_spins, seed=seed)
        is_new = all(abs(state.energy - x.state.energy) > same for x in found)
        if is_new and abs(state.one_body - uniform).max() > LEAST_FIELD * width:
            found.append(_described(hamiltonian, state, cell, uniform))
    return sorted(found, key=lambda order: order.state.energy)


def _described(
    hamiltonian: ParticleHamiltonian, state: HartreeFock, cell: Any, uniform: Matrix
) -> Order:
    crystal, own = hamiltonian.crystal, repeating_cell(hamiltonian)
    width, per_site = mean_fields.bandwidth(hamiltonian), hamiltonian.space.modes_per_site
    field = state.one_body - uniform
    charge = np.diagonal(field).real.reshape(-1, per_site).mean(axis=1)
    spins = mean_fields.spin_fields(field) if per_site == 2 else np.zeros((len(charge), 2))
    along, across = np.linalg.svd(spins, compute_uv=False) ** 2
    kinds = ["charge"] * bool(np.ptp(charge) > LEAST_FIELD * width)
    if has_spins := bool(abs(spins).max() > LEAST_FIELD * width):
        kinds.append("spiral spin" if across > OUT_OF_LINE * along else "spin")
    name = f"{' and '.join(kinds) or 'bond'} order"
    if not (crystal and own):
        return Order(state, crystal and cells.as_key(crystal.periods), name, has_spins)
    if kinds:
        pattern = np.column_stack([charge, spins]).repeat(per_site, axis=0)
        smallest = cells.keeping(crystal, own, pattern, SAME_FIELD * width)
        cell = cells.as_key(
            spanned_by(crystal, np.vstack([smallest, cells.edges_of(crystal, cell)]))
        )
    name += f" that repeats over {cell}"
    is_closed = state.gap > LEAST_GAP * width
    return Order(state, cell if is_closed else cells.as_key(crystal.periods), name, has_spins)


def polarised_orbitals(hamiltonian: ParticleHamiltonian) -> np.ndarray:
    """Of the Fermi sea with every spin along x, as far as the sites can hold that.

    If H has full rotation symmetry, its part in any sector of Sᶻ has the same energy.
    """
    total, sites = sum(hamiltonian.space.numbers), hamiltonian.n_sites
    numbers = min(total, sites), max(total - sites, 0)
    orbitals = lowest_orbitals(hamiltonian.mean_field.free_levels(), numbers)
    return np.kron(np.eye(sites), np.array([[1, -1], [1, 1]]) / 2**0.5) @ orbitals
