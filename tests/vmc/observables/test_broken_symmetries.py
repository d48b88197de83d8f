"""`vmc.measure` of states that break a symmetry of H: what it reports, says and stores."""

import functools
import json
import shutil

import numpy as np
import pytest
from commands import cli
from fock import fock_matrix
from oracles import ROOT, basis, embed, kron_matrix, thorough

import ansatz
import vmc
from vmc import c
from vmc.lattices import chain, square
from vmc.models import heisenberg, hubbard, t_v
from vmc.observables import averaging
from vmc.observables.drawing import summed_draw
from vmc.observables.energies import Energy
from vmc.observables.measuring import estimated, sums_of
from vmc.observables.particles import Pairs
from vmc.reports.observable_table import observable_rows, symmetry_sentences
from vmc.sweeps.plan import read_sweep
from vmc.sweeps.records import SweepFolder

SITES = 6
STAGGERED = (-1) ** np.arange(SITES)


@functools.cache
def ordered(J=1, total_sz=None, strength=0.12):
    """Néel order along z for a positive strength, and with none the multiplet of a ferromagnet."""
    weights = strength * np.outer(STAGGERED, STAGGERED)[np.triu_indices(SITES, 1)]
    options = {"sampler": vmc.ExactSum(), "steps": 0, "progress": False}
    hamiltonian = heisenberg(chain(SITES), J=J, total_sz=total_sz)
    model, params = ansatz.Jastrow(bias=False, dtype="float64"), {"params": {"weights": weights}}
    return vmc.ground_state(hamiltonian, model, params=params, **options)


def test_a_singlet_that_has_ordered_is_averaged_over_rotations():
    result = ordered(total_sz=0)
    found = vmc.measure(result, ["correlations"], exact=False)
    configs = basis(SITES)
    psi = np.exp(np.asarray(result.log_psi(configs), complex)) * (configs.sum(axis=1) == 0)
    orders = [sum(STAGGERED[i] * embed(f"S{a}", i, SITES) for i in range(SITES)) for a in "xyz"]
    squares = [np.linalg.norm(m @ psi) ** 2 / np.vdot(psi, psi).real / SITES for m in orders]
    corner = np.argmax(found.about["wave_vectors"])
    assert squares[2] > sum(squares) / 2
    assert found["structure_factor"].value[corner] == pytest.approx(sum(squares))
    assert found["structure_factor_z"].value[corner] == pytest.approx(sum(squares) / 3)
    assert found.own["structure_factor_z"].value[corner] == pytest.approx(squares[2])
    assert "The state itself breaks spin rotations (in szsz)" in repr(found)


@thorough
def test_the_exact_binder_ratio_of_a_singlet_is_that_of_its_z_part():
    found = vmc.measure(ordered(total_sz=0), ["magnetization"], region=[0, 1])
    singlet = np.linalg.eigh(kron_matrix(heisenberg(chain(SITES)).operator, SITES))[1][:, 0]
    second, fourth = (abs(singlet) ** 2 @ (basis(SITES) @ STAGGERED) ** k for k in (2, 4))
    assert found["staggered_binder"].exact == pytest.approx(1 - fourth / (3 * second**2))
    assert "binder" not in found
    assert found.keys() - found.averaged == {
        *("energy", "variance", "mz_abs", "staggered_mz_abs", "renyi2")
    }
    assert repr(found).count("[the state's own]") == 3


@thorough
def test_a_ferromagnet_is_the_mean_of_its_multiplet_unless_a_member_is_named():
    whole, member = (
        vmc.measure(ordered(-1, total_sz, 0.0), ["magnetization"]) for total_sz in (None, 0)
    )
    m = np.arange(-3, 4) / SITES
    assert whole["mz"].value == 0
    assert whole["mz2"].value == pytest.approx(np.mean(m**2))
    assert whole["binder"].value == pytest.approx(1 - np.mean(m**4) / (3 * np.mean(m**2) ** 2))
    assert "a multiplet, of total spin 3. The mean is over all of its members" in repr(whole)
    assert member["mz2"].value == 0
    assert "a multiplet, of total spin 3. The run names a member" in repr(member)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("J", "strength", "is_singlet"), [(1, 0.4, True), (-1, 0.0, False), (-1, 0.02, False)]
)
def test_past_diagonalisation_a_multiplet_is_told_by_its_sharp_spin(
    J, strength, is_singlet, monkeypatch
):
    monkeypatch.setattr(averaging, "exact_draw", lambda _: None)
    found = vmc.measure(ordered(J, 0, strength), ["correlations"])
    assert found["total_spin_squared"].value > 2
    assert np.allclose(found["szsz"].value, found["sxsx"].value) == is_singlet
    assert ("taken to be a singlet" in repr(found)) == is_singlet


@pytest.mark.slow
def test_an_easy_axis_ferromagnet_says_why_its_magnetisation_is_zero(command):
    config = 'lattice = {kind = "chain", extent = 6}\noptimizer.steps = 20\n[hamiltonian]\n'
    config += 'total_sz = "lowest"\nterms = [{operators = "Sz Sz", shell = 1, coupling = -2}, '
    config += '{operators = "Sx Sx + Sy Sy", shell = 1, coupling = 1}]'
    assert command("run", config, "--out", "a").exit_code == 0
    found = vmc.measure("a", ["magnetization"])
    assert found["mz"].value == 0
    assert found.own["mz"].value == pytest.approx(0.5)
    assert "The level has total Sz = ±3, and the mean is over both" in repr(found)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_an_open_shell_is_half_filled_on_every_seed(seed):
    options = {"effort": "quick", "seed": seed, "progress": False}
    found = vmc.measure(vmc.ground_state(t_v(chain(8), V=1, particles=4), **options), ["one_body"])
    shell = np.isclose(np.abs(found.about["momenta"]).ravel(), np.pi / 2)
    value, error, exact = (part[shell] for part in found["momentum_distribution"])
    assert shell.sum() == 2
    assert error.max() < 0.003
    assert (abs(value - 0.5) < 4 * error + 1e-9).all()
    np.testing.assert_allclose(exact, 0.5)


@thorough
def test_pairs_on_a_twisted_ring_are_complex(x64):
    hamiltonian = hubbard(chain(6).twisted(0.7), U=-3, electrons=[3, 3])
    matrix, configs = fock_matrix(hamiltonian.operator, hamiltonian.space)
    ground, probes = np.linalg.eigh(matrix)[1][:, 0], [Energy(), Pairs(hamiltonian)]
    draw = summed_draw(hamiltonian.space, configs, ground, np.zeros(len(ground)))
    found = {name: x for name, (x, _) in estimated(probes, sums_of(probes, draw)).items()}
    np.testing.assert_allclose(abs(found["pair_on_site"][[1, 5]]), 0.189, atol=5e-4)
    np.testing.assert_allclose(found["pair_on_site"][[1, 5]].real, [0.184, 0.077], atol=5e-4)

    def singlet(i, j):
        return (c(j, "down") @ c(i, "up") - c(j, "up") @ c(i, "down")) / 2**0.5

    across = (np.exp(0.7j) * singlet(5, 0)).dagger() @ singlet(0, 1)
    expected = ground.conj() @ fock_matrix(across, hamiltonian.space)[0] @ ground
    on_bonds = dict(zip(map(tuple, hamiltonian.lattice.bonds()), found["pair_bond"], strict=True))
    assert on_bonds[5, 0] == pytest.approx(expected)
    # With that sign alone, the bond across the boundary is a translated copy of the others.
    assert on_bonds[5, 0] == pytest.approx(on_bonds[1, 2].conj() * np.exp(-1.4j))


@pytest.mark.slow
def test_the_antiferromagnet_on_10x10_sites_has_a_third_of_its_order_along_z():
    result = vmc.ground_state(heisenberg(square(10)), effort="quick", progress=False)
    found = vmc.measure(result, ["correlations"], samples=4096)
    corner = found["structure_factor"].value.argmax()
    whole, along_z = (
        found[name].value[corner] for name in ("structure_factor", "structure_factor_z")
    )
    assert along_z == pytest.approx(whole / 3)
    assert whole == pytest.approx(15.9, rel=0.1)  # Quantum Monte Carlo. The state is not exact.
    assert found.own["structure_factor_z"].value[corner] < 0.8 * along_z
    assert "breaks spin rotations" in repr(found)


@thorough
def test_values_of_an_earlier_release_stay_apart_from_the_means(tmp_path):
    sweep, config = SweepFolder(tmp_path), {"sweep": {"seed": [0, 1]}}
    sweep.save(config, points := read_sweep(config).grid())
    again, left = (
        shutil.copytree(ROOT / "tests/releases/842655e/runs/rbm", sweep.run(x)) for x in points
    )
    before = json.loads((left / "observables.json").read_text())["observables"]
    assert sweep.rows()[1]["staggered_mz2"] == before["staggered_mz2"]["value"]
    printed = cli("measure", again, "--only", "magnetization", "--no-exact").stdout
    assert "kept as the state's own, with no mean over symmetries: szsz" in printed

    now, (new_row, old_row) = json.loads((again / "observables.json").read_text()), sweep.rows()
    entries = now["observables"]
    assert new_row["staggered_mz2"] == entries["staggered_mz2"]["value"]
    assert new_row["staggered_mz2_own"] == entries["staggered_mz2"]["own"]["value"]
    assert old_row["staggered_mz2"] is None
    assert old_row["staggered_mz2_own"] == before["staggered_mz2"]["value"]
    has_mean = {name: bool(mean) for name, mean, *_ in observable_rows(entries)}
    assert has_mean["staggered_mz2"]
    assert not has_mean["total_spin_squared"]
    assert "szsz" in symmetry_sentences(entries)[-1]
