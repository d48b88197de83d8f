"""Short and twisted axes: H holds every term and phase that was written, or is refused."""

import itertools
import json

import numpy as np
import pytest
import tomli_w
from fock import fock_matrix
from oracles import kron_matrix
from random_models import annihilators, lowest, shells, spin_operators

import vmc
from vmc import InputError, ParticleHamiltonian, c, cdag, lattices, models, term
from vmc.config.derived_operators import summed_term
from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.writing import Writer
from vmc.lattices import chain, square
from vmc.models.terms import places

BOTH_CURES = "double_bonds = true.*double_bonds = false"
HOP = {"operators": "cdag c", "coupling": -1, "add_conjugate": True}
RING = [[i, (i + 1) % 12] for i in range(12)]
ANTIPERIODIC = {"kind": "chain", "extent": [12], "twist": "pi"}
TORUS = {"kind": "square", "extent": [4, 2]}
TILTED = {"kind": "triangular", "extent": [[3, 0], [-1, 2]]}
THIN = {"kind": "square", "extent": [6, 1], "twist": [0, 1]}
FREE = {"model": "t_v", "V": 0, "particles": 3}
SECOND_HOPS = {"model": "hubbard", "U": 4, "t2": 0.5, "electrons": "any"}


def built(lattice, hamiltonian):
    return build_hamiltonian({"lattice": lattice, "hamiltonian": hamiltonian}).hamiltonian


def hops(*tables):
    return {"particles": 6, "terms": [HOP | table for table in tables]}


@pytest.mark.parametrize(
    ("lattice", "hamiltonian", "energy"),
    [
        (THIN | {"double_bonds": True}, FREE, -7.241814),
        (TILTED | {"double_bonds": True}, SECOND_HOPS, -17.435693),
        (TILTED | {"double_bonds": "nearest"}, SECOND_HOPS, -15.435693),
        (TORUS | {"double_bonds": True}, {"model": "heisenberg"}, -6.934333),
        (TORUS | {"double_bonds": False}, {"model": "heisenberg"}, -4.820089),
        (ANTIPERIODIC, hops({"sites": RING}), -7.727407),
        (ANTIPERIODIC, hops({"sites": "pairs", "within": 1}), -7.727407),
        (ANTIPERIODIC | {"own_phases": True}, hops({"sites": RING}), -7.464102),
        (
            ANTIPERIODIC | {"own_phases": False},
            hops({"sites": RING[:-1]}, {"sites": RING[-1]}),
            -7.727407,
        ),
        (
            ANTIPERIODIC | {"own_phases": True},
            hops({"sites": RING, "couplings": [1] * 11 + [-1]}),
            -7.727407,
        ),
    ],
)
def test_the_energy_is_that_of_the_terms_as_written(lattice, hamiltonian, energy, command):
    config = tomli_w.dumps({"lattice": lattice, "hamiltonian": hamiltonian})
    run = command("exact", config, "--json")
    assert json.loads(run.stdout)["energy"] == pytest.approx(energy, abs=1e-6)
    assert "warning" not in run.stderr


def spins(*tables, **keys):
    return {"terms": list(tables), **keys}


WIDE = {"kind": "square", "extent": [4, 4]}
ISING = {"model": "ising", "h": 1}
TOO_NEAR = {"sites": "pairs", "within": 0.9}
BLOCKADE = [{"operators": "n n", "shell": 1, "equals": 0}]


@pytest.mark.parametrize(
    ("lattice", "hamiltonian", "message"),
    [
        (TORUS, {"model": "heisenberg"}, BOTH_CURES),
        (TORUS, {"model": "rotors"}, BOTH_CURES),
        (TORUS | {"twist": [0, 1]}, FREE, BOTH_CURES),
        (TORUS | {"without": [0]}, {"model": "heisenberg"}, BOTH_CURES),
        (THIN, FREE, "own periodic image.*" + BOTH_CURES),
        ({"kind": "chain", "extent": [4]}, SECOND_HOPS, "shell 2.*" + BOTH_CURES),
        (WIDE, spins({"operators": "S.S", "shell": 3}), BOTH_CURES),
        (WIDE | {"extent": [3, 6]}, spins({"operators": "S.S", "shell": 3}), BOTH_CURES),
        (WIDE | {"extent": [6, 1]}, spins({"operators": "S.S", "shell": 2}), BOTH_CURES),
        (
            WIDE | {"extent": [6, 1]},
            spins({"operators": "ring", "sites": "plaquettes"}),
            BOTH_CURES,
        ),
        ({"kind": "edge_list", "edges": [[0, 1], [1, 0]]}, ISING, BOTH_CURES),
        (TORUS | {"twist": [1, 1], "double_bonds": False}, FREE, "axis 2.*double_bonds = true"),
        (THIN | {"double_bonds": "nearest"}, FREE, "axis 2.*double_bonds = true"),
        (WIDE | {"twist": [0, 1]}, hops({"direction": 0}), "No term feels the twist of axis 2"),
        (ANTIPERIODIC, hops({"sites": RING[:-1]}), "No term feels the twist of axis 1"),
        (ANTIPERIODIC, hops({"operators": "n n", "shell": 1}), "No term feels"),
        (ANTIPERIODIC, hops({"sites": RING[-1]}), "own_phases = false.*own_phases = true"),
        (ANTIPERIODIC, hops({"sites": RING, "couplings": [1] * 11 + [-1]}), "own_phases = false"),
        (ANTIPERIODIC, hops({"sites": RING, "coupling": [1, 1]}), "own_phases = false"),
        (ANTIPERIODIC, hops({"sites": [0, 6]}), "equally near both ways"),
        (ANTIPERIODIC, hops({"sites": "pairs"}), "equally near both ways.*within"),
        (WIDE | {"own_phases": True}, FREE, "there is none"),
        (THIN | {"double_bonds": True}, hops({"operators": "c cdag", "shell": 1}), "order matters"),
        (WIDE, spins({"operators": "S.S"} | TOO_NEAR), "within = 0.9 keeps no place.* 1 apart"),
        (WIDE, ISING | {"constraints": [{"operators": "n n", "equals": 0} | TOO_NEAR]}, "no place"),
        (
            WIDE,
            ISING | {"constraints": BLOCKADE, "moves": [{"operators": "X X"} | TOO_NEAR]},
            "no place",
        ),
        (
            WIDE,
            ISING | {"constraints": BLOCKADE, "moves": [{"operators": "Z", "sites": "all"}]},
            "changes no spin",
        ),
        (
            {"kind": "sites", "n_sites": 3},
            spins({"operators": "Z Z", "sites": "pairs"}),
            "No place",
        ),
        (WIDE, spins({"operators": "Z Z", "sites": "pairs", "sublattice": 1}), "does not fit"),
        (WIDE, ISING | {"disorder": {"dilution": 0.01}}, "none of the 16 sites.*0.0625"),
    ],
)
def test_what_is_ambiguous_or_has_no_effect_is_refused(lattice, hamiltonian, message):
    with pytest.raises(InputError, match=message):
        built(lattice, hamiltonian)


def test_python_refuses_a_twist_that_no_term_feels_once_h_is_whole():
    torus = square(3).twisted([0, 1])
    along_x = ParticleHamiltonian(term(torus, **HOP, direction=0), torus, particles=1)
    with pytest.raises(InputError, match="No term feels"):
        vmc.diagonalize(along_x)
    whole = along_x + term(torus, **HOP, direction=90)
    assert vmc.diagonalize(whole).energy == pytest.approx(-2 - 2 * np.cos(1 / 3))


def test_a_term_needs_no_choice_if_it_keeps_no_doubtful_bond():
    legs = sorted([2 * x + y, (2 * x + y + 2) % 8] for x in range(4) for y in range(2))
    assert sorted(places(square([4, 2]), direction=0).sites.tolist()) == legs
    assert len(places(square([4, 2]), sites="pairs").sites) == 28
    assert len(places(square([4, 2], double_bonds=True), sites="pairs").sites) == 28


def test_measuring_needs_no_choice():
    hamiltonian = models.long_range_heisenberg(square([3, 2]), alpha=2)
    total, count = summed_term(hamiltonian, {"operators": "Z Z", "shell": 1})
    mean = total / count
    assert sum(each.coupling for each in mean.terms) == pytest.approx(1)
    assert len(mean.terms) == 12


@pytest.mark.parametrize("extent", [[5, 1], [2, 2], [3, 2], [1, 1], [1, 3]])
@pytest.mark.parametrize("kind", ["square", "triangular", "honeycomb"])
def test_each_shell_is_that_of_the_endless_lattice_folded_on_the_torus(kind, extent):
    keys = {"kind": kind, "extent": extent, "twist": [0.7, -1.9]}
    lattice = getattr(lattices, kind)(extent, double_bonds=True).twisted(keys["twist"])
    for number, shell in enumerate(shells(keys, True)[:3], 1):
        found, expected = np.zeros((2, lattice.n_sites, lattice.n_sites), complex)
        for coupling, ((_, i), (_, j)) in term(lattice, "cdag c", "1 / r", shell=number).terms:
            found[i, j] += coupling
        for i, j, length, phase in shell:
            expected[i, j] += phase / length
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_lattice_that_has_lost_sites_keeps_the_images_of_the_others():
    lattice = square([4, 1], double_bonds=True).without([1])
    assert sorted(lattice.bonds().tolist()) == [[0, 0], [1, 1], [1, 2], [2, 0], [2, 2]]
    lengths = {each.coupling for each in term(lattice, "Z Z", "r**2", shell=2).terms}
    np.testing.assert_allclose([*lengths], 2)


@pytest.mark.parametrize("where", [{"kind": "y"}, {"direction": 90}, {"displacement": [0, 1]}])
@pytest.mark.parametrize("letter", "bc")
def test_a_hop_to_the_own_image_is_a_potential_with_the_phase(where, letter):
    lattice = square([3, 1], double_bonds=True).twisted([0, 0.4])
    keys = {"particles": 2, "max_occupation": 2 if letter == "b" else None}
    operator = term(lattice, f"{letter}dag {letter}", (0.3, 0.5), add_conjugate=True, **where)
    energy = 2 * 2 * ((0.3 + 0.5j) * np.exp(0.4j)).real
    found = vmc.diagonalize(ParticleHamiltonian(operator, lattice, **keys)).energy
    assert found == pytest.approx(energy)


def test_spins_on_their_own_image_do_not_depend_on_how_the_term_is_spelled():
    lattice, own = square([2, 1], double_bonds=True), spin_operators([1, 1])

    def matrix(operators, **keys):
        return kron_matrix(term(lattice, operators, direction=90, **keys), 2, 3)

    in_plane = sum(x @ x + y @ y for x, y, _ in own).toarray()
    np.testing.assert_allclose(matrix("Sx Sx + Sy Sy"), in_plane, atol=1e-12)
    np.testing.assert_allclose(matrix("Sp Sm", add_conjugate=True), 2 * in_plane, atol=1e-12)
    np.testing.assert_allclose(matrix("Sx Sy - Sy Sx"), 0, atol=1e-12)


def test_loops_that_fold_on_themselves_count():
    x = [each[0] for each in spin_operators([1] * 3)]
    ring = [(i, (i + 1) % 3) for i in range(3)]
    triangles = term(lattices.triangular([3, 1], double_bonds=True), "Sx Sx Sx", sites="triangles")
    expected = sum(x[i] @ x[j] @ (x[i] + x[j]) for i, j in ring).toarray()
    np.testing.assert_allclose(kron_matrix(triangles, 3, 3), expected, atol=1e-12)
    plaquettes = term(square([3, 1], double_bonds=True), "Sx Sx Sx Sx", sites="plaquettes")
    expected = sum(x[i] @ x[i] @ x[j] @ x[j] for i, j in ring).toarray()
    np.testing.assert_allclose(kron_matrix(plaquettes, 3, 3), expected, atol=1e-12)


def test_a_spring_to_the_own_image_does_not_stretch():
    thin = models.oscillators(square([4, 1], double_bonds=True))
    frequencies = np.sqrt(1 + 4 * np.sin(np.pi * np.arange(4) / 4) ** 2)
    assert thin.exact_energy == pytest.approx(frequencies.sum() / 2)


def test_pairs_take_the_phase_of_the_nearest_image_on_a_skewed_torus():
    torus = square([[10, 0], [33, 1]]).twisted([0.5, 1.1])
    apart = term(torus, **HOP, sites="pairs", within=1) - term(torus, **HOP, shell=1)
    space = ParticleHamiltonian(vmc.Operator(), torus, particles=1).space
    np.testing.assert_allclose(fock_matrix(apart, space)[0], 0, atol=1e-10)


def test_an_operator_from_python_is_saved_with_its_phases_once():
    ring = chain(5).twisted(0.8)
    hamiltonian = ParticleHamiltonian(term(ring, **HOP, shell=1), ring, particles=1)
    again = build_hamiltonian(Writer().hamiltonian_tables(hamiltonian)).hamiltonian
    assert vmc.diagonalize(again).energy == pytest.approx(-2 * np.cos(0.8 / 5))


def test_a_product_of_hops_sums_each_over_spin():
    own = annihilators(8, 2, True)
    hop = {
        (i, j): sum(own[2 * i + s].T @ own[2 * j + s] for s in (0, 1))
        for i, j in itertools.product(range(4), repeat=2)
    }
    rows = [[0, 1, 2, 3], [0, 1, 1, 2], [3, 0, 0, 3]]
    half = sum(hop[i, j] @ hop[k, m] for i, j, k, m in rows)
    table = {"operators": "cdag c cdag c", "sites": rows, "add_conjugate": True}
    hamiltonian = built({"kind": "chain", "extent": 4}, {"electrons": "any", "terms": [table]})
    assert vmc.diagonalize(hamiltonian).energy == pytest.approx(lowest(half + half.T))
    with pytest.raises(InputError, match="cdag and c in turn"):
        ParticleHamiltonian(cdag(0) @ cdag(1) @ c(1) @ c(0), 2, electrons=2)
