"""`vmc.Training`: the step of a run, as pure functions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import rayleigh, sector_matrix, thorough

import ansatz
import vmc

LATTICE = vmc.lattices.chain(6)
RING = vmc.models.ising(LATTICE, h=1.0)
SAMPLER = vmc.Metropolis(samples=128)
KEY = jax.random.key(0)


def trained(training, state, steps):
    return jax.lax.scan(lambda state, _: training.step(state), state, length=steps)


def true_energy(hamiltonian, training, params):
    matrix, configs = sector_matrix(hamiltonian)
    return rayleigh(matrix, training.model.apply(params, configs))


def lowest(hamiltonian):
    return np.linalg.eigvalsh(sector_matrix(hamiltonian)[0])[0]


def test_its_steps_are_those_of_a_run(x64):
    hamiltonian, model = vmc.models.heisenberg(LATTICE) + 3, ansatz.RBM(alpha=1)
    result = vmc.ground_state(hamiltonian, model, sampler=SAMPLER, steps=10, progress=False)
    training = vmc.Training(hamiltonian, model, sampler=SAMPLER, steps=10)
    state = training.init(KEY)
    for row in result.history:
        state, info = training.step(state)
        assert info.energy == pytest.approx(row["energy"], rel=1e-5)
        assert info.variance == pytest.approx(row["variance"], rel=1e-3)
    for ours, theirs in zip(*map(jax.tree.leaves, (state.params, result.params)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_it_trains_under_jit_and_scan_in_either_precision(either_precision):
    training = vmc.Training(RING, ansatz.RBM(alpha=2), sampler=SAMPLER)
    state, log = jax.jit(lambda key: trained(training, training.init(key), 120))(KEY)
    assert log.energy.dtype == jnp.zeros(()).dtype
    assert not log.skipped.any()
    assert true_energy(RING, training, state.params) == pytest.approx(lowest(RING), rel=1e-3)


def test_vmap_trains_each_seed_and_coupling_as_a_loop_of_its_own_does():
    training = vmc.Training(RING, ansatz.RBM(alpha=2), sampler=SAMPLER)
    keys, fields = jax.random.split(KEY, 3), jnp.array([0.5, 1.0, 1.5])
    states = jax.vmap(lambda key, h: training.init(key, couplings={"h": h}))(keys, fields)
    step = jax.jit(jax.vmap(training.step))
    first = step(states)[1]
    alone = training.init(keys[2], couplings=vmc.models.ising(LATTICE, h=1.5))
    assert training.step(alone)[1].energy == pytest.approx(float(first.energy[2]), rel=1e-5)
    for _ in range(150):
        states, _ = step(states)
    for number, h in enumerate(fields.tolist()):
        hamiltonian = vmc.models.ising(LATTICE, h=h)
        params = jax.tree.map(lambda leaf, k=number: leaf[k], states.params)
        found = true_energy(hamiltonian, training, params)
        assert found == pytest.approx(lowest(hamiltonian), rel=2e-3)


def test_couplings_that_h_cannot_take_are_refused():
    training = vmc.Training(vmc.models.j1j2(LATTICE, J2=0.0), ansatz.RBM(), sampler=SAMPLER)
    with pytest.raises(vmc.InputError, match="a term that the Hamiltonian lacks"):
        training.init(KEY, couplings={"J2": 0.3})
    with pytest.raises(vmc.InputError, match="Did you mean 'J2'"):
        training.init(KEY, couplings={"J22": 0.3})


@thorough
def test_it_takes_the_lowest_sector_and_a_plain_function():
    hamiltonian = vmc.models.heisenberg(LATTICE, field=1.0)

    def jastrow(weights, configs):
        return jnp.einsum("bi,ij,bj->b", configs, weights, configs)

    training = vmc.Training(hamiltonian, jastrow, sampler=SAMPLER, optimizer=optax.adam(0.01))
    state, log = trained(training, training.init(KEY, jnp.zeros((6, 6))), 200)
    assert set(state.configs.sum(axis=1).tolist()) == {2}
    assert log.energy[-20:].mean() == pytest.approx(vmc.diagonalize(hamiltonian).energy, rel=5e-3)


@thorough
@pytest.mark.parametrize(
    ("hamiltonian", "model"),
    [
        (vmc.models.j1j2(vmc.lattices.chain(8), J2=0.3), {"kind": "pairs"}),
        (vmc.models.hubbard(LATTICE, U=4, electrons=[3, 3]), {"kind": "slater"}),
        (vmc.models.oscillators(vmc.lattices.chain(3)), {"kind": "gaussian"}),
    ],
    ids=["pairs", "slater", "flow"],
)
def test_built_in_families_train_in_single_precision_and_side_by_side(hamiltonian, model):
    training = vmc.Training(hamiltonian, model)
    states = jax.vmap(training.init)(jax.random.split(KEY, 2))
    _, log = jax.jit(jax.vmap(lambda state: trained(training, state, 60)))(states)
    exact = hamiltonian.exact_energy or vmc.diagonalize(hamiltonian).energy
    np.testing.assert_allclose(log.energy[:, -10:].mean(axis=1), exact, rtol=0.03)


class HeatBath:
    """It draws each spin in turn, given the others."""

    def init(self, key):
        return jax.random.choice(key, jnp.array([-1, 1]), (256, 6))

    def step(self, key, psi, configs):
        for site, own in enumerate(jax.random.split(key, 6)):
            flipped = configs.at[:, site].multiply(-1)
            flips = jax.random.bernoulli(
                own, jax.nn.sigmoid(2 * (psi(flipped) - psi(configs)).real)
            )
            configs = jnp.where(flips[:, None], flipped, configs)
        return configs


def test_a_sampler_of_the_users_gives_the_energy_of_the_state():
    result = vmc.ground_state(RING, ansatz.RBM(), sampler=HeatBath(), steps=10, progress=False)
    matrix, configs = sector_matrix(RING)
    assert result.error < 0.01
    assert abs(result.energy - rayleigh(matrix, result.log_psi(configs))) < 4 * result.error


class Fields(nn.Module):
    @nn.compact
    def __call__(self, configs):
        return configs @ self.param("fields", nn.initializers.zeros, (6,))


class InAField:
    """L = ⟨H − Σ Z⟩."""

    def local_values(self, key, psi, batch, energies):
        return energies - batch.configs.sum(axis=1)


def test_an_objective_of_the_users_is_what_it_minimises():
    free = vmc.Hamiltonian(-sum(vmc.X(i) for i in range(6)))
    training = vmc.Training(free, Fields(), sampler=vmc.ExactSum(), objective=InAField())
    state, log = trained(training, training.init(KEY), 100)
    # The lowest state of −X − Z has ψ(↑)/ψ(↓) = 1 + √2, and ⟨X⟩ = 1/√2.
    np.testing.assert_allclose(state.params["params"]["fields"], np.log(1 + 2**0.5) / 2, rtol=1e-3)
    assert log.energy[-1] == pytest.approx(-6 / 2**0.5, rel=1e-3)
