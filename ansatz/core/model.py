"""One interface over Linen modules, NNX modules and plain functions."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.projection import OfAllImages, Projection
from ansatz.core.protocols import CHECKED, Eliminating, Equivariant, Signed, Symmetric
from ansatz.numerics.pullback import is_inexact

P = TypeVar("P")


class Model:
    """log ψ as a pure function of variables and a batch of configurations.

    Equal models hash alike, so they share compiled programs.
    """

    holds_variables = False
    fingerprint = ""
    uses_fast_paths = True

    def __init__(self, source: Any) -> None:
        self.source, self.name = source, getattr(source, "__name__", type(source).__name__)
        self.invariant_under = getattr(source, "invariant_under", None)
        try:
            hash(source)
            self._identity: Hashable = source
        except TypeError:  # A module with an array or a list among its fields.
            self._identity = id(source)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: Any) -> bool:
        return (
            type(other) is type(self)
            and other._identity == self._identity
            and other.fingerprint == self.fingerprint
            and other.uses_fast_paths == self.uses_fast_paths
        )

    @property
    def is_built_in(self) -> bool:
        return _is_ours(type(self.source))

    @property
    def networks(self) -> list["Model"]:
        """Its factors, of which only a product has several."""
        return [self]

    @property
    def has_own_signs(self) -> bool:
        """Whether it holds the signs of the state, which a sign rule would undo."""
        return self.offering(Signed) is not None

    @property
    def has_costly_gradients(self) -> bool:
        """Whether a row of its Jacobian takes far longer to work out than to read from memory."""
        return any(network.offering(Eliminating) for network in self.networks)

    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> complex:
        """As in `Symmetric`."""
        symmetric = self.offering(Symmetric)
        return complex(symmetric.eigenvalue(permutation, flip)) if symmetric else 0

    def passes(self, projection: Projection) -> int:
        """How many times it is run for all the images of one configuration."""
        return len(projection) if self._places(projection) is None else len(set(projection.signs))

    def all_images(self, variables: PyTree, projection: Projection) -> OfAllImages | None:
        """What `Projection.log_terms` may use, if the model is `Equivariant` under those images."""
        if (places := self._places(projection)) is None:
            return None
        signs, passes = np.unique(projection.signs, return_inverse=True)

        def logs(configs: Array) -> Array:
            each = [self.source.log_images(variables, int(sign) * configs) for sign in signs]
            return jnp.hstack(each)[:, passes * each[0].shape[1] + places]

        return logs

    def _places(self, projection: Projection) -> np.ndarray | None:
        equivariant = self.offering(Equivariant)
        return (
            equivariant.places(projection.sites) if equivariant and self.uses_fast_paths else None
        )

    def row_bytes(self, variables: PyTree) -> int:
        """As in `Eliminating`."""
        eliminating = self.offering(Eliminating)
        return eliminating.row_bytes(variables) if eliminating else 0

    def fingerprinted(self, fingerprint: str) -> "Model":
        """The same model, equal only to those that traced to the same program."""
        model = copy.copy(self)
        model.fingerprint = fingerprint
        return model

    def init(self, key: Array, configs: Array) -> PyTree:
        raise ValueError(
            f"The model {self.source!r} is a plain function, which cannot make its own parameters. "
            "Pass them as params."
        )

    def apply(self, variables: PyTree, configs: Array) -> Array:
        return self.source(variables, configs)

    def trainable(self, variables: PyTree) -> PyTree:
        """`variables` with None for each leaf that training leaves alone."""
        return jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, variables)

    def without_fast_paths(self) -> "Model":
        model = copy.copy(self)
        model.uses_fast_paths = False
        return model

    def offering(self, protocol: type[P]) -> P | None:
        """The model itself, if it implements one of `ansatz.core.protocols`.

        A method counts only in the class that defines `__call__`, or in a subclass of that. A
        subclass with a `__call__` of its own computes another function, and inherits none.
        """
        method = _method_of(protocol)
        owner, caller = self._class_defining(method.__name__), self._class_defining("__call__")
        if owner is None or caller is None or not issubclass(owner, caller):
            return None
        if protocol in CHECKED:
            counts = self.uses_fast_paths and _fits(getattr(self.source, method.__name__), method)
        else:
            counts = _is_ours(caller) and method.__name__ in vars(caller)
        return self.source if counts else None

    @property
    def own_fast_paths(self) -> list[str]:
        """The methods of the fast paths that the user has written, which a run has to check."""
        offered = (_method_of(each).__name__ for each in CHECKED if self.offering(each))
        return [name for name in offered if not _is_ours(self._class_defining(name))]

    def _class_defining(self, name: str) -> type | None:
        return next((each for each in type(self.source).__mro__ if name in vars(each)), None)


def _is_ours(cls: type | None) -> bool:
    return cls is not None and cls.__module__.startswith("ansatz.")


def _method_of(protocol: type) -> Callable[..., Any]:
    return next(method for name, method in vars(protocol).items() if not name.startswith("_"))


def _fits(method: Any, wanted: Callable[..., Any]) -> bool:
    """A model may happen to have a field or a method of the same name, for another use."""
    if not inspect.ismethod(method):
        return False
    try:
        inspect.signature(method).bind(*range(wanted.__code__.co_argcount - 1))
    except TypeError:
        return False
    return True


class LinenModel(Model):
    def init(self, key: Array, configs: Array) -> PyTree:
        if self.is_built_in:
            return _built_in_variables(self, key, configs)
        # What a user's module closes over may have changed, so nothing compiled is kept.
        return jax.jit(lambda key, configs: self.source.init(key, configs))(key, configs)

    def apply(self, variables: PyTree, configs: Array) -> Array:
        return self.source.apply(variables, configs)

    def trainable(self, variables: PyTree) -> PyTree:
        if not isinstance(variables, Mapping) or "params" not in variables:
            came = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
            raise ValueError(
                f"params holds {came}, expected a 'params' collection. Pass all that model.init "
                "returns, from a model that has parameters."
            )
        return jax.tree_util.tree_map_with_path(
            lambda path, leaf: leaf if path[0].key == "params" and is_inexact(leaf) else None,
            variables,
        )


@functools.partial(jax.jit, static_argnums=0)
def _built_in_variables(model: Model, key: Array, configs: Array) -> PyTree:
    return model.source.init(key, configs)
