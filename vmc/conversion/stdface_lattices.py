"""The lattices of the Standard mode of mVMC and HPhi, and the labels of their bonds.

A label such as 0' ends the names of the couplings on its bonds: J0', t0' and V0'.
"""

import math
from typing import NamedTuple

# The first site in its cell, the second in its own, and the cells from the first to the second.
Bond = tuple[int, int, tuple[int, ...]]
TRIANGULAR = [[1, 0], [0.5, math.sqrt(3) / 2]]
FACE_CENTRED = [[0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]


class Geometry(NamedTuple):
    """kind: our name for it, if we have one. vectors: in units of the lengths of the axes.

    basis: in cells.
    common: by each label, the shorter one whose coupling its bonds take if they have none.
    """

    kind: str | None
    vectors: list[list[float]]
    basis: list[list[float]]
    bonds: dict[str, list[Bond]]
    common: dict[str, str]


def _geometry(
    kind: str | None, vectors: list, basis: list | None, bonds: dict[str, list]
) -> Geometry:
    """With one site in a cell, a bond is given by its cells alone."""
    if basis is None:
        basis = [[0] * len(vectors)]
        bonds = {label: [(0, 0, cells) for cells in own] for label, own in bonds.items()}
    return Geometry(kind, vectors, basis, bonds, {x: x.lstrip("012") for x in bonds})


CHAIN = _geometry("chain", [[1]], None, {"0": [(1,)], "0'": [(2,)], "0''": [(3,)]})
SQUARE = _geometry(
    "square",
    [[1, 0], [0, 1]],
    None,
    {"0": [(1, 0)], "1": [(0, 1)], "0'": [(1, 1)], "1'": [(1, -1)]}
    | {"0''": [(2, 0)], "1''": [(0, 2)]},
)
TRIANGLES = _geometry(
    "triangular",
    TRIANGULAR,
    None,
    {"0": [(1, 0)], "1": [(0, 1)], "2": [(1, -1)]}
    | {"0'": [(-1, 2)], "1'": [(2, -1)], "2'": [(1, 1)]}
    | {"0''": [(2, 0)], "1''": [(0, 2)], "2''": [(2, -2)]},
)
HONEYCOMB = _geometry(
    "honeycomb",
    TRIANGULAR,
    [[0, 0], [1 / 3, 1 / 3]],
    {
        "0": [(0, 1, (0, 0))],
        "1": [(1, 0, (1, 0))],
        "2": [(1, 0, (0, 1))],
        "0'": [(0, 0, (1, -1)), (1, 1, (1, -1))],
        "1'": [(0, 0, (0, 1)), (1, 1, (0, 1))],
        "2'": [(0, 0, (1, 0)), (1, 1, (1, 0))],
        "0''": [(0, 1, (-1, -1))],
        "1''": [(0, 1, (1, -1))],
        "2''": [(0, 1, (-1, 1))],
    },
)
KAGOME = _geometry(
    "kagome",
    TRIANGULAR,
    [[0, 0], [0.5, 0], [0, 0.5]],
    {
        "0": [(1, 2, (0, 0)), (1, 2, (1, -1))],
        "1": [(0, 2, (0, 0)), (2, 0, (0, 1))],
        "2": [(0, 1, (0, 0)), (1, 0, (1, 0))],
        "0'": [(1, 2, (1, 0)), (2, 1, (0, 1))],
        "1'": [(2, 0, (1, 0)), (0, 2, (1, -1))],
        "2'": [(1, 0, (0, 1)), (0, 1, (-1, 1))],
    },
)
ORTHORHOMBIC = _geometry(
    "cubic",
    [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    None,
    {
        "0": [(1, 0, 0)],
        "1": [(0, 1, 0)],
        "2": [(0, 0, 1)],
        "0'": [(0, 1, 1), (0, 1, -1)],
        "1'": [(1, 0, 1), (-1, 0, 1)],
        "2'": [(1, 1, 0), (1, -1, 0)],
        "''": [(1, 1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, -1)],
    },
)
FCC = _geometry(
    None,
    FACE_CENTRED,
    None,
    {
        "0": [(1, 0, 0), (0, 1, -1)],
        "1": [(0, 1, 0), (-1, 0, 1)],
        "2": [(0, 0, 1), (1, -1, 0)],
        "0'": [(-1, 1, 1)],
        "1'": [(1, -1, 1)],
        "2'": [(1, 1, -1)],
    },
)
_TETRAHEDRA = {
    "0": [(0, 1, (0, 0, 0)), (1, 0, (1, 0, 0))],
    "1": [(0, 2, (0, 0, 0)), (2, 0, (0, 1, 0))],
    "2": [(0, 3, (0, 0, 0)), (3, 0, (0, 0, 1))],
    "0'": [(2, 3, (0, 0, 0)), (3, 2, (0, -1, 1))],
    "1'": [(3, 1, (0, 0, 0)), (1, 3, (1, 0, -1))],
    "2'": [(1, 2, (0, 0, 0)), (2, 1, (-1, 1, 0))],
}
# Its primed bonds are nearest ones too.
PYROCHLORE = _geometry(
    None, FACE_CENTRED, [[0, 0, 0], [0.5, 0, 0], [0, 0.5, 0], [0, 0, 0.5]], _TETRAHEDRA
)._replace(common=dict.fromkeys(_TETRAHEDRA, ""))

LADDER = "ladder"
# By their names, in lower case and with no "lattice" at the end.
GEOMETRIES = {
    "chain": CHAIN,
    **dict.fromkeys(["square", "tetragonal"], SQUARE),
    "triangular": TRIANGLES,
    "honeycomb": HONEYCOMB,
    "kagome": KAGOME,
    **dict.fromkeys(["orthorhombic", "simpleorthorhombic", "cubic", "simplecubic"], ORTHORHOMBIC),
    **dict.fromkeys(["fco", "fcorthorhombic", "face-centeredorthorhombic"], FCC),
    **dict.fromkeys(["fcc", "fccubic", "face-centeredcubic"], FCC),
    "pyrochlore": PYROCHLORE,
}


def ladder(legs: int) -> Geometry:
    """It is a ring along its legs, and open across them. No coupling stands for several."""
    rungs = range(legs - 1)
    bonds: dict[str, list[Bond]] = {
        "0": [(k, k + 1, (0,)) for k in rungs],
        "1": [(k, k, (1,)) for k in range(legs)],
        "1'": [(k, k, (2,)) for k in range(legs)],
        "2": [(k, k + 1, (1,)) for k in rungs],
        "2'": [(k, k + 1, (-1,)) for k in rungs],
    }
    basis: list[list[float]] = [[0, k] for k in range(legs)]
    return Geometry(None, [[1, 0], [0, 1]], basis, bonds, {label: label for label in bonds})
