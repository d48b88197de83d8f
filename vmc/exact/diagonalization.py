"""Exact diagonalisation in the Hamiltonian's space, or in a symmetry sector of it."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from samplers.mcmc.moves import CONFIG_DTYPE
from vmc.exact import by_symmetry
from vmc.exact.grid import energy_on_grid
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.errors import InputError
from vmc.support.formatting import count_text
from vmc.symmetry.basis import Basis
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

MAX_STATES = 2**24
MAX_ENTRIES = 10**9
QUICK_ENTRIES = 5 * 10**7
# Past this, the lowest energy of spins ½ takes less memory with their symmetries.
PLAIN_ENTRIES = 3 * 10**8
LARGEST_DENSE = 256
ENTRIES_PER_BLOCK = 2**19
BLOCKS_PER_BAND = 16


class ExactState(NamedTuple):
    """The lowest eigenvalue, and a normalised eigenvector with a row of `configs` per amplitude."""

    energy: float
    amplitudes: np.ndarray
    configs: np.ndarray


def matrix_entries(hamiltonian: LatticeHamiltonian) -> int:
    """States × (moves + sites), which sets the time and the memory of a diagonalisation."""
    space = hamiltonian.space
    return space.dimension * (len(hamiltonian.elements.moves) + space.n_sites)


def check_size(hamiltonian: LatticeHamiltonian) -> None:
    space = hamiltonian.space
    if space.dimension > MAX_STATES or matrix_entries(hamiltonian) > MAX_ENTRIES:
        raise InputError(
            f"Exact diagonalisation of {space} needs {count_text(space.dimension)} states with "
            f"{len(hamiltonian.elements.moves):,} moves each, past the limit of {MAX_STATES:,} "
            f"states and {MAX_ENTRIES:.0e} for states × (moves + sites). Use a smaller extent, "
            "or a variational run. The energy alone reaches 32 spins ½, if they have enough "
            "symmetries."
        )


def lowest_level(hamiltonian: AnyHamiltonian, symmetry: Symmetry | None = None) -> ExactState:
    return next(levels(hamiltonian, symmetry))


def levels(any_hamiltonian: AnyHamiltonian, symmetry: Symmetry | None) -> Iterator[ExactState]:
    """Orthonormal eigenstates, from the lowest up."""
    if not (hamiltonian := on_lattice(any_hamiltonian)):
        raise InputError(
            f"A Hamiltonian of {any_hamiltonian.space} has no matrix of spins to diagonalise. "
            "Use a variational run."
        )
    check_size(hamiltonian)
    space = hamiltonian.space
    named = (symmetry or Symmetry()).named
    sector, basis = Symmetries(hamiltonian, [named]).sector(named), Basis(space)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        if not sector.generators:
            bands = sparse_bands(hamiltonian, basis, np.arange(len(basis)), pool)
            states: Any = sparse.eye_array(len(basis))
        else:
            # Hψ lies in the sector too, so one row for each orbit says all about it.
            firsts, states = basis.orbits(sector)
            rows = sparse.vstack(sparse_bands(hamiltonian, basis, firsts, pool), format="csr")
            rows = rows @ states
            bands = [sparse.diags_array(1 / states[firsts].diagonal()) @ rows]
        for energy, vector in _eigenpairs(bands, pool):
            yield ExactState(energy + hamiltonian.constant, states @ vector, basis.configs)


def needs_symmetries(hamiltonian: LatticeHamiltonian) -> bool:
    """Whether its lowest energy alone is found sector by sector."""
    return matrix_entries(hamiltonian) > PLAIN_ENTRIES and by_symmetry.is_in_reach(hamiltonian)


def exact_energy(
    hamiltonian: AnyHamiltonian, symmetry: Symmetry, ceiling: float = math.inf
) -> float:
    """By a closed form, or by diagonalisation. One above `ceiling` may be only an upper bound."""
    if not symmetry.asked and (known := known_energy(hamiltonian)) is not None:
        return known
    if (on_sites := on_lattice(hamiltonian)) and needs_symmetries(on_sites):
        return by_symmetry.lowest_energy(on_sites, symmetry, ceiling)
    return lowest_level(hamiltonian, symmetry).energy


def known_energy(hamiltonian: AnyHamiltonian) -> float | None:
    """The ground state's from a closed form, or for a few real coordinates from a grid."""
    if hamiltonian.exact_energy is None and hamiltonian.given_potential:
        return energy_on_grid(cast(ContinuousHamiltonian, hamiltonian))
    return hamiltonian.exact_energy


def is_quick(hamiltonian: AnyHamiltonian) -> bool:
    """Whether diagonalisation takes only seconds."""
    on_sites = on_lattice(hamiltonian)
    return on_sites is not None and matrix_entries(on_sites) <= QUICK_ENTRIES


def connections(
    elements: MatrixElements, basis: Basis, numbers: np.ndarray
) -> tuple[np.ndarray, ...]:
    """For each nonzero ⟨s|O|s′⟩ of some s: the move, the row of s, the value, the code of s′."""
    moves, rows = elements.moves, basis.configs[numbers].astype(CONFIG_DTYPE)
    values = elements.off_diagonal(rows)
    move, row = np.nonzero(values)
    reached = basis.codes[numbers][row]
    for sites, shifts in zip(moves.sites.T, moves.shifts.T, strict=True):
        old = rows.T[sites]
        steps = (moves.shifted(old, shifts[:, None]) - old) // 2
        reached += (steps * basis.place_values[sites, None])[move, row]
    return move, row, values[move, row], reached


def sparse_product(matrix: sparse.csr_array, vectors: np.ndarray) -> np.ndarray:
    """With the columns of `vectors`. SciPy would make a complex copy of a real matrix each time."""
    if np.iscomplexobj(matrix) or not np.iscomplexobj(vectors):
        return matrix @ vectors
    return (matrix @ np.ascontiguousarray(vectors).view(float)).view(complex)


def sparse_bands(
    hamiltonian: LatticeHamiltonian, basis: Basis, chosen: np.ndarray, pool: ThreadPoolExecutor
) -> list[sparse.csr_array]:
    """The `chosen` rows of H − E∞ in bands, which threads build and multiply independently."""
    elements = hamiltonian.traceless_elements
    rows_per_block = max(ENTRIES_PER_BLOCK // elements.entries_per_config, 64)

    def block(start: int) -> sparse.csr_array:
        numbers = chosen[start : start + rows_per_block]
        rows = basis.configs[numbers].astype(CONFIG_DTYPE)
        _, row, values, reached = connections(elements, basis, numbers)
        columns = np.concatenate([numbers, basis.index_of_codes(reached)], dtype=np.int32)
        data = np.concatenate([elements.diagonal(rows), values])
        index = np.concatenate([np.arange(len(rows)), row], dtype=np.int32), columns
        return sparse.csr_array((data, index), shape=(len(rows), len(basis)))

    def band(first: int) -> sparse.csr_array:
        last = min(first + BLOCKS_PER_BAND * rows_per_block, len(chosen))
        return sparse.vstack(list(map(block, range(first, last, rows_per_block))), format="csr")

    return list(pool.map(band, range(0, len(chosen), BLOCKS_PER_BAND * rows_per_block)))


def _eigenpairs(
    bands: list[sparse.csr_array], pool: ThreadPoolExecutor
) -> Iterator[tuple[float, np.ndarray]]:
    """One at a time, each from a new start, since one Krylov space misses a degenerate partner."""
    size = bands[0].shape[1]
    if size <= LARGEST_DENSE:
        energies, vectors = np.linalg.eigh(sparse.vstack(bands).toarray())
        yield from zip(energies.tolist(), vectors.T, strict=True)
        return

    def times(vector: np.ndarray) -> np.ndarray:
        return np.concatenate(list(pool.map(lambda band: band @ vector, bands)))

    def shifted(vector: np.ndarray) -> np.ndarray:
        """ARPACK misses an eigenvalue of zero, so all lie below it but those already found."""
        return times(vector) / bound - 2 * vector + sum(3 * np.vdot(v, vector) * v for v in found)

    bound = max(abs(band).sum(axis=1).max() for band in bands) or 1.0
    found: list[np.ndarray] = []
    matrix = LinearOperator((size, size), lambda v: shifted(v.ravel()), dtype=bands[0].dtype)
    for number in range(size):
        start = np.random.default_rng(number).normal(size=size)
        found.append(eigsh(matrix, k=1, which="SA", v0=start, tol=1e-11)[1][:, 0])
        yield float(np.vdot(found[-1], times(found[-1])).real), found[-1]
