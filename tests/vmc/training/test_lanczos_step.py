"""The Lanczos steps that end a run, against the dense problem in the span of ψ, Hψ and H²ψ."""

import json

import jax
import numpy as np
import pytest
from commands import cli
from oracles import further, lanczos_steps, sector_matrix, slow, thorough

import ansatz
import vmc
from vmc.observables import energies
from vmc.symmetry import orbits
from vmc.training.lanczos_step import second_cost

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
    levels, variances = lanczos_steps(matrix, psi)

    def expected(steps=1):
        line = np.polyfit(variances[steps - 1 : steps + 1], levels[steps - 1 : steps + 1], 1)
        found = {"extrapolated_energy": line[1]}
        for step, state in enumerate(["", "lanczos_", "lanczos2_"][: steps + 1]):
            found |= {f"{state}energy": levels[step], f"{state}variance": variances[step]}
        return found

    def run(sampler, seed=0, lanczos=True, **options):
        options |= {"sampler": sampler, "steps": 0, "seed": seed, "progress": False}
        return vmc.ground_state(RING, MODEL, params=params, lanczos=lanczos, **options)

    return run, expected


@thorough
@pytest.mark.parametrize("steps", [slow(1), 2])
def test_summed_over_all_states_it_is_the_dense_problem(steps, stepped):
    result, expected = stepped[0](vmc.ExactSum(), lanczos=steps), stepped[1](steps)
    assert ("after two Lanczos steps" in str(result)) == (steps == 2)
    assert "bound" not in str(result)
    assert expected["lanczos_energy"] < expected["energy"] - 0.1
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("seeds", [further(1), slow(20)])
def test_from_a_few_drawn_moves_it_is_right_within_4_errors(seeds, stepped, monkeypatch):
    monkeypatch.setattr(energies, "MOST_SUMMED_MOVES", 0)
    run, expected = stepped
    results = [run(vmc.Metropolis(final_samples=2**16), seed) for seed in range(seeds)]
    for name in ("lanczos", "extrapolated"):
        errors = np.array([getattr(result, f"{name}_error") for result in results])
        values = np.array([getattr(result, f"{name}_energy") for result in results])
        scores = (values - expected()[f"{name}_energy"]) / errors
        assert errors.max() < 0.03 and abs(scores.mean()) < 4 / seeds**0.5 and scores.std() < 1.6


@pytest.mark.slow
@pytest.mark.parametrize("most_summed", [0, 16])
def test_two_sampled_steps_are_right_within_their_errors(most_summed, stepped, monkeypatch):
    monkeypatch.setattr(energies, "MOST_SUMMED_MOVES", most_summed)
    monkeypatch.setattr(energies, "MOST_TWICE_SUMMED_MOVES", most_summed)
    run, expected = stepped
    results = [run(vmc.Metropolis(final_samples=2**14), seed, lanczos=2) for seed in range(6)]
    # Without its variance, the second step has no part in the extrapolation.
    on_the_line = [result for result in results if result.lanczos2_variance is not None]
    assert on_the_line or most_summed  # Summing all moves leaves time for far fewer samples.
    for name, kept in [("lanczos2", results), ("extrapolated", on_the_line)]:
        errors = np.array([getattr(result, f"{name}_error") for result in kept])
        values = np.array([getattr(result, f"{name}_energy") for result in kept])
        scores = (values - expected(2)[f"{name}_energy"]) / errors
        print(name, scores.round(2), errors.round(4))
        assert (errors < 0.05).all()
        assert (abs(scores) < 4).all()
        assert abs(scores.sum()) <= 4 * len(scores) ** 0.5


@pytest.mark.slow
def test_a_second_step_on_too_few_samples_is_left_out_and_says_so(stepped):
    run, _ = stepped
    one, two = (run(vmc.Metropolis(final_samples=1024), lanczos=steps) for steps in (True, 2))
    assert two.lanczos2_energy is two.lanczos2_error is two.lanczos2_variance is None
    assert two.lanczos_energy == one.lanczos_energy
    (added,) = set(two.warnings) - set(one.warnings)
    assert added.endswith("Set sampler.final_samples to at least 16384.")

    found = vmc.measure(two, [], lanczos=2, samples=1024, exact=False)
    assert list(found) == ["energy", "variance", "lanczos_energy", "lanczos_variance"]
    assert "do not resolve lanczos2_energy or lanczos2_variance" in found.warnings[0]


@pytest.mark.slow
def test_a_finished_folder_gains_a_second_step(command, tmp_path):
    config = (
        'lanczos = true\n[lattice]\nkind = "chain"\nextent = 10\n'
        '[hamiltonian]\nmodel = "heisenberg"\ntotal_sz = 0\n[ansatz]\nkind = "rbm"\n'
        "[sampler]\nfinal_samples = 32768\n[optimizer]\nsteps = 5\n"
    )
    results = []
    for extra in ([], ["--set", "lanczos=2"]):
        assert command("run", config, *extra, "--out", "out").exit_code == 0
        results.append(json.loads((tmp_path / "out/result.json").read_text()))
    one, two = results
    assert one["lanczos2_energy"] is None
    assert two["lanczos_energy"] == one["lanczos_energy"]
    assert two["exact_energy"] - 4 * two["lanczos2_error"] < two["lanczos2_energy"]
    assert two["lanczos2_energy"] < two["lanczos_energy"]

    assert cli("measure", "out", "--lanczos2").exit_code == 0
    again = json.loads((tmp_path / "out/observables.json").read_text())["observables"]
    value, error = again["lanczos2_energy"]["value"], again["lanczos2_energy"]["error"]
    assert abs(value - two["lanczos2_energy"]) < 4 * np.hypot(error, two["lanczos2_error"])


@pytest.mark.parametrize(
    ("asked", "is_sum", "cost"),
    [(True, False, 0), (2, False, 8), (2, True, 8), (None, False, 1), (None, True, 0)],
)
def test_true_is_one_step_and_the_default_may_double_the_time(asked, is_sum, cost):
    assert second_cost(asked, is_sum) == cost


def test_a_third_step_is_refused():
    with pytest.raises(vmc.InputError, match="true for one step, 2 for two, or false"):
        vmc.ground_state(RING, lanczos=3)


def test_it_is_refused_for_real_coordinates():
    with pytest.raises(vmc.InputError, match="Leave lanczos out"):
        vmc.ground_state(vmc.models.oscillators(vmc.lattices.chain(2, False)), lanczos=True)
