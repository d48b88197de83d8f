"""A Hamiltonian along a line through its sites, as a matrix-product operator."""

import functools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from vmc.operators.on_lattice import LatticeHamiltonian

MOST_STATES_AT_A_CUT, MOST_SITES = 81, 1024
# Of the off-diagonal terms on a site. DMRG keeps every tail, at a cost that grows as N³.
WEAK_TAIL, MOST_SITES_WITH_TAILS = 0.02, 128
# Folding a ring costs accuracy on every site. Leaving one long bond costs it only at that seam.
MOST_FOLDED_SITES = 256


class Line(NamedTuple):
    """order: of the sites. width: the most sites on one side of a cut that terms join across it.

    tail_width: how many more are joined only by weak diagonal terms, which entangle little.
    """

    order: tuple[int, ...]
    width: int
    tail_width: int


def _joined(hamiltonian: LatticeHamiltonian, weakest_diagonal: float) -> np.ndarray:
    shifts, joined = hamiltonian.expansion.basis.shifts, np.eye(hamiltonian.n_sites, dtype=bool)
    for sites in {
        tuple(site for site, _ in product)
        for product, coefficient in hamiltonian.expansion.coefficients.items()
        if abs(coefficient) >= weakest_diagonal or any(shifts[index] for _, index in product)
    }:
        joined[np.ix_(sites, sites)] = True
    return joined


@functools.lru_cache(maxsize=4)
def narrowest_line(hamiltonian: LatticeHamiltonian) -> Line:
    """Of a few orders, the one whose cuts are narrowest, and then whose terms are shortest."""
    line = _narrowest(hamiltonian, _joined(hamiltonian, weakest_diagonal=0))
    is_chain = hamiltonian.crystal and len(hamiltonian.crystal.periods) == 1
    if _fits(hamiltonian, line) or not is_chain or hamiltonian.n_sites > MOST_SITES_WITH_TAILS:
        return line
    weakest = WEAK_TAIL * hamiltonian.off_diagonal_norm / hamiltonian.n_sites
    order, width, _ = _narrowest(hamiltonian, _joined(hamiltonian, weakest))
    return Line(order, width, line.width - width)


def _fits(hamiltonian: LatticeHamiltonian, line: Line) -> bool:
    return hamiltonian.space.levels**line.width <= MOST_STATES_AT_A_CUT


def _narrowest(hamiltonian: LatticeHamiltonian, joined: np.ndarray) -> Line:
    banded = csgraph.reverse_cuthill_mckee(csr_array(joined), symmetric_mode=True)
    orders = [np.arange(len(joined)), banded]
    if crystal := hamiltonian.crystal:
        for along in np.repeat(crystal.cells, len(crystal.basis), axis=0).T:
            # Folded, a ring has no term that spans the whole line.
            folded = np.minimum(2 * (along - along.min()), 2 * (along.max() - along) + 1)
            orders += [np.argsort(key, kind="stable") for key in (along, folded)]
        if crystal.periodic.all() and len(crystal.periods) == 1 and len(joined) > MOST_FOLDED_SITES:
            orders = orders[:1]

    def cost(order: np.ndarray) -> tuple[int, int, int]:
        ordered, places = joined[np.ix_(order, order)], np.arange(len(order))
        firsts, lasts = ordered.argmax(axis=1), places[-1] - ordered[:, ::-1].argmax(axis=1)
        open_on_left = places + 1 - np.bincount(lasts, minlength=len(order)).cumsum()
        open_on_right = np.bincount(firsts, minlength=len(order)).cumsum() - places - 1
        widths = np.minimum(open_on_left, open_on_right)
        return widths.max(), widths.sum(), ((lasts - places) ** 2).sum()

    best = min(orders, key=cost)
    return Line(tuple(best.tolist()), width=int(cost(best)[0]), tail_width=0)


def is_narrow(hamiltonian: LatticeHamiltonian) -> bool:
    """Whether it is a chain or a ladder of spins, for which a small bond is enough."""
    if hamiltonian.n_sites > MOST_SITES:
        return False
    return not hamiltonian.space.is_constrained and _fits(hamiltonian, narrowest_line(hamiltonian))


@functools.lru_cache(maxsize=1)
def operator_chain(hamiltonian: LatticeHamiltonian, order: tuple[int, ...]) -> list[np.ndarray]:
    """H − E∞ as a product of arrays with axes (left, right, row level, column level).

    On each bond, channel 0 stands for no term yet and channel 1 for a finished one. The others are
    the beginnings of terms, which those that begin alike share.
    """
    place, matrices = np.argsort(order).tolist(), hamiltonian.expansion.basis.matrices
    channels: list[dict[object, int]] = [{(): 0, None: 1} for _ in range(len(order) + 1)]
    entries: list[dict[tuple[int, int], np.ndarray]] = [{} for _ in order]
    for product, coefficient in hamiltonian.expansion.coefficients.items():
        if not (factors := {place[site]: index for site, index in product}):
            continue
        begun: tuple[tuple[int, int], ...] = ()
        for k in range(min(factors), max(factors) + 1):
            left, matrix = channels[k][begun], matrices[factors.get(k, 0)]
            begun += ((k, factors[k]),) if k in factors else ()
            if k == max(factors):
                weight = coefficient if coefficient.imag else coefficient.real
                entries[k][left, 1] = entries[k].get((left, 1), 0) + weight * matrix
            else:
                entries[k][left, channels[k + 1].setdefault(begun, len(channels[k + 1]))] = matrix

    dtype = np.result_type(float, *{x.dtype for own in entries for x in own.values()})
    chain = []
    for k, own in enumerate(entries):
        array = np.zeros((len(channels[k]), len(channels[k + 1]), *matrices[0].shape), dtype)
        array[0, 0] = array[1, 1] = matrices[0]
        for (left, right), matrix in own.items():
            array[left, right] = matrix
        chain.append(array)
    chain[0] = chain[0][:1]
    chain[-1] = chain[-1][:, 1:2]
    return chain
