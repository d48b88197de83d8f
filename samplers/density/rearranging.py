"""Operations that only move entries about. Running one on positions shows where each comes from."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.density.graph import Cell, Node
from samplers.density.lazy import Lazy
from samplers.programs.tracing import evaluate

# Which operands are moved. The others say how, and must be constants.
_MOVED = dict.fromkeys(
    """broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack stop_gradient
    tile transpose unstack""".split(),  # noqa: SIM905
    slice(None),
) | {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}


class Rearrangement:
    """`sources` gives, for the outputs laid end to end, positions in the operands laid likewise."""

    def __init__(self, node: Node, positions: Sequence[int]) -> None:
        self.node, self.positions = node, positions
        self.operands = [node.inputs[k] for k in positions]
        self.starts = np.cumsum([0, *(cell.size for cell in self.operands)])

    @classmethod
    def of(cls, node: Node) -> "Rearrangement | None":
        if (moved := _MOVED.get(node.equation.primitive.name)) is None:
            return None
        positions = range(len(node.inputs))[moved]
        others = (cell for k, cell in enumerate(node.inputs) if k not in positions)
        fixed = all(not cell.random and cell.value.fixed for cell in others)
        return cls(node, positions) if fixed else None

    @functools.cached_property
    def sources(self) -> np.ndarray:
        inputs = [cell.value for cell in self.node.inputs]
        for k, cell, start in zip(self.positions, self.operands, self.starts, strict=False):
            numbers = np.arange(start, start + cell.size, dtype=np.int32)
            inputs[k] = Lazy.of(numbers.reshape(cell.shape), fixed=True)
        equation = self.node.equation
        if "fill_value" in equation.params:  # An index out of range reads from nowhere.
            equation = equation.replace(params=equation.params | {"fill_value": -1})

        def moved(*inputs: Any) -> np.ndarray:
            return np.concatenate([np.ravel(output) for output in evaluate(equation, inputs)])

        return Lazy(moved, *inputs).concrete()

    def moved(self, masks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From a mask for each operand to one for each output. Entries from nowhere are true."""
        flat = np.concatenate([*map(np.ravel, masks), [True]])
        return split_like(flat[self.sources], self.node.outputs)


def split_like(flat: np.ndarray, cells: Sequence[Cell]) -> list[np.ndarray]:
    ends = np.cumsum([cell.size for cell in cells])
    parts = np.split(flat, ends[:-1])
    return [part.reshape(cell.shape) for part, cell in zip(parts, cells, strict=True)]


def picked(flat: Array, positions: np.ndarray) -> Array:
    """`flat[positions]`, and anything where a position is negative. Slices beat a gather."""
    (places,) = np.nonzero(positions.ravel() >= 0)
    chosen = positions.ravel()[places]
    steps = [np.unique(np.diff(indices)) for indices in (places, chosen)]
    if any(len(step) > 1 for step in steps):
        return flat.at[np.maximum(positions, 0).astype(np.int32)].get(mode="promise_in_bounds")
    spacing, stride = (int(step[0]) if len(step) else 1 for step in steps)
    run = jax.lax.slice(flat, [int(chosen.min())], [int(chosen.max()) + 1], [abs(stride)])
    padding = int(places[0]), positions.size - 1 - int(places[-1]), spacing - 1
    run = run[::-1] if stride < 0 else run
    if any(padding):
        run = jax.lax.pad(run, jnp.zeros((), run.dtype), [padding])
    return run.reshape(positions.shape)
