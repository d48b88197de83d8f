"""Starts, models, observables and correlations, against dense exponentials."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis, coherent, evolved, further, kron_matrix, means, slow, thorough

import ansatz
import vmc
from samplers.support.hardware import H100, shaped_for
from vmc import Sp, Sx, Sz, X, Z
from vmc.evolution.trust import LARGEST_ESTIMATE
from vmc.lattices import chain

evolve = functools.partial(vmc.evolve, progress=False)
SUM = vmc.ExactSum()
ISING, HEISENBERG = vmc.models.ising(chain(6), h=1.3), vmc.models.heisenberg(chain(6))


def assert_follows(curve, hamiltonian, start, levels=2, slack=0.003, matrix=None):
    """Every spin's three components, within 4.5 error bars, and the exact curve beside them."""
    n = hamiltonian.n_sites
    matrix = kron_matrix(hamiltonian.operator, n, levels) if matrix is None else matrix
    states, moved = evolved(lambda t: matrix, start, curve.times), 0
    for axis in "xyz":
        spins = (kron_matrix(getattr(vmc, f"S{axis}")(i), n, levels) for i in range(n))
        expected = np.transpose([means(spin, states).real for spin in spins])
        value, error, exact = curve[f"s{axis}"]
        np.testing.assert_allclose(exact, expected, atol=1e-4)
        assert error.max() < 0.01 and (abs(value - expected) < 4.5 * error + slack).all()
        moved = max(moved, abs(expected - expected[0]).max())
    assert moved > 0.05 and curve.trusted_until == curve.times[-1]


def product(directions, n, levels=2):
    return functools.reduce(np.kron, [coherent(x, levels) for x in np.resize(directions, (n, 3))])


def vector_of(result):
    space = result._trained.stage.hamiltonian.space
    configs = basis(space.n_sites)
    return np.exp(np.asarray(result.log_psi(configs), complex)) * space.holds(configs)


@pytest.fixture(scope="module")
def singlet():
    return vmc.ground_state(HEISENBERG, {"kind": "rbm"}, sampler=SUM, steps=150, progress=False)


@pytest.mark.parametrize(
    ("hamiltonian", "start", "directions"),
    [
        (HEISENBERG, "neel", [[0, 0, 1], [0, 0, -1]]),
        slow(ISING, "-y", [0, -1, 0]),
        (HEISENBERG, [[1, 2, 2], "-x", "up"], [[1, 2, 2], [-1, 0, 0], [0, 0, 1]]),
        (vmc.models.xxz(chain(4), delta=3, spin=1), [1, 0, 1], [1, 0, 1]),
        slow(vmc.models.heisenberg(chain(6), dm=[0, 0.5, 1]), "neel_x", [[1, 0, 0], [-1, 0, 0]]),
    ],
)
@thorough
def test_product_states(hamiltonian, start, directions):
    curve = evolve(
        hamiltonian, start=start, time=1, every=0.5, sampler=vmc.Metropolis(samples=2048)
    )
    levels = hamiltonian.space.levels
    assert_follows(curve, hamiltonian, product(directions, hamiltonian.n_sites, levels), levels)


@thorough
def test_the_sampler_and_fast_updates_with_no_table(monkeypatch):
    monkeypatch.setattr("vmc.symmetry.orbits.pays", lambda *arguments: False)
    hamiltonian = vmc.models.heisenberg(chain(8))
    curve = evolve(
        hamiltonian,
        {"parameters": [20, 60]},
        start="neel",
        time=1,
        every=0.5,
        sampler=vmc.Metropolis(samples=2048),
    )
    assert_follows(curve, hamiltonian, product([[0, 0, 1], [0, 0, -1]], 8), slack=0.005)


@thorough
def test_a_blockade_is_kept():
    hamiltonian = vmc.models.rydberg(chain(6), delta=0, radius=0.1, blockade=1)
    allowed = hamiltonian.space.holds(basis(6))
    matrix = kron_matrix(hamiltonian.operator, 6) * np.outer(allowed, allowed)
    curve = evolve(hamiltonian, start="neel", time=3, every=1, sampler=vmc.Metropolis(samples=2048))
    assert_follows(curve, hamiltonian, product([[0, 0, 1], [0, 0, -1]], 6), matrix=matrix)
    with pytest.raises(vmc.InputError, match="does not meet"):
        evolve(hamiltonian, start="+x", time=1)


@pytest.mark.parametrize(
    "operator",
    [Sp(2), slow(1 + 1j * Z(0)), X(1) + 1j],
    ids=["raising", "diagonal", "across sectors"],
)
@thorough
def test_an_operator_applied_to_a_ground_state(operator, singlet):
    curve = evolve(HEISENBERG, start=singlet, operator=operator, time=1, every=0.5, sampler=SUM)
    assert_follows(curve, HEISENBERG, kron_matrix(operator, 6) @ vector_of(singlet))


@thorough
@pytest.mark.parametrize("model", [None, {"kind": "start"}], ids=["held fixed", "given phases"])
def test_a_quench_from_a_real_ground_state(model, singlet):
    staggered = HEISENBERG.operator + sum((-1) ** i * Sz(i) for i in range(6))
    staggered = vmc.Hamiltonian(staggered, chain(6), total_sz=0)
    curve = evolve(staggered, model, start=singlet, time=0.6, every=0.3, sampler=SUM)
    assert_follows(curve, staggered, vector_of(singlet), slack=0.006)


class TwoHeads(nn.Module):
    """Real weights, with one output for the modulus and one for the phase."""

    phase: bool = True

    @nn.compact
    def __call__(self, configs):
        modulus, phase = nn.Dense(2)(jnp.tanh(nn.Dense(24)(configs))).T
        return modulus + 1j * phase if self.phase else modulus


@pytest.mark.parametrize(
    "options",
    [
        {"model": ansatz.RBM(alpha=3)},
        {"model": TwoHeads()},
        further(
            {"model": {"kind": "rbm", "dtype": "float32"}, "symmetry": vmc.Symmetry(momentum=0)}
        ),
        further({"model": {"kind": "rbm", "alpha": 3}, "method": "projected"}),
        slow({"model": {"kind": "autoregressive", "phase": False}}),
        slow({"model": {"kind": "mps", "bond": 4, "start": "random"}}),
        slow({"model": {"kind": "resnet", "width": 8, "depth": 1}}),
    ],
)
@thorough
def test_any_model_is_fitted_to_the_start_and_moves(options):
    hamiltonian = vmc.models.ising(chain(4), h=1.3)
    curve = evolve(hamiltonian, start="+x", time=0.4, every=0.2, sampler=SUM, **options)
    assert_follows(curve, hamiltonian, product([1, 0, 0], 4), slack=0.01)


def test_a_model_of_the_user_with_no_phases_is_refused_with_the_cure():
    with pytest.raises(vmc.InputError, match=r"TwoHeads has no phases.*complex log ψ"):
        evolve(ISING, TwoHeads(phase=False), start="+x", time=1)


@thorough
def test_a_model_too_small_loses_the_trust_before_it_goes_wrong():
    options = {"start": "+x", "time": 1.2, "every": 0.1, "sampler": SUM}
    known = evolve(ISING, {"kind": "jastrow", "cell": 1}, **options)
    curve = evolve(ISING, {"kind": "jastrow", "cell": 1}, exact=False, **options)
    wrong = abs(curve["mx"].value - known["mx"].exact) > 0.02
    assert wrong.any() and 0 < curve.trusted_until < curve.times[wrong][0]
    assert "Do not trust" in curve.warnings[0]
    estimate = curve.columns["infidelity"][3]
    true = known.columns["infidelity_exact"][3]
    assert estimate / 3 < true < 1.1 * estimate


@thorough
def test_the_observables_of_a_measurement(singlet):
    measure = {
        "groups": ["correlations"],
        "operators": {"turn": Sp(0) @ Sz(1)},
        "functions": {"first": lambda x: 1.0 * x[0] * x[2]},
        "derivatives": ["h"],
        "region": range(3),
        "fidelity_with": singlet,
    }
    curve = evolve(
        ISING,
        start="+y",
        time=0.6,
        every=0.3,
        measure=measure,
        sampler=vmc.Metropolis(samples=2048),
    )
    states = evolved(lambda t: kron_matrix(ISING.operator, 6), product([0, 1, 0], 6), curve.times)
    operators = {"turn": Sp(0) @ Sz(1), "first": Z(0) @ Z(2), "dE/dh": -sum(map(X, range(6)))}
    expected = {name: means(kron_matrix(each, 6), states) for name, each in operators.items()}
    expected["renyi2"] = -np.log((np.linalg.svdvals(states.reshape(-1, 8, 8)) ** 4).sum(axis=1))
    other = vector_of(singlet)
    expected["fidelity"] = abs(states @ other.conj()) ** 2 / np.vdot(other, other).real
    for name, known in expected.items():
        value, error, _ = curve[name]
        assert error.max() < 0.03 and (abs(value - known) < 4.5 * error + 0.003).all(), name
    assert curve["sxsx"].value.shape == (3, 6, 6)


@pytest.mark.parametrize("axis", ["z", slow("x")])
@thorough
def test_two_time_correlations_of_a_state_that_moves(axis):
    curve = evolve(
        ISING, start=[2, 0, 1], time=0.6, every=0.3, correlation=axis, sources=[1], sampler=SUM
    )
    matrix, start = kron_matrix(ISING.operator, 6), product([2, 0, 1], 6)
    spins = [kron_matrix({"x": Sx, "z": Sz}[axis](i), 6) for i in range(6)]
    kicked = spins[1] @ start - np.vdot(start, spins[1] @ start) * start
    left, right = (evolved(lambda t: matrix, x, curve.times) for x in (start, kicked))
    expected = np.einsum("ti,rij,tj->tr", left.conj(), spins, right) * np.linalg.norm(kicked)
    value, _, exact = curve["correlation"]
    np.testing.assert_allclose(exact[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(value[:, 0], expected, atol=0.002)
    assert abs(expected.imag).max() > 0.01


@thorough
def test_the_spectrum_has_the_lines_of_diagonalisation(singlet):
    found = evolve(HEISENBERG, start=singlet, time=12, correlation="z", sampler=SUM).spectrum
    values, vectors = np.linalg.eigh(kron_matrix(HEISENBERG.operator, 6))
    for (q,), spectrum in zip(found.wave_vectors, found.value, strict=True):
        wave = kron_matrix(sum(np.exp(1j * q * i) * Sz(i) for i in range(6)), 6) / np.sqrt(6)
        weights = abs(vectors.conj().T @ wave @ vectors[:, 0]) ** 2
        apart = (found.frequencies[:, None] - values + values[0]) / found.broadening
        lines = np.exp(-(apart**2) / 2) @ weights / (found.broadening * np.sqrt(2 * np.pi))
        np.testing.assert_allclose(spectrum, lines, atol=0.02)
    assert found.broadening == 0.25 and found.value.max() > 1


@pytest.mark.slow
def test_a_second_model_confirms_a_right_curve_whose_residual_is_large():
    ring = vmc.models.ising(chain(14), h=2.0)
    options = {"start": "+x", "time": 2, "every": 0.2, "sampler": vmc.Metropolis(samples=2048)}
    curve = evolve(ring, {"parameters": 100}, exact=False, **options)
    assert curve.columns["doubt"][-1] > LARGEST_ESTIMATE and curve.trusted_until == 2
    k = np.pi * np.arange(1, 14, 2)[:, None] / 14
    energies = np.sqrt(5 - 4 * np.cos(k))  # Of the free fermions.
    known = 0.5 - ((np.sin(k) / energies * np.sin(2 * energies * curve.times)) ** 2).mean(axis=0)
    assert abs(curve["mx"].value - known).max() < 0.005 and not curve.warnings


@pytest.mark.slow
def test_the_programs_for_a_gpu_give_the_curve_too(monkeypatch):
    monkeypatch.setattr("vmc.symmetry.orbits.pays", lambda *arguments: False)
    with shaped_for(H100):
        curve = evolve(ISING, start="+y", time=0.3, every=0.3, sampler=vmc.Metropolis(samples=2048))
    assert_follows(curve, ISING, product([0, 1, 0], 6))


@thorough
def test_chains_that_leap_to_a_false_peak_end_the_trust(monkeypatch):
    def peaked(params, s):
        """Right near all spins up, where it is sampled. Far off, it grows by itself."""
        return (
            -3 * (s < 0).sum(axis=1) + (s < 0).all(axis=1) * 1e3 * params.imag**2 + params * s[:, 0]
        )

    monkeypatch.setattr("vmc.symmetry.orbits.pays", lambda *arguments: False)
    sampler = vmc.Metropolis(samples=2048, power=2.0)
    hamiltonian = vmc.Hamiltonian(Z(0) @ Z(1), 8)
    options = {"time": 1, "every": 0.1, "sampler": sampler, "exact": False}
    curve = evolve(hamiltonian, peaked, params=np.array(0j), measure={"samples": 2048}, **options)
    has_leapt = curve["mz"].value < 0
    assert has_leapt[-1] and 0 < curve.trusted_until < curve.times[has_leapt][0]
