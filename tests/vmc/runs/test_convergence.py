"""The accuracy that the docs promise. Run with -m slow."""

import json
import runpy

import numpy as np
import pytest
from oracles import EXACT_CASES, ROOT

from vmc.config.file import read_config
from vmc.config.hamiltonian import build_hamiltonian
from vmc.exact.product_states import best_product_state
from vmc.operators.signs import choose_signs
from vmc.runs.load import read_run
from vmc.runs.runner import Watching, run_in_memory
from vmc.support.devices import full_precision
from vmc.training.choosing import choose_plan
from vmc.training.driver import TrainingDriver

pytestmark = pytest.mark.slow


def run(config):
    with full_precision():
        plan = choose_plan(read_run(config, ROOT))
        return run_in_memory(TrainingDriver(plan), Watching(verbose=False))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", EXACT_CASES, ids=lambda case: case["name"])
def test_defaults_solve_every_case(case, seed):
    config = {"seed": seed, "lattice": case["lattice"], "hamiltonian": case["hamiltonian"]}
    positive = choose_signs(build_hamiltonian(config).hamiltonian, "auto").positive
    result, exact = run(config), case["energy"]
    print(f"{case['name']}: {(result.energy - exact) / abs(exact):.1e} above, {result.verdict}")
    assert (
        -4 * result.error - 1e-6 * abs(exact)
        < result.energy - exact
        < (1e-3 if positive else 5e-3) * abs(exact)
    )


@pytest.mark.parametrize(
    "case",
    json.loads((ROOT / "tests/particle_energies.json").read_text()),
    ids=lambda case: case["name"],
)
def test_defaults_solve_every_case_of_particles(case):
    result = run({table: case[table] for table in ("lattice", "hamiltonian")})
    assert -4 * result.error - 1e-6 < result.energy - case["energy"] < 2e-3 * abs(case["energy"])


@pytest.mark.parametrize(
    ("name", "lowest", "highest"),
    [
        ("hubbard_4x4", -17.51037, -17.42),
        ("hubbard_8x8", -55.063, -54.0),
        ("hubbard_8x8_doped", -49.0, -46.5),
        ("t_v_6x6", -22.07737, -22.04),
    ],
)
def test_recipes_for_fermions(name, lowest, highest):
    result = run(read_config(ROOT / f"vmc/examples/{name}.toml"))
    assert lowest - 4 * result.error < result.energy < highest and result.r_hat < 1.05


def test_the_critical_ising_ring_of_64_sites():
    result = run(read_config(ROOT / "vmc/examples/ising_64.toml"))
    assert result.energy == pytest.approx(-2 / np.sin(np.pi / 128), rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("name", "exact", "tolerance"),
    [("j1j2", -8.45792335139, 2e-4), ("triangular_4x4", -8.55551491752, 5e-4)],
)
def test_frustrated_4x4_clusters_on_every_seed(name, exact, tolerance, seed):
    result = run(read_config(ROOT / f"vmc/examples/{name}.toml", [f"seed={seed}"]))
    print(result)
    assert -4 * result.error - 1e-6 * abs(exact) < result.energy - exact < tolerance * abs(exact)


@pytest.mark.parametrize(
    ("name", "lowest", "highest"),
    [
        ("heisenberg_6x6", -0.679, -0.6782),
        ("j1j2_6x6", -0.5038097, -0.5030),
        ("j1j2_10x10", -0.498, -0.4955),
        ("heisenberg_10x10", -0.6716, -0.6705),
        ("triangular_12x12", -0.552, -0.538),
        ("pyrochlore_32", -0.51681, -0.510),
        ("spin1_ring", -1.4016, -1.399),
        ("triangular_6x6", -0.5603734, -0.557),
        ("kagome_2x3", -0.4471262, -0.4465),
        ("kagome_4x4", -0.4387039, -0.4315),
    ],
)
def test_recipes_for_a_laptop(name, lowest, highest):
    result = run(read_config(ROOT / f"vmc/examples/{name}.toml"))
    assert lowest < result.energy / result.n_sites < highest and result.r_hat < 1.05


@pytest.mark.parametrize(
    ("kind", "extent", "cell"), [("pyrochlore", 3, [1, 1, 1]), ("triangular", 9, None)]
)
def test_a_large_odd_torus_shares_parameters_unless_its_fluxes_forbid_it(kind, extent, cell):
    config = {"lattice": {"kind": kind, "extent": extent}, "hamiltonian": {"model": "heisenberg"}}
    with full_precision():
        assert choose_plan(read_run(config, ROOT)).family.table.get("cell") == cell


@pytest.mark.parametrize("path", sorted(ROOT.glob("vmc/examples/*_gpu.toml")), ids=lambda p: p.stem)
def test_recipes_for_a_gpu_pass_below_the_classical_energy_when_scaled_down(path):
    smaller = ["samples=32", "chains=32", "final_samples=64", "thermalization=4"]
    keys = ["lanczos=false", "optimizer.steps=40", *(f"sampler.{key}" for key in smaller)]
    config = read_config(path, keys)
    classical = best_product_state(build_hamiltonian(config).hamiltonian).energy
    assert run(config).energy < classical


@pytest.mark.parametrize(("name", "tolerance"), [("ising", 1e-3), ("heisenberg", 2e-3)])
def test_the_autoregressive_state(name, tolerance):
    result = run(read_config(ROOT / f"vmc/examples/{name}.toml", ["ansatz.kind=autoregressive"]))
    excess = result.energy - result.exact_energy
    assert -4 * result.error < excess < tolerance * abs(result.exact_energy)


def test_the_free_energy_script():
    found = runpy.run_path(str(ROOT / "scripts/examples/free_energy.py"))
    assert found["exact"] == pytest.approx(-35.23801486072)
    assert found["values"].mean() == pytest.approx(found["exact"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "exact", "tolerance"),
    [
        ("harmonic", [], 6.71036791268, 1e-5),
        ("harmonic", ["lattice.extent=3", "lattice.periodic=false"], 2.20710678119, 1e-5),
        ("harmonic", ["lattice.extent=16", "hamiltonian.omega=0.5"], 11.22265683965, 1e-5),
        ("quartic", [], 0.80377065123, 1e-4),
        ("rotors", [], -1.19336146783, 2e-3),
        ("sutherland", [], 31.58273408349, 2e-3),
    ],
)
def test_continuous_models(name, settings, exact, tolerance):
    result = run(read_config(ROOT / f"vmc/examples/{name}.toml", settings))
    assert -4 * result.error - 1e-6 * abs(exact) < result.energy - exact < tolerance * abs(exact)
