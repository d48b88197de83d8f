"""The reported energy: fresh samples at frozen parameters, and the reasons to doubt them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from samplers.mcmc.statistics import Statistics, chain_statistics
from vmc.engine.prepared_stage import Leg
from vmc.engine.step import MEASURING, State, measure, tuned
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.laplacian import LaplacianEstimator
from vmc.sampling.batches import Batch
from vmc.spaces.continuum import Continuum
from vmc.support import activity

LARGEST_R_HAT = 1.05
LARGEST_DRIFT = 4.0
LARGEST_ROUGHNESS = 5.0
LARGEST_FROZEN_SHARE = 0.02
LARGEST_SINGLE_SHARE = 0.5
FEWEST_INDEPENDENT_SAMPLES = 100
LONGEST_LAG = 20
# An eighth of the samples is kept for the verdict, within these bounds.
FEWEST_KEPT, MOST_KEPT = 2**11, 2**14


COLLAPSED = (
    "The samples have collapsed onto one configuration, so the variance and the error bar say "
    "nothing about the others. Unless the ground state is classical, train again with a smaller "
    "learning rate or more samples."
)


class Measurement(NamedTuple):
    """The energy of a state, and what else its samples show. What is not defined is NaN.

    scale: the size of the energy, by `Hamiltonian.scale_of`, or else the kinetic energy.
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


class _Series(NamedTuple):
    """A measurement's local values with axes (chain, sample), and weights that sum to 1.

    kinetic, roughness: for real coordinates. kept: a few whole batches, the last among them.
    """

    energies: np.ndarray
    weights: np.ndarray
    kinetic: np.ndarray
    roughness: np.ndarray
    acceptance: np.ndarray
    kept: list[Batch]
    chain_ends: np.ndarray


def _sampled(leg: Leg, state: State, between_batches: Callable[[], None]) -> _Series:
    sampling, state = leg.sampling, tuned(leg.plan, state)
    total = sampling.final_batches * sampling.samples
    spacing = max(total // MOST_KEPT, min(total // FEWEST_KEPT, 8), 1)
    columns, log_totals, kept, acceptance = [], [], [], np.zeros(1)
    for index in range(sampling.final_batches):
        between_batches()
        activity.doing(
            f"measuring the energy, at {index * sampling.samples:,} of {total:,} samples"
        )
        discard = sampling.thermalization if index == 0 else 0
        batch, energies, state = measure(leg.plan, state, MEASURING, index, discard)
        local = [energies, batch.weights]
        if isinstance(estimator := leg.plan.estimator, LaplacianEstimator):
            local += estimator.kinetic_and_roughness(state.psi, batch.configs)
        chains = len(batch.acceptance)
        columns.append([np.asarray(x).reshape(chains, -1, *x.shape[1:]) for x in local])
        log_totals.append(float(batch.log_total))
        acceptance = acceptance + np.asarray(batch.acceptance, float) / sampling.final_batches
        if (sampling.final_batches - 1 - index) % spacing == 0:
            kept.append(jax.device_get(batch))
    values, weights, *smoothness = (np.concatenate(x, axis=1) for x in zip(*columns, strict=True))
    weights = weights * np.repeat(softmax(log_totals), sampling.samples // chains)
    kinetic, roughness = smoothness or (np.zeros(0), np.zeros(0))
    ends = np.asarray(state.walkers.configs)[:: getattr(sampling.settings, "replicas", 1)]
    return _Series(values, weights, kinetic, roughness, acceptance, kept, ends)


def measure_energy(
    leg: Leg, state: State, between_batches: Callable[[], None] = lambda: None
) -> Measurement:
    hamiltonian, source = leg.hamiltonian, leg.plan.source
    series = _sampled(leg, state, between_batches)
    whole = series.kept[-1]._replace(weights=jnp.asarray(series.weights.ravel()))

    def statistics_of(values: np.ndarray) -> Any:
        found = jax.jit(type(source).statistics)(source, values.ravel(), whole)
        return jax.tree.map(float, found)

    statistics = statistics_of(series.energies)  # Of H less its constant.
    deviations = series.energies - statistics.mean
    energy, error = statistics.mean + hamiltonian.constant, statistics.error
    if isinstance(hamiltonian, Hamiltonian):
        size, scale = abs(statistics.mean), hamiltonian.scale_of(statistics.mean)
    else:
        size = scale = float((series.weights * series.kinetic).sum())

    warnings, is_doubtful = [], False
    if not source.is_exact and hamiltonian.space.dimension > 1:
        warnings = frozen_chain_warnings(series.acceptance, series.chain_ends)
        if isinstance(space := hamiltonian.space, Continuum):
            widest = np.ptp(series.chain_ends, axis=0).max() / (space.period or np.inf)
            warnings += roughness_warnings(series.roughness, widest)
        is_doubtful = bool(warnings)
        # Rounding in the network does not average away as sampling noise does.
        rounding = float(np.finfo(state.psi.network_dtype(state.walkers.configs)).eps) * size
        if error > rounding + resolution(statistics.mean) or np.isnan(error):
            warnings += series_warnings(statistics, series.energies.real, series.weights)
            is_doubtful |= statistics.r_hat > LARGEST_R_HAT or abs(statistics.drift) > LARGEST_DRIFT
        error = float(np.hypot(error, rounding))

    shares = softmax([batch.log_total for batch in series.kept])[:, None]
    return Measurement(
        energy=energy,
        error=error,
        variance=statistics.variance,
        variance_error=statistics_of((abs(deviations) ** 2).astype(deviations.dtype)).error,
        scale=scale or hamiltonian.energy_scale,
        r_hat=statistics.r_hat,
        autocorrelation_time=statistics.autocorrelation_time,
        autocorrelation=[]
        if source.is_exact
        else _autocorrelation(series.weights * deviations.real),
        acceptance=float(series.acceptance.mean()),
        warnings=warnings,
        is_doubtful=is_doubtful,
        configs=np.concatenate([batch.configs for batch in series.kept]),
        weights=(shares * np.array([batch.weights for batch in series.kept])).ravel(),
    )


def resolution(energy: float) -> float:
    """The smallest difference from an energy that sums in float64 can be trusted to show."""
    return 64 * math.ulp(energy)


def _autocorrelation(deviations: np.ndarray) -> list[float]:
    length = deviations.shape[1]
    lags = range(min(length // 2, LONGEST_LAG) + 1)
    covariances = [np.mean(deviations[:, lag:] * deviations[:, : length - lag]) for lag in lags]
    return [round(float(each / covariances[0]), 4) for each in covariances if covariances[0] > 0]


def frozen_chain_warnings(acceptance: np.ndarray, walkers: np.ndarray) -> list[str]:
    """Direct samples have an acceptance of NaN: they can collapse, but not freeze."""
    frozen = np.mean(acceptance == 0)
    alike = (walkers == walkers[0]).all(axis=1) | (walkers == -walkers[0]).all(axis=1)
    if alike.all() and not (acceptance > 0).any():
        return [COLLAPSED]
    if frozen <= LARGEST_FROZEN_SHARE:
        return []
    return [
        f"{frozen:.0%} of the chains were frozen: they accepted no move in the final measurement, "
        "so the energy may be biased. Set sampler.replicas, a lower power or other moves."
    ]


def roughness_warnings(checks: np.ndarray, periods_spanned: float) -> list[str]:
    if periods_spanned > 1:
        return ["The flow draws over more than one period, so this is no energy on the circle."]
    means, errors, *_ = jax.jit(jax.vmap(chain_statistics, -1))(checks)
    if not (abs(means) > LARGEST_ROUGHNESS * errors + 1e-6).any():
        return []
    return [
        "The samples show that ψ has a kink or an edge, whose kinetic energy is missing from the "
        "result: do not use it. Avoid relu and abs, and base densities that end abruptly, as a "
        "Uniform does on the line. If ψ is smooth, raise sampler.thermalization."
    ]


def series_warnings(
    statistics: Statistics, series: np.ndarray, weights: np.ndarray, cure: str | None = None
) -> list[str]:
    """cure: in place of those that name a run's config keys."""
    found = []
    if statistics.r_hat > LARGEST_R_HAT:
        found += [
            f"R-hat is {statistics.r_hat:.2f}: the chains disagree, or are short beside their "
            "autocorrelation time.",
            "Raise sampler.sweep_size or sampler.final_samples. If that does not help, a few "
            "chains sit on a spurious peak: train again, for fewer steps or with another seed.",
        ]
    if abs(statistics.drift) > LARGEST_DRIFT:
        found += [
            f"The samples drifted by {abs(statistics.drift):.1f} standard errors during the "
            "measurement, so the chains were not in equilibrium.",
            "Raise sampler.thermalization.",
        ]
    independent = 1 / (weights**2).sum() / np.maximum(statistics.autocorrelation_time, 1)
    if not independent >= FEWEST_INDEPENDENT_SAMPLES:
        found += [
            f"The measurement holds fewer than {FEWEST_INDEPENDENT_SAMPLES} independent samples, "
            "too few for a reliable error bar.",
            "Raise sampler.final_samples.",
        ]
    squares = (weights * (series - statistics.mean)) ** 2
    if squares.max() > LARGEST_SINGLE_SHARE * squares.sum():
        found += [
            "One sample carries most of the variance: the local values have heavy tails, and the "
            "error bar is itself uncertain.",
            "Raise sampler.final_samples, or train for longer.",
        ]
    return [f"{cause} {cure or own}" for cause, own in zip(found[::2], found[1::2], strict=True)]
