"""What each stage asks of a GPU, found with no card."""

import importlib.util
import json
import math
import subprocess
import sys

import jax
import numpy as np
import pytest
import tomli_w
from commands import planned
from jax.extend.core import jaxprs_in_params
from oracles import ROOT, further, slow, thorough

import vmc
from samplers.support.hardware import H100, hardware, shaped_for
from vmc.config.file import read_config
from vmc.families.pairs import starts as pair_starts
from vmc.families.pairs.family import PairFamily
from vmc.support.devices import full_precision
from vmc.training.outline import introduction

BENCHMARKS, EXAMPLES = ROOT / "scripts/benchmarks", ROOT / "vmc/examples"


def config(kind, extent, hamiltonian, periodic=True, **tables):
    lattice = {"kind": kind, "extent": extent, "periodic": periodic}
    return {"lattice": lattice, "hamiltonian": hamiltonian, **tables}


def serial_scatters(jaxpr):
    """XLA turns a scatter of complex128 into a loop over its places. JAX splits a sum in two."""
    found = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name.startswith("scatter") and name not in ("scatter-add", "scatter-sub"):
            array, places, _ = (var.aval for var in equation.invars)
            if array.dtype == np.complex128 and math.prod(places.shape[:-1]) > 1:
                found.append(str(equation))
        for inner in jaxprs_in_params(equation.params):
            found += serial_scatters(inner)
    return found


def test_a_scatter_that_would_serialise_is_seen(x64):
    def within_a_loop(method):
        def turn(_, x):
            return getattr(x.at[np.array([0, 2])], method)(1j)

        return jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 2, turn, x))(np.ones(4, complex))

    assert len(serial_scatters(within_a_loop("set").jaxpr)) == 1
    assert not serial_scatters(within_a_loop("add").jaxpr)


J1J2, HUBBARD = {"model": "j1j2", "J2": 0.4}, {"model": "hubbard", "U": 4, "electrons": [2, 2]}
WIDE = {"dtype": "complex128"}
SMALL = {
    "Jastrow factor and black box": config(
        "chain",
        [6],
        J1J2,
        ansatz={"kind": "jastrow", **WIDE, "factors": [{"kind": "resnet", "depth": 1}]},
    ),
    "black box in double precision": config(
        "chain", [6], J1J2, ansatz={"kind": "resnet", "depth": 1, "dtype": "float64"}
    ),
    "backflow": config("chain", [6], HUBBARD),
    "Pfaffian": config("chain", [6], J1J2, ansatz={"kind": "pfaffian", **WIDE}),
    "matrix product": config("chain", [6], J1J2, ansatz={"kind": "mps", "bond": 4, **WIDE}),
    "RBM": config("chain", [6], J1J2, ansatz={"kind": "rbm", **WIDE}),
    "real time": config("chain", [6], J1J2, evolution={"start": "neel", "time": 1.0}),
}
QUICK = ["Jastrow factor and black box", "black box in double precision", "backflow"]


@pytest.mark.parametrize(
    ("name", "has_every_stage"),
    [
        *((name, False) for name in QUICK),
        further("Pfaffian", True),
        *(slow(name, True) for name in SMALL if name != "Pfaffian"),
    ],
)
def test_no_stage_has_a_scatter_that_would_serialise(name, has_every_stage, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("vmc.symmetry.orbits.MAX_CODES", 0)
    from stage_calls import stages_of

    with full_precision(), shaped_for(H100):
        stages = stages_of(SMALL[name], EXAMPLES)
        stages = list(stages) if has_every_stage else [next(stages)]
        calls = [call for _, own in stages for call in own]
        assert calls
        for function, arguments in calls:
            assert not serial_scatters(function.trace(*arguments).jaxpr.jaxpr)


@thorough
def test_a_run_on_a_gpu_has_the_plan_of_a_cpu_and_says_how_to_use_the_card():
    def lines(*overrides):
        plan, _ = planned(read_config(EXAMPLES / "heisenberg_10x10.toml", overrides), EXAMPLES)
        return introduction(plan, plan.stages[0].prepared, 0, 0)

    with full_precision():
        on_cpu = lines()
        with shaped_for(H100):
            *same, advice = lines()
            followed = lines("effort=high", "sampler.samples=4096")
            half_followed = lines("sampler.samples=4096")
    assert same == on_cpu
    assert 'GPU, set effort = "high" and sampler.samples = 4096' in advice
    assert not any("GPU" in line for line in followed)
    assert half_followed[-1].endswith('set effort = "high"')


def test_the_check_of_a_gpu_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import check_gpu

    checks = {
        "fails": check_gpu.Check(30, "-c 1/0"),
        "hangs": check_gpu.Check(1, "-c __import__('time').sleep(600)"),
        "passes": check_gpu.Check(30, "-c print(6*7)"),
    }
    monkeypatch.setattr(check_gpu, "CHECKS", checks)
    arguments = check_gpu.argparse.Namespace(
        out=tmp_path / "out", wheels=None, rehearse=True, only=None, minutes=10
    )
    assert not check_gpu.run_checks(arguments, tmp_path)
    (report,) = (tmp_path / "out").iterdir()
    for text in ("| fails | failed", "| hangs | out of time", "| passes | passed", " s  42"):
        assert text in report.read_text("utf-8")


OTHERS = {
    "bosons": config("square", [8, 8], {"model": "bose_hubbard", "U": 12, "particles": 48}),
    "spin 1": config("honeycomb", [4, 4], {"model": "heisenberg", "spin": 1}),
    "t-J": config("square", [6, 6], {"model": "t_j", "J": 0.4, "electrons": [16, 16]}),
    "Rydberg": config("square", [9, 9], {"model": "rydberg", "delta": 2, "radius": 1.4}, False),
    "ladder": config("square", [24, 2], J1J2, False),
    "high effort": config("square", [8, 8], J1J2, effort="high"),
}
# These give a transformer, whose every proposal takes a pass through all of its layers.
PAST_THE_CEILINGS = ("bench_j1j2_vit", "j1j2_10x10_gpu")
NEEDS_AN_EARLIER_RUN = ("spectrum",)
COUNTED = sorted(
    {x.stem for x in EXAMPLES.glob("*.toml")} - {*PAST_THE_CEILINGS, *NEEDS_AN_EARLIER_RUN}
)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs .[h100]")
@pytest.mark.parametrize("name", [*OTHERS, *COUNTED])
def test_every_stage_keeps_to_the_ceilings_on_an_h100(name, tmp_path):
    path = EXAMPLES / f"{name}.toml"
    if name in OTHERS:
        path = tmp_path / "config.toml"
        path.write_text(tomli_w.dumps(OTHERS[name]))
    command = [sys.executable, BENCHMARKS / "h100.py", path]
    counting = subprocess.run(command, capture_output=True, text=True)
    stages = [json.loads(line) for line in counting.stdout.splitlines()]
    assert counting.returncode == 0, counting.stderr
    assert len(stages) >= 2
    for stage in stages:
        assert 0 < stage["launches"] < 10_000, stage
        assert stage["waits"] < 10, stage


@thorough
def test_a_gpu_finds_the_start_of_a_pair_state_that_a_cpu_does(monkeypatch):
    monkeypatch.setattr(pair_starts, "STARTS_AT_ONCE", 4)
    keys = PairFamily(cell=[2, 2], antiperiodic=[True, False], dtype="float32")
    starts = []
    for device in (hardware(), H100):
        pair_starts.best_fluxes.cache_clear()
        with full_precision(), shaped_for(device):
            hamiltonian = vmc.models.j1j2(vmc.lattices.square(4), J2=0.5)
            starts.append(pair_starts.best_fluxes(hamiltonian, keys, seed=0))
    np.testing.assert_array_equal(starts[0].hopping, starts[1].hopping)
    np.testing.assert_allclose(starts[0].jastrow, starts[1].jastrow, atol=1e-4)
    assert starts[0].energy == pytest.approx(starts[1].energy, abs=1e-4)
    assert starts[0].energy < -8  # The ground state has −8.458.
