"""Guards against what JAX's caches remember of a user's function."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from samplers.programs.tracing import trace


def fingerprint(fun: Callable[..., PyTree], *args: PyTree) -> str:
    """A digest of what `fun` computes now, which changes if it is edited or what it reads does."""
    program, _ = trace(lambda *args: fun(*args), *args)
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(program.jaxpr)).encode())
    for const in program.consts:
        if isinstance(const, Tracer):
            digest.update(str(id(const)).encode())
        else:
            is_key = jax.dtypes.issubdtype(const.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(const) if is_key else const).tobytes())
    return digest.hexdigest()[:16]


def at_current_precision(tree: PyTree) -> PyTree:
    """64-bit arrays outlive the block that turned x64 on. Narrow them if it is off by now."""

    def narrowed(leaf: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return leaf if dtype == leaf.dtype else jax.lax.convert_element_type(leaf, dtype)

    return jax.tree.map(lambda x: narrowed(x) if isinstance(x, jax.Array) else x, tree)


def with_private_constants(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fun(*args)`, on copies of the NumPy arrays that it closes over.

    While any compiled program holds such an array, JAX reuses its first conversion even after x64
    is switched, and crashes on the other precision.
    """
    program, shapes = trace(lambda *args: fun(*args), *args)
    consts = [
        np.array(const, var.aval.dtype) if isinstance(const, np.ndarray) else const  # type: ignore[attr-defined]
        for const, var in zip(program.consts, program.jaxpr.constvars, strict=True)
    ]
    outputs = program._replace(consts=consts)(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)
