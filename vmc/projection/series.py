"""The energy, from the growth of the walkers' weights.

Resampling forgets the mean weight, and that biases the energy upward by about 1/walkers. Putting
back the mean weights of the recent past removes the bias (Hetherington 1984; Calandra Buonaura and
Sorella 1998).
"""

from typing import NamedTuple

import numpy as np

from vmc.observables.jackknife import Arrays, jackknife

# The lag is the time in which the walkers forget. It is always this many segments of the series.
LAG = 8
# The start is dropped: this many lags, or this share of the series if that is more.
DROPPED_LAGS, DROPPED_SHARE = 2, 1 / 8
BLOCKS = 32


class Series(NamedTuple):
    """For each segment of the walk, as in a `Block`. Weights are 1 on average at its start.

    reference: the E of the step, times `time`. walkers: their number.
    """

    log_growth: np.ndarray
    time: np.ndarray
    reference: np.ndarray
    walkers: np.ndarray

    @classmethod
    def empty(cls) -> "Series":
        return cls(*np.zeros((4, 0)))

    @property
    def lag(self) -> float:
        """In imaginary time."""
        return LAG * float(np.median(self.time))

    def then(self, other: "Series") -> "Series":
        return Series(*map(np.append, self, other))

    def joined(self, count: int) -> "Series":
        """With each `count` segments as one. Any that are left over are the first."""
        logs, *sums, walkers = (x[len(x) % count :].reshape(-1, count) for x in self)
        weights = np.exp(logs.cumsum(axis=1) - logs)
        time, reference = ((weights * x).sum(axis=1) for x in sums)
        return Series(logs.sum(axis=1), time, reference, walkers.mean(axis=1))

    def sums(self, memory: int, slope: float) -> tuple[np.ndarray, np.ndarray]:
        """Of each segment, the two sides of Σ (E₀ − E) time × slope = Σ (1 − growth).

        memory: the segments before it whose growth is put back.
        slope: ⟨d⟩ of the mixed distribution over that of the ground state. With it, an E that is
            a little off leaves no trace in E₀.
        """
        logs = np.r_[0, np.cumsum(self.log_growth - np.median(self.log_growth))]
        starts = np.arange(len(self.time))
        logs = logs[starts] - logs[np.maximum(starts - memory, 0)]
        weights = self.walkers * np.exp(logs - logs[len(logs) // 2 :].max())
        shifts = -np.expm1(self.log_growth) / slope
        return weights * (self.reference + shifts), weights * self.time

    def recent_energy(self, slope: float) -> float:
        """A steady E for the steps to come."""
        energies, times = (x[len(x) // 2 :].sum() for x in self.sums(0, max(slope, 1)))
        return float(energies / times)


class Energy(NamedTuple):
    """Less H's constant, with the error of the sampling alone.

    correction: what putting back the growth has changed. remainder: the part of that from the
        older half of the memory.
    drift: the energy less that of the last two thirds, with its error.
    time: the imaginary time that it is a mean over.
    """

    value: float
    error: float
    correction: float
    remainder: float
    drift: tuple[float, float]
    time: float


def energy_of(series: Series, slope: float) -> Energy:
    start = max(DROPPED_LAGS * LAG, int(DROPPED_SHARE * len(series.time)))
    # Each block holds as many hops, though the walkers may have become more.
    done = np.cumsum(series.walkers[start:]) - series.walkers[start:]
    edges = start + np.unique(np.searchsorted(done, np.linspace(0, done[-1], BLOCKS + 1)[:-1]))
    count = len(edges)
    sums = {
        str(memory): np.add.reduceat(np.stack(series.sums(memory, slope), axis=1), edges)
        for memory in (LAG, LAG // 2, 0)
    }
    sums["late"] = sums[str(LAG)] * (np.arange(count) >= count / 3)[:, None]

    def values(means: Arrays) -> Arrays:
        whole, half, plain, late = (np.divide(*means[name].T) for name in sums)
        return {"energy": whole, "half": half, "plain": plain, "drift": whole - late}

    found = jackknife(sums | {"weight": np.ones(count)}, values)
    (value, error), (half, _), (plain, _), drift = (map(float, x) for x in found.values())
    time = float((series.time * np.exp(-series.log_growth / 2))[start:].sum())
    return Energy(value, error, value - plain, value - half, tuple(drift), time)  # type: ignore[arg-type]
