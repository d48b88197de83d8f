"""Small wavefunctions of four sites, one for each mix of real and complex."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import nnx
from oracles import randomised

from samplers.mcmc.targets import Evaluation, Reevaluating

SITES = 4


def _layer(weights, s):
    return jnp.log(jnp.cosh(s @ weights)).sum(axis=-1)


def one_layer(p, s):
    return _layer(p["w"], s) + s @ p["a"]


def modulus_and_phase(p, s):
    return _layer(p["w"], s) + 1j * jnp.tanh(s @ p["a"])


def conjugating(p, s):
    return _layer(p["w"], s) + jnp.tanh(s @ p["a"].conj()) * p["w"][0, 0].real


def real_valued(p, s):
    return one_layer(p, s).real


# name: (function, dtype of w, dtype of a)
MODELS = {
    "real": (one_layer, float, float),
    "real_to_complex": (modulus_and_phase, float, float),
    "holomorphic": (one_layer, complex, complex),
    "not_holomorphic": (conjugating, complex, complex),
    "complex_to_real": (real_valued, complex, complex),
    "mixed": (one_layer, complex, float),
}


def toy(name, seed=0):
    model, w, a = MODELS[name]
    return model, randomised({"w": np.zeros((SITES, 2), w), "a": np.zeros(SITES, a)}, 0.3, seed)


def layered(p, s):
    """Dense layers on two tokens, on all at once and used twice, widening and narrowing."""
    x = jnp.tanh(s.reshape(-1, 2, 2) @ p["embed"])
    x = jnp.tanh(jnp.einsum("bti,jki->btjk", x, p["tokens"]))
    x = jnp.tanh(x.reshape(len(x), 2, -1) @ p["narrowing"]).reshape(len(x), -1)
    x = jnp.tanh(x @ p["pooled"] @ p["shared"]) @ p["shared"]
    return _layer(p["last"], x) + 1j * x[:, 0]


def layered_params(dtype, **dtypes):
    shapes = {"embed": (2, 11), "tokens": (3, 5, 11), "narrowing": (15, 9), "pooled": (18, 6)}
    shapes |= {"shared": (6, 6), "last": (6, 2)}
    return randomised({k: np.zeros(v, dtypes.get(k, dtype)) for k, v in shapes.items()}, 0.2)


@dataclasses.dataclass(frozen=True)
class Density(Reevaluating):
    """The `Target` of a plain function from a batch of configurations to their log-densities."""

    log_density: Callable

    def evaluate(self, configs):
        return Evaluation(self.log_density(configs))


class Normalised(nn.Module):
    """A Linen module with a second collection."""

    width: int = 3

    @nn.compact
    def __call__(self, s):
        x = nn.BatchNorm(use_running_average=True)(nn.Dense(self.width)(s))
        return jnp.log(jnp.cosh(x)).sum(axis=-1)


class Stateful(nnx.Module):
    """An NNX module with complex and real parameters, and a variable that is not one."""

    def __init__(self, width=3, *, rngs):
        self.layer = nnx.Linear(SITES, width, param_dtype=complex, rngs=rngs)
        self.field = nnx.Param(jnp.zeros(SITES, float))
        self.gain = nnx.Variable(jnp.asarray(0.5))

    def __call__(self, s):
        hidden = jnp.log(jnp.cosh(self.gain[...] * self.layer(s))).sum(axis=-1)
        return hidden + s @ self.field[...]
