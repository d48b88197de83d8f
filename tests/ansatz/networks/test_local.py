"""The local network against its formula, and its kernels against the plain path."""

import jax
import numpy as np
import pytest

from ansatz.core.updates import FullEvaluation
from ansatz.core.wavefunction import bind
from samplers.support.hardware import H100, shaped_for
from vmc import disordered, lattices
from vmc.families.catalogue import built
from vmc.models import bose_hubbard, heisenberg, ising

CASES = {
    "torus": bose_hubbard(lattices.square([4, 3]), U=6, particles=12, max_occupation=3),
    "open, hard core": bose_hubbard(
        lattices.honeycomb([3, 2], False), U=0, particles=5, max_occupation=1
    ),
    "spins 1, listed sites": heisenberg(
        lattices.edge_list([[k, (k + 1) % 6] for k in range(6)]), spin=1
    ),
    "vacancies and random bonds": disordered(
        heisenberg(lattices.honeycomb([3, 3], [False, True])), seed=1, dilution=0.12, bonds=0.5
    ),
    "flips": ising(lattices.chain(7), h=1),
}


def perturbed(hamiltonian, hidden=20):
    model = built(hamiltonian, {"kind": "local", "hidden": hidden, "reach": 2})[0]
    key, rng = jax.random.key(0), np.random.default_rng(0)
    configs = jax.numpy.asarray(hamiltonian.space.random_configs(key, 24))
    variables = jax.tree.map(
        lambda x: (x + 0.1 * rng.normal(size=x.shape)).astype(x.dtype), model.init(key, configs)
    )
    return model, variables, configs


@pytest.mark.parametrize("name", ["torus", "open, hard core", "vacancies and random bonds"])
def test_it_is_the_sum_that_its_formula_says(name, x64):
    model, variables, configs = perturbed(CASES[name])
    weights = jax.tree.map(np.asarray, model.local_updates(variables).weights)

    def g(x):
        return x + np.hypot(1, x) - 1

    for config, found in zip(configs[:3], model.apply(variables, configs[:3]), strict=True):
        levels, first = (config + len(weights.values) - 1) // 2, []
        expected = weights.values[levels] @ weights.pairs @ weights.values[levels] / 2
        seen = [
            [(k, j) for k, j in enumerate(row) if j < len(levels)] for row in weights.neighbours
        ]
        for i, kind in enumerate(weights.kinds):
            own = weights.embedding[kind, :, weights.sides[levels[i]].argmax()]
            theta = sum(
                np.kron(weights.gains[i, k], weights.inputs[levels[j]]) @ own[k] for k, j in seen[i]
            )
            first.append(g(weights.biases[i, 0] + theta))
        for i, mixing in enumerate(weights.mixing[weights.kinds]):
            phi = sum(first[j] @ mixing[k] for k, j in seen[i] if k < len(mixing))
            expected += weights.readout[i, 0] @ first[i] + weights.on_site[i, levels[i]]
            expected += weights.readout[i, 1] @ g(weights.biases[i, 1] + phi)
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_ratios_and_sweeps_are_those_of_the_plain_path(name, x64):
    hamiltonian = CASES[name]
    model, variables, configs = perturbed(hamiltonian)
    plain, moves = FullEvaluation(bind(model, variables, configs, None)), hamiltonian.elements.moves
    wanted = hamiltonian.elements.off_diagonal(configs).T != 0
    expected = jax.jit(lambda: plain.ratios(configs, moves, wanted))()

    def ratios():
        return model.local_updates(variables).ratios(configs, moves, wanted)

    np.testing.assert_allclose(jax.jit(ratios)()[wanted], expected[wanted], rtol=2e-4)
    with shaped_for(H100):
        np.testing.assert_allclose(jax.jit(ratios)()[wanted], expected[wanted], rtol=2e-4)

    chains, key = hamiltonian.markov_chain("auto", 30, None).kernel, jax.random.key(1)
    fast, slow = (
        jax.jit(lambda target=target: chains.sample(key, target, configs, 2, beta=0.8))()
        for target in (model.local_updates(variables), plain)
    )
    assert slow.acceptance.mean() > 0.05
    np.testing.assert_array_equal(fast.configs, slow.configs)
    np.testing.assert_allclose(fast.log_density, slow.log_density, atol=1e-4)
    np.testing.assert_allclose(fast.acceptance, slow.acceptance, atol=1e-6)


def test_more_hidden_units_hold_the_same_state(x64):
    small, variables, configs = perturbed(CASES["torus"], hidden=6)
    large = small.clone(hidden=16)
    grown = large.grown_from(small, variables, large.init(jax.random.key(1), configs), 12)
    np.testing.assert_allclose(
        large.apply(grown, configs), small.apply(variables, configs), atol=1e-4
    )
