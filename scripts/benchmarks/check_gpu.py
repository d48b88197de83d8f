"""Run the GPU's tests and then the benchmarks, within 10 minutes. It needs ".[test,peers]".

Each command has a share of the time, and passes on what it leaves. Their output goes to one folder.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TESTS = [
    "tests/vmc/support/test_devices.py::test_a_gpu_takes_the_step_of_a_cpu",
    "tests/ansatz/networks/test_fast_updates.py::test_fast_paths_match_plain_float64_on_trained_parameters",
    "tests/ansatz/geometry/test_gram.py::test_float32_gives_the_float64_step_on_trained_parameters",
]
# name: (seconds, arguments of Python). The seconds add up to 570.
COMMANDS = {
    "tests": (150, f"-m pytest -q {' '.join(TESTS)}"),
    "ising_rbm": (70, "scripts/benchmarks/step.py ising_rbm --peers --steps 3 --size {size}"),
    "j1j2_rbm": (80, "scripts/benchmarks/step.py j1j2_rbm --peers --steps 3 --size {size}"),
    "j1j2_vit": (130, "scripts/benchmarks/step.py j1j2_vit --peers --steps 3 --size {size}"),
    "j1j2_rbm_stages": (30, "scripts/benchmarks/stages.py j1j2_rbm --steps 3 --size {size}"),
    "j1j2_vit_stages": (50, "scripts/benchmarks/stages.py j1j2_vit --steps 3 --size {size}"),
    "large_plan": (60, "scripts/benchmarks/scaling.py large_plan"),
}


def outcome(arguments: str, log: Path, seconds: float) -> str:
    # The card is shared with child processes, and the tests are to compile as users' runs do.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": "", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        command, env = [sys.executable, *arguments.split()], settings | dict(os.environ)
        process = psutil.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                each.kill()
            return "out of time"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at its sizes")
    args = parser.parse_args()
    # In another process, so that this one holds none of the card's memory.
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not args.rehearse and subprocess.run(probe, capture_output=True).returncode:
        sys.exit("JAX finds no GPU. Install '.[cuda12]' or '.[cuda13]', or pass --rehearse.")
    args.out.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic(), []
    for name, (seconds, arguments) in COMMANDS.items():
        deadline, log = deadline + seconds, args.out / f"{name}.log"
        arguments = arguments.format(size="cpu" if args.rehearse else "gpu")
        outcomes.append(outcome(arguments, log, max(deadline - time.monotonic(), 0)))
        print(f"{name}: {outcomes[-1]}", *log.read_text().splitlines()[-1:], sep="\n  ", flush=True)
    sys.exit(set(outcomes) != {"passed"})
