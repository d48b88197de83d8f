"""Precision and placement: one sample axis, sharded over the devices."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from ansatz.numerics.sharding import SAMPLES
from samplers.support.limits import core_count
from vmc.support.blas import one_blas_thread

T = TypeVar("T")

COMPILER_OPTIONS = {
    # XLA's YNN kernels are the faster at matrix products. Its fused ones allocate at every call,
    # which on JAX 0.12 fragments glibc's heap, and a step that needs 2 GB takes 8 or more.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # XLA leaves half of an AVX-512 register unused unless told otherwise.
    "xla_cpu_prefer_vector_width": 512,
    # Triton's products fail to compile at some of our shapes.
    "xla_gpu_enable_triton_gemm": False,
}
compiled = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Make float64 available, and keep float32 products from being rounded to TF32.

    A global mesh, which importing NetKet sets, is put aside, since a run has its own.
    BLAS gets one thread.
    """
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.set_mesh(None),
        one_blas_thread(),
    ):
        yield


def sample_mesh() -> Mesh:
    """Every device of every process."""
    return Mesh(np.array(jax.devices()), (SAMPLES,))


def replicated(tree: PyTree, mesh: Mesh) -> PyTree:
    everywhere = NamedSharding(mesh, PartitionSpec())
    if everywhere.is_fully_addressable:
        return jax.device_put(tree, everywhere)
    return jax.jit(lambda tree: tree, out_shardings=everywhere)(tree)


def on_mesh(fun: Callable[..., PyTree], static_argnums: int | None = None) -> Callable[..., PyTree]:
    """`sharded`, as a program of its own."""
    return compiled(sharded(fun), static_argnums=static_argnums)


def sharded(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun(plan, ...)` on the devices of `plan.mesh`, which all get every argument."""

    @functools.wraps(fun)
    def mapped(plan: Any, *args: PyTree) -> PyTree:
        if plan.mesh.size == 1:
            return fun(plan, *args)
        whole = PartitionSpec()
        each = jax.shard_map(fun, mesh=plan.mesh, in_specs=whole, out_specs=whole, check_vma=False)
        return each(plan, *args)

    return mapped


def outside_any_trace(function: Callable[..., T], *arguments: Any) -> T:
    """A call at full precision, in a thread that is outside any `jit` of the caller's."""

    def call() -> T:
        with full_precision():
            return function(*arguments)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def known_values(tree: PyTree) -> list[PyTree]:
    """The tree as NumPy's arrays: one for each member of a `vmap`, and none inside a `jit`."""
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        return [jax.device_get(tree)]
    seen, is_listening = [], True

    def keep(known: PyTree) -> None:
        if is_listening:
            seen.append(known)

    jax.debug.callback(keep, tree)
    is_listening = False  # A `jit` calls back later, each time that it runs.
    return jax.device_get(seen)


def as_key(key: jax.Array) -> jax.Array:
    """One of `jax.random.key`, also from the plain array of `jax.random.PRNGKey`."""
    is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def keep_to_allowed_cores() -> None:
    """XLA starts a thread for each core in sight, however little of their time a container gets.

    For the commands alone, and before JAX has done any work.
    """
    if "NPROC" not in os.environ:
        os.environ.setdefault("PJRT_NPROC", str(core_count()))
