"""The Jastrow guide that is nearest in energy to a trained state.

If a guide is the ground state times exp(f), its energy lies above the ground state's by

    ½ ⟨Σ rate(s → s′) (f(s′) − f(s))²⟩,    with rate = |⟨s|H|s′⟩ ψ(s′)/ψ(s)|,

and that excess sets the noise of a projection. So the fit is one of log-ratios, weighted by rates.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from samplers.mcmc.moves import Change, Moves, level_index
from vmc.projection.jastrow import JastrowGuide
from vmc.projection.symmetries import Symmetries, classes, pair_classes

# Sites times levels. The fit holds a few matrices with this many rows and columns.
MOST_FEATURES = 2048
# With so many ratios for each parameter, the fit's noise adds a few percent to the excess.
RATIOS_PER_PARAMETER, FEWEST_RATIOS, MOST_RATIOS = 20, 30_000, 400_000
FEWEST_SAMPLES, MOST_SAMPLES = 512, 4096
# Samples times features squared, at which the fit takes about ten seconds.
MOST_WORK = 10**9
# What a log-ratio misses, about 0.2, over the size of a weight that the data say nothing about.
RIDGE = 0.2
ITERATIONS = 100


class Ratios(NamedTuple):
    """|ψ(s′)/ψ(s)| of a state, by sample and move. Where `sizes` is zero, they are not to be used.

    configs: samples of |ψ|². sizes: |⟨s|H|s′⟩|.
    """

    configs: np.ndarray
    sizes: np.ndarray
    ratios: np.ndarray


class JastrowFit:
    """log ψ = a·x + ½ (x − p)ᵀW(x − p), with every symmetry of H.

    Centring x on its mean p keeps a and W apart, so that least squares converges quickly.
    """

    def __init__(self, symmetries: Symmetries) -> None:
        self._levels, images = symmetries.space.levels, symmetries.on_levels()
        self._size = size = symmetries.space.n_sites * self._levels
        self._singles, pairs = _indicator(classes(images, size)), pair_classes(images, size)
        site = np.arange(size) // self._levels
        self._pairs = _indicator(pairs.ravel(), (site[:, None] != site).ravel())
        # One level of each site follows from its others.
        self._free = self._pairs.shape[1] * (1 - 1 / self._levels) ** 2

    @property
    def samples_wanted(self) -> int:
        """A sample tells about one independent ratio for each site."""
        wanted = RATIOS_PER_PARAMETER * self._free * self._levels / self._size
        return int(min(np.clip(wanted, FEWEST_SAMPLES, MOST_SAMPLES), MOST_WORK / self._size**2))

    def __call__(self, data: Ratios, moves: Moves, rng: np.random.Generator) -> JastrowGuide:
        guide = JastrowGuide(np.zeros((self._size,) * 2), np.zeros(self._size), self._levels)
        sample, move, weights = self._drawn(data, rng)
        sites = np.asarray(moves.sites)[move]
        before = data.configs[sample[:, None], sites]
        old, new = guide.places(Change(sites, before, moves.shifted(before, moves.shifts[move])))
        places, steps = np.hstack([new, old]), np.hstack([1.0 * (new != old), -1.0 * (new != old)])

        x = np.eye(self._levels)[level_index(data.configs, self._levels)].reshape(-1, self._size)
        mean = self._singles @ (x.mean(axis=0) @ self._singles / self._singles.sum(axis=0))
        targets = np.log(data.ratios[sample, move])
        bias, matrix = self._solved(x - mean, sample, places, steps, weights, targets)

        # A level that no move has led to is taken to be as rare as the rarest that one has.
        is_seen = (
            self._singles @ (np.bincount(places.ravel(), None, self._size) @ self._singles) > 0
        )
        bias, is_seen = bias.reshape(-1, self._levels), is_seen.reshape(-1, self._levels)
        rarest = np.where(is_seen, bias, bias.max(axis=1, keepdims=True)).min(axis=1, keepdims=True)
        bias = np.where(is_seen, bias, rarest).ravel() - matrix @ mean
        return JastrowGuide(matrix.astype(np.float32), bias.astype(np.float32), self._levels)

    def _drawn(self, data: Ratios, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Some pairs of a sample and a move, with weights. Slow moves are drawn more often."""
        rates = np.where(data.sizes > 0, data.sizes * data.ratios, 0)
        sample, move = np.nonzero(rates)
        rates = rates[sample, move]
        count = np.clip(RATIOS_PER_PARAMETER * self._free, FEWEST_RATIOS, MOST_RATIOS)
        chances = np.sqrt(rates)
        chances = np.minimum(count * chances / (chances.sum() or 1), 1)
        kept = rng.random(len(chances)) < chances
        weights = (rates / chances)[kept]
        return sample[kept], move[kept], weights * len(weights) / (weights.sum() or 1)

    def _solved(
        self,
        centred: np.ndarray,
        sample: np.ndarray,
        places: np.ndarray,
        steps: np.ndarray,
        weights: np.ndarray,
        targets: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """a and W from log(ψ′/ψ) = (a + W(x − p))·Δx + ½ ΔxᵀWΔx, with Δx = `steps` at `places`."""
        size, singles, pairs, roots = self._size, self._singles, self._pairs, np.sqrt(weights)
        scaled, centred = steps * roots[:, None], centred.astype(np.float32)
        by_field = _rows(scaled, sample[:, None] * size + places, centred.size)
        among_moved = scaled[:, :, None] * steps[:, None] / 2
        by_pair = _rows(among_moved, places[:, :, None] * size + places[:, None], size**2) @ pairs

        # Each parameter is scaled by about the size of its column.
        changes = np.bincount(places.ravel(), (scaled**2).ravel(), size)
        spreads = (centred**2).mean(axis=0)
        columns = np.r_[changes @ singles, np.outer(spreads, changes).ravel() @ pairs]
        scales = 1 / np.sqrt(columns + RIDGE**2)

        def unpacked(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            own, shared = np.split(scales * parameters, [singles.shape[1]])
            return singles @ own, (pairs @ shared).reshape(size, size), shared

        def forward(parameters: np.ndarray) -> np.ndarray:
            bias, matrix, shared = unpacked(parameters)
            field = bias + centred @ matrix.astype(np.float32)
            return np.r_[by_field @ field.ravel() + by_pair @ shared, RIDGE * scales * parameters]

        def backward(rows: np.ndarray) -> np.ndarray:
            misfits, ridge = np.split(rows, [len(targets)])
            field = (misfits @ by_field).reshape(centred.shape)
            shared = (centred.T @ field.astype(np.float32)).ravel() @ pairs + misfits @ by_pair
            return scales * (np.r_[field.sum(axis=0) @ singles, shared] + RIDGE * ridge)

        shape = len(targets) + len(scales), len(scales)
        system = LinearOperator(shape, forward, backward, dtype=float)
        wanted = np.r_[roots * targets, np.zeros(len(scales))]
        return unpacked(lsqr(system, wanted, atol=1e-5, iter_lim=ITERATIONS)[0])[:2]


def _indicator(labels: np.ndarray, is_kept: np.ndarray | bool = True) -> sparse.csr_array:
    """A row for each thing, with a 1 in the column of its class."""
    ones = np.ones((len(labels), 1)) * np.reshape(is_kept, (-1, 1))
    return _rows(ones, labels[:, None], labels.max() + 1)


def _rows(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """A sparse matrix with these entries in each row. Those in one column add up."""
    starts = np.arange(len(values) + 1) * int(np.prod(values.shape[1:]))
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), width))
