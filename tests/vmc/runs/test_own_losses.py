"""Losses built on `ansatz.expectation`: their gradients, and training on them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import (
    basis,
    central_differences,
    further,
    randomised,
    sector_matrix,
    thorough,
    to_reals,
)
from toy_models import SITES, toy

import ansatz
import vmc

RING = vmc.lattices.chain(SITES)
TILTED = vmc.Hamiltonian(
    sum(
        vmc.Z(i) @ vmc.Z((i + 1) % 4) - vmc.X(i) + 0.3 * vmc.Y(i) @ vmc.X((i + 2) % 4)
        for i in range(4)
    ),
    SITES,
)
FIELDS = np.array([0.3, -0.2 + 0.4j, 0.1j, 0.5])


def log_target(configs):
    return configs @ FIELDS[np.arange(configs.shape[-1]) % SITES]


def variance(hamiltonian, model, params, configs, weights=None, **options):
    def local(params, configs):
        energies = vmc.local_energies(hamiltonian, model, params, configs)
        return energies, abs(energies) ** 2

    mean, square = ansatz.expectation(local, model, params, configs, weights, **options)
    return square - abs(mean) ** 2


def fidelity(model, params, configs, weights=None, **options):
    def local(params, configs):
        ratios = jnp.exp(log_target(configs) - ansatz.chunked_apply(model, params, configs))
        return ratios, abs(ratios) ** 2

    overlap, norm = ansatz.expectation(local, model, params, configs, weights, **options)
    return abs(overlap) ** 2 / norm


def penalised(hamiltonian, model, *batch, **options):
    return vmc.energy(hamiltonian, model, *batch) + 3 * fidelity(model, *batch, **options)


def exact_losses(hamiltonian, model, params):
    """The same three, from a dense matrix."""
    matrix, configs = sector_matrix(hamiltonian)
    psi = np.exp(ansatz.chunked_apply(model, params, configs))
    psi, target = (x / np.linalg.norm(x) for x in (psi, np.exp(log_target(configs))))
    energy, overlap = np.vdot(psi, matrix @ psi).real, abs(np.vdot(target, psi)) ** 2
    return np.array([np.linalg.norm(matrix @ psi) ** 2 - energy**2, overlap, energy + 3 * overlap])


def assert_exact_gradients(hamiltonian, model, params, chunk_size):
    configs = sector_matrix(hamiltonian)[1]
    weights = np.exp(2 * ansatz.chunked_apply(model, params, configs).real)
    exact = functools.partial(exact_losses, hamiltonian, model)
    losses = [functools.partial(f, hamiltonian) for f in (variance, penalised)]
    cases = zip(
        [losses[0], fidelity, losses[1]],
        exact(params),
        central_differences(exact, params),
        strict=True,
    )
    for loss, value, slopes in cases:
        at = functools.partial(loss, model, chunk_size=chunk_size)
        found, gradient = jax.jit(jax.value_and_grad(at))(params, configs, weights)
        assert found == pytest.approx(value, abs=1e-9)
        np.testing.assert_allclose(to_reals(jax.tree.map(jnp.conj, gradient)), slopes, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "chunk_size"),
    [
        ("not_holomorphic", 5),
        further("real", None),
        further("real_to_complex", 3),
        further("holomorphic", None),
        further("mixed", 1),
    ],
)
def test_gradients_equal_finite_differences_of_exact_sums(name, chunk_size, x64):
    assert_exact_gradients(TILTED, *toy(name), chunk_size)


@thorough
def test_so_they_do_with_fast_updates_a_sector_and_a_sign_rule(x64):
    hamiltonian = vmc.models.j1j2(vmc.lattices.chain(6), J2=0.2, total_sz=0)
    model = vmc.with_sign_rule(hamiltonian, ansatz.RBM(alpha=1, dtype="complex128"), "marshall")
    params = randomised(model.init(jax.random.key(0), basis(6)), 0.2)
    assert_exact_gradients(hamiltonian, model, params, 8)


def test_the_gradient_from_two_samples_is_unbiased(x64):
    """The mean over every pair of samples, each with its probability."""
    (model, params), configs = toy("real"), basis(SITES)

    def local(params, configs):
        return jnp.sin(configs @ params["a"]) + configs[:, 0]

    def exact(params):
        return jax.nn.softmax(2 * model(params, configs)) @ local(params, configs)

    pairs = np.indices((16, 16)).reshape(2, -1).T
    chances = jax.nn.softmax(2 * model(params, configs))[pairs].prod(axis=1)
    gradient = jax.grad(lambda p, s: ansatz.expectation(local, model, p, s))
    each = jax.jit(jax.vmap(gradient, (None, 0)))(params, configs[pairs])
    mean = jax.tree.map(lambda x: jnp.tensordot(chances, x, 1), each)
    np.testing.assert_allclose(to_reals(mean), central_differences(exact, params), atol=1e-7)


def test_a_local_value_that_is_not_local_is_refused():
    (model, params), configs = toy("real"), basis(SITES)

    def centred(params, configs):
        return model(params, configs) * model(params, configs).mean()

    with pytest.raises(ValueError, match="depends on the other configurations"):
        jax.grad(lambda p: ansatz.expectation(centred, model, p, configs))(params)
    with pytest.raises(ValueError, match="Return one value for each"):
        ansatz.expectation(lambda p, s: model(p, s).mean(), model, params, configs)


def test_what_would_not_reach_a_loss_is_refused():
    hamiltonian = vmc.models.ising(RING, h=1.5)
    options = {"objective": functools.partial(variance, hamiltonian), "sampler": vmc.ExactSum()}
    with pytest.raises(vmc.InputError, match="terms has no effect"):
        vmc.Training(hamiltonian, ansatz.RBM(), optimizer=vmc.SR(terms=2), **options)
    with pytest.raises(vmc.InputError, match="couplings would not reach"):
        vmc.Training(hamiltonian, ansatz.RBM(), **options).init(jax.random.key(0), None, {"h": 1})


def trained(hamiltonian, loss, length, **options):
    model = ansatz.RBM(alpha=2, dtype="complex64", bias=True)
    training = vmc.Training(hamiltonian, model, objective=loss, **options)
    start = training.init(jax.random.key(0))
    state, log = jax.lax.scan(lambda state, _: training.step(state), start, length=length)
    return exact_losses(hamiltonian, training.model, state.params), log


def test_training_on_the_variance_ends_in_an_eigenstate():
    hamiltonian = vmc.models.ising(RING, h=1.5)
    losses, log = trained(hamiltonian, functools.partial(variance, hamiltonian), 150)
    assert log.loss[0] > 1
    assert losses[0] < 1e-3


@thorough
def test_training_on_a_fidelity_reaches_the_target():
    losses, _ = trained(vmc.models.ising(RING, h=1.5), lambda *a: -fidelity(*a), 150)
    assert losses[1] > 0.999


@thorough
def test_training_with_a_penalty_ends_in_the_lowest_state_of_their_sum():
    hamiltonian = vmc.models.ising(RING, h=1.5)
    matrix, configs = sector_matrix(hamiltonian)
    target = np.exp(log_target(configs))
    lowest = np.linalg.eigvalsh(
        matrix + 3 * np.outer(target, target.conj()) / np.vdot(target, target)
    )[0]
    losses, _ = trained(hamiltonian, functools.partial(penalised, hamiltonian), 400, steps=400)
    assert losses[2] == pytest.approx(lowest, abs=5e-3)


@thorough
@pytest.mark.parametrize("optimizer", [vmc.MARCH(adapts=["learning_rate"]), vmc.Gradient()])
def test_the_energy_as_a_loss_takes_the_usual_steps(optimizer, x64):
    hamiltonian, (model, params) = vmc.models.ising(RING, h=1.5), toy("real_to_complex")
    ends = []
    for objective in (None, functools.partial(vmc.energy, hamiltonian)):
        options = {"sampler": vmc.ExactSum(), "optimizer": optimizer, "objective": objective}
        training = vmc.Training(hamiltonian, model, **options)
        state = training.init(jax.random.key(0), params)
        for _ in range(4):
            state, info = training.step(state)
        ends.append(to_reals(state.params))
    assert info.loss == pytest.approx(info.energy)
    np.testing.assert_allclose(*ends, atol=1e-6)
