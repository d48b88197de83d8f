import itertools

import numpy as np
import pytest
from oracles import embed, kron_matrix

import vmc
from vmc import InputError, lattices


@pytest.mark.parametrize("size", range(3, 9))
@pytest.mark.parametrize(
    ("kind", "axes", "per_cell", "coordination"),
    [
        ("chain", 1, 1, 2),
        ("square", 2, 1, 4),
        ("triangular", 2, 1, 6),
        ("honeycomb", 2, 2, 3),
        ("kagome", 2, 3, 4),
        ("cubic", 3, 1, 6),
        ("shuriken", 2, 6, 4),
        ("pyrochlore", 3, 4, 6),
    ],
)
def test_every_site_has_its_coordination(kind, axes, per_cell, coordination, size):
    lattice = getattr(lattices, kind)([size] * axes)
    assert lattice.n_sites == per_cell * size**axes
    assert np.bincount(lattice.bonds().ravel()).tolist() == [coordination] * lattice.n_sites


def test_shells_and_open_axes():
    cylinder = lattices.square([3, 5], periodic=[False, True])
    assert [len(cylinder.bonds(shell)) for shell in (1, 2)] == [25, 20]
    np.testing.assert_allclose(lattices.triangular(6).shell_distances[:3], [1, 3**0.5, 2])


@pytest.mark.parametrize("seed", range(8))
def test_minimum_images_of_skewed_cells_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    vectors = np.array([[1, 0], [rng.uniform(-3, 3), rng.uniform(0.5, 1)]])
    extent = rng.integers(1, 8, 2) + np.array([1, 0])
    lattice = lattices.unit_cell(vectors, extent, basis=rng.uniform(0, 0.4, (2, 2)))
    pairs, distances = lattice.pairs()
    shifts = np.array(list(itertools.product(range(-25, 26), repeat=2))) * extent @ vectors
    direct = lattice.positions[pairs[:, 1]] - lattice.positions[pairs[:, 0]]
    np.testing.assert_allclose(distances, np.linalg.norm(direct[:, None] + shifts, axis=-1).min(1))


def test_an_axis_of_length_one_joins_each_site_to_its_own_image():
    ring = [[0, 1], [1, 2], [2, 3], [3, 0]]
    assert sorted(lattices.square([1, 4], double_bonds=False).bonds().tolist()) == ring
    every = lattices.square([1, 4], double_bonds=True).bonds().tolist()
    assert sorted(every) == sorted(ring + [[site, site] for site in range(4)])


def test_an_axis_of_length_two_counts_once_or_twice():
    zz = embed("Z", 0, 2) @ embed("Z", 1, 2)
    single = vmc.models.ising(lattices.chain(2, double_bonds=False), h=0)
    double = vmc.models.ising(lattices.chain(2, double_bonds=True), h=0)
    np.testing.assert_allclose(kron_matrix(single.operator, 2), -zz)
    np.testing.assert_allclose(kron_matrix(double.operator, 2), -2 * zz)
    assert lattices.chain(2, double_bonds=True).bonds().tolist() == [[0, 1], [1, 0]]


def test_directed_bonds_commute_with_translation():
    matrix = kron_matrix(sum(vmc.Z(i) @ vmc.X(j) for i, j in lattices.chain(5).bonds()), 5)
    translation = np.eye(32)[np.arange(32).reshape([2] * 5).transpose(1, 2, 3, 4, 0).ravel()]
    np.testing.assert_allclose(matrix @ translation, translation @ matrix)


def test_an_edge_list_keeps_its_directions_and_measures_paths():
    lattice = lattices.edge_list([[1, 0], [1, 2], [2, 3]], n_sites=5)
    assert lattice.bonds().tolist() == [[1, 0], [1, 2], [2, 3]]
    assert lattice.bonds(2).tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lattices.square([4]), "extent = .4. has 1 entries"),
        (lambda: lattices.square([4, 0]), r"extent = \[4, 0\]"),
        (lambda: lattices.square([4, 4], [True]), "periodic"),
        (lambda: lattices.cubic(10**6), "past the limit of 4,096"),
        (lambda: lattices.chain(3).bonds(2), "shell = 2 does not exist"),
        (lambda: lattices.edge_list([[1, 1]]), "to itself"),
        (lambda: lattices.edge_list([[0, 5]], 3), "site 5"),
        (lambda: lattices.unit_cell([[1, 0], [2, 0]], 2), "linearly independent"),
        (lambda: lattices.unit_cell([[1]], 3, [[0], [1]]), "two sites in one place"),
    ],
)
def test_bad_lattices_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("lattice", "sites", "coordination"),
    [
        (lambda: lattices.square([[5, 5], [-5, 5]]), 50, 4),
        (lambda: lattices.triangular([[4, 4], [-4, 8]]), 48, 6),
        (lambda: lattices.kagome([[2, 2], [-2, 4]]), 36, 4),
        (lambda: lattices.pyrochlore(2, cell="cubic"), 128, 6),
    ],
)
def test_tilted_clusters(lattice, sites, coordination):
    assert np.bincount(lattice().bonds().ravel()).tolist() == [coordination] * sites


def test_a_torus_is_the_same_for_any_choice_of_its_periods():
    tori = [lattices.square(periods) for periods in ([[3, 1], [-1, 3]], [[10, 0], [3, 1]])]
    energies = [vmc.diagonalize(vmc.models.heisenberg(torus)).energy for torus in tori]
    ring = sum(
        spin(i) @ spin((i + step) % 10)
        for i in range(10)
        for step in (1, 3)
        for spin in (vmc.Sx, vmc.Sy, vmc.Sz)
    )
    assert energies == pytest.approx([vmc.diagonalize(ring).energy] * 2)


@pytest.mark.parametrize(
    ("extent", "periodic", "message"),
    [
        ([[2, 2], [1, 1]], True, "spans no cluster"),
        ([[3, 1], [-1, 3]], False, "Only a periodic axis may be tilted"),
    ],
)
def test_bad_periods_are_refused(extent, periodic, message):
    with pytest.raises(InputError, match=message):
        lattices.square(extent, periodic)
