"""Time a sweep against one `vmc run` for each of its points, and the cost of saving."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from workloads import CONFIGS

from vmc.config.file import read_config
from vmc.runs.checkpoint_writer import CheckpointWriter
from vmc.runs.runner import Watching
from vmc.runs.training_folder import train_in_folder
from vmc.storage.folder import RunFolder
from vmc.sweeps.plan import read_sweep

SCAN = CONFIGS / "ising_scan.toml"


def seconds_of(commands: list[list[str]], cache: Path) -> float:
    """Each side starts with no compiled programs, and keeps those that it makes."""
    start, environment = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    for command in commands:
        full = [sys.executable, "-m", "vmc", *command]
        subprocess.run(full, env=environment, check=True, capture_output=True)
    return round(time.perf_counter() - start, 1)


def scan(folder: Path, steps: int) -> dict[str, float]:
    shared = [str(SCAN), "--set", f"optimizer.steps={steps}", "--out"]
    runs = [
        ["run", *shared, str(folder / name), "--set", f"hamiltonian.h={point['hamiltonian.h']}"]
        for name, point in read_sweep(read_config(SCAN)).grid().items()
    ]
    together = seconds_of([["sweep", *shared, str(folder / "sweep")]], folder / "sweep cache")
    apart = seconds_of(runs, folder / "run cache")
    return {"sweep_s": together, "separate_s": apart, "speedup": round(apart / together, 2)}


def saving(folder: Path, steps: int) -> dict[str, float]:
    """The time in writing checkpoints and the log, as a share of the whole run."""
    spent = [0.0]

    def timed(function: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> None:
            start = time.perf_counter()
            function(*args, **kwargs)
            spent[0] += time.perf_counter() - start

        return wrapper

    config = read_config(CONFIGS / "ising.toml", [f"optimizer.steps={steps}"])
    with (
        mock.patch.object(CheckpointWriter, "save", timed(CheckpointWriter.save)),
        mock.patch.object(RunFolder, "write_log", timed(RunFolder.write_log)),
    ):
        start = time.perf_counter()
        train_in_folder(config, CONFIGS, folder / "run", Watching(verbose=False))
        total = time.perf_counter() - start
    return {"run_s": round(total, 1), "saving_percent": round(100 * spent[0] / total, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("scan", "saving"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({"scan": scan, "saving": saving}[args.measure](Path(scratch), args.steps)))
