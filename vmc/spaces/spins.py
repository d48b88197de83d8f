"""The configurations of N spins, optionally at fixed total Sᶻ."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from scipy.sparse import coo_array, csgraph

from ansatz.core.model import Model
from ansatz.core.protocols import OnSites
from ansatz.core.wrappers import FixedSums
from ansatz.networks.encoding import Spins, check_configs, level_count, site_values
from ansatz.networks.flows import Flow
from samplers.mcmc.moves import CONFIG_DTYPE, Moves
from vmc.spaces.protocol import Space
from vmc.support.errors import InputError


def spin_text(spin: Spins) -> str:
    return " and ".join(f"{each:g}" for each in np.unique(spin))


@dataclasses.dataclass(frozen=True)
class SpinSpace(Space):
    """A configuration holds 2m on each site. With `total_sz` None, every sector is included."""

    n_sites: int
    spin: Spins
    total_sz: float | None

    config_dtype: ClassVar[Any] = CONFIG_DTYPE
    kind = "spins"
    # The fixed numbers of particles, of which spins have none.
    numbers = cast(tuple[int, ...], ())

    def __post_init__(self) -> None:
        if self.total_sz is None:
            return
        highest = self.highest_sz
        if abs(self.total_sz) > highest or not float(self.total_sz + highest).is_integer():
            nearest = min(max(math.ceil(self.total_sz + highest), 0), 2 * highest) - highest
            raise InputError(
                f"total_sz = {self.total_sz:g} is impossible for {self.n_sites} sites of spin "
                f"{spin_text(self.spin)}, whose total runs from {-highest:g} to {highest:g} in "
                f"steps of 1. Use total_sz = {nearest:g} or another of those."
            )

    def __str__(self) -> str:
        sector = "" if self.total_sz is None else f", total Sz = {self.total_sz:g}"
        return f"{self.n_sites} sites of spin {spin_text(self.spin)}{sector}"

    @functools.cached_property
    def levels(self) -> int:
        """Of the largest spin."""
        return level_count(self.spin)

    @functools.cached_property
    def values(self) -> Int[np.ndarray, "sites levels"]:
        return site_values(self.spin, self.n_sites)

    @functools.cached_property
    def site_levels(self) -> tuple[int, ...]:
        return tuple((self.values[:, -1] + 1).tolist())

    @property
    def highest_sz(self) -> float:
        return float(self.values[:, -1].sum() / 2)

    @property
    def fixed_sz(self) -> float | None:
        """The total Sᶻ, if all configurations have the same."""
        return self.total_sz

    @property
    def has_whole_spin(self) -> bool:
        """Whether the total spin is known to be a whole number."""
        return self.highest_sz.is_integer()

    @property
    def can_turn_spins(self) -> bool:
        """Whether a site has a spin, which bosons and spinless fermions have not."""
        return True

    @property
    def why_no_spin_reversal(self) -> str | None:
        """Why reversing all spins leads out of the space, if it does."""
        if not self.total_sz:
            return None
        return f"reversing the spins leaves the sector total_sz = {self.total_sz:g}"

    @property
    def spin_reversal(self) -> tuple[np.ndarray, bool]:
        """How that acts on a configuration: a permutation, and whether s goes to −s."""
        return np.arange(self.n_sites), True

    @property
    def operators(self) -> Mapping[str, Any]:
        """Those that act on a site's particles, by name."""
        return {}

    def on_modes(self, permutation: np.ndarray) -> np.ndarray:
        """A permutation of the lattice's sites as one of the entries of a configuration."""
        return (self.modes_per_site * permutation[:, None] + range(self.modes_per_site)).ravel()

    def unconstrained(self) -> Self:
        """Equal constraints give unequal conditions, so compare this and the constraints apart."""
        return dataclasses.replace(self, conditions=()) if self.is_constrained else self  # type: ignore[call-arg]

    def in_all_sectors(self) -> Self:
        return dataclasses.replace(self, total_sz=None)

    @property
    def modes_per_site(self) -> int:
        """The entries of a configuration that belong to one site of the lattice."""
        return 1

    @property
    def charge_weights(self) -> Int[np.ndarray, "charges sites"]:
        """For each fixed charge, 1 at the sites whose levels add up to it."""
        return np.ones((int(self.total_sz is not None), self.n_sites), int)

    @property
    def fixed_sums(self) -> FixedSums:
        """Those charges, as sums over the entries of a configuration."""
        weights = self.charge_weights
        totals = weights @ self.first_config()
        return FixedSums(tuple(map(tuple, weights.tolist())), tuple(totals.tolist()))

    def guarded(self, moves: Moves, keeps_sz: bool = True) -> Moves:
        """The same moves, rejected where they would leave the space.

        keeps_sz: whether the caller has seen to the sector.
        """
        return moves

    @property
    def _quanta(self) -> int:
        """Σ (m + S) in the sector."""
        assert self.total_sz is not None
        return round(self.total_sz + self.highest_sz)

    @functools.cached_property
    def dimension(self) -> int:
        n, d = self.n_sites, self.levels
        if self.total_sz is None:
            return d**n
        if d == 2:
            return math.comb(n, self._quanta)
        # Inclusion–exclusion over the k sites that would hold more quanta than they can.
        return sum(
            (-1) ** k * math.comb(n, k) * math.comb(self._quanta - k * d + n - 1, n - 1)
            for k in range(self._quanta // d + 1)
        )

    @property
    def charges(self) -> dict[str, float]:
        return {} if self.total_sz is None else {"total_sz": self.total_sz}

    @property
    def can_count_fixed(self) -> bool:
        """Whether `count_fixed_by` is quick, and exact as a float."""
        return self.dimension <= 10**12

    def count_fixed_by(self, permutation: np.ndarray, flip: bool) -> int:
        """How many configurations a symmetry leaves as they are."""
        graph = coo_array((np.ones(self.n_sites), (np.arange(self.n_sites), permutation)))
        lengths = np.bincount(csgraph.connected_components(graph)[1])
        return self._count_constant_on(tuple(sorted(lengths.tolist())), flip)

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a space is three numbers)
    def _count_constant_on(self, cycles: tuple[int, ...], alternating: bool) -> int:
        """The configurations that are constant, or alternate in sign, along cycles of sites."""
        if alternating:
            return math.prod(self.levels % 2 if length % 2 else self.levels for length in cycles)
        if self.total_sz is None:
            return self.levels ** len(cycles)
        ways = np.array([1] + [0] * self._quanta, object)
        for length in cycles:
            before = ways.copy()
            for shift in range(length, min(self.levels * length, len(ways)), length):
                ways[shift:] += before[:-shift]
        return int(ways[-1])

    def holds(self, configs: np.ndarray) -> np.ndarray:
        """Whether each configuration lies in the sector."""
        if self.total_sz is None:
            return np.ones(configs.shape[:-1], bool)
        return configs.sum(axis=-1) == 2 * self.total_sz

    def first_config(self) -> np.ndarray:
        """One configuration of the space: the sites are filled in turn."""
        quanta = 0 if self.total_sz is None else self._quanta
        highest = self.levels - 1
        return 2 * np.clip(quanta - highest * np.arange(self.n_sites), 0, highest) - highest

    def all_configs(self) -> np.ndarray:
        """Every configuration as a row of int8, in lexicographic order."""
        rank = np.arange(self.dimension)
        levels = np.zeros((self.n_sites, self.dimension), np.int8)
        if self.total_sz is None:
            for site in reversed(range(self.n_sites)):
                rank, levels[site] = np.divmod(rank, self.levels)
            return (2 * levels - (self.levels - 1)).T
        left = np.full(self.dimension, self._quanta)
        for site, completions in enumerate(self._completion_counts()):
            for level in range(self.levels - 1):
                below = completions[left]
                raised = (levels[site] == level) & (rank >= below)
                rank -= below * raised
                left -= raised
                levels[site] += raised
        return (2 * levels - (self.levels - 1)).T

    def _completion_counts(self) -> list[np.ndarray]:
        """For each site, the ways to put q quanta on the sites after it, capped to fit an int."""
        counts = [np.eye(1, self._quanta + 1, dtype=np.int64)[0]]
        for _ in range(self.n_sites - 1):
            ways = np.convolve(counts[-1], np.ones(self.levels, np.int64))[: self._quanta + 1]
            counts.append(np.minimum(ways, 2**50))
        return counts[::-1]

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def random_configs(self, key: Array, count: int) -> Int[Array, "count sites"]:
        """Starting points for chains: each site is 2S spins ½, set at random within the sector."""
        slots = self.n_sites * (self.levels - 1)
        draws = jax.random.uniform(key, (count, slots), jnp.float32)
        up = draws < 0.5 if self.total_sz is None else jnp.argsort(draws) < self._quanta
        raised = up.reshape(count, self.n_sites, -1).sum(axis=-1, dtype=CONFIG_DTYPE)
        return 2 * raised - (self.levels - 1)

    def check_model(self, model: Model, drawing: bool = False) -> None:
        """Refuse a built-in model of another spin or sector, or one `drawing` outside this one."""
        super().check_model(model, drawing)
        for network in model.networks:
            if network is not model:
                self.check_model(network, drawing)
        if model.networks != [model]:
            return
        if isinstance(model.source, Flow):
            raise InputError(
                f"{type(model.source).__name__} is a flow of real coordinates, and the Hamiltonian "
                f"has {self}. Use a model of spins."
            )
        if not model.offering(OnSites):
            return
        if model.source.spin != self.spin:
            raise InputError(
                f"The model has spin = {spin_text(model.source.spin)} and the Hamiltonian has "
                f"spin = {spin_text(self.spin)}. Give the model hamiltonian.space.spin."
            )
        sector = getattr(model.source, "total_sz", None)
        if sector is not None and self.total_sz is None and model.has_own_signs:
            raise InputError(
                f"The model has total_sz = {sector}, and the Hamiltonian has no fixed Sz. Use a "
                "PairPfaffian, or a MatrixProduct with no total_sz."
            )
        if sector != self.total_sz and (drawing or sector is not None):
            raise InputError(
                f"The model has total_sz = {sector} and the Hamiltonian has total_sz = "
                f"{self.total_sz}. Give the model the Hamiltonian's, or the Hamiltonian the "
                "model's. With no total_sz, it has that of the lowest state."
            )

    def check(self, configs: Array) -> None:
        """Refuse configurations of another space, as far as they can be looked at."""
        super().check(configs)
        check_configs(configs, self.spin)
        if self.total_sz is not None and not isinstance(configs, jax.core.Tracer):
            totals = np.asarray(configs).sum(axis=-1) / 2
            if (strays := totals[totals != self.total_sz]).size:
                raise InputError(
                    f"A configuration has total Sz = {strays[0]:g}, outside the Hamiltonian's "
                    f"sector, total_sz = {self.total_sz:g}. Draw them with vmc.sample."
                )
