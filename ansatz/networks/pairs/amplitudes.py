"""The operations on a pair state's tables, for a batch of configurations and a stack of F.

In double precision on a CPU they run as kernels, and anywhere else as plain JAX.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Complex, Inexact, Int

from ansatz.networks.pairs import tables
from ansatz.networks.pairs.tables import Operation, Table
from ansatz.numerics.kernels.call_frame import can_call_kernels

Pairs = Inexact[Array, "terms orbitals orbitals"]
Logs = Complex[Array, "batch terms"]

# Of the largest entry, in units of the square root of the rounding.
JITTER = 0.1
# A hop waits for memory, about as long as this many multiplications take for each entry.
HOP_WORK = 16


def has_kernels(dtype: Any) -> bool:
    return jnp.finfo(dtype).bits == 64 and can_call_kernels()


def jittered(pairs: Pairs, is_skew: bool) -> Pairs:
    """F plus a fixed random matrix, at 10⁻⁹ of its size in double precision.

    A symmetric F has exact zeros of ψ, where no table exists. With the jitter they are only small,
    and a table that passes through one keeps half of its digits.
    """
    real = jnp.finfo(pairs.dtype)
    noise = np.random.default_rng(0).uniform(-1, 1, pairs.shape[1:]).astype(real.dtype)
    size = JITTER * float(real.eps) ** 0.5 * abs(jax.lax.stop_gradient(pairs)).max()
    return pairs + size * (noise - noise.T if is_skew else noise)


def _worker(dtype: np.dtype) -> Any:
    from ansatz.networks.pairs.kernels import worker  # Numba is slow to import.

    return worker(dtype)


def _by_kernel(
    operation: Operation, width: int, pairs: Pairs, configs: Array, numbers: Any = 0, more: Any = 0
) -> list[Array]:
    """log ψ, `width` more numbers, and any places, for each configuration and term."""
    terms, size = pairs.shape[:2]
    variables = 2 * size if operation is Operation.TABLES else 1

    @custom_vmap
    def call(configs: Array, pairs: Pairs, *others: Array) -> list[Array]:
        results = [
            jax.ShapeDtypeStruct((len(configs), terms), jnp.complex128),
            jax.ShapeDtypeStruct((len(configs), terms, width), pairs.dtype),
            jax.ShapeDtypeStruct((len(configs), terms, variables), jnp.int32),
        ]
        return _worker(pairs.dtype)(operation, (pairs, configs, *others), results, terms * size**3)

    @call.def_vmap
    def as_one_batch(length: int, is_mapped: list[bool], *operands: Array) -> Any:
        configs, *shared = operands
        if any(is_mapped[1:]):
            pick = lambda k: [x[k] if m else x for x, m in zip(operands, is_mapped, strict=True)]  # noqa: E731
            return jax.lax.map(lambda k: call(*pick(k)), jnp.arange(length)), [True] * 3
        results = call(jax.lax.collapse(configs, 0, 2), *shared)
        return [x.reshape(length, -1, *x.shape[1:]) for x in results], [True] * 3

    return call(configs.astype(jnp.int32), pairs, jnp.asarray(numbers), jnp.asarray(more))


def _each(fun: Callable[[Array, Array], Any], pairs: Pairs, configs: Array) -> Any:
    return jax.vmap(jax.vmap(fun, (0, None)), (None, 0))(pairs, configs)


def _matrices(values: Array, numbers: Array, signs: Array, configs: Array) -> Pairs:
    return jittered(values[:, numbers] * signs, len(numbers) > configs.shape[1])


@jax.custom_jvp
def log_amplitudes(
    values: Inexact[Array, "terms values"], numbers: Array, signs: Array, configs: Array
) -> Logs:
    """log ψ for each F = values[numbers] · signs. It is differentiable once, in the values."""
    pairs = _matrices(values, numbers, signs, configs)
    if has_kernels(pairs.dtype):
        return _by_kernel(Operation.AMPLITUDES, 1, pairs, configs)[0]
    return _each(tables.inverted, pairs, configs)[0]


@log_amplitudes.defjvp
def _with_tangent(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Logs, Logs]:
    values, numbers, signs, configs = primals
    pairs, count = _matrices(*primals), values.shape[1]
    if len(numbers) > configs.shape[1]:
        signs = signs / 2  # The Pfaffian is the square root of the determinant.

    def plainly(pairs: Array, config: Array) -> tuple[Array, Array]:
        log, inverse = tables.inverted(pairs, config)
        slopes = tables.derivatives(inverse, config, numbers, signs, count)
        return log, jnp.where(jnp.isneginf(log.real), 0, slopes)

    if has_kernels(pairs.dtype):
        logs, slopes, _ = _by_kernel(Operation.DERIVATIVES, count, pairs, configs, numbers, signs)
    else:
        logs, slopes = _each(plainly, pairs, configs)
    return logs, (slopes * tangents[0]).sum(axis=-1).astype(logs.dtype)


def solved(pairs: Pairs, configs: Array) -> tuple[Logs, Table]:
    """log ψ and the tables, from scratch."""
    if not has_kernels(pairs.dtype):
        return _each(tables.solved, pairs, configs)
    logs, entries, places = _by_kernel(Operation.TABLES, pairs[0].size, pairs, configs)
    return logs, Table(entries.reshape(len(configs), *pairs.shape), places)


def ratios(pairs: Pairs, configs: Array, sites: Int[Array, "moves 2"]) -> tuple[Logs, Array]:
    """log ψ, and ψ(s′)/ψ(s) along a last axis of moves that each reverse two spins, or one."""

    def plainly(pairs: Array, config: Array) -> tuple[Array, Array]:
        log, table = tables.solved(pairs, config)
        return log, jax.vmap(tables.ratio, (None, None, 0))(table, config, sites)

    if not has_kernels(pairs.dtype):
        return _each(plainly, pairs, configs)
    moves = sites.astype(jnp.int32)
    logs, found, _ = _by_kernel(Operation.RATIOS, len(sites), pairs, configs, more=moves)
    return logs, found


def updated(table: Table, configs: Array, sites: Int[Array, "chains 2"]) -> Table:
    """Each chain's tables after reversing the spins on its sites, unless those are −1."""
    if not has_kernels(table.entries.dtype):
        return jax.vmap(jax.vmap(tables.updated, (0, None, None)))(table, configs, sites)
    operands = *table, configs.astype(jnp.int32), sites.astype(jnp.int32)
    worker = _worker(table.entries.dtype)
    return Table(*worker(Operation.EXCHANGE, operands, table, work=0, in_place=(0, 1)))


def hopped(
    pairs: Pairs,
    before: tuple[Logs, Table] | None,
    configs: Int[Array, "2 rows sites"],
    made: Int[Array, "rows 2"],
    moves: Int[Array, "images moves 2"],
) -> tuple[Logs, Table, Array]:
    """The logs, tables and ratios after a move, from those `before` it or else from scratch.

    configs: before and after the move, which reverses the spins on the sites `made`.
    Plain JAX takes one image, and leaves the logs NaN.
    """
    shape, size = (len(made), len(pairs)), pairs.shape[1]
    logs = jnp.full(shape, jnp.nan, complex)  # For these the kernel solves anew.
    if not has_kernels(pairs.dtype):
        table = updated(before[1], configs[0], made) if before else solved(pairs, configs[1])[1]
        read = jax.vmap(jax.vmap(tables.ratio, (None, None, 0)), (0, None, None))
        return logs, table, jax.vmap(read, (0, 0, None))(table, configs[1], moves[0])
    empty = Table(jnp.zeros((*shape, size, size), pairs.dtype), jnp.zeros((*shape, 2 * size), "i4"))
    logs, table = before or (logs, empty)
    operands = logs, *table, pairs, *(x.astype(jnp.int32) for x in (configs, made, moves))
    results = logs, *table, jax.ShapeDtypeStruct((*shape, moves.shape[1]), pairs.dtype)
    work = pairs.size * (HOP_WORK if before else size)
    logs, *after, found = _worker(pairs.dtype)(Operation.HOP, operands, results, work, (0, 1, 2))
    return logs, Table(*after), found


def swept(pairs: Array, configs: Array, *operands: Array) -> tuple[Array, Array]:
    """The configurations after a sweep by the kernel, and for each its log |ψ|² and its moves."""
    configs, work = configs.astype(jnp.int32), 2 * len(pairs) ** 3
    results = [configs, jax.ShapeDtypeStruct((len(configs), 2), jnp.float64)]
    operands = pairs, configs, *operands
    return _worker(pairs.dtype)(Operation.SWEEP, operands, results, work, in_place=(1,))
