"""The accuracy that the docs promise, from the defaults. Run with -m slow."""

import json
import time

import numpy as np
import pytest
from oracles import ROOT
from scipy import sparse
from scipy.special import j0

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
    hamiltonian = vmc.models.xxz(vmc.lattices.chain(40), delta=0)
    curve = vmc.evolve(hamiltonian, start="neel", time=1.5, every=0.25, effort="quick")
    staggered = curve["sz"].value @ (-1.0) ** np.arange(40) / 40
    apart = abs(staggered - j0(2 * curve.times) / 2)
    assert curve.trusted_until >= 0.75 and apart[curve.columns["trusted"]].max() < 0.02


def test_the_spectrum_of_a_16_site_heisenberg_ring():
    ring = vmc.models.heisenberg(vmc.lattices.chain(16))
    ground = vmc.ground_state(ring, progress=False)
    found = vmc.evolve(ring, start=ground, time=10, correlation="z").spectrum
    check_spectrum(found.wave_vectors, found.frequencies, found.value)


def check_spectrum(wave_vectors, frequencies, values):
    """Against the Lanczos coefficients of Sᶻ(q) on the ground state, from a matrix made here."""
    codes = np.array([code for code in range(2**16) if code.bit_count() == 8])
    spins = (codes[:, None] >> np.arange(16) & 1) - 0.5
    bonds = spins * np.roll(spins, -1, axis=1)
    rows, sites = np.nonzero(bonds < 0)
    columns = np.searchsorted(codes, codes[rows] ^ (1 << sites) ^ (1 << (sites + 1) % 16))
    matrix = sparse.csr_array((np.full(len(rows), 0.5), (rows, columns)))
    matrix += sparse.diags_array(bonds.sum(axis=1))
    (lowest,), ground = sparse.linalg.eigsh(matrix, 1, which="SA")
    for (q,), spectrum in zip(wave_vectors, values, strict=True):
        if q <= 0:
            continue
        wave = spins @ np.exp(1j * q * np.arange(16)) * ground[:, 0] / 4
        krylov = (wave / np.linalg.norm(wave))[:, None]
        for _ in range(40):
            krylov = np.linalg.qr(np.column_stack([krylov, matrix @ krylov[:, -1]]))[0]
        lines, vectors = np.linalg.eigh(krylov.conj().T @ (matrix @ krylov))
        strongest, peak = lines[abs(vectors[0]).argmax()] - lowest, frequencies[spectrum.argmax()]
        ratio = np.trapezoid(spectrum, frequencies) / np.vdot(wave, wave).real
        print(f"q = {q / np.pi:.3f} π: peak {peak:.3f}, line {strongest:.3f}, sum rule {ratio:.3f}")
        assert abs(peak - strongest) < 0.1 and abs(ratio - 1) < 0.05
