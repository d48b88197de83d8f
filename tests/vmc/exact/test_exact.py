import numpy as np
import pytest
from oracles import EXACT_CASES, sector_matrix

import vmc
from vmc.config.hamiltonian import build_hamiltonian


@pytest.mark.parametrize("case", EXACT_CASES, ids=lambda case: case["name"])
def test_reference_energies(case):
    hamiltonian = build_hamiltonian(
        {key: case[key] for key in ("lattice", "hamiltonian")}
    ).hamiltonian
    assert (hamiltonian.n_sites, len(hamiltonian.lattice.bonds())) == (
        case["n_sites"],
        case["n_bonds"],
    )
    assert vmc.diagonalize(hamiltonian).energy == pytest.approx(case["energy"], abs=1e-9)


def test_the_eigenvector_of_a_complex_matrix():
    chain = vmc.models.ising(vmc.lattices.chain(9), h=1) + vmc.Y(0) + vmc.X(1) @ vmc.Y(4)
    matrix, configs = sector_matrix(chain)
    state = vmc.diagonalize(chain)
    np.testing.assert_array_equal(state.configs, configs)
    assert state.energy == pytest.approx(np.linalg.eigvalsh(matrix)[0], abs=1e-10)
    np.testing.assert_allclose(
        matrix @ state.amplitudes, state.energy * state.amplitudes, atol=1e-7
    )


def test_a_ground_state_energy_of_zero_is_found():
    classical = vmc.models.ising(vmc.lattices.chain(10), h=0) + 10
    assert vmc.diagonalize(classical).energy == pytest.approx(0, abs=1e-9)


def test_two_free_magnons_on_more_sites_than_an_integer_has_bits():
    ring = vmc.models.xxz(vmc.lattices.chain(70), delta=0, total_sz=33)
    assert vmc.diagonalize(ring).energy == pytest.approx(-2 * np.cos(np.pi / 70), abs=1e-9)


@pytest.mark.slow
def test_24_spins_match_the_haldane_shastry_closed_form():
    ring = vmc.models.haldane_shastry(vmc.lattices.chain(24))
    assert vmc.diagonalize(ring).energy == pytest.approx(-(np.pi**2) / 24 * (24 + 5 / 24), abs=1e-8)
