"""The error bars of a projection hold, however poor its guide is."""

import numpy as np
import pytest
from projections import SIGN_FREE, deviations, exact_values, untrained

import vmc


@pytest.mark.slow
def test_95_percent_intervals_cover_the_exact_values():
    energies, pure = [], []
    for name, (build, state, options) in SIGN_FREE.items():
        hamiltonian = build()
        result, exact = untrained(hamiltonian, **state), exact_values(hamiltonian)
        for seed in range(5):
            found = vmc.gfmc(result, 1e-3, seed=seed, progress=False, **options)
            assert (found.kind, found.warnings) == ("exact", []), name
            off = deviations(found, exact)
            energies.append(off.pop("energy"))
            pure += off.values()
    for name, each in (("energies", energies), ("pure observables", pure)):
        covered = np.mean(np.abs(each) < 1.96)
        print(f"{covered:.1%} of {len(each)} {name}, at {np.mean(each):.2f} ± {np.std(each):.2f}")
        assert 0.9 <= covered <= 0.99, name
