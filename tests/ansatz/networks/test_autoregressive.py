import jax
import numpy as np
import pytest
from oracles import basis, randomised, rayleigh, sector_matrix, thorough
from scipy import stats

import vmc
from ansatz import RBM, Autoregressive
from ansatz.numerics.inspection import flop_count
from vmc.lattices import chain

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "model",
    [
        Autoregressive(8),
        Autoregressive(8, phase=True, bias=False, total_sz=0.5),
        Autoregressive(8, spin=1, total_sz=-2),
    ],
)
def test_it_is_normalised_and_its_samples_pass_a_chi_squared_test(model):
    configs = basis(5, int(2 * model.spin) + 1)
    params = randomised(model.init(KEY, configs), 0.3)
    log_psi = model.apply(params, configs)
    probabilities = np.exp(2 * np.asarray(log_psi.real, float))
    inside = (configs.sum(axis=1) == 2 * (model.total_sz or 0)) | (model.total_sz is None)
    assert probabilities.sum() == pytest.approx(1) and ((probabilities > 0) == inside).all()
    assert log_psi.dtype == (np.complex64 if model.phase else np.float32)
    assert log_psi.imag[inside].any() == model.phase

    samples = np.asarray(model.draw(params, KEY, (40_000, 5)))
    counts = (samples[:, None] == configs[inside]).all(axis=-1).sum(axis=0)
    expected = 40_000 * probabilities[inside] / probabilities.sum()
    assert stats.chisquare(counts, expected).pvalue > 1e-4
    assert stats.chisquare(counts).pvalue < 1e-20  # A sampler that ignored ψ would be seen.


def test_a_sample_costs_about_one_forward_pass():
    model, configs = Autoregressive(256), np.ones((4, 50), np.int32)
    params = model.init(KEY, configs)
    drawing = flop_count(lambda p, s: model.draw(p, KEY, s.shape), params, configs)
    assert drawing < 2 * flop_count(model.apply, params, configs)


@thorough
def test_it_is_sampled_directly_by_default_and_finds_a_complex_ground_state():
    hamiltonian = vmc.models.ising(chain(5), h=1) + 0.5 * vmc.Y(0) @ vmc.Z(2)
    options = {"steps": 300, "sampler": vmc.Direct(samples=128), "progress": False}
    result = vmc.ground_state(hamiltonian, Autoregressive(16, phase=True), **options)
    matrix, configs = sector_matrix(hamiltonian)
    true = rayleigh(matrix, result.log_psi(configs))
    assert abs(result.energy - true) < 4 * result.error and true - result.exact_energy < 2e-3
    assert result.acceptance is None and result.warnings == []
    first = vmc.sample(KEY, hamiltonian, result.model, result.params)
    second = vmc.sample(KEY, hamiltonian, result.model, result.params, -first)
    np.testing.assert_array_equal(first, second)


@thorough
def test_the_energy_of_a_rough_state_is_right_within_4_errors():
    hamiltonian, model = vmc.models.ising(chain(5), h=1), Autoregressive(8)
    matrix, configs = sector_matrix(hamiltonian)
    params = randomised(model.init(KEY, configs), 1.0)
    result = vmc.ground_state(hamiltonian, model, params=params, steps=0, progress=False)
    true = rayleigh(matrix, result.log_psi(configs))
    assert abs(result.energy - true) < 4 * result.error < 0.1


@pytest.mark.parametrize(
    ("model", "sampler", "message"),
    [
        (Autoregressive(), None, "total_sz = None and the Hamiltonian has total_sz = 0"),
        (Autoregressive(total_sz=1), vmc.Metropolis(), "total_sz = 1"),
        (RBM(), vmc.Direct(), "kind = 'metropolis'"),
    ],
)
def test_a_model_that_cannot_draw_the_sector_is_refused(model, sampler, message):
    with pytest.raises(vmc.InputError, match=message):
        vmc.ground_state(vmc.models.heisenberg(chain(4)), model, sampler=sampler)
