"""log ψ of a determinant for a batch of configurations, and the way to its kernels.

In double precision on a CPU it runs as a kernel, and anywhere else as plain JAX.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Complex, Inexact, Int

from ansatz.networks.determinants import greens_function
from ansatz.networks.determinants.greens_function import Operation
from ansatz.networks.pairs.amplitudes import has_kernels

Orbitals = Inexact[Array, "modes orbitals"]
Weights = Inexact[Array, "batch modes width"]


def worker(dtype: np.dtype) -> Any:
    from ansatz.networks.determinants import kernels  # Numba is slow to import.

    return kernels.worker(dtype)


def work_of(orbitals: Orbitals) -> int:
    """About the multiplications for one configuration."""
    return orbitals.size * (orbitals.shape[1] + 32)


def log_amplitudes(
    orbitals: Orbitals,
    holes: Int[Array, " modes"],
    sources: Int[Array, "modes width"],
    weights: Weights,
    configs: Array,
) -> Complex[Array, " batch"]:
    """As `greens_function.log_amplitude`. It is differentiable once, in orbitals and weights."""
    if has_kernels(orbitals.dtype):
        return _by_kernel(orbitals, weights, configs.astype(jnp.int32), holes, sources)
    of_one = functools.partial(greens_function.log_amplitude, orbitals, holes, sources)
    return jax.vmap(of_one)(weights, configs)


def _called(operation: Operation, *operands: Array) -> list[Array]:
    @custom_vmap
    def call(orbitals: Array, weights: Array, configs: Array, holes: Array, sources: Array) -> Any:
        batch, shapes = len(configs), [orbitals.shape, sources.shape]
        shapes = shapes if operation is Operation.DERIVATIVES else [(1, 1)] * 2
        results = [jax.ShapeDtypeStruct((batch, *shape), orbitals.dtype) for shape in shapes]
        results.insert(0, jax.ShapeDtypeStruct((batch,), jnp.complex128))
        in_order = configs, orbitals, holes, sources, weights
        return worker(orbitals.dtype)(operation, in_order, results, work_of(orbitals))

    @call.def_vmap
    def as_one_batch(length: int, is_mapped: list[bool], *operands: Array) -> Any:
        each = [
            x if mapped else jnp.broadcast_to(x, (length, *x.shape))
            for x, mapped in zip(operands, is_mapped, strict=True)
        ]
        if is_mapped[0] or any(is_mapped[3:]):
            return jax.lax.map(lambda own: call(*own), each), [True] * 3
        results = call(operands[0], *(jax.lax.collapse(x, 0, 2) for x in each[1:3]), *operands[3:])
        return [x.reshape(length, -1, *x.shape[1:]) for x in results], [True] * 3

    return call(*operands)


@jax.custom_jvp
def _by_kernel(orbitals: Orbitals, weights: Weights, *others: Array) -> Array:
    return _called(Operation.AMPLITUDES, orbitals, weights, *others)[0]


@_by_kernel.defjvp
def _with_tangent(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    logs, *slopes = _called(Operation.DERIVATIVES, *primals)
    changes = [(x * tangent).sum(axis=(1, 2)) for x, tangent in zip(slopes, tangents, strict=False)]
    return logs, (changes[0] + changes[1]).astype(logs.dtype)
