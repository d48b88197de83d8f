"""The basis grows until the poles settle, or until the effort is spent."""

import dataclasses
import functools
import math
import os
import time
from typing import NamedTuple

import numpy as np

from vmc.engine.trained import Trained
from vmc.families.costs import MULTIPLICATIONS
from vmc.projection.guides import seconds_per_energy
from vmc.projection.move_tables import proven_sign_rule
from vmc.spectra.assembly import Findings, assembled, by_point
from vmc.spectra.basis import Basis
from vmc.spectra.contraction import depth_for
from vmc.spectra.poles import Found, Resolution
from vmc.spectra.sampled import GROWTH, Counts, SampleStore, Trial
from vmc.spectra.sources import Channel
from vmc.spectra.translations import Translations
from vmc.spectra.twins import moments_of, shared_poles, twin_sets
from vmc.support.errors import InputError
from vmc.symmetry.full_group import FullGroup

# Of one core, at normal effort: about three minutes on two.
SECONDS = 300
FIRST_SIZE = 64
MOST_SEEDS = 512
# The matrices of all momenta, in numbers. They take 16 bytes each.
MOST_MATRIX_ENTRIES = 10**8
MEASURING_SAMPLES, FEWEST_SAMPLES = 16_384, 4096
SAMPLES_PER_OPERATOR = int(os.environ.get("SP", 32))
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
        # With no sign problem, a product of diagonal operators can turn ψ into any other state.
        with_moves = proven_sign_rule(hamiltonian) is None or "WM" in os.environ
        bases = [Basis(hamiltonian, x, self.translations, with_moves) for x in self.channels]

        # The operator alone gives each channel's weight and mean frequency.
        trials = [Trial.of(basis, 1, self._store) for basis in bases]
        counts = [self._counts(trial, seconds / 8 / len(trials)) for trial in trials]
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
        t = time.time()
        found = by_point(trial.basis.channel, trial.solve(self._store, counts, self.seed))
        print(
            "DBG",
            trial.basis.channel.charge,
            len(trial.excitations),
            counts,
            "model",
            round(self._seconds(trial, counts), 1),
            "took",
            round(time.time() - t, 1),
            len(trial.estimator.table.moves),
            trial.estimator.table.entries,
            flush=True,
        )
        return found

    def _settled(
        self, basis: Basis, resolution: Resolution, seconds: float
    ) -> tuple[dict[int, Found], int]:
        """One channel, in ever larger bases. It returns the size of the last one too."""
        size = max(FIRST_SIZE, GROWTH * len(basis.channel.seeds))
        trial = Trial.of(basis, size, self._store)
        counts = self._counts(trial, seconds / 2)
        while True:
            # A small basis is worth solving only if that leaves most of the time for a larger one.
            factor = self._largest_factor(trial, counts, seconds)
            if factor < 2 or self._seconds(trial, counts) < seconds / 8:
                found = self._solved(trial, counts)
                seconds -= self._seconds(trial, counts)
                whole = assembled(Findings([(basis.channel, found)], resolution), self.points)
                factor = self._largest_factor(trial, counts, seconds)
                if factor < 2 or not whole.unsettled or len(trial.excitations) < size / 2:
                    return found, len(trial.excitations)
            factor = GROWTH if factor >= 2 * GROWTH else factor
            size = round(factor * len(trial.excitations))
            trial = Trial.of(basis, size, self._store)
            counts = counts._replace(choosing=max(_choosing(size), counts.choosing))

    def _counts(self, trial: Trial, seconds: float) -> Counts:
        """A slow wavefunction gets fewer samples than usual, to keep within these seconds."""
        measuring = round(MEASURING_SAMPLES * self.effort**0.5)
        wanted = Counts(_choosing(len(trial.excitations)), measuring)
        share = min(seconds / self._seconds(trial, wanted), 1)
        return Counts(*(max(round(share * count), FEWEST_SAMPLES) for count in wanted))

    def _largest_factor(self, trial: Trial, counts: Counts, seconds: float) -> float:
        """By which the basis can grow within these seconds, and within the memory."""

        def fits(factor: float) -> bool:
            size = factor * len(trial.excitations)
            more = counts._replace(choosing=max(_choosing(size), counts.choosing))
            is_small = len(trial.estimator.waves) * size**2 <= MOST_MATRIX_ENTRIES
            return is_small and self._seconds(trial, more, factor) <= seconds

        return max(filter(fits, 2 ** np.arange(1, 4, 0.25)), default=1.0)

    @functools.cached_property
    def _seconds_per_ratio(self) -> dict[bool, float]:
        """By whether it reaches across a bridge, which few fast updates are made for."""
        moves = len(self.trained.spin_hamiltonian.elements.moves)
        near, afresh = (seconds_per_energy(self.trained, x) / moves for x in (True, False))
        return {False: near, True: max(2 * near, afresh / 10)}

    def _seconds(self, trial: Trial, counts: Counts, factor: float = 1.0) -> float:
        """The modelled cost of a round whose basis is `factor` times that of this trial."""
        table, (momenta, translations) = trial.estimator.table, trial.estimator.waves.shape
        size, seeds = factor * len(trial.excitations), len(trial.basis.channel.seeds)
        # Only a generator that moves anything makes new pairs with the moves of H.
        moves = len(table.moves) * (math.sqrt(factor) if table.chances[-1] < 1 else 1)
        each = moves * self._seconds_per_ratio[trial.estimator.from_start]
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


def _choosing(size: float) -> int:
    return max(round(SAMPLES_PER_OPERATOR * size), FEWEST_SAMPLES)


def _band_width(found: list[tuple[Channel, dict[int, Found]]]) -> float:
    """The range of the mean frequencies. It reaches down to zero unless particles are added."""
    means = []
    for channel, own in found:
        weights, firsts = moments_of(own)[0]
        is_lit = weights > FAINTEST * weights.max()
        means += [*(channel.sign * firsts[is_lit] / weights[is_lit])]
        means += [] if channel.particles_added else [0.0]
    return float(np.ptp(means)) if means else 0.0
