"""The basis grows until the poles settle, or until the effort is spent."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from vmc.engine.trained import Trained
from vmc.families.costs import MULTIPLICATIONS
from vmc.operators.move_tables import proven_sign_rule
from vmc.projection.guides import seconds_per_energy
from vmc.spectra.assembly import NOTHING, Findings, assembled, by_point
from vmc.spectra.basis import Basis
from vmc.spectra.contraction import depth_for
from vmc.spectra.matrices import MOST_MATRIX_ENTRIES
from vmc.spectra.poles import Found, Resolution
from vmc.spectra.sampled import GROWTH, Counts, SampleStore, Trial
from vmc.spectra.sources import Channel
from vmc.spectra.translations import Translations
from vmc.spectra.twins import moments_of, shared_poles, twin_sets
from vmc.support.errors import InputError
from vmc.symmetry.full_group import FullGroup

# Of one core, at normal effort: about three minutes on two.
SECONDS = 340
FIRST_SIZE = 64
MOST_SEEDS = 512
MEASURING_SAMPLES, FEWEST_SAMPLES = 16_384, 4096
SAMPLES_PER_OPERATOR = 20
# Of the seconds of a round, the most that measuring takes.
MEASURING_SHARE = 0.5
# Of the seconds left, the most that a basis may take if a larger one can follow.
EARLY_SHARE = 1 / 8
# A basis that grows by a smaller factor says too little about how the poles move.
LEAST_GROWTH = 2
# The relative error that is aimed for, with up to this many times the samples.
PRECISION, MOST_MORE_SAMPLES = 0.01, 8
SECONDS_PER_ENTRY = 1e-9
# Of the width of the band, and of the weight at a point.
LINE_WIDTH, FAINTEST = 0.01, 0.01


class Grown(NamedTuple):
    """operators: in the largest basis. samples: of the state, in all."""

    findings: Findings
    operators: int
    samples: int
    warnings: list[str]


@dataclasses.dataclass
class Growth:
    """points: their number. effort: a multiple of the normal one."""

    trained: Trained
    channels: list[Channel]
    translations: Translations
    group: FullGroup
    points: int
    effort: float
    seed: int

    def grown(self) -> Grown:
        if (most := max(len(channel.seeds) for channel in self.channels)) > MOST_SEEDS:
            raise InputError(
                f"The operator has {most:,} terms that no translation of H relates, which is past "
                f"the limit of {MOST_SEEDS}. Give an operator on fewer sites."
            )
        hamiltonian, seconds = self.trained.spin_hamiltonian, SECONDS * self.effort
        self._store = SampleStore(self.trained, self.seed)
        bases = [Basis(hamiltonian, x, self.translations) for x in self.channels]

        # The operator alone gives each channel's weight and mean frequency.
        trials = [Trial.of(basis, 1, self._store) for basis in bases]
        counts = [self._counts(trial, seconds / 4 / len(trials)) for trial in trials]
        found = list(map(self._solved, trials, counts))
        width = _band_width(list(zip(self.channels, found, strict=True)))
        resolution, largest = Resolution(LINE_WIDTH * width, FAINTEST), 0
        sets = twin_sets(self.channels, found, self.group, hamiltonian.space)
        for first, *twins in sets:
            solved, size = self._settled(bases[first], resolution, seconds / len(sets))
            largest = max(largest, size)
            shared = shared_poles(solved, [found[k] for k in (first, *twins)], self.channels[first])
            for k, own in zip((first, *twins), shared, strict=True):
                found[k] = own
        findings = Findings(list(zip(self.channels, found, strict=True)), resolution)
        return Grown(findings, largest, self._store.count, self._store.draws.warnings())

    def _solved(self, trial: Trial, counts: Counts) -> dict[int, Found]:
        return by_point(trial.basis.channel, trial.solve(self._store, counts, self.seed))

    def _first_trial(self, basis: Basis, size: int, seconds: float) -> Trial:
        """The moves of H make the better basis, and cost far more.

        They are needed with a sign problem. With none, products of diagonal operators can turn ψ
        into any other state, so the moves are taken only if the basis can still grow.
        """
        trial = Trial.of(basis, size, self._store)
        if (
            proven_sign_rule(basis.hamiltonian) is None
            or self._largest_factor(trial, seconds) >= GROWTH
        ):
            return trial
        return Trial.of(dataclasses.replace(basis, with_moves=False), size, self._store)

    def _settled(
        self, basis: Basis, resolution: Resolution, seconds: float
    ) -> tuple[dict[int, Found], int]:
        """One channel, in ever larger bases. It returns the size of the last one too."""
        size = max(FIRST_SIZE, GROWTH * len(basis.channel.seeds))
        trial, before = self._first_trial(basis, size, seconds), 0
        while True:
            count, counts = len(trial.excitations), self._counts(trial, seconds)
            is_exhausted = count <= before or count < size / LEAST_GROWTH
            is_last = is_exhausted or self._largest_factor(trial, seconds) < LEAST_GROWTH
            if (cost := self._seconds(trial, counts)) < EARLY_SHARE * seconds or is_last:
                found, seconds = self._solved(trial, counts), seconds - cost
                whole = assembled(Findings([(basis.channel, found)], resolution), self.points)
                is_last = is_last or self._largest_factor(trial, seconds) < LEAST_GROWTH
                if is_last or not whole.unsettled:
                    more = self._more_samples(trial, counts, whole.noise, seconds)
                    return self._solved(trial, more) if more else found, count
            size, before = round(self._next_factor(trial, seconds) * count), count
            trial = Trial.of(trial.basis, size, self._store)

    def _more_samples(
        self, trial: Trial, counts: Counts, noise: float, seconds: float
    ) -> Counts | None:
        """To measure once more, if the results are noisy and the seconds left can help."""
        left = seconds - self._seconds(trial, counts._replace(measuring=0))
        affordable = left / self._seconds(trial, counts._replace(choosing=0))
        factor = int(min((noise / PRECISION) ** 2, affordable, MOST_MORE_SAMPLES))
        return counts._replace(measuring=factor * counts.measuring) if factor > 1 else None

    def _next_factor(self, trial: Trial, seconds: float) -> float:
        """The usual growth, if a further round would still fit. Otherwise all that does."""
        largest = self._largest_factor(trial, seconds)
        cost = self._seconds(trial, self._counts(trial, seconds, GROWTH), GROWTH)
        has_room = largest >= LEAST_GROWTH * GROWTH and cost < EARLY_SHARE * seconds
        return GROWTH if has_room else largest

    def _counts(self, trial: Trial, seconds: float, factor: float = 1.0) -> Counts:
        """For a basis `factor` times that of this trial. A slow one measures on fewer samples."""
        choosing = max(
            round(SAMPLES_PER_OPERATOR * factor * len(trial.excitations)), FEWEST_SAMPLES
        )
        wanted = round(MEASURING_SAMPLES * self.effort**0.5)
        share = MEASURING_SHARE * seconds / self._seconds(trial, Counts(0, wanted), factor)
        return Counts(choosing, max(round(min(share, 1) * wanted), FEWEST_SAMPLES))

    def _largest_factor(self, trial: Trial, seconds: float) -> float:
        """By which the basis can grow within these seconds, and within the memory."""

        def fits(factor: float) -> bool:
            entries = len(trial.estimator.waves) * (factor * len(trial.excitations)) ** 2
            cost = self._seconds(trial, self._counts(trial, seconds, factor), factor)
            return entries <= MOST_MATRIX_ENTRIES and cost <= seconds

        return max(filter(fits, 2 ** np.arange(1, 4, 0.25)), default=1.0)

    @functools.cached_property
    def _seconds_per_ratio(self) -> dict[bool, float]:
        """By whether it changes more sites than H does, which few fast updates are made for."""
        moves = len(self.trained.spin_hamiltonian.elements.moves)
        near, afresh = (seconds_per_energy(self.trained, x) / moves for x in (True, False))
        return {False: near, True: max(4 * near, afresh / 20)}

    def _seconds(self, trial: Trial, counts: Counts, factor: float = 1.0) -> float:
        """The modelled cost of a round whose basis is `factor` times that of this trial."""
        table, (momenta, translations) = trial.estimator.table, trial.estimator.waves.shape
        size, seeds = factor * len(trial.excitations), len(trial.basis.channel.seeds)
        # Only a generator that moves anything makes new pairs with the moves of H.
        is_moving = bool(table.chances[-1] < 1)
        each = (
            len(table.moves) * math.sqrt(factor) ** is_moving * self._seconds_per_ratio[is_moving]
        )
        each += factor * table.entries * SECONDS_PER_ENTRY
        combinations = seeds * (1 + 2 * depth_for(seeds))
        products = (
            4 * translations * size * sum(counts)
            + 8 * size**2 * counts.choosing
            + 8 * combinations * (size + combinations) * counts.measuring
            + 8 * size**3
            + 2000 * combinations**3
        )
        return each * sum(counts) + momenta * products / MULTIPLICATIONS


def _band_width(found: list[tuple[Channel, dict[int, Found]]]) -> float:
    """The range of the mean frequencies. It reaches down to zero unless particles are added."""
    means = []
    for channel, own in found:
        weights, firsts = moments_of(own)[0]
        # The largest weight may be a Bragg peak, which says nothing of the band.
        is_lit = weights > FAINTEST * np.median(weights[weights >= NOTHING * weights.max()])
        means += [*(channel.sign * firsts[is_lit] / weights[is_lit])]
        means += [] if channel.particles_added else [0.0]
    return float(np.ptp(means)) if means else 0.0
