import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis
from scipy import stats
from toy_models import Density

from samplers.mcmc.composite import InTurn, Tempered
from samplers.mcmc.metropolis import Chains
from samplers.mcmc.moves import CANDIDATES, move_table

PATH = [(0, 1), (1, 2), (2, 3), (3, 4)]
EXCHANGES = [((i, 1), (j, -1)) for i, j in PATH]
CASES = {
    "flips": (move_table([((i, 1),) for i in range(4)], 2, False), basis(4)),
    "flips and pairs": (move_table([((0, 1),), ((1, 1),), ((1, 1), (2, 1))], 2, False), basis(3)),
    "exchanges": (move_table(EXCHANGES, 2, True), basis(5, total_sz=0.5)),
    "spin-1 flips": (
        move_table([((i, d),) for i in (0, 1) for d in (1, -1)], 3, False),
        basis(2, 3),
    ),
    "spin-1 exchanges": (
        move_table([((i, d), (j, -d)) for i, j in PATH[:2] for d in (1, -1)], 3, True),
        basis(3, 3, total_sz=0),
    ),
}


def log_density(configs):
    x = configs.astype(jnp.float32)
    return 0.4 * x[:, 0] * x[:, 1] - 0.3 * x[:, -1] + 0.1 * x[:, 1] ** 2


def index_of(configs, states):
    return (np.asarray(configs)[:, None] == states).all(axis=-1).argmax(axis=1)


@pytest.mark.parametrize("name", CASES)
def test_enumerated_transition_matrix_leaves_the_density_stationary(name):
    moves, states = CASES[name]
    draws = np.array(list(itertools.product(range(len(moves)), repeat=CANDIDATES))).T
    proposal = np.zeros((len(states), len(states)))
    for row, state in enumerate(states):
        configs = np.broadcast_to(state, (draws.shape[1], len(state)))
        reached = moves.propose(draws, configs).apply(configs)
        proposal[row] = np.bincount(index_of(reached, states), minlength=len(states))
    p, q = np.exp(log_density(states)), np.exp(moves.log_chance(states))
    transition = proposal / draws.shape[1] * np.minimum(1, (p * q) / (p * q)[:, None])
    transition += np.diag(1 - transition.sum(axis=1))
    np.testing.assert_allclose(p @ transition, p, rtol=1e-5)
    assert (np.linalg.matrix_power(transition, 64) > 0).all()


@pytest.mark.parametrize(
    ("name", "invert", "beta"),
    [(name, False, 1.0) for name in CASES] + [("flips", True, 1.0), ("exchanges", False, 0.3)],
)
def test_samples_pass_a_chi_squared_test(name, invert, beta):
    moves, states = CASES[name]
    start = np.broadcast_to(states[0], (20_000, states.shape[1]))
    draws = Chains(moves, 5, invert).sample(
        jax.random.key(0), Density(log_density), start, 1, 30, beta
    )
    counts = np.bincount(index_of(draws.configs[:, 0], states), minlength=len(states))
    p = np.exp(beta * np.asarray(log_density(states), float))
    assert stats.chisquare(counts, p / p.sum() * counts.sum()).pvalue > 1e-3
    np.testing.assert_allclose(draws.log_density[:, 0], log_density(draws.configs[:, 0]), atol=1e-6)


def test_a_chain_leaves_a_region_of_zero_density(either_precision):
    moves, states = CASES["flips"]
    target = Density(lambda s: jnp.where(s.sum(axis=1) >= 2, 0.0, -jnp.inf))
    draws = Chains(moves, 5).sample(jax.random.key(0), target, np.tile(states[0], (64, 1)), 2, 50)
    assert (draws.configs.sum(axis=-1) >= 2).all()
    assert draws.configs.dtype == np.int32


@pytest.mark.thorough
def test_a_tempered_mixture_keeps_every_replica_at_its_own_power():
    (flips, states), pairs = CASES["flips"], move_table(EXCHANGES[:3], 2, True)
    kernel = Tempered(InTurn((Chains(flips, 1), Chains(pairs, 2))), 3)
    start = np.broadcast_to(states[0], (30_000, 4))
    draws = kernel.sample(jax.random.key(0), Density(log_density), start, 1, 30, 3.0)
    for replica, beta in enumerate([3, 2, 1]):
        counts = np.bincount(index_of(draws.configs[replica::3, 0], states), minlength=len(states))
        p = np.exp(beta * np.asarray(log_density(states), float))
        assert stats.chisquare(counts, p / p.sum() * counts.sum()).pvalue > 1e-3
    np.testing.assert_allclose(draws.log_density[:, 0], log_density(draws.configs[:, 0]), atol=1e-6)
