"""Bijectors made of other bijectors, or of the user's functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from samplers.bijectors.base import Bijector, Inverted, Mapped, Marked
from samplers.bijectors.elementwise import Exp
from samplers.support.parameters import is_close
from samplers.support.pytree import pytree, static


def _summed(log_det: Array, axes: int) -> Array:
    return log_det.sum(axis=tuple(range(-axes, 0)))


@pytree
class Inverse(Bijector):
    """A bijector with its directions swapped."""

    bijector: Bijector

    @property
    def input_ndim(self) -> int:
        return self.bijector.output_ndim

    @property
    def output_ndim(self) -> int:
        return self.bijector.input_ndim

    def forward(self, x: ArrayLike) -> Mapped:
        return self.bijector.inverse(x)

    def inverse(self, y: ArrayLike) -> Mapped:
        return self.bijector.forward(y)


@pytree
class Log(Bijector):
    """y = log x."""

    def forward(self, x: ArrayLike) -> Mapped:
        return Exp().inverse(x)

    def inverse(self, y: ArrayLike) -> Mapped:
        return Exp().forward(y)


@pytree
class Chain(Bijector):
    """`bijectors` applied first to last. Its events are the smallest that hold all of theirs."""

    bijectors: Sequence[Bijector]

    @property
    def input_ndim(self) -> int:
        needed = 0
        for bijector in reversed(self.bijectors):
            needed = bijector.input_ndim + max(needed - bijector.output_ndim, 0)
        return needed

    @property
    def output_ndim(self) -> int:
        return self.input_ndim + sum(b.output_ndim - b.input_ndim for b in self.bijectors)

    def forward(self, x: ArrayLike) -> Mapped:
        ndim = self.input_ndim
        value = self._events(x, ndim)
        total = jnp.zeros(value.shape[: value.ndim - ndim], value.dtype)
        for bijector in self.bijectors:
            value, log_det = bijector.forward(value)
            total += _summed(log_det, ndim - bijector.input_ndim)
            ndim += bijector.output_ndim - bijector.input_ndim
        return value, total

    def inverse(self, y: ArrayLike) -> Mapped:
        return Chain([Inverse(bijector) for bijector in reversed(self.bijectors)]).forward(y)


@pytree
class Coupling(Bijector):
    """Keep the entries of a vector where `mask` is true, and map the others by a bijector of them.

    conditioner: from the kept entries, (..., kept), to a bijector of numbers or vectors.
    """

    conditioner: Callable[[Array], Bijector] = static()
    mask: Any = static()
    input_ndim = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "mask", tuple(np.asarray(self.mask, bool).ravel().tolist()))

    def forward(self, x: ArrayLike) -> Mapped:
        return self._coupled(self._events(x, 1), lambda bijector: bijector)

    def inverse(self, y: ArrayLike) -> Mapped:
        return self._coupled(self._events(y, 1), Inverse)

    def _coupled(self, value: Array, oriented: Callable[[Bijector], Bijector]) -> Mapped:
        mask = np.array(self.mask, bool)
        if value.shape[-1] != len(mask):
            raise ValueError(
                f"Coupling got vectors of length {value.shape[-1]} and a mask of length "
                f"{len(mask)}. Give true or false for each entry."
            )
        order = np.argsort(~mask, stable=True).astype(np.int32)
        kept, others = jnp.split(value[..., order], [mask.sum()], axis=-1)
        bijector = oriented(self.conditioner(kept))
        others, log_det = bijector.forward(others)
        joined = jnp.concatenate([kept, others], axis=-1)
        return joined[..., np.argsort(order)], _summed(log_det, 1 - bijector.input_ndim)


@pytree
class Autodiff(Marked):
    """A one-to-one function of one event with `event_ndim` axes, and its inverse.

    The Jacobian comes from autodiff. `Autodiff(f, g)(x)` is f(x) with an inverse for `log_prob`.
    """

    function: Callable[[Array], Array] = static()
    inverse_function: Callable[[Array], Array] = static()
    event_ndim: int = static(default=0)

    @property
    def input_ndim(self) -> int:
        return self.event_ndim

    def _forward(self, x: Array) -> Mapped:
        return self._differentiated(self.function, x)

    def _inverse(self, y: Array) -> Mapped:
        return self._differentiated(self.inverse_function, y)

    def _differentiated(self, function: Callable[[Array], Array], value: Array) -> Mapped:
        split = value.ndim - self.event_ndim
        batch, event = value.shape[:split], value.shape[split:]

        def of_event(before: Array) -> Mapped:
            jacobian, after = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(before)
            if after.shape != event:
                raise ValueError(
                    f"Autodiff's function maps shape {event} to {after.shape}, expected the same "
                    f"shape. It gets one event of event_ndim={self.event_ndim} axes at a time."
                )
            if not event:
                return after, jnp.log(abs(jacobian))
            return after, jnp.linalg.slogdet(jacobian.reshape(math.prod(event), -1))[1]

        after, log_det = jax.vmap(of_event)(value.reshape(-1, *event))
        return after.reshape(value.shape), log_det.reshape(batch)

    def _undo_forward(self, y: Array, x: Array) -> Inverted:
        """An output can occur if the function brings its inverse back to it."""
        fixed = jax.lax.stop_gradient(y)
        back = self._forward(self._inverse(fixed)[0])[0]
        valid = is_close(back, y).all(axis=tuple(range(-self.event_ndim, 0)), keepdims=True)
        x, log_det = self._inverse(jnp.where(valid, y, fixed))
        x, valid = jnp.where(valid, x, 1), valid.reshape(log_det.shape)
        return Inverted(x, jnp.where(valid, log_det, 0), valid)

    def _undo_inverse(self, x: Array, y: Array) -> Inverted:
        return Autodiff(self.inverse_function, self.function, self.event_ndim)._undo_forward(x, y)
