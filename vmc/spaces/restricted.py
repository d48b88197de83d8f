"""Spins whose configurations must meet conditions, or whose sites carry different spins."""

import dataclasses
import functools
from collections import defaultdict
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ansatz.networks.encoding import own_levels
from samplers.mcmc.conditions import Conditions, GuardedMoves
from samplers.mcmc.moves import CONFIG_DTYPE, Moves, level_index
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError

# The partial configurations that a search keeps: at first, and if those all come to a dead end.
KEPT, KEPT_EVENLY, KEPT_ON_RETRY = 2**12, 2**14, 2**17
MOST_COUNTED, MOST_KEPT = 2**21, 2**26
MOST_GUARD_ENTRIES = 2**25
ROWS_PER_CHUNK = 2**12


class _Found(NamedTuple):
    """Configurations, and the size of the space. It is an estimate unless they are all there."""

    configs: np.ndarray
    size: int
    # Whether finding none proves that there are none.
    is_sure: bool


class _Term(NamedTuple):
    """One product of a condition, and the range in which the sum must lie once it is added."""

    condition: tuple[int, int]
    sites: np.ndarray
    factors: np.ndarray
    least_total: float
    most_total: float
    is_last: bool


@dataclasses.dataclass(frozen=True)
class RestrictedSpace(SpinSpace):
    """The configurations that meet all `conditions`. `spin` may hold one value for each site."""

    conditions: tuple[Conditions, ...] = ()

    def __str__(self) -> str:
        return super().__str__() + ", constrained" * self.is_constrained

    @property
    def is_constrained(self) -> bool:
        return bool(self.conditions)

    @functools.cached_property
    def _sector(self) -> tuple[Conditions, ...]:
        """A fixed total Sᶻ as a condition."""
        if self.total_sz is None:
            return ()
        total, sites = np.array([self.total_sz]), np.arange(self.n_sites)[None, :, None]
        return (Conditions(sites, self.values[sites] / 2, total - 0.25, total + 0.25),)

    @functools.cached_property
    def _ranges(self) -> tuple[Conditions, ...]:
        """That no smaller spin takes a level of the largest."""
        sites = np.flatnonzero(np.array(self.site_levels) < self.levels)[:, None, None]
        is_own, bound = own_levels(self.spin, self.n_sites), np.ones(len(sites))
        return (Conditions(sites, 1.0 * is_own[sites], bound / 2, 2 * bound),) if len(sites) else ()

    @functools.cached_property
    def _terms_ending_at(self) -> dict[int, list[_Term]]:
        ending = defaultdict(list)
        for group, conditions in enumerate((*self.conditions, *self._sector)):
            least = most = np.ones(conditions.sites.shape[:2])
            for factors in np.moveaxis(conditions.factors, 2, 0):
                corners = np.concatenate([least[..., None] * factors, most[..., None] * factors], 2)
                least, most = corners.min(axis=2), corners.max(axis=2)
            for row, sites in enumerate(conditions.sites):
                order = np.argsort(sites.max(axis=1), kind="stable")
                low = conditions.low[row] - (most[row].sum() - most[row, order].cumsum())
                high = conditions.high[row] - (least[row].sum() - least[row, order].cumsum())
                for k, t in enumerate(order):
                    factors, is_last = conditions.factors[row, t], k == len(order) - 1
                    term = _Term((group, row), sites[t], factors, low[k], high[k], is_last)
                    ending[sites[t].max()].append(term)
        return ending

    def _search(self, kept: int, evenly: bool = False) -> _Found:
        """Set one site after another, and drop what can no longer meet a condition.

        Past `kept` partial configurations, a random share goes on and stands for the others.

        evenly: keep as many for each value of the running totals, since a rare one may be the only
            way on.
        """
        rng, log_weights, is_sure = np.random.default_rng(0), np.zeros(1), True
        configs, totals = np.zeros((1, 0), np.int8), dict[Any, np.ndarray]()
        for site in range(self.n_sites):
            values = np.unique(self.values[site]).astype(np.int8)
            parents = np.repeat(np.arange(len(configs)), len(values))
            configs = np.column_stack([configs[parents], np.tile(values, len(configs))])
            totals = {key: total[parents] for key, total in totals.items()}
            alive = np.ones(len(configs), bool)
            for term in self._terms_ending_at.get(site, []):
                levels = level_index(configs[:, term.sites], self.levels)
                product = term.factors[np.arange(len(term.sites)), levels].prod(axis=1)
                total = totals.pop(term.condition, 0) + product
                alive &= (total >= term.least_total) & (total <= term.most_total)
                if not term.is_last:
                    totals[term.condition] = total
            rows, log_weights = np.flatnonzero(alive), log_weights[parents]
            if evenly and len(rows) > kept:
                mixed = sum((rng.random() * x[rows] for x in totals.values()), np.zeros(len(rows)))
                chosen, shares = _from_each_kind(mixed.round(9), log_weights[rows], kept, rng)
                rows = rows[chosen]
                log_weights[rows] = shares
            if len(rows) > kept:
                log_weights, is_sure = log_weights + np.log2(len(rows) / kept), False
                rows = np.sort(rng.choice(rows, kept, replace=False))
            configs, totals = configs[rows], {key: total[rows] for key, total in totals.items()}
            log_weights = log_weights[rows]
        power = int(log_weights.max(initial=0))  # The size may be past any float.
        size = round(Fraction((2 ** (log_weights - power)).sum()) * 2**power)
        if evenly and size > len(configs):
            weights = 2 ** (log_weights - power)
            configs = configs[np.unique(rng.choice(len(configs), kept, p=weights / weights.sum()))]
        return _Found(configs, size, is_sure)

    @functools.cached_property
    def _some(self) -> _Found:
        for kept, evenly in ((KEPT, False), (KEPT_EVENLY, True), (KEPT_ON_RETRY, False)):
            if (found := self._search(kept, evenly)).size or found.is_sure:
                break
        return found

    @property
    def is_empty(self) -> bool:
        return not self._some.size

    @functools.cached_property
    def _all(self) -> np.ndarray:
        configs, count, _ = self._search(MOST_KEPT)
        if count > len(configs):
            raise InputError(f"The configurations of {self} are too many to list. Use fewer sites.")
        return configs

    @functools.cached_property
    def dimension(self) -> int:
        """Past a few million it is an estimate."""
        configs, count, _ = self._some
        return len(self._all) if len(configs) < count <= MOST_COUNTED else count

    def examples(self) -> np.ndarray:
        """A few thousand configurations, or all if they are fewer."""
        if self.is_empty:
            raise InputError(
                f"No configuration of {self} was found. Check that the constraints agree with "
                "each other, and with total_sz."
            )
        return self._some.configs.astype(CONFIG_DTYPE)

    def all_configs(self) -> np.ndarray:
        return self._all

    def first_config(self) -> np.ndarray:
        return self.examples()[0]

    def random_configs(self, key: Array, count: int) -> Int[Array, "count sites"]:  # type: ignore[override]
        examples = self.examples()
        return jnp.asarray(examples)[jax.random.randint(key, (count,), 0, len(examples), jnp.int32)]

    def holds(self, configs: np.ndarray) -> np.ndarray:
        rows = np.reshape(configs, (-1, self.n_sites))
        held = super().holds(rows) & (abs(rows) < np.array(self.site_levels)).all(axis=1)
        for start in range(0, len(rows), ROWS_PER_CHUNK):
            chunk = slice(start, start + ROWS_PER_CHUNK)
            for conditions in self.conditions:
                held[chunk] &= conditions.hold(rows[chunk].astype(CONFIG_DTYPE))
        return held.reshape(np.shape(configs)[:-1])

    def count_fixed_by(self, permutation: np.ndarray, flip: bool) -> int:
        configs = self.all_configs()
        return int((configs[:, permutation] == (-configs if flip else configs)).all(axis=1).sum())

    @property
    def can_count_fixed(self) -> bool:
        return self.dimension <= KEPT_ON_RETRY

    def guarded(self, moves: Moves, keeps_sz: bool = True) -> Moves:
        conditions = (*self.conditions, *self._ranges, *(() if keeps_sz else self._sector))
        if not (len(moves) and conditions):
            return moves
        guards = []
        for each in conditions:
            rows = each.rows_changed_by(moves)
            if (entries := rows.size * each.factors[0].size) > MOST_GUARD_ENTRIES:
                raise InputError(
                    f"Checking {len(moves):,} moves against the constraints needs a table of "
                    f"{entries:,} entries, past the limit of {MOST_GUARD_ENTRIES:,}. Use fewer "
                    "terms, or constraints on fewer sites."
                )
            guards.append(each.after(moves, rows))
        table = {field.name: getattr(moves, field.name) for field in dataclasses.fields(Moves)}
        return GuardedMoves(**table, guards=tuple(guards))

    def check(self, configs: Array) -> None:
        super().check(configs)
        if not isinstance(configs, jax.core.Tracer) and not self.holds(np.asarray(configs)).all():
            raise InputError("A configuration breaks the constraints. Draw them with vmc.sample.")


def _from_each_kind(
    kinds: np.ndarray, log_weights: np.ndarray, kept: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows drawn by weight, as many of each kind, and their equal shares of its weight, as log₂."""
    _, labels, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    draws = np.log(2) * log_weights + rng.gumbel(size=len(kinds))
    quota, order = max(kept // len(counts), 1), np.lexsort((-draws, labels))
    starts = counts.cumsum() - counts
    rows = np.sort(order[np.arange(len(kinds)) - starts[labels[order]] < quota])
    shares = np.logaddexp2.reduceat(log_weights[order], starts) - np.log2(counts.clip(max=quota))
    return rows, shares[labels[rows]]
