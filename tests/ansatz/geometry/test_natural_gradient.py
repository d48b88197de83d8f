"""The public natural gradients, against dense algebra on a Jacobian from central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracles import basis, central_differences, further, randomised, to_reals
from toy_models import SITES, Normalised, Stateful, toy

import ansatz

CONFIGS = basis(SITES)
WEIGHTS = np.arange(16) / np.arange(16).sum()


def metric_and_gradient(model, params, configs, values, weights=None):
    slopes = central_differences(jax.jit(lambda p: model(p, configs)), params)
    count = len(configs)
    unbiasing = count / (count - 1) if weights is None else 1
    weights = np.full(count, 1 / count) if weights is None else weights
    centred = slopes - weights @ slopes
    metric = (centred.conj().T @ (weights[:, None] * centred)).real
    return metric, 2 * unbiasing * (centred.conj().T @ (weights * values)).real


def local_values(count, seed=0):
    return randomised(np.zeros(count, complex), 1, seed) - 7


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("real", 16),
        ("real_to_complex", 4),
        ("holomorphic", 6),
        further("holomorphic", 16),
        further("not_holomorphic", 16),
        further("complex_to_real", 6),
        further("mixed", 6),
    ],
)
def test_it_is_the_shifted_inverse_times_the_gradient(name, count, x64):
    """With few samples the solve is over those, and with many over the parameters."""
    (model, params), configs, values = toy(name), CONFIGS[:count], local_values(count)
    metric, gradient = metric_and_gradient(model, params, configs, values)
    shifted = metric + 0.02 * np.eye(len(metric))
    batch = configs.reshape(2, -1, SITES), values.reshape(2, -1)
    found = ansatz.natural_gradient(model, params, *batch, shift=0.02, chunk_size=3)
    np.testing.assert_allclose(to_reals(found), np.linalg.solve(shifted, gradient), atol=1e-6)

    vector = randomised(params, 1, seed=3)
    solved, residual = ansatz.geometric_tensor(model, params, configs).solve(vector, 0.02, 1e-9, 2)
    np.testing.assert_allclose(shifted @ to_reals(solved), to_reals(vector), atol=1e-6)
    assert residual < 1e-9


def test_weights_make_it_exact_whatever_stands_at_a_node(x64):
    (model, params), values = toy("real_to_complex"), local_values(16)
    metric, gradient = metric_and_gradient(model, params, CONFIGS, values, WEIGHTS)
    at_node = np.where(WEIGHTS == 0, np.nan, values)
    found = ansatz.natural_gradient(model, params, CONFIGS, at_node, weights=5 * WEIGHTS)
    expected = np.linalg.solve(metric + 0.01 * np.eye(len(metric)), gradient)
    np.testing.assert_allclose(to_reals(found), expected, atol=1e-6)


@pytest.mark.parametrize("beta", [None, 0.9], ids=["spring", "march"])
def test_momentum_in_an_optax_chain_follows_its_equation(beta, x64):
    model, params = toy("real_to_complex")
    first = ansatz.march(model, 0.05, 0.8, beta) if beta else ansatz.spring(model, 0.05, 0.8)
    optimizer = optax.chain(first, optax.sgd(0.01))
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    last, moment = np.zeros((2, len(to_reals(params))))
    for step in range(3):
        configs, values = CONFIGS[3 * step : 3 * step + 4], local_values(4, step)
        metric, gradient = metric_and_gradient(model, params, configs, values)
        stiffness = 0.05 * (np.sqrt(moment / moment.mean()) if moment.any() else 1 + moment)
        new = np.linalg.solve(metric + np.diag(stiffness), gradient + 0.8 * stiffness * last)
        moment, last = beta * moment + (new - last) ** 2 if beta else moment, new
        updates, state = update(values, state, params, configs=configs)
        np.testing.assert_allclose(to_reals(updates), -0.01 * new, atol=1e-6)
        params = optax.apply_updates(params, updates)


@pytest.mark.parametrize("is_linen", [True, further(False)])
def test_constants_get_zeros_so_that_optax_leaves_them(is_linen, x64):
    model = Normalised() if is_linen else Stateful(rngs=nnx.Rngs(0))
    params = model.init(jax.random.key(0), CONFIGS) if is_linen else nnx.state(model)
    found = ansatz.natural_gradient(model, params, CONFIGS, local_values(16))
    assert jax.tree.structure(found) == jax.tree.structure(params)
    assert not to_reals(found["batch_stats" if is_linen else "gain"]).any()
    assert to_reals(found).any()


def test_single_precision_keeps_a_small_shift():
    """An RBM's own Gram matrix is not centred, so it has the most rounding to survive."""
    rng, model = np.random.default_rng(0), ansatz.RBM(alpha=4, init_scale=0.3)
    configs = np.where(rng.random((96, 24)) < 0.9, 1, -1)
    params, values = model.init(jax.random.key(0), configs), rng.normal(size=96).astype("float32")
    single = to_reals(ansatz.natural_gradient(model, params, configs, values, 1e-4))
    tensor = ansatz.geometric_tensor(model, params, configs)
    gradient = ansatz.chunked_vjp(model, params, configs, 2 * (values - values.mean()) / 95)
    solved = to_reals(tensor.solve(gradient, 1e-3)[0])
    with jax.enable_x64(True):
        slopes = jax.tree.leaves(ansatz.log_derivatives(model, params, configs))
    rows = np.hstack([np.reshape(x, (96, -1)) for x in slopes]).astype(float)
    rows = (rows - rows.mean(axis=0)) / 96**0.5
    for found, shift in [(single, 1e-4), (solved, 1e-3)]:
        target = 2 * (values - values.mean()) * 96**0.5 / 95
        exact = rows.T @ np.linalg.solve(rows @ rows.T + shift * np.eye(96), target)
        assert np.linalg.norm(found - exact) < 0.03 * np.linalg.norm(exact)


def test_bad_input_is_named():
    model, params = toy("real")
    with pytest.raises(ValueError, match="shift=0 is not valid"):
        ansatz.natural_gradient(model, params, CONFIGS, jnp.ones(16), shift=0)
    with pytest.raises(ValueError, match=r"local_values has shape \(3,\)"):
        ansatz.natural_gradient(model, params, CONFIGS, jnp.ones(3))
    with pytest.warns(RuntimeWarning, match="could not be solved"):
        ansatz.natural_gradient(model, params, CONFIGS, jnp.full(16, jnp.nan))
    with pytest.raises(ValueError, match="momentum=1 is not valid"):
        ansatz.spring(model, momentum=1)
    optimizer = ansatz.spring(model)
    with pytest.raises(ValueError, match="needs the samples and their local values"):
        optimizer.update(params, optimizer.init(params), params)
