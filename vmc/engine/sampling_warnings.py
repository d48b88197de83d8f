"""The signs that samples have missed part of a state, or give too small an error bar."""

import enum

import jax
import numpy as np

from samplers.mcmc.statistics import Statistics, chain_statistics

LARGEST_R_HAT = 1.05
LARGEST_DRIFT = 4.0
LARGEST_ROUGHNESS = 5.0
LARGEST_FROZEN_SHARE = 0.02
LARGEST_SINGLE_SHARE = 0.5
FEWEST_INDEPENDENT_SAMPLES = 100

COLLAPSE_WARNING = (
    "The samples have collapsed onto one configuration, so the variance and the error bar say "
    "nothing about the others. Unless the ground state is classical, train again with a smaller "
    "learning rate or more samples."
)


class Flaw(enum.Enum):
    """What can be wrong with a series of local values."""

    UNMIXED = enum.auto()
    DRIFT = enum.auto()
    FEW_SAMPLES = enum.auto()
    HEAVY_TAIL = enum.auto()


# For a flaw that has outlasted a longer measurement.
SLOW_CHAINS = "More samples did not help, so set sampler.replicas, or raise sampler.sweep_size."
CURES = {
    Flaw.UNMIXED: f"{SLOW_CHAINS} If a few chains sit on a spurious peak, train again, for fewer "
    "steps or with another seed.",
    Flaw.DRIFT: SLOW_CHAINS,
    Flaw.FEW_SAMPLES: SLOW_CHAINS,
    Flaw.HEAVY_TAIL: "More samples did not help, so train for longer.",
}


def frozen_chain_warnings(acceptance: np.ndarray, walkers: np.ndarray) -> list[str]:
    """Warnings of chains that never moved. Direct samples, of acceptance NaN, can only collapse."""
    frozen = np.mean(acceptance == 0)
    alike = (walkers == walkers[0]).all(axis=1) | (walkers == -walkers[0]).all(axis=1)
    if alike.all() and not (acceptance > 0).any():
        return [COLLAPSE_WARNING]
    if frozen <= LARGEST_FROZEN_SHARE:
        return []
    return [
        f"{frozen:.0%} of the chains were frozen: they accepted no move in the final measurement, "
        "so the energy may be biased. Set sampler.replicas, a lower power or other moves."
    ]


def roughness_warnings(checks: np.ndarray, periods_spanned: float) -> list[str]:
    """Warnings of a ψ of real coordinates that is not smooth, from checks whose mean is zero."""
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


def series_flaws(
    statistics: Statistics, series: np.ndarray, weights: np.ndarray
) -> dict[Flaw, str]:
    """Those of a series of local values, each with a sentence that describes it."""
    flaws = {}
    if statistics.r_hat > LARGEST_R_HAT:
        flaws[Flaw.UNMIXED] = (
            f"R-hat is {statistics.r_hat:.2f}: the chains disagree, or are short beside their "
            "autocorrelation time."
        )
    if abs(statistics.drift) > LARGEST_DRIFT:
        flaws[Flaw.DRIFT] = (
            f"The samples drifted by {abs(statistics.drift):.1f} standard errors during the "
            "measurement, so the chains were not in equilibrium."
        )
    independent = 1 / (weights**2).sum() / np.maximum(statistics.autocorrelation_time, 1)
    if not independent >= FEWEST_INDEPENDENT_SAMPLES:
        flaws[Flaw.FEW_SAMPLES] = (
            f"The measurement holds fewer than {FEWEST_INDEPENDENT_SAMPLES} independent samples, "
            "too few for a reliable error bar."
        )
    squares = (weights * (series - statistics.mean)) ** 2
    if squares.max() > LARGEST_SINGLE_SHARE * squares.sum():
        flaws[Flaw.HEAVY_TAIL] = (
            "One sample carries most of the variance: the local values have heavy tails, and the "
            "error bar is itself uncertain."
        )
    return flaws
