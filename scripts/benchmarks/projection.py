"""Green's function Monte Carlo: the cost of a hop, and the time to an exact energy.

Each line printed is JSON.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tomli_w
import workloads

import vmc
from samplers.support.hardware import hardware
from vmc.projection.by_kernel import for_kernel
from vmc.projection.guides import MOST_HOPS
from vmc.projection.jastrow import JastrowGuide
from vmc.projection.step import WalkPlan, block_of_hops
from vmc.support.devices import full_precision, replicated, sample_mesh


class Case(NamedTuple):
    """A total energy from another method, its error, and the relative precision to ask for."""

    lattice: dict[str, Any]
    hamiltonian: dict[str, Any]
    reference: float
    error: float
    precision: float


def square(side: int, periodic: bool = True) -> dict[str, Any]:
    return {"kind": "square", "extent": [side, side], "periodic": periodic}


HEISENBERG, RING = {"model": "heisenberg"}, {"kind": "chain", "extent": [64]}
BOSONS = {"model": "bose_hubbard", "U": 16.8, "particles": 64, "max_occupation": 4}
RYDBERG = {"model": "rydberg", "delta": 2.3, "radius": 1.5}
CASES = {
    "heisenberg_10x10": Case(square(10), HEISENBERG, -0.67155266 * 100, 0, 2.9e-5),
    "heisenberg_16x16": Case(square(16), HEISENBERG, -0.6699766 * 256, 0, 4.4e-5),
    "ising_64": Case(RING, {"model": "ising", "h": 1}, -2 / math.sin(math.pi / 128), 0, 1e-5),
    "spin_1": Case(square(6), HEISENBERG | {"spin": 1}, -84.499, 0.007, 3e-4),
    "bosons": Case(square(8), BOSONS, -35.05, 0.04, 1e-3),
    "rydberg": Case(square(9, periodic=False), RYDBERG, -54.934, 0.002, 3e-4),
}


def to_an_energy(name: str, seed: int, out: Path) -> dict[str, Any]:
    """One `vmc run`, training included."""
    case, config = CASES[name], out / f"{name}.toml"
    tables = {"lattice": case.lattice, "hamiltonian": case.hamiltonian}
    config.write_text(tomli_w.dumps({"gfmc": case.precision, "seed": seed} | tables))
    started = time.perf_counter()
    command = [sys.executable, "-m", "vmc", "run", str(config), "--out", str(out / name)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - started
    result = json.loads((out / name / "result.json").read_bytes())
    energy, error = result["gfmc_energy"], result["gfmc_error"]
    off = (energy - case.reference) / math.hypot(error, case.error)
    return {
        "case": name,
        "s": round(seconds),
        "trained": result["energy"],
        "projected": energy,
        "error": error,
        "reference": case.reference,
        "errors_off": round(off, 1),
    }


def seconds_per_product() -> float:
    """Of two float32 arrays that stay in a core's cache, for each entry."""
    a, b = np.ones((2, 2**15), np.float32)
    return min(timeit.repeat(lambda: np.multiply(a, b, out=a), number=100)) / (100 * len(a))


def cost_of_a_hop(side: int, walkers: int = 2048) -> dict[str, Any]:
    """On the Heisenberg model, under a Jastrow guide, with resampling included.

    Its floor is the products that it needs: two for each bond's rate, and two for each ratio of one
    spin, of which there are two on a site.
    """
    hamiltonian, rng = vmc.models.heisenberg(vmc.lattices.square(side)), np.random.default_rng(0)
    elements, sites, mesh = hamiltonian.traceless_elements, side**2, sample_mesh()
    weights = rng.normal(0, 0.2 / side, (2 * sites,) * 2).astype(np.float32)
    weights = (weights + weights.T) * (1 - np.kron(np.eye(sites), np.ones((2, 2)))).astype("f")
    guide = JastrowGuide(weights, np.zeros(2 * sites, np.float32), 2)
    configs = rng.permuted(np.tile(np.array([1, -1], np.int32), (walkers, sites // 2)), axis=1)
    cores = max(hardware().cores, 1) if hardware().is_cpu else 1

    def microseconds(guide: Any) -> float:
        plan = replicated(WalkPlan(elements, guide, 1.0, True, MOST_HOPS, mesh), mesh)
        block = plan, configs, jax.random.key(0), 0, -0.6 * sites
        seconds = workloads.median_seconds(lambda: jax.block_until_ready(block_of_hops(*block)), 9)
        return round(1e6 * seconds * cores / (walkers * MOST_HOPS), 3)

    row = {"sites": sites, "plain_us": microseconds(guide)}
    if kernel := for_kernel(guide, elements, hamiltonian.space):
        floor = 1e6 * seconds_per_product() * (2 * len(elements.moves) + 4 * sites)
        row |= {"kernel_us": microseconds(kernel), "floor_us": round(floor, 3)}
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["hop", *CASES], nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="an empty folder, to keep the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, full_precision():
        for name in args.measure:
            if name == "hop":
                rows = [cost_of_a_hop(side) for side in (6, 10, 16, 24, 32)]
            else:
                rows = [to_an_energy(name, args.seed, args.out or Path(scratch))]
            print(*map(json.dumps, rows), sep="\n", flush=True)
