"""The quantum numbers that a user has named, and the symmetries that keep them."""

import dataclasses

import numpy as np

from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.symmetry.transformations import Transformation

X_AXIS, _, Z_AXIS = np.eye(3)


@dataclasses.dataclass(frozen=True)
class NamedSector:
    """has_sz: whether total Sᶻ is among them, as `total_sz` or as the electrons of each spin."""

    symmetry: Symmetry = dataclasses.field(default_factory=Symmetry)
    has_sz: bool = False


class SectorKeeping:
    """Tells which symmetries of H send the named sector to itself."""

    def __init__(self, hamiltonian: LatticeHamiltonian, named: NamedSector) -> None:
        self._space, self._has_flip = hamiltonian.space, named.symmetry.spin_inversion != "none"
        self.sz = self._space.fixed_sz if named.has_sz or self._has_flip else None
        spatial = dataclasses.replace(named.symmetry, spin_inversion="none")
        sector = Symmetries(hamiltonian, [spatial]).sector(spatial)
        width = self._space.modes_per_site
        images = hamiltonian.particle_images
        self._gauge = np.array(images.gauge)[::width] if images and images.gauge else None
        on_sites = sector.group.permutations[:, ::width].astype(int) // width
        self._characters = {on_sites[k].tobytes(): sector.characters[k] for k in sector.members}
        self._generators = [on_sites[k] for k, _ in sector.generators]

    def axes(self, axes: np.ndarray) -> np.ndarray:
        """Those of H's axes that keep it. Spin inversion is a half turn about x."""
        if self.sz is None and not self._has_flip:
            return axes
        kept = X_AXIS if self.sz is None else Z_AXIS
        has_it = len(axes) == 3 or np.isclose(abs(axes @ kept), 1).any()
        return kept[None] if has_it else axes[:0]

    def allows(self, turn: np.ndarray) -> bool:
        """Whether a turn keeps the named Sᶻ and spin inversion."""
        if self.sz is not None:
            return bool(np.isclose(turn[2, 2] if self.sz else abs(turn[2, 2]), 1))
        if self._has_flip:
            along_x = abs(turn[0, 0]) if self._space.has_whole_spin else turn[0, 0]
            return bool(np.isclose(along_x, 1))
        return True

    def keeps(self, g: Transformation) -> bool:
        """Whether gψ has the named eigenvalue of each generator h: h g = g h′ for an h′ of ψ."""
        number = sum(self._space.numbers)
        for sites in self._generators:
            other = np.argsort(g.sites)[sites[g.sites]]
            if (character := self._characters.get(other.tobytes())) is None:
                return False
            # With a twist, the two sides may differ by a phase for each particle.
            angles = g.then(self._moving(sites)).angles - self._moving(other).then(g).angles
            phases = np.exp(1j * angles)
            found = phases[0] ** number * (np.conj(character) if g.conjugates else character)
            if not np.allclose(phases, phases[0] if number else 1):
                return False
            if not np.isclose(found, self._characters[sites.tobytes()]):
                return False
        return True

    def _moving(self, sites: np.ndarray) -> Transformation:
        gauge = np.zeros(len(sites)) if self._gauge is None else self._gauge
        return Transformation(sites, np.eye(3), gauge[sites] - gauge)
