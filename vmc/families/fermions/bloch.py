"""One-body matrices that repeat with a cell, and so fall into a small block for each momentum."""

from typing import Any

import numpy as np
from jaxtyping import Inexact

from ansatz.networks.sharing import Sharing, sharing
from vmc.families import cells
from vmc.lattices.crystal import cells_within
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.operators.particles.mean_field import Matrix

Blocks = Inexact[np.ndarray, "momenta cell_modes cell_modes"]
# An imaginary part below this is rounding, left by the sum over momenta of a real matrix.
ROUNDING = 1e-10


def antiperiodic_axes(hamiltonian: ParticleHamiltonian) -> np.ndarray | None:
    """Whether each axis is, or None if any has another twist."""
    twist = hamiltonian.lattice.twist if hamiltonian.lattice else None
    if twist is None:
        return np.zeros(1, bool)
    return None if abs(np.sin(twist)).max() > 1e-12 else np.cos(twist) < 0


def repeating_cell(hamiltonian: ParticleHamiltonian) -> Any:
    """That of H, or None if the orbitals can share no translations."""
    return None if antiperiodic_axes(hamiltonian) is None else cells.own_cell(hamiltonian)


class Bloch:
    """M(k)[a, b] = Σⱼ exp(ik·(rⱼ − rₐ)) M[a, j], over the copies j of mode b of the cell."""

    def __init__(self, hamiltonian: ParticleHamiltonian, cell: Any) -> None:
        crystal, shifts = hamiltonian.crystal, cells.translations(hamiltonian.crystal, cell)
        self._has_one_cell = len(shifts) < 2
        if self._has_one_cell:
            return
        antiperiodic = antiperiodic_axes(hamiltonian)
        assert crystal and antiperiodic is not None
        signs = cells.boundary_signs(crystal, cell, antiperiodic)
        self._shared = sharing(cells.as_table(shifts), cells.as_table(signs), shifts.shape[1])
        firsts = np.unique(shifts.min(axis=0))
        copies = shifts[:, firsts]
        # The rows of the first cell, with the axes (its mode, translation, mode of the other cell).
        self._rows = Sharing(*(each[firsts][:, copies] for each in self._shared))

        repeats = crystal.periods @ np.linalg.inv(cells.edges_of(crystal, cell))
        laps = 2 * np.pi * cells_within(repeats.round().astype(int).T) + np.pi * antiperiodic
        fractions = crystal.cells.repeat(len(crystal.basis), 0) @ np.linalg.inv(crystal.periods)
        waves = np.exp(1j * laps @ fractions.T)
        self._at_firsts, self._at_copies = waves[:, firsts], waves[:, copies]

    def blocks(self, matrix: Matrix) -> Blocks:
        """Of the matrix averaged over the translations."""
        if self._has_one_cell:
            return matrix[None]
        numbers, signed = self._shared.numbers.ravel(), (matrix * self._shared.signs).ravel()
        totals: Any = np.bincount(numbers, signed.real)
        if np.iscomplexobj(signed):
            totals = totals + 1j * np.bincount(numbers, signed.imag)
        rows = totals[self._rows.numbers] * self._rows.signs / len(self._at_firsts)
        sums = np.einsum("atb,ktb->kab", rows, self._at_copies, optimize=True)
        return self._at_firsts.conj()[..., None] * sums

    def matrix(self, blocks: Blocks) -> Matrix:
        """The whole matrix that has these blocks."""
        if self._has_one_cell:
            return blocks[0]
        turned = self._at_firsts[..., None] * blocks / len(blocks)
        rows = np.einsum("kab,ktb->atb", turned, self._at_copies.conj(), optimize=True)
        parameters = np.zeros(rows.size, complex)
        parameters[self._rows.numbers] = rows * self._rows.signs
        return np.real_if_close(parameters, ROUNDING)[self._shared.numbers] * self._shared.signs
