"""Operators, spaces, symmetries and moves of particles, against dense Jordan–Wigner matrices."""

import itertools
import json
import math
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from fock import fock_matrix
from oracles import further, thorough
from our_matrix import our_matrix
from scipy.stats import chi2
from toy_models import Density

import ansatz
import vmc
from ansatz.core.updates import amplitude_ratios
from ansatz.core.wavefunction import bind
from vmc import ParticleHamiltonian, b, bdag, c, cdag, n
from vmc.config.hamiltonian import build_hamiltonian
from vmc.exact.diagonalization import levels
from vmc.lattices import chain, square
from vmc.operators.algebra import on_site
from vmc.symmetry.basis import Basis
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries

pytestmark = pytest.mark.usefixtures("x64")
REFERENCES = json.loads((Path(__file__).parents[2] / "particle_energies.json").read_text())
SPACES = {
    "spinless": {"particles": 2},
    "spinless, any number": {"particles": "any"},
    "electrons": {"electrons": [2, 1]},
    "electrons in all": {"electrons": 3},
    "t-J": {"electrons": [2, 1], "double_occupancy": False},
    "t-J in all": {"electrons": 2, "double_occupancy": False},
    "bosons": {"particles": 4, "max_occupation": 2},
    "hard-core bosons": {"particles": 2, "max_occupation": 1},
}


def random_operator(keys, rng, sites=4):
    """Products of up to six factors in any order, which keep the numbers that are fixed."""
    kinds = ["_up", "_down"] if "electrons" in keys else [""]
    letter, total = "b" if "max_occupation" in keys else "c", vmc.Operator()
    for _ in range(6):
        symbols = ["n"] * rng.integers(2) + ["Sz"] * rng.integers(len(kinds))
        for _ in range(rng.integers(1, 3)):
            first, second = rng.choice(kinds, 2)
            second = first if isinstance(keys.get("electrons"), list) else second
            adds = "dag" if "any" not in keys.values() else rng.choice(["dag", ""])
            symbols += [letter + adds + first, letter + second]
        product = vmc.Operator() + complex(*rng.normal(size=2))
        for symbol in rng.permutation(symbols).tolist():
            product @= on_site(symbol, int(rng.integers(sites)))
        total += product
    return total + total.dagger()


@pytest.mark.parametrize("name", SPACES)
def test_random_operators_are_their_dense_matrices(name):
    for seed in range(4):
        operator = random_operator(SPACES[name], np.random.default_rng(seed))
        hamiltonian = ParticleHamiltonian(operator, 4, **SPACES[name])
        (found, ours), (expected, theirs) = (
            our_matrix(hamiltonian),
            fock_matrix(operator, hamiltonian.space),
        )
        assert np.array_equal(ours, theirs) and len(ours) == hamiltonian.space.dimension
        assert np.allclose(found, expected, atol=1e-11)
        mean = np.trace(expected).real / len(expected)
        assert hamiltonian.infinite_temperature_energy == pytest.approx(mean, abs=1e-11)


@pytest.mark.parametrize("case", REFERENCES, ids=lambda case: case["name"])
def test_the_named_models_have_their_reference_energies(case):
    hamiltonian = build_hamiltonian(
        {key: case[key] for key in ("lattice", "hamiltonian")}
    ).hamiltonian
    assert vmc.diagonalize(hamiltonian).energy == pytest.approx(case["energy"], abs=1e-8)


def test_t_j_is_the_projected_dense_matrix_even_where_a_product_leaves_the_space_midway():
    through_a_double = cdag(2, "up") @ c(1, "up") @ cdag(1, "up") @ c(0, "up") @ n(1, "down")
    model = vmc.models.t_j(chain(4), J=0.7, electrons=[1, 2])
    hamiltonian = model + (through_a_double + through_a_double.dagger())
    expected, _ = fock_matrix(hamiltonian.operator, hamiltonian.space)
    assert np.allclose(our_matrix(hamiltonian)[0], expected)
    assert not np.allclose(our_matrix(model)[0], expected)


def test_the_mean_energy_is_that_of_varbench():
    hubbard = vmc.models.hubbard(square(8), U=8, electrons=[28, 28])
    assert hubbard.infinite_temperature_energy == pytest.approx(98)
    assert hubbard.n_sites == 64 and hubbard.space.dimension == math.comb(64, 28) ** 2
    t_v = vmc.models.t_v(square(6), V=1, particles=13)
    assert t_v.infinite_temperature_energy == pytest.approx(8.914285714285715)


def symmetry_matrix(group, element, space):
    basis = Basis(space)
    images, matrix = group.images(element, basis.configs), np.zeros((len(basis),) * 2, complex)
    matrix[np.arange(len(basis)), basis.index(images)] = np.exp(1j * group.angles(element, images))
    return matrix


@pytest.mark.parametrize("twist", [0, "pi", 0.9])
@pytest.mark.parametrize("name", ["spinless", "electrons", "t-J", "bosons"])
def test_a_translation_commutes_with_h_and_its_fourth_power_is_one(name, twist):
    ring, keys = chain(4).twisted(twist), SPACES[name]
    hops = vmc.term(
        ring, "bdag b" if name == "bosons" else "cdag c", -1, shell=1, add_conjugate=True
    )
    hamiltonian = ParticleHamiltonian(hops + vmc.term(ring, "n n", 0.6, shell=1), ring, **keys)
    matrix, _ = fock_matrix(hamiltonian.operator, hamiltonian.space)
    group = Symmetries(hamiltonian, [vmc.Symmetry(momentum="auto")]).group
    shift = symmetry_matrix(group, 1, hamiltonian.space)
    assert len(group) == 4 and np.allclose(shift @ matrix, matrix @ shift)
    assert np.allclose(np.linalg.matrix_power(shift, 4), np.eye(len(shift)))
    found = [x.energy for k in range(4) for x in levels(hamiltonian, vmc.Symmetry(momentum=k))]
    assert np.allclose(sorted(found), np.linalg.eigvalsh(matrix))


def paired(lattice, name):
    """Hops, an interaction and pairing, with no fixed number."""
    hop, pair, keys = {
        "spinless": ("cdag c", "c c", {"particles": "any"}),
        "electrons": ("cdag c", "c_up c_down - c_down c_up", {"electrons": "any"}),
        "bosons": ("bdag b", "b b", {"particles": "any", "max_occupation": 2}),
    }[name]
    operator = vmc.term(lattice, hop, -1, shell=1) + vmc.term(lattice, pair, (0.7, 0.2), shell=1)
    operator += operator.dagger() + vmc.term(lattice, "n n", 0.6, shell=1)
    return ParticleHamiltonian(operator, lattice, **keys)


@pytest.mark.parametrize(("name", "sites"), [("spinless", 6), ("electrons", 3), ("bosons", 4)])
def test_pairing_keeps_the_antiperiodic_translation(name, sites):
    hamiltonian = paired(chain(sites).twisted("pi"), name)
    matrix, _ = fock_matrix(hamiltonian.operator, hamiltonian.space)
    group = Symmetries(hamiltonian, [vmc.Symmetry(momentum="auto")]).group
    shift = symmetry_matrix(group, 1, hamiltonian.space)
    np.testing.assert_allclose(shift @ matrix, matrix @ shift, atol=1e-12)
    sectors = (vmc.Symmetry(momentum=k) for k in range(sites))
    found = [x.energy for sector in sectors for x in levels(hamiltonian, sector)]
    np.testing.assert_allclose(sorted(found), np.linalg.eigvalsh(matrix), atol=1e-10)
    with pytest.raises(vmc.InputError, match="breaks the translations"):
        vmc.diagonalize(paired(chain(sites).twisted(0.9), name), vmc.Symmetry(momentum=0))


@thorough
@pytest.mark.parametrize(("name", "sites"), [("spinless", 6), ("bosons", 4)])
def test_a_state_projected_with_pairing_has_its_momentum_and_its_ratios(name, sites):
    hamiltonian, asked = paired(chain(sites).twisted("pi"), name), vmc.Symmetry(momentum=1)
    space, symmetries = hamiltonian.space, Symmetries(hamiltonian, [asked])
    network = ansatz.RBM(spin=space.spin, dtype="complex128")
    model = Projector(symmetries, None).project(network, symmetries.sector(asked))
    matrix, configs = fock_matrix(hamiltonian.operator, space)
    rng, fresh = np.random.default_rng(0), network.init(jax.random.key(0), configs[:1])
    params = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), fresh)
    psi = bind(model, params, configs, None)
    amplitudes, shift = (
        np.exp(psi.log_network(configs)),
        symmetry_matrix(symmetries.group, 1, space),
    )
    np.testing.assert_allclose(
        shift @ amplitudes, np.exp(-2j * np.pi / sites) * amplitudes, atol=1e-9
    )
    kept, moves = abs(amplitudes) > 1e-6, hamiltonian.elements.moves
    diagonal, elements = hamiltonian.elements(configs[kept])
    ratios = amplitude_ratios(psi, jax.numpy.asarray(configs[kept]), moves, elements.T != 0)
    local = diagonal + (elements.T * ratios).sum(axis=1)
    np.testing.assert_allclose(local * amplitudes[kept], (matrix @ amplitudes)[kept], atol=1e-5)


def test_a_momentum_with_pairing_is_that_of_the_quasiparticles():
    """Each has a wave number (2n + 1)π/6. An odd number of them has one π/6 left out."""
    ring, waves = chain(6).twisted("pi"), 2 * np.arange(6) + 1
    half = vmc.term(ring, "cdag c", (-1, 0.1), shell=1) + vmc.term(ring, "c c", 0.7, shell=1)
    hamiltonian = ParticleHamiltonian(half + half.dagger(), ring, particles="any")
    cosines, sines = np.cos(np.pi * waves / 6), np.sin(np.pi * waves / 6)
    energies = np.hypot(2 * cosines, 1.4 * sines) - 0.2 * sines
    filled = np.array(list(itertools.product((0, 1), repeat=6)))
    for momentum in range(6):
        expected = ((filled - 0.5) @ energies)[filled @ waves // 2 % 6 == momentum]
        found = [x.energy for x in levels(hamiltonian, vmc.Symmetry(momentum=momentum))]
        np.testing.assert_allclose(found, sorted(expected), atol=1e-10)


def test_the_momentum_of_free_fermions_is_the_sum_of_theirs():
    hamiltonian = vmc.models.t_v(chain(7).twisted(0.5), V=0, particles=3)
    for total in range(7):
        filled = (x for x in itertools.combinations(range(7), 3) if sum(x) % 7 == total)
        lowest = min(-2 * np.cos((2 * np.pi * np.array(x) + 0.5) / 7).sum() for x in filled)
        found = vmc.diagonalize(hamiltonian, vmc.Symmetry(momentum=total)).energy
        assert found == pytest.approx(lowest)


def test_the_sectors_of_mirrors_and_spin_inversion_fill_the_spectrum():
    hamiltonian = vmc.models.hubbard(square([2, 2], periodic=False), U=3, electrons=[2, 2])
    asked, space = vmc.Symmetry(point_group="auto", spin_inversion="auto"), hamiltonian.space
    sectors = [
        x for x in Symmetries(hamiltonian, [asked]).refinements(asked) if not x.is_empty(space)
    ]
    found = [x.energy for sector in sectors for x in levels(hamiltonian, vmc.Symmetry.of(sector))]
    expected = np.linalg.eigvalsh(fock_matrix(hamiltonian.operator, space)[0])
    assert len(sectors) > 6 and np.allclose(sorted(found), expected)


def test_a_twist_counts_both_bonds_of_an_axis_of_two_sites():
    ring = chain(2, double_bonds=True).twisted(1.0)
    assert vmc.diagonalize(vmc.models.t_v(ring, V=0, particles=1)).energy == pytest.approx(
        -2 * np.cos(0.5)
    )


@pytest.mark.parametrize("name", [x if x in ("t-J", "bosons") else further(x) for x in SPACES])
def test_charges_stay_fixed_and_the_histogram_is_the_density(name):
    keys, line = SPACES[name], chain(4, periodic=False)
    hops = vmc.term(line, "bdag b" if "bosons" in name else "cdag c", shell=1, add_conjugate=True)
    hamiltonian = ParticleHamiltonian(hops, line, **keys)
    space, basis = hamiltonian.space, Basis(hamiltonian.space)
    fields = 0.3 * np.random.default_rng(0).normal(size=(space.n_sites,) * 2) / space.levels
    target = Density(lambda configs: ((configs @ fields) * configs).sum(axis=-1) / 2)
    chains, key = hamiltonian.markov_chain("auto", 101, None).kernel, jax.random.key(0)
    ends = chains.sample(key, target, space.random_configs(key, 4000), 1, 2).configs[:, 0]
    assert space.holds(np.asarray(ends)).all()
    expected = 4000 * np.asarray(jax.nn.softmax(target.log_density(basis.configs)))
    counts = np.bincount(basis.index(np.asarray(ends)), minlength=len(basis))
    # Each chain gives one sample after 300 moves. The false alarm rate is 10⁻⁴.
    assert ((counts - expected) ** 2 / expected).sum() < chi2.isf(1e-4, len(basis) - 1)


def test_no_move_is_wasted_on_two_particles_among_400_sites():
    hamiltonian, key = vmc.models.t_v(square(20), V=1, particles=2), jax.random.key(0)
    chains, flat = (
        hamiltonian.markov_chain("auto", 50, None).kernel,
        Density(lambda x: 0.0 * x[:, 0]),
    )
    assert (
        chains.sample(key, flat, hamiltonian.space.random_configs(key, 8), 1).acceptance.mean()
        > 0.95
    )


HOP = cdag(0) @ c(1) + cdag(1) @ c(0)


@pytest.mark.parametrize(
    ("operator", "keys", "message"),
    [
        (HOP, {"particles": 5}, "particles = 5 is too many: 4 sites hold at most 4"),
        (HOP, {"electrons": [5, 0]}, "4 of each spin"),
        (HOP, {"electrons": [3, 2], "double_occupancy": False}, "no two may share"),
        (n(0), {"particles": 9, "max_occupation": 2}, "raise max_occupation"),
        (c(0) + cdag(0), {"particles": "any"}, "odd number of fermion operators"),
        (c(0) @ c(1) + cdag(1) @ cdag(0), {"particles": 2}, "changes the number of particles"),
        (b(0) + bdag(0), {"particles": 2, "max_occupation": 2}, 'set particles = "any"'),
        (vmc.Sx(0), {"electrons": [1, 1]}, "turns a spin over.*electrons = 2"),
        (cdag(0) @ c(1), {"particles": 2}, "not Hermitian"),
        (cdag(0) @ c(1) + c(0) @ cdag(1), {"particles": 2}, "not Hermitian"),
        (c(0) @ c(1), {"electrons": "any"}, "cdag and c in turn"),
        (HOP, {"particles": 2, "max_occupation": 2}, "does not act on 2 bosons"),
        (vmc.Z(0), {"electrons": [1, 1]}, "does not act on"),
        (n(4), {"electrons": [1, 1]}, "the sites are 0 to 3"),
        (HOP, {}, "either electrons"),
        (HOP, {"electrons": [1, 1, 1]}, "such as"),
    ],
)
def test_bad_input_names_its_cause(operator, keys, message):
    with pytest.raises(vmc.InputError, match=message):
        ParticleHamiltonian(operator, 4, **keys)


def test_spins_refuse_particles_and_twists():
    with pytest.raises(vmc.InputError, match="acts on particles"):
        vmc.Hamiltonian(HOP)
    with pytest.raises(vmc.InputError, match="changes the total Sz"):
        vmc.models.ising(chain(4).twisted(1), h=1)
    with pytest.raises(vmc.InputError, match="open axis"):
        square(3, periodic=[True, False]).twisted("pi")


@pytest.mark.parametrize("twist", ["pi", 0.9])
def test_a_hop_that_misses_the_twist_is_refused_whatever_else_h_holds(twist):
    ring = chain(6).twisted(twist)
    free = vmc.models.t_v(ring, V=0, particles=3).operator

    def by_hand(shell):
        hops = sum((1 + i / 10) * cdag(i) @ c(j) for i, j in ring.bonds(shell).tolist())
        return hops + hops.dagger()

    for operator in (by_hand(1), by_hand(1) + 0.1 * vmc.n(0), free + by_hand(2)):
        with pytest.raises(vmc.InputError, match="H does not"):
            ParticleHamiltonian(operator, ring, particles=3)
    with warnings.catch_warnings(action="error"):
        ParticleHamiltonian(free + 0.1 * vmc.n(0), ring, particles=3)
        vmc.disordered(vmc.models.t_v(square(4).twisted(twist), V=1, particles=3), bonds=0.5)


def test_every_site_of_a_term_takes_the_twist_of_its_own_displacement():
    ring = chain(5).twisted(0.8)
    hops = sum(
        cdag(i) @ vmc.n((i + 1) % 5) @ c((i + 3) % 5) * np.exp(0.8j * (i > 1)) for i in range(5)
    )
    space = vmc.models.t_v(ring, V=0, particles=3).space
    for operators, displacement in [("cdag n c", [[1], [3]]), ("cdag c n", [[3], [1]])]:
        found = vmc.term(ring, operators, displacement=displacement)
        assert np.allclose(fock_matrix(found, space)[0], fock_matrix(hops, space)[0])
