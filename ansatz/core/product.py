"""A product of wavefunctions."""

from typing import Any

import jax
from jaxtyping import Array, PyTree

from ansatz.core.model import Model
from ansatz.core.wrappers import log_psi_of, own_rule, unwrap


class Product(Model):
    """ψ(s) = Π ψₖ(s), over any models. Each keeps its own sign rule, projection and fast updates.

    Its variables are a tuple, with those of each factor.
    """

    def __init__(self, *factors: Any) -> None:
        if len(factors) == 1 and isinstance(factors[0], list | tuple):
            factors = tuple(factors[0])
        if not factors:
            raise ValueError("The product has no factors. Write it as Product(first, second).")
        self.factors, self.parts = factors, tuple(map(unwrap, factors))
        super().__init__(self.parts)
        self.name = " × ".join(part.network.name for part in self.parts)
        self.holds_variables = all(part.network.holds_variables for part in self.parts)

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.factors))})"

    @property
    def networks(self) -> list[Model]:
        return [part.network for part in self.parts]

    def init(self, key: Array, configs: Array) -> PyTree:
        keys = jax.random.split(key, len(self.parts))
        return tuple(network.init(keys[k], configs) for k, network in enumerate(self.networks))

    def _each(self, variables: PyTree) -> list[tuple[Model, PyTree]]:
        if not isinstance(variables, list | tuple) or len(variables) != len(self.parts):
            raise ValueError(
                f"params is a {type(variables).__name__}, expected a tuple with the variables of "
                f"each of the {len(self.parts)} factors, as the product's init returns."
            )
        return list(zip(self.networks, variables, strict=True))

    def apply(self, variables: PyTree, configs: Array) -> Array:
        pairs = zip(self.factors, self._each(variables), strict=True)
        logs = [log_psi_of(factor, own, configs) for factor, (_, own) in pairs]
        return sum(logs[1:], logs[0])

    def trainable(self, variables: PyTree) -> PyTree:
        return type(variables)([network.trainable(own) for network, own in self._each(variables)])

    @property
    def is_built_in(self) -> bool:
        return all(network.is_built_in for network in self.networks)

    @property
    def own_fast_paths(self) -> list[str]:
        """A run checks the product's updates as a whole, if the user wrote those of any factor."""
        offered = {name for network in self.networks for name in network.own_fast_paths}
        return ["local_updates"] if self.uses_fast_paths and offered - {"gram"} else []

    @property
    def has_own_signs(self) -> bool:
        has_rule = any(own_rule(factor) is not None for factor in self.factors)
        return has_rule or any(network.has_own_signs for network in self.networks)

    def row_bytes(self, variables: PyTree) -> int:
        return sum(network.row_bytes(own) for network, own in self._each(variables))


class Modulated(Product):
    """A product in which only the last factor has parameters. The others are held fixed."""

    def trainable(self, variables: PyTree) -> PyTree:
        *fixed, (network, own) = self._each(variables)
        nothing = (jax.tree.map(lambda _: None, each) for _, each in fixed)
        return type(variables)([*nothing, network.trainable(own)])
