"""What a measurement returns, and observables.json."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from vmc.storage.folder import SUSCEPTIBILITY
from vmc.support.formatting import with_error
from vmc.support.tables import Table

# Every symmetry of H keeps these, so they need no label.
INVARIANT = tuple(
    state + name for state in ("", "lanczos_", "lanczos2_") for name in ("energy", "variance")
)


class Estimate(NamedTuple):
    """A number or an array, with one standard error of the sampling.

    exact: in the exact eigenstate, or None where that is out of reach.
    """

    value: Any
    error: Any
    exact: Any = None

    def __str__(self) -> str:
        if np.ndim(self.value):
            return f"{list(self.value.shape)} values, errors up to {self.error.max():.1e}"
        if np.iscomplexobj(self.value):
            text = f"{self.value:.6g} ± {self.error:.2g}"
        else:
            text = with_error(self.value, self.error)
        return text if self.exact is None else f"{text}  (exact {np.round(self.exact, 12) + 0:.8g})"


@dataclasses.dataclass(frozen=True, repr=False)
class Observables(Mapping[str, Estimate]):
    """Estimates by name, as means over the symmetries of H where they have any.

    about: what labels their entries: `positions`, `bonds`, `wave_vectors`, `region`.
    own: the same in the trained state itself, which may break those symmetries.
    averaged: the names of the means. The others are the state's own.
    symmetry: sentences on what is averaged over, and on what the state breaks.
    """

    _estimates: dict[str, Estimate]
    about: Table
    samples: int
    warnings: list[str]
    own: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    averaged: frozenset[str] = frozenset()
    symmetry: list[str] = dataclasses.field(default_factory=list)

    def __getitem__(self, name: str) -> Estimate:
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        lines = [f"{name:{width}}  {x}{self._label(name)}" for name, x in self.items()]
        lines += [f"from {self.samples:,} samples"] if self.samples else []
        lines += [f"symmetry: {sentence}" for sentence in self.symmetry]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])

    def with_estimate(self, name: str, estimate: Estimate, warnings: list[str]) -> "Observables":
        """With one more number, which every symmetry of H keeps."""
        return dataclasses.replace(
            self,
            _estimates=self._estimates | {name: estimate},
            own=self.own | {name: estimate},
            warnings=list(dict.fromkeys(self.warnings + warnings)),
        )

    def _label(self, name: str) -> str:
        if name in INVARIANT or name.startswith(SUSCEPTIBILITY) or not self.symmetry:
            return ""
        if name not in self.averaged:
            return "  [the state's own]"
        own, mean = self.own[name], self[name]
        if np.ndim(own.value):
            return ""
        differs = abs(own.value - mean.value) > 3 * np.hypot(own.error, mean.error) + 1e-9
        return f"  [the state's own: {own._replace(exact=None)}]" if differs else ""


def as_json(observables: Observables, step: int, earlier: Table | None) -> Table:
    """What was measured earlier on the same state stays, unless it was measured again.

    Each entry says for itself whether it is `averaged`. One that does not say is the state's own.
    """
    if not earlier or earlier["step"] != step:
        earlier = {"observables": {}}
    entries = dict(earlier["observables"])
    for name, estimate in observables.items():
        is_mean = name in observables.averaged
        entries[name] = _entry(estimate) | {"averaged": is_mean}
        if is_mean:
            own = _entry(observables.own[name])
            entries[name] |= {"own": own, "symmetry": observables.symmetry}
        entries[name] |= {"samples": observables.samples, "warnings": observables.warnings}
    return earlier | {"step": step, **observables.about, "observables": entries}


def _entry(estimate: Estimate) -> Table:
    return {key: plain(part) for key, part in estimate._asdict().items()}


def plain(value: Any) -> Any:
    """JSON has no NaN and no complex numbers."""
    if value is None:
        return None
    if np.iscomplexobj(value):
        return [plain(value.real), plain(value.imag)]
    return np.where(np.isfinite(value), value, np.array(None)).tolist()
