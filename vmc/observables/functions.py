"""The mean of any function of a configuration, of spins or of real coordinates."""

from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from vmc.observables.jackknife import Arrays, Draw, Probe
from vmc.spaces.protocol import Space
from vmc.spaces.spins import SpinSpace
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.symmetry.full_group import FullGroup
from vmc.symmetry.transformations import Transformation

MOST_VALUES = 2**14


class OwnFunction(Probe):
    """⟨f(x)⟩ over |ψ|². f takes one configuration, and gives a real number, vector or matrix.

    It has a mean over a group that sends configurations to configurations.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any], Any],
        space: Space,
        group: FullGroup | None = None,
    ) -> None:
        config = jax.ShapeDtypeStruct((space.n_sites,), float)
        try:
            value = jax.eval_shape(lambda x: jax.numpy.asarray(function(x)), config)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"The function {name} must use jax.numpy on a configuration of shape "
                f"{config.shape}, but failed: {error}"
            ) from error
        if value.ndim > 2 or value.size > MOST_VALUES or value.dtype.kind == "c":
            raise InputError(
                f"The function {name} returned {value.dtype}{list(value.shape)}. Return a real "
                f"number, vector or matrix, of at most {MOST_VALUES:,} entries."
            )
        self._name, self.about = name, Table()
        self._space, self._group = space, group if group is not None and group.keeps_z else None
        self._values = jax.jit(jax.vmap(lambda x: jax.numpy.asarray(function(x))))

    def sums(self, draw: Draw) -> Arrays:
        sums = {f"own {self._name}": self._block_sums(draw)}
        if self._group is not None:
            rng = draw.rng(purpose=2)
            for _, elements in self._group.layers:
                draw = self._spread(draw, elements, rng)
            sums[f"images of own {self._name}"] = self._block_sums(draw)
        return sums

    def _block_sums(self, draw: Draw) -> np.ndarray:
        return draw.block_sums(self.at(draw.configs))

    def at(self, configs: np.ndarray) -> np.ndarray:
        return np.asarray(self._values(configs.astype(float)), float)

    def _spread(self, draw: Draw, elements: list[Transformation], rng: np.random.Generator) -> Draw:
        """Each sample goes to a random image, and each term of a sum to all of them."""
        images = np.array([self._image(g, draw.configs) for g in elements])
        if not draw.is_sum:
            chosen = rng.integers(len(images), size=len(draw.configs))
            return draw._replace(configs=images[chosen, np.arange(len(chosen))])
        images = np.concatenate(images)
        codes = images @ np.random.default_rng(0).integers(2**62, size=images.shape[1])
        _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
        weights = np.bincount(places, np.tile(draw.weights, len(elements))) / len(elements)
        return draw._replace(configs=images[firsts], weights=weights)

    def _image(self, g: Transformation, configs: np.ndarray) -> np.ndarray:
        space = cast(SpinSpace, self._space)
        images, (order, negates) = configs[:, space.on_modes(g.sites)], space.spin_reversal
        return images if g.spin[2, 2] >= 0 else images[:, order] * (-1 if negates else 1)

    def values(self, means: Arrays) -> Arrays:
        return {self._name: means[f"own {self._name}"]}

    def mean_values(self, means: Arrays, group: FullGroup) -> Arrays:
        return {} if self._group is None else {self._name: means[f"images of own {self._name}"]}
