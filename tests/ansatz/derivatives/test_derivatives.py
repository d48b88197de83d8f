"""The chunked forms and the geometric tensor, against a Jacobian from central differences."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import basis, both_ways, central_differences, from_reals, further, randomised, to_reals
from toy_models import MODELS, SITES, Normalised, Stateful, one_layer, toy

import ansatz

CONFIGS = basis(SITES)[1:]
WEIGHTS = np.arange(15) / np.arange(15).sum()
CASES = [(name, [1, 4, 7, None, 100, 2][k]) for k, name in enumerate(MODELS)]


def jacobian(model, params):
    """∂ log ψ / ∂x, for the real and imaginary parts x of the parameters."""
    return central_differences(jax.jit(lambda p: model(p, CONFIGS)), params)


def assert_close(a, b, atol=1e-7):
    np.testing.assert_allclose(a, b, atol=atol)


@pytest.mark.parametrize(("name", "chunk_size"), CASES)
def test_log_derivatives(name, chunk_size, x64):
    model, params = toy(name)
    result = ansatz.log_derivatives(model, params, CONFIGS.reshape(3, 5, SITES), chunk_size)
    holomorphic = name in ("holomorphic", "mixed")
    columns = []
    for key, leaf in sorted(params.items()):
        parts = [result[key]]
        if np.iscomplexobj(leaf):
            parts = [result[key], 1j * result[key]] if holomorphic else result[key]
            assert isinstance(result[key], tuple) != holomorphic
        assert all(part.shape == (3, 5, *leaf.shape) for part in parts)
        columns += [part.reshape(15, -1) for part in parts]
    assert_close(np.hstack(columns), jacobian(model, params))


@pytest.mark.parametrize(
    ("name", "either_precision"), both_ways(MODELS), indirect=["either_precision"]
)
def test_any_chunk_size_and_batch_shape_gives_the_unchunked_result(name, either_precision):
    seed = list(MODELS).index(name) + 7 * either_precision
    rng = np.random.default_rng(seed)
    model, params = toy(name, seed)
    shape = tuple(rng.integers(1, 5, rng.integers(4)))
    configs, size = rng.choice([-1, 1], (*shape, SITES)), int(rng.integers(1, 9))
    v = randomised(np.zeros(shape, rng.choice([float, complex])), 1, seed)
    out, pullback = ansatz.vjp(lambda p: model(p, configs), params, conjugate=bool(seed % 2))
    tolerance = 1e-12 if either_precision else 1e-4
    assert_close(ansatz.chunked_apply(model, params, configs, size), out, tolerance)
    chunked = ansatz.chunked_vjp(model, params, configs, v, size, conjugate=bool(seed % 2))
    assert_close(to_reals(chunked), to_reals(pullback(v)[0]), tolerance)

    def loss(p, s, target):
        return abs(model(p, s) - target) ** 2

    ours = ansatz.chunked_value_and_grad(loss, params, configs, v, chunk_size=size)
    plain = jax.value_and_grad(lambda p: loss(p, configs, v).mean())(params)
    assert_close(to_reals(ours), to_reals(plain), tolerance)


@pytest.mark.parametrize(
    ("name", "chunk_size"), [*CASES[:3], further(*CASES[3]), further(*CASES[4]), CASES[5]]
)
def test_the_three_forms_of_the_geometric_tensor(name, chunk_size, x64):
    model, params = toy(name)
    slopes = jacobian(model, params)
    centred = np.sqrt(WEIGHTS)[:, None] * (slopes - WEIGHTS @ slopes)
    metric = (centred.conj().T @ centred).real
    tensor = ansatz.geometric_tensor(model, params, CONFIGS, 3 * WEIGHTS, chunk_size)
    vector = randomised(params, 1, seed=1)

    assert_close(to_reals(tensor @ vector), metric @ to_reals(vector))
    from_dense = tensor.unravel(tensor.dense() @ tensor.ravel(vector))
    assert_close(to_reals(from_dense), metric @ to_reals(vector))
    solution, residual = tensor.solve(vector, 0.1, tolerance=1e-9)
    shifted = metric + 0.1 * np.eye(len(metric))
    assert_close(shifted @ to_reals(solution), to_reals(vector))
    assert residual < 1e-9
    assert tensor.solve(vector, 0.1, max_steps=0)[1] == 1

    if name == "holomorphic":  # Each complex column stands for two real ones.
        expected = centred @ centred.conj().T / 2
    else:
        rows = np.vstack([centred.real, centred.imag]) if np.iscomplexobj(centred) else centred
        expected = rows @ rows.T
    assert_close(tensor.gram(), expected)


def test_holomorphy_is_not_inferred_from_the_values_at_hand(x64):
    """At a = 0 this model meets the Cauchy–Riemann equations, and nowhere else."""

    def model(p, s):
        return s @ p["a"] + s[:, 0] * (abs(p["a"]) ** 2).sum()

    result = ansatz.log_derivatives(model, {"a": np.zeros(SITES, complex)}, CONFIGS)
    assert isinstance(result["a"], tuple)


def test_a_model_with_its_own_backward_rule(x64):
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, v: (2 * x * v,))
    _, params = toy("holomorphic")
    vector = randomised(params, 1)
    ours, plain = (
        ansatz.geometric_tensor(lambda p, s, f=f: f(one_layer(p, s)), params, CONFIGS) @ vector
        for f in (square, jnp.square)
    )
    assert_close(to_reals(ours), to_reals(plain))


def test_a_linen_module_keeps_its_other_collections_out_of_the_derivatives(x64):
    model = Normalised()
    variables = randomised(model.init(jax.random.key(0), CONFIGS), 0.3)
    variables = jax.tree.map(lambda x: abs(x).astype(float), variables)
    result = ansatz.log_derivatives(model, variables, CONFIGS, 4)
    assert jax.tree.leaves(result["batch_stats"]) == []
    expected = jacobian(lambda p, s: model.apply(variables | {"params": p}, s), variables["params"])
    assert_close(np.hstack([x.reshape(15, -1) for x in jax.tree.leaves(result)]), expected)


def test_an_nnx_module_brings_its_own_parameters(x64):
    model = Stateful(rngs=nnx.Rngs(0))
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    expected = jacobian(lambda p, s: nnx.merge(graph, p, rest)(s), params)
    for variables in (None, nnx.state(model)):
        field, *layer = jax.tree.leaves(ansatz.log_derivatives(model, variables, CONFIGS, 4))
        columns = [field] + [unit * leaf for leaf in layer for unit in (1, 1j)]
        assert_close(np.hstack([x.reshape(15, -1) for x in columns]), expected)


def test_an_nnx_module_that_holds_a_key():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model = nnx.Sequential(lambda s: 1.0 * s, dropout, lambda x: x.sum(axis=-1))
    with pytest.raises(ValueError, match="evaluation mode"):
        ansatz.chunked_apply(model, None, CONFIGS)
    model.eval()
    assert_close(ansatz.chunked_apply(model, None, CONFIGS), CONFIGS.sum(axis=-1))


def test_a_model_is_not_stale_after_what_it_reads_has_changed():
    def model(p, s):
        return p * (s * jnp.roll(s, shift, axis=1)) @ weights

    for shift, weights in [(1, np.ones(4)), (2, np.ones(4)), (2, np.arange(4.0))]:  # noqa: B007
        assert_close(ansatz.chunked_apply(model, 1.0, CONFIGS), model(1.0, CONFIGS))


def test_working_memory_is_set_by_the_chunk_and_not_by_the_batch():
    model = nn.Sequential([nn.Dense(256), nn.tanh, nn.Dense(256), lambda x: x.sum(axis=-1) * 1j])
    params = model.init(jax.random.key(0), CONFIGS)

    def scratch_bytes(samples):
        configs = jnp.ones((samples, SITES), jnp.int32)
        gradient = jax.jit(lambda p, s: ansatz.chunked_vjp(model, p, s, s[:, 0] * 1j, 50))
        return gradient.lower(params, configs).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(5000) < 1.2 * scratch_bytes(500)

    def gram_bytes(model, chunk_size):
        configs = jnp.ones((128, SITES), jnp.int32)
        gram = jax.jit(lambda p, s: ansatz.geometric_tensor(model, p, s, None, chunk_size).gram())
        return gram.lower(params, configs).compile().memory_analysis().temp_size_in_bytes

    def unfactored(params, s):
        return model.apply(jax.tree.map(jnp.tanh, params), s)

    whole_jacobian = 2 * 128 * to_reals(params).nbytes
    assert gram_bytes(unfactored, 2) < whole_jacobian / 3 < gram_bytes(unfactored, 128)
    assert gram_bytes(model, 128) < whole_jacobian / 10


@pytest.mark.parametrize(
    ("model", "chunk_size", "message"),
    [
        (lambda p, s: s * p["a"], None, r"shape \(2, 4\) for .* expected an array of shape \(2,\)"),
        (lambda p, s: (s @ p["a"]).sum(), 3, r"shape \(\) for"),
        (lambda p, s: (s @ p["a"], 1), None, "returned tuple"),
        (lambda p, s: s.sum(axis=-1), None, "dtype int32, expected real or complex"),
        (lambda p, s: (s - s.mean(axis=0)) @ p["a"], None, "depends on the rest of the batch"),
        (lambda p, s: s @ p["a"] - (s @ p["a"]).max(), None, "depends on the rest of the batch"),
        (lambda p, s: s @ p["a"] - (s @ p["a"]).min(), None, "depends on the rest of the batch"),
        (one_layer, 0, "chunk_size=0 is not valid: expected a whole number of at least 1"),
        (one_layer, 2.5, "chunk_size=2.5"),
        (Normalised(), None, "expected a 'params' collection"),
    ],
)
def test_bad_models_and_chunk_sizes_are_refused(model, chunk_size, message):
    _, params = toy("real")
    for tool in (ansatz.chunked_apply, ansatz.log_derivatives, ansatz.geometric_tensor):
        with pytest.raises(ValueError, match=message):
            tool(model, params, CONFIGS, chunk_size=chunk_size)


def test_arrays_of_the_wrong_shape_are_refused():
    model, params = toy("real")
    with pytest.raises(ValueError, match=r"shape \(3,\), expected an array of shape \(15,\)"):
        ansatz.chunked_vjp(model, params, CONFIGS, np.ones(3))
    with pytest.raises(ValueError, match="one loss per configuration"):
        ansatz.chunked_value_and_grad(lambda p, s: model(p, s).mean(), params, CONFIGS)
    with pytest.raises(ValueError, match="rest of its chunk"):
        ansatz.chunked_value_and_grad(
            lambda p, s, e: (e - e.mean()) * model(p, s), params, CONFIGS, WEIGHTS
        )
    with pytest.raises(ValueError, match="none negative"):
        ansatz.geometric_tensor(model, params, CONFIGS, WEIGHTS - 0.1)
    with pytest.raises(ValueError, match="take the real part"):
        ansatz.geometric_tensor(model, params, CONFIGS) @ from_reals(1j * to_reals(params), params)
