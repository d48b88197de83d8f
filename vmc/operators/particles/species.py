"""The parts of a lattice that H keeps apart: layers, orbitals or legs with no hops between."""

from collections import Counter

import numpy as np
from scipy.sparse import coo_array, csgraph

from vmc.operators.algebra import Operator, gain_of
from vmc.spaces.particles import ParticleSpace


def separate_parts(operator: Operator, space: ParticleSpace) -> list[list[int]]:
    """The sites of each part whose number of particles is conserved, by their first site."""
    links, sources = [(0, 0)], set[int]()
    for coupling, factors in operator.terms:
        gains = Counter[int]()
        for symbol, site in factors if coupling else ():
            gains[site] += gain_of(symbol) * (symbol[0] == "c" or not space.is_fermionic)
        changed = [site for site, gain in gains.items() if gain]
        links += [(changed[0], site) for site in changed[1:]]
        sources.update(changed if sum(gains.values()) else ())
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), (space.lattice_sites,) * 2)
    count, labels = csgraph.connected_components(graph, directed=False)
    parts = (np.flatnonzero(labels == label).tolist() for label in range(count))
    return [part for part in parts if sources.isdisjoint(part)]
