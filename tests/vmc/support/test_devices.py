"""The same update on any number of devices and processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from commands import (
    RING,
    SMALL,
    cli,
    ended,
    log_in,
    planned,
    result_in,
    started,
    steps_logged,
    wait_for,
)
from oracles import ROOT, basis, sector_matrix, slow, thorough, to_reals

import vmc
from samplers.support.hardware import H100, shaped_for
from vmc.config.file import read_config
from vmc.engine.step import training_step
from vmc.storage.checkpoint import latest
from vmc.storage.folder import RunFolder
from vmc.support.devices import full_precision

ON_DEVICES = """
import json, sys, ansatz, ansatz.derivatives.factors, vmc, vmc.symmetry.orbits
import ansatz.numerics.cholesky
from oracles import to_reals
from toy_models import layered, layered_params, toy
ring, chains = vmc.models.heisenberg(vmc.lattices.chain(4)), {"samples": 24, "chains": 12}
mixed = dict(zip(("model", "params"), toy("mixed")))
dense = {"model": layered, "params": layered_params(float)}
ansatz.derivatives.factors.FEWEST_WEIGHTS = 100
ansatz.numerics.cholesky.NARROWEST_PANEL = 7
cases = {
    "layers": dense | {"optimizer": vmc.SR(solver="samples")},
    "scaled layers": dense | {"optimizer": vmc.MARCH(solver="samples")},
    "blocks": mixed | {"optimizer": vmc.SR(solver="samples")},
    "held": mixed | {"optimizer": vmc.SPRING(solver="samples")},
    "parameters": mixed | {"optimizer": vmc.MARCH(solver="parameters")},
    "cg": mixed | {"optimizer": vmc.SR(solver="cg", diag_shift=1.0), "sampler": vmc.ExactSum()},
    "plain": mixed | {"optimizer": vmc.Gradient(optax="sgd", terms=2, minibatch=9)},
    "factorised": {
        "model": ansatz.RBM(dtype="complex128"),
        "optimizer": vmc.SR(solver="samples"),
        "sampler": vmc.Metropolis(**chains, replicas=2),
    },
    "direct": {
        "model": {"kind": "autoregressive", "hidden": 4, "dtype": "float64"},
        "sampler": vmc.Direct(samples=24),
    },
}
vmc.symmetry.orbits.MAX_CODES = 0 if sys.argv[2] == "no table" else 100
for name, chunk_size in json.loads(sys.argv[1]):
    options = {"sampler": vmc.Metropolis(**chains, final_samples=24)} | cases[name]
    before, after = (
        vmc.ground_state(ring, steps=steps, progress=False, chunk_size=chunk_size, **options)
        for steps in (1, 2)
    )
    step = to_reals(after.params) - to_reals(before.params)
    print(json.dumps([after.devices, after.energy, *step]))
"""
NAMES = ["blocks", "held", "parameters", "cg", "plain", "factorised", "direct", "layers"]


def steps_on(devices, cases, table="no table", platform="cpu"):
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": platform}
    command = [sys.executable, "-c", ON_DEVICES, json.dumps(cases), table]
    output = subprocess.check_output(command, env=os.environ | settings, cwd=ROOT / "tests")
    rows = list(map(json.loads, output.splitlines()))
    assert [row[0] for row in rows] == [devices] * len(cases)
    return [np.array(row[1:]) for row in rows]


@thorough
@pytest.mark.parametrize(
    ("devices", "cases", "table"),
    [
        slow(5, [("layers", 1), ("factorised", None)], "no table"),
        (5, [("blocks", 1), ("held", None)], "no table"),
        slow(5, [("scaled layers", None)], "no table"),
        slow(5, [(name, None) for name in NAMES], "no table"),
        slow(3, [("held", None)], "table"),
        *(slow(n, [("blocks", size) for size in (None, 1, 7)], "no table") for n in (1, 2, 4)),
    ],
)
def test_devices_and_chunks_give_the_same_step(devices, cases, table):
    plain = steps_on(1, [(name, None) for name, _ in cases])
    for (name, _), expected, found in zip(
        cases, plain, steps_on(devices, cases, table), strict=True
    ):
        assert abs(expected[1:]).max() > 1e-3
        np.testing.assert_allclose(found, expected, atol=1e-5 if name == "cg" else 1e-8)


needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@thorough
@needs_gpu
@pytest.mark.parametrize("table", [{"kind": "pairs"}, {"kind": "rbm", "dtype": "complex64"}])
def test_a_gpu_gives_plain_float64_energies_on_trained_states(table, monkeypatch, x64):
    monkeypatch.setattr("vmc.symmetry.orbits.MAX_CODES", 0)
    ring, configs = vmc.models.j1j2(vmc.lattices.chain(10), J2=0.3), basis(10, total_sz=0)
    options = {"steps": 100, "symmetry": {"momentum": [np.pi]}, "progress": False}
    result = vmc.ground_state(ring, table, **options)
    assert result.energy < 0.98 * result.exact_energy
    doubles = jax.tree.map(lambda x: x.astype(np.promote_types(x.dtype, float)), result.params)
    psi = np.exp(np.asarray(result.model.apply(doubles, configs)))
    found = vmc.local_energies(ring, result.model, result.params, configs)
    misfit = np.where(abs(psi) > 0, psi * found, 0) - sector_matrix(ring)[0] @ psi
    assert abs(psi) @ abs(misfit) < 1e-4 * np.vdot(psi, psi).real


@thorough
@needs_gpu
def test_a_gpu_takes_the_step_of_a_cpu(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cases = [("layers", 1), ("held", None), ("factorised", None)]
    found = steps_on(jax.device_count(), cases, platform="")
    for on_gpu, on_cpu in zip(found, steps_on(1, cases), strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-8)


@pytest.mark.parametrize("workload", ["j1j2_rbm", slow("j1j2_vit")])
def test_the_step_lowers_for_a_gpu(workload):
    path = ROOT / f"vmc/examples/bench_{workload}.toml"
    with full_precision(), shaped_for(H100):
        stage = (
            planned(read_config(path, ["sampler.samples=32"]), path.parent)[0].stages[0].prepared
        )
        traced = training_step.trace(stage.step_plan, stage.first_state(0, None))
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "lapack" not in program and "callback" not in program
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def pair(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    joining = "--coordinator", address, "--processes", 2, "--process-id"
    return [started(*arguments, *joining, number, JAX_PLATFORMS="cpu") for number in (0, 1)]


@thorough
def test_two_processes_share_a_run_stop_together_and_hand_it_to_one(tmp_path):
    config, out = tmp_path / "c.toml", tmp_path / "shared"
    config.write_text(SMALL + "[ansatz]\ndtype = 'float64'\n[optimizer]\nsteps = 400\n")
    processes = pair("run", config, "--out", out)
    wait_for(lambda: steps_logged(out), processes[0])
    processes[1].send_signal(signal.SIGTERM)
    assert [ended(process)[0] for process in processes] == [75, 75]
    chains = latest(RunFolder(out))[0].arrays["walkers/configs"]
    assert (chains[:16] != chains[16:]).any()

    shutil.copytree(out, tmp_path / "handed")
    assert [ended(process) for process in pair("run", config, "--out", out)] == [(0, "")] * 2
    assert result_in(out)["devices"] == 2 and len(result_in(out)["resumed_from"]) == 1
    for name in ("alone", "handed"):
        assert cli("run", config, "--out", tmp_path / name).exit_code == 0
        energies = [[row["energy"] for row in log_in(path)] for path in (out, tmp_path / name)]
        np.testing.assert_allclose(*energies, atol=1e-7)
        np.testing.assert_allclose(
            *(to_reals(vmc.load(path).params) for path in (out, tmp_path / name)), atol=1e-7
        )


@pytest.mark.slow
def test_a_process_whose_peer_has_died_leaves_and_the_run_resumes(tmp_path):
    config, out = tmp_path / "c.toml", tmp_path / "shared"
    config.write_text(SMALL + "[optimizer]\nsteps = 3000\n")
    leader, peer = pair("run", config, "--out", out, "--save-every", 0)
    wait_for(lambda: steps_logged(out) > 1, leader)
    for member in (leader, peer):  # The same commands again must leave the first run alone.
        status, errors = ended(started(program=member.args, JAX_PLATFORMS="cpu"))
        assert status == 2 and "Choose another port" in errors
    assert leader.poll() is None and peer.poll() is None
    peer.kill()
    ended(peer)
    status, errors = ended(leader)
    assert status == 1 and "run the same command to resume" in errors and "Traceback" not in errors
    assert cli("run", config, "--out", out).exit_code == 0
    assert result_in(out)["resumed_from"][0] > 0 and result_in(out)["verdict"] == "converged"


@pytest.mark.slow
def test_a_refusal_reaches_every_process(tmp_path):
    (tmp_path / "config.toml").write_text(SMALL)
    for code, errors in map(ended, pair("run", tmp_path / "config.toml", "--out", tmp_path)):
        assert code == 2 and "already holds a config.toml" in errors


@pytest.mark.parametrize(
    "flags",
    ["--processes 2", "--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "--coordinator x"],
)
def test_incomplete_flags_are_refused(flags, command):
    run = command("run", SMALL, "--out", "a", *flags.split())
    assert run.exit_code == 2 and "--process-id" in run.stderr


@thorough
@pytest.mark.parametrize(
    ("keys", "chosen", "is_shared"),
    [
        (["effort=high"], {}, True),
        (["effort=normal"], {}, False),
        (["effort=high", "ansatz.kind=rbm"], {}, False),
        (["effort=high"], {"JAX_NUM_CPU_DEVICES": "1"}, False),
    ],
)
def test_a_pair_state_at_high_effort_gets_a_device_for_each_core(keys, chosen, is_shared):
    script = """
import sys, jax, pathlib, vmc.config.file, vmc.runs.cores
path = pathlib.Path(sys.argv[1])
vmc.runs.cores.core_count = lambda: 3
vmc.runs.cores.share_among_cores(vmc.config.file.read_config(path, sys.argv[2:]), path.parent)
sys.exit(10 + jax.device_count("cpu"))
"""
    config, program = ROOT / "vmc/examples/j1j2_6x6.toml", [sys.executable, "-c", script]
    status, errors = ended(started(config, *keys, program=program, **chosen))
    assert status == 10 + (3 if is_shared else 1), errors


@pytest.mark.slow
def test_two_processes_share_an_evolution(tmp_path):
    config = tmp_path / "c.toml"
    evolution = "[evolution]\nstart = 'neel'\ntime = 0.4\nevery = 0.2\nmeasure = {samples = 512}\n"
    config.write_text(RING + "[sampler]\nsamples = 256\n" + evolution)
    processes = pair("evolve", config, "--out", tmp_path / "shared")
    assert [ended(process) for process in processes] == [(0, "")] * 2
    assert cli("evolve", config, "--out", tmp_path / "alone").exit_code == 0
    shared, alone = (result_in(tmp_path / name) for name in ("shared", "alone"))
    assert shared["devices"] == 2 and shared["final"] == pytest.approx(alone["final"], abs=1e-6)
