"""Metropolis moves that fit a Hamiltonian: they reach its whole space and never leave it."""

import itertools
from typing import Any, cast

import numpy as np
from scipy.sparse import coo_array, csgraph

from samplers.mcmc.composite import InTurn
from samplers.mcmc.metropolis import Chains
from samplers.mcmc.moves import Moves, move_table
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.protocol import MoveChoice
from vmc.operators.reach import check_reach
from vmc.spaces.restricted import RestrictedSpace
from vmc.spaces.spins import SpinSpace
from vmc.support.checks import pick
from vmc.support.errors import InputError

MoveRow = tuple[tuple[int, int], ...]

MOVES_PER_SITE = 4
WIDEST_MOVE = 4
EXAMPLE_STRIDE = 7


def choose_chains(
    space: SpinSpace,
    elements: MatrixElements,
    choice: MoveChoice,
    sweep_size: int,
    own: list[MoveRow],
    is_even: bool,
) -> Chains | InTurn:
    """A sweep that gives each kind of move its share of the proposals, and at least one.

    own: the user's moves, which "auto" then stands for. is_even: whether s → −s keeps the space.
    """
    if choice in ("gaussian", "langevin"):
        raise InputError(f"moves = {choice!r} is for real coordinates. For spins use 'auto'.")
    kinds = "auto", "flip", "exchange", "far_exchange"
    given = {choice: 1.0} if isinstance(choice, str) else choice
    shares = {pick("moves: the kind", name, kinds): share for name, share in given.items()}
    if "flip" in shares and space.total_sz is not None:
        raise InputError(
            f"moves = {choice!r} changes total Sz, which is fixed at {space.total_sz:g} here. "
            "Use moves = 'exchange' or 'auto'."
        )
    if space.total_sz is None and not shares.keys() & {"flip", "auto"}:
        raise InputError(
            f"moves = {choice!r} keeps total Sz fixed, so it cannot explore this Hamiltonian, "
            "whose space holds every Sz. Use moves = 'flip' or 'auto', alone or in a mixture."
        )
    parts, constrained = [], cast(RestrictedSpace, space) if space.is_constrained else None
    for kind, share in shares.items():
        size = max(round(sweep_size * share / sum(shares.values())), 1)
        if kind == "flip" and len(shares) > 1:
            size = next_odd(size)
        if kind == "auto" and constrained:
            moves = _within_constraints(constrained, elements, own)
        else:
            moves = space.guarded(_moves(space, elements, kind))
        parts.append(Chains(moves, size, kind == "auto" and is_even and not space.total_sz))
    if constrained:
        check_reach(constrained, [part.moves for part in parts])
    return InTurn(tuple(parts)) if len(parts) > 1 else parts[0]


def next_odd(proposals: int) -> int:
    """With an even count of flips, chains that accept them all would never change parity."""
    return proposals if proposals % 2 else proposals + 1


def _moves(space: SpinSpace, elements: MatrixElements, kind: str) -> Moves:
    if kind == "far_exchange" and space.n_sites > 1:
        pairs = np.argwhere(~np.eye(space.n_sites, dtype=bool)).astype(np.int32)
        shifts = np.tile(np.array([1, -1], np.int32), (len(pairs), 1))
        is_half = space.levels == 2
        return Moves(pairs, shifts, space.levels, antiparallel=is_half, balanced=is_half)  # type: ignore[arg-type]
    exchanges = kind != "flip" and (kind != "auto" or space.total_sz is not None)
    rows: list[MoveRow]
    if exchanges:
        rows = [((i, 1), (j, -1)) for i, j in connected_bonds(space, elements)]
    else:
        rows = [((site, 1),) for site in range(space.n_sites)]
        if kind == "auto":
            # If H flips spins in pairs, ψ may vanish after any single flip, and trap the chains.
            rows += _strongest_moves(space, elements)
    return _both_ways(rows, space.levels, exchanges)


def _both_ways(rows: list[MoveRow], levels: int, exchanges: bool) -> Moves:
    if levels > 2:
        rows = rows + [tuple((site, -shift) for site, shift in row) for row in rows]
    return move_table(list(dict.fromkeys(rows)), levels, antiparallel=exchanges)


def _rows_of(moves: Moves, chosen: Any = slice(None)) -> list[MoveRow]:
    pairs = np.stack([moves.sites, moves.shifts], axis=-1)[chosen].tolist()
    return [tuple((site, shift) for site, shift in row if shift) for row in pairs]


def _within_constraints(
    space: RestrictedSpace, elements: MatrixElements, own: list[MoveRow]
) -> Moves:
    """The user's moves, or else all of H's, and the usual ones unless none is ever permitted."""
    if not (rows := own):
        usual = space.guarded(_moves(space, elements, "auto"))
        is_of_use = np.any(usual.permits(space.examples()[::EXAMPLE_STRIDE]), axis=1)
        rows = _rows_of(elements.moves) + list(itertools.compress(_rows_of(usual), is_of_use))
        rows = [tuple(sorted(row)) for row in rows or _rows_of(usual)]
    exchanges = space.total_sz is not None and all(len(row) == 2 for row in rows)
    moves = _both_ways(rows, space.levels, exchanges)
    return space.guarded(moves, keeps_sz=moves.antiparallel)


def _strongest_moves(space: SpinSpace, elements: MatrixElements) -> list[MoveRow]:
    """The Hamiltonian's own moves of a few sites, up to `MOVES_PER_SITE` for each site."""
    moves = elements.moves
    widths = np.count_nonzero(moves.shifts, axis=1)
    strengths = elements.move_terms.strengths
    order = np.argsort(-strengths, kind="stable")
    order = order[(widths[order] > 1) & (widths[order] <= WIDEST_MOVE)]
    directions = 1 if moves.levels == 2 else 2
    return _rows_of(moves, order[: MOVES_PER_SITE * directions * space.n_sites])


def connected_bonds(space: SpinSpace, elements: MatrixElements) -> list[tuple[int, int]]:
    """The pairs that H exchanges, and enough others to join all sites into one cluster."""
    bonds = [
        (row[a][0], row[b][0])
        for row in _strongest_moves(space, elements)
        for b in range(len(row))
        for a in range(b)
    ]
    sites, ends = space.n_sites, np.array(bonds, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(bonds)), tuple(ends)), (sites, sites))
    firsts = np.unique(csgraph.connected_components(graph)[1], return_index=True)[1]
    links = [(site - 1, site) for site in sorted(firsts.tolist())[1:]]
    return bonds + links or [(0, 0)]
