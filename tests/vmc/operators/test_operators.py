from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis, both_ways, kron_matrix, randomised, sector_matrix
from scipy import sparse

import ansatz
import vmc
from ansatz.core.wavefunction import bind
from vmc import Hamiltonian, InputError, Sm, Sp, Sx, Sy, Sz, X, Y, Z
from vmc.exact.diagonalization import sparse_bands
from vmc.operators.spin_estimator import SpinEstimator
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.basis import Basis


def engine_matrix(hamiltonian):
    with ThreadPoolExecutor(1) as pool:
        states = Basis(hamiltonian.space)
        bands = sparse_bands(hamiltonian, states, np.arange(len(states)), pool)
    return sparse.vstack(bands).toarray() + hamiltonian.constant * np.eye(len(states))


def random_operator(rng, n):
    total = rng.normal()
    for _ in range(4):
        term = complex(*rng.normal(size=2)) * Sz(rng.integers(n))
        for _ in range(rng.integers(4)):
            term = term @ [Sx, Sy, Sz, Sp, Sm][rng.integers(5)](rng.integers(n))
        total = total - term / 2
    return total


@pytest.mark.parametrize("levels", [2, 3, 4])
@pytest.mark.parametrize("seed", range(5))
def test_sums_products_and_adjoints_match_matrix_algebra(seed, levels):
    rng = np.random.default_rng(seed)
    a, b = random_operator(rng, 3), random_operator(rng, 3)
    dense_a, dense_b = kron_matrix(a, 3, levels), kron_matrix(b, 3, levels)
    for operator, dense in [(a + b, dense_a + dense_b), (a @ b, dense_a @ dense_b)]:
        for phase in (1, 1j):  # The Hermitian and the anti-Hermitian part.
            part = phase * operator + (phase * operator).dagger()
            hamiltonian = Hamiltonian(part, 3, (levels - 1) / 2, "any")
            expected = phase * dense + (phase * dense).conj().T
            np.testing.assert_allclose(engine_matrix(hamiltonian), expected, atol=1e-10)
            assert hamiltonian.infinite_temperature_energy == pytest.approx(
                np.diag(expected).mean()
            )


HAMILTONIANS = {
    "Y": Hamiltonian(Y(1), 3),
    "S+": Hamiltonian((0.3 + 1j) * Sp(0) + (0.3 - 1j) * Sm(0), 3),
    "Dzyaloshinskii-Moriya": Hamiltonian(Sx(0) @ Sy(2) - Sy(0) @ Sx(2), 3, total_sz=0.5),
    "many sites": Hamiltonian(X(0) @ Z(1) @ Y(2) @ X(3) @ X(4) @ Y(5) + 0.5 * X(0) @ Z(1) + 2),
    "diagonal": Hamiltonian(Z(0) @ Z(1) @ Z(2) - Z(1)),
    "spin 1": Hamiltonian(Sx(0) @ Sx(0) @ Sy(1) + Sz(2) @ Sz(2), spin=1),
}


@pytest.mark.parametrize(("name", "fast"), both_ways(HAMILTONIANS))
def test_local_energies_of_a_complex_state_match_dense_algebra(name, fast, x64):
    hamiltonian = HAMILTONIANS[name]
    matrix, configs = sector_matrix(hamiltonian)
    rbm = ansatz.RBM(dtype="complex128", spin=hamiltonian.space.spin)
    params = randomised(jax.eval_shape(rbm.init, jax.random.key(0), configs), 0.3)
    model = ansatz.SignRule(rbm if fast else rbm.apply, np.arange(hamiltonian.n_sites))
    psi = np.exp(jax.jit(model.apply)(params, configs))
    estimator = SpinEstimator(hamiltonian.elements)
    energies = jax.jit(SpinEstimator.__call__)(estimator, bind(model, params, configs, 5), configs)
    np.testing.assert_allclose(energies, matrix @ psi / psi, rtol=1e-9, atol=1e-12)


def test_the_network_sees_only_nonzero_elements_and_bounded_chunks(x64):
    hamiltonian = vmc.models.heisenberg(vmc.lattices.chain(8))
    configs, batches = basis(8, total_sz=0), []

    def spy(params, s):
        jax.debug.callback(lambda s: batches.append(np.asarray(s)), s)
        return s @ params

    psi = bind(spy, jnp.arange(8.0) / 10, configs, 7)
    jax.effects_barrier()
    batches.clear()
    jax.block_until_ready(SpinEstimator(hamiltonian.elements)(psi, jnp.asarray(configs)))
    jax.effects_barrier()
    antiparallel = (configs != np.roll(configs, 1, axis=1)).sum()
    assert max(map(len, batches)) <= 7
    assert 0 <= sum(map(len, batches)) - len(configs) - antiparallel < 7
    assert all((batch.sum(axis=1) == 0).all() for batch in batches)


@pytest.mark.parametrize(
    ("n", "spin", "total_sz"), [(6, 0.5, 1), (5, 1, -2), (4, 1.5, 0), (3, 1, None)]
)
def test_a_space_lists_counts_and_draws_its_own_states(n, spin, total_sz):
    space = SpinSpace(n, spin, total_sz)
    expected = basis(n, space.levels, total_sz)
    assert space.dimension == len(expected)
    np.testing.assert_array_equal(space.all_configs(), expected)
    drawn = np.asarray(space.random_configs(jax.random.key(0), 4000))
    np.testing.assert_array_equal(np.unique(drawn, axis=0), expected)


def test_the_default_sector_follows_from_conservation():
    hopping = X(0) @ X(1) + Y(0) @ Y(1)
    assert Hamiltonian(hopping, 3).space.total_sz == 0.5
    assert (Hamiltonian(hopping, 3) + X(2)).space.total_sz is None
    assert vmc.diagonalize(hopping + 2 * Z(0) + 2 * Z(1)).total_sz == -1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Hamiltonian(Z(0) + 2 * Sp(1)), r"not Hermitian: the term 2 \* Sp\(1\)"),
        (lambda: Hamiltonian(X(0) @ Z(0)), r"not Hermitian: the term 1 \* X\(0\) @ Z\(0\)"),
        (lambda: Hamiltonian(Z(0) + np.inf * X(1)), r"inf \* X\(1\) is not finite"),
        (lambda: Hamiltonian(Z(0) + X(0) @ X(1), total_sz=0), r"X\(0\) @ X\(1\) leaves it"),
        (
            lambda: Hamiltonian(Z(0) @ Z(2), total_sz=0),
            "total_sz = 0 is impossible.*total_sz = 0.5",
        ),
        (lambda: Hamiltonian(Z(1), total_sz=7), "Use total_sz = 1 "),
        (lambda: Hamiltonian(Z(4), 3), "site 4, but the sites are 0 to 2"),
        (lambda: Hamiltonian(X(0), spin=1), "Use Sx"),
        (lambda: Hamiltonian(Sx(0), spin=0.7), "spin = 0.7"),
        (lambda: X(-1), "names no site"),
        (lambda: vmc.models.haldane_shastry(vmc.lattices.chain(6, False)), "on a ring"),
        (lambda: vmc.models.long_range_ising(vmc.lattices.chain(1000), h=1, alpha=1), "limit"),
    ],
)
def test_bad_hamiltonians_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
