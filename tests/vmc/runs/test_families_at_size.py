"""Each family of wavefunction, on a system too large to diagonalise.

A bound is at most twice what its short run reaches, or a few error bars. So a family that
trains worse fails.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import mathieu_a

import vmc
from vmc import b, bdag, c, cdag, n
from vmc.families.catalogue import FAMILIES
from vmc.lattices import chain, square, triangular
from vmc.models import heisenberg, hubbard, ising, j1j2, oscillators, sutherland, t_v
from vmc.sampling.settings import SampleCounts

pytestmark = pytest.mark.thorough


def interacting_kitaev_ring(sites=30, U=0.5):
    """At this μ its ground state is known (Katsura, Schuricht and Takahashi, 2015)."""
    ring, mu = chain(sites), 4 * (U**2 + U) ** 0.5
    hops = sum(c(i) @ c((i + 1) % sites) - cdag(i) @ c((i + 1) % sites) for i in range(sites))
    rest = sum(U * (2 * n(i) - 1) @ (2 * n(j) - 1) for i, j in ring.bonds())
    rest -= mu * sum(n(i) - 0.5 for i in range(sites))
    hamiltonian = vmc.ParticleHamiltonian(hops + hops.dagger() + rest, ring, particles="any")
    return hamiltonian, -sites * (U + 1)


def polaron(sites=12):
    """Its energy on an endless chain is from Bonča, Trugman and Batistić (1999)."""
    ring = chain(sites)
    operator = sum(-cdag(i) @ c(j) - cdag(j) @ c(i) for i, j in ring.bonds())
    operator += sum(bdag(i) @ b(i) - n(i) @ (b(i) + bdag(i)) for i in range(sites))
    keys = {"particles": 1, "bosons": "any", "max_occupation": 6}
    return vmc.ParticleHamiltonian(operator, ring, **keys), -2.4696847


def in_two_wells(x):
    return (x[0] ** 2 - 2.25) ** 2 + (x[1:] ** 2).sum() / 2


# By free fermions, by normal modes, and from VarBench's exact energies.
ISING = ising(chain(32), h=1), -2 / np.sin(np.pi / 64)
SPRINGS = oscillators(chain(4)), np.sqrt([1, 3, 5, 3]).sum() / 2
SQUARE = heisenberg(square(6)), -24.4393974
PENDULA = vmc.ContinuousHamiltonian(lambda x: jnp.cos(x).sum(), 4, period=2 * np.pi)

# H, its energy, the model's keys, the steps, and the bound on the relative distance.
CASES = {
    "rbm": (*ISING, {"alpha": 1}, 100, 3e-3),
    "jastrow": (*ISING, {"cell": 1}, 60, 4e-3),
    "autoregressive": (*ISING, {"hidden": 16}, 200, 3e-3),
    "resnet": (*ISING, {"width": 4, "depth": 1}, 60, 1e-2),
    "transformer": (*ISING, {"width": 8, "depth": 1, "heads": 2}, 60, 1e-2),
    "group_cnn": (*ISING, {"width": 2, "depth": 1}, 60, 1.4e-2),
    "symmetric_rbm": (*SQUARE, {}, 100, 4e-3),
    "local": (*SQUARE, {"hidden": 8}, 60, 5e-3),
    "mps": (j1j2(chain(32), J2=0.5), -12, {"bond": 4}, 5, 1e-5),
    "pairs": (j1j2(square(6), J2=0.5), -18.137148, {}, 60, 8e-3),
    "pfaffian": (heisenberg(triangular(6)), -20.173442, {}, 40, 4.2e-2),
    "slater": (t_v(square(6), V=1, particles=13), -22.07737, {"backflow": 8}, 60, 5e-3),
    "bcs": (hubbard(square(6), U=4, electrons=[12, 12]), -42.669, {}, 60, 1.5e-2),
    "bogoliubov": (*interacting_kitaev_ring(), {"parity": "odd"}, 200, 5e-4),
    "clouds": (*polaron(), {"kind": "slater", "factors": ["clouds"]}, 100, 4e-4),
    "gaussian": (*SPRINGS, {}, 100, 1e-5),
    "coupling_flow": (*SPRINGS, {"layers": 2, "bumps": 2}, 100, 1e-4),
    "circle_flow": (PENDULA, mathieu_a(0, 4) / 2, {"layers": 2}, 100, 6e-3),
    "ring_flow": (sutherland(chain(4)), 10, {"layers": 2, "bumps": 2}, 100, 1.5e-3),
    "wells_flow": (vmc.ContinuousHamiltonian(in_two_wells, 4), 3.47059, {"bumps": 4}, 100, 3e-3),
}


@pytest.mark.parametrize("kind", sorted({family.kind for family in FAMILIES}))
def test_a_short_run_ends_near_the_known_energy(kind):
    hamiltonian, known, keys, steps, bound = CASES[kind]
    options = {"sampler": SampleCounts(samples=256, final_samples=4096), "effort": "quick"}
    result = vmc.ground_state(
        hamiltonian, {"kind": kind} | keys, steps=steps, progress=False, **options
    )
    assert result.energy > known - 4 * result.error - 1e-6 * abs(known)
    assert result.energy < known + bound * abs(known)
