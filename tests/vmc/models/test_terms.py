"""Named models, terms and disorder, against dense matrices and references."""

import itertools
import json
import tomllib

import numpy as np
import pytest
from oracles import ROOT, assert_converged, kron_matrix

import vmc
from vmc import InputError, Sx, Sy, Sz, X, Z, lattices, models, term
from vmc.config.hamiltonian import build_hamiltonian
from vmc.lattices.places import bonds_by_kind, loops
from vmc.models.terms import places
from vmc.symmetry.quantum_numbers import Symmetries

CASES = json.loads((ROOT / "tests/named_models.json").read_text())
by_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
pytestmark = pytest.mark.filterwarnings("ignore::vmc.ModelWarning")


def built(text):
    return build_hamiltonian(tomllib.loads(text)).hamiltonian


def of_case(case):
    return build_hamiltonian({name: case[name] for name in ("lattice", "hamiltonian")}).hamiltonian


def assert_same(ours, theirs, n, levels=2):
    np.testing.assert_allclose(kron_matrix(ours - theirs, n, levels), 0, atol=1e-12)


def dot(i, j):
    return Sx(i) @ Sx(j) + Sy(i) @ Sy(j) + Sz(i) @ Sz(j)


@by_case
def test_a_named_model_has_the_reference_energy(case):
    assert vmc.diagonalize(of_case(case)).energy == pytest.approx(case["energy"], abs=1e-8)


@pytest.mark.slow
@by_case
def test_the_defaults_solve_a_named_model(case):
    assert_converged(vmc.ground_state(of_case(case), progress=False), case["energy"])


def test_kitaev_with_gamma_is_its_formula_on_each_kind_of_bond():
    lattice, couplings, spins = lattices.honeycomb([2, 2]), (0.3, -0.7, 1.1), (Sx, Sy, Sz)
    expected = vmc.Operator()
    for x, y in itertools.product(range(2), repeat=2):
        first = 4 * x + 2 * y
        # The other end lies at 30°, straight below, or at 150°.
        ends = first + 1, 4 * x + 2 * (1 - y) + 1, 4 * (1 - x) + 2 * y + 1
        for c, second in enumerate(ends):
            a, b = spins[c - 1], spins[c - 2]
            expected += couplings[c] * spins[c](first) @ spins[c](second) + 0.2 * dot(first, second)
            expected += 0.4 * (a(first) @ b(second) + b(first) @ a(second))
    assert_same(models.kitaev(lattice, K=couplings, J=0.2, gamma=0.4).operator, expected, 8)


def test_each_common_key_adds_its_term():
    ring, plain = lattices.chain(3), models.heisenberg(lattices.chain(3), spin=1).operator
    keys = {"field": [0.1, 0.2, 0.3], "anisotropy": 0.4, "dm": [0.5, 0, 0.6]}
    for i, j in [(0, 1), (1, 2), (2, 0)]:
        plain += 0.4 * Sz(i) @ Sz(i) - 0.1 * Sx(i) - 0.2 * Sy(i) - 0.3 * Sz(i)
        plain += 0.5 * (Sy(i) @ Sz(j) - Sz(i) @ Sy(j)) + 0.6 * (Sx(i) @ Sy(j) - Sy(i) @ Sx(j))
    assert_same(models.heisenberg(ring, spin=1, **keys).operator, plain, 3, 3)
    assert_same(
        models.ising(ring, h=0, field=[2, 0, 0]).operator, models.ising(ring, h=1).operator, 3
    )


def test_ring_exchange_moves_the_spins_round_a_plaquette():
    square = lattices.square([2, 2], periodic=False)
    cycle = np.eye(16).reshape(16, 2, 2, 2, 2).transpose(0, 3, 1, 4, 2).reshape(16, 16)
    operator = models.heisenberg(square, J=0, ring_exchange=0.3).operator
    np.testing.assert_allclose(kron_matrix(operator, 4), 0.3 * (cycle + cycle.T), atol=1e-12)


def test_the_chirality_of_three_spins_has_its_known_levels():
    levels = np.linalg.eigvalsh(
        kron_matrix(term(lattices.chain(3), "chirality", sites=[0, 1, 2]), 3)
    )
    np.testing.assert_allclose(
        levels, np.sqrt(3) / 4 * np.array([-1, -1, 0, 0, 0, 0, 1, 1]), atol=1e-12
    )


@pytest.mark.parametrize(
    ("kind", "extent", "kinds", "triangles", "plaquettes", "corners"),
    [
        ("square", 3, 2, 0, 9, 4),
        ("square", 4, 2, 0, 16, 4),
        ("triangular", 3, 3, 18, 27, 4),
        ("honeycomb", 3, 3, 0, 9, 6),
        ("kagome", 3, 6, 18, 9, 6),
        ("cubic", 3, 3, 0, 81, 4),
        ("pyrochlore", 2, 12, 64, 32, 6),
    ],
)
def test_a_torus_has_its_bonds_and_loops(kind, extent, kinds, triangles, plaquettes, corners):
    """On such short periods, a loop that winds round the torus must not count."""
    lattice = getattr(lattices, kind)(extent)
    assert (
        np.bincount(bonds_by_kind(lattice, 1).kinds).tolist()
        == [len(lattice.crystal.cells)] * kinds
    )
    rings, bonds = loops(lattice, "plaquettes").sites, set(map(frozenset, lattice.bonds().tolist()))
    assert rings.shape == (plaquettes, corners)
    assert all({row[k - 1], row[k]} in bonds for row in rings.tolist() for k in range(corners))
    if triangles:
        assert len(loops(lattice, "triangles").sites) == triangles
    else:
        with pytest.raises(InputError, match="make no triangles"):
            loops(lattice, "triangles")


@pytest.mark.parametrize("kind", ["triangular", "kagome"])
def test_triangles_run_anticlockwise(kind):
    lattice = getattr(lattices, kind)(3, periodic=False)
    a, b, c = lattice.positions[loops(lattice, "triangles").sites.T]
    np.testing.assert_array_less(0, np.linalg.det(np.stack([b - a, c - a], axis=1)))


def test_the_ways_to_name_a_place_agree():
    def rows(lattice, **keys):
        return sorted(places(lattice, **keys).sites.tolist())

    square, honeycomb = lattices.square([3, 4], periodic=[True, False]), lattices.honeycomb(3)
    along_y = [[4 * x + y, 4 * x + y + 1] for x in range(3) for y in range(3)]
    for keys in ({"kind": "y"}, {"direction": 90}, {"direction": [0, 2]}, {"displacement": [0, 1]}):
        assert rows(square, **keys) == along_y
    assert rows(square, direction=270) == sorted(row[::-1] for row in along_y)
    assert rows(square, sites="pairs", within=1) == rows(square, shell=1)
    assert rows(honeycomb, kind=1) == rows(honeycomb, displacement=[0, 0], sublattice=[0, 1])
    assert rows(honeycomb, sublattice=1) == [[site] for site in range(1, 18, 2)]
    assert len(rows(honeycomb, shell=2, sublattice=0)) == 27
    assert all(i % 2 and not j % 2 for i, j in rows(honeycomb, shell=1, sublattice=[1, 0]))


def test_a_coupling_may_be_a_law_or_a_list():
    chain = lattices.chain(5, periodic=False)
    by_law = term(chain, "S.S", "J / r**a", sites="pairs", parameters={"J": 2, "a": 1.5})
    assert_same(by_law, models.long_range_heisenberg(chain, J=2, alpha=1.5).operator, 5)
    dimerised = sum(c * dot(i, i + 1) for i, c in enumerate([1.2, 0.8, 1.2, 0.8]))
    assert_same(term(chain, "S.S", "1 + 0.2 * (-1)**x", shell=1), dimerised, 5)
    assert_same(term(chain, "S.S", 0.4, couplings=[3, 2, 3, 2], shell=1), dimerised, 5)


CUSTOM = """
lattice = {kind = "chain", extent = 4}
[hamiltonian]
R = 1.2
detuning = 0.7
terms = [
    {operators = "X", sites = "all", coupling = 0.5},
    {operators = "n", sites = "all", coupling = "-detuning"},
    {operators = "n n", sites = "pairs", coupling = "(R / r)**6"},
]
"""


def test_set_reaches_the_parameters_of_a_custom_model(command):
    run = command("exact", CUSTOM, "--json", "--set", "hamiltonian.detuning=2", "--levels", "3")
    matrix = kron_matrix(models.rydberg(lattices.chain(4), delta=2, radius=1.2).operator, 4)
    np.testing.assert_allclose(json.loads(run.stdout)["levels"], np.linalg.eigvalsh(matrix)[:3])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('terms = [{operators = "Z", sites = "all", coupling = "h"}]', "name 'h' is unknown"),
        ('h = 1\nterms = [{operators = "Z", sites = "all"}]', "key 'h' is unknown"),
        ('terms = [{operators = "Z", sites = "all", coupling = "1 / r"}]', "needs two sites"),
        ('terms = [{operators = "Z", sites = "all", coupling = "1 / x"}]', "not finite"),
        ('terms = [{operators = "Z", sites = "all", coupling = "9**9**9**9"}]', "not valid"),
        ('terms = [{operators = "Z", sites = "all", coupling = "exit(1)"}]', "'exit' is unknown"),
        ('terms = [{operators = "Z", sites = "all", coupling = "x.T"}]', "is no number"),
        ('terms = [{operators = "Z", sites = "all", couplings = [1, 2]}]', "has 16 places"),
        ('terms = [{operators = "Z Z", kind = 3}]', "has 2 kinds"),
        ('terms = [{operators = "Z Z", direction = 45}]', "No place"),
        ('terms = [{operators = "Z Z", displacement = [4, 0]}]', "to itself"),
        ('terms = [{operators = "Z Z", displacement = [1]}]', "2 axes"),
        ('terms = [{operators = "Z", sublattice = 1}]', "from 0 to 0"),
        ('terms = [{operators = "Z Z", shell = 1, displacement = [1, 0]}]', "Give either"),
        ('terms = [{operators = "Sz^0", sites = "all"}]', "no valid power"),
        ('terms = [{operators = "S.S", sites = "plaquettes"}]', "is put on 4 sites"),
        ('model = "kitaev"\nK = 1', "three kinds"),
        ('model = "heisenberg"\nfield = [1, 2]', "its x, y and z"),
        ('model = "heisenberg"\nspin = [0.5, 1, 1]', "do not repeat"),
        ('model = "heisenberg"\nspin = 1\nring_exchange = 1', "spins ½"),
        ('model = "heisenberg"\ndisorder = {dilution = 0.99}', "leaves 0"),
        ('model = "heisenberg"\ndisorder = {bond = 1}', "Did you mean 'bonds'"),
        ('model = "rotors"\ndisorder = {seed = 1}', "no spins"),
    ],
)
def test_a_bad_key_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        built(f'lattice = {{kind = "square", extent = 4}}\n[hamiltonian]\n{keys}')


def test_random_fields_and_bonds_have_their_distribution_and_their_own_numbers():
    clean = models.heisenberg(lattices.chain(400))

    def couplings(symbols, **keys):
        terms = vmc.disordered(clean, **keys).operator.terms
        return np.real([t.coupling for t in terms if [s for s, _ in t.factors] == symbols])

    fields, bonds = couplings(["Sz"], field=2), couplings(["Sz", "Sz"], bonds=0.5)
    # Within 4 standard errors of a uniform distribution's mean and variance.
    assert abs(fields.mean()) < 4 * 2 / 1200**0.5 and abs(fields.var() - 4 / 3) < 4 * 0.06
    assert 0.5 < bonds.min() < 0.52 and 1.48 < bonds.max() < 1.5
    assert (bonds == couplings(["Sx", "Sx"], bonds=0.5, field=2)).all()
    assert (fields == couplings(["Sz"], bonds=0.5, field=2)).all()
    assert abs(np.corrcoef(fields, couplings(["Sz"], field=2, seed=1))[0, 1]) < 4 / 20
    glass = couplings(["Sz", "Sz"], bonds=1, bond_mean=0, distribution="binary")
    assert set(glass) == {-1, 1}


def test_dilution_is_the_model_on_the_sites_that_are_left():
    square = lattices.square([3, 3])
    diluted = vmc.disordered(models.heisenberg(square, field=0.3), dilution=0.25, seed=3)
    removed = diluted.lattice.recipe["without"]
    assert len(removed) == 2 and diluted.space.total_sz == 0.5
    assert_same(diluted.operator, models.heisenberg(square.without(removed), field=0.3).operator, 7)
    assert square.without([0, 4]).without([0, 3]).recipe["without"] == [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("hamiltonian", "order"),
    [
        (lambda: models.shastry_sutherland(lattices.square(4), J=0.8), 32),
        (
            lambda: (
                models.heisenberg(lattices.chain(8))
                + term(lattices.chain(8), "S.S", "0.2 * (-1)**x", shell=1)
            ),
            8,
        ),
        (lambda: models.ising(lattices.chain(6), h=1) + 0.3 * (Z(0) @ X(1) + Z(3) @ X(4)), 2),
    ],
)
def test_a_model_with_a_larger_cell_keeps_the_symmetries_of_that_cell(hamiltonian, order):
    """Its sectors fill the space, and the lowest holds the ground state."""
    hamiltonian, moving = hamiltonian(), vmc.Symmetry(momentum="auto")
    both = vmc.Symmetry(momentum="auto", point_group="auto")
    assert len(Symmetries(hamiltonian, [both]).group) == order
    sectors = Symmetries(hamiltonian, [moving]).refinements(moving)
    assert len(sectors) == len(sectors[0].members)
    lowest = min(vmc.diagonalize(hamiltonian, vmc.Symmetry.of(s)).energy for s in sectors)
    assert lowest == pytest.approx(vmc.diagonalize(hamiltonian).energy, abs=1e-9)


CHAIN = '[lattice]\nkind = "chain"\nextent = [8]\n[hamiltonian]\nmodel = "heisenberg"\n'


@pytest.mark.parametrize(
    ("keys", "coupling", "message"),
    [
        ("D = 1\nd = 2", '"D + d"', "D and d are one key"),
        ("j = 0.5", '"j"', "J and j are one key"),
        ("theta = 1", '"thta"', "'thta' is unknown"),
        ("", "[1, 2, 3]", "use the key couplings"),
        ("", '"(-1)**(x / 2)"', "not a number at every place"),
    ],
)
def test_a_coupling_that_could_be_misread_is_refused(keys, coupling, message):
    with pytest.raises(InputError, match=message):
        built(f'{CHAIN}{keys}\nterms = [{{operators = "S.S", shell = 1, coupling = {coupling}}}]')


def test_couplings_go_round_a_ring_in_order():
    found = term(lattices.chain(4), "S.S", shell=1, couplings=[1, 2, 3, 4])
    assert_same(found, sum((k + 1) * dot(k, (k + 1) % 4) for k in range(4)), 4)


@pytest.mark.parametrize(
    ("make", "where", "once"),
    [
        (lambda **keys: lattices.chain(8, **keys), {"displacement": [4]}, 4),
        (lambda **keys: lattices.triangular([2, 2], **keys), {"sites": "triangles"}, 4),
    ],
)
def test_every_kind_of_place_follows_double_bonds(make, where, once):
    with pytest.raises(InputError, match=r"double_bonds = true.*double_bonds = false"):
        places(make(), **where)
    assert len(places(make(double_bonds=False), **where).sites) == once
    assert len(places(make(double_bonds=True), **where).sites) == 2 * once


def test_disorder_scales_or_removes_a_ring_exchange_as_a_whole():
    square = lattices.square([2, 2], periodic=False)
    ring = models.heisenberg(square, J=0, ring_exchange=1)
    scaled = kron_matrix(vmc.disordered(ring, bonds=0.5, bond_mean=2).operator, 4)
    factor = scaled[0, 0].real / 2
    assert 1.5 < factor < 2.5
    np.testing.assert_allclose(scaled, factor * kron_matrix(ring.operator, 4), atol=1e-12)
    diluted = vmc.disordered(models.heisenberg(square, ring_exchange=1), dilution=0.25)
    assert vmc.diagonalize(diluted).energy == pytest.approx(-1)


def test_a_constraint_goes_with_the_sites_that_it_is_on():
    aligned = vmc.Constraint([Z(0) @ Z(1), Z(2) @ Z(3), Z(4) @ Z(5)], equals=1)
    ising = models.ising(lattices.chain(6), h=1).constrained(aligned)
    assert len(vmc.diagonalize(vmc.disordered(ising, dilution=0.2)).configs) == 2**3
