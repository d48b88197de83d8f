"""Fermions beside bosons, such as electrons and phonons.

Each site has the entries of its fermions, and then one for its bosons.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ansatz.core.model import Model
from samplers.mcmc.conditions import Conditions
from vmc.spaces.particles import BosonSpace, FermionSpace, OnModes, ParticleSpace
from vmc.spaces.protocol import Space
from vmc.spaces.restricted import RestrictedSpace


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureSpace(ParticleSpace):
    """Its `numbers`, `occupations` and `site_states` are those of the fermions."""

    fermions: FermionSpace
    bosons: BosonSpace

    kind, is_fermionic = "mixtures", True

    def __str__(self) -> str:
        amount = self.bosons.numbers[0] if self.bosons.numbers else "any number of"
        beside = f"beside {amount} bosons, at most {self.levels - 1} on each"
        return f"{self.fermions}, {beside}{', constrained' * bool(self.conditions)}"

    @property
    def double_occupancy(self) -> bool:  # type: ignore[override]
        return self.fermions.double_occupancy

    @property
    def has_electrons(self) -> bool:  # type: ignore[override]
        return self.fermions.has_spin

    @property
    def modes_per_site(self) -> int:
        return self.fermions.modes_per_site + 1

    boson_stride = modes_per_site

    @property
    def operators(self) -> dict[str, OnModes]:
        last = self.modes_per_site - 1
        return self.fermions.operators | {name: [(1, ((name, last),))] for name in ("bdag", "b")}

    @property
    def site_states(self) -> np.ndarray:
        return self.fermions.site_states

    def occupations(self, configs: Any) -> Any:
        return (self._by_site(configs)[..., :-1] + 1) // 2

    def boson_numbers(self, configs: Any) -> Any:
        return (self._by_site(configs)[..., -1] + self.levels - 1) // 2

    def _by_site(self, configs: Any) -> Any:
        return configs.reshape(*configs.shape[:-1], self.lattice_sites, self.modes_per_site)

    def _joined(self, of_fermions: Any, of_bosons: Any) -> Any:
        batch, xp = of_bosons.shape[:-1], of_bosons.__array_namespace__()
        parts = of_fermions.reshape(*of_bosons.shape, -1), of_bosons[..., None]
        return xp.concatenate(parts, axis=-1).reshape(*batch, self.n_sites)

    def number_weights(self, count: int) -> np.ndarray:
        rows = [
            self._joined(row, np.zeros(self.lattice_sites, int))
            for row in self.fermions.number_weights(count)
        ]
        return np.array(rows, int).reshape(count, self.n_sites)

    @property
    def boson_weights(self) -> np.ndarray:
        return 1 - self.number_weights(1)

    @property
    def charge_weights(self) -> np.ndarray:
        return np.vstack([super().charge_weights, self.boson_weights[: len(self.bosons.numbers)]])

    @property
    def charges(self) -> dict[str, float]:
        return super().charges | dict(zip(["bosons"], self.bosons.numbers, strict=False))

    @functools.cached_property
    def dimension(self) -> int:
        whole = self.fermions.dimension * self.bosons.dimension
        return self.as_spins.dimension if self.conditions else whole

    @property
    def spin_reversal(self) -> tuple[np.ndarray, bool]:
        modes = self._by_site(np.arange(self.n_sites))
        return self._joined(np.flip(modes[:, :-1], axis=1), modes[:, -1]), False

    def _counting(self, modes: Int[np.ndarray, "rows groups modes"], count: int) -> Conditions:
        """That in each row, the products of the occupations in its groups add up to `count`."""
        occupations, counts = (self.values + self.values[:, -1:]) / 2, np.full(len(modes), count)
        return Conditions(modes, occupations[modes], low=counts - 0.5, high=counts + 0.5)

    @functools.cached_property
    def _alone(self) -> tuple[Conditions, ...]:
        pairs = self._by_site(np.arange(self.n_sites))[:, None, :2]
        return () if self.double_occupancy else (self._counting(pairs, 0),)

    @functools.cached_property
    def as_spins(self) -> RestrictedSpace:
        totals = zip(self.charge_weights, self.charges.values(), strict=True)
        sums = (self._counting(np.flatnonzero(x)[None, :, None], int(n)) for x, n in totals)
        return RestrictedSpace(
            self.n_sites, self.spin, None, (*self._alone, *self.conditions, *sums)
        )

    def all_configs(self) -> np.ndarray:
        return self.as_spins.all_configs()

    def holds(self, configs: np.ndarray) -> np.ndarray:
        return self.as_spins.holds(configs)

    def count_fixed_by(self, permutation: np.ndarray, flip: bool) -> int:
        return self.as_spins.count_fixed_by(permutation, flip)

    def _plain_config(self) -> np.ndarray:
        return self._joined(self.fermions.first_config(), self.bosons.first_config())

    def _plain_random_configs(self, key: Array, count: int) -> Int[Array, "count sites"]:
        """If their number is open, the bosons start at none or one on a site."""
        first, second = jax.random.split(key)
        bosons = self.bosons.random_configs(second, count)
        if not self.bosons.numbers:
            bosons = jnp.where(bosons > 0, 2, 0).astype(bosons.dtype) + 1 - self.levels
        return self._joined(self.fermions.random_configs(first, count), bosons)

    def with_numbers(self, numbers: tuple[int, ...]) -> Self:
        own = self.fermions.with_numbers(numbers)
        return dataclasses.replace(self, numbers=numbers, fermions=own)

    def in_all_sectors(self) -> Self:
        return self.with_numbers(())

    def check_model(self, model: Model, drawing: bool = False) -> None:
        """A built-in model checks the configurations themselves, as they have no single spin."""
        Space.check_model(self, model, drawing)


def mixture(of_fermions: FermionSpace, of_bosons: BosonSpace) -> MixtureSpace:
    spin = ((0.5,) * of_fermions.modes_per_site + (of_bosons.spin,)) * of_bosons.n_sites
    spins: Any = spin if of_bosons.levels > 2 else 0.5
    parts: Any = {"fermions": of_fermions, "bosons": of_bosons}
    return MixtureSpace(len(spin), spins, None, of_fermions.numbers, **parts)
