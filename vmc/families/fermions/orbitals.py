"""The cell and the orbitals that a determinant starts with, from the mean field of H."""

import functools
from typing import Any

import numpy as np

from ansatz.networks.determinants.states import Determinant
from vmc.families import cells
from vmc.families.fermions import mean_fields
from vmc.families.fermions.bloch import repeating_cell
from vmc.families.fermions.mean_fields import HartreeFock, hartree_fock
from vmc.lattices.crystal import cell_count, spanned_by
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.particles.mean_field import lowest_orbitals
from vmc.support.errors import InputError

# In bandwidths: the gap of an insulator, the field of a magnet, and the gaps of first pairs.
LEAST_GAP, LEAST_FIELD, WEAK_PAIRING, STRONG_PAIRING = 0.02, 0.01, 0.02, 0.1
LARGEST_GUTZWILLER = 2.0
# Up to this many entries, every orbital is free. A projection then gains far more.
MOST_FREE_ENTRIES = 1024
# Memory and time grow as the square and the cube of this.
MOST_SITES = 1024


def check_size(hamiltonian: ParticleHamiltonian) -> None:
    if hamiltonian.n_sites > MOST_SITES:
        raise InputError(
            f"{hamiltonian.n_sites:,} sites are past the limit of {MOST_SITES:,} for a "
            "determinant. Use a smaller lattice."
        )


def is_small(hamiltonian: ParticleHamiltonian) -> bool:
    space = hamiltonian.space
    orbitals = hamiltonian.n_sites if len(space.numbers) == 2 else space.numbers[0]
    return space.n_sites * orbitals <= MOST_FREE_ENTRIES


@functools.lru_cache(maxsize=8)
def _ordered(hamiltonian: ParticleHamiltonian, mixes_spins: bool) -> tuple[HartreeFock, Any]:
    """The lowest Hartree–Fock state in the cell of H doubled or tripled, and that cell."""
    crystal, own, options = hamiltonian.crystal, repeating_cell(hamiltonian), list[Any]([None])
    if crystal and own:
        edges = cells.edges_of(crystal, own)
        multiples = [spanned_by(crystal, k * edges) for k in (2, 3)]
        options = [cells.as_key(x) for x in multiples if cell_count(x) > cell_count(edges)] or [own]
    found = [(hartree_fock(hamiltonian, cell, mixes_spins), cell) for cell in options]
    margin = 1e-4 * mean_fields.bandwidth(hamiltonian) * hamiltonian.n_sites
    return found[-1] if found[-1][0].energy < found[0][0].energy - margin else found[0]


def is_magnetic_insulator(hamiltonian: ParticleHamiltonian) -> bool:
    up, down = hamiltonian.space.numbers
    if up != down or not hamiltonian.space.double_occupancy:
        return False
    state, width = _ordered(hamiltonian, True)[0], mean_fields.bandwidth(hamiltonian)
    field = np.linalg.norm(mean_fields.spin_fields(state.one_body), axis=1).mean()
    is_insulator, is_magnet = state.gap > LEAST_GAP * width, field > LEAST_FIELD * width
    return bool(is_insulator and is_magnet and _is_commensurate(hamiltonian))


def usual_energy(hamiltonian: ParticleHamiltonian, mixes_spins: bool) -> float:
    """That of the Hartree–Fock state which a Slater determinant starts from by default."""
    return _ordered(hamiltonian, mixes_spins)[0].energy


def _is_commensurate(hamiltonian: ParticleHamiltonian) -> bool:
    """Whether the filling is a simple fraction. At any other, a gap is one of the finite size."""
    total, sites = sum(hamiltonian.space.numbers), hamiltonian.n_sites
    return any(parts * total % sites == 0 for parts in (2, 3))


def default_cell(hamiltonian: ParticleHamiltonian, is_paired: bool, mixes_spins: bool) -> Any:
    """The whole cluster if it is small, free or has an open shell. Otherwise that of its order."""
    check_size(hamiltonian)
    crystal = hamiltonian.crystal
    if crystal is None:
        return None
    whole, own = cells.as_key(crystal.periods), repeating_cell(hamiltonian)
    if not (own and hamiltonian.space.numbers) or is_small(hamiltonian) or hamiltonian.is_free:
        return whole
    if is_paired:
        return cells.doubled_cell(hamiltonian) or own
    state, cell = _ordered(hamiltonian, mixes_spins)
    return cell if state.gap > 1e-3 * mean_fields.bandwidth(hamiltonian) else whole


def first_orbitals(hamiltonian: ParticleHamiltonian, model: Determinant, cell: Any) -> np.ndarray:
    """Those of the free particles, of BCS pairs in a uniform field, or of Hartree–Fock."""
    numbers, width = hamiltonian.space.numbers, mean_fields.bandwidth(hamiltonian)
    if hamiltonian.is_free and not model.is_paired:
        return lowest_orbitals(hamiltonian.mean_field.free_levels(), numbers)
    if model.is_paired:
        one_body = hartree_fock(hamiltonian, repeating_cell(hamiltonian), may_order=False).one_body
        name, pairing = mean_fields.likely_pairing(hamiltonian)
        size = width * (STRONG_PAIRING if name == "on-site" else WEAK_PAIRING)
        return mean_fields.paired_orbitals(one_body, size * pairing, numbers)
    is_mixed = len(model.numbers) < len(numbers)
    if not model.translations:  # Order grows more cleanly in a small cell.
        state = _ordered(hamiltonian, is_mixed)[0]
    else:
        state = hartree_fock(hamiltonian, cell, is_mixed)
    if not is_mixed:
        return state.orbitals
    if numbers[0] != numbers[1] or not is_magnetic_insulator(hamiltonian):
        return hartree_fock(hamiltonian, repeating_cell(hamiltonian)).orbitals
    return mean_fields.turned_into_plane(hamiltonian, state)


def first_gutzwiller(hamiltonian: ParticleHamiltonian) -> float:
    """The weight of a doubly occupied site in log ψ. In a Hubbard metal it ends near −U/W."""
    weight = -mean_fields.on_site_repulsion(hamiltonian) / mean_fields.bandwidth(hamiltonian)
    return float(np.clip(weight, -LARGEST_GUTZWILLER, 0))
