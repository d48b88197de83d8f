"""What each site of a local network sees, and which sites share their weights."""

import functools
from typing import Any

import numpy as np

from ansatz.networks.local.state import Surroundings
from ansatz.networks.sharing import sharing, site_orbits
from vmc.families import cells
from vmc.families.exchange import exchange_strengths, jastrow_shapes
from vmc.families.stencils import distance_ranks, steps_by_cell
from vmc.operators.on_lattice import LatticeHamiltonian

# The default reach is the largest with which a site sees no more than this many.
MOST_SEEN = 15
# Of the pairs with a Jastrow weight of their own. The further ones only share one by distance.
MOST_PAIRS = 6000


def default_reach(hamiltonian: LatticeHamiltonian) -> int:
    ranks = np.sort(distance_ranks(hamiltonian), axis=1)
    first_unseen = ranks[:, min(MOST_SEEN, len(ranks)) - 1].min()
    return int(np.clip(first_unseen - 1, 1, MOST_SEEN))


@functools.lru_cache(maxsize=8)
def surroundings(hamiltonian: LatticeHamiltonian, reach: int) -> Surroundings:
    """With no unit cells, the k-th nearest site of each takes the same weights."""
    lattice, sites, ranks = hamiltonian.lattice, hamiltonian.n_sites, distance_ranks(hamiltonian)
    np.fill_diagonal(ranks, 0)
    if lattice and (whole := lattice.whole):
        places = np.argsort(whole.numbers)[-sites:]
        numbers = np.append(np.where(whole.numbers < 0, sites, whole.numbers), sites)
        neighbours = numbers[steps_by_cell(lattice, reach)[0][places]]
        kinds = np.unique(places % len(whole.crystal.basis), return_inverse=True)[1]
        nearest = steps_by_cell(lattice, 1)[0].shape[1]
    else:
        order = np.argsort(ranks, axis=1, kind="stable")[:, : (ranks <= reach).sum(axis=1).max()]
        neighbours = np.where(np.take_along_axis(ranks, order, 1) <= reach, order, sites)
        kinds, nearest = np.zeros(sites, int), min((ranks <= 1).sum(axis=1).max(), MOST_SEEN)
    moved: Any = ()
    if cell := cells.own_cell(hamiltonian):
        moved = cells.as_table(cells.translations(hamiltonian.crystal, cell))
    classes, pairs = site_orbits(moved, sites), sharing(moved, (), sites, parity=1).numbers
    is_irregular = classes.max() > kinds.max()
    patterns = jastrow_shapes(hamiltonian).round(4) if is_irregular else ()
    return Surroundings(
        neighbours=cells.as_table(neighbours),
        nearest=int(nearest),
        kinds=tuple(kinds.tolist()),
        classes=tuple(classes.tolist()),
        bonds=_excess_of_bonds(hamiltonian, neighbours, kinds),
        shells=_renumbered(ranks, (ranks > 0) & is_irregular),
        pairs=_renumbered(pairs, (ranks > 0) & (ranks <= _furthest(pairs, ranks))),
        patterns=tuple(map(cells.as_table, patterns)),
    )


def _excess_of_bonds(
    hamiltonian: LatticeHamiltonian, neighbours: np.ndarray, kinds: np.ndarray
) -> Any:
    """Over the mean of those with the same weights, in units of the mean of all."""
    strengths = np.pad(exchange_strengths(hamiltonian), (0, 1), constant_values=np.nan)
    bonds = np.ma.masked_invalid(np.take_along_axis(strengths[:-1], neighbours, axis=1))
    if not bonds.any():
        return ()
    usual = np.ma.stack([bonds[kinds == kind].mean(axis=0) for kind in range(kinds.max() + 1)])
    excess = ((bonds - usual[kinds]) / bonds[bonds > 0].mean()).filled(0).round(3)
    return cells.as_table(excess) if excess.any() else ()


def _furthest(pairs: np.ndarray, ranks: np.ndarray) -> float:
    """The last shell that keeps the pairs' own weights within `MOST_PAIRS`."""
    own = np.sort(ranks.ravel()[np.unique(pairs, return_index=True)[1]])
    return min(own[MOST_PAIRS] - 1, own[np.isfinite(own)][-1]) if len(own) > MOST_PAIRS else np.inf


def _renumbered(numbers: np.ndarray, is_kept: np.ndarray) -> Any:
    """From 1 up, with 0 for those that are not kept."""
    found = np.zeros(numbers.shape, int)
    found[is_kept] = 1 + np.unique(numbers[is_kept], return_inverse=True)[1]
    return cells.as_table(found) if is_kept.any() else ()
