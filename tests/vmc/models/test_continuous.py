"""Real coordinates: local energies, chains and flows, against closed forms and quadrature."""

import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import randomised, thorough
from typer.testing import CliRunner

import ansatz
import vmc
from ansatz.core.wavefunction import bind
from samplers import chain_statistics, sample
from samplers.distributions import Normal, Uniform
from vmc.cli.commands import app
from vmc.lattices import chain
from vmc.models import oscillators, rotors, sutherland
from vmc.operators.laplacian import slopes_and_laplacian

KEY = jax.random.key(0)
ONE = oscillators(chain(1))


def gaussian(a, x):
    return -a * (x**2).sum(axis=-1) / 2


def test_exact_states_have_a_constant_local_energy(x64):
    def jastrow(power, x):
        i, j = np.triu_indices(5, 1)
        return power * jnp.log(abs(jnp.sin(np.pi * (x[:, i] - x[:, j]) / 5))).sum(axis=-1)

    def normal_modes(root, x):
        return -jnp.einsum("bi,ij,bj->b", x, root, x) / 2

    x = np.random.default_rng(0).uniform(-2, 2, (7, 5))
    ring = sutherland(chain(5), exponent=2, length=5)
    np.testing.assert_allclose(
        vmc.local_energies(ring, jastrow, 2.0, x, chunk_size=3), 31.58273408349
    )
    # The three-site ring has frequencies 1, 2 and 2.
    triangle, root = oscillators(chain(3)), 2 * np.eye(3) - 1 / 3
    np.testing.assert_allclose(vmc.local_energies(triangle, normal_modes, root, x[:, :3]), 2.5)
    assert [ring.exact_energy, triangle.exact_energy] == pytest.approx([31.58273408349, 2.5])


def test_a_complex_state_of_rotors_and_a_quartic_well(x64):
    x = np.random.default_rng(0).uniform(-2, 2, (7, 2))
    pair = rotors(chain(2, periodic=False), g=3, J=0.5)
    energies = vmc.local_energies(pair, lambda m, x: 1j * x @ m, np.array([1.0, -2.0]), x)
    np.testing.assert_allclose(energies, 1.5 * 5 - 0.5 * np.cos(x[:, 0] - x[:, 1]))
    energies = vmc.local_energies(oscillators(chain(1), g=2), gaussian, 1.0, x[:, :1])
    np.testing.assert_allclose(energies, 0.5 + 2 * x[:, 0] ** 4)


@pytest.mark.parametrize("a", [1.0, 2.0])
def test_the_gradient_is_the_energys(a, x64):
    """E = (a + 1/a)/4. Training on |∇ log ψ|² would give −0.5 at the exact state a = 1."""
    x = np.linspace(-8, 8, 201)[:, None]
    weights = np.exp(2 * gaussian(a, x))
    result = jax.value_and_grad(lambda a: vmc.energy(ONE, gaussian, a, x, weights))(a)
    np.testing.assert_allclose(result, [(a + 1 / a) / 4, (1 - a**-2) / 4], atol=1e-12)


@pytest.mark.parametrize("moves", ["gaussian", "langevin"])
def test_chains_sample_the_line_and_the_circle(moves, x64):
    """The steps are long, so a missing Hastings factor would show."""
    sampler = vmc.Metropolis(samples=8192, moves=moves, step_size=1.5, thermalization=10)
    line = vmc.sample(KEY, ONE, gaussian, 1.0, sampler=sampler)[..., 0]
    circle = vmc.sample(
        KEY, rotors(chain(1)), lambda k, x: -k * jnp.cos(x[:, 0]), 1.0, sampler=sampler
    )
    assert abs(circle).max() <= np.pi
    for values, expected in [(line**2, 0.5), (jnp.cos(circle[..., 0]), -0.69777466)]:  # I₁(2)/I₀(2)
        mean, error, *_ = chain_statistics(values)
        assert abs(mean - expected) < 4 * error < 0.04


@pytest.mark.parametrize(
    ("flow", "sites", "width"),
    [
        (ansatz.CouplingFlow(layers=2, hidden=3, bumps=2), 2, 16.0),
        (ansatz.CircleFlow(layers=2, hidden=3, harmonics=1, period=3.0), 2, 3.0),
        (ansatz.RingFlow(period=2.0, exponent=2, layers=1, hidden=3, bumps=2), 3, 2.0),
    ],
    ids=["line", "circle", "ring"],
)
def test_a_flow_is_normalised_draws_from_itself_and_has_one_kinetic_energy(flow, sites, width, x64):
    axes = [width * ((np.arange(100) + offset) / 100 - 0.5) for offset in (0.3, 0.6)]
    axes += [[0.0]] * (sites - 2)  # The ring's state does not change when all particles move.
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, sites)
    params = randomised(jax.eval_shape(flow.init, KEY, grid[:1]), 0.2)
    psi = bind(flow, params, jax.ShapeDtypeStruct(grid.shape, float), 1)

    @jax.jit
    def on_grid(psi, grid):
        return psi.network(psi.params, grid), slopes_and_laplacian(psi, grid)

    log_psi, (slopes, laplacian) = on_grid(psi, grid)
    squares = (slopes**2).sum(axis=-1)
    masses = np.exp(2 * log_psi) * width**sites / 100**2
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    assert -masses @ (laplacian + squares) == pytest.approx(float(masses @ squares), rel=1e-3)

    def feature(x):
        return np.cos(2 * np.pi * (x[:, 0] - x[:, 1]) / min(width, 5) + 1)

    draws = feature(jax.jit(flow.draw, static_argnums=2)(params, KEY, (20_000, sites)))
    assert abs(draws.mean() - masses @ feature(grid)) < 4 * draws.std() / np.sqrt(20_000)


@thorough
def test_a_kink_is_reported_and_a_smooth_state_is_found():
    options = {"sampler": vmc.Metropolis(samples=128, final_samples=4096), "progress": False}
    smooth = vmc.ground_state(ONE, gaussian, params=3.0, steps=200, **options)
    assert smooth.energy == pytest.approx(0.5, abs=1e-6) and smooth.v_score is None
    assert smooth.warnings == [] and 0.5 < smooth.acceptance < 0.7
    kinked = vmc.ground_state(ONE, lambda a, x: -a * abs(x[:, 0]), params=1.0, steps=0, **options)
    assert "kink" in kinked.warnings[0]


class Stretched(ansatz.Flow):
    base: object
    period: float | None = None

    @nn.compact
    def program(self, key, sites):
        return jnp.exp(self.param("w", nn.initializers.ones, ())) * sample(key, self.base, (sites,))


@pytest.mark.parametrize(
    ("flow", "word"),
    [
        (Stretched(Uniform(-1.0, 1.0)), "edge"),
        (Stretched(Uniform(0.0, 1.0), 2 * np.pi), "edge"),
        (Stretched(Normal(), 2 * np.pi), "more than one period"),
    ],
)
def test_a_flow_that_is_no_smooth_state_of_the_domain_is_reported(flow, word):
    hamiltonian, sampler = rotors(chain(1)) if flow.period else ONE, vmc.Direct(final_samples=2048)
    result = vmc.ground_state(hamiltonian, flow, sampler=sampler, steps=0, progress=False)
    assert word in " ".join(result.warnings)


@thorough
def test_a_config_names_a_potential_and_its_filled_form_repeats_it(tmp_path):
    (tmp_path / "wells.py").write_text("def well(x, k, at=1.0): return k * ((x - at) ** 2).sum()")
    (tmp_path / "c.toml").write_text(
        "lattice = {kind = 'chain', extent = 2}\nansatz = {kind = 'gaussian'}\n"
        "hamiltonian = {model = 'wells:well', k = 4, mass = 2, energy_scale = 2}\n"
        "sampler = {samples = 64}\noptimizer = {steps = 200}"
    )
    for config in ("c.toml", "a/config.toml"):
        run = CliRunner().invoke(app, ["run", str(tmp_path / config), "--out", str(tmp_path / "a")])
        assert run.exit_code == 0
    assert "already holds this run" in run.stdout
    result = json.loads((tmp_path / "a/result.json").read_text())
    assert result["energy"] == pytest.approx(2, abs=1e-6) and result["v_score"] is None
    sys.modules["wells"].well = lambda x, k, at=1.0: k * ((x - at) ** 4).sum()
    edited = CliRunner().invoke(
        app, ["run", str(tmp_path / "c.toml"), "--out", str(tmp_path / "a")]
    )
    assert edited.exit_code == 2 and "another run" in edited.stderr
    many = ["exact", str(tmp_path / "c.toml"), "--set", "lattice.extent=4"]
    assert CliRunner().invoke(app, many).exit_code == 2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: vmc.ContinuousHamiltonian(lambda x: x**2, 2), "Sum its terms"),
        (lambda: vmc.ContinuousHamiltonian(lambda x: np.cos(x).sum(), 2), "jax.numpy"),
        (
            lambda: vmc.ground_state(vmc.ContinuousHamiltonian(jnp.sum, 1, period=1)),
            "potential changes",
        ),
        (lambda: oscillators(chain(3), omega=0), "confines nothing"),
        (lambda: vmc.ground_state(ONE, ansatz.RBM()), "model of spins"),
        (lambda: vmc.ground_state(ONE, ansatz.CircleFlow()), "period = None"),
        (lambda: vmc.ground_state(vmc.X(0), ansatz.GaussianFlow()), "real coordinates"),
        (lambda: vmc.ground_state(ONE, sampler=vmc.ExactSum()), "infinitely many"),
        (lambda: vmc.ground_state(ONE, sampler=vmc.Metropolis(moves="flip")), "'langevin'"),
        (lambda: vmc.ground_state(ONE, sign_rule="marshall"), "rotates spins"),
        (lambda: vmc.ground_state(rotors(chain(1)), gaussian, params=1.0), "sines and cosines"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(vmc.InputError, match=message):
        attempt()
