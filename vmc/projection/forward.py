"""Pure estimates by forward walking, and the check that the walkers have had time to forget.

The walkers follow ψ ψ₀, which is neither the guide's density nor the ground state's. A walker's
number of descendants, a long lag later, is proportional to ψ₀/ψ. So with that weight they follow
ψ₀² (Liu, Kalos and Chester 1974).
"""

from typing import NamedTuple

import numpy as np

from vmc.observables.jackknife import Arrays, jackknife
from vmc.projection.diagonal import DiagonalObservables
from vmc.projection.series import DROPPED_LAGS, DROPPED_SHARE, LAG, Energy
from vmc.projection.sum_rule import corrected

# Sums are kept at each of these. The difference between two shows what is still changing.
LAGS = (LAG, LAG // 2, LAG // 4)
# A block is one lag long at first. At this many, each two become one.
MOST_BLOCKS = 48
SLOW_MODES = 16
# What is watched: the two slow modes, the V of a sum rule, and the squares of the order parameters.
SQUARE, LINEAR, POTENTIAL, FIRST_ORDER = range(4)


class SlowModes(NamedTuple):
    """What is watched for slow relaxation. A mode with large fluctuations is slow (Feynman).

    square: the largest principal components of the configurations, each times its spread.
    linear: the largest of those that have every symmetry.
    """

    mean: np.ndarray
    square: np.ndarray
    linear: np.ndarray

    @classmethod
    def of(cls, configs: np.ndarray, observables: DiagonalObservables) -> "SlowModes":
        singles, pairs, x = observables.singles, observables.pairs, configs.astype(float)
        kept = np.array([singles.unpacked(singles.packed(np.r_[s, -s]))[: len(s)] for s in x])
        mean = kept.mean(axis=0)
        products = x.T @ x / len(x)
        products = pairs.unpacked(pairs.packed(products)) if pairs else products
        variances, modes = np.linalg.eigh(products - np.outer(mean, mean))
        # A cut through a degenerate set would watch a quantity that is not symmetric.
        cut = variances[-SLOW_MODES - 1] if len(variances) > SLOW_MODES else 0
        square = (modes * np.sqrt(np.maximum(variances - cut, 0)))[:, -SLOW_MODES:]
        spreads, modes = np.linalg.eigh(np.atleast_2d(np.cov(kept.T)))
        return cls(mean, square, modes[:, -1] * (spreads[-1] > 1e-12))

    def at(self, configs: np.ndarray, observables: DiagonalObservables) -> np.ndarray:
        x = configs - self.mean
        own = [((x @ self.square) ** 2).sum(axis=1), x @ self.linear]
        return np.column_stack(
            [*own, observables.potential(configs), observables.orders(configs) ** 2]
        )

    def form(self, mode: int, observables: DiagonalObservables) -> tuple[np.ndarray, np.ndarray]:
        """The A and b with which one of them is sᵀAs + b·s, but for a constant."""
        if mode == LINEAR:
            return np.zeros((len(self.mean),) * 2), self.linear
        if mode == SQUARE:
            matrix = self.square @ self.square.T
            return matrix, -2 * matrix @ self.mean
        pattern = observables.orders(np.eye(len(self.mean)))[:, mode - FIRST_ORDER]
        return np.outer(pattern, pattern), 0 * pattern


class Tilt(NamedTuple):
    """How far the ground state lies from the walkers along one slow mode.

    size: the pure mean less the walkers' own, over their spread. error: of that.
    slope: the guide that would even that out has a factor exp(slope × mode) more.
    """

    mode: int
    size: float
    error: float
    slope: float


class Past(NamedTuple):
    """The walkers at the start of each of the last segments, the newest first.

    stays: their 1/d. watched: their slow modes. ancestors: of today's walkers, among them.
    """

    configs: np.ndarray
    stays: np.ndarray
    watched: np.ndarray
    ancestors: np.ndarray


class AtLag(NamedTuple):
    """A pure estimate, and what the second half of its lag has changed, each with its noise."""

    value: np.ndarray
    noise: np.ndarray
    change: np.ndarray
    change_noise: np.ndarray


class Forward(NamedTuple):
    """All that forward walking has gathered since the lag last changed.

    sums: by name, with axes (block, lag, ...). segments: how many are in them.
    moments: Σ of 1, a, b, a², b² and ab, for a slow mode a and its value b half a lag later.
    lineage: Σ of 1, of the chance that two walkers share an ancestor a lag ago, and of the mean 1/d
        with the weights of a lag later and without.
    """

    past: Past | None
    sums: Arrays
    segments: int
    moments: np.ndarray
    lineage: np.ndarray

    @classmethod
    def empty(cls) -> "Forward":
        return cls(None, {}, 0, np.zeros((6, 1)), np.zeros(4))

    def with_more_walkers(self, factor: int) -> "Forward":
        """What has been gathered then counts for less, and the ancestors will be more."""
        sums = {name: x / factor for name, x in self.sums.items()}
        lineage = self.lineage * np.array([1, 1 / factor, 1, 1]) / factor
        return Forward(None, sums, self.segments, self.moments / factor, lineage)

    @property
    def lags(self) -> float:
        """How long the present walkers would have taken to gather as much."""
        return float(self.lineage[0] / LAG)

    @property
    def ancestors(self) -> float:
        """The effective number that the walkers have, a lag ago."""
        return float(self.lineage[0] / self.lineage[1])

    @property
    def slope(self) -> float:
        """As in `Series.sums`."""
        return float(self.lineage[2] / self.lineage[3]) if self.lineage[0] else 1.0

    @property
    def memory(self) -> tuple[float, float]:
        """The largest correlation of a slow mode over half a lag, and about its error."""
        _, a, b, aa, bb, ab = self.moments / self.moments[0]
        spreads = (aa - a**2).clip(0) ** 0.5 * (bb - b**2).clip(0) ** 0.5
        varies = spreads > 1e-9 * aa + 1e-20
        largest = ((ab - a * b)[varies] / spreads[varies]).max(initial=0)
        return float(largest), float((2 * self.ancestors * self.lineage[0] / LAGS[1]) ** -0.5)

    def tilt(self, energy: float | None) -> Tilt:
        """The largest, as half a lag shows it. With the energy, it is what the sum rule misses."""
        _, a, b, _, bb, _ = self.moments / self.moments[0]
        variances = np.where(bb - b**2 > 1e-9 * bb + 1e-20, bb - b**2, np.inf)
        shifts, is_square = (a - b) / np.sqrt(variances), np.arange(len(a)) != LINEAR
        # A guide that is too wide only costs time. A narrow one hides a part of the ground state.
        sizes = np.where(is_square & (shifts < 0), -shifts / 3, abs(shifts))
        if energy is not None:  # Order along z lowers V. The miss is a whole shift, and no half.
            potential = self.sums["potential"][:, 1].sum() / self.sums["weight"][:, 1].sum()
            shifts[SQUARE] = (potential - energy / 3) / np.sqrt(variances[POTENTIAL]) / 2
            sizes = abs(shifts) * (np.arange(len(a)) == SQUARE)
        sizes[POTENTIAL] = 0
        mode = int(sizes.argmax())
        shift = float(np.clip(shifts[mode], -1, 0.5))
        if is_square[mode] and shift > 0:
            # Half a lag shows about half of it, and a variance outgrows its slope.
            shift = 2 * shift / (1 + 2 * np.sqrt(2) * shift)
        return Tilt(mode, float(sizes[mode]), self.memory[1], shift / variances[mode] ** 0.5)

    def after(
        self,
        newest: Past,
        watched: np.ndarray,
        log_growth: np.ndarray,
        observables: DiagonalObservables,
        rng: np.random.Generator,
    ) -> "Forward":
        """With one more segment. watched: of the walkers at its end. log_growth: of all so far."""
        past = newest
        if self.past:
            older = self.past._replace(ancestors=self.past.ancestors[:, newest.ancestors[0]])
            past = Past(
                *(np.concatenate([a, b[: LAG - 1]]) for a, b in zip(newest, older, strict=True))
            )
        if len(past.stays) < LAG or len(log_growth) < DROPPED_LAGS * LAG:
            return self._replace(past=past)

        each, walkers = [], len(watched)
        for lag in LAGS:
            shares = np.bincount(past.ancestors[lag - 1], minlength=walkers) / walkers
            # The growth is put back over the lag, and over as long a time before.
            weights = shares * past.stays[lag - 1] * np.exp(log_growth[-2 * lag :].sum())
            each.append(observables.sums(past.configs[lag - 1], weights, rng))
        new = {name: np.stack([sums[name] for sums in each]) for name in each[0]}

        shares, stays = np.bincount(past.ancestors[-1], minlength=walkers) / walkers, past.stays[-1]
        a, b = past.watched[LAGS[1] - 1][past.ancestors[LAGS[1] - 1]], watched
        return Forward(
            past,
            {name: self._added(self.sums.get(name), x) for name, x in new.items()},
            self.segments + 1,
            self.moments + np.array([np.ones_like(a), a, b, a * a, b * b, a * b]).mean(axis=1),
            self.lineage + np.array([1, shares @ shares, shares @ stays, stays.mean()]),
        )

    @property
    def _block_length(self) -> int:
        return LAG << (self.segments // (LAG * MOST_BLOCKS)).bit_length()

    def _added(self, blocks: np.ndarray | None, new: np.ndarray) -> np.ndarray:
        if blocks is None:
            return new[None]
        if self.segments % self._block_length:
            return np.concatenate([blocks[:-1], blocks[-1:] + new])
        blocks = blocks[::2] + blocks[1::2] if len(blocks) == MOST_BLOCKS else blocks
        return np.concatenate([blocks, new[None]])

    def estimates(self, observables: DiagonalObservables, energy: Energy) -> dict[str, list[AtLag]]:
        """By name: after the whole lag, and after half of it."""
        start = int(DROPPED_SHARE * len(self.sums["weight"]))
        sums = {name: x[start:] for name, x in self.sums.items()}
        plain = _at_each_lag(sums, observables)
        if not observables.has_sum_rule:
            return plain
        sums, inflation, share = corrected(sums, energy.value, energy.error)
        found = _at_each_lag(sums, observables)
        for name, each in found.items():
            for k, own in enumerate(each):
                doubt = share[k] * (own.value - plain[name][k].value)
                each[k] = own._replace(noise=np.hypot(inflation[k] * own.noise, doubt))
        return found


def _at_each_lag(sums: Arrays, observables: DiagonalObservables) -> dict[str, list[AtLag]]:
    def values(means: Arrays) -> Arrays:
        by_lag = [
            observables.values({name: (means[f"at {name}"][:, k].T / weight).T for name in sums})
            for k, weight in enumerate(means["at weight"].T)
        ]
        found = {}
        for name in filter(lambda name: all(name in x for x in by_lag), by_lag[0]):
            whole, half, quarter = (x[name] for x in by_lag)
            found[name] = np.stack([whole, whole - half, half, half - quarter], axis=1)
        return found

    blocks = {f"at {name}": x for name, x in sums.items()}
    found = jackknife(blocks | {"weight": np.ones(len(sums["weight"]))}, values)
    return {
        name: [AtLag(x[k], noise[k], x[k + 1], noise[k + 1]) for k in (0, 2)]
        for name, (x, noise) in found.items()
    }
