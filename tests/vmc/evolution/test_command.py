"""`vmc evolve`: its files, its errors, and how it stops, resumes and sweeps."""

import csv
import signal

import numpy as np
import pytest
from commands import SMALL, cli, contents, ended, log_in, outcome, result_in, started
from oracles import further, thorough

import vmc
import vmc.evolution.stepping.trajectory as trajectory

RING = '[lattice]\nkind = "chain"\nextent = [6]\n[hamiltonian]\nmodel = "ising"\nh = 1.0\n'
QUENCH = RING + (
    '[sampler]\nsamples = 256\n[evolution]\nstart = "+x"\ntime = 0.6\nevery = 0.2\n'
    "[evolution.measure]\nsamples = 1024\n"
)


def table_in(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def column(folder, name):
    return [float(row[name]) for row in table_in(folder / "evolution.csv")]


def test_it_writes_a_row_for_each_time_and_may_be_made_longer(command, tmp_path):
    run, out = command("evolve", QUENCH, "--out", "a"), tmp_path / "a"
    assert run.exit_code == 0 and run.stdout.endswith("trusted up to t = 0.6, the end\n")
    assert column(out, "time") == [0, 0.2, 0.4, 0.6] and column(out, "trusted") == [1] * 4
    for name in ("mx", "energy", "sz_3"):
        value, error, exact = (np.array(column(out, name + x)) for x in ("", "_error", "_exact"))
        assert (abs(value - exact) < 4.5 * error + 0.002).all()
    assert result_in(out)["trusted_until"] == 0.6 == log_in(out)[-1]["time"]

    before, first = contents(out), column(out, "mx")
    assert "already holds" in command("evolve", QUENCH, "--out", "a").stdout
    for other in ("hamiltonian.h=2", "evolution.time=0.4", "evolution.method=projected", "seed=1"):
        refused = command("evolve", QUENCH, "--out", "a", "--set", other)
        assert refused.exit_code == 2 and "Only evolution.time may be raised" in refused.stderr
    for refused in (cli("measure", "a"), command("run", SMALL, "--out", "a")):
        assert refused.exit_code == 2 and "holds an evolution" in refused.stderr
    assert contents(out) == before
    assert (
        cli("evolve", out / "config.toml", "--out", "a", "--set", "evolution.time=0.7").exit_code
        == 0
    )
    assert column(out, "mx")[:4] == first and column(out, "time")[4:] == [0.7]
    assert command("evolve", QUENCH, "--out", "a", "--set", "evolution.time=0.8").exit_code == 0
    assert column(out, "time")[4:] == [0.8] and "trusted up to t = 0.8" in cli("status", "a").stdout


@pytest.mark.parametrize(
    "keys",
    [
        [],
        further(
            [
                "evolution.correlation=z",
                "ansatz.parameters=[8, 36]",
                "hamiltonian.h='1 + t'",
                "lattice.extent=10",
                "evolution.time=1.2",
            ]
        ),
    ],
    ids=["plain", "growing and driven, with a copy"],
)
def test_signals_save_and_the_resumed_curve_is_the_same_to_the_last_bit(
    keys, command, tmp_path, monkeypatch
):
    def signalling(step, dt, by_tdvp=trajectory.by_tdvp):
        if step.time > next_stop:
            signal.raise_signal(signal.SIGTERM)
        return by_tdvp(step, dt)

    flags = [f"--set={key}" for key in keys]
    with monkeypatch.context() as patch:
        patch.setattr(trajectory, "by_tdvp", signalling)
        for next_stop in (0.05, 0.35):  # noqa: B007
            assert command("evolve", QUENCH, "--out", "a", *flags).exit_code == 75
    assert column(tmp_path / "a", "time")[:2] == [0, 0.2]
    assert [command("evolve", QUENCH, "--out", out, *flags).exit_code for out in "ab"] == [0, 0]
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert table_in(tmp_path / "a/evolution.csv") == table_in(tmp_path / "b/evolution.csv")
    assert len(result_in(tmp_path / "a")["resumed_from"]) == 2
    assert len(
        {line["parameters"] for line in log_in(tmp_path / "a") if "copy" not in line}
    ) == 1 + bool(keys)


@thorough
def test_a_stalled_evolution_keeps_its_curve_and_goes_on_with_another_tolerance(command, tmp_path):
    run = command("evolve", QUENCH, "--out", "a", "--set", "evolution.tolerance=1e-30")
    assert run.exit_code == 1 and "tolerance cannot be met" in run.stderr
    assert column(tmp_path / "a", "mx") == [0.5] and not (tmp_path / "a/result.json").exists()
    assert command("evolve", QUENCH, "--out", "a").exit_code == 0
    assert result_in(tmp_path / "a")["time"] == 0.6


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["evolution.start=sideways"], "is no run's folder"),
        (["evolution.start=['+z', '-z', '+z', '-z']"], "do not repeat evenly"),
        (["evolution.start=[0, 0, 0]"], "not zero"),
        (["evolution.start=neel", "lattice.extent=5"], "two sublattices"),
        (["hamiltonian={model='heisenberg', total_sz=0}"], "Leave total_sz out"),
        (["hamiltonian={model='oscillators'}"], "Only a lattice model"),
        (["evolution.operator=Z(6)"], "sites are 0 to 5"),
        (["evolution.start=+z", "evolution.operator=Sp(0)"], "leaves nothing"),
        (["evolution.time=0"], "above 0"),
        (["evolution.every=1e-9"], "limit of 10,000 rows"),
        (["evolution.tiem=1"], "Did you mean 'time'"),
        (["hamiltonian.h={times=[0, 0.5], values=[1, 2]}"], "Extend the table"),
        (["hamiltonian.h={times=[0, 1, 1], values=[1, 2, 3]}"], "increasing order"),
        (["hamiltonian.h='1 / t'"], "is inf at t = 0"),
        (["hamiltonian.h='2 * s'"], "formula in the time t alone"),
        (["hamiltonian={model='long_range_ising', h=1, alpha='1 + t'}"], "not linear in alpha"),
        (
            [
                "hamiltonian.g='-t'",
                "hamiltonian.terms=[{operators='X', sites='all', coupling='abs(g)'}]",
            ],
            "not linear in g",
        ),
        (["hamiltonian.h='math:log'"], "h failed at t = 0"),
        (["evolution.operator='0'"], "operator is zero"),
        (["evolution.correlation=z", "evolution.sources=[9]"], "sites 0 to 5"),
        (["evolution.measure.operators={time='Z(0)'}"], "is taken"),
        (["evolution.measure.region=[7]"], "outside the lattice"),
        (["sampler.chains=16"], "multiple of 128"),
        (["ansatz.kind=start"], "model of a run"),
        (["symmetry.momentum=0"], "Remove [symmetry]"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(keys, words, command, tmp_path):
    run = command("evolve", QUENCH, "--out", "a", *(f"--set={key}" for key in keys))
    assert run.exit_code == 2 and words in run.stderr and not (tmp_path / "a").exists()


@thorough
def test_it_starts_from_a_folder_and_reports_a_spectrum(command, tmp_path):
    config = SMALL + '[evolution]\nstart = "ground"\ntime = 2\ncorrelation = "z"\n'
    config += "[evolution.measure]\nsamples = 512\noperators = {'=<b>' = 'Z(0) @ Z(1)'}\n"
    assert command("run", config, "--out", "ground", "--set", "optimizer.steps=40").exit_code == 0
    refused = command("evolve", config, "--out", "a", "--set", "lattice.extent=6")
    assert refused.exit_code == 2 and "another lattice" in refused.stderr
    assert "holds a ground-state run" in command("evolve", config, "--out", "ground").stderr
    assert "kicked copy" in command("check", config).stdout
    assert command("evolve", config, "--out", "a").exit_code == cli("report", "a").exit_code == 0
    page = (tmp_path / "a/report.html").read_text("utf-8")
    assert "figures/spectrum.pdf" in page
    assert "figures/trust.pdf" in page and "<b>" not in page and "trusted up to" in page
    assert "'=<b>" in table_in(tmp_path / "a/evolution.csv")[0]
    assert {"qx", "omega", "S", "S_error", "S_exact"} == {*table_in(tmp_path / "a/spectrum.csv")[0]}

    assert command("run", config, "--out", "ground", "--set", "optimizer.steps=50").exit_code == 0
    refused = command("evolve", config, "--out", "a", "--set", "evolution.time=3")
    assert refused.exit_code == 2 and "is not what it was" in refused.stderr


@thorough
def test_a_call_from_python_resumes_and_notices_another_drive(tmp_path):
    def evolve(strength, time):
        drives = [
            (
                lambda t: t + strength * (0.41 < t < 0.415),
                vmc.X(0) + 0.5j * vmc.Sp(1) - 0.5j * vmc.Sm(1),
            )
        ]
        options = {"start": "+x", "every": 0.25, "sampler": vmc.ExactSum(), "out": tmp_path}
        return vmc.evolve(vmc.Z(0) @ vmc.Z(1), time=time, drives=drives, **options)

    first, again = evolve(1, 0.5), evolve(1, 0.5)
    assert first.summary() == again.summary() and len(evolve(1, 1).times) == 5
    np.testing.assert_allclose(first["my"].value, first["my"].exact, atol=1e-3)
    with pytest.raises(vmc.InputError, match="a coupling in time"):
        evolve(2, 1)


@thorough
def test_a_sweep_of_quenches(command, tmp_path):
    config = QUENCH + '[sweep]\nworkers = 1\n"hamiltonian.h" = [0.0, 2.0]\n'
    assert command("sweep", config, "--out", "s").exit_code == 0
    rows = table_in(tmp_path / "s/results.csv")
    assert [row["trusted_until"] for row in rows] == ["0.6", "0.6"]
    assert "best_method" not in rows[0]
    assert abs(float(rows[0]["mx"]) - np.cos(1.2) ** 2 / 2) < 4 * float(rows[0]["mx_error"])
    assert "2 runs, 0 to do" in command("sweep", config, "--out", "s").stdout
    assert cli("report", "s").exit_code == 0 and (tmp_path / "s/figures/mx.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["correlator", pytest.param("rbm", marks=pytest.mark.slow)])
def test_three_devices_give_the_curve_of_one(model, command, tmp_path):
    config = QUENCH + f'[ansatz]\nkind = "{model}"\n' + 'dtype = "complex128"\n' * (model == "rbm")
    assert command("evolve", config, "--out", "one").exit_code == 0
    process = started(
        "evolve", "c.toml", "--out", "three", JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu"
    )
    assert ended(process) == (0, "") and result_in(tmp_path / "three")["devices"] == 3
    np.testing.assert_allclose(*(column(tmp_path / x, "mx") for x in ("one", "three")), atol=1e-5)


def test_a_model_that_draws_its_own_samples_gets_chains_under_a_constraint(command):
    blockade = "hamiltonian={model='rydberg', delta=0, radius=0.1, blockade=1}"
    keys = blockade, "evolution.start=neel", "ansatz.kind=autoregressive"
    run = command("check", QUENCH, *(f"--set={key}" for key in keys))
    assert run.exit_code == 0, run.stderr
    assert "fitted to the start" in run.stdout


@pytest.mark.filterwarnings("error")
def test_a_driven_hamiltonian_is_shown_with_its_own_terms(command):
    keys = "hamiltonian={model='heisenberg', field=[0, 0, '0.5 * t']}", "evolution.start=neel"
    shown = command("check", QUENCH, *(f"--set={key}" for key in keys)).stdout
    assert "terms at t = 0: 18\n  6 × Sx Sx, with couplings 1\n" in shown
    assert "field.3 is 0 at t = 0 and 0.3 at t = 0.6. It multiplies:\n  6 × Sz" in shown
