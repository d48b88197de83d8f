"""What a model may offer beside its log ψ. `Model.offering` finds each, and each has a fallback."""

from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.projection import Projection


class FastUpdates(Protocol):
    def local_updates(self, variables: PyTree) -> Any:
        """The `LocalUpdates` that give ratios ψ(s′)/ψ(s) from a cache."""


class ProjectedUpdates(Protocol):
    def projected_updates(self, variables: PyTree, projection: Projection) -> Any:
        """The same for the sum over the images of a projection."""


class FastGram(Protocol):
    def gram(self, variables: PyTree, left: Array, right: Array, real_dtype: Any) -> Array:
        """O(left) O(right)†, without a Jacobian."""


# Any model may offer these, since a run can check them. The rest count for built-in models alone.
CHECKED: tuple[type, ...] = FastUpdates, ProjectedUpdates, FastGram


class OnSites(Protocol):
    spin: Any

    def check_configs(self, configs: Array) -> None:
        """Raise a `ValueError` unless these are configurations of the model's own spins."""


class Drawing(Protocol):
    def draw(self, variables: PyTree, key: Array, shape: tuple[int, int]) -> Array:
        """Independent samples of |ψ|², of shape (count, sites)."""


class Signed(Protocol):
    """It holds the signs of the state, which a sign rule would undo."""

    def has_real_amplitudes(self) -> bool:
        """Whether its complex log ψ changes only by jumps of iπ."""


class Symmetric(Protocol):
    def eigenvalue(self, permutation: np.ndarray, flip: bool) -> complex:
        """ψ(±s[permutation]) / ψ(s), if that is one number at any parameters, and otherwise 0."""


class Equivariant(Protocol):
    """One pass gives log ψ at every image of a configuration under a group of permutations."""

    def log_images(self, variables: PyTree, configs: Array) -> Array:
        """With axes (batch, element)."""

    def places(self, permutations: np.ndarray) -> np.ndarray | None:
        """The number of each permutation among the elements, or None unless all are there."""


class Eliminating(Protocol):
    """It solves a matrix for each configuration, so its gradients are worth keeping."""

    def row_bytes(self, variables: PyTree) -> int:
        """The memory that a configuration needs beyond what the traced log ψ shows."""


class Growing(Protocol):
    def grown_from(self, smaller: Any, variables: PyTree, fresh: PyTree, sites: int) -> PyTree:
        """Its variables for the state of a smaller model, or None if it cannot hold that."""


class Featured(Protocol):
    def features(self, configs: Array) -> Array:
        """The real f of a model whose log ψ is linear in f."""
