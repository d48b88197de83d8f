"""The energy, and that after one Lanczos step, both less H's constant."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks
from samplers.support.hardware import hardware
from vmc.observables.jackknife import Arrays, Draw, Probe
from vmc.operators import blur
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.devices import compiled
from vmc.support.tables import Table

CPU_NEIGHBOURS = 2**12
# Below this spread, relative to E − E∞, the local energies are the network's rounding.
ROUNDING = 1e-6
# If H has more moves than this, only some samples are picked, and each makes only a few.
MOST_SUMMED_MOVES, SAMPLES_PER_PICK, DRAWN_MOVES = 64, 8, 16
# In standard deviations of the local energy.
USUAL_DEVIATION = 3


class Energy(Probe):
    """Sums are taken about the first draw's mean, so that the variance keeps its digits."""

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


class Lanczos(Probe):
    """The lowest energy of (1 + αH)ψ, and its variance. The best α is real, as every ⟨Hⁿ⟩ is.

    With K = H − centre, G is the Gram matrix of ψ, Kψ and K²ψ, from their local values.
    """

    has_exact = False

    def __init__(self, hamiltonian: LatticeHamiltonian, energy: Energy, seed: int) -> None:
        self._estimator, self._energy = SpinEstimator(hamiltonian.traceless_elements), energy
        self._rng, self.about = np.random.default_rng(seed), Table()

    @property
    def _is_large(self) -> bool:
        return len(self._estimator.elements.moves) > MOST_SUMMED_MOVES

    @property
    def energies_per_sample(self) -> int:
        moves = len(self._estimator.elements.moves)
        return 1 + (DRAWN_MOVES // SAMPLES_PER_PICK if self._is_large else moves)

    def sums(self, draw: Draw) -> Arrays:
        is_drawn = self._is_large and not draw.is_sum
        return {"krylov": self._from_some_moves(draw) if is_drawn else self._from_all_moves(draw)}

    def _from_some_moves(self, draw: Draw) -> np.ndarray:
        """A few samples with a large Kψ carry most of ⟨K³⟩, so K²ψ is found for those most often.

        The noise of the drawn moves is taken out of |K²ψ|², so no entry has a bias.
        """
        centre = self._energy.centre_of(draw)
        once = np.where(draw.weights > 0, draw.energies - centre, 0)
        variance = np.average(abs(once) ** 2, weights=draw.weights)
        picked, scales = self._picked(draw.weights * (abs(once) ** 2 + (variance or 1) / 2))
        uniform = self._rng.random((len(picked), DRAWN_MOVES))
        twice, noise = jax.device_get(
            _drawn_krylov(
                self._estimator, draw.psi, draw.configs[picked], uniform, centre, variance**0.5
            )
        )
        third, fourth = (
            np.bincount(picked, scales * values, len(once))
            for values in ((once[picked].conj() * twice).real, abs(twice) ** 2 - noise)
        )
        moments = np.stack([np.ones(len(once)), once.real, abs(once) ** 2, third, fourth], axis=1)
        return draw.block_sums(moments[:, np.add.outer(range(3), range(3))])

    def _picked(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Samples picked in proportion to their sizes, and the scales that make a sum unbiased."""
        count = max(len(sizes) // SAMPLES_PER_PICK, 1)
        expected = count * sizes / sizes.sum()
        marks = np.arange(count) + self._rng.random()
        picked = np.searchsorted(np.cumsum(expected)[:-1], marks, side="right")
        return picked, 1 / expected[picked]

    def _from_all_moves(self, draw: Draw) -> np.ndarray:
        """K²ψ reaches two moves beyond ψ, so the draws, which are blurred once, are again."""
        centre, uniform = self._energy.centre_of(draw), self._rng.random(len(draw.configs))
        local, factors = jax.device_get(
            _krylov(self._estimator, draw.psi, draw.configs, uniform, centre, draw.is_sum)
        )
        # A sample that has landed on a zero of ψ has no weight.
        sound = np.isfinite(local).all(axis=1) & np.isfinite(factors)
        local = np.where(sound[:, None], local, 0)
        draw = draw._replace(weights=np.where(sound, factors * draw.weights, 0))
        return draw.block_sums((local.conj()[:, :, None] * local[:, None]).real)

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
        connected = estimator.connected(psi, configs)
        once = connected.energies - centre
        twice, oversampling = (connected.diagonal - centre) * once, jnp.ones(len(configs))
        if count:
            starts = jnp.repeat(configs, count, axis=0)
            change = table.moves.change(starts, jnp.tile(jnp.arange(count), len(configs)))
            energies, oversamplings = (
                values.reshape(-1, count)
                for values in estimator.with_oversampling(psi, change.apply(starts))
            )
            # ψ is exactly zero where its symmetry demands it, and there so is Kψ.
            terms = _finite(connected.elements * connected.ratios * (energies - centre))
            twice += terms.sum(axis=1)
            possible = connected.elements != 0
            own = blur.oversampling(table, possible, connected.densities)
            oversampling = blur.oversampling(
                table, possible, _finite(connected.densities * oversamplings), own
            )
        return jnp.stack([jnp.ones_like(once), once, twice], axis=1), oversampling

    moved = configs if is_sum else blur.blurred(table, configs, uniform)
    local, oversampling = map_chunks(of_chunk, moved, _chunk_size(estimator, count))
    if is_sum:
        return local, jnp.ones_like(oversampling)
    return local, estimator.with_oversampling(psi, configs)[1] / oversampling


@compiled
def _drawn_krylov(
    estimator: SpinEstimator,
    psi: Wavefunction,
    configs: Array,
    uniform: Float[Array, "samples drawn"],
    centre: float,
    spread: float,
) -> tuple[Array, Array]:
    """An estimate of (K²ψ)/ψ from a few moves, and the variance of that estimate.

    With δ = (Kψ)/ψ and t = ⟨s|K|s′⟩ ψ(s′)/ψ(s), the sum Σ t δ′ is c Σ t + Σ t (δ′ − c), of which
    only the second part is drawn. One move changes δ little, so c is δ, cut off near a zero of ψ.
    """
    table = jax.tree.map(jnp.asarray, estimator.elements)

    def of_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        configs, uniform = chunk
        connected, count = estimator.connected(psi, configs), uniform.shape[1]
        once, terms = connected.energies - centre, connected.elements * connected.ratios
        cut = _finite(once / jnp.hypot(1, abs(once) / (USUAL_DEVIATION * spread)))

        chances = (connected.elements != 0) * blur.chances(table)
        ends = jnp.cumsum(chances, axis=1)
        moves = (ends[:, None] > (uniform * ends[:, -1:])[..., None]).argmax(axis=-1)
        starts = jnp.repeat(configs, count, axis=0)
        there = estimator(psi, table.moves.change(starts, moves.ravel()).apply(starts))
        scaled = jnp.take_along_axis(terms / chances * ends[:, -1:], moves, axis=1)
        drawn = _finite(scaled * (there.reshape(-1, count) - centre - cut[:, None]))

        twice = (connected.diagonal - centre) * once + cut * terms.sum(axis=1) + drawn.mean(axis=1)
        return twice, drawn.var(axis=1, ddof=1) / count

    return map_chunks(of_chunk, (configs, uniform), _chunk_size(estimator, uniform.shape[1]))


def _chunk_size(estimator: SpinEstimator, neighbours: int) -> int:
    """How many samples to take at once, if each needs the local energies of this many more."""
    most = CPU_NEIGHBOURS if hardware().is_cpu else estimator.chunk_size
    return max(most // max(neighbours, 1), 1)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
