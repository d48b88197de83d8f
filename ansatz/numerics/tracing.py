"""Guards against what JAX's caches remember of a user's function."""

import hashlib
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from samplers.programs.tracing import trace
from samplers.support.hardware import H100, shaped_for

# Numbers that two machines work out in float32 agree this well, relative to the largest.
ROUNDING = 1e-5
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_REAL_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d*(?:e[+-]?\d+)?|e[+-]?\d+)")


def fingerprint(fun: Callable[..., PyTree], *args: PyTree) -> str:
    """A digest of what `fun` computes now, which changes if it is edited or what it reads does."""
    program, _ = trace(lambda *args: fun(*args), *args)
    digest = hashlib.sha256(_ADDRESS.sub("", str(program.jaxpr)).encode())
    for const in program.consts:
        if isinstance(const, Tracer):
            digest.update(str(id(const)).encode())
        else:
            digest.update(_values(const).tobytes())
    return digest.hexdigest()[:16]


def _values(const: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(const.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(const) if is_key else const)


class PortableFingerprint(NamedTuple):
    """digest: of a program without its real numbers. constants: a few sums over those."""

    digest: str
    constants: list[float]

    def matches(self, digest: str, constants: list[float]) -> bool:
        if digest != self.digest or len(constants) != len(self.constants):
            return False
        return np.allclose(constants, self.constants, rtol=0, atol=ROUNDING)


def portable_fingerprint(fun: Callable[..., PyTree], *args: PyTree) -> PortableFingerprint:
    """What `fun` computes, in a form that is the same on every machine, and so can be stored.

    It is always traced for the same device. The last digits of its real numbers depend on who
    worked them out, so they are compared with a tolerance, which no digest could have.
    """
    with shaped_for(H100):
        program, _ = trace(lambda *args: fun(*args), *args)
    text = _ADDRESS.sub("", str(program.jaxpr))
    written = np.array([float(number) for number in _REAL_NUMBER.findall(text)])
    # Where the lines break depends on the lengths of the numbers.
    digest = hashlib.sha256("".join(_REAL_NUMBER.sub("#", text).split()).encode())
    digest.update((written == 0).tobytes())
    logs = np.log(written[written > 0])
    constants = [_weighted_sum(logs)] if logs.size else []
    for values in map(_values, program.consts):
        if not jnp.issubdtype(values.dtype, jnp.inexact):
            digest.update(values.tobytes())
            continue
        parts = values.astype(complex).ravel().view(float)
        digest.update(np.isfinite(parts).tobytes())
        parts = parts[np.isfinite(parts)]
        largest = abs(parts).max(initial=ROUNDING)
        constants += [math.log(largest), _weighted_sum(parts / largest) / max(parts.size, 1) ** 0.5]
    return PortableFingerprint(digest.hexdigest()[:16], constants)


def _weighted_sum(values: np.ndarray) -> float:
    """No two weights are alike, so that it changes when entries trade places."""
    return float(values @ (2 + np.sin(np.arange(len(values)))))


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
