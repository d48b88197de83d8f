"""The translations that keep a Hamiltonian, and the Fourier transform over them."""

import dataclasses

import numpy as np
from jaxtyping import Complex, Float, Int

from vmc.lattices.crystal import cells_within
from vmc.operators.algebra import gain_of
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.spectra.words import Word, ordered


@dataclasses.dataclass(frozen=True)
class Translations:
    """Translation R sends mode i to modes[R, i], and multiplies its c† by exp(i·angles[R, i]).

    The identity comes first, and is the only one on an open or a disordered cluster.
    waves: exp(−ik·R) / √count, with a row for each momentum k.
    """

    modes: Int[np.ndarray, "count modes"]
    angles: Float[np.ndarray, "count modes"]
    waves: Complex[np.ndarray, "count count"]

    @classmethod
    def of(cls, hamiltonian: LatticeHamiltonian) -> "Translations":
        crystal, images = hamiltonian.crystal, hamiltonian.particle_images
        # Pairing across a twisted boundary keeps the translations only up to a further phase.
        repeat = None if images and images.modulus else hamiltonian.repeat
        if crystal is None or repeat is None:
            modes = np.arange(hamiltonian.space.n_sites)[None]
            return cls(modes, np.zeros(modes.shape), np.ones((1, 1), complex))
        periods = np.round(crystal.periods @ np.linalg.inv(repeat)).astype(int)
        steps, momenta = cells_within(periods), cells_within(periods.T)
        steps = steps[np.argsort(steps.any(axis=1), kind="stable")]
        modes = np.array([crystal.translation(step @ repeat) for step in steps])
        gauge = np.array(images.gauge) if images and images.gauge else np.zeros(modes.shape[1])
        phases = 2 * np.pi * momenta @ (steps @ np.linalg.inv(periods)).T
        return cls(modes, gauge[modes] - gauge, np.exp(-1j * phases) / len(steps) ** 0.5)

    @property
    def count(self) -> int:
        return len(self.modes)

    @property
    def opposites(self) -> Int[np.ndarray, " count"]:
        """For each momentum k, the row of −k."""
        return abs(self.waves @ self.waves.T).argmax(axis=1)

    def images(self, word: Word) -> list[tuple[Word, complex]]:
        """Under each translation, a word on modes becomes this other one, times this factor."""
        symbols, modes = [symbol for symbol, _ in word], [mode for _, mode in word]
        phases = np.exp(1j * self.angles[:, modes] @ np.array([*map(gain_of, symbols)], float))
        moved = (
            ordered(tuple(zip(symbols, x, strict=True))) for x in self.modes[:, modes].tolist()
        )
        return [(new, sign * phase) for (new, sign), phase in zip(moved, phases, strict=True)]
