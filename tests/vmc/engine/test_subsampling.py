"""Subsampled terms and minibatches, averaged over every draw, against the full step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import central_differences, rayleigh, sector_matrix, thorough, to_reals
from toy_models import SITES, toy

import ansatz
import vmc
from ansatz.core.wavefunction import bind
from ansatz.derivatives.batched import pull_back
from ansatz.derivatives.surrogate import energy_residuals
from samplers.programs import plates, subsets
from vmc import X, Y, Z
from vmc.engine import step
from vmc.engine.prepared_stage import prepare_stage
from vmc.operators.protocol import local_estimator

RING = vmc.lattices.chain(SITES)
HAMILTONIAN = vmc.models.ising(RING, h=0.2) + 2 * Y(0) @ Z(2) + 0.4 * X(1) @ Y(3)
EXACTLY = {"sampler": vmc.ExactSum(), "sign_rule": "none", "progress": False}


@pytest.fixture
def every_start(monkeypatch):
    """Shrink the plates' lottery, and let a key be its start, so that every draw can be listed."""
    monkeypatch.setattr(subsets, "TICKETS", 2**9)
    monkeypatch.setattr(plates, "lottery", subsets.lottery.__wrapped__)
    monkeypatch.setattr(jax.random, "randint", lambda start, *_: start)
    return lambda weights, count: np.arange(plates.lottery(weights / weights.max(), count).ends[-1])


@pytest.mark.parametrize(
    ("hamiltonian", "angles"),
    [
        (HAMILTONIAN, [0, 0.3, 1, 2]),
        (vmc.models.long_range_heisenberg(RING, alpha=2), [0, np.pi] * 2),
    ],
)
def test_the_subsampled_energy_and_gradient_are_unbiased(hamiltonian, angles, x64, every_start):
    model, params = toy("real_to_complex")
    model = ansatz.SignRule(model, angles)
    matrix, configs = sector_matrix(hamiltonian)
    psi, amplitudes = bind(model, params, configs, None), np.exp(model.apply(params, configs))
    weights = abs(amplitudes) ** 2 / (abs(amplitudes) ** 2).sum()
    rough = local_estimator(hamiltonian, terms=3)

    def one_draw(start):
        energies = rough(psi, jnp.asarray(configs), jnp.full(len(configs), start))
        residuals = energy_residuals(energies, weights, True, jnp.inf)
        return energies, pull_back(psi, configs, (weights * residuals).conj(), True, True)

    energies, gradients = jax.jit(jax.vmap(one_draw))(
        every_start(rough.elements.move_terms.strengths, 3)
    )
    assert energies.std(axis=0).max() > 0.1
    np.testing.assert_allclose(energies.mean(axis=0), matrix @ amplitudes / amplitudes, atol=1e-12)
    expected = central_differences(lambda p: rayleigh(matrix, model.apply(p, configs)), params)
    mean = to_reals(jax.tree.map(lambda g: g.mean(axis=0), gradients))
    np.testing.assert_allclose(mean, expected, atol=1e-7)


def test_the_last_steps_and_the_result_use_all_terms(x64):
    model, params = toy("holomorphic")
    still = vmc.Gradient(optax="sgd", learning_rate=1e-14, terms=2, all_terms_steps=2)
    result = vmc.ground_state(
        HAMILTONIAN, model, params=params, optimizer=still, steps=6, **EXACTLY
    )
    matrix, configs = sector_matrix(HAMILTONIAN)
    energies = [row["energy"] for row in result.history] + [result.energy]
    exact = abs(np.array(energies) - rayleigh(matrix, model(params, configs))) < 1e-10
    assert exact.tolist() == [False] * 4 + [True] * 3 and len(set(energies[:4])) == 4


@pytest.mark.thorough
def test_a_minibatch_gives_an_unbiased_gradient(x64, every_start, monkeypatch):
    model, params = toy("mixed")
    monkeypatch.setattr(step, "_key", lambda state, stream, index: state.key)
    optimizer = vmc.Gradient(optax="sgd", learning_rate=1, schedule="constant", minibatch=3)
    stage = vmc.Stage(steps=1, sampler=vmc.ExactSum(), optimizer=optimizer)
    stage = prepare_stage(HAMILTONIAN, model, params, stage)
    plan, state = stage.step_plan, stage.first_state(0, params)
    batch, _ = plan.batches.draw(None, state.psi, state.walkers, 0, plan.shards)
    energies = plan.estimator(state.psi, batch.configs)
    seen = step._Samples(batch, energies, state.walkers, state.psi)

    def learnt(u):
        return step._learn(plan, state._replace(key=u), seen)[0].psi.params

    stepped = jax.jit(jax.vmap(learnt))(every_start(batch.weights, 3))
    assert stepped["a"].std(axis=0).min() > 0.1
    matrix, configs = sector_matrix(HAMILTONIAN)
    expected = central_differences(lambda p: rayleigh(matrix, model(p, configs)), params)
    mean = jax.tree.map(lambda x: x.mean(axis=0), stepped)
    np.testing.assert_allclose(to_reals(params) - to_reals(mean), expected, atol=1e-7)


@thorough
def test_both_together_still_find_the_ground_state():
    hamiltonian = vmc.models.long_range_heisenberg(vmc.lattices.chain(8), alpha=3)
    result = vmc.ground_state(
        hamiltonian,
        ansatz.Jastrow(bias=False),
        optimizer=vmc.SR(terms=12, minibatch=64),
        sampler=vmc.Metropolis(samples=128, final_samples=8192),
        steps=200,
        progress=False,
    )
    assert -4 * result.error < result.energy - result.exact_energy < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": 6}, "terms = 6 .* 5 off-diagonal"),
        ({"minibatch": 17}, "minibatch = 17 .* 2 to 16"),
    ],
)
def test_counts_that_do_not_fit_are_refused(options, message):
    with pytest.raises(vmc.InputError, match=message):
        vmc.ground_state(HAMILTONIAN, optimizer=vmc.SR(**options), **EXACTLY)
