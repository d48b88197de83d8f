"""The kernel that runs any network, against JAX itself and against NumPy."""

import dataclasses
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import ROOT, randomised, thorough

import ansatz
import vmc
from ansatz.numerics.any_network import call, translation
from ansatz.numerics.any_network import rows as any_network
from samplers.support.hardware import hardware, shaped_for
from vmc.examples.user_cnn import UserCNN
from vmc.examples.user_vit import UserViT

SPINS = np.random.default_rng(0).choice([-1, 1], (37, 16)).astype(np.int32)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(any_network, "LEAST_WORK", 0)
    monkeypatch.setattr(call, "OPERATIONS_AT_ONCE", 1e-6)


def with_cores(count):
    return shaped_for(dataclasses.replace(hardware(), cores=count))


def by_kernel(of_row, shared, rows):
    return any_network.by_kernel(lambda row: of_row(shared, row), rows)


def both_ways(of_row, shared, rows):
    found = jax.jit(lambda *x: by_kernel(of_row, *x))(shared, rows)
    assert found is not None
    return found, jax.jit(jax.vmap(of_row, (None, 0)))(shared, rows)


@pytest.fixture
def nothing_is_left_to_jax(monkeypatch):
    """But for joining real and imaginary parts, and for integers that come first."""
    translate, left = call.Translation, []

    def watched(*arguments):
        parts = translate(*arguments)
        left.extend(equation.primitive.name for equation in parts.after)
        return parts

    monkeypatch.setattr(call, "Translation", watched)
    yield
    assert [name for name in left if name != "complex"][:9] == []


FUNCTIONS = {
    jnp.exp: np.exp,
    jnp.expm1: np.expm1,
    jnp.log: np.log,
    jnp.log1p: np.log1p,
    jnp.tanh: np.tanh,
    jnp.cosh: np.cosh,
    jnp.sqrt: np.sqrt,
    jnp.sign: np.sign,
    lambda x: jnp.where(~(x > 1), 3.0, x**-2): lambda x: np.where(x > 1, x**-2, 3),
    lambda x: jnp.sinh(x / 2): lambda x: np.sinh(x / 2),
    lambda x: jnp.arctan2(x, 1 - x): lambda x: np.arctan2(x, 1 - x),
    lambda x: x * (1 - 2 * jnp.signbit(x)): abs,
    jax.lax.rsqrt: lambda x: 1 / np.sqrt(x),
    jax.nn.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    jax.nn.softplus: lambda x: np.logaddexp(x, 0),
    jax.nn.relu: lambda x: np.maximum(x, 0),
    jax.nn.elu: lambda x: np.where(x > 0, x, np.expm1(x)),
    lambda x: jnp.minimum(2, -(x**5)): lambda x: np.minimum(2, -(x**5)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_good_to_a_few_roundings_and_keep_infinities(
    dtype, nothing_is_left_to_jax, x64
):
    limits = np.finfo(dtype)
    sizes = np.r_[np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 1.2 * np.log(limits.max), 4000)]
    x = np.r_[sizes, -sizes, 1 + np.linspace(-0.5, 0.5, 999), -1, np.inf, -np.inf, np.nan]
    x = x.astype(dtype)
    found, _ = both_ways(lambda _, x: [function(x) for function in FUNCTIONS], (), x)
    with np.errstate(all="ignore"):
        expected = [
            function(x.astype(np.longdouble)).astype(dtype) for function in FUNCTIONS.values()
        ]
    for values, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(values, exact, rtol=5 * limits.eps, atol=2 * limits.tiny)


@pytest.mark.parametrize("seed", range(8))
def test_any_convolution(seed, x64):
    rng = np.random.default_rng(seed)
    space, groups = "xyz"[: rng.integers(1, 4)], int(rng.integers(1, 3))

    def numbers(low, high):
        return [int(n) for n in rng.integers(low, high, len(space))]

    def array(axes, *sizes):
        order = "".join(rng.permutation(list(axes)))
        return order, rng.normal(size=[sizes[axes.index(axis)] for axis in order])

    image_axes, image = array("NC" + space, 2, 3 * groups, *numbers(7, 9))
    filter_axes, filters = array("OI" + space, 5 * groups, 3, *numbers(1, 4))
    layout = image_axes, filter_axes, "".join(rng.permutation(list("NC" + space)))
    padding = list(zip(numbers(-1, 3), numbers(-1, 3), strict=True))
    options = numbers(1, 3), padding, numbers(1, 3), numbers(1, 3), layout, groups

    def of_row(filters, image):
        own = filters * image.sum() if seed % 2 else filters
        return jax.lax.conv_general_dilated(image, own, *options)

    found, expected = both_ways(of_row, filters, rng.normal(size=(17, *image.shape)))
    np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize(
    "subscripts", ["ab,bc->ac", "abc,dcb->da", "abc,adc->dba", "a,b->ab", "ab,ab"]
)
def test_any_product_with_the_weights_on_either_side_or_on_neither(subscripts, x64):
    rng, sizes = np.random.default_rng(1), {"a": 4, "b": 29, "c": 5, "d": 10}
    shapes = [[sizes[axis] for axis in axes] for axes in subscripts.split("-")[0].split(",")]
    weights = [rng.normal(size=shape) for shape in shapes]

    def of_row(weights, x):
        own = [jnp.tanh(each * x) for each in weights]
        pairs = (own[0], weights[1]), (weights[0], own[1]), own
        return [jnp.einsum(subscripts, *pair) for pair in pairs]

    for found, expected in zip(*both_ways(of_row, weights, rng.normal(size=20)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, s):
        x = nn.Embed(2, 8)((s + 1) // 2)[:, np.random.default_rng(0).permutation(16)]
        x += nn.MultiHeadDotProductAttention(2)(
            nn.LayerNorm()(x), mask=np.tri(16, dtype=bool)[None, None]
        )
        x = jnp.roll(x, 1, axis=1)[:, ::-2] * jnp.stack(jnp.split(x, 2, axis=1)).max(axis=0)
        return nn.Dense(2)(nn.silu(x).mean(axis=1)) @ jnp.array([1, 1j], jnp.complex64)


class Skipping(nnx.Module):
    """Its integers are read both before the kernel and after it."""

    def __init__(self):
        self.layer = nnx.Linear(16, 30, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=nnx.Rngs(1))

    def __call__(self, s):
        hidden = self.dropout(nnx.leaky_relu(self.layer(s)))
        return jax.lax.erf(hidden).sum(axis=-1) * (s[:, 0] > 0)


@pytest.mark.parametrize(
    "model", [UserCNN(4), UserViT(4, width=16, depth=1), Attention(), Skipping()]
)
def test_networks_and_their_gradients(model, either_precision):
    is_linen = isinstance(model, nn.Module)
    params = randomised(jax.jit(model.init)(jax.random.key(0), SPINS), 0.3) if is_linen else None

    def logs(params):
        return ansatz.chunked_apply(model, params, SPINS)

    assert "ffi_call" in str(jax.make_jaxpr(logs)(params))
    found = logs(params)
    with with_cores(0):
        np.testing.assert_allclose(found, logs(params), rtol=2e-5, atol=2e-5)
    if is_linen and not either_precision:
        gradient = jax.jit(jax.grad(lambda p: logs(p).real.sum()))(params)
        expected = jax.jit(jax.grad(lambda p: model.apply(p, SPINS).real.sum()))(params)
        jax.tree.map(lambda *x: np.testing.assert_allclose(*x, 1e-4, 1e-3), gradient, expected)


def layer(weights, s):
    return jnp.tanh(s.astype(weights.dtype) @ weights)


WEIGHTS = np.random.default_rng(2).normal(size=(16, 40)).astype(np.float32)


def test_the_threads_and_the_batch_change_no_bit():
    found = []
    for cores, rows in [(1, SPINS), (3, SPINS), (2, SPINS[5:])]:
        with with_cores(cores):
            found.append(both_ways(layer, WEIGHTS, rows)[0][-32:])
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


def test_several_sets_of_weights_side_by_side():
    def logs(weights):
        return by_kernel(layer, weights, SPINS)

    several = np.stack([WEIGHTS, -2 * WEIGHTS])
    np.testing.assert_allclose(jax.vmap(logs)(several), np.tanh(SPINS @ several), atol=1e-5)


@pytest.mark.parametrize(
    "after",
    [
        lambda x: jnp.take(x, np.array([3, 99]), fill_value=7.0),
        lambda x: x[jnp.argmax(x[:3])],
        lambda x: x.astype(bool) * x.astype(jnp.float16),
        lambda x: jnp.cumsum(x) ** -2,
        lambda x: (x[:0].sum(), x, jnp.ones(2)),
    ],
)
def test_jax_finishes_what_the_kernel_cannot(after):
    found, expected = both_ways(lambda w, s: after(2 + layer(w / 9, s)), WEIGHTS, SPINS)
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, rtol=2e-3), found, expected)


def test_huge_networks_and_those_in_a_loop_stay_with_jax(monkeypatch):
    def recurrent(weights, s):
        return (
            2 * jax.lax.scan(lambda h, _: (layer(weights[:, :16], h), None), s * 1.0, length=3)[0]
        )

    assert by_kernel(recurrent, WEIGHTS, SPINS) is None
    monkeypatch.setattr(translation, "MOST_LABELS", 50)
    assert by_kernel(layer, WEIGHTS, SPINS) is None


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype, nothing_is_left_to_jax, x64):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    z = (rng.normal(size=(4000, 2)) @ [1, 1j] * np.geomspace(1e-6, 15, 4000)).astype(dtype)

    def functions(xp, z):
        simple = [
            xp.exp(z),
            xp.cosh(z),
            xp.sinh(z),
            xp.tanh(z),
            xp.conj(z) ** 3,
            (z - 20j) ** -2,
            z.imag / (z + 9),
        ]
        return [*simple, xp.log(1e30 * z), abs(1e30 * z), 1e30 / (1e30 * z), xp.log1p(z)]

    found, _ = both_ways(lambda _, z: functions(jnp, z), (), z)
    for values, exact in zip(found, functions(np, z.astype(np.clongdouble)), strict=True):
        assert (abs(np.asarray(values) - exact) < 20 * eps * (abs(exact) + 0.1)).all()


def test_negative_numbers_keep_their_side_of_the_branch_cut(x64):
    def of_row(weights, s):
        x = s @ weights
        z = x + 0j
        return jnp.log(jnp.stack([jnp.cosh(1j * x), z[0] * z, z / z[0], -z, z**3, jnp.sinh(z)]))

    np.testing.assert_allclose(*both_ways(of_row, WEIGHTS.astype(float), SPINS), atol=1e-9)


@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS + 0.1j * WEIGHTS[::-1]])
def test_integers_times_weights(weights, nothing_is_left_to_jax, either_precision):
    found, expected = both_ways(lambda w, s: jnp.exp(s @ w / 9), weights, SPINS.astype(np.int8))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("mode", [None, "clip", "drop"])
def test_a_scatter_out_of_range_is_that_of_jax(mode):
    def of_row(weights, s):
        x = layer(weights, s)
        return x[:5].at[np.arange(40) % 7].add(x, mode=mode or "promise_in_bounds")

    np.testing.assert_allclose(*both_ways(of_row, WEIGHTS, SPINS), atol=1e-5)


def test_a_grouped_convolution_has_its_gradients_under_a_global_mesh():
    model = nn.Sequential(
        [
            lambda s: s.reshape(-1, 4, 4).astype(jnp.float32),
            nn.Conv(4, (3,), feature_group_count=4),
            lambda x: (1 + 1j) * jnp.tanh(x).sum(axis=(1, 2)),
        ]
    )
    params = model.init(jax.random.key(0), SPINS)
    expected = ansatz.log_derivatives(model, params, SPINS[:8])
    with jax.set_mesh(jax.make_mesh((1,), ("S",), axis_types=(jax.sharding.AxisType.Auto,))):
        found = ansatz.log_derivatives(model, jax.jit(lambda p: p)(params), SPINS[:8])
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), found, expected)


@thorough
def test_a_kernel_for_any_processor_has_the_tiles_of_any_processor(tmp_path):
    """It may be loaded on a node that lacks the registers of the one that compiled it."""
    script = "import pytest, numpy; from ansatz.numerics.kernels.vectors import tile_columns; "
    script += "assert tile_columns(numpy.dtype('float32')) == 2; "
    script += f"exit(pytest.main([{__file__!r}, '-k', 'any_product or threads']))"
    settings = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=settings, cwd=ROOT, check=True)


def test_a_zero_of_a_complex_amplitude_stays_one():
    found, _ = both_ways(
        lambda _, z: [jnp.log(z), jnp.exp(jnp.log(z))], (), np.zeros(16, np.complex64)
    )
    np.testing.assert_array_equal(found, [np.full(16, -np.inf), np.zeros(16)])


class ComplexCNN(nn.Module):
    """With log cosh in the form that cannot overflow, and weights that a table shares."""

    @nn.compact
    def __call__(self, s):
        x = nn.Conv(3, (2, 2), padding="CIRCULAR", param_dtype=jnp.complex64)(
            s.reshape(-1, 4, 4, 1)
        )
        x = x * (1 - 2 * jnp.signbit(x.real))
        x = (x + jnp.log1p(jnp.exp(-2 * x))).reshape(len(s), -1)
        shared = self.param("shared", nn.initializers.ones, (7,), jnp.complex64)
        return jnp.tanh(x @ shared[np.arange(48) ** 2 % 7] / 9)


@pytest.mark.parametrize("model", [UserCNN(4), ComplexCNN(), UserViT(4, width=16, depth=1)])
def test_the_gradient_of_each_row(model, nothing_is_left_to_jax, either_precision):
    params = randomised(jax.jit(model.init)(jax.random.key(0), SPINS), 0.2)
    assert "ffi_call" in str(
        jax.make_jaxpr(lambda p: ansatz.log_derivatives(model, p, SPINS))(params)
    )
    found = ansatz.log_derivatives(model, params, SPINS)
    with with_cores(0):
        expected = ansatz.log_derivatives(model, params, SPINS)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * abs(b).max()), found, expected
    )


def test_an_operation_that_breaks_the_translation_only_costs_time(monkeypatch):
    monkeypatch.delattr(translation.layouts, "as_matrices")
    with pytest.warns(RuntimeWarning, match="cannot take this network"):
        assert by_kernel(layer, WEIGHTS, SPINS) is None


def test_a_number_that_the_model_closes_over_has_its_gradient():
    def total(scale):
        return ansatz.chunked_apply(lambda w, s: layer(scale * w, s).sum(-1), WEIGHTS, SPINS).sum()

    theta = SPINS @ WEIGHTS
    assert jax.grad(total)(1.0) == pytest.approx((theta / np.cosh(theta) ** 2).sum(), rel=1e-3)


@thorough
@pytest.mark.parametrize(
    "model", [UserCNN(4), UserViT(4, width=16, depth=1), {"kind": "group_cnn", "width": 2}]
)
def test_local_energies_of_a_trained_state(model, x64):
    hamiltonian = vmc.models.heisenberg(vmc.lattices.square(4), total_sz=0)
    sampler = vmc.Metropolis(samples=128, final_samples=128)
    result = vmc.ground_state(hamiltonian, model, sampler=sampler, steps=60, progress=False)
    assert result.energy - 3 * result.error < 0.97 * result.exact_energy
    state = hamiltonian, result.model, result.params
    configs = vmc.sample(jax.random.key(0), *state, sampler=sampler)
    assert "ffi_call" in str(jax.make_jaxpr(lambda s: vmc.local_energies(*state, s))(configs))
    found = vmc.local_energies(*state, configs)
    with with_cores(0):
        np.testing.assert_allclose(found, vmc.local_energies(*state, configs), atol=5e-4)
