"""Starts for the phases of fermions and magnets, against dense matrices."""

import itertools

import jax
import numpy as np
import pytest
from fock import fock_matrix
from oracles import basis, rayleigh, sector_matrix

import vmc
from ansatz.networks.matrix_product import MatrixProduct
from ansatz.networks.rbm import RBM
from vmc import lattices
from vmc.exact import seams
from vmc.exact.dmrg import MatrixProductState
from vmc.families.catalogue import built, entrants_for
from vmc.families.fermions.mean_fields import spin_fields
from vmc.families.fermions.orders import ordered_states, polarised_orbitals
from vmc.families.fermions.pairing import BogoliubovFamily, _pair_matrix
from vmc.models import heisenberg, hubbard, j1j2, t_j
from vmc.operators.particles.quasiparticles import self_consistent_vacuum
from vmc.operators.signs import best_fitting_rule


def random_quadratic(sites, is_complex, seed):
    rng, lattice, operator = np.random.default_rng(seed), lattices.chain(sites), vmc.Operator()
    for i, j in itertools.combinations(range(sites), 2):
        for operators in ("cdag c", "c c"):
            coupling = complex(*rng.normal(size=2) * [1, is_complex])
            hop = vmc.term(lattice, operators, 1, sites=[[i, j]])
            operator += coupling * hop + coupling.conjugate() * hop.dagger()
    for site in range(sites):
        operator += vmc.term(lattice, "n", 3 * rng.normal(), sites=[[site]])
    return vmc.ParticleHamiltonian(operator, lattice, particles="any")


@pytest.mark.parametrize(("sites", "is_complex", "seed"), [(4, False, 0), (5, True, 1)])
def test_a_bogoliubov_state_is_the_lowest_of_its_parity(sites, is_complex, seed, x64):
    hamiltonian = random_quadratic(sites, is_complex, seed)
    matrix, configs = fock_matrix(hamiltonian.operator, hamiltonian.space)
    is_odd = (configs > 0).sum(axis=1) % 2 == 1
    assert hamiltonian.exact_energy == pytest.approx(np.linalg.eigvalsh(matrix)[0], abs=1e-7)
    model = BogoliubovFamily(dtype="complex128").network(hamiltonian)
    lowest, apply = self_consistent_vacuum(hamiltonian.mean_field, 1), jax.jit(model.apply)
    for vacuum in (lowest, lowest.of_other_parity()):
        own = is_odd == vacuum.is_odd
        energy = rayleigh(matrix, apply(model.with_pairs(_pair_matrix(vacuum)), configs))
        assert energy == pytest.approx(np.linalg.eigvalsh(matrix[np.ix_(own, own)])[0], abs=1e-6)


def test_the_polarised_start_is_nagaokas_state_in_the_unpolarised_sector():
    hamiltonian = t_j(lattices.square([3, 2], False), J=0, electrons=[3, 2])
    matrix, configs = fock_matrix(hamiltonian.operator, hamiltonian.space)
    orbitals = polarised_orbitals(hamiltonian)
    psi = np.array([np.linalg.det(orbitals[config > 0]) for config in configs])
    lowest = np.linalg.eigvalsh(matrix)[0]
    np.testing.assert_allclose(matrix @ psi, lowest * psi, atol=1e-10)
    assert abs(psi).max() > 0.01
    assert [each.energy for each in entrants_for(hamiltonian)] == [pytest.approx(lowest)]


def test_hartree_fock_finds_the_stripe_of_a_doped_cylinder():
    hamiltonian = hubbard(lattices.square([8, 4], [False, True]), U=8, electrons=[14, 14])
    stripe = ordered_states(hamiltonian)[0]
    assert stripe.cell == [8, 2] and stripe.name.startswith("charge and spin order")
    holes = 1 - (abs(stripe.state.orbitals) ** 2).sum(axis=1).reshape(8, -1).sum(axis=1) / 4
    assert holes.argmax() in (3, 4) and holes.max() > 3 * holes.min()
    spins = spin_fields(stripe.state.one_body).reshape(8, 4, 2)[:, 0]
    # Néel order would make these two antiparallel, and a wall between them makes them parallel.
    assert spins[1] @ spins[6] > 0


@pytest.mark.parametrize(("J2", "waves", "share"), [(0.2, 2, 1 / 1.2), (0.8, 1, 2.6 / 3.6)])
def test_the_best_fitting_rule_is_neels_or_that_of_stripes(J2, waves, share):
    angles, found = best_fitting_rule(j1j2(lattices.square(6), J2=J2))
    peak = np.unravel_index(abs(np.fft.fft2(np.cos(angles).reshape(6, 6))).argmax(), (6, 6))
    assert sum(peak) == 3 * waves and found == pytest.approx(share, abs=0.01)


def test_easy_models_have_no_rivals_and_a_diluted_magnet_has_shared_filters(x64):
    easy = (
        heisenberg(lattices.square(6)),
        heisenberg(lattices.chain(40)),
        heisenberg(lattices.kagome(4)),
    )
    assert [entrants_for(each) for each in easy] == [[], [], []]
    diluted = vmc.disordered(vmc.models.ising(lattices.square(8), h=3), seed=1, dilution=0.1)
    (entrant,) = entrants_for(diluted)
    rbm, _ = built(diluted, entrant.family.table)[0].factors
    whole = built(heisenberg(lattices.square(8)), {"kind": "symmetric_rbm", "padded": True})[0]
    kept = np.setdiff1d(range(64), diluted.lattice.recipe["without"])
    np.testing.assert_array_equal(rbm.taps, np.array(whole.taps)[:, kept])


@pytest.mark.parametrize("spin", [0.5, 1])
def test_more_hidden_units_leave_the_state_nearly_as_it_was(spin):
    small, large = RBM(alpha=1, spin=spin), RBM(alpha=3, spin=spin)
    configs = basis(5, int(2 * spin + 1))
    variables, fresh = (x.init(jax.random.key(k), configs) for k, x in enumerate([small, large]))
    grown = large.grown_from(small, variables, fresh, 5)
    assert np.std(large.apply(grown, configs) - small.apply(variables, configs)) < 0.02
    assert abs(grown["params"]["weights"][:, 5:]).min() > 0
    assert small.grown_from(large, fresh, variables, 5) is None


def test_joining_a_seam_applies_the_bond_across_it(monkeypatch, x64):
    monkeypatch.setattr(seams, "MOST_FOLDED_SITES", 0)
    ring, line = (heisenberg(lattices.chain(6, periodic), total_sz=0) for periodic in (True, False))
    (whole, configs), (inner, _) = sector_matrix(ring), sector_matrix(line)
    model = MatrixProduct(4, tuple(range(6)), "float64", 0.5, 0)
    before = MatrixProductState.of(model, model.init(jax.random.key(0), configs))

    def amplitudes(state):
        rows = [
            [t[:, (s + 1) // 2] for t, s in zip(state.tensors, x, strict=True)] for x in configs
        ]
        return np.array([np.linalg.multi_dot(row).item() for row in rows])

    expected = (sum(ring.term_norms.values()) / 6 * np.eye(20) - whole + inner) @ amplitudes(before)
    found = amplitudes(seams.with_seam_joined(ring, model, before))
    assert abs(np.vdot(found, expected)) == pytest.approx(np.linalg.norm(expected))
