"""Whole runs on the fast paths in single precision, against plain ones in double precision."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import basis

import ansatz
import ansatz.derivatives.factors
import vmc
import vmc.symmetry.orbits
from ansatz.networks.rbm import SymmetricRBM

pytestmark = pytest.mark.slow

SITES = 12
SHIFTS = tuple(tuple(np.roll(range(SITES), shift).tolist()) for shift in range(SITES))


class TwoLayers(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, s):
        x = nn.tanh(nn.Dense(48, dtype=self.dtype)(s))
        return jnp.log(jnp.cosh(0.5 * nn.Dense(48, dtype=self.dtype)(x))).sum(axis=-1)


@pytest.mark.parametrize(
    ("model", "J2", "symmetry", "table"),
    [
        (ansatz.RBM(4, bias=False), 0.0, None, False),
        (SymmetricRBM(4, bias=False, translations=SHIFTS), 0.0, None, False),
        (ansatz.RBM(1, "complex64"), 0.4, vmc.Symmetry(momentum="auto"), False),
        (ansatz.RBM(1, "complex64"), 0.4, vmc.Symmetry(momentum="auto"), True),
        (TwoLayers(), 0.0, None, False),
    ],
    ids=["rbm", "shared filters", "projected", "table of amplitudes", "factored layer"],
)
def test_the_same_local_energies_and_the_same_end(model, J2, symmetry, table, monkeypatch, x64):
    hamiltonian, configs = vmc.models.j1j2(vmc.lattices.chain(SITES), J2=J2), basis(SITES, 2, 0)
    start = model.init(jax.random.key(0), configs[:1])

    def widened(params):
        return jax.tree.map(lambda leaf: leaf.astype(np.promote_types(leaf.dtype, float)), params)

    def trained(model, params):
        sampler = vmc.Metropolis(samples=256, final_samples=32768)
        options = {"sampler": sampler, "symmetry": symmetry, "steps": 400, "progress": False}
        return vmc.ground_state(hamiltonian, model, params=params, **options)

    monkeypatch.setattr(vmc.symmetry.orbits, "MAX_CODES", 2**SITES * table)
    fast = trained(model, start)
    monkeypatch.setattr(vmc.symmetry.orbits, "MAX_CODES", 0)
    monkeypatch.setattr(ansatz.derivatives.factors, "FEWEST_WEIGHTS", np.inf)
    # A bare function has no fast updates.
    wide = dataclasses.replace(model, dtype=np.promote_types(model.dtype, float).name)
    plain = trained(wide.apply, widened(start))

    # Four standard errors, and a little for the two trainings, whose chains part by rounding.
    tolerance = 4 * np.hypot(fast.error, plain.error) + 1e-4 * abs(fast.energy)
    assert abs(fast.energy - plain.energy) < tolerance
    assert fast.energy == pytest.approx(fast.exact_energy, rel=2e-3)
    found = vmc.local_energies(hamiltonian, fast.model, fast.params, configs)
    expected = vmc.local_energies(hamiltonian, plain.model, widened(fast.params), configs)
    weights = jax.nn.softmax(2 * fast.log_psi(configs).real)
    assert weights @ abs(found - expected) < 1e-5 * abs(fast.energy)
