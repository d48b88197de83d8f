"""What a projection has found so far, whether that can be trusted, and what it needs next.

Every choice is made from the walk and a model of its cost, and none from the clock.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vmc.observables.estimates import Estimate
from vmc.projection.diagonal import DiagonalObservables
from vmc.projection.forward import AtLag, Forward, Tilt
from vmc.projection.guides import Guide
from vmc.projection.series import LAG, Energy, Series, energy_of
from vmc.support.errors import InputError

DEFAULT_PRECISION = 5e-5
FEWEST_WALKERS, MOST_FIRST_WALKERS, MOST_WALKERS = 128, 4096, 2**16
# Lags: before the first look at new settings, for an energy, and for pure estimates.
FIRST_LAGS, FEWEST_LAGS, PURE_LAGS = 3, 12, 30
FEWEST_PURE_BLOCKS = 12
MOST_BLOCKS_IN_A_SEGMENT, MOST_MENDINGS = 2**12, 24
# The variance of the growth that is put back is about one over the ancestors.
MANY_ANCESTORS, GOOD_ANCESTORS, FEW_ANCESTORS, FEWEST_ANCESTORS = 50, 10, 4, 2.5
# Of a slow mode over half a lag: what is aimed at, and the most for which there are pure estimates.
GOOD_MEMORY, MOST_MEMORY = 0.15, 0.3
# A guide with a larger tilt is mended, if it can be.
GOOD_TILT = 0.08
# Otherwise the walkers must reach into its tail. From this tilt on they need more ancestors, by a
# factor e for each step, up to the most.
LARGE_TILT, TILT_STEP, MOST_TILT_FACTOR = 0.15, 0.1, 40
# So many mendings show a soft mode.
SOFT_MENDINGS = 4
# A level that is too slow to be seen, with half of the state's weight, adds at most this over the
# imaginary time to the energy, whatever its gap.
SLOW_LEVEL = 0.4
# In errors: a change that is clear, and one that is beyond doubt.
CLEAR, WILD = 3, 5
# Aiming past the goal keeps a run from ending on an error that is small by luck.
MARGIN = 1.15
# Rare configurations lower the energy. A short walk misses them, and ends too high with an error
# that is too small. So it takes at least (sites / this)² seconds of one core, up to the second.
SITES_PER_ROOT_SECOND, MOST_LEAST_SECONDS = 14, 30
# Of the host, for each block.
SECONDS_PER_BLOCK = 4e-4
# Of one core: about four months.
MOST_SECONDS = 1e7
# A guide in single precision is consistent to about this.
ROUNDING = 1e-7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Goal:
    """When a projection ends.

    precision: relative errors that must be reached, by name. The energy has a default, which is
        given up once the budget is spent.
    seconds: that budget, of one core by the model of the cost.
    is_optional: whether to give up, if the budget cannot bring the bias under control.
    rival: a total energy that makes the projection useless, if it lies clearly above that.
    """

    precision: Mapping[str, float] = dataclasses.field(default_factory=dict)
    seconds: float
    is_optional: bool = False
    rival: float | None = None

    @property
    def of_energy(self) -> float:
        return self.precision.get("energy", DEFAULT_PRECISION)


class Size(NamedTuple):
    """blocks: in a segment, so that the lag is `LAG` times as many."""

    walkers: int
    blocks: int = 1

    def seconds_per_lag(self, guide: Guide) -> float:
        return LAG * self.blocks * (SECONDS_PER_BLOCK + self.walkers * guide.hops * guide.seconds)


def first_size(guide: Guide, error: float, goal: Goal) -> Size:
    """So many walkers that their bias is below the error, if they can still walk for long."""
    affordable = goal.seconds / (guide.seconds * guide.hops * LAG * PURE_LAGS * 8)
    # Fewer would leave the cores waiting for the host.
    busy = 4 * SECONDS_PER_BLOCK / (guide.seconds * guide.hops)
    wanted = min(max(2 * guide.noise / error, busy), affordable)
    return Size(2 ** round(math.log2(np.clip(wanted, FEWEST_WALKERS, MOST_FIRST_WALKERS))))


def expected_seconds(guide: Guide, error: float) -> float:
    """To reach an error, over an imaginary time of at least its inverse."""
    walker_time = max(guide.noise / error**2, FEWEST_WALKERS / error)
    return walker_time * guide.pace * guide.seconds


class Findings(NamedTuple):
    """error: of the energy, with what may be left of each bias.

    lags, pure_lags: the length of the series, and of forward walking, at the present size.
    population_error: the part of `error` that only more walkers would lower.
    wants_longer_lag: whether a slow mode, or a pure estimate, shows that the lag is too short.
    """

    energy: Energy
    error: float
    population_error: float
    observables: dict[str, Estimate]
    ancestors: float
    lags: float
    pure_lags: float
    is_resolved: bool
    wants_longer_lag: bool
    tilt: Tilt

    @property
    def useful_ancestors(self) -> float:
        steps = max(self.tilt.size - 2 * self.tilt.error - LARGE_TILT, 0) / TILT_STEP
        return self.ancestors / math.exp(min(steps, math.log(MOST_TILT_FACTOR)))

    @property
    def doubt(self) -> str | None:
        """Why the bias is not under control, if it is not."""
        drift, error = self.energy.drift
        if self.ancestors < FEWEST_ANCESTORS:
            return f"the walkers descend from only {self.ancestors:.1f} ancestors"
        if self.useful_ancestors < FEWEST_ANCESTORS:
            return "the guide keeps the walkers from much of the ground state"
        if self.lags < FEWEST_LAGS:
            return "the walk was too short"
        is_drifting = abs(drift) > WILD * error + ROUNDING * abs(self.energy.value)
        return "the energy was still drifting" if is_drifting else None


def _share_left(memory: float) -> float:
    """The bias that is left, over what the second half of a lag changed.

    That half cut the bias by the factor `memory`, and so would each further one.
    """
    return max(memory / (1 - memory), 1 / 3)


def _pure(whole: AtLag, half: AtLag, memory: float, memory_error: float) -> Estimate:
    """With its bias in its error. Half the lag has less noise, and may be long enough."""
    options = [Estimate(whole.value, np.hypot(whole.noise, _share_left(memory) * whole.change))]
    # Over half the time, no mixture of decays has more than the root of its memory.
    if (shorter := math.sqrt(memory + memory_error)) <= MOST_MEMORY:
        seen = abs(whole.change) - 2 * whole.change_noise
        bias = np.maximum(_share_left(shorter) * abs(half.change), seen)
        options.append(Estimate(half.value, np.hypot(half.noise, bias)))
    return min(options, key=lambda x: np.max(x.error))


def _is_changing(found: AtLag, memory: float) -> bool:
    """At its largest entry. A longer lag starts anew, so noise must not pass for a change."""
    peak = np.unravel_index(abs(np.nan_to_num(found.value)).argmax(), found.value.shape)
    floor = max(WILD * found.change_noise[peak], found.noise[peak] / _share_left(memory), 1e-9)
    return bool(abs(found.change[peak]) > floor)


def findings(
    series: Series,
    forward: Forward,
    observables: DiagonalObservables,
    is_exact: bool,
    mendings: int,
) -> Findings:
    energy, (memory, memory_error) = energy_of(series, forward.slope), forward.memory
    is_resolved, (drift, drift_error) = memory <= MOST_MEMORY, energy.drift
    # With too short a memory, as much bias again may be left as has been removed.
    population = abs(energy.remainder if is_resolved else energy.correction)
    tilt = forward.tilt(energy.value if observables.has_sum_rule else None)
    if observables.has_sum_rule:  # A mode that is held z spreads off costs about z² times its gap.
        miss = 2 * max(tilt.size - tilt.error, 0)
        population = math.hypot(population, miss**2 / (2 * series.lag))
    too_short = SLOW_LEVEL / energy.time if is_exact and not is_resolved else 0
    drift = drift if abs(drift) > CLEAR * drift_error else 0
    error = math.hypot(energy.error, population, too_short, drift, ROUNDING * energy.value)

    pure, is_changing = {}, False
    # Few walkers shun the noisy side of a soft mode, and only a sum rule can tell by how much.
    is_soft = mendings >= SOFT_MENDINGS and not observables.has_sum_rule
    has_pure = is_resolved and forward.ancestors >= (MANY_ANCESTORS if is_soft else FEW_ANCESTORS)
    if has_pure and forward.lags >= FEWEST_PURE_BLOCKS:
        for name, (whole, half) in forward.estimates(observables, energy).items():
            pure[name] = _pure(whole, half, memory, memory_error)
            is_changing |= _is_changing(whole, memory)
    return Findings(
        energy=energy,
        error=error,
        population_error=population,
        observables=pure,
        ancestors=forward.ancestors,
        lags=float(series.walkers.sum() / series.walkers[-1] / LAG),
        pure_lags=forward.lags,
        is_resolved=is_resolved,
        wants_longer_lag=is_changing or memory - 2 * memory_error > GOOD_MEMORY,
        tilt=tilt,
    )


def shortfalls(found: Findings, goal: Goal, wanted_error: float) -> dict[str, float]:
    """Each error that is asked for, over its goal. That of an array is relative to its peak.

    It is infinite with no estimate yet, and NaN where the value gives no scale.
    """
    ratios = {"energy": found.error / wanted_error}
    for name in goal.precision.keys() - {"energy"}:
        if name not in found.observables:
            ratios[name] = math.inf
            continue
        size, error = (float(np.max(abs(x))) for x in found.observables[name][:2])
        if error < 1e-12:
            ratios[name] = 0.0
        else:
            has_scale = math.isfinite(size) and size > CLEAR * error
            ratios[name] = error / (goal.precision[name] * size) if has_scale else math.nan
    return ratios


class Review(NamedTuple):
    """wanted_error: of the energy. spent: seconds. may_add_walkers: unless the user chose them."""

    found: Findings
    goal: Goal
    guide: Guide
    size: Size
    wanted_error: float
    spent: float
    is_exact: bool
    may_add_walkers: bool
    mendings: int
    n_sites: int

    def _lags_for(self, name: str) -> float:
        """Further ones, to reach that precision. Where it has no estimate yet, to have one."""
        ratio = shortfalls(self.found, self.goal, self.wanted_error)[name]
        if name != "energy" and name not in self.found.observables:
            return max(PURE_LAGS - self.found.pure_lags, 0)
        done = self.found.lags if name == "energy" else self.found.pure_lags
        return done * (MARGIN * ratio**2 - 1) if ratio > 1 else 0

    @property
    def _budget_left(self) -> float:
        """A precision of the energy raises the budget to what it needs, with room to spare."""
        if "energy" not in self.goal.precision:
            return self.goal.seconds - self.spent
        needed = self._lags_for("energy") * self.size.seconds_per_lag(self.guide)
        return max(self.goal.seconds, 2 * (self.spent + needed)) - self.spent

    @property
    def _seconds_left(self) -> float:
        """There is no limit while an observable lacks its precision."""
        ratios = shortfalls(self.found, self.goal, self.wanted_error)
        is_lacking = any(ratio > 1 for name, ratio in ratios.items() if name != "energy")
        return MOST_SECONDS - self.spent if is_lacking else self._budget_left

    @property
    def mends_tilt(self) -> bool:
        """Whether to start anew with a better guide. Only a Jastrow factor can be changed."""
        seconds = PURE_LAGS * self.size.seconds_per_lag(self.guide)
        _, size, error, _ = self.found.tilt
        is_needed = self.guide.name == "jastrow" and size > max(GOOD_TILT, 2 * error)
        return is_needed and self.mendings < MOST_MENDINGS and seconds <= self._seconds_left

    def larger_size(self) -> Size | None:
        """A longer lag, or more walkers, if that is needed and the budget has room for it."""
        found, (walkers, blocks) = self.found, self.size
        most = MOST_WALKERS // walkers if self.may_add_walkers else 1

        def factor(ancestors: float) -> int:
            return min(
                4 if ancestors < FEW_ANCESTORS else 2 if ancestors < GOOD_ANCESTORS else 1, most
            )

        options = []
        if found.wants_longer_lag and blocks < MOST_BLOCKS_IN_A_SEGMENT:
            halved = found.useful_ancestors / 2
            factors = [x for x in (factor(halved), 1) if x * halved >= FEW_ANCESTORS]
            options += [(Size(walkers * x, 2 * blocks), PURE_LAGS) for x in factors]
        is_biased = found.lags >= PURE_LAGS and found.population_error > self.wanted_error / 2
        is_biased &= found.population_error > found.energy.error / 2
        # A long walk costs no more with twice the walkers, and each bias is half as large.
        is_long = found.useful_ancestors < MANY_ANCESTORS and (
            self.lags_left() > 4 * PURE_LAGS or self.mendings >= SOFT_MENDINGS
        )
        more = max(factor(found.useful_ancestors), min(2 if is_biased or is_long else 1, most))
        if more > 1:
            lags = FEWEST_LAGS if found.useful_ancestors < FEW_ANCESTORS else PURE_LAGS
            options.append((Size(walkers * more, blocks), lags))
        for size, lags in options:
            if lags * size.seconds_per_lag(self.guide) <= self._seconds_left:
                return size
        return None

    def lags_left(self) -> float:
        """At the present size, or 0 if it has finished."""
        found, goal, seconds = self.found, self.goal, self.size.seconds_per_lag(self.guide)
        if found.useful_ancestors < FEWEST_ANCESTORS:
            return 0 if goal.is_optional else max(FEWEST_LAGS - found.lags, 0)
        needs = {name: self._lags_for(name) for name in goal.precision}
        for name, lags in needs.items():
            if found.lags >= FEWEST_LAGS and not lags * seconds < MOST_SECONDS:
                raise InputError(
                    f"A precision of {goal.precision[name]:g} in {name} is out of reach: it would "
                    f"take about {lags * seconds / 86400:.2g} days of one core. Ask for less."
                )
        wishes = [self._lags_for("energy"), (PURE_LAGS - found.pure_lags) * found.is_resolved]
        least = min((self.n_sites / SITES_PER_ROOT_SECOND) ** 2, MOST_LEAST_SECONDS)
        wishes.append(least / seconds - found.lags)
        if self.is_exact:
            wishes.append(found.lags * (1 / (self.wanted_error * found.energy.time) - 1))
        affordable = math.floor(min(max(wishes), self._budget_left / seconds))
        return max(affordable, FEWEST_LAGS - found.lags, *needs.values(), 0)
