"""The energy, and that after one or two Lanczos steps, all less H's constant."""

import math

import jax
import numpy as np

from vmc.observables.jackknife import BLOCKS, Arrays, Draw, Probe, standard_error
from vmc.observables.krylov import (
    drawn_to_second_power,
    drawn_to_third_power,
    importance,
    summed_powers,
)
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.tables import Table

# Below this spread, relative to E − E∞, the local energies are the network's rounding.
ROUNDING = 1e-6
# If H has more moves than this, only some samples are picked, and each makes only a few.
MOST_SUMMED_MOVES, SAMPLES_PER_PICK, DRAWN_MOVES = 64, 8, 16
# The same for a second step, whose picks each cost a sum over all moves for each that they make.
MOST_TWICE_SUMMED_MOVES, SECOND_DRAWN_MOVES = 16, 4
# With fewer picks than this, the rare ones that carry ⟨K⁵⟩ may be missing from its error too.
FEWEST_PICKS = 1024
# A second step that was asked for takes this many times as long as the first.
SECOND_COST = 8
# Drawing a sample takes about as long as this many local energies.
SAMPLING_COST = 3
# A change is resolved if it is this many errors.
CLEAR = 3
# A variance with a larger relative error rests on under a hundred of the samples.
RARE_SAMPLES = 0.1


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

    With K = H − centre, G is the Gram matrix of ψ, Kψ and K²ψ, from their local values. A second
    step, to (1 + αH + βH²)ψ, adds K³ψ on a few of the samples. What it leaves unresolved is NaN.

    second_cost: the time of the second step over that of the first, or 0 for none.
    """

    has_exact = False

    def __init__(
        self, hamiltonian: LatticeHamiltonian, energy: Energy, seed: int, second_cost: int = 0
    ) -> None:
        self._estimator, self._energy = SpinEstimator(hamiltonian.traceless_elements), energy
        self._moves, self.second_cost = len(self._estimator.elements.moves), second_cost
        # Each step has its own random numbers, so that a second one leaves the first as it is.
        self._rngs = {1: np.random.default_rng(seed), 2: np.random.default_rng([seed, 2])}
        self._first_total, self._picks, self._is_sum = np.zeros((3, 3)), 0, False
        self.about = Table()

    @property
    def energies_per_sample(self) -> int:
        """Of the first step."""
        is_large = self._moves > MOST_SUMMED_MOVES
        return 1 + (DRAWN_MOVES // SAMPLES_PER_PICK if is_large else self._moves)

    @property
    def picks_per_sample(self) -> float:
        """Of the second step."""
        onward = self._moves if self._moves <= MOST_TWICE_SUMMED_MOVES else SECOND_DRAWN_MOVES
        cost = (1 + onward) * (1 + self._moves)
        return min(self.second_cost * (SAMPLING_COST + self.energies_per_sample) / cost, 1)

    def sums(self, draw: Draw) -> Arrays:
        self._is_sum = draw.is_sum
        sums = {"krylov": draw.block_sums(self._first_parts(draw))}
        self._first_total += sums["krylov"].sum(axis=0)
        if self.second_cost:
            sums["krylov2"] = draw.block_sums(self._second_parts(draw))
        return sums

    @property
    def _draws_first_step(self) -> bool:
        return self._moves > MOST_SUMMED_MOVES and not self._is_sum

    def _first_parts(self, draw: Draw) -> np.ndarray:
        """Each sample's part of G."""
        size, rng, centre = len(draw.configs), self._rngs[1], self._energy.centre_of(draw)
        if not self._draws_first_step:
            return self._from_all_moves(draw, 1, size)
        once, count = _deviations(draw, centre), max(size // SAMPLES_PER_PICK, 1)
        spread = np.average(abs(once) ** 2, weights=draw.weights) ** 0.5 or 1.0
        picked, scales = _picked(draw.weights * importance(once, spread), count, rng)
        uniform = rng.random((count, DRAWN_MOVES))
        products = drawn_to_second_power(
            self._estimator, draw.psi, draw.configs[picked], uniform, centre, spread
        )
        gram = _by_sample(draw, picked, scales, jax.device_get(products))
        moments = [np.ones(size), once.real, abs(once) ** 2, gram[:, 1, 2], gram[:, 2, 2]]
        return np.stack(moments, axis=1)[:, np.add.outer(range(3), range(3))]

    def _second_parts(self, draw: Draw) -> np.ndarray:
        """All of G comes from the same few samples, since its entries nearly cancel in the gain."""
        size, rng, centre = len(draw.configs), self._rngs[2], self._energy.centre_of(draw)
        share = size if draw.is_sum else size * self.picks_per_sample
        if draw.number % max(int(1 / share), 1):  # One pick costs more than a draw may.
            return np.zeros((size, 4, 4))
        count = math.ceil(share)
        self._picks += count
        if draw.is_sum or self._moves <= MOST_TWICE_SUMMED_MOVES:
            return self._from_all_moves(draw, 2, count)
        # These two only steer the drawing, so their noise does no harm.
        (norm, *_), (_, second, third), _ = self._first_total
        spread, slope = ((second / norm) ** 0.5, third / second) if second else (1.0, 0.0)
        sizes = importance(_deviations(draw, centre), spread)
        picked, scales = _picked(draw.weights * sizes, count, rng)
        uniform = rng.random((count, 1 + SECOND_DRAWN_MOVES))
        products, oversampling = jax.device_get(
            drawn_to_third_power(
                self._estimator, draw.psi, draw.configs[picked], uniform, centre, spread, slope
            )
        )
        return _by_sample(draw, picked, scales * sizes[picked] / oversampling, products)

    def _from_all_moves(self, draw: Draw, steps: int, count: int) -> np.ndarray:
        """The samples are picked evenly, since the blur moves them on."""
        size, rng = len(draw.configs), self._rngs[steps]
        picked = np.arange(size) if count == size else _picked(np.ones(size), count, rng)[0]
        uniform, centre = rng.random((steps, count)), self._energy.centre_of(draw)
        local, factors = jax.device_get(
            summed_powers(
                self._estimator, draw.psi, draw.configs[picked], uniform, centre, draw.is_sum
            )
        )
        with np.errstate(invalid="ignore"):
            products = (local.conj()[:, :, None] * local[:, None]).real
        return _by_sample(draw, picked, factors * size / count, products)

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
        found = {"lanczos_energy": centre + first, "lanczos_variance": second - first**2}
        if not self.second_cost:
            return found
        return self._with_second_step(found, gram[:, 1, 1] - gram[:, 0, 1] ** 2, means["krylov2"])

    def _with_second_step(self, found: Arrays, variance0: np.ndarray, gram: np.ndarray) -> Arrays:
        """The picks give what the second step changes, and all samples what it starts from."""
        unknown = np.full(len(gram), np.nan)
        found = found | {"lanczos2_energy": unknown, "lanczos2_variance": unknown}
        is_enough = self._is_sum or self._picks >= FEWEST_PICKS
        if not (is_enough and (steps := _both_steps(gram, self._energy.centre))):
            return found
        gain, left1, left2 = steps
        if self._draws_first_step:  # These picks have K²ψ without the noise of drawn moves.
            found["lanczos_variance"] = left1 * variance0
        if _is_clear(gain):
            found["lanczos2_energy"] = found["lanczos_energy"] - gain
            variance1, is_common = found["lanczos_variance"], _is_clear(variance0, 1 / RARE_SAMPLES)
            if is_common and _is_clear(variance1) and _is_clear(variance1 * left2):
                found["lanczos2_variance"] = variance1 * left2
        return found


def _is_clear(replicas: np.ndarray, errors: float = CLEAR) -> bool:
    """Whether a quantity is known to be above zero."""
    return bool(replicas[0] > errors * standard_error(replicas))


def _both_steps(gram: np.ndarray, centre: float) -> tuple[np.ndarray, ...] | None:
    """E₁ − E₂, Var₁/Var₀ and Var₂/Var₁ in each replica of the jackknife, from G of ψ to K³ψ."""
    gram = gram / gram[:, :1, :1]
    # ⟨ψ|Kⁿ⁺¹ψ⟩ is mostly noise near convergence, and ⟨Kψ|Kⁿψ⟩ is the same number.
    gram[:, 0, 2:] = gram[:, 2:, 0] = gram[:, 1, 1:3]
    # Noise or rounding may leave no Kψ or K²ψ apart from the vectors before it.
    minors = np.stack([np.linalg.det(gram[:, :n, :n]) for n in (1, 2, 3)], axis=1)
    if not (minors[:, 1:] / minors[:, :-1] > (ROUNDING * centre ** np.arange(1, 3)) ** 2).all():
        return None
    (energy1, variance1), (energy2, variance2) = (_lowest(gram[:, :n, :n]) for n in (3, 4))
    return energy1 - energy2, variance1 / minors[:, 1], variance2 / variance1


def _lowest(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """⟨K⟩ and the variance of the lowest state in the span of all but G's last vector.

    The noise of the coefficients raises the state's energy, and lowers the minimum that the same
    samples show by as much. Twice that is added, which gives the energy on fresh samples.
    """
    overlap, squared = gram[:, :-1, :-1], gram[:, 1:, 1:]
    matrix = (gram[:, 1:, :-1] + gram[:, :-1, 1:]) / 2
    whitening = np.linalg.inv(np.linalg.cholesky(overlap))
    levels, states = np.linalg.eigh(whitening @ matrix @ whitening.swapaxes(1, 2))
    energies, vectors = levels[:, 0], np.einsum("rji,rj->ri", whitening, states[..., 0])
    # The replicas' coefficients have 1/(BLOCKS − 1) of the variance of those from all samples.
    shifted = matrix[0] - energies[0] * overlap[0]
    rise = (BLOCKS - 1) * np.einsum("ri,ij,rj->r", vectors[1:], shifted, vectors[1:]).mean()
    return energies + 2 * rise, np.einsum("ri,rij,rj->r", vectors, squared, vectors) - energies**2


def _deviations(draw: Draw, centre: float) -> np.ndarray:
    return np.where(draw.weights > 0, draw.energies - centre, 0)


def _picked(
    sizes: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples picked in proportion to their sizes, and the scales that make a sum unbiased."""
    expected = count * sizes / sizes.sum()
    marks = np.arange(count) + rng.random()
    picked = np.searchsorted(np.cumsum(expected)[:-1], marks, side="right")
    return picked, 1 / expected[picked]


def _by_sample(draw: Draw, picked: np.ndarray, scales: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Each sample's part of G, from its picks. One that has landed on a zero of ψ has no weight."""
    sound = np.isfinite(grams).all(axis=(1, 2)) & np.isfinite(scales)
    parts = np.zeros((len(draw.configs), *grams.shape[1:]))
    np.add.at(parts, picked[sound], scales[sound, None, None] * grams[sound])
    return parts
