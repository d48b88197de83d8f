"""Which determinant suits a Hamiltonian of fermions, and the orbitals that it starts from."""

import functools
from typing import Any

import numpy as np

from ansatz.networks.determinants.states import Determinant
from vmc.lattices.crystal import DISTANCE_TOLERANCE, cell_count, spanned_by
from vmc.operators.algebra import gain_of
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.particles.mean_field import lowest_orbitals
from vmc.presets import cells
from vmc.presets.fermions import mean_fields
from vmc.presets.fermions.costs import determinant_cost
from vmc.presets.fermions.mean_fields import HartreeFock, hartree_fock
from vmc.presets.fermions.networks import antiperiodic_axes, check_size
from vmc.support.tables import Table

# In bandwidths: the gap of an insulator, the field of a magnet, and the gaps of first pairs.
LEAST_GAP, LEAST_FIELD, WEAK_PAIRING, STRONG_PAIRING = 0.02, 0.01, 0.02, 0.1
# Up to this many entries, every orbital is free. A projection then gains far more.
MOST_FREE_ENTRIES = 1024
HIDDEN, HIDDEN_AT_HIGH_EFFORT = 32, 64
# Microseconds for a sample. Backflow may take that long, or this many times the time without it.
QUICK_SAMPLE, SLOWDOWN, HIGH_EFFORT_FACTOR = 1300, 2, 3


def family_for(hamiltonian: ParticleHamiltonian) -> tuple[Table, str]:
    """The keys of the default model, and the reason for them."""
    check_size(hamiltonian)
    numbers = hamiltonian.space.numbers
    if hamiltonian.is_free:
        return {"kind": "slater"}, "the fermions are free, so one Slater determinant is exact"
    if len(numbers) < 2 or min(numbers) == 0 or max(numbers) == hamiltonian.n_sites:
        table: Table = {"kind": "slater"}
        reason = "the fermions interact, so the model is a Slater determinant with backflow"
    elif not _is_small(hamiltonian) and _is_magnetic_insulator(hamiltonian):
        table = {"kind": "slater", "mixes_spins": True}
        reason = "Hartree–Fock finds a magnetic insulator, so the model is one with backflow"
    else:
        table = {"kind": "bcs"}
        reason = "electrons of both spins interact, so the model is a BCS state with backflow"
    return table | _backflow(hamiltonian, table, HIDDEN, margin=0, allowance=1), reason


def growth(hamiltonian: ParticleHamiltonian, table: Table) -> Table:
    """At high effort, backflow gains hidden units, and reaches further if that is affordable."""
    if not table["backflow"]:
        return {}
    hidden = max(HIDDEN_AT_HIGH_EFFORT, table["backflow"])
    larger = _backflow(hamiltonian, table, hidden, margin=1, allowance=HIGH_EFFORT_FACTOR)
    larger["reach"] = max(larger["reach"], table["reach"])
    return {key: value for key, value in larger.items() if value != table[key]}


def _backflow(
    hamiltonian: ParticleHamiltonian, table: Table, hidden: int, margin: int, allowance: float
) -> Table:
    """It reaches two shells and `margin` bonds past the range of the interaction, if it can."""
    lattice, wanted = hamiltonian.lattice, 2
    if lattice and len(distances := lattice.shell_distances):
        radius = _interaction_range(hamiltonian) + distances[:2].max() + margin * distances[0]
        wanted = int((distances <= radius * (1 + DISTANCE_TOLERANCE)).sum())

    def cost(**keys: Any) -> float:
        return sum(determinant_cost(hamiltonian, table | keys)[:2])

    most, reach = max(allowance * QUICK_SAMPLE, SLOWDOWN * cost(backflow=0)), 1
    while reach < wanted and cost(backflow=hidden, reach=reach + 1) <= most:
        reach += 1
    return {"backflow": hidden, "reach": reach}


def _interaction_range(hamiltonian: ParticleHamiltonian) -> float:
    """The length of a nearest bond if particles on different sites interact, and otherwise 0."""
    assert hamiltonian.lattice
    for coupling, factors in hamiltonian.operator.terms:
        is_hop = len(factors) == 2 and all(gain_of(symbol) for symbol, _ in factors)
        if coupling and not is_hop and len({site for _, site in factors}) > 1:
            return hamiltonian.lattice.shell_distances[0]
    return 0.0


def _is_small(hamiltonian: ParticleHamiltonian) -> bool:
    space = hamiltonian.space
    orbitals = hamiltonian.n_sites if len(space.numbers) == 2 else space.numbers[0]
    return space.n_sites * orbitals <= MOST_FREE_ENTRIES


def _own_cell(hamiltonian: ParticleHamiltonian) -> Any:
    """None if the orbitals can share no translations."""
    return None if antiperiodic_axes(hamiltonian) is None else cells.own_cell(hamiltonian)


@functools.lru_cache(maxsize=8)
def _ordered(hamiltonian: ParticleHamiltonian, mixes_spins: bool) -> tuple[HartreeFock, Any]:
    """The lowest Hartree–Fock state in the cell of H doubled or tripled, and that cell."""
    crystal, own, options = hamiltonian.crystal, _own_cell(hamiltonian), list[Any]([None])
    if crystal and own:
        edges = [spanned_by(crystal, k * cells.edges_of(crystal, own)) for k in (2, 3)]
        options = [
            cells.as_key(x)
            for x in edges
            if cell_count(x) > cell_count(cells.edges_of(crystal, own))
        ] or [own]
    found = [(hartree_fock(hamiltonian, cell, mixes_spins), cell) for cell in options]
    margin = 1e-4 * mean_fields.bandwidth(hamiltonian) * hamiltonian.n_sites
    return found[-1] if found[-1][0].energy < found[0][0].energy - margin else found[0]


def _is_magnetic_insulator(hamiltonian: ParticleHamiltonian) -> bool:
    up, down = hamiltonian.space.numbers
    if up != down or not getattr(hamiltonian.space, "double_occupancy", True):
        return False
    state, width = _ordered(hamiltonian, True)[0], mean_fields.bandwidth(hamiltonian)
    field = np.linalg.norm(mean_fields.spin_fields(state.one_body), axis=1).mean()
    return bool(
        state.gap > LEAST_GAP * width
        and field > LEAST_FIELD * width
        and _is_commensurate(hamiltonian)
    )


def _is_commensurate(hamiltonian: ParticleHamiltonian) -> bool:
    """Whether the filling is a simple fraction. At any other, a gap is one of the finite size."""
    total, sites = sum(hamiltonian.space.numbers), hamiltonian.n_sites
    return any(parts * total % sites == 0 for parts in (2, 3))


def default_cell(hamiltonian: ParticleHamiltonian, kind: str, mixes_spins: bool) -> Any:
    """The whole cluster if it is small, free or has an open shell. Otherwise that of its order."""
    check_size(hamiltonian)
    crystal = hamiltonian.crystal
    if crystal is None:
        return None
    whole, own = cells.as_key(crystal.periods), _own_cell(hamiltonian)
    if not (own and hamiltonian.space.numbers) or _is_small(hamiltonian) or hamiltonian.is_free:
        return whole
    if kind == "bcs":
        return cells.doubled_cell(hamiltonian) or own
    state, cell = _ordered(hamiltonian, mixes_spins)
    return cell if state.gap > 1e-3 * mean_fields.bandwidth(hamiltonian) else whole


def first_orbitals(hamiltonian: ParticleHamiltonian, model: Determinant, cell: Any) -> np.ndarray:
    """Those of the free particles, of BCS pairs in a uniform field, or of Hartree–Fock."""
    numbers, width = hamiltonian.space.numbers, mean_fields.bandwidth(hamiltonian)
    if hamiltonian.is_free and not model.is_paired:
        return lowest_orbitals(hamiltonian.mean_field.free_levels(), numbers)
    if model.is_paired:
        one_body = hartree_fock(hamiltonian, _own_cell(hamiltonian), may_order=False).one_body
        name, pairing = mean_fields.likely_pairing(hamiltonian)
        size = width * (STRONG_PAIRING if name == "on-site" else WEAK_PAIRING)
        return mean_fields.paired_orbitals(one_body, size * pairing, numbers)
    is_mixed = len(model.numbers) < len(numbers)
    if not model.translations:  # Order grows more cleanly in a small cell.
        state = _ordered(hamiltonian, is_mixed)[0]
    else:
        state = hartree_fock(hamiltonian, cell, is_mixed)
    if not is_mixed:
        return lowest_orbitals(state.one_body, numbers)
    if numbers[0] != numbers[1] or not _is_magnetic_insulator(hamiltonian):
        return lowest_orbitals(hartree_fock(hamiltonian, _own_cell(hamiltonian)).one_body, numbers)
    return lowest_orbitals(mean_fields.turned_into_plane(state.one_body), model.numbers)
