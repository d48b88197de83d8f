"""Several species, constraints and local spins, against matrices that are built apart."""

import functools
import itertools
import tomllib
from math import comb

import numpy as np
import pytest
from commands import cli, result_in
from fock import annihilators, fock_matrix
from oracles import assert_converged, site_matrix, slow, thorough
from our_matrix import our_matrix

import vmc
from vmc import Constraint, ParticleHamiltonian, n
from vmc.config.hamiltonian import build_hamiltonian
from vmc.exact.product_states import product_bound
from vmc.lattices import chain, square
from vmc.models import bose_hubbard, hubbard, kondo, t_v

pytestmark = pytest.mark.usefixtures("x64")
MIXTURE = """
[lattice]
kind = "chain"
extent = 4
layers = 2
[hamiltonian]
particles = 4
max_occupation = 2
terms = [
    {operators = "bdag b", coupling = -1, shell = 1, add_conjugate = true},
    {operators = "bdag^2*b^2", coupling = 1, sites = "all"},
    {operators = "n n", coupling = 0.5, layer = [0, 1]},
    {operators = "n", coupling = 0.9, layer = 1},
]
"""
FLAVOURS = """
[lattice]
kind = "chain"
extent = 4
layers = 3
[hamiltonian]
particles = 4
species = [2, 1, 1]
terms = [
    {operators = "cdag c", coupling = -1, shell = 1, add_conjugate = true},
    {operators = "n n", coupling = 3, layer = [0, 1]},
    {operators = "n n", coupling = 3, layer = [0, 2]},
    {operators = "n n", coupling = 3, layer = [1, 2]},
]
"""


def from_config(text):
    return build_hamiltonian(tomllib.loads(text)).hamiltonian


def ring_hops(lowering, sites):
    hops = sum(lowering[i].T @ lowering[j] for i, j in zip(sites, np.roll(sites, 1), strict=True))
    return -(hops + hops.T)


def spectrum(matrix, kept):
    rows = np.flatnonzero(kept)
    return np.linalg.eigvalsh(matrix[rows][:, rows].toarray())


def spectrum_of(hamiltonian):
    return np.linalg.eigvalsh(our_matrix(hamiltonian)[0])


def mixture_levels(shares):
    b = annihilators(8, 3, are_fermions=False)
    numbers = [each.T @ each for each in b]
    matrix = ring_hops(b, range(4)) + ring_hops(b, range(4, 8))
    matrix += sum(x @ x - x for x in numbers)
    matrix += sum(0.5 * numbers[i] @ numbers[i + 4] + 0.9 * numbers[i + 4] for i in range(4))
    totals = [sum(numbers[k : k + 4]).diagonal().round() for k in (0, 4)]
    return spectrum(matrix, (totals[0] == shares[0]) & (totals[1] == shares[1]))


def flavour_levels():
    c = annihilators(12, 2, are_fermions=True)
    numbers = [each.T @ each for each in c]
    matrix = sum(ring_hops(c, range(k, k + 4)) for k in (0, 4, 8))
    for (j, k), i in itertools.product(itertools.combinations((0, 4, 8), 2), range(4)):
        matrix += 3 * numbers[i + j] @ numbers[i + k]
    totals = np.array([sum(numbers[k : k + 4]).diagonal() for k in (0, 4, 8)])
    return spectrum(matrix, (totals.T == [2, 1, 1]).all(axis=1))


def kondo_levels(sites, J, U, conduction, total_sz):
    """With true spins beside the electrons."""
    c = [each.toarray() for each in annihilators(2 * sites, 2, are_fermions=True)]
    up, down, one = c[:sites], c[sites:], np.eye(2**sites)
    hops = ring_hops(up, range(sites)) + ring_hops(down, range(sites))
    matrix = np.kron(hops + U * sum(a.T @ a @ b.T @ b for a, b in zip(up, down, strict=True)), one)
    along_z = 0
    for i, axis in itertools.product(range(sites), "xyz"):
        half, modes = site_matrix(f"S{axis}", 2), (down[i], up[i])
        own = sum(half[a, b] * modes[a].T @ modes[b] for a in (0, 1) for b in (0, 1))
        local = functools.reduce(np.kron, [half if k == i else np.eye(2) for k in range(sites)])
        matrix = matrix + J * np.kron(own, local)
        along_z += (axis == "z") * (np.kron(own, one) + np.kron(np.eye(len(own)), local)).diagonal()
    count = np.kron(sum(each.T @ each for each in c), one).diagonal()
    kept = (count == conduction) & (along_z == total_sz)
    return np.linalg.eigvalsh(matrix[np.ix_(kept, kept)])


def test_two_species_of_bosons_keep_their_numbers():
    hamiltonian = from_config(MIXTURE)
    assert hamiltonian.species == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert spectrum_of(hamiltonian.with_species([3, 1])) == pytest.approx(mixture_levels([3, 1]))
    lowest = min(mixture_levels([k, 4 - k])[0] for k in range(5))
    assert vmc.diagonalize(hamiltonian).energy == pytest.approx(lowest)


def test_species_have_a_best_product_state_that_bounds_their_energy():
    bound = product_bound(from_config(MIXTURE).with_species([2, 2]))
    assert bound is None or bound >= mixture_levels([2, 2])[0]


@thorough
def test_species_evolve_as_their_exact_state_does_and_refuse_other_numbers():
    hamiltonian, options = from_config(MIXTURE).with_species([3, 1]), {"time": 0.2, "every": 0.2}
    curve = vmc.evolve(hamiltonian, start=[1, 0, 1, 0, 1, 0, 0, 1], progress=False, **options)
    assert curve.columns["infidelity_exact"][-1] < 1e-3
    with pytest.raises(vmc.InputError, match="Make the two agree"):
        vmc.evolve(hamiltonian, start=[1, 1, 0, 0], **options)


@thorough
def test_a_run_with_species_leads_to_its_next_level_and_has_no_spectrum_that_leaves_them():
    first, again = (from_config(MIXTURE).with_species([3, 1]) for _ in range(2))
    ground = vmc.ground_state(first, steps=150, progress=False)
    with pytest.raises(vmc.InputError, match="changes the numbers of the species"):
        vmc.spectrum(ground, "A")
    excited = vmc.ground_state(again, excited=vmc.Excited(above=[ground]), steps=4, progress=False)
    assert excited.exact_energy == pytest.approx(mixture_levels([3, 1])[1])
    assert vmc.evolve(again, start=ground, time=0.02, every=0.02, progress=False).trusted_until


def test_three_flavours_of_fermions_are_their_dense_matrix():
    assert spectrum_of(from_config(FLAVOURS)) == pytest.approx(flavour_levels())


@pytest.mark.parametrize(("conduction", "electrons"), [(3, [3, 3]), (2, [3, 2])])
def test_the_kondo_model_is_electrons_beside_spins(conduction, electrons):
    hamiltonian = kondo(chain(3), J=1.3, U=0.7, electrons=electrons)
    expected = kondo_levels(3, 1.3, 0.7, conduction, (electrons[0] - electrons[1]) / 2)
    assert spectrum_of(hamiltonian) == pytest.approx(expected)
    left_open = kondo(chain(3), J=1.3, U=0.7, conduction=conduction)
    assert vmc.diagonalize(left_open).energy == pytest.approx(expected[0])


def test_a_dilute_kondo_lattice_has_configurations_and_the_right_count_of_them():
    space = kondo(square([6, 6]), J=1, electrons=[20, 20]).space
    assert space.holds(space.as_spins.examples()).all()
    true = sum(comb(36, k) * comb(36, 4 - k) * comb(36, 20 - k) for k in range(5))
    assert space.dimension == pytest.approx(true, rel=1e-9)


@pytest.mark.parametrize(
    ("hamiltonian", "is_allowed"),
    [
        (
            lambda: bose_hubbard(chain(4), U=1, particles=4, max_occupation=[3, 1]),
            lambda filled: (filled[:, 1::2] <= 1).all(axis=1),
        ),
        (
            lambda: t_v(chain(7), V=1, particles=3).constrained(
                Constraint([n(i) @ n((i + 1) % 7) for i in range(7)], equals=0)
            ),
            lambda filled: ~(filled * np.roll(filled, 1, axis=1)).any(axis=1),
        ),
    ],
    ids=["a cap for each site", "no two neighbours"],
)
def test_constrained_particles_are_the_projected_matrix(hamiltonian, is_allowed):
    hamiltonian = hamiltonian()
    matrix, configs = fock_matrix(hamiltonian.operator, hamiltonian.space)
    kept = is_allowed((configs + hamiltonian.space.levels - 1) // 2)
    ours, listed = our_matrix(hamiltonian)
    assert 1 < kept.sum() < len(kept) and (listed == configs[kept]).all()
    assert ours == pytest.approx(matrix[np.ix_(kept, kept)])


def test_a_potential_and_a_field_shift_each_sector():
    plain, shifted = (
        hubbard(chain(4), U=3, electrons=[3, 1], **keys) for keys in ({}, {"mu": 0.7, "field": 0.4})
    )
    assert spectrum_of(shifted) == pytest.approx(spectrum_of(plain) - 4 * 0.7 - 0.4)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: from_config(MIXTURE).with_species([1, 1, 2]), "3 numbers.*2 parts"),
        (lambda: from_config(MIXTURE).with_species([1, 1]), "No configuration"),
        (lambda: kondo(chain(3), J=1, conduction=2, electrons=[3, 3]), "does not add up"),
        (lambda: ParticleHamiltonian(n(0), 3, particles=1, max_occupation=[1, 2]), "evenly"),
    ],
)
def test_numbers_that_cannot_be_are_refused(build, words):
    with pytest.raises(vmc.InputError, match=words):
        build()


@thorough
def test_a_run_finds_the_lowest_shares_and_keeps_them_when_it_goes_on(tmp_path):
    (config := tmp_path / "mixture.toml").write_text('effort = "quick"\n' + MIXTURE)
    levels = {k: mixture_levels([k, 4 - k])[0] for k in range(5)}
    best = min(levels, key=levels.get)
    done = cli("run", config, "--out", tmp_path / "run")
    assert best != 2 and f"species = [{best}, {4 - best}]" in done.output
    assert result_in(tmp_path / "run")["energy"] == pytest.approx(levels[best], rel=1e-3)
    assert cli("run", config, "--out", tmp_path / "run").exit_code == 0


@pytest.mark.parametrize(
    ("hamiltonian", "levels"),
    [
        slow(lambda: from_config(FLAVOURS), flavour_levels),
        slow(lambda: kondo(chain(4), J=1), lambda: kondo_levels(4, 1, 0, 4, 0)),
    ],
)
def test_the_defaults_end_at_the_ground_state(hamiltonian, levels):
    assert_converged(vmc.ground_state(hamiltonian(), progress=False), levels()[0])
