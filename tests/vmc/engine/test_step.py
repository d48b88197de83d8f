"""The compiled step against finite differences and dense least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from commands import planned
from oracles import (
    ROOT,
    central_differences,
    from_reals,
    further,
    rayleigh,
    sector_matrix,
    thorough,
    to_reals,
)
from toy_models import SITES, one_layer, toy

import ansatz
import vmc
from vmc import X, Y, Z
from vmc.engine.step import advance, block_of_steps
from vmc.optimizers.settings import OPTAX_NAMES
from vmc.support.devices import full_precision
from vmc.training.driver import TrainingDriver

EVEN_PART = vmc.models.ising(vmc.lattices.chain(SITES), h=0.7) + 0.4 * Y(0) @ Z(2)
HAMILTONIAN = EVEN_PART + X(1) @ Y(3)
MATRIX, CONFIGS = sector_matrix(HAMILTONIAN)
PLAIN = {"learning_rate": 0.01, "schedule": "constant", "max_step_norm": np.inf, "diag_shift": 0.01}


def trained(model, params, optimizer, steps=1, hamiltonian=HAMILTONIAN, **options):
    options = {"sampler": vmc.ExactSum(), "sign_rule": "none", "progress": False} | options
    return vmc.ground_state(
        hamiltonian, model, params=params, optimizer=optimizer, steps=steps, **options
    )


def linear_system(model, params):
    """A and b with real and imaginary parts stacked, so that ∇E = Aᵀb and S = AᵀA."""
    apply = jax.jit(lambda p: model(p, CONFIGS))
    psi = np.exp(apply(params))
    p = abs(psi) ** 2 / np.sum(abs(psi) ** 2)
    jacobian, energies = central_differences(apply, params), MATRIX @ psi / psi
    a = np.sqrt(p)[:, None] * (jacobian - p @ jacobian)
    b = 2 * np.sqrt(p) * (energies - p @ energies)
    return np.vstack([a.real, a.imag]), np.concatenate([b.real, b.imag])


@pytest.mark.parametrize("name", ["real", "holomorphic", "mixed"])
def test_the_gradient_equals_central_differences_of_the_exact_energy(name, x64):
    model, params = toy(name)
    result = trained(model, params, optax.sgd(1.0), chunk_size=7)
    expected = central_differences(lambda p: rayleigh(MATRIX, model(p, CONFIGS)), params)
    np.testing.assert_allclose(to_reals(params) - to_reals(result.params), expected, atol=1e-7)
    assert result.energy == pytest.approx(rayleigh(MATRIX, result.log_psi(CONFIGS)))
    assert result.error == 0


@pytest.mark.parametrize(
    ("name", "solver"),
    [(name, "samples") for name in ("real", "real_to_complex", "holomorphic")]
    + [further(name, "samples") for name in ("not_holomorphic", "complex_to_real", "mixed")]
    + [("mixed", "parameters"), ("holomorphic", "cg")]
    + [further("mixed", "cg"), further("holomorphic", "parameters")],
)
def test_the_natural_gradient_equals_dense_least_squares(name, solver, x64):
    model, params = toy(name)
    result = trained(model, params, vmc.SR(solver=solver, **PLAIN), chunk_size=7)
    a, b = linear_system(model, params)
    expected = np.linalg.solve(a.T @ a + 0.01 * np.eye(a.shape[1]), a.T @ b)
    step = (to_reals(params) - to_reals(result.params)) / 0.01
    assert np.linalg.norm(step - expected) < (2e-3 if solver == "cg" else 1e-7) * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        ("spring", "samples"),
        ("march", "samples"),
        further("march", "parameters"),
        further("march", "cg"),
    ],
)
def test_momentum_follows_its_recursion(kind, solver, x64):
    model, params = toy("real_to_complex")
    settings = {"spring": vmc.SPRING, "march": vmc.MARCH}[kind](
        solver=solver, momentum=0.8, **PLAIN
    )
    x = start = to_reals(params)
    direction, moment = np.zeros((2, len(x)))
    for _ in range(3):
        a, b = linear_system(model, from_reals(x, params))
        metric = np.ones(len(x))
        if kind == "march" and moment.any():
            metric = np.sqrt(np.maximum(moment / moment.mean(), 1e-4))
        new = np.linalg.solve(
            a.T @ a + 0.01 * np.diag(metric), a.T @ b + 0.008 * metric * direction
        )
        moment, direction = 0.995 * moment + (new - direction) ** 2, new
        x = x - 0.01 * direction
    mismatch = to_reals(trained(model, params, settings, steps=3).params) - x
    assert np.linalg.norm(mismatch) < (2e-3 if solver == "cg" else 1e-6) * np.linalg.norm(x - start)


@pytest.mark.parametrize("bias", [True, further(False)])
def test_the_factorised_gram_matrix_gives_the_generic_step(bias, x64):
    rbm = ansatz.RBM(dtype="complex128", bias=bias, init_scale=0.6)
    params = rbm.init(jax.random.key(0), CONFIGS)
    # A model would gain biases under an H that tells up from down.
    hamiltonian = HAMILTONIAN if bias else EVEN_PART
    optimizer = vmc.SR(solver="samples", **PLAIN)
    fast, plain = (trained(m, params, optimizer, 1, hamiltonian) for m in (rbm, rbm.apply))
    np.testing.assert_allclose(to_reals(fast.params), to_reals(plain.params), atol=1e-10)


@thorough
def test_a_complex_model_and_its_real_twin_take_the_same_steps(x64):
    def twin(p, s):
        return one_layer({name: parts[0] + 1j * parts[1] for name, parts in p.items()}, s)

    _, params = toy("holomorphic")
    pairs = {name: np.stack([z.real, z.imag]) for name, z in params.items()}
    optimizer = vmc.SPRING(optax="adam", learning_rate=0.01)
    first, second = trained(one_layer, params, optimizer, 3), trained(twin, pairs, optimizer, 3)
    np.testing.assert_allclose(to_reals(first.params), to_reals(second.params), atol=1e-7)


def test_the_step_norm_is_limited(x64):
    model, params = toy("mixed")
    result = trained(model, params, vmc.Gradient(optax="sgd", learning_rate=50, max_step_norm=0.02))
    assert np.linalg.norm(to_reals(result.params) - to_reals(params)) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("shape", "rates"),
    [
        ("cosine", [1, 2, 3, 2.25, 1.5]),
        ("linear", [1, 2, 3, 2.25, 1.5]),
        ("constant", [1, 2, 3, 3, 3]),
    ],
)
def test_schedules(shape, rates):
    settings = vmc.Gradient(
        learning_rate=3, schedule=shape, warmup_steps=2, final_rate_fraction=0.5
    )
    schedule = settings.rule(10).schedule
    np.testing.assert_allclose([schedule(step) for step in (0, 1, 2, 6, 99)], rates, rtol=1e-6)
    assert schedule(4) == pytest.approx(
        {"cosine": 2.7803, "linear": 2.625, "constant": 3}[shape], 1e-4
    )


@thorough
def test_a_state_with_nodes_has_a_finite_energy_and_gradient(x64):
    def with_nodes(p, s):
        return jnp.log((s.sum(axis=-1) * (1 + (s @ p) ** 2)).astype(complex))

    for sampler in (vmc.ExactSum(), vmc.Metropolis(samples=64, final_samples=4096)):
        result = trained(with_nodes, np.array([0.1, 0.2, 0.3, 0.5]), vmc.SR(), 3, sampler=sampler)
        assert not any(row["skipped"] for row in result.history)
    exact = trained(with_nodes, result.params, vmc.SR(), 0)
    assert exact.energy == pytest.approx(rayleigh(MATRIX, with_nodes(result.params, CONFIGS)))


@thorough
def test_duplicate_samples_in_float32_with_a_tiny_shift_give_finite_steps():
    optimizer, sampler = vmc.SR(diag_shift=1e-14, solver="samples"), vmc.Metropolis(samples=128)
    result = trained(ansatz.RBM(0.5, "complex64"), None, optimizer, 60, sampler=sampler)
    assert not any(row["skipped"] for row in result.history)
    assert any("diag_shift" in warning for warning in result.warnings)
    assert result.energy < 0.95 * result.exact_energy


def test_a_step_that_is_not_finite_never_reaches_the_parameters(x64):
    def kinked(p, s):  # Finite, with a gradient that is not.
        return jnp.sqrt(abs(p[0] - 1)) * s[:, 0] + p[1] * s[:, 1]

    result = trained(kinked, np.array([1.0, 0.2]), vmc.SPRING(), 3)
    assert result.params.tolist() == [1.0, 0.2]
    assert "3 of 3 steps were not finite" in " ".join(result.warnings)
    with pytest.raises(vmc.RunError, match="not finite"):
        trained(kinked, np.array([1.0, 0.2]), vmc.SPRING(), 30)


def small_run(h, rate, steps):
    config = {
        "lattice": {"kind": "chain", "extent": [5]},
        "hamiltonian": {"model": "ising", "h": h},
        "sampler": {"samples": 16},
        "optimizer": {"learning_rate": rate, "steps": steps, "diag_shift": rate / 10},
    }
    return TrainingDriver(planned(config, ROOT)[0]).init()


def test_new_couplings_and_schedules_compile_nothing_and_blocks_change_nothing(caplog):
    with full_precision():
        first, second = small_run(1.0, 0.01, 10), small_run(0.5, 0.03, 20)
        states = first.state, second.state
        first, second = first.stage, second.stage
        with jax.log_compiles():
            _, before = advance(first.step_plan, states[0], 1)
            assert "block_of_steps" in caplog.text
            caplog.clear()
            whole, records = advance(second.step_plan, states[1], 5)
            parts, _ = advance(second.step_plan, advance(second.step_plan, states[1], 2)[0], 3)
            assert not caplog.text
        assert before[0, 0] != records[0, 0]
        np.testing.assert_array_equal(to_reals(whole.psi.params), to_reals(parts.psi.params))
        assert "callback" not in block_of_steps.lower(second.step_plan, whole, 0, 0, 1, 0).as_text()


@pytest.mark.parametrize("name", OPTAX_NAMES)
def test_every_named_optimiser_goes_downhill_in_a_later_stage(name):
    rule = vmc.Gradient(optax=name, learning_rate=0.01).rule(steps=100, start=50)
    params = {"weights": jnp.full((3, 2), 1 + 1j, jnp.complex64)}
    slope = {"weights": jnp.full((3, 2), 1 + 2j, jnp.complex64)}

    @jax.jit
    def travelled():
        def turn(state, step):
            return rule.transformed(slope, state, params, step)[::-1]

        return jax.lax.scan(turn, rule.init(params).optax, 50 + jnp.arange(10))[1]["weights"].sum(0)

    assert travelled().real.mean() < -1e-4 and travelled().imag.mean() < -1e-4


def test_complex_parameters_are_partitioned_by_name_and_steps_accumulate(x64):
    model, params = toy("holomorphic")
    frozen, *others = params

    def labels(tree):
        return jax.tree.map_with_path(lambda path, _: path[-1].key == frozen, tree)

    parts = optax.partition({True: optax.set_to_zero(), False: optax.sgd(0.01)}, labels)
    found = trained(model, params, optax.MultiSteps(parts, 2), steps=3).params
    expected = trained(model, params, optax.sgd(0.01)).params
    np.testing.assert_array_equal(found[frozen], params[frozen])
    for name in others:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-12)
        assert abs(found[name] - params[name]).max() > 1e-4


def test_an_optimiser_that_needs_a_line_search_is_not_offered():
    with pytest.raises(vmc.InputError, match="lbfgs"):
        vmc.Gradient(optax="lbfgs")
