"""H and a Jastrow guide, as the CPU's kernel takes them.

A step takes one site from one level to another. The kernel keeps ψ′/ψ for every step, and a step
that is made multiplies those by one row of `influence`. A move is a few steps. Its matrix element,
and the influence of its steps on each other, are looked up again only when a site near it changes.
So a hop takes no exponential, and its cost is linear in the number of moves.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import dot
from samplers.mcmc.moves import level_index
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.move_tables import move_tables
from vmc.projection.jastrow import JastrowGuide
from vmc.spaces.spins import SpinSpace

# `influence` has this many rows and columns at most, in 64 MB.
MOST_STEPS = 4096
# Nanoseconds of one core: for a hop, and for each move, step, nearby move and factor that it reads.
HOP, MOVE, STEP, NEARBY_MOVE, FACTOR = 150, 1.8, 0.2, 10, 1.5


class Tables(NamedTuple):
    """The operands of the kernel that stay the same, in its order.

    targets: the level that each step ends on. The last step is none, and pads moves.
    moved: for each site of a move: the site, and an offset and a stride that give its step.
    read: for each move an offset into `sizes`, then each site that it depends on with a stride.
    nearby: for each site, the moves that depend on it.
    entries, coefficients, factors: the diagonal terms on each site, as in `MatrixElements`.
    all_coefficients, all_factors: all of those terms, as if on one site.
    """

    influence: Any
    targets: Any
    moved: Any
    read: Any
    sizes: Any
    nearby: Any
    entries: Any
    coefficients: Any
    factors: Any
    all_coefficients: Any
    all_factors: Any


class KernelGuide(NamedTuple):
    """slopes, offsets: log(ψ′/ψ) of every step is x·slopes + offsets, with x less each level 0."""

    tables: Tables
    slopes: Any
    offsets: Any

    @property
    def seconds_per_hop(self) -> float:
        tables = self.tables
        sites = np.count_nonzero(tables.moved[..., 2], axis=1).mean()
        per_site = STEP * len(tables.targets) + NEARBY_MOVE * tables.nearby.shape[1]
        per_site += 2 * FACTOR * tables.factors[0].size
        return 1e-9 * float(HOP + MOVE * len(tables.moved) + sites * per_site)

    def hops(
        self, elements: MatrixElements, configs: Array, uniform: Array, clock: Array
    ) -> tuple[Array, Array]:
        """The new configurations, and each walker's sums."""
        from vmc.projection import kernel  # Numba is slow to import.

        levels = level_index(configs, elements.moves.levels)
        x = levels[..., None] == jnp.arange(1, elements.moves.levels)
        logs = dot(x.reshape(len(x), -1).astype(jnp.float32), self.slopes) + self.offsets
        operands = levels.astype(jnp.int32), jnp.exp(logs), uniform, clock, *self.tables
        results = [operands[0], jax.ShapeDtypeStruct((len(configs), 3), float)]
        work = 20 * uniform.shape[1] * (HOP + len(elements.moves))
        after, sums = kernel.worker(np.dtype(np.float32))(0, operands, results, work)
        return (configs + 2 * (after - levels)).astype(configs.dtype), sums


def for_kernel(
    guide: JastrowGuide, elements: MatrixElements, space: SpinSpace
) -> KernelGuide | None:
    """None where there are no kernels, or the tables would be too large."""
    moves, levels, sites = elements.moves, space.levels, space.n_sites
    shifts = np.asarray(moves.shifts != 0 if levels == 2 else moves.shifts, int)
    kinds = np.setdiff1d(shifts, 0)
    if sites * levels * len(kinds) > MOST_STEPS or not can_call_kernels():
        return None
    if (listed := move_tables(elements, space)) is None:
        return None
    read, sizes = zip(*((table.sites, abs(table.elements)) for table in listed), strict=True)

    # Steps are numbered by site, level and kind. One that would leave the range stays.
    site, level, kind = np.indices((sites, levels, len(kinds))).reshape(3, -1)
    targets = 1 - level if levels == 2 else (level + kinds[kind]).clip(0, levels - 1)
    old, new = (np.append(site * levels + each, 0) for each in (level, targets))
    weights = np.asarray(guide.weights, float)
    slopes = weights[:, new] - weights[:, old]
    by_level = slopes.reshape(sites, levels, -1)

    first_step = moves.sites * levels * len(kinds) + np.searchsorted(kinds, shifts)
    moved = np.stack([moves.sites, first_step, np.full_like(shifts, len(kinds))], axis=-1)
    idle = 0, len(targets), 0
    moved = _padded([own[is_moved] for own, is_moved in zip(moved, shifts != 0, strict=True)], idle)
    if moved.shape[1] == 1:  # The kernel takes steps in pairs.
        moved = np.concatenate([moved, np.broadcast_to(idle, moved.shape)], axis=1)
    starts = np.cumsum([0, *map(len, sizes)])
    strides = [
        [(start, 0), *zip(own, levels ** np.arange(len(own))[::-1], strict=True)]
        for start, own in zip(starts, read, strict=False)
    ]
    tables = Tables(
        influence=np.exp(slopes[new] - slopes[old]).astype(np.float32),
        targets=np.append(targets, 0).astype(np.int32),
        moved=moved.astype(np.int32),
        read=_padded(strides, (0, 0)).astype(np.int32),
        sizes=np.concatenate(sizes).astype(np.float32),
        nearby=_padded(_holding(read, sites), 0).astype(np.int32),
        entries=np.asarray(elements.row_entries.real, float),
        **_terms_by_site(elements, sites),
    )
    offsets = guide.bias[new] - guide.bias[old] + by_level[:, 0].sum(axis=0)
    slopes = (by_level[:, 1:] - by_level[:, :1]).reshape(-1, len(new))
    return KernelGuide(tables, slopes.astype(np.float32), offsets.astype(np.float32))


def _terms_by_site(elements: MatrixElements, sites: int) -> dict[str, np.ndarray]:
    terms = elements.diagonal_terms
    # A last term of zero pads the lists.
    coefficients = np.append(terms.coefficients[0].real, 0.0)
    factors = np.pad(terms.factors[0], [(0, 1), (0, 0)])
    own = _padded(_holding([row[row >= sites] % sites for row in factors], sites), -1).astype(int)
    return {
        "coefficients": coefficients[own],
        "factors": factors[own].astype(np.int32),
        "all_coefficients": coefficients[None],
        "all_factors": factors[None].astype(np.int32),
    }


def _holding(lists: Any, sites: int) -> list[list[int]]:
    """For each site, the numbers of the lists that hold it."""
    found: list[list[int]] = [[] for _ in range(sites)]
    for number, own in enumerate(lists):
        for site in set(own.tolist()):
            found[site].append(number)
    return found


def _padded(rows: list[Any], fill: Any) -> np.ndarray:
    width = max(*map(len, rows), 1)
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows])
