"""How a step's time and memory grow with its size. Each line printed is JSON."""

import argparse
import dataclasses
import json
import math
from typing import Any

import jax
import workloads
from stages import count_work

from samplers.support.hardware import H100, shaped_for
from vmc.engine.step import training_step
from vmc.support.devices import full_precision


def _with_side(side: int) -> list[str]:
    return [f"lattice.extent=[{side}, {side}]", f"sampler.sweep_size={side**2}"]


GROWTH = {
    "sites": [_with_side(10), _with_side(32)],
    "samples": [[f"sampler.samples={n}", "optimizer.solver=samples"] for n in (1000, 10000)],
}


def growth(workload: str, size: str, axis: str) -> dict[str, Any]:
    """At the smaller size and the larger, each in a process of its own; then their ratio."""
    rows = []
    for overrides in GROWTH[axis]:
        flags = [f"--set={override}" for override in overrides]
        timed = workloads.outcome_of("step.py", workload, "--size", size, "--steps", 3, *flags)
        start = workloads.begun(workloads.workload_config(workload, size, overrides))
        work = count_work(start, start.state.walkers.configs).values()
        rows.append(
            (sum(stage.operations for stage in work) / 1e9, timed["step_s"], timed["peak_gb"])
        )
    columns = zip(("gflop", "step_s", "peak_gb"), *rows, strict=True)
    return {name: [round(x, 3) for x in (a, b, b / a)] for name, a, b in columns}


def pair_growth(size: str) -> dict[str, Any]:
    """A pair state's step on 100 and on 400 sites, and the power of N that joins them."""
    seconds = []
    for side in (10, 20):
        flags = [f"--set={override}" for override in _with_side(side)]
        timed = workloads.outcome_of("step.py", "j1j2_pairs", "--size", size, "--steps", 3, *flags)
        seconds.append(timed["step_s"])
    return {"step_s": seconds, "power": round(math.log(seconds[1] / seconds[0], 4), 2)}


def large_plan(solver: str, samples: int, cards: int) -> dict[str, Any]:
    """The compiler's memory plan for each card, with a 10⁶-parameter transformer on 10×10 sites.

    Nothing runs. The step is shaped for 80 GB cards, which this machine's CPU stands in for.
    """
    overrides = ["ansatz.width=160", f"sampler.samples={samples}", f"optimizer.solver={solver}"]
    with shaped_for(dataclasses.replace(H100, count=cards)):
        step_plan, state = workloads.step_shapes(
            workloads.workload_config("j1j2_vit", "gpu", overrides)
        )
        plan = training_step.lower(step_plan, state).compile().memory_analysis()  # type: ignore[attr-defined]
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.psi.params)),
        "samples": samples,
        "cards": step_plan.mesh.size,
        "solver": getattr(step_plan.rule.natural, "space", None),
        "gb": round((plan.temp_size_in_bytes + 2 * plan.argument_size_in_bytes) / 1e9, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=[*GROWTH, "pairs", "large_plan"])
    parser.add_argument("--workload", choices=workloads.WORKLOADS[:2], default="ising_rbm")
    parser.add_argument("--size", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--cards", type=int, default=1, help="for large_plan")
    parser.add_argument("--samples", type=int, default=16384, help="for large_plan")
    args = parser.parse_args()
    if args.measure == "large_plan":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cards)
    with full_precision():
        if args.measure in GROWTH:
            context = {"measure": args.measure, "workload": args.workload, "size": args.size}
            print(json.dumps(context | growth(args.workload, args.size, args.measure)))
        elif args.measure == "pairs":
            print(json.dumps({"size": args.size} | pair_growth(args.size)))
        else:
            for solver in ("auto", "samples"):
                print(json.dumps(large_plan(solver, args.samples, args.cards)))
