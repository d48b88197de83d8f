"""A stored run opens with other cores or on a GPU, and an edit of one's own code is noticed."""

import dataclasses
import json
import shutil
import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from commands import cli, log_in
from oracles import ROOT, slow, thorough

import vmc
from ansatz.numerics.tracing import portable_fingerprint
from samplers.support.hardware import H100, hardware, shaped_for
from vmc.runs.fingerprints import versions

RELEASE = ROOT / "tests/releases/062e8ad"
MACHINES = {
    "gpu": lambda: H100,
    "no kernels": lambda: dataclasses.replace(hardware(), cores=0),
    "one core": lambda: dataclasses.replace(hardware(), cores=1),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("own_code.py", "own_factor.toml", "own_model.toml"):
        shutil.copy(RELEASE / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    sys.modules.pop("own_code", None)
    yield tmp_path
    sys.modules.pop("own_code", None)


def edit(project):
    code = project / "own_code.py"
    code.write_text(code.read_text().replace("nn.tanh", "nn.softplus"))
    del sys.modules["own_code"]


def skip_under_other_libraries(run):
    """They trace the same code differently, and then a run only warns."""
    if json.loads((run / "run.json").read_text())["versions"] != versions():
        pytest.skip("the run was stored with other versions of the libraries")


@pytest.mark.parametrize("machine", ["gpu", slow("no kernels"), slow("one core")])
def test_a_released_run_with_a_factor_of_ones_own_opens_anywhere(machine, project):
    run = shutil.copytree(RELEASE / "runs/own_factor", project / "run")
    skip_under_other_libraries(run)
    with shaped_for(MACHINES[machine]()), warnings.catch_warnings(action="error"):
        assert vmc.load(run).params


def test_an_edit_since_a_released_run_is_still_refused(project):
    run = shutil.copytree(RELEASE / "runs/own_model", project / "run")
    skip_under_other_libraries(run)
    vmc.load(run)
    edit(project)
    with pytest.raises(vmc.InputError, match="computes something else"):
        vmc.load(run)


@thorough
def test_a_new_run_goes_on_on_a_gpu_and_notices_an_edit(project):
    command = ["run", "own_factor.toml", "--out", "run", "--set", "ansatz.start=random", "--set"]
    assert cli(*command, "optimizer.steps=2").exit_code == 0
    with shaped_for(H100):
        longer = cli(*command, "optimizer.steps=3")
    assert (longer.exit_code, longer.stderr) == (0, "")
    assert len(log_in(project / "run")) == 3
    edit(project)
    with pytest.raises(vmc.InputError, match="computes something else"):
        vmc.load("run")


def test_a_fingerprint_forgives_rounding_and_nothing_else():
    table = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)

    def of(table=table, scale=0.3, shift=1e-8, order=(0, 1), outer=jnp.tanh):
        def function(x):
            return outer(scale * x @ table + shift)[np.array(order)]

        return portable_fingerprint(function, jnp.ones(40))

    one_entry = table.copy()
    one_entry[3, 4] += 0.01
    assert of().matches(*of(table=np.nextafter(table, np.float32(9)), scale=0.30000004))
    edits = [{"table": each} for each in (one_entry, table.T, 1.001 * table, -table)]
    edits += [{"scale": 0.301}, {"scale": -0.3}, {"shift": 2e-8}, {"shift": 0.0}]
    edits += [{"order": (1, 0)}, {"outer": jnp.sin}]
    assert [keys for keys in edits if of().matches(*of(**keys))] == []
