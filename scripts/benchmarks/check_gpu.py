"""Run the GPU's tests and then the benchmarks, within 10 minutes. It needs ".[test,peers]".

Each command has a share of the time, and passes on what it leaves. Their output goes to one folder.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TESTS = [
    "tests/vmc/support/test_devices.py::test_a_gpu_takes_the_step_of_a_cpu",
    "tests/vmc/support/test_devices.py::test_a_gpu_gives_plain_float64_energies_on_trained_states",
]
STEP, STAGES = (
    "scripts/benchmarks/step.py {} --steps 3",
    "scripts/benchmarks/stages.py {} --steps 3",
)
# name: (seconds, arguments of Python), the most valuable first. The seconds add up to 570.
COMMANDS = {
    "j1j2_pairs": (40, STEP.format("j1j2_pairs --size {size}")),
    "tests": (130, f"-m pytest -q -m thorough {' '.join(TESTS)}"),
    "j1j2_rbm": (70, STEP.format("j1j2_rbm --size {size} --peers")),
    "ising_rbm": (60, STEP.format("ising_rbm --size {size} --peers")),
    "j1j2_projected": (40, STEP.format("j1j2_projected --size {size}")),
    "j1j2_vit": (140, STEP.format("j1j2_vit --size {size} --peers")),
    "j1j2_rbm_stages": (35, STAGES.format("j1j2_rbm --size {size}")),
    "j1j2_vit_stages": (55, STAGES.format("j1j2_vit --size {size}")),
}


def outcome(arguments: str, log: Path, seconds: float) -> str:
    # The card is shared with child processes, and the tests are to compile as users' runs do.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": "", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        command, env = [sys.executable, *shlex.split(arguments)], settings | dict(os.environ)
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
    parser.add_argument("--tachys", metavar="PYTHON", help="one that has tachys, to time it too")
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
        if args.tachys and "--peers" in arguments:
            arguments += f" --tachys {shlex.quote(args.tachys)}"
        outcomes.append(outcome(arguments, log, max(deadline - time.monotonic(), 0)))
        print(f"{name}: {outcomes[-1]}", *log.read_text().splitlines()[-1:], sep="\n  ", flush=True)
    sys.exit(set(outcomes) != {"passed"})
