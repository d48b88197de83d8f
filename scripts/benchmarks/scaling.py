"""How a step's time and memory grow with its size. Each line printed is JSON."""

import argparse
import json
import math
from typing import Any
from unittest import mock

import jax
import workloads
from stages import count_work

from vmc.engine.step import Stream, cycle
from vmc.support.devices import full_precision


def _with_side(side: int) -> list[str]:
    return [f"lattice.extent=[{side}, {side}]", f"sampler.sweep_size={side**2}"]


GROWTH = {
    "sites": [_with_side(10), _with_side(32)],
    "samples": [[f"sampler.samples={n}", "optimizer.solver=samples"] for n in (1000, 10000)],
}
# JAX takes three quarters of a card.
CARD_BYTES = 0.75 * 80e9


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


def large_plan(solver: str) -> dict[str, Any]:
    """The compiler's memory plan for 16,384 samples of a 10⁶-parameter transformer on 10×10 sites.

    Nothing runs. On a CPU, chunks and blocks are sized as they would be for an 80 GB card.
    """
    overrides = ["ansatz.width=160", "sampler.samples=16384", f"optimizer.solver={solver}"]
    card = mock.Mock(total=CARD_BYTES)
    with (
        mock.patch("psutil.virtual_memory", return_value=card),
        mock.patch("jax.default_backend", return_value="gpu"),
    ):
        start = workloads.begun(workloads.workload_config("j1j2_vit", "gpu", overrides))
        lowered = cycle.lower(start.stage.step_plan, start.state, Stream.TRAINING, 0, 1, 0)  # type: ignore[attr-defined]
    plan = lowered.compile().memory_analysis()
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(start.state.psi.params)),
        "solver": getattr(start.stage.optimizer, "solver", None),
        "compiled_for": jax.default_backend(),
        "gb": round((plan.temp_size_in_bytes + 2 * plan.argument_size_in_bytes) / 1e9, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=[*GROWTH, "pairs", "large_plan"])
    parser.add_argument("--workload", choices=workloads.WORKLOADS[:2], default="ising_rbm")
    parser.add_argument("--size", choices=("cpu", "gpu"), default="cpu")
    args = parser.parse_args()
    with full_precision():
        if args.measure in GROWTH:
            print(json.dumps(vars(args) | growth(args.workload, args.size, args.measure)))
        elif args.measure == "pairs":
            print(json.dumps({"size": args.size} | pair_growth(args.size)))
        else:
            for solver in ("auto", "samples"):
                print(json.dumps(large_plan(solver)))
