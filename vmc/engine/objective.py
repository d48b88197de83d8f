"""What training minimises."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from ansatz.core.wavefunction import Wavefunction
from samplers.support.pytree import pytree, static
from vmc.sampling.batches import Batch
from vmc.support.errors import InputError


class Objective(Protocol):
    """A loss L, given by local values ℓ(s) for which ∇L = 2 Re ⟨O* (ℓ − ⟨ℓ⟩)⟩ over |ψ|².

    For L = ⟨A⟩ with a Hermitian A, the local value is (Aψ)(s) / ψ(s). Its attributes are compiled
    into the step, so make a new `Training` after you change one.
    """

    def local_values(
        self,
        key: Array,
        psi: Wavefunction,
        batch: Batch,
        energies: Inexact[Array, " samples"],
    ) -> Inexact[Array, " samples"]:
        """ℓ at each configuration of the batch, whose local energies are `energies`.

        `psi(configs)` is log ψ. The batch has `configs`, and `weights` that sum to 1.
        """


@pytree
class LowestEnergy:
    """L = ⟨H⟩."""

    def local_values(self, key: Array, psi: Wavefunction, batch: Batch, energies: Array) -> Array:
        return energies


@pytree
class Loss:
    """Any function `loss(model, params, configs, weights)`, whose gradient `jax.grad` takes.

    That gradient need be no mean of O, so it goes to the optimiser beside local values of zero.
    """

    function: Callable[..., Array] = static()

    def of(self, model: Any) -> "Loss":
        """With its first argument given, as a step needs it."""
        return Loss(functools.partial(self.function, model))

    def local_values(self, key: Array, psi: Wavefunction, batch: Batch, energies: Array) -> Array:
        return jnp.zeros_like(energies)

    def value_and_gradient(self, psi: Wavefunction, batch: Batch) -> tuple[Array, PyTree]:
        def loss(params: PyTree) -> Array:
            variables = psi.with_params(params).variables
            value = jnp.asarray(self.function(variables, batch.configs, batch.weights))
            if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
                raise InputError(
                    f"The objective returned {value.dtype}{list(value.shape)}. Return one real "
                    "number, such as the real part of an ansatz.expectation."
                )
            return value

        value, gradient = jax.value_and_grad(loss)(psi.params)
        return value, jax.tree.map(jnp.conj, gradient)


def as_objective(objective: Any) -> Objective:
    """One that is no pytree is held fixed in the compiled step, with all that it refers to."""
    if objective is None:
        return LowestEnergy()
    if not callable(getattr(objective, "local_values", None)):
        if callable(objective):
            return Loss(objective)
        raise InputError(
            f"objective = {objective!r} is not valid. Pass a function loss(model, params, configs, "
            "weights), or a vmc.Objective with a method local_values(key, psi, batch, energies)."
        )
    is_pytree = not jax.tree_util.all_leaves([objective])
    # A new function each time, or an object that has changed would meet the step of its old self.
    return objective if is_pytree else _Fixed(functools.partial(objective.local_values))


@pytree
class _Fixed:
    local_values: Callable[..., Array] = static()
