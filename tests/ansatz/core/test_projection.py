import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import after_move, basis, central_differences, further, randomised, to_reals

from ansatz import RBM, Projected, SignRule, chunked_apply, log_derivatives
from ansatz.core.updates import amplitude_ratios, local_updates
from ansatz.core.wavefunction import bind
from ansatz.networks.machines.projected import ProjectedRBMUpdates
from ansatz.numerics.hyperbolic import log_cosh_sum, tanh
from samplers.mcmc.moves import move_table

N = 6
SHIFTS = (np.arange(N) + np.arange(N)[:, None]) % N
CHARACTERS = np.exp(-1j * np.pi / 3 * np.arange(N))


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex64", 2e-5), ("complex128", 1e-12)])
def test_hyperbolic_functions_match_numpy(dtype, tolerance, x64):
    theta = randomised(np.zeros((50, 21), dtype), 3)
    np.testing.assert_allclose(jax.jit(tanh)(theta), np.tanh(theta.astype(complex)), tolerance * 5)
    expected = np.log(np.cosh(theta.astype(complex))).sum(axis=-1)
    assert abs(np.exp(jax.jit(log_cosh_sum)(theta) - expected) - 1).max() < 5 * tolerance


def test_moving_every_spin_by_one_site_multiplies_psi_by_exp_minus_ik(x64):
    def model(p, s):
        assert len(s) <= 4
        return jnp.tanh(s @ p).sum(axis=-1)

    configs, params = basis(N), randomised(np.zeros((N, 3)), 0.5)
    projected = Projected(SignRule(model, np.arange(N) ** 2), SHIFTS, CHARACTERS)
    psi = np.exp(chunked_apply(projected, params, configs, chunk_size=4))
    # The moved state has at np.roll(s, 1) the amplitude that ψ has at s.
    moved = np.exp(chunked_apply(projected, params, np.roll(configs, -1, axis=1), chunk_size=4))
    assert abs(psi).max() > 1
    np.testing.assert_allclose(moved, np.exp(-1j * np.pi / 3) * psi, atol=1e-12)


def projected_rbm(dtype, spin, kind):
    model = RBM(1.5, dtype, spin=spin)
    if kind == "positive":
        return Projected(model, SHIFTS)
    flips = np.arange(N) % 2 == 1
    return Projected(SignRule(model, np.linspace(0, 2, N)), SHIFTS, CHARACTERS, flips)


@pytest.mark.parametrize(
    ("dtype", "spin", "kind", "scale"),
    [
        ("complex64", 0.5, "phases", 0.4),
        ("float32", 1, "phases", 0.4),
        ("float32", 0.5, "positive", 4),
        further("complex64", 1, "phases", 1),
    ],
)
def test_fast_updates_match_the_plain_float64_projection(dtype, spin, kind, scale, x64):
    model, levels = projected_rbm(dtype, spin, kind), int(2 * spin + 1)
    configs = np.random.default_rng(0).permutation(basis(N, levels, total_sz=1))[:15]
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), configs), scale)
    plain = projected_rbm(np.promote_types(dtype, float), spin, kind)
    log_psi = jax.jit(lambda s: plain.apply(params, s.reshape(-1, N)))
    rows = [((i, d), ((i + 2) % N, -d)) for i in range(N) for d in (1, -1)]
    moves, psi = move_table(rows, levels, True), bind(model, params, configs, None)
    assert isinstance(local_updates(psi), ProjectedRBMUpdates)

    @jax.jit
    def walk(psi, indices):
        fast = local_updates(psi)

        def move(carry, index):
            change = moves.change(carry[0], index)
            moved = change.apply(carry[0])
            return (moved, after_move(fast, carry[1], change, moved)), None

        end, cached = jax.lax.scan(move, (configs, fast.evaluate(configs)), indices)[0]
        every = jnp.arange(len(moves))[:, None].repeat(len(end), axis=1)
        moved = jax.vmap(lambda m: moves.change(end, m).apply(end), out_axes=1)(every)
        wanted = (moved != end[:, None]).any(axis=-1)
        return end, cached.log_density, moved, wanted, amplitude_ratios(psi, end, moves, wanted)

    indices = np.random.default_rng(1).integers(len(moves), size=(1000, len(configs)))
    end, log_density, moved, wanted, ratios = walk(psi, indices)
    before, after = np.asarray(log_psi(end)), np.asarray(log_psi(moved)).reshape(wanted.shape)
    alive = before.real > before.real.max() - (12 if kind == "phases" else np.inf)
    np.testing.assert_allclose(log_density[alive], 2 * before.real[alive], atol=5e-3 * scale)
    expected = np.where(wanted, np.exp(after - before[:, None]), 0)
    np.testing.assert_allclose(ratios[alive], expected[alive], 1e-3, 1e-4 * (kind == "phases"))


def test_derivatives_pass_through_a_projection(x64):
    model, configs = projected_rbm("complex128", 0.5, "phases"), basis(N)[[1, 3, 5]]
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), configs), 0.3)
    apply = jax.jit(lambda p: jnp.exp(model.apply(p, configs)))
    expected = central_differences(apply, params) / apply(params)[:, None]
    found = log_derivatives(model, params, configs)
    row = to_reals(jax.tree.map(lambda d: d[0].conj(), found))
    np.testing.assert_allclose(row, expected[0].real, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 0, 1]],), "every site once"),
        ((SHIFTS, [1, 1]), "each of 6"),
        ((SHIFTS, 2), "modulus"),
    ],
)
def test_bad_tables_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Projected(RBM(), *arguments)
