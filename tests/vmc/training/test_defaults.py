"""The family, the stages and the effort of a run that leaves them open."""

import tomllib

import jax
import numpy as np
import pytest
from commands import cli, log_in, outcome, planned, result_in
from oracles import ROOT, further, rayleigh, sector_matrix, thorough

import vmc
from vmc import lattices
from vmc.families import schedule
from vmc.families.budgets import BUDGETS
from vmc.families.catalogue import built, family_holding, suggestion_for
from vmc.families.family import Need
from vmc.families.pairs.family import PairFamily
from vmc.models import heisenberg, ising, j1j2
from vmc.operators.signs import choose_signs

RING = '[lattice]\nkind = "chain"\nextent = 8\n[hamiltonian]\nmodel = "j1j2"\nJ2 = 0.3\n'
FRUSTRATED = j1j2(lattices.chain(8), J2=0.3)


@pytest.fixture
def small_budgets(monkeypatch):
    for effort, budget in BUDGETS.items():
        monkeypatch.setitem(BUDGETS, effort, budget._replace(steps=30, samples=256))
    monkeypatch.setattr(schedule, "MOST_FINAL", schedule.FEWEST_FINAL)


@pytest.mark.parametrize(
    ("hamiltonian", "kind"),
    [
        (heisenberg(lattices.square(4)), None),
        (heisenberg(lattices.chain(32), spin=1), "mps"),
        (j1j2(lattices.square([16, 2], [True, False]), J2=0.5), "mps"),
        (heisenberg(lattices.square(6)), "symmetric_rbm"),
        (ising(lattices.square(6), h=0.3), None),
        (heisenberg(lattices.square(8, False)), "symmetric_rbm"),
        (heisenberg(lattices.square(6), spin=1), "local"),
        (heisenberg(lattices.square(8, False)) + 0.3 * vmc.Sz(0) @ vmc.Sz(1), "local"),
        (heisenberg(lattices.kagome(4)), "pairs"),
        (heisenberg(lattices.triangular(6), spin=1), None),
    ],
    ids=[
        "small",
        "spin 1",
        "ladder",
        "positive",
        "classical",
        "open",
        "spin 1, square",
        "impure",
        "frustrated",
        "no pairs",
    ],
)
def test_the_family_follows_from_the_hamiltonian(hamiltonian, kind):
    assert suggestion_for(hamiltonian).family.kind == (kind or "rbm")


def test_a_projection_is_sized_by_its_sector_and_not_by_the_whole_group():
    """The 768 symmetries of this pyrochlore cluster would be too many. A sector has 256."""
    stage = PairFamily().stage_for(heisenberg(lattices.pyrochlore(2)), "normal")
    assert stage.symmetry == vmc.Symmetry.open_in(schedule.PROJECTIONS[0])


@pytest.mark.parametrize(
    ("extent", "changes"), [(6, {"cell": [6, 6]}), (8, {"cell", "factors"}), (10, {"factors"})]
)
def test_high_effort_enlarges_the_cell_as_far_as_the_projection_allows(extent, changes):
    hamiltonian = j1j2(lattices.square(extent), J2=0.5)
    grown = PairFamily().filled(Need(hamiltonian)).enlarged(hamiltonian, BUDGETS["high"])
    assert changes in (grown, grown.keys())


def test_only_keys_of_a_model_keep_the_run_from_choosing_one(x64):
    config = {"lattice": {"kind": "chain", "extent": 30}, "hamiltonian": {"model": "heisenberg"}}
    given = {}, {"ansatz": {}}, {"sampler": {"kind": "direct"}}, {"ansatz": {"alpha": 1}}
    kinds = [planned(config | x, ROOT)[1]["ansatz"]["kind"] for x in given]
    assert kinds == ["mps", "mps", "mps", "rbm"]


@pytest.mark.parametrize(
    ("hamiltonian", "table"),
    [
        (heisenberg(lattices.chain(30)), {"kind": "mps", "bond": 24}),
        (heisenberg(lattices.chain(30)), {}),
        (
            heisenberg(lattices.square(6)),
            {"kind": "symmetric_rbm", "cell": [2, 2], "alpha": 8, "bias": False},
        ),
        (heisenberg(lattices.square(6)), {"kind": "symmetric_rbm", "alpha": 4, "bias": False}),
        (heisenberg(lattices.square(4), spin=1), {"kind": "symmetric_rbm", "alpha": 4}),
        further(
            j1j2(lattices.square(6), J2=0.5),
            {"kind": "pairs", "cell": [2, 2], "antiperiodic": [True, False]},
        ),
    ],
    ids=["mps", "rbm", "enlarged twice", "fewer units", "not the first choice", "pairs"],
)
def test_parameters_alone_tell_which_default_they_are_from(hamiltonian, table, x64):
    model = built(hamiltonian, table)[0]
    params = jax.jit(model.init)(jax.random.key(3), hamiltonian.space.first_config()[None])
    found = family_holding(hamiltonian, params)
    if not table:
        assert found is None
        return
    filled = found.family.filled(Need(hamiltonian, choose_signs(hamiltonian, "auto")))
    assert table.items() <= filled.table.items()


@thorough
def test_a_higher_effort_goes_on_from_a_finished_pair_state(command, small_budgets, tmp_path):
    config, out = RING + '[ansatz]\nkind = "pairs"\n', tmp_path / "run"
    first = command("run", 'effort = "quick"\n' + config, "--out", out)
    assert "the plan, about" in first.stdout and "1. 30 steps of" in first.stdout
    before = log_in(out)
    assert command("run", config, "--set", "effort=normal", "--out", out).exit_code == 0
    result, (matrix, configs) = result_in(out), sector_matrix(FRUSTRATED)
    assert log_in(out)[:30] == before and result["resumed_from"] == [30] and result["symmetry"]
    model, params = vmc.load(out)
    with jax.enable_x64(True):
        energy = rayleigh(matrix, jax.jit(model.apply)(params, configs))
    assert abs(result["energy"] - energy) < 4 * result["error"] + 1e-5
    assert energy == pytest.approx(np.linalg.eigvalsh(matrix)[0], rel=1e-3)

    finished = outcome(out)
    assert "already holds" in cli("run", out / "config.toml", "--out", out).stdout
    lower = command("run", 'effort = "quick"\n' + config, "--out", out)
    assert lower.exit_code == 2 and "effort" in lower.stderr and outcome(out) == finished


@pytest.mark.slow
def test_raising_the_effort_ends_where_asking_for_it_at_once_does(command, small_budgets, tmp_path):
    config = RING + '[ansatz]\nkind = "pairs"\n'
    for effort, out in [("quick", "raised"), ("high", "raised"), ("high", "at_once")]:
        assert command("run", config, "--set", f"effort={effort}", "--out", out).exit_code == 0
    raised, at_once = (outcome(tmp_path / out) for out in ("raised", "at_once"))
    assert raised[:2] == at_once[:2] and raised[0]["lanczos_energy"] is not None
    stored = tomllib.loads((tmp_path / "raised/config.toml").read_text())
    kinds = [factor["kind"] for factor in stored["stages"][-1]["ansatz"]["factors"]]
    assert kinds == ["jastrow", "symmetric_rbm"]


def test_what_the_user_leaves_open_comes_from_the_plan(x64):
    config = tomllib.loads(RING + '[ansatz]\nkind = "pairs"\nantiperiodic = true\n')
    given = {"optimizer": {"learning_rate": 0.02}, "sampler": {"samples": 128}}
    own, filled = (planned(config | x, ROOT)[1] for x in ({}, given))
    assert (filled["optimizer"]["learning_rate"], filled["sampler"]["samples"]) == (0.02, 128)
    assert filled["optimizer"]["diag_shift"] == own["optimizer"]["diag_shift"] == 0.003
    assert filled["sampler"]["thermalization"] == own["sampler"]["thermalization"] == 10


@thorough
def test_given_keys_hold_when_the_effort_is_raised(command, small_budgets, tmp_path):
    config = RING + '[ansatz]\nkind = "mps"\nbond = 6\n[sampler]\nsamples = 64\n'
    for effort in ("quick", "normal"):
        assert command("run", config, "--set", f"effort={effort}", "--out", "run").exit_code == 0
    stored = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (stored["stages"][1]["ansatz"]["bond"], stored["sampler"]["samples"]) == (6, 64)


@thorough
def test_a_pfaffian_solves_a_model_with_no_conserved_sz(small_budgets):
    pairs = [(site, (site + 1) % 8) for site in range(8)]
    strengths = {vmc.Sx: 1.0, vmc.Sy: 0.6, vmc.Sz: 0.8}
    terms = [J * spin(i) @ spin(j) for i, j in pairs for spin, J in strengths.items()]
    hamiltonian = vmc.Hamiltonian(sum(terms), lattices.chain(8))
    result = vmc.ground_state(hamiltonian, {"kind": "pfaffian"}, progress=False)
    assert result.energy == pytest.approx(result.exact_energy, rel=3e-3)
    with pytest.raises(vmc.InputError, match="no mean field to start from"):
        vmc.ground_state(ising(lattices.chain(8), h=1), {"kind": "pfaffian"})


@thorough
def test_a_stage_that_enlarges_the_model_loses_no_energy():
    model, exact = {"kind": "pairs", "cell": 2, "start": "random"}, vmc.ExactSum()
    larger = {"cell": 4, "factors": ["jastrow", {"kind": "rbm", "alpha": 1}]}
    stages = [vmc.Stage(steps=20), vmc.Stage(steps=1, model=larger)]
    result = vmc.ground_state(FRUSTRATED, model, stages=stages, sampler=exact, progress=False)
    first, *_, before, after = (row["energy"] for row in result.history)
    assert abs(after - before) < 0.01 * (first - before) and len(result.params) == 3


@thorough
def test_a_chain_gets_its_gap_from_two_matrix_product_states(command, small_budgets, tmp_path):
    config = RING + '[ansatz]\nkind = "mps"\nbond = 16\n'
    assert command("run", config, "--out", "ground").exit_code == 0
    assert (
        command("run", config + '[excited]\nabove = ["ground"]\n', "--out", "next").exit_code == 0
    )
    levels = np.linalg.eigvalsh(sector_matrix(FRUSTRATED)[0])
    assert result_in(tmp_path / "ground")["energy"] == pytest.approx(levels[0], abs=1e-4)
    assert result_in(tmp_path / "next")["gap"] == pytest.approx(levels[1] - levels[0], abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("effort=extreme", "'high', or a multiple of the normal"),
        ("effort=0.1", "from 0.25 up"),
        ("effort=true", "from 0.25 up"),
        ("ansatz.kind=pairs ansatz.cell=3", "does not tile"),
        ("ansatz.kind=pairs ansatz.cell=1000000000", "does not tile"),
        ("ansatz.kind=pairs ansatz.total_spin=5", "Use at most 4"),
        ("ansatz.kind=pairs ansatz.total_spin=0 ansatz.spin_angles=1000000000", "1 to 64"),
        ("ansatz.kind=symmetric_rbm ansatz.alpha=1e12", "smaller model"),
        ("ansatz.kind=pairs hamiltonian.spin=1", "for spins ½"),
        ("ansatz.kind=pairs ansatz.antiperiodic=[true,true]", "one value for each axis"),
        ("ansatz.kind=pairs ansatz.factors=['rbn']", "factors, entry 1"),
        ("ansatz.kind=pairs ansatz.factors=['mps']", "so it comes first"),
        ("stages=[{steps=9},{steps=1,ansatz={alpha=1}}]", "Stage 2: RBM cannot take over"),
        ("ansatz.kind=mps ansatz.bond=5000", "from 1 to 1024"),
        ("ansatz.kind=mps ansatz.order=[0,1]", "each site from 0 to 7 once"),
    ],
)
def test_bad_keys_are_refused_and_leave_no_folder(keys, message, command, tmp_path):
    refusal = command("run", RING, "--out", "run", *(f"--set={key}" for key in keys.split()))
    assert refusal.exit_code == 2 and message in refusal.stderr and not (tmp_path / "run").exists()
