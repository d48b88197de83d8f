"""Metropolis moves that fit a Hamiltonian: they reach its whole space and never leave it."""

from typing import Literal

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from samplers.moves import Moves, move_table
from vmc.errors import InputError
from vmc.hamiltonian import Hamiltonian

MoveChoice = Literal["auto", "flip", "exchange", "gaussian", "langevin"]
Row = tuple[tuple[int, int], ...]

MOVES_PER_SITE = 4
WIDEST_MOVE = 4


def choose_moves(hamiltonian: Hamiltonian, choice: MoveChoice) -> Moves:
    space = hamiltonian.space
    in_sector = space.total_sz is not None
    if choice in ("gaussian", "langevin"):
        raise InputError(f"moves = {choice!r} is for real coordinates. For spins use 'auto'.")
    if choice == "flip" and in_sector:
        raise InputError(
            f"moves = 'flip' changes total Sz, which is fixed at {space.total_sz:g} here. "
            "Use moves = 'exchange' or 'auto'."
        )
    if choice == "exchange" and not in_sector:
        raise InputError(
            "moves = 'exchange' keeps total Sz fixed, so it cannot explore this Hamiltonian, whose "
            "space holds every Sz. Use moves = 'flip' or 'auto'."
        )
    rows: list[Row]
    if in_sector:
        rows = [((i, 1), (j, -1)) for i, j in _connected_bonds(hamiltonian)]
    else:
        rows = [((site, 1),) for site in range(space.n_sites)]
        if choice == "auto":
            # If H flips spins in pairs, ψ may vanish after any single flip, and trap the chains.
            rows += _strongest_moves(hamiltonian)
    if space.levels > 2:
        rows += [tuple((site, -shift) for site, shift in row) for row in rows]
    return move_table(list(dict.fromkeys(rows)), space.levels, antiparallel=in_sector)


def _strongest_moves(hamiltonian: Hamiltonian) -> list[Row]:
    """The Hamiltonian's own moves of a few sites, up to `MOVES_PER_SITE` for each site."""
    moves = hamiltonian.elements.moves
    sites, shifts = np.asarray(moves.sites), np.asarray(moves.shifts)
    widths = (shifts != 0).sum(axis=1)
    strengths = hamiltonian.elements.move_terms.strengths
    order = np.argsort(-strengths, kind="stable")
    order = order[(widths[order] > 1) & (widths[order] <= WIDEST_MOVE)]
    directions = 1 if moves.levels == 2 else 2
    return [
        tuple(zip(sites[m, : widths[m]].tolist(), shifts[m, : widths[m]].tolist(), strict=True))
        for m in order[: MOVES_PER_SITE * directions * hamiltonian.n_sites]
    ]


def _connected_bonds(hamiltonian: Hamiltonian) -> list[tuple[int, int]]:
    """The pairs that H exchanges, and enough others to join all sites into one cluster."""
    bonds = [
        (row[a][0], row[b][0])
        for row in _strongest_moves(hamiltonian)
        for b in range(len(row))
        for a in range(b)
    ]
    clusters = DisjointSet(range(hamiltonian.n_sites))
    for bond in bonds:
        clusters.merge(*bond)
    links = [(i, i + 1) for i in range(hamiltonian.n_sites - 1) if clusters.merge(i, i + 1)]
    return bonds + links or [(0, 0)]
