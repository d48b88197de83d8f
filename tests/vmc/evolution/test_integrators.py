"""What goes wrong in real time, against closed forms and dense exponentials."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import coherent, evolved, further, kron_matrix, means, slow, thorough

import vmc
from vmc import X, Z
from vmc.evolution.stepping.tdvp import ERROR_WEIGHTS, STAGE_TIMES, runge_kutta

evolve = functools.partial(vmc.evolve, progress=False, exact=False)
SUM, FEW = vmc.ExactSum(), vmc.Metropolis(samples=256)
RING = vmc.models.ising(vmc.lattices.chain(6), h=1.0)
MX = kron_matrix(sum(map(vmc.Sx, range(6))) / 6, 6)


def ring_mx(times):
    start = functools.reduce(np.kron, [coherent([1, 0, 0])] * 6)
    return means(MX, evolved(lambda t: kron_matrix(RING.operator, 6), start, times)).real


@pytest.mark.parametrize("rate", [lambda t: 1j, lambda t: 1j * jnp.exp(t)], ids=["fixed", "driven"])
def test_the_rule_has_order_4_and_its_error_estimate_order_3(rate, x64):
    def step(dt):
        def slope(number, y, velocities):
            velocity = rate(dt * jnp.asarray(STAGE_TIMES)[number]) * y
            return velocity, velocity

        end, _, velocities = runge_kutta(slope, jnp.ones((), complex), dt)
        angle = dt if rate(1.0) == 1j else np.expm1(dt)
        return abs(end - np.exp(1j * angle)), abs(dt * ERROR_WEIGHTS @ velocities)

    orders = np.log2(np.divide(step(0.02), step(0.01))) - 1
    np.testing.assert_allclose(orders, [4, 3], atol=0.05)


def holomorphic(params, s):
    return params["a"] * s[:, 0]


def twin(params, s):
    return (params["re"] + 1j * params["im"]) * s[:, 0]


def conjugated(params, s):
    return params["a"].conj() * s[:, 0]


@pytest.mark.parametrize(
    ("model", "params", "method"),
    [
        (holomorphic, {"a": 0j}, "tdvp"),
        (twin, {"re": 0.0, "im": 0.0}, "tdvp"),
        further(twin, {"re": 0.0, "im": 0.0}, "projected"),
        slow(conjugated, {"a": 0j}, "tdvp"),
        slow(holomorphic, {"a": 0j}, "projected"),
    ],
)
def test_one_spin_precesses_alike_in_real_and_complex_parameters(model, params, method):
    field = np.array([0.6, 0.0, 0.8])
    hamiltonian = field[0] * vmc.Sx(0) + field[2] * vmc.Sz(0)
    curve = evolve(
        hamiltonian, model, params=params, time=3.1, every=0.5, sampler=SUM, method=method
    )
    assert curve.times.tolist() == [0, 0.5, 1, 1.5, 2, 2.5, 3, 3.1] and curve.trusted_until == 3.1
    t, start = curve.times[:, None], np.array([0.5, 0, 0])
    along = field * (field @ start)
    expected = along + (start - along) * np.cos(t) + np.cross(field, start) * np.sin(t)
    found = np.transpose([curve[name].value for name in ("mx", "my", "mz")])
    np.testing.assert_allclose(found, expected, atol=0.01 if method == "projected" else 1e-3)


def amplitudes(params, s):
    return jnp.log(params[(s[:, 0] + 1) // 2])


@pytest.mark.parametrize(
    "state",
    [
        {"start": "+z"},
        {"model": amplitudes, "params": np.array([0j, 1])},
        {"start": "+z", "model": {"kind": "rbm"}},
        {"start": "+z", "method": "projected"},
    ],
    ids=["default", "exactly zero", "rbm", "projected"],
)
@thorough
def test_a_spin_that_starts_up_moves_and_passes_through_down(state):
    curve = evolve(X(0), time=2, every=0.25, sampler=FEW, measure={"samples": 4096}, **state)
    value, error, _ = curve["mz"]
    assert (
        error.max() < 0.012 and (abs(value - np.cos(2 * curve.times) / 2) < 4 * error + 0.01).all()
    )


@thorough
def test_a_model_that_cannot_leave_its_zeros_is_refused():
    def only_up(params, s):
        return jnp.where(s[:, 0] > 0, params, -jnp.inf)

    with pytest.raises(vmc.InputError, match="exactly zero"):
        evolve(X(0), only_up, params=np.array(1j), time=1, sampler=FEW)


@thorough
def test_an_eigenstate_stays_put():
    curve = evolve(
        vmc.Hamiltonian(sum(map(X, range(6))), RING.lattice),
        start="+x",
        time=5,
        sampler=FEW,
        measure={"samples": 256},
    )
    assert len(curve.history) < 30 and curve.trusted_until == 5
    np.testing.assert_allclose(curve["mx"].value, 0.5, atol=1e-9)
    assert abs(curve.columns["residual"]).max() < 1e-9


@pytest.mark.parametrize("method", ["tdvp", "projected"])
@thorough
def test_few_samples_end_in_bounded_steps_at_the_time_asked_with_the_energy_kept(method):
    curve = evolve(
        RING,
        start="+x",
        time=1.55,
        every=0.3,
        sampler=FEW,
        method=method,
        measure={"samples": 16384},
    )
    assert curve.times[-1] == curve.history[-1]["time"] == 1.55 and len(curve.history) < 120
    assert sum(line["dt"] for line in curve.history) == pytest.approx(1.55, abs=1e-12)
    value, error, _ = curve["mx"]
    assert error.max() < 0.003 and (abs(value - ring_mx(curve.times)) < 4 * error + 0.002).all()
    value, error, _ = curve["energy"]
    assert error.max() < 0.06 and (abs(value + 6) < 4 * error + 0.01).all()


@thorough
def test_an_impossible_tolerance_ends_with_a_message_and_the_curve_so_far():
    with pytest.warns(RuntimeWarning, match="tolerance cannot be met.*raise the tolerance"):
        curve = evolve(RING, start="+x", time=1, sampler=FEW, tolerance=1e-30)
    assert curve.stalled and curve.times.tolist() == [0] and len(curve.history) <= 200


@thorough
def test_a_drive_raises_the_energy_and_compiles_once(caplog):
    def quench(strength):
        drives = [(lambda t: strength * np.sin(3 * t), sum(map(X, range(6))))]
        return evolve(
            RING,
            start="+x",
            time=1,
            every=0.25,
            drives=drives,
            sampler=FEW,
            measure={"samples": 16384},
        )

    quench(0.5)
    with jax.log_compiles():
        curve = quench(2.0)
    assert "tdvp_step" not in caplog.text and "_block_of_steps" not in caplog.text

    def matrix_at(t):
        return kron_matrix(RING.operator, 6) + 24 * np.sin(3 * t) * MX

    start = functools.reduce(np.kron, [coherent([1, 0, 0])] * 6)
    states = evolved(matrix_at, start, curve.times, substeps=20)
    energies = [
        means(matrix_at(t), x[None])[0].real for t, x in zip(curve.times, states, strict=True)
    ]
    for name, expected in {"mx": means(MX, states).real, "energy": energies}.items():
        value, error, _ = curve[name]
        assert (abs(value - expected) < 4 * error + 0.003).all()
    assert np.ptp(energies) > 3 and curve.trusted_until == 1 and "energy_drift" not in curve.columns


@pytest.mark.parametrize(
    "pulse",
    [
        lambda t: np.exp(-(((t - 6.1) / 0.02) ** 2)) / (0.02 * np.sqrt(np.pi)),
        lambda t: 10.0 * (6.03 < t < 6.13),
        ([0, 6, 6.00001, 6.00002, np.nextafter(10, 0), 11], [0, 0, 1e5, 0, 0, 0]),
    ],
    ids=["gaussian", "square", "table"],
)
@thorough
def test_a_short_pulse_in_a_long_calm_is_not_stepped_over(pulse):
    calm = vmc.Hamiltonian(0 * Z(0))
    options = {"params": {"a": 0j}, "time": 10, "every": 10, "sampler": SUM, "exact": True}
    curve = evolve(calm, holomorphic, drives=[(pulse, vmc.Sz(0))], **options)
    assert curve["my"].value[-1] == pytest.approx(np.sin(1) / 2, abs=0.005)
    assert curve["my"].exact[-1] == pytest.approx(np.sin(1) / 2, abs=1e-4)
