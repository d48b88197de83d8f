"""The operators D·G that make the excitations, the most compact first.

G is a *generator*: 1, a seed of the probed operator, or a move of H. D is a product of the values
on some sites near it. With G = 1 these are Feynman's density wave and its backflow. With G = c they
are a hole, dressed by the spins and charges around it.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.stats import rankdata

from vmc.operators.expansion import Product
from vmc.operators.matrix_elements import rows_by_move
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.spectra.sources import Channel
from vmc.spectra.translations import Translations
from vmc.spectra.words import Row, row_of

MOST_FACTORS = 5
# An operator's rank is the product, over its factors, of this and of the number of sites that lie
# as near to the others as the factor does. So a distant pair ranks with a compact triple.
FACTOR_RANK = 2.0
# That of a move of H, by itself.
MOVE_RANK = 2.0
# Of the clusters with one more factor, so many for each wanted one are looked at.
SURPLUS = 16


class Generator(NamedTuple):
    """rows: one for each translation. modes: those of the first.

    barred: modes on which a factor of D would give nothing new.
    parity: that of the number of factors which D needs, if a symmetry fixes it.
    """

    rows: list[Row]
    modes: tuple[int, ...]
    barred: tuple[int, ...] = ()
    parity: int | None = None
    log_rank: float = 0.0


class Excitation(NamedTuple):
    """factors: the modes of D, before any translation."""

    log_rank: float
    generator: int
    factors: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Basis:
    """with_moves: whether the moves of H are generators. Only they can shift the nodes of ψ."""

    hamiltonian: LatticeHamiltonian
    channel: Channel
    translations: Translations
    with_moves: bool = True

    @functools.cached_property
    def generators(self) -> list[Generator]:
        """The seeds come first."""
        found = []
        for seed in self.channel.seeds:
            images = self.translations.images(seed)
            rows = [row_of(word, factor, self.hamiltonian.expansion) for word, factor in images]
            modes = tuple(dict.fromkeys(mode for _, mode in seed))
            found.append(Generator(rows, modes, modes if self._has_two_levels else ()))
        if self.channel.is_neutral and not self.channel.particles_added:
            found.append(Generator([((), {(): 1})], (), parity=self.parity))
            found += self._moves_of_h() if self.with_moves else []
        return found

    @property
    def _has_two_levels(self) -> bool:
        return self.hamiltonian.space.levels == 2

    @functools.cached_property
    def parity(self) -> int | None:
        """Of products of Sᶻ, if reversing all spins keeps H and the sector."""
        hamiltonian, seeds = self.hamiltonian, self.channel.seeds
        parities = {len(seed) % 2 for seed in seeds}
        is_of_sz = all(symbol == "Sz" for seed in seeds for symbol, _ in seed)
        is_fixed = is_of_sz and len(parities) == 1 and not hamiltonian.space.total_sz
        return parities.pop() if is_fixed and hamiltonian.is_even else None

    def _moves_of_h(self) -> list[Generator]:
        rows, found = rows_by_move(self.hamiltonian.expansion), []
        seen: set[Product] = {()}
        for move in list(rows):
            if move in seen:
                continue
            modes, shifts = zip(*move, strict=True)
            moved = self.translations.modes[:, modes].tolist()
            images = [tuple(sorted(zip(own, shifts, strict=True))) for own in moved]
            seen.update(images)
            apart = self._log_ranks[np.ix_(modes, modes)].max() + np.log(MOVE_RANK)
            barred, parity = (modes[1:], self.parity) if self._has_two_levels else ((), None)
            found.append(Generator([(x, rows[x]) for x in images], modes, barred, parity, apart))
        return found

    def first(self, count: int) -> list[Excitation]:
        """The seeds, and then up to `count` in all. Operators of one rank are kept together."""
        seeds = [Excitation(-1, number, ()) for number in range(len(self.channel.seeds))]
        others: list[Excitation] = []
        for number, generator in enumerate(self.generators):
            is_seed = number < len(seeds)
            if is_seed and not generator.rows[0][0]:
                continue  # It is diagonal, and so among the products itself.
            others += (
                Excitation(round(rank, 9), number, factors)
                for rank, factors in self._products(generator, count)
                if (factors or not is_seed) and (factors or generator.modes)
                if generator.parity in (None, len(factors) % 2)
            )
        return seeds + up_to(sorted(others), count - len(seeds))

    def _products(self, generator: Generator, count: int) -> list[tuple[float, tuple[int, ...]]]:
        """For each number of factors, those of the lowest rank."""
        size, most_often = self.hamiltonian.space.n_sites, self.hamiltonian.space.levels - 1
        share = -(-4 * count // len(self.generators)) if generator.modes else count
        clusters, ranks = np.zeros((1, 0), int), np.array([generator.log_rank])
        found: list[tuple[float, tuple[int, ...]]] = [(generator.log_rank, ())]
        for _ in range(MOST_FACTORS):
            held = np.hstack([clusters, np.tile(generator.modes, (len(clusters), 1)).astype(int)])
            added = self._log_ranks[held].min(axis=1) if held.size else np.zeros((1, size))
            added[(clusters[..., None] == np.arange(size)).sum(axis=1) >= most_often] = np.inf
            added[:, generator.barred] = np.inf
            candidates = (ranks[:, None] + added).ravel()
            best = np.argsort(candidates, kind="stable")[: max(SURPLUS * share, size)]
            parents, modes = np.divmod(best := best[np.isfinite(candidates[best])], size)
            grown = np.sort(np.column_stack([clusters[parents], modes]))
            grown = grown if generator.modes else self._first_images(grown)
            firsts = np.sort(np.unique(grown, axis=0, return_index=True)[1])[: share + 1]
            clusters, ranks = grown[firsts], candidates[best][firsts]
            found += zip(ranks.tolist(), map(tuple, clusters.tolist()), strict=True)
            if not len(clusters):
                break
        return found

    def _first_images(self, clusters: np.ndarray) -> np.ndarray:
        """Of the translations of each cluster, the first in lexicographic order."""
        modes = self.translations.modes
        homeward = modes.argmin(axis=0)[clusters]
        images = np.sort(modes[homeward[..., None], clusters[:, None]])
        first = np.lexsort(np.moveaxis(images, -1, 0)[::-1], axis=-1)[:, 0]
        return images[np.arange(len(clusters)), first]

    @functools.cached_property
    def _log_ranks(self) -> np.ndarray:
        """For each pair of modes, what a factor on one adds beside a factor on the other."""
        width = self.hamiltonian.space.modes_per_site
        distances = _distances(self.hamiltonian).round(6).repeat(width, 0).repeat(width, 1)
        ranks = rankdata(distances, "max", axis=1)
        return np.log(FACTOR_RANK * np.maximum(ranks, ranks.T))


def up_to(excitations: list[Excitation], count: int) -> list[Excitation]:
    """The first ones, without a part of a rank, unless that would leave under half of them."""
    if len(excitations) <= count or count <= 0:
        return excitations[: max(count, 0)]
    whole = [each for each in excitations if each.log_rank < excitations[count].log_rank]
    return whole if 2 * len(whole) > count else excitations[:count]


def _distances(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """Between sites: on the lattice, or else along the terms of H."""
    size, lattice = hamiltonian.n_sites, hamiltonian.lattice
    if lattice and len(lattice.shell_distances):
        (first, second), lengths = lattice.pairs()[0].T, lattice.pairs()[1]
        distances = np.where(np.eye(size, dtype=bool), 0, np.inf)
        distances[first, second] = distances[second, first] = lengths
        return distances
    terms = [term.factors for term in hamiltonian.operator.terms if term.factors]
    ends = np.array([(term[0][1], site) for term in terms for _, site in term]).reshape(-1, 2)
    joined = coo_array((np.ones(len(ends)), tuple(ends.T)), (size, size)).tocsr()
    return csgraph.shortest_path(joined, directed=False, unweighted=True)
