"""A Pfaffian from scratch, for plain_energy.py. In plain JAX it would take a check ten hours."""

import jax
import numba
import numpy as np


@numba.njit(fastmath={"contract"})
def eliminate(a: np.ndarray, factors: np.ndarray) -> None:
    """Fill in numbers whose product is Pf a. It reads and overwrites the lower triangle of a.

    Each step takes off the last two rows: Pf [[B, C], [−Cᵀ, D]] = Pf D × Pf(B + C D⁻¹ Cᵀ).
    """
    for last in range(len(a) - 1, 0, -2):
        other, largest = last - 1, 0
        for j in range(last):
            if abs(a[last, j]) > abs(a[last, largest]):
                largest = j
        if largest != other:  # Exchanging two indices changes the sign.
            for j in range(largest):
                a[largest, j], a[other, j] = a[other, j], a[largest, j]
            for j in range(largest + 1, other):
                a[j, largest], a[other, j] = -a[other, j], -a[j, largest]
            a[other, largest] = -a[other, largest]
            a[last, largest], a[last, other] = a[last, other], a[last, largest]
        pivot = -a[last, other]
        factors[last // 2] = pivot if largest == other else -pivot
        if pivot == 0:
            return
        scaled, beside, inverse = a[last], a[other], 1 / pivot
        for j in range(other):
            scaled[j] *= inverse
        for i in range(other):
            row, first, second = a[i], scaled[i], beside[i]
            for j in range(i):
                row[j] += first * beside[j] - second * scaled[j]


@numba.njit
def factors_of(matrices: np.ndarray) -> np.ndarray:
    factors = np.zeros((len(matrices), matrices.shape[1] // 2), matrices.dtype)
    for k in range(len(matrices)):
        eliminate(matrices[k].copy(), factors[k])
    return factors


def pivots(matrix: jax.Array) -> jax.Array:
    """Those numbers within a JAX program, under any number of `vmap`s."""

    def on_host(matrices: jax.Array) -> np.ndarray:
        stack = np.asarray(matrices).reshape(-1, *matrix.shape)
        return factors_of(stack).reshape(*matrices.shape[:-2], -1)

    result = jax.ShapeDtypeStruct((len(matrix) // 2,), matrix.dtype)
    return jax.pure_callback(on_host, result, matrix, vmap_method="expand_dims")
