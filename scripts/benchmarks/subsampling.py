"""Training time to one energy on the 128-site 1/r² ring, with a subset of terms and with all.

Each takes ever longer runs until one ends within the target. The last line printed is JSON.
"""

import argparse
import json
import math
import statistics
import time

import workloads

from vmc.config.file import read_config
from vmc.engine.driver import drive
from vmc.support.devices import full_precision
from vmc.training.diagnostics import conclude
from vmc.training.driver import TrainingDriver

EXACT = -(math.pi**2) / 24 * (128 + 5 / 128)
LADDER = (20, 25, 32, 40, 50, 64, 80, 100)


def seconds_to_target(subsampled: bool, seed: int, target: float) -> float:
    """Thermalisation and the all-term steps count; compiling and the final measurement do not."""
    config = read_config(workloads.CONFIGS / "subsampled_ring.toml", [f"seed={seed}"])
    config["sampler"]["final_samples"] = 2048
    if not subsampled:
        del config["optimizer"]["terms"]
    for steps in (1, *LADDER):  # The first run only compiles.
        config["optimizer"]["steps"] = steps
        plan = workloads.planned(config)
        driver = TrainingDriver(plan)
        first, start = driver.init(), time.perf_counter()
        trained = drive(driver, first)
        seconds = time.perf_counter() - start
        if steps in LADDER:
            result = conclude(plan, trained)
            excess = 1 - result.energy / EXACT
            print(f"{subsampled=} {seed=} {steps=} {seconds=:.1f} {excess=:.1e}", flush=True)
            if excess < target:
                return seconds
    return math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=2e-3, help="relative error of the energy")
    parser.add_argument("--seeds", type=int, default=3, help="the median over these counts")
    args = parser.parse_args()
    with full_precision():
        some, every = (
            statistics.median(seconds_to_target(mode, s, args.target) for s in range(args.seeds))
            for mode in (True, False)
        )
    times = {"subsampled_s": some, "all_terms_s": every, "speedup": every / some}
    print(json.dumps(vars(args) | {name: round(value, 1) for name, value in times.items()}))
