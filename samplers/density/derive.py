"""`log_prob`: from a program that draws a sample to the log-density of that sample."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from samplers.density.graph import Cell, Graph, Node
from samplers.density.ledger import Ledger
from samplers.density.propagation import Propagation, drawn_twice
from samplers.density.rules import converted
from samplers.programs.sites import watching_keys
from samplers.programs.tracing import trace
from samplers.support.parameters import is_close

_UNMARKED = (
    "depends on the key through no random site. Draw with samplers.sample instead of jax.random, "
    "and give a plate its indices."
)


def log_prob(f: Callable[..., PyTree]) -> Callable[..., Float[Array, ""]]:
    """From `f(key, *args, **kwargs) -> sample`, the function `(sample, *args, **kwargs) -> log p`.

    log p = Σ over sites of log p(value) + Σ over inverted operations of log |det ∂input/∂output|.
    It takes one sample; `jax.vmap` it for a batch. Outside the support it is −inf.
    """

    @functools.wraps(f)
    def density(sample: PyTree, /, *args: Any, **kwargs: Any) -> Array:
        key = jax.eval_shape(lambda: jax.random.key(0))
        with watching_keys():
            program, shapes = trace(lambda key: f(key, *args, **kwargs), key)
        graph = Graph()
        outputs = graph.add(program, [Cell(key)])
        if not any(node.site for node in _upstream(outputs)):
            raise ValueError(
                "The function's result depends on no random site, so it has no density. Draw with "
                "samplers.sample(key, distribution) instead of jax.random."
            )
        starts = np.cumsum([0, *(cell.size for cell in outputs)])
        ledger = Ledger(int(starts[-1]))
        propagation = Propagation(graph, ledger)
        for cell, leaf, start in zip(outputs, _checked(sample, shapes), starts, strict=False):
            finite = jnp.isfinite(leaf)
            value, _, exact = converted(jnp.where(finite, leaf, jnp.ones_like(leaf)), cell.dtype)
            ledger.require(finite & exact)
            tokens = start + np.arange(leaf.size).reshape(leaf.shape)
            propagation.deliver(cell, value, tokens, np.ones(leaf.shape, bool))
        propagation.run()
        _settle(_upstream(outputs), propagation)
        return ledger.total()

    return density


def _checked(sample: PyTree, shapes: PyTree) -> list[Array]:
    came, expected = (jax.tree.map(np.shape, tree) for tree in (sample, shapes))
    if _layout(sample) != _layout(shapes):
        raise ValueError(
            f"The sample has the structure and shapes {came}, expected {expected}, as the function "
            "returns. Pass one sample, and use jax.vmap for a batch."
        )
    leaves = list(map(jnp.asarray, jax.tree.leaves(sample)))
    if any(map(jnp.iscomplexobj, leaves + jax.tree.leaves(shapes))):
        raise ValueError("The sample is complex. Return its real and imaginary parts instead.")
    return leaves


def _layout(tree: PyTree) -> tuple[Any, ...]:
    return jax.tree.structure(tree), *map(np.shape, jax.tree.leaves(tree))


def _upstream(cells: Iterable[Cell]) -> list[Node]:
    """The operations that the cells depend on. A site that is not among them integrates to 1."""
    found: dict[Node, None] = {}
    stack = list(cells)
    while stack:
        if (node := stack.pop().producer) and node not in found:
            found[node] = None
            stack += node.inputs
    return list(found)


def _settle(nodes: list[Node], propagation: Propagation) -> None:
    """Add every site's term, and account for each token that did not reach one."""
    for node in nodes:
        if node.site and not all(cell.complete for cell in node.outputs):
            raise _not_found(node)
    for node in nodes:
        if node.site:
            needed = node.inputs[len(node.outputs) :] + [scale for _, scale in node.plates]
            if not all(cell.complete for cell in needed):
                raise ValueError(f"The site {node.site.name} {_UNMARKED}")
            propagation.ledger.add_site(node)
            continue
        for k, cell in enumerate(node.outputs):
            if cell.producer is not node or not cell.waiting.any():
                continue
            if not all(operand.complete for operand in node.inputs):
                raise ValueError(f"The result of {node} {_UNMARKED}")
            if propagation.is_invertible(node):
                raise drawn_twice(cell)
            # This part of the sample follows from the rest, and must agree with it.
            agrees = is_close(cell.value.get(), node.forward()[k].get(), floor=0.01)
            propagation.ledger.require(agrees, cell.waiting)


def _not_found(site_node: Node) -> ValueError:
    """Name the nearest operation, downstream of the site, at which tokens are stuck."""
    assert site_node.site is not None
    queue, seen = collections.deque([site_node]), {site_node}
    while queue:
        node = queue.popleft()
        if node is not site_node and any(cell.waiting.any() for cell in node.outputs):
            return ValueError(
                f"log_prob cannot invert {node}, which stands between the sample and the site "
                f"{site_node.site.name}. The operation must be one-to-one in that operand, with "
                "the others known, and any indices or masks constant. To supply an inverse, use "
                "samplers.bijectors.Autodiff or samplers.register_inverse."
            )
        following = [n for cell in node.outputs if not cell.complete for n in cell.consumers]
        following = [n for n in dict.fromkeys(following) if n not in seen and not n.opened]
        for consumer in following:
            partly = any(cell.known.any() for cell in consumer.outputs)
            if consumer.name in ("slice", "split", "gather", "unstack") and partly:
                return ValueError(
                    f"log_prob cannot invert {consumer}, which leaves part of the site "
                    f"{site_node.site.name} out of the sample. Return all of it, or draw less."
                )
        queue += [consumer for consumer in following if not consumer.site]
        seen.update(following)
    return ValueError(
        f"The site {site_node.site.name} shapes the sample but is not fixed by it, and log_prob "
        "does not integrate over hidden draws. Return it too."
    )
