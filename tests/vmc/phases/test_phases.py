"""Crossings, collapses and staircases, on sweeps whose numbers are known in closed form."""

import dataclasses
import itertools
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from commands import cli
from oracles import thorough

import vmc
from vmc.phases.locating import crossings, peaks
from vmc.phases.ratios import ORDER, RATIO, StructureFactor
from vmc.phases.scan import Curve
from vmc.sweeps.results import SweepResults

FIELDS, SIZES = np.linspace(0.9, 1.1, 9).round(6).tolist(), [8, 12, 16, 24, 32]


def swept(function, **axes):
    """As a sweep of a Python function would leave it."""
    rows = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        row = {
            "energy": None,
            "error": None,
            "n_sites": point.get("L"),
            "steps": 0,
            "v_score": None,
        }
        row |= {"variance": None, "exact_energy": None, "status": "finished", "folder": "none"}
        returned = {name: float(value) for name, value in function(**point).items()}
        rows.append(point | row | {"verdict": None, "excess": None} | returned)
    return SweepResults(Path("none"), list(axes), rows)


def critical(rng, noise=0.002, drift=0.0, nu=0.8, power=0.5):
    def numbers(h, L, **_):
        u = (h - 1.013) * L ** (1 / nu) / 8
        binder = 0.4 - 0.25 * np.tanh(u) + drift / L + noise * rng.normal()
        order = L**-power * np.exp(-0.5 * u)
        found = {"binder": binder, "binder_error": noise, "mz2_error": noise * order}
        return found | {"mz2": order * (1 + noise * rng.normal())}

    return numbers


def test_a_scaling_form_gives_back_its_critical_point_and_exponents_within_the_errors():
    misses = []
    for seed in range(20):
        found = vmc.phase_diagram(swept(critical(np.random.default_rng(seed)), h=FIELDS, L=SIZES))
        (transition,), (collapse,) = found.transitions, found.collapses
        assert transition.error < 0.01 and collapse.nu[1] < 0.1 and not collapse.warnings
        pairs = (transition.coupling, transition.error), collapse.nu, collapse.two_beta_over_nu
        misses.append(
            [(x - true) / e for (x, e), true in zip(pairs, (1.013, 0.8, 0.5), strict=True)]
        )
    spreads = np.sqrt(np.mean(np.square(misses), axis=0))
    assert (spreads < 1.5).all() and (spreads > 0.3).all()


def test_a_drift_with_size_is_taken_out():
    numbers = critical(np.random.default_rng(0), noise=0, drift=0.1, nu=1)
    (found,) = vmc.phase_diagram(swept(numbers, h=FIELDS, L=[8, 16, 32, 64]), power=2).transitions
    assert abs(found.sightings[0].coupling - 1.013) > 0.02
    assert abs(found.coupling - 1.013) < min(found.error, 1e-3)


def test_curves_that_differ_only_by_noise_seldom_cross():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 7)
    pairs = ([Curve(1, x, rng.normal(size=7), np.ones(7)) for _ in "ab"] for _ in range(300))
    assert sum(bool(crossings(*pair)) for pair in pairs) < 15
    assert not [*peaks(Curve(1, x, x, 0 * x))] and not crossings(Curve(1, x, x + 1, 0 * x))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 9, 30])
def test_the_error_covers_the_bend_between_exact_points(count):
    x = np.linspace(0, 1, count)
    ((coupling, error),) = crossings(Curve(1, x, np.exp(x) - 1.5, 0 * x))
    assert abs(coupling - np.log(1.5)) <= error < 0.6 / (count - 1)


def test_two_transitions_and_a_second_coupling_are_told_apart():
    def numbers(h, L, g):
        return {"ratio": L * (h - 0.94 - g) * (h - 1.05), "ratio_error": 1e-4}

    results = swept(numbers, h=FIELDS, L=[8, 16, 32], g=[0, 0.02])
    found = vmc.phase_diagram(results, "ratio").transitions
    assert [x.point["g"] for x in found] == [0, 0, 0.02, 0.02]
    assert [x.coupling for x in found] == pytest.approx([0.94, 1.05, 0.96, 1.05], abs=1e-6)
    assert vmc.phase_diagram(results).is_empty
    for keys, message in [({"of": "ratoi"}, "Did you mean"), ({"along": "L"}, "h, g")]:
        with pytest.raises(vmc.InputError, match=message):
            vmc.phase_diagram(results, **keys)
    with pytest.raises(vmc.InputError, match="no curve of levels"):
        vmc.phase_diagram(results, "levels")


def ising_levels(h, L, spin_inversion):
    """The lowest energy of the ring in each parity, from its free fermions."""
    k = np.pi * (2 * np.arange(L) + (spin_inversion > 0)) / L
    energies = np.where(k == 0, h - 1, np.sqrt(1 + h**2 - 2 * h * np.cos(k)))
    return {"energy": -energies.sum() + 2 * (h - 1) * (spin_inversion < 0), "error": 0}


def test_the_ising_ring_is_critical_by_its_gap_and_by_its_fidelity():
    results = swept(ising_levels, h=FIELDS, L=SIZES, spin_inversion=[1, -1])
    assert vmc.phase_diagram(results, "levels").is_empty
    found = vmc.phase_diagram(results, power=3)
    assert found.transitions[0].coupling == pytest.approx(1, abs=3e-4)
    nu, error = found.collapses[0].nu
    assert abs(nu - 1) < min(0.1, 2 * error)

    def susceptibility(h, L):
        k = np.pi * (2 * np.arange(L // 2) + 1) / L
        value = ((np.sin(k) / (1 + h**2 - 2 * h * np.cos(k))) ** 2).sum() / 4 / L
        return {"fidelity_susceptibility_h": value}

    fields = np.linspace(0.8, 1.1, 16).tolist()
    (peak,) = vmc.phase_diagram(swept(susceptibility, h=fields, L=SIZES)).transitions
    assert peak.kind == "peak" and abs(peak.coupling - 1) < min(2 * peak.error, 0.003)


def test_levels_are_followed_though_their_quantum_numbers_change_with_size():
    def numbers(h, L, spin_inversion):
        return {"energy": spin_inversion * (-1) ** (L // 2) * (h - 1 - 2 / L**2), "error": 1e-6}

    results = swept(numbers, h=FIELDS, L=[6, 8, 10], spin_inversion=[1, -1])
    (found,) = vmc.phase_diagram(results).transitions
    assert len(found.sightings) == 3 and found.coupling == pytest.approx(1, abs=1e-5)


def test_the_steps_of_free_fermions_are_their_levels_and_a_jump_skips_a_sector():
    levels = np.sort(np.random.default_rng(0).normal(size=8))

    def numbers(particles, L):
        return {"energy": levels[:particles].sum() + 5 * (particles == 3), "error": 1e-3}

    (found,) = vmc.phase_diagram(swept(numbers, particles=range(9), L=[8])).staircases
    fields = [*levels[:2], levels[2:4].mean(), *levels[4:]]
    assert [step.field for step in found.steps] == pytest.approx(fields)
    assert found.skipped == [3] and found.name == "n(μ)" and not found.warnings


def test_a_correlation_ratio_takes_the_neighbours_across_the_edge_of_the_zone():
    q = 2 * np.pi * np.arange(-3, 5)[:, None] / 8
    values = np.array([3, 1, 1, 0, 1, 1, 5, 16.0])
    factor = StructureFactor(q, np.array([[2 * np.pi]]), values, 0 * values)
    assert factor.at(factor.peak, 8) == {RATIO: (0.75, 0), ORDER: (2, 0)}
    assert factor.at(np.array([2 * np.pi / 3]), 8) == {}


def test_runs_that_are_missing_or_poor_are_named():
    results = swept(critical(np.random.default_rng(0)), h=FIELDS, L=SIZES)
    rows = [results.rows[0] | {"status": "failed"}, results.rows[1] | {"verdict": "approximate"}]
    found = vmc.phase_diagram(dataclasses.replace(results, rows=rows + results.rows[2:]))
    assert ["not finished" in found.warnings[0], "not converged" in found.warnings[1]] == [True] * 2


SWEEP = """
gfmc = false
lattice.kind = "chain"
hamiltonian.model = "ising"
sampler.kind = "exact"
optimizer.steps = 10
[sweep]
workers = 1
"lattice.extent" = [4, 8]
"hamiltonian.h" = [0.8, 1.0, 1.2]
[sweep.measure]
groups = ["magnetization", "correlations"]
"""


@thorough
def test_one_command_measures_a_sweep_and_draws_its_transition(command):
    for wrong in ('groups = ["magnetisation_"]', 'susceptibilities = ["J9"]', "sample = 3"):
        refused = command("sweep", SWEEP.rpartition("groups")[0] + wrong, "--out", "s")
        assert refused.exit_code == 2 and "[sweep.measure]" in refused.output
        assert not Path("s").exists()
    done = command("sweep", SWEEP, "--out", "s")
    assert done.exit_code == 0 and " binder " in done.output, done.output
    found = {
        x["name"]: x for x in json.loads(Path("s/phase_diagram.json").read_text())["transitions"]
    }
    # Where the curves of these two rings cross, by diagonalisation.
    exact = {"binder": 0.8915, "correlation ratio of Sz at q/π = (0)": 1.0088}
    assert {name: x["coupling"] for name, x in found.items()} == pytest.approx(exact, abs=0.03)
    assert "6 runs, 0 to do" in command("sweep", SWEEP, "--out", "s").output
    more = command("sweep", SWEEP + 'derivatives = ["h"]', "--out", "s")
    assert "6 to do" in more.output and "dE/dh" in more.output
    assert tomllib.loads(Path("s/sweep.toml").read_text())["sweep"]["measure"]["derivatives"]
    table = cli("measure", "s", "--only", "none", "--operator", "zz=Z(0) @ Z(1)").output
    assert "hamiltonian.h" in table.splitlines()[-8] and "zz" in table.splitlines()[-8]
    assert cli("report", "s").exit_code == 0
    assert "crossing of binder" in Path("s/report.html").read_text("utf-8")
    assert Path("s/figures/transition_binder.png").exists()


def test_a_crossing_lies_between_the_points_that_bracket_it():
    rng, couplings = np.random.default_rng(0), np.array([0.4, 0.8, 1.2, 1.6])
    for _ in range(200):
        values = rng.uniform(0.001, 1, 4) ** 3 * [1, -1, -1, -1]
        (place,) = crossings(Curve(4, couplings, values, 0 * values))
        assert 0.4 <= place.coupling <= 0.8


def test_two_peaks_are_two_transitions():
    def numbers(h, L):
        height = 1 + 0.02 * h * (-1) ** (L // 32)
        return {"fidelity_susceptibility_h": height / (0.02 + (abs(h) - 1 - 5 / L**2) ** 2)}

    fields = [0, *(sign * x for sign in (-1, 1) for x in np.linspace(0.8, 1.2, 9).tolist())]
    found = vmc.phase_diagram(swept(numbers, h=fields, L=[16, 32, 64])).transitions
    assert [each.coupling for each in found] == pytest.approx([-1, 1], abs=0.005)


def test_levels_keep_their_names_from_size_to_size():
    def numbers(g, L, momentum):
        return {"energy": [0, 1 - g + 40 / L**2, 0.3][momentum]}

    sweep = swept(numbers, g=[0.8, 1.2, 1.6, 2.0, 2.4], L=[6, 8, 12], momentum=[0, 1, 2])
    found = vmc.phase_diagram(sweep, "levels").transitions
    assert sorted(each.coupling for each in found) == pytest.approx([0.7, 1], abs=1e-6)


def test_exact_curves_that_scale_do_collapse():
    (collapse,) = vmc.phase_diagram(
        swept(critical(np.random.default_rng(0), noise=0), h=FIELDS, L=SIZES)
    ).collapses
    assert collapse.nu[0] == pytest.approx(0.8, abs=0.01) and not collapse.warnings


def test_disorder_smears_the_steps():
    def numbers(L, total_sz, disorder_seed):
        first = [0.2, 1.8][disorder_seed]
        return {"energy": [0, first, first + 2][total_sz]}

    sweep = swept(numbers, L=[4], total_sz=[0, 1, 2], disorder_seed=[0, 1])
    (staircase,) = vmc.phase_diagram(sweep).staircases
    steps = [(step.field, step.after) for step in staircase.steps]
    assert np.allclose(steps, [(0.2, 0.5), (1.8, 1), (2, 1.5), (2, 2)])
