"""From the energy's residuals to new parameters: gradient → natural gradient → Optax."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Inexact, PyTree

from ansatz.geometry.natural import NaturalGradient, Past, times
from ansatz.geometry.tensor import GeometricTensor
from samplers.support.pytree import pytree, static
from vmc.optimizers.pace import LONGEST_STEP, Adapted, Hindsight, Pace, longest_step

ScheduleShape = Literal["cosine", "linear", "plateau", "constant"]


@pytree
class Schedule:
    """A linear warm-up, then a decay to `final_fraction × rate`, over `horizon` steps in all."""

    rate: float
    final_fraction: float
    warmup: float
    horizon: float
    start: float
    shape: ScheduleShape = static()

    def __call__(self, step: Array | int) -> Array:
        return self.rate * self.share(step)

    def share(self, step: Array | int) -> Array:
        step = step - self.start  # type: ignore[assignment]
        done = jnp.clip((step - self.warmup) / jnp.maximum(self.horizon - self.warmup, 1), 0, 1)
        done = jnp.where(step >= self.horizon, 1, done)
        left = {
            "cosine": jnp.cos(jnp.pi * done / 2) ** 2,
            "linear": 1 - done,
            "plateau": jnp.minimum(2 - 2 * done, 1),
            "constant": 1,
        }
        decay: Any = left[self.shape]
        ramp = jnp.minimum((step + 1) / (self.warmup + 1), 1)
        return ramp * (1 - (1 - self.final_fraction) * (1 - decay))


class Memory(NamedTuple):
    """What the natural gradient keeps, as far as it is used: MARCH's is the second moment."""

    direction: PyTree | None = None
    moment: PyTree | None = None
    pace: Pace | None = None


class OptimizerState(NamedTuple):
    memory: Memory
    optax: optax.OptState


@pytree
class UpdateRule:
    """θ ← θ + optax(δ), shortened to `max_step_norm`; δ is the gradient or the natural gradient.

    transform: an Optax optimiser, or the name of one, to be built with `options` and the schedule.
    damping: a factor on the shortened step, below 1 once a run has diverged.
    """

    natural: NaturalGradient | None
    schedule: Schedule
    max_step_norm: float
    transform: Any = static()
    options: tuple[tuple[str, Any], ...] = static()
    damping: float = 1.0
    adapts: tuple[Adapted, ...] = static(default=())

    def _optax(self, rate: Array | float) -> optax.GradientTransformation:
        """Optax sees only real arrays, so a complex model steps as its (re, im) twin does."""
        if not isinstance(self.transform, str):
            return _on_real_arrays(self.transform)
        named = getattr(optax, self.transform)(rate, **dict(self.options))
        return optax.contrib.split_real_and_imaginary(named)  # Checkpoints hold its state.

    def init(self, params: PyTree) -> OptimizerState:
        memory = Memory(*self.natural.init(params)) if self.natural else Memory()
        if self.adapts:  # The pace is read off the last direction, with or without momentum.
            memory = Memory(jax.tree.map(jnp.zeros_like, params), memory.moment, Pace.at_first())
        return OptimizerState(memory, self._optax(self.schedule.rate).init(params))

    def apply(
        self,
        state: OptimizerState,
        tensor: GeometricTensor,
        residuals: Inexact[Array, " samples"],
        step: Array,
        force: PyTree | None = None,
    ) -> tuple[PyTree, OptimizerState, Array]:
        """New parameters and state, and whether the solve was inexact.

        The gradient is ⟨O† r⟩ for the residuals r, plus any force.
        """
        params, (last, moment, pace) = tensor.psi.params, state.memory
        if self.natural:
            shift = jnp.asarray(self.natural.shift) * (pace.shift if pace else 1)
            natural = dataclasses.replace(self.natural, shift=shift)
            found = natural.direction(Past(last, moment), tensor, residuals, force)
            direction, inexact = found.tangent, found.inexact
            if pace and found.seen is not None:
                further = 0 if force is None else optax.tree.vdot(last, force).real
                hindsight = Hindsight.of(found.seen, residuals, tensor.weights, further)
                direction = times(pace.rate, direction)
                pace = self._adapted(pace, hindsight, found.tangent, step)
            memory = Memory(*found.past, pace)
        else:
            # Not `tensor.vjp`, whose centring would bias the gradient of a minibatch.
            direction = tensor.pull_uncentred(tensor.weights * residuals)
            direction = direction if force is None else jax.tree.map(jnp.add, direction, force)
            memory, inexact = state.memory, jnp.zeros((), bool)
        updates, optax_state = self.transformed(direction, state.optax, params, step)
        return optax.apply_updates(params, updates), OptimizerState(memory, optax_state), inexact

    def _adapted(self, pace: Pace, seen: Hindsight, direction: PyTree, step: Array) -> Pace:
        assert self.natural
        # A higher limit gives the parameters more room, and the state none.
        room = jnp.maximum(self.max_step_norm / LONGEST_STEP, 1)
        length = self.schedule.rate * pace.rate * jnp.maximum(_norm(direction) / room, seen.size)
        share = self.damping * self.schedule.share(step)
        longest = longest_step(self.max_step_norm, self.natural.kept)
        rate, shift = pace.after(seen.slope, length, longest, share)
        return Pace(rate, shift).limited_to(self.adapts)

    def transformed(
        self, direction: PyTree, state: optax.OptState, params: PyTree, step: Array | int
    ) -> tuple[PyTree, optax.OptState]:
        updates, new_state = self._optax(self.schedule(step)).update(direction, state, params)
        norm = _norm(updates)
        # A float64 rate must not change the dtypes that the training loop carries.
        new_state = jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), new_state, state)
        return times(self.damping * jnp.minimum(1, self.max_step_norm / norm), updates), new_state


def _on_real_arrays(transform: optax.GradientTransformation) -> optax.GradientTransformation:
    """Real and imaginary parts go side by side, so that rules by name or by shape still apply."""

    def joined(leaf: Array) -> Array:
        if not jnp.iscomplexobj(leaf):
            return leaf
        return jnp.concatenate(jnp.atleast_1d(leaf.real, leaf.imag), axis=-1)

    def restored(parts: Array, like: Array) -> Array:
        if not jnp.iscomplexobj(like):
            return parts
        return jax.lax.complex(*jnp.split(parts, 2, axis=-1)).reshape(like.shape)

    def update(direction: PyTree, state: optax.OptState, params: Any = None) -> Any:
        real_direction, real_params = jax.tree.map(joined, (direction, params))
        updates, state = transform.update(real_direction, state, real_params)
        return jax.tree.map(restored, updates, direction), state

    return optax.GradientTransformation(lambda p: transform.init(jax.tree.map(joined, p)), update)


def _norm(tree: PyTree) -> Array:
    return jnp.sqrt(sum((abs(leaf).astype(float) ** 2).sum() for leaf in jax.tree.leaves(tree)))
