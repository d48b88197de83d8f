"""The `Model` of an NNX module. NNX is slow to import, so only its users load this."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from ansatz.core.model import Model


class NNXModel(Model):
    """Split once: the variables are an `nnx.State`, and the user's module is never changed."""

    holds_variables = True

    def __init__(self, module: nnx.Module) -> None:
        graph, self._state = nnx.split(module)
        super().__init__(graph)
        self.name = type(module).__name__
        self.invariant_under = getattr(module, "invariant_under", None)

    def init(self, key: Array, configs: Array) -> PyTree:
        return jax.tree.map(jnp.asarray, self._state)

    def apply(self, variables: PyTree, configs: Array) -> Array:
        return nnx.merge(self.source, variables, copy=True)(configs)

    def trainable(self, variables: PyTree) -> PyTree:
        def keep(node: Any) -> Any:
            if isinstance(node, nnx.Param):
                return Model.trainable(self, node)
            return jax.tree.map(lambda _: None, node)

        return jax.tree.map(keep, variables, is_leaf=lambda node: isinstance(node, nnx.Variable))
