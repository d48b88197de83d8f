"""The whole group of a Hamiltonian's symmetries, and means over it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vmc.operators.algebra import Operator, collected, gain_of, total
from vmc.support.errors import InputError
from vmc.symmetry.transformations import Transformation, rotations_about, turned

Z_AXIS = np.array([0.0, 0, 1])
# The mean of a product over rotations has up to 3 to this power terms.
MOST_ROTATED_FACTORS = 8


class Layer(NamedTuple):
    """One element from each coset of the layers before it, the identity first."""

    name: str
    elements: list[Transformation]


@dataclasses.dataclass(frozen=True)
class FullGroup:
    """Each element is a rotation about `axes`, times one element of each layer.

    A mean therefore takes one layer at a time, and the group is never listed.

    axes: of the rotations of all spins that keep H: none, one, or three for all.
    number_step: H changes the number of particles by its multiples. 0 if it conserves that.
    of_spins: whether the sites hold spins, and not particles.
    is_singlet: whether all rotations keep H and its level has no spin.
    """

    n_sites: int
    of_spins: bool
    axes: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3)))
    layers: tuple[Layer, ...] = ()
    number_step: int = 1
    is_singlet: bool = False

    def __len__(self) -> int:
        """Not counting the rotations about `axes`."""
        return math.prod(len(layer.elements) for layer in self.layers)

    def element(self, number: int) -> Transformation:
        chosen = [Transformation.identity(self.n_sites)]
        for _, elements in self.layers:
            number, digit = divmod(number, len(elements))
            chosen.append(elements[digit])
        return functools.reduce(Transformation.then, chosen[::-1])

    def parts(self) -> dict[str, "FullGroup"]:
        """Each kind of symmetry alone, by name. A value that one of them changes breaks it."""
        parts = {}
        if len(self.axes):
            about = f" about {_axis_text(self.axes[0])}" if len(self.axes) == 1 else ""
            parts[f"spin rotations{about}"] = FullGroup(self.n_sites, self.of_spins, self.axes)
        for name in dict.fromkeys(layer.name for layer in self.layers):
            layers = tuple(layer for layer in self.layers if layer.name == name)
            parts[name] = FullGroup(self.n_sites, self.of_spins, layers=layers)
        return parts

    @property
    def is_isotropic(self) -> bool:
        return len(self.axes) == 3

    @property
    def has_conjugation(self) -> bool:
        """Whether an element conjugates numbers, and leaves every site and phase as it is."""
        return any(
            g.conjugates and (g.sites == np.arange(self.n_sites)).all() and _is_uniform(g.angles)
            for layer in self.layers
            for g in layer.elements
        )

    def images_of(self, axis: np.ndarray) -> np.ndarray:
        """Directions, up to their sign, that an axis is turned to equally often.

        They give the exact mean of up to its fourth power. The group must not be isotropic.
        """
        found = axis[None]
        rotations = rotations_about(self.axes, degree=4)[0]
        for turns in [*(np.array([g.spin for g in x]) for _, x in self.layers), rotations]:
            found = np.concatenate([found @ turn for turn in turns])
            squares = (found[:, :, None] * found[:, None]).reshape(-1, 9).round(9) + 0
            found = found[np.unique(squares, axis=0, return_index=True)[1]]
        return found

    @functools.cached_property
    def keeps_z(self) -> bool:
        """Whether it sends Sᶻ to ±Sᶻ alone, and so configurations to configurations."""
        return not self.is_isotropic and len(self.images_of(Z_AXIS)) == 1

    @property
    def is_tilted(self) -> bool:
        """Whether its one axis is none of x, y and z."""
        return len(self.axes) == 1 and bool(np.count_nonzero(self.axes) > 1)

    def mean(
        self,
        values: np.ndarray,
        moved: Callable[[Transformation, np.ndarray], np.ndarray],
        mixing: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Of expectation values, with axes (replica, component, ...) if they have components.

        moved: gives the values at the images of their sites.
        mixing: for a turn, the matrix that mixes the components. It is at most quadratic.
        """

        def mixed(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
            if np.array_equal(matrix, np.eye(len(matrix))):
                return values
            return (matrix @ values.reshape(*values.shape[:2], -1)).reshape(values.shape)

        def image(g: Transformation, values: np.ndarray) -> np.ndarray:
            values = mixed(mixing(g.spin), moved(g, values)) if mixing else moved(g, values)
            return values.conj() if g.conjugates else values

        if mixing:
            turns, weights = rotations_about(self.axes, degree=2)
            matrix = np.tensordot(weights, [*map(mixing, turns)], 1)
            values = mixed(np.where(abs(matrix) > 1e-14, matrix, 0), values)
        for _, elements in self.layers:
            values = sum((image(g, values) for g in elements[1:]), values) / len(elements)
        return values

    def mean_operator(self, operator: Operator) -> Operator | None:
        """Of a Hermitian one, or None if that has too many terms."""
        terms = [t for t in operator.terms if self._keeps_number([s for s, _ in t.factors])]
        degree = max((len(term.factors) for term in terms), default=0)
        if self.is_isotropic and degree > MOST_ROTATED_FACTORS:
            return None
        try:
            mean = collected(self.element(0).of(Operator(terms), self.of_spins))
            mean = turned(mean, *rotations_about(self.axes, degree), self.of_spins)
            for _, elements in self.layers:
                images = (g.of(mean, self.of_spins) for g in elements)
                mean = functools.reduce(lambda a, b: collected(total([a, b])), images)
                mean /= len(elements)
        except InputError:  # The limit on the number of terms.
            return None
        return mean

    def _keeps_number(self, symbols: Sequence[str]) -> bool:
        gain = sum(map(gain_of, symbols))
        return not (gain % self.number_step if self.number_step else gain)


def _is_uniform(angles: np.ndarray) -> bool:
    return np.allclose(np.exp(1j * angles), np.exp(1j * angles[0]))


def _axis_text(axis: np.ndarray) -> str:
    if np.count_nonzero(axis) == 1:
        return "xyz"[abs(axis).argmax()]
    return f"({', '.join(f'{x:.3g}' for x in axis)})"
