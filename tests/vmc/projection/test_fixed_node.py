"""With a sign problem, against the fixed-node Hamiltonian as a dense matrix."""

import numpy as np
import pytest
from fock import fock_matrix
from oracles import rayleigh, sector_matrix, slow, thorough
from projections import untrained

import vmc
from vmc import Sx, Sy, Sz, lattices, models


def ring_and(extra):
    ring = models.heisenberg(lattices.chain(8))
    return vmc.Hamiltonian(ring.operator + extra, ring.lattice)


CASES = {
    "one frustrated bond": (
        lambda: ring_and(0.6 * sum(S(0) @ S(2) for S in (Sx, Sy, Sz))),
        {"kind": "rbm"},
    ),
    "one complex bond": (
        lambda: ring_and(0.8 * (Sx(0) @ Sy(1) - Sy(0) @ Sx(1))),
        {"kind": "rbm", "dtype": "complex64"},
    ),
    "fermions": (
        lambda: models.hubbard(lattices.square([3, 2], periodic=False), U=6, electrons=[2, 2]),
        {"kind": "slater"},
    ),
}


def fixed_node(matrix, log_psi):
    """Its lowest eigenvalue, and the probabilities in that state."""
    psi = np.exp(log_psi - log_psi.real.max())
    rates = (matrix * psi / psi[:, None]).real * (1 - np.eye(len(psi)))
    kept = np.minimum(rates, 0) * abs(psi[:, None] / psi)
    levels, states = np.linalg.eigh(kept + np.diag(matrix.diagonal().real + rates.clip(0).sum(1)))
    return levels[0], states[:, 0] ** 2


@thorough
@pytest.mark.parametrize("name", ["one frustrated bond", slow("one complex bond"), "fermions"])
def test_the_energy_is_that_of_the_dense_fixed_node_hamiltonian(name):
    build, model = CASES[name]
    hamiltonian = build()
    state, space = untrained(hamiltonian, model, steps=5), hamiltonian.space
    dense = space.has_particles and fock_matrix(hamiltonian.operator, space)
    matrix, configs = dense or sector_matrix(hamiltonian)
    log_psi = np.asarray(state.model.apply(state.params, configs), complex)
    expected, probabilities = fixed_node(matrix, log_psi)

    found = vmc.gfmc(state, 3e-3, progress=False)
    assert (found.kind, found.warnings) == ("fixed_node", [])
    assert found.energy == pytest.approx(expected, abs=4 * found.error)
    lowest, variational = np.linalg.eigvalsh(matrix)[0], rayleigh(matrix, log_psi)
    assert lowest + 4 * found.error < found.energy < variational - 4 * found.error

    if space.has_particles:
        key, values = "double_occupancy", ((configs[:, ::2] > 0) & (configs[:, 1::2] > 0)).mean(1)
    else:
        key, values = "staggered_mz2", (configs @ (-1) ** np.arange(8) / 16) ** 2
    value, error, _ = found.observables[key]
    assert value == pytest.approx(probabilities @ values, abs=4 * error)
    assert "ss" not in found.observables
    assert "upper bound" in repr(found) and "the fixed-node Hamiltonian's" in repr(found)
