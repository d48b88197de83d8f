"""From a sweep's runs to a paper's numbers, and sweeps of Python functions."""

import contextvars
import csv
import json
import sys
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import pytest
from commands import cli, ended, started
from oracles import thorough

import vmc
from vmc import InputError
from vmc.reports.sweep_plots import drawn_sources
from vmc.storage.best_energy import best_energies
from vmc.storage.folder import RunFolder
from vmc.sweeps.plan import read_sweep
from vmc.sweeps.records import RETURNED, SweepFolder, standing
from vmc.sweeps.results import SweepResults
from vmc.sweeps.worker import Call, _make_call

RESULT = {"variance": 0.1, "v_score": 0.01, "exact_energy": None, "r_hat": 1.0, "steps": 1}
RESULT |= {"autocorrelation_time": 0.5, "acceptance": 0.5, "total_sz": None, "symmetry": {}}
RESULT |= {"devices": 1, "resumed_from": [], "warnings": [], "verdict": "converged", "excess": 0.0}


def made_up_sweep(path, table, result_of):
    """The folder of a finished sweep, whose results are a function of the point and its name."""
    config = {"lattice": {"kind": "square", "extent": 4}, "hamiltonian": {"model": "heisenberg"}}
    config |= {"ansatz": {"kind": "rbm"}, "sampler": {}, "optimizer": {"steps": 1}, "sweep": table}
    sweep, folder = read_sweep(config), SweepFolder(path)
    folder.save(config, sweep.grid())
    for name, point in sweep.grid().items():
        own = sweep.config(point)
        info = {"versions": {}, "fingerprint": "", "resumed_from": [], "modules": ""}
        RunFolder(folder.run(name)).create(own, info)
        result = (
            RESULT | {"n_sites": own["lattice"]["extent"] ** 2} | result_of(name, *point.values())
        )
        (folder.run(name) / "result.json").write_text(json.dumps(result))
    return vmc.load_sweep(path)


def test_the_best_run_cannot_win_by_its_noise(tmp_path):
    figures = {0: (-10.0, 0.01), 1: (-10.2, 0.5), 2: (-10.1, 0.01)}
    results = made_up_sweep(
        tmp_path,
        {"seed": [0, 1, 2]},
        lambda _, k: dict(zip(["energy", "error"], figures[k], strict=True)),
    )
    assert results.best["seed"] == 2
    assert f"best of 3 runs: {results.best['folder']}" in cli("status", tmp_path).stdout


def test_a_disorder_average_has_the_error_of_the_scatter(tmp_path):
    table = {"hamiltonian.J": [1, 2], "hamiltonian.disorder.seed": [0, 1, 2, 3]}
    results = made_up_sweep(
        tmp_path, table, lambda _, J, seed: {"energy": -5.0 + (J - 1) * seed, "error": 0.02}
    )
    quiet, scattered = results.averages
    assert (quiet["energy"], quiet["error"]) == pytest.approx((-5, 0.01))
    assert (scattered["energy"], scattered["error"]) == pytest.approx((-3.5, (5 / 12) ** 0.5))
    assert "E -3.50 ± 0.65 over 4 realisations" in cli("status", tmp_path).stdout
    with open(tmp_path / "averages.csv", encoding="utf-8-sig") as file:
        assert [row["energy"] for row in csv.DictReader(file)] == ["-5.0", "-3.5"]
    with pytest.raises(InputError, match="8 different Hamiltonians"):
        results.best  # noqa: B018


def test_both_ways_keeps_the_lower_branch_of_a_hysteresis(tmp_path):
    def sticking(name, J):
        return {"energy": J - 4.0 if name.endswith("_back") else -1.0 * J, "error": 0.01}

    table = {"hamiltonian.J": [1, 3], "warm_start": "hamiltonian.J", "both_ways": True}
    rows = made_up_sweep(tmp_path, table, sticking).rows
    found = [(row["way"], row["energy"], row["other_energy"]) for row in rows]
    assert found == [("back", -3, -1), ("forward", -3, -1)]
    sweep = read_sweep({"sweep": table})
    there, back = sweep.chains(sweep.grid())
    assert back == [name + "_back" for name in there[::-1]]


def test_the_limits_of_an_energy_and_a_gap_are_found(tmp_path):
    def torus(_, side, total_sz):
        energy = side**2 * (-0.67 - 2.2 / side**3) + total_sz * (0.3 + 1.5 / side)
        return {"energy": energy, "error": 1e-4}

    made_up_sweep(tmp_path, {"lattice.extent": [4, 6, 8], "hamiltonian.total_sz": [0, 1]}, torus)
    singlet, _ = vmc.finite_size(tmp_path)
    assert (singlet.limit, *singlet.coefficients) == pytest.approx((-0.67, -2.2))
    (gap,) = vmc.finite_size(tmp_path, "gap")
    assert gap.limit == pytest.approx(0.3) and gap.error < 1e-3 and not gap.warnings
    (misfit,) = vmc.finite_size(tmp_path, "gap", powers=[2])
    assert misfit.warnings and misfit.error > 0.01
    assert "gap: 0.300" in cli("finite-size", tmp_path, "--of", "gap", "--of", "energy").stdout
    assert len(list(tmp_path.glob("figures/finite_size_*.png"))) == 2
    assert (tmp_path / "figures/finite_size_gap.png").stat().st_size > 5000
    with pytest.raises(InputError, match="needs 4 sizes"):
        vmc.finite_size(tmp_path, powers=[3, 4])


def project(results, row, energy, kind="exact", **keys):
    """A projection that is made after the run has finished."""
    content = {"step": 1, "energy": energy, "error": 1e-3, "kind": kind, "is_controlled": True}
    content |= {"observables": {}, "warnings": []} | keys
    (results.path / row["folder"] / "gfmc.json").write_text(json.dumps(content))


def measure(results, row, name, value, exact=None):
    entry = {"value": value, "error": 1e-3, "exact": exact, "samples": 9, "warnings": []}
    content = {"step": 1, "observables": {name: entry}}
    (results.path / row["folder"] / "observables.json").write_text(json.dumps(content))


def ground(side, total_sz=0):
    return side**2 * (-0.67 - 2.2 / side**3) + total_sz * (0.3 + 1.5 / side)


def poorly_trained(_, side, total_sz=0):
    """1% too high, and 2% with a spin flipped. The smallest size has been diagonalised."""
    exact = ground(side, total_sz)
    result = {"energy": exact * (0.99 - 0.01 * total_sz), "error": 1e-3, "verdict": "approximate"}
    result |= {"excess": 0.01, "excess_scale": -exact}
    return result | {"exact_energy": exact if side == 4 else None}


def test_a_sweep_takes_exact_projections_once_all_its_runs_have_them(tmp_path):
    results = made_up_sweep(tmp_path, {"lattice.extent": [4, 6, 8]}, poorly_trained)
    _, middle, large = results.rows
    project(results, middle, ground(6), warnings=["Few walkers."])
    for keys in ({"kind": "fixed_node"}, {"step": 0}, {"is_controlled": False}):
        project(results, large, ground(8), **keys)
        (fit,) = vmc.finite_size(tmp_path)
        assert (fit.method, fit.limit) == ("variational", pytest.approx(-0.67 * 0.99))
        assert "vmc gfmc adds" in fit.warnings[0]
    project(results, large, ground(8))
    (fit,) = vmc.finite_size(tmp_path)
    assert fit.limit == pytest.approx(-0.67)
    assert 1e-5 < fit.error < 1e-4  # From the error bars, and not from the guides' verdicts.
    assert fit.warnings == ["The projections of 36 sites have warnings. See vmc status."]
    assert "1/L^3 (exact projection)" in str(fit)
    status = cli("status", tmp_path).stdout
    assert "energy (exact projection)" in status
    assert "-43.1550 ± 0.0010" in status
    assert "Few walkers." in status
    assert "energy (exact projection)" in cli("status", tmp_path / large["folder"]).stdout
    with open(tmp_path / "results.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["best_method"] for row in rows] == ["exact value", *2 * ["exact projection"]]
    assert [float(row["best_energy"]) for row in rows] == list(map(ground, (4, 6, 8)))
    assert [float(row["energy"]) for row in rows] == [row["energy"] for row in results.rows]


def test_each_curve_has_its_own_method_and_a_gap_has_one(tmp_path):
    table = {"lattice.extent": [4, 6, 8], "hamiltonian.total_sz": [0, 1]}
    results = made_up_sweep(tmp_path, table, poorly_trained)
    for row in results.rows[2::2]:
        project(results, row, ground(row["lattice.extent"]))
    assert [fit.method for fit in vmc.finite_size(tmp_path)] == ["exact projection", "variational"]
    (gap,) = vmc.finite_size(tmp_path, "gap")
    assert gap.values[2] == pytest.approx(0.98 * ground(8, 1) - 0.99 * ground(8))
    for row in results.rows[3::2]:
        project(results, row, ground(row["lattice.extent"], 1))
    (gap,) = vmc.finite_size(tmp_path, "gap")
    assert (gap.method, gap.limit) == ("exact projection", pytest.approx(0.3))


def test_upper_bounds_rank_by_their_energies_and_an_extrapolation_is_none():
    run = RESULT | {"energy": -10.0, "error": 0.01, "lanczos_energy": -10.2, "lanczos_error": 0.01}
    run |= {"extrapolated_energy": -11.0, "extrapolated_error": 0.01}
    fixed = run | {"gfmc_energy": -10.3, "gfmc_error": 0.01, "gfmc_kind": "fixed_node"}
    second = {"lanczos2_energy": -10.4, "lanczos2_error": 0.01}
    near = {"excess": 1e-6, "excess_scale": 10.0, "energy": -10.3, "gfmc_kind": "exact"}
    for runs, method in [
        ([fixed, fixed | second], "fixed-node projection"),
        ([fixed | second], "two Lanczos steps"),
        ([fixed, run | {"exact_energy": -10.5}], "one Lanczos step"),
        ([fixed | {"gfmc_error": 0.1}], "one Lanczos step"),
        ([fixed | near], "variational"),
    ]:
        assert {energy.method for energy in best_energies(runs)} == {method}


def test_trainings_rank_by_their_variational_energies(tmp_path):
    results = made_up_sweep(
        tmp_path, {"ansatz.alpha": [1, 2]}, lambda _, k: {"energy": -9.0 - k / 4, "error": 0.01}
    )
    for row, energy in zip(results.rows, (-10.01, -10.0), strict=True):
        project(results, row, energy)
    results = vmc.load_sweep(tmp_path)
    assert results.best["ansatz.alpha"] == 2
    assert "E -9.500 ± 0.010 (variational)" in next(results.summary())
    assert drawn_sources(results.rows, results.keys) == {
        "energy per site": ("energy", "variational")
    }


def test_disorder_is_averaged_over_the_best_energies(tmp_path):
    table = {"lattice.extent": [4, 6, 8], "hamiltonian.disorder.seed": [0, 1]}
    results = made_up_sweep(tmp_path, table, lambda _, side, seed: poorly_trained(_, side))
    for row in results.rows:
        project(results, row, ground(row["lattice.extent"]) + row[results.disorder_key] - 0.5)
    (fit,) = vmc.finite_size(tmp_path)
    assert fit.limit == pytest.approx(-0.67)
    assert fit.errors == pytest.approx([0.5 / 16, 0.5 / 36, 0.5 / 64])
    assert "(exact projection) over 2 realisations" in next(vmc.load_sweep(tmp_path).summary())


def test_an_order_parameter_is_fitted_by_its_pure_estimates(tmp_path, monkeypatch):
    def pure(row):
        side = row["lattice.extent"]
        return {"m2": {"value": 0.307**2 / 3 + 0.2 / side + 0.1 / side**2, "error": 1e-4}}

    def limit(name="m2"):
        (fit,) = vmc.finite_size(tmp_path, name, [1, 2])
        return fit.method, round(fit.limit, 6), len(fit.lengths)

    results = made_up_sweep(tmp_path, {"lattice.extent": [4, 6, 8, 10, 12]}, poorly_trained)
    small, *others = results.rows
    for row in results.rows:
        project(results, row, ground(row["lattice.extent"]), "fixed_node", observables=pure(row))
    with pytest.raises(InputError, match="m2_fixed_node"):
        limit()
    assert limit("m2_fixed_node") == ("fixed-node effective Hamiltonian", 0.031416, 5)
    for row in results.rows:
        project(results, row, ground(row["lattice.extent"]), observables=pure(row))
    assert limit() == ("exact projection", 0.031416, 5)  # Nothing has been measured.
    (tmp_path / small["folder"] / "gfmc.json").unlink()
    for row in results.rows:
        measure(results, row, "m2", 0.05)
    assert limit() == ("variational", 0.05, 5)
    measure(results, small, "m2", 0.05, exact=pure(small)["m2"]["value"])
    assert limit() == ("exact projection", 0.031416, 5)
    drawn = {}
    monkeypatch.setattr(
        "vmc.reports.page._images",
        lambda _, plots: drawn.update({name: figure.axes[0] for name, _, figure in plots}) or [],
    )
    assert cli("report", tmp_path).exit_code == 0
    assert list(drawn) == ["energy", "m2", "variational energy per site", "variational m2"]
    assert drawn["m2"].get_title() == drawn["energy"].get_title() == "exact projection"
    assert drawn["m2"].lines[0].get_ydata()[1:].tolist() == [pure(x)["m2"]["value"] for x in others]
    assert drawn["energy"].lines[0].get_ydata()[-1] == ground(12) / 144


def test_the_error_of_a_limit_covers_it():
    """Of 300 noisy sweeps, two errors must hold the truth in 95%, less 3 standard errors."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(300):
        rows = [
            {"L": size, "n_sites": size, "status": "finished", "folder": "", "verdict": None}
            | {"excess": None, "m": 0.2 + 1 / size + 0.01 * rng.normal(), "m_error": 0.01}
            for size in (4, 6, 8, 12)
        ]
        (fit,) = vmc.finite_size(SweepResults(Path("none"), ["L"], rows), "m", [1])
        covered += abs(fit.limit - 0.2) < 2 * fit.error
    assert covered >= 274 and fit.error < 0.06


@thorough
def test_new_disorder_compiles_nothing():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiled.append(event) if "backend_compile" in event else None
    )
    clean, energies = vmc.models.heisenberg(vmc.lattices.chain(6), total_sz=0), set()
    for seed in range(3):
        compiled.clear()
        hamiltonian = vmc.disordered(clean, seed=seed, field=1, bonds=0.5)
        sampler = vmc.Metropolis(samples=32, final_samples=1024)
        energies.add(vmc.ground_state(hamiltonian, sampler=sampler, steps=5, progress=False).energy)
        assert bool(compiled) == (seed == 0)
    assert len(energies) == 3


@pytest.mark.parametrize("looks_before", range(8))
def test_a_call_that_begins_while_it_is_looked_at_is_not_finished(
    tmp_path, monkeypatch, looks_before
):
    exists, looks = Path.exists, []

    def begins_meanwhile(path):
        if len(looks) == looks_before:
            (tmp_path / RETURNED).touch()
        looks.append(path)
        return exists(path)

    monkeypatch.setattr(Path, "exists", begins_meanwhile)
    assert standing(tmp_path).state == "waiting"


SCRIPT = """
import sys, vmc

def solve(h, out, start_from):
    if h < 0:
        raise ValueError("no such field")
    hamiltonian = vmc.models.ising(vmc.lattices.chain(4), h=h)
    sampler = vmc.Metropolis(samples=64, final_samples=4096)
    folders = {"out": out, "start_from": start_from}
    result = vmc.ground_state(hamiltonian, sampler=sampler, steps=80, **folders)
    return {"mx": vmc.measure(result, ["magnetization"], samples=1024)["mx"], "twice": 2 * h}

if %s:
    grid = {"h": [float(h) for h in sys.argv[2:]]}
    vmc.sweep(solve, grid, out=sys.argv[1], warm_start="h", both_ways=True, workers=1)
"""


@thorough
def test_a_python_function_is_swept_both_ways_and_resumed(tmp_path):
    script, out = tmp_path / "script.py", tmp_path / "scan"
    script.write_text(SCRIPT % "True")
    status, errors = ended(started(out, 1, program=[sys.executable, script]))
    assert status and '`if __name__ == "__main__":`' in errors.splitlines()[-1]
    script.write_text(SCRIPT % '__name__ == "__main__"')
    status, errors = ended(started(out, 1, 2, -1, program=[sys.executable, script]))
    assert status and "1 of 3 runs failed" in errors
    first, second, failed = vmc.load_sweep(out).rows
    assert "no such field" in failed["note"] and (first["twice"], second["twice"]) == (2, 4)
    for row in (first, second):
        assert row["energy"] == pytest.approx(row["exact_energy"], rel=3e-3)
        assert 0.3 < row["mx"] < 0.5 and row["mx_error"] < 0.01 and row["other_energy"]
    origins = [
        "start_from" in (out / "runs" / name / "config.toml").read_text()
        for name in sorted(path.name for path in (out / "runs").glob("h=[12]*"))
    ]
    assert origins == [False, True, True, False]
    stamps = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/returned.json")}
    assert ended(started(out, 1, 2, program=[sys.executable, script]))[0] == 0
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert cli("report", out).exit_code == 0 and (out / "figures/mx.png").exists()


@thorough
def test_a_function_need_not_train_anything(tmp_path):
    def exact(L):
        energy = vmc.diagonalize(vmc.models.heisenberg(vmc.lattices.chain(L))).energy
        return {"energy": energy, "n_sites": L}

    results = vmc.sweep(exact, {"L": range(6, 15, 2)}, out=tmp_path, workers=1)
    with pytest.raises(InputError, match="give the powers"):
        vmc.finite_size(results)
    (fit,) = vmc.finite_size(results, powers=[2, 4])
    assert abs(fit.limit - (0.25 - np.log(2))) < 1e-4  # Bethe's.
    assert cli("report", tmp_path).exit_code == 0


@pytest.mark.parametrize(
    ("grid", "options", "cause"),
    [
        ({"g": [1]}, {}, "does not fit the grid"),
        ({"h": [1]}, {"warm_start": "h"}, "also out and start_from"),
        ({"h": [1]}, {"both_ways": True}, "Name it as warm_start"),
        ({"energy": [1]}, {}, "has a meaning"),
        ({"h": [object()]}, {}, "A grid holds"),
        ({"h": 1}, {}, "a list of values"),
    ],
)
def test_a_bad_sweep_of_a_function_leaves_nothing(grid, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        vmc.sweep(lambda h: h, grid, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_length_of_the_users_own_is_not_taken_for_the_number_of_sites():
    rows = [
        {"L": side, "n_sites": side**2, "status": "finished", "folder": "", "verdict": None}
        | {"energy": side**2 * (-0.67 - 2 / side**3), "excess": None}
        for side in (4, 6, 8, 10)
    ]
    (fit,) = vmc.finite_size(SweepResults(Path("none"), ["L"], rows), powers=[3])
    assert fit.limit == pytest.approx(-0.67) and fit.lengths == [4, 6, 8, 10]


def test_a_returned_number_that_a_column_would_hide_is_refused(tmp_path):
    call = Call(cloudpickle.dumps(lambda h: {"h": 2 * h}), False)
    with pytest.raises(InputError, match="another name"):
        contextvars.copy_context().run(_make_call, call, {"h": 1}, tmp_path, None, lambda: False)
