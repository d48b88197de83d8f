"""How a run uses its cores: on one, on all, and beside a second run on the same ones."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads


def timed_runs(arguments: list[str], count: int, cores: set[int]) -> tuple[float, list[float]]:
    """The seconds until all of some equal runs have ended, and the energies of the first."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        runs = [
            subprocess.Popen(
                [sys.executable, "-m", "vmc", "run", *arguments, "--out", f"{folder}/{number}"],
                stdout=subprocess.DEVNULL,
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )
            for number in range(count)
        ]
        statuses = [run.wait() for run in runs]
        if any(statuses):
            sys.exit("A run failed, for the reason above.")
        seconds, log = time.perf_counter() - began, Path(folder, "0/log.jsonl").read_text()
    return round(seconds, 1), [json.loads(line)["energy"] for line in log.splitlines()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--set", action="append", default=[], help="as for vmc run")
    args = parser.parse_args()
    config = str(workloads.CONFIGS / f"bench_{args.workload}.toml")
    arguments, cores = [config, *(f"--set={key}" for key in args.set)], os.sched_getaffinity(0)
    one, on_one = min(timed_runs(arguments, 1, {min(cores)}) for _ in range(2))  # One compiles.
    every, on_all = min(timed_runs(arguments, 1, cores) for _ in range(2))
    shared, _ = timed_runs(arguments, 2, cores)
    seconds = {"one_core_s": one, "all_cores_s": every, "two_runs_s": shared}
    is_alike = [math.isclose(a, b, rel_tol=1e-6) for a, b in zip(on_one, on_all, strict=True)]
    print(json.dumps({"cores": len(cores), **seconds, "steps_alike": [*is_alike, 0].index(0)}))
