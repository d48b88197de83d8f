"""The terms of a log-density, gathered while the sample's tokens travel back to their sites."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samplers.density.graph import NO_TOKEN, Cell, Node
from samplers.programs.plates import PlateEdge


class _Jacobian(NamedTuple):
    node: Node
    tokens: np.ndarray  # (*log_det.shape, the entries that the operation mixes)
    log_det: Array


class Ledger:
    """A log-determinant counts only if its tokens end at a continuous site, and with its scale."""

    def __init__(self, token_count: int) -> None:
        self._jacobians: list[_Jacobian] = []
        self._conditions: list[Array] = []
        self._log_probs: list[Array] = []
        # One spare entry, which NO_TOKEN indexes.
        self._counted = np.zeros(token_count + 1, bool)
        self._scales: list[tuple[np.ndarray, Array]] = []

    def require(self, valid: Any, among: np.ndarray | bool = True) -> None:
        """The density is zero unless this holds."""
        if valid is not True:
            self._conditions.append(jnp.all(valid if np.all(among) else valid | ~np.asarray(among)))

    def add_jacobian(self, node: Node, tokens: np.ndarray, log_det: Array) -> None:
        self._jacobians.append(_Jacobian(node, tokens, log_det))

    def add_site(self, node: Node) -> None:
        site, count = node.site, len(node.outputs)
        assert site is not None
        values = [cell.value.get() for cell in node.outputs + node.inputs[count:]]
        log_prob = site.function(*values).log_prob
        self.require(log_prob != -jnp.inf)
        scale = math.prod(_plate_scale(node, log_prob, *plate) for plate in node.plates)
        self._log_probs.append(jnp.sum(scale * log_prob if node.plates else log_prob))
        for cell, value in zip(node.outputs, values, strict=False):
            tokens = _independent(cell.tokens) if site.on_simplex else cell.tokens
            if tokens is None or (tokens == NO_TOKEN).any():
                raise ValueError(
                    f"The site {site.name} has more free entries than the sample fixes. Check that "
                    "each bijector's inverse gets a value from its own domain."
                )
            if site.discrete or not jnp.issubdtype(cell.dtype, jnp.floating):
                continue
            self.require(jnp.isfinite(value))
            self._counted[tokens] = True
            if node.plates:
                by_entry = jax.lax.broadcast_in_dim(scale, tokens.shape, range(jnp.ndim(scale)))
                self._scales.append((tokens, by_entry))

    def total(self) -> Array:
        scales = None
        for tokens, scale in self._scales:
            scales = jnp.ones(len(self._counted), scale.dtype) if scales is None else scales
            scales = scales.at[tokens].set(scale)
        terms = list(self._log_probs)
        for node, tokens, log_det in self._jacobians:
            counted = self._counted[tokens]
            if (counted.any(axis=-1) != counted.all(axis=-1)).any():
                raise ValueError(
                    f"The operation {node} mixes free continuous entries with discrete or "
                    "constrained ones, so its Jacobian is not that of a density. Keep them apart."
                )
            if counted.any():
                log_det = log_det if counted.all() else jnp.where(counted[..., 0], log_det, 0)
                terms.append(
                    jnp.sum(log_det if scales is None else scales[tokens[..., 0]] * log_det)
                )
        total = jnp.stack(terms).sum()
        return jnp.where(jnp.stack(self._conditions).all(), total, -jnp.inf)


def _independent(tokens: np.ndarray) -> np.ndarray | None:
    """All but one entry of each point of a simplex: the one with no token, or else the last."""
    spare = tokens == NO_TOKEN
    spare[..., -1] |= ~spare.any(axis=-1)
    return tokens[~spare].reshape(*tokens.shape[:-1], -1) if spare.sum(-1).max() == 1 else None


def _plate_scale(node: Node, log_prob: Array, edge: PlateEdge, cell: Cell) -> Any:
    """The plate's scale, along its axis of the site. A `vmap` may have put axes before that."""
    site, shape = node.site, log_prob.shape
    assert site is not None
    options = range(edge.axis + edge.vmaps, edge.axis + site.vmaps + 1)
    axes = [len(shape) + edge.axis] if edge.axis < 0 else list(options)
    axes = [axis for axis in axes if 0 <= axis < len(shape) and shape[axis] == cell.shape[-1]]
    if not axes:
        raise ValueError(
            f"Plate {edge.name}: the site {site.name} has batch shape {shape}, expected length "
            f"{cell.shape[-1]} on axis {edge.axis}. Draw one value for each of the plate's indices."
        )
    scale = cell.value.get().astype(log_prob.dtype)
    if not edge.weighted:
        return scale.max()  # All alike, unless an index is out of range, which gives NaN.
    if len(axes) > 1 or edge.vmaps not in (0, site.vmaps):
        raise ValueError(
            f"Plate {edge.name}: under vmap, its axis in the site {site.name} is ambiguous. Give "
            "the plate a negative axis, and put no vmap between it and the site."
        )
    return jax.lax.broadcast_in_dim(scale, shape, (*range(edge.vmaps), axes[0]))
