"""The coordinates in which a model's Jacobian is a matrix."""

import enum
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.inspection import Shaped
from ansatz.numerics.pullback import is_complex


class Coordinates(enum.Enum):
    """How parameters become columns, and values of log ψ become rows.

    REAL: ψ is real. One real row per sample; a complex leaf is its real, then imaginary part.
    SPLIT: columns as for REAL; the rows are all samples' real parts, then their imaginary parts.
    COMPLEX: every leaf is complex and log ψ holomorphic. Complex rows and columns.
    """

    REAL = enum.auto()
    SPLIT = enum.auto()
    COMPLEX = enum.auto()

    @classmethod
    def of(cls, psi: Wavefunction, configs: Shaped) -> "Coordinates":
        if psi.has_real_amplitudes(configs):
            return cls.REAL
        all_complex = all(map(is_complex, jax.tree.leaves(psi.params)))
        return cls.COMPLEX if all_complex and psi.is_holomorphic(configs) else cls.SPLIT

    @property
    def rows_per_sample(self) -> int:
        return 2 if self is Coordinates.SPLIT else 1

    def to_rows(self, values: Array) -> Array:
        if self is Coordinates.SPLIT:
            return jnp.concatenate([values.real, values.imag])
        return values.real if self is Coordinates.REAL else values

    def from_rows(self, rows: Array) -> Array:
        return jax.lax.complex(*jnp.split(rows, 2)) if self is Coordinates.SPLIT else rows

    def _splits(self, leaf: Array) -> bool:
        return is_complex(leaf) and self is not Coordinates.COMPLEX

    def column_count(self, params: PyTree) -> int:
        return sum(leaf.size * (1 + self._splits(leaf)) for leaf in jax.tree.leaves(params))

    def column_groups(self, tree: PyTree, batch_axes: int = 0) -> list[Array]:
        """The columns of a tree, in order but not yet joined, behind its leading batch axes."""
        groups = []
        for leaf in jax.tree.leaves(tree):
            flat = leaf.reshape(*leaf.shape[:batch_axes], -1)
            groups += [flat.real, flat.imag] if self._splits(leaf) else [flat]
        return groups

    def to_columns(self, tree: PyTree) -> Array:
        return jnp.concatenate(self.column_groups(tree))

    def from_columns(self, columns: Array, params: PyTree) -> PyTree:
        """The inverse of `to_columns`, in the shapes and dtypes of `params`."""
        leaves, structure = jax.tree.flatten(params)
        ends = list(itertools.accumulate(self.column_count(leaf) for leaf in leaves))

        def restore(flat: Array, leaf: Array) -> Array:
            if self._splits(leaf):
                flat = jax.lax.complex(*jnp.split(flat, 2))
            return flat.reshape(leaf.shape).astype(leaf.dtype)

        return jax.tree.unflatten(structure, map(restore, jnp.split(columns, ends[:-1]), leaves))
