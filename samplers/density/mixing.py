"""Inverses of operations that mix entries: running sums, matrix products and bijectors."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.bijectors.base import Inversion
from samplers.density.graph import NO_TOKEN, Cell, Node
from samplers.programs.axes import other_axes
from samplers.programs.marks import note_of


class Unmixed(NamedTuple):
    """An operand's value and tokens. `groups` holds the tokens of each log-determinant."""

    cell: Cell
    value: Array
    tokens: np.ndarray
    groups: np.ndarray | None = None
    log_det: Any = None
    valid: Any = True


def mixed_operands(node: Node) -> list[int]:
    """The operands that the operation is one-to-one in."""
    if note_of(node.equation, Inversion):
        return [1]
    if node.equation.primitive.name == "cumsum":
        return [0]
    if node.name == "dot_general" and jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        return [k for k in (0, 1) if node.inputs[k].size == node.outputs[0].size]
    return []


def unmix(node: Node) -> Unmixed | None:
    """For a known output. None while the operation's other operands are not known."""
    output = node.outputs[0]
    if note := note_of(node.equation, Inversion):
        return _undo_bijector(node, note) if all(c.complete for c in node.inputs[2:]) else None
    if not output.waiting.all():
        return None
    if node.name == "dot_general":
        solvable = [k for k in mixed_operands(node) if node.inputs[1 - k].complete]
        unknown = [k for k in solvable if not node.inputs[k].known.any()]
        return _solve_product(node, unknown[0]) if unknown else None
    y, axis = output.value.get(), node.equation.params["axis"]
    zero = jnp.zeros((), y.dtype)
    if node.equation.params["reverse"]:
        return Unmixed(node.inputs[0], -jnp.diff(y, axis=axis, append=zero), output.tokens)
    return Unmixed(node.inputs[0], jnp.diff(y, axis=axis, prepend=zero), output.tokens)


def _undo_bijector(node: Node, note: Inversion) -> Unmixed:
    output, operand = node.outputs[0], node.inputs[1]
    placeholder = jnp.zeros(operand.shape, operand.dtype)
    closure = (cell.value.get() for cell in node.inputs[2:])
    x, log_det, valid = note.function(output.value.get(), placeholder, *closure)
    groups = output.tokens.reshape(*log_det.shape, -1)[..., note.free[1]]
    tokens = np.full(operand.shape, NO_TOKEN).reshape(*log_det.shape, -1)
    tokens[..., note.free[0]] = groups
    return Unmixed(operand, x, tokens.reshape(operand.shape), groups, log_det, valid)


def _solve_product(node: Node, position: int) -> Unmixed:
    """Lay y = A x out as (batch, n, columns) = (batch, n, n) @ (batch, n, columns), and solve."""
    contracted, batch = node.equation.params["dimension_numbers"]
    operand, known, output = node.inputs[position], node.inputs[1 - position], node.outputs[0]

    def free(k: int) -> list[int]:
        return other_axes(len(node.inputs[k].shape), contracted[k], batch[k])

    count = math.prod(operand.shape[axis] for axis in batch[position])
    n = math.prod(operand.shape[axis] for axis in contracted[position])
    order = [*batch[1 - position], *free(1 - position), *contracted[1 - position]]
    matrix = jnp.transpose(known.value.get(), order).reshape(count, n, n).astype(output.dtype)

    def as_columns(array: Any) -> Any:
        return array.reshape(count, n, -1) if position else array.reshape(count, -1, n).mT

    def as_operand(columns: Any) -> Any:
        order = [*batch[position], *contracted[position], *free(position)]
        return columns.reshape([operand.shape[k] for k in order]).transpose(np.argsort(order))

    x = jnp.linalg.solve(matrix, as_columns(output.value.get()))
    tokens = as_columns(np.asarray(output.tokens))
    log_det = jnp.broadcast_to(-jnp.linalg.slogdet(matrix)[1][:, None], tokens[:, 0].shape)
    return Unmixed(operand, as_operand(x), as_operand(tokens), tokens.mT, log_det)
