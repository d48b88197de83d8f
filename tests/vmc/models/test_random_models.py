"""`vmc exact` and `vmc run` with their defaults, on Hamiltonians that nobody chose."""

import json

import pytest
import tomli_w
from commands import result_in
from oracles import further, slow
from random_models import random_model

QUICK, THOROUGH, SLOW = range(20), range(20, 40), range(40, 400)


@pytest.mark.parametrize(
    "seeds",
    [QUICK, further(THOROUGH), slow(SLOW)],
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


# The first 40 that are not refused.
TRAINED = sorted({*range(44)} - {2, 23, 31, 36})


@pytest.mark.slow
@pytest.mark.parametrize("seed", TRAINED)
def test_a_default_run_ends_at_the_lowest_eigenvalue(seed, command, tmp_path):
    config, energy = random_model(seed)
    assert command("run", tomli_w.dumps(config), "--out", "a").exit_code == 0
    assert result_in(tmp_path / "a")["energy"] == pytest.approx(energy, rel=1e-3)
