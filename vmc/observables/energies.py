"""The energy, and that after one Lanczos step."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.chunking import map_chunks
from ansatz.updates import amplitude_ratios
from ansatz.wavefunction import Wavefunction
from vmc.config_file import Table
from vmc.devices import compiled
from vmc.estimator import SpinEstimator
from vmc.hamiltonian import Hamiltonian
from vmc.observables.jackknife import Arrays, Draw

NEIGHBOURS_PER_CHUNK = 2**12
# Below this spread, relative to the energy, the local energies are the network's rounding.
ROUNDING = 1e-6


class Energy:
    """Sums are taken about the first draw's mean, so that the variance keeps its digits."""

    has_exact = True

    def __init__(self) -> None:
        self.about, self.centre = Table(), np.nan

    def deviations(self, draw: Draw) -> np.ndarray:
        if np.isnan(self.centre):
            self.centre = np.average(draw.energies.real, weights=draw.weights)
        return draw.energies - self.centre

    def sums(self, draw: Draw) -> Arrays:
        d = self.deviations(draw)
        powers = np.stack([d.real, abs(d) ** 2], axis=1)
        return {"weight": draw.block_sums(np.ones(len(d))), "energy": draw.block_sums(powers)}

    def values(self, means: Arrays) -> Arrays:
        first, second = means["energy"].T
        return {"energy": self.centre + first, "variance": second - first**2}


class Lanczos:
    """The lowest energy of (1 + αH)ψ for real α, and its variance.

    With K = H − centre, G is the Gram matrix of ψ, Kψ and K²ψ, from their local values.
    """

    has_exact = False

    def __init__(self, hamiltonian: Hamiltonian, energy: Energy) -> None:
        self._estimator, self._energy = SpinEstimator(hamiltonian.elements), energy
        self.about = Table()

    def sums(self, draw: Draw) -> Arrays:
        once = self._energy.deviations(draw)
        twice = _applied_twice(self._estimator, draw.psi, draw.configs, once, self._energy.centre)
        local = np.stack([np.ones(len(once)), once, twice], axis=1)
        return {"krylov": draw.block_sums((local.conj()[:, :, None] * local[:, None]).real)}

    def values(self, means: Arrays) -> Arrays:
        gram, centre = means["krylov"], self._energy.centre
        overlap, squared = gram[:, :2, :2], gram[:, 1:, 1:]
        matrix = (gram[:, :2, 1:] + gram[:, 1:, :2]) / 2
        vectors = np.broadcast_to([1.0, 0.0], (len(gram), 2))
        if (np.linalg.det(overlap) > (ROUNDING * centre) ** 2).all():
            whitening = np.linalg.inv(np.linalg.cholesky(overlap))
            lowest = np.linalg.eigh(whitening @ matrix @ whitening.swapaxes(1, 2))[1][..., 0]
            vectors = np.einsum("rji,rj->ri", whitening, lowest)
        first, second = (np.einsum("ri,rij,rj->r", vectors, m, vectors) for m in (matrix, squared))
        return {"lanczos_energy": centre + first, "lanczos_variance": second - first**2}


@compiled
def _applied_twice(
    estimator: SpinEstimator, psi: Wavefunction, configs: Array, once: Array, centre: float
) -> Array:
    """(K²ψ)(s)/ψ(s) = Σ ⟨s|K|s′⟩ · ψ(s′)/ψ(s) · (Kψ)(s′)/ψ(s′)."""
    table = estimator.elements

    def of_chunk(chunk: tuple[Array, Array]) -> Array:
        configs, once = chunk
        staying = (table.diagonal(configs).real - centre) * once
        if not len(table.moves):
            return staying
        elements = table.off_diagonal(configs).T
        terms = (elements * amplitude_ratios(psi, configs, table.moves, elements != 0)).ravel()
        starts = jnp.repeat(configs, len(table.moves), axis=0)
        change = table.moves.change(starts, jnp.tile(jnp.arange(len(table.moves)), len(configs)))
        terms *= estimator(psi, change.apply(starts)) - centre
        # ψ is exactly zero where its symmetry demands it, and there so is Kψ.
        finite = jnp.where(jnp.isfinite(terms), terms, 0)
        return staying + jax.lax.reshape(finite, elements.shape).sum(axis=1)

    chunk_size = max(NEIGHBOURS_PER_CHUNK // max(len(table.moves), 1), 1)
    return map_chunks(of_chunk, (configs, once), chunk_size)
