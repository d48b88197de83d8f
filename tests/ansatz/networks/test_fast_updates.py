import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import after_move, basis, further, randomised, thorough

import vmc
import vmc.sampling.batches
from ansatz import RBM, Jastrow, SignRule
from ansatz.core.updates import FullEvaluation, amplitude_ratios, local_updates
from ansatz.core.wavefunction import bind
from ansatz.networks.rbm import SymmetricRBM
from samplers.mcmc.moves import move_table
from vmc.families.family import Need
from vmc.families.rbm import SymmetricRBMFamily
from vmc.operators.signs import Signs

N = 5
RING = [(i, (i + 1) % N) for i in range(N)]
TABLES = {
    "flips": move_table([((i, 1),) for i in range(N)], 2, False),
    "exchanges": move_table([((i, 1), (j, 1)) for i, j in RING], 2, True),
    "ragged": move_table([((0, 1),), ((0, 1), (2, 1)), ((1, 1), (3, 1), (4, 1))], 2, False),
    "wide": move_table([tuple((i, 1) for i in range(N))], 2, False),
    "spin-1": move_table([((i, 1), (j, -1)) for i, j in RING] + [((0, -2),)], 3, False),
}


def setup(kind, dtype, moves, scale):
    model = kind(dtype=dtype, spin=(moves.levels - 1) / 2)
    configs = basis(N, moves.levels)
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), configs), scale)
    return model, params, configs


def in_float64(model, params, configs):
    """The closed form in NumPy."""
    p = jax.tree.map(lambda x: np.asarray(x, complex), params["params"])
    x = np.asarray(configs, float)
    if model.spin == 1:
        x = np.stack([x / 2, x**2 / 2 - 1], axis=-1).reshape(len(x), -1)
    if isinstance(model, Jastrow):
        i, j = np.triu_indices(x.shape[1], 1)
        return x @ p["bias"] + (x[:, i] * x[:, j]) @ p["weights"]
    theta = x @ p["weights"] + p["hidden_bias"]
    return x @ p["visible_bias"] + np.log(np.cosh(theta)).sum(axis=1)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    ("kind", "dtype", "scale"),
    [
        (RBM, "float32", 0.5),
        (RBM, "complex64", 0.3),
        (RBM, "float32", 4),
        (Jastrow, "complex64", 0.3),
    ],
)
def test_ratios_match_the_closed_form(kind, dtype, scale, table, x64):
    """At scale 4 the products would overflow float32, so the path in logarithms takes over."""
    moves = TABLES[table]
    model, params, configs = setup(kind, dtype, moves, scale)
    angles = np.linspace(0, 2, N)
    psi = bind(SignRule(model, angles), params, configs, None)
    changes = [moves.change(configs, np.full(len(configs), m)) for m in range(len(moves))]
    moved = np.stack([change.apply(configs) for change in changes], axis=1)
    wanted = (moved != configs[:, None]).any(axis=-1)

    def log_psi(s):
        return in_float64(model, params, s) + 0.5j * s @ angles

    expected = np.exp(
        log_psi(moved.reshape(-1, N)).reshape(wanted.shape) - log_psi(configs)[:, None]
    )
    ratios = jax.jit(amplitude_ratios)(psi, configs, moves, wanted)
    np.testing.assert_allclose(ratios, np.where(wanted, expected, 0), rtol=2e-4)


@pytest.mark.parametrize("table", ["exchanges", "spin-1"])
@pytest.mark.parametrize(
    ("kind", "dtype", "scale"),
    [
        (RBM, "float32", 0.3),
        (RBM, "complex64", 0.3),
        (RBM, "float32", 30),
        (Jastrow, "float32", 0.3),
    ],
)
def test_the_cache_equals_the_network_after_1000_moves(kind, dtype, scale, table):
    moves = TABLES[table]
    model, params, configs = setup(kind, dtype, moves, scale)
    fast = local_updates(bind(model, params, configs, None))

    def move(carry, index):
        change = moves.change(carry[0], index)
        moved = change.apply(carry[0])
        return (moved, after_move(fast, carry[1], change, moved)), None

    indices = np.random.default_rng(0).integers(len(moves), size=(1000, len(configs)))
    (end, cached), _ = jax.lax.scan(move, (jnp.asarray(configs), fast.evaluate(configs)), indices)
    assert (end != configs).any()
    expected = 2 * model.apply(params, end).real
    np.testing.assert_allclose(cached.log_density, expected, atol=2e-3 * scale, rtol=1e-5)


@thorough
@pytest.mark.parametrize("dtype", [further("float32"), "complex64"])
def test_fast_paths_match_plain_float64_on_trained_parameters(dtype, x64):
    hamiltonian = vmc.models.j1j2(vmc.lattices.chain(8), J2=0.3)
    model = RBM(dtype=dtype)
    sampler = vmc.Metropolis(samples=64, final_samples=64)
    result = vmc.ground_state(hamiltonian, model, sampler=sampler, steps=400, progress=False)
    assert result.energy < 0.99 * result.exact_energy
    configs, moves = jnp.asarray(basis(8, total_sz=0)), hamiltonian.elements.moves
    wanted = hamiltonian.elements(configs)[1].T != 0
    wide = np.promote_types(dtype, float)
    wide_params = jax.tree.map(lambda x: x.astype(wide), result.params)
    plain = FullEvaluation(bind(dataclasses.replace(model, dtype=wide), wide_params, configs, 7))
    fast = local_updates(bind(model, result.params, configs, None))
    np.testing.assert_allclose(
        *(
            jax.jit(lambda s, path=path: path.ratios(s, moves, wanted))(configs)[wanted]
            for path in (fast, plain)
        ),
        1e-4,
    )
    np.testing.assert_allclose(fast.evaluate(configs)[0], plain.evaluate(configs)[0], atol=1e-4)
    rows = jax.vmap(jax.grad(lambda p, s: plain.psi.network(p, s[None])[0].real), (None, 0))
    jacobian = np.hstack(
        [x.reshape(len(configs), -1) for x in jax.tree.leaves(jax.jit(rows)(wide_params, configs))]
    )
    gram = model.gram(result.params, configs, configs, "float32")
    np.testing.assert_allclose(gram, jacobian @ jacobian.conj().T, atol=1e-5 * abs(gram).max())


@pytest.mark.parametrize(("weight", "tabulated"), [(0.55, True), (0.56, False)])
def test_ratios_hold_on_both_sides_of_the_limit_of_the_tables(weight, tabulated, x64):
    """The worst case: an exchange moves every θ as far as it can, and all of them the same way."""
    model, moves = RBM(alpha=32 / N, bias=False), TABLES["exchanges"]
    weights = np.outer([1, -1, 1, -1, 0], np.full(32, weight)).astype("float32")
    params, configs = {"params": {"weights": weights}}, jnp.asarray(basis(N))
    fast, plain = (local_updates(bind(m, params, configs, None)) for m in (model, model.apply))
    assert fast._products_stay_in_range(moves) == tabulated
    wanted = configs != np.roll(configs, -1, axis=1)
    found, expected = (
        jax.jit(lambda p=p: p.ratios(configs, moves, wanted))() for p in (fast, plain)
    )
    seen = wanted & (expected > 0) & np.isfinite(expected)
    np.testing.assert_allclose(found[seen], expected[seen], rtol=2e-4)
    assert np.isfinite(found[wanted]).all()


@pytest.mark.parametrize(("table", "dtype"), [("exchanges", "float32"), ("spin-1", "complex64")])
def test_shared_filters_are_a_machine_with_copied_weights(table, dtype, x64):
    shifts = tuple(tuple(np.roll(range(N), shift).tolist()) for shift in range(N))
    kind = functools.partial(SymmetricRBM, alpha=3, translations=shifts)
    model, params, configs = setup(kind, dtype, TABLES[table], 0.3)
    machine = model.local_updates(params)
    copied = {"params": {name: getattr(machine, name) for name in params["params"]}}
    psi = np.exp(jax.vmap(model.apply, (None, 0))(params, configs))
    np.testing.assert_allclose(psi, np.exp(in_float64(model, copied, configs)), rtol=1e-4)
    np.testing.assert_allclose(psi, np.exp(model.apply(params, configs[:, shifts[1]])), rtol=1e-4)


@pytest.mark.parametrize("periodic", [False, [True, False]])
def test_a_padded_machine_is_a_convolution_with_nothing_past_the_edges(periodic, x64):
    lattice = vmc.lattices.honeycomb([3, 2], periodic)
    hamiltonian, keys = vmc.models.heisenberg(lattice), {"alpha": 1, "padded": True, "bias": True}
    model = (
        SymmetricRBMFamily(**keys).filled(Need(hamiltonian, Signs(None, True))).model(hamiltonian)
    )
    configs = basis(12)[::97]
    params = randomised(model.init(jax.random.key(0), configs), 0.3)
    machine = model.local_updates(params)
    copied = {"params": {name: getattr(machine, name) for name in params["params"]}}
    for found in (model.apply(params, configs), jax.vmap(model.apply, (None, 0))(params, configs)):
        np.testing.assert_allclose(found, RBM(1).apply(copied, configs), atol=1e-5)

    # Two weights of a filter are equal just if their sites lie alike from their units' cells.
    cells = np.array(list(np.ndindex(3, 2)))
    steps = cells.repeat(2, axis=0)[:, None] - cells
    steps[..., 0] %= 3 if periodic else 99
    places = (steps @ [10, 1] * 2 + np.arange(12)[:, None] % 2).ravel()
    weights = np.asarray(machine.weights[:, :6]).ravel()
    np.testing.assert_array_equal(weights[:, None] == weights, places[:, None] == places)


@thorough
def test_more_moves_than_one_table_holds(x64):
    hamiltonian = vmc.models.haldane_shastry(vmc.lattices.chain(26))
    assert len(hamiltonian.elements.moves) > 256
    model = RBM(dtype="complex64", init_scale=1.0)
    configs = np.random.default_rng(0).permuted(np.tile([1, -1], (8, 13)), axis=1)
    params = model.init(jax.random.key(0), configs)
    fast, plain = (
        vmc.local_energies(hamiltonian, m, params, configs) for m in (model, model.apply)
    )
    np.testing.assert_allclose(fast, plain, rtol=1e-4)


@thorough
def test_chains_draw_the_same_however_many_sweep_together(monkeypatch):
    hamiltonian, model = vmc.models.heisenberg(vmc.lattices.chain(6)), RBM(init_scale=1.0)
    params, drawn = model.init(jax.random.key(0), np.ones((1, 6))), []
    for budget, chains in ((2**22, 21), (1000, 22)):  # Another shape, to be traced anew.
        monkeypatch.setattr(vmc.sampling.batches, "CPU_SWEEP_BUDGET", budget)
        sampler, start = vmc.Metropolis(samples=chains), np.resize(basis(6, total_sz=0), (22, 1, 6))
        key = jax.random.key(1)
        drawn.append(vmc.sample(key, hamiltonian, model, params, start[:chains], sampler=sampler))
    np.testing.assert_array_equal(drawn[0], drawn[1][:21])
    assert (drawn[1] != start).any()


def test_a_subclass_inherits_no_fast_path():
    class Squared(RBM):
        def __call__(self, configs):
            return 2 * super().__call__(configs)

    configs = basis(3)
    psi = bind(Squared(), Squared().init(jax.random.key(0), configs), configs, None)
    assert isinstance(local_updates(psi), FullEvaluation)
    assert psi.fast_gram is None


@pytest.mark.parametrize("kind", [RBM, Jastrow])
def test_bits_are_not_taken_for_spins(kind):
    with pytest.raises(ValueError, match=r"hold 0.*2 \* bits - 1"):
        kind().init(jax.random.key(0), np.array([[0, 1, 1]]))


@pytest.mark.parametrize("spin", [0.5, 1, 1.5])
def test_a_fresh_machine_is_nearly_flat(spin):
    configs = basis(4, int(2 * spin) + 1)
    model = RBM(alpha=16, spin=spin)
    assert model.apply(model.init(jax.random.key(0), configs), configs).std() < 1
