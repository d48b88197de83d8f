"""DMRG and its operators against dense matrices."""

import functools

import numpy as np
import pytest
from oracles import further, kron_matrix, sector_matrix, slow, thorough

import vmc
from ansatz import MatrixProduct
from vmc import Hamiltonian, Sx, Sy, Symmetry, Sz, lattices, term
from vmc.exact.diagonalization import exact_energy
from vmc.exact.dmrg import swept
from vmc.exact.dmrg_starts import best_start
from vmc.exact.operator_chain import is_narrow, narrowest_line, operator_chain
from vmc.models import heisenberg, ising, j1j2, rydberg

pytestmark = pytest.mark.usefixtures("x64")

CHIRAL = ising(lattices.chain(6), h=0.8) + 0.4 * Sx(0) @ Sy(2) @ Sz(5) + 0.3 * Sy(1) + 2.5
CASES = {
    "spin 1": heisenberg(lattices.chain(5), spin=1, total_sz=1),
    "ladder": j1j2(lattices.square([4, 2], [True, False]), J2=0.6),
    "complex": CHIRAL,
}


def test_the_chain_of_operators_multiplies_out_to_the_hamiltonian():
    def joined(left, right):
        product = np.einsum("abij,bckl->acikjl", left, right)
        return product.reshape(*product.shape[:2], 2 * left.shape[2], -1)

    order = (2, 0, 5, 1, 4, 3)
    matrix = functools.reduce(joined, operator_chain(CHIRAL, order))[0, 0]
    axes = [*order, *(6 + site for site in order)]
    expected = kron_matrix(CHIRAL.operator, 6).reshape([2] * 12).transpose(axes).reshape(64, 64)
    np.testing.assert_allclose(matrix + CHIRAL.constant * np.eye(64), expected, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_dmrg_finds_the_two_lowest_levels_of_a_sector(name):
    hamiltonian = CASES[name]
    space, order = hamiltonian.space, narrowest_line(hamiltonian).order
    dtype = "complex128" if hamiltonian.is_complex else "float64"
    model = MatrixProduct(16, order, dtype, space.spin, space.total_sz)
    matrix, configs = sector_matrix(hamiltonian)
    levels, lower = np.linalg.eigvalsh(matrix), []
    for seed, level in enumerate(levels[:2]):
        start = best_start(hamiltonian, model, seed, lower, 9).state
        state, energies = swept(hamiltonian, model, start, lower, 9)
        psi = np.exp(np.asarray(model.apply(state.as_variables(model), configs)))
        assert energies[-1] == pytest.approx(level, abs=1e-5)
        assert psi.conj() @ matrix @ psi == pytest.approx(level, abs=1e-5)
        lower.append(state)


@thorough
def test_dmrg_leaves_no_domain_walls_in_a_stiff_crystal():
    """Rydberg atoms with one in three excited. From a random start alone it ends high."""
    line = lattices.chain(13, False)
    n = [0.5 + Sz(i) for i in range(13)]
    repulsion = ((2.3 / r) ** 6 * n[i] @ n[i + r] for r in range(1, 5) for i in range(len(n) - r))
    drive = (Sx(i) - 3 * each for i, each in enumerate(n))
    hamiltonian = Hamiltonian(sum(drive) + sum(repulsion), line)
    model, exact = MatrixProduct(16, dtype="float64"), exact_energy(hamiltonian, Symmetry())
    for seed in range(2):
        _, energies = swept(hamiltonian, model, best_start(hamiltonian, model, seed).state)
        assert energies[-1] == pytest.approx(exact, rel=1e-6)


def frustrated_ladder(rungs, rung_coupling, is_ring=False):
    """Each rung is a singlet, or a triplet that acts as a spin 1, and H conserves which."""
    ladder = lattices.square([rungs, 2], [is_ring, False])
    return j1j2(ladder, J2=1) + term(ladder, "S.S", rung_coupling - 1, shell=1, direction=[0, 1])


@pytest.mark.parametrize(
    ("rungs", "coupling", "is_ring", "seed"),
    [
        (8, 1.25, False, 0),
        further(12, 1.28, False, 0),
        slow(10, 1.4, False, 1),
        # At the first bond, its singlets lie lower than its triplets.
        slow(12, 1.39, True, 0),
    ],
)
def test_dmrg_finds_the_spin_of_each_rung_in_a_frustrated_ladder(rungs, coupling, is_ring, seed):
    hamiltonian = frustrated_ladder(rungs, coupling, is_ring)
    spin_1 = heisenberg(lattices.chain(rungs, is_ring), spin=1, total_sz=0)
    triplets = exact_energy(spin_1, Symmetry()) + rungs * coupling / 4
    model = MatrixProduct(48, narrowest_line(hamiltonian).order, "float64", total_sz=0)
    start = best_start(hamiltonian, model, seed)
    _, energies = swept(hamiltonian, model, start.state)
    assert start.is_confirmed
    assert energies[-1] == pytest.approx(
        min(triplets, -0.75 * rungs * coupling), rel=3e-3 if is_ring else 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rungs", "coupling", "energy"), [(12, 1.28, -11.83401), (30, 1.34, -30.7875)]
)
def test_a_default_run_of_a_frustrated_ladder_ends_with_all_rungs_triplets(rungs, coupling, energy):
    result = vmc.ground_state(frustrated_ladder(rungs, coupling), progress=False)
    assert result.energy == pytest.approx(energy, rel=1e-4)
    assert (result.verdict, result.warnings) == ("converged", [])


@pytest.mark.parametrize(
    ("lattice", "width"),
    [
        (lattices.chain(30, False), 1),
        (lattices.chain(30), 2),
        (lattices.square([3, 12], False), 3),
        (lattices.square([12, 3], False), 3),
    ],
)
def test_the_line_runs_along_the_long_side(lattice, width):
    assert narrowest_line(heisenberg(lattice)).width == width


@thorough
def test_weak_diagonal_tails_leave_a_chain_narrow_and_are_still_in_its_energy():
    hamiltonian = rydberg(lattices.chain(15, False), delta=3, radius=2.3)
    assert is_narrow(hamiltonian) and narrowest_line(hamiltonian).tail_width
    assert not is_narrow(rydberg(lattices.chain(30, False), delta=3, radius=12))
    model, exact = MatrixProduct(16, dtype="float64"), exact_energy(hamiltonian, Symmetry())
    _, energies = swept(hamiltonian, model, best_start(hamiltonian, model, 0).state)
    assert energies[-1] == pytest.approx(exact, rel=1e-6)
