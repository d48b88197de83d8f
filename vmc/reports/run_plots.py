"""The figures of one run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vmc.reports.lattice_maps import along_line, is_chain, on_bonds, on_sites, zone_figure
from vmc.reports.observable_table import PROJECTED
from vmc.reports.particle_plots import particle_plots
from vmc.reports.plots import Plot, logarithmic, numbers, panels
from vmc.reports.references import Reference
from vmc.storage.best_energy import EXACT, FIXED_NODE, energies_of
from vmc.support.tables import Table
from vmc.sweeps.best_estimates import ENDINGS

MOST_POINTS = 400
CORRELATIONS = {"ss": "⟨S₀·Sⱼ⟩", "szsz": "⟨Sᶻ₀Sᶻⱼ⟩"}


def training_plots(log: list[Table], result: Table, reference: Reference | None) -> Iterator[Plot]:
    if not log:
        return
    size = -(-len(log) // MOST_POINTS)
    averaged = f" Each point is a mean over {size} steps." if size > 1 else ""

    def series(key: str) -> np.ndarray:
        values = numbers([row[key] for row in log])
        return values[len(values) % size :].reshape(-1, size).mean(axis=1)

    steps, energies = series("step"), series("energy")
    figure, axes = panels(2 if reference else 1)
    axes[0].plot(steps, energies, lw=1, label="training")
    axes[0].set(xlabel="step", ylabel="energy")
    if result:
        final = result["steps"], result["energy"], result["error"] or 0
        axes[0].errorbar(*final, fmt="o", color="C1", label="final measurement")
        for energy, _, method in energies_of(result).values():
            if method in (EXACT, FIXED_NODE):
                axes[0].axhline(energy, color="C2", lw=1, label=method)
    if reference:
        axes[0].axhline(reference.energy, color="black", ls="--", lw=1, label=reference.label)
        scale = result.get("excess_scale") or abs(reference.energy) or 1
        _on_log_scale(axes[1], steps, abs(energies - reference.energy) / scale)
        axes[1].set(ylabel="relative distance from the dashed line")
    axes[0].legend(frameon=False)
    yield Plot("convergence", f"The energy in training.{averaged}", figure)

    acceptance, correlations = series("acceptance"), result.get("autocorrelation")
    has_chains = bool(np.isfinite(acceptance).any())
    figure, axes = panels(1 + has_chains + bool(correlations))
    _on_log_scale(axes[0], steps, series("variance"))
    axes[0].set(ylabel="variance of H")
    if has_chains:
        axes[1].plot(steps, acceptance, lw=1)
        axes[1].set(xlabel="step", ylabel="acceptance", ylim=(0, 1))
    if correlations:
        axes[-1].plot(correlations, "o-", ms=3, lw=1)
        axes[-1].axhline(0, color="black", lw=0.5)
        axes[-1].set(xlabel="lag in sweeps", ylabel="autocorrelation of the energy")
        axes[-1].xaxis.get_major_locator().set_params(integer=True)
    later = "" if result else " The autocorrelation comes with the final measurement."
    yield Plot("sampling", f"The variance vanishes in an eigenstate.{later}", figure)


def _on_log_scale(axes: Any, steps: np.ndarray, values: np.ndarray) -> None:
    axes.plot(steps, values, lw=1)
    axes.set(xlabel="step")
    if (values > 0).any():
        logarithmic(axes.yaxis)


def measured_plots(measured: Table) -> Iterator[Plot]:
    found = measured["observables"]
    # A projection may have any of the arrays, and a user's own number may have taken a name.
    arrays = {name for name, entry in found.items() if isinstance(entry["error"], list)}
    if names := [name for name in CORRELATIONS if name in arrays]:
        with_dimers = "dimer" in arrays and not is_chain(measured)
        figure, axes = panels(len(names) + with_dimers)
        for name, own in zip(names, axes, strict=False):
            first_row = {
                key: found[name][key][0]
                for key in ("value", "error", "exact")
                if found[name].get(key)
            }
            values = numbers(first_row["value"])
            if is_chain(measured):
                along_line(own, np.arange(len(values)), first_row, "site j", CORRELATIONS[name])
            else:
                on_sites(own, measured, values, CORRELATIONS[name])
        if with_dimers:
            on_bonds(axes[-1], measured, numbers(found["dimer"]["value"]), "⟨B₀ B⟩ − ⟨B₀⟩⟨B⟩")
        black = " and with bond 0, both in black" if with_dimers else ", in black"
        caption = f"Correlations with site 0{'' if is_chain(measured) else black}."
        yield Plot("correlations", caption, figure)

    if names := [name for name in ("structure_factor", "structure_factor_z") if name in arrays]:
        figure = zone_figure(measured, names)
        is_deep = len(measured["wave_vectors"][0]) > 2
        deep = " The largest value over the third axis is shown." if is_deep else ""
        yield Plot("structure_factor", f"At the wave vectors that fit the cluster.{deep}", figure)


def projected_plots(projection: Table) -> Iterator[Plot]:
    """The same figures of a gfmc.json. Each carries its label, as its file may be used alone."""
    label, ending = PROJECTED[projection["kind"]], ENDINGS[projection["kind"]]
    for name, caption, figure in [*particle_plots(projection), *measured_plots(projection)]:
        figure.suptitle(label, fontsize="medium")
        yield Plot(name + ending, f"{label}. {caption}", figure)
