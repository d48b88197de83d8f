"""The mean of any local value under |ψ|², with its whole gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ansatz.core.wavefunction import bind
from ansatz.derivatives.batched import flatten_batch, weighted_rows
from ansatz.derivatives.surrogate import unbiased_deviations
from ansatz.derivatives.variation import variation
from ansatz.numerics.chunking import depends_on_batch, map_chunks
from ansatz.numerics.inspection import pick_chunk_size
from samplers.programs.surrogate import score_term

# JAX keeps what it has traced apart for each value of this.
_is_inside: Any = jax.make_user_context(False)


def is_within_expectation() -> bool:
    """Whether a local value is being traced whose score term will be added."""
    return _is_inside.value


def expectation(
    local: Callable[[PyTree, Array], PyTree],
    model: Any,
    params: PyTree,
    configs: Array,
    weights: Array | None = None,
    chunk_size: int | None = None,
) -> PyTree:
    """The mean of ℓ = `local(params, configs)` over samples of |ψ|², for `jax.grad`.

    Its gradient is ⟨∂ℓ⟩ + ⟨(ℓ − ⟨ℓ⟩) ∂ log |ψ|²⟩. The second term says how the samples would
    change, and the gradient of a plain mean lacks it. Both are taken in chunks.

    local: gets one chunk of shape (rows, sites), and returns a real or complex value for each row.
        With a tuple of such arrays, or further axes, the mean of each comes back.
    weights: |ψ|², up to a factor, if `configs` lists every state once. They are held constant.
    """
    rows, batch_shape = flatten_batch(configs)
    psi, is_exact = bind(model, params, rows, chunk_size), weights is not None
    rows, shares = weighted_rows(rows, weights, batch_shape)
    variables = psi.variables if params is None else params
    with _is_inside(True):
        values = _in_chunks(functools.partial(_checked, local), variables, rows, chunk_size)
    log_density = 2 * variation(psi, rows).real

    def mean(own: Array) -> Array:
        columns = own.reshape(len(own), -1)
        deviations = unbiased_deviations(jax.lax.stop_gradient(columns), shares, is_exact)
        terms = columns + score_term(log_density[:, None], deviations)
        return (shares[:, None] * terms).sum(axis=0).reshape(own.shape[1:])

    return jax.tree.map(mean, values)


def _checked(local: Callable[..., PyTree], params: PyTree, chunk: Array) -> PyTree:
    values = local(params, chunk)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(values)]
    if not shapes or any(shape[:1] != chunk.shape[:1] for shape in shapes):
        raise ValueError(
            f"local returned the shapes {shapes} for {len(chunk)} configurations. Return one value "
            "for each of those that it is given; the mean is taken for you."
        )
    return jax.tree.map(jnp.asarray, values)


def _in_chunks(
    local: Callable[..., PyTree], params: PyTree, rows: Array, chunk_size: int | None
) -> PyTree:
    fixed = jax.lax.stop_gradient(params)

    def as_columns(chunk: Array) -> Array:
        leaves = jax.tree.leaves(local(fixed, chunk))
        return 1.0 * jnp.hstack([leaf.reshape(len(chunk), -1) for leaf in leaves])

    if depends_on_batch(as_columns, rows, fixed):
        raise ValueError(
            "A local value depends on the other configurations, so its gradient would be wrong. "
            "Return a tuple, such as (e, abs(e) ** 2), and combine the means afterwards."
        )
    size = chunk_size or pick_chunk_size(as_columns, rows)
    of_chunk = functools.partial(local, params)
    if size >= len(rows):
        return of_chunk(rows)
    # The backward pass works each chunk out again, so it need not keep all of them.
    return map_chunks(jax.checkpoint(of_chunk, prevent_cse=False), rows, size)
