"""What training minimises."""

from typing import Protocol

from jaxtyping import Array, Inexact

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.sharding import Shards
from samplers.support.pytree import pytree
from vmc.sampling.batches import Batch


class Objective(Protocol):
    """A loss L, given by local values ℓ(s) for which ∇L = 2 Re ⟨O* (ℓ − ⟨ℓ⟩)⟩ over |ψ|².

    It is a pytree. For L = ⟨A⟩ with a Hermitian A, the local value is (Aψ)(s) / ψ(s).
    """

    @property
    def may_raise_energy(self) -> bool:
        """If not, an energy that rises means that training has diverged."""

    def local_values(
        self,
        key: Array,
        psi: Wavefunction,
        batch: Batch,
        energies: Inexact[Array, " samples"],
        shards: Shards,
    ) -> Inexact[Array, " samples"]:
        """ℓ at each configuration of the batch, whose local energies are `energies`."""


@pytree
class LowestEnergy:
    """L = ⟨H⟩."""

    @property
    def may_raise_energy(self) -> bool:
        return False

    def local_values(
        self, key: Array, psi: Wavefunction, batch: Batch, energies: Array, shards: Shards
    ) -> Array:
        return energies
