"""What a measurement returns, and observables.json."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from vmc.support.formatting import with_error
from vmc.support.tables import Table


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
            text, exact = f"{self.value:.6g} ± {self.error:.2g}", self.exact
        else:
            text, exact = with_error(self.value, self.error), self.exact
        return text if exact is None else f"{text}  (exact {np.round(exact, 12) + 0:.8g})"


@dataclasses.dataclass(frozen=True, repr=False)
class Observables(Mapping[str, Estimate]):
    """Estimates by name.

    about: what labels their entries: `positions`, `bonds`, `wave_vectors`, `region`.
    """

    _estimates: dict[str, Estimate]
    about: Table
    samples: int
    warnings: list[str]

    def __getitem__(self, name: str) -> Estimate:
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def __repr__(self) -> str:
        width = max(map(len, self))
        lines = [f"{name:{width}}  {estimate}" for name, estimate in self.items()]
        lines += [f"from {self.samples:,} samples"] if self.samples else []
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def as_json(observables: Observables, step: int, earlier: Table | None) -> Table:
    """What was measured earlier on the same state stays, unless it was measured again."""
    if not earlier or earlier["step"] != step:
        earlier = {"observables": {}}
    shared = {"samples": observables.samples, "warnings": observables.warnings}
    entries = {
        name: {key: _plain(part) for key, part in estimate._asdict().items()} | shared
        for name, estimate in observables.items()
    }
    entries = earlier["observables"] | entries
    return earlier | {"step": step, **observables.about, "observables": entries}


def _plain(value: Any) -> Any:
    """JSON has no NaN and no complex numbers."""
    if value is None:
        return None
    if np.iscomplexobj(value):
        return [_plain(value.real), _plain(value.imag)]
    return np.where(np.isfinite(value), value, np.array(None)).tolist()
