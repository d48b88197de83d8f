"""Small wavefunctions of four sites, one for each mix of real and complex."""

import jax.numpy as jnp
import numpy as np
from oracles import randomised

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
