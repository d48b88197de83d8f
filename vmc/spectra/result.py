"""A spectrum: its poles, its gaps and its broadened map."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from vmc.observables.estimates import Estimate, plain
from vmc.support.formatting import with_error

MOST_PRINTED = 40


class Poles(NamedTuple):
    """Those at one point, in order of frequency.

    omega_error: one standard error of the sampling and `shift`, added in quadrature.
    shift: how far the pole moved when the basis last grew.
    """

    omega: np.ndarray
    omega_error: np.ndarray
    weight: np.ndarray
    weight_error: np.ndarray
    shift: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Spectrum:
    """S(ω) = Σₙ |⟨n|A|0⟩|² δ(ω − Eₙ + E₀), for an operator A at each wave vector or site.

    Lists and arrays have an entry for each of those points. Estimates are pairs (value, error).

    operator: its name.
    wave_vectors, sites: the Cartesian q of each point, or else its site. The other is None.
    poles: for each point the arrays `omega`, `omega_error`, `weight`, `weight_error` and `shift`.
    weight: that of all poles at a point.
    elastic: the weight at ω = 0, which no pole holds.
    gap: the lowest pole's frequency, or NaN if there is none. For A(k, ω) it is the distance from
        the Fermi level to the nearest pole.
    fermi_level: for A(k, ω), the middle between the lowest addition and the highest removal.
    frequencies, broadened: a grid, and the spectrum on it, with axes (point, frequency).
    broadening: the standard deviation of the Gaussian that each pole has there.
    method: "lanczos" for Lanczos steps on the exact state of a small cluster, or "sampled" for a
        basis of excitations on the trained state.
    basis_size, samples: the most Lanczos steps or operators, and the samples of the state.
    is_settled: whether the lowest and the strongest poles stopped moving as the basis grew.
    sum_rules: the largest relative miss of each, by name.
    warnings: sentences to read before you quote any of these.
    step: at which the run's training ended.
    """

    operator: str
    wave_vectors: np.ndarray | None
    sites: list[int] | None
    poles: list[Poles]
    weight: Estimate
    elastic: Estimate
    gap: Estimate
    fermi_level: float | None
    frequencies: np.ndarray
    broadened: Estimate
    broadening: float
    method: Literal["lanczos", "sampled"]
    basis_size: int
    samples: int
    is_settled: bool
    sum_rules: dict[str, float]
    warnings: list[str]
    step: int
    # The corners of the path through the zone, by their labels, and the points along it.
    path: dict[str, Any] | None = None

    def summary(self) -> dict[str, Any]:
        """The contents of spectrum.json."""
        content = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del content["frequencies"], content["broadened"]
        for name in ("weight", "elastic", "gap"):
            content[name] = {
                "value": plain(content[name].value),
                "error": plain(content[name].error),
            }
        poles = [{name: plain(x) for name, x in own._asdict().items()} for own in self.poles]
        return content | {"wave_vectors": plain(self.wave_vectors), "poles": poles}

    def lines(self) -> list[str]:
        how = f"in a basis of {self.basis_size:,} operators, from {self.samples:,} samples"
        if self.method == "lanczos":
            how = f"by up to {self.basis_size} Lanczos steps from the exact state"
        lines = [f"the spectrum of {self.operator}, {how}"]
        rows = list(self._rows())
        shown = rows[: 1 + MOST_PRINTED]
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
        lines += [f"and {len(rows) - len(shown)} more"] if rows != shown else []
        lines += ["rows that equal an earlier one are left out"] * (len(rows) <= len(self.poles))
        if self.fermi_level is not None:
            lines.append(f"the Fermi level is at ω = {round(self.fermi_level, 9) + 0:.5g}")
        misses = ", ".join(f"{name} {miss:.1%}" for name, miss in self.sum_rules.items())
        lines.append(f"the sum rules are missed by at most: {misses}")
        lines += ["the lowest and the strongest poles have settled"] if self.is_settled else []
        return lines + [f"warning: {warning}" for warning in self.warnings]

    def _rows(self) -> Iterator[list[str]]:
        """Of the points that a symmetry makes equal, only the last."""
        where = "site" if self.wave_vectors is None else "q/π"
        yield [where, "gap", "strongest pole", "its share", "weight", "elastic"]
        rows = {}
        for point in self._in_order():
            own, weight = self.poles[point], self.weight.value[point]
            cells = ["", "", ""]
            if len(own.omega):
                best = own.weight.argmax()
                gap = _text(self.gap.value[point], self.gap.error[point])
                strongest = _text(own.omega[best], own.omega_error[best])
                cells = [gap, strongest, f"{own.weight[best] / weight:.0%}"]
            cells += [_text(x.value[point], x.error[point]) for x in (self.weight, self.elastic)]
            rows[tuple(cells)] = self._label(point)
        yield from ([label, *cells] for cells, label in rows.items())

    def _in_order(self) -> list[int]:
        if self.wave_vectors is None:
            return list(range(len(self.poles)))
        lengths = np.linalg.norm(self.wave_vectors, axis=1).round(6)
        return np.lexsort([*self.wave_vectors.T[::-1], lengths]).tolist()

    def _label(self, point: int) -> str:
        if self.wave_vectors is None:
            return str((self.sites or [])[point])
        return ", ".join(f"{round(x / np.pi, 9) + 0:.3g}" for x in self.wave_vectors[point])

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def _text(value: float, error: float) -> str:
    return with_error(value, error) if error > 1e-5 * abs(value) else f"{round(value, 12) + 0:.5g}"
