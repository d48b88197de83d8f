"""Small models with no sign problem, guides that are poor on purpose, and their exact values."""

import jax.numpy as jnp
import numpy as np

import vmc
from vmc import Sx, Sy, Sz, X, Z, lattices, models

FEW = vmc.Metropolis(samples=256, final_samples=1024)


def untrained(hamiltonian, model=None, steps=0, **options):
    """A state that has hardly been trained, if at all."""
    options = {
        "sampler": FEW,
        "gfmc": False,
        "progress": False,
        "symmetry": vmc.Symmetry(),
    } | options
    model = model or {"kind": "rbm", "alpha": 1}
    return vmc.ground_state(hamiltonian, model, steps=steps, **options)


def with_a_zero(params, configs):
    """It vanishes wherever the first two sites are both up."""
    is_zero = (configs[:, 0] > 0) & (configs[:, 1] > 0)
    return jnp.where(is_zero, -jnp.inf, 0.1 * params * configs[:, 2])


def nearly_classical(params, configs):
    """It has collapsed onto the two Néel states of a ring."""
    return -3 * params * (configs * jnp.roll(configs, 1, axis=1)).sum(axis=1)


def _xy_ring():
    """It conserves a parity, which no walker can change."""
    bonds = sum(Sx(i) @ Sx((i + 1) % 8) + 0.4 * Sy(i) @ Sy((i + 1) % 8) for i in range(8))
    return vmc.Hamiltonian(-bonds - 0.9 * sum(map(Sz, range(8))), lattices.chain(8))


def _three_spin_ising():
    triples = sum(Z(i) @ Z((i + 1) % 9) @ Z((i + 2) % 9) for i in range(9))
    return vmc.Hamiltonian(-triples - 1.3 * sum(map(X, range(9))), lattices.chain(9))


ONE = {"params": jnp.ones(())}
# Each with its Hamiltonian, what makes its state, and what is asked of the projection.
SIGN_FREE = {
    "Heisenberg ring": (lambda: models.heisenberg(lattices.chain(12)), {}, {}),
    "Heisenberg 4×4": (lambda: models.heisenberg(lattices.square([4, 4])), {"steps": 4}, {}),
    "a guide with a zero": (
        lambda: models.heisenberg(lattices.chain(10)),
        {"model": with_a_zero, **ONE},
        {},
    ),
    "a collapsed guide": (
        lambda: models.xxz(lattices.chain(10), delta=1.5),
        {"model": nearly_classical, **ONE},
        {},
    ),
    "critical Ising ring": (lambda: models.ising(lattices.chain(12), h=1), {}, {}),
    "ordered Ising": (lambda: models.ising(lattices.square([3, 4]), h=2), {"steps": 3}, {}),
    "spin 1": (
        lambda: models.heisenberg(lattices.chain(7, periodic=False), spin=1),
        {},
        {"guide": "state"},
    ),
    "mixed spins": (lambda: models.heisenberg(lattices.chain(8), spin=[0.5, 1]), {}, {}),
    "bosons": (
        lambda: models.bose_hubbard(lattices.chain(7), U=4, particles=7, max_occupation=3),
        {"steps": 3},
        {},
    ),
    "Rydberg blockade": (
        lambda: models.rydberg(lattices.chain(13, periodic=False), delta=1, radius=1.2, blockade=1),
        {},
        {},
    ),
    "two parities": (_xy_ring, {}, {}),
    "three-spin terms": (_three_spin_ising, {}, {"guide": "state"}),
}


def exact_values(hamiltonian):
    """Of the ground state, from its vector alone."""
    state = vmc.diagonalize(hamiltonian)
    weights, configs = abs(state.amplitudes) ** 2, np.asarray(state.configs, float)
    if hamiltonian.space.has_particles:
        n = (configs + hamiltonian.space.levels - 1) / 2
        return {"energy": state.energy, "density": weights @ n, "nn": (weights * n.T) @ n}
    sz = configs / 2
    signs = (-1) ** np.round(hamiltonian.lattice.positions.sum(axis=1))
    staggered = sz @ signs / len(signs)
    second, fourth = weights @ staggered**2, weights @ staggered**4
    return {
        "energy": state.energy,
        "sz": weights @ sz,
        "szsz": (weights * sz.T) @ sz,
        "mz2": weights @ sz.mean(axis=1) ** 2,
        "staggered_mz2": second,
        "staggered_binder": 1 - fourth / (3 * second**2),
    }


def deviations(found, exact):
    """In errors, by name. A few entries stand for an array. What cannot vary is left out."""
    pairs = {"energy": (found.energy - exact["energy"], found.error)}
    for name in exact.keys() & found.observables.keys():
        value, error, _ = found.observables[name]
        for place in {0: [()], 1: [(0,)], 2: [(0, 1), (0, 4)]}[np.ndim(value)]:
            pairs[name + str(place or "")] = np.asarray(value - exact[name])[place], error[place]
    return {name: off / error for name, (off, error) in pairs.items() if error > 1e-10}
