"""Constraints and mixed spins, against dense matrices on the configurations that are left."""

import functools
import tomllib

import jax
import numpy as np
import pytest
from oracles import assert_converged, kron_matrix, randomised, sector_matrix, slow, thorough
from scipy import stats

import ansatz
import vmc
from vmc import Constraint, InputError, Sz, X, Z, lattices, models, n
from vmc.config.hamiltonian import build_hamiltonian
from vmc.exact.dmrg import swept
from vmc.exact.dmrg_starts import best_start
from vmc.families.catalogue import built
from vmc.symmetry.quantum_numbers import Symmetries

pytestmark = pytest.mark.filterwarnings("ignore::vmc.ModelWarning")


def ising(sites):
    return models.ising(lattices.chain(sites), h=0.8, field=[0, 0.3, 0.2])


@functools.cache
def example(name):
    ring = lattices.chain(6)
    parity = functools.reduce(vmc.Operator.__matmul__, map(Z, range(6)))
    pair_flips = models.xxz(ring, delta=0.5, total_sz="any") + vmc.term(ring, "X X", 0.3, shell=1)
    return {
        "blockade": lambda: models.rydberg(lattices.chain(8), delta=1, radius=1.5, blockade=1),
        "few": lambda: ising(6).constrained(Constraint(sum(map(n, range(6))), at_most=2)),
        "parity": lambda: pair_flips.constrained(Constraint(parity, equals=-1)),
        "no three": lambda: models.heisenberg(ring).constrained(
            Constraint([Sz(i - 2) + Sz(i - 1) + Sz(i) for i in range(2, 6)], at_least=-1, at_most=1)
        ),
        "mixed": lambda: models.heisenberg(lattices.chain(4), spin=[0.5, 1], total_sz=1),
        "wide": lambda: models.xxz(lattices.chain(4), delta=2, spin=[1.5, 0.5], field=[0.4, 0, 0]),
    }[name]()


each_example = pytest.mark.parametrize(
    "name", ["blockade", "few", "parity", "no three", "mixed", "wide"]
)
some_examples = pytest.mark.parametrize(
    "name", ["blockade", "mixed", *map(slow, ["few", "parity", "no three", "wide"])]
)


def random_state(hamiltonian, configs):
    model = ansatz.RBM(alpha=1, dtype="complex128", spin=hamiltonian.space.spin)
    params = randomised(model.init(jax.random.key(0), configs[:1]), 0.25)
    return model, params, np.exp(np.asarray(model.apply(params, configs)))


@each_example
def test_the_space_and_its_levels_are_those_of_the_projected_matrix(name):
    hamiltonian = example(name)
    matrix, configs = sector_matrix(hamiltonian)
    assert hamiltonian.space.dimension == len(configs)
    assert (hamiltonian.space.all_configs() == configs).all()
    assert vmc.diagonalize(hamiltonian).energy == pytest.approx(np.linalg.eigvalsh(matrix)[0])


@some_examples
def test_local_energies_are_those_of_the_projected_matrix(name, x64):
    hamiltonian = example(name)
    matrix, configs = sector_matrix(hamiltonian)
    model, params, psi = random_state(hamiltonian, configs)
    found = vmc.local_energies(hamiltonian, model, params, configs)
    np.testing.assert_allclose(found, matrix @ psi / psi, rtol=1e-9)


@thorough
@some_examples
def test_chains_stay_in_the_space_and_follow_its_density(name, x64):
    """A χ² test of 8,192 independent samples, with a false alarm rate of 10⁻⁴."""
    hamiltonian = example(name)
    _, configs = sector_matrix(hamiltonian)
    model, params, psi = random_state(hamiltonian, configs)
    # With "no three", the only ways to the likeliest configuration have a weight of 10⁻⁴.
    sampler = vmc.Metropolis(samples=8192, thermalization=1000 if name == "no three" else 40)
    drawn = np.asarray(vmc.sample(jax.random.key(1), hamiltonian, model, params, sampler=sampler))
    counts = (drawn == configs).all(axis=-1).sum(axis=0)
    expected, rare = 8192 * abs(psi) ** 2 / np.vdot(psi, psi).real, abs(psi) < np.median(abs(psi))
    pooled = [np.append(x[~rare], x[rare].sum()) for x in (counts, expected)]
    assert counts.sum() == 8192 and stats.chisquare(*pooled).pvalue > 1e-4


@pytest.mark.parametrize("name", ["blockade", "mixed", "wide"])
def test_the_sectors_hold_every_level(name):
    hamiltonian, asked = example(name), vmc.Symmetry(momentum="auto")
    sectors = Symmetries(hamiltonian, [asked]).refinements(asked)
    levels = np.linalg.eigvalsh(sector_matrix(hamiltonian)[0])
    lowest = [vmc.diagonalize(hamiltonian, vmc.Symmetry.of(each)).energy for each in sectors]
    assert len(sectors) > 1 and min(lowest) == pytest.approx(levels[0])
    assert all(abs(levels - energy).min() < 1e-9 for energy in lowest)


def test_a_constraint_or_a_pattern_of_spins_breaks_symmetries():
    with pytest.raises(InputError, match=r"the constraint .* breaks the translations"):
        vmc.diagonalize(example("no three"), vmc.Symmetry(momentum=0))
    assert example("no three").is_even and example("mixed").repeat.tolist() == [[2]]
    few = Constraint(sum(map(n, range(4))), at_most=1)
    assert not models.ising(lattices.chain(4), h=1).constrained(few).is_even


def test_a_large_space_is_counted_roughly_and_has_starts():
    space = models.rydberg(lattices.chain(60), delta=1, radius=1.5, blockade=1).space
    assert 0.7 < space.dimension / ((1 + 5**0.5) / 2) ** 60 < 1.4  # A Lucas number.
    starts = np.asarray(space.random_configs(jax.random.key(0), 32))
    assert not ((starts == 1) & (np.roll(starts, 1, axis=1) == 1)).any()


ICE = """
lattice = {kind = "square", extent = %d}
[hamiltonian]
model = "ising"
h = 1
constraints = [{operators = "Z Z Z Z", sites = "plaquettes", equals = 1}]
"""


@thorough
@pytest.mark.parametrize(("extent", "cause"), [(3, "into 32 parts"), (10, "lead nowhere")])
def test_moves_that_miss_a_part_are_refused_until_the_user_adds_more(extent, cause):
    """Every plaquette keeps its parity only if whole rows or columns turn over."""
    hamiltonian = build_hamiltonian(tomllib.loads(ICE % extent)).hamiltonian
    with pytest.raises(InputError, match=cause):
        hamiltonian.markov_chain("auto", None, None)
    grid = np.arange(extent**2).reshape(extent, extent)
    lines = (
        f'moves = [{{operators = "{"X " * extent}", sites = {[*grid.tolist(), *grid.T.tolist()]}}}]'
    )
    with_lines = build_hamiltonian(tomllib.loads(ICE % extent + lines)).hamiltonian
    assert len(with_lines.markov_chain("auto", None, None).kernel.moves) == 2 * extent


def test_moves_that_keep_a_parity_are_refused_in_a_large_space():
    ring, few = lattices.chain(40), Constraint(sum(map(n, range(40))), at_most=30)
    in_pairs = models.ising(ring, h=1).constrained(few, moves=vmc.term(ring, "X X", shell=1))
    with pytest.raises(InputError, match="a parity"):
        in_pairs.markov_chain("auto", None, None)
    assert len(in_pairs.markov_chain({"auto": 1, "flip": 1}, None, None).kernel.parts) == 2


def test_a_sum_over_each_place_and_over_all_sites():
    text = """lattice = {kind = "kagome", extent = 2}
    [hamiltonian]
    model = "ising"
    h = 1
    constraints = [
        {sum_of = "n", sites = "triangles", at_most = 1},
        {sum_of = "n", sites = "all", at_least = 4},
    ]"""
    hamiltonian = build_hamiltonian(tomllib.loads(text)).hamiltonian
    assert hamiltonian.space.dimension == 9  # The dimer coverings of a 2×2 honeycomb torus.


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ising(4).constrained(Constraint(X(0), equals=1)), "no real value"),
        (lambda: ising(4).constrained(Constraint(Z(0), equals=3)), "No configuration"),
        (lambda: ising(4).constrained(Constraint(Z(7), equals=1)), "site 7"),
        (lambda: ising(4).constrained(moves=X(0)), "Add a constraint"),
        (lambda: Constraint(Z(0)), "either equals"),
        (lambda: example("mixed") + X(1), "Pauli"),
        (lambda: example("few").space.check(np.ones((2, 6), int)), "breaks the constraints"),
        (lambda: vmc.ground_state(example("mixed"), ansatz.RBM(spin=1)), "spin = 0.5 and 1"),
        (lambda: vmc.ground_state(example("few"), {"kind": "mps"}), "DMRG does not keep"),
        (
            lambda: vmc.ground_state(example("few"), ansatz.Autoregressive(), sampler=vmc.Direct()),
            "break the constraints",
        ),
    ],
)
def test_bad_input_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


@pytest.mark.parametrize("name", ["mixed", "wide"])
def test_dmrg_solves_mixed_spins_and_draws_their_values(name, x64):
    hamiltonian = example(name)
    matrix, configs = sector_matrix(hamiltonian)
    model = built(hamiltonian, {"kind": "mps", "bond": 16, "dtype": "float64"})[0]
    state, _ = swept(hamiltonian, model, best_start(hamiltonian, model, 0).state)
    variables = state.as_variables(model)
    psi = np.exp(np.asarray(model.apply(variables, configs)))
    assert np.vdot(psi, matrix @ psi).real == pytest.approx(np.linalg.eigvalsh(matrix)[0])
    hamiltonian.space.check(model.draw(variables, jax.random.key(0), (64, 4)))


@thorough
@some_examples
def test_a_run_and_its_observables_keep_to_the_space(name):
    hamiltonian = example(name)
    matrix, configs = sector_matrix(hamiltonian)
    result = vmc.ground_state(hamiltonian, steps=300, lanczos=True, progress=False)
    lowest = np.linalg.eigvalsh(matrix)[0]
    assert_converged(result, lowest)
    assert result.lanczos_energy > lowest - 4 * result.lanczos_error - 1e-6
    operator = vmc.Sx(0) @ vmc.Sx(1) + vmc.Sx(2)
    psi = np.exp(np.asarray(result.log_psi(configs), complex))
    inside = sector_matrix(hamiltonian.restricting(operator))[0]
    expected = (np.vdot(psi, inside @ psi) / np.vdot(psi, psi)).real
    value, error, _ = vmc.measure(result, operators={"own": operator}).own["own"]
    assert abs(value - expected) < 4 * error + 1e-6 and error < 0.01


def test_e_infinity_is_the_mean_within_the_constraints():
    matrix, _ = sector_matrix(hamiltonian := example("blockade"))
    assert hamiltonian.infinite_temperature_energy == pytest.approx(matrix.diagonal().real.mean())
    assert hamiltonian.constant == pytest.approx(kron_matrix(hamiltonian.operator, 8).trace() / 256)
