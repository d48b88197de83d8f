"""Determinants of fermions, with backflow and Jastrow factors, against dense algebra."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from fock import fock_matrix
from oracles import central_differences, further, randomised, slow, thorough, to_reals

import ansatz
import vmc
from ansatz.core.updates import local_updates
from ansatz.core.wavefunction import bind
from samplers.support.hardware import hardware, shaped_for
from vmc.families.catalogue import built
from vmc.lattices import chain, square
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries

pytestmark = pytest.mark.usefixtures("x64")
RING = vmc.models.hubbard(chain(5), U=3, t2=0.4, electrons=[3, 2])
CASES = {
    "slater": (RING, {"kind": "slater"}),
    "paired backflow": (RING, {"kind": "bcs", "backflow": 20, "reach": 1, "cell": 1}),
    "t-J": (vmc.models.t_j(chain(6), J=1, electrons=[2, 2]), {"kind": "bcs", "cell": 2}),
    "mixed spins": (RING, {"kind": "slater", "mixes_spins": True, "backflow": 16}),
    "twisted": (
        vmc.models.t_v(square(3).twisted([0.7, 0]), V=1, particles=4),
        {"kind": "slater", "backflow": 8, "reach": 1},
    ),
    "open": (
        vmc.models.t_j(square([2, 3], periodic=False), J=1, electrons=[2, 2]),
        {"kind": "slater", "backflow": 8},
    ),
    "antiperiodic": (
        vmc.models.hubbard(chain(4).twisted("pi"), U=2, electrons=[2, 2]),
        {"kind": "bcs", "cell": 2, "backflow": 8},
    ),
}
NAMES = [further(name) for name in ("slater", "paired backflow", "t-J")]
NAMES += map(slow, ("twisted", "mixed spins", "open", "antiperiodic"))


def device(has_kernels):
    plain = dataclasses.replace(hardware(), cores=0)
    return contextlib.nullcontext() if has_kernels else shaped_for(plain)


def random_state(name, **changes):
    hamiltonian, keys = CASES[name]
    model = built(hamiltonian, keys | changes)[0]
    matrix, configs = fock_matrix(hamiltonian.operator, hamiltonian.space)
    fresh = model.init(jax.random.key(0), configs[:1])
    variables = tuple({**own, "params": randomised(own["params"], 0.2)} for own in fresh)
    return hamiltonian, model, variables, matrix, configs


def assert_local_energies(hamiltonian, model, variables, matrix, configs):
    with device(False):
        psi = np.exp(ansatz.chunked_apply(model, variables, configs))
    kept = abs(psi) > 1e-5 * abs(psi).max()
    for has_kernels in (True, False):
        with device(has_kernels):
            found = vmc.local_energies(hamiltonian, model, variables, configs[kept])
        assert abs(found * psi[kept] - (matrix @ psi)[kept]).max() < 1e-4 * abs(psi).max()
    return psi


@pytest.mark.parametrize("name", NAMES)
def test_fast_ratios_give_the_dense_local_energies(name):
    assert_local_energies(*random_state(name))


@thorough
@pytest.mark.parametrize("keys", [{}, slow({"backflow": 16}), slow({"dtype": "complex64"})])
def test_the_kernel_agrees_with_plain_jax_on_a_table_of_several_lanes(keys):
    hamiltonian = vmc.models.hubbard(square(6), U=4, electrons=[17, 21])
    model = built(hamiltonian, {"kind": "slater", **keys})[0]
    configs = hamiltonian.space.random_configs(jax.random.key(0), 8)
    fresh = model.init(jax.random.key(0), configs[:1])
    variables = tuple({**own, "params": randomised(own["params"], 0.05)} for own in fresh)
    energies = []
    for has_kernels in (True, False):
        with device(has_kernels):
            energies.append(vmc.local_energies(hamiltonian, model, variables, configs))
    assert np.allclose(*energies, rtol=1e-3)


@thorough
@pytest.mark.parametrize("name", ["slater", slow("twisted"), slow("antiperiodic"), slow("t-J")])
def test_a_projected_state_has_its_momentum_and_the_dense_local_energies(name):
    hamiltonian, model, variables, matrix, configs = random_state(name, cell=None)
    symmetry = vmc.Symmetry(momentum=[1] * len(hamiltonian.crystal.periods))
    symmetries = Symmetries(hamiltonian, [symmetry])
    projector = Projector(symmetries, None)
    projected = projector.project(model, symmetries.sector(symmetry))
    psi = assert_local_energies(hamiltonian, projected, variables, matrix, configs)
    inside, outside = (
        abs(np.vdot(vmc.diagonalize(hamiltonian, each).amplitudes, psi)) / np.linalg.norm(psi)
        for each in (symmetry, vmc.Symmetry(momentum=[0] * len(symmetry.momentum)))
    )
    assert outside < 1e-6 < 1e-3 < inside


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_sweep_of_the_kernel_draws_the_samples_of_the_plain_one(name):
    hamiltonian, model, variables, _, configs = random_state(name)
    chains, key = hamiltonian.markov_chain("auto", 40, None).kernel, jax.random.key(1)
    psi, draws = bind(model, variables, configs, None), []
    for has_kernels in (True, False):
        with device(has_kernels):
            sample = jax.jit(
                lambda psi: chains.sample(key, local_updates(psi, 4), configs[:24], 2, 0, 0.7)
            )
            draws.append(sample(psi))
    assert np.array_equal(draws[0].configs, draws[1].configs) and draws[0].acceptance.mean() > 0.1
    logs = ansatz.chunked_apply(model, variables, draws[0].configs)
    for each in draws:
        assert np.allclose(each.log_density, 2 * logs.real, atol=1e-4)


@thorough
@pytest.mark.parametrize("name", ["slater", "paired backflow", slow("twisted")])
def test_the_derivatives_are_central_differences(name):
    dtype = "complex128" if name == "twisted" else "float64"
    changes = {"backflow": 2} if name != "slater" else {}
    _, product, (variables, _), _, configs = random_state(name, dtype=dtype, **changes)
    model, configs, weights = (
        product.factors[0],
        configs[::17],
        np.cos(np.arange(len(configs[::17]))),
    )

    @jax.jit
    def loss(params):
        logs = jax.vmap(lambda row: model.apply({**variables, "params": params}, row))(configs)
        return weights @ logs.real + weights**2 @ jax.numpy.sin(logs.imag) * (name == "twisted")

    expected = central_differences(loss, variables["params"], 1e-7)
    for has_kernels in (True, False):
        with device(has_kernels):
            found = jax.tree.map(np.conj, jax.grad(loss)(variables["params"]))
        assert np.allclose(to_reals(found), expected, rtol=1e-4, atol=1e-5)
