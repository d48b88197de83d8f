import jax
import numpy as np
import pytest
from oracles import further, thorough
from scipy import signal

from samplers import chain_statistics

many = jax.jit(jax.vmap(chain_statistics))


def ar1(shape, rho, seed=0):
    """Stationary series of unit variance, whose τ is (1 + ρ)/(1 − ρ)."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise).astype(np.float32)


@pytest.mark.parametrize("rho", [further(0.0), 0.9])
@pytest.mark.parametrize(
    ("chains", "length"), [(1, 4096), (2, 2048), (8, 512), (31, 64), (32, 64), (1024, 4), (1024, 1)]
)
def test_95_percent_intervals_cover(chains, length, rho):
    result = many(ar1((1000, chains, length), rho))
    coverage = np.mean(abs(result.mean) < 1.96 * result.error)
    assert 0.925 < coverage < 0.975  # 3.6 standard errors; ignoring τ = 19 would give 0.35.


def test_autocorrelation_time_matches_the_closed_form():
    assert many(ar1((50, 4, 8192), 0.8)).autocorrelation_time.mean() == pytest.approx(9, rel=0.08)


@pytest.mark.parametrize("chains", [1, 8, 256])
def test_drift_is_flagged_and_its_absence_is_not(chains):
    series = ar1((100, chains, 4096 // chains), 0.5)
    assert (abs(many(series).drift) < 4).all()
    assert (abs(many(series + np.linspace(0, 1.5, series.shape[-1])).drift) > 4).all()


@thorough
def test_r_hat_sees_chains_that_disagree_and_is_withheld_on_short_ones():
    series = ar1((4, 500), 0.0)
    assert chain_statistics(series).r_hat < 1.01
    assert chain_statistics(series + np.array([[0], [0], [0], [1.5]])).r_hat > 1.1
    assert np.isnan(chain_statistics(series[:, :8]).r_hat)


def test_importance_weights_give_the_target_mean_with_honest_errors():
    x = ar1((1000, 64, 32), 0.5)
    result = many(x, np.exp(0.5 * x))  # Tilts N(0, 1) into N(0.5, 1).
    assert 0.925 < np.mean(abs(result.mean - 0.5) < 1.96 * result.error) < 0.975
    assert result.variance.mean() == pytest.approx(1, abs=0.02)


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"shape \(5,\), expected \(chains, length\)"):
        chain_statistics(np.zeros(5))
