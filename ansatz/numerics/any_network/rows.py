"""A function of one configuration applied to many, by the kernel where that pays."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PyTree

from ansatz.numerics.any_network.real_program import in_real_numbers
from ansatz.numerics.inspection import operations_in
from ansatz.numerics.kernels.call_frame import can_call_kernels
from samplers.programs.tracing import Program, trace
from samplers.support.hardware import hardware

# Below this many rows, or operations in all, a call costs more than it saves.
FEWEST_ROWS, LEAST_WORK = 16, 2 * 10**6


def by_kernel(of_row: Callable[[Array], PyTree], rows: Array) -> PyTree | None:
    """`jax.vmap(of_row)(rows)`, with the same derivatives, or None if the kernel does not serve."""
    if not hardware().cores or len(rows) < FEWEST_ROWS:
        return None
    row = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    (jaxpr, consts), shapes = trace(lambda row: of_row(row), row)
    if jaxpr.effects or len(rows) * operations_in(jaxpr.eqns) < LEAST_WORK:
        return None

    # What it closes over becomes arguments, so that the rule for derivatives sees them.
    traced = [const for const in consts if isinstance(const, Tracer)]

    def plainly(*arguments: Any) -> list[Array]:
        given = iter(arguments)
        own = [next(given) if isinstance(const, Tracer) else const for const in consts]
        return Program(jaxpr, own)(next(given))

    try:
        if not (call := _kernel_call(in_real_numbers(trace(plainly, *traced, row)[0]))):
            return None
        run = jax.custom_jvp(lambda *arguments: call(*arguments))
        run.defjvp(functools.partial(jax.jvp, jax.vmap(plainly, (*[None] * len(traced), 0))))
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*traced, rows))
    except Exception as error:  # An operation that no rule has foreseen must not stop a run.
        warnings.warn(
            f"The CPU's kernel cannot take this network: {error!r}. Plain JAX takes its place, "
            "which gives the same results more slowly.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def _kernel_call(program: Program) -> Callable[..., list[Array]] | None:
    """In the precision of most of the program's operations."""

    def work_in(dtype: type) -> float:
        equations = program.jaxpr.eqns
        return operations_in(
            [x for x in equations if getattr(x.outvars[0].aval, "dtype", None) == dtype]
        )

    dtype = max(np.float32, np.float64, key=work_in)
    if not (work_in(dtype) and can_call_kernels(in_double=False)):
        return None
    from ansatz.numerics.any_network.call import KernelCall

    return KernelCall.of(program, np.dtype(dtype))
