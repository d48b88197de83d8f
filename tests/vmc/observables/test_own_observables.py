"""Terms, order parameters, chiralities and slopes, against dense algebra."""

import json

import jax
import numpy as np
import pytest
from commands import cli
from oracles import basis, kron_matrix, randomised, rayleigh, thorough

import ansatz
import vmc
from vmc import Sx, Sy, Sz, X, Z, lattices, models

pytestmark = pytest.mark.filterwarnings("ignore::vmc.ModelWarning")
SPINS = Sx, Sy, Sz


def triple_product(i, j, k):
    return sum(
        SPINS[a](i) @ (SPINS[a - 2](j) @ SPINS[a - 1](k) - SPINS[a - 1](j) @ SPINS[a - 2](k))
        for a in range(3)
    )


def random_rbm(sites, scale=0.3):
    model = ansatz.RBM(alpha=1, dtype="complex128")
    return model, randomised(model.init(jax.random.key(0), basis(sites)[:1]), scale)


@thorough
def test_each_is_the_mean_of_its_operator(x64):
    lattice = lattices.triangular([2, 3], periodic=False)
    hamiltonian = models.long_range_heisenberg(lattice, alpha=2, field=[0.3, 0, 0.1])
    (model, params), wave = random_rbm(6), np.array([2.0, 0.5])
    settings = {"sampler": vmc.ExactSum(), "steps": 0, "sign_rule": "none", "progress": False}
    found = vmc.measure(
        vmc.ground_state(hamiltonian, model, params=params, **settings),
        ["chirality"],
        terms={"bond": {"operators": "Sx Sz", "direction": 0, "coupling": "alpha"}},
        orders={"spiral": ("S", wave), "crystal": ("n", wave)},
        derivatives=["alpha", "field.1"],
        functions={"first": lambda s: s[0] * s[1]},
        exact=False,
    )

    def mean(operator):
        return rayleigh(kron_matrix(operator, 6), model.apply(params, basis(6)))

    def squared(spin):
        order = sum(np.exp(1j * wave @ r) / 6 * spin(i) for i, r in enumerate(lattice.positions))
        return mean(order.dagger() @ order)

    chiralities = [triple_product(*row) for row in found.about["triangles"]]
    pairs = zip(*lattice.pairs(), strict=True)
    expected = {
        "bond": np.mean([2 * mean(Sx(i) @ Sz(i + 3)) for i in range(3)]),
        "spiral": sum(map(squared, SPINS)),
        "crystal": squared(vmc.n),
        "first": mean(Z(0) @ Z(1)),
        "dE/dfield.1": -sum(mean(Sx(i)) for i in range(6)),
        "dE/dalpha": sum(
            -np.log(r) / r**2 * mean(s(i) @ s(j)) for (i, j), r in pairs for s in SPINS
        ),
        "chirality": list(map(mean, chiralities)),
        "chirality_correlation": [
            mean(chiralities[0] @ each) - mean(chiralities[0]) * mean(each) for each in chiralities
        ],
    }
    assert len(chiralities) == 4
    for name, value in expected.items():
        np.testing.assert_allclose(found.own[name].value, value, atol=1e-7, err_msg=name)


@thorough
def test_the_energy_has_a_slope_in_a_traced_coupling(x64):
    ring, (model, params), configs = lattices.chain(4), random_rbm(4), basis(4)
    log_psi = model.apply(params, configs)
    weights = np.exp(2 * log_psi.real)

    def slope(hamiltonian_at):
        def energy(h):
            return vmc.energy(hamiltonian_at(h), model, params, configs, weights)

        return jax.value_and_grad(energy)(0.7)

    plain, field = models.ising(ring, h=0.7), sum(map(X, range(4)))
    expected = [rayleigh(kron_matrix(each, 4), log_psi) for each in (plain.operator, -field)]
    np.testing.assert_allclose(slope(lambda h: models.ising(ring, h=h)), expected)
    np.testing.assert_allclose(slope(lambda h: plain - (h - 0.7) * field), expected)
    with pytest.raises(vmc.InputError, match="not linear"):
        slope(lambda alpha: models.long_range_ising(ring, h=1, alpha=alpha))


@thorough
def test_the_energy_takes_an_operator_on_a_few_sites_within_a_sector(x64):
    (model, params), operator = random_rbm(6), X(0) @ X(1) + X(2) + Z(1) @ Z(3)
    matrix, inside = kron_matrix(operator, 6), basis(6).sum(axis=1) == 0
    for kept, within in [(slice(None), None), (inside, models.heisenberg(lattices.chain(6)))]:
        configs = basis(6)[kept]
        log_psi = model.apply(params, configs)
        found = vmc.energy(
            operator, model, params, configs, np.exp(2 * log_psi.real), within=within
        )
        assert found == pytest.approx(rayleigh(matrix[kept][:, kept], log_psi))
    with pytest.warns(vmc.ModelWarning, match="within=hamiltonian"):
        vmc.local_energies(operator, model, params, configs)


@thorough
def test_the_command_measures_terms_orders_slopes_and_functions(command):
    config = 'lattice = {kind = "chain", extent = 4}\nhamiltonian = {model = "heisenberg", J = 2}\n'
    assert command("run", config + "optimizer.steps = 100", "--out", "run").exit_code == 0
    flags = ["--term", "b={operators='S.S', shell=1}", "--order", "neel=S at pi"]
    flags += ["--derivative", "j", "--function", "ends=x[0] * x[-1] + sum(x)", "--only", "none"]
    assert cli("measure", "run", *flags).exit_code == 0
    with open("run/observables.json") as file:
        entries = json.load(file)["observables"]
    for name, exact in {"b": -0.5, "neel": 0.5, "dE/dJ": -2, "ends": -2 / 3}.items():
        assert entries[name]["exact"] == pytest.approx(exact)
        assert abs(entries[name]["value"] - exact) < 4 * entries[name]["error"] + 0.01
    for flag, text, cause in [
        ("--term", "b=S.S", "An example"),
        ("--term", "b={operators='S.S'}", "Give either sites"),
        ("--order", "m=S at pi, pi", "has 2 components"),
        ("--order", "m=S", "no wave vector"),
        ("--function", "f=x[9]", "only 4 entries"),
        ("--function", "f=open(x)", "'open' is unknown"),
        ("--derivative", "spin", "'spin' is unknown"),
    ]:
        refused = cli("measure", "run", flag, text)
        assert refused.exit_code == 2 and cause in refused.stderr, text


def test_check_shows_the_model_and_draws_it_without_training(command, tmp_path):
    config = 'lattice = {kind = "square", extent = 6}\n'
    config += 'hamiltonian = {model = "shastry_sutherland", J = 0.8}'
    shown = command("check", config, "--draw", "lattice.png").stdout
    for line in [
        "kind 2: 36 along [0.0, 1.0]",
        "90 × Sz Sz, with couplings 0.8, 1",
        "9 translations",
        "total Sz = 0",
        "PairDeterminant",
        "minutes",
        "memory: about",
    ]:
        assert line in shown
    assert {path.name for path in tmp_path.iterdir()} == {"c.toml", "lattice.png"}
