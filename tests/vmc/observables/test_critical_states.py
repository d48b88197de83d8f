"""Order parameters near a critical point, where the ordered configurations have the largest |ψ|."""

import flax.linen as nn
import numpy as np
import pytest
from scipy.stats import binom, sem

import vmc
from vmc.lattices import chain
from vmc.models import ising
from vmc.runs.load import as_trained
from vmc.sampling.mixture import log_weights
from vmc.spectra.sampled import SampleStore
from vmc.support.devices import full_precision

SITES, COUPLING, SAMPLES = 100, 1.0, 2**17


class CurieWeiss(nn.Module):
    """|ψ|² = exp(K N m² / 2), which orders at K = 1."""

    @nn.compact
    def __call__(self, s):
        coupling = self.param("coupling", nn.initializers.constant(COUPLING), ())
        return coupling * s.astype(coupling.dtype).sum(axis=-1) ** 2 / (4 * SITES)


def moment(order):
    up = np.arange(SITES + 1)
    m = 2 * up / SITES - 1
    weights = binom.pmf(up, SITES, 0.5) * np.exp(COUPLING * SITES * m**2 / 2)
    return np.average(m**order, weights=weights)


def renyi_of_half():
    """ψ depends on the number of up spins in each half, and so is a small matrix."""
    up = np.arange(SITES // 2 + 1)
    counts, total = np.sqrt(binom.pmf(up, SITES // 2, 0.5)), 2 * (up + up[:, None]) - SITES
    matrix = np.outer(counts, counts) * np.exp(COUPLING * total**2 / (4 * SITES))
    return -np.log((np.linalg.svdvals(matrix / np.linalg.norm(matrix)) ** 4).sum())


def fourth_power(s):
    return s.mean(axis=-1) ** 4


def assert_is_fourth_moment(value, error):
    assert abs(value - moment(4)) < 3.5 * error
    # Flattened chains alone have seven times the error of independent samples.
    assert error < 5 * np.sqrt((moment(8) - moment(4) ** 2) / SAMPLES)


def one_flip():
    """It keeps the local energies cheap."""
    return ising(chain(SITES), h=0) - vmc.X(0)


@pytest.fixture(
    scope="module",
    params=[pytest.param(1, marks=pytest.mark.thorough), pytest.param(2, marks=pytest.mark.slow)],
)
def state(request):
    """With so few chains, a block of the jackknife holds just two."""
    sampler = vmc.Metropolis(samples=128, final_samples=128, replicas=request.param, moves="flip")
    return vmc.ground_state(
        one_flip(), CurieWeiss(), sampler=sampler, steps=0, effort="quick", progress=False
    )


def test_a_measurement_has_the_ordered_tail_and_the_entropy(state):
    half = [*range(SITES // 2)]
    found = vmc.measure(state, [], functions={"m4": fourth_power}, region=half, samples=SAMPLES)
    assert_is_fourth_moment(*found["m4"][:2])
    assert abs(found["renyi2"].value - renyi_of_half()) < 3.5 * found["renyi2"].error


@pytest.mark.slow
def test_the_samples_of_a_spectrum_have_the_ordered_tail(state):
    with full_precision():
        blocks = SampleStore(as_trained(state), seed=0).blocks(0, SAMPLES)
    means = [np.average(fourth_power(x.configs), weights=x.weights) for x in blocks]
    assert_is_fourth_moment(np.mean(means), sem(means))


@pytest.mark.slow
def test_the_rows_of_an_evolution_have_the_ordered_tail():
    curve = vmc.evolve(
        one_flip(),
        CurieWeiss(),
        params={"params": {"coupling": np.complex64(COUPLING)}},
        time=1e-4,  # The state has no time to change, so each row measures it anew.
        every=1e-4 / 31,
        sampler=vmc.Metropolis(samples=1024, moves="flip"),
        measure={"functions": {"m4": fourth_power}, "samples": SAMPLES // 32},
        progress=False,
    )
    values, errors, _ = curve["m4"]
    assert_is_fourth_moment(values.mean(), sem(values))
    assert 0.6 < np.sqrt(np.mean(((values - moment(4)) / errors) ** 2)) < 1.4


@pytest.mark.parametrize("beta", [0.1, 0.7, 1.0])
def test_the_weights_turn_the_mixture_into_the_density_itself(beta):
    p = 7 * np.random.default_rng(0).dirichlet(np.ones(5))
    weights = np.exp(log_weights(np.log(p), beta, np.log(3)))
    np.testing.assert_allclose(weights * (p / 3 + p**beta), p / 3, rtol=1e-5)
