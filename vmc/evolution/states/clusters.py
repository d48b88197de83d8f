"""The clusters and pairs of the default model, as many as a number of parameters allows."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csgraph

from ansatz.networks.correlators.layout import Cluster, Images, Layout
from vmc.operators.on_lattice import LatticeHamiltonian

LARGEST_TABLE = 2**18
PAIR_SHARE, MIDDLING_SIZES = 0.4, (4, 6)
# Small tables move the configurations that the samples have not reached.
BESIDE_THE_WHOLE = 60


def distances(hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """Between each two sites: the lattice's, or else the path along the strongest couplings."""
    sites, lattice = hamiltonian.space.n_sites, hamiltonian.lattice
    found = np.zeros((sites, sites))
    if lattice and lattice.positions is not None:
        pairs, lengths = lattice.pairs()
        found[tuple(pairs.T)] = lengths
        site_of = np.arange(sites) // hamiltonian.space.modes_per_site
        return (found + found.T)[np.ix_(site_of, site_of)]
    for product, coefficient in hamiltonian.expansion.coefficients.items():
        for (i, _), (j, _) in itertools.combinations(product, 2):
            found[i, j] += abs(coefficient)
    lengths = np.divide(found.max(), found, out=np.zeros_like(found), where=found > 0)
    return csgraph.shortest_path(lengths, directed=False)


class Clusters:
    """Balls about each site and each nearest bond, of which the symmetries leave a few distinct."""

    def __init__(self, hamiltonian: LatticeHamiltonian, images: Images) -> None:
        self._levels = hamiltonian.space.levels
        self._distances = distances(hamiltonian)
        space, sites = hamiltonian.space, hamiltonian.space.n_sites
        # Most configurations have other numbers of particles, and need no entry of their own.
        is_sparse = space.has_particles and self._levels**sites <= LARGEST_TABLE
        self._images = images._replace(held=space.all_configs()) if is_sparse else images
        self._sites = self._distinct((site,) for site in range(sites))
        left, right = np.triu_indices(sites, 1)
        lengths = self._distances[left, right].round(9)
        order = np.argsort(lengths, kind="stable")
        self._pairs = self._distinct(zip(left[order].tolist(), right[order].tolist(), strict=True))
        nearest = np.where(self._distances > 0, self._distances, np.inf).min(axis=1) * (1 + 1e-9)
        self._bonds: list[Cluster] = [
            (i, j)
            for i, j in self._pairs
            if self._distances[i, j] <= max(nearest[i], nearest[j]) < np.inf
        ]

    def _distinct(self, clusters: Iterator[Cluster]) -> list[Cluster]:
        """One of each orbit."""
        seen, kept = set[Cluster](), []
        for cluster in clusters:
            if cluster not in seen:
                kept.append(cluster)
                images = np.sort(self._images.permutations[:, cluster], axis=1)
                seen.update(map(tuple, images.tolist()))
        return kept

    def _balls(self, centres: list[Cluster], size: int) -> list[Cluster]:
        """About each centre, as many whole shells as hold at most `size` sites."""
        balls = []
        for centre in centres:
            squares = (self._distances[list(centre)] ** 2).sum(axis=0).round(6)
            beyond = np.append(np.sort(squares), np.inf)[min(size, len(squares))]
            balls.append(tuple(sorted({*centre, *np.flatnonzero(squares < beyond).tolist()})))
        distinct = self._distinct(iter(balls))
        # One that an edge has cut short lies within another.
        whole = [set(ball) for ball in balls]
        return [ball for ball in distinct if not any(set(ball) < other for other in whole)]

    def _count(self, clusters: list[Cluster], most: int) -> int:
        """Their parameters, or any number above `most` if they have more."""
        count = 0
        for cluster in clusters:
            entries = self._levels ** len(cluster)
            fewest = entries * len(self._images.orbit(cluster)) // len(self._images.flips)
            fewest = 0 if self._images.is_sparse_on(cluster) else fewest
            if entries > LARGEST_TABLE or count + fewest > most:
                return most + 1
            count += self._images.table_numbers(cluster, self._levels).max() + 1
        return count

    def _options(self) -> list[list[Cluster]]:
        """The balls of each size about each kind of centre, the largest first."""
        sites = len(self._distances)
        sizes = range(min(int(np.log(LARGEST_TABLE) / np.log(self._levels)), sites - 1), 2, -1)
        balls = [self._balls(c, size) for size in sizes for c in (self._bonds, self._sites) if c]
        balls.sort(key=lambda each: -np.mean(list(map(len, each))))
        return balls

    def _outside(self, clusters: list[Cluster], held: list[Cluster]) -> list[Cluster]:
        """Those that lie within no image of a cluster that is held."""
        members = np.zeros((len(held), len(self._distances)), bool)
        for row, cluster in zip(members, held, strict=True):
            row[list(cluster)] = True
        images = (self._images.permutations[:, cluster] for cluster in clusters)
        return [c for c, x in zip(clusters, images, strict=True) if not members[:, x].all(-1).any()]

    def layouts(self, budgets: list[int], is_sharp: bool = False) -> list[Layout]:
        """Layouts of up to these numbers of parameters. Each holds all of the one before.

        The first has the sites and the nearest bonds, whatever they take. If one table of the
        whole state fits, it comes at once, beside the smallest layout.
        is_sharp: whether most configurations start far out of the samples' sight. Middling balls
            then carry what is learned of small domains over to large ones.
        """
        clusters, layouts, options = self._sites + self._bonds, list[Layout](), self._options()
        if is_sharp:
            middling = (self._balls(self._bonds or self._sites, size) for size in MIDDLING_SIZES)
            for balls in middling:
                if self._count(new := self._outside(balls, clusters), budgets[0]) <= budgets[0] / 4:
                    clusters = clusters + new
        spent = self._count(clusters, 2**62)
        everything = [tuple(range(len(self._distances)))]
        is_whole = self._count(everything, budgets[-1]) <= budgets[-1]
        for budget in [min(budgets[0], BESIDE_THE_WHOLE)] if is_whole else budgets:
            pairs = self._pairs[: max(int(PAIR_SHARE * budget), len(self._bonds))]
            for option in options:
                left = budget - spent - len(pairs)
                if left <= 0:
                    break
                new = self._outside(option, clusters)
                if (count := self._count(new, left)) <= left:
                    clusters, spent = clusters + new, spent + count
            clusters = clusters + self._outside(everything, clusters) if is_whole else clusters
            layout = Layout(clusters, pairs, self._images, self._levels)
            layouts += [layout] if layout not in layouts else []
        return layouts
