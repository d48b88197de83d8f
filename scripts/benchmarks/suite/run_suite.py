"""Run the defaults on the models of models.toml, and say how far above its reference each ends.

Each line printed is JSON. A run that the folder holds already is not made again.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

MODELS = tomllib.loads(Path(__file__).with_name("models.toml").read_text("utf-8"))
HALVES = ("tuning", "held_out")


def outcome(name: str, args: argparse.Namespace) -> dict[str, Any]:
    model, folder = MODELS[name], args.out.resolve() / name
    config, began = folder.with_suffix(".toml"), time.monotonic()
    config.write_text(
        tomli_w.dumps({key: model[key] for key in ("lattice", "hamiltonian")}), "utf-8"
    )
    command = [sys.executable, "-m", "vmc", "run", config, "--out", folder]
    command += [word for each in args.set for word in ("--set", each)]
    with folder.with_suffix(".log").open("ab") as log:
        if subprocess.call(command, cwd=args.checkout, stdout=log, stderr=log):
            return {"model": name, "failed": log.name}
    result = json.loads((folder / "result.json").read_text("utf-8"))
    projected = result.get("gfmc_energy") if result.get("gfmc_kind") == "exact" else None
    reference = model.get("energy", projected)
    return {
        "model": name,
        "energy": result["energy"],
        "error": result["error"],
        "reference": reference,
        "percent_above": reference
        and round(100 * (result["energy"] - reference) / abs(reference), 3),
        "verdict": result["verdict"],
        "seconds": round(time.monotonic() - began),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=[*HALVES, *MODELS], metavar="HALF_OR_MODEL")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--set", action="append", default=[], help="such as effort=quick")
    parser.add_argument("--checkout", type=Path, help="of another version, to run in its place")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    excesses = []
    for name in [x for x in MODELS if {x, MODELS[x]["half"]} & set(args.models)]:
        print(json.dumps(row := outcome(name, args)), flush=True)
        excesses += [row["percent_above"]] if row.get("percent_above") is not None else []
    if excesses:
        summary = {"median": round(statistics.median(excesses), 3), "worst": max(excesses)}
        print(json.dumps({"models": len(excesses)} | summary))
