"""What every bijector offers, and the mark by which `log_prob` finds its inverse."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike

from samplers.programs.marks import Note, hoisted, mark

# A value, and the log-determinant of each event in it.
Mapped = tuple[Array, Array]


class Inverted(NamedTuple):
    """An input found from an output, log |det ∂input/∂output|, and whether the output can occur."""

    value: Array
    log_det: Array
    valid: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Inversion(Note):
    """Marks an output, paired with its input. The function gives `Inverted`.

    free: the flat positions of an event's independent entries, in the input and in the output.
    periodic: whether the map is of the circle, with outputs from −π to π.
    """

    free: tuple[np.ndarray, np.ndarray]
    periodic: bool


class Bijector:
    """An event takes the last `input_ndim` axes of x and `output_ndim` of y; the rest is batch."""

    @property
    def input_ndim(self) -> int:
        return 0

    @property
    def output_ndim(self) -> int:
        return self.input_ndim

    def __call__(self, x: ArrayLike) -> Array:
        return self.forward(x)[0]

    def forward(self, x: ArrayLike) -> Mapped:
        """y, and log |det ∂y/∂x| in the batch shape."""
        raise NotImplementedError

    def inverse(self, y: ArrayLike) -> Mapped:
        """x, and log |det ∂x/∂y| in the batch shape."""
        raise NotImplementedError

    def _events(self, array: ArrayLike, ndim: int) -> Array:
        array = jnp.asarray(array)
        if array.ndim < ndim or jnp.iscomplexobj(array):
            raise ValueError(
                f"{type(self).__name__} got {array.dtype}{list(array.shape)}, expected a real "
                f"array with at least {ndim} axes."
            )
        return array.astype(jnp.result_type(array, float))


class Marked(Bijector):
    """A bijector that `log_prob` inverts as a whole, since it could not follow its arithmetic."""

    _periodic = False

    def forward(self, x: ArrayLike) -> Mapped:
        return self._marked(self._events(x, self.input_ndim), self._forward, self._undo_forward, 1)

    def inverse(self, y: ArrayLike) -> Mapped:
        return self._marked(
            self._events(y, self.output_ndim), self._inverse, self._undo_inverse, -1
        )

    def _forward(self, x: Array) -> Mapped:
        raise NotImplementedError

    def _inverse(self, y: Array) -> Mapped:
        raise NotImplementedError

    def _reaches(self, y: Array) -> Array:
        """Whether each event lies in the image."""
        return jnp.ones(y.shape[: y.ndim - self.output_ndim], bool)

    def _free(self, event: tuple[int, ...]) -> np.ndarray:
        """The flat positions of the entries of y that the determinant refers to."""
        return np.arange(math.prod(event))

    def _undo_forward(self, y: Array, x: Array) -> Inverted:
        valid = self._reaches(y)
        # An event outside the image gives way to one inside, which keeps gradients finite.
        inside = jax.lax.stop_gradient(self._forward(jnp.zeros_like(x))[0])
        y = jnp.where(valid.reshape(valid.shape + (1,) * self.output_ndim), y, inside)
        return Inverted(*self._inverse(y), valid)

    def _undo_inverse(self, x: Array, y: Array) -> Inverted:
        y, log_det = self._forward(x)
        valid = self._reaches(x) if self._periodic else jnp.ones(log_det.shape, bool)
        return Inverted(y, log_det, valid)

    def _marked(
        self, before: Array, apply: Callable[[Array], Mapped], undo: Any, direction: int
    ) -> Mapped:
        after, log_det = apply(before)
        if not isinstance(before, Tracer):
            return after, log_det
        ndim = self.input_ndim if direction > 0 else self.output_ndim
        before = jnp.broadcast_to(before, log_det.shape + before.shape[before.ndim - ndim :])
        free = self._free((after if direction > 0 else before).shape[log_det.ndim :])
        function, closure = hoisted(undo, after, before)
        note = Inversion(
            name=type(self).__name__,
            function=function,
            paired=1,
            free=(np.arange(len(free)), free) if direction > 0 else (free, np.arange(len(free))),
            periodic=self._periodic,
        )
        return mark(note, [after], [before, *closure])[0], log_det


def nudged(value: Array, inside: Array) -> Array:
    """`inside`, with the derivatives of `value`, which rounding has put on its domain's edge."""
    return jax.lax.stop_gradient(inside) + (value - jax.lax.stop_gradient(value))


def just_above(edge: Array) -> Array:
    edge = jax.lax.stop_gradient(edge)
    return jnp.maximum(jnp.nextafter(edge, jnp.inf), edge + jnp.finfo(edge.dtype).tiny)


def positive(value: Array) -> Array:
    """A value that underflow has not made zero."""
    return nudged(value, jnp.maximum(value, jnp.finfo(value.dtype).tiny))
