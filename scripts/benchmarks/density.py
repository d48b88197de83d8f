"""A derived density of an 8-layer coupling flow against a hand-written one. Prints JSON."""

import argparse
import json
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import workloads

import samplers
from samplers.distributions import Normal

LAYERS = 8


def conditioner(layer: Any, kept: jax.Array) -> list[jax.Array]:
    return jnp.split(jnp.tanh(kept @ layer[0]) @ layer[1], 2)


def draw(key: jax.Array, layers: Any) -> jax.Array:
    x = samplers.sample(key, Normal(), (2 * len(layers[0][0]),))
    for layer in layers:
        kept, moved = jnp.split(x, 2)
        log_scale, shift = conditioner(layer, kept)
        x = jnp.concatenate([moved * jnp.exp(log_scale) + shift, kept])
    return x


def by_hand(x: jax.Array, layers: Any) -> jax.Array:
    log_det: Any = 0
    for layer in reversed(layers):
        moved, kept = jnp.split(x, 2)
        log_scale, shift = conditioner(layer, kept)
        x = jnp.concatenate([kept, (moved - shift) * jnp.exp(-log_scale)])
        log_det -= log_scale.sum()
    return Normal().log_prob(x).sum() + log_det


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"sites": 16, "hidden": 64, "samples": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    keys = iter(jax.random.split(jax.random.key(0), 2 * LAYERS + 1))
    shapes = (args.sites // 2, args.hidden), (args.hidden, args.sites)
    layers = [[jax.random.normal(next(keys), s) / s[0] for s in shapes] for _ in range(LAYERS)]
    x = jax.vmap(draw, (0, None))(jax.random.split(next(keys), args.samples), layers)
    derived, written = (jax.jit(jax.vmap(f, (0, None))) for f in (samplers.log_prob(draw), by_hand))

    def seconds(density: Any) -> float:
        return workloads.median_seconds(lambda: density(x, layers), 10)

    # Taking turns spreads the machine's own drift over both.
    rounds = [(seconds(derived), seconds(written)) for _ in range(30)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    difference = float(abs(derived(x, layers) - written(x, layers)).max())
    times = {"derived_s": ours, "by_hand_s": theirs, "ratio": round(ours / theirs, 2)}
    print(json.dumps(vars(args) | times | {"difference": difference}))
