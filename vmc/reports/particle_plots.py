"""The figures of what has been measured on fermions or bosons."""

from collections.abc import Iterator

import numpy as np

from vmc.reports.lattice_maps import along_line, is_chain, on_bonds, on_sites, zone_figure
from vmc.reports.plots import Plot, numbers, panels
from vmc.support.tables import Table

WAVE_VECTORS = {"charge_structure_factor": "wave_vectors", "momentum_distribution": "momenta"}
PAIRS = {"pair_on_site": "⟨Δ†Δ₀⟩ on sites", "pair_bond": "⟨Δ†Δ₀⟩ on bonds", "pair_d_wave": "d wave"}


def particle_plots(measured: Table) -> Iterator[Plot]:
    found = measured["observables"]
    matrices = [name for name in found if name.startswith("one_body")]
    if "density" in found and np.ndim(found["density"]["value"]) == 1:
        figure, axes = panels(1 + len(matrices))
        density = numbers(found["density"]["value"])
        if is_chain(measured):
            along_line(axes[0], np.arange(len(density)), found["density"], "site", "⟨n⟩")
        else:
            excess = density - density.mean()
            on_sites(axes[0], measured, excess, "⟨n⟩ less its mean", has_origin=False)
        for name, own in zip(matrices, axes[1:], strict=True):
            sizes = np.hypot(*numbers(found[name]["value"]))
            figure.colorbar(own.imshow(sizes, cmap="magma"), ax=own, label=f"|{name}|", shrink=0.8)
            own.set(xlabel="site j", ylabel="site i")
        matrix = ", and the size of the one-body density matrix ⟨c†ᵢcⱼ⟩" if matrices else ""
        yield Plot("density", f"The density on each site{matrix}.", figure)
    if names := [name for name, key in WAVE_VECTORS.items() if name in found and key in measured]:
        figure = zone_figure(measured, names)
        yield Plot("charge_and_momenta", "At the wave vectors that fit the cluster.", figure)
    sizes = {name: _pair_sizes(found[name]) for name in PAIRS if name in found}
    if names := [name for name, entry in sizes.items() if np.ndim(entry["value"]) == 1]:
        figure, axes = panels(len(names))
        for name, own in zip(names, axes, strict=True):
            values = numbers(sizes[name]["value"])
            label = PAIRS[name] + ("" if sizes[name] is found[name] else ", modulus")
            if is_chain(measured):
                place = "bond" if name == "pair_bond" else "site"
                along_line(own, np.arange(len(values)), sizes[name], place, label)
            else:
                (on_bonds if name == "pair_bond" else on_sites)(own, measured, values, label)
        yield Plot("pairs", "Pair correlations with site 0 or bond 0.", figure)


def _pair_sizes(entry: Table) -> Table:
    """With the moduli of complex values, which are stored as two rows."""
    if np.ndim(entry["value"]) != 2:
        return entry
    return entry | {
        key: entry[key] and np.hypot(*numbers(entry[key])).tolist() for key in ("value", "exact")
    }
