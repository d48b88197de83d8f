"""Spread what is known through a sampling program, until its sites are known.

Backward steps carry the sample's tokens towards the sites, and record Jacobians. Forward steps give
the other operands that those need, such as the shift and scale of a coupling layer.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from samplers.bijectors.base import Inversion
from samplers.density.graph import NO_TOKEN, Cell, Graph, Node
from samplers.density.lazy import Lazy
from samplers.density.ledger import Ledger
from samplers.density.mixing import mixed_operands, unmix
from samplers.density.rearranging import Rearrangement, picked, split_like
from samplers.density.rules import rule_for, shortcut
from samplers.density.windows import overflows, unwrapped, window
from samplers.programs.axes import ELEMENTWISE
from samplers.programs.marks import note_of
from samplers.programs.tracing import CUSTOM_CALLS
from samplers.support.parameters import is_close

# Stands in for unknown entries. It lies in the domain of every elementwise inverse.
FILLER = 0.5


class Propagation:
    def __init__(self, graph: Graph, ledger: Ledger) -> None:
        self.graph, self.ledger = graph, ledger
        # In order of preference. Moving part of an array waits, as the rest may yet arrive.
        self._steps: list[Callable[[Node], None]] = [
            functools.partial(self._backward, partly=False),
            self._forward,
            functools.partial(self._backward, partly=True),
        ]
        self._queues: list[dict[Node, None]] = [{} for _ in self._steps]
        self._rearrangement = functools.cache(Rearrangement.of)

    def run(self) -> None:
        self._wake(self.graph.nodes)
        while True:
            progress = self._progress()
            while any(self._queues):
                rank = next(rank for rank, queue in enumerate(self._queues) if queue)
                node, _ = self._queues[rank].popitem()
                if not (node.opened or node.site):
                    self._steps[rank](node)
            if all(c.complete for node in self.graph.nodes if node.site for c in node.outputs):
                return
            # What is left may wait on part of a call's output, or on a window, far from a change.
            for node in [node for node in self.graph.nodes if _is_half_fed(node)]:
                self._open(node)
            if progress == self._progress():
                return
            self._wake(node for node in self.graph.nodes if node.outputs and _period(node))

    def deliver(self, cell: Cell, value: Any, tokens: np.ndarray, where: np.ndarray) -> None:
        """Give a cell entries that were found from the sample."""
        value = jnp.asarray(value).astype(cell.dtype)
        if not cell.random:
            self.ledger.require(is_close(value, cell.value.get()), where)
        elif (where & cell.known).any():
            raise drawn_twice(cell)
        else:
            cell.tokens = np.where(where, tokens, cell.tokens)
            self._learn(cell, Lazy.of(value), where)

    def is_invertible(self, node: Node) -> bool:
        """Whether tokens could pass, were its operands not known already."""
        ruled = any(rule_for(node, k) for k, cell in enumerate(node.inputs) if cell.random)
        mixes = any(node.inputs[k].random for k in mixed_operands(node))
        return bool(ruled or mixes or self._rearrangement(node))

    def _progress(self) -> tuple[int, int]:
        cells = (cell for node in self.graph.nodes for cell in node.outputs)
        return len(self.graph.nodes), sum(int(cell.known.sum()) for cell in cells)

    def _wake(self, nodes: Iterable[Node]) -> None:
        woken = dict.fromkeys(nodes)
        for queue in self._queues:
            queue.update(woken)

    def _open(self, node: Node) -> None:
        self._wake(self.graph.open(node))

    def _learn(self, cell: Cell, value: Lazy, where: np.ndarray) -> None:
        new = where & ~cell.known
        if not new.any() and new.size:
            return
        merged = (lambda new_value, old: jnp.where(new, new_value, old)), value, cell.value
        cell.value = Lazy(lambda value: value, value, fixed=False) if new.all() else Lazy(*merged)
        cell.known = cell.known | new
        cell.complete = bool(cell.known.all())
        self._wake([*cell.consumers, *filter(None, [cell.producer])])

    def _forward(self, node: Node) -> None:
        if all(cell.complete for cell in node.outputs):
            return
        if all(cell.complete for cell in node.inputs):
            values, known = node.forward(), [np.ones(cell.shape, bool) for cell in node.outputs]
        elif moves := self._rearrangement(node):
            if not any(cell.known.any() for cell in moves.operands):
                return
            values, known = node.forward(), moves.moved([cell.known for cell in moves.operands])
        elif node.equation.primitive.name in ELEMENTWISE:
            known = [_all_known(node.inputs, node.outputs[0].shape) | _zero_factors(node)]
            values = Lazy(node.evaluate, *(_filled(cell.value, cell.known) for cell in node.inputs))
        else:
            return
        for k, cell in enumerate(node.outputs):
            self._learn(cell, values[k], known[k])

    def _backward(self, node: Node, partly: bool) -> None:
        if not (partly or all(cell.complete for cell in node.outputs)):
            return
        if not any(cell.waiting.any() for cell in node.outputs):
            return
        if moves := self._rearrangement(node):
            self._move_back(node, moves)
        elif node.name == "remainder":
            self._unwrap(node)
        elif mixed_operands(node):
            self._unmix(node)
        elif rules := {k: r for k in range(len(node.inputs)) if (r := rule_for(node, k))}:
            for position, rule in rules.items():
                self._invert(node, position, rule)
        elif node.can_open:
            self._open(node)

    def _move_back(self, node: Node, moves: Rearrangement) -> None:
        tokens = np.concatenate([cell.tokens.ravel() for cell in node.outputs])
        (places,) = np.nonzero((tokens != NO_TOKEN) & (moves.sources >= 0))
        flat = jnp.concatenate([jnp.ravel(cell.value.get()) for cell in node.outputs])
        arriving = tokens.copy()
        tokens[places] = NO_TOKEN
        for cell, left in zip(node.outputs, split_like(tokens, node.outputs), strict=True):
            cell.tokens = left
        while len(places):  # More than once only if an entry was copied to several places.
            targets, first = np.unique(moves.sources[places], return_index=True)
            positions = np.full(moves.starts[-1], -1)
            positions[targets], places = places[first], np.delete(places, first)
            for cell, part in zip(
                moves.operands, split_like(positions, moves.operands), strict=True
            ):
                if (part >= 0).any():
                    self.deliver(cell, picked(flat, part), arriving[part], part >= 0)

    def _invert(self, node: Node, position: int, rule: Callable[..., Any]) -> None:
        output, operand = node.outputs[0], node.inputs[position]
        others = [cell for k, cell in enumerate(node.inputs) if k != position]
        if operand.shape != output.shape:
            return
        where = output.waiting & ~operand.known & _all_known(others, output.shape)
        if (where := where & ~_zero_factors(node)).any():
            rule, others = shortcut(node, others) or (rule, others)
            x, log_det, valid = rule(*(_filled(c.value, where).get() for c in [output, *others]))
            self.ledger.require(valid, where)
            self._pass_entries(node, operand, x, log_det, where)

    def _pass_entries(self, node: Node, operand: Cell, x: Any, log_det: Any, where: Any) -> None:
        output = node.outputs[0]
        tokens = np.where(where, output.tokens, NO_TOKEN)
        output.tokens = np.where(where, NO_TOKEN, output.tokens)
        if log_det is not None:
            self.ledger.add_jacobian(
                node, tokens[..., None], jnp.broadcast_to(log_det, tokens.shape)
            )
        self.deliver(operand, x, tokens, where)

    def _unwrap(self, node: Node) -> None:
        output, operand, period = node.outputs[0], node.inputs[0], _period(node)
        if period is None or operand.shape != output.shape:
            return
        bounds, narrow, nan_if_wide = self._window(operand, period)
        if (where := output.waiting & ~operand.known & narrow).any():
            y = output.value.get()
            self.ledger.require((y >= 0) & (y <= period.get()), where)
            x = unwrapped(y, bounds.get(), period.get())
            self._pass_entries(node, operand, x, nan_if_wide, where)

    def _window(self, operand: Cell, period: Lazy) -> tuple[Lazy, np.ndarray, Any]:
        """Bounds, where they fit in a period, and a log-det of NaN where traced ones do not."""
        bounds, found = window(operand, self._open)
        too_wide = Lazy(overflows, bounds, period)
        if too_wide.fixed:
            return bounds, found & ~too_wide.concrete(), None
        return bounds, found, jnp.where(too_wide.get(), jnp.nan, jnp.zeros((), operand.dtype))

    def _unmix(self, node: Node) -> None:
        output, period = node.outputs[0], _period(node)
        if not output.complete:
            return
        if period:
            bounds, narrow, nan_if_wide = self._window(node.inputs[1], period)
        if (period and not narrow.all()) or not (result := unmix(node)):
            return
        x, log_det = result.value, result.log_det
        if period:
            x = unwrapped(x, bounds.get(), period.get())
            log_det = log_det if nan_if_wide is None else log_det + nan_if_wide
        if result.groups is not None:
            self.ledger.add_jacobian(node, result.groups, log_det)
        self.ledger.require(result.valid)
        output.tokens = np.full(output.shape, NO_TOKEN)
        self.deliver(result.cell, x, result.tokens, np.ones(result.cell.shape, bool))


def drawn_twice(cell: Cell) -> ValueError:
    stack = [cell]
    sites: list[str] = []
    while stack and not sites:
        if node := stack.pop().producer:
            sites += [node.site.name] if node.site else []
            stack += [operand for operand in node.inputs if operand.known.any() and operand.random]
    site = f"the site {sites[0]}" if sites else "the key"
    return ValueError(
        f"A draw of {site} reaches the sample twice, so the sample has no density. Return each "
        "draw once, and give a site a shape instead of broadcasting one draw."
    )


def _period(node: Node) -> Lazy | None:
    if (note := note_of(node.equation, Inversion)) and note.periodic:
        return Lazy.of(2 * math.pi, fixed=True)
    return node.inputs[1].value if node.name == "remainder" and node.inputs[1].complete else None


def _is_half_fed(node: Node) -> bool:
    """Whether a closed call might give some outputs from the inputs known so far."""
    if node.opened or not node.can_open or node.equation.primitive.name in CUSTOM_CALLS:
        return False
    if node.name in ("remainder", "softplus") or all(cell.complete for cell in node.inputs):
        return False
    return node.name == "_where" or any(cell.random and cell.known.any() for cell in node.inputs)


def _all_known(cells: list[Cell], shape: tuple[int, ...]) -> np.ndarray:
    return functools.reduce(np.logical_and, (cell.known for cell in cells), np.ones(shape, bool))


def _zero_factors(node: Node) -> np.ndarray:
    """Where a constant mask makes a product zero, whatever the other factor."""
    masks = [cell for cell in node.inputs if not cell.random and cell.value.fixed]
    return masks[0].value.concrete() == 0 if node.name == "mul" and masks else np.array(False)


def _filled(value: Lazy, keep: np.ndarray) -> Lazy:
    def fill(array: Any) -> Any:
        array = jnp.asarray(array)
        floating = jnp.issubdtype(array.dtype, jnp.inexact)
        return jnp.where(keep, array, jnp.asarray(FILLER if floating else 1, array.dtype))

    return value if keep.all() else Lazy(fill, value)
