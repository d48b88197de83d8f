import base64
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from commands import cli, result_in
from oracles import ROOT

from vmc import lattices
from vmc.config.hamiltonian import build_hamiltonian
from vmc.lattices.zone import wave_vectors, zone_periods
from vmc.observables.spins import nearest_bonds
from vmc.reports.evolution_plots import curve_plots
from vmc.reports.particle_plots import particle_plots
from vmc.reports.references import published
from vmc.reports.run_plots import measured_plots
from vmc.reports.sweep_plots import sweep_plots
from vmc.sweeps.plan import read_sweep
from vmc.sweeps.records import SweepFolder, mark_failed

HOSTILE = "<script>alert('$\\frac{$')</script>"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        assert cli("report", folder).exit_code == 0
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def copied_run(path):
    shutil.copytree(ROOT / "tests/stored_runs/format_1", path)
    entry = {"value": 0.25, "error": 0.01, "exact": 0.26, "samples": 9, "warnings": [HOSTILE]}
    (path / "observables.json").write_text(
        json.dumps({"step": 40, "observables": {HOSTILE: entry}})
    )
    return path


def test_a_run_gets_one_page_that_stands_alone_and_escapes_text(tmp_path):
    page = Page(copied_run(tmp_path / "a"))
    assert "script" not in page.tags and page.text.count(HOSTILE) == 3
    assert all(
        text in page.text for text in ("-2.45 (relative", "0.250 ± 0.010", "J2 = 0.3", "jax 0.")
    )
    embedded = {
        base64.b64decode(link.removeprefix("data:image/png;base64,")) for link in page.links
    }
    assert embedded == {path.read_bytes() for path in tmp_path.glob("a/figures/*.png")}
    assert {path.stem for path in tmp_path.glob("a/figures/*.pdf")} == {"convergence", "sampling"}


@pytest.mark.parametrize(
    ("kind", "energy", "is_first", "label"),
    [
        ("exact", -2.46, True, "Pure estimate, by exact projection"),
        ("fixed_node", -2.44, False, "Of the fixed-node effective Hamiltonian"),
    ],
)
def test_a_projection_is_shown_with_its_kind(tmp_path, monkeypatch, kind, energy, is_first, label):
    folder, drawn = copied_run(tmp_path / "a"), {}
    monkeypatch.setattr(
        "vmc.reports.page._images", lambda _, plots: drawn.update({x.name: x for x in plots}) or []
    )
    second = {"lanczos2_energy": -2.449, "lanczos2_error": 0.001}
    (folder / "result.json").write_text(json.dumps(result_in(folder) | second))
    matrix = np.eye(6).tolist()
    entries = {"mz2": {"value": 0.5, "error": 0.02}, "szsz": {"value": matrix, "error": matrix}}
    projection = {"step": 40, "energy": energy, "error": 0.001, "kind": kind, "is_controlled": True}
    projection |= {"observables": entries, "warnings": ["Few walkers."]}
    (folder / "gfmc.json").write_text(json.dumps(projection))
    if is_first:
        (folder / "observables.json").unlink()
    text = Page(folder).text
    assert (text.index("energy by") < text.index("variational energy")) == is_first
    for shown in (label, "mz20.500 ± 0.020", "two Lanczos steps-2.4490", "Few walkers."):
        assert shown in text
    assert ("0.250 ± 0.010" in text) != is_first
    assert [energy] * 2 in [list(x.get_ydata()) for x in drawn["convergence"].figure.axes[0].lines]
    (correlations,) = (x for name, x in drawn.items() if name.startswith("correlations_"))
    assert correlations.figure.get_suptitle() == label


def test_a_run_in_progress_has_no_energy_to_quote(tmp_path):
    folder = copied_run(tmp_path / "a")
    (folder / "result.json").unlink()
    (folder / "log.jsonl").write_bytes((folder / "log.jsonl").read_bytes()[:-20])
    page = Page(folder)
    assert "at step 40 of 40" in page.text and "no energy to quote" in page.text and page.links
    assert "is not a run" in cli("report", tmp_path).stderr


def test_a_sweep_shows_its_observables_and_its_failures(tmp_path):
    sweep = SweepFolder(tmp_path)
    config = {"sweep": {"seed": [0, 1, 2], "ansatz.kind": [HOSTILE]}}
    first, second, _ = points = read_sweep(config).grid()
    sweep.save(config, points)
    copied_run(sweep.run(first)), mark_failed(sweep.run(second), "It broke.")
    page = Page(tmp_path)
    assert "script" not in page.tags and "1 of 3 runs" in page.text and "It broke." in page.text
    assert len(page.links) == len(list(tmp_path.glob("figures/*.png"))) == 2


def test_curves_follow_the_swept_coupling_with_their_error_bars():
    points = [{"seed": seed, "hamiltonian.h": h} for seed in range(3) for h in (2.0, 1.0)]
    found = [
        {"energy per site": (p["seed"] - p["hamiltonian.h"], 0.5, None), "V-score": (1, 0, None)}
        for p in points
    ]
    (plot,) = sweep_plots(points, found, {}, is_search=False)
    line, _, (bars,) = plot.figure.axes[0].containers[2].lines
    assert line.get_xydata().tolist() == [[1, 1], [2, 0]]
    assert bars.get_segments()[0].tolist() == [[1, 0.5], [1, 1.5]]


@pytest.mark.parametrize("lattice", [lattices.square(4), lattices.kagome(2), lattices.cubic(3)])
def test_correlations_are_drawn_on_the_lattice_and_over_the_zone(lattice):
    bonds, vectors, n = nearest_bonds(lattice), wave_vectors(lattice.crystal), lattice.n_sites
    arrays = dict.fromkeys(("ss", "szsz"), np.arange(n * n).reshape(n, n)) | {"dimer": bonds[:, 0]}
    arrays |= dict.fromkeys(("structure_factor", "structure_factor_z"), (vectors**2).sum(axis=1))
    entries = {
        k: {"value": a.tolist(), "error": a.tolist(), "exact": None} for k, a in arrays.items()
    }
    about = {"positions": lattice.positions, "bonds": bonds, "wave_vectors": vectors}
    about["zone_periods"] = zone_periods(lattice.crystal)
    on_sites, over_zone = measured_plots(
        {k: a.tolist() for k, a in about.items()} | {"observables": entries}
    )
    assert on_sites.figure.axes[0].collections[1].get_array().tolist() == list(range(1, n))
    assert over_zone.figure.axes[0].images[0].get_array().max() == arrays["structure_factor"].max()


def test_complex_pair_correlations_are_drawn_by_their_moduli():
    entry = {"value": [[3, 0], [4, -1]], "error": [0.1, 0.1], "exact": None}
    (plot,) = particle_plots({"observables": {"pair_on_site": entry}})
    assert plot.figure.axes[0].lines[0].get_ydata().tolist() == [5, 1]
    curve = {"time": np.arange(2), "trusted": np.ones(2, bool), "pair_bond_error": np.zeros((2, 2))}
    curve |= {"energy": np.ones(2), "energy_error": np.ones(2)}
    *_, plot = curve_plots(curve | {"pair_bond": np.array([[3 + 4j, 1j], [0, 2]])})
    assert plot.figure.axes[0].collections[0].get_array().tolist() == [[5, 0], [1, 2]]


@pytest.mark.parametrize(
    ("changes", "per_site"),
    [({}, -0.5038097), ({"J2": 0.51}, None), ({"J": 2}, None), ({"total_sz": 1}, None)],
)
def test_a_published_energy_is_shown_for_its_own_hamiltonian_alone(changes, per_site):
    model = {"model": "j1j2", "J2": 0.5} | changes
    known = published(
        build_hamiltonian({"lattice": {"kind": "square", "extent": 6}, "hamiltonian": model}).filled
    )
    assert (known and known.energy / 36) == (per_site and pytest.approx(per_site))
