"""How fermions displace the bosons beside them.

With H = Σ [ωᵢ b†ᵢbᵢ + Fᵢ b†ᵢ + h.c.] and F a function of the fermions' numbers, bosons that follow
at once have ⟨bᵢ⟩ = −Fᵢ/ωᵢ. That leaves the fermions the attraction −Σ |Fᵢ|²/ωᵢ.
"""

import numpy as np

from vmc.operators.algebra import Operator, Term, total

DIAGONAL = {"n", "n_up", "n_down", "Sz"}


class CoherentShifts:
    """shifts: −Fᵢ/ωᵢ on each site, as an operator of the fermions."""

    def __init__(self, operator: Operator, sites: int) -> None:
        self._of_fermions, self._frequencies = list[Term](), np.zeros(sites)
        forces: list[list[Term]] = [[] for _ in range(sites)]
        for coupling, factors in operator.terms:
            own = sorted(factor for factor in factors if factor[0] in ("b", "bdag"))
            others = tuple(factor for factor in factors if factor not in own)
            if not own:
                self._of_fermions.append(Term(coupling, factors))
                continue
            site = own[0][1]
            if own == [("b", site), ("bdag", site)] and not others:
                self._frequencies[site] += coupling.real
            elif own == [("bdag", site)] and {symbol for symbol, _ in others} <= DIAGONAL:
                forces[site].append(Term(coupling, others))
        self.shifts = [
            Operator(force) * (-1 / frequency if frequency > 0 else 0)
            for force, frequency in zip(forces, self._frequencies.tolist(), strict=True)
        ]

    def without_bosons(self) -> Operator:
        each = zip(self.shifts, self._frequencies.tolist(), strict=True)
        attraction = total(-frequency * shift.dagger() @ shift for shift, frequency in each)
        return Operator(self._of_fermions) + attraction
