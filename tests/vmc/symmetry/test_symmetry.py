"""Groups and sectors, against dense matrices."""

import numpy as np
import pytest
from oracles import further, sector_matrix

import vmc
from vmc import InputError, Symmetry, X, Y, Z, lattices
from vmc.models import heisenberg, ising, j1j2
from vmc.symmetry.quantum_numbers import Symmetries

AUTO = Symmetry(momentum="auto", point_group="auto", spin_inversion="auto")


@pytest.mark.parametrize(
    ("lattice", "size"),
    [
        (lambda: lattices.chain(7), 14),
        (lambda: lattices.chain(7, periodic=False), 2),
        (lambda: lattices.square(4), 16 * 8),
        (lambda: lattices.square([4, 6]), 24 * 4),
        (lambda: lattices.square(4, periodic=False), 8),
        (lambda: lattices.square(4, periodic=[True, False]), 4 * 4),
        (lambda: lattices.square([[3, 1], [-1, 3]]), 10 * 4),
        (lambda: lattices.triangular(6), 36 * 12),
        (lambda: lattices.triangular(4, periodic=False), 4),
        (lambda: lattices.honeycomb(3), 9 * 12),
        (lambda: lattices.kagome(3), 9 * 12),
        (lambda: lattices.shuriken(2), 4 * 8),
        (lambda: lattices.cubic(3), 27 * 48),
        (lambda: lattices.pyrochlore(2), 8 * 48),
        (lambda: lattices.unit_cell([[1, 0]], 5, [[0, 0], [0, 1]]), 5 * 4),
        (lambda: lattices.edge_list([[0, 1], [1, 2]]), 1),
    ],
)
def test_space_groups_have_their_size_and_keep_the_bonds(lattice, size):
    lattice = lattice()
    group = Symmetries(ising(lattice, h=1), [AUTO]).group
    assert len(group) == 2 * size
    bonds = np.zeros((lattice.n_sites,) * 2, bool)
    bonds[*lattice.bonds().T] = bonds[*lattice.bonds().T[::-1]] = True
    assert all((bonds[np.ix_(g, g)] == bonds).all() for g in group.permutations)


def as_matrix(configs, images):
    return (images[:, None] == configs).all(axis=-1).astype(float)


@pytest.mark.parametrize(
    "hamiltonian",
    [
        lambda: j1j2(lattices.chain(8), J2=0.4),
        lambda: heisenberg(lattices.chain(4), spin=1),
        lambda: ising(lattices.square([2, 3], [False, True]), h=0.8),
        lambda: heisenberg(lattices.square([[2, 2], [-2, 2]])),
        further(lambda: heisenberg(lattices.triangular(3))),
    ],
)
def test_sectors_fill_the_space_and_match_dense_projectors(hamiltonian):
    hamiltonian = hamiltonian()
    matrix, configs = sector_matrix(hamiltonian)
    symmetries, total = Symmetries(hamiltonian, [AUTO]), 0
    group = symmetries.group
    operators = np.array([as_matrix(configs, group.images(g, configs)) for g in range(len(group))])
    for sector in symmetries.refinements(AUTO):
        projector = np.tensordot(sector.characters.conj(), operators, 1) / len(sector.members)
        total = total + projector
        weights, vectors = np.linalg.eigh(projector)
        states = vectors[:, weights > 0.5]
        assert sector.is_empty(hamiltonian.space) == (not states.size)
        if states.size:
            found = vmc.diagonalize(hamiltonian, Symmetry.of(sector))
            lowest = np.linalg.eigvalsh(states.conj().T @ matrix @ states)[0]
            assert found.energy == pytest.approx(lowest, abs=1e-9)
            np.testing.assert_allclose(projector @ found.amplitudes, found.amplitudes, atol=1e-9)
    np.testing.assert_allclose(total, np.eye(len(configs)), atol=1e-9)


def test_a_magnon_of_momentum_k_goes_as_exp_ikx():
    magnon = vmc.diagonalize(heisenberg(lattices.chain(6), total_sz=2), Symmetry(momentum=1))
    amplitudes = magnon.amplitudes[np.argsort(magnon.configs.argmin(axis=1))]
    np.testing.assert_allclose(amplitudes / amplitudes[0], np.exp(1j * np.pi / 3 * np.arange(6)))


@pytest.mark.filterwarnings("ignore:total_sz was not given")
def test_auto_leaves_out_what_the_hamiltonian_breaks():
    ring = lattices.chain(6)
    chiral = heisenberg(ring) + sum(X(i) @ Y(j) - Y(i) @ X(j) for i, j in ring.bonds())
    assert len(Symmetries(chiral, [AUTO]).group) == 6
    assert len(Symmetries(ising(ring, h=1) + Z(0), [AUTO]).group) == 2


RING = heisenberg(lattices.chain(4))


@pytest.mark.parametrize(
    ("hamiltonian", "keys", "message"),
    [
        (RING, {"momentum": [0, 0]}, r"each periodic axis, from \[0\] to \[3\]"),
        (RING, {"momentum": 3.14}, "whole number"),
        (RING, {"point_group": {"mirror": 1}}, "Use one of: reflection"),
        (RING, {"momentum": 1, "point_group": {"reflection": 1}}, r"not exist.*momentum = \[0\]"),
        (RING, {"momentum": 0, "point_group": {"reflection": -1}}, "no state.*reflection = 1"),
        (RING + Z(0) @ Z(1), {"momentum": 0}, "breaks the translations"),
        (RING + Z(0) @ Z(1), {"point_group": {"reflection": 1}}, "breaks reflection"),
        (heisenberg(lattices.chain(5)), {"spin_inversion": 1}, "total_sz = 0.5"),
        (heisenberg(lattices.chain(4, False)), {"momentum": 0}, "no periodic axis"),
    ],
)
def test_a_sector_that_does_not_fit_is_refused_with_the_choices(hamiltonian, keys, message):
    with pytest.raises(InputError, match=message):
        vmc.diagonalize(hamiltonian, Symmetry(**keys))
