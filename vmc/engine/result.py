"""What a run found."""

import dataclasses
import math
from typing import Any, Literal

import jax
from jaxtyping import Array, PyTree

from ansatz.derivatives.batched import chunked_apply
from vmc.storage.best_energy import EXACT, FIXED_NODE, best_energies
from vmc.support.formatting import verdict_text, with_error
from vmc.support.notebook import table_and_curve
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.symmetry.sector_survey import SECTOR_KEYS, sector_text

Verdict = Literal["converged", "approximate", "unconverged"]

CONVERGED_BELOW, APPROXIMATE_BELOW = 1e-3, 1e-2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What a run found, from fresh samples at its final parameters. What is not defined is None.

    energy, error: the total energy, and one standard error of the sampling. The error leaves out
        the distance from the trained state to the ground state.
    variance: of H.
    v_score: N·Var(H) / (E − E∞)², with E∞ = Tr H / dim, as in VarBench. The trace is over all
        sectors of Sᶻ, and keeps to any constraints and fixed numbers of particles.
    exact_energy: from a closed form, or where diagonalisation takes only seconds. It is the lowest
        in the run's sector with the quantum numbers that you named.
    r_hat: split R̂ of the final measurement. It is near 1 if all chains agree.
    autocorrelation_time: of the local energy, in sweeps. It is 1 for independent samples.
    acceptance: the share of the proposals that were accepted.
    n_sites, steps, devices: of the run.
    total_sz, particles, electrons, species: the sector that the run is in, as under [hamiltonian].
    symmetry: the sector that the state is projected on, as the keys of a config.
    resumed_from: the steps at which the run was resumed.
    warnings: sentences to read before you quote the energy.
    autocorrelation: of the local energy along the chains, at lags of 0 to 20 samples.
    verdict: "converged" if `excess` is under 10⁻³, "approximate" under 10⁻², else "unconverged".
    excess, excess_scale: an estimate of (E − E₀) / `excess_scale`, and that scale.
    evidence: such an estimate from each source. `excess` is the largest.
    stopped_early: whether early stopping or a callback ended the training.
    gap, gap_error, overlaps: of an excited state: its energy above the lowest earlier run, and
        |⟨φ|ψ⟩|² with each.
    lanczos_energy, lanczos_error, lanczos_variance: of (1 + αH)ψ at the best α, if that was asked.
        `energy` and the verdict stay those of the stored state.
    lanczos2_energy, lanczos2_error, lanczos2_variance: the same of (1 + αH + βH²)ψ, where resolved.
    extrapolated_energy, extrapolated_error: at zero variance, on the line through the last two
        states with a variance. It is no upper bound, and its error leaves out any curvature.
    gfmc_energy, gfmc_error, gfmc_kind: from Green's function Monte Carlo, guided by the trained
        state. Of the kind "exact" it is the ground state's, and of "fixed_node" an upper bound.
    model, params: the trained state. `model` includes the sign rule and the projection.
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
    total_sz: float | None = None
    particles: int | None = None
    electrons: int | list[int] | None = None
    species: list[int] | None = None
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
    lanczos2_energy: float | None = None
    lanczos2_error: float | None = None
    lanczos2_variance: float | None = None
    extrapolated_energy: float | None = None
    extrapolated_error: float | None = None
    gfmc_energy: float | None = None
    gfmc_error: float | None = None
    gfmc_kind: Literal["exact", "fixed_node"] | None = None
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

    def _figures(self) -> list[tuple[str, str]]:
        """Each with its label."""
        figures = [
            ("energy", with_error(self.energy, self.error or 0.0)),
            ("per site", self._per_site(self.energy, self.error)),
        ]
        projection = "by exact projection"
        projection = projection if self.gfmc_kind == "exact" else "with fixed nodes, an upper bound"
        best, error, method = best_energies([self.summary()])[0]
        is_first = method in (EXACT, FIXED_NODE)
        if is_first:
            figures = [
                ("energy", f"{with_error(best, error or 0.0)} {projection}"),
                ("per site", self._per_site(best, error)),
                ("trained", f"{figures[0][1]}, or {figures[1][1]} per site"),
            ]
        further = [
            (projection, None if is_first else self.gfmc_energy, self.gfmc_error),
            ("after a Lanczos step", self.lanczos_energy, self.lanczos_error),
            ("after two Lanczos steps", self.lanczos2_energy, self.lanczos2_error),
            ("extrapolated to zero variance", self.extrapolated_energy, self.extrapolated_error),
        ]
        figures += [
            ("per site", f"{self._per_site(*x)} {name}") for name, *x in further if x[0] is not None
        ]
        if self.exact_energy is not None:
            scale = self.excess_scale or abs(self.exact_energy)
            relative = f"  (relative error {(self.energy - self.exact_energy) / (scale or 1):.1e})"
            figures.append(("exact", f"{self.exact_energy:.10g}{relative if scale else ''}"))
        if self.gap is not None:
            figures.append(("gap", with_error(self.gap, self.gap_error or 0)))
        if self.stopped_early:
            figures.append(("training stopped early,", f"at step {self.steps}"))
        numbers = {key: getattr(self, key) for key in (*SECTOR_KEYS, "species")}
        sector = [sector_text(key, value) for key, value in numbers.items() if value is not None]
        if sector := sector + [str(Symmetry(**self.symmetry))] * bool(self.symmetry):
            figures.append(("sector", ", ".join(sector)))
        return figures

    def lines(self, note: str | None = None) -> list[str]:
        """As they are printed: the figures, the warnings, any note, and last the verdict."""
        lines = [f"{label:9} {text}" for label, text in self._figures()]
        sampling = {
            "V-score": self.v_score,
            "R-hat": self.r_hat,
            "autocorrelation time": self.autocorrelation_time,
            "acceptance": self.acceptance,
        }
        known = [f"{name} {value:#.3g}" for name, value in sampling.items() if value is not None]
        lines.append(", ".join([f"variance  {self.variance:.3g}", *known]))
        lines += [f"warning: {warning}" for warning in self.warnings]
        if note:
            lines.append(note)
        if self.verdict:
            lines.append(f"verdict   {verdict_text(self.summary())}")
        return lines

    def _repr_html_(self) -> str:
        rows = [*self._figures(), ("variance", f"{self.variance:.3g}")]
        if self.verdict:
            rows.append(("verdict", verdict_text(self.summary())))
        energies = [row["energy"] for row in self.history]
        return table_and_curve(rows, self.warnings, energies, self.exact_energy)


def finite_or_none(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None
