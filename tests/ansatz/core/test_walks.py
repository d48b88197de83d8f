"""Walks that carry their tables, against the one that starts afresh at every hop."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import further, randomised, slow, thorough

import vmc
from ansatz import RBM, Jastrow, PairDeterminant, PairPfaffian, Product
from ansatz.core.walks import Afresh, walk
from ansatz.core.wavefunction import bind
from ansatz.core.wrappers import Projected, SignRule
from samplers.support.hardware import H100, hardware, shaped_for
from vmc.families.catalogue import built
from vmc.lattices import chain, square
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries

pytestmark = pytest.mark.usefixtures("x64")
HOPS, WALKERS = 40, 24
SPINS = vmc.models.j1j2(chain(8), J2=0.4)
RING = vmc.models.hubbard(chain(5), U=3, t2=0.4, electrons=[3, 2])
TWISTED = vmc.models.t_v(square(3).twisted([0.7, 0]), V=1, particles=4)
T_J = vmc.models.t_j(chain(6), J=1, electrons=[2, 2])
SHIFTS = [np.roll(np.arange(8), k) for k in range(0, 8, 2)]
JASTROW = Jastrow(dtype="float64")


def fermions(hamiltonian, is_projected=False, **keys):
    model = built(hamiltonian, keys)[0]
    if is_projected:
        symmetry = vmc.Symmetry(momentum=[1] * len(hamiltonian.crystal.periods))
        symmetries = Symmetries(hamiltonian, [symmetry])
        projector = Projector(symmetries, None)
        model = projector.project(model, symmetries.sector(symmetry))
    return hamiltonian, model


def pairs(model=None):
    return Product(model or PairDeterminant(), JASTROW)


STATES = {
    "pairs": lambda: (SPINS, SignRule(pairs(), [0, np.pi] * 4)),
    "slater": lambda: fermions(RING, kind="slater"),
    "t-J": lambda: fermions(T_J, kind="bcs", cell=2),
    "twisted": lambda: fermions(TWISTED, kind="slater"),
    "several lanes": lambda: fermions(
        vmc.models.hubbard(square(6), U=4, electrons=[17, 21]), kind="slater"
    ),
    "Pfaffian": lambda: (
        vmc.models.ising(chain(7), h=1),
        PairPfaffian(dtype="complex128"),
    ),
    "Pfaffian, exchanges": lambda: (SPINS, Product(RBM(), PairPfaffian())),
    "unpaired": lambda: (SPINS, PairDeterminant(total_sz=1)),
}
# A GPU starts these afresh.
SUMS = {
    "projected pairs": lambda: (
        SPINS,
        Projected(SignRule(pairs(), np.arange(8)), SHIFTS, np.exp([0, 1j, 2j, 3j]), [0, 1, 0, 1]),
    ),
    "projected BCS": lambda: fermions(RING, True, kind="bcs", cell=None),
    "projected t-J": lambda: fermions(T_J, True, kind="slater", cell=None),
    "projected, twisted": lambda: fermions(TWISTED, True, kind="slater", cell=None),
    "projected factor": lambda: (SPINS, pairs(Projected(PairPfaffian(), SHIFTS))),
    "singlet": lambda: (SPINS, PairDeterminant(total_spin=0, spin_angles=3)),
}


def random_state(hamiltonian, model, configs=None):
    if configs is None:
        configs = hamiltonian.space.random_configs(jax.random.key(0), WALKERS)
    psi = bind(model, model.init(jax.random.key(0), configs[:1]), configs, None)
    return psi.with_params(jax.device_put(randomised(psi.params, 0.2))), configs


def assert_as_afresh(hamiltonian, psi, configs, tolerance=1e-9, floor=0.0):
    """Walkers hop by |ψ(s′)/ψ(s)| + floor, or one time in five stay. Returns their ratios."""
    elements, moves = jax.tree.map(jnp.asarray, hamiltonian.elements), hamiltonian.elements.moves

    @jax.jit
    def both(psi):
        fast, plain = walk(psi, moves), Afresh(psi, moves)

        def hop(carry, key):
            configs, cache = carry
            wanted = elements.off_diagonal(configs).T != 0
            expected, (choosing, staying) = (
                plain.ratios(None, configs, wanted),
                jax.random.split(key),
            )
            move = jax.random.categorical(choosing, jnp.log(abs(expected) + floor * wanted))
            change, stays = (
                moves.change(configs, move),
                jax.random.uniform(staying, move.shape) < 0.2,
            )
            change = change._replace(new=jnp.where(stays[:, None], change.old, change.new))
            found = fast.ratios(cache, configs, wanted)
            return (change.apply(configs), fast.moved(cache, configs, change)), (found, expected)

        cache = fast.start(configs)
        assert jax.tree.leaves(cache), "It carries nothing."
        return jax.lax.scan(hop, (configs, cache), jax.random.split(jax.random.key(1), HOPS + 1))[1]

    found, expected = jax.device_get(both(psi))
    errors = abs(found - expected).max(axis=-1) / abs(expected).max(axis=-1)
    assert errors.max() < tolerance
    return expected


def device(is_gpu):
    return shaped_for(H100) if is_gpu else contextlib.nullcontext()


CASES = [("pairs", False)]
CASES += [further(*case) for case in [("pairs", True), ("t-J", True)]]
CASES += [further(name, False) for name in ("slater", "projected BCS")]
ALL = [
    *((name, is_gpu) for name in STATES for is_gpu in (False, True)),
    *((x, False) for x in SUMS),
]
CASES += [slow(*case) for case in ALL if case not in [getattr(x, "values", x) for x in CASES]]


@pytest.mark.parametrize(("name", "is_gpu"), CASES)
def test_a_walk_keeps_the_ratios_of_a_fresh_start(name, is_gpu):
    hamiltonian, model = (STATES | SUMS)[name]()
    configs = np.tile([1, 1, -1, 1, -1, 1, -1, 1], (WALKERS, 1)) if name == "unpaired" else None
    # Others have a factor in float32, or sum Pfaffians, whose tables are antisymmetric to rounding.
    is_exact = name in ("pairs", "projected pairs", "Pfaffian", "unpaired")
    with device(is_gpu):
        psi, configs = random_state(hamiltonian, model, configs)
        assert_as_afresh(hamiltonian, psi, configs, 1e-9 if is_exact else 1e-5)


def state_with_nodes(kind, is_projected=False):
    """Singlets on neighbours alone, or plane waves. Only their jitter keeps many ψ(s) from zero."""
    if kind == "pairs":
        hamiltonian, model, bonds = SPINS, PairDeterminant(), np.eye(8, k=1) + np.eye(8, k=-1)
        variables = model._variables(bonds * np.linspace(1, 2, 8), 8)
        model = (
            Projected(model, [np.roll(np.arange(8), k) for k in range(8)])
            if is_projected
            else model
        )
    else:
        hamiltonian = vmc.models.t_v(square(4), V=1, particles=5)
        model = built(hamiltonian, {"kind": "slater", "cell": None})[0].factors[0]
        x, y = np.pi / 2 * np.indices((4, 4)).reshape(2, -1)
        waves = np.stack([1 + 0 * x, np.cos(x), np.sin(x), np.cos(y), np.sin(y)], axis=1)
        fresh = model.init(jax.random.key(0), np.ones((1, 16), np.int32))
        variables = model.with_orbitals(fresh, waves)
    configs = hamiltonian.space.random_configs(jax.random.key(0), 8 * WALKERS)
    return hamiltonian, bind(model, variables, configs, None), configs


@pytest.mark.parametrize("kind", [further("pairs"), slow("waves")])
def test_a_kernel_recovers_from_any_path_through_nodes(kind):
    ratios = assert_as_afresh(*state_with_nodes(kind), tolerance=1e-6, floor=1e30)
    assert (abs(ratios).max(axis=-1)[1:] > 1e7).mean() > 0.05


@thorough
def test_images_pass_through_their_own_nodes():
    assert_as_afresh(*state_with_nodes("pairs", is_projected=True), tolerance=1e-6)


@pytest.mark.parametrize("kind", [slow("pairs"), slow("waves")])
def test_a_gpu_keeps_its_digits_from_a_start_on_a_node(kind):
    with shaped_for(H100):
        ratios = assert_as_afresh(*state_with_nodes(kind), tolerance=1e-4)
    assert (abs(ratios[0]).max(axis=-1) > 1e7).mean() > 0.05


@pytest.mark.parametrize("name", [further("pairs"), slow("t-J")])
def test_a_hop_on_a_gpu_has_no_factorisation_and_no_branch(name):
    hamiltonian, model = STATES[name]()
    moves = hamiltonian.elements.moves
    with shaped_for(H100):
        psi, configs = random_state(hamiltonian, model)
        fast, change = walk(psi, moves), moves.change(configs, np.zeros(WALKERS, int))

        def hop(cache):
            wanted = np.ones((WALKERS, len(moves)), bool)
            return fast.ratios(cache, configs, wanted), fast.moved(cache, configs, change)

        program = str(jax.make_jaxpr(hop)(jax.eval_shape(fast.start, configs)))
    assert [
        word for word in ("= lu", "triangular_solve", "cond[", "while[") if word in program
    ] == []


@thorough
def test_tables_that_would_not_fit_or_would_drift_are_not_carried():
    hamiltonian, model = SUMS["projected pairs"]()
    psi, configs = random_state(hamiltonian, model)

    def cache():
        return jax.eval_shape(lambda: walk(psi, hamiltonian.elements.moves).start(configs))

    assert jax.tree.leaves(cache())
    for other in (dataclasses.replace(hardware(), memory=10**5), H100):
        with shaped_for(other):
            assert not jax.tree.leaves(cache())
    with jax.enable_x64(False):
        psi, configs = random_state(SPINS, PairDeterminant())
        assert cache() is None
