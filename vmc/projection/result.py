"""What a projection found, and gfmc.json."""

import dataclasses
from typing import Any, Literal

from vmc.observables.estimates import Observables, plain
from vmc.support.formatting import with_error

GUIDES = {
    "state": "the trained state",
    "mended": "the trained state, with any zeros filled in",
    "jastrow": "a Jastrow factor fitted to the trained state",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GFMCResult:
    """What Green's function Monte Carlo found.

    energy, error: the total energy, and one standard error. That allows for the finite number of
        walkers, and for the finite time.
    kind: "exact" if H is proven to have no sign problem. The energy is then the ground state's.
        Otherwise it is "fixed_node", and the energy is an upper bound.
    observables: pure estimates by forward walking, as a mapping like that of `measure`. Under fixed
        node they are those of the effective Hamiltonian.
    warnings: sentences to read before you quote any of these.
    is_controlled: whether the bias is under control. If not, a warning says why.
    guide: "state" for the trained state, "mended" for the same with any zeros filled in, or
        "jastrow" for a Jastrow factor that is fitted to it.
    walkers, hops: their number, and all the hops that they made.
    time, lag: the imaginary time that the energy is a mean over, and the longest of forward
        walking.
    ancestors: the effective number that the walkers have, one lag earlier.
    population_bias: what the finite number of walkers had added to the energy. It is removed.
    n_sites, step: of the run, and the step at which its training ended.
    """

    energy: float
    error: float
    kind: Literal["exact", "fixed_node"]
    observables: Observables
    warnings: list[str]
    is_controlled: bool
    guide: str
    walkers: int
    hops: int
    time: float
    lag: float
    ancestors: float
    population_bias: float
    n_sites: int
    step: int

    def summary(self) -> dict[str, Any]:
        """The contents of gfmc.json."""
        content = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        found = content.pop("observables")
        entries = {k: {"value": plain(x.value), "error": plain(x.error)} for k, x in found.items()}
        return content | {"symmetry": found.symmetry, **found.about, "observables": entries}

    def lines(self) -> list[str]:
        is_exact = self.kind == "exact"
        meaning = "exact projection" if is_exact else "fixed-node projection, an upper bound"
        lines = [
            f"energy    {with_error(self.energy, self.error)}  ({meaning})",
            f"per site  {with_error(self.energy / self.n_sites, self.error / self.n_sites)}",
            f"{self.walkers:,} walkers over an imaginary time of {self.time:.3g}, guided by "
            f"{GUIDES[self.guide]}",
        ]
        if self.observables:
            whose = "the ground state" if is_exact else "the fixed-node Hamiltonian's ground state"
            lines.append(
                f"in {whose}, by forward walking for a time of up to {self.lag:.3g}, from "
                f"{self.ancestors:.0f} ancestors:"
            )
            lines += [f"  {name:24}{estimate}" for name, estimate in self.observables.items()]
            lines += [f"symmetry: {sentence}" for sentence in self.observables.symmetry]
        return lines + [f"warning: {warning}" for warning in self.warnings]

    def __repr__(self) -> str:
        return "\n".join(self.lines())
