"""Random sites: draws that `surrogate_loss` and `log_prob` can find in a program."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import JaxprEqn, get_opaque_trace_state, jaxprs_in_params
from jaxtyping import Array, PyTree

from samplers.programs.marks import Note, hoisted, mark, note_of
from samplers.programs.tracing import source_line

_ENDS = "lower_bound", "upper_bound"
_keys_used: contextvars.ContextVar[Any] = contextvars.ContextVar("keys_used", default=None)


class Score(NamedTuple):
    """What a site's note computes from its value. The bounds have the shape of `log_prob`."""

    log_prob: Array
    low: Array
    high: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Site(Note):
    """pathwise: whether gradients pass through the value.

    discrete: whether `log_prob` is of a probability, which no Jacobian may scale.
    on_simplex: whether the last entry of an event follows from the others.
    bounded: whether the support is an interval with two ends.
    """

    pathwise: bool
    discrete: bool
    on_simplex: bool
    bounded: bool


def sample(
    key: Array,
    distribution: Any,
    shape: tuple[int, ...] = (),
    *,
    name: str | None = None,
    pathwise: bool | None = None,
) -> PyTree:
    """Draw from any object with `sample(key)` and `log_prob(value)`, and mark the draw as a site.

    shape: of independent draws, in front of the distribution's own batch axes.
    name: for messages and for choosing sites; by default the distribution and the source line.
    pathwise: let gradients pass through the value; by default, if the distribution's `has_rsample`
        is true. False makes `surrogate_loss` use the score, as a loss with jumps needs.
    """
    kind = type(distribution).__name__
    if not all(callable(getattr(distribution, method, None)) for method in ("sample", "log_prob")):
        raise TypeError(
            f"distribution is a {kind}, expected an object with sample(key) and log_prob(value). "
            "The key comes first: sample(key, Normal(0.0, 1.0))."
        )
    _note_key(key, kind)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    value = distribution.sample(key, shape) if shape else distribution.sample(key)
    leaves, structure = jax.tree.flatten(value)
    discrete = getattr(distribution, "is_discrete", False) or not any(
        jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) for leaf in leaves
    )
    if pathwise and discrete:
        raise ValueError(
            f"pathwise=True is impossible for {kind}, which is discrete. Leave it out."
        )
    if pathwise is None:
        pathwise = bool(getattr(distribution, "has_rsample", False))
    if not pathwise:
        leaves = jax.lax.stop_gradient(leaves)
    if any(isinstance(leaf, Tracer) for leaf in leaves):
        function, closure = hoisted(
            lambda *leaves: _score(distribution, jax.tree.unflatten(structure, leaves)), *leaves
        )
        site = Site(
            name=name or f"{kind} at {source_line()}",
            function=function,
            pathwise=pathwise,
            discrete=discrete,
            on_simplex=any(base.__name__ == "Dirichlet" for base in type(distribution).__mro__),
            bounded=all(hasattr(getattr(distribution, "support", None), end) for end in _ENDS),
        )
        leaves = mark(site, leaves, closure)
    return jax.tree.unflatten(structure, leaves)


@contextlib.contextmanager
def watching_keys() -> Iterator[None]:
    """Meanwhile, warn when two sites in one scope take the very same key."""
    token = _keys_used.set({})
    try:
        yield
    finally:
        _keys_used.reset(token)


def _note_key(key: Array, kind: str) -> None:
    if (used := _keys_used.get()) is None:
        return
    # The branches of a cond may share a key, and each is traced in a state of its own.
    scope = get_opaque_trace_state()
    if id(key) in used and used[id(key)][1] == scope:
        warnings.warn(
            f"The {kind} site takes the same key as an earlier one, so their draws are not "
            "independent, as the result assumes. Use jax.random.split.",
            stacklevel=3,
        )
    used[id(key)] = key, scope


def _score(distribution: Any, value: PyTree) -> Score:
    log_prob = jnp.asarray(distribution.log_prob(value))
    support = getattr(distribution, "support", None)
    if callable(support):  # NumPyro's densities do not look at their support.
        log_prob = jnp.where(support(value), log_prob, -jnp.inf)
    return Score(
        log_prob, *(jnp.full_like(log_prob, getattr(support, end, jnp.nan)) for end in _ENDS)
    )


def has_site(equation: JaxprEqn) -> bool:
    """Whether the equation is a site, or calls a program that has one."""
    inner = (eqn for jaxpr in jaxprs_in_params(equation.params) for eqn in jaxpr.eqns)
    return note_of(equation, Site) is not None or any(map(has_site, inner))
