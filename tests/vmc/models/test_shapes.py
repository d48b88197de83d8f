"""Twists of spins, named cylinders and layers, against what is written out by hand."""

import itertools

import numpy as np
import pytest
from oracles import assert_converged, basis, embed, sector_matrix

import vmc
from vmc.lattices import chain, kagome, square, triangular
from vmc.lattices.zone import wave_vectors, zone_path
from vmc.models import heisenberg, j1j2, xxz

pytestmark = pytest.mark.usefixtures("x64")


def levels_of(hamiltonian):
    return np.linalg.eigvalsh(sector_matrix(hamiltonian)[0])


def test_a_twist_of_spins_is_a_turn_on_the_bonds_across_the_boundary():
    sites, angle, matrix = 7, 0.9, 0
    for i, (step, J) in itertools.product(range(sites), {1: 1, 2: 0.4}.items()):
        j, phase = (i + step) % sites, np.exp(1j * angle * (i + step >= sites))
        flip = J / 2 * phase * embed("Sp", i, sites) @ embed("Sm", j, sites)
        matrix += flip + flip.conj().T + J * embed("Sz", i, sites) @ embed("Sz", j, sites)
    kept = basis(sites).sum(axis=1) == 1
    twisted = j1j2(chain(sites).twisted(angle), J2=0.4, total_sz=0.5)
    assert levels_of(twisted) == pytest.approx(np.linalg.eigvalsh(matrix[np.ix_(kept, kept)]))
    added = heisenberg(twisted.lattice, total_sz=0.5) + vmc.term(
        twisted.lattice, "S.S", 0.4, shell=2
    )
    assert levels_of(added) == pytest.approx(levels_of(twisted))


@pytest.mark.parametrize("extent", [[4, 2], [3, 2], [5, 1]])
def test_each_joining_of_two_spins_takes_its_own_share_of_a_twist(extent):
    twist, sites, matrix = np.array([0.5, 1.1]), int(np.prod(extent)), 0
    steps = {(1, 0): (1, 0), (0, 1): (1, 0), (3, 1): (0.4, 0.3)}  # With J and D along z.
    for cell, (step, (J, D)) in itertools.product(np.ndindex(*extent), steps.items()):
        laps, other = np.divmod(np.add(cell, step), extent)
        i, j = (np.ravel_multi_index(each, extent) for each in (cell, other))
        up, down = embed("Sp", i, sites), embed("Sm", j, sites)
        flip = (J + 1j * D) * np.exp(1j * laps @ twist) * (up @ down + down @ up) / 4
        matrix += flip + flip.conj().T + J * embed("Sz", i, sites) @ embed("Sz", j, sites)
    lattice = square(extent, double_bonds=True).twisted(twist.tolist())
    further = vmc.term(lattice, "S.S", 0.4, displacement=[3, 1])
    further += vmc.term(lattice, "Sx Sy - Sy Sx", 0.3, displacement=[3, 1])
    kept = basis(sites).sum(axis=1) == sites % 2
    found = levels_of(heisenberg(lattice, total_sz=sites % 2 / 2) + further)
    assert found == pytest.approx(np.linalg.eigvalsh(matrix[np.ix_(kept, kept)]))


def test_the_wave_vectors_of_layers_tell_their_sum_from_their_difference():
    crystal = square([4, 2], double_bonds=True).layered(2).crystal
    waves = np.exp(1j * wave_vectors(crystal) @ crystal.positions.T)
    assert waves.conj() @ waves.T == pytest.approx(16 * np.eye(16), abs=1e-9)
    assert len(zone_path(crystal, wave_vectors(crystal))["corners"]) == 8


def test_the_stiffness_of_the_xy_ring_is_that_of_free_fermions():
    def energy(angle):
        return vmc.diagonalize(xxz(chain(10).twisted(angle), Jxy=1, Jz=0, total_sz=0)).energy

    assert energy(0.8) == pytest.approx(-np.cos(0.08) / np.sin(np.pi / 10))


@pytest.mark.slow
def test_a_twisted_magnet_ends_at_its_ground_state():
    hamiltonian = heisenberg(square([3, 4]).twisted([0, 0.6]))
    result = vmc.ground_state(hamiltonian, progress=False)
    assert_converged(result, vmc.diagonalize(hamiltonian).energy)


def test_xxz_is_the_same_by_either_pair_of_keys():
    by_ratio, by_parts = xxz(chain(5), J=2, delta=0.3), xxz(chain(5), Jxy=2, Jz=0.6)
    assert levels_of(by_parts) == pytest.approx(levels_of(by_ratio))
    with pytest.raises(vmc.InputError, match="either delta and J, or both"):
        xxz(chain(5), delta=1, Jz=1)


@pytest.mark.parametrize(
    ("build", "name", "around", "sites", "neighbours"),
    [
        (triangular, "YC6", 6, 6, 6),
        (triangular, "XC4", 2 * np.sqrt(3), 4, 6),
        (triangular, "yc5-1", np.sqrt(21), 5, 6),
        (kagome, "YC8", 8, 12, 4),
        (kagome, "XC8", 4 * np.sqrt(3), 12, 4),
        (kagome, "YC8-2", np.sqrt(52), 12, 4),
    ],
)
def test_a_named_cylinder_has_its_circumference(build, name, around, sites, neighbours):
    lattice = build(6, cylinder=name)
    crystal, counts = lattice.crystal, np.bincount(lattice.bonds().ravel())
    circumference = np.linalg.norm(crystal.periods[1] @ crystal.vectors) / lattice.bond_length(1)
    assert circumference == pytest.approx(around) and lattice.n_sites == 6 * sites
    # Both ends are open, and the middle is whole.
    assert counts.max() == neighbours and 0 < (counts < neighbours).sum() <= 3 * sites


def test_the_xc4_cylinder_has_the_bonds_of_a_rolled_sheet():
    lattice = triangular(3, cylinder="XC4")
    steps = lattice.positions[:, None] - lattice.positions
    laps = np.array([-1, 0, 1])[:, None, None, None] * np.array([0, 2 * np.sqrt(3)])
    joined = np.isclose(np.linalg.norm(steps + laps, axis=-1), 1).any(axis=0)
    assert sorted(np.sort(lattice.bonds()).tolist()) == np.argwhere(np.triu(joined)).tolist()


def test_layers_of_spins_are_a_ladder():
    both = chain(4).layered(2)
    ladder = heisenberg(both, total_sz=0) + vmc.term(both, "S.S", 1, layer=[0, 1])
    plain = heisenberg(square([4, 2], periodic=[True, False]), total_sz=0)
    assert levels_of(ladder) == pytest.approx(levels_of(plain))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: triangular(4, cylinder="XC5"), "does not close"),
        (lambda: kagome([4, 4], cylinder="YC8"), "extent as one number"),
        (lambda: vmc.term(chain(4).layered(2), "S.S", 1, layer=[0, 2]), "layers = 2"),
        (lambda: heisenberg(chain(6).twisted(1), field=[1, 0, 0]), "changes the total Sz"),
    ],
)
def test_shapes_that_cannot_be_are_refused(build, words):
    with pytest.raises(vmc.InputError, match=words):
        build()
