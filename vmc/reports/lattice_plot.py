"""A drawing of a lattice, with its bonds by kind and by their terms."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from vmc.lattices.lattice import Lattice
from vmc.lattices.places import bonds_by_kind
from vmc.operators.algebra import Term
from vmc.operators.on_lattice import on_lattice
from vmc.reports.plots import STYLE
from vmc.support.errors import InputError

FORMATS = (".png", ".pdf", ".svg")
MOST_COLOURS, MOST_NUMBERED, LONGEST_LABEL = 10, 150, 60
# Where a step along z is drawn.
OBLIQUE = np.array([0.35, 0.22])


def draw_lattice(hamiltonian: Any, path: Path) -> None:
    lattice = hamiltonian.lattice
    if path.suffix not in FORMATS or lattice is None:
        raise InputError(
            f"--draw {path} needs a lattice, and a name that ends in {' or '.join(FORMATS)}."
        )
    panels = {"nearest bonds, by kind": _by_kind(lattice.minimum_image)}
    if on_lattice(hamiltonian):
        panels["pairs of sites, by their terms"] = _by_terms(hamiltonian.operator.terms)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6 * len(panels), 6), layout="constrained")
        for number, (title, classes) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), number, aspect="equal", title=title)
            _draw(axes, lattice, classes)
        figure.savefig(path, dpi=150, bbox_inches="tight")


def _by_kind(lattice: Lattice) -> dict[str, np.ndarray]:
    if not len(lattice.shell_distances):
        return {}
    if not lattice.crystal:
        return {"shell 1": lattice.bonds()}
    sites, kinds, _ = bonds_by_kind(lattice, 1)
    return {f"kind {kind + 1}": sites[kinds == kind] for kind in np.unique(kinds)}


def _by_terms(terms: tuple[Term, ...]) -> dict[str, np.ndarray]:
    """The strongest classes of pairs that have the same terms."""
    on_pair = defaultdict(list)
    for term in terms:
        if len(sites := {site for _, site in term.factors}) == 2 and term.coupling:
            on_pair[tuple(sorted(sites))].append(term)
    classes, strengths = defaultdict(list), {}
    for pair, own in on_pair.items():
        words = (f"{Term(c, ())} {''.join(symbol for symbol, _ in f)}" for c, f in own)
        label = " + ".join(words)
        classes[label].append(pair)
        strengths[label] = sum(abs(term.coupling) for term in own)
    ranked = sorted(classes, key=lambda label: -strengths[label])
    if len(ranked) > MOST_COLOURS:
        weakest = strengths[ranked[0]] / 10
        strong = [pair for label in ranked if strengths[label] > weakest for pair in classes[label]]
        return {"various, down to a tenth of the strongest": np.array(strong)}
    return {label: np.array(classes[label]) for label in ranked}


def _draw(axes: Any, lattice: Lattice, classes: dict[str, np.ndarray]) -> None:
    """A bond across a periodic edge is drawn as two dashed halves."""
    angles = 2 * np.pi * np.arange(lattice.n_sites) / lattice.n_sites
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    positions = lattice.positions
    if positions is None or positions.shape[1] == 1:  # On a line, longer bonds would be hidden.
        positions, laps = circle, np.zeros((1, 2))
    elif crystal := lattice.crystal:
        laps = (crystal.steps * crystal.periodic) @ crystal.periods @ crystal.vectors
    else:
        laps = np.zeros((1, positions.shape[1]))
    flat = np.vstack([np.eye(2), OBLIQUE])[: positions.shape[1]]
    laps = laps[np.argsort(np.linalg.norm(laps, axis=1), kind="stable")]
    for number, (label, pairs) in enumerate(classes.items()):
        first, second = positions[pairs.T]
        images = (second - first)[:, None] + laps
        nearest = np.linalg.norm(images, axis=-1).round(6).argmin(axis=1)
        steps, is_across = images[np.arange(len(pairs)), nearest], nearest > 0
        halves = [np.stack([x, x + way * steps / 2], 1) for x, way in [(first, 1), (second, -1)]]
        for chosen, style, name in [(~is_across, "-", label), (is_across, "--", "_")]:
            lines = np.concatenate([half[chosen] for half in halves]) @ flat
            options = {"color": f"C{number}", "linestyle": style, "label": name[:LONGEST_LABEL]}
            axes.add_collection(LineCollection(list(lines), linewidth=2, **options))  # type: ignore[arg-type]
    x, y = (positions @ flat).T
    is_numbered = lattice.n_sites <= MOST_NUMBERED
    axes.scatter(x, y, s=190 if is_numbered else 8, color="white", edgecolor="black", zorder=3)
    for site in range(lattice.n_sites) if is_numbered else []:
        axes.text(x[site], y[site], str(site), ha="center", va="center", fontsize=7, zorder=4)
    axes.set_axis_off()
    if classes:
        axes.legend(frameon=False, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, 0))
