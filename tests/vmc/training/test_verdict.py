"""The verdict and its evidence, against dense algebra and states that are known to be wrong."""

import json

import jax
import numpy as np
import pytest
from commands import SMALL, cli, result_in
from hard_models import double_well, rydberg
from oracles import kron_matrix, rayleigh, sector_matrix, slow, thorough
from scipy import linalg, optimize

import ansatz
import vmc
from vmc import Hamiltonian, Sx, Sy, Sz, X, Y, Z
from vmc.engine.measurement import measure_energy
from vmc.exact.grid import energy_on_grid
from vmc.exact.product_states import best_product_state, is_near_classical
from vmc.exact.wells import find_wells, gain_from_other_wells
from vmc.lattices import chain, triangular
from vmc.models import heisenberg, ising, j1j2, oscillators, rotors
from vmc.support.devices import full_precision
from vmc.training import residual

QUICK = {"sampler": vmc.Metropolis(samples=32, final_samples=1024), "progress": False}


@pytest.fixture
def exact_hidden(monkeypatch):
    monkeypatch.setattr("vmc.training.plan.is_quick", lambda hamiltonian: False)
    monkeypatch.setattr("vmc.training.diagnostics.known_energy", lambda hamiltonian: None)
    monkeypatch.setattr("vmc.training.plan.RunPlan.may_project", property(lambda x: x.request.gfmc))


@pytest.mark.parametrize(
    ("steps", "verdict"), [(0, "unconverged"), (60, "converged")], ids=["untrained", "trained"]
)
def test_a_run_ends_with_its_verdict(steps, verdict, command, tmp_path):
    run = command("run", SMALL + f"[optimizer]\nsteps = {steps}", "--out", "a")
    result = result_in(tmp_path / "a")
    assert run.stdout.splitlines()[-1].startswith(f"verdict   {verdict} ")
    assert result["verdict"] == verdict and result["excess"] == max(result["evidence"].values())
    scale = min(abs(result["energy"]), 4 * 0.5)
    assert result["evidence"]["exact"] == pytest.approx(abs(result["energy"] + 2) / scale)
    cures = [warning for warning in result["warnings"] if "optimizer.steps = " in warning]
    assert len(cures) == (verdict != "converged")
    assert verdict in cli("status", "a").stdout
    assert cli("run", "c.toml", "--out", "a").stdout.splitlines()[-1] == run.stdout.splitlines()[-1]


def test_the_scale_is_inflated_by_neither_a_constant_nor_a_huge_diagonal_term():
    assert rydberg(13, 3, 2.3).scale_of(-446) == pytest.approx(6.5)
    assert (heisenberg(chain(4), spin=1) + 1e6).scale_of(-6) == pytest.approx(6)
    assert heisenberg(chain(4), spin=1).scale_of(-100) == pytest.approx(8)
    assert ising(chain(4), h=0).scale_of(-4) == 4


@thorough
@pytest.mark.parametrize(
    "hamiltonian",
    [j1j2(chain(6), J2=0.3), slow(ising(chain(6), h=0.6)), slow(heisenberg(chain(4), spin=1))],
)
def test_the_gain_of_the_residual_matches_dense_algebra(hamiltonian, monkeypatch):
    sampler = vmc.Metropolis(samples=256, final_samples=2**17)
    options = {"sampler": sampler, "symmetry": vmc.Symmetry(), "progress": False}
    result = vmc.ground_state(hamiltonian, {"alpha": 1}, steps=20, **options)
    matrix, configs = sector_matrix(hamiltonian)
    psi = np.exp(np.asarray(result.log_psi(configs), complex))
    psi /= np.linalg.norm(psi)
    shifted = matrix - rayleigh(matrix, np.log(psi)) * np.eye(len(psi))
    second, third = (np.vdot(psi, np.linalg.matrix_power(shifted, k) @ psi).real for k in (2, 3))
    for name, value in {"CUTOFFS": [np.inf], "FAST_FACTOR": 1, "SLOW_FACTOR": 0}.items():
        monkeypatch.setattr(residual, name, value)
    with full_precision():
        stage, state = result._trained.stage, result._trained.state
        gain = residual.estimated_excess(stage, state, measure_energy(stage, state))
    assert gain == pytest.approx(second**2 / third, rel=0.25)  # Its noise is about 7%.


@thorough
def test_the_residual_of_a_gaussian_that_is_too_narrow_gives_its_excess(exact_hidden):
    """E = (a + 1/a)/4 for ψ = exp(−ax²/2), and the residual is nearly the second level."""
    options = {"params": np.array(1.1), "steps": 0, "progress": False}
    result = vmc.ground_state(oscillators(chain(1)), lambda a, x: -a * x[:, 0] ** 2 / 2, **options)
    assert result.excess_scale == pytest.approx(1.1 / 4, rel=0.03)
    true = (1.1 + 1 / 1.1) / 4 - 0.5
    assert result.evidence["residual"] * result.excess_scale == pytest.approx(
        residual.FAST_FACTOR * true, rel=0.25
    )


def test_a_state_in_the_wrong_well_is_caught_though_its_variance_is_tiny(exact_hidden):
    hamiltonian = ising(chain(8), h=0.1) - 0.01 * sum(map(Z, range(8)))
    sampler = vmc.Metropolis(samples=64, final_samples=4096)
    all_down = {"params": {"weights": np.zeros(28), "bias": np.full(8, np.log(0.025) / 2)}}
    options = {"params": all_down, "sampler": sampler, "steps": 0, "progress": False}
    result = vmc.ground_state(hamiltonian, ansatz.Jastrow("float64"), **options)
    assert result.evidence["residual"] < 0.01 and result.verdict == "unconverged"
    assert result.excess == pytest.approx(2 * 8 * 0.01 / 0.8, rel=0.02)
    assert 'ansatz.start = "product"' in result.warnings[-1]
    projected = vmc.gfmc(result, 1e-2, progress=False)  # Its walkers stay in that well too.
    assert not projected.is_controlled and "a product state lies lower" in projected.warnings[-1]


@pytest.mark.parametrize("seed", range(4))
def test_the_best_product_state_has_its_energy_and_no_search_finds_a_lower(seed):
    rng, spin = np.random.default_rng(seed), (0.5, 1)[seed % 2]
    spins, levels = (Sx, Sy, Sz), round(2 * spin) + 1
    terms = [rng.normal() * spins[k % 3](k % 3) for k in range(3)] + [3.0, Sx(0) @ Sz(1) @ Sy(2)]
    terms += [rng.normal() * a(i) @ b((i + 1) % 3) for a in spins for b in spins for i in range(3)]
    hamiltonian = Hamiltonian(sum(terms), spin=spin)
    matrix, best = kron_matrix(hamiltonian.operator, 3, levels), best_product_state(hamiltonian)

    def energy(reals):
        a, b, c = reals.reshape(3, levels, 2) @ [1, 1j]
        return rayleigh(matrix, np.log(np.kron(np.kron(a, b), c)))

    assert energy(best.amplitudes.copy().view(float)) == pytest.approx(best.energy, abs=1e-9)
    lowest = min(optimize.minimize(energy, rng.normal(size=6 * levels)).fun for _ in range(3))
    assert np.linalg.eigvalsh(matrix)[0] <= best.energy < lowest + 1e-3


def test_a_long_crystal_is_found_without_defects():
    assert best_product_state(rydberg(40, 3, 2.3)).config.tolist() == ([1, -1, -1] * 14)[:40]


@pytest.mark.parametrize(
    ("hamiltonian", "expected"),
    [
        (rydberg(7, 3, 2.3), True),
        (ising(chain(8), h=0.3), True),
        (ising(chain(8), h=1), False),
        (ising(triangular(3), h=0.2, J=-1), False),
        (ising(chain(4), h=0.3) + 1e-4 * Z(0), False),
        (vmc.models.xxz(chain(8), delta=20), False),
    ],
    ids=["crystal", "doublet", "critical", "degenerate", "tunnelling", "fixed Sz"],
)
def test_training_starts_from_a_product_state_only_if_that_stands_alone(hamiltonian, expected):
    assert is_near_classical(hamiltonian) == expected


@thorough
def test_the_product_start_is_the_product_state_or_its_cat():
    for hamiltonian in (rydberg(4, 3, 2.3), ising(chain(4), h=0.2)):
        model = {"start": "product", "init_scale": 1e-6}
        result = vmc.ground_state(
            hamiltonian, model, steps=0, sampler=vmc.ExactSum(), progress=False
        )
        assert result.energy == pytest.approx(best_product_state(hamiltonian).energy, abs=2e-3)


@thorough
def test_an_excited_level_with_learned_signs_is_not_called_converged(exact_hidden):
    """An eigenstate has no residual. Only its signs tell that it need not be the lowest."""
    hamiltonian = j1j2(chain(8), J2=0.3)
    matrix, configs = sector_matrix(hamiltonian)
    place_values = 2 ** np.arange(8)

    def from_table(params, rows):
        return params["log_psi"][(rows > 0) @ place_values]

    for level, verdict in [(0, "converged"), (1, "unconverged")]:
        table = np.zeros(2**8, complex)
        table[(configs > 0) @ place_values] = np.log(np.linalg.eigh(matrix)[1][:, level] + 1e-9j)
        # The table holds no sign rule, so that the run has one to set its signs against.
        rule = vmc.with_sign_rule(hamiltonian, from_table)
        table[(configs > 0) @ place_values] -= 0.5j * configs @ np.array(rule.angles)
        options = {"sampler": vmc.ExactSum(), "steps": 0, "progress": False}
        result = vmc.ground_state(hamiltonian, rule, params={"log_psi": table}, **options)
        assert result.evidence["residual"] < 1e-6 and result.verdict == verdict
    assert "learned signs" in result.warnings[-1]


def finite_difference_levels(potential):
    x = np.linspace(-6, 6, 6001)
    hop = 1 / (2 * (x[1] - x[0]) ** 2)
    diagonal, beside = 2 * hop + potential(x), np.full(len(x) - 1, -hop)
    return linalg.eigvalsh_tridiagonal(diagonal, beside, select="i", select_range=(0, 1))


@pytest.mark.parametrize(
    ("hamiltonian", "exact"),
    [
        (double_well(4, 0.1), 2.56936),
        (double_well(2.25), 1.97059),
        (double_well(2.25, sites=2), 2 * 1.97059),
        (oscillators(chain(1), g=1), 0.80377065),
        (rotors(chain(2, periodic=False)), -0.378489),  # a₀(q = 4)/8 of Mathieu's equation, × 2.
    ],
)
def test_a_grid_gives_the_exact_energy_of_a_few_coordinates(hamiltonian, exact):
    assert energy_on_grid(hamiltonian) == pytest.approx(exact, abs=2e-5)


def test_a_deeper_well_far_from_the_origin_is_found():
    def potential(x):
        return x**2 * (1 - x / 50) ** 2 / 2 - 0.05 * x

    near_the_far_well, _ = finite_difference_levels(lambda x: potential(x + 50))
    hamiltonian = vmc.ContinuousHamiltonian(lambda x: potential(x).sum(), 1)
    assert energy_on_grid(hamiltonian) == pytest.approx(near_the_far_well, abs=1e-4)


def test_a_grid_that_has_not_converged_gives_nothing():
    assert energy_on_grid(vmc.ContinuousHamiltonian(lambda x: abs(x).sum(), 1)) is None


@pytest.mark.parametrize(("depth", "tilt", "share"), [(4, 0.1, 1), (2.25, 0, 0.5)])
def test_the_gain_from_other_wells_is_the_splitting_of_the_levels(depth, tilt, share, x64):
    """A state in the higher well lies a whole splitting too high; in one of two equals, half."""
    hamiltonian = double_well(depth, tilt)
    lowest, second = finite_difference_levels(lambda x: (x**2 - depth) ** 2 + tilt * x)
    on_the_right = np.full((1, 1), depth**0.5)
    assert len(find_wells(hamiltonian)) == 2
    assert gain_from_other_wells(hamiltonian, on_the_right, np.ones(1)) == pytest.approx(
        share * (second - lowest), rel=0.2
    )


@thorough
def test_a_flow_for_each_well_is_normalised_and_draws_its_own_density(x64):
    from ansatz.networks.mixtures import WellsFlow

    model = WellsFlow(((-2.0,), (1.0,)), ((0.3,), (0.6,)), (0.25, 0.75))
    x = np.linspace(-8, 8, 4001)
    params = jax.jit(model.init)(jax.random.key(0), x[:1, None])
    params["params"]["flows"]["log_slopes"] += np.random.default_rng(0).normal(0, 0.3, (2, 1, 12))
    density = np.exp(2 * jax.jit(model.apply)(params, x[:, None]))
    drawn = jax.jit(model.draw, static_argnums=2)(params, jax.random.key(1), (20_000, 1))
    assert np.trapezoid(density, x) == pytest.approx(1, abs=1e-6)
    for power in (1, 2):
        error = (drawn**power).std() / len(drawn) ** 0.5
        assert abs((drawn**power).mean() - np.trapezoid(x**power * density, x)) < 4 * error < 0.1


def outcome(hamiltonian, **options):
    stopping = vmc.EarlyStopping(patience=25, tolerance=1e-3)
    result = vmc.ground_state(hamiltonian, early_stopping=stopping, steps=200, **QUICK, **options)
    return result, vmc.measure(result, [], lanczos=True, samples=1024)


@thorough
@pytest.mark.parametrize(("factor", "constant"), [(1, 1e7), (2.0**-30, 0), slow(2.0**30, -1e15)])
def test_a_constant_shifts_the_energy_and_a_factor_scales_it_and_nothing_else(factor, constant):
    ring = ising(chain(4), h=1)
    plain, plain_found = outcome(ring)
    result, found = outcome(Hamiltonian(factor * ring.operator + constant, ring.lattice))
    near = {"abs": 4 * np.spacing(abs(constant)) + 1e-12 * factor, "rel": 0}
    assert plain.stopped_early and result.steps == plain.steps
    assert result.energy == pytest.approx(factor * plain.energy + constant, **near)
    assert result.exact_energy == pytest.approx(factor * plain.exact_energy + constant, **near)
    assert (result.error, result.variance) == (factor * plain.error, factor**2 * plain.variance)
    assert (result.verdict, result.warnings) == (plain.verdict, plain.warnings)
    assert result.excess == pytest.approx(plain.excess, abs=1e-6)
    assert found.warnings == plain_found.warnings
    for name in ("energy", "lanczos_energy"):
        assert found[name].value == pytest.approx(
            factor * plain_found[name].value + constant, **near
        )
        assert found[name].error == pytest.approx(factor * plain_found[name].error, rel=1e-6)


@thorough
def test_a_constant_hides_no_warning(monkeypatch):
    monkeypatch.setattr("vmc.engine.measurement.LENGTHENING", 1)  # More samples would cure it.
    bonds = sum(J * Z(i) @ Z(i + 1) for i, J in enumerate([1] * 4 + [0.1] + [1] * 4))
    weak_link = -bonds - 0.3 * sum(map(X, range(10)))
    options = {"model": {"start": "random"}, "steps": 150, "progress": False}
    options["sampler"] = vmc.Metropolis(samples=64, final_samples=4096, power=2)
    plain, shifted = (vmc.ground_state(weak_link + c, **options) for c in (0, 1e4))
    assert "R-hat" in plain.warnings[0] and shifted.warnings == plain.warnings


def test_your_own_loop_sees_the_constant(x64):
    hamiltonian, configs = ising(chain(4), h=1) + 5, np.ones((2, 4), int)
    flat = (lambda a, s: a * s[:, 0], 0.0, configs)
    assert vmc.local_energies(hamiltonian, *flat).tolist() == [-3, -3]
    assert vmc.energy(hamiltonian, *flat) == -3


def wrappers(result, rule):
    sites, hamiltonian = result.n_sites, result._trained.stage.hamiltonian
    found = {
        "itself": result.model,
        "a function": lambda params, s: result.model.apply(params, s),
        "a rule of zeros": ansatz.SignRule(result.model, [0] * sites),
    }
    if rule != "none":  # A model that was denied its rule takes it when it is asked to.
        found["with_sign_rule"] = vmc.with_sign_rule(hamiltonian, result.model)
    return found


@thorough
@pytest.mark.parametrize(
    ("hamiltonian", "rule"),
    [
        (heisenberg(chain(5)), "auto"),
        slow(heisenberg(chain(4)), "marshall"),
        slow(heisenberg(chain(4)), "none"),
        slow(heisenberg(chain(4), total_sz="lowest") - 1.5 * sum(map(Sz, range(4))), "auto"),
    ],
    ids=["projected", "Marshall", "learned signs", "lowest sector"],
)
def test_a_trained_model_keeps_its_energy_in_any_wrapper(hamiltonian, rule):
    options = {"sampler": vmc.ExactSum(), "progress": False}
    first = vmc.ground_state(hamiltonian, sign_rule=rule, steps=200, **options)
    assert first.verdict == "converged"
    calls = [(name, model, "auto") for name, model in wrappers(first, rule).items()]
    for name, model, again in [*calls, ("the same rule again", first.model, rule)]:
        second = vmc.ground_state(
            hamiltonian, model, params=first.params, sign_rule=again, steps=0, **options
        )
        assert second.energy == pytest.approx(first.energy, abs=1e-5), name


@thorough
def test_a_complex_network_that_needs_the_rule_still_gets_it():
    hamiltonian, model = heisenberg(chain(4)), ansatz.RBM(1, "complex64")
    options = {"sampler": vmc.ExactSum(), "progress": False}
    first = vmc.ground_state(hamiltonian, model, steps=30, **options)
    second = vmc.ground_state(hamiltonian, model, params=first.params, steps=0, **options)
    assert second.energy == pytest.approx(first.energy) and first.energy < -1.9


def test_the_verdict_is_plain_json():
    result = vmc.ground_state(Hamiltonian(Y(0) + Z(0) @ Z(1)), steps=0, **QUICK)
    assert json.loads(json.dumps(result.summary()))["evidence"] == result.evidence
