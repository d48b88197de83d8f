"""A model, with its sign rule, projected on a sector."""

import functools
from typing import Any

import numpy as np

from ansatz.core.wrappers import Projected, SignRule, unwrap
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.declared import own_eigenvalues
from vmc.symmetry.groups import Sector
from vmc.symmetry.quantum_numbers import Symmetries


class Projector:
    """Projects on the sectors of one group, with no image that the model's own symmetry repeats."""

    def __init__(self, symmetries: Symmetries, angles: tuple[float, ...] | None) -> None:
        self.group, self.angles, self._hamiltonian = (
            symmetries.group,
            angles,
            symmetries.hamiltonian,
        )
        self.space: SpinSpace = self._hamiltonian.space
        self._eigenvalues: dict[Any, np.ndarray] = {}

    @functools.cached_property
    def rule_eigenvalues(self) -> np.ndarray:
        """Of the sign rule under each element, and 0 where it is no eigenstate."""
        if self.angles is None:
            return np.ones(len(self.group), complex)
        angles, signs = np.array(self.angles), 1 - 2 * self.group.flips[:, None]
        changes = signs * angles[np.argsort(self.group.permutations)] - angles
        # A rotation of all spins by one angle is a mere phase at fixed Sᶻ.
        common = 0 if self.space.total_sz is None else changes[:, :1]
        constant = (abs(np.exp(1j * (changes - common)) - 1) < 1e-9).all(axis=1)
        return constant * np.exp(0.5j * changes @ self.space.first_config())

    def holds_rule(self, sector: Sector) -> bool:
        """Whether the sign rule times a symmetric function lies in a sector."""
        if self.group.particles and len(sector.members) > 1:
            return False
        return np.allclose(self.rule_eigenvalues[sector.members], sector.characters[sector.members])

    def _own_eigenvalues(self, model: Any) -> np.ndarray:
        """Of the model with its sign rule, and 0 where that is no eigenstate."""
        network = unwrap(model).network
        if network not in self._eigenvalues:
            elements = zip(self.group.permutations[1:], self.group.flips[1:], strict=True)
            eigenvalue = own_eigenvalues(self._hamiltonian, network)
            # A model knows only how it changes under a plain permutation.
            own = [1, *(0 if self.group.particles else eigenvalue(*x) for x in elements)]
            self._eigenvalues[network] = self.rule_eigenvalues * own
        return self._eigenvalues[network]

    def own_sector(self, model: Any) -> Sector:
        """The sector that the model with its sign rule lies in, at any parameters."""
        eigenvalues = self._own_eigenvalues(model)
        turns = np.where(eigenvalues == 0, np.nan, -np.angle(eigenvalues) / (2 * np.pi) % 1)
        return Sector(self.group, turns)

    def _repeats(self, model: Any, sector: Sector) -> np.ndarray:
        """The members that change the model and its sign rule by a phase alone."""
        return sector.members[self._own_eigenvalues(model)[sector.members] != 0]

    def reaches(self, model: Any, sector: Sector) -> bool:
        """Whether anything is left of the model in a sector."""
        repeats = self._repeats(model, sector)
        return np.allclose(self._own_eigenvalues(model)[repeats], sector.characters[repeats])

    def project(self, model: Any, sector: Sector) -> Any:
        """The sign rule stays outside where it can, so that a real network stays real."""

        def with_rule(inner: Any) -> Any:
            return SignRule(inner, self.angles) if self.angles else inner

        images = self.group.cosets(sector.members, self._repeats(model, sector))[:, 0]
        if len(images) == 1:
            return with_rule(model)
        permutations, flips = self.group.permutations[images], self.group.flips[images]
        characters, rule = sector.characters[images], self.rule_eigenvalues[images]
        projected = functools.partial(Projected, flips=flips, particles=self.group.particles)
        if not rule.all():
            return projected(with_rule(model), permutations, characters)
        return with_rule(projected(model, permutations, (characters / rule).round(12)))
