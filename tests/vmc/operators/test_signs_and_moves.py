"""Sign rules, moves and default models follow from the Hamiltonian."""

import numpy as np
import pytest
from oracles import basis, sector_matrix
from scipy.sparse import csgraph

import vmc
from vmc import Hamiltonian, InputError, Sm, Sp, X, Y, Z
from vmc.families.family import Need
from vmc.families.rbm import RBMFamily
from vmc.lattices import chain, edge_list, square, triangular
from vmc.models import heisenberg, ising, j1j2, long_range_heisenberg, xxz
from vmc.operators.signs import choose_signs

twisted = sum(np.exp(1j * (i + 1)) * Sp(i) @ Sm(i + 1) for i in range(4))
SIGN_FREE = {
    "antiferromagnet": heisenberg(chain(6)),
    "ferromagnet": heisenberg(chain(5), J=-1),
    "ferromagnetic J2": j1j2(chain(6), J2=-0.4),
    "spin 1": xxz(chain(4), delta=2, spin=1),
    "negative field": ising(chain(5), h=-1, J=-1),
    "field along y": Hamiltonian(sum(Z(i) @ Z(i + 1) + Y(i) - 0.3 * X(i) for i in range(3))),
    "twisted exchange": Hamiltonian(twisted + twisted.dagger(), total_sz=0.5),
    "plaquettes": Hamiltonian(X(0) @ X(1) @ X(2) + X(1) @ X(2) @ X(3) + Z(1)),
}


@pytest.mark.parametrize("name", SIGN_FREE)
def test_the_automatic_rule_makes_every_element_negative(name):
    signs = choose_signs(SIGN_FREE[name], "auto")
    matrix, configs = sector_matrix(SIGN_FREE[name])
    phases = np.exp(0.5j * configs @ (signs.angles or np.zeros(configs.shape[1])))
    rotated = phases.conj()[:, None] * (matrix - np.diag(np.diag(matrix))) * phases
    assert signs.positive
    np.testing.assert_allclose(rotated, -abs(rotated), atol=1e-12)


@pytest.mark.parametrize(
    "hamiltonian",
    [heisenberg(chain(5)), j1j2(square(4), J2=0.01), long_range_heisenberg(chain(6), alpha=2)],
)
def test_frustration_gets_a_complex_model(hamiltonian):
    assert default_rbm(hamiltonian).dtype == "complex64"


@pytest.mark.parametrize(
    ("hamiltonian", "cosine"), [(j1j2(square(4), J2=0.5), -1), (heisenberg(triangular(6)), -0.5)]
)
def test_marshall_and_120_degrees_are_found(hamiltonian, cosine):
    i, j = hamiltonian.lattice.bonds().T
    angles = np.array(choose_signs(hamiltonian, "auto").angles)
    np.testing.assert_allclose(np.cos(angles[i] - angles[j]), cosine)


@pytest.mark.parametrize("rule", ["marshall", "120", [0.0, 1.0]])
def test_a_rule_that_does_not_fit_is_refused(rule):
    with pytest.raises(InputError, match="sign_rule"):
        choose_signs(heisenberg(triangular(4)), rule)


def test_biases_are_dropped_only_under_spin_inversion():
    even = ising(chain(4), h=1)
    cases = [even, even + 0.1 * Z(0), heisenberg(chain(4), total_sz=1)]
    assert [default_rbm(h).bias for h in cases] == [False, True, True]


@pytest.mark.parametrize(
    "hamiltonian",
    [
        ising(chain(4), h=1),
        heisenberg(edge_list([[0, 3], [1, 4]], 6)),
        heisenberg(chain(4), spin=1, total_sz=1),
        heisenberg(chain(3), spin=1.5, total_sz="any"),
    ],
)
def test_automatic_moves_reach_the_whole_space_and_no_more(hamiltonian):
    space, moves = hamiltonian.space, hamiltonian.markov_chain("auto", 1, None).kernel.moves
    states = basis(space.n_sites, space.levels, space.total_sz)
    joined = np.zeros((len(states), len(states)), bool)
    for move in range(len(moves)):
        reached = np.asarray(moves.change(states, np.full(len(states), move)).apply(states))
        matches = (reached[:, None] == states).all(axis=-1)
        assert matches.any(axis=1).all()
        joined |= matches
    assert (joined == joined.T).all()
    assert csgraph.connected_components(joined)[0] == 1


def test_a_hamiltonian_that_flips_pairs_gets_pair_moves():
    hamiltonian = Hamiltonian(sum(X(i) @ X(i + 1) + vmc.Z(i) for i in range(3)))
    moves = hamiltonian.markov_chain("auto", 1, None).kernel.moves
    assert np.bincount((moves.shifts != 0).sum(axis=1)).tolist() == [0, 4, 3]


def default_rbm(hamiltonian):
    return RBMFamily().filled(Need(hamiltonian, choose_signs(hamiltonian, "auto")))
