"""The command that repeats the figures, and the separate check of an energy."""

import importlib
import os
import shutil
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from oracles import ROOT
from our_matrix import our_matrix

from ansatz import PairPfaffian
from ansatz.numerics.kernels import call_frame
from vmc.config.hamiltonian import build_hamiltonian


@pytest.fixture
def script(monkeypatch):
    for folder in ("scripts/remeasure", "scripts/benchmarks/suite"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module


def test_the_pages_are_what_the_stored_results_give(script):
    files = script("templates").files()
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, "Run python scripts/remeasure --pages."


def test_every_stored_result_and_every_script_is_one_that_a_page_names(script):
    commands = {x.command for x in script("templates").benchmarks()}
    assert script("results").stored().keys() <= commands
    assert all((ROOT / "scripts/benchmarks" / x.split()[0]).exists() for x in commands)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [(-0.43721, 0.00052, "−0.4372(5)"), (2.4461, 0.0141, "2.446(14)"), (31.4, 2.6, "31(3)")],
)
def test_an_error_stands_in_the_last_digits(script, value, error, text):
    assert script("summaries").with_error(value, error) == text


STAND_IN = """
import json, sys
if sys.argv[1] == "j1j2_rbm":
    sys.exit("no luck")
print("{}")
print(json.dumps({"ms": 1.5, "over_floor": 2.0}))
"""


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it pins two cores"
)
def test_it_stores_what_ran_and_repeats_only_what_failed_or_has_changed(tmp_path):
    def commit(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "change"]):
            subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)

    def remeasure(*arguments):
        command = [sys.executable, tmp_path / "scripts/remeasure", "stages.py", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    files = dict.fromkeys(["vmc/a", "ansatz/a", "samplers/a", "docs/measured/a", "README.md"], "")
    commit(files | {"scripts/benchmarks/stages.py": STAND_IN})
    first = remeasure()
    assert first.returncode == 1 and "no luck" in first.stderr
    page = (tmp_path / "docs/measured/speed.md").read_text("utf-8")
    assert "| `ising_rbm` | 1.5 (2.0×) |" in page and "| `j1j2_rbm` |" not in page
    commit({"README.md": "other words"})
    assert remeasure("--list").stdout == "stages.py j1j2_rbm\n"
    (tmp_path / "vmc/a").write_text("other code")
    assert "commit these first" in remeasure().stderr
    commit({})
    assert len(remeasure("--list").stdout.splitlines()) == 2
    assert remeasure("--list", "--missing").stdout == "stages.py j1j2_rbm\n"


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_the_separate_check_finds_the_amplitudes_by_its_own_pfaffian(script, dtype, x64):
    model, plain = PairPfaffian(dtype=dtype), script("plain_energy")
    configs = np.random.default_rng(0).choice([-1, 1], (21, 12))
    params = model.init(jax.random.key(0), configs)
    pfaffian = script("plain_pfaffian")
    with (
        mock.patch.object(pfaffian, "factors_of", wraps=pfaffian.factors_of) as own,
        mock.patch.object(call_frame, "_kernels_fit", side_effect=AssertionError("a kernel")),
    ):
        logs = plain.plain_log_psi(model, params, entries=12)(configs)
    assert own.called
    np.testing.assert_allclose(np.exp(logs - model.apply(params, configs)), 1, rtol=1e-10)


@pytest.mark.parametrize(
    ("kind", "extent", "sites", "neighbours"),
    [("pyrochlore", [2, 2, 2], 32, 6), ("kagome", [4, 4], 48, 4), ("triangular", [12, 12], 144, 6)],
)
def test_the_separate_check_finds_the_bonds_of_each_site(script, kind, extent, sites, neighbours):
    config = {"lattice": {"kind": kind, "extent": extent}, "hamiltonian": {"model": "heisenberg"}}
    model, _ = script("plain_energy").model_of(config)
    assert np.bincount(model.swaps.ravel()).tolist() == [neighbours] * sites


def test_the_separate_check_refuses_another_hamiltonian(script):
    config = {"lattice": {"kind": "square", "extent": [4, 4]}}
    with pytest.raises(SystemExit, match="J = 2"):
        script("plain_energy").model_of(config | {"hamiltonian": {"model": "heisenberg", "J": 2}})


@pytest.mark.parametrize(
    ("lattice", "model"),
    [
        ({"kind": "triangular", "extent": [3, 4]}, {"model": "heisenberg", "total_sz": 0}),
        ({"kind": "square", "extent": [3, 3]}, {"model": "hubbard", "U": 8, "electrons": [2, 2]}),
    ],
    ids=["spins", "electrons"],
)
def test_the_separate_check_agrees_with_dense_algebra(script, lattice, model):
    plain, rng = script("plain_energy"), np.random.default_rng(0)
    config = {"lattice": lattice, "hamiltonian": model}
    matrix, configs = our_matrix(build_hamiltonian(config).hamiltonian)
    ground = np.linalg.eigh(matrix.real)[1][:, 0]
    psi = ground + 0.1 * rng.normal(size=(len(ground), 2)) @ [1, 1j] / len(ground) ** 0.5
    psi[::50] = 0
    bits = 2 ** np.arange(configs.shape[1])
    table = np.zeros(2 * bits[-1], complex)
    with np.errstate(divide="ignore"):
        table[(configs > 0) @ bits] = np.log(psi)

    def log_psi(s):
        return table[(s > 0) @ bits]

    def energy(state):
        return (np.vdot(state, matrix @ state) / np.vdot(state, state)).real

    own, start = plain.model_of(config)
    s, sums, shift = np.tile(start, (1024, 1)), 0, energy(psi)
    for number in range(80):
        s = plain.sweep(own, log_psi, s, rng)
        sums += plain.moments(own, log_psi, s, shift, rng) if number >= 30 else 0
    gain = shift - energy(psi - 0.1 * (matrix @ psi - shift * psi))
    for step, exact in [(0, 0), (-0.1, -gain)]:
        found, error = plain.with_error(step, sums)
        assert error < gain / 10
        assert abs(found - exact) < 4 * error
