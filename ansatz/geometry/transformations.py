"""Natural gradients for a training loop of your own, as one call or as Optax transformations."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.core.wrappers import unwrap
from ansatz.derivatives.batched import flatten_batch, flatten_like, weighted_rows
from ansatz.derivatives.coordinates import Coordinates
from ansatz.derivatives.surrogate import energy_residuals
from ansatz.geometry.natural import NaturalGradient, Past
from ansatz.geometry.solve_space import choose_solve_space
from ansatz.geometry.tensor import GeometricTensor, pick_block_size


class NaturalState(NamedTuple):
    """inexact: whether the last solve had to raise the shift, or stopped far from the answer."""

    past: Past
    inexact: Array


def natural_gradient(
    model: Any,
    params: PyTree,
    configs: Array,
    local_values: Array,
    shift: float | Array = 0.01,
    weights: Array | None = None,
    chunk_size: int | None = None,
) -> PyTree:
    """(S + shift)⁻¹ ∇⟨A⟩, for a Hermitian A with these local values (Aψ)(s)/ψ(s).

    It is the solve that training uses, over the samples, over the parameters or by conjugate
    gradients, whichever is the cheapest. The result is a tree like `params`, ready for Optax.

    configs: samples of |ψ|², of shape (..., sites).
    local_values: one for each configuration, such as those of `vmc.local_energies`.
    weights: |ψ|², up to a factor, if `configs` lists every state once.
    """
    update = _transformation(model, shift, None, None, chunk_size).update
    start: Any = NaturalState(Past(), jnp.zeros((), bool))
    direction, state = update(local_values, start, params, configs=configs, weights=weights)
    if not isinstance(inexact := state[1], Tracer) and inexact:
        warnings.warn(
            f"The natural gradient could not be solved at shift={shift}, and is only rough. Raise "
            "the shift, turn x64 on, or check that the local values are finite.",
            RuntimeWarning,
            stacklevel=2,
        )
    return direction


def spring(
    model: Any, shift: float = 0.01, momentum: float = 0.9, chunk_size: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """The natural gradient, which keeps its last direction where the samples say nothing new.

    Put it first in an `optax.chain`. Its update takes the local values in place of a gradient:
    `update(local_values, state, params, configs=configs)`, with `weights=` if there are any.

    momentum: the share of that direction that is kept.
    """
    return _transformation(model, shift, momentum, None, chunk_size)


def march(
    model: Any,
    shift: float = 0.01,
    momentum: float = 0.9,
    beta: float = 0.995,
    chunk_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`spring` that holds back the parameters whose direction fluctuates.

    beta: how much of its estimate of those fluctuations is kept from step to step.
    """
    return _transformation(model, shift, momentum, beta, chunk_size)


def _transformation(
    model: Any, shift: Any, momentum: Any, beta: Any, chunk_size: int | None
) -> optax.GradientTransformationExtraArgs:
    if not isinstance(shift, Tracer) and not shift > 0:
        raise ValueError(f"shift={shift!r} is not valid: expected a positive number, such as 0.01.")
    for name, decay in {"momentum": momentum, "beta": beta}.items():
        if not (decay is None or isinstance(decay, Tracer) or 0 <= decay < 1):
            raise ValueError(f"{name}={decay!r} is not valid: expected at least 0, and below 1.")
    natural = NaturalGradient(shift, momentum, beta, "samples")

    def init(params: PyTree) -> NaturalState:
        past = natural.init(unwrap(model).network.trainable(params))
        return NaturalState(past, jnp.zeros((), bool))

    def update(
        local_values: Any,
        state: Any,
        params: PyTree = None,
        *,
        configs: Array | None = None,
        weights: Array | None = None,
        **_: Any,
    ) -> tuple[PyTree, NaturalState]:
        if configs is None or not hasattr(local_values, "shape"):
            raise ValueError(
                "A natural gradient needs the samples and their local values, and no gradient. "
                "Put it first in the chain, and call update(local_values, state, params, "
                "configs=configs)."
            )
        rows, batch_shape = flatten_batch(configs)
        values = flatten_like("local_values", local_values, batch_shape)
        psi = bind(model, params, rows, chunk_size)
        batch = weighted_rows(rows, weights, batch_shape)
        return _direction(natural, state.past, psi, *batch, values, weights is not None)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit(static_argnames="is_exact")
def _direction(
    natural: NaturalGradient,
    past: Past,
    psi: Wavefunction,
    configs: Array,
    weights: Array,
    values: Array,
    is_exact: bool,
) -> tuple[PyTree, NaturalState]:
    space = choose_solve_space("auto", psi, configs, is_scaled=natural.beta is not None)
    coordinates, weights = Coordinates.of(psi, configs), weights.astype(float)
    block_size = pick_block_size(psi, coordinates)
    tensor = GeometricTensor(psi, configs, weights, None, coordinates, block_size)
    values = jnp.where(weights > 0, values, 0).astype(jnp.result_type(values, weights))
    residuals = energy_residuals(values, weights, is_exact, jnp.inf)
    found = dataclasses.replace(natural, space=space).direction(past, tensor, residuals)
    unmoved = jax.tree.map(jnp.zeros_like, psi.constants)
    return dataclasses.replace(
        psi, params=found.tangent, constants=unmoved
    ).variables, NaturalState(found.past, found.inexact)
