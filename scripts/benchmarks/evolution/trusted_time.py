"""The trusted time against known curves. Each line printed is JSON, and the last is the summary.

The runs do not see those curves. "fitted" holds the cases that the rule's constants were chosen on,
and "held_out" others.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vmc.evolution.driver import EvolutionDriver
from vmc.evolution.exact_curve import ExactCurve
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.trust import TRUSTED_ERROR
from vmc.observables.energies import Energy
from vmc.observables.jackknife import Probe
from vmc.observables.measuring import estimated, sums_of
from vmc.observables.spins import Magnetization
from vmc.runs.evolution_folder import planned
from vmc.runs.runner import Watching, run_in_memory
from vmc.support.compile_cache import keep_compiled_programs
from vmc.support.devices import full_precision

# A row's own noise reaches half of this on a dozen sites.
GOOD_ERROR = 0.01
Config = dict[str, Any]


def case(lattice: tuple, model: Config, start: Any, time: float, **tables: Any) -> Config:
    """lattice: its kind, its extent, and perhaps whether it is periodic."""
    return {
        "lattice": dict(zip(("kind", "extent", "periodic"), lattice, strict=False)),
        "hamiltonian": model,
        "evolution": {"start": start, "time": time, "exact": False},
        **tables,
    }


def ising(h: Any) -> Config:
    return {"model": "ising", "h": h}


def sized(parameters: int, samples: int = 4096) -> Config:
    return {"ansatz": {"parameters": parameters}, "sampler": {"samples": samples}}


def named(kind: str, samples: int = 2048, **keys: Any) -> Config:
    return {"ansatz": {"kind": kind, **keys}, "sampler": {"samples": samples}}


def fitted() -> Iterator[Config]:
    ring, torus = ("chain", [14]), ("square", [4, 4])
    for settings in sized(20), sized(100), sized(400, 256), named("symmetric_rbm", alpha=2):
        yield from (case(ring, ising(h), "+x", 2.5, **settings) for h in (0.4, 1, 2))
    for settings in sized(20), sized(180), sized(720, 256), named("jastrow", cell=1):
        yield from (
            case(torus, ising(h), "+x", t, **settings)
            for h, t in [(0.3, 2.5), (1.5, 1.5), (3, 1), (6, 1)]
        )
    for settings in sized(30), sized(180):
        yield from (case(ring, ising(h), "+z", 2, **settings) for h in (0.7, 2))
        yield from (
            case(ring, {"model": "xxz", "delta": x}, "neel", 4, **settings) for x in (0.5, 2)
        )
    yield from (case(("chain", [40]), ising(h), "+x", 2, effort="quick") for h in (0.5, 1, 2, 4))


def held_out() -> Iterator[Config]:
    ring, strip, triangles = ("chain", [16]), ("square", [3, 4]), ("triangular", [3, 4])
    long_range = {"model": "long_range_ising", "h": 1.2, "alpha": 2}
    tilted = {"model": "ising", "h": 1, "field": [0, 0, 1]}
    yield from (
        case(strip, ising(h), start, 1.2) for h, start in [(2, "+x"), (4, "+x"), (2.5, "+z")]
    )
    yield case(ring, ising(1.5), "+x", 2)
    yield case(("chain", [10], False), ising(0.8), "+x", 2)
    yield case(("chain", [12]), long_range, "+x", 1.5)
    yield case(("chain", [12]), ising("3 * (1 - t / 2)"), "+x", 2)
    yield case(("chain", [12]), {"model": "heisenberg"}, "neel", 3)
    yield case(("chain", [8]), {"model": "xxz", "delta": 2, "spin": 1}, "+x", 1)
    yield case(("chain", [32]), ising(3), "+x", 1.5)
    for settings in sized(25), named("rbm", 512, alpha=0.5), named("rbm", 128, alpha=2):
        yield from (case(strip, ising(h), "+x", 1.5, **settings) for h in (0.8, 2.5))
    yield from (case(ring, ising(h), "+x", 3, **sized(720, 128)) for h in (0.7, 1.4))
    yield from (case(triangles, ising(h), "+x", 1.5, **sized(60)) for h in (1, 5))
    yield case(ring, tilted, "+y", 2, **sized(30))
    yield case(ring, tilted, "+x", 2, **named("jastrow", bias=False))
    yield case(("chain", [32]), ising(0.8), "+x", 2.5, **sized(40))
    yield case(strip, {"model": "heisenberg"}, ["+z", "-z"], 2, **sized(150))


def free_fermions(sites: int, h: float, times: np.ndarray) -> np.ndarray:
    """⟨Sˣ⟩ of an Ising ring that starts along +x."""
    k = np.pi * np.arange(1, sites, 2)[:, None] / sites
    energies = np.sqrt(1 + h**2 - 2 * h * np.cos(k))
    return 0.5 - ((np.sin(k) / energies * np.sin(2 * energies * times)) ** 2).mean(axis=0)


def errors(plan: EvolutionPlan, config: Config, curve: dict[str, np.ndarray]) -> np.ndarray:
    """At each time, the largest error of mx, my, mz, and of the mean along the start's spins."""
    sites = plan.hamiltonian.n_sites
    if sites > 20:
        return abs(curve["mx"] - free_fermions(sites, config["hamiltonian"]["h"], curve["time"]))
    exact, found = ExactCurve(plan), []
    probes: list[Probe] = [Energy(), Magnetization(plan.hamiltonian)]
    directions: Any = plan.request.start and plan.request.start.source
    for row in range(len(curve["time"])):
        known = estimated(probes, sums_of(probes, exact.at(row).draw))
        apart = np.transpose([curve[f"s{axis}"][row] - known[f"s{axis}"][0] for axis in "xyz"])
        found.append(max(*abs(apart.mean(axis=0)), abs((apart * directions).sum()) / sites))
    return np.array(found) * sites / (2 * plan.hamiltonian.space.highest_sz)


def outcome(config: Config) -> Config:
    with full_precision():
        plan, _ = planned(config, Path())
        result = run_in_memory(EvolutionDriver(plan), Watching(verbose=False))
        curve = result.columns
        wrong = errors(plan, config, curve)
    too_large = curve["time"][wrong > TRUSTED_ERROR]
    return {
        "config": config,
        "trusted_until": result.trusted_until,
        "trusted_to_the_end": bool(curve["trusted"].all() and not result.stalled),
        "wrong_from": float(too_large[0]) if len(too_large) else None,
        "worst_trusted": float(wrong[curve["trusted"]].max(initial=0).round(4)),
        "worst": float(wrong.max().round(4)),
        "rows": {
            "time": curve["time"].tolist(),
            "error": wrong.tolist(),
            "doubt": curve["doubt"].tolist(),
        },
        "steps": result.history,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=("fitted", "held_out"))
    parser.add_argument("--part", type=int, nargs=2, default=(0, None), metavar=("FROM", "TO"))
    parser.add_argument("--whole", action="store_true", help="print every row and step too")
    args = parser.parse_args()
    keep_compiled_programs()
    runs = []
    for config in itertools.islice(fitted() if args.cases == "fitted" else held_out(), *args.part):
        runs.append(outcome(config))
        shown = {
            key: x for key, x in runs[-1].items() if args.whole or key not in ("rows", "steps")
        }
        print(json.dumps(shown), flush=True)
    good = [run for run in runs if run["worst"] <= GOOD_ERROR]
    summary = {
        "runs": len(runs),
        "went_wrong": sum(run["wrong_from"] is not None for run in runs),
        "wrong_while_trusted": sum(run["worst_trusted"] > TRUSTED_ERROR for run in runs),
        "worst_trusted": max(run["worst_trusted"] for run in runs),
        "good": len(good),
        "good_and_trusted_to_the_end": sum(run["trusted_to_the_end"] for run in good),
    }
    print(json.dumps(summary))
