"""`vmc phase-diagram`, which also ends `vmc sweep`: its lines, its file and its figures."""

import importlib.util
from pathlib import Path

from vmc.phases.diagram import PhaseDiagram
from vmc.storage.folder import write_json

FILE = "phase_diagram.json"


def print_phase_diagram(folder: Path, diagram: PhaseDiagram) -> None:
    print(diagram)
    if diagram.is_empty and (folder / FILE).exists():
        return
    write_json(folder / FILE, diagram.summary())
    saved = [folder / FILE]
    if all(map(importlib.util.find_spec, ("matplotlib", "jinja2"))):
        from vmc.reports.page import write_phase_plots

        saved += write_phase_plots(folder, diagram)
    elif not diagram.is_empty:
        print("the figures need the extra report")
    print(*(f"saved in {path}" for path in saved), sep="\n")
