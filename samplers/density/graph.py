"""A sampling program as a graph of arrays that may be partly known, with calls opened on demand."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from samplers.density.lazy import Lazy
from samplers.programs.marks import Note, note_of
from samplers.programs.plates import PlateEdge
from samplers.programs.sites import Site, has_site
from samplers.programs.tracing import (
    CALLS,
    PLAIN_CALLS,
    Program,
    called_program,
    evaluate,
    library_name,
    scan_parts,
    source_line,
    trace,
)

MAX_NODES = 100_000
NO_TOKEN = -1

_COMBINING_SCATTERS = {"scatter-add": (jnp.add, 0), "scatter-mul": (jnp.multiply, 1)}
_COMBINING_SCATTERS["scatter-sub"] = jnp.subtract, 0


class Cell:
    """An array of the program. Which of its entries are known is settled while tracing.

    random: whether it depends on the key or a site. If not, it is known from the start.
    tokens: each entry of the sample is a numbered token that travels back to the site it came
        from. These are the ones now waiting at this array.
    """

    def __init__(self, aval: Any, constant: Lazy | None = None) -> None:
        self.shape: tuple[int, ...] = aval.shape
        self.size = math.prod(aval.shape)
        self.dtype = aval.dtype
        self.random, self.complete = constant is None, constant is not None
        self.known = np.broadcast_to(self.complete, self.shape)
        self.tokens = np.broadcast_to(NO_TOKEN, self.shape)
        self.value = constant or Lazy(lambda: jnp.zeros(aval.shape, aval.dtype), fixed=False)
        self.producer: Node | None = None
        self.consumers: list[Node] = []

    @property
    def waiting(self) -> np.ndarray:
        return self.tokens != NO_TOKEN

    @property
    def aval(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


@dataclasses.dataclass(eq=False)
class Node:
    """An operation on something random.

    origin: the equation that messages name, which is a call of JAX's library if this lies in one.
    plates: those around it, each with its scale.
    """

    equation: JaxprEqn
    inputs: list[Cell]
    outputs: list[Cell]
    origin: JaxprEqn
    plates: tuple[tuple[PlateEdge, Cell], ...]
    opened: bool = False

    @functools.cached_property
    def name(self) -> str:
        """Of the primitive, or of a function in JAX's library."""
        return library_name(self.equation) or self.equation.primitive.name

    @property
    def site(self) -> Site | None:
        return note_of(self.equation, Site)

    @property
    def can_open(self) -> bool:
        name = self.equation.primitive.name
        scatters = name in _COMBINING_SCATTERS and self.equation.params["unique_indices"]
        return name in CALLS or name == "scan" or scatters

    def __str__(self) -> str:
        note = note_of(self.origin, Note)
        name = note.name if note else library_name(self.origin) or self.origin.primitive.name
        return f"{name} at {source_line(self.origin)}"

    def evaluate(self, *values: Any) -> list[Any]:
        return evaluate(self.equation, values)

    def forward(self) -> Lazy:
        """Its outputs, from its inputs as they are now."""
        return Lazy(self.evaluate, *(cell.value for cell in self.inputs))


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._plates: list[tuple[PlateEdge, Cell]] = []

    def add(
        self, program: Program, inputs: Sequence[Cell], origin: JaxprEqn | None = None
    ) -> list[Cell]:
        """Add a program's equations, and give its outputs. Calls with sites are opened at once."""
        jaxpr = program.jaxpr
        cells = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, program.consts, strict=True):
            cells[var] = Cell(var.aval, Lazy.of(const, fixed=True))

        def read(var: Any) -> Cell:
            if isinstance(var, Literal):
                return Cell(var.aval, Lazy.of(var.val, fixed=True))
            return cells[var]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, list(map(read, equation.invars)), origin)
            cells.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def open(self, node: Node) -> list[Node]:
        """Replace a call by its equations, and give those."""
        start, node.opened = len(self.nodes), True
        for inner, outer in zip(self._inside(node), node.outputs, strict=True):
            self._link(Node(_copy_equation(), [inner], [outer], node.origin, ()))
        return self.nodes[start:]

    def _add_equation(
        self, equation: JaxprEqn, inputs: list[Cell], origin: JaxprEqn | None
    ) -> list[Cell]:
        if edge := note_of(equation, PlateEdge):
            self._plates = [*self._plates, (edge, inputs[0])] if edge.opens else self._plates[:-1]
            return inputs
        node = Node(equation, inputs, [], origin or equation, tuple(self._plates))
        if not node.site and has_site(equation):
            if equation.primitive.name not in (*PLAIN_CALLS, "scan"):
                raise ValueError(
                    f"A random site lies inside {node}, which log_prob cannot follow. Draw it "
                    "outside, or in jit, vmap, scan or a fori_loop of fixed length."
                )
            return self._inside(node)
        if not node.site and not any(cell.random for cell in inputs):
            values = node.forward()
            return [Cell(var.aval, values[k]) for k, var in enumerate(equation.outvars)]
        node.outputs = [Cell(var.aval) for var in equation.outvars]
        self._link(node)
        return node.outputs

    def _link(self, node: Node) -> None:
        self.nodes.append(node)
        for cell in node.inputs:
            cell.consumers.append(node)
        for cell in node.outputs:
            cell.producer = node

    def _inside(self, node: Node) -> list[Cell]:
        name, params = node.equation.primitive.name, node.equation.params
        in_library = node.origin is not node.equation or library_name(node.equation)
        origin = node.origin if in_library else None
        if name in CALLS:
            return self.add(called_program(node.equation), node.inputs, origin)
        if name == "scan":
            return self._unrolled(node, origin)
        combine, neutral = _COMBINING_SCATTERS[name]

        def in_two_steps(operand: Any, indices: Any, updates: Any) -> Any:
            blank, numbers = jnp.full_like(operand, neutral), params["dimension_numbers"]
            return combine(
                operand, jax.lax.scatter(blank, indices, updates, numbers, mode=params["mode"])
            )

        return self._apply(in_two_steps, node.inputs, node)

    def _unrolled(self, node: Node, origin: JaxprEqn | None) -> list[Cell]:
        params = node.equation.params
        body, length = Program.of(params["jaxpr"]), params["length"]
        if len(self.nodes) + length * len(body.jaxpr.eqns) > MAX_NODES:
            raise ValueError(
                f"The {node} has {length:,} turns, and log_prob unrolls it past its limit of "
                f"{MAX_NODES:,} operations. Use fewer turns, or array operations such as cumsum."
            )
        constants, carry, scanned = scan_parts(node.equation, node.inputs)
        rows = [self._apply(jnp.unstack, [cell], node) for cell in scanned]
        turns = {}
        for turn in reversed(range(length)) if params["reverse"] else range(length):
            outputs = self.add(body, constants + carry + [row[turn] for row in rows], origin)
            carry, turns[turn] = outputs[: len(carry)], outputs[len(carry) :]
        columns = zip(*(turns[turn] for turn in range(length)), strict=True)
        return carry + [self._apply(lambda *xs: jnp.stack(xs), cells, node)[0] for cells in columns]

    def _apply(self, function: Callable[..., Any], cells: Sequence[Cell], node: Node) -> list[Cell]:
        return self.add(trace(function, *(cell.aval for cell in cells))[0], cells, node.origin)


@functools.cache
def _copy_equation() -> JaxprEqn:
    """A copy of any shape, since only its primitive is used."""
    return trace(jnp.copy, jax.ShapeDtypeStruct((), jnp.int32))[0].jaxpr.eqns[0]
