"""Fermions and bosons on the sites of a lattice, in numbers that may be fixed.

A configuration has an entry for each mode, which is a site, or a site and a spin. The entry is
2n − n_max, so that the occupations of a mode look like the levels of a spin.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from fractions import Fraction
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from samplers.mcmc.conditions import Conditions
from samplers.mcmc.moves import CONFIG_DTYPE, Moves
from vmc.spaces.restricted import KEPT_ON_RETRY, RestrictedSpace
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError

UP, DOWN = 0, 1
# An operator on a site as a sum: each part is a number times (operator, mode of the site) factors.
OnModes = list[tuple[complex, tuple[tuple[str, int], ...]]]


def _as_they_are(*symbols: str) -> dict[str, OnModes]:
    return {symbol: [(1, ((symbol, 0),))] for symbol in symbols}


def _electron_operators() -> dict[str, OnModes]:
    raising, lowering = (("cdag", UP), ("c", DOWN)), (("cdag", DOWN), ("c", UP))
    up, down = (("n", UP),), (("n", DOWN),)
    of_one_spin: dict[str, OnModes] = {
        f"{symbol}_{name}": [(1, ((symbol, spin),))]
        for symbol in ("cdag", "c", "n")
        for name, spin in (("up", UP), ("down", DOWN))
    }
    return of_one_spin | {
        "n": [(1, up), (1, down)],
        "Sx": [(0.5, raising), (0.5, lowering)],
        "Sy": [(-0.5j, raising), (0.5j, lowering)],
        "Sz": [(0.5, up), (-0.5, down)],
        "Sp": [(1, raising)],
        "Sm": [(1, lowering)],
    }


@dataclasses.dataclass(frozen=True)
class ParticleSpace(SpinSpace):
    """What fermions and bosons share. Its `n_sites` counts modes, and `total_sz` their levels.

    numbers: none, the number of all particles, or those with spin up and with spin down.
    conditions: those of any constraints.
    """

    numbers: tuple[int, ...] = ()
    conditions: tuple[Conditions, ...] = dataclasses.field(default=(), kw_only=True)

    has_particles = True
    # Whether two electrons may share a site.
    double_occupancy = True

    @property
    def site_states(self) -> Int[np.ndarray, "states modes_per_site"]:
        """The occupations that a site can have."""
        raise NotImplementedError

    def count(self, sites: int, numbers: tuple[int, ...]) -> int:
        """The ways to put these numbers of particles on this many sites."""
        raise NotImplementedError

    @property
    def lattice_sites(self) -> int:
        return self.n_sites // self.modes_per_site

    @property
    def charges(self) -> dict[str, float]:
        names = ("up", "down") if len(self.numbers) == 2 else ("particles",)
        return dict(zip(names, self.numbers, strict=False))

    @property
    def charge_weights(self) -> np.ndarray:
        return self.number_weights(len(self.numbers))

    def number_weights(self, count: int) -> Int[np.ndarray, "numbers modes"]:
        """For so many numbers, 1 at the modes that each counts: all, or those of one spin."""
        on_site = np.eye(2, dtype=int) if count == 2 else np.ones((count, self.modes_per_site), int)
        return np.tile(on_site, self.lattice_sites)

    @functools.cached_property
    def dimension(self) -> int:
        if self.conditions:
            return self.as_spins.dimension
        return self.count(self.lattice_sites, self.numbers)

    @property
    def is_constrained(self) -> bool:
        return bool(self.as_spins.conditions)

    @property
    def _alone(self) -> tuple[Conditions, ...]:
        """That no site holds two, if that is so."""
        return ()

    @functools.cached_property
    def as_spins(self) -> RestrictedSpace:
        """The same configurations, with each mode as a spin."""
        conditions = self._alone + self.conditions
        if len(self.numbers) == 2:
            modes_up = np.arange(0, self.n_sites, 2)[None, :, None]
            conditions += (_occupied_together(modes_up, count=self.numbers[0]),)
        return RestrictedSpace(self.n_sites, self.spin, self.total_sz, conditions)

    def all_configs(self) -> np.ndarray:
        return self.as_spins.all_configs() if self.is_constrained else super().all_configs()

    def holds(self, configs: np.ndarray) -> np.ndarray:
        return self.as_spins.holds(configs) if self.is_constrained else super().holds(configs)

    def count_fixed_by(self, permutation: np.ndarray, flip: bool) -> int:
        count = self.as_spins.count_fixed_by if self.conditions else super().count_fixed_by
        return count(permutation, flip)

    def guarded(self, moves: Moves, keeps_sz: bool = True) -> Moves:
        if not keeps_sz:
            return self.as_spins.guarded(moves, keeps_sz)
        own = self._alone + self.conditions
        return dataclasses.replace(self.as_spins, conditions=own).guarded(moves)

    def first_config(self) -> np.ndarray:
        return self.as_spins.first_config() if self.conditions else self._plain_config()

    def random_configs(self, key: Array, count: int) -> Int[Array, "count sites"]:  # type: ignore[override]
        draw = self.as_spins.random_configs if self.conditions else self._plain_random_configs
        return draw(key, count)

    def _plain_config(self) -> np.ndarray:
        return super().first_config()

    def _plain_random_configs(self, key: Array, count: int) -> Int[Array, "count sites"]:
        return SpinSpace.random_configs(self, key, count)

    @property
    def can_count_fixed(self) -> bool:
        return self.dimension <= KEPT_ON_RETRY

    def occupations(self, configs: Any) -> Any:
        """With axes (..., site, mode of the site)."""
        shape = *configs.shape[:-1], self.lattice_sites, self.modes_per_site
        return ((configs + self.levels - 1) // 2).reshape(shape)

    @property
    def fixed_sz(self) -> float | None:
        return (self.numbers[0] - self.numbers[1]) / 2 if len(self.numbers) == 2 else None

    @property
    def has_whole_spin(self) -> bool:
        return bool(self.numbers) and sum(self.numbers) % 2 == 0

    @property
    def can_turn_spins(self) -> bool:
        return self.has_electrons

    @property
    def why_no_spin_reversal(self) -> str | None:
        if not self.can_turn_spins:
            return "these particles have no spin"
        changes = f"reversing the spins changes electrons = {list(self.numbers)}"
        return changes if self.fixed_sz else None

    @property
    def spin_reversal(self) -> tuple[np.ndarray, bool]:
        return np.arange(self.n_sites) ^ self.has_electrons, False

    def with_numbers(self, numbers: tuple[int, ...]) -> Self:
        total_sz = _total_sz(self.n_sites, self.levels - 1, numbers)
        return dataclasses.replace(self, total_sz=total_sz, numbers=numbers)

    def in_all_sectors(self) -> Self:
        return dataclasses.replace(self, total_sz=None, numbers=())

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a space is a few numbers)
    def mean_of_product(self, factors: tuple[tuple[float, ...], ...]) -> float:
        """Over all configurations, for factors on different sites with a value for each state."""
        charges = self.site_states @ self.charge_weights[:, : self.modes_per_site].T
        left = {self.numbers: 1.0}
        for values in factors:
            after: dict[tuple[int, ...], float] = defaultdict(float)
            for (numbers, weight), state in itertools.product(left.items(), range(len(values))):
                after[tuple((numbers - charges[state]).tolist())] += weight * values[state]
            left = {key: weight for key, weight in after.items() if min(key, default=0) >= 0}
        others = self.lattice_sites - len(factors)
        shares = (Fraction(self.count(others, key), self.dimension) for key in left)
        return float(np.dot([*left.values()], [*map(float, shares)]))

    def check(self, configs: Array) -> None:
        SpinSpace(self.n_sites, self.spin, None).check(configs)
        if not isinstance(configs, jax.core.Tracer) and not self.holds(np.asarray(configs)).all():
            raise InputError(f"A configuration is none of {self}. Draw them with vmc.sample.")

    def _amount(self) -> str:
        return " + ".join(map(str, self.numbers)) or "any number of"


@dataclasses.dataclass(frozen=True)
class BosonSpace(ParticleSpace):
    kind = "bosons"

    def __str__(self) -> str:
        most = f"at most {self.levels - 1} on each{', constrained' * bool(self.conditions)}"
        return f"{self._amount()} bosons on {self.n_sites} sites, {most}"

    @property
    def operators(self) -> dict[str, OnModes]:
        return _as_they_are("bdag", "b", "n")

    @property
    def site_states(self) -> np.ndarray:
        return np.arange(self.levels)[:, None]

    def count(self, sites: int, numbers: tuple[int, ...]) -> int:
        if not sites or sum(numbers) > sites * (self.levels - 1):
            return int(not sum(numbers))
        return SpinSpace(sites, self.spin, _total_sz(sites, self.levels - 1, numbers)).dimension


@dataclasses.dataclass(frozen=True)
class FermionSpace(ParticleSpace):
    """|s⟩ is the product of c† over the occupied modes, lowest first, acting on the vacuum.

    With spin, mode 2i is site i with spin up, and mode 2i + 1 the same with spin down.
    """

    has_spin: bool = False
    double_occupancy: bool = True

    kind, is_fermionic = "fermions", True

    def __str__(self) -> str:
        kind = "electrons" if self.has_spin else "spinless fermions"
        alone = "" if self.double_occupancy else ", no two on one"
        alone += ", constrained" * bool(self.conditions)
        return f"{self._amount()} {kind} on {self.lattice_sites} sites{alone}"

    @property
    def has_electrons(self) -> bool:  # type: ignore[override]
        return self.has_spin

    @property
    def modes_per_site(self) -> int:
        return 2 if self.has_spin else 1

    @property
    def operators(self) -> dict[str, OnModes]:
        return _electron_operators() if self.has_spin else _as_they_are("cdag", "c", "n")

    @property
    def site_states(self) -> np.ndarray:
        states = np.array([*itertools.product((0, 1), repeat=self.modes_per_site)])
        return states if self.double_occupancy else states[:-1]

    def count(self, sites: int, numbers: tuple[int, ...]) -> int:
        if not numbers:
            return len(self.site_states) ** sites
        if self.double_occupancy:
            modes = sites * self.modes_per_site // len(numbers)
            return math.prod(math.comb(modes, number) for number in numbers)
        total = sum(numbers)
        spins = math.comb(total, numbers[0]) if len(numbers) == 2 else 2**total
        return math.comb(sites, total) * spins

    @functools.cached_property
    def _alone(self) -> tuple[Conditions, ...]:
        if self.double_occupancy:
            return ()
        return (_occupied_together(np.arange(self.n_sites).reshape(-1, 1, 2), count=0),)

    def _plain_config(self) -> np.ndarray:
        """Spins up fill the sites from the first, and spins down from the last."""
        total = sum(self.numbers) if self.numbers else self.lattice_sites // 2
        numbers = self.numbers if len(self.numbers) == 2 else (total - total // 2, total // 2)
        sites = np.arange(self.lattice_sites)
        filled = (
            [sites < numbers[0], sites[::-1] < numbers[1]] if self.has_spin else [sites < total]
        )
        return np.where(np.transpose(filled).ravel(), 1, -1).astype(CONFIG_DTYPE)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _plain_random_configs(self, key: Array, count: int) -> Int[Array, "count sites"]:
        """`first_config` with its sites shuffled, for each spin apart if two may share a site."""
        shuffles = self.modes_per_site if self.double_occupancy else 1
        draws = jax.random.uniform(key, (count, self.lattice_sites, shuffles), jnp.float32)
        first = jnp.asarray(self.first_config()).reshape(1, self.lattice_sites, -1)
        return jnp.take_along_axis(first, jnp.argsort(draws, axis=1), axis=1).reshape(count, -1)


def _occupied_together(modes: Int[np.ndarray, "rows groups modes"], count: int) -> Conditions:
    """That in each row, `count` of the groups have all their modes occupied."""
    occupation, counts = np.resize([0.0, 1], (*modes.shape, 2)), np.full(len(modes), count)
    return Conditions(modes, occupation, low=counts - 0.5, high=counts + 0.5)


def _total_sz(modes: int, most: int, numbers: tuple[int, ...]) -> float | None:
    return sum(numbers) - modes * most / 2 if numbers else None


def boson_space(sites: int, numbers: tuple[int, ...], max_occupation: int) -> BosonSpace:
    if sum(numbers) > sites * max_occupation:
        raise InputError(
            f"particles = {numbers[0]} is too many: {sites} sites with max_occupation = "
            f"{max_occupation} hold {sites * max_occupation}. Use fewer, or raise max_occupation."
        )
    return BosonSpace(sites, max_occupation / 2, _total_sz(sites, max_occupation, numbers), numbers)


def fermions(
    sites: int, numbers: tuple[int, ...], has_spin: bool, double_occupancy: bool = True
) -> FermionSpace:
    modes = 2 * sites if has_spin else sites
    space = FermionSpace(modes, 0.5, None, numbers, has_spin, double_occupancy)
    if not space.dimension:
        given = list(numbers) if len(numbers) == 2 else numbers[0]
        if not double_occupancy:
            room = f"{sites} in all, as no two may share a site"
        else:
            room = f"{sites} of each spin" if has_spin else str(sites)
        raise InputError(
            f"{'electrons' if has_spin else 'particles'} = {given} is too many: {sites} sites hold "
            f"at most {room}. Use fewer, or a larger lattice."
        )
    return dataclasses.replace(space, total_sz=_total_sz(modes, 1, numbers))
