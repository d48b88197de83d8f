"""Cholesky's solve of a shifted Hermitian matrix, whose rows are shared among the devices."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from jaxtyping import Array, Inexact

from ansatz.numerics.kernels.call_frame import can_call_kernels
from ansatz.numerics.products import dot, row_products
from ansatz.numerics.sharding import ONE_DEVICE, Shards
from samplers.support.hardware import hardware

MAX_RETRIES = 8
# Of a matrix's norm, by which rounding may have moved its eigenvalues.
ROUNDINGS = 8
# Every device repeats the work on a panel's diagonal block, and every panel is compiled anew.
NARROWEST_PANEL, MOST_PANELS = 1024, 16
# Below this a CPU's threads gain less than it costs to load their kernel.
FEWEST_TILED_ROWS = 768

Rows = Inexact[Array, "own devices own"]


def cholesky_solve(
    rows: Array, target: Inexact[Array, " own"], shift: Array, shards: Shards = ONE_DEVICE
) -> tuple[Inexact[Array, " all"], Array]:
    """x with (matrix + shift) x = target, and whether the shift had to be raised for that.

    Each device gives equally many rows of the matrix and of the target, and gets all of x.
    While the factorisation fails, the shift is raised tenfold.
    """
    rows, target = rows.reshape(len(rows), shards.count, -1), target.astype(rows.dtype)
    own = jnp.arange(len(rows))
    diagonal = shards.joined(rows[own, shards.index, own].real, shards.count * len(rows))
    rounding = jnp.finfo(jnp.float32).eps * abs(diagonal).max()

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, shift, _ = carry
        return tries + 1, jnp.maximum(10 * shift, rounding), _solved(rows, target, shift, shards)

    def failed(carry: tuple[Array, Array, Array]) -> Array:
        tries, _, solution = carry
        return (tries <= MAX_RETRIES) & ~jnp.isfinite(solution).all()

    unsolved = jnp.full(diagonal.shape, jnp.nan, rows.dtype)
    start = jnp.zeros((), jnp.int32), jnp.asarray(shift, diagonal.dtype), unsolved
    tries, _, solution = hardware().loop_while(failed, attempt, start, usual=1)
    return solution, tries > 1


def rough_inverse(
    matrix: Array, shift: Array, rounding: float
) -> tuple[Callable[[Array], Array], Array]:
    """x ↦ (matrix + λ)⁻¹ x, and λ: the shift, or more if that would drown in the rounding."""
    floor = ROUNDINGS * max(rounding, float(jnp.finfo(matrix.dtype).eps)) * jnp.linalg.norm(matrix)
    used = jnp.maximum(shift, floor).astype(floor.dtype)
    factor = cho_factor(matrix + used * jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)
    return lambda vector: cho_solve(factor, vector), used


def _solved(rows: Rows, target: Array, shift: Array, shards: Shards) -> Array:
    suits_kernel = jnp.finfo(rows.dtype).bits == 64 and len(rows) >= FEWEST_TILED_ROWS
    if suits_kernel and shards.count == 1 and can_call_kernels():
        from ansatz.numerics.kernels.tiled_cholesky import solve  # Numba is slow to import.

        return solve(rows[:, 0], target, shift)
    return _by_panels(rows, target, shift, shards)


def _by_panels(rows: Rows, target: Array, shift: Array, shards: Shards) -> Array:
    """Factor L L† from the left, then substitute forwards and backwards.

    A panel of columns takes equally many from each device's share. So all devices have equally
    many rows below it, and none is idle. One device needs only one panel.
    """
    count = min(len(rows) * shards.count // NARROWEST_PANEL, MOST_PANELS, len(rows))
    count = max(count, 1) if shards.count > 1 else 1
    edges = [len(rows) * k // count for k in range(count + 1)]

    def gathered(own: Array) -> Array:
        return shards.joined(own, shards.count * len(own))

    # For each panel: its diagonal block of L, this device's rows below that, and its part of L⁻¹b.
    panels: list[tuple[Array, Array, Array]] = []
    for start, end in itertools.pairwise(edges):
        width, height = end - start, len(rows) - start
        columns = rows[start:, :, start:end].reshape(height, -1)
        if panels:
            left = jnp.concatenate([below[-height:] for _, below, _ in panels], axis=1)
            columns -= row_products(left, gathered(left[:width]))
        block = gathered(columns[:width])
        block += shift * jnp.eye(len(block), dtype=shift.dtype)
        # The conjugate transpose is the same matrix, already in LAPACK's column order.
        factor = jax.lax.linalg.cholesky(block.conj().T, symmetrize_input=False)
        halfway = solve_triangular(factor, gathered(target[:width]), lower=True)
        below, target = columns[width:], target[width:]
        if len(below):
            below = solve_triangular(factor, below.conj().T, lower=True).conj().T
            target -= dot(below, halfway)
        panels.append((factor, below, halfway))

    solution = jnp.zeros((shards.count, 0), rows.dtype)
    for factor, below, halfway in reversed(panels):
        if len(below):
            halfway -= shards.total(dot(solution[shards.index], below.conj()))
        part = solve_triangular(factor, halfway, trans="C", lower=True)
        solution = jnp.concatenate([part.reshape(shards.count, -1), solution], axis=1)
    return solution.ravel()
