"""Exact diagonalisation in the Hamiltonian's sector."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from samplers.moves import CONFIG_DTYPE
from vmc.continuum import ContinuousHamiltonian
from vmc.errors import InputError
from vmc.hamiltonian import AnyHamiltonian, Hamiltonian, as_hamiltonian
from vmc.operators import Operator

MAX_STATES = 2**24
MAX_ENTRIES = 10**9
QUICK_ENTRIES = 5 * 10**7
LARGEST_DENSE = 256
ENTRIES_PER_BLOCK = 2**19
BLOCKS_PER_BAND = 16


class ExactState(NamedTuple):
    """The lowest eigenvalue, and a normalised eigenvector with a row of `configs` per amplitude."""

    energy: float
    amplitudes: np.ndarray
    configs: np.ndarray


def matrix_entries(hamiltonian: Hamiltonian) -> int:
    """States × (moves + sites), which sets the time and the memory of a diagonalisation."""
    return hamiltonian.space.dimension * (len(hamiltonian.elements.moves) + hamiltonian.n_sites)


def diagonalize(hamiltonian: Hamiltonian | Operator) -> ExactState:
    """The exact ground state, by the Lanczos method on the sparse matrix."""
    return _diagonalize(as_hamiltonian(hamiltonian))


def exact_energy(hamiltonian: AnyHamiltonian) -> float:
    """By a closed form, or by diagonalisation."""
    return getattr(hamiltonian, "exact_energy", None) or _diagonalize(hamiltonian).energy


def quick_exact_energy(hamiltonian: AnyHamiltonian) -> float | None:
    """The exact energy, if that takes only seconds."""
    if isinstance(hamiltonian, ContinuousHamiltonian):
        return hamiltonian.exact_energy
    return exact_energy(hamiltonian) if matrix_entries(hamiltonian) <= QUICK_ENTRIES else None


def _diagonalize(hamiltonian: AnyHamiltonian) -> ExactState:
    if isinstance(hamiltonian, ContinuousHamiltonian):
        raise InputError(
            f"A Hamiltonian of {hamiltonian.space} has no finite matrix to diagonalise. Use a "
            "variational run."
        )
    space = hamiltonian.space
    if space.dimension > MAX_STATES or matrix_entries(hamiltonian) > MAX_ENTRIES:
        raise InputError(
            f"Exact diagonalisation of {space} needs {space.dimension_text} states with "
            f"{len(hamiltonian.elements.moves):,} moves each, past the limit of {MAX_STATES:,} "
            f"states and {MAX_ENTRIES:.0e} for states × (moves + sites). Use a smaller extent, "
            "or a variational run."
        )
    configs = space.all_configs()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        energy, amplitudes = _lowest(sparse_bands(hamiltonian, configs, pool), pool)
    return ExactState(energy, amplitudes, configs)


def sparse_bands(
    hamiltonian: Hamiltonian, configs: np.ndarray, pool: ThreadPoolExecutor
) -> list[sparse.csr_array]:
    """The matrix as bands of rows, which threads build and multiply independently."""
    elements, moves = hamiltonian.elements, hamiltonian.elements.moves
    place_values, codes = _codes(configs, moves.levels)
    order = np.argsort(codes, kind="stable").astype(np.int32)
    sorted_codes = codes[order]
    rows_per_block = max(ENTRIES_PER_BLOCK // elements.entries_per_config, 64)

    def block(start: int) -> sparse.csr_array:
        rows = configs[start : start + rows_per_block].astype(CONFIG_DTYPE)
        diagonal, values = elements(rows)
        move, row = np.nonzero(values)
        reached = codes[start + row]
        for sites, shifts in zip(moves.sites.T, moves.shifts.T, strict=True):
            old = rows.T[sites]
            steps = (moves.shifted(old, shifts[:, None]) - old) // 2
            reached += (steps * place_values[sites, None])[move, row]
        own = np.arange(len(rows), dtype=np.int32)
        columns = np.concatenate([start + own, order[np.searchsorted(sorted_codes, reached)]])
        data = np.concatenate([diagonal, values[move, row]])
        index = np.concatenate([own, row], dtype=np.int32), columns
        return sparse.csr_array((data, index), shape=(len(rows), len(configs)))

    def band(first: int) -> sparse.csr_array:
        last = min(first + BLOCKS_PER_BAND * rows_per_block, len(configs))
        return sparse.vstack(list(map(block, range(first, last, rows_per_block))), format="csr")

    return list(pool.map(band, range(0, len(configs), BLOCKS_PER_BAND * rows_per_block)))


def _codes(configs: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Place values, and a distinct code Σ level × place value (mod 2⁶⁴) for each configuration."""
    n_sites = configs.shape[1]
    if levels**n_sites < 2**63:
        place_values = levels ** np.arange(n_sites, dtype=np.int64)[::-1]
    else:  # A dilute sector of many sites: random values collide with probability below 10⁻⁵.
        place_values = np.random.default_rng(0).integers(2**63, size=(n_sites,))
    codes = np.zeros(len(configs), np.int64)
    for column, place_value in zip(configs.T, place_values, strict=True):
        codes += (column.astype(np.int64) + levels - 1) // 2 * place_value
    return place_values, codes


def _lowest(bands: list[sparse.csr_array], pool: ThreadPoolExecutor) -> tuple[float, np.ndarray]:
    size = bands[0].shape[1]
    if size <= LARGEST_DENSE:
        energies, vectors = np.linalg.eigh(sparse.vstack(bands).toarray())
        return float(energies[0]), vectors[:, 0]

    def times(vector: np.ndarray) -> np.ndarray:
        return np.concatenate(list(pool.map(lambda band: band @ vector, bands)))

    # ARPACK misses an eigenvalue of zero, so move the whole spectrum below zero.
    bound = max(abs(band).sum(axis=1).max() for band in bands) or 1.0
    shifted = LinearOperator(
        (size, size), lambda v: times(v.ravel()) / bound - 2 * v.ravel(), dtype=bands[0].dtype
    )
    start = np.random.default_rng(0).normal(size=size)
    vector = eigsh(shifted, k=1, which="SA", v0=start, tol=1e-11)[1][:, 0]
    return float(np.vdot(vector, times(vector)).real), vector
