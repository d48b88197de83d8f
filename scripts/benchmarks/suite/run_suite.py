"""Run the defaults on the models of models.toml, and say how far above its reference each ends.

Each line printed is JSON. A run that the folder holds already goes on, or is not made again.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

MODELS = tomllib.loads(Path(__file__).with_name("models.toml").read_text("utf-8"))
EXAMPLES = Path(__file__).resolve().parents[3] / "vmc/examples"
GROUPS = ("tuning", "held_out", "listed")
REPORTED = (
    *("n_sites", "energy", "error", "v_score", "verdict", "excess"),
    *("lanczos_energy", "lanczos_error", "gfmc_energy", "gfmc_error", "gfmc_kind"),
)


def config_of(name: str) -> str:
    if MODELS[name].get("example"):
        return (EXAMPLES / f"{name}.toml").read_text("utf-8")
    return tomli_w.dumps({key: MODELS[name][key] for key in ("lattice", "hamiltonian")})


def processor_seconds() -> float:
    """Of the child processes that have ended. Other work on the machine does not count."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(name: str, folder: Path, settings: list[str], checkout: Path | None) -> float:
    """Returns the processor's seconds, with those of any earlier attempts that were stopped."""
    config, log, times = (Path(f"{folder}.{ending}") for ending in ("toml", "log", "seconds"))
    if not (folder / "result.json").exists():
        config.write_text(config_of(name), "utf-8")
        command = [sys.executable, "-m", "vmc", "run", str(config), "--out", str(folder)]
        command += [f"--set={each}" for each in settings]
        before = processor_seconds()
        with log.open("ab") as output, times.open("a") as spent:
            run = subprocess.Popen(command, cwd=checkout, stdout=output, stderr=output)
            try:
                run.wait()
            finally:  # After Ctrl-C the run still saves itself.
                run.wait()
                print(processor_seconds() - before, file=spent)
        if run.returncode:
            sys.exit(f"The run of {name} did not finish. See {log}.")
    return sum(map(float, times.read_text().split()))


def reference_of(name: str, out: Path) -> float:
    if "energy" in MODELS[name]:
        return MODELS[name]["energy"]
    train(name, out / name, [], None)
    result = json.loads((out / name / "result.json").read_bytes())
    if result["gfmc_kind"] != "exact":
        sys.exit(f"The default run of {name} has no exact projection. Give it an energy to meet.")
    return result["gfmc_energy"]


def outcome(name: str, args: argparse.Namespace) -> dict[str, Any]:
    version = [args.checkout.resolve().name] if args.checkout else []
    folder = args.out.resolve() / ",".join([name, *args.set, *version])
    seconds = train(name, folder, args.set, args.checkout)
    result = json.loads((folder / "result.json").read_bytes())
    config = tomllib.loads((folder / "config.toml").read_text("utf-8"))
    row = {"model": name, "kind": config["ansatz"]["kind"], "seconds": round(seconds)}
    row |= {key: result.get(key) for key in REPORTED}
    if args.check:
        script = Path(__file__).with_name("plain_energy.py")
        command = [sys.executable, str(script), str(folder), f"--sweeps={args.check}"]
        row["plain"] = json.loads(subprocess.check_output(command))
    reference = reference_of(name, args.out.resolve())
    above = row["energy"] - reference
    return row | {
        "reference": reference,
        "source": MODELS[name].get("source", "its own projection"),
        "percent_above": round(100 * above / abs(reference), 4),
        "true_excess": above / result["excess_scale"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=[*GROUPS, *MODELS], metavar="GROUP_OR_MODEL")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--set", action="append", default=[], help="such as effort=quick")
    parser.add_argument("--checkout", type=Path, help="of another version, to run in its place")
    parser.add_argument("--check", type=int, metavar="SWEEPS", help="then run plain_energy.py")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    excesses = []
    for name in [x for x in MODELS if {x, MODELS[x]["group"]} & set(args.models)]:
        print(json.dumps(row := outcome(name, args)), flush=True)
        excesses.append(row["percent_above"])
    if len(excesses) > 1:
        summary = {"median": round(statistics.median(excesses), 3), "worst": max(excesses)}
        print(json.dumps({"models": len(excesses)} | summary))
