"""Spectra by both methods, against dense matrices."""

import functools

import numpy as np
import pytest
from dense_spectra import Dense, smoothed, strongest
from oracles import further, slow

import vmc
from samplers.support.hardware import H100, shaped_for
from vmc import Sx, Sy, Sz, b, c, lattices, models, n
from vmc.spectra import driver, growth, sampled
from vmc.spectra.assembly import Point
from vmc.spectra.poles import Lines

chain = lattices.chain
up, down = (functools.partial(c, spin=spin) for spin in ("up", "down"))
HAMILTONIANS = {
    "ring": lambda: models.heisenberg(chain(8), total_sz=0),
    "frustrated": lambda: models.j1j2(chain(8), J2=0.4, total_sz=0),
    "magnetised": lambda: models.xxz(chain(8), delta=0.5, total_sz=1),
    "open": lambda: models.heisenberg(chain(6, periodic=False), total_sz=0),
    "ising": lambda: models.ising(chain(7), h=1.2),
    "spin 1": lambda: models.heisenberg(chain(4), spin=1, total_sz=0),
    "honeycomb": lambda: models.heisenberg(lattices.honeycomb([2, 2]), total_sz=0),
    "blockade": lambda: models.rydberg(chain(8), delta=0.5, radius=1.2, blockade=1.1),
    "hubbard": lambda: models.hubbard(chain(4).twisted("pi"), U=3, electrons=[2, 2]),
    "twisted": lambda: models.t_v(chain(7).twisted(0.7), V=1.5, particles=3),
    "t-J": lambda: models.t_j(chain(4), J=0.6, electrons=[1, 1]),
    "bosons": lambda: models.bose_hubbard(chain(4), U=4, particles=4, max_occupation=2),
}
OPERATORS = {"Sz": [Sz], "S": [Sx, Sy, Sz], "transverse": [Sx, Sy], "n": [n], "Sx": [Sx]}


@functools.cache
def solved(name):
    dense = Dense(HAMILTONIANS[name]())
    return dense, dense.run()


def expected(dense, found, point):
    """The inelastic poles, and the elastic weight."""
    if found.operator != "A":
        omega, weight = dense.poles([dense.at(found, point, x) for x in OPERATORS[found.operator]])
        is_elastic = abs(omega) < 1e-8
        return omega[~is_elastic], weight[~is_elastic], weight[is_elastic].sum()
    space = dense.hamiltonian.space
    kinds = [up, down] if space.modes_per_site == 2 else [c if space.is_fermionic else b]
    removing = [dense.at(found, point, x) / len(kinds) ** 0.5 for x in kinds]
    parts = dense.poles(removing, -1), dense.poles([x.conj().T for x in removing])
    return *np.hstack(parts), 0


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("frustrated", "S"),
        ("twisted", "A"),
        ("open", "Sz"),
        further("hubbard", "A"),
        further("magnetised", "transverse"),
        slow("hubbard", "n"),
        slow("hubbard", "S"),
        slow("ising", "Sx"),
        slow("spin 1", "Sz"),
        slow("honeycomb", "Sz"),
        slow("blockade", "Sx"),
        slow("t-J", "A"),
        slow("bosons", "A"),
    ],
)
def test_a_small_cluster_gets_its_exact_spectrum(name, operator):
    dense, run = solved(name)
    found = vmc.spectrum(run, operator, progress=False)
    assert found.method == "lanczos" and found.is_settled and not found.warnings
    assert len(found.poles) >= run.n_sites
    grid = np.linspace(-12, 12, 241)
    for point, poles in enumerate(found.poles):
        omega, weight, elastic = expected(dense, found, point)
        ours = smoothed(poles.omega, poles.weight, grid)
        assert ours == pytest.approx(smoothed(omega, weight, grid), abs=2e-3 * weight.sum() + 1e-9)
        assert found.elastic.value[point] == pytest.approx(elastic, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("ring", "Sz"),
        further("twisted", "A"),
        further("frustrated", "Sz"),
        slow("magnetised", "S"),
        slow("open", "Sz"),
        slow("ising", "Sz"),
        slow("ising", "Sx"),
        slow("spin 1", "Sz"),
        slow("honeycomb", "Sz"),
        slow("blockade", "Sx"),
        slow("hubbard", "A"),
        slow("hubbard", "n"),
        slow("t-J", "A"),
        slow("bosons", "n"),
        slow("bosons", "A"),
    ],
)
def test_excitations_on_a_state_give_its_poles_and_no_false_ones(name, operator):
    dense, run = solved(name)
    found = vmc.spectrum(run, operator, exact=False, effort="quick", progress=False)
    assert found.method == "sampled" and max(found.sum_rules.values()) < 0.15
    for point, poles in enumerate(found.poles):
        omega, weight, elastic = expected(dense, found, point)
        for ours, value in ((found.weight, weight.sum()), (found.elastic, elastic)):
            assert abs(ours.value[point] - value) <= 5 * ours.error[point] + 1e-4
        if weight.sum() < 1e-3:
            continue
        frequency, held = strongest(omega, weight)
        if held > 0.55 * weight.sum():
            best = poles.weight.argmax()
            allowed = 5 * poles.omega_error[best] + 0.01 * abs(frequency)
            assert abs(poles.omega[best] - frequency) < min(allowed, 0.03 * np.ptp([0, *omega]))
        if operator != "A":
            lowest = omega[weight > 1e-10].min()
            assert (poles.omega > lowest - 5 * poles.omega_error - 0.01 * abs(lowest)).all()
            assert lowest < 0 or (poles.omega > 0).all()


@pytest.mark.parametrize("exact", [True, further(False)])
def test_a_repeated_operator_changes_nothing(exact):
    """n = Sᶻ + ½ is a second name for each Sᶻ, which leaves the overlaps singular."""
    run, sites = solved("ring")[1], range(8)
    repeated = sum((0.5 * Sz(i) + 0.25 * n(i) + 0.125 * vmc.Z(i) for i in sites), vmc.Operator())
    keys = {"exact": exact, "effort": "quick", "progress": False}
    once, thrice = (vmc.spectrum(run, operator, **keys) for operator in ("Sz", repeated))
    for ours, theirs in ((once.gap, thrice.gap), (once.weight, thrice.weight)):
        allowed = 5 * np.hypot(ours.error, theirs.error) + 1e-6
        assert not (abs(ours.value - theirs.value) > allowed).any()
        assert (np.isnan(ours.value) == np.isnan(theirs.value)).all()


@pytest.mark.slow
def test_the_programs_for_a_gpu_give_the_same_poles():
    run, keys = solved("twisted")[1], {"exact": False, "effort": "quick", "progress": False}
    usual = vmc.spectrum(run, "A", **keys)
    with shaped_for(H100):
        other = vmc.spectrum(run, "A", **keys)
    allowed = 5 * np.hypot(usual.gap.error, other.gap.error) + 1e-3
    assert (abs(usual.gap.value - other.gap.value) < allowed).all()


def test_poles_and_elastic_weight_add_up_to_the_structure_factor():
    """The magnetisation is a Bragg peak at q = 0, and no mode."""
    run = solved("magnetised")[1]
    found, measured = vmc.spectrum(run, progress=False), vmc.measure(run, ["correlations"])
    assert found.wave_vectors == pytest.approx(np.array(measured.about["wave_vectors"]))
    whole = found.weight.value + found.elastic.value
    assert whole == pytest.approx(measured["structure_factor_z"].exact, abs=1e-8)
    (origin,) = np.flatnonzero(found.wave_vectors[:, 0] == 0)
    assert found.elastic.value[origin] == pytest.approx(1 / 8) and np.isnan(found.gap.value[origin])
    step = found.frequencies[1] - found.frequencies[0]
    assert found.broadened.value.sum(axis=1) * step == pytest.approx(found.weight.value, rel=0.02)


def test_a_term_has_its_momentum_at_the_middle_of_its_bonds():
    dense, run = solved("frustrated")
    found = vmc.spectrum(run, {"operators": "S.S", "shell": 1}, progress=False)

    def bond(i):
        return sum((spin(i) @ spin((i + 1) % 8) for spin in (Sy, Sz)), Sx(i) @ Sx((i + 1) % 8))

    grid = np.linspace(0.7, 8, 100)
    for point, poles in enumerate(found.poles):
        omega, weight = dense.poles([dense.at(found, point, bond)])
        theirs = smoothed(omega, weight * (omega > 1e-8), grid)
        assert smoothed(poles.omega, poles.weight, grid) == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("exact", [True, slow(False)])
def test_the_fidelity_susceptibility_is_the_curvature_of_the_overlap(exact):
    ends = [Dense(models.ising(chain(7), h=1.2 + step)).lowest[:, 0] for step in (-1e-3, 1e-3)]
    curvature = -2 * np.log(abs(np.vdot(*ends))) / 2e-3**2 / 7
    found = vmc.measure(solved("ising")[1], [], susceptibilities=["h"], exact=exact, samples=256)
    value, error, _ = found["fidelity_susceptibility_h"]
    assert abs(value - curvature) < 4 * error + 1e-5 and error < 0.05 * curvature


@pytest.mark.slow
def test_a_basis_that_may_not_grow_says_that_it_has_not_settled(monkeypatch):
    monkeypatch.setattr(growth, "FIRST_SIZE", 4)
    monkeypatch.setattr(growth, "SECONDS", 1e-3)
    found = vmc.spectrum(solved("frustrated")[1], exact=False, progress=False)
    assert not found.is_settled and "have not settled" in found.warnings[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"operator": "A"}, "sites hold spins"),
        ({"operator": "Q"}, "Q.*S, transverse, A, "),
        ({"operator": Sz(8)}, "sites are 0 to 7"),
        ({"operator": np.nan * Sz(0)}, "finite"),
        ({"operator": vmc.Operator()}, "acts on no site"),
        ({"by": "energy"}, "momentum"),
        ({"broadening": 0}, "broadening"),
        ({"broadening": 1e-9}, "Use at least"),
    ],
)
def test_bad_input_is_refused(keys, message):
    with pytest.raises(vmc.InputError, match=message):
        vmc.spectrum(solved("ring")[1], progress=False, **keys)


def test_the_error_of_a_sum_rule_has_the_noise_of_both_sets_of_samples():
    rng, blocks, ratio = np.random.default_rng(0), 16, 9

    def point():
        means = rng.normal(1, 0.01, blocks)
        weight = np.array([means.mean(), *((means.sum() - means) / (blocks - 1))])[:, None]
        moments = rng.normal(1, 0.01 * (ratio / blocks) ** 0.5, 2)
        moments = moments + sampled._scatter(weight, sampled.Counts(1, ratio))
        return Point(Lines(np.ones_like(weight), weight), None, None, None, 0.0, moments)

    for _, (miss, error, _) in driver._sum_rules([point() for _ in range(400)], False):
        assert np.sqrt(np.mean((miss / error) ** 2)) == pytest.approx(1, abs=0.15)
