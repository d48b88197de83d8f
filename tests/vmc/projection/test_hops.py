"""The step of a projection: its fast path, its proof of no sign problem, and its devices."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from oracles import ROOT, sector_matrix, slow, thorough
from projections import SIGN_FREE, untrained

import vmc
from vmc import Sx, Sy, Sz, lattices
from vmc.operators.move_tables import proven_sign_rule
from vmc.projection.by_kernel import KernelGuide
from vmc.projection.control import Goal
from vmc.projection.driver import Options, ProjectionDriver
from vmc.projection.step import block_of_hops
from vmc.runs.load import as_trained
from vmc.support.devices import full_precision


@thorough
@pytest.mark.parametrize(
    "name",
    [
        "bosons",
        *map(slow, ["Heisenberg 4×4", "mixed spins", "Rydberg blockade", "three-spin terms"]),
    ],
)
def test_the_kernel_hops_as_plain_jax_does(name):
    result = untrained(SIGN_FREE[name][0](), steps=20)
    with full_precision():
        options = Options(guide="jastrow", walkers=128)
        driver = ProjectionDriver(as_trained(result), options, Goal(seconds=1))
        run = driver.init()
        fast = driver.walk_plan(run)
        assert isinstance(fast.guide, KernelGuide) and abs(run.jastrow.weights).max() > 0.005
        (configs, block), (plain_configs, plain) = (
            block_of_hops(plan, run.configs, jax.random.key(0), 0, run.guide.energy)
            for plan in (fast, dataclasses.replace(fast, guide=run.jastrow))
        )
    assert (configs != run.configs[block.parents]).any(axis=1).mean() > 0.5
    np.testing.assert_array_equal(configs, plain_configs)
    np.testing.assert_allclose(block.stays, plain.stays, rtol=1e-6)
    np.testing.assert_allclose(block[:2], plain[:2], rtol=1e-5)


def test_a_sign_rule_is_proven_for_just_those_random_graphs_that_have_one():
    """On a ring of 5 with chords, a brute-force search over the rules is the oracle."""
    rng, proven = np.random.default_rng(0), []
    for _ in range(12):
        pairs = [(i, (i + 1) % 5) for i in range(5)] + [(0, 2), (1, 3)][: rng.integers(3)]
        couplings = rng.choice([-1, 1], len(pairs)) * rng.uniform(1e-3, 1, len(pairs))
        terms = sum(
            c * (Sx(i) @ Sx(j) + Sy(i) @ Sy(j)) + Sz(i) @ Sz(j)
            for c, (i, j) in zip(couplings, pairs, strict=True)
        )
        hamiltonian = vmc.Hamiltonian(terms, lattices.chain(5))
        matrix, configs = sector_matrix(hamiltonian)
        moves = matrix - np.diag(matrix.diagonal())

        def fits(angles, moves=moves, configs=configs):
            phases = np.exp(0.5j * configs @ angles)
            return np.allclose(phases.conj()[:, None] * moves * phases, -abs(moves))

        angles = proven_sign_rule(hamiltonian)
        has_rule = any(fits(np.pi * np.array(rule)) for rule in np.ndindex(*[2] * 5))
        assert (angles is not None) == has_rule and (angles is None or fits(angles))
        proven.append(has_rule)
    assert 2 <= sum(proven) <= 10


ON_DEVICES = """
import json, jax, vmc
from projections import untrained
ring = vmc.models.heisenberg(vmc.lattices.chain(8))
state = untrained(ring, {"kind": "rbm", "dtype": "float64"})
each = [vmc.gfmc(state, 3e-3, guide=x, walkers=100, progress=False) for x in ("state", "jastrow")]
print(json.dumps([state.devices, *([x.energy, x.error, x.hops] for x in each)]))
"""


@pytest.mark.slow
def test_any_number_of_devices_gives_the_same_walk():
    def walk_on(devices):
        settings = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", ON_DEVICES]
        used, *found = json.loads(
            subprocess.check_output(command, env=settings, cwd=ROOT / "tests")
        )
        assert used == devices
        return found

    alone = walk_on(1)
    for devices in (2, 3):
        np.testing.assert_allclose(walk_on(devices), alone, rtol=1e-6)
