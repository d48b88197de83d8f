"""Networks with a symmetry: one that a user declares, and the group CNN."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import further, randomised, rayleigh, sector_matrix, thorough

import ansatz
import vmc
from ansatz.core.wavefunction import bind
from ansatz.core.wrappers import unwrap
from vmc import lattices, models
from vmc.families.catalogue import built, family_of
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries
from vmc.training.planning import plan_run
from vmc.training.request import RunRequest
from vmc.training.state import enter_stage
from vmc.training.symmetry_sectors import _ranking_by_projection

RING = models.j1j2(lattices.chain(8), J2=0.2, total_sz=0)
WHOLE = vmc.Symmetry(momentum=0, point_group="trivial", spin_inversion=1)


class Convolution(nn.Module):
    invariant_under: object = None
    stride: int = 1
    is_even: bool = False

    @nn.compact
    def __call__(self, spins):
        x = jnp.stack([jnp.roll(spins, k, axis=-1) for k in range(4)], axis=-1)[:, :: self.stride]
        x = nn.Dense(6, use_bias=not self.is_even, kernel_init=nn.initializers.normal(0.3))(x)
        return jnp.log(jnp.cosh(x)).sum(axis=(1, 2))


class InNNX(nnx.Module):
    invariant_under = ("translations",)

    def __init__(self):
        self.layer = nnx.Linear(8, 3, rngs=nnx.Rngs(0))

    def __call__(self, spins):
        return jnp.tanh(self.layer(spins)).sum(axis=-1)


def projected(hamiltonian, model, symmetry):
    symmetries = Symmetries(hamiltonian, [symmetry])
    return Projector(symmetries, None).project(model, symmetries.sector(symmetry))


@pytest.mark.parametrize(
    ("model", "images"),
    [
        (Convolution("translations"), 4),
        (Convolution(((2,),), stride=2), 8),
        (Convolution((tuple(np.roll(range(8), 4).tolist()),), stride=4), 16),
        (Convolution(("translations", "spin_inversion"), is_even=True), 2),
        (ansatz.Product(Convolution("translations"), Convolution(((2,),), stride=2)), 8),
    ],
)
def test_a_projection_skips_what_is_declared_and_is_the_same_state(model, images, x64):
    configs = sector_matrix(RING)[1]
    params = randomised(model.init(jax.random.key(0), configs), 0.3)
    short = projected(RING, model, WHOLE)
    full = projected(RING, lambda p, s: model.apply(p, s), WHOLE)
    assert len(unwrap(short).projection) == images
    difference = full.apply(params, configs) - short.apply(params, configs)
    np.testing.assert_allclose(difference, np.log(32 / images), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Convolution("translations", stride=2), r"not invariant under the translation by \[1\]"),
        (InNNX(), "InNNX is not invariant"),
        (Convolution("point_group"), "not invariant under reflection"),
        (Convolution("spin_inversion"), "not invariant under spin_inversion"),  # But at the start.
        (Convolution("translation"), "invariant_under: .*translations"),
        (Convolution(((1, 0),)), r"invariant_under: \(1, 0\) is no symmetry"),
    ],
)
def test_a_false_declaration_is_refused_before_the_first_step(model, message):
    with pytest.raises(vmc.InputError, match=message):
        vmc.Training(models.ising(lattices.chain(8), h=1), model).init(jax.random.key(0))


@pytest.mark.parametrize(
    ("hamiltonian", "symmetry"),
    [
        (RING, vmc.Symmetry(momentum=3, spin_inversion=-1)),
        (
            models.heisenberg(lattices.triangular(3), total_sz=0.5),
            vmc.Symmetry(momentum=[0, 0], point_group={"rotation_60": "1/3"}),
        ),
        further(
            models.heisenberg(lattices.kagome([3, 3]), spin=1, total_sz=0),
            vmc.Symmetry(momentum=[0, 0], point_group="trivial"),
        ),
        further(
            models.ising(lattices.square(3, periodic=False), h=1),
            vmc.Symmetry(point_group="trivial"),
        ),
        further(
            models.hubbard(lattices.chain(6), U=4, electrons=[2, 2]),
            vmc.Symmetry(momentum=0, point_group="trivial"),
        ),
    ],
    ids=["ring", "triangular", "kagome", "open", "fermions"],
)
def test_one_pass_of_a_group_cnn_gives_every_image(hamiltonian, symmetry, x64):
    network = built(hamiltonian, {"kind": "group_cnn", "width": 2, "dtype": "float64"})[0]
    configs = hamiltonian.space.random_configs(jax.random.key(0), 3)
    params = randomised(network.init(jax.random.key(0), configs), 0.3)
    fast = bind(projected(hamiltonian, network, symmetry), params, configs, None)
    assert fast.model.passes(fast.projection) <= 2 < len(fast.projection)
    amplitudes = jax.jit(lambda psi: jnp.exp(psi(configs)))
    assert np.ptp(abs(amplitudes(fast))) > 1e-3
    np.testing.assert_allclose(amplitudes(fast), amplitudes(fast.without_fast_paths()), atol=1e-9)


@thorough
@pytest.mark.parametrize("sign_rule", ["marshall", "none"])
def test_one_pass_ranks_the_sectors_as_a_pass_for_each_image_does(sign_rule, x64):
    hamiltonian = models.j1j2(lattices.chain(6), J2=0.4, total_sz=0)
    network = {"kind": "group_cnn", "width": 2, "dtype": "float64"}
    plan = plan_run(
        RunRequest(
            hamiltonian=hamiltonian,
            model=family_of(hamiltonian, network),
            sign_rule=sign_rule,
            steps=1,
        )
    )
    symmetry = plan.symmetry(-1)
    run = enter_stage(plan, 0, plan.sectors.symmetries.sector(vmc.Symmetry()), None)
    sectors = plan.sectors.candidates(plan.stages[-1].network, symmetry)
    plain = run._replace(state=run.state._replace(psi=run.state.psi.without_fast_paths()))
    found, expected = (_ranking_by_projection(plan, sectors, each) for each in (run, plain))
    assert len(found) > 3
    np.testing.assert_allclose(*([energy for energy, _ in x] for x in (found, expected)), atol=1e-8)


def test_a_group_cnn_is_projected_in_a_loop_of_the_users_too():
    training = vmc.Training(models.ising(lattices.chain(6), h=1), {"kind": "group_cnn", "width": 2})
    assert len(unwrap(training.model).projection) == 12


def test_a_group_cnn_needs_a_group():
    disordered = models.heisenberg(lattices.chain(6)) + 0.3 * vmc.Z(0) + 0.2 * vmc.Z(1)
    with pytest.raises(vmc.InputError, match="needs translations or a point group"):
        vmc.ground_state(disordered, {"kind": "group_cnn"})


@pytest.mark.slow
def test_a_group_cnn_finds_a_ground_state_with_momentum():
    hamiltonian = models.j1j2(lattices.chain(10), J2=0.4, total_sz=0)
    result = vmc.ground_state(hamiltonian, {"kind": "group_cnn", "width": 4}, progress=False)
    matrix, configs = sector_matrix(hamiltonian)
    energy = rayleigh(matrix, result.log_psi(configs))
    assert energy == pytest.approx(np.linalg.eigvalsh(matrix)[0], rel=2e-4)
    assert result.symmetry["momentum"] == [5]
