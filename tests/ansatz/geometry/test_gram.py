"""The Gram matrix from factored gradients, against that of a written-out Jacobian."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis, central_differences, further, randomised, thorough, to_reals
from toy_models import SITES, layered, layered_params

import ansatz
import ansatz.derivatives.factors
import ansatz.geometry.gram
import ansatz.numerics.kernels.foreign
import vmc
from samplers.support.hardware import hardware, shaped_for

CONFIGS = basis(SITES)[:13]
WEIGHTS = np.random.default_rng(0).dirichlet(np.ones(len(CONFIGS)))


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(ansatz.derivatives.factors, "FEWEST_WEIGHTS", 100)
    monkeypatch.setattr(ansatz.geometry.gram, "NARROWEST_STRIP", 3)
    monkeypatch.setattr(ansatz.geometry.gram, "COLUMNS_AT_ONCE", 60)


def real_part(p, s):
    return layered(p, s).real


@pytest.mark.parametrize(
    ("model", "params", "chunk_size", "scaled"),
    [
        (layered, layered_params(float), None, False),
        (layered, layered_params(complex), 2, False),
        (real_part, layered_params(float), None, True),
        further(layered, layered_params(float), 1, True),
        further(layered, layered_params(complex, last=float), None, True),
        further(real_part, layered_params(complex), 2, False),
    ],
)
def test_against_central_differences(model, params, chunk_size, scaled, small_is_large, x64):
    tensor = ansatz.geometric_tensor(model, params, CONFIGS, WEIGHTS, chunk_size)
    factored = dict(zip(sorted(params), tensor._gradient.layers, strict=True))
    assert [name for name, layer in factored.items() if layer] == ["narrowing", "pooled", "tokens"]

    jacobian = central_differences(jax.jit(lambda p: model(p, CONFIGS)), params)
    if scaled:
        scale = jax.tree.map(abs, randomised(params, 1.0, seed=1))
        tensor = dataclasses.replace(tensor, scale=scale)
        both_parts = jax.tree.map(
            lambda d, p: d + 1j * d if np.iscomplexobj(p) else d, scale, params
        )
        jacobian = jacobian * to_reals(both_parts)
    rows = np.sqrt(WEIGHTS)[:, None] * (jacobian - WEIGHTS @ jacobian)
    gram = jax.jit(type(tensor).gram)(tensor)
    if len(gram) > len(rows):
        rows = np.vstack([rows.real, rows.imag])
    # A holomorphic model's real and imaginary columns hold the same, but for a factor of i.
    expected = rows @ rows.conj().T / (2 if np.iscomplexobj(gram) else 1)
    np.testing.assert_allclose(gram, expected, atol=1e-8 * abs(expected).max())


@pytest.mark.parametrize(("model", "scaled", "cores"), [(layered, True, 1), (real_part, False, 3)])
def test_the_kernel_gives_the_plain_products(
    model, scaled, cores, small_is_large, monkeypatch, x64
):
    monkeypatch.setattr(ansatz.geometry.gram, "KERNEL_WORK", 0)
    monkeypatch.setattr(ansatz.numerics.kernels.foreign, "_WORK_PER_THREAD", 1)
    params, configs = layered_params(float), basis(SITES)[:45]
    tensor = ansatz.geometric_tensor(model, params, configs)
    if scaled:
        tensor = dataclasses.replace(tensor, scale=jax.tree.map(abs, randomised(params, 1.0)))
    grams = []
    for count in (cores, 0):
        with shaped_for(dataclasses.replace(hardware(), cores=count)):
            traced = jax.jit(type(tensor).gram).trace(tensor)
            assert ("ffi_call" in str(traced.jaxpr)) == bool(count)
            grams.append(traced.lower().compile()(tensor))
    np.testing.assert_allclose(*grams, atol=1e-12 * abs(grams[1]).max())


@pytest.mark.parametrize("model", [layered, real_part])
def test_products_through_held_factors_are_those_through_the_network(model, small_is_large, x64):
    params = layered_params(float)
    plain = ansatz.geometric_tensor(model, params, CONFIGS, WEIGHTS)
    plain = dataclasses.replace(plain, scale=jax.tree.map(abs, randomised(params, 1.0)))
    held, tangent = plain.ready_for("samples"), randomised(params, 1.0, seed=2)
    assert held.factors is not None
    products = jax.jit(lambda S: (S.jvp(tangent), S @ tangent, S.gram()))
    jax.tree.map(
        lambda *x: np.testing.assert_allclose(*x, atol=1e-10), products(held), products(plain)
    )


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, s):
        x = nn.gelu(nn.Dense(48)(s.reshape(len(s), -1, 4).astype(jnp.float32)))
        x = nn.gelu(nn.Dense(48)(nn.LayerNorm()(x))).reshape(len(s), -1)
        return nn.Dense(2)(nn.gelu(nn.Dense(24)(x))) @ jnp.array([1, 1j], jnp.complex64)


@thorough
def test_float32_gives_the_float64_step_on_trained_parameters(monkeypatch, x64):
    monkeypatch.setattr(ansatz.geometry.gram, "KERNEL_WORK", 0)
    hamiltonian = vmc.models.j1j2(vmc.lattices.chain(12), J2=0.4)
    sampler = vmc.Metropolis(samples=256, final_samples=256)
    result = vmc.ground_state(hamiltonian, Mixer(), sampler=sampler, steps=60, progress=False)
    assert result.energy == pytest.approx(result.exact_energy, rel=0.03)

    key = jax.random.key(0)
    configs = vmc.sample(key, hamiltonian, result.model, result.params, sampler=sampler)
    configs, weights = configs.reshape(-1, 12), np.full(256, 1 / 256)
    tensor = ansatz.geometric_tensor(result.model, result.params, configs, weights)
    assert sum(map(bool, tensor._gradient.layers)) == 2
    doubles = jax.tree.map(lambda leaf: leaf.astype(float), result.params)
    leaves = jax.tree.leaves(ansatz.log_derivatives(result.model, doubles, configs))
    jacobian = np.hstack([leaf.reshape(256, -1) for leaf in leaves])
    centred = (jacobian - jacobian.mean(axis=0)) / 16
    rows = np.vstack([centred.real, centred.imag])
    energies = np.asarray(vmc.local_energies(hamiltonian, result.model, doubles, configs))
    residuals = energies - energies.mean()
    target = np.concatenate([residuals.real, residuals.imag])
    fast, plain = (
        rows.T @ np.linalg.solve(gram + 1e-4 * np.eye(512), target)
        for gram in (jax.jit(type(tensor).gram)(tensor), rows @ rows.T)
    )
    assert np.linalg.norm(fast - plain) < 3e-3 * np.linalg.norm(plain)
