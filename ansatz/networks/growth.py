"""The variables with which a larger model stands for the state of a smaller one."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ansatz.core.model import Model
from ansatz.core.product import Product
from ansatz.core.protocols import Growing
from ansatz.derivatives.batched import chunked_apply

# Of a new factor's log ψ over the samples. The energy rises by about its square.
LARGEST_SPREAD = 0.02
MOST_HALVINGS = 30


def grown(
    smaller: Model, variables: PyTree, larger: Model, fresh: PyTree, configs: Array
) -> PyTree:
    """Each factor takes over from the one in its place, and a new one starts nearly constant.

    fresh: initial variables of the larger model. configs: samples of the state.
    """
    olds, news = _factors(smaller, variables), _factors(larger, fresh)
    if len(olds) > len(news):
        raise _misfit(smaller, larger)
    parts = [_carried(*old, *new, configs.shape[1]) for old, new in zip(olds, news, strict=False)]
    parts += [_flattened(*new, configs) for new in news[len(olds) :]]
    return tuple(parts) if isinstance(larger, Product) else parts[0]


def _factors(model: Model, variables: PyTree) -> list[tuple[Model, PyTree]]:
    each = variables if isinstance(model, Product) else [variables]
    return list(zip(model.networks, each, strict=True))


def _misfit(smaller: Model, larger: Model) -> ValueError:
    return ValueError(
        f"{larger.name} cannot take over the state of the {smaller.name} before it. Keep each "
        "factor as it is, or give it a larger cell or bond, and add new factors at the end."
    )


def _carried(smaller: Model, variables: PyTree, larger: Model, fresh: PyTree, sites: int) -> PyTree:
    carried = variables if smaller == larger else None
    if carried is None and (growing := larger.offering(Growing)):
        carried = growing.grown_from(smaller.source, variables, fresh, sites)
    if carried is None:
        raise _misfit(smaller, larger)
    return jax.tree.map(lambda leaf, like: np.asarray(leaf).astype(like.dtype), carried, fresh)


def _flattened(model: Model, variables: PyTree, configs: Array) -> PyTree:
    """Fresh variables, with the parameters halved until the model is nearly constant."""

    def halved(parameter: Any, leaf: Any) -> Any:
        return leaf if parameter is None else leaf / 2

    for _ in range(MOST_HALVINGS):
        if np.std(chunked_apply(model, variables, configs)) < LARGEST_SPREAD:
            return variables
        variables = jax.tree.map(
            halved, model.trainable(variables), variables, is_leaf=lambda node: node is None
        )
    raise ValueError(
        f"{model.name} is not constant even with tiny parameters, so as a new factor it would "
        "spoil the state. Such a factor can only be trained from a random start."
    )
