"""Every observable against dense linear algebra on the same amplitudes."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from commands import SMALL, cli
from oracles import ROOT, basis, embed, kron_matrix, randomised, slow, thorough

import ansatz
import vmc
from vmc import Sm, Sp, Sx, Sy, Symmetry, Sz, lattices
from vmc.lattices.zone import wave_vectors
from vmc.models import heisenberg, ising, j1j2
from vmc.observables import measuring
from vmc.observables.probes import BUILT_IN_NAMES
from vmc.symmetry import orbits

OWN = {"hop": Sp(0) @ Sm(2) + 0.3j * Sz(1), "chiral": Sx(0) @ Sy(1) @ Sz(3) + Sx(2) + 0.5}
REGION = [0, 2]
RING = j1j2(lattices.chain(6), J2=0.3)
CASES = {
    "plain": (RING, "none", None),
    "sign rule": (RING, "marshall", None),
    "projected": (RING, "none", Symmetry(momentum=1)),
    "both": (RING, "marshall", Symmetry(momentum=3, spin_inversion=-1)),
    "nodes": (RING, "none", Symmetry(point_group={"reflection": -1})),
    "any Sz": (ising(lattices.square([2, 3], False), h=1) + 0.3 * Sy(1), [0, 1, 2, 3, 4, 5], None),
    "spin 1": (heisenberg(lattices.chain(4), spin=1, total_sz=1), "marshall", None),
    "spin 1, any Sz": (heisenberg(lattices.chain(4), spin=1, total_sz="any"), "none", None),
}


@functools.cache
def state(name, exact_sum=False, seed=0):
    """A complex state that is far from any eigenstate."""
    hamiltonian, rule, symmetry = CASES[name]
    model = ansatz.RBM(1, "complex128", spin=hamiltonian.space.spin)
    configs = basis(hamiltonian.n_sites, hamiltonian.space.levels)
    with jax.enable_x64(True):
        params = randomised(jax.eval_shape(model.init, jax.random.key(0), configs), 0.2, seed)
    sampler = vmc.ExactSum() if exact_sum else vmc.Metropolis(final_samples=512)
    options = {"sign_rule": rule, "symmetry": symmetry, "steps": 0, "progress": False}
    return vmc.ground_state(hamiltonian, model, params=params, sampler=sampler, **options)


def vector(hamiltonian, result):
    """Over the whole space, with zeros outside the sector."""
    space = hamiltonian.space
    configs = basis(space.n_sites, space.levels)
    psi = np.exp(np.asarray(result.log_psi(configs), complex))
    if space.total_sz is not None:
        psi[configs.sum(axis=1) != 2 * space.total_sz] = 0
    return psi / np.linalg.norm(psi)


def dense(hamiltonian, psi, about):
    n, d, positions = hamiltonian.n_sites, hamiltonian.space.levels, hamiltonian.lattice.positions
    matrix = kron_matrix(hamiltonian.operator, n, d)
    spins = np.array([[embed("S" + axis, site, n, d) for site in range(n)] for axis in "xyz"])

    def mean(operator):
        return (psi.conj() @ operator @ psi).real

    want = {"energy": mean(matrix), "variance": mean(matrix @ matrix) - mean(matrix) ** 2}
    for axis, own in zip("xyz", spins, strict=True):
        want[f"s{axis}"] = np.array(list(map(mean, own)))
        want[f"m{axis}"] = want[f"s{axis}"].mean()
        want[f"s{axis}s{axis}"] = np.array([[mean(a @ b) for b in own] for a in own])
    want["ss"] = want["sxsx"] + want["sysy"] + want["szsz"]
    want["total_spin_squared"] = sum(mean(total @ total) for total in spins.sum(axis=1))
    for prefix, signs in {"": np.ones(n), "staggered_": (-1) ** positions.sum(axis=1)}.items():
        m = np.tensordot(signs, spins[2], 1) / n
        want[prefix + "mz_abs"], want[prefix + "mz2"] = mean(abs(m)), mean(m**2)
        if want[prefix + "mz2"] > 1e-20:
            want[prefix + "binder"] = 1 - mean(m**4) / (3 * mean(m**2) ** 2)
    waves = np.exp(1j * np.array(about["wave_vectors"]) @ positions.T)
    modes = np.linalg.norm(np.einsum("qi,aist,t->aqs", waves, spins, psi), axis=-1) ** 2 / n
    want["structure_factor"], want["structure_factor_z"] = modes.sum(axis=0), modes[2]
    dimers = [(spins[:, i] @ spins[:, j]).sum(axis=0) for i, j in about["bonds"]]
    want["bond_ss"] = np.array(list(map(mean, dimers)))
    want["dimer"] = np.array([mean(dimers[0] @ b) - mean(dimers[0]) * mean(b) for b in dimers])
    want |= {name: psi.conj() @ kron_matrix(own, n, d) @ psi for name, own in OWN.items()}
    halves = np.moveaxis(psi.reshape([d] * n), REGION, [0, 1]).reshape(d * d, -1)
    rho = halves @ halves.conj().T
    want["renyi2"] = -np.log(np.trace(rho @ rho).real)
    return want


def with_lanczos_and_fidelity(name, about):
    hamiltonian = CASES[name][0]
    psi, other = (vector(hamiltonian, state(name, seed=seed)) for seed in (0, 1))
    matrix = kron_matrix(hamiltonian.operator, hamiltonian.n_sites, hamiltonian.space.levels)
    krylov = np.linalg.qr(np.stack([psi, matrix @ psi], axis=1))[0]
    energies, vectors = np.linalg.eigh(krylov.conj().T @ matrix @ krylov)
    variance = np.linalg.norm(matrix @ krylov @ vectors[:, 0]) ** 2 - energies[0] ** 2
    extra = {"lanczos_energy": energies[0], "lanczos_variance": variance}
    return dense(hamiltonian, psi, about) | extra | {"fidelity": abs(np.vdot(psi, other)) ** 2}


def everything(name, exact_sum=False, **options):
    first, second = (state(name, exact_sum, seed) for seed in (0, 1))
    asked = {"operators": OWN, "region": REGION, "fidelity_with": second, "lanczos": True}
    found = vmc.measure(first, **asked, **options)
    # The state's own values, without a Binder ratio that only the mean has.
    own = {key: x for key, x in found.own.items() if not np.isnan(x.value).all()}
    return dataclasses.replace(found, _estimates=own)


@thorough
@pytest.mark.parametrize(
    "name",
    [
        "any Sz",
        *map(
            slow, ["plain", "spin 1", "nodes", "sign rule", "projected", "both", "spin 1, any Sz"]
        ),
    ],
)
def test_summed_over_all_states_every_observable_equals_dense_algebra(name, monkeypatch):
    monkeypatch.setattr(orbits, "pays", lambda *_: False)
    found, hamiltonian = everything(name, exact_sum=True), CASES[name][0]
    want = with_lanczos_and_fidelity(name, found.about)
    assert all(map(BUILT_IN_NAMES.fullmatch, found.keys() - OWN.keys()))
    assert found.keys() == want.keys() and not found.warnings
    for key, estimate in found.items():
        np.testing.assert_allclose(estimate.value, want[key], atol=1e-9, err_msg=key)
        assert np.max(estimate.error) < 1e-12
    assert found["lanczos_energy"].value < found["energy"].value - 0.1

    if CASES[name][2] is None:
        ground, space = vmc.diagonalize(hamiltonian), hamiltonian.space
        matches = (basis(space.n_sites, space.levels)[:, None] == ground.configs).all(axis=-1)
        for key, value in dense(hamiltonian, matches @ ground.amplitudes, found.about).items():
            np.testing.assert_allclose(found[key].exact, value, atol=1e-8, err_msg=key)


def scores(found, want):
    """Deviations in standard errors, without the entries that sampling cannot change."""
    noisy = {key: np.ravel(estimate.error) > 1e-9 for key, estimate in found.items()}
    misses = {key: np.ravel(estimate.value - want[key]) for key, estimate in found.items()}
    assert all(abs(misses[key][~noisy[key]]).max(initial=0) < 1e-8 for key in found)
    return {key: misses[key][noisy[key]] / np.ravel(found[key].error)[noisy[key]] for key in found}


@thorough
@pytest.mark.parametrize("name", ["both", *(slow(name) for name in CASES if name != "both")])
def test_sampled_observables_match_within_their_errors(name):
    found = everything(name, samples=2**15, exact=False)
    want = with_lanczos_and_fidelity(name, found.about)
    worst = {key: abs(z).max(initial=0) for key, z in scores(found, want).items()}
    assert max(worst.values()) < 4.5, worst  # Of some 200 numbers.
    assert found["ss"].error.max() < 0.03 and found["fidelity"].error < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["both", "any Sz"])
def test_the_intervals_of_200_repeats_cover_as_they_should(name):
    repeats = [everything(name, samples=4096, exact=False, seed=seed) for seed in range(200)]
    want = with_lanczos_and_fidelity(name, repeats[0].about)
    each = [scores(found, want) for found in repeats]
    for key in want:
        z = np.concatenate([own[key] for own in each])
        if z.size:
            coverage = np.mean(abs(z) < 1.96)
            print(f"{key} {coverage:.3f}")
            assert 0.90 <= coverage <= 0.99, key


@thorough
def test_sampling_goes_on_to_a_precision_or_says_that_it_could_not():
    options = {"groups": ["magnetization"], "samples": 512, "exact": False}
    found = vmc.measure(state("both"), precision={"Staggered_Binder": 0.004}, **options)
    assert 0.002 < found["staggered_binder"].error <= 0.004 and found.samples > 512
    short = vmc.measure(state("both"), precision={"energy": 1e-9}, max_samples=2048, **options)
    assert short.samples == 2048 and "error of energy is still" in short.warnings[-1]
    with pytest.raises(vmc.InputError, match=r"energy is out of reach.* hours"):
        vmc.measure(state("both"), precision={"energy": 1e-9}, **options)


def test_a_variance_that_few_samples_carry_is_measured_again(monkeypatch):
    monkeypatch.setattr(measuring, "RARE_SAMPLES", 1e-3)
    options = {"groups": [], "samples": 2048, "exact": False}
    short, found = (vmc.measure(state("both"), max_samples=x, **options) for x in (2048, None))
    exact = vmc.measure(state("both", exact_sum=True), **options)["variance"].value
    assert found["energy"] == short["energy"]
    assert found["variance"].error < 0.6 * short["variance"].error  # 1/√8 is 0.35.
    assert abs(found["variance"].value - exact) < 4 * found["variance"].error


@thorough
def test_dimers_at_the_same_distance_share_their_samples():
    found = vmc.measure(state("both"), ["dimers"], samples=512, exact=False)
    assert len({*found["dimer"].value.round(12)}) == 4  # The distances on a ring of 6.
    assert len({*found.own["dimer"].value.round(12)}) == 6


@thorough
def test_the_renyi_entropy_is_sampled_until_its_error_holds(monkeypatch):
    monkeypatch.setattr(measuring, "LARGEST_RENYI_ERROR", 0.02)
    options = {"region": REGION, "samples": 512, "exact": False}
    short = vmc.measure(state("both"), [], max_samples=512, **options)
    assert "error of renyi2 is still" in short.warnings[-1]
    found = vmc.measure(state("both"), [], **options)
    value, error, _ = found["renyi2"]
    about = {"wave_vectors": [[0]], "bonds": [(0, 1)]}
    assert error <= 0.02
    assert not found.warnings
    assert abs(value - dense(RING, vector(RING, state("both")), about)["renyi2"]) < 4 * error


@pytest.mark.parametrize(("sweep_size", "warns"), [(1, True), slow(17, False)])
def test_short_chains_are_doubted_only_if_they_have_not_settled(sweep_size, warns):
    sampler = vmc.Metropolis(samples=512, sweep_size=sweep_size, power=2, final_samples=512)
    params = {"params": {"weights": np.full(120, 0.012, np.float32)}}
    options = {"params": params, "sampler": sampler, "steps": 0, "progress": False}
    result = vmc.ground_state(ising(lattices.chain(16), h=1), ansatz.Jastrow(bias=False), **options)
    assert ("R-hat" in " ".join(vmc.measure(result, [], exact=False).warnings)) == warns


@pytest.mark.slow
def test_a_degenerate_level_is_compared_by_its_nearest_state():
    ring = heisenberg(lattices.chain(5))
    options = {"symmetry": Symmetry(), "sampler": vmc.ExactSum(), "steps": 300, "progress": False}
    estimate = vmc.measure(vmc.ground_state(ring, **options))["ss"]
    np.testing.assert_allclose(estimate.value, estimate.exact, atol=2e-3)


@pytest.mark.parametrize(
    ("lattice", "count", "corner"),
    [
        (lattices.square([4, 6]), 24, 2**0.5 * np.pi),
        (lattices.square([[3, 1], [-1, 3]]), 10, 2**0.5 * np.pi),
        (lattices.triangular(6), 36, 4 * np.pi / 3),
        (lattices.kagome(3), 36, 8 * np.pi / 3),
    ],
)
def test_wave_vectors_fit_the_torus_and_reach_the_corner_of_the_zone(lattice, count, corner):
    vectors, crystal = wave_vectors(lattice.crystal), lattice.crystal
    assert len(np.unique(vectors, axis=0)) == count
    assert np.linalg.norm(vectors, axis=1).max() == pytest.approx(corner)
    np.testing.assert_allclose(np.exp(1j * vectors @ (crystal.periods @ crystal.vectors).T), 1)


@thorough
def test_the_command_adds_to_what_it_measured_before(command, tmp_path):
    command("run", SMALL + "[optimizer]\nsteps = 60", "--out", "a")
    assert (
        cli("measure", "a", "--only", "none", "--region", "0-1", "--samples", 4096).exit_code == 0
    )
    run = cli(
        "measure",
        "a",
        "--only",
        "none",
        "--operator",
        "zz = -Z(0) @ z(1) / 2",
        "--precision",
        0.005,
    )
    content = json.loads((tmp_path / "a/observables.json").read_text())
    assert run.exit_code == 0 and "(exact 0.33333333)" in run.stdout and content["region"] == [0, 1]
    for name, exact in {"zz": 1 / 3, "renyi2": np.log(12 / 7)}.items():
        entry = content["observables"][name]
        assert entry["exact"] == pytest.approx(exact)
        assert abs(entry["value"] - exact) < 4 * entry["error"] + 0.01
    other = cli("measure", "a", "--fidelity-with", ROOT / "tests/stored_runs/format_1")
    assert other.exit_code == 2 and "different lattices" in other.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--region", "4-6"], "site 6, outside the lattice"),
        (["--region", "1,1"], "each once"),
        (["--region", "3-1"], "as in 0-3"),
        (["--only", "dimer"], "mean 'dimers'"),
        (["--operator", "a=Z(6)"], "sites are 0 to 5"),
        (["--operator", "a=Z(0) * Z(1)"], "write A @ B"),
        (["--operator", "a=__import__('os').getcwd()"], "is no number, name"),
        (["--operator", "binder=Z(0)"], "is taken"),
        (["--operator", "Z(0)"], "is not valid"),
        (["--precision", "0"], "above 0"),
        (["--samples", 2**30], "limit"),
        (["--fidelity-with", ROOT], "is not a run"),
    ],
)
def test_bad_options_are_refused(options, words):
    run = cli("measure", ROOT / "tests/stored_runs/format_1", *options)
    assert run.exit_code == 2 and words in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nodes", "both", "spin 1, any Sz"])
def test_means_from_chains_match_those_from_sums(name):
    """Those of the sums are held to dense algebra in test_means_over_symmetries.py."""
    found, summed = (
        vmc.measure(state(name, exact_sum), ["magnetization", "dimers"], exact=False)
        for exact_sum in (False, True)
    )
    want = {key: estimate.value for key, estimate in summed.items()}
    worst = {key: abs(z).max(initial=0) for key, z in scores(found, want).items()}
    assert max(worst.values()) < 4.5, worst
    assert found["staggered_binder"].error < 0.03
