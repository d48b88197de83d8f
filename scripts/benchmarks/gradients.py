"""Time and memory of the gradient engine on the transformer. The last line printed is JSON."""

import argparse
import json
from typing import Any

import jax
import jax.numpy as jnp
import workloads

import ansatz
from vmc.engine.step import advance
from vmc.support.devices import full_precision
from vmc.training.driver import TrainingDriver

SIDE = 6


def inputs(samples: int) -> tuple[Any, Any, jax.Array, jax.Array]:
    model, (first, second, third) = (
        workloads.black_box(SIDE),
        jax.random.split(jax.random.key(0), 3),
    )
    configs = jax.random.rademacher(first, (samples, SIDE**2), jnp.int32)
    cotangent = jax.random.normal(second, (samples,), jnp.complex64)
    return model, jax.jit(model.init)(third, configs[:1]), configs, cotangent


def vjp_speed(samples: int) -> dict[str, Any]:
    """The full complex vᵀJ of a real-to-complex model, from both engines."""
    import netket

    model, params, configs, cotangent = inputs(samples)

    def timed(vjp: Any) -> tuple[float, jax.Array]:
        run = jax.jit(lambda p, s, v: vjp(lambda p: model.apply(p, s), p)[1](v))
        seconds = workloads.median_seconds(lambda: run(params, configs, cotangent), 15)
        leaves = jax.tree.leaves(run(params, configs, cotangent))
        return seconds, jnp.concatenate([leaf.ravel() for leaf in leaves])

    (ours, result), (theirs, expected) = timed(ansatz.vjp), timed(netket.jax.vjp)
    return {
        "vjp_s": ours,
        "netket_vjp_s": theirs,
        "speedup": round(theirs / ours, 2),
        "difference": float(jnp.linalg.norm(result - expected) / jnp.linalg.norm(expected)),
    }


def gradient_peak(samples: int) -> dict[str, Any]:
    jax.block_until_ready(ansatz.chunked_vjp(*inputs(samples)))
    return {"peak_gb": workloads.peak_gigabytes()}


def gradient_memory(samples: int) -> dict[str, Any]:
    """Peak memory of a process that takes one gradient, then of one with ten times the samples."""

    def peak(samples: int) -> float:
        arguments = "gradient_peak", "--samples", samples
        return workloads.outcome_of("gradients.py", *arguments)["peak_gb"]

    few, many = peak(samples), peak(10 * samples)
    return {"peak_gb": few, "peak_gb_at_10x": many, "ratio": round(many / few, 2)}


def large_step(samples: int) -> dict[str, Any]:
    """One SR step of the j1j2_vit workload, with the network widened past 10⁶ parameters."""
    config = workloads.workload_config("j1j2_vit", "cpu")
    config["ansatz"]["width"], config["sampler"]["samples"] = 160, samples
    with full_precision():
        plan = workloads.planned(config)
        start = TrainingDriver(plan).init()
        seconds = workloads.median_seconds(
            lambda: advance(start.stage.step_plan, start.state, 1), 1, 0
        )
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(plan.own_psi.params)),
        "solver": getattr(start.stage.optimizer, "solver", None),
        "step_and_compile_s": seconds,
        "peak_gb": workloads.peak_gigabytes(),
    }


if __name__ == "__main__":
    measures = {f.__name__: f for f in (vjp_speed, gradient_memory, gradient_peak, large_step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--samples", type=int, default=2048)
    args = parser.parse_args()
    print(json.dumps(vars(args) | measures[args.measure](args.samples)))
