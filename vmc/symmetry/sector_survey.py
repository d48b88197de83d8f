"""What a search over the sectors of a conserved number has found. Nothing here needs JAX."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Method = Literal["a theorem", "diagonalisation", "DMRG", "short trials", "nothing"]

SECTOR_KEYS = ("total_sz", "particles", "electrons")


class Level(NamedTuple):
    """The lowest energy in a sector, and how far from the truth it may be."""

    sector: float | tuple[int, int]
    energy: float
    uncertainty: float


def sector_text(key: str, sector: Any) -> str:
    """As in a config, such as "electrons = [3, 2]"."""
    return f"{key} = {list(sector) if isinstance(sector, tuple | list) else format(sector, 'g')}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SectorSurvey:
    """key: the one under [hamiltonian] that names a sector. asked: what the user gave for it.

    narrowed: whether the run has another space than the Hamiltonian that the user gave.
    is_excited: whether the level that is sought lies above other runs.
    """

    asked: str
    method: Method
    lowest: float | tuple[int, int]
    levels: tuple[Level, ...] = ()
    narrowed: bool = False
    is_excited: bool = False
    key: str = "total_sz"

    def level(self, sector: Any) -> Level | None:
        return next((level for level in self.levels if level.sector == sector), None)

    def is_unmeasured(self, own: Any) -> bool:
        """Whether another sector lies lower, or may, by an amount that is not known."""
        return not self.levels and (self.method == "nothing" or own not in (None, self.lowest))

    def possible_gain(self, own: Any) -> float:
        """The most that another sector may lie below this one, as far as was looked."""
        here = self.level(own)
        if here is None or (self.method in ("a theorem", "diagonalisation") and own == self.lowest):
            return 0.0
        gains = [
            here.energy - other.energy + max(here.uncertainty, other.uncertainty)
            for other in self.levels
            if other is not here
        ]
        return max([0.0, *gains])

    def announcements(self, own: Any) -> Iterator[str]:
        """What a run in this sector prints before it trains, unless all is as one would think."""
        is_expected = self.method == "a theorem" and not self.narrowed
        if own == self.lowest and self.method != "nothing" and not is_expected:
            level = "next level" if self.is_excited else "lowest state"
            yield f"{sector_text(self.key, own)} holds the {level}, according to {self.method}"
        if self.levels:
            yield from (f"warning: {warning}" for warning in self.warnings(own))

    def warnings(self, own: Any) -> Iterator[str]:
        """For a state in this sector."""
        if own is None:
            return
        start = f"This energy is for {sector_text(self.key, own)}"
        if own != self.lowest:  # Only a stored run can be there, as it keeps its sector.
            lowest = self.level(self.lowest)
            about = "about " if lowest and lowest.uncertainty else ""
            depth = f", at {about}{lowest.energy:.{4 if about else 10}g}" if lowest else ""
            yield (
                f"{start}, which the run began in. According to {self.method}, "
                f"{sector_text(self.key, self.lowest)} lies lower{depth}. Run again in a new "
                f"folder, with {self.key} left out."
            )
        elif self.method == "nothing":
            yield (
                f"{start}. Whether another sector holds the level stays open. Set {self.key} to "
                "each likely value in turn, and compare."
            )
        elif self.possible_gain(own):
            rival = min((x for x in self.levels if x.sector != own), key=lambda x: x.energy)
            yield (
                f"{start}. Whether {sector_text(self.key, rival.sector)} lies lower stays open, "
                f"as {self.method} cannot tell them apart. Set {self.key} to each in turn, and "
                "compare."
            )
