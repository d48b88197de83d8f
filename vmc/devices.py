"""Precision and placement: one sample axis, sharded over the devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

SAMPLES = "samples"

# XLA's YNN kernels for the CPU allocate at every call. On JAX 0.12 that fragments glibc's heap, and
# a step that needs 2 GB takes 8 or more. The plain kernels are as fast here.
compiled = functools.partial(jax.jit, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Make float64 available, and keep float32 products from being rounded to TF32.

    A global mesh, which importing NetKet sets, is put aside, since a run has its own.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.set_mesh(None):
        yield


def sample_mesh(rows: int) -> Mesh:
    """As many devices as share `rows` evenly."""
    devices = jax.devices()
    count = max(n for n in range(1, len(devices) + 1) if rows % n == 0)
    return Mesh(np.array(devices[:count]), (SAMPLES,))


def sharded(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(SAMPLES)))


def replicated(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def per_device(
    fun: Callable[[PyTree, PyTree], Array], mesh: Mesh
) -> Callable[[PyTree, PyTree], Array]:
    """Run `fun(shared, rows)` on each device's own rows, with its own loops."""
    rows = PartitionSpec(SAMPLES)
    return jax.shard_map(
        fun, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
    )
