"""A lattice as the tables that translation-invariant networks read."""

from typing import NamedTuple

import numpy as np

from ansatz.networks.encoding import Table
from vmc.families.cells import as_table
from vmc.lattices.crystal import Crystal, cell_count
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.support.errors import InputError


class Tiling(NamedTuple):
    """The sites of each patch, a number for each displacement, and those of adjacent patches."""

    patches: Table
    offsets: Table
    kernel: tuple[int, ...]


def crystal_of(hamiltonian: LatticeHamiltonian) -> Crystal:
    if not hamiltonian.crystal:
        raise InputError(
            "This network needs a lattice of unit cells, and there are only sites or edges. Use "
            "kind = 'rbm', or another lattice."
        )
    return hamiltonian.crystal


def taps(hamiltonian: LatticeHamiltonian) -> Table:
    """For each cell, a number for where each site lies from it. Its own sites come first."""
    crystal, kept = hamiltonian.crystal, np.ones(hamiltonian.space.n_sites, bool)
    if not crystal and hamiltonian.lattice and (whole := hamiltonian.lattice.whole):
        crystal, kept = whole.crystal, whole.numbers >= 0  # A vacancy is read as no site.
    patches, offsets, _ = map(np.array, _tiling(crystal or crystal_of(hamiltonian), 1))
    offsets, members = (offsets - offsets[0, 0]) % (offsets.max() + 1), patches.shape[1]
    numbers = (offsets[..., None] * members + np.arange(members)).reshape(len(offsets), -1)
    return as_table(numbers[:, kept])


def default_patch(hamiltonian: LatticeHamiltonian) -> int:
    """Two cells along each axis, where that fits and a cell holds one site."""
    crystal = crystal_of(hamiltonian)
    return 2 if len(crystal.basis) == 1 and not (crystal.periods % 2).any() else 1


def tiling(hamiltonian: LatticeHamiltonian, patch: int | list[int]) -> Tiling:
    return _tiling(crystal_of(hamiltonian), patch)


def _tiling(crystal: Crystal, patch: int | list[int]) -> Tiling:
    longest = np.gcd.reduce(crystal.periods, axis=0)
    if np.shape(patch) not in ((), longest.shape) or (longest % patch).any():
        valid = [[n for n in range(1, length + 1) if length % n == 0] for length in longest]
        raise InputError(
            f"patch = {patch} does not divide the lattice. Give one size, or one for each axis, "
            f"from {' × '.join(map(str, valid))}."
        )
    sizes = np.broadcast_to(patch, longest.shape)
    coarse = Crystal(crystal.vectors, crystal.basis, crystal.periods // sizes, crystal.periodic)
    members = crystal.cell_index(coarse.cells[:, None] * sizes + list(np.ndindex(*sizes)))
    patches = members[..., None] * len(crystal.basis) + np.arange(len(crystal.basis))

    def code(steps: np.ndarray) -> np.ndarray:
        """Equal for displacements that differ by periods."""
        wrapped = coarse.cell_index(steps * crystal.periodic)
        spans = 2 * abs(np.diag(coarse.periods)) + 3
        direct = np.moveaxis(steps * ~crystal.periodic + spans // 2, -1, 0)
        return np.ravel_multi_index(tuple(direct), spans) * cell_count(coarse.periods) + wrapped

    known, offsets = np.unique(code(coarse.cells - coarse.cells[:, None]), return_inverse=True)
    kernel = np.flatnonzero(np.isin(known, code(coarse.steps)))
    patches = patches.reshape(len(members), -1)
    return Tiling(as_table(patches), as_table(offsets), tuple(kernel.tolist()))
