"""The Lanczos probe on tabulated states and independent samples, against dense algebra."""

import functools

import numpy as np
import pytest
from fock import fock_matrix
from oracles import further, lanczos_steps, sector_matrix, slow

import vmc
from vmc.lattices import chain
from vmc.observables import energies
from vmc.observables.drawing import summed_draw
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.jackknife import BLOCKS, jackknife
from vmc.observables.measuring import estimated, sums_of
from vmc.operators.spin_estimator import SpinEstimator
from vmc.support.devices import compiled

pytestmark = pytest.mark.usefixtures("x64")

CASES = {
    "real": (vmc.models.heisenberg(chain(8), total_sz=0), 0.4),
    "complex": (vmc.models.j1j2(chain(8), J2=0.3, total_sz=0), 0.3 + 0.3j),
    "fermions": (vmc.models.hubbard(chain(4), U=4, electrons=[2, 1]), 0.3),
}


@functools.cache
def state(name):
    """The sum over a noisy ground state with nodes, and its dense energies and variances."""
    hamiltonian, noise = CASES[name]
    space = hamiltonian.space
    matrix, configs = (
        fock_matrix(hamiltonian.operator, space)
        if space.has_particles
        else sector_matrix(hamiltonian)
    )
    matrix = matrix - hamiltonian.constant * np.eye(len(configs))
    ground = np.linalg.eigh(matrix.real)[1][:, 0]
    factor, added = np.random.default_rng(0).normal(size=(2, len(ground)))
    psi = ground * np.exp(noise * factor) + 0.2 * noise * added * abs(ground).mean()
    places = configs.astype(space.config_dtype)
    order = [(places == x).all(axis=1).argmax() for x in vmc.diagonalize(hamiltonian).configs]
    draw = summed_draw(space, places[order], psi[order], (matrix @ psi / psi)[order])
    return draw, *lanczos_steps(matrix, psi)


def measured(name, draws, seed=0):
    """The probe's estimates, and the second step's gain on its own."""
    energy = Energy()
    lanczos = Lanczos(CASES[name][0], energy, seed, energies.SECOND_COST)
    each = [sums_of([energy, lanczos], draw) for draw in draws]
    sums = {key: sum(own[key] for own in each) for key in each[0]}

    def gain(means):
        values = lanczos.values(means)
        return {"gain": values["lanczos_energy"] - values["lanczos2_energy"]}

    return estimated([energy, lanczos], sums) | jackknife(sums, gain)


def expected(name):
    _, levels, variances = state(name)
    want = {"lanczos_variance": variances[1], "gain": levels[1] - levels[2]}
    return want | {"lanczos2_energy": levels[2], "lanczos2_variance": variances[2]}


def blurred_draws(name, seed, size=4096, count=3):
    whole, estimator = state(name)[0], SpinEstimator(CASES[name][0].traceless_elements)
    evaluated = compiled(SpinEstimator.with_oversampling)(estimator, whole.psi, whole.configs)
    oversampling, rng = np.asarray(evaluated[1]), np.random.default_rng([seed, 9])
    chances = whole.weights * oversampling
    for number in range(count):
        rows = rng.choice(len(chances), size, p=chances / chances.sum())
        samples = {"configs": whole.configs[rows], "energies": whole.energies[rows]}
        yield whole._replace(weights=1 / oversampling[rows], is_sum=False, number=number, **samples)


@pytest.mark.parametrize("name", ["complex", slow("real"), further("fermions")])
def test_summed_over_all_states_it_is_the_dense_problem(name):
    found = measured(name, [state(name)[0]])
    assert expected(name)["gain"] > 1e-3
    for key, value in expected(name).items():
        assert found[key][0] == pytest.approx(value, abs=1e-9), key


@pytest.mark.parametrize(
    ("name", "is_drawn", "seeds"),
    [
        further("complex", True, 1),
        further("real", False, 1),
        *(slow(name, is_drawn, 12) for name in CASES for is_drawn in (False, True)),
    ],
)
def test_sampled_it_is_right_within_its_errors(name, is_drawn, seeds, monkeypatch):
    if is_drawn:
        monkeypatch.setattr(energies, "MOST_SUMMED_MOVES", 0)
        monkeypatch.setattr(energies, "MOST_TWICE_SUMMED_MOVES", 0)
    repeats = [measured(name, blurred_draws(name, seed), seed) for seed in range(seeds)]
    assert np.median([found["gain"][1] for found in repeats]) < 0.15 * expected(name)["gain"]
    for key, value in expected(name).items():
        scores = np.array([(found[key][0] - value) / found[key][1] for found in repeats])
        scores = scores[np.isfinite(scores)]
        print(f"{name} {is_drawn} {key}: {len(scores)}, {scores.mean():.2f} ± {scores.std():.2f}")
        if key == "lanczos2_variance" and not len(scores):
            continue  # It is the last to be resolved.
        assert key == "lanczos2_variance" or len(scores) == seeds, key
        assert abs(scores.mean()) < 4 / len(scores) ** 0.5, key
        assert scores.std() < 1.5, key


def test_the_noise_of_the_coefficients_leaves_the_energy_above_the_true_minimum():
    """Here the samples are levels of a spectrum, whose local values are its powers."""
    rng = np.random.default_rng(0)
    levels, chances = np.linspace(0, 6, 7), 0.4 ** np.arange(7)
    chances, powers = chances / chances.sum(), levels[:, None] ** np.arange(4)
    true = lanczos_steps(np.diag(levels), chances**0.5)[0][2]
    exact = np.einsum("n,ni,nj->ij", chances, powers, powers)
    found = []
    for _ in range(400):
        blocks = np.tile(exact, (BLOCKS, 1, 1))
        noise = 4 * rng.normal(size=BLOCKS)  # As drawn moves put on ⟨K⁵⟩.
        blocks[:, 2, 3] += noise * 8
        blocks[:, 3, 2] += noise * 8
        replicas = np.concatenate([[blocks.mean(0)], (blocks.sum(0) - blocks) / (BLOCKS - 1)])
        found.append(energies._lowest(replicas)[0][0])
    assert np.mean(found) > true + 3 * np.std(found) / len(found) ** 0.5
