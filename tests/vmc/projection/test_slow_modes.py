"""What keeps a slow mode from biasing a projection: a mended guide, and a singlet's sum rule."""

import json
import sys

import numpy as np
import pytest
from oracles import ROOT, basis, sector_matrix

import vmc
from vmc import Sm, Sp, Sx, Sy, Sz, X, Y, Z, lattices, models
from vmc.projection.jastrow import JastrowGuide
from vmc.projection.sum_rule import corrected, couplings_along_z


@pytest.mark.parametrize("levels", [2, 3, 4])
def test_a_mended_guide_has_gained_just_the_quadratic_form(levels):
    rng, configs = np.random.default_rng(levels), basis(3, levels)
    matrix, vector, size = np.cov(rng.normal(size=(3, 5))), rng.normal(size=3), 3 * levels
    before = JastrowGuide(np.zeros((size, size), "f"), rng.normal(size=size).astype("f"), levels)
    expected = ((configs @ matrix) * configs).sum(axis=1) + configs @ vector
    gained = before.times(matrix, vector)(configs) - before(configs)
    np.testing.assert_allclose(gained, expected, atol=1e-4)


def dot(i, j):
    return Sx(i) @ Sx(j) + Sy(i) @ Sy(j) + Sz(i) @ Sz(j)


@pytest.mark.parametrize(
    "bond",
    [
        lambda i, j: (1 + i) * dot(i, j),
        lambda i, j: X(i) @ X(j) + Y(i) @ Y(j) + Z(i) @ Z(j) + 3,
        lambda i, j: (Sp(i) @ Sm(j) + Sm(i) @ Sp(j)) / 2 + Sz(i) @ Sz(j),
    ],
)
def test_the_diagonal_part_of_a_singlet_holds_a_third_of_its_energy(bond):
    ring = vmc.Hamiltonian(sum(bond(i, (i + 1) % 6) for i in range(6)), lattices.chain(6))
    matrix, configs = sector_matrix(ring)
    levels, states = np.linalg.eigh(matrix)
    potential = ((configs @ couplings_along_z(ring).toarray()) * configs).sum(axis=1)
    assert abs(states[:, 0]) ** 2 @ potential == pytest.approx((levels[0] - ring.constant) / 3)


def test_a_biquadratic_term_has_no_such_rule():
    ring = models.heisenberg(lattices.chain(4), spin=1)
    terms = ring.operator - 0.2 * dot(0, 1) @ dot(0, 1)
    assert couplings_along_z(vmc.Hamiltonian(terms, ring.lattice, spin=1)) is None


def test_the_rule_removes_a_bias_along_the_slow_mode():
    """The mode should be 0 on average, and is held at 1. The order is then 3 and not 5."""
    rng = np.random.default_rng(0)
    weights, mode = rng.uniform(1, 2, (40, 3)), rng.normal(1, 0.5, (40, 3))
    order = 5 - 2 * mode + rng.normal(0, 0.05, mode.shape)
    sums = {"weight": weights, "potential": weights * (mode - 4), "order": weights * order}
    found = corrected(sums, energy=-12, error=0).sums
    np.testing.assert_allclose(
        found["order"].sum(axis=0) / found["weight"].sum(axis=0), 5, atol=0.06
    )


@pytest.mark.slow
@pytest.mark.parametrize(("side", "order"), [(10, 0.1590), (16, None)])
def test_large_ordered_magnets_agree_with_quantum_monte_carlo(side, order, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "scripts/benchmarks"), *sys.path])
    from projection import to_an_energy

    name = f"heisenberg_{side}x{side}"
    assert abs(to_an_energy(name, 0, tmp_path)["errors_off"]) < 3
    found = json.loads((tmp_path / name / "gfmc.json").read_text())["observables"]["staggered_mz2"]
    assert not order or 3 * found["value"] == pytest.approx(order, abs=3 * 3 * found["error"])
