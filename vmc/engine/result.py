"""What a run found."""

import dataclasses
import math
from typing import Any, Literal

import jax
from jaxtyping import Array, PyTree

from ansatz.derivatives.batched import chunked_apply
from vmc.support.formatting import verdict_text, with_error
from vmc.symmetry.quantum_numbers import Symmetry

Verdict = Literal["converged", "approximate", "unconverged"]

CONVERGED_BELOW, APPROXIMATE_BELOW = 1e-3, 1e-2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """Totals, from fresh samples at the final parameters. What is not defined is None.

    error: one standard error of the sampling. It leaves out the ansatz's own bias.
    v_score: N·Var(H) / (E − E∞)².
    exact_energy: by diagonalisation, where that takes only seconds.
    verdict: "converged" if `excess` is under 10⁻³, "approximate" under 10⁻², else "unconverged".
    excess: an estimate of (E − E₀) / `excess_scale`. It is the largest in `evidence`, which holds
        one for each source.
    symmetry: the sector that the state is projected on, as the keys of a config.
    autocorrelation: of the local energy along the chains, at lags of 0, 1, … samples.
    gap, overlaps: of an excited state: above the lowest earlier run, and |⟨φ|ψ⟩|² with each.
    lanczos_energy, lanczos_error, lanczos_variance: of (1 + αH)ψ at the best α, if that was asked.
    extrapolated_energy, extrapolated_error: at zero variance, on the line through both states. It
        is no upper bound, and its error leaves out the curvature of that line.
    model, params: the trained state; `model` includes the sign rule and the projection.
    history: a dict for each step, as in log.jsonl.
    """

    energy: float
    error: float | None
    variance: float
    v_score: float | None
    exact_energy: float | None
    r_hat: float | None
    autocorrelation_time: float | None
    acceptance: float | None
    n_sites: int
    total_sz: float | None
    symmetry: dict[str, Any]
    steps: int
    devices: int
    resumed_from: list[int]
    warnings: list[str]
    autocorrelation: list[float] = dataclasses.field(default_factory=list)
    verdict: Verdict | None = None
    excess: float | None = None
    excess_scale: float | None = None
    evidence: dict[str, float] = dataclasses.field(default_factory=dict)
    stopped_early: bool = False
    gap: float | None = None
    gap_error: float | None = None
    overlaps: list[float] = dataclasses.field(default_factory=list)
    lanczos_energy: float | None = None
    lanczos_error: float | None = None
    lanczos_variance: float | None = None
    extrapolated_energy: float | None = None
    extrapolated_error: float | None = None
    model: Any = dataclasses.field(default=None, repr=False)
    params: PyTree = dataclasses.field(default=None, repr=False)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    _trained: Any = dataclasses.field(default=None, repr=False, compare=False)

    def log_psi(self, configs: Array) -> Array:
        """The trained log ψ, sign rule included, of configurations of shape (..., sites)."""
        with jax.enable_x64(True):
            return chunked_apply(self.model, self.params, configs)

    def summary(self) -> dict[str, Any]:
        """The contents of result.json."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def _per_site(self, energy: Any, error: Any) -> str:
        return with_error(energy / self.n_sites, (error or 0.0) / self.n_sites)

    def lines(self, note: str | None = None) -> list[str]:
        """As they are printed: the figures, the warnings, any note, and last the verdict."""
        lines = [
            f"energy    {with_error(self.energy, self.error or 0.0)}",
            f"per site  {self._per_site(self.energy, self.error)}",
        ]
        further = [
            ("after a Lanczos step", self.lanczos_energy, self.lanczos_error),
            ("extrapolated to zero variance", self.extrapolated_energy, self.extrapolated_error),
        ]
        lines += [
            f"per site  {self._per_site(*x)} {name}" for name, *x in further if x[0] is not None
        ]
        if self.exact_energy is not None:
            scale = self.excess_scale or abs(self.exact_energy)
            relative = f"  (relative error {(self.energy - self.exact_energy) / (scale or 1):.1e})"
            lines.append(f"exact     {self.exact_energy:.10g}{relative if scale else ''}")
        if self.gap is not None:
            lines.append(f"gap       {with_error(self.gap, self.gap_error or 0)}")
        if self.stopped_early:
            lines.append(f"training stopped early, at step {self.steps}")
        if self.symmetry:
            lines.append(f"sector    {Symmetry(**self.symmetry)}")
        figures = {
            "V-score": self.v_score,
            "R-hat": self.r_hat,
            "autocorrelation time": self.autocorrelation_time,
            "acceptance": self.acceptance,
        }
        known = [f"{name} {value:#.3g}" for name, value in figures.items() if value is not None]
        lines.append(", ".join([f"variance  {self.variance:.3g}", *known]))
        lines += [f"warning: {warning}" for warning in self.warnings]
        if note:
            lines.append(note)
        if self.verdict:
            lines.append(f"verdict   {verdict_text(self.summary())}")
        return lines


def finite_or_none(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None
