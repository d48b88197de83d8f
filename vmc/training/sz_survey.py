"""What a search over the sectors of total Sᶻ has found. Nothing here needs JAX."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from vmc.spaces.spins import SpinSpace

Method = Literal["a theorem", "diagonalisation", "short trials", "nothing"]


class Level(NamedTuple):
    """The lowest energy at a total Sᶻ, and how far from the truth it may be."""

    total_sz: float
    energy: float
    uncertainty: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class SzSurvey:
    """asked: what total_sz was. narrowed: whether the run was moved into a sector that was found.

    is_excited: whether the level of the run's own sector is one above other runs.
    """

    asked: Literal["default", "any", "lowest"]
    method: Method
    lowest: float
    levels: tuple[Level, ...] = ()
    narrowed: bool = False
    is_excited: bool = False

    def level(self, total_sz: float) -> Level | None:
        return next((level for level in self.levels if level.total_sz == total_sz), None)

    def is_unmeasured(self, own: float | None) -> bool:
        """Whether another sector lies lower, or may, by an amount that is not known."""
        return not self.levels and (self.method == "nothing" or own not in (None, self.lowest))

    def possible_gain(self, own: float) -> float:
        """The most that another sector may lie below this one, as far as was looked."""
        here = self.level(own)
        if here is None or (self.method != "short trials" and own == self.lowest):
            return 0.0
        gains = (
            here.energy - other.energy + max(here.uncertainty, other.uncertainty)
            for other in self.levels
            if other is not here
        )
        return max(0.0, *gains)

    def announcements(self, space: "SpinSpace") -> Iterator[str]:
        """What a run prints before it trains."""
        if self.narrowed and not self.is_excited:
            yield f"total_sz = {self.lowest:g} is the lowest sector, according to {self.method}"
        for warning in self.warnings(space):
            yield f"warning: {warning}"

    def warnings(self, space: "SpinSpace") -> Iterator[str]:
        """For a state in this space."""
        own, highest = space.total_sz, space.highest_sz
        if own is None:
            return
        here, lowest = self.level(own), self.level(self.lowest)
        origin = "the default" if self.asked == "default" else "the lowest that was found"
        start = f"This energy is for total_sz = {own:g}, {origin}"
        is_lower = own != self.lowest
        if self.method == "short trials" and here and lowest:
            is_lower = here.energy - lowest.energy > max(here.uncertainty, lowest.uncertainty)
        if self.is_excited:
            stay = f"or set total_sz = {own:g} to stay here."
            if is_lower and lowest:
                yield (
                    f"{start}. The next level lies at total_sz = {self.lowest:g}, at "
                    f"{lowest.energy:.10g}. Run that sector with no [excited], {stay}"
                )
            elif self.method == "nothing":
                yield (
                    f"{start}. Whether the next level has another total_sz stays open. Run the "
                    f"sectors beside this one with no [excited], {stay}"
                )
        elif is_lower:
            about = "about " if lowest and lowest.uncertainty else ""
            depth = f", at {about}{lowest.energy:.{4 if about else 10}g}" if lowest else ""
            is_polarised = abs(self.lowest) == highest
            rival_name = (
                "the fully polarised state" if is_polarised else f"total_sz = {self.lowest:g}"
            )
            yield (
                f"{start}. According to {self.method}, {rival_name} lies lower{depth}. Set "
                f'total_sz = "lowest" for the lowest state, or total_sz = {own:g} to stay here.'
            )
        elif self.method == "nothing":
            yield (
                f"{start}. Whether another sector lies lower stays open, as the run is too short "
                f'for trials. Set total_sz = "lowest" to search, or {own:g} to stay.'
            )
        elif self.possible_gain(own):
            rival = min((x for x in self.levels if x is not here), key=lambda x: x.energy)
            yield (
                f"{start}. Whether total_sz = {rival.total_sz:g} lies lower stays open, as short "
                "trials cannot tell them apart. Set total_sz to each in turn, and compare."
            )
