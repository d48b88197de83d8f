"""The Lanczos step that ends a run, against the dense problem in the span of ψ and Hψ."""

import jax
import numpy as np
import pytest
from oracles import sector_matrix, slow, thorough

import ansatz
import vmc
from vmc.observables import energies
from vmc.symmetry import orbits

RING = vmc.models.j1j2(vmc.lattices.chain(8), J2=0.3)
MODEL = ansatz.PairDeterminant(dtype="complex128")


@pytest.fixture
def stepped(monkeypatch, x64):
    """A run that only measures a complex state with nodes, and what it should find."""
    monkeypatch.setattr(orbits, "pays", lambda *_: False)
    matrix, configs = sector_matrix(RING)
    hopping = np.eye(8, k=1) - np.eye(8, k=7)
    params = MODEL.from_mean_field(hopping + hopping.T)
    noise = np.random.default_rng(0).normal(size=(64, 2)) @ [0.06, 0.06j]
    params["params"]["pairs"] = params["params"]["pairs"] + noise

    psi = np.exp(np.asarray(jax.jit(MODEL.apply)(params, configs)))
    krylov = np.linalg.qr(np.stack([psi, matrix @ psi], axis=1))[0]
    small = krylov.conj().T @ matrix @ krylov
    levels, vectors = np.linalg.eigh(small)
    before, after = small[0, 0].real, levels[0]
    variances = abs(small[0, 1]) ** 2, np.sum(abs(matrix @ krylov @ vectors[:, 0]) ** 2) - after**2
    line = np.polyfit(variances, [before, after], 1)
    expected = {"energy": before, "lanczos_energy": after, "extrapolated_energy": line[1]}

    def run(sampler, seed=0):
        options = {"sampler": sampler, "steps": 0, "seed": seed, "progress": False}
        return vmc.ground_state(RING, MODEL, params=params, lanczos=True, **options)

    return run, expected


@thorough
def test_summed_over_all_states_it_is_the_dense_problem(stepped):
    run, expected = stepped
    result = run(vmc.ExactSum())
    assert expected["lanczos_energy"] < expected["energy"] - 0.1
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("seeds", [pytest.param(1, marks=thorough), slow(20)])
def test_from_a_few_drawn_moves_it_is_right_within_4_errors(seeds, stepped, monkeypatch):
    monkeypatch.setattr(energies, "MOST_SUMMED_MOVES", 0)
    run, expected = stepped
    results = [run(vmc.Metropolis(final_samples=2**16), seed) for seed in range(seeds)]
    for name in ("lanczos", "extrapolated"):
        errors = np.array([getattr(result, f"{name}_error") for result in results])
        values = np.array([getattr(result, f"{name}_energy") for result in results])
        scores = (values - expected[f"{name}_energy"]) / errors
        assert errors.max() < 0.03 and abs(scores.mean()) < 4 / seeds**0.5 and scores.std() < 1.6


def test_it_is_refused_for_real_coordinates():
    with pytest.raises(vmc.InputError, match="Leave lanczos out"):
        vmc.ground_state(vmc.models.oscillators(vmc.lattices.chain(2, False)), lanczos=True)
