"""Time the step that `vmc run` takes on a workload. The last line printed is JSON."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import workloads

from vmc.config import build_job
from vmc.devices import full_precision
from vmc.progress import begin
from vmc.step import advance

# For each size, the flags to try on NetKet; the fastest counts.
NETKET_FLAGS = {
    "cpu": {
        "ising_rbm": ["--dense --chunk 4096", "--dense"],
        "j1j2_rbm": ["--dense --packed --chunk 1024"],
        "j1j2_vit": ["--packed --chunk 256", "--dense --packed --chunk 256"],
    },
    "gpu": {
        "ising_rbm": ["", "--dense", "--dense --packed"],
        "j1j2_rbm": ["", "--dense", "--dense --packed"],
        "j1j2_vit": [f"{p} --chunk 32768 --chunk-bwd 512" for p in ("", "--packed")],
    },
}


def time_psigrad(workload: str, size: str, steps: int) -> dict[str, Any]:
    with full_precision():
        job, _ = build_job(workloads.workload_config(workload, size), workloads.CONFIGS)
        start, records = begin(job), None
        state = start.state

        def step() -> Any:
            nonlocal state, records
            state, records = advance(start.leg.plan, state, 1)
            return state

        seconds = workloads.median_seconds(step, steps)
        assert records is not None
        return {
            "parameters": job.parameter_count,
            "step_s": seconds,
            "energy_per_site": round(float(records[0, 0]) / job.hamiltonian.n_sites, 4),
            "peak_gb": workloads.peak_gigabytes(),
        }


def time_netket(workload: str, size: str, steps: int) -> dict[str, Any]:
    """Each setting runs in a process of its own, and prints its line."""
    script = Path(__file__).with_name("benchmark_netket.py")
    command = [sys.executable, str(script), workload, "--size", size, "--steps", str(steps)]
    results = []
    for flags in NETKET_FLAGS[size][workload]:
        finished = subprocess.run(command + flags.split(), stdout=subprocess.PIPE, text=True)
        if finished.returncode == 0:
            print(line := finished.stdout.splitlines()[-1])
            results.append(json.loads(line))
    if not results:
        sys.exit("NetKet did not run. From the project's root, install it: pip install '.[peers]'")
    return min(results, key=lambda result: result["step_s"])


if __name__ == "__main__":
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--netket", action="store_true", help="time NetKet too, and give the ratio")
    args = parser.parse_args()
    peer = time_netket(args.workload, args.size, args.steps) if args.netket else None
    result = time_psigrad(args.workload, args.size, args.steps)
    if peer:
        result["netket_step_s"] = peer["step_s"]
        result["speedup"] = round(peer["step_s"] / result["step_s"], 1)
    device = jax.devices()[0].device_kind
    context = {
        "workload": args.workload,
        "size": args.size,
        "device": device,
        "jax": jax.__version__,
    }
    print(json.dumps(context | result))
