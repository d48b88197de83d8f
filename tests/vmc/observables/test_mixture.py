"""Chains of the mixture against enumerated densities."""

import jax
import numpy as np
import pytest
from oracles import basis, thorough
from scipy import stats
from toy_models import Density

from samplers.mcmc.composite import Tempered
from samplers.mcmc.metropolis import Chains
from samplers.mcmc.moves import move_table
from vmc.sampling.mixture import Mixed

STATES, CHAINS, BETA, C = basis(4), 20_000, 0.3, 5.0


def log_p(s):
    return 1.2 * s[:, 0] * s[:, 1] - 0.9 * s[:, 3]


@thorough
@pytest.mark.parametrize("replicas", [1, 3])
def test_only_the_first_replica_follows_the_mixture(replicas):
    kernel = Chains(move_table([((i, 1),) for i in range(4)], 2, False), 3)
    kernel = Mixed(Tempered(kernel, replicas) if replicas > 1 else kernel, np.log(C))
    start = np.broadcast_to(STATES[0], (CHAINS * replicas, 4))
    ends = kernel.sample(jax.random.key(0), Density(log_p), start, 1, 40, BETA).configs[:, 0]
    p = np.exp(log_p(STATES))
    for rank in range(replicas):
        density = p ** (BETA * (1 - rank / replicas)) + (0 if rank else p / C)
        counts = (np.asarray(ends[rank::replicas])[:, None] == STATES).all(axis=-1).sum(axis=0)
        assert stats.chisquare(counts, CHAINS * density / density.sum()).pvalue > 1e-3
