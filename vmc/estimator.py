"""Local estimators: all that the training step knows of an operator."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from ansatz.chunking import map_chunks
from ansatz.updates import amplitude_ratios
from ansatz.wavefunction import Wavefunction
from samplers.plates import plate
from samplers.pytree import pytree, static
from vmc.continuum import ContinuousHamiltonian
from vmc.hamiltonian import AnyHamiltonian
from vmc.laplacian import LaplacianEstimator
from vmc.matrix_elements import MatrixElements

# Table entries handled at once. The network's own limit is the wavefunction's chunk size.
ENTRIES_PER_CHUNK = 2**23


class LocalEstimator(Protocol):
    """A pytree, so that its couplings are traced."""

    def __call__(
        self, psi: Wavefunction, configs: Array, keys: Array | None = None
    ) -> Inexact[Array, " samples"]:
        """(Hψ)(s) / ψ(s) for each configuration, or an unbiased estimate from its own key."""


@pytree
class SpinEstimator:
    """E_loc(s) = ⟨s|H|s⟩ + Σ over moves ⟨s|H|s′⟩ ψ(s′)/ψ(s).

    terms: sum over a plate of this many moves, drawn for each configuration by their strength.
    """

    elements: MatrixElements
    terms: int | None = static(default=None)

    def __call__(self, psi: Wavefunction, configs: Array, keys: Array | None = None) -> Array:
        table = jax.tree.map(jnp.asarray, self.elements)

        def of_chunk(chunk: tuple[Array, Any]) -> Array:
            configs, keys = chunk
            diagonal = table.diagonal(configs).real
            if not len(table.moves):
                return diagonal
            if self.terms is None:
                elements, chosen = table.off_diagonal(configs).T, None
            else:
                elements, chosen = jax.vmap(functools.partial(self._drawn, table))(configs, keys)
            ratios = amplitude_ratios(psi, configs, table.moves, elements != 0, chosen)
            return diagonal + (elements * ratios).sum(axis=-1)

        chunk_size = max(ENTRIES_PER_CHUNK // table.entries_per_config, 16)
        return map_chunks(of_chunk, (configs, keys), chunk_size)

    def _drawn(self, table: MatrixElements, config: Array, key: Array) -> tuple[Array, Array]:
        """One configuration's scaled matrix elements, and their moves."""
        strengths = table.move_terms.strengths
        moves = plate(key, len(strengths), self.terms, weights=strengths, name="terms")
        return moves.scale * table.off_diagonal(config[None], moves.indices)[:, 0], moves.indices


def local_estimator(hamiltonian: AnyHamiltonian, terms: int | None = None) -> LocalEstimator:
    """With its own copy of the couplings, so that no conversion to float32 is ever shared."""
    estimator: LocalEstimator
    if isinstance(hamiltonian, ContinuousHamiltonian):
        estimator = LaplacianEstimator(
            hamiltonian.potential, hamiltonian.mass, hamiltonian.space.period
        )
    else:
        estimator = SpinEstimator(hamiltonian.elements, terms)
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, estimator)
