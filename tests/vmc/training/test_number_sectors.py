"""Which sector holds the ground state, against dense matrices and free fermions."""

import itertools
import json

import jax
import numpy as np
import pytest
from commands import SMALL, cli, outcome, result_in, run_stopping, steps_logged
from oracles import basis, further, kron_matrix, rayleigh, slow, thorough

import ansatz
import vmc
from vmc import Hamiltonian, Sz
from vmc.exact.diagonalization import lowest_level
from vmc.exact.lowest_sector import Estimate, SectorSearch
from vmc.exact.sector_theorems import proven_sector, sectors_left
from vmc.lattices import chain
from vmc.models import heisenberg, hubbard, j1j2, t_v, xxz
from vmc.models.spins import exchange
from vmc.support.devices import full_precision
from vmc.support.errors import Stopped
from vmc.symmetry.sector_survey import Level, SectorSurvey
from vmc.training import number_sectors

DIAMOND = """
[lattice]
kind = "edge_list"
edges = [[0,1],[0,2],[1,3],[2,3],[3,4],[3,5],[4,6],[5,6],[6,7],[6,8],[7,9],[8,9],[9,10],[9,11],[10,0],[11,0]]
[hamiltonian]
model = "xxz"
delta = 2
"""  # noqa: E501
EASY_AXIS = """
[lattice]
kind = "chain"
extent = 5
[hamiltonian]
model = "heisenberg"
spin = 1
terms = [{operators = "Sz Sz", coupling = -3, sites = [[0,0],[1,1],[2,2],[3,3],[4,4]]}]
"""
FIELD = 'terms = [{operators = "Sz", coupling = -1.5, sites = "all"}]\n[sampler]'
IN_A_FIELD = SMALL.replace("[sampler]", FIELD) + "[optimizer]\nsteps = 60\n"


def lowest_by_sector(hamiltonian):
    n, levels = hamiltonian.n_sites, hamiltonian.space.levels
    matrix, totals = kron_matrix(hamiltonian.operator, n, levels), basis(n, levels).sum(axis=1) / 2
    blocks = {m: np.ix_(totals == m, totals == m) for m in set(totals)}
    return {m: np.linalg.eigvalsh(matrix[block])[0] for m, block in blocks.items()}


def test_what_the_theorems_say_is_true_of_random_xxz_models():
    rng, proven = np.random.default_rng(0), []
    for _ in range(150):
        spin = rng.choice([0.5, 0.5, 1])
        sites = rng.integers(3, 7) if spin == 0.5 else rng.integers(3, 5)
        pairs = rng.permutation(list(itertools.combinations(range(sites), 2)))
        pairs = pairs[: rng.integers(sites - 1, sites + 2)]
        weak, strong = rng.uniform(-1, 1, len(pairs)), rng.choice([-1.0, 1.0], len(pairs))
        couplings = [(weak, strong), (strong, weak), (weak, weak), (weak, weak[::-1])][
            rng.integers(4)
        ]
        hamiltonian = Hamiltonian(exchange(pairs, *couplings), int(sites), spin)
        if (sector := proven_sector(hamiltonian)) is not None:
            lowest = lowest_by_sector(hamiltonian)
            assert lowest[sector] < min(lowest.values()) + 1e-10, hamiltonian
            proven.append(sector > 0.5)
    assert len(proven) > 50 and sum(proven) > 8


def test_the_theorems_reach_any_size_and_claim_nothing_in_a_field():
    assert proven_sector(j1j2(chain(101), J2=0.7)) == 0.5
    assert proven_sector(xxz(chain(100), delta=0.3, spin=1.5)) == 0
    assert proven_sector(xxz(chain(100), delta=-3)) == 50
    assert proven_sector(heisenberg(chain(100), total_sz=0) + 0.1 * Sz(0)) is None


def ring(sites, keys):
    return f'[lattice]\nkind = "chain"\nextent = {sites}\n[hamiltonian]\n{keys}\n'


def on_all_sites(**couplings):
    tables = (f'{{operators = "{k}", sites = "all", coupling = {v}}}' for k, v in couplings.items())
    return f"\nterms = [{', '.join(tables)}]"


FERRIMAGNET = 'model = "heisenberg"\nspin = [0.5, 1.5]\nanisotropy = [0, 0, -0.3]'
BOSONS = 'model = "bose_hubbard"\nU = 4\nparticles = "any"\nmax_occupation = 4' + on_all_sites(n=-1)
# Each with its lowest energy over all sectors, and the sector that has it.
OPEN_SECTORS = {
    "diamond": (DIAMOND, -8.9843624, {"total_sz": 2}),
    "easy axis": (EASY_AXIS, -18.78490803, {"total_sz": 1}),
    "field": (ring(10, 'model = "heisenberg"\nfield = [0, 0, 1.5]'), -5.975932, {"total_sz": 2}),
    "ferromagnet": (ring(30, 'model = "xxz"\ndelta = -1.5'), -11.25, {"total_sz": 15}),
    "ferrimagnet": (ring(6, FERRIMAGNET), -7.951083, {"total_sz": 3}),
    "bosons": (ring(5, BOSONS), -9.822145, {"particles": 5}),
}


@pytest.mark.parametrize("name", OPEN_SECTORS)
def test_exact_finds_the_lowest_sector_and_names_it(name, command):
    config, energy, sector = OPEN_SECTORS[name]
    run = command("exact", config, "--json")
    found = json.loads(run.stdout)
    assert found["energy"] == pytest.approx(energy, abs=1e-6)
    assert found.items() >= sector.items()
    assert not run.stderr


@pytest.mark.parametrize(
    "name",
    [further("ferromagnet"), *map(slow, ["field", "ferrimagnet", "bosons"])],
)
def test_a_default_run_ends_in_the_lowest_sector(name, command, tmp_path):
    config, energy, sector = OPEN_SECTORS[name]
    command("run", config, "--out", "a")
    result = result_in(tmp_path / "a")
    assert result["energy"] == pytest.approx(energy, rel=1e-3)
    assert result.items() >= (sector | {"verdict": "converged", "warnings": []}).items()


def test_a_number_pins_the_sector(command):
    config, *_ = OPEN_SECTORS["field"]
    run = command("exact", config, "--json", "--set", "hamiltonian.total_sz=0")
    assert json.loads(run.stdout)["energy"] == pytest.approx(-4.515446)


@pytest.mark.parametrize(
    "keys", [{"delta": 0.5}, {"delta": 1, "field": 0.8}, {"delta": 1, "field": 3}]
)
def test_the_levels_are_those_of_all_sectors(keys, command):
    config = ring(6, 'model = "xxz"\n' + "\n".join(f"{key} = {x}" for key, x in keys.items()))
    found = json.loads(command("exact", config, "--json", "--levels", 6).stdout)["levels"]
    expected = np.linalg.eigvalsh(kron_matrix(xxz(chain(6), **keys).operator, 6))[:6]
    assert found == pytest.approx(expected)


def test_an_exact_state_of_particles_names_its_numbers():
    exact = vmc.diagonalize(hubbard(chain(4), U=4, electrons=3))
    assert (exact.electrons, exact.total_sz) == ([2, 1], None)
    filled = vmc.diagonalize(t_v(chain(7, periodic=False), V=0, particles="any") - 0.1 * vmc.n(0))
    assert filled.particles == 4


def test_python_diagonalises_and_samples_in_the_lowest_sector(x64):
    hamiltonian, model = heisenberg(chain(6), field=1.8), ansatz.Jastrow()
    energies = lowest_by_sector(hamiltonian)
    exact = vmc.diagonalize(hamiltonian)
    assert exact.energy == pytest.approx(min(energies.values()))
    assert exact.total_sz == min(energies, key=energies.get) == 2

    params = model.init(jax.random.key(0), exact.configs)
    fresh, sampler = heisenberg(chain(6), field=1.8), vmc.Metropolis(samples=8, thermalization=1)
    draw = jax.jit(lambda key: vmc.sample(key, fresh, model, params, sampler=sampler))
    assert (draw(jax.random.key(1)).sum(axis=-1) == 4).all()
    weights = abs(np.exp(model.apply(params, exact.configs))) ** 2
    inside = basis(6).sum(axis=1) == 4
    logs = np.where(inside, model.apply(params, basis(6)), -np.inf)
    expected = rayleigh(kron_matrix(hamiltonian.operator, 6), logs)
    assert vmc.energy(hamiltonian, model, params, exact.configs, weights) == pytest.approx(expected)


def test_the_theorems_of_fermions():
    free = t_v(chain(200, periodic=False), V=0, particles="any") + 0.5 * sum(map(vmc.n, range(200)))
    levels = 0.5 - 2 * np.cos(np.pi * np.arange(1, 201) / 201)
    assert sectors_left(free) == [(levels < 0).sum()]

    electrons = hubbard(chain(3), U=4, electrons=3)
    assert sectors_left(electrons) == [(2, 1)]
    assert sectors_left(electrons + Sz(0) @ Sz(1)) == [(2, 1), (3, 0)]
    assert sectors_left(electrons + Sz(0)) == [(2, 1), (1, 2), (3, 0), (0, 3)]
    assert (electrons + vmc.Sx(0)).left_open is None


@pytest.mark.parametrize("asked", [None, slow("any"), slow("lowest")])
def test_a_run_trains_in_the_lowest_sector_and_keeps_it(asked, command, tmp_path):
    arguments = "--out", "a", *["--set", f"hamiltonian.total_sz={asked}"] * bool(asked)
    assert "total_sz = 1 holds the lowest state" in command("run", IN_A_FIELD, *arguments).stdout
    result = result_in(tmp_path / "a")
    assert (result["total_sz"], result["verdict"], result["warnings"]) == (1, "converged", [])
    assert "already holds" in command("run", IN_A_FIELD, *arguments).stdout
    assert "already holds" in command("run", "seed = 0\n" + IN_A_FIELD, *arguments).stdout
    pinned = command("run", IN_A_FIELD, "--out", "a", "--set", "hamiltonian.total_sz=0")
    assert "total_sz: 1.0 there, 0" in pinned.stderr

    # The stored state is a function on the whole space.
    model, params = vmc.load("a")
    matrix = kron_matrix(heisenberg(chain(4), field=1.5).operator, 4)
    assert rayleigh(matrix, model.apply(params, basis(4))) == pytest.approx(-2.5, abs=1e-3)


@thorough
def test_a_run_that_was_pinned_is_not_taken_for_the_lowest_state(command):
    command("run", IN_A_FIELD, "--out", "a", "--set", "hamiltonian.total_sz=0")
    assert "total_sz: 0.0 there, 1.0 here" in command("run", IN_A_FIELD, "--out", "a").stderr


@thorough
def test_a_run_in_the_lowest_sector_resumes_to_the_same_end(command, tmp_path):
    command("run", IN_A_FIELD, "--out", "whole")
    out = tmp_path / "broken"
    with pytest.raises(Stopped):
        run_stopping(IN_A_FIELD, out, lambda: steps_logged(out) > 0)
    assert cli("run", out / "config.toml", "--out", out).exit_code == 0
    assert outcome(out) == outcome(tmp_path / "whole")


@thorough
def test_electrons_in_a_field_take_their_lowest_numbers(command, tmp_path):
    config = ring(4, 'model = "hubbard"\nU = 4\nelectrons = "any"' + on_all_sites(n=-1, Sz=-1.2))
    whole = hubbard(chain(4), U=4, electrons="any") - sum(vmc.n(i) + 1.2 * Sz(i) for i in range(4))
    exact = lowest_level(whole)
    numbers = whole.space.occupations(exact.configs[abs(exact.amplitudes).argmax()]).sum(axis=0)
    command("run", "effort = 'quick'\n" + config, "--out", "a")
    result = result_in(tmp_path / "a")
    assert result["electrons"] == numbers.tolist()
    assert result["energy"] == pytest.approx(exact.energy, rel=2e-3)

    model, params = vmc.load("a")
    logs = np.asarray(model.apply(params, exact.configs))
    psi = np.exp(logs - logs.real.max())
    assert abs(np.vdot(psi, exact.amplitudes)) / np.linalg.norm(psi) > 0.98


@thorough
def test_an_excited_state_over_all_sectors_stays_above_one_that_was_narrowed():
    hamiltonian = heisenberg(chain(4), total_sz="any") - 1.3 * sum(map(Sz, range(4)))
    options = {"sampler": vmc.ExactSum(), "steps": 400, "progress": False}
    ground = vmc.ground_state(hamiltonian, **options)
    first = vmc.ground_state(hamiltonian, excited=vmc.Excited(above=[ground]), **options)
    assert (ground.total_sz, first.total_sz) == (1, None)
    assert first.exact_energy == pytest.approx(-2) and first.energy == pytest.approx(-2, abs=0.02)


@pytest.mark.parametrize("method", [further("DMRG"), slow("short trials")])
def test_a_walk_downhill_finds_the_lowest_sector_of_free_fermions(method, monkeypatch):
    """The XX chain in a field fills the modes with cos k below it."""
    monkeypatch.setattr(number_sectors, "is_quick", lambda h: h.space.dimension == 1)
    monkeypatch.setattr(number_sectors, "is_narrow", lambda h: method == "DMRG")
    hamiltonian = xxz(chain(12, periodic=False), delta=0, field=0.45)
    modes = np.cos(np.pi * np.arange(1, 13) / 13) - 0.45
    with full_precision():
        survey = number_sectors.lowest_sector(hamiltonian, vmc.Symmetry())
    assert survey.method == method
    for total_sz, energy, _ in survey.levels:
        filled = np.sort(modes)[: round(6 + total_sz)]
        assert energy == pytest.approx(filled.sum() + 0.45 * 6, abs=0.01)
    assert survey.lowest == (modes < 0).sum() - 6 == 2
    assert not list(survey.warnings(2))


def test_the_walk_passes_local_minima_at_even_numbers_in_few_strides():
    looked_at = []

    def paired(hamiltonian):
        looked_at.append(total_sz := hamiltonian.sector)
        return Estimate((total_sz - 37) ** 2 / 100 + (total_sz % 2 == 0))

    search = SectorSearch(heisenberg(chain(200), field=1), vmc.Symmetry())
    search.look_at([0.0], paired)
    search.descend(paired)
    assert search.survey("DMRG").lowest == 37
    assert len(looked_at) < 30


def test_sectors_that_are_too_close_to_tell_get_a_closer_look_and_no_others():
    rough, closer, looked_at = (
        {0: -5.0, 1: -5.1, 2: -4.95, 3: -2.0},
        {0: -5.2, 1: -5.1, 2: -4.9},
        [],
    )

    def better(hamiltonian):
        looked_at.append(hamiltonian.sector)
        return Estimate(closer[hamiltonian.sector], 0.01)

    search = SectorSearch(heisenberg(chain(6), field=1), vmc.Symmetry())
    search.look_at(rough, lambda hamiltonian: Estimate(rough[hamiltonian.sector], 0.2))
    search.look_closer(better, most=5)
    survey = search.survey("short trials")
    assert looked_at == [1, 0] and survey.lowest == 0
    assert not list(survey.warnings(0))


def test_a_question_that_stays_open_is_said_to():
    levels = (Level(0, -17.70, 0.05), Level(1, -17.68, 0.01))
    close = SectorSurvey(asked="default", method="short trials", lowest=0, levels=levels)
    assert "total_sz = 1 lies lower stays open" in next(close.warnings(0))
    assert close.possible_gain(0) == pytest.approx(0.03)


RING_IN_A_FIELD = """
[lattice]
kind = "chain"
extent = 10
[hamiltonian]
model = "heisenberg"
terms = [{operators = "Sz", coupling = 1.3, sites = "all"}]
[symmetry]
momentum = 0
"""


def test_the_lowest_sector_is_that_of_the_named_quantum_numbers(command):
    """The ground state has Sᶻ = −2 and k = π."""

    def energy(total_sz):
        run = command(
            "exact", RING_IN_A_FIELD, "--json", "--set", f"hamiltonian.total_sz={total_sz}"
        )
        return json.loads(run.stdout)["energy"]

    assert energy("lowest") == pytest.approx(energy("any")) == pytest.approx(-5.392207)
    assert "total Sz = -1" in command("exact", RING_IN_A_FIELD).stdout


@thorough
@pytest.mark.parametrize("asked", ["lowest", "any"])
def test_a_run_finds_the_lowest_sector_of_the_named_quantum_numbers(asked, command, tmp_path):
    settings = f"hamiltonian.total_sz={asked}", "optimizer.steps=100", "sampler.kind=exact"
    command("run", RING_IN_A_FIELD, "--out", "a", *(f"--set={each}" for each in settings))
    result = result_in(tmp_path / "a")
    assert result["total_sz"] == -1 and result["exact_energy"] == pytest.approx(-5.392207)


@thorough
def test_an_excited_state_goes_to_the_sector_of_the_next_level(command, tmp_path):
    config = SMALL.replace('"heisenberg"', '"xxz"\ndelta = 0.3') + "[optimizer]\nsteps = 100"
    command("run", config, "--out", "ground")
    config += "\n[excited]\nabove = ['ground']"
    levels = np.linalg.eigvalsh(kron_matrix(xxz(chain(4), delta=0.3).operator, 4))
    assert json.loads(command("exact", config, "--json").stdout)["energy"] == pytest.approx(
        levels[1]
    )
    command("run", config, "--out", "a")
    result = result_in(tmp_path / "a")
    assert (result["total_sz"], result["overlaps"], result["warnings"]) == (1, [0], [])
    assert result["gap"] == pytest.approx(levels[1] - levels[0], abs=2e-3)
    assert "already holds" in command("run", config, "--out", "a").stdout


@thorough
def test_an_ising_model_that_conserves_sz_is_run_in_its_lowest_sector(command, tmp_path):
    config = SMALL.replace('"heisenberg"', '"ising"\nh = 0\nJ = 1') + "[optimizer]\nsteps = 3"
    terms = 'terms = [{operators = "Sp Sm", coupling = 0.5, shell = 1, add_conjugate = true}]'
    config = config.replace("[sampler]", f"{terms}\n[sampler]")
    command("run", config, "--out", "a")
    assert result_in(tmp_path / "a").items() >= {"total_sz": 2, "energy": -4}.items()
    assert "already holds" in command("run", "seed = 0\n" + config, "--out", "a").stdout


@pytest.mark.slow
def test_dmrg_resolves_the_haldane_gap_of_a_ring(x64):
    ring = vmc.models.heisenberg(vmc.lattices.chain(32), spin=1)
    anisotropic = ring + 0.18 * sum(vmc.Sz(i) @ vmc.Sz(i) for i in range(32))
    survey = number_sectors.lowest_sector(anisotropic, vmc.Symmetry())
    assert survey.lowest == 0
    assert survey.possible_gain(0) == 0
