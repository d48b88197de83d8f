"""The accuracy that the docs promise, from the defaults. Run with -m slow."""

import json
import time

import numpy as np
import pytest
from oracles import ROOT

import vmc

pytestmark = pytest.mark.slow

QUENCHES = json.loads((ROOT / "tests/quenches.json").read_text())


@pytest.mark.parametrize("case", QUENCHES, ids=lambda case: case["name"])
def test_a_reference_quench(case):
    lattice = getattr(vmc.lattices, case["lattice"]["kind"])(case["lattice"]["extent"])
    hamiltonian, started = vmc.models.ising(lattice, h=case["hamiltonian"]["h"]), time.monotonic()
    curve = vmc.evolve(hamiltonian, start="+x", time=case["times"][-1], every=0.1, progress=False)
    worst = abs(curve["mx"].value - case["mx"]).max()
    print(f"{case['name']}: off by {worst:.4f}, in {time.monotonic() - started:.0f} s")
    assert worst < 0.005 and curve.trusted_until == case["times"][-1]


def test_the_10x10_quench():
    """Against Gravina, Savona and Vicentini (2025)."""
    hamiltonian = vmc.models.ising(vmc.lattices.square(10), h=0.3044)
    curve = vmc.evolve(hamiltonian, start="+x", time=1.25, every=0.25)
    apart = 2 * curve["mx"].value - [1, 0.594, 0.104, 0.040, 0.067, 0.325]
    print(apart)
    assert curve.trusted_until >= 0.75 and abs(apart[curve.columns["trusted"]]).max() < 0.02


def test_a_neel_ring_of_40_sites_melts_as_free_fermions_do():
    from scipy.special import j0

    hamiltonian = vmc.models.xxz(vmc.lattices.chain(40), delta=0)
    curve = vmc.evolve(hamiltonian, start="neel", time=1.5, every=0.25, effort="quick")
    staggered = curve["sz"].value @ (-1.0) ** np.arange(40) / 40
    apart = abs(staggered - j0(2 * curve.times) / 2)
    assert curve.trusted_until >= 0.75 and apart[curve.columns["trusted"]].max() < 0.02
