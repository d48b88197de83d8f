"""Configurations of real coordinates."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float

from ansatz.core.model import Model
from ansatz.core.protocols import OnSites
from ansatz.networks.flows import Flow
from vmc.spaces.protocol import Space
from vmc.support.errors import InputError


@dataclasses.dataclass(frozen=True)
class Continuum(Space):
    """A real coordinate on each site: on the line, or on a circle of this `period`."""

    n_sites: int
    period: float | None = None

    config_dtype: ClassVar[Any] = float
    kind = "coordinates"

    @property
    def dimension(self) -> float:
        return math.inf

    def __str__(self) -> str:
        domain = "the line" if self.period is None else f"a circle of length {self.period:g}"
        return f"{self.n_sites} coordinates on {domain}"

    def random_configs(self, key: Array, count: int) -> Float[Array, "count sites"]:
        width = self.period or 2.0
        return jax.random.uniform(key, (count, self.n_sites), float, -width / 2, width / 2)

    def check_model(self, model: Model, drawing: bool = False) -> None:
        """Refuse a built-in model of spins, or a flow of another domain."""
        if any(network.offering(OnSites) for network in model.networks):
            raise InputError(
                f"{model.name} is a model of spins, and the Hamiltonian has "
                f"{self}. Use a flow, or a model of your own."
            )
        period = getattr(model.source, "period", None)
        if isinstance(model.source, Flow) and period != self.period:
            raise InputError(
                f"{type(model.source).__name__} has period = {period} and the Hamiltonian has "
                f"period = {self.period}. Use a flow of the same domain; one of your own declares "
                "it in a field named period."
            )
