"""The search for the sector that holds the lowest state, of a number that H conserves."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from vmc.exact.diagonalization import (
    ExactState,
    check_size,
    exact_energy,
    levels,
    lowest_level,
    needs_symmetries,
)
from vmc.exact.sector_theorems import DEGENERATE, sectors_left
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import as_hamiltonian
from vmc.operators.on_lattice import ONE_SECTOR, LatticeHamiltonian, with_open_sector
from vmc.operators.protocol import AnyHamiltonian, Charge
from vmc.support import activity
from vmc.support.checks import validate
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.symmetry.sector_survey import Level, Method, SectorSurvey, sector_text

# Pairs of particles or of magnons can make every other sector a local minimum.
REACH = 2
MOST_STORED_AMPLITUDES = 2**28


class Estimate(NamedTuple):
    """Of the energy of a level."""

    energy: float
    uncertainty: float = 0.0


class SectorSearch:
    """The levels that have been looked at so far.

    symmetry: the quantum numbers that the level must have.
    is_excited: whether it is to lie above other states.
    """

    def __init__(
        self, hamiltonian: LatticeHamiltonian, symmetry: Symmetry, is_excited: bool = False
    ) -> None:
        self.hamiltonian, self.symmetry, self._is_excited = hamiltonian, symmetry, is_excited
        self.sectors = sectors_left(hamiltonian, not (symmetry.asked or is_excited))
        if symmetry.spin_inversion != "none" and hamiltonian.sector_key == "total_sz":
            self.sectors = [hamiltonian.smallest_sz]  # No other has that quantum number.
        self._points = np.reshape(self.sectors, (len(self.sectors), -1))
        self._levels: dict[Charge, Level] = {}
        self._refusals: list[InputError] = []

    @property
    def is_settled(self) -> bool:
        """Whether a theorem has left only one sector."""
        return len(self.sectors) == 1

    @property
    def largest(self) -> LatticeHamiltonian:
        """H in about the largest sector, which is the one in the middle."""
        middle = self._points.mean(axis=0)
        if self.hamiltonian.sector_key == "total_sz":
            middle = np.zeros(1)
        elif self._points.shape[1] == 2:
            middle[:] = middle.mean()
        return self.hamiltonian.in_sector(self.nearest(middle))

    def nearest(self, numbers: Any) -> Charge:
        return self.sectors[np.linalg.norm(self._points - numbers, axis=1).argmin()]

    def exactly(self, hamiltonian: LatticeHamiltonian) -> Estimate:
        """A large sector is left as soon as it is sure to lie above one that is known exactly."""
        known = (level.energy for level in self._levels.values() if not level.uncertainty)
        return Estimate(exact_energy(hamiltonian, self.symmetry, min(known, default=math.inf)))

    def look_at(
        self, sectors: Iterable[Charge], estimate: Callable[[LatticeHamiltonian], Estimate]
    ) -> None:
        for sector in sectors:
            if sector not in self._levels:
                name = sector_text(self.hamiltonian.sector_key, sector)
                activity.doing(f"looking for the lowest state with {name}")
                narrowed = self.hamiltonian.in_sector(sector)
                found = estimate(narrowed) if self.has_symmetry(narrowed) else Estimate(math.inf)
                self._levels[sector] = Level(sector, *found)

    def has_symmetry(self, hamiltonian: LatticeHamiltonian) -> bool:
        """Whether a sector has any state with the quantum numbers."""
        try:
            Symmetries(hamiltonian, [self.symmetry]).sector(self.symmetry)
        except InputError as refusal:
            self._refusals.append(refusal)
            return False
        return True

    def descend(self, estimate: Callable[[LatticeHamiltonian], Estimate]) -> None:
        """Walk downhill in strides that double, until no sector nearby is lower."""
        before = None
        while (here := self._lowest_found().sector) != before:
            stride = np.subtract(here, here if before is None else before)
            while stride.any():
                self.look_at([ahead := self.nearest(here + stride)], estimate)
                if ahead == here or self._lowest_found().sector != ahead:
                    break
                here, stride = ahead, 2 * stride
            is_near = abs(self._points - here).sum(axis=1) <= REACH
            self.look_at([self.sectors[k] for k in np.flatnonzero(is_near)], estimate)
            before = here

    def look_closer(self, estimate: Callable[[LatticeHamiltonian], Estimate], most: int) -> None:
        """Estimate a few levels anew, from the lowest up, while they are too close to tell."""
        rough = {level.sector for level in self._levels.values() if level.uncertainty}
        for _ in range(most):
            lowest = self._lowest_found()
            close = [
                level.sector
                for level in sorted(self._levels.values(), key=lambda level: level.energy)
                if level.energy - lowest.energy < max(level.uncertainty, lowest.uncertainty)
            ]
            if len(close) < 2 or not (waiting := [each for each in close if each in rough]):
                return
            rough.remove(waiting[0])
            del self._levels[waiting[0]]
            self.look_at(waiting[:1], estimate)

    def _lowest_found(self) -> Level:
        """Of equally low levels, that of the first sector."""
        levels = [self._levels[sector] for sector in self.sectors if sector in self._levels]
        floor = min(level.energy for level in levels) + DEGENERATE * self.hamiltonian.energy_scale
        if floor == math.inf and self._refusals:
            raise self._refusals[0]
        return next(level for level in levels if level.energy <= floor)

    def _likeliest(self) -> Charge:
        """If H is even under s → −s, a polarised state has to be lower beyond any doubt."""
        lowest, first = self._lowest_found(), self._levels.get(self.sectors[0])
        if first and self.hamiltonian.is_even:
            error = max(first.uncertainty, lowest.uncertainty)
            return first.sector if first.energy - lowest.energy < error else lowest.sector
        return lowest.sector

    def survey(self, method: Method) -> SectorSurvey:
        """What has been found. With nothing looked at, the first sector stands."""
        lowest = self._likeliest() if self._levels else self.sectors[0]
        return SectorSurvey(
            key=self.hamiltonian.sector_key,
            asked=self.hamiltonian.left_open or "default",
            method=method,
            lowest=lowest,
            levels=tuple(sorted(x for x in self._levels.values() if x.energy < math.inf)),
            narrowed=lowest != self.hamiltonian.sector,
            is_excited=self._is_excited,
        )

    def exact_survey(
        self, estimate: Callable[[LatticeHamiltonian], Estimate] | None = None
    ) -> SectorSurvey:
        """By a theorem, or else by diagonalising every sector."""
        if self.is_settled:
            return self.survey("a theorem")
        try:
            if estimate or not needs_symmetries(self.largest):
                check_size(self.largest)
        except InputError as error:
            key = self.hamiltonian.sector_key
            raise InputError(
                f"To find the lowest sector, all are diagonalised. {error} Or give {key} a number."
            ) from None
        self.look_at(self.sectors, estimate or self.exactly)
        return self.survey("diagonalisation")


class GroundState(ExactState):
    """An exact state with the numbers that are fixed in it, named as under [hamiltonian]."""

    total_sz: float | None = None
    particles: int | None = None
    electrons: int | list[int] | None = None


def diagonalize(
    hamiltonian: AnyHamiltonian | Operator, symmetry: Symmetry | None = None
) -> GroundState:
    """The exact ground state, with its `energy`, its `amplitudes` and the matching `configs`.

    If a conserved number is left open, it is that of the lowest sector, which its `total_sz`,
    `particles` or `electrons` names. Only `total_sz = "any"` keeps the configurations of all.

    symmetry: asks for the lowest state with these quantum numbers.
    """
    hamiltonian = as_hamiltonian(hamiltonian)
    named = validate("symmetry", symmetry or Symmetry(), Symmetry).named
    conserving = with_open_sector(hamiltonian)
    if conserving and conserving.requested_sz != "any" and not joins_sectors(conserving, named):
        if needs_symmetries(conserving):  # They would give its energy, but not its amplitudes.
            check_size(conserving)
        hamiltonian = conserving.in_sector(SectorSearch(conserving, named).exact_survey().lowest)
    state = GroundState(*lowest_level(hamiltonian, named))
    vars(state).update(cast(LatticeHamiltonian, hamiltonian).sector_keys)
    return state


def joins_sectors(hamiltonian: LatticeHamiltonian, symmetry: Symmetry) -> bool:
    """Whether, with "any", a named spin inversion asks for a state of two opposite sectors."""
    return hamiltonian.left_open not in ONE_SECTOR and symmetry.spin_inversion != "none"


def lowest_energies(hamiltonian: AnyHamiltonian, symmetry: Symmetry, count: int) -> list[float]:
    """Of all sectors that are left open, with each as often as it is degenerate.

    With full rotation symmetry and no total_sz, one sector holds them all, and each multiplet once.
    """
    spaces, found = [hamiltonian], list[float]()
    if (conserving := with_open_sector(hamiltonian)) and not joins_sectors(conserving, symmetry):
        search = SectorSearch(conserving, symmetry, is_excited=True)
        is_enough = search.is_settled and conserving.left_open in ONE_SECTOR
        check_size(search.largest)
        narrowed = map(conserving.in_sector, search.sectors if is_enough else conserving.sectors())
        spaces = [*filter(search.has_symmetry, narrowed)]
    amplitudes = count * max(each.space.dimension for each in spaces)
    if MOST_STORED_AMPLITUDES < amplitudes < math.inf:
        raise InputError(
            f"{count} levels are past the limit of {MOST_STORED_AMPLITUDES:,} for levels × states. "
            "Ask for fewer."
        )
    for space in spaces:
        for level in itertools.islice(levels(space, symmetry), count):
            if len(found) == count and level.energy >= found[-1]:
                break
            found = sorted([*found, level.energy])[:count]
    return found
