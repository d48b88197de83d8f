"""A translated program, called on a batch: JAX before the kernel, the kernel, and JAX after it."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array

from ansatz.numerics.any_network.instructions import Code, assembled
from ansatz.numerics.any_network.kernel import worker
from ansatz.numerics.any_network.layouts import ZERO
from ansatz.numerics.any_network.real_program import aval_of, values_of, worked_out
from ansatz.numerics.any_network.translation import TooLargeError, Translation
from ansatz.numerics.inspection import operations_in
from ansatz.numerics.kernels.lanes import WIDTH
from samplers.programs.tracing import Program
from samplers.support.hardware import hardware

# The kernel does so many operations in the time of a multiplication in the other kernels.
OPERATIONS_AT_ONCE = 8
# Of what a thread holds. Far beyond the last cache it would wait for the memory.
MOST_BYTES = 2**26


class KernelCall:
    """From a program's arguments, of which the last has a further first axis, to its results."""

    def __init__(self, parts: Translation, code: Code) -> None:
        self.parts, self.code = parts, code

    @classmethod
    def of(cls, program: Program, dtype: np.dtype) -> Self | None:
        """None if the network is too large, or most of its operations would be left to JAX."""
        try:
            parts = Translation(program, dtype)
        except TooLargeError:
            return None
        left_over = operations_in(parts.before + parts.after)
        if not parts.operations or operations_in(parts.within) < left_over:
            return None
        constants = [labels for _, labels in parts.constants]
        given = np.concatenate([np.array(ZERO), *constants, *parts.inputs.values()], axis=None)
        outputs = np.concatenate([parts.labels[var] for var in parts.outputs], axis=None)
        code = assembled(parts.operations, given, outputs, parts.label_count)
        return cls(parts, code) if code.slots * WIDTH * dtype.itemsize <= MOST_BYTES else None

    def __call__(self, *arguments: Array) -> list[Array]:
        parts, (jaxpr, consts), rows = self.parts, self.parts.program, arguments[-1]
        given = zip([*jaxpr.constvars, *jaxpr.invars[:-1]], [*consts, *arguments[:-1]], strict=True)
        shared, own = worked_out(parts.shared, dict(given)), {jaxpr.invars[-1]: rows}
        inputs = _in_jax(parts.before, shared, own, list(parts.inputs))
        found = self._run_kernel(
            shared, jnp.hstack([x.reshape(len(rows), -1).astype(parts.dtype) for x in inputs])
        )
        ends = np.cumsum([parts.labels[var].size for var in parts.outputs])
        for var, values in zip(parts.outputs, jnp.split(found, ends[:-1], axis=1), strict=True):
            aval = aval_of(var)
            own[var] = values.reshape(-1, *aval.shape).astype(aval.dtype)
        return _in_jax(parts.before + parts.after, shared, own, jaxpr.outvars)

    def _run_kernel(self, shared: dict[Var, Any], inputs: Array) -> Array:
        """Both the inputs and the outputs have the axes (row, entry)."""
        parts, dtype, rows = self.parts, self.parts.dtype, len(inputs)

        def after_a_zero(arrays: list[Any]) -> Array:
            return jnp.concatenate([jnp.ravel(jnp.asarray(x, dtype)) for x in (0, *arrays)])

        weights = [tiled(jnp.asarray(*values_of([var], shared))) for var, tiled in parts.weights]
        constants = values_of([var for var, _ in parts.constants], shared)
        blocks, width = (
            math.ceil(rows / WIDTH),
            sum(parts.labels[var].size for var in parts.outputs),
        )
        inputs = jnp.pad(inputs, [(0, blocks * WIDTH - rows), (0, 0)]).reshape(blocks, WIDTH, -1)
        work = WIDTH * operations_in(parts.within) / OPERATIONS_AT_ONCE
        fitting = hardware().rows_that_fit(self.code.slots * WIDTH * dtype.itemsize)
        threads = min(worker(dtype).threads(blocks, int(work)), fitting)
        shapes = (blocks, WIDTH, width), (threads, self.code.slots * WIDTH)
        results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        operands = self.code.words, after_a_zero(weights), after_a_zero(constants), inputs
        return worker(dtype).on_threads(0, operands, results, threads)[0].reshape(-1, width)[:rows]


def _in_jax(
    equations: list[JaxprEqn], shared: dict[Var, Any], own: dict[Var, Array], wanted: Sequence[Any]
) -> list[Array]:
    def of_row(values: list[Array]) -> list[Array]:
        return values_of(
            wanted, worked_out(equations, shared | dict(zip(own, values, strict=True)))
        )

    return jax.vmap(of_row)(list(own.values()))
