"""What the engine needs of a space of configurations."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Real

from ansatz.core.model import Model
from vmc.support.errors import InputError


class Space:
    """The configurations on which a wavefunction is defined. Its `str` names it to the user.

    kind: what a site holds, by which the families of wavefunctions say where they apply.
    period: of a real coordinate, if it has one.
    """

    n_sites: int
    config_dtype: ClassVar[Any]
    kind: ClassVar[str] = "configurations"
    has_particles: ClassVar[bool] = False
    is_fermionic: ClassVar[bool] = False
    period: float | None = None
    # Whether it has fermions with spin.
    has_electrons = False
    # With fermions beside bosons, the entries of each site. The last of them is the bosons'.
    boson_stride = 0

    @property
    def dimension(self) -> float:
        """The number of configurations, which is infinite for real coordinates."""
        raise NotImplementedError

    @property
    def is_constrained(self) -> bool:
        """Whether more than one fixed sum restricts its configurations."""
        return False

    @property
    def charges(self) -> Mapping[str, float]:
        """The conserved quantities that are fixed, by name, such as {"total_sz": 0}."""
        return {}

    def random_configs(self, key: Array, count: int) -> Real[Array, "count sites"]:
        """Starting points for chains, from any distribution."""
        raise NotImplementedError

    def all_configs(self) -> np.ndarray:
        """Every configuration as a row. Only a space of finite dimension is asked for them."""
        raise InputError(f"The configurations of {self} cannot be listed. Sample them instead.")

    def check(self, configs: Array) -> None:
        """Raise an `InputError` for configurations of another space."""
        if configs.shape[-1] != self.n_sites:
            raise InputError(
                f"configs has shape {configs.shape}, expected (..., {self.n_sites}) for {self}."
            )

    def check_model(self, model: Model, drawing: bool = False) -> None:
        """Raise an `InputError` for a model of another space, or one `drawing` outside this one."""
        if drawing and self.is_constrained:
            raise InputError(
                f"{model.name} would draw samples that break the constraints of {self}. Use a "
                "sampler of kind = 'metropolis'."
            )
