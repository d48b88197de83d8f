"""Which total Sᶻ holds the ground state, against diagonalising every sector."""

import itertools
import json
import tomllib

import numpy as np
import pytest
from commands import SMALL, cli, outcome, result_in, steps_logged
from oracles import basis, kron_matrix, rayleigh, slow, thorough

import vmc
from vmc import Hamiltonian, Sz
from vmc.exact.sz_theorems import proven_sector
from vmc.lattices import chain
from vmc.models import heisenberg, j1j2, xxz
from vmc.models.spins import exchange
from vmc.runs.in_folder import run_in_folder
from vmc.strategy import sz_sectors
from vmc.support.devices import full_precision
from vmc.support.errors import Stopped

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


@pytest.mark.parametrize(
    ("config", "default", "lowest"),
    [(DIAMOND, -7.28353, -8.9843624), (EASY_AXIS, -17.58739, -18.78490803)],
    ids=["diamond", "easy axis"],
)
def test_exact_warns_of_a_lower_sector_and_its_cure_works(config, default, lowest, command):
    run = command("exact", config, "--json")
    assert json.loads(run.stdout)["energy"] == pytest.approx(default, abs=1e-5)
    assert f"{lowest:.7g}"[:-1] in run.stderr and 'total_sz = "lowest"' in run.stderr
    cured = command("exact", config, "--json", "--set", "hamiltonian.total_sz=lowest")
    assert json.loads(cured.stdout)["energy"] == pytest.approx(lowest) and not cured.stderr


def test_a_field_too_weak_to_change_the_sector_gives_no_warning(command):
    assert not command("exact", IN_A_FIELD.replace("-1.5", "-0.5")).stderr


def test_a_run_in_a_higher_sector_is_unconverged_even_when_resumed(command, tmp_path):
    command("run", IN_A_FIELD, "--out", "whole")
    result = result_in(tmp_path / "whole")
    assert result["verdict"] == "unconverged" and result["evidence"]["exact"] < 1e-3
    assert result["excess"] == pytest.approx(0.5 / 2, abs=1e-3)
    assert all('total_sz = "lowest"' in warning for warning in result["warnings"][-2:])

    out = tmp_path / "broken"
    with pytest.raises(Stopped):
        run_in_folder(tomllib.loads(IN_A_FIELD), tmp_path, out, lambda: steps_logged(out) > 0)
    assert cli("run", out / "config.toml", "--out", out).exit_code == 0
    assert outcome(out) == outcome(tmp_path / "whole")


def test_the_polarised_state_is_named(command):
    run = command("exact", SMALL.replace('"heisenberg"', '"xxz"\ndelta = -3'))
    assert "a theorem, the fully polarised state lies lower, at -3." in run.stderr


@pytest.mark.parametrize("asked", ["any", slow("lowest")])
def test_any_and_lowest_train_in_the_lowest_sector(asked, command, tmp_path):
    arguments = "--out", "a", "--set", f"hamiltonian.total_sz={asked}"
    assert "total_sz = 1 is the lowest" in command("run", IN_A_FIELD, *arguments).stdout
    result = result_in(tmp_path / "a")
    assert (result["total_sz"], result["verdict"], result["warnings"]) == (1, "converged", [])
    assert "already holds" in command("run", IN_A_FIELD, *arguments).stdout
    assert "total_sz: 1.0 there, 0.0 here" in command("run", IN_A_FIELD, "--out", "a").stderr

    # The stored state is a function on the whole space, as the Hamiltonian is.
    hamiltonian = heisenberg(chain(4), total_sz=asked) - 1.5 * sum(map(Sz, range(4)))
    model, params = vmc.load("a")
    energy = rayleigh(kron_matrix(hamiltonian.operator, 4), model.apply(params, basis(4)))
    assert energy == pytest.approx(-2.5, abs=1e-3)


@thorough
def test_an_excited_state_over_all_sectors_stays_above_one_that_was_narrowed():
    hamiltonian = heisenberg(chain(4), total_sz="any") - 1.3 * sum(map(Sz, range(4)))
    options = {"sampler": vmc.ExactSum(), "steps": 400, "progress": False}
    ground = vmc.ground_state(hamiltonian, **options)
    first = vmc.ground_state(hamiltonian, excited=vmc.Excited(above=[ground]), **options)
    assert (ground.total_sz, first.total_sz) == (1, None)
    assert first.exact_energy == pytest.approx(-2) and first.energy == pytest.approx(-2, abs=0.02)


@thorough
@pytest.mark.parametrize("own", [None, 0.0], ids=["lowest", "default"])
def test_short_trials_find_the_lowest_sector_of_free_fermions(own, monkeypatch):
    """The XX chain in a field fills the modes with cos k below it."""
    monkeypatch.setattr(sz_sectors, "is_quick", lambda h: h.space.dimension == 1)
    hamiltonian = xxz(chain(12, periodic=False), delta=0, total_sz="any")
    hamiltonian -= 0.45 * sum(map(Sz, range(12)))
    modes = np.cos(np.pi * np.arange(1, 13) / 13) - 0.45
    with full_precision():
        survey = sz_sectors.survey_sectors(hamiltonian, "default", own, 150)
    assert survey.method == "short trials"
    for total_sz, energy, _ in survey.levels:
        filled = np.sort(modes)[: round(6 + total_sz)]
        assert energy == pytest.approx(filled.sum() + 0.45 * 6, abs=0.01)
    assert " lies lower, at about" in next(survey.warnings(hamiltonian.in_sector(0).space))
    if own is None:  # A check of the default sector ends at the first that is lower.
        assert survey.lowest == (modes < 0).sum() - 6 == 2
        assert not list(survey.warnings(hamiltonian.in_sector(2).space))


def test_a_question_that_stays_open_is_said_to():
    hamiltonian = heisenberg(chain(40), total_sz="any") + 0.1 * Sz(0)
    survey = sz_sectors.survey_sectors(hamiltonian, "default", 0.0, steps=3)
    assert "stays open" in next(survey.warnings(hamiltonian.in_sector(0).space))
    levels = (sz_sectors.Level(0, -17.70, 0.05), sz_sectors.Level(1, -17.68, 0.01))
    close = sz_sectors.SzSurvey(asked="default", method="short trials", lowest=0, levels=levels)
    assert "total_sz = 1 lies lower stays open" in next(
        close.warnings(hamiltonian.in_sector(0).space)
    )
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
    assert "total_sz = -1 lies lower, at -5.392207" in command("exact", RING_IN_A_FIELD).stderr


@thorough
@pytest.mark.parametrize("asked", ["lowest", "any"])
def test_a_run_finds_the_lowest_sector_of_the_named_quantum_numbers(asked, command, tmp_path):
    settings = f"hamiltonian.total_sz={asked}", "optimizer.steps=100", "sampler.kind=exact"
    command("run", RING_IN_A_FIELD, "--out", "a", *(f"--set={each}" for each in settings))
    result = result_in(tmp_path / "a")
    assert result["total_sz"] == -1 and result["exact_energy"] == pytest.approx(-5.392207)


@thorough
@pytest.mark.parametrize("asked", ["", '\ntotal_sz = "lowest"'], ids=["default", "lowest"])
def test_an_excited_state_warns_if_the_next_level_has_another_sz(asked, command, tmp_path):
    config = SMALL.replace('"heisenberg"', f'"xxz"\ndelta = 0.3{asked}') + "[optimizer]\nsteps = 60"
    command("run", config, "--out", "ground")
    config += "\n[excited]\nabove = ['ground']"
    next_level = lowest_by_sector(xxz(chain(4), delta=0.3))[1]
    words = f"The next level lies at total_sz = 1, at {next_level:.10g}"
    assert words in command("exact", config).stderr
    assert words in command("run", config, "--out", "a").stdout
    assert result_in(tmp_path / "a")["evidence"]["other_sz"] > 0.1
    assert "already holds" in command("run", config, "--out", "a").stdout
    assert not command("exact", config, "--set", "hamiltonian.total_sz=0").stderr


@thorough
@pytest.mark.parametrize("field", [0.01, 2.5])
def test_a_run_that_leaves_the_sector_open_is_never_converged(field, monkeypatch):
    monkeypatch.setattr("vmc.exact.diagonalization.QUICK_ENTRIES", 0)
    with pytest.warns(UserWarning, match="total_sz"):
        hamiltonian = heisenberg(chain(6)) + field * sum(map(Sz, range(6)))
    result = vmc.ground_state(hamiltonian, {"kind": "rbm"}, steps=100, progress=False)
    true = (result.energy - min(lowest_by_sector(hamiltonian).values())) / result.excess_scale
    assert result.evidence["residual"] < 1e-3 and '"lowest"' in result.warnings[-1]
    assert result.excess == pytest.approx(max(true, 1e-3), rel=1e-3)


@thorough
def test_an_ising_model_that_conserves_sz_is_given_a_cure_that_it_takes(command):
    config = SMALL.replace('"heisenberg"', '"ising"\nh = 0\nJ = -0.25') + "[optimizer]\nsteps = 3"
    terms = 'terms = [{operators = "Sp Sm", coupling = 0.5, shell = 1, add_conjugate = true}]'
    run = command("run", config.replace("[sampler]", f"{terms}\n[sampler]"), "--out", "a")
    assert "optimizer.steps = 1000" in run.stdout and "total_sz" not in run.stdout
