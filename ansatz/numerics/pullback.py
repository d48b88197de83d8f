"""Vector–Jacobian products for every mix of real and complex arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from samplers.support.pytree import pytree, static


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf is real or complex, and so has a derivative."""
    return jnp.issubdtype(_dtype(leaf), jnp.inexact)


def is_complex(leaf: Any) -> bool:
    return jnp.issubdtype(_dtype(leaf), jnp.complexfloating)


@pytree
class Pullback:
    """The map from a cotangent v to one derivative per primal. A pytree, so it crosses `jit`."""

    _real_pullback: Callable[[PyTree], tuple[PyTree, ...]]
    _structure: Any = static()
    _outputs: tuple[jax.ShapeDtypeStruct, ...] = static()
    _conjugate: bool = static()

    def __call__(self, cotangent: PyTree) -> tuple[PyTree, ...]:
        """vᵀJ at real leaves, and (∂/∂Re z − i ∂/∂Im z) Re(vᵀf) at complex ones."""
        leaves = self._checked_leaves(cotangent)
        result = self._pull(leaves)
        live = [pair for pair in zip(leaves, self._outputs, strict=True) if is_inexact(pair[1])]
        any_complex = any(is_complex(v) or is_complex(output) for v, output in live)
        if any_complex and any(map(_is_real, jax.tree.leaves(result))):
            # JAX keeps Re(vᵀJ) at a real leaf, and Im(vᵀJ) = Re((−iv)ᵀJ).
            imaginary = self._pull([-1j * v if is_inexact(v) else v for v in leaves])
            result = jax.tree.map(_join, result, imaginary)
        return self._finish(result)

    def real(self, cotangent: PyTree) -> tuple[PyTree, ...]:
        """As a call, but only Re(vᵀJ) at real leaves, which takes a single backward pass."""
        return self._finish(self._pull(self._checked_leaves(cotangent)))

    def _checked_leaves(self, cotangent: PyTree) -> list[Any]:
        leaves, structure = jax.tree.flatten(cotangent)
        if structure != self._structure:
            raise ValueError(
                f"The cotangent has structure {structure}, expected that of the function's "
                f"output, {self._structure}. Pass one array for each output array."
            )
        for leaf, output in zip(leaves, self._outputs, strict=True):
            if np.shape(leaf) != output.shape:
                raise ValueError(
                    f"The cotangent has an array of shape {np.shape(leaf)}, expected "
                    f"{output.shape}, the shape of the matching output. Reshape or broadcast it."
                )
        return [
            jnp.asarray(leaf, output.dtype) if is_inexact(output) and not is_inexact(leaf) else leaf
            for leaf, output in zip(leaves, self._outputs, strict=True)
        ]

    def _pull(self, leaves: list[Any]) -> tuple[PyTree, ...]:
        cast = map(_as_cotangent_of, leaves, self._outputs)
        return self._real_pullback(jax.tree.unflatten(self._structure, cast))

    def _finish(self, result: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        if not self._conjugate:
            return result
        return jax.tree.map(lambda leaf: leaf.conj() if is_complex(leaf) else leaf, result)


def vjp(
    fun: Callable[..., Any], *primals: PyTree, has_aux: bool = False, conjugate: bool = False
) -> tuple[Any, ...]:
    """Evaluate `fun(*primals)`, and return `(out, pullback)` or `(out, pullback, aux)`.

    `pullback(v)` returns one tree per primal. The cotangent v is never conjugated, and each leaf's
    result depends on that leaf's dtype alone:

    - real: vᵀJ, which is complex if v or the output is;
    - complex: (∂/∂Re z − i ∂/∂Im z) Re(vᵀf), which is vᵀJ when f is holomorphic;
    - integer: zeros of dtype float0.

    `conjugate=True` conjugates the result. `pullback.real(v)` keeps the real part at real leaves.
    """
    out, real_pullback, *aux = jax.vjp(fun, *primals, has_aux=has_aux)  # type: ignore[call-overload]
    leaves, structure = jax.tree.flatten(out)
    outputs = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
    return out, Pullback(real_pullback, structure, outputs, conjugate), *aux


def _is_real(leaf: Any) -> bool:
    return is_inexact(leaf) and not is_complex(leaf)


def _join(real: Array, imaginary: Array) -> Array:
    if not _is_real(real):
        return real
    dtype = jnp.promote_types(real.dtype, jnp.float32)  # There is no half-precision complex type.
    return jax.lax.complex(real.astype(dtype), imaginary.astype(dtype))


def _as_cotangent_of(leaf: Any, output: jax.ShapeDtypeStruct) -> Any:
    if not is_inexact(output):
        return np.zeros(output.shape, jax.dtypes.float0)
    return jnp.asarray(leaf if is_complex(output) else jnp.real(leaf), output.dtype)
