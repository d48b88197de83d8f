"""Products of wavefunctions, and larger models that take over the state of smaller ones."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis, central_differences, further, thorough, to_reals

import ansatz
from ansatz import RBM, Jastrow, MatrixProduct, PairDeterminant, PairPfaffian, Product
from ansatz.core.adapters import as_model
from ansatz.core.updates import amplitude_ratios, local_updates
from ansatz.core.wavefunction import bind
from ansatz.networks.growth import LARGEST_SPREAD, grown
from ansatz.networks.rbm import SymmetricRBM
from samplers.mcmc.metropolis import Chains
from samplers.mcmc.moves import move_table

pytestmark = pytest.mark.usefixtures("x64")

CONFIGS = basis(6, total_sz=0)
KEY = jax.random.key(0)
EXCHANGES = move_table([((i, 1), (j, -1)) for i, j in itertools.combinations(range(6), 2)], 2, True)


class Own(nn.Module):
    @nn.compact
    def __call__(self, configs):
        return jnp.tanh(nn.Dense(2, param_dtype=float)(configs)).prod(axis=-1)


def log_psi(model, variables):
    return np.asarray(ansatz.chunked_apply(model, variables, CONFIGS), complex)


def shifts(cell):
    return tuple(tuple(np.roll(np.arange(6), -k).tolist()) for k in range(0, 6, cell))


def antiperiodic(cell):
    return np.where(np.arange(6) + np.arange(0, 6, cell)[:, None] < 6, 1, -1)


@thorough
def test_a_product_has_the_amplitudes_and_the_fast_updates_of_its_factors():
    marshall = ansatz.SignRule(RBM(1, "complex128", init_scale=1.0), np.pi * (np.arange(6) % 2))
    factors = PairDeterminant(dtype="float64"), marshall, Own()
    model = Product(*factors)
    variables = model.init(KEY, CONFIGS[:1])
    expected = np.exp(sum(map(log_psi, factors, variables)))
    np.testing.assert_allclose(np.exp(log_psi(model, variables)), expected, rtol=1e-10)

    psi, change = bind(model, variables, CONFIGS, None), EXCHANGES.changes(CONFIGS)
    wanted = np.asarray(change.old.sum(axis=-1) == 0)
    ends = (np.asarray(change.apply(CONFIGS[:, None]))[:, :, None] == CONFIGS).all(axis=-1)
    ratios = jax.jit(amplitude_ratios)(psi, CONFIGS, EXCHANGES, wanted)
    np.testing.assert_allclose(ratios, wanted * (ends @ expected) / expected[:, None], atol=1e-8)

    keys = jax.random.split(KEY, len(CONFIGS))
    draws = jax.jit(lambda: Chains(EXCHANGES, 50).sweep(keys, local_updates(psi), CONFIGS, 1.0))()
    reached = (np.asarray(draws.configs)[:, None] == CONFIGS).all(axis=-1) @ expected
    assert draws.acceptance.mean() > 0.1
    np.testing.assert_allclose(draws.log_density, 2 * np.log(abs(reached)), atol=1e-8)


def test_the_derivatives_of_a_product_match_finite_differences():
    model = Product(Jastrow("float64", translations=shifts(2)), Own())
    variables = model.init(KEY, CONFIGS[:1])
    slopes = ansatz.log_derivatives(model, variables, CONFIGS[3:4])
    apply = jax.jit(model.apply)
    expected = central_differences(lambda tree: apply(tree, CONFIGS[3:4])[0], variables)
    np.testing.assert_allclose(to_reals(slopes), expected, atol=1e-7)


def taken_over(smaller, larger):
    """The change of log ψ on every configuration where it is not zero, less its mean."""
    variables, fresh = smaller.init(KEY, CONFIGS[:1]), larger.init(jax.random.key(1), CONFIGS[:1])
    carried = grown(as_model(smaller), variables, as_model(larger), fresh, CONFIGS)
    before, after = np.exp(log_psi(smaller, variables)), np.exp(log_psi(larger, carried))
    assert not after[before == 0].any()
    ratios = after[before != 0] / before[before != 0]
    return np.log(ratios / ratios.mean())


@thorough
@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        (
            Product(PairDeterminant(shifts(1), antiperiodic(1)), Jastrow(translations=shifts(1))),
            Product(PairDeterminant(shifts(3), antiperiodic(3)), Jastrow(translations=shifts(2))),
        ),
        (MatrixProduct(3, total_sz=0), MatrixProduct(6, dtype="complex64", total_sz=0)),
        further(PairDeterminant(shifts(2)), PairPfaffian(dtype="complex128")),
    ],
    ids=["cell", "bond", "Pfaffian"],
)
def test_a_larger_model_takes_over_the_same_state(smaller, larger, monkeypatch):
    monkeypatch.setattr("ansatz.networks.pairs.states.SPLIT_NOISE", 0)
    assert abs(taken_over(smaller, larger)).max() < 1e-4


@pytest.mark.parametrize("cell", [2, 3])
def test_an_rbm_with_a_larger_cell_starts_from_nearly_the_same_state(cell):
    smaller, larger = (SymmetricRBM(init_scale=1, translations=shifts(x)) for x in (1, cell))
    assert 1e-4 < taken_over(smaller, larger).std() < LARGEST_SPREAD


@thorough
def test_a_pair_state_with_a_larger_cell_starts_from_nearly_the_same_state():
    smaller, larger = (PairDeterminant(shifts(x), antiperiodic(x)) for x in (1, 3))
    assert 1e-4 < np.median(abs(taken_over(smaller, larger))) < LARGEST_SPREAD


def test_a_new_factor_starts_nearly_constant_but_able_to_learn():
    change = taken_over(Jastrow(), Product(Jastrow(), Own()))
    assert LARGEST_SPREAD / 10 < change.std() < LARGEST_SPREAD


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Product, "no factors"),
        (lambda: Product(Jastrow(), Own()).apply({}, CONFIGS), "each of the 2 factors"),
        (lambda: taken_over(Jastrow(), Product(RBM(), Jastrow())), "add new factors at the end"),
        (lambda: taken_over(Jastrow(), Jastrow(translations=shifts(1))), "larger cell"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
