"""From whatever a user passes as a model to a `Model`."""

import sys
from typing import Any

import flax.linen as nn

from ansatz.core.model import LinenModel, Model


def as_model(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, nn.Module):
        return LinenModel(model)
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        from ansatz.core.nnx_model import NNXModel

        return NNXModel(model)
    if callable(model) and not isinstance(model, type):
        return Model(model)
    cure = f" Create one: {model.__name__}(...)." if isinstance(model, type) else ""
    raise ValueError(
        f"model={model!r} is not a model: expected an instance of a Linen or NNX module, or a "
        f"function (params, configs) -> log ψ.{cure}"
    )
