"""`vmc report`: report.html, and each of its figures as PNG and PDF."""

import base64
import io
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib

from vmc.phases.diagram import PhaseDiagram, phase_diagram
from vmc.phases.scan import Scan
from vmc.reports.evolution_plots import (
    compared_plots,
    curve_plots,
    single_numbers,
    spectrum_plots,
    trust_plots,
    trusted_time,
)
from vmc.reports.heading import heading
from vmc.reports.observable_table import observable_rows, symmetry_sentences, with_projected
from vmc.reports.particle_plots import particle_plots
from vmc.reports.phase_plots import heat_maps, phase_plots
from vmc.reports.plots import STYLE, Plot
from vmc.reports.references import Reference, reference
from vmc.reports.run_plots import measured_plots, projected_plots, training_plots
from vmc.reports.spectrum_plots import spectrum_plot
from vmc.reports.sweep_plots import drawn_names, drawn_sources, scalars, size_plot, sweep_plots
from vmc.storage.best_energy import EXACT, FIXED_NODE, best_energies, energies_of
from vmc.storage.curve import read_curve
from vmc.storage.folder import RunFolder, write_atomically
from vmc.storage.spectra import read_spectra
from vmc.support.formatting import trust_text, verdict_text, with_error
from vmc.support.tables import Table
from vmc.sweeps import records
from vmc.sweeps.best_estimates import EFFECTIVE
from vmc.sweeps.finite_size import SizeFit
from vmc.sweeps.results import load_sweep
from vmc.sweeps.table import status_cells

PAGE, FIGURES = "report.html", "figures"
DOTS_PER_INCH, PIXELS_PER_INCH = 150, 100
CAVEAT = (
    "Error bars are one standard error of the sampling. They leave out the distance from the "
    "trained state to the exact one, which the verdict estimates."
)
# What that leaves to be said of the numbers of a projection.
PROJECTIONS = {
    EXACT: "An exact projection removes that distance.",
    FIXED_NODE: "A fixed-node projection removes a part of it, and is still an upper bound.",
    EFFECTIVE: "Fixed-node observables are those of an effective Hamiltonian, and not of H.",
}
FORWARD_WALKING = "The projected values are by forward walking, and their arrays are in gfmc.json."
SHARED_SEED = "Runs that share a seed have correlated errors, which a fit over them must allow for."
AVERAGED = (
    "Each point is a mean over the disorder, as in averages.csv. Its error bar is one standard "
    "error, from the scatter between the realisations."
)
TRUST = (
    "Error bars are one standard error of the sampling. They leave out the error of the evolution, "
    "and where that may be too large the plots are shaded. The values are the state's own, "
    "with no mean over symmetries."
)
COMPARED = "Each curve is dotted past its trusted time. The table holds the last row of each."
FURTHER_ENERGIES = {
    "lanczos": "after a Lanczos step",
    "lanczos2": "after two Lanczos steps",
    "extrapolated": "extrapolated to zero variance",
}
SPECTRA = (
    "The numbers are in poles.csv, gaps.csv and spectrum.csv, or in those with an operator's name."
)
MOST_ROWS = 50
NOT_MEASURED = "Run vmc measure on this folder, and then vmc report again, to add observables."


class Section(NamedTuple):
    """rows: of a table, the first its heading. lines: as a command prints them."""

    heading: str
    text: str
    rows: Sequence[list[str]] = ()
    images: Sequence[Table] = ()
    lines: str = ""


def write_report(path: Path) -> Path:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        sweep = records.SweepFolder(path)
        if sweep.holds_sweep:
            content = _of_sweep(sweep)
        else:
            folder = RunFolder(path).required()
            content = _of_evolution(folder) if folder.holds_evolution else _of_run(folder)
            content |= {"config": folder.info()["config"], "versions": _versions([folder])}
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True)
    text = page.render(folder=path.resolve().name, **content)
    write_atomically(path / PAGE, text.encode(errors="replace"))
    return path / PAGE


def _of_run(folder: RunFolder) -> Table:
    config, known, measured = folder.config(), reference(folder), _current_observables(folder)
    state, _, result, note = records.standing(folder.path)
    log, warnings = _whole_log(folder, result), list(result.get("warnings", [note] if note else []))
    steps = result.get("steps", len(log))
    if len(log) < steps:
        warnings.append(f"The log is damaged, so the figures end at step {len(log)}.")
    images = _images(folder.path, training_plots(log, result, known))
    unfinished = "There is no energy to quote until the run has finished."
    rows = _result_rows(result, known) if result else []
    text = _caveat(energies_of(result)) if result else unfinished
    projection = folder.projection(steps) if result else None
    observables = _observables(folder.path, measured, projection, bool(result))
    for entry in measured["observables"].values() if measured else []:
        warnings += entry["warnings"]
    warnings += projection["warnings"] if projection else []
    sections = [Section("Energy", text, rows, images), observables]
    if spectra := read_spectra(folder.path, steps):
        plots = itertools.starmap(spectrum_plot, spectra.items())
        sections.append(Section("Spectra", SPECTRA, images=_images(folder.path, plots)))
        warnings += [warning for own in spectra.values() for warning in own["warnings"]]
    return {
        "title": heading(config),
        "summary": f"{state}, at step {steps} of {config['optimizer']['steps']}.",
        "warnings": dict.fromkeys(warnings),
        "sections": sections,
    }


def _caveat(methods: Collection[str | None]) -> str:
    return " ".join([CAVEAT, *(text for method, text in PROJECTIONS.items() if method in methods)])


def _observables(
    path: Path, measured: Table | None, projection: Table | None, is_finished: bool
) -> Section:
    said, rows, plots = [NOT_MEASURED], list[list[str]](), list[Plot]()
    if measured:
        entries = measured["observables"]
        state_then = "" if is_finished else ", before the run had finished"
        text = f"At step {measured['step']}{state_then}. The arrays are in observables.json."
        text += "".join(
            f" {key}: {measured[key]}." for key in ("region", "fidelity_with") if key in measured
        )
        said, rows = [text, *symmetry_sentences(entries)], observable_rows(entries)
        plots = [*particle_plots(measured), *measured_plots(measured)]
    if projection and projection["observables"]:
        doubt = [] if projection["kind"] == "exact" else [PROJECTIONS[EFFECTIVE]]
        said = [FORWARD_WALKING, *doubt, *said, *projection.get("symmetry", [])]
        rows = with_projected(rows, projection)
        plots = [*projected_plots(projection), *plots]
    return Section("Observables", " ".join(dict.fromkeys(said)), rows, _images(path, plots))


def _of_evolution(folder: RunFolder) -> Table:
    config, curve = folder.any_config(), read_curve(folder.path)
    state, _, result, note = records.standing(folder.path)
    summary, sections = state, []
    if curve:
        summary += f", {trust_text(trusted_time(curve), config['evolution']['time'])}"
        sections = [
            Section("Curves", TRUST, images=_images(folder.path, curve_plots(curve))),
            Section("Trust", "", images=_images(folder.path, trust_plots(curve))),
            Section("Rows", "All columns are in evolution.csv.", _curve_rows(curve)),
        ]
    if spectra := _images(folder.path, spectrum_plots(curve)):
        sections.insert(1, Section("Spectrum", "The numbers are in spectrum.csv.", images=spectra))
    return {
        "title": f"{heading(config)}, in real time",
        "summary": summary + ".",
        "warnings": result.get("warnings", [note] if note else []),
        "sections": sections,
    }


def _curve_rows(curve: Table) -> list[list[str]]:
    names, last = single_numbers(curve), len(curve["time"]) - 1
    shown = dict.fromkeys([*range(0, last, -(-(last + 1) // MOST_ROWS)), last])
    rows = [
        [f"{curve['time'][k]:g}", "yes" if curve["trusted"][k] else "no"]
        + [with_error(curve[name][k], curve[f"{name}_error"][k]) for name in names]
        for k in shown
    ]
    return [["time", "trusted", *names], *rows]


def _whole_log(folder: RunFolder, result: Table) -> list[Table]:
    """A checkpoint holds the log up to its own step, and so mends one that is damaged."""
    log = folder.log()
    if result and len(log) >= result["steps"]:
        return log[: result["steps"]]
    from vmc.storage.checkpoint import newest_sound

    checkpoint, _ = newest_sound(folder)
    return max(log, checkpoint.record["history"], key=len) if checkpoint else log


def _current_observables(folder: RunFolder) -> Table | None:
    """Not those of an earlier state than the finished one."""
    measured, result = folder.observables(), folder.result()
    return None if measured and result and measured["step"] != result["steps"] else measured


def _result_rows(result: Table, known: Reference | None) -> list[list[str]]:
    def with_per_site(label: str, energy: float, error: float | None) -> list[list[str]]:
        error, sites = error or 0, result["n_sites"]
        per_site = with_error(energy / sites, error / sites)
        return [[label, with_error(energy, error)], ["per site", per_site]]

    energy, projected = result["energy"], list[list[str]]()
    for value, error, method in energies_of(result).values():
        if method in (EXACT, FIXED_NODE):
            bound = ", an upper bound" if method == FIXED_NODE else ""
            projected = with_per_site(f"energy by {method}{bound}", value, error)
    rows = with_per_site("variational energy" if projected else "energy", energy, result["error"])
    if result["verdict"]:
        rows.append(["verdict", verdict_text(result)])
    if known:
        excess = (energy - known.energy) / (result["excess_scale"] or abs(known.energy) or 1)
        rows.append([known.label, f"{known.energy:.10g} (relative difference {excess:.1e})"])
    for name, label in FURTHER_ENERGIES.items():
        if result.get(f"{name}_energy") is not None:
            rows.append([label, with_error(result[f"{name}_energy"], result[f"{name}_error"])])
    (best,) = best_energies([result])
    rows = projected + rows if best.method in (EXACT, FIXED_NODE) else rows + projected
    if result.get("gap") is not None:
        rows.append(["gap", with_error(result["gap"], result["gap_error"])])
    names = {"variance": "variance", "v_score": "V-score", "acceptance": "acceptance"}
    names |= {"autocorrelation_time": "autocorrelation time in sweeps", "r_hat": "R-hat"}
    rows += [[names[key], f"{result[key]:.3g}"] for key in names if result[key] is not None]
    return [["Quantity", "Value"], *rows]


def _of_sweep(sweep: records.SweepFolder) -> Table:
    results = load_sweep(sweep.path)
    rows, averages = results.rows, results.averages
    folders = [RunFolder(sweep.path / row["folder"]) for row in rows]
    done = [k for k, row in enumerate(rows) if row["status"] == "finished"]
    measured = {k: _current_observables(folders[k]) for k in done if folders[k].holds_run}
    drawn: list[tuple[Table, Table | None]] = [(row, None) for row in averages]
    drawn = drawn or [(rows[k], measured.get(k)) for k in done]
    points = [{key: row[key] for key in results.keys if key in row} for row, _ in drawn]
    sources = drawn_sources(results.finished, results.keys)
    found = [scalars(row, own, sources) for row, own in drawn]
    is_search = bool(sweep.plan().search)
    plots = sweep_plots(points, found, sources, is_search) if done and any(points) else []
    if curves := {k: read_curve(folders[k].path) for k in done if folders[k].holds_evolution}:
        labels = [", ".join(f"{key} = {rows[k][key]}" for key in results.keys) for k in curves]
        plots = compared_plots(labels, list(curves.values()))
    cells, notes = status_cells(rows)
    notes += dict.fromkeys(
        f"{rows[k]['folder']}: {warning}"
        for k, own in measured.items()
        for entry in (own["observables"].values() if own else [])
        for warning in entry["warnings"]
    )
    text = f"{_caveat([method for _, method in sources.values()])} {SHARED_SEED}"
    text += "" if all(measured.values()) else f" {NOT_MEASURED}"
    text = COMPARED if curves else AVERAGED if averages else text
    said = (x for own in measured.values() if own for x in symmetry_sentences(own["observables"]))
    text = " ".join([text, *dict.fromkeys(said)])
    sections = [Section("Figures", text, images=_images(sweep.path, plots))]
    if done and not (curves or is_search):
        diagram = phase_diagram(results)
        names = drawn_names(found)
        shown = [{name: own[name] for name in names if name in own} for own in found]
        plots = [*phase_plots(diagram), *heat_maps(Scan(results), shown, diagram.transitions)]
        if images := _images(sweep.path, plots):
            lines = "" if diagram.is_empty else str(diagram)
            sections.insert(0, Section("Phase diagram", "", images=images, lines=lines))
    begun = next((folder for folder in folders if folder.holds_run), None)
    model = heading(begun.any_config(), results.keys) if begun else "A sweep"
    return {
        "title": f"{model}, over {' and '.join(key.split('.', 1)[-1] for key in results.keys)}",
        "summary": f"{len(done)} of {len(rows)} runs have finished.",
        "warnings": notes,
        "sections": [
            *sections,
            Section("Runs", ". ".join([*results.summary(), "The same is in results.csv."]), cells),
        ],
        "config": (sweep.path / records.CONFIG).read_text("utf-8"),
        "versions": _versions(folders[k] for k in measured),
    }


def write_size_plot(path: Path, fits: list[SizeFit]) -> Path:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        return path / _images(path, [size_plot(fits)])[0]["file"]


def write_phase_plots(path: Path, diagram: PhaseDiagram) -> list[Path]:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        return [path / image["file"] for image in _images(path, phase_plots(diagram))]


def _versions(folders: Iterable[RunFolder]) -> str:
    pairs = (pair for folder in folders for pair in folder.info()["versions"].items())
    return ", ".join(map(" ".join, dict.fromkeys(pairs)))


def _images(path: Path, plots: Iterable[Plot]) -> list[Table]:
    images: dict[str, Table] = {}
    for name, caption, figure in plots:
        stem = re.sub(r"[^a-z0-9_]+", "_", name.casefold())[:60]
        if stem in images:
            stem += f"_{len(images)}"
        files = {kind: io.BytesIO() for kind in ("png", "pdf")}
        for kind, file in files.items():
            figure.savefig(file, format=kind, dpi=DOTS_PER_INCH)
            write_atomically(path / FIGURES / f"{stem}.{kind}", file.getvalue())
        images[stem] = {
            "data": base64.b64encode(files["png"].getvalue()).decode(),
            "width": round(PIXELS_PER_INCH * figure.get_figwidth()),
            "caption": caption,
            "file": f"{FIGURES}/{stem}.pdf",
        }
    return list(images.values())
