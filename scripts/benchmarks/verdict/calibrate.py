"""Set the verdict, with the exact energy hidden from it, against models with known answers.

Each model is trained for several lengths, and every other pair also with too small a model. One
whose default is no plain RBM also gets that, at quick effort. Models that the output file holds are
not repeated. It ends by printing each run as JSON. The DMRG energies need
pip install ".[calibration]".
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
from vmc.engine.driver import drive
from vmc.engine.measurement import measure_energy
from vmc.exact.diagonalization import known_energy
from vmc.families.catalogue import family_of, suggestion_for
from vmc.operators.on_lattice import on_lattice
from vmc.sampling.settings import SampleCounts
from vmc.support.devices import full_precision
from vmc.support.errors import RunError
from vmc.training.choosing import choose_plan
from vmc.training.driver import TrainingDriver
from vmc.training.request import RunRequest
from vmc.training.verdict import judge

HALVES = ("fitted", "held out")
DEFAULTS = "defaults"
GROUPS = (DEFAULTS, *HALVES)
SAMPLER = SampleCounts(final_samples=2**15)


def variants_of(number: int, case: Case, group: str) -> list[dict[str, Any]]:
    """The arguments of each run that a model has in this group."""
    hamiltonian, model = case.hamiltonian, case.options.get("model", {})
    is_of_spins = on_lattice(hamiltonian)
    if group == DEFAULTS:
        has_family = is_of_spins and suggestion_for(hamiltonian).family.kind != "rbm"
        return [{"effort": "quick"}] if has_family else []
    if group != (case.half or HALVES[number % 2]):
        return []
    runs = [(model, steps) for steps in (30, 120, 600 if hamiltonian.n_sites < 30 else 400)]
    if number % 4 < 2 and is_of_spins and not model:
        runs.append(({"kind": "jastrow"}, 200))
    settings = vmc.Stage(steps=0, sampler=SAMPLER, symmetry=case.options.get("symmetry"))
    families = [(family_of(hamiltonian, model), steps) for model, steps in runs]
    return [{"model": model, "steps": steps, "settings": settings} for model, steps in families]


def runs_of(case: Case, variants: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    hamiltonian = case.hamiltonian
    known = case.known(hamiltonian) if callable(case.known) else case.known
    excited = None
    if case.excited:
        excited = vmc.Excited(above=[vmc.ground_state(hamiltonian, steps=300, progress=False)])
    settings, seed = vmc.Stage(steps=0, sampler=SAMPLER), case.options.get("seed", 0)
    request = RunRequest(hamiltonian=hamiltonian, settings=settings, seed=seed, excited=excited)
    for changes in variants:
        with full_precision():
            driver = TrainingDriver(choose_plan(dataclasses.replace(request, **changes)))
            try:
                run = drive(driver, driver.init())
            except RunError as error:  # It gives no energy to judge.
                print(f"  left out: {error}")
                continue
            plan = driver.plan  # It may have gained stages on the way.
            measurement = measure_energy(run.stage, run.state)
            judgement = judge(plan, run, measurement, exact=None)
            level = plan.exact_state(run.stage_index)
            exact = level.energy if level else known_energy(hamiltonian) or known
        yield {
            "name": case.name,
            "sites": hamiltonian.n_sites,
            "kind": plan.family.kind,
            "steps": plan.total_steps,
            "true_excess": (measurement.energy - exact) / measurement.scale,  # type: ignore[operator]
            **judgement._asdict(),
        }


def stored(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a file that gets a line of JSON for each run")
    parser.add_argument("--half", choices=GROUPS, dest="group", help="by default all three")
    arguments = parser.parse_args()
    arguments.out.touch()
    for group in [arguments.group] if arguments.group else GROUPS:
        done = {row["name"] for row in stored(arguments.out) if row["half"] == group}
        for number, case in enumerate(CASES):
            if case.name not in done and (variants := variants_of(number, case, group)):
                print(case.name, flush=True)
                rows = [row | {"half": group} for row in runs_of(case, variants)]
                with arguments.out.open("a") as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows)
                jax.clear_caches()
        print(*(json.dumps(row) for row in stored(arguments.out) if row["half"] == group), sep="\n")
