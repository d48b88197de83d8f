"""The energy, and that after one Lanczos step, both less H's constant."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks
from vmc.observables.jackknife import Arrays, Draw
from vmc.operators import blur
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.devices import compiled
from vmc.support.tables import Table

NEIGHBOURS_PER_CHUNK = 2**12
# Below this spread, relative to E − E∞, the local energies are the network's rounding.
ROUNDING = 1e-6


class Energy:
    """Sums are taken about the first draw's mean, so that the variance keeps its digits."""

    has_exact = True

    def __init__(self) -> None:
        self.about, self.centre = Table(), np.nan

    def centre_of(self, draw: Draw) -> float:
        if np.isnan(self.centre):
            self.centre = np.average(draw.energies.real, weights=draw.weights)
        return self.centre

    def sums(self, draw: Draw) -> Arrays:
        d = draw.energies - self.centre_of(draw)
        powers = np.stack([d.real, abs(d) ** 2], axis=1)
        return {"weight": draw.block_sums(np.ones(len(d))), "energy": draw.block_sums(powers)}

    def values(self, means: Arrays) -> Arrays:
        first, second = means["energy"].T
        return {"energy": self.centre + first, "variance": second - first**2}


class Lanczos:
    """The lowest energy of (1 + αH)ψ for real α, and its variance.

    With K = H − centre, G is the Gram matrix of ψ, Kψ and K²ψ, from their local values. K²ψ
    reaches two moves beyond ψ, so the draws, which are blurred once, are blurred again.
    """

    has_exact = False

    def __init__(self, hamiltonian: Hamiltonian, energy: Energy, seed: int) -> None:
        self._estimator, self._energy = SpinEstimator(hamiltonian.traceless_elements), energy
        self._rng, self.about = np.random.default_rng(seed), Table()

    def sums(self, draw: Draw) -> Arrays:
        centre, uniform = self._energy.centre_of(draw), self._rng.random(len(draw.configs))
        local, factors = jax.device_get(
            _krylov(self._estimator, draw.psi, draw.configs, uniform, centre, draw.is_sum)
        )
        # A sample that has landed on a zero of ψ has no weight.
        sound = np.isfinite(local).all(axis=1) & np.isfinite(factors)
        local = np.where(sound[:, None], local, 0)
        draw = draw._replace(weights=np.where(sound, factors * draw.weights, 0))
        return {"krylov": draw.block_sums((local.conj()[:, :, None] * local[:, None]).real)}

    def values(self, means: Arrays) -> Arrays:
        gram, centre = means["krylov"] / means["krylov"][:, :1, :1], self._energy.centre
        overlap, matrix, squared = gram[:, :2, :2], gram[:, 1:, :2], gram[:, 1:, 1:]
        vectors = np.broadcast_to([1.0, 0.0], (len(gram), 2))
        if (np.linalg.det(overlap) > (ROUNDING * centre) ** 2).all():
            whitening = np.linalg.inv(np.linalg.cholesky(overlap))
            # α takes ⟨K²⟩ from |Kψ|² alone. Near convergence, ⟨ψ|K²ψ⟩ is mostly noise.
            steady = matrix.copy()
            steady[:, 1, 0] = matrix[:, 0, 1]
            lowest = np.linalg.eigh(whitening @ steady @ whitening.swapaxes(1, 2))[1][..., 0]
            vectors = np.einsum("rji,rj->ri", whitening, lowest)
        first, second = (np.einsum("ri,rij,rj->r", vectors, m, vectors) for m in (matrix, squared))
        return {"lanczos_energy": centre + first, "lanczos_variance": second - first**2}


@compiled(static_argnums=5)
def _krylov(
    estimator: SpinEstimator,
    psi: Wavefunction,
    configs: Array,
    uniform: Array,
    centre: float,
    is_sum: bool,
) -> tuple[Array, Array]:
    """1, (Kψ)/ψ and (K²ψ)/ψ after a second blur, and the factor that it puts on each weight.

    (K²ψ)(s)/ψ(s) = Σ ⟨s|K|s′⟩ · ψ(s′)/ψ(s) · (Kψ)(s′)/ψ(s′).
    """
    table = estimator.elements
    count = len(table.moves)

    def of_chunk(configs: Array) -> tuple[Array, Array]:
        couplings = estimator.couplings(psi, configs)
        once = couplings.energies - centre
        twice, crowding = (couplings.diagonal - centre) * once, jnp.ones(len(configs))
        if count:
            starts = jnp.repeat(configs, count, axis=0)
            change = table.moves.change(starts, jnp.tile(jnp.arange(count), len(configs)))
            energies, crowdings = (
                values.reshape(-1, count)
                for values in estimator.with_crowding(psi, change.apply(starts))
            )
            # ψ is exactly zero where its symmetry demands it, and there so is Kψ.
            twice += _finite(couplings.elements * couplings.ratios * (energies - centre)).sum(
                axis=1
            )
            possible = couplings.elements != 0
            own = blur.crowding(table, possible, couplings.densities)
            crowding = blur.crowding(table, possible, _finite(couplings.densities * crowdings), own)
        return jnp.stack([jnp.ones_like(once), once, twice], axis=1), crowding

    moved = configs if is_sum else blur.blurred(table, configs, uniform)
    local, crowding = map_chunks(of_chunk, moved, max(NEIGHBOURS_PER_CHUNK // max(count, 1), 1))
    if is_sum:
        return local, jnp.ones_like(crowding)
    return local, estimator.with_crowding(psi, configs)[1] / crowding


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
