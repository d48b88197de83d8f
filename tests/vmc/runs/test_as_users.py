"""Default runs as users get them at larger sizes: through the real sampler and the fast updates.

Small systems otherwise read ψ from a table. `.ci/run` selects these with -m as_users, and leaves
XLA's flags as users have them.
"""

import numpy as np
import pytest
from hard_models import double_well, rydberg
from oracles import assert_converged, rayleigh, sector_matrix, slow

import vmc
from vmc import Sz, Z
from vmc.lattices import chain, square
from vmc.models import heisenberg, ising, j1j2
from vmc.symmetry import orbits

pytestmark = pytest.mark.as_users

# The options of each run, and its exact energy from an independent diagonalisation.
CASES = {
    "critical Ising ring": (ising(chain(16), h=1), {}, -20.40459447476),
    "Heisenberg square": (heisenberg(square(4)), {}, -11.22848320843),
    "spin-1 ring": (heisenberg(chain(10), spin=1), {}, -14.09412995493),
    "projected J1-J2 ring": (j1j2(chain(12), J2=0.5), {"steps": 300}, -4.5),
    "Rydberg crystal": (rydberg(13, 3, 2.3), {}, -14.68300043),
    "ordered Ising ring": (
        ising(chain(12), h=0.4) - 0.02 * sum(map(Z, range(12))),
        {},
        -12.71989379,
    ),
    "near saturation": (
        heisenberg(chain(10), total_sz="any") - 1.9 * sum(map(Sz, range(10))),
        {},
        -7.1,
    ),
}


@pytest.fixture(autouse=True)
def no_table(monkeypatch):
    monkeypatch.setattr(orbits, "pays", lambda *_: False)


@pytest.mark.parametrize("name", [slow(x) if x.startswith("projected") else x for x in CASES])
def test_the_defaults_converge(name):
    hamiltonian, options, exact = CASES[name]
    result = vmc.ground_state(hamiltonian, progress=False, **options)
    assert result._trained.stage.step_plan.orbits is None and not result.warnings
    assert_converged(result, exact)


def test_the_reported_energy_is_that_of_the_trained_state():
    hamiltonian = j1j2(chain(10), J2=0.3)
    result = vmc.ground_state(hamiltonian, {"kind": "jastrow"}, steps=200, progress=False)
    matrix, configs = sector_matrix(hamiltonian)
    true = rayleigh(matrix, result.log_psi(configs))
    assert abs(result.energy - true) < 4 * result.error < 2e-3


def test_a_ring_too_large_to_diagonalise_is_judged_rightly():
    exact = -2 / np.sin(np.pi / 64)
    rbm = {"kind": "rbm"}
    for model, steps, verdict in [
        (rbm, 15, "unconverged"),
        (rbm, 600, "converged"),
        (None, None, "converged"),
    ]:
        result = vmc.ground_state(
            ising(chain(32), h=1), model, steps=steps, gfmc=False, progress=False
        )
        true = (result.energy - exact) / result.excess_scale
        assert result.exact_energy is None and result.verdict == verdict
        assert true / 3 - 1e-4 < result.excess < 5 * true + 2e-4


@pytest.mark.parametrize(
    ("depth", "tilt", "seed", "exact"),
    [(4, 0.1, 1, 2.56936), slow(4, 0.1, 0, 2.56936), slow(2.25, 0, 0, 1.97059)],
)
def test_a_double_well_ends_in_the_ground_state(depth, tilt, seed, exact):
    result = vmc.ground_state(double_well(depth, tilt), seed=seed, progress=False)
    assert_converged(result, exact)
