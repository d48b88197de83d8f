"""Operators to measure that are built from the Hamiltonian's lattice and keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vmc.lattices.lattice import Lattice
from vmc.models.terms import pattern_of, placed
from vmc.observables.spins import MOST_CORRELATED_SITES
from vmc.operators.algebra import Operator, total
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.errors import InputError


def lattice_of(hamiltonian: LatticeHamiltonian, purpose: str) -> Lattice:
    if hamiltonian.lattice is None:
        raise InputError(f"{purpose} needs a lattice, and the Hamiltonian has none. Give it one.")
    return hamiltonian.lattice


def squared_order(lattice: Lattice, operator: str, wave_vector: Sequence[float]) -> Operator:
    """m†m for m = Σ exp(iq·rᵢ) Oᵢ / N. With the operator "S", the sum over Sˣ, Sʸ and Sᶻ."""
    positions, size = lattice.positions, lattice.n_sites
    if positions is None or positions.shape[1] != len(wave_vector):
        has = "none" if positions is None else positions.shape[1]
        raise InputError(
            f"The wave vector {list(wave_vector)} has {len(wave_vector)} components, and the "
            f"lattice's positions have {has}. Give one for each, or measure a sum of terms."
        )
    if size > MOST_CORRELATED_SITES * 2 / 3:
        raise InputError(
            f"An order parameter of {size} sites is past the limit of "
            f"{MOST_CORRELATED_SITES * 2 // 3}. Measure terms at the distances that you need."
        )
    names: Any = ["Sx", "Sy", "Sz"] if operator.strip().casefold() == "s" else [operator]
    phases, sites = np.exp(1j * positions @ wave_vector) / size, np.arange(size)[:, None]
    each = (placed(pattern_of(name, 1), sites, phases) for name in names)
    return total(order.dagger() @ order for order in each)
