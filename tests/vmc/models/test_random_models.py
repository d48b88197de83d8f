"""`vmc exact` with its defaults, on Hamiltonians that nobody chose."""

import json

import pytest
import tomli_w
from oracles import thorough
from random_models import random_model

QUICK, THOROUGH, SLOW = range(20), range(20, 80), range(80, 400)


@pytest.mark.parametrize(
    "seeds",
    [QUICK, pytest.param(THOROUGH, marks=thorough), pytest.param(SLOW, marks=pytest.mark.slow)],
    ids=["quick", "thorough", "slow"],
)
def test_exact_gives_the_lowest_eigenvalue_and_refuses_only_what_is_ambiguous(seeds, command):
    refused = 0
    for seed in seeds:
        config, energy = random_model(seed)
        run = command("exact", tomli_w.dumps(config), "--json")
        about = f"seed {seed}: {config}\n{run.stderr}"
        if energy is None:
            assert run.exit_code == 2, about
            assert "double_bonds = true" in run.stderr, about
            assert "double_bonds = false" in run.stderr, about
            refused += 1
        else:
            assert run.exit_code == 0, about
            assert json.loads(run.stdout)["energy"] == pytest.approx(energy, abs=1e-8), about
    assert 0 < refused < len(seeds) / 4
