"""Error bars of trained states, in which configurations that are almost never drawn matter.

The true values are sums over all configurations, which test_observables.py holds to dense algebra.
"""

import numpy as np
import pytest

import vmc
from vmc import Sm, Sp, Sy, Sz, Z
from vmc.lattices import chain, triangular
from vmc.models import heisenberg, ising, j1j2

STATES = {
    "ordered": (ising(chain(12), h=0.4) - 0.02 * sum(map(Z, range(12))), {}),
    "critical": (ising(chain(12), h=1), {}),
    "frustrated": (heisenberg(triangular([3, 4])), {"symmetry": vmc.Symmetry()}),
    "projected": (j1j2(chain(12), J2=0.4), {"model": {"alpha": 0.25}}),
    "converged": (heisenberg(chain(10), total_sz=1), {}),
}
NEARLY_EXACT = ("projected", "converged")
OWN = {"hop": Sp(0) @ Sm(5), "string": Sy(1) @ Sz(3) @ Sy(6)}


def trained_and_true(name, **asked):
    """A run, the options that measure it, and the true values of its state."""
    hamiltonian, options = STATES[name]
    result, other = (
        vmc.ground_state(hamiltonian, steps=steps, progress=False, **options) for steps in (400, 25)
    )
    summed = {"sampler": vmc.ExactSum(), "steps": 0, "progress": False}
    exact, exact_other = (
        vmc.ground_state(hamiltonian, run.model, params=run.params, **summed)
        for run in (result, other)
    )
    asked |= {"operators": OWN, "region": [0, 1, 2], "exact": False}
    true = vmc.measure(exact, fidelity_with=exact_other, **asked)
    return result, asked | {"fidelity_with": other}, true


def deviations(found, true):
    """In standard errors, of the entries that sampling can change."""
    scores = {}
    for name, (value, error, _) in found.items():
        misses, errors = np.ravel(abs(value - true[name].value)), np.ravel(error)
        noisy = np.maximum(errors, misses) > 1e-11
        scores[name] = np.where(noisy, misses / np.maximum(errors, 1e-300), np.nan)
    return scores


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_the_intervals_of_200_repeats_cover_as_they_should(name):
    result, asked, true = trained_and_true(name, lanczos=True)
    repeats = [deviations(vmc.measure(result, seed=seed, **asked), true) for seed in range(200)]
    pooled, worst = {}, {}
    for key in true:
        scores = np.array([each[key] for each in repeats])
        if (scores := scores[:, np.isfinite(scores).all(axis=0)]).size:
            covered = scores < 1.96
            pooled[key], worst[key] = covered.mean(), covered.mean(axis=0).min()
            print(f"{name} {key}: {pooled[key]:.3f}, and {worst[key]:.3f} for its worst entry")
    assert min(pooled.values()) >= 0.90
    if name in NEARLY_EXACT:
        del pooled["lanczos_variance"]  # There its error is only a bound.
    assert max(pooled.values()) <= 0.99
    assert min(worst.values()) >= 0.87  # Over 4 binomial deviations below 95%.


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), [("ordered", "sysy"), ("converged", "variance")])
def test_rare_configurations_are_neither_missed_nor_left_out_of_the_error(name, key):
    result, asked, true = trained_and_true(name, groups=["correlations"])
    scores = [deviations(vmc.measure(result, seed=seed, **asked), true)[key] for seed in range(10)]
    assert np.nanmax(scores) < 5 and 0.4 < np.nanmedian(scores) < 1.1  # A normal one is 0.67.
