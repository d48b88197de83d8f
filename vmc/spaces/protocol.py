"""What the engine needs of a space of configurations."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Real

from ansatz.core.model import Model


class Space(Protocol):
    """The configurations on which a wavefunction is defined. Its `str` names it to the user."""

    @property
    def n_sites(self) -> int: ...

    @property
    def config_dtype(self) -> Any: ...

    @property
    def dimension(self) -> float:
        """The number of configurations, which is infinite for real coordinates."""

    @property
    def charges(self) -> Mapping[str, float]:
        """The conserved quantities that are fixed, by name, such as {"total_sz": 0}."""

    def random_configs(self, key: Array, count: int) -> Real[Array, "count sites"]:
        """Starting points for chains, from any distribution."""

    def all_configs(self) -> np.ndarray:
        """Every configuration as a row. Only a space of finite dimension is asked for them."""

    def check(self, configs: Array) -> None:
        """Raise an `InputError` for configurations of another space."""

    def check_model(self, model: Model, drawing: bool = False) -> None:
        """Raise an `InputError` for a model of another space, or one `drawing` outside this one."""
