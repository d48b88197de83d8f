"""`vmc check`: what a config means, and what its run would do, with nothing trained."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vmc.config.file import is_evolution
from vmc.evolution.plan import EvolutionPlan
from vmc.evolution.schedule import Schedule
from vmc.lattices.lattice import JoinedTwice, Lattice
from vmc.lattices.places import bonds_by_kind
from vmc.operators.algebra import Operator, Term, collected, total
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.runs.evolution_folder import planned
from vmc.runs.load import read_run
from vmc.support.devices import full_precision
from vmc.support.extras import need_extra
from vmc.support.tables import Table
from vmc.symmetry.quantum_numbers import kept_symmetries
from vmc.training.choosing import likely_plan
from vmc.training.outline import expected_bytes, introduction
from vmc.training.plan import RunPlan

MOST_SHELLS, MOST_KINDS = 2, 12


def print_check(config: Table, modules: Path, drawing: Path | None, lists_all: bool) -> None:
    if drawing:
        need_extra("matplotlib", "report", "A drawing")
    with full_precision():
        plan: RunPlan | EvolutionPlan
        if is_evolution(config):
            plan, _ = planned(config, modules)
            steps = plan.outline()
            schedule = plan.schedule if plan.schedule.drives else None
        else:
            plan = likely_plan(read_run(config, modules, may_try=False))
            steps, schedule = list(_outline(plan)), None
        hamiltonian: Any = plan.hamiltonian  # Of an evolution, it holds the terms of all times.
        shown = _at_the_start(schedule) if schedule else hamiltonian
        lines = list(_bonds(hamiltonian.lattice)) if hamiltonian.lattice else []
        if on_lattice(hamiltonian):
            lines.append(f"terms{' at t = 0' if schedule else ''}: {len(shown.operator.terms):,}")
            lines += _terms(shown.operator, lists_all)
            lines += _drives(schedule, lists_all) if schedule else []
            lines += [*_constraints(hamiltonian), *_symmetries(hamiltonian)]
    print(*lines, *steps, sep="\n")
    for note in plan.request.notes:
        print(f"warning: {note}", file=sys.stderr)
    if drawing:
        from vmc.reports.lattice_plot import draw_lattice

        draw_lattice(shown, drawing)
        print(f"saved in {drawing}")


def _outline(plan: RunPlan) -> Iterator[str]:
    yield from introduction(plan, plan.stages[0].prepared, stage_index=0, steps_done=0)
    yield f"memory: about {expected_bytes(plan) / 1e9:.1f} GB"
    survey = plan.request.survey
    if (survey and survey.method == "nothing") or plan.family.is_searched:
        yield "the run's own trials may still change the sector, and the model"


def _at_the_start(schedule: Schedule) -> LatticeHamiltonian:
    parts = zip(schedule.couplings(0), schedule.operators, strict=True)
    return schedule.fixed.replaced(operator=collected(total(c * part for c, part in parts)))


def _drives(schedule: Schedule, lists_all: bool) -> Iterator[str]:
    for drive in schedule.drives:
        ends = " and ".join(f"{drive.at(time):g} at t = {time:g}" for time in (0, schedule.end))
        yield f"{drive.name} is {ends}. It multiplies:"
        yield from _terms(drive.operator, lists_all)


def _bonds(whole: Lattice) -> Iterator[str]:
    yield f"lattice: {whole.recipe['kind']}, {whole.n_sites} sites"
    for shell in range(1, min(len((whole.flat or whole).shell_distances), MOST_SHELLS) + 1):
        try:
            lattice, rows, remark = whole, whole.bonds(shell), ""
        except JoinedTwice:
            lattice, remark = whole.minimum_image, ", or others with double_bonds = true"
            rows = lattice.bonds(shell)
        length = lattice.bond_length(shell)
        yield f"  shell {shell}: {len(rows)} bonds of length {length:.4g}{remark}"
        bonds = bonds_by_kind(lattice, shell) if lattice.crystal and not lattice.flat else None
        for kind in np.unique(bonds.kinds)[:MOST_KINDS] if bonds else []:
            assert bonds
            rows, vector = bonds.sites[bonds.kinds == kind], bonds.vectors[kind].round(3) + 0
            yield f"    kind {kind + 1}: {len(rows)} along {vector.tolist()}, as {rows[0].tolist()}"


def _terms(operator: Operator, lists_all: bool) -> Iterator[str]:
    alike: dict[str, list[Term]] = defaultdict(list)
    for term in operator.terms:
        by_site = itertools.groupby(term.factors, key=lambda factor: factor[1])
        name = " ".join("*".join(symbol for symbol, _ in own) for _, own in by_site)
        alike[name or "a constant"].append(term)
    if lists_all:
        yield from (f"  {term}" for term in operator.terms)
    for symbols, terms in list(alike.items())[: 0 if lists_all else MOST_KINDS]:
        couplings = sorted({term.coupling for term in terms}, key=lambda c: (c.real, c.imag))
        shown = couplings if len(couplings) <= 4 else [couplings[0], couplings[-1]]
        texts = (str(Term(coupling, ())) for coupling in shown)
        values = (", " if shown is couplings else " to ").join(texts)
        yield f"  {len(terms):,} × {symbols}, with couplings {values}"
    if len(alike) > MOST_KINDS and not lists_all:
        yield f"  and {len(alike) - MOST_KINDS} more kinds, which --all lists"


def _constraints(hamiltonian: LatticeHamiltonian) -> Iterator[str]:
    if hamiltonian.constraints:
        count = sum(len(each.operators) for each in hamiltonian.constraints)
        yield f"constraints: {count:,}, such as {hamiltonian.constraints[0]}"


def _symmetries(hamiltonian: LatticeHamiltonian) -> Iterator[str]:
    found = kept_symmetries(hamiltonian)
    yield "symmetries:" if found else "symmetries: none"
    yield from (f"  {line}" for line in found)
