"""Surrogate losses, whose derivatives are unbiased estimates of those of an expected loss."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from samplers.programs.dependence import Links, Path, find_sources
from samplers.programs.scores import run_with_scores
from samplers.programs.sites import Site, watching_keys
from samplers.programs.tracing import Program, trace

LEAVE_ONE_OUT = "leave_one_out"


def score_term(log_prob: Float[Array, "*batch"], cost: Float[Array, "*batch"]) -> Array:
    """(p / p̄ − 1) · cost, where p̄ is p held constant.

    Its value is zero and its gradient cost · ∇ log p. Over draws from p̄, the mean of cost plus this
    term is the mean cost under p, so its derivatives of every order are unbiased.
    """
    return jnp.expm1(_variation(log_prob)) * cost


def _variation(log_prob: Array) -> Array:
    """Zero, with the derivatives of log p."""
    return jnp.where(jnp.isfinite(log_prob), log_prob - jax.lax.stop_gradient(log_prob), 0)


class Influence(NamedTuple):
    """What lies downstream of a site.

    losses: their positions in the list.
    shared: those among them in which one draw reaches several examples, and is weighted by all.
    scored: whether the site gets a score term. If not, it is pathwise or was not chosen.
    """

    name: str
    losses: tuple[int, ...]
    shared: tuple[int, ...]
    scored: bool


@dataclasses.dataclass(frozen=True, eq=False)
class SurrogateLoss:
    _losses: Callable[..., Sequence[Array]]
    _baseline: Any
    _chosen: Collection[str] | None

    def __call__(self, key: Array, *args: Any, **kwargs: Any) -> Float[Array, ""]:
        """Σₗ mean(Lₗ + score_term(log p of the sites upstream of Lₗ, Lₗ − baseline))."""
        program, shape = self._traced(key, args, kwargs)
        losses, scores = run_with_scores(program, ())
        sites, sources = find_sources(program.jaxpr)
        if not sites:
            warnings.warn(
                "The function has no random sites, so its surrogate is the plain loss. Draw with "
                "samplers.sample, or the gradient leaves out how the distribution changes.",
                stacklevel=2,
            )
        scored = self._scored(sites)
        losses = [jnp.asarray(loss, jnp.result_type(loss, float)) for loss in losses]
        baselines = self._baselines(losses, args, kwargs)

        def surrogate(loss: Array, upstream: dict[Path, Links], baseline: Array) -> Array:
            own = shared = jnp.zeros_like(loss)
            for path in sorted(scored & upstream.keys()):
                score = _by_example(_variation(scores[path]), upstream[path], shape)
                # The other examples' losses depend on a shared draw, so are no baseline for it.
                if isinstance(self._baseline, str) and _is_shared(upstream[path], shape):
                    shared += score
                else:
                    own += score
            loss += score_term(own, loss - jax.lax.stop_gradient(baseline))
            return (loss + score_term(shared, loss)).mean()

        return jnp.stack(list(map(surrogate, losses, sources, baselines))).sum()

    def sites(self, key: Array, *args: Any, **kwargs: Any) -> list[Influence]:
        """The site-to-loss map, in the program's order. The function is traced, and not run."""
        program, shape = self._traced(key, args, kwargs)
        sites, sources = find_sources(program.jaxpr)
        scored = self._scored(sites)

        def influence(path: Path) -> Influence:
            losses = tuple(k for k, upstream in enumerate(sources) if path in upstream)
            shared = tuple(k for k in losses if _is_shared(sources[k][path], shape))
            return Influence(sites[path].name, losses, shared, path in scored)

        return list(map(influence, sites))

    def _traced(self, key: Array, args: Any, kwargs: Any) -> tuple[Program, tuple[int, ...]]:
        def checked() -> list[Array]:
            return _checked_losses(self._losses(key, *args, **kwargs))

        with watching_keys():
            program, shapes = trace(checked)
        return program, shapes[0].shape

    def _scored(self, sites: dict[Path, Site]) -> set[Path]:
        names = [site.name for site in sites.values()]
        chosen = names if self._chosen is None else self._chosen
        if unknown := [name for name in chosen if name not in names]:
            raise ValueError(
                f"sites names {unknown[0]!r}, but the function's sites are {names}. Name one with "
                "sample(key, distribution, name=...)."
            )
        return {path for path, site in sites.items() if site.name in chosen and not site.pathwise}

    def _baselines(self, losses: list[Array], args: Any, kwargs: Any) -> list[Array]:
        shape, count = losses[0].shape, losses[0].size
        if isinstance(self._baseline, str):
            if count < 2:
                raise ValueError(
                    f"The losses have shape {shape}, and baseline={LEAVE_ONE_OUT!r} needs at least "
                    "two examples. Draw more, or give another baseline."
                )
            return [(loss.sum() - loss) / (count - 1) for loss in losses]
        given = self._baseline(*args, **kwargs) if callable(self._baseline) else self._baseline
        if not isinstance(given, list | tuple):
            given = [0 if given is None else given] * len(losses)
        if len(given) != len(losses) or any(jnp.shape(b) not in ((), shape) for b in given):
            raise ValueError(
                f"The baselines have shapes {[jnp.shape(b) for b in given]}, expected a number or "
                f"an array of shape {shape} for each of the {len(losses)} losses."
            )
        return [jnp.asarray(b, loss.dtype) for b, loss in zip(given, losses, strict=True)]


def surrogate_loss(
    f: Callable[..., Sequence[Array]], *, baseline: Any = None, sites: Collection[str] | None = None
) -> SurrogateLoss:
    """From `f(key, *args) -> list of per-example losses`, a function to give to `jax.grad`.

    Its value is the sum of the losses, averaged over examples. Each site's score is weighted by the
    losses downstream of it alone; pathwise sites need none. `.sites(key, *args)` shows that map.

    baseline: subtracted from each loss in the score terms. "leave_one_out", a number, an array, a
        list with one for each loss, or a function of `*args` that returns one of those three.
    sites: the names of the sites that get score terms. The others count as fixed noise.
    """
    if isinstance(baseline, str) and baseline != LEAVE_ONE_OUT:
        raise ValueError(f"baseline={baseline!r} is unknown. Use {LEAVE_ONE_OUT!r}, or numbers.")
    return SurrogateLoss(f, baseline, [sites] if isinstance(sites, str) else sites)


def _checked_losses(losses: Any) -> list[Array]:
    listed = isinstance(losses, list | tuple) and all(hasattr(x, "shape") for x in losses)
    shapes = {loss.shape for loss in losses} if listed else set()
    if len(shapes) != 1 or 0 in shapes.pop() or any(map(jnp.iscomplexobj, losses)):
        came = jax.tree.map(
            lambda x: jax.typeof(x).str_short() if hasattr(x, "shape") else x, losses
        )
        raise ValueError(
            f"The function returned {came!r}, expected a list of real arrays of one shape, each "
            "with a loss for every example. Return [loss] if there is only one."
        )
    return list(losses)


def _is_shared(links: Links, shape: tuple[int, ...]) -> bool:
    return math.prod(shape[axis] for axis in set(links) if axis is not None) < math.prod(shape)


def _by_example(score: Array, links: Links, shape: tuple[int, ...]) -> Array:
    """Sum a site's score over the axes that a loss mixes, and lay the rest along the loss's."""
    kept = {axis: k for k, axis in enumerate(links) if axis is not None}
    summed = jnp.einsum(score, range(score.ndim), [kept[axis] for axis in sorted(kept)])
    return jax.lax.broadcast_in_dim(summed, shape, sorted(kept))
