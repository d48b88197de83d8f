"""Local values of many Hermitian operators, from one set of amplitude ratios.

A pair of configurations adds 2 Re ψ*(s) ⟨s|O|s′⟩ ψ(s′). The usual estimator gives half of that to
each, and so misses half wherever one of them is all but never drawn. Here each gets the share in
which it is drawn, which gives 2 Re(⟨s|O|s′⟩ r) / (1 + |r|²) for r = ψ(s′)/ψ(s), and is bounded.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ansatz.core.particle_signs import move_signs
from ansatz.core.updates import amplitude_ratios, has_own_updates
from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.chunking import map_chunks, sum_chunks
from ansatz.numerics.inspection import side_by_side
from samplers.mcmc.moves import Moves, move_table
from samplers.support.hardware import hardware
from samplers.support.pytree import pytree, static
from vmc.observables.jackknife import Draw
from vmc.operators.algebra import Operator
from vmc.operators.expansion import Expansion, Product
from vmc.operators.matrix_elements import Coefficients, MatrixElements, rows_by_move, tabulated_rows
from vmc.spaces.spins import SpinSpace
from vmc.support.devices import compiled

CPU_ENTRIES = 2**22


def bounded(ratios: Array) -> Array:
    """2r / (1 + |r|²), which is 0 where r has overflowed."""
    values = 2 * ratios / (1 + abs(ratios) ** 2)
    return jnp.where(jnp.isinf(abs(ratios)), 0, values)


class Image(NamedTuple):
    """The operators with mode i moved to modes[i], and c†ᵢ times exp(i·angles[i]).

    conjugates: whether their matrix elements are conjugated first.
    """

    modes: Any
    angles: Any
    conjugates: Any


@pytree
class OperatorTable:
    """An operator has a diagonal row, and a row for each move. Operators share their `moves`.

    guarded: those moves with the constraints of the space.
    row_moves: the move of each off-diagonal row. owners: the operator of each row, diagonal first.
    charge_weights: of the space. A move that changes a fixed charge adds nothing.
    """

    elements: MatrixElements
    guarded: Moves
    row_moves: Int[Array, " rows"]
    owners: Int[Array, " all_rows"]
    charge_weights: Int[Array, "charges sites"]
    count: int = static()

    @classmethod
    def of(cls, operators: Sequence[Operator], space: SpinSpace) -> "OperatorTable":
        conserving, weights = space.total_sz is not None, space.charge_weights
        diagonal: list[tuple[int, Coefficients]] = []
        moving: list[tuple[int, Coefficients, Product]] = []
        for owner, operator in enumerate(operators):
            for move, row in rows_by_move(Expansion(operator, space)).items():
                change = len(move) % 2 if space.levels == 2 else sum(shift for _, shift in move)
                if not move:
                    diagonal.append((owner, row))
                elif not (conserving and change):
                    moving.append((owner, row, move))
        numbers = {move: k for k, move in enumerate(dict.fromkeys(row[2] for row in moving))}
        exchanges = conserving and bool(numbers) and all(len(move) == 2 for move in numbers)
        moves = move_table(list(numbers), space.levels, exchanges)
        elements = tabulated_rows(
            moves,
            [row for _, row in diagonal],
            [row for _, row, _ in moving],
            Expansion(Operator(), space).basis,
            space.n_sites,
        )
        row_moves = np.array([numbers[move] for *_, move in moving], np.int32)
        owners = np.array([row[0] for row in diagonal + moving], np.int32)
        return cls(elements, space.guarded(moves), row_moves, owners, weights, len(operators))  # type: ignore[arg-type]

    @property
    def chunk_size(self) -> int:
        entries = dataclasses.replace(self.elements, moves=self.guarded).entries_per_config
        return max(hardware().entries_that_fit(CPU_ENTRIES) // entries, 16)

    def block_sums(self, draw: Draw, images: Image | None = None) -> np.ndarray:
        """Of the local values, with the operators along the last axis.

        images: one for each block, along the first axis.
        """
        if images is None:
            sums = _sums(self, draw.psi, draw.configs, draw.weights, draw.blocks)
        else:
            sums = _sums_of_images(self, draw.psi, draw.configs, draw.weights, images)
        return draw.spread(np.asarray(sums))

    def local_values(self, draw: Draw) -> np.ndarray:
        """(Oψ)(s)/ψ(s) itself, with axes (sample, operator)."""
        return np.asarray(_local_values(self, draw.psi, draw.configs))

    def row_values(
        self,
        psi: Wavefunction,
        configs: Array,
        of_ratio: Callable[[Array], Array] = bounded,
        image: Image | None = None,
    ) -> Array:
        seen = configs if image is None else configs[:, image.modes]
        values = self.elements.diagonal_rows(seen).real
        if not len(self.elements.moves):
            return values
        ratios = self.ratios(psi, configs, self.possible(seen), image)
        terms = self.elements.off_diagonal(seen) * of_ratio(ratios).T[self.row_moves]
        return jnp.concatenate([values, terms])

    def ratios(
        self, psi: Wavefunction, configs: Array, wanted: Array, image: Image | None = None
    ) -> Array:
        """ψ(s′)/ψ(s) for each move. With an image, of the state that sees the operators so."""
        if not len(moves := self.elements.moves):
            return jnp.zeros(wanted.shape)
        if has_own_updates(psi):  # They have been checked on the Hamiltonian's moves alone.
            psi = psi.without_fast_paths()
        if image is None:
            return amplitude_ratios(psi, configs, moves, wanted)
        moved = dataclasses.replace(moves, sites=image.modes[moves.sites])
        ratios, seen = amplitude_ratios(psi, configs, moved, wanted), configs[:, image.modes]
        for rows, own in [(seen, moves), (configs, moved)] if self.elements.has_string else []:
            ratios *= move_signs(rows, own, self.elements.boson_stride)
        change = moves.changes(seen)
        angles = (image.angles[change.sites] * (change.new - change.old) / 2).sum(axis=-1)
        ratios = jnp.where(jnp.isinf(ratios), ratios, ratios * jnp.exp(-1j * angles))
        return jnp.where(image.conjugates, ratios.conj(), ratios)

    def possible(self, configs: Array) -> Array:
        """Whether each move keeps to the space, with axes (sample, move)."""
        moves = self.elements.moves
        old = configs[:, moves.sites]
        new = moves.shifted(old, moves.shifts)
        within = (abs(new) < moves.levels).all(axis=-1)
        within &= jnp.transpose(jnp.asarray(self.guarded.permits(configs)))
        for weights in self.charge_weights:
            within &= ((new - old) * weights[moves.sites]).sum(axis=-1) == 0
        return within


@compiled(static_argnums=4)
def _sums(
    table: OperatorTable, psi: Wavefunction, configs: Array, weights: Array, blocks: int
) -> Array:
    def of_chunk(chunk: tuple[Array, ...], counted: Array) -> Array:
        configs, weights, block = chunk
        shares = jax.nn.one_hot(block, blocks, dtype=float) * (weights * counted)[:, None]
        return table.row_values(psi, configs).real @ shares

    block = jnp.arange(len(configs)) // (len(configs) // blocks)
    rows = sum_chunks(of_chunk, (configs, weights, block), table.chunk_size)
    return jax.ops.segment_sum(rows, table.owners, table.count).T


@compiled
def _sums_of_images(
    table: OperatorTable, psi: Wavefunction, configs: Array, weights: Array, images: Image
) -> Array:
    def of_block(block: tuple[Array, Array, Image]) -> Array:
        def of_chunk(chunk: tuple[Array, ...], counted: Array) -> Array:
            return table.row_values(psi, chunk[0], image=block[2]).real @ (chunk[1] * counted)

        rows = sum_chunks(of_chunk, block[:2], table.chunk_size)
        return jax.ops.segment_sum(rows, table.owners, table.count)

    weights = weights.reshape(len(images.modes), -1)
    blocks = configs.reshape(*weights.shape, -1), weights, images
    together = side_by_side(len(weights), of_block, jax.tree.map(lambda x: x[0], blocks))
    return jax.lax.map(of_block, blocks, batch_size=together if together > 1 else None)


@compiled
def _local_values(table: OperatorTable, psi: Wavefunction, configs: Array) -> Array:
    def of_chunk(configs: Array) -> Array:
        rows = table.row_values(psi, configs, jnp.asarray)
        return jax.ops.segment_sum(rows, table.owners, table.count).T

    return map_chunks(of_chunk, configs, table.chunk_size)
