"""Spectra and transitions against known values, each by its commands. Each line printed is JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

import vmc

EXAMPLES = Path(vmc.__file__).with_name("examples")
HEISENBERG = {"model": "heisenberg"}
# The lowest triplets of the ring of 48 by Bethe's ansatz, at q = π/6, π/3, …
BETHE = [0.7929, 1.3824, 1.6133, 1.4243, 0.8666]
LARGE: dict[str, Any] = {
    "ring_48": ({"kind": "chain", "extent": 48}, [[k / 6] for k in range(1, 6)]),
    "square_10x10": (
        {"kind": "square", "extent": [10, 10]},
        [[1, 0], [0.6, 0.4], [0.4, 0.4], [0.6, 0.6], [1, 1]],
    ),
}
SQUARE = {"kind": "square", "extent": [4, 4]}
SMALL: dict[str, Any] = {
    "ring_20": ({"kind": "chain", "extent": 20}, HEISENBERG, "Sz"),
    "square_4x4": (SQUARE, HEISENBERG, "Sz"),
    "j1j2_4x4": (SQUARE, {"model": "j1j2", "J2": 0.5}, "Sz"),
    "hubbard_10": (
        {"kind": "chain", "extent": 10},
        {"model": "hubbard", "U": 4, "electrons": [5, 5]},
        "A",
    ),
}
TRANSITIONS = {"ising_critical_point": 3.04438, "dimer_transition": 0.241167}


def seconds_of(*arguments: Any) -> int:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "vmc", *map(str, arguments)], check=True, stdout=sys.stderr
    )
    return round(time.perf_counter() - started)


def trained(folder: Path, lattice: dict[str, Any], hamiltonian: dict[str, Any]) -> None:
    config = folder.with_suffix(".toml")
    config.write_text(
        tomli_w.dumps({"gfmc": False, "lattice": lattice, "hamiltonian": hamiltonian})
    )
    if not (folder / "result.json").exists():
        seconds_of("run", config, "--out", folder)


def spectrum_of(folder: Path, operator: str, *options: Any) -> tuple[dict[str, Any], int]:
    seconds = seconds_of("spectrum", folder, "--operator", operator, *options)
    name = "spectrum.json" if operator == "Sz" else f"spectrum_{operator}.json"
    return json.loads((folder / name).read_bytes()), seconds


def large(folder: Path, seed: int) -> dict[str, Any]:
    lattice, momenta = LARGE[folder.name]
    trained(folder, lattice, HEISENBERG)
    found, seconds = spectrum_of(folder, "Sz", "--seed", seed)
    vectors = np.array(found["wave_vectors"]) / np.pi
    rows = [np.linalg.norm(vectors - q, axis=1).argmin() for q in momenta]
    gaps, errors = (np.array(found["gap"][part], float)[rows] for part in ("value", "error"))
    line = {"s": seconds, "operators": found["basis_size"], "q/π": momenta}
    line |= {"gaps": gaps.round(4).tolist(), "errors": errors.round(4).tolist()}
    return line | ({"above": (gaps / BETHE - 1).round(4).tolist()} if len(momenta[0]) == 1 else {})


def small(folder: Path, seed: int) -> dict[str, Any]:
    """The sampled method against the exact one: the largest relative misses at any momentum."""
    lattice, hamiltonian, operator = SMALL[folder.name]
    trained(folder, lattice, hamiltonian)
    exact, exact_seconds = spectrum_of(folder, operator)
    sampled, seconds = spectrum_of(folder, operator, "--no-exact", "--seed", seed)

    def misses() -> Iterator[tuple[float, float]]:
        for point, (theirs, ours) in enumerate(zip(exact["poles"], sampled["poles"], strict=True)):
            if (weight := sum(theirs["weight"])) > 1e-6:
                true, found = (x["omega"][np.argmax(x["weight"])] for x in (theirs, ours))
                is_compared = max(theirs["weight"]) > weight / 2
                if operator == "A":
                    true, found = (x["gap"]["value"][point] for x in (exact, sampled))
                pole = found / true - 1 if is_compared or operator == "A" else 0
                yield sum(ours["weight"]) / weight - 1, pole

    weight, pole = np.abs(list(misses())).max(axis=0).round(4).tolist()
    return {"exact s": exact_seconds, "sampled s": seconds, "weight": weight, "pole": pole}


def transition(folder: Path, seed: int) -> dict[str, Any]:
    config = EXAMPLES / f"{folder.name}.toml"
    # A sweep that resumed in an old folder would look faster than it is.
    fresh = tempfile.mkdtemp(prefix=f"{folder.name}_", dir=folder.parent)
    seconds = seconds_of("sweep", config, "--out", fresh, "--set", f"seed={seed}")
    (found,) = vmc.phase_diagram(fresh).transitions
    known = TRANSITIONS[folder.name]
    return {"s": seconds, "coupling": found.coupling, "error": found.error, "known": known}


def main() -> None:
    cases = dict.fromkeys(LARGE, large) | dict.fromkeys(SMALL, small)
    cases |= dict.fromkeys(TRANSITIONS, transition)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=cases, help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keeps the runs, and reuses any ground states")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (out := options.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.case or cases:
            line = {"case": name} | cases[name](out / name, options.seed)
            print(json.dumps(line, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
