"""Try the engine on a GPU within 10 minutes, the most valuable checks first, and write one report.

It needs a checkout, JAX for CUDA, and no network. Whatever else is missing comes from a folder of
wheels, which --prepare fills beforehand on a machine that has a network.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import wheels

ROOT = Path(__file__).resolve().parents[2]
# A stopped run gets a moment to save, and the report must be written before the limit.
GRACE_SECONDS, SPARE_SECONDS = 5, 20
MOST_LINES = 60


class Check(NamedTuple):
    """seconds: the most that it may take from the checks after it.

    arguments: of Python. on_card, rehearsed: more of them, for either case.
    """

    seconds: int
    arguments: str
    on_card: str = ""
    rehearsed: str = ""


def _run(seconds: int, example: str, on_card: str = "", rehearsed: str = "") -> Check:
    arguments = f"-m vmc run vmc/examples/{example}.toml --out {{folder}}"
    return Check(seconds, arguments, on_card, rehearsed)


def _step(seconds: int, workload: str) -> Check:
    arguments = f"scripts/benchmarks/step.py {workload} --steps 3 --peers"
    return Check(seconds, arguments, "--size gpu", "--size small")


SHORT = "--set optimizer.steps=10 --set sampler.samples=128 --set sampler.final_samples=2048"
CHECKS = {
    "readme": _run(90, "heisenberg"),
    "j1j2_10x10": _run(200, "j1j2_10x10", rehearsed=SHORT),
    "hubbard_8x8": _run(120, "hubbard_8x8", rehearsed=SHORT),
    "agreement": Check(150, "scripts/benchmarks/agreement.py", rehearsed="--rehearse"),
    "rbm_step": _step(110, "j1j2_rbm"),
    "pairs_step": _step(80, "j1j2_pairs"),
    "transformer_step": _step(150, "j1j2_vit"),
    "profile": Check(
        60, "scripts/benchmarks/kernel_times.py j1j2_pairs", "--size gpu", "--size small"
    ),
}
# Each of these takes the whole of the time, and so runs only when it is named.
LONG_CHECKS = {
    "j1j2_10x10_high": _run(600, "j1j2_10x10", "--set effort=high", f"--set effort=high {SHORT}"),
    "j1j2_10x10_gpu": _run(600, "j1j2_10x10_gpu", rehearsed=SHORT),
}
PROBE = "import jax; print('JAX', jax.__version__, jax.devices(), jax.devices()[0].device_kind)"


class Outcome(NamedTuple):
    """output: its last lines, each with the second at which it came."""

    verdict: str
    seconds: float = 0
    command: str = ""
    output: str = ""


def outcome_of(arguments: list[str], seconds: float, env: dict[str, str]) -> Outcome:
    start, command, lines = time.monotonic(), [sys.executable, *arguments], list[str]()
    with tempfile.NamedTemporaryFile() as log, open(log.name, errors="replace") as reader:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
        )
        status = None
        while status is None and time.monotonic() < start + seconds:
            time.sleep(0.2)
            status = process.poll()
            lines += [f"{time.monotonic() - start:4.0f} s  {x.rstrip()}" for x in reader]
        _end(process)
        lines += [f"{time.monotonic() - start:4.0f} s  {x.rstrip()}" for x in reader]
    verdict = "out of time" if status is None else "failed" if status else "passed"
    if len(lines) > MOST_LINES:
        lines[MOST_LINES // 3 : -2 * MOST_LINES // 3] = ["…"]
    shown = shlex.join(["python", *arguments])
    return Outcome(verdict, time.monotonic() - start, shown, "\n".join(lines))


def _end(process: subprocess.Popen) -> None:
    """With all that it has started, which would keep the card's memory."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(GRACE_SECONDS)


def report(heading: str, outcomes: dict[str, Outcome]) -> str:
    lines = [
        "# psigrad on a GPU",
        "",
        heading,
        "",
        "| Check | Outcome | Seconds |",
        "|---|---|---|",
    ]
    lines += [f"| {name} | {x.verdict} | {x.seconds:.0f} |" for name, x in outcomes.items()]
    for name, outcome in outcomes.items():
        if outcome.command:
            text = f"{outcome.command}\n{outcome.output}"
            lines += ["", f"## {name}", "", *(f"    {line}" for line in text.splitlines())]
    return "\n".join(lines) + "\n"


def run_checks(args: argparse.Namespace, scratch: Path) -> bool:
    """Whether all have passed. The report is whole after each, in case this process is ended."""
    deadline = time.monotonic() + 60 * args.minutes - SPARE_SECONDS
    # A peer's process shares the card with the one that started it.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1", **os.environ}
    env |= {"JAX_PLATFORMS": "cpu"} if args.rehearse else {}
    env["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")  # So that compiling is timed.
    paths = [ROOT, scratch / "packages", env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))

    probe = PROBE if args.rehearse else f"import jax; jax.devices('gpu'); {PROBE}"
    outcomes = {"device": outcome_of(["-c", probe], 60, env)}
    heading = "A rehearsal on a CPU, at small sizes." if args.rehearse else "On the device below."
    if outcomes["device"].verdict != "passed":
        heading = "JAX finds no GPU. Install '.[cuda12]' or '.[cuda13]', or pass --rehearse."
    elif args.wheels:
        heading += " " + wheels.install(args.wheels, scratch / "packages", env)
    print(heading, flush=True)

    outcomes |= dict.fromkeys(args.only or CHECKS, Outcome("not run"))
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "report.md"
    path.write_text(report(heading, outcomes), "utf-8")
    for name in args.only or CHECKS:
        check, left = (CHECKS | LONG_CHECKS)[name], deadline - time.monotonic()
        if left <= 0 or outcomes["device"].verdict != "passed":
            break
        words = f"{check.arguments} {check.rehearsed if args.rehearse else check.on_card}".split()
        # A long run is kept, so that the same command goes on with it.
        folder = (
            args.out.resolve() if name in LONG_CHECKS and not args.rehearse else scratch
        ) / name
        arguments = [word.format(folder=folder) for word in words]
        outcomes[name] = outcome_of(arguments, left if args.only else min(check.seconds, left), env)
        path.write_text(report(heading, outcomes), "utf-8")
        print(f"{name}: {outcomes[name].verdict} after {outcomes[name].seconds:.0f} s", flush=True)
    print(f"saved in {path}")
    return all(outcome.verdict == "passed" for outcome in outcomes.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="a folder for report.md")
    parser.add_argument("--wheels", type=Path, help="the folder that --prepare has filled")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at small sizes")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, *LONG_CHECKS], metavar="CHECK")
    parser.add_argument("--minutes", type=float, default=10, help="the limit for all of them")
    preparing = parser.add_argument_group("beforehand")
    preparing.add_argument("--prepare", type=Path, metavar="WHEELS", help="fill this folder")
    preparing.add_argument("--python", default="3.12", help="its version on the GPU's machine")
    preparing.add_argument("--jax", help="its version there; by default the newest that we allow")
    preparing.add_argument("--small", action="store_true", help="it has Numba and Flax already")
    args = parser.parse_args()
    if args.out.is_file():
        parser.error(f"--out {args.out} is a file. Name a folder.")
    if args.minutes < 1:
        parser.error(f"--minutes {args.minutes:g} leaves no time for a check. Use 1 or more.")
    if args.prepare:
        print(wheels.prepare(ROOT, args.prepare, args.python, args.jax, args.small))
    elif args.wheels and not any(args.wheels.glob("psigrad-*.whl")):
        sys.exit(f"{args.wheels} holds no wheel of psigrad. Fill it with --prepare {args.wheels}")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not run_checks(args, Path(scratch)))
