import json
import subprocess
import sys
import tomllib

import jax
import pytest
from commands import RING, contents, planned
from flax import serialization
from oracles import ROOT

from vmc.config.file import read_config
from vmc.runs import evolution_folder
from vmc.support.devices import full_precision
from vmc.sweeps.plan import read_sweep
from vmc.training.plan_warnings import plan_warnings

SHORT = ["--set", "optimizer.steps=30", "--set", "sampler.samples=32"]
TERM = "[[hamiltonian.terms]]\n"


def test_a_run_fills_its_folder_and_its_own_config_repeats_it(command, tmp_path):
    run = command("run", RING, "--out", "a", *SHORT)
    assert run.exit_code == 0
    assert "step 30/30" in run.stdout and "exact     -2 " in run.stdout and "\x1b" not in run.stdout
    result = json.loads((tmp_path / "a/result.json").read_text())
    assert -2 - 4 * result["error"] < result["energy"] < -1.98
    fixed = {"n_sites": 4, "steps": 30, "devices": 1, "resumed_from": [], "warnings": []}
    assert result.items() >= fixed.items() and result["v_score"] >= 0 and result["variance"] >= 0
    log = [json.loads(line) for line in (tmp_path / "a/log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log] == list(range(1, 31))
    assert result["energy"] not in [row["energy"] for row in log]
    saved = (tmp_path / "a/checkpoints/step_0000000030.msgpack").read_bytes()
    assert serialization.msgpack_restore(saved)["arrays"]["psi/params/params/weights"].shape == (
        4,
        32,
    )

    filled = (tmp_path / "a/config.toml").read_text()
    assert tomllib.loads(filled)["sampler"]["chains"] == 32
    assert command("run", filled, "--out", "b").exit_code == 0
    for name in ("config.toml", "log.jsonl", "result.json"):
        assert (tmp_path / "b" / name).read_text() == (tmp_path / "a" / name).read_text()


def test_a_run_never_overwrites_another(command, tmp_path):
    command("run", RING, "--out", "a", *SHORT)
    before = contents(tmp_path / "a")
    other = command("run", RING + "J = 2", "--out", "a", *SHORT)
    same = command("run", RING, "--out", "a", *SHORT)
    assert (other.exit_code, same.exit_code) == (2, 0)
    assert "hamiltonian.j: 1.0 there, 2 here" in other.stderr and "finished" in same.stdout
    assert contents(tmp_path / "a") == before
    assert command("run", RING, "--out", "c.toml", *SHORT).exit_code == 2


def test_a_run_can_start_from_another(command, tmp_path):
    command("run", RING, "--out", "a", *SHORT)
    further = RING + "[ansatz]\nstart_from = 'a'\n"
    assert command("run", further, "--out", "b", *SHORT).exit_code == 0
    first = [json.loads((tmp_path / f / "log.jsonl").read_text().splitlines()[0]) for f in "ab"]
    assert first[1]["energy"] < -1.98 < -1.9 < first[0]["energy"]
    misfit = command("run", further + "alpha = 1", "--out", "c")
    assert misfit.exit_code == 2 and "float32[4, 32]" in misfit.stderr


@pytest.mark.thorough
def test_a_model_that_starts_from_another_gains_the_biases_that_it_needs(command, tmp_path):
    command("run", RING, "--out", "a", *SHORT)
    field = RING + f"total_sz = 0\n{TERM}operators = 'Z'\nsites = [0]\n[ansatz]\n"
    assert command("run", field + "start_from = 'a'", "--out", "b", *SHORT).exit_code == 0
    (tmp_path / "a").rename(tmp_path / "moved")
    longer = "--set", "optimizer.steps=40"
    assert command("run", field + "start_from = 'a'", "--out", "b", *SHORT, *longer).exit_code == 0
    result = json.loads((tmp_path / "b/result.json").read_text())
    assert result["energy"] == pytest.approx(result["exact_energy"], rel=1e-2)
    assert (
        "With bias = false" in command("run", field + "bias = false", "--out", "c", *SHORT).stdout
    )


def test_exact_takes_the_sector_of_the_last_stage(command):
    config = RING + "[[stages]]\nsteps = 1\nsymmetry.momentum = 2"
    assert json.loads(command("exact", config, "--json").stdout)["energy"] == pytest.approx(-1)


def test_a_terminal_gets_a_live_bar(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    output = command("run", RING, "--out", "a", *SHORT).stdout
    assert "━" in output and "acceptance" in output and "\x1b[" in output


@pytest.mark.parametrize(
    "config",
    [
        RING,
        ("# café\n" + RING).replace("\n", "\r\n").encode("utf-8-sig"),
        ("# café\n" + RING).replace("\n", "\r\n").encode("cp1252"),
        '[Lattice]\nKind = "Chain"\nextent = 4\n[HAMILTONIAN]\nmodel = "Heisenberg"\nj = 1',
        RING.replace('model = "heisenberg"', "")
        + "".join(f'{TERM}operators = "{s} {s}"\nshell = 1\n' for s in ("sx", "Sy", "SZ")),
        RING.replace("heisenberg", "xxz")
        + f'delta = 0\n{TERM}operators = "Z Z"\ncoupling = [0.125, 0]\nadd_conjugate = true\n'
        + "sites = [[0, 1], [1, 2], [2, 3], [3, 0]]",
        RING.replace(
            '"chain"\nextent = [4]', '"edge_list"\nedges = [[0, 1], [1, 2], [2, 3], [3, 0]]'
        ),
    ],
)
def test_other_spellings_give_the_same_energy(command, config):
    output = json.loads(command("exact", config, "--json").stdout)
    assert output == {"energy": pytest.approx(-2), "n_sites": 4, "total_sz": 0}


def test_a_lower_polarised_state_is_taken_unless_the_sector_was_chosen(command):
    ferromagnet = RING.replace("heisenberg", "xxz") + "delta = -3\n"
    assert "total Sz = 2: 1 states\nenergy    -3\n" in command("exact", ferromagnet).stdout
    assert "total Sz = 0" in command("exact", ferromagnet + "total_sz = 0").stdout


def test_a_doubled_pair_is_refused(command):
    run = command("exact", RING, "--json", "--set", "lattice.extent=[2]")
    assert run.exit_code == 2 and "double_bonds" in run.stderr


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (RING.replace("heisenberg", "heisenburg"), ["model", "'heisenburg'", "mean 'heisenberg'"]),
        (RING.replace("chain", "sqare"), ["kind", "'sqare'", "mean 'square'"]),
        (RING + "[optimiser]", ["'optimiser'", "mean 'optimizer'"]),
        (RING + "[optimizer]\nstep = 5", ["[optimizer]", "'step'", "mean 'steps'"]),
        (RING + "[optimizer]\nkind = 'sprnig'", ["mean 'spring'"]),
        (RING + "[optimizer]\nlearning_rate = -1", ["learning_rate = -1", "above 0"]),
        (RING + "[ansatz]\ndtype = 'complex'", ["dtype", "mean 'complex64'"]),
        (RING + "[ansatz]\nalpha = 1e12", ["GB", "smaller model"]),
        (RING + "[ansatz]\nkind = 'nowhere:Net'", ["nowhere", "beside the config"]),
        (RING + "total_sz = 0.5", ["total_sz = 0.5", "Use total_sz = 1"]),
        (RING + "J = nan", ["J = nan", "finite"]),
        (RING + "J = true", ["J = True", "finite"]),
        (RING + "J = 1\nj = 2", ["twice"]),
        (RING.replace("heisenberg", "ising"), ["h is missing"]),
        (RING + TERM + "operators = 'Sp'\nsites = [1]", ["Hermitian", "Sp(1)", "add_conjugate"]),
        (
            RING + "total_sz = 0\n" + TERM + "operators = 'X'\nsites = 'all'",
            ["total_sz = 0", "X(0)"],
        ),
        (RING + TERM + "operators = 'X X'\nsites = [1]", ["entry 1", "one site for each"]),
        (RING + "[sampler]\nmoves = 'flip'", ["moves = 'flip'", "'exchange'"]),
        (RING.replace('"heisenberg"', '"ising"\nh = 1\n[sampler]\nmoves = "exchange"'), ["'flip'"]),
        (RING.replace("4", "40") + "[sampler]\nkind = 'exact'", ["137,846,528,820", "limit"]),
        (RING.replace("4", "100000"), ["extent = [100000]", "4,096"]),
        (RING + "[symmetry]\nmomentum = [1, 1]", ["[symmetry]", "from [0] to [3]"]),
        (RING + "[[stages]]\nsteps = 1\nsampler.sample = 2", ["Stage 1", "mean 'samples'"]),
        (RING + "[[stages]]\noptimizer.steps = 1", ["Stage 1", "steps = ..."]),
        (RING + "[ansatz]\nstart_from = 'nowhere'", ["start_from", "no checkpoint"]),
        ("", ["[lattice]", "kind is missing"]),
        ("lattice = 3", ["under [lattice]"]),
        (RING.encode("utf-16"), ["UTF-8"]),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(command, config, words, tmp_path, caplog):
    with jax.log_compiles():
        run = command("run", config, "--out", "a")
    assert (run.exit_code, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert [word for word in words if word not in run.stderr] == []
    assert "XLA compilation" not in caplog.text and not (tmp_path / "a").exists()


def test_a_diagonalisation_past_the_limit_is_refused(command):
    run = command("exact", RING, "--set", "lattice.extent=[36]")
    assert run.exit_code == 2 and "9,075,135,300 states" in run.stderr


def test_help_does_not_import_jax():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vmc", "--help"], capture_output=True, text=True
    )
    assert "exact" in output.stdout and "typer" in output.stderr and "jax" not in output.stderr


def test_importing_changes_no_global_setting():
    code = "import jax; a = dict(jax.config.values); import vmc.config; b = jax.config.values; "
    subprocess.run([sys.executable, "-c", code + "assert all(b[k] == a[k] for k in a)"], check=True)


@pytest.mark.thorough
@pytest.mark.parametrize("path", sorted(ROOT.glob("vmc/examples/*.toml")), ids=lambda p: p.stem)
def test_shipped_configs_build(path):
    config = read_config(path)
    if evolution := config.pop("evolution", None):
        # A start that is a folder needs a run first, which the rest of the config describes.
        evolving = config | {"evolution": evolution | {"start": "+x"}}
        with full_precision():
            filled = evolution_folder.planned(evolving, path.parent)[1]
            assert evolution_folder.planned(filled, path.parent)[1] == filled
    if "sweep" in config:
        sweep = read_sweep(config)
        config = sweep.config(sweep.corner(0) | (sweep.listed or [{}])[0])
    with full_precision():
        plan, filled = planned(config, path.parent)
        assert planned(filled, path.parent)[1] == filled
    # The signs of this frustrated ring happen to be Marshall's, which the run cannot know.
    assert len(list(plan_warnings(plan))) == (path.stem == "subsampled_ring")
