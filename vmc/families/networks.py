"""The families that are never a default by themselves: deep networks, and the Jastrow factor."""

import dataclasses
from typing import Annotated, Any, Literal, Self

import numpy as np

from ansatz.networks.autoregressive import Autoregressive
from ansatz.networks.deep import ResNet, Transformer
from ansatz.networks.group_cnn import GroupCNN
from ansatz.networks.jastrow import Jastrow
from vmc.families import cells, tiling
from vmc.families.cells import Cell
from vmc.families.costs import Cost, feature_count, weight_of
from vmc.families.family import Family, Need, fitted_to
from vmc.support.checks import Count, DType, Index, Positive
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

SPACE_GROUP = Symmetry.open_in(["momentum", "point_group"])
NO_PRODUCT = (
    "In a product, 'group_cnn' would take a pass for each image. Use it alone, or use 'resnet'."
)

RealDType = Literal["float32", "float64"]
Patch = Annotated[
    list[Count] | Count, "the cells along a patch's side, or one number for each axis"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class JastrowFamily(Family):
    """A Jastrow factor, whose log ψ has a weight for each pair of sites.

    cell: the weights repeat over this many cells along each axis. By default none do.
    """

    dtype: DType | None = None
    bias: bool | None = None
    init_scale: Positive = Jastrow.init_scale
    cell: Cell | None = None

    kind = "jastrow"

    def with_defaults(self, need: Need) -> Self:
        return self.filling(**fitted_to(need))

    def network(self, hamiltonian: Any) -> Jastrow:
        shifts = cells.as_table(cells.translations(hamiltonian.crystal, self.cell))
        keys = self.picked("dtype", "bias", "init_scale")
        return Jastrow(spin=hamiltonian.space.spin, translations=shifts, **keys)

    def own_cost(self, hamiltonian: Any) -> Cost:
        features = feature_count(hamiltonian)
        parameters = weight_of(self.dtype) * (features**2 // 2) / self.copy_count(hamiltonian)
        return Cost.of(sweep=0, image=2 + 5e-4 * features**2, parameters=parameters)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetFamily(Family):
    """Residual convolutions over adjacent patches of cells.

    patch: the cells along a patch's side, as one number or one for each axis. It must divide the
        lattice.
    width: the features of each patch.
    depth: the number of blocks.
    phase: whether the network gives a phase too. By default it does unless the sign rule fits every
        term.
    dtype: of the parameters, which are real.
    """

    patch: Patch = 1
    width: Count = ResNet.width
    depth: Index = ResNet.depth
    phase: bool | None = None
    dtype: RealDType = "float32"

    kind = "resnet"
    spaces = "spins", "bosons", "fermions"
    size_key = "width"

    def with_defaults(self, need: Need) -> Self:
        return self.filling(phase=not need.signs.positive)

    def network(self, hamiltonian: Any) -> ResNet:
        patches, offsets, kernel = tiling.tiling(hamiltonian, self.patch)
        keys = self.picked("width", "depth", "phase", "dtype")
        return ResNet(patches, offsets, spin=hamiltonian.space.spin, kernel=kernel, **keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerFamily(Family):
    """An encoder whose attention depends only on the displacement between two patches.

    patch: the cells along a patch's side. By default 2 if that fits and a cell has one site, and
        otherwise 1.
    heads: the number of attention heads.
    """

    patch: Patch | None = None
    width: Count = Transformer.width
    depth: Index = Transformer.depth
    heads: Count = Transformer.heads
    phase: bool | None = None
    dtype: RealDType = "float32"

    kind = "transformer"
    spaces = "spins", "bosons", "fermions"
    size_key = "width"

    def with_defaults(self, need: Need) -> Self:
        patch = tiling.default_patch(need.hamiltonian)
        return self.filling(phase=not need.signs.positive, patch=patch)

    def network(self, hamiltonian: Any) -> Transformer:
        patches, offsets, _ = tiling.tiling(hamiltonian, self.patch or 1)
        keys = self.picked("width", "depth", "phase", "dtype", "heads")
        return Transformer(patches, offsets, spin=hamiltonian.space.spin, **keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupCNNFamily(Family):
    """A convolutional network on the space group of H. One pass gives all of its images.

    width: the features for each element of the group.
    depth: the layers after the first.
    """

    width: Count = GroupCNN.width
    depth: Index = GroupCNN.depth
    phase: bool | None = None
    dtype: RealDType = "float32"

    kind = "group_cnn"
    spaces = "spins", "bosons", "fermions"
    size_key = "width"
    needs_projection = True

    def as_factor_of(self, first: Family) -> Self:
        raise InputError(NO_PRODUCT)

    def with_defaults(self, need: Need) -> Self:
        if self.factors:
            raise InputError(NO_PRODUCT)
        return self.filling(phase=not need.signs.positive)

    def default_symmetry(self, need: Need) -> Symmetry:
        return SPACE_GROUP

    def network(self, hamiltonian: Any) -> GroupCNN:
        """Sorted, so that each weight keeps its meaning however the group is found."""
        asked = Symmetry(momentum="auto"), SPACE_GROUP
        shifts, whole = (Symmetries(hamiltonian, [each]).group for each in asked)
        if len(whole) == 1:
            raise InputError(
                "kind = 'group_cnn' needs translations or a point group, and H keeps none. Use "
                "kind = 'resnet' or 'local'."
            )
        subgroup = np.array([whole.number(element) for element in shifts.elements])
        cosets = whole.permutations[whole.cosets(np.arange(len(whole)), subgroup)]
        return GroupCNN(
            translations=tuple(sorted(cells.as_table(shifts.permutations))),
            operations=tuple(sorted(min(cells.as_table(coset)) for coset in cosets)),
            spin=hamiltonian.space.spin,
            **self.picked("width", "depth", "phase", "dtype"),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoregressiveFamily(Family):
    """A normalised state, which is sampled spin by spin with no Markov chain.

    hidden: the length of its running sum over the earlier spins.
    """

    hidden: Count = Autoregressive.hidden
    phase: bool | None = None
    dtype: RealDType = "float32"
    bias: bool | None = None

    kind = "autoregressive"
    size_key = "hidden"

    def with_defaults(self, need: Need) -> Self:
        return self.filling(phase=not need.signs.positive, bias=fitted_to(need)["bias"])

    def network(self, hamiltonian: Any) -> Autoregressive:
        space, keys = hamiltonian.space, self.picked("hidden", "phase", "dtype", "bias")
        if isinstance(space.spin, tuple):
            raise InputError(
                "kind = 'autoregressive' needs equal spins. Use kind = 'mps' or 'rbm'."
            )
        return Autoregressive(spin=space.spin, total_sz=space.total_sz, **keys)
