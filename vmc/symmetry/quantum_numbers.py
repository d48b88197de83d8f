"""Symmetry settings, and the sectors of a Hamiltonian that they stand for."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Annotated, Any, Literal, cast

import numpy as np
from pydantic import Field

from vmc.lattices.crystal import cell_count, cells_within
from vmc.lattices.point_group import point_operations
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.support.checks import NUMBER, Settings, Whole, pick
from vmc.support.errors import InputError
from vmc.symmetry.groups import Group, Sector, as_element

Sign = Annotated[Literal[1, -1], NUMBER, "1 or -1"]
Turn = Annotated[str, Field(pattern=r"^-?\d{1,4}/[1-9]\d{0,3}$")]
Momentum = Annotated[list[Whole] | Whole, "a whole number n for each periodic axis, for k = 2πn/L"]
Eigenvalues = Annotated[
    dict[str, Sign | Turn],
    'a table of eigenvalues, such as {rotation_90 = "1/4"} for exp(−2πi/4) or {mirror_0 = -1}',
]

FLIP = "spin_inversion"
CHOICES_SHOWN = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Symmetry(Settings):
    """The quantum numbers to project on. "auto" leaves one to the run, and "none" does not project.

    momentum: a whole number n for each periodic axis, with k·T = 2πn for that axis's period T.
        Moving every spin by a multiplies ψ by exp(−i k·a).
    point_group: "trivial" for +1 under all operations that keep the momentum. Or eigenvalues by
        name, such as {rotation_90 = "1/4", mirror_0 = -1}, where "p/q" is exp(−2πi p/q).
    spin_inversion: 1 or −1, the eigenvalue under s → −s. For electrons it swaps c↑ and c↓.
    """

    momentum: Literal["auto", "none"] | Momentum = "none"
    point_group: Literal["auto", "none", "trivial"] | Eigenvalues = "none"
    spin_inversion: Literal["auto", "none"] | Sign = "none"

    def __str__(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, dict):
                return "{" + ", ".join(f"{key} = {text(v)}" for key, v in value.items()) + "}"
            return json.dumps(value)

        return ", ".join(f"{key} = {text(value)}" for key, value in self.asked.items()) or "none"

    @property
    def asked(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value != "none"}

    @property
    def named(self) -> "Symmetry":
        """Without what is left to the run."""
        return Symmetry(**{key: value for key, value in self.asked.items() if value != "auto"})

    @classmethod
    def open_in(cls, keys: Iterable[str]) -> "Symmetry":
        """With these keys left to the run."""
        left: dict[str, Any] = dict.fromkeys(keys, "auto")
        return cls(**left)

    @classmethod
    def of(cls, sector: Sector) -> "Symmetry":
        """The settings that name a sector."""
        labels = dict(sector.labels)
        momentum = labels.pop("momentum", "none")
        values: Any = {name: {0: 1, 0.5: -1}.get(turn, str(turn)) for name, turn in labels.items()}
        flip = values.pop(FLIP, "none")
        return cls(momentum=momentum, point_group=values or "none", spin_inversion=flip)


class Symmetries:
    """Those of a Hamiltonian's symmetries that any of some settings ask for, as one group."""

    def __init__(self, hamiltonian: AnyHamiltonian, settings: Iterable[Symmetry]) -> None:
        asked = {key for symmetry in settings for key in symmetry.asked}
        crystal = particles = None
        if on_sites := on_lattice(hamiltonian):
            crystal, particles = on_sites.crystal, on_sites.particle_images
            self._flip = as_element(*on_sites.space.spin_reversal)
        elif asked:
            raise InputError(f"{min(asked)} is a symmetry of spins, and there are none. Remove it.")
        self.hamiltonian: Any = hamiltonian
        self._crystal = crystal
        self._shifts, self._operations = [], {}
        if crystal and "momentum" in asked:
            self._shifts = [as_element(crystal.translation(edge)) for edge in self._edges]
        if crystal and "point_group" in asked:
            operations = point_operations(cast(Any, hamiltonian.lattice).crystal).items()
            self._operations = {name: self._best_centred(each) for name, each in operations}
        self.point_group = [name for name, op in self._operations.items() if not self._breaker(op)]
        generators = [] if "momentum" not in asked or self._why_no_momentum else self._shifts[:]
        generators += [self._operations[name] for name in self.point_group]
        generators += [self._flip] if FLIP in asked and not self._why_no_flip else []
        self.group = Group(hamiltonian.space.n_sites, generators, particles)

    def _breaker(self, element: np.ndarray) -> str | None:
        return self.hamiltonian.changed_by(element[:-2], element[-1] < element[-2])

    @property
    def _edges(self) -> np.ndarray:
        """The shortest translations that keep H, or else those of the lattice."""
        assert self._crystal
        repeat = self.hamiltonian.repeat
        edges = np.eye(len(self._crystal.periods), dtype=int) if repeat is None else repeat
        return edges[self._crystal.periodic]

    def _best_centred(self, permutation: np.ndarray) -> np.ndarray:
        """A point operation, followed by a shift within H's own cell if only then it keeps H."""
        assert self._crystal
        repeat, periodic = self.hamiltonian.repeat, self._crystal.periodic
        permutation = self.hamiltonian.space.on_modes(permutation)
        shifts: Any = [] if repeat is None else np.unique(cells_within(repeat) * periodic, axis=0)
        shifted = (self._crystal.translation(shift)[permutation] for shift in shifts)
        options = map(as_element, itertools.chain([permutation], shifted))
        return next((each for each in options if not self._breaker(each)), as_element(permutation))

    @functools.cached_property
    def _why_no_momentum(self) -> str | None:
        if not self._shifts:
            return "the lattice has no periodic axis"
        breaker = next(filter(None, map(self._breaker, self._shifts)), None)
        return breaker and f"{breaker} breaks the translations"

    @functools.cached_property
    def _why_no_flip(self) -> str | None:
        if reason := self.hamiltonian.space.why_no_spin_reversal:
            return reason
        return (breaker := self._breaker(self._flip)) and f"{breaker} breaks it"

    def sector(self, symmetry: Symmetry) -> Sector:
        """The sector of the quantum numbers that are named."""
        sector = self._named(symmetry.named)
        if len(sector.members) > 1 and sector.is_empty(self.hamiltonian.space):
            raise self.refusal(symmetry, f"holds no state of {self.hamiltonian.space}")
        return sector

    def refinements(self, symmetry: Symmetry) -> list[Sector]:
        """The sectors that "auto" chooses among. Some may be empty."""
        sectors = [self._named(symmetry.named)]
        if symmetry.momentum == "auto" and not self._why_no_momentum:
            moving = (self._with_momentum(sectors[0], n) for n in cells_within(self._torus.T))
            # If H has a larger cell, several momenta name one sector. The first is kept.
            distinct: dict[bytes, Sector] = {}
            for sector in filter(None, moving):
                distinct.setdefault((sector.characters.round(6) + 0).tobytes(), sector)
            sectors = list(distinct.values()) or sectors
        open_ = {n: self._operations[n] for n in self.point_group if symmetry.point_group == "auto"}
        if symmetry.spin_inversion == "auto" and not self._why_no_flip:
            open_[FLIP] = self._flip
        for name, element in open_.items():
            number = self.group.number(element)
            sectors = [part for sector in sectors for part in sector.split(name, number)]
        return sectors

    def refusal(
        self, symmetry: Symmetry, reason: str, usable: Callable[[Sector], bool] = bool
    ) -> InputError:
        """An error that lists some valid sectors, those of the same momentum first."""
        sectors = self.refinements(Symmetry.open_in(symmetry.named.asked))
        sectors.sort(key=lambda sector: sector.labels.get("momentum") != symmetry.momentum)
        valid = (s for s in sectors if usable(s) and not s.is_empty(self.hamiltonian.space))
        shown = [str(Symmetry.of(s)) for s, _ in zip(valid, range(CHOICES_SHOWN), strict=False)]
        return InputError(
            f"The sector {symmetry.named} {reason}. Use 'auto', or a valid one, such as: "
            f"{'; '.join(shown)}."
        )

    @property
    def _torus(self) -> np.ndarray:
        assert self._crystal
        return self._crystal.periods[np.ix_(self._crystal.periodic, self._crystal.periodic)]

    def _with_momentum(self, sector: Sector, momentum: np.ndarray) -> Sector | None:
        extended: Sector | None = sector.labelled("momentum", momentum.tolist())
        assert self._crystal
        turns = self._edges[:, self._crystal.periodic] @ np.linalg.solve(self._torus, momentum)
        for shift, turn in zip(self._shifts, turns, strict=True):
            extended = extended and extended.extended(self.group.number(shift), turn)
        return extended

    def _named(self, symmetry: Symmetry) -> Sector:
        sector = Sector.everything(self.group)
        if symmetry.momentum != "none":
            sector = self._with_momentum(sector, self._checked_momentum(symmetry)) or sector
        if symmetry.point_group == "trivial":
            for name in self.point_group:
                number = self.group.number(self._operations[name])
                if np.isnan(sector.turns[number]) and (part := sector.extended(number, 0)):
                    sector = part.labelled(name, Fraction(0))
        for name, (element, value) in self._checked_eigenvalues(symmetry).items():
            turn = Fraction({1: "0", -1: "1/2"}.get(value, value)) % 1
            part = sector.extended(self.group.number(element), turn)
            if part is None:
                reason = f"does not exist: {name} cannot have that eigenvalue beside the others"
                raise self.refusal(symmetry, reason)
            sector = part.labelled(name, turn)
        return sector

    def _checked_momentum(self, symmetry: Symmetry) -> np.ndarray:
        if self._why_no_momentum:
            raise InputError(
                f"momentum = {symmetry.momentum} cannot be used, as {self._why_no_momentum}. "
                "Use 'none'."
            )
        momentum = np.atleast_1d(symmetry.momentum)
        if len(momentum) != len(self._shifts):
            last = cells_within(self._torus.T)[-1].tolist()
            raise InputError(
                f"momentum = {symmetry.momentum} does not fit the lattice. Give a whole number for "
                f"each periodic axis, from {[0] * len(last)} to {last}."
            )
        return momentum

    def _checked_eigenvalues(self, symmetry: Symmetry) -> dict[str, tuple[np.ndarray, Any]]:
        checked = {}
        table = symmetry.point_group if isinstance(symmetry.point_group, dict) else {}
        for given, value in table.items():
            name = pick("point_group: the operation", given, self._operations)
            if name not in self.point_group:
                raise InputError(
                    f"point_group: {self._breaker(self._operations[name])} breaks {name}. "
                    f"The Hamiltonian keeps: {', '.join(self.point_group) or 'none'}."
                )
            checked[name] = self._operations[name], value
        if symmetry.spin_inversion != "none":
            if self._why_no_flip:
                raise InputError(
                    f"spin_inversion = {symmetry.spin_inversion} cannot be used, as "
                    f"{self._why_no_flip}. Use 'none'."
                )
            checked[FLIP] = self._flip, symmetry.spin_inversion
        return checked


def kept_symmetries(hamiltonian: LatticeHamiltonian) -> list[str]:
    """A line for each kind of symmetry that H has."""
    lines, crystal, is_even = hamiltonian.conserved, hamiltonian.crystal, hamiltonian.is_even
    if hamiltonian.space.has_particles:
        is_even = len(Symmetries(hamiltonian, [Symmetry(spin_inversion="auto")]).group) > 1
    if is_even:
        lines.append("spin inversion")
    if crystal and (repeat := hamiltonian.repeat) is not None:
        count, edges = len(crystal.cells) // cell_count(repeat), repeat[crystal.periodic].tolist()
        lines.append(f"{count} translations, by the cells {' and '.join(map(str, edges))}")
    if kept := Symmetries(hamiltonian, [Symmetry(point_group="auto")]).point_group:
        lines.append(f"point group: {', '.join(kept)}")
    return lines
