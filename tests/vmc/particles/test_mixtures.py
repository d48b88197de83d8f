"""Fermions beside bosons, against Kronecker products of the two kinds."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from fock import annihilators
from oracles import assert_converged, randomised, thorough
from our_matrix import our_matrix
from scipy import sparse

import vmc
from ansatz.core.updates import amplitude_ratios
from ansatz.core.wavefunction import bind
from vmc import ParticleHamiltonian, b, bdag, c, cdag, n, term
from vmc.exact.diagonalization import levels
from vmc.families.catalogue import built
from vmc.lattices import chain

pytestmark = pytest.mark.usefixtures("x64")


def holstein(sites=3, cap=2, ssh=0.0, **fermions):
    ring = chain(sites)
    operator = term(ring, "cdag c", -1, shell=1, add_conjugate=True)
    operator += term(ring, "bdag*b", 1.1, sites="all") + term(ring, "n n", 0.3, shell=1)
    operator += term(ring, "n*b - b", 0.7, sites="all", add_conjugate=True)
    for i, j in ring.bonds().tolist() if ssh else []:
        operator += ssh * (cdag(i) @ c(j) + cdag(j) @ c(i)) @ (b(i) + bdag(i))
    return ParticleHamiltonian(operator, ring, bosons="any", max_occupation=cap, **fermions)


@dataclasses.dataclass
class Dense:
    """c[spin][site] and b[site], on all fermions and then all bosons."""

    sites: int
    spins: int
    cap: int

    def __post_init__(self):
        c = annihilators(self.spins * self.sites, 2, are_fermions=True)
        b = annihilators(self.sites, self.cap + 1, are_fermions=False)
        c, self.b = (
            [sparse.kron(x, sparse.eye_array(b[0].shape[0]), "csr") for x in c],
            [sparse.kron(sparse.eye_array(c[0].shape[0]), x, "csr") for x in b],
        )
        self.c = [c[k : k + self.sites] for k in range(0, len(c), self.sites)]
        self.n = [self.hop(i, i) for i in range(self.sites)]

    def hop(self, i, j):
        return sum(own[i].T @ own[j] for own in self.c)

    def holstein(self, ssh=0.0):
        total = 0
        for i, x in enumerate(self.b):
            j = (i + 1) % self.sites
            bond = self.hop(i, j) + self.hop(j, i)
            total += -bond + 1.1 * x.T @ x + 0.3 * self.n[i] @ self.n[j]
            total += (0.7 * self.n[i] + ssh * bond) @ (x + x.T) - 0.7 * (x + x.T)
        return total

    def rows(self, numbers):
        counts = np.array([sum(x.T @ x for x in own).diagonal() for own in self.c]).T
        counts = counts if len(numbers) == self.spins else counts.sum(axis=1, keepdims=True)
        return (counts == numbers).all(axis=1)


def within(matrix, kept):
    return matrix[np.flatnonzero(kept)][:, np.flatnonzero(kept)].toarray()


@pytest.mark.parametrize(
    ("keys", "cap"),
    [({"electrons": [2, 1]}, 2), ({"particles": 2}, 3), ({"electrons": 2}, 1)],
    ids=["electrons", "spinless", "hard-core bosons"],
)
def test_holsteins_model_is_its_dense_matrix(keys, cap):
    hamiltonian, dense = (
        holstein(cap=cap, ssh=0.4, **keys),
        Dense(3, 1 + ("electrons" in keys), cap),
    )
    expected = within(dense.holstein(0.4), dense.rows(hamiltonian.space.numbers))
    expected = np.linalg.eigvalsh(expected)
    assert np.linalg.eigvalsh(our_matrix(hamiltonian)[0]) == pytest.approx(expected)
    assert vmc.diagonalize(hamiltonian).energy == pytest.approx(expected[0])


def test_a_mixture_keeps_the_number_of_its_bosons():
    ring, dense = chain(4), Dense(4, 1, 2)
    operator = sum(term(ring, x, -1, shell=1, add_conjugate=True) for x in ("cdag c", "bdag b"))
    operator += term(ring, "n*bdag*b", 1.5, sites="all")
    hamiltonian = ParticleHamiltonian(operator, ring, particles=2, bosons=3, max_occupation=2)
    hops = sum(dense.hop(i, i - 1) + dense.b[i].T @ dense.b[i - 1] for i in range(4))
    matrix = sum(1.5 * x @ b.T @ b for x, b in zip(dense.n, dense.b, strict=True)) - hops - hops.T
    kept = dense.rows([2]) & (sum(b.T @ b for b in dense.b).diagonal().round() == 3)
    expected = np.linalg.eigvalsh(within(matrix, kept))
    assert np.linalg.eigvalsh(our_matrix(hamiltonian)[0]) == pytest.approx(expected)


def test_the_sectors_of_momentum_hold_every_level():
    hamiltonian = holstein(particles=2)
    each = (levels(hamiltonian, vmc.Symmetry(momentum=k)) for k in range(3))
    found = sorted(level.energy for level in itertools.chain(*each))
    assert found == pytest.approx(np.linalg.eigvalsh(our_matrix(hamiltonian)[0]))


@thorough
def test_fast_updates_skip_the_bosons():
    hamiltonian = holstein(4, ssh=0.4, electrons=[2, 1])
    model, _ = built(hamiltonian, {"kind": "slater", "backflow": 4})
    configs = hamiltonian.space.random_configs(jax.random.key(0), 8)
    psi = bind(
        model, randomised(jax.jit(model.init)(jax.random.key(1), configs), 0.3), configs, None
    )
    moves, wanted = hamiltonian.elements.moves, (hamiltonian.elements.off_diagonal(configs) != 0).T
    moves = jax.tree.map(jax.numpy.asarray, moves)
    fast, plain = (
        jax.jit(amplitude_ratios)(each, configs, moves, wanted)
        for each in (psi, psi.without_fast_paths())
    )
    assert np.array(fast) == pytest.approx(np.array(plain), rel=2e-3, abs=1e-5)


@pytest.mark.slow
def test_the_defaults_end_at_the_ground_state_and_measure_it():
    dense = Dense(3, 2, 3)
    kept = dense.rows([1, 1])
    energies, states = np.linalg.eigh(within(dense.holstein(), kept))
    result = vmc.ground_state(holstein(cap=3, electrons=[1, 1]), progress=False)
    assert_converged(result, energies[0])
    own = {"x": b(0) + bdag(0), "cloud": n(0) @ (b(1) + bdag(1))}
    found = vmc.measure(result, operators=own, region=[0])
    x, number = dense.b[0] + dense.b[0].T, dense.b[0].T @ dense.b[0]
    for name, index, matrix in [
        ("x", (), x),
        ("cloud", (), dense.n[1] @ x),
        ("boson_density", 0, number),
        ("nn", (0, 1), dense.n[0] @ dense.n[1]),
        ("one_body_up", (0, 1), dense.hop(0, 1) / 2),
    ]:
        true = states[:, 0] @ within(matrix, kept) @ states[:, 0]
        assert np.array(found[name].exact)[index] == pytest.approx(true, abs=1e-8)
        assert np.array(found[name].value)[index] == pytest.approx(true, abs=0.01)
    for call in (vmc.spectrum, vmc.gfmc):
        with pytest.raises(vmc.InputError, match="beside bosons"):
            call(result)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"particles": 1, "bosons": 2, "max_occupation": 2}, "changes their number"),
        ({"particles": "any", "bosons": "any", "max_occupation": 2}, "need a fixed number"),
        ({"particles": 1, "bosons": "any"}, "needs max_occupation"),
        ({"electrons": 1, "max_occupation": 2}, 'give bosons = "any"'),
        ({"particles": 1}, 'give bosons = "any"'),
    ],
)
def test_a_mixture_that_cannot_be_is_refused(keys, words):
    with pytest.raises(vmc.InputError, match=words):
        ParticleHamiltonian(n(0) @ (b(0) + bdag(0)), 2, **keys)
