"""Order parameters near a critical point, where the ordered configurations have the largest |ψ|."""

import itertools

import flax.linen as nn
import numpy as np
import pytest
from scipy.stats import binom

import vmc
from vmc.lattices import chain
from vmc.models import ising
from vmc.sampling.partners import log_shares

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


@pytest.mark.parametrize(
    "replicas",
    [pytest.param(1, marks=pytest.mark.thorough), pytest.param(2, marks=pytest.mark.slow)],
)
def test_the_ordered_tail_of_a_critical_state_is_sampled(replicas):
    hamiltonian = ising(chain(SITES), h=0) - vmc.X(0)  # One flip keeps the local energies cheap.
    sampler = vmc.Metropolis(samples=256, final_samples=256, replicas=replicas, moves="flip")
    state = vmc.ground_state(
        hamiltonian, CurieWeiss(), sampler=sampler, steps=0, effort="quick", progress=False
    )
    found = vmc.measure(state, [], functions={"m4": lambda s: s.mean() ** 4}, samples=SAMPLES)
    value, error, _ = found["m4"]
    assert abs(value - moment(4)) < 3.5 * error
    # Flattened chains alone have seven times the error of independent samples.
    assert error < 5 * np.sqrt((moment(8) - moment(4) ** 2) / SAMPLES)


@pytest.mark.parametrize("beta", [0.1, 0.7, 1.0])
def test_the_shares_of_partners_sum_to_the_density_itself(beta):
    p = np.random.default_rng(0).dirichlet(np.ones(5))
    flatter = p**beta / (p**beta).sum()
    twos = np.array([*itertools.product(range(5), repeat=2)])
    chances = np.repeat(p[twos[:, 0]] * flatter[twos[:, 1]], 2)
    shares = np.exp(log_shares(np.log(7 * p[twos.ravel()]), beta))
    np.testing.assert_allclose(np.bincount(twos.ravel(), chances * shares), p, rtol=1e-5)
