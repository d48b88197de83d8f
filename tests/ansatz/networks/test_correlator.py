"""Correlator states against their definition, and their fast paths against the plain ones."""

import itertools

import jax
import numpy as np
import pytest
from oracles import basis, further, randomised, thorough

import ansatz
from ansatz.core.updates import FullEvaluation, local_updates
from ansatz.core.wavefunction import bind
from ansatz.geometry.features import FeatureTensor
from ansatz.networks.correlators.layout import Images, Layout
from ansatz.networks.correlators.state import Correlator
from ansatz.numerics.sharding import ONE_DEVICE
from samplers.mcmc.moves import move_table

SITES = 5
ROTATIONS = [np.roll(np.arange(SITES), k) for k in range(SITES)]
RING = Images(np.array([*ROTATIONS, *np.fliplr(ROTATIONS)] * 2), np.repeat([False, True], 10))


def ring_state(levels):
    model = Correlator(Layout([(0,), (0, 1), (0, 1, 3)], [(0, 1), (0, 2)], RING, levels))
    configs = jax.numpy.asarray(basis(SITES, levels))
    return model, randomised(model.init(jax.random.key(0), configs), 0.3), configs


def test_it_is_the_product_of_its_tables_and_its_pairs(x64):
    model = Correlator(Layout([(2, 0), (1,)], [(0, 1)], Images.identity(3), 2))
    tables, configs = np.array([1, 2j, 3, 0, -1, 5]), basis(3)
    found = np.exp(model.apply({"params": {"pairs": np.array([0.3j]), "tables": tables}}, configs))
    a, b, c = (configs.T + 1) // 2
    expected = tables[c + 2 * a] * tables[4 + b] * np.exp(0.3j * configs[:, 0] * configs[:, 1])
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("levels", [2, further(3)])
def test_it_has_the_symmetries_and_no_others(levels, x64):
    model, params, configs = ring_state(levels)
    logs = model.apply(params, configs)
    for order, flip in zip(RING.permutations, RING.flips, strict=True):
        image = model.apply(params, configs[:, order] * (-1 if flip else 1))
        np.testing.assert_allclose(np.exp(image - logs), 1, atol=1e-12)
    whole = Layout([tuple(range(SITES))], [], RING, levels)
    orbits = {
        min(tuple(s * c[p]) for p, s in itertools.product(RING[0], (1, -1)))
        for c in np.asarray(configs)
    }
    assert whole.parameter_count == len(orbits)


@pytest.mark.parametrize("levels", [2, further(3)])
def test_fast_updates_give_the_plain_ratios(levels, x64):
    model, params, configs = ring_state(levels)
    psi = bind(model, params, configs, None)
    rows = [((1, 1),), ((0, 1), (1, -1)), ((4, -1), (0, 1), (2, 1))]
    moves, fast = (
        jax.tree.map(jax.numpy.asarray, move_table(rows, levels, False)),
        local_updates(psi),
    )
    wanted = (abs(moves.changes(configs).new) < levels).all(axis=-1)
    found, plain = (x.ratios(configs, moves, wanted) for x in (fast, FullEvaluation(psi)))
    np.testing.assert_allclose(found[wanted], plain[wanted], rtol=1e-10)

    change, accepted = moves.change(configs, np.arange(len(configs)) % 3), configs[:, 3] > 0
    before, moved = fast.evaluate(configs), change.apply(configs)
    after = fast.commit(before, fast.ratio(before, change, moved), accepted)
    expected = fast.evaluate(np.where(accepted[:, None], moved, configs))
    for ours, theirs in zip(*map(jax.tree.leaves, (after, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)
    np.testing.assert_allclose(
        before.log_density, 2 * model.apply(params, configs).real, atol=1e-10
    )


@thorough
def test_its_features_give_the_geometric_tensor_of_its_derivatives(x64):
    model, params, configs = ring_state(3)
    weights = np.random.default_rng(0).dirichlet(np.ones(len(configs)))
    psi = bind(model, params, configs, None)
    fast = FeatureTensor.of(psi, model.features(configs), weights, ONE_DEVICE)
    plain, factors = (
        ansatz.geometric_tensor(model, params, configs, weights),
        fast.scales * fast.steps,
    )
    np.testing.assert_allclose(
        fast.dense(), factors.conj()[:, None] * plain.dense() * factors, atol=1e-12
    )
    tangent = randomised(params, 1, seed=1)
    np.testing.assert_allclose(fast.jvp(tangent), plain.jvp(tangent), atol=1e-10)
