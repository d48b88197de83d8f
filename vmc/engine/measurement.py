"""The reported energy: fresh samples at frozen parameters, and the reasons to doubt them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import softmax

from vmc.engine.prepared_stage import PreparedStage
from vmc.engine.sampling_warnings import (
    CURES,
    Flaw,
    frozen_chain_warnings,
    roughness_warnings,
    series_flaws,
)
from vmc.engine.step import State, Stream, draw_batch, tuned
from vmc.sampling.batches import Batch
from vmc.sampling.settings import MAX_FINAL_SAMPLES
from vmc.spaces.protocol import Space
from vmc.support import activity

LONGEST_LAG = 20
EXACT_SPREAD = 1e-7
# An eighth of the samples is kept for the verdict, within these bounds.
FEWEST_KEPT, MOST_KEPT = 2**11, 2**14
# A flawed measurement gets this many times its samples. Chains that still disagree are stuck.
LENGTHENING = 4
# One with too few independent samples goes on up to this many, which take minutes.
MOST_TO_BE_ENOUGH = 2**20


class Measurement(NamedTuple):
    """The energy of a state, and what else its samples show. What is not defined is NaN.

    scale: the size of the energy, by `Hamiltonian.scale_of`, or the kinetic energy of particles
        and real coordinates.
    is_doubtful: whether the samples may have missed part of the state.
    configs, weights: some of the samples, with weights that sum to 1.
    """

    energy: float
    error: float
    variance: float
    variance_error: float
    scale: float
    r_hat: float
    autocorrelation_time: float
    autocorrelation: list[float]
    acceptance: float
    warnings: list[str]
    is_doubtful: bool
    configs: np.ndarray
    weights: np.ndarray

    def few_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The configurations and their weights, thinned if a single batch was already too many."""
        if len(self.configs) <= 2 * MOST_KEPT:
            return self.configs, self.weights
        chosen = np.random.default_rng(0).choice(len(self.configs), MOST_KEPT, p=self.weights)
        return self.configs[chosen], np.full(MOST_KEPT, 1 / MOST_KEPT)


class _Series(NamedTuple):
    """A measurement's local values with axes (chain, sample), and weights that sum to 1.

    kinetic, roughness: for real coordinates. kept: a few whole batches, the last among them.
    """

    energies: np.ndarray
    weights: np.ndarray
    kinetic: np.ndarray | None
    roughness: np.ndarray | None
    acceptance: np.ndarray
    kept: list[Batch]
    chain_ends: np.ndarray = np.zeros((0, 0))


class _Drawing:
    """The batches of a measurement, to which more can be added."""

    def __init__(
        self, stage: PreparedStage, state: State, between_batches: Callable[[], None]
    ) -> None:
        self._stage, self._between_batches = stage, between_batches
        self._state, self._drawn = tuned(stage.step_plan, state), 0
        self._batches: list[_Series] = []
        self._log_totals: list[float] = []

    def __len__(self) -> int:
        return len(self._batches)

    def discard(self) -> None:
        """Count all batches so far as thermalisation."""
        self._batches, self._log_totals = [], []

    def series(self, count: int) -> _Series:
        """Of this many batches, with those drawn before."""
        samples = self._stage.sampling.samples
        total = count * samples
        kept_every = max(total // MOST_KEPT, min(total // FEWEST_KEPT, 8), 1)
        for index in range(len(self), count):
            self._between_batches()
            activity.doing(f"measuring the energy, at {index * samples:,} of {total:,} samples")
            self._draw(keeps=(count - 1 - index) % kept_every == 0)

        def joined(name: str) -> Any:
            parts = [getattr(batch, name) for batch in self._batches]
            return None if parts[0] is None else np.concatenate(parts, axis=1)

        last = self._batches[-1]
        batch_shares = np.repeat(softmax(self._log_totals), last.weights.shape[1])
        return _Series(
            energies=joined("energies"),
            weights=joined("weights") * batch_shares,
            kinetic=joined("kinetic"),
            roughness=joined("roughness"),
            acceptance=sum((batch.acceptance / count for batch in self._batches), np.zeros(1)),
            kept=[each for batch in self._batches for each in batch.kept],
            chain_ends=np.asarray(self._state.walkers.configs)[:: self._stage.sampling.replicas],
        )

    def _draw(self, keeps: bool) -> None:
        plan, discard = self._stage.step_plan, self._stage.sampling.thermalization
        batch, energies, self._state = draw_batch(
            plan, self._state, Stream.MEASURING, self._drawn, 0 if self._drawn else discard
        )
        kinetic = roughness = None
        if checks := plan.estimator.kinetic_and_roughness(self._state.psi, batch.configs):
            kinetic, roughness = (_by_chain(each, batch) for each in checks)
        self._drawn += 1
        self._log_totals.append(float(batch.log_total))
        self._batches.append(
            _Series(
                energies=_by_chain(energies, batch),
                weights=_by_chain(batch.weights, batch),
                kinetic=kinetic,
                roughness=roughness,
                acceptance=np.asarray(batch.acceptance, float),
                kept=[jax.device_get(batch)] if keeps else [],
            )
        )


def _by_chain(values: Array, batch: Batch) -> np.ndarray:
    return np.asarray(values).reshape(len(batch.acceptance), -1, *values.shape[1:])


def measure_energy(
    stage: PreparedStage,
    state: State,
    between_batches: Callable[[], None] = lambda: None,
    batches: int | None = None,
) -> Measurement:
    """The energy from fresh samples, with the parameters frozen.

    batches: in place of the stage's own. It takes more if those cannot support an error bar.
    """
    drawing, sampling = _Drawing(stage, state, between_batches), stage.sampling
    count = batches or sampling.final_batches
    while True:
        measurement, flaws = _measured(stage, state, drawing.series(count))
        most = LENGTHENING * sampling.final_batches
        if Flaw.FEW_SAMPLES in flaws:
            most = max(most, MOST_TO_BE_ENOUGH // sampling.samples)
        most = min(most, MAX_FINAL_SAMPLES // sampling.samples)
        if not flaws or count >= most:
            return measurement
        # Any other samples stay. To drop those with a large value would bias the mean.
        if Flaw.DRIFT in flaws:
            drawing.discard()
        count = min(LENGTHENING * count, most)


def _measured(
    stage: PreparedStage, state: State, series: _Series
) -> tuple[Measurement, list[Flaw]]:
    """With the flaws of the series that more samples may cure."""
    hamiltonian, batches = stage.hamiltonian, stage.step_plan.batches
    whole = series.kept[-1]._replace(weights=jnp.asarray(series.weights.ravel()))

    def statistics_of(values: np.ndarray) -> Any:
        found = jax.jit(type(batches).statistics)(batches, values.ravel(), whole)
        return jax.tree.map(float, found)

    statistics = statistics_of(series.energies)  # Of H less its constant.
    deviations = series.energies - statistics.mean
    squares = (abs(deviations) ** 2).astype(deviations.dtype)
    kept_shares = softmax([batch.log_total for batch in series.kept])[:, None]
    configs = np.concatenate([batch.configs for batch in series.kept])
    weights = (kept_shares * np.array([batch.weights for batch in series.kept])).ravel()
    if series.kinetic is None:
        size = abs(statistics.mean)
        scale = hamiltonian.measured_scale(statistics.mean, configs, weights)
    else:
        size = scale = float((series.weights * series.kinetic).sum())

    error, lasting, flaws = statistics.error, list[str](), dict[Flaw, str]()
    if not batches.is_exact and hamiltonian.space.dimension > 1:
        # Rounding in the network does not average away as sampling noise does.
        rounding = float(np.finfo(state.psi.network_dtype(state.walkers.configs)).eps) * size
        error = float(np.hypot(statistics.error, rounding))
        lasting, flaws = _warnings_and_flaws(hamiltonian.space, series, statistics, rounding)

    correlations = [] if batches.is_exact else _autocorrelation(series.weights * deviations.real)
    measurement = Measurement(
        energy=statistics.mean + hamiltonian.constant,
        error=error,
        variance=statistics.variance,
        variance_error=statistics_of(squares).error,
        scale=scale or hamiltonian.energy_scale,
        r_hat=statistics.r_hat,
        autocorrelation_time=statistics.autocorrelation_time,
        autocorrelation=correlations,
        acceptance=float(series.acceptance.mean()),
        warnings=lasting + [f"{text} {CURES[flaw]}" for flaw, text in flaws.items()],
        is_doubtful=bool(lasting or flaws.keys() & {Flaw.UNMIXED, Flaw.DRIFT}),
        configs=configs,
        weights=weights,
    )
    return measurement, [] if lasting else list(flaws)


def _warnings_and_flaws(
    space: Space, series: _Series, statistics: Any, rounding: float
) -> tuple[list[str], dict[Flaw, str]]:
    """The warnings that no length of measurement cures, and the flaws of the series."""
    warnings = frozen_chain_warnings(series.acceptance, series.chain_ends)
    if series.roughness is not None:
        periods_spanned = np.ptp(series.chain_ends, 0).max() / (space.period or np.inf)
        warnings += roughness_warnings(series.roughness, periods_spanned)
    # A determinant's jitter is of about this size.
    is_exact = statistics.variance**0.5 <= EXACT_SPREAD * abs(statistics.mean)
    if is_exact or statistics.error <= rounding + resolution(statistics.mean):
        return warnings, {}  # The series holds nothing but rounding.
    return warnings, series_flaws(statistics, series.energies.real, series.weights)


def resolution(energy: float) -> float:
    """The smallest difference from an energy that sums in float64 can be trusted to show."""
    return 64 * math.ulp(energy)


def _autocorrelation(deviations: np.ndarray) -> list[float]:
    length = deviations.shape[1]
    lags = range(min(length // 2, LONGEST_LAG) + 1)
    covariances = [np.mean(deviations[:, lag:] * deviations[:, : length - lag]) for lag in lags]
    return [round(float(each / covariances[0]), 4) for each in covariances if covariances[0] > 0]
