"""Seconds from a command to its first step, and to a fixed energy. Each line printed is JSON.

Each run is a new process, first with an empty cache of compiled programs and then with a full one.
"""

import argparse
import collections
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

BENCHMARKS = Path(__file__).resolve().parent


class Case(NamedTuple):
    """netket: the flags of netket_ground_state.py that got there soonest, of those tried."""

    config: str
    exact: float
    tolerance: float
    netket: str = ""
    window: int = 30
    keys: tuple[str, ...] = ()

    def is_met(self, errors: list[float]) -> bool:
        """By the last steps' mean, with two standard errors to spare against luck."""
        last = errors[-self.window :]
        spare = 2 * statistics.pstdev(last) / math.sqrt(self.window)
        return len(last) == self.window and abs(statistics.mean(last)) + spare < self.tolerance


CASES = {
    "first_step": Case("heisenberg.toml", -11.2284832, math.inf, window=1),
    "heisenberg_6x6": Case(
        "heisenberg_6x6.toml",
        -24.4393974,
        1e-3,
        "--side 6 --model invariant --width 16 --sweep 12 --steps 300 --rate 0.03 --momentum 0.8 "
        "--shift 0.003 --longest-step 0.1",
    ),
    "j1j2_4x4": Case(
        "j1j2.toml",
        -8.4579234,
        2e-3,
        "--side 4 --J2 0.5 --model projected --width 2 --samples 256 --sweep 8 --steps 500 "
        "--rate 0.05 --momentum 0.8",
    ),
}
CASES["heisenberg_6x6_defaults"] = CASES["heisenberg_6x6"]._replace(
    config="heisenberg.toml", keys=("--set=lattice.extent=[6, 6]",)
)


def on_6x6(**tables: dict[str, Any]) -> tuple[str, ...]:
    """Keys for a network on 6×6 sites, with the short sweep that also suits NetKet best."""
    sampler = {"sweep_size": 12, "power": 2, "thermalization": 3} | tables.get("sampler", {})
    tables |= {"lattice": {"extent": [6, 6]}, "sampler": sampler}
    return tuple(
        f"--set={name}.{key}={value}" for name in tables for key, value in tables[name].items()
    )


CASES["heisenberg_cnn"] = Case(
    "heisenberg.toml",
    -24.4393974,
    1.5e-3,
    "--side 6 --model cnn --sweep 12 --steps 400 --rate 0.03 --momentum 0.9",
    keys=on_6x6(ansatz={"kind": "user_cnn:UserCNN", "side": 6}, optimizer={"steps": 400}),
)
CASES["j1j2_vit"] = Case(
    "j1j2.toml",
    -18.137148,
    2.5e-2,
    "--side 6 --J2 0.5 --model vit --samples 256 --sweep 12 --steps 200 --rate 0.04 --momentum 0.8 "
    "--shift 3e-4 --longest-step 2 --chunk 256 --on-the-fly",
    keys=on_6x6(
        ansatz={"kind": "user_vit:UserViT", "side": 6},
        sampler={"samples": 256},
        optimizer={
            "steps": 200,
            "learning_rate": 0.04,
            "momentum": 0.8,
            "diag_shift": 3e-4,
            "max_step_norm": 2,
        },
    ),
)
CASES["heisenberg_group_cnn"] = Case(
    "heisenberg.toml",
    -24.4393974,
    1e-3,
    "--side 6 --model gcnn --width 4 --samples 256 --sweep 12 --steps 200 --rate 0.03 "
    "--momentum 0.9 --longest-step 0.6 --chunk 256",
    keys=on_6x6(
        ansatz={"kind": "group_cnn", "width": 4},
        sampler={"samples": 256},
        optimizer={"steps": 200, "max_step_norm": 0.6, "adapts": ["learning_rate"]},
    ),
)


def watch(command: list[str], cache: str, case: Case, limit: float = 600) -> dict[str, Any]:
    """Follow the log of a command that takes --out, and end it once it is within the tolerance."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    }
    times, errors, started = list[float](), list[float](), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        arguments, log = [sys.executable, *command, "--out", out], Path(out, "log.jsonl")
        process = subprocess.Popen(arguments, env=os.environ | settings, stdout=subprocess.DEVNULL)
        try:
            while process.poll() is None and (now := time.perf_counter() - started) < limit:
                whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
                for line in whole_lines[len(times) :]:
                    times.append(round(now, 2))
                    errors.append(1 - (json.loads(line)["energy"] or 0.0) / case.exact)
                    if case.is_met(errors):
                        return {"reached": True, "s": times[-1], "step": len(times)}
                time.sleep(0.02)
        finally:
            process.kill()
            process.wait()
    if not times:
        sys.exit(f"{' '.join(command)} took no step.")
    error = float(f"{statistics.median(errors[-case.window :]):.2g}")
    return {"reached": False, "s": times[-1], "step": len(times), "error": error}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", action="store_true", help="time NetKet too")
    parser.add_argument("--empty-only", action="store_true", help="leave out the full cache")
    args = parser.parse_args()
    case, seconds = CASES[args.case], collections.defaultdict(list)
    for seed in range(args.seeds):
        config = BENCHMARKS.parents[1] / "vmc/examples" / case.config
        commands = {"psigrad": ["-m", "vmc", "run", str(config), f"--set=seed={seed}", *case.keys]}
        if args.peers and case.netket:
            script = BENCHMARKS / "netket_ground_state.py"
            commands["netket"] = [str(script), *case.netket.split(), f"--seed={seed}"]
        for engine, command in commands.items():
            with tempfile.TemporaryDirectory() as cache:
                for state in ["empty"] if args.empty_only else ["empty", "full"]:
                    row = watch(command, cache, case)
                    seconds[f"{engine}_s_cache_{state}"].append(
                        row["s"] if row["reached"] else math.inf
                    )
                    context = {"engine": engine, "seed": seed, "cache": state}
                    print(json.dumps(context | row), flush=True)
    print(json.dumps({name: statistics.median(each) for name, each in seconds.items()}))
