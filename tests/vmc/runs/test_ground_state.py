import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis, further, rayleigh, sector_matrix, thorough

import ansatz
import vmc
from vmc import X, Y, Z
from vmc.lattices import chain, square
from vmc.models import heisenberg, ising, j1j2, xxz

QUICK = {
    "sampler": vmc.Metropolis(samples=128, final_samples=16384),
    "steps": 300,
    "progress": False,
}


@pytest.mark.parametrize(
    ("hamiltonian", "model", "tolerance"),
    [
        (heisenberg(chain(8), J=1e3), None, 1e-3),
        (ising(chain(8), h=0.3), None, 1e-4),  # Ordered: |ψ|² alone misses the excitations.
        further(xxz(chain(8), delta=4), None, 1e-3),
        (heisenberg(chain(4), spin=1), None, 1e-3),
        further(j1j2(chain(6), J2=0.3), None, 2e-3),
        further(ising(chain(6), h=1) + 0.5 * Y(0) + 0.3 * X(1) @ X(2) + 0.2 * Z(3), None, 1e-3),
        further(heisenberg(chain(8)), ansatz.Jastrow(), 5e-3),
    ],
)
def test_the_energy_is_that_of_the_state_and_near_exact(hamiltonian, model, tolerance):
    result = vmc.ground_state(hamiltonian, model, **QUICK)
    matrix, configs = sector_matrix(hamiltonian)
    exact, true = np.linalg.eigvalsh(matrix)[0], rayleigh(matrix, result.log_psi(configs))
    assert result.exact_energy == pytest.approx(exact)
    assert true - exact < tolerance * abs(exact)
    assert abs(result.energy - true) < 4 * result.error < tolerance * abs(exact)


@pytest.mark.parametrize(("chains", "power"), [(64, 2), further(2, 1)])
def test_error_bars_cover_the_true_energy_of_an_untrained_state(chains, power):
    """Sweeps of one proposal make neighbouring samples strongly correlated."""
    hamiltonian, model = ising(chain(6), h=1), ansatz.Jastrow()
    params = {"params": {"weights": jnp.linspace(0, 0.1, 15), "bias": jnp.full(6, 0.1)}}
    matrix, configs = sector_matrix(hamiltonian)
    true = rayleigh(matrix, model.apply(params, configs))
    sampler = vmc.Metropolis(
        samples=2048, chains=chains, moves="flip", sweep_size=1, power=power, final_samples=4096
    )
    options = {"params": params, "sampler": sampler, "steps": 0, "progress": False}
    results = [vmc.ground_state(hamiltonian, model, seed=seed, **options) for seed in range(60)]
    scores = np.array([(r.energy - true) / r.error for r in results])
    assert np.mean([r.autocorrelation_time for r in results]) > 2.5
    assert abs(scores.mean()) < 4 / np.sqrt(60)
    assert 0.7 < scores.std() < 1.35  # 3.5 standard errors.


@thorough
def test_tempered_training_samples_are_reweighted_to_the_true_energy():
    hamiltonian, model = ising(chain(6), h=1), ansatz.Jastrow(bias=False)
    params = {"params": {"weights": jnp.full(15, 0.1)}}
    matrix, configs = sector_matrix(hamiltonian)
    frozen = vmc.Gradient(optax="sgd", learning_rate=1e-12)
    sampler = vmc.Metropolis(samples=4096, power=1, final_samples=4096)
    result = vmc.ground_state(
        hamiltonian,
        model,
        params=params,
        optimizer=frozen,
        sampler=sampler,
        steps=20,
        progress=False,
    )
    last = result.history[-1]
    assert last["acceptance"] > 0.4  # Chains of |ψ|² itself accept under 0.3.
    assert (
        abs(last["energy"] - rayleigh(matrix, model.apply(params, configs)))
        < 4 * last["error"]
        < 0.1
    )


def test_v_score_uses_the_trace_over_the_full_space():
    hamiltonian = heisenberg(chain(4)) + 3
    result = vmc.ground_state(hamiltonian, sampler=vmc.ExactSum(), steps=0, progress=False)
    matrix, configs = sector_matrix(hamiltonian)
    variance = rayleigh(matrix @ matrix, result.log_psi(configs)) - result.energy**2
    assert result.variance == pytest.approx(variance, rel=1e-4)
    assert result.v_score == pytest.approx(4 * variance / (result.energy - 3) ** 2, rel=1e-4)


def pinned(p, s):
    return p[0] * s.sum(axis=-1) + p[1] * (s[:, ::2] * s[:, 1::2]).sum(axis=-1)


@pytest.mark.parametrize(("params", "word"), [([20.0, 0.0], "collapsed"), ([0.0, 20.0], "frozen")])
def test_stuck_chains_are_reported(params, word):
    sampler = vmc.Metropolis(samples=64, moves="flip", thermalization=500, final_samples=2048)
    result = vmc.ground_state(
        ising(chain(6), h=1),
        pinned,
        params=np.array(params),
        sampler=sampler,
        steps=0,
        progress=False,
    )
    assert word in " ".join(result.warnings)


def test_an_eigenstate_has_zero_variance_and_no_warning():
    uniform = {"params": {"weights": jnp.zeros(15)}}
    options = QUICK | {"steps": 3, "params": uniform}
    result = vmc.ground_state(heisenberg(chain(6), J=-1), ansatz.Jastrow(bias=False), **options)
    assert (result.energy, result.variance, result.warnings) == (pytest.approx(-1.5), 0, [])


@thorough
def test_a_sector_of_one_state():
    result = vmc.ground_state(heisenberg(square(3), total_sz=4.5), **QUICK | {"steps": 3})
    assert (result.energy, result.warnings) == (pytest.approx(18 / 4), [])


def test_a_real_model_on_a_frustrated_hamiltonian_is_reported():
    options = {"sampler": vmc.ExactSum(), "steps": 0, "progress": False}
    result = vmc.ground_state(heisenberg(chain(5)), ansatz.RBM(), **options)
    assert "complex parameters" in result.warnings[0]
    assert result.log_psi(basis(5, total_sz=0.5)).shape == (10,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": ansatz.RBM(spin=1)}, "spin = 1"),
        ({"model": ansatz.RBM}, r"RBM\(...\)"),
        ({"model": pinned}, "Pass them as params"),
        ({"steps": -1}, "steps = -1"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"optimizer": vmc.Gradient(options={"beta": 1})}, "beta"),
        ({"sampler": vmc.Metropolis(samples=10, chains=4)}, "samples = 12"),
        ({"chunk_size": 0}, "chunk_size = 0"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        vmc.ground_state(ising(chain(4), h=1), **options)
