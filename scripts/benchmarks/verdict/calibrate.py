"""Set the verdict, with the exact energy hidden from it, against models with known answers.

Each model is trained for several lengths, and every other pair also with too small a model. Runs
that the output file holds are not repeated. The DMRG energies need pip install ".[calibration]".
"""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from cases import CASES, Case

import vmc
from vmc.engine.measurement import measure_energy
from vmc.exact.diagonalization import known_energy
from vmc.sampling.settings import SampleCounts
from vmc.strategy.steering import begin, choose_plan, train
from vmc.strategy.verdict import judge
from vmc.support.devices import full_precision
from vmc.training.request import RunRequest

HALVES = ("fitted", "held out")
SAMPLER = SampleCounts(final_samples=2**15)


def half_of(number: int, case: Case) -> str:
    return case.half or HALVES[number % 2]


def runs_of(number: int, case: Case) -> Iterator[dict[str, Any]]:
    hamiltonian, options = case.hamiltonian, case.options
    known = case.known(hamiltonian) if callable(case.known) else case.known
    excited = None
    if case.excited:
        excited = vmc.Excited(above=[vmc.ground_state(hamiltonian, steps=300, progress=False)])
    model = options.get("model", {})
    variants = [(model, steps) for steps in (30, 120, 600 if hamiltonian.n_sites < 30 else 400)]
    if number % 4 < 2 and isinstance(hamiltonian, vmc.Hamiltonian) and not model:
        variants.append(({"kind": "jastrow"}, 200))
    settings = vmc.Stage(steps=0, sampler=SAMPLER, symmetry=options.get("symmetry"))
    seed = options.get("seed", 0)
    request = RunRequest(hamiltonian=hamiltonian, settings=settings, seed=seed, excited=excited)
    for model, steps in variants:
        with full_precision():
            plan = choose_plan(dataclasses.replace(request, model=model, steps=steps))
            run = train(plan, begin(plan))
            measurement = measure_energy(run.stage, run.state)
            judgement = judge(plan, run, measurement, exact=None)
            level = plan.exact_state(run.stage_index)
            exact = level.energy if level else known_energy(hamiltonian) or known
        yield {
            "name": case.name,
            "half": half_of(number, case),
            "sites": hamiltonian.n_sites,
            "kind": plan.model_table["kind"],
            "steps": steps,
            "true": (measurement.energy - exact) / measurement.scale,  # type: ignore[operator]
            **judgement._asdict(),
        }


def report(half: str, rows: list[dict[str, Any]]) -> None:
    sites = {row["name"]: row["sites"] for row in rows}
    large = sum(count > 30 for count in sites.values())
    print(f"\n{half}: {len(rows)} runs of {len(sites)} models, {large} of them over 30 sites")
    checks = [
        ("over 3e-3 high", lambda x: x > 3e-3, "called converged", ["converged"]),
        ("over 3e-2 high", lambda x: x > 3e-2, "not unconverged", ["converged", "approximate"]),
        ("within 3e-4", lambda x: x < 3e-4, "doubted", ["approximate", "unconverged"]),
    ]
    for group, belongs, fault, verdicts in checks:
        members = [row for row in rows if belongs(row["true"])]
        wrong = [row for row in members if row["verdict"] in verdicts]
        print(f"  {len(members)} runs {group}: {len(wrong)} {fault}")
        for row in wrong:
            run = f"{row['name']}, {row['kind']}, {row['steps']} steps"
            print(f"    {run}: true {row['true']:.1e}, estimated {row['excess']:.1e}")
    ratios = sorted(row["excess"] / row["true"] for row in rows if 1e-3 < row["true"] < 0.1)
    if ratios:
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.1f}, median {ratios[len(ratios) // 2]:.2f}"
        print(f"  estimate over truth, in {len(ratios)} runs from 1e-3 to 0.1 high: {spread}")


def stored(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a file that gets a line of JSON for each run")
    parser.add_argument("--half", choices=HALVES, help="by default both")
    arguments = parser.parse_args()
    arguments.out.touch()
    for number, case in enumerate(CASES):
        is_done = any(row["name"] == case.name for row in stored(arguments.out))
        if arguments.half in (None, half_of(number, case)) and not is_done:
            print(case.name, flush=True)
            lines = "".join(json.dumps(row) + "\n" for row in runs_of(number, case))
            with arguments.out.open("a") as file:
                file.write(lines)
            jax.clear_caches()
    for half in HALVES:
        report(half, [row for row in stored(arguments.out) if row["half"] == half])
