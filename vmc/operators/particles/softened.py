"""Constraints on numbers of fermions as a mean field sees them: met on average.

A local spin is a site with exactly one electron. Orbitals that hybridise it with its neighbours, at
an energy that half fills it, give a Kondo singlet once they are projected on that constraint.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csgraph
from scipy.special import expit

from vmc.lattices.crystal import DISTANCE_TOLERANCE
from vmc.lattices.lattice import Lattice
from vmc.operators.algebra import Operator, Term
from vmc.operators.particles.mean_field import STRENGTH, MeanField
from vmc.spaces.particles import FermionSpace

# Of the coupling to a site that nothing hops to, and of the bandwidth between two species.
KONDO_SHARE, WEAK_LINK = 0.1, 0.005
# Of the bandwidth.
TEMPERATURE = 0.01


def softened(
    operator: Operator,
    space: FermionSpace,
    sums: list[tuple[np.ndarray, float]],
    lattice: Lattice | None,
) -> Operator:
    """H with hops that mix what the constraints keep apart, and a potential for each of them."""
    mean_field, width = MeanField(operator, space), space.modes_per_site
    free = mean_field.free_levels()
    scale = float(np.ptp(np.linalg.eigvalsh(free)))
    scale = scale or max((abs(term.coupling) for term in operator.terms), default=0) or 1.0
    links = np.kron(_links(operator, free, width, lattice, scale), np.eye(width))
    weights = np.array([each for each, _ in sums])
    totals = np.array([total for _, total in sums] + [*space.numbers], float)
    weights = np.vstack([weights, space.charge_weights])
    filling = np.linalg.lstsq(weights, totals - weights.sum(axis=1) / 2)[0] + 0.5
    levels = mean_field.one_body(np.diag(filling), STRENGTH) + links
    shifts = _potentials(levels, weights, totals, TEMPERATURE * scale) @ weights
    added = (links + np.diag(shifts)).round(10)
    names = ["_up", "_down"] if width == 2 else [""]
    return operator + Operator(
        Term(
            complex(added[i, j]),
            ((f"cdag{names[i % width]}", i // width), (f"c{names[j % width]}", j // width)),
        )
        for i, j in np.argwhere(added).tolist()
    )


def _links(
    operator: Operator, free: np.ndarray, width: int, lattice: Lattice | None, scale: float
) -> np.ndarray:
    """Hops between sites that no path of hops joins, if they interact or else are nearest."""
    sites = len(free) // width
    hops = abs(free).reshape(sites, width, sites, width).sum(axis=(1, 3)) * (1 - np.eye(sites))
    parts = csgraph.connected_components(hops)[1]
    are_apart, is_local = parts[:, None] != parts, ~hops.any(axis=1)
    couplings = np.zeros((sites, sites))
    for coupling, factors in operator.terms:
        if len(ends := list({site for _, site in factors})) == 2:
            couplings[ends, ends[::-1]] += abs(coupling)
    links = KONDO_SHARE * couplings * (is_local[:, None] | is_local)
    if lattice and len(lattice.shell_distances):
        pairs, distances = lattice.pairs()
        is_between = are_apart[tuple(pairs.T)]
        nearest = distances[is_between].min(initial=np.inf) * (1 + DISTANCE_TOLERANCE)
        first, second = pairs[is_between & (distances <= nearest)].T
        is_free = ~(is_local[first] & is_local[second])
        couplings[first[is_free], second[is_free]] = couplings[second[is_free], first[is_free]] = 1
    return -np.maximum(links, WEAK_LINK * scale * (couplings > 0)) * are_apart


def _potentials(
    levels: np.ndarray, weights: np.ndarray, totals: np.ndarray, temperature: float
) -> np.ndarray:
    """The Lagrange multipliers with which a warm Fermi sea has these totals."""

    def dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        energies, orbitals = np.linalg.eigh(levels + np.diag(multipliers @ weights))
        grand = -temperature * np.logaddexp(0, -energies / temperature).sum()
        filling = abs(orbitals) ** 2 @ expit(-energies / temperature)
        return multipliers @ totals - grand, totals - weights @ filling

    return minimize(dual, np.zeros(len(totals)), jac=True, method="L-BFGS-B").x
