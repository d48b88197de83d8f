"""Pair states against dense algebra, through the CPU kernels and through plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import further, thorough

import ansatz
from ansatz import PairDeterminant, PairPfaffian
from ansatz.core.updates import FullEvaluation, amplitude_ratios, local_updates
from ansatz.core.wavefunction import bind
from ansatz.derivatives.coordinates import Coordinates
from ansatz.networks.pairs import amplitudes
from samplers.mcmc.metropolis import Chains
from samplers.mcmc.moves import move_table

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=["kernels", "plain"])
def path(request, monkeypatch):
    """Gives a model a name for its path, so that it meets no program compiled for the other."""
    if request.param == "plain":
        monkeypatch.setattr(amplitudes, "has_kernels", lambda dtype: False)
    return lambda model: model.clone(name=request.param)


def pfaffian(matrix):
    """By expansion along the first row."""
    if not len(matrix):
        return 1
    total = 0
    for k in range(1, len(matrix)):
        rest = [j for j in range(1, len(matrix)) if j != k]
        total += (-1) ** (k + 1) * matrix[0, k] * pfaffian(matrix[np.ix_(rest, rest)])
    return total


def all_configs(sites, total_sz=None):
    configs = np.array(list(itertools.product([1, -1], repeat=sites)), np.int32)
    return configs if total_sz is None else configs[configs.sum(axis=1) == 2 * total_sz]


def orbital_matrix(model, variables, sites):
    matrix = np.asarray(variables["params"]["pairs"])[model._sharing(sites).numbers]
    matrix = matrix * np.asarray(variables["boundary"]["signs"])
    if model.mixes_sz:
        return matrix
    matrix = np.kron(matrix, [[0, 1], [0, 0]])
    return matrix - matrix.T


def dense(model, variables, configs):
    matrix = orbital_matrix(model, variables, configs.shape[1])
    partners = len(matrix) // 2 - configs.shape[1]
    partner = 1 if (model.total_sz or 0) < 0 else -1
    padded = np.pad(configs, [(0, 0), (0, partners)], constant_values=partner)
    orbitals = 2 * np.arange(padded.shape[1]) + (padded < 0)
    return np.array([pfaffian(matrix[np.ix_(row, row)]) for row in orbitals])


def ring(sites, cell, antiperiodic):
    moved = np.arange(sites) + np.arange(0, sites, cell)[:, None]
    signs = np.where((moved >= sites) & antiperiodic, -1, 1)
    return {"translations": moved % sites, "boundary_signs": signs}


def exchanges(sites):
    pairs = itertools.combinations(range(sites), 2)
    return move_table([((i, 1), (j, -1)) for i, j in pairs], 2, True)


def flips(sites):
    pairs = [((i, 1), (j, 1)) for i, j in itertools.combinations(range(sites), 2)]
    return move_table([((i, 1),) for i in range(sites)] + pairs, 2, False)


def started(model, sites, seed=0):
    configs = all_configs(sites, model.total_sz)
    return configs, model.init(jax.random.key(seed), configs[:1])


def values(model, variables, configs):
    return np.exp(np.asarray(ansatz.chunked_apply(model, variables, configs)))


def assert_same_ray(found, expected, tolerance=1e-6):
    factor = np.vdot(found, expected) / np.vdot(found, found)
    assert abs(factor * found - expected).max() < tolerance * abs(expected).max()


STATES = [
    pytest.param(PairDeterminant(**ring(6, 2, True)), 6, id="determinant"),
    pytest.param(PairPfaffian(dtype="complex128", **ring(6, 3, True)), 6, id="complex Pfaffian"),
    pytest.param(PairDeterminant(total_sz=-0.5), 5, id="unpaired", marks=thorough),
    pytest.param(PairDeterminant(dtype="complex128", total_sz=1), 6, id="Sz 1", marks=thorough),
    pytest.param(PairPfaffian(), 5, id="odd Pfaffian", marks=thorough),
    pytest.param(PairPfaffian(**ring(5, 1, False)), 5, id="odd, shared", marks=thorough),
    pytest.param(
        PairDeterminant(total_sz=1, **ring(6, 2, True)), 6, id="Sz 1, shared", marks=thorough
    ),
]


@pytest.mark.parametrize(("model", "sites"), STATES)
def test_amplitudes_ratios_and_derivatives_match_dense_algebra(model, sites, path):
    model = path(model)
    configs, variables = started(model, sites)
    exact = dense(model, variables, configs)
    np.testing.assert_allclose(values(model, variables, configs), exact, rtol=1e-5)

    moves = flips(sites) if model.mixes_sz else exchanges(sites)
    change = moves.changes(configs)
    wanted = np.ones(change.old.shape[:2], bool) & (model.mixes_sz | (change.old.sum(-1) == 0))
    moved = np.asarray(change.apply(configs[:, None]))
    table = {tuple(config): value for config, value in zip(configs, exact, strict=True)}
    expected = np.array([[table.get(tuple(row), 0) for row in rows] for rows in moved])
    ratios = jax.jit(amplitude_ratios)(
        bind(model, variables, configs, None), configs, moves, wanted
    )
    np.testing.assert_allclose(ratios, wanted * expected / exact[:, None], rtol=1e-5, atol=1e-7)

    slopes = ansatz.log_derivatives(model, variables, configs[:3])["params"]["pairs"]
    pairs = np.asarray(variables["params"]["pairs"])
    direction = np.random.default_rng(0).normal(size=pairs.shape)
    ahead, behind = (
        dense(model, variables | {"params": {"pairs": pairs + step * direction}}, configs[:3])
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(slopes @ direction, (ahead - behind) / 2e-6 / exact[:3], rtol=1e-4)


@pytest.mark.parametrize(("model", "sites"), STATES)
def test_ratios_of_up_to_four_flips_come_from_the_table(model, sites, path):
    model = path(model)
    configs, variables = started(model, sites)
    exact = dense(model, variables, configs)
    rows = [row for k in range(1, 5) for row in itertools.combinations(range(sites), k)]
    moves = move_table([tuple((site, 1) for site in row[::-1]) for row in rows], 2, False)
    moved = np.asarray(moves.changes(configs).apply(configs[:, None]))
    table = {tuple(config): value for config, value in zip(configs, exact, strict=True)}
    expected = np.array([[table.get(tuple(row), 0) for row in rows] for rows in moved])
    psi = bind(model, variables, configs, None)
    assert not isinstance(local_updates(psi, 4, for_chain=False), FullEvaluation)
    ratios = jax.jit(amplitude_ratios)(psi, configs, moves, np.ones(expected.shape, bool))
    np.testing.assert_allclose(ratios, expected / exact[:, None], rtol=1e-5, atol=1e-7)


def walked(model, variables, starts, moves, proposals):
    """The chains' ends, with log |ψ|² by their updates and from scratch."""

    @jax.jit
    def walk(psi):
        keys = jax.random.split(jax.random.key(1), len(starts))
        draws = Chains(moves, proposals).sweep(keys, local_updates(psi), jnp.asarray(starts), 1.0)
        return draws, 2 * psi.log_network(draws.configs).real

    return walk(bind(model, variables, starts, None))


@thorough
@pytest.mark.parametrize(
    ("model", "moves"),
    [
        (PairDeterminant(), exchanges(22)),
        (PairPfaffian(dtype="complex128"), flips(22)),
        further(PairDeterminant(total_spin=0, spin_angles=3), exchanges(22)),
    ],
    ids=["determinant", "Pfaffian", "total spin"],
)
def test_the_table_does_not_drift_in_1000_moves(model, moves, path):
    model, starts = path(model), np.tile(np.array([1, -1], np.int32), (8, 11))
    draws, afresh = walked(model, model.init(jax.random.key(0), starts), starts, moves, 1000)
    assert draws.acceptance.min() > 0.1
    drift = abs(draws.log_density - afresh)
    if model.total_spin is None:
        assert drift.max() < 1e-8
    else:
        # A chain avoids the zeros of a sum, but not those of its terms, whose tables then lose
        # digits. On either path about one chain in ten passes 10⁻⁵, in these 45 sweeps' moves.
        assert np.median(drift) < 1e-5 and drift.max() < 0.05


def dimers(sites):
    """Singlets on every other bond, for which most amplitudes are exactly zero."""
    hopping = np.kron(np.eye(sites // 2), [[0, 1], [1, 0]])
    return PairDeterminant().from_mean_field(hopping)


def test_a_chain_begun_on_a_node_escapes_and_a_zero_has_no_weight(path):
    model, variables = path(PairDeterminant()), dimers(8)
    node = np.repeat(np.array([[1, -1]] * 4, np.int32), 4, axis=1)
    draws, afresh = walked(model, variables, node, exchanges(8), 200)
    ends = np.asarray(draws.configs)
    assert (ends[:, ::2] != ends[:, 1::2]).all()
    np.testing.assert_allclose(draws.log_density, afresh, atol=1e-4)

    moves, psi = exchanges(8), bind(model, variables, ends, None)
    wanted = np.asarray(moves.changes(ends).old.sum(axis=-1) == 0)
    moved = np.asarray(moves.changes(ends).apply(ends[:, None]))
    is_zero = (moved[..., ::2] == moved[..., 1::2]).any(axis=-1) & wanted
    ratios = np.asarray(jax.jit(amplitude_ratios)(psi, ends, moves, wanted))
    assert is_zero.any() and abs(ratios[is_zero]).max() < 1e-7
    np.testing.assert_allclose(ratios[wanted & ~is_zero], -1, atol=1e-7)
    assert np.isfinite(ansatz.log_derivatives(model, variables, node)["params"]["pairs"]).all()


def test_an_image_that_is_zero_still_adds_to_the_ratios_and_the_gradient():
    model, variables = PairDeterminant(), dimers(6)
    shifts = [np.arange(6), np.roll(np.arange(6), 1)]
    projected, config = ansatz.Projected(model, shifts), np.array([[1, -1, -1, 1, 1, -1]], np.int32)

    def exact(variables, configs):
        return sum(dense(model, variables, configs[:, shift]) for shift in shifts)

    assert abs(dense(model, variables, config[:, shifts[1]])) < 1e-12
    moves = exchanges(6)
    wanted = np.asarray(moves.changes(config).old.sum(axis=-1) == 0)
    moved = np.asarray(moves.changes(config).apply(config[:, None]))[0]
    psi = bind(projected, variables, config, None)
    ratios = jax.jit(amplitude_ratios)(psi, config, moves, wanted)
    expected = exact(variables, moved) / exact(variables, config)
    np.testing.assert_allclose(ratios[0], wanted[0] * expected, atol=1e-6)

    slopes = ansatz.log_derivatives(projected, variables, config)["params"]["pairs"][0]
    pairs = variables["params"]["pairs"]
    nudged = [variables | {"params": {"pairs": pairs + 1e-6 * unit}} for unit in np.eye(36)]
    differences = [exact(each, config)[0] / exact(variables, config)[0] - 1 for each in nudged]
    np.testing.assert_allclose(slopes, np.array(differences) / 1e-6, atol=1e-4)


def test_nan_is_not_taken_for_zero_and_another_sz_is(path):
    model = path(PairDeterminant())
    configs, variables = started(model, 4)
    assert values(model, variables, np.array([[1, 1, 1, -1]])) == 0
    broken = variables | {"params": {"pairs": variables["params"]["pairs"].at[1].set(np.nan)}}
    assert np.isnan(values(model, broken, configs)).all()


@pytest.mark.parametrize("state", [PairDeterminant, PairPfaffian])
@pytest.mark.parametrize(("cell", "antiperiodic"), [(1, False), (1, True), (3, True)])
def test_a_translation_has_the_eigenvalue_that_the_state_claims(state, cell, antiperiodic):
    model = state(**ring(6, cell, antiperiodic))
    configs, variables = started(model, 6)
    psi = dense(model, variables, configs)
    for shift in np.array(model.translations):
        moved = dense(model, variables, configs[:, shift])
        np.testing.assert_allclose(moved, model.eigenvalue(shift, False) * psi, atol=1e-12)
    assert not model.eigenvalue(np.arange(6)[::-1], False)


def total_spin_squared(configs):
    number = {tuple(config): k for k, config in enumerate(configs)}
    sites = configs.shape[1]
    matrix = np.eye(len(configs)) * sites * (4 - sites) / 4  # S² is that, plus all transpositions.
    for k, config in enumerate(configs):
        for i, j in itertools.combinations(range(sites), 2):
            swapped = config.copy()
            swapped[[i, j]] = config[[j, i]]
            matrix[k, number[tuple(swapped)]] += 1
    return matrix


@pytest.mark.parametrize("state", [PairDeterminant, further(PairPfaffian)])
@pytest.mark.parametrize("spin", [0, 1])
def test_total_spin_is_the_dense_projection(state, spin):
    model = state(total_spin=spin, spin_angles=4)
    configs, variables = started(model, 6)
    squares, vectors = np.linalg.eigh(total_spin_squared(configs))
    kept = vectors[:, np.isclose(squares, spin * (spin + 1))]
    expected = kept @ kept.T @ dense(state(), variables, configs)
    assert_same_ray(values(model, variables, configs), expected)


def test_a_triplet_may_have_sz_1():
    model = PairDeterminant(total_spin=1, total_sz=1, spin_angles=4)
    configs, variables = started(model, 6)
    psi = values(model, variables, configs)
    np.testing.assert_allclose(total_spin_squared(configs) @ psi, 2 * psi, atol=1e-8)


@pytest.mark.parametrize("characters", [1, np.exp(2j * np.pi * np.arange(6) / 6)])
def test_a_projected_product_has_the_ratios_of_its_amplitudes(characters):
    shifts = ring(6, 1, False)["translations"]
    product = ansatz.Product(PairDeterminant(), ansatz.Jastrow(dtype="float64", init_scale=2.0))
    model = ansatz.Projected(product, shifts, characters, np.arange(6) % 2 == 1)
    configs = all_configs(6, 0)[1:3]  # Those on which no projection vanishes.
    psi = bind(model, model.init(jax.random.key(0), configs), configs, None)
    moves = exchanges(6)
    wanted = np.asarray(moves.changes(configs).old.sum(axis=-1) == 0)
    fast, plain = (
        jax.jit(amplitude_ratios)(each, configs, moves, wanted)
        for each in (psi, psi.without_fast_paths())
    )
    np.testing.assert_allclose(fast, plain, rtol=1e-6, atol=1e-7)
    is_real = np.isscalar(characters)
    assert Coordinates.of(psi, configs) is (Coordinates.REAL if is_real else Coordinates.SPLIT)


def fock_ground_state(hopping, pairing, field, particles):
    """The ground state's amplitudes with one fermion on each site, by Jordan–Wigner matrices."""
    sites = len(hopping)
    lower, string = np.array([[0, 1], [0, 0]]), np.diag([1, -1])
    c = []
    for mode in range(2 * sites):
        matrix = np.ones((1, 1))
        for factor in [string] * mode + [lower] + [np.eye(2)] * (2 * sites - mode - 1):
            matrix = np.kron(matrix, factor)
        c.append(matrix)
    energy = 0
    for i, j in itertools.product(range(sites), repeat=2):
        pair = pairing[i, j] * c[2 * i].T @ c[2 * j + 1].T
        energy = energy + pair + pair.conj().T
        energy = energy - sum(hopping[i, j] * c[2 * i + s].T @ c[2 * j + s] for s in (0, 1))
    for i, (x, y, z) in enumerate(field):
        up, down = c[2 * i], c[2 * i + 1]
        raising = (x - 1j * y) / 2 * up.T @ down
        energy = energy - raising - raising.conj().T - z / 2 * (up.T @ up - down.T @ down)
    if particles:
        energy = energy + 50 * np.linalg.matrix_power(
            sum(x.T @ x for x in c) - sites * np.eye(4**sites), 2
        )
    ground = np.linalg.eigh(energy)[1][:, 0]
    return lambda configs: ground[np.where(configs > 0, 2, 1) @ 4 ** np.arange(sites)[::-1]]


@pytest.mark.parametrize("kind", ["Néel", "BCS", "in-plane"])
def test_a_mean_field_gives_its_projected_ground_state(kind):
    rng = np.random.default_rng(3)
    hopping = np.diag([1, 0.4 + 0.3j, 1], 1)
    hopping = hopping + hopping.conj().T
    pairing, field = np.zeros((4, 4), complex), np.zeros((4, 3))
    if kind == "BCS":
        pairing = 0.5 * (rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)))
        pairing = pairing + pairing.T
    elif kind == "Néel":
        field[:, 2] = [1, -1, 1, -1]
    else:
        field = 0.5 * rng.normal(size=(4, 3))
    model = (PairPfaffian if kind == "in-plane" else PairDeterminant)(dtype="complex128")
    configs = all_configs(4, model.total_sz)
    expected = fock_ground_state(hopping, pairing, field, particles=kind != "BCS")(configs)
    found = values(model, model.from_mean_field(hopping, pairing, field), configs)
    assert_same_ray(found, expected, 1e-3)


@thorough
def test_single_precision_follows_the_inputs():
    model = PairDeterminant()
    with jax.enable_x64(False):
        configs, variables = started(model, 6)
        logs = model.apply(variables, configs)
    assert logs.dtype == np.complex64
    exact = dense(model, variables, configs)
    assert abs(np.exp(np.asarray(logs)) - exact).max() < 1e-3 * abs(exact).max()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PairDeterminant(total_spin=0, total_sz=1), "at least"),
        (lambda: started(PairDeterminant(total_sz=1), 5), "total_sz = 1 is impossible"),
        (lambda: started(PairDeterminant(((0, 1, 2, 3), (1, 2, 3, 0))), 4), "not form a group"),
        (lambda: PairDeterminant().from_mean_field(np.triu(np.ones((4, 4)))), "not Hermitian"),
        (lambda: PairDeterminant().from_mean_field(1 - np.eye(4), field=np.ones((4, 3))), "Pfaff"),
        (
            lambda: PairDeterminant(**ring(4, 1, False)).from_mean_field(
                np.kron(np.eye(2), [[0, 1], [1, 0]])
            ),
            "does not repeat",
        ),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
