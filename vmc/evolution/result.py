"""What an evolution found."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.derivatives.batched import chunked_apply
from vmc.engine.result import finite_or_none
from vmc.evolution.correlations import Spectrum, spectrum
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.state import Evolving
from vmc.observables.estimates import Estimate
from vmc.observables.jackknife import Arrays
from vmc.support.checks import pick
from vmc.support.formatting import trust_text, with_error
from vmc.support.tables import Table

SHOWN = ("energy", "double_occupancy", "imbalance", "mx", "my", "mz")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evolution:
    """A curve. `evolution["mx"]` has the `value`, `error` and `exact` at each of the `times`.

    trusted_until: the last of the times up to which no mean spin should be off by over 0.02 · 2S.
        It is None if even the start is.
    stalled: why it ended before the time that was asked, if it did.
    columns: all of evolution.csv, and the matrices too, with the times along the first axis.
    spectrum: S(q, ω), if a correlation was asked for. It has `wave_vectors`, `frequencies`,
        `value`, `error`, `exact`, `broadening` and `line_error`.
    model, params: the state at the end.
    history: a dict for each step, as in log.jsonl.
    """

    trusted_until: float | None
    stalled: str | None
    n_sites: int
    devices: int
    resumed_from: list[int]
    warnings: list[str]
    columns: Arrays = dataclasses.field(repr=False)
    spectrum: Spectrum | None = dataclasses.field(repr=False)
    model: Any = dataclasses.field(repr=False)
    params: PyTree = dataclasses.field(repr=False)
    history: list[dict[str, Any]] = dataclasses.field(repr=False)

    @property
    def times(self) -> np.ndarray:
        return self.columns["time"]

    @property
    def names(self) -> list[str]:
        """Of the observables."""
        return [name for name in self.columns if f"{name}_error" in self.columns]

    def __getitem__(self, name: str) -> Estimate:
        name, columns = pick("The observable", name, self.names), self.columns
        return Estimate(columns[name], columns[f"{name}_error"], columns.get(f"{name}_exact"))

    def log_psi(self, configs: Array) -> Array:
        """At the end, up to a constant."""
        with jax.enable_x64(True):
            return chunked_apply(self.model, self.params, configs)

    def summary(self) -> Table:
        """The contents of result.json. `final` holds the single real numbers of the last row."""
        last = {name: column[-1] for name, column in self.columns.items()}
        singles = [
            name for name in self.names if not np.ndim(last[name]) and np.isrealobj(last[name])
        ]
        final = {key: finite_or_none(last[key]) for x in singles for key in (x, f"{x}_error")}
        return {
            "time": float(last["time"]),
            "trusted_until": self.trusted_until,
            "infidelity": finite_or_none(last["infidelity"]),
            "energy": final.pop("energy"),
            "error": final.pop("energy_error"),
            "final": final,
            "n_sites": self.n_sites,
            "steps": len(self.history),
            "devices": self.devices,
            "resumed_from": self.resumed_from,
            "warnings": self.warnings,
        }

    def lines(self, note: str | None = None) -> list[str]:
        """As they are printed: the last row, the warnings, any note, and last the trusted time."""
        lines = [f"at t = {self.times[-1]:g}"]
        names = [name for name in SHOWN if name in self.names and not np.ndim(self[name].value[0])]
        for name in names:
            value, error, exact = self[name]
            known = "" if exact is None else f"  (exact {exact[-1].round(12) + 0:.6g})"
            lines.append(
                f"{name:{max(9, *map(len, names))}} {with_error(value[-1], error[-1])}{known}"
            )
        lines += [f"warning: {warning}" for warning in self.warnings]
        return [*lines, *filter(None, [note]), trust_text(self.trusted_until, self.times[-1])]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def columns_of(rows: list[Arrays]) -> Arrays:
    """The time first, each observable beside its error, and last what concerns trust.

    A value that some rows lack, as a Binder ratio does where it is 0/0, is NaN there.
    """
    examples = {name: value for row in rows for name, value in row.items()}
    measured = [name for name in examples if f"{name}_error" in examples]
    measured.sort(key=lambda name: (examples[name].ndim, name not in SHOWN))
    endings = ("", "_error", "_exact")
    singles = [name + end for name in measured if not examples[name].ndim for end in endings]
    arrays = [name + end for name in measured if examples[name].ndim for end in endings]
    rest = [name for name in examples if name not in {*singles, *arrays}]
    order = [name for name in dict.fromkeys(["time", *singles, *rest, *arrays]) if name in examples]
    return {
        name: np.array([row.get(name, np.nan * examples[name]) for row in rows]) for name in order
    }


def concluded(plan: EvolutionPlan, run: Evolving, resumed_from: list[int]) -> Evolution:
    columns, hamiltonian, point = columns_of(run.rows), plan.hamiltonian, run.points[0]
    trusted, warnings = columns["time"][columns["trusted"]], list(run.notes)
    if run.distrust:
        first = columns["time"][len(trusted)]
        warnings.append(f"Do not trust the curve from t = {first:g} on: {run.distrust}.")
    found = spectrum(columns, hamiltonian)
    if found and found.line_error > found.broadening:
        warnings.append(
            f"The lines of the spectrum may be misplaced by up to {found.line_error:.2g}, more "
            f"than their width of {found.broadening:.2g}. Compare with a larger model."
        )
    return Evolution(
        trusted_until=float(trusted[-1]) if len(trusted) else None,
        stalled=run.stalled,
        n_sites=hamiltonian.n_sites,
        devices=jax.device_count(),
        resumed_from=resumed_from,
        warnings=warnings + ([run.stalled] if run.stalled else []),
        columns=columns,
        spectrum=found,
        model=plan.models.stages[point.control.stage].model,
        params=jax.device_get(point.state.psi.variables),
        history=run.history,
    )
