"""Whether a set of moves can take a chain through the whole of a constrained space."""

import numpy as np
from scipy.sparse import coo_array, csgraph

from samplers.mcmc.moves import CONFIG_DTYPE, Moves
from vmc.spaces.restricted import ROWS_PER_CHUNK, RestrictedSpace
from vmc.support.errors import InputError

MOST_EDGES = 2**22
MOST_EXAMPLES = 256


def check_reach(space: RestrictedSpace, tables: list[Moves]) -> None:
    """Refuse moves that provably leave a part out. A large space may hide that they do."""
    if fault := _fault(space, tables):
        raise InputError(
            f"The moves cannot reach the whole of {space}: they {fault}, and a chain would stay "
            "where it starts. Add moves that join the parts, or a constraint that picks one."
        )


def _fault(space: RestrictedSpace, tables: list[Moves]) -> str | None:
    if space.dimension * sum(map(len, tables)) <= MOST_EDGES:
        parts = _part_count(space, tables)
        return f"split its {space.dimension:,} states into {parts:,} parts" if parts > 1 else None
    examples = space.examples()
    examples = examples[:: max(len(examples) // MOST_EXAMPLES, 1)]
    if not np.any([_can_move(moves, examples) for moves in tables], axis=0).all():
        return "lead nowhere from some configurations"
    if _keeps_a_parity(examples, tables):
        return "conserve a parity that the constraints leave free"
    return None


def _can_move(moves: Moves, configs: np.ndarray) -> np.ndarray:
    is_permitted = np.broadcast_to(moves.permits(configs), (len(moves), len(configs)))
    return np.asarray(is_permitted.any(axis=0))


def _part_count(space: RestrictedSpace, tables: list[Moves]) -> int:
    configs = space.all_configs().astype(CONFIG_DTYPE)
    # Random place values tell the configurations apart, whatever their number of sites.
    place_values = np.random.default_rng(0).integers(2**63, size=space.n_sites)
    codes = configs @ place_values
    order, edges = np.argsort(codes), [np.zeros((2, 0), int)]
    for moves in tables:
        for start in range(0, len(configs), ROWS_PER_CHUNK):
            old = configs[start : start + ROWS_PER_CHUNK, moves.sites]
            steps = moves.shifted(old, moves.shifts) - old
            reached = codes[start : start + ROWS_PER_CHUNK, None]
            reached = reached + (steps * place_values[moves.sites]).sum(axis=-1)
            nearest = order[np.searchsorted(codes, reached, sorter=order) % len(codes)]
            rows, columns = np.nonzero(codes[nearest] == reached)
            edges.append(np.stack([start + rows, nearest[rows, columns]]))
    ends = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(configs),) * 2)
    return int(csgraph.connected_components(graph, directed=False)[0])


def _keeps_a_parity(examples: np.ndarray, tables: list[Moves]) -> bool:
    """Whether two configurations differ by no sum of moves, modulo 2."""
    pivots: dict[int, int] = {}

    def reduced(sites: np.ndarray) -> int:
        mask = sum(1 << site for site in sites.tolist())
        while mask.bit_length() in pivots:
            mask ^= pivots[mask.bit_length()]
        return mask

    for moves in tables:
        for sites, shifts in zip(np.asarray(moves.sites), np.asarray(moves.shifts), strict=True):
            if mask := reduced(sites[shifts % 2 == 1]):
                pivots[mask.bit_length()] = mask
    return any(reduced(np.flatnonzero(row // 2 % 2)) for row in examples - examples[0])
