"""Time the step that `vmc run` takes on a workload. The last line printed is JSON.

To time tachys too, set TACHYS_PYTHON to the Python of an environment that has it.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
from typing import Any

import jax
import workloads

from vmc.engine.blocks import SECONDS_PER_BLOCK
from vmc.engine.step import MAX_BLOCK, advance
from vmc.support.devices import full_precision

# For each size and workload, the peers and their flags; the fastest counts.
PEERS = {
    "cpu": {
        "ising_rbm": ["netket --dense --chunk 4096", "netket --dense", "quantax --chunk 4096"],
        "j1j2_rbm": ["netket --dense --packed --chunk 1024", "quantax --chunk 1024"],
        "j1j2_vit": [
            "netket --packed --chunk 256",
            "netket --packed --chunk 512 --chunk-bwd 256",
            "netket --dense --packed --chunk 256",
            "quantax --chunk 256",
        ],
        "heisenberg_cnn": [
            "netket --dense --packed --chunk 1024",
            "netket --dense --packed --chunk 256",
            "netket --dense --packed --chunk 4096",
        ],
        "j1j2_pairs": ["quantax --chunk 4096", "quantax --chunk 512"],
        "hubbard_slater": [
            "netket --dense --packed --chunk 1024",
            "quantax --chunk 4096",
            "quantax --chunk 512",
        ],
    },
    "gpu": {
        "ising_rbm": ["netket", "netket --dense", "quantax --chunk 65536"],
        "j1j2_rbm": ["netket --packed", "netket --dense --packed", "quantax --chunk 65536"],
        "j1j2_vit": [
            f"{peer} --chunk 32768 --chunk-bwd 512" for peer in ("netket --packed", "quantax")
        ],
        "heisenberg_cnn": ["netket --dense --packed --chunk 32768"],
        "j1j2_pairs": ["quantax --chunk 65536"],
        "hubbard_slater": ["netket --dense --packed --chunk 32768", "quantax --chunk 65536"],
    },
}
# Seconds. A machine's speed drifts, so a fast step is timed for about as long as a peer's.
SHORTEST_TIMING = 5
TACHYS = {"cpu": ["tachys", "tachys --batches 2"], "gpu": ["tachys --batches 8"]}
TACHYS_WORKLOADS = ("ising_rbm", "j1j2_rbm", "j1j2_vit")


def time_psigrad(workload: str, size: str, steps: int, overrides: list[str]) -> dict[str, Any]:
    with full_precision():
        start, records = workloads.begun(workloads.workload_config(workload, size, overrides)), None
        state = start.state

        def step(count: int = 1) -> Any:
            nonlocal state, records
            state, records = advance(start.stage.step_plan, state, count)
            return state

        steps = max(steps, math.ceil(SHORTEST_TIMING / workloads.median_seconds(step, 1)))
        seconds = in_blocks = workloads.median_seconds(step, steps, 0)
        if (block := min(math.ceil(SECONDS_PER_BLOCK / seconds), MAX_BLOCK)) > 1:
            in_blocks = workloads.median_seconds(lambda: step(block), math.ceil(steps / block), 0)
        assert records is not None
        hamiltonian = start.stage.hamiltonian
        energy = float(records[0, 0]) + hamiltonian.constant
        return {
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.psi.params)),
            "step_s": seconds,
            "step_in_a_run_s": round(in_blocks / block, 5),
            "energy_per_site": round(energy / hamiltonian.n_sites, 4),
            "peak_gb": workloads.peak_gigabytes(),
        }


def fastest_peer(workload: str, size: str, steps: int, tachys: str | None) -> dict[str, Any]:
    """Each setting runs in a process of its own, and prints its line. Empty if none has run.

    tachys: the Python of an environment that has it.
    """
    results, settings = [], PEERS["cpu" if size == "cpu" else "gpu"].get(workload, [])
    settings = [each for each in settings if importlib.util.find_spec(each.split()[0])]
    if size == "small":  # NetKet refuses a chunk that is larger than the batch.
        settings = [each.replace("--chunk-bwd 512", "--chunk-bwd 32") for each in settings]
    if tachys and workload in TACHYS_WORKLOADS:
        settings = settings + TACHYS["cpu" if size == "cpu" else "gpu"]
    for peer, *flags in map(str.split, settings):
        python, arguments = sys.executable, [workload, "--size", size]
        if tachys and peer == "tachys":
            python, arguments = tachys, [json.dumps(workloads.workload_config(workload, size))]
        try:
            arguments += ["--steps", str(steps), *flags]
            results.append(workloads.outcome_of(f"{peer}_step.py", *arguments, python=python))
            print(json.dumps(results[-1]), flush=True)
        except subprocess.SubprocessError:
            print(json.dumps({"did_not_run": " ".join([peer, *flags])}), flush=True)
    if not results:
        print("No peer ran. From the project's root: pip install '.[peers]'", file=sys.stderr)
    return min(results, key=lambda result: result["step_s"], default={})


if __name__ == "__main__":
    parser = workloads.argument_parser(__doc__)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--peers", action="store_true", help="time NetKet and Quantax too")
    either.add_argument("--set", action="append", default=[], help="as for vmc run")
    args = parser.parse_args()
    tachys = os.environ.get("TACHYS_PYTHON")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need a card too.
    result = time_psigrad(args.workload, args.size, args.steps, args.set)
    if args.peers:
        print(json.dumps({"engine": "psigrad"} | result), flush=True)
    if args.peers and (peer := fastest_peer(args.workload, args.size, args.steps, tachys)):
        result |= {"peer": peer["engine"], "peer_step_s": peer["step_s"]}
        result["speedup"] = round(peer["step_s"] / result["step_s"], 1)
    device = jax.devices()[0].device_kind
    context = {
        "workload": args.workload,
        "size": args.size,
        "device": device,
        "jax": jax.__version__,
    }
    print(json.dumps(context | result))
