"""With no sign problem, against diagonalisation."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from oracles import slow, thorough
from projections import SIGN_FREE, deviations, exact_values, untrained

import vmc
from vmc import Sx, Sz, lattices, models


@functools.cache
def case(name):
    build, state, options = SIGN_FREE[name]
    hamiltonian = build()
    project = functools.partial(
        vmc.gfmc, untrained(hamiltonian, **state), progress=False, **options
    )
    return project, exact_values(hamiltonian)


@pytest.mark.parametrize(
    ("name", "guide"),
    [
        ("a guide with a zero", "auto"),
        slow("a guide with a zero", "state"),
        slow("a collapsed guide", "auto"),
        slow("two parities", "auto"),
    ],
)
def test_pure_estimates_from_a_poor_guide_are_those_of_the_ground_state(name, guide):
    project, exact = case(name)
    found = project(2e-3, guide=guide)
    assert (found.kind, found.warnings) == ("exact", [])
    assert found.guide == ("mended" if guide == "state" else "jastrow")
    off = deviations(found, exact)
    assert len(off) >= 5 and max(map(abs, off.values())) < 4, off
    assert found.observables["staggered_mz2"].error < 0.05 * exact["staggered_mz2"]


@thorough
@pytest.mark.parametrize(("precision", "errors"), [(1e-3, 1), slow(3e-4, 4)])
def test_32_and_1024_walkers_agree_once_their_bias_is_removed(precision, errors, monkeypatch):
    monkeypatch.setattr("vmc.projection.control.MOST_MENDINGS", 0)  # The guide stays poor.
    monkeypatch.setattr("vmc.projection.control.MOST_TILT_FACTOR", 1)
    ring = models.ising(lattices.chain(8), h=1.5)
    state, exact = untrained(ring), exact_values(ring)
    few, many = (vmc.gfmc(state, precision, walkers=n, progress=False) for n in (32, 1024))
    for found in (few, many):
        assert found.energy == pytest.approx(exact["energy"], abs=3.5 * found.error)
    assert few.population_bias > errors * few.error
    assert 1 < few.ancestors < 32 < many.ancestors < 1024


@thorough
def test_own_observables_reach_the_precision_that_is_asked_by_name():
    project, exact = case("a guide with a zero")
    found = project(
        {"energy": 5e-3, "bond": 0.01},
        operators={"bond": Sz(0) @ Sz(1)},
        functions={"far": lambda config: config[0] * config[4] / 4},
    ).observables
    for name, distance in (("bond", 1), ("far", 4)):
        value, error, _ = found[name]
        assert value == pytest.approx(exact["szsz"][0, distance], abs=4 * error)
    assert found["bond"].error <= 0.01 * abs(found["bond"].value)
    np.testing.assert_allclose(found["ss"].value, 3 * found["szsz"].value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": 0}, "precision"),
        ({"precision": {"staggered_mz": 0.1}}, "staggered_mz2"),
        ({"walkers": 2}, "walkers.*from 16"),
        ({"guide": "jastro"}, "jastrow"),
        ({"operators": {"xx": Sx(0) @ Sx(1)}}, "xx is not a real function of the configuration"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(vmc.InputError, match=message):
        case("a guide with a zero")[0](**options)


@thorough
def test_an_excited_state_is_refused():
    ring = models.heisenberg(lattices.chain(8))
    model = {"model": lambda params, configs: params * configs[:, 0], "params": jnp.ones(())}
    state = untrained(ring, **model, symmetry=vmc.Symmetry(momentum=[4]))
    with pytest.raises(vmc.InputError, match="excited state"):
        vmc.gfmc(state)
    with pytest.raises(vmc.InputError, match="Leave gfmc out"):
        vmc.ground_state(ring, excited=vmc.Excited(above=[state]), gfmc=True)
