"""Spectra from dense matrices on the whole Hilbert space, and runs that hold an exact state."""

import functools
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from fock import fock_matrix
from oracles import basis, kron_matrix, sector_matrix

import vmc


class Dense:
    """The lowest level of a Hamiltonian's sector, as an even mixture if it is degenerate."""

    def __init__(self, hamiltonian):
        self.hamiltonian, space = hamiltonian, hamiltonian.space
        if space.has_particles:
            keys = ("modes_per_site", "levels", "is_fermionic", "n_sites", "double_occupancy")
            whole = SimpleNamespace(numbers=(), **{key: getattr(space, key, True) for key in keys})
            self.matrix = lambda operator: fock_matrix(operator, whole)[0]
            every = fock_matrix(hamiltonian.operator, whole)[1]
            own, self.configs = fock_matrix(hamiltonian.operator, space)
        else:
            own, self.configs = sector_matrix(hamiltonian)
            every = basis(space.n_sites, space.levels)
            kept = np.full(len(every), True)
            if hamiltonian.constraints:
                kept = (every[:, None] == self.configs).all(axis=-1).any(axis=1)
            every, kept = every[kept], np.ix_(kept, kept)
            self.matrix = lambda operator: kron_matrix(operator, space.n_sites, space.levels)[kept]
        energies, vectors = np.linalg.eigh(np.real_if_close(own))
        self.energy, self.lowest = energies[0], vectors[:, energies < energies[0] + 1e-8]
        self.states = (every[:, None] == self.configs).all(axis=-1) @ self.lowest
        self.energies, self.vectors = np.linalg.eigh(self.matrix(hamiltonian.operator))

    def poles(self, matrices, sign=1):
        """The frequencies and weights of the sum of these operators' spectra."""
        overlaps = [self.vectors.conj().T @ matrix @ self.states for matrix in matrices]
        weights = (abs(np.array(overlaps)) ** 2).sum(axis=0).mean(axis=1)
        return sign * (self.energies - self.energy), weights

    @functools.cache  # noqa: B019
    def on_sites(self, make):
        return np.array([self.matrix(make(site)) for site in range(self.hamiltonian.n_sites)])

    def at(self, spectrum, point, make, sign=1):
        """Σ exp(∓iq·r) make(r) / √N, or make(site)."""
        if spectrum.wave_vectors is None:
            return self.on_sites(make)[spectrum.sites[point]]
        phases = self.hamiltonian.lattice.positions @ spectrum.wave_vectors[point]
        return np.tensordot(
            np.exp(-1j * sign * phases) / len(phases) ** 0.5, self.on_sites(make), 1
        )

    def run(self, **keys):
        """A finished run whose model is a user's table of the exact amplitudes."""
        levels, size = self.hamiltonian.space.levels, self.configs.shape[1]
        places = levels ** np.arange(size)
        table = np.full(levels**size, -60, complex)
        amplitudes = self.lowest[:, 0].astype(complex)
        table[(self.configs + levels - 1) // 2 @ places] = np.log(amplitudes + 1e-26)

        def model(params, configs):
            index = (configs.astype(int) + levels - 1) // 2 @ places
            return jnp.asarray(table)[index] + 0 * params["unused"]

        sampler = vmc.Metropolis(samples=256, final_samples=1024)
        keys |= {"params": {"unused": np.zeros(())}, "sign_rule": "none", "sampler": sampler}
        return vmc.ground_state(
            self.hamiltonian, model, steps=0, gfmc=False, progress=False, **keys
        )


def smoothed(omega, weight, grid, width=0.2):
    return weight @ np.exp(-0.5 * ((grid - omega[:, None]) / width) ** 2)


def strongest(omega, weight):
    """The frequency and the weight of the level that holds the most."""
    held = (abs(omega[:, None] - omega) < 1e-7) @ weight
    return omega[held.argmax()], held.max()
