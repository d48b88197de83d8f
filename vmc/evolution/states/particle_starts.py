"""The state of particles at time zero: given occupations, or a trained state."""

import dataclasses
import math

import jax
import numpy as np

from ansatz.networks.determinants.states import Determinant
from vmc.evolution.states.starts import FIRST_CHAINS, SOFT, Bound, Start, product_state
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.spaces.spins import SpinSpace
from vmc.symmetry.groups import Group

# In units of one over the energy scale.
FIRST_MOMENT = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParticleStart(Start):
    """source: a configuration, or a trained state. Any operator keeps the numbers of particles."""

    hamiltonian: ParticleHamiltonian

    @property
    def is_moving(self) -> bool:
        """Fermions that leave their sites gain signs, which only their own orbitals can follow."""
        return self.is_product and self.hamiltonian.space.is_fermionic

    def own_sz(self, space: SpinSpace) -> float | None:
        return space.total_sz

    def product(self, space: SpinSpace, soft: bool) -> Bound:
        config = np.asarray(self.source)
        if not space.is_fermionic:
            steps = abs(space.values - config[:, None]) // 2
            return product_state((soft * math.sqrt(SOFT)) ** steps + 0j, space)
        own, modes = self.hamiltonian.space, np.flatnonzero(config > 0)
        n_species = max(len(own.numbers), 1)
        species = modes % n_species
        counts = tuple(np.bincount(species, minlength=n_species).tolist())
        model = Determinant(own.lattice_sites, own.modes_per_site, counts, dtype="complex128")
        orbitals = np.eye(len(config), dtype=complex)[:, modes[np.argsort(species, kind="stable")]]
        # A moment of free motion, which keeps every symmetry of the start.
        hopping = self.hamiltonian.mean_field.free_levels() / self.hamiltonian.energy_scale
        orbitals -= 1j * soft * FIRST_MOMENT * hopping @ orbitals
        fresh = jax.device_get(model.init(jax.random.key(0), config[None]))
        return Bound(model, model.with_orbitals(fresh, orbitals))

    def fixed_factor(self, space: SpinSpace) -> Bound | None:
        return self.state(space, soft=True) if self.is_product else super().fixed_factor(space)

    def product_chains(self, space: SpinSpace) -> np.ndarray:
        return np.tile(np.asarray(self.source), (FIRST_CHAINS, 1))

    def is_reversible(self, space: SpinSpace) -> bool:
        return False

    def product_asymmetry(self, group: Group) -> np.ndarray:
        config = np.asarray(self.source)
        return np.where((config[group.permutations] == config).all(axis=1), 0, np.inf)
