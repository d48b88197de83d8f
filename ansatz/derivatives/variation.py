"""log ψ as a surrogate loss needs it: only its gradient, which is taken in chunks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PyTree

from ansatz.core.wavefunction import Wavefunction
from ansatz.derivatives.batched import pull_back

_FIRST_ORDER_ONLY = (
    "A mean over |ψ|² has a first derivative only: a second one would leave out how the samples "
    "and local energies change. For curvature, use ansatz.geometric_tensor."
)


def variation(psi: Wavefunction, configs: Array) -> Inexact[Array, " samples"]:
    """log ψ less its own value: zeros, with the gradient of log ψ."""
    return _variation(psi.params, jax.lax.stop_gradient(psi), configs)


@jax.custom_vjp
def _variation(params: PyTree, psi: Wavefunction, configs: Array) -> Array:
    return jnp.zeros(len(configs), psi.network_dtype(configs))


def _forward(params: PyTree, psi: Wavefunction, configs: Array) -> tuple[Array, Any]:
    psi = psi.with_params(refusing_derivatives(_FIRST_ORDER_ONLY, params))
    return jnp.zeros(len(configs), psi.network_dtype(configs)), (psi, configs)


def _backward(saved: Any, cotangent: Array) -> tuple[Any, ...]:
    psi, configs = saved
    return pull_back(psi, configs, cotangent, conjugate=False, real=True), None, None


_variation.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def refusing_derivatives(reason: str, tree: PyTree) -> PyTree:
    return tree


@refusing_derivatives.defjvp
def _refuse(reason: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(reason)
