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
OF_EXCHANGE = vmc.Training(vmc.models.j1j2(LATTICE, J2=0.0), ansatz.RBM(), sampler=SAMPLER)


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


@thorough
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


@pytest.mark.parametrize(
    ("couplings", "message"),
    [
        ({"J2": 0.3}, "a term that the Hamiltonian lacks"),
        ({"J22": 0.3}, "Did you mean 'J2'"),
        ({"J": np.ones(2)}, "not one real number"),
        ({"J": 1j}, "not one real number"),
        (0.5, "Give keys"),
        ({"J": -1.0}, "another sign rule"),
        (vmc.models.heisenberg(LATTICE, spin=1), "a Training for each space"),
        (vmc.models.heisenberg(LATTICE, total_sz=2), "a Training for each space"),
        (vmc.models.heisenberg(vmc.lattices.chain(8)), "a Training for each space"),
    ],
)
def test_couplings_that_the_step_cannot_serve_are_refused(couplings, message):
    with pytest.raises(vmc.InputError, match=message):
        OF_EXCHANGE.init(KEY, couplings=couplings)


@thorough
def test_a_scan_that_leaves_the_lowest_sector_is_refused_unless_the_sector_is_named():
    def scan(**sector):
        hamiltonian = vmc.models.heisenberg(LATTICE, field=0.1, **sector)
        training = vmc.Training(hamiltonian, ansatz.RBM(), sampler=SAMPLER)
        return jax.vmap(lambda h: training.init(KEY, couplings={"field": h}))(jnp.array([0.2, 1]))

    with pytest.raises(vmc.InputError, match="the ground state has total_sz = 1"):
        scan()
    assert not scan(total_sz=0).configs.sum(axis=-1).any()


MARSHALL = np.float32(np.pi / 2 * (np.arange(6) % 2))


@thorough
def test_jit_does_not_change_which_sign_rule_a_model_gets():
    hamiltonian = vmc.models.heisenberg(LATTICE)

    def built_in(fields, configs):
        return configs @ fields + 1j * (configs @ MARSHALL)

    def learned(phases, configs):
        return 1j * (configs @ phases)

    for how in (lambda init: init, jax.jit):
        training = vmc.Training(hamiltonian, built_in, sampler=vmc.ExactSum())
        state = how(training.init)(KEY, jnp.zeros(6))
        # In the uniform state of Sᶻ = 0, each of 6 bonds has ⟨SᶻSᶻ⟩ = −1/20 and a hop of −3/10.
        assert training.step(state)[1].energy == pytest.approx(-2.1, rel=1e-5)
    with pytest.raises(vmc.InputError, match="hold the signs already"):
        vmc.Training(hamiltonian, learned, sampler=vmc.ExactSum()).init(KEY, MARSHALL)


def test_a_key_of_the_older_kind_gives_the_same_state():
    old, new = (OF_EXCHANGE.init(key) for key in (jax.random.PRNGKey(0), KEY))
    np.testing.assert_array_equal(old.configs, new.configs)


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


@thorough
def test_a_sampler_of_the_users_gives_the_energy_of_the_state():
    result = vmc.ground_state(RING, ansatz.RBM(), sampler=HeatBath(), steps=10, progress=False)
    matrix, configs = sector_matrix(RING)
    assert result.error < 0.01
    assert abs(result.energy - rayleigh(matrix, result.log_psi(configs))) < 4 * result.error


def test_a_sampler_that_leaves_the_space_is_refused():
    class Bits(HeatBath):
        def step(self, key, psi, configs):
            return 1 - configs

    with pytest.raises(vmc.InputError, match="The sampler's step leaves"):
        vmc.Training(RING, ansatz.RBM(), sampler=Bits()).init(KEY)
    with pytest.raises(vmc.InputError, match="with both init and step"):
        vmc.Training(RING, ansatz.RBM(), sampler=object())


class Fields(nn.Module):
    @nn.compact
    def __call__(self, configs):
        return configs @ self.param("fields", nn.initializers.zeros, (6,))


class InAField:
    """L = ⟨H − field Σ Z⟩."""

    field = 1

    def local_values(self, key, psi, batch, energies):
        return energies - self.field * batch.configs.sum(axis=1)


@thorough
def test_an_objective_of_the_users_is_what_it_minimises():
    free = vmc.Hamiltonian(-sum(vmc.X(i) for i in range(6)))
    objective = InAField()
    for field in (1, -1):
        objective.field = field
        training = vmc.Training(free, Fields(), sampler=vmc.ExactSum(), objective=objective)
        state, log = trained(training, training.init(KEY), 100)
        # The lowest state of −X − Z has ψ(↑)/ψ(↓) = 1 + √2, and ⟨X⟩ = 1/√2.
        found = field * state.params["params"]["fields"]
        np.testing.assert_allclose(found, np.log(1 + 2**0.5) / 2, rtol=1e-3)
        assert log.energy[-1] == pytest.approx(-6 / 2**0.5, rel=1e-3)


def test_an_objective_must_give_a_value_for_each_sample():
    class Mean:
        def local_values(self, key, psi, batch, energies):
            return energies.mean()

    training = vmc.Training(RING, Fields(), sampler=vmc.ExactSum(), objective=Mean())
    with pytest.raises(vmc.InputError, match="one value for each sample"):
        training.step(training.init(KEY))
