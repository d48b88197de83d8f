"""Wrapping on a circle. It is one-to-one if its operand stays within a window of one period."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from samplers.bijectors.base import Inversion
from samplers.density.graph import Cell, Node
from samplers.density.lazy import Lazy
from samplers.density.rearranging import Rearrangement
from samplers.density.rules import rule_for
from samplers.marks import note_of

# Operations in a row that a window is followed back through.
MAX_DEPTH = 100

_NOT_MONOTONE = {("div", 1), ("integer_pow", 0), ("pow", 0)}


def window(cell: Cell, open_call: Callable[[Node], None], depth: int = 0) -> Lazy | None:
    """The least and greatest value of each entry, or None if what is known sets no bounds."""
    node = cell.producer
    if cell.complete:
        return Lazy(lambda value: (value, value), cell.value)
    if node is None or depth > MAX_DEPTH:
        return None

    def filled(*bounds: Any) -> tuple[Array, ...]:
        return tuple(jnp.full(cell.shape, bound, cell.dtype) for bound in bounds)

    if site := node.site:
        closure = node.inputs[len(node.outputs) :]
        if not (site.bounded and all(operand.complete for operand in closure)):
            return None
        values = (operand.value for operand in closure)
        return Lazy(lambda *values: site.function(*filled(0), *values)[1:], *values)
    if (note := note_of(node.equation, Inversion)) and note.periodic:
        return Lazy(lambda: filled(-math.pi, math.pi))
    if node.name == "remainder":
        period = node.inputs[1]
        return Lazy(lambda high: filled(0, high), period.value) if period.complete else None
    if node.name == "logistic":
        return Lazy(lambda: filled(0, 1))
    if node.name == "tanh":
        return Lazy(lambda: filled(-1, 1))
    if node.can_open:
        open_call(node)
        return window(cell, open_call, depth)
    return _through(node, node.outputs.index(cell), lambda c: window(c, open_call, depth + 1))


def _through(node: Node, output: int, window_of: Callable[[Cell], Lazy | None]) -> Lazy | None:
    """A monotone operation takes the ends of its operand's window to those of its own."""
    unknown = [k for k, cell in enumerate(node.inputs) if not cell.complete]
    monotone = len(unknown) == 1 and (node.name, unknown[0]) not in _NOT_MONOTONE
    if not (Rearrangement.of(node) or (monotone and rule_for(node, unknown[0]))):
        return None
    windows = [found for cell in node.inputs if (found := window_of(cell)) is not None]
    if len(windows) < len(node.inputs):
        return None
    ends = [Lazy(node.evaluate, *(each[side] for each in windows))[output] for side in (0, 1)]
    return Lazy(lambda a, b: (jnp.minimum(a, b), jnp.maximum(a, b)), *ends)


def overflows(bounds: tuple[Array, Array], period: Any) -> Array:
    low, high = bounds
    return ~(high - low <= period + 1e-5 * (period + abs(low)))


def unwrapped(angle: Array, bounds: tuple[Array, Array], period: Any) -> Array:
    """The angle, moved by whole turns to lie nearest the middle of the window."""
    low, high = bounds
    inside = (low <= angle) & (angle <= high)
    return angle + period * jnp.where(
        inside, 0, jnp.ceil(((low + high) / 2 - angle) / period - 0.5)
    )
