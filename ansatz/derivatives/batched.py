"""A model's values and derivatives over a batch of any shape, in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.numerics.chunking import check_chunk_size, depends_on_batch, map_chunks, sum_chunks
from ansatz.numerics.inspection import pick_chunk_size
from ansatz.numerics.pullback import is_complex, is_inexact, vjp
from samplers.programs.plates import are_weights


def flatten_batch(configs: Any) -> tuple[Array, tuple[int, ...]]:
    """One configuration per row, and the leading shape that they came in."""
    shape = jnp.shape(configs) if hasattr(configs, "shape") else jnp.asarray(configs).shape
    if not shape or 0 in shape:
        raise ValueError(
            f"configs has shape {shape}, expected (..., sites) with at least one configuration."
        )
    configs = configs if hasattr(configs, "reshape") else jnp.asarray(configs)
    return configs.reshape(-1, shape[-1]), shape[:-1]


def flatten_like(name: str, values: Any, batch_shape: tuple[int, ...]) -> Array:
    """One entry of `values` per row of the flattened batch."""
    shape = getattr(values, "shape", None)
    if shape != batch_shape:
        came = type(values).__name__ if shape is None else f"shape {shape}"
        raise ValueError(
            f"{name} has {came}, expected an array of shape {batch_shape}: one number for each "
            "configuration."
        )
    return jnp.asarray(values).reshape(-1)


def normalised_weights(weights: Any, batch_shape: tuple[int, ...]) -> Array:
    """One weight per row, summing to 1. Traced ones that are negative give NaN."""
    flat = flatten_like("weights", weights, batch_shape)
    if is_complex(flat) or not (isinstance(weights, Tracer) or are_weights(np.asarray(weights))):
        raise ValueError(
            "weights must be real, finite, none negative and not all zero. Pass |ψ|², which is "
            "exp(2 * log_psi.real), and not ψ or its logarithm."
        )
    return jnp.where(flat < 0, jnp.nan, flat) / flat.sum()


def without_nodes(configs: Array, weights: Array) -> Array:
    """Put the likeliest configuration in place of those of weight zero, where O is infinite."""
    configs = jnp.asarray(configs)
    return jnp.where(weights[:, None] > 0, configs, configs[jnp.argmax(weights)])


def weighted_rows(
    configs: Array, weights: Any, batch_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """The rows of a batch and constant weights that sum to 1, which are equal if none are given."""
    if weights is not None:
        weights = jax.lax.stop_gradient(normalised_weights(weights, batch_shape))
        return without_nodes(configs, weights), weights
    if len(configs) < 2:
        raise ValueError("configs holds 1 sample, expected at least 2: one gives no gradient.")
    return jnp.asarray(configs), jnp.full(len(configs), 1 / len(configs), float)


def chunked_apply(
    model: Any, params: PyTree, configs: Array, chunk_size: int | None = None
) -> Array:
    """log ψ of configurations of shape (..., sites)."""
    rows, batch_shape = flatten_batch(configs)
    return log_amplitudes(bind(model, params, rows, chunk_size), rows).reshape(batch_shape)


@jax.jit
def log_amplitudes(psi: Wavefunction, configs: Array) -> Array:
    return psi(configs)


def chunked_vjp(
    model: Any,
    params: PyTree,
    configs: Array,
    cotangent: Array,
    chunk_size: int | None = None,
    conjugate: bool = False,
) -> PyTree:
    """Σₛ v(s) ∂ log ψ(s), with the conventions of `vjp`, for a cotangent of the batch's shape."""
    rows, batch_shape = flatten_batch(configs)
    cotangent = flatten_like("The cotangent", cotangent, batch_shape)
    return pull_back(bind(model, params, rows, chunk_size), rows, cotangent, conjugate, real=False)


@functools.partial(jax.jit, static_argnames=("conjugate", "real"))
def pull_back(
    psi: Wavefunction, configs: Array, cotangent: Array, conjugate: bool, real: bool
) -> PyTree:
    def of_chunk(chunk: tuple[Array, Array], counted: Array) -> PyTree:
        configs, cotangent = chunk
        _, pullback = vjp(lambda p: psi.network(p, configs), psi.params, conjugate=conjugate)
        return (pullback.real if real else pullback)(jnp.where(counted, cotangent, 0))[0]

    return sum_chunks(of_chunk, (configs, cotangent), psi.chunk_size)


def push_forward(psi: Wavefunction, configs: Array, tangent: PyTree) -> Array:
    """O·δ for each configuration, with δ in the dtypes of the parameters.

    It is found by transposing the backward pass, which `jax.custom_vjp` models have too.
    """

    def of_chunk(chunk: Array) -> Array:
        log_psi, pullback = vjp(lambda p: psi.network(p, chunk), psi.params)
        _, transposed = vjp(pullback.real, jnp.zeros_like(log_psi))
        return transposed.real((tangent,))[0]

    return map_chunks(of_chunk, configs, psi.chunk_size)


def chunked_value_and_grad(
    loss: Callable[..., Array],
    params: PyTree,
    configs: Array,
    *per_sample: PyTree,
    chunk_size: int | None = None,
    conjugate: bool = False,
) -> tuple[Array, PyTree]:
    """The mean of `loss(params, configs, *per_sample)`, one real number per row, and its gradient.

    Arrays in `per_sample` lead with the batch shape of `configs`, and are chunked with them. The
    gradient is that of `jax.grad`; `conjugate=True` gives ∂/∂Re z + i ∂/∂Im z, as Optax expects.
    """
    check_chunk_size(chunk_size)
    rows, batch_shape = flatten_batch(configs)

    def flatten(array: Array) -> Array:
        if jnp.shape(array)[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"A per-sample array has shape {jnp.shape(array)}, expected one that starts with "
                f"the batch shape {batch_shape}. Let the loss close over anything else."
            )
        return jnp.reshape(array, (len(rows), *jnp.shape(array)[len(batch_shape) :]))

    def losses(params: PyTree, chunk: tuple[Array, ...]) -> Array:
        values: Any = loss(params, *chunk)
        expected = chunk[0].shape[:1]
        if (
            getattr(values, "shape", None) != expected
            or is_complex(values)
            or not is_inexact(values)
        ):
            came = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", values)
            raise ValueError(
                f"The loss returned {came}, expected real floats of shape {expected}. Return one "
                "loss per configuration; the mean is taken for you."
            )
        return values

    def of_chunk(chunk: tuple[Array, ...], counted: Array) -> tuple[Array, PyTree]:
        values, pullback = vjp(lambda p: losses(p, chunk), params, conjugate=conjugate)
        shares = counted.astype(values.dtype) / len(rows)
        gradient = pullback(shares)[0]
        return shares @ values, jax.tree.map(lambda g: g if is_inexact(g) else None, gradient)

    batch = (jnp.asarray(rows), *jax.tree.map(flatten, per_sample))
    chunk_size = chunk_size or pick_chunk_size(functools.partial(losses, params), batch)
    if chunk_size > 1 and depends_on_batch(functools.partial(losses, params), batch, params):
        raise ValueError(
            "The loss of a configuration depends on the rest of its chunk, so the result would "
            "change with chunk_size. Take means, such as that of the energies, before the call."
        )
    return sum_chunks(of_chunk, batch, chunk_size)


def part_cotangents(with_phase: bool) -> Array:
    """Re(v log ψ) is the real part for v = 1, and the imaginary part for v = −i."""
    return jnp.array([1, -1j], jnp.complex64) if with_phase else jnp.ones(1, jnp.float32)


def for_each_part(gradient: Callable[[Array], PyTree], with_phase: bool) -> PyTree:
    """The gradient for each of `part_cotangents`, along a first axis."""
    cotangents = part_cotangents(with_phase)
    if jax.sharding.get_abstract_mesh().empty:
        return jax.vmap(gradient)(cotangents)
    # Under a mesh, which importing NetKet sets, JAX cannot map a grouped convolution in this way.
    return jax.tree.map(lambda *parts: jnp.stack(parts), *map(gradient, cotangents))


def row_gradient(psi: Wavefunction, config: Array, conjugate: bool) -> Callable[[Array], PyTree]:
    """For one configuration, the function from a number v to the gradient of Re(v log ψ)."""
    _, pullback = vjp(lambda p: psi.network(p, config[None])[0], psi.params, conjugate=conjugate)
    return lambda cotangent: pullback.real(cotangent)[0]


def sample_gradients(psi: Wavefunction, configs: Array, with_phase: bool) -> PyTree:
    """For each row of one chunk, the gradient of Re log ψ and, `with_phase`, that of Im log ψ.

    Leaves have shape (chunk, 1 or 2, ...), and hold ∂/∂Re z + i ∂/∂Im z where they are complex.
    """

    def of_row(config: Array) -> PyTree:
        return for_each_part(row_gradient(psi, config, conjugate=True), with_phase)

    return psi.for_each_row(of_row, configs)


def log_derivatives(
    model: Any, params: PyTree, configs: Array, chunk_size: int | None = None
) -> PyTree:
    """O(s) = ∂ log ψ(s) / ∂θ for each configuration: `params` with the batch shape in front.

    A complex leaf gets ∂/∂z if the model is holomorphic, and otherwise the tuple
    (∂/∂Re z, ∂/∂Im z). Leaves that are not trained get None.
    """
    rows, batch_shape = flatten_batch(configs)
    derivatives = _log_derivatives(bind(model, params, rows, chunk_size), rows)
    return jax.tree.map(lambda d: d.reshape(batch_shape + d.shape[1:]), derivatives)


@jax.jit
def _log_derivatives(psi: Wavefunction, configs: Array) -> PyTree:
    holomorphic = psi.is_holomorphic(configs)
    all_complex = all(map(is_complex, jax.tree.leaves(psi.params)))
    complex_output = jnp.issubdtype(psi.network_dtype(configs), jnp.complexfloating)
    with_phase = complex_output and not (holomorphic and all_complex)

    def combine(parts: Array) -> Array:
        return parts[:, 0] + 1j * parts[:, 1] if with_phase else parts[:, 0]

    def derivative(gradients: Array) -> Array | tuple[Array, Array]:
        if not is_complex(gradients):
            return combine(gradients)
        if holomorphic:
            return gradients[:, 0].conj()
        return combine(gradients.real), combine(gradients.imag)

    def of_chunk(chunk: Array) -> PyTree:
        return jax.tree.map(derivative, sample_gradients(psi, chunk, with_phase))

    return map_chunks(of_chunk, configs, psi.chunk_size)
