"""The mean of any function of a configuration, of spins or of real coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vmc.observables.jackknife import Arrays, Draw
from vmc.spaces.protocol import Space
from vmc.support.errors import InputError
from vmc.support.tables import Table

MOST_VALUES = 2**14


class OwnFunction:
    """⟨f(x)⟩ over |ψ|². f takes one configuration, and gives a real number, vector or matrix."""

    has_exact = True

    def __init__(self, name: str, function: Callable[[Any], Any], space: Space) -> None:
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
        self._values = jax.jit(jax.vmap(lambda x: jax.numpy.asarray(function(x))))

    def sums(self, draw: Draw) -> Arrays:
        values = np.asarray(self._values(draw.configs.astype(float)), float)
        return {f"own {self._name}": draw.block_sums(values)}

    def values(self, means: Arrays) -> Arrays:
        return {self._name: means[f"own {self._name}"]}
