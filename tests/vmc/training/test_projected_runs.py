"""Runs with symmetries, stages, lattice networks and richer chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import randomised, rayleigh, sector_matrix, slow, to_reals

import ansatz
import vmc
from vmc import InputError, Metropolis, Stage, Symmetry, lattices
from vmc.exact import diagonalization as exact
from vmc.families.catalogue import built
from vmc.models import heisenberg, ising, j1j2
from vmc.symmetry import orbits
from vmc.symmetry.quantum_numbers import Symmetries
from vmc.training import symmetry_sectors

QUICK = {"sampler": Metropolis(samples=128, final_samples=4096), "progress": False}
AUTO = Symmetry(momentum="auto", point_group="auto", spin_inversion="auto")


def check(hamiltonian, result, tolerance):
    matrix, configs = sector_matrix(hamiltonian)
    true = rayleigh(matrix, result.log_psi(configs))
    assert abs(result.energy - true) < 4 * result.error + 1e-5 * abs(true)
    assert -1e-5 < true - result.exact_energy < tolerance * abs(true)


@pytest.mark.thorough
@pytest.mark.parametrize("n", [1, *map(slow, [0, 2, 3, 4, 5, 6, 7])])
def test_the_lowest_state_of_each_momentum_on_a_ring(n):
    ring = heisenberg(lattices.chain(8))
    result = vmc.ground_state(ring, symmetry=Symmetry(momentum=n), steps=400, **QUICK)
    matrix, configs = sector_matrix(ring)
    shift = (np.roll(configs, -1, axis=1)[:, None] == configs).all(axis=-1)
    mismatch = shift - np.exp(-2j * np.pi * n / 8) * np.eye(len(shift))
    lowest = np.linalg.eigvalsh(matrix + 1e2 * mismatch.conj().T @ mismatch)[0]
    assert result.exact_energy == pytest.approx(lowest) and result.symmetry == {"momentum": [n]}
    check(ring, result, 1e-4)


@pytest.mark.thorough
def test_an_odd_ring_finds_its_momentum_by_a_search_and_says_so(monkeypatch):
    ring = heisenberg(lattices.chain(7))
    energy = vmc.diagonalize(ring).energy
    assert vmc.diagonalize(ring, Symmetry(momentum=0)).energy > 0.9 * energy
    monkeypatch.setattr(exact, "QUICK_ENTRIES", 0)
    result = vmc.ground_state(ring, {"kind": "rbm"}, steps=300, **QUICK)
    assert result.symmetry["momentum"] in ([2], [5]) and result.steps == 300
    assert result.energy == pytest.approx(energy, rel=1e-6)
    assert "may not be the ground state's" in " ".join(result.warnings)


@pytest.mark.thorough
def test_trials_overturn_a_sector_that_the_projected_energy_has_favoured(monkeypatch):
    def misleading(plan, sectors, run):
        by_momentum = {Symmetry.of(sector).momentum[0]: sector for sector in sectors}
        return [(0.0, by_momentum[0]), (0.0, by_momentum[3])]

    ring = heisenberg(lattices.chain(6))
    energy = vmc.diagonalize(ring).energy
    assert vmc.diagonalize(ring, Symmetry(momentum=0)).energy > 0.9 * energy
    monkeypatch.setattr(exact, "QUICK_ENTRIES", 0)
    monkeypatch.setattr(symmetry_sectors, "_ranking_by_projection", misleading)
    stages = [vmc.Stage(steps=10), vmc.Stage(steps=200, symmetry=Symmetry(momentum="auto"))]
    options = {"sign_rule": "none", "stages": stages, "gfmc": False}
    result = vmc.ground_state(ring, {"kind": "rbm"}, **options, **QUICK)
    assert result.symmetry["momentum"] == [3] and result.steps == 210
    assert result.energy == pytest.approx(energy, rel=1e-3)
    assert "in short trials" in " ".join(result.warnings)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "momentum"), [({"alpha": 1}, 1), slow({"kind": "resnet", "patch": 2, "width": 4}, 3)]
)
def test_a_table_of_amplitudes_changes_no_step(model, momentum, monkeypatch):
    hamiltonian = j1j2(lattices.chain(6), J2=0.3)
    dtype = {"dtype": "float64" if "kind" in model else "complex128"}
    options = {"symmetry": Symmetry(momentum=momentum), "steps": 3, "progress": False}
    options["sampler"] = Metropolis(samples=32, final_samples=32, thermalization=5)
    tabulated = vmc.ground_state(hamiltonian, model | dtype, **options)
    monkeypatch.setattr(orbits, "MAX_CODES", 0)
    plain = vmc.ground_state(hamiltonian, model | dtype, **options)
    assert tabulated.energy == pytest.approx(plain.energy, abs=1e-8)
    np.testing.assert_allclose(to_reals(tabulated.params), to_reals(plain.params), atol=1e-8)


@pytest.mark.thorough
def test_stages_hand_on_their_state_and_the_last_may_only_project():
    hamiltonian = j1j2(lattices.chain(8), J2=0.4)
    stages = [Stage(steps=3, optimizer=vmc.SR()), Stage(steps=0, symmetry=AUTO)]
    result = vmc.ground_state(hamiltonian, {"alpha": 1}, stages=stages, steps=150, **QUICK)
    matrix, configs = sector_matrix(hamiltonian)
    bare = vmc.with_sign_rule(hamiltonian, ansatz.RBM(1, "complex64"))
    before = rayleigh(matrix, bare.apply(result.params, configs))
    assert result.steps == 150 and result.symmetry["point_group"] == {"reflection": 1}
    assert rayleigh(matrix, result.log_psi(configs)) < before
    check(hamiltonian, result, 2e-4)


def test_configurations_near_a_node_count_in_the_energy_and_its_error():
    """Without them this state looks like an eigenstate, of an energy that it does not have."""
    hamiltonian = vmc.Hamiltonian(-vmc.X(0) - vmc.X(1), lattices.chain(2, periodic=False))
    matrix, configs = sector_matrix(hamiltonian)
    amplitudes = np.array([1, 0.5**0.5, 0.5**0.5, 1e-3], complex)

    def model(p, s):
        return p[(s == 1).sum(axis=-1) * 3 // 2]

    options = {"params": np.log(amplitudes), "steps": 0, "progress": False}
    sampler = Metropolis(samples=128, final_samples=32768)
    result = vmc.ground_state(hamiltonian, model, sampler=sampler, **options)
    true = rayleigh(matrix, model(np.log(amplitudes), configs))
    assert abs(result.energy - true) < 4 * result.error < 0.2 * abs(true + 2**0.5)


@pytest.mark.thorough
@pytest.mark.parametrize("momentum", [1, slow(2), slow(3)])
def test_samples_on_which_the_images_cancel_spoil_no_step_and_no_energy(momentum, monkeypatch):
    monkeypatch.setattr(orbits, "MAX_CODES", 0)
    hamiltonian = j1j2(lattices.chain(6), J2=0.3)
    model = {"kind": "pairs", "cell": 6, "start": "random"}
    stages = [Stage(steps=5, symmetry=Symmetry(momentum=momentum))]
    result = vmc.ground_state(hamiltonian, model, stages=stages, **QUICK)
    assert not any(row["skipped"] for row in result.history)
    check(hamiltonian, result, np.inf)


@pytest.mark.parametrize(
    ("lattice", "table", "invariances"),
    [
        (lambda: lattices.kagome(2), {"kind": "resnet"}, 4),
        (lambda: lattices.square([[4, 2], [-2, 4]]), {"kind": "transformer", "width": 8}, 5),
        (lambda: lattices.honeycomb([3, 2], [True, False]), {"kind": "symmetric_rbm"}, 3),
        slow(lambda: lattices.square(4, [True, False]), {"kind": "resnet", "patch": [2, 1]}, 2),
        slow(lambda: lattices.pyrochlore(2), {"kind": "resnet"}, 8),
    ],
)
def test_a_network_is_invariant_exactly_where_it_says(lattice, table, invariances):
    hamiltonian = heisenberg(lattice())
    model, _ = built(hamiltonian, table)
    config = np.random.default_rng(0).choice([-1, 1], (3, hamiltonian.n_sites))
    group = Symmetries(hamiltonian, [AUTO]).group
    images = np.array([group.images(g, config) for g in range(len(group))])
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), config), 0.3)
    log_psi = np.asarray(jax.jit(model.apply)(params, images))
    same = (abs(np.exp(log_psi - log_psi[0]) - 1) < 1e-4).all(axis=1)
    claimed = list(map(model.eigenvalue, group.permutations, group.flips))
    assert claimed == same.tolist() and sum(claimed) == invariances and log_psi.imag.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["symmetric_rbm", "resnet", "transformer"])
def test_lattice_networks_train_with_their_defaults(kind):
    hamiltonian = j1j2(lattices.chain(8), J2=0.4)
    result = vmc.ground_state(hamiltonian, {"kind": kind}, steps=300, **QUICK)
    check(hamiltonian, result, 2e-3)
    assert "limits the state's momentum" in " ".join(result.warnings)


def two_wells(p, s):
    return p[0] * s.sum(axis=-1) ** 2 + p[1] * s.sum(axis=-1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "keys",
    [{"replicas": 6, "moves": {"flip": 2, "far_exchange": 1}}, {"power": 0.2, "moves": "flip"}],
)
def test_tempering_and_reweighting_cross_a_barrier_that_traps_plain_chains(keys):
    hamiltonian = ising(lattices.chain(8), h=0.1) - sum(map(vmc.Z, range(8)))
    params = np.array([0.15, 0.05])
    matrix, configs = sector_matrix(hamiltonian)
    true = rayleigh(matrix, two_wells(params, configs))

    def measured(**keys):
        sampler = Metropolis(samples=64, thermalization=200, final_samples=16384, **keys)
        options = {"params": params, "sampler": sampler, "steps": 0, "progress": False}
        return vmc.ground_state(hamiltonian, two_wells, **options)

    result, plain = measured(**keys), measured(moves="flip", power=2)
    assert abs(result.energy - true) < 4 * result.error < 0.3 * abs(plain.energy - true)
    assert "frozen" in " ".join(plain.warnings) and "frozen" not in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"kind": "transformer", "patch": 4}, {}, r"patch = 4 .* \[1, 2, 3, 6\]"),
        ({"kind": "transformer", "heads": 5}, {}, r"heads = 5 .* \[1, 2, 4"),
        ({"kind": "resnet"}, {"symmetry": Symmetry(momentum=1)}, r"such as: momentum = \[3\]\."),
        ({"bias": False}, {"symmetry": Symmetry(spin_inversion=1)}, "spin_inversion = -1"),
        (None, {"sampler": Metropolis(moves={"flip": 1, "exchange": 1})}, "changes total Sz"),
        (None, {"stages": [Stage(steps=0)], "steps": 5}, "cannot be shared"),
        (
            lambda p, s: jnp.tanh(p * (s * jnp.roll(s, 1, axis=-1)).sum(axis=-1)),
            {"params": np.array(0.1), "symmetry": Symmetry(momentum=1)},
            "Nothing is left",
        ),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        vmc.ground_state(heisenberg(lattices.chain(6)), model, progress=False, **options)
