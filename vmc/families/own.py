"""A model that the user has made, as a family with no keys to choose."""

import dataclasses
from typing import Any, Self

from vmc.families.family import Family
from vmc.support.tables import Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnFamily(Family):
    """source: the model. named: the keys by which a config names it, once one has to."""

    source: Any
    named: Any = None
    dtype: Any = None

    kind = "your_module:YourClass"

    @property
    def own_model(self) -> Any:
        return self.source

    @property
    def keys(self) -> Table:
        return self.named or {}

    def as_factor_of(self, first: Family) -> Self:
        return self

    def network(self, hamiltonian: Any) -> Any:
        return self.source
