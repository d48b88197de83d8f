"""Each device's form of a step against the plain one, and what a GPU's form asks of the host."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import planned
from oracles import ROOT, basis, further, randomised, slow, thorough, to_reals

import ansatz
import vmc
import vmc.symmetry.orbits
from ansatz.networks.machines import by_kernel
from ansatz.numerics import cholesky
from ansatz.numerics.inspection import flop_count
from samplers.support.hardware import H100, hardware, shaped_for
from vmc.config.file import read_config
from vmc.engine.step import training_step
from vmc.support.devices import full_precision

RING = vmc.lattices.chain(8)
FRUSTRATED, ISING = vmc.models.j1j2(RING, J2=0.3), vmc.models.ising(RING, h=1)
TWO_FLIPS = ISING + sum(0.3 * vmc.Y(site) @ vmc.Y(site + 1) for site in range(7))
SPIN_1 = vmc.models.heisenberg(RING, spin=1, total_sz=0)
SPIN_1_IN_A_FIELD = vmc.models.heisenberg(RING, spin=1, field=[0.4, 0, 0])


def without_kernels():
    return shaped_for(dataclasses.replace(hardware(), cores=0))


@pytest.fixture
def every_size(monkeypatch):
    """Gives a CPU that calls its kernels however small the problem."""
    monkeypatch.setattr(by_kernel, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(cholesky, "FEWEST_TILED_ROWS", 0)
    monkeypatch.setattr(vmc.symmetry.orbits, "MAX_CODES", 0)
    monkeypatch.setattr("ansatz.numerics.kernels.foreign._WORK_PER_THREAD", 1)
    return dataclasses.replace(hardware(), cores=3)


@pytest.mark.parametrize("dtype", [float, further(complex)])
def test_the_tiled_solve_is_numpys_on_any_number_of_threads(dtype, every_size, x64):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(401, 90)) + (1j * rng.normal(size=(401, 90)) if dtype is complex else 0)
    matrix, target, found = root @ root.conj().T, root[:, 0] + 1, []
    solve = jax.jit(cholesky.cholesky_solve)
    for cores in (1, 3):
        with shaped_for(dataclasses.replace(every_size, cores=cores)):
            found.append(solve(matrix, target, 0.01))
            raised = solve(matrix - 0.05 * np.eye(401), target, 0.01)
    np.testing.assert_array_equal(found[0][0], found[1][0])
    for (solution, is_inexact), shift in [(found[0], 0.01), (raised, 0.05)]:
        expected = np.linalg.solve(matrix + shift * np.eye(401), target)
        np.testing.assert_allclose(solution, expected, atol=1e-7)
        assert is_inexact == (shift == 0.05)


def sampled_and_estimated(hamiltonian, model, params):
    sampler = vmc.Metropolis(samples=64, chains=32, thermalization=3)
    configs = vmc.sample(jax.random.key(0), hamiltonian, model, params, sampler=sampler)
    configs = configs.reshape(-1, 8)
    return configs, vmc.local_energies(hamiltonian, model, params, configs)


@thorough
@pytest.mark.parametrize(
    ("hamiltonian", "dtype", "scale", "images"),
    [
        pytest.param(TWO_FLIPS, "float32", 0.3, 1, id="one flip or two"),
        pytest.param(FRUSTRATED, "complex64", 0.3, 3, id="projected", marks=thorough),
        pytest.param(SPIN_1, "float32", 0.2, 1, id="spin 1"),
        pytest.param(SPIN_1_IN_A_FIELD, "complex64", 0.2, 3, id="spin 1, projected"),
        slow(vmc.models.heisenberg(RING, spin=[0.5, 1.5] * 4), "float32", 0.2, 1),
        pytest.param(ISING, "float32", 3, 1, id="near the limit", marks=thorough),
        pytest.param(ISING, "float32", 12, 1, id="past the limit", marks=thorough),
    ],
)
def test_every_form_draws_and_estimates_alike(hamiltonian, dtype, scale, images, every_size, x64):
    model = ansatz.RBM(alpha=2.5, dtype=dtype, spin=hamiltonian.space.spin)
    if images > 1:
        shifts = [np.roll(range(8), shift) for shift in range(images)]
        model = ansatz.Projected(model, shifts, [1, 1j, np.exp(2j)])
    first = hamiltonian.space.first_config()[None]
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), first), scale)
    with without_kernels():
        configs, energies = sampled_and_estimated(hamiltonian, model, params)
    for device in (every_size, H100):
        with shaped_for(device):
            found = sampled_and_estimated(hamiltonian, model, params)
        np.testing.assert_array_equal(found[0], configs)
        np.testing.assert_allclose(found[1], energies, rtol=2e-4, atol=1e-4)


@thorough
def test_a_kernel_leaves_the_energy_differentiable(every_size, x64):
    model, configs = ansatz.RBM(), basis(8)[::10]
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), configs), 0.3)

    def energy(params, field):
        return vmc.energy(ISING + field * vmc.X(0), model, params, configs)

    slopes = []
    for device in (shaped_for(every_size), without_kernels()):
        with device:
            slopes.append(to_reals(jax.jit(jax.grad(energy, (0, 1)))(params, 0.5)))
    np.testing.assert_allclose(*slopes, atol=1e-4)


@thorough
@pytest.mark.parametrize("weights", ["float32", "complex64"])
def test_a_machine_whose_arrays_differ_in_dtype(weights, every_size, x64):
    model, configs = ansatz.RBM(dtype=weights), basis(8)
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), configs), 0.3)
    params["params"]["hidden_bias"] = np.linspace(-1, 1, 16)
    with shaped_for(every_size):
        fast, plain = (vmc.local_energies(ISING, m, params, configs) for m in (model, model.apply))
    np.testing.assert_allclose(fast, plain, atol=1e-5)


PROJECTED = {"symmetry": {"momentum": [0], "spin_inversion": 1}}
TRAINED = {
    "real machine": (ISING, {"kind": "rbm", "alpha": 3}, {}),
    "complex machine": (FRUSTRATED, {"kind": "rbm", "dtype": "complex64"}, {}),
    "projected machine": (FRUSTRATED, {"kind": "rbm", "dtype": "complex64"}, PROJECTED),
    "pair state": (FRUSTRATED, {"kind": "pairs"}, PROJECTED),
    "matrix product": (FRUSTRATED, {"kind": "mps", "bond": 4}, {}),
    "black box": (FRUSTRATED, {"kind": "resnet"}, {"chunk_size": 4}),
}


@thorough
@pytest.mark.parametrize("name", ["real machine", *map(slow, list(TRAINED)[1:])])
def test_every_form_takes_the_plain_float64_step_on_trained_parameters(name, every_size, x64):
    hamiltonian, table, options = TRAINED[name]
    sampler = vmc.Metropolis(samples=64, final_samples=64)
    common = {"sampler": sampler, "progress": False}
    with shaped_for(every_size):
        result = vmc.ground_state(hamiltonian, table, steps=100, **common, **options)
    assert result.energy < 0.95 * result.exact_energy

    def step(model, params):
        optimizer = vmc.SR(solver="samples", diag_shift=0.01, learning_rate=0.02)
        size = {"chunk_size": options.get("chunk_size")}
        after = vmc.ground_state(
            hamiltonian, model, params=params, optimizer=optimizer, steps=1, **common, **size
        )
        return after.history[0]["energy"], to_reals(after.params) - to_reals(params)

    configs = basis(8, total_sz=None if hamiltonian is ISING else 0)
    wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, float)), result.params)
    with without_kernels():
        plain = vmc.local_energies(hamiltonian, result.model.apply, wide, configs)
    weights = jax.nn.softmax(2 * result.log_psi(configs).real)
    steps = []
    for device in (every_size, H100):
        with shaped_for(device):
            fast = vmc.local_energies(hamiltonian, result.model, result.params, configs)
            steps.append(step(result.model, result.params))
        assert jnp.nansum(weights * abs(fast - plain)) < 1e-5 * abs(result.energy)
    assert steps[0][0] == pytest.approx(steps[1][0], rel=1e-5)
    assert np.linalg.norm(steps[0][1] - steps[1][1]) < 1e-2 * np.linalg.norm(steps[0][1])


@thorough
@pytest.mark.parametrize(
    ("workload", "waits"),
    [
        ("j1j2_rbm", 1),
        further("j1j2_projected", 1),
        further("j1j2_pairs", 1),
        slow("hubbard_slater", 1),
        slow("j1j2_vit", 6),
    ],
)
def test_a_gpus_step_hardly_waits_for_the_host(workload, waits, monkeypatch):
    """Compiled for this CPU, which finds the same lengths of loops as for a card."""
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    import workloads
    import xla_counts

    with full_precision(), shaped_for(H100):
        config = workloads.workload_config(workload, "cpu")
        program = training_step.lower(*workloads.step_shapes(config)).compile().as_text()
    counts = xla_counts.counted(xla_counts.parsed(program))
    assert (counts["waits"], counts["open_loops"]) == (waits, 1)


def test_operations_are_counted_with_no_help_from_the_device():
    def network(x, w, kernel):
        x = jax.lax.scan(lambda x, _: (x @ w, None), x, length=5)[0]
        return jax.lax.conv(x.reshape(1, 4, 8, 8), kernel, (1, 1), "SAME")

    found = flop_count(network, np.ones((16, 16)), np.ones((16, 16)), np.ones((6, 4, 3, 3)))
    assert found == 5 * 2 * 16**3 + 2 * (6 * 8 * 8) * (4 * 3 * 3)


LARGE_TRANSFORMER = ["ansatz.width=160", "ansatz.side=10", "lattice.extent=[10, 10]"]


@thorough
@pytest.mark.parametrize(
    ("name", "keys", "cards", "solver"),
    [
        ("j1j2_10x10_gpu", [], 1, "samples"),
        ("bench_j1j2_vit", [*LARGE_TRANSFORMER, "sampler.samples=32768"], 1, "cg"),
        ("bench_j1j2_vit", [*LARGE_TRANSFORMER, "sampler.samples=32768"], 8, "samples"),
    ],
)
def test_the_solver_is_chosen_for_the_card(name, keys, cards, solver):
    path = ROOT / f"vmc/examples/{name}.toml"
    with full_precision(), shaped_for(dataclasses.replace(H100, count=cards)):
        plan, _ = planned(read_config(path, keys), path.parent)
    assert plan.stages[-1].prepared.optimizer.solver == solver
