"""The local energy of spins."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from ansatz.core.updates import amplitude_ratios
from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.variation import variation
from ansatz.numerics.chunking import map_chunks
from samplers.programs.plates import plate
from samplers.support.hardware import hardware
from samplers.support.pytree import pytree, static
from vmc.operators import blur
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.protocol import LocalEstimator

# Table entries handled at once. The network's own limit is the wavefunction's chunk size.
CPU_ENTRIES = 2**23


class ConnectedElements(NamedTuple):
    """⟨s|H|s⟩, and for each move s → s′ the element ⟨s|H|s′⟩ and the ratio ψ(s′)/ψ(s)."""

    diagonal: Float[Array, " samples"]
    elements: Inexact[Array, "samples moves"]
    ratios: Inexact[Array, "samples moves"]

    @property
    def energies(self) -> Array:
        return self.diagonal + (self.elements * self.ratios).sum(axis=-1)

    @property
    def densities(self) -> Array:
        """|ψ(s′)/ψ(s)|², in the widest precision, where it does not overflow."""
        return self.ratios.real.astype(float) ** 2 + self.ratios.imag.astype(float) ** 2


@pytree
class SpinEstimator(LocalEstimator):
    """E_loc(s) = ⟨s|H|s⟩ + Σ over moves ⟨s|H|s′⟩ ψ(s′)/ψ(s).

    terms: sum over a plate of this many moves, drawn for each configuration by their strength.
    """

    elements: MatrixElements
    terms: int | None = static(default=None)

    def __call__(self, psi: Wavefunction, configs: Array, keys: Array | None = None) -> Array:
        return self.with_oversampling(psi, configs, keys)[0]

    def differentiable(self, psi: Wavefunction, configs: Array) -> Array:
        """∂E_loc(s) = Σ ⟨s|H|s′⟩ ψ(s′)/ψ(s) · (O(s′) − O(s)), with ratios from any fast path."""

        def of_chunk(chunk: Array) -> Array:
            connected = self.connected(jax.lax.stop_gradient(psi), chunk)
            terms = connected.elements * connected.ratios
            if not terms.size:
                return connected.energies
            moved = self.elements.moves.changes(chunk).apply(chunk[:, None])
            # O need not be finite where a move is forbidden, or leads to a zero of ψ.
            moved = jnp.where(terms[..., None] != 0, moved, chunk[:, None])
            there = variation(psi, jax.lax.collapse(moved, 0, 2)).reshape(terms.shape)
            change = there - variation(psi, chunk)[:, None]
            return connected.energies + (terms * change).sum(axis=-1)

        return map_chunks(of_chunk, configs, self.chunk_size)

    def blurred(self, configs: Array, uniform: Array, probability: Array) -> Array:
        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            return blur.blurred(self.elements, *chunk, probability)

        return map_chunks(of_chunk, (configs, uniform), self.chunk_size)

    def with_oversampling(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> tuple[Array, Array]:
        def of_chunk(chunk: tuple[Array, Any]) -> tuple[Array, Array]:
            connected = self.connected(psi, *chunk)
            if self.terms is not None:  # Only training subsamples, and it is not blurred.
                return connected.energies, jnp.ones(len(chunk[0]), float)
            possible = connected.elements != 0
            return connected.energies, blur.oversampling(
                self.elements, possible, connected.densities
            )

        return map_chunks(of_chunk, (configs, keys), self.chunk_size)

    @property
    def chunk_size(self) -> int:
        entries = hardware().entries_that_fit(CPU_ENTRIES)
        return max(entries // self.elements.entries_per_config, 16)

    def connected(self, psi: Wavefunction, configs: Array, keys: Any = None) -> ConnectedElements:
        """Of one chunk."""
        table = jax.tree.map(jnp.asarray, self.elements)
        diagonal = table.diagonal(configs).real
        if not len(table.moves):
            nothing = jnp.zeros((len(configs), 0), diagonal.dtype)
            return ConnectedElements(diagonal, nothing, nothing)
        if self.terms is None:
            elements, chosen = table.off_diagonal(configs).T, None
        else:
            elements, chosen = jax.vmap(functools.partial(self._drawn, table))(configs, keys)
        ratios = amplitude_ratios(psi, configs, table.moves, elements != 0, chosen)
        return ConnectedElements(diagonal, elements, ratios)

    def _drawn(self, table: MatrixElements, config: Array, key: Array) -> tuple[Array, Array]:
        """One configuration's scaled matrix elements, and their moves."""
        strengths = table.move_terms.strengths
        moves = plate(key, len(strengths), self.terms, weights=strengths, name="terms")
        return moves.scale * table.off_diagonal(config[None], moves.indices)[:, 0], moves.indices
