"""The matrix-product state against products of its matrices, one configuration at a time."""

import functools
import itertools

import jax
import numpy as np
import pytest
from oracles import basis, further
from scipy.stats import chisquare

import ansatz
from ansatz import MatrixProduct
from ansatz.core.updates import amplitude_ratios
from ansatz.core.wavefunction import bind
from samplers.mcmc.moves import move_table

pytestmark = pytest.mark.usefixtures("x64")

SITES = 5
FOLDED = MatrixProduct(4, (0, 4, 1, 3, 2), "complex128", spin=1, total_sz=1)
STATES = [FOLDED, further(MatrixProduct(3, dtype="float64"))]


def started(model):
    configs = basis(SITES, round(2 * model.spin + 1), model.total_sz)
    return configs, model.init(jax.random.key(0), configs[:1])


def dense(model, variables, configs):
    tensors = np.asarray(model.local_updates(variables).tensors)
    levels = (configs[..., model.order or slice(None)] + tensors.shape[1] - 1) // 2
    matrices = [tensors[k][levels[..., k]] for k in range(SITES)]
    return functools.reduce(np.matmul, matrices)[..., 0, 0]


@pytest.mark.parametrize("model", STATES)
def test_amplitudes_ratios_and_the_gram_matrix_match_dense_algebra(model):
    configs, variables = started(model)
    exact, levels = dense(model, variables, configs), round(2 * model.spin + 1)
    np.testing.assert_allclose(np.exp(model.apply(variables, configs)), exact, atol=1e-12)
    assert np.count_nonzero(exact) > 10

    some = configs[np.argsort(-abs(exact))[:6]]
    pairs = itertools.permutations(range(SITES), 2)
    moves = move_table([((i, 1), (j, -1)) for i, j in pairs], levels, False)
    moved = np.asarray(moves.changes(some).apply(some[:, None]))
    wanted = (abs(moved) < levels).all(axis=-1)
    ratios = jax.jit(amplitude_ratios)(bind(model, variables, some, None), some, moves, wanted)
    ends = wanted * dense(model, variables, moved.clip(1 - levels, levels - 1))
    np.testing.assert_allclose(ratios, ends / dense(model, variables, some)[:, None], atol=1e-10)

    rows = ansatz.log_derivatives(model, variables, some)["params"]["tensors"].reshape(6, -1)
    gram = jax.jit(model.gram, static_argnums=3)(variables, some, some, np.float64)
    np.testing.assert_allclose(gram, rows @ rows.conj().T, atol=1e-9)


def test_ratios_from_a_zero_that_rounding_has_lifted_lead_to_the_right_amplitudes():
    model = MatrixProduct(3)
    configs, variables = started(model)
    tensors, start = np.array(variables["params"]["tensors"]), configs[:1]
    rest = functools.reduce(np.matmul, tensors[1:, (start[0, 0] + 1) // 2].astype(float))[:, 0]
    row = tensors[0, (start[0, 0] + 1) // 2, 0]
    row -= (1 - 1e-6) * (row @ rest) / (rest @ rest) * rest
    variables["params"]["tensors"] = tensors
    moves = move_table([((i, 1),) for i in range(SITES)], 2, False)
    psi = bind(model, variables, start, None)
    ratios = jax.jit(amplitude_ratios)(psi, start, moves, np.ones((1, SITES), bool))
    amplitude = np.exp(jax.jit(model.apply)(variables, start))
    ends = dense(model, variables, np.asarray(moves.changes(start).apply(start[:, None])))
    assert 0 < abs(amplitude) < 1e-4 * abs(ends).max()
    np.testing.assert_allclose(amplitude * ratios, ends, atol=1e-5 * abs(ends).max())


def test_draws_follow_the_squared_amplitudes_and_stay_in_the_sector():
    _, variables = started(FOLDED)
    everywhere = basis(SITES, 3)
    weights = abs(dense(FOLDED, variables, everywhere)) ** 2
    assert not weights[everywhere.sum(axis=1) != 2].any()
    draws = np.asarray(FOLDED.draw(variables, jax.random.key(1), (20_000, SITES)))
    counts = np.bincount((draws // 2 + 1) @ 3 ** np.arange(SITES)[::-1], minlength=3**SITES)
    assert not counts[weights == 0].any()
    expected = weights / weights.sum() * len(draws)
    often = expected > 5
    assert chisquare(counts[often], expected[often], sum_check=False).pvalue > 1e-3


def test_a_bond_of_zero_is_refused():
    with pytest.raises(ValueError, match="bond=0 is not valid"):
        MatrixProduct(0)
