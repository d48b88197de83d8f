"""A function of one configuration applied to many, by the kernel where that pays."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, PyTree

from ansatz.numerics.inspection import operations_in
from ansatz.numerics.kernels.call_frame import can_call_kernels
from samplers.programs.tracing import Program, evaluate, flattened, trace
from samplers.support.hardware import hardware

# Below this many operations in all, a call costs more than it saves.
LEAST_WORK = 10**6
FEWEST_ROWS = 16
# The share of the operations that the kernel has to take over from JAX.
LEAST_SHARE = 0.5
# The kernel does so many operations in the time of a multiplication in the other kernels.
OPERATIONS_AT_ONCE = 8
# Of what a thread holds. Beyond the last cache it would wait for the memory.
MOST_BYTES = 2**24

OfRows = Callable[[PyTree, Array], PyTree]


def by_kernel(of_row: OfRows, shared: PyTree, rows: Array, plainly: OfRows) -> PyTree:
    """`plainly(shared, rows)`, which must be `of_row(shared, row)` for each row in turn.

    Derivatives are always those of `plainly`, which also runs where the kernel does not serve.
    """
    if not hardware().cores or len(rows) < FEWEST_ROWS:
        return plainly(shared, rows)
    program, shapes = trace(of_row, shared, jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype))
    program = flattened(program)
    # Numbers that the function closes over may be differentiated too, which a rule cannot see.
    is_closed = not any(isinstance(const, jax.core.Tracer) for const in program.consts)
    is_worth_it = len(rows) * operations_in(program.jaxpr.eqns) >= LEAST_WORK
    if not (is_closed and is_worth_it and (compiled := _compiled(program))):
        return plainly(shared, rows)

    @jax.custom_jvp
    def run(shared: PyTree, rows: Array) -> PyTree:
        found = compiled(jax.tree.leaves(shared), rows)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    run.defjvp(functools.partial(jax.jvp, plainly))
    return run(shared, rows)


def _compiled(program: Program) -> Callable[[list[Array], Array], list[Array]] | None:
    heaviest = max(program.jaxpr.eqns, key=lambda equation: operations_in([equation]))
    dtype = getattr(heaviest.outvars[0].aval, "dtype", None)
    if dtype not in (np.float32, np.float64) or program.jaxpr.effects:
        return None
    if not can_call_kernels(in_double=False):
        return None
    from ansatz.numerics.any_network.instructions import assembled
    from ansatz.numerics.any_network.kernel import worker
    from ansatz.numerics.any_network.layouts import ZERO
    from ansatz.numerics.any_network.translation import TooLargeError, Translation
    from ansatz.numerics.kernels.lanes import WIDTH

    parts = None
    with contextlib.suppress(TooLargeError):
        parts = Translation(program, dtype)
    if not (parts and parts.operations and parts.outputs):
        return None
    left_over = operations_in(parts.before + parts.after)
    work = operations_in(program.jaxpr.eqns) - operations_in(parts.shared)
    given = [np.array(ZERO), *(labels for _, labels in parts.constants), *parts.inputs.values()]
    outputs = [parts.labels[var] for var in parts.outputs]
    code = assembled(
        parts.operations,
        np.concatenate(given, None),
        np.concatenate(outputs, None),
        parts.label_count,
    )
    if left_over > (1 - LEAST_SHARE) * work or code.slots * WIDTH * dtype.itemsize > MOST_BYTES:
        return None

    def call(arguments: list[Array], rows: Array) -> list[Array]:
        *shared_vars, row_var = program.jaxpr.invars
        shared = dict(
            zip(
                [*program.jaxpr.constvars, *shared_vars], [*program.consts, *arguments], strict=True
            )
        )
        shared = _run(parts.shared, shared)

        def of_each_row(
            equations: list[JaxprEqn], own: dict[Var, Array], wanted: Any
        ) -> list[Array]:
            def of_row(values: list[Array]) -> list[Array]:
                known = _run(equations, shared | dict(zip(own, values, strict=True)))
                return [_read(known, var) for var in wanted]

            return jax.vmap(of_row)(list(own.values()))

        def flat(arrays: list[Any]) -> Array:
            return jnp.concatenate(
                [jnp.zeros(1, dtype), *(jnp.ravel(x).astype(dtype) for x in arrays)]
            )

        inputs = of_each_row(parts.before, {row_var: rows}, parts.inputs)
        inputs = jnp.hstack([x.reshape(len(rows), -1).astype(dtype) for x in inputs])
        blocks = math.ceil(len(rows) / WIDTH)
        inputs = jnp.pad(inputs, [(0, blocks * WIDTH - len(rows)), (0, 0)]).reshape(
            blocks, WIDTH, -1
        )
        weights = flat([tiled(jnp.asarray(_read(shared, var))) for var, tiled in parts.weights])
        constants = flat([_read(shared, var) for var, _ in parts.constants])
        threads = worker(dtype).threads(blocks, int(WIDTH * work) // OPERATIONS_AT_ONCE)
        sizes = [labels.size for labels in outputs]
        results = [
            jax.ShapeDtypeStruct((blocks, WIDTH, sum(sizes)), dtype),
            jax.ShapeDtypeStruct((threads, code.slots * WIDTH), dtype),
        ]
        operands = code.words, weights, constants, inputs
        found = worker(dtype).on_threads(0, operands, results, threads)[0]
        found = jnp.split(found.reshape(-1, sum(sizes))[: len(rows)], np.cumsum(sizes)[:-1], axis=1)
        own = {
            var: values.reshape(-1, *var.aval.shape).astype(var.aval.dtype)
            for var, values in zip(parts.outputs, found, strict=True)
        }
        return of_each_row(parts.before + parts.after, {row_var: rows} | own, program.jaxpr.outvars)

    return call


def _read(known: dict[Var, Any], var: Any) -> Any:
    return known[var] if isinstance(var, Var) else var.val


def _run(equations: list[JaxprEqn], known: dict[Var, Any]) -> dict[Var, Any]:
    for equation in equations:
        results = evaluate(equation, [_read(known, var) for var in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return known
