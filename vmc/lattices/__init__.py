"""Lattices: sites, the distances between them, their bonds and their point groups.

It imports only `support`.
"""

from vmc.lattices.lattice import Lattice as Lattice
from vmc.lattices.lattice import (
    chain,
    cubic,
    edge_list,
    honeycomb,
    kagome,
    pyrochlore,
    shuriken,
    square,
    triangular,
    unit_cell,
)

__all__ = [
    "chain",
    "cubic",
    "edge_list",
    "honeycomb",
    "kagome",
    "pyrochlore",
    "shuriken",
    "square",
    "triangular",
    "unit_cell",
]
