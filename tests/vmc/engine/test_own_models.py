"""Users' models in `ground_state`, in configs, and in a loop of their own."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracles import central_differences, further, rayleigh, sector_matrix, thorough, to_reals
from toy_models import MODELS, SITES, Normalised, Stateful, toy
from typer.testing import CliRunner

import vmc
from vmc import X, Y, Z
from vmc.cli.commands import app

ISING = vmc.models.ising(vmc.lattices.chain(SITES), h=0.7)
HAMILTONIAN = ISING + 0.4 * Y(0) @ Z(2) + X(1) @ Y(3)
MATRIX, CONFIGS = sector_matrix(HAMILTONIAN)
EXACTLY = {"sampler": vmc.ExactSum(), "progress": False}


def exact_gradient(model, params):
    return central_differences(lambda p: rayleigh(MATRIX, model(p, CONFIGS)), params)


def conjugated(tree):
    return jax.tree.map(jnp.conj, tree)


@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_of_the_energy_equals_central_differences(name, x64):
    model, params = toy(name)

    @jax.jit
    def energy(params):
        weights = jnp.exp(2 * model(params, CONFIGS).real)
        return vmc.energy(HAMILTONIAN, model, params, CONFIGS, weights, chunk_size=5)

    value, gradient = jax.value_and_grad(energy)(params)
    assert value == pytest.approx(rayleigh(MATRIX, model(params, CONFIGS)))
    expected = exact_gradient(model, params)
    np.testing.assert_allclose(to_reals(conjugated(gradient)), expected, atol=1e-7)


def test_the_gradient_from_two_independent_samples_is_unbiased(x64):
    model, params = toy("real_to_complex")
    p = np.exp(2 * model(params, CONFIGS).real)
    pairs = np.indices((16, 16)).reshape(2, -1).T
    gradient = jax.grad(lambda params, s: vmc.energy(HAMILTONIAN, model, params, s))
    gradients = jax.jit(jax.vmap(gradient, (None, 0)))(params, CONFIGS[pairs])
    mean = jax.tree.map(lambda g: np.tensordot((p / p.sum())[pairs].prod(axis=1), g, 1), gradients)
    np.testing.assert_allclose(to_reals(mean), exact_gradient(model, params), atol=1e-7)


@thorough
def test_a_loop_of_ones_own_finds_the_ground_state():
    hamiltonian = vmc.models.heisenberg(vmc.lattices.chain(SITES))
    model = vmc.with_sign_rule(hamiltonian, Normalised(width=8))
    sampler, optimizer = vmc.Metropolis(samples=128, chains=64), optax.adam(0.02)
    params = model.init(jax.random.key(0), CONFIGS)
    configs = vmc.sample(jax.random.key(1), hamiltonian, model, params, sampler=sampler)

    def step(carry, key):
        params, state, configs = carry
        configs = vmc.sample(key, hamiltonian, model, params, configs, sampler=sampler)
        gradient = jax.grad(lambda p: vmc.energy(hamiltonian, model, p, configs))(params)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state, configs), None

    start = params, optimizer.init(params), configs
    (trained, _, configs), _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(2), 300))
    matrix, states = sector_matrix(hamiltonian)
    assert rayleigh(matrix, model.apply(trained, states)) < -1.999
    assert vmc.local_energies(hamiltonian, model, trained, configs).shape == (64, 2)
    np.testing.assert_array_equal(*(to_reals(p["batch_stats"]) for p in (trained, params)))


def test_derivatives_that_would_be_wrong_are_refused():
    model, params = toy("real")
    with pytest.raises(TypeError, match="first derivative only"):
        jax.hessian(lambda p: vmc.energy(ISING, model, p, CONFIGS))(params)
    with pytest.raises(TypeError, match=r"Differentiate vmc\.energy"):
        jax.grad(lambda p: vmc.local_energies(ISING, model, p, CONFIGS).mean())(params)


@pytest.mark.parametrize(
    ("configs", "message"),
    [((CONFIGS + 1) // 2, "2 \\* bits - 1"), (CONFIGS, "outside the Hamiltonian's sector")],
)
def test_configurations_of_another_space_are_refused(configs, message):
    with pytest.raises(ValueError, match=message):
        vmc.energy(vmc.models.heisenberg(vmc.lattices.chain(SITES)), *toy("real"), configs)


def test_a_linen_module_trains_and_its_other_collections_stay():
    result = vmc.ground_state(ISING, Normalised(width=8), steps=200, **EXACTLY)
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-3)
    assert result.params["batch_stats"]["BatchNorm_0"]["var"].tolist() == [1] * 8


def test_a_global_mesh_is_no_obstacle():
    """Importing NetKet sets one."""
    with jax.set_mesh(jax.make_mesh((1,), ("theirs",), (jax.sharding.AxisType.Auto,))):
        result = vmc.ground_state(ISING, Normalised(width=8), steps=200, **EXACTLY)
        log_psi = result.log_psi(CONFIGS)
    assert rayleigh(sector_matrix(ISING)[0], log_psi) == pytest.approx(result.energy)


def test_an_nnx_module_trains_and_the_users_own_is_left_alone(x64):
    model = Stateful(8, rngs=nnx.Rngs(0))
    before = to_reals(nnx.state(model))
    result = vmc.ground_state(HAMILTONIAN, model, steps=300, sign_rule="none", **EXACTLY)
    assert result.energy == pytest.approx(result.exact_energy, rel=1e-3)
    np.testing.assert_array_equal(to_reals(nnx.state(model)), before)
    nnx.update(model, result.params)
    assert model.gain[...] == 0.5
    assert rayleigh(MATRIX, model(CONFIGS)) == pytest.approx(result.energy)


@pytest.mark.parametrize("solver", ["samples", further("parameters"), further("cg")])
def test_the_model_never_sees_more_than_a_chunk(solver):
    model, params = toy("real_to_complex")
    seen = []

    def spy(p, s):
        seen.append(len(s))
        return model(p, s)

    sampler = vmc.Metropolis(samples=32, final_samples=32)
    options = {"optimizer": vmc.SPRING(solver=solver), "steps": 1, "progress": False}
    vmc.ground_state(HAMILTONIAN, spy, params=params, sampler=sampler, chunk_size=5, **options)
    assert 1 < max(seen) <= 5


def test_clipping_limits_the_gradient_and_leaves_the_energy(x64):
    model, params = toy("real")
    matrix, _ = sector_matrix(ISING)
    psi = np.exp(model(params, CONFIGS))
    p, energies = psi**2 / (psi @ psi), (matrix @ psi).real / psi
    deviations = energies - p @ energies
    limit = 0.8 * p @ abs(deviations)
    clipped = np.clip(deviations, -limit, limit)
    slopes = central_differences(lambda params: model(params, CONFIGS), params)
    optimizer = vmc.Gradient(optax="sgd", learning_rate=1, clip_energies=0.8)
    result = vmc.ground_state(ISING, model, params=params, optimizer=optimizer, steps=1, **EXACTLY)
    assert result.history[0]["energy"] == pytest.approx(p @ energies)
    expected = 2 * (p * (clipped - p @ clipped)) @ slopes
    np.testing.assert_allclose(to_reals(params) - to_reals(result.params), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("table", "outcome"),
    [
        ("kind = 'toy_models:Normalised'\nwidth = 5", "Normalised with 35 parameters"),
        ("kind = 'toy_models:Stateful'\nwidth = 5", "Stateful with 29 parameters"),
        ("kind = 'toy_models:Normalized'", "mean 'Normalised'"),
        ("kind = 'toy_models:Stateful'\nwidht = 5", "mean 'width'"),
        ("kind = 'beside:Wrong'", "expected an array of shape"),
    ],
)
def test_a_config_names_the_users_class(table, outcome, tmp_path):
    (tmp_path / "beside.py").write_text(
        "import flax.linen as nn\nclass Wrong(nn.Module):\n"
        "    @nn.compact\n    def __call__(self, s): return nn.Dense(1)(s)\n"
    )
    (tmp_path / "c.toml").write_text(
        "lattice = {kind = 'chain', extent = 4}\nhamiltonian = {model = 'ising', h = 1}\n"
        f"sampler = {{kind = 'exact'}}\noptimizer = {{steps = 60}}\n[ansatz]\n{table}"
    )
    run = CliRunner().invoke(app, ["run", str(tmp_path / "c.toml"), "--out", str(tmp_path / "a")])
    assert outcome in run.output
    assert run.exit_code == (0 if "parameters" in outcome else 2)
    if run.exit_code == 0:
        result = json.loads((tmp_path / "a/result.json").read_text())
        assert result["energy"] == pytest.approx(result["exact_energy"], rel=0.05)


@pytest.mark.slow  # It empties the caches that other tests share.
def test_a_model_with_numpy_constants_works_on_both_sides_of_a_run():
    """A run turns x64 on, and the user's own calls around it have it off."""
    order, mixing = np.arange(SITES)[::-1].copy(), np.linspace(0, 1, 16).reshape(4, 4)

    def model(p, s):
        return jnp.log(jnp.cosh(s[:, order] @ (p @ mixing))).sum(axis=-1)

    compiled = jax.jit(model)
    params = jnp.full((SITES, SITES), 0.1)
    before = rayleigh(sector_matrix(ISING)[0], compiled(params, CONFIGS))
    result = vmc.ground_state(ISING, model, params=params, steps=5, **EXACTLY)
    assert result.history[0]["energy"] == pytest.approx(before)
    after = jax.jit(lambda p: model(p, CONFIGS))(result.params)
    assert rayleigh(sector_matrix(ISING)[0], after) == pytest.approx(result.energy)
