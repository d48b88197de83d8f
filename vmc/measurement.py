"""The reported energy: fresh samples at frozen parameters, and the reasons to doubt them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from samplers.statistics import Statistics, chain_statistics
from vmc import activity
from vmc.continuum import Continuum
from vmc.hamiltonian import Hamiltonian
from vmc.laplacian import LaplacianEstimator
from vmc.leg import Leg
from vmc.sources import Batch
from vmc.step import MEASURING, State, measure, tuned

LARGEST_R_HAT = 1.05
LARGEST_DRIFT = 4.0
LARGEST_ROUGHNESS = 5.0
LARGEST_FROZEN_SHARE = 0.02
LARGEST_SINGLE_SHARE = 0.5
FEWEST_INDEPENDENT_SAMPLES = 100
LONGEST_LAG = 20
# An eighth of the samples is kept for the verdict, within these bounds.
FEWEST_KEPT, MOST_KEPT = 2**11, 2**14


class Measurement(NamedTuple):
    """statistics: of Python floats.

    is_doubtful: whether the samples may have missed part of the state.
    scale: the size of the energy, by `Hamiltonian.scale_at`, or else the kinetic energy.
    samples: some of those that were drawn, with weights that sum to 1.
    """

    statistics: Statistics
    variance_error: float
    acceptance: float
    is_doubtful: bool
    scale: float
    warnings: list[str]
    autocorrelation: list[float]
    samples: Batch


def measure_energy(
    leg: Leg, state: State, between_batches: Callable[[], None] = lambda: None
) -> Measurement:
    hamiltonian, source, sampling = leg.hamiltonian, leg.plan.source, leg.sampling
    activity.doing("measuring the energy")
    state = tuned(leg.plan, state)
    energies, weights, totals, kept, kinetic, roughness, acceptance = [], [], [], [], [], [], 0.0
    spacing = max(sampling.final_batches * sampling.samples // MOST_KEPT, 1)
    spacing = max(spacing, min(sampling.final_batches * sampling.samples // FEWEST_KEPT, 8))
    for index in range(sampling.final_batches):
        between_batches()
        discard = sampling.thermalization if index == 0 else 0
        batch, values, state = measure(leg.plan, state, MEASURING, index, discard)
        by_chain = len(batch.acceptance), -1
        energies.append(np.asarray(values).reshape(by_chain))
        if isinstance(estimator := leg.plan.estimator, LaplacianEstimator):
            local, checks = estimator.kinetic_and_roughness(state.psi, batch.configs)
            kinetic.append(np.asarray(local).reshape(by_chain))
            roughness.append(np.asarray(checks).reshape(*energies[-1].shape, -1))
        weights.append(np.asarray(batch.weights).reshape(by_chain))
        totals.append(float(batch.log_total))
        acceptance += np.asarray(batch.acceptance, float) / sampling.final_batches
        if index % spacing == 0:
            kept.append(jax.device_get(batch))
    series = np.concatenate(energies, axis=1)
    shares = np.concatenate(softmax(totals)[:, None, None] * weights, axis=1)
    whole = batch._replace(weights=jnp.asarray(shares.ravel()))

    def statistics_of(values: np.ndarray) -> Statistics:
        found = jax.jit(type(source).statistics)(source, values.ravel(), whole)
        return jax.tree.map(float, found)

    statistics = statistics_of(series)
    squares = abs(series - statistics.mean).astype(series.dtype) ** 2
    if isinstance(hamiltonian, Hamiltonian):
        size = abs(statistics.mean)
        scale = hamiltonian.scale_at(statistics.mean + hamiltonian.constant)
    else:
        size = scale = float((shares * np.concatenate(kinetic, axis=1)).sum())

    # Rounding in the network does not average away as sampling noise does.
    rounding = float(np.finfo(state.psi.network_dtype(state.walkers.configs)).eps) * size
    warnings, is_doubtful = [], False
    if not source.is_exact and hamiltonian.space.dimension > 1:
        chains = np.asarray(state.walkers.configs)[:: getattr(sampling.settings, "replicas", 1)]
        warnings = frozen_chain_warnings(np.asarray(acceptance), chains)
        if isinstance(space := hamiltonian.space, Continuum):
            widest = np.ptp(np.asarray(batch.configs), axis=0).max() / (space.period or np.inf)
            warnings += roughness_warnings(np.concatenate(roughness, axis=1), widest)
        is_doubtful = bool(warnings)
        if statistics.error > rounding + resolution(statistics.mean) or np.isnan(statistics.error):
            warnings += series_warnings(statistics, series.real, shares)
            is_doubtful |= statistics.r_hat > LARGEST_R_HAT or abs(statistics.drift) > LARGEST_DRIFT
        statistics = statistics._replace(error=float(np.hypot(statistics.error, rounding)))
    correlations = (
        [] if source.is_exact else _autocorrelation(shares * (series.real - statistics.mean))
    )
    return Measurement(
        statistics._replace(mean=statistics.mean + hamiltonian.constant),
        statistics_of(squares).error,
        float(np.mean(acceptance)),
        is_doubtful,
        scale or hamiltonian.energy_scale,
        warnings,
        correlations,
        joined(kept),
    )


def resolution(energy: float) -> float:
    """The smallest difference from an energy that sums in float64 can be trusted to show."""
    return 64 * math.ulp(energy)


def joined(batches: list[Batch]) -> Batch:
    """Several batches as one, with weights that sum to 1."""
    shares = softmax([batch.log_total for batch in batches])
    weights = shares[:, None] * np.array([batch.weights for batch in batches])
    configs = np.concatenate([batch.configs for batch in batches])
    return batches[-1]._replace(configs=configs, weights=weights.ravel())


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
        return [
            "The samples have collapsed onto one configuration, so the variance and the error bar "
            "say nothing about the others. Unless the ground state is classical, train again with "
            "a smaller learning rate or more samples."
        ]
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
