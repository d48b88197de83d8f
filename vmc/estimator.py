"""Local estimators: all that the training step knows of an operator."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from ansatz.chunking import map_chunks
from ansatz.updates import amplitude_ratios
from ansatz.wavefunction import Wavefunction
from samplers.pytree import pytree
from vmc.hamiltonian import Hamiltonian
from vmc.matrix_elements import MatrixElements

# Table entries handled at once. The network's own limit is the wavefunction's chunk size.
ENTRIES_PER_CHUNK = 2**23


class LocalEstimator(Protocol):
    """A pytree, so that its couplings are traced."""

    def __call__(self, psi: Wavefunction, configs: Array) -> Inexact[Array, " samples"]:
        """(Hψ)(s) / ψ(s) for each configuration."""


@pytree
class SpinEstimator:
    """E_loc(s) = ⟨s|H|s⟩ + Σ over moves ⟨s|H|s′⟩ ψ(s′)/ψ(s)."""

    elements: MatrixElements

    @classmethod
    def of(cls, hamiltonian: Hamiltonian) -> "SpinEstimator":
        """With its own copy of the tables, so that no conversion to float32 is ever shared."""
        return cls(jax.tree.map(np.copy, hamiltonian.elements))

    def __call__(self, psi: Wavefunction, configs: Array) -> Array:
        table = jax.tree.map(jnp.asarray, self.elements)

        def of_chunk(configs: Array) -> Array:
            diagonal, elements = table(configs)
            if not len(table.moves):
                return diagonal.real
            ratios = amplitude_ratios(psi, configs, table.moves, elements.T != 0)
            return diagonal.real + (elements.T * ratios).sum(axis=-1)

        return map_chunks(of_chunk, configs, max(ENTRIES_PER_CHUNK // table.entries_per_config, 16))
