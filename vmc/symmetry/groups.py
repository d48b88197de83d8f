"""Finite groups of symmetries, and the sectors that one-dimensional representations define.

An element sends site i to `permutation[i]` and may reverse every spin. It acts on a wavefunction as
(Uψ)(s) = ψ(±s[permutation]), and in a sector Uψ = exp(−2πi · turn) ψ. For particles, U also has
the factor of `ParticleImages`.
"""

import dataclasses
import functools
from fractions import Fraction
from typing import Any

import numpy as np

from ansatz.core.particle_signs import ParticleImages
from vmc.spaces.restricted import ROWS_PER_CHUNK
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError

MAX_ENTRIES = 2**25


def as_element(permutation: np.ndarray, flip: bool = False) -> np.ndarray:
    """Reversing the spins swaps two extra points, so that every element is a permutation."""
    return np.append(permutation, len(permutation) + np.array([flip, not flip])).astype(np.int32)


class Group:
    """All products of `generators`, numbered from the identity."""

    def __init__(
        self, n_sites: int, generators: list[np.ndarray], particles: ParticleImages | None = None
    ) -> None:
        self.particles = particles
        # Elements are told apart by a random linear code, which collides with probability 10⁻¹⁰.
        self._place_values = np.random.default_rng(0).integers(2**63, size=n_sites + 2)
        self.elements = as_element(np.arange(n_sites))[None]
        self._numbers = {self._codes(self.elements)[0]: 0}
        self._products: dict[int, np.ndarray] = {}
        for count, generator in enumerate(generators, 1):
            if generator not in self:
                self._close_under(generators[:count])
        self.permutations, self.flips = self.elements[:, :-2], self.elements[:, -1] == n_sites

    def __len__(self) -> int:
        return len(self.elements)

    def __contains__(self, element: np.ndarray) -> bool:
        return self._codes(element[None])[0] in self._numbers

    def _codes(self, elements: np.ndarray) -> list[int]:
        return (elements @ self._place_values).tolist()

    def _close_under(self, generators: list[np.ndarray]) -> None:
        """Add whole cosets of the elements so far, until no generator leads to a new one."""
        cosets = [self.elements]
        for coset in cosets:
            for generator in generators:
                if coset[0, generator] in self:
                    continue
                if (len(cosets) + 1) * coset.size > MAX_ENTRIES:
                    raise InputError(
                        f"These symmetries are past the limit of {MAX_ENTRIES:,} for their number "
                        "× sites. Set point_group or momentum to 'none'."
                    )
                cosets.append(coset[:, generator])
                for code in self._codes(cosets[-1]):
                    self._numbers[code] = len(self._numbers)
        self.elements = np.concatenate(cosets)

    def number(self, element: np.ndarray) -> int:
        return self._numbers[self._codes(element[None])[0]]

    def times(self, right: int) -> np.ndarray:
        """The number of g∘`right`, for each g."""
        if right not in self._products:
            codes = self._codes(self.elements[:, self.elements[right]])
            self._products[right] = np.array([self._numbers[code] for code in codes])
        return self._products[right]

    def order(self, element: int) -> int:
        power, order = element, 1
        while power:
            power, order = self.times(element)[power], order + 1
        return order

    def images(self, element: int, configs: Any) -> Any:
        """The configurations at which Uψ reads ψ."""
        return configs[..., self.permutations[element]] * (-1 if self.flips[element] else 1)

    def angles(self, element: int, images: np.ndarray) -> np.ndarray:
        """Of the factor that U puts on ψ at each of those."""
        if self.particles is None:
            return np.zeros(len(images))
        chunks = np.array_split(images, len(images) // ROWS_PER_CHUNK + 1)
        return np.concatenate([self.particles.angle(self.permutations[element], x) for x in chunks])

    def cosets(self, members: np.ndarray, subgroup: np.ndarray) -> np.ndarray:
        """Rows g∘`subgroup` that together hold `members`. The subgroup starts with the identity."""
        rows, seen = [], np.zeros(len(self), bool)
        for member in members:
            if not seen[member]:
                codes = self._codes(self.elements[member][self.elements[subgroup]])
                rows.append([self._numbers[code] for code in codes])
                seen[rows[-1]] = True
        return np.array(rows)

    def trace(self, element: int, space: SpinSpace) -> complex:
        """Tr U, from the configurations that an element leaves as they are."""
        if self.particles:
            configs = space.all_configs()
            fixed = configs[(self.images(element, configs) == configs).all(axis=1)]
            return np.exp(1j * self.angles(element, fixed)).sum()
        return space.count_fixed_by(self.permutations[element], bool(self.flips[element]))


@dataclasses.dataclass(frozen=True, eq=False)
class Sector:
    """The states on which each element of a subgroup is a phase.

    turns: of each element of the group, and NaN outside the subgroup.
    generators: pairs of an element and its turn. labels: what they are called, and their values.
    """

    group: Group
    turns: np.ndarray
    generators: tuple[tuple[int, float], ...] = ()
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def everything(cls, group: Group) -> "Sector":
        return cls(group, np.where(np.arange(len(group)), np.nan, 0))

    @functools.cached_property
    def members(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.turns))

    @functools.cached_property
    def characters(self) -> np.ndarray:
        """The eigenvalue of each element of the group, and 0 outside the subgroup."""
        return np.nan_to_num(np.exp(-2j * np.pi * self.turns)).round(15)

    def labelled(self, name: str, value: Any) -> "Sector":
        return dataclasses.replace(self, labels=self.labels | {name: value})

    def extended(self, element: int, turn: float | Fraction) -> "Sector | None":
        """The part on which `element` has this turn too, or None if that is a contradiction."""
        generators, turns = (*self.generators, (element, float(turn))), self.turns.copy()
        representatives = [0]
        for representative in representatives:
            for generator, step in generators:
                product = self.group.times(generator)[representative]
                expected = turns[representative] + step
                if np.isnan(turns[product]):
                    coset = self.group.times(product)[self.members]
                    turns[coset] = (self.turns[self.members] + expected) % 1
                    representatives.append(product)
                elif abs((turns[product] - expected + 0.5) % 1 - 0.5) > 1e-7:
                    return None
        return Sector(self.group, turns, generators, self.labels)

    def split(self, name: str, element: int) -> list["Sector"]:
        """The parts for each eigenvalue of `element`, or just this if they would not fill it."""
        if not np.isnan(self.turns[element]):
            return [self]
        order = self.group.order(element)
        turns = (Fraction(k, order) for k in range(order))
        parts = [part.labelled(name, t) for t in turns if (part := self.extended(element, t))]
        share = sum(Fraction(len(self.members), len(part.members)) for part in parts)
        return parts if share == 1 else [self]

    def is_empty(self, space: SpinSpace) -> bool:
        """Its dimension is the mean of χ* Tr U. Large spaces have states of no symmetry at all."""
        if not space.can_count_fixed:
            return False
        traces = np.array([self.group.trace(member, space) for member in self.members], complex)
        return (self.characters[self.members].conj() * traces).mean().real < 0.5
