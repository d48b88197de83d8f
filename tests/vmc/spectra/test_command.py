"""`vmc spectrum`: its files, and its figures in a report."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import SMALL, cli
from oracles import thorough

from vmc import lattices
from vmc.lattices.zone import wave_vectors, zone_path


@thorough
def test_the_files_list_every_momentum_and_the_report_draws_them(command):
    assert command("run", SMALL, "--out", "r", "--set", "optimizer.steps=5").exit_code == 0
    assert "strongest pole" in cli("spectrum", "r").output
    poles = np.genfromtxt("r/poles.csv", delimiter=",", names=True)
    assert poles.dtype.names[:4] == ("qx", "omega", "omega_error", "weight")
    # The ring of 4 has one triplet at each q, at ω = 2 for ±π/2 and at ω = 1 for π.
    rows = np.array(sorted(poles[["qx", "omega", "weight"]].tolist()))
    known = [[-np.pi / 2, 2, 1 / 6], [0, 0, 0], [np.pi / 2, 2, 1 / 6], [np.pi, 1, 2 / 3]]
    assert rows == pytest.approx(np.array(known), abs=1e-8)

    own = "--term", "dimer={operators='S.S', shell=1}", "--operator", "../a=Sz(0)", "--by", "site"
    assert cli("spectrum", "r", *own).exit_code == 0
    stems = {path.stem for path in Path("r").glob("spectrum*.json")}
    assert stems == {"spectrum", "spectrum_dimer_by_site", "spectrum__a_by_site"}
    assert cli("report", "r").exit_code == 0
    assert stems <= {path.stem for path in Path("r/figures").glob("*.png")}

    stored = json.loads(Path("r/spectrum.json").read_text())
    Path("r/spectrum.json").write_text(json.dumps(stored | {"poles": 3}))
    assert "Run vmc spectrum again" in cli("report", "r").output


@pytest.mark.parametrize(
    ("lattice", "labels", "count"),
    [
        (lattices.chain(8), ["0", "π", "2π"], 9),
        (lattices.square([4, 4]), ["Γ", "(π, 0)", "(π, π)", "Γ"], 7),
        (lattices.triangular([6, 6]), ["Γ", "K", "M", "Γ"], 7),
    ],
)
def test_the_path_goes_through_the_usual_corners(lattice, labels, count):
    path = zone_path(lattice.crystal, wave_vectors(lattice.crystal))
    assert [label for label, _ in path["corners"]] == labels and len(path["points"]) == count
