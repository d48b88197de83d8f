"""Means of Markov chains, with error bars that account for autocorrelation."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

# With this many chains the scatter of their means gives the error to about 13%.
MANY_CHAINS = 32
SHORTEST_FOR_R_HAT = 16
LONGEST_SERIES = 256


class Statistics(NamedTuple):
    """A mean and how far to trust it. What the data cannot determine is NaN.

    autocorrelation_time: τ in error² = τ · variance / count; 1 for independent samples.
    r_hat: split R̂. Near 1 when each half chain has seen the whole distribution.
    drift: mean of the second halves minus that of the first, in its own standard errors.
    """

    mean: Array
    error: Array
    variance: Array
    autocorrelation_time: Array
    r_hat: Array
    drift: Array


def chain_statistics(
    values: Inexact[Array, "chains length"], weights: Float[Array, "chains length"] | None = None
) -> Statistics:
    """Statistics of the real part of `values`; the variance is ⟨|x − ⟨x⟩|²⟩ of the whole.

    With importance `weights` w the mean is Σwx / Σw, and its error that of w (x − mean) / ⟨w⟩.
    """
    values = jnp.asarray(values)
    if values.ndim != 2 or values.size == 0:
        raise ValueError(
            f"values has shape {values.shape}, expected (chains, length) with at least one entry. "
            "For a single chain pass values[None]."
        )
    relative = 1 if weights is None else weights / weights.mean()
    mean = (relative * values).mean()
    series = relative * (values - mean).real
    error = jnp.sqrt(_variance_of_mean(series))
    return Statistics(
        mean=mean.real,
        error=error,
        variance=(relative * abs(values - mean) ** 2).sum() / (values.size - 1),
        autocorrelation_time=series.size * error**2 / series.var(ddof=1),
        r_hat=_split_r_hat(series),
        drift=_drift(series),
    )


def weighted_statistics(values: Inexact[Array, " states"], weights: Array) -> Statistics:
    """Statistics of a sum over every state with its exact probability: the error is zero."""
    mean = weights @ values
    variance = weights @ abs(values - mean) ** 2
    unknown = jnp.full_like(variance, jnp.nan)
    return Statistics(mean.real, jnp.zeros_like(variance), variance, unknown, unknown, unknown)


def _variance_of_mean(series: Float[Array, "chains length"]) -> Array:
    chains, length = series.shape
    between = series.mean(axis=1).var(ddof=1) / chains if chains > 1 else None
    if between is not None and (chains >= MANY_CHAINS or length < 4):
        return between
    if length < 4:
        return jnp.full((), jnp.nan, series.dtype)

    if length > LONGEST_SERIES:
        # Means of blocks have the same overall mean, and bring any lag within reach.
        size = math.ceil(length / LONGEST_SERIES)
        blocks = series[:, length % size :].reshape(chains, -1, size).mean(axis=-1)
        return _variance_of_mean(blocks) * (length - length % size) / length

    # Geyer's initial monotone sequence. Deviations are taken from the mean of all chains, so
    # chains that disagree show up as a correlation that does not decay.
    deviations = series - series.mean()
    # Not by FFT: two of XLA's at once can each wait for the other's thread on two cores, for ever.
    products = jnp.matmul(deviations.T, deviations, precision="highest")
    rows, lags = jnp.arange(length)[:, None], jnp.arange(length)
    covariance = products.at[rows, rows + lags].get(mode="fill", fill_value=0).sum(axis=0)
    covariance /= series.size
    pairs = covariance[: length - length % 2].reshape(-1, 2).sum(axis=1)
    pairs = jnp.maximum(lax.cummin(pairs), 0)
    total = jnp.maximum(2 * pairs.sum() - covariance[0], covariance[0] / jnp.log(length))
    # Each lag in the window lost the variance of the mean when the mean was subtracted.
    window = jnp.minimum(4 * (pairs > 0).sum(dtype=series.dtype) - 1, length)
    return total / jnp.maximum(series.size - window, series.size / 2)


def _halves(series: Array) -> tuple[Array, Array]:
    half = series.shape[1] // 2
    return series[:, :half], series[:, series.shape[1] - half :]


def _split_r_hat(series: Array) -> Array:
    """R̂² = (n − 1)/n + Var(means) / mean(variances), over half chains of length n."""
    if series.shape[1] < SHORTEST_FOR_R_HAT:
        return jnp.full((), jnp.nan, series.dtype)
    halves = jnp.concatenate(_halves(series))
    within = halves.var(axis=1, ddof=1).mean()
    return jnp.sqrt(1 - 1 / halves.shape[1] + halves.mean(axis=1).var(ddof=1) / within)


def _drift(series: Array) -> Array:
    if series.shape[1] < 2:
        return jnp.full((), jnp.nan, series.dtype)
    first, second = _halves(series)
    difference = second - first
    return difference.mean() / jnp.sqrt(_variance_of_mean(difference))
