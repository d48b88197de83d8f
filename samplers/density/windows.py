"""Wrapping on a circle. It is one-to-one if its operand stays within a window of one period."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.bijectors.base import Inversion
from samplers.density.graph import Cell, Node
from samplers.density.lazy import Lazy
from samplers.density.rearranging import Rearrangement
from samplers.density.rules import rule_for
from samplers.programs.marks import note_of

# Operations in a row that a window is followed back through.
MAX_DEPTH = 100

_RANGES = {"logistic": (0, 1), "tanh": (-1, 1)}
_NOT_MONOTONE = {("div", 1), ("integer_pow", 0), ("pow", 0)}


class Window(NamedTuple):
    """The least and greatest value of each entry, where `found`."""

    bounds: Lazy
    found: np.ndarray


def window(cell: Cell, open_call: Callable[[Node], None], depth: int = 0) -> Window:
    """From what is known so far."""
    node = cell.producer

    def filled(*bounds: Any) -> tuple[Array, ...]:
        return tuple(jnp.full(cell.shape, bound, cell.dtype) for bound in bounds)

    def everywhere(function: Callable[..., Any], *cells: Cell) -> Window:
        if not all(operand.complete for operand in cells):
            return unbounded
        return Window(Lazy(function, *(c.value for c in cells)), np.ones(cell.shape, bool))

    unbounded = Window(Lazy(lambda: filled(0, 0)), np.zeros(cell.shape, bool))
    if cell.complete:
        return everywhere(lambda value: (value, value), cell)
    if node is None or depth > MAX_DEPTH:
        return unbounded
    if site := node.site:
        closure = node.inputs[1:]
        if not (site.bounded and len(node.outputs) == 1):
            return unbounded
        return everywhere(lambda *values: site.function(*filled(0), *values)[1:], *closure)
    if (note := note_of(node.equation, Inversion)) and note.periodic:
        return everywhere(lambda: filled(-math.pi, math.pi))
    if node.name == "remainder":
        return everywhere(lambda period: filled(0, period), node.inputs[1])
    if node.name in _RANGES:
        return everywhere(lambda: filled(*_RANGES[node.name]))
    if node.can_open:
        open_call(node)
        return window(cell, open_call, depth)
    return _through(node, cell, lambda operand: window(operand, open_call, depth + 1)) or unbounded


def _through(node: Node, cell: Cell, window_of: Callable[[Cell], Window]) -> Window | None:
    """A monotone operation takes the ends of its operand's window to those of its own."""
    output, moves = node.outputs.index(cell), Rearrangement.of(node)
    unknown = [k for k, operand in enumerate(node.inputs) if not operand.complete]
    monotone = len(unknown) == 1 and (node.name, unknown[0]) not in _NOT_MONOTONE
    if not (moves or (monotone and rule_for(node, unknown[0]))):
        return None
    windows = list(map(window_of, node.inputs))
    if moves:
        found = moves.moved([windows[k].found for k in moves.positions])[output]
    else:
        found = np.broadcast_to(windows[unknown[0]].found, cell.shape)
    ends = [Lazy(node.evaluate, *(w.bounds[side] for w in windows))[output] for side in (0, 1)]
    return Window(Lazy(lambda a, b: (jnp.minimum(a, b), jnp.maximum(a, b)), *ends), found)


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
