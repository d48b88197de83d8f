"""⟨A B⟩ of Hermitian operators with many terms, as the overlap of Aψ and Bψ.

Aψ has weight where ψ has none. So each sample first makes a random move of the table with the
chance `MOVING`, and is weighted by |ψ|² over the density that this gives. The estimator is then
bounded, and takes no more amplitudes than ⟨A⟩ does.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import log_amplitudes
from ansatz.numerics.chunking import map_chunks
from vmc.observables.jackknife import Draw
from vmc.observables.operator_table import OperatorTable
from vmc.spaces.spins import SpinSpace
from vmc.support.devices import compiled

MOVING = 0.5
# Past this density over |ψ|², a configuration is a node of ψ, where ratios have lost their digits.
NODE = 1e8
NODES_PER_CALL, AMPLITUDES_PER_CHUNK = 32, 2**16


def overlap_sums(table: OperatorTable, space: SpinSpace, draw: Draw) -> np.ndarray:
    """Re ⟨Aψ|Bψ⟩ among 1 and the operators, with axes (block, A, B). Divide by its entry 0, 0."""
    if draw.is_sum:
        configs = space.all_configs().astype(draw.configs.dtype)
        rows, _, scales = jax.device_get(_from_amplitudes(table, draw.psi, configs))
        rows = np.nan_to_num(rows * np.exp(scales - scales.max())[:, None])
        return draw.spread((rows.conj().T @ rows).real[None])
    rng = draw.rng(purpose=1)
    moves = rng.integers(max(len(table.guarded), 1), size=len(draw.configs))
    moves = np.where(rng.random(len(moves)) < MOVING, moves, -1)
    configs, rows, densities = map(np.array, _from_ratios(table, draw.psi, draw.configs, moves))
    nodes = np.flatnonzero(~(densities < NODE) & (draw.weights > 0))
    for start in range(0, len(nodes), NODES_PER_CALL):
        some = np.resize(nodes[start : start + NODES_PER_CALL], NODES_PER_CALL)
        rows[some], densities[some], _ = _from_amplitudes(table, draw.psi, configs[some])
    with np.errstate(all="ignore"):
        products = (rows.conj()[:, :, None] * rows[:, None]).real / densities[:, None, None]
    return draw.block_sums(np.where(draw.weights[:, None, None] > 0, products, 0))


def _applied(
    table: OperatorTable, configs: Array, here: Array, there: Array, possible: Array
) -> tuple[Array, Array]:
    """ψ and each Aψ, and the density of the samples, from ψ here and after each move."""
    rows = jnp.concatenate(
        [
            table.elements.diagonal_rows(configs).real * here,
            table.elements.off_diagonal(configs) * there.T[table.row_moves],
        ]
    )
    applied = jax.ops.segment_sum(rows, table.owners, table.count).T
    gained = jnp.where(possible, abs(there) ** 2 - abs(here[:, None]) ** 2, 0).sum(axis=1)
    density = abs(here) ** 2 + MOVING * gained / max(there.shape[1], 1)
    return jnp.column_stack([here, applied]).astype(complex), density


@compiled
def _from_ratios(
    table: OperatorTable, psi: Wavefunction, configs: Array, moves: Array
) -> tuple[Array, ...]:
    """The configurations after their moves, of which −1 is none, and `_applied` there."""

    def of_chunk(chunk: tuple[Array, Array]) -> tuple[Array, ...]:
        configs, moves = chunk
        if len(table.guarded):
            is_moving = table.possible(configs)[jnp.arange(len(moves)), moves] & (moves >= 0)
            moved = table.elements.moves.change(configs, jnp.maximum(moves, 0)).apply(configs)
            configs = jnp.where(is_moving[:, None], moved, configs)
        possible = table.possible(configs)
        ratios = table.ratios(psi, configs, possible)
        return configs, *_applied(table, configs, jnp.ones(len(configs)), ratios, possible)

    return map_chunks(of_chunk, (configs, moves), table.chunk_size)


@compiled
def _from_amplitudes(table: OperatorTable, psi: Wavefunction, configs: Array) -> tuple[Array, ...]:
    """The same from the whole model, with ψ in units of exp(scale), and that scale."""
    moves, count = table.elements.moves, len(table.elements.moves)

    def of_chunk(configs: Array) -> tuple[Array, ...]:
        possible = table.possible(configs)
        moved = moves.changes(configs).apply(configs[:, None])
        moved = jnp.where(possible[..., None], moved, configs[:, None])
        every = jnp.concatenate([configs[:, None], moved], axis=1).reshape(-1, configs.shape[1])
        logs = log_amplitudes(psi, every).reshape(len(configs), -1).astype(complex)
        logs = jnp.where(jnp.isfinite(logs), logs, -1e30)
        scales = logs.real.max(axis=1)
        values = jnp.exp(logs - scales[:, None])
        return *_applied(table, configs, values[:, 0], values[:, 1:] * possible, possible), scales

    return map_chunks(of_chunk, configs, max(AMPLITUDES_PER_CHUNK // (count + 1), 1))
