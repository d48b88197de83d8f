"""`vmc exact`: the energy of the level that a run of the same config aims at."""

import json
import sys
from pathlib import Path

from vmc.config.hamiltonian import build_hamiltonian
from vmc.config.request import build_excited, build_symmetry
from vmc.exact.diagonalization import exact_energy
from vmc.exact.lowest_sector import SectorSearch, lowest_energies
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice, with_open_sector
from vmc.operators.protocol import AnyHamiltonian
from vmc.runs.load import as_trained
from vmc.support import activity
from vmc.support.devices import full_precision
from vmc.support.errors import InputError
from vmc.support.formatting import count_text
from vmc.support.tables import Table
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.excited import Excited, LowerStates
from vmc.training.number_sectors import needs_all_sectors, next_level_survey


def print_exact(config: Table, modules: Path, as_json: bool, count: int) -> None:
    setup, symmetry = build_hamiltonian(config, modules), build_symmetry(config).named
    hamiltonian, excited, warnings = setup.hamiltonian, build_excited(config), [*setup.warnings]
    if count > 1 and excited:
        raise InputError("--levels lists the lowest levels of all. Leave [excited] out.")
    with full_precision():
        given, energy = hamiltonian, None
        if conserving := with_open_sector(hamiltonian):
            hamiltonian, energy = _in_lowest_sector(conserving, symmetry, excited)
        if energy is None:
            energy = _energy(hamiltonian, symmetry, excited)
        spectrum = {"levels": lowest_energies(given, symmetry, count)} if count > 1 else {}

    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    space = hamiltonian.space
    if as_json:
        sector = hamiltonian.sector_keys
        print(json.dumps({"energy": energy, "n_sites": hamiltonian.n_sites} | sector | spectrum))
        return
    print(f"{space}: {count_text(space.dimension)} states")
    if symmetry.asked:
        print(f"sector    {symmetry}")
    if excited:
        print(f"above     {', '.join(excited.above)}")
    print(f"energy    {energy:.12g}\nper site  {energy / hamiltonian.n_sites:.12g}")
    for number, level in enumerate(spectrum.get("levels", [])):
        print(f"level {number:<3} {level:<18.12g} gap {round(level - energy, 10) + 0:.10g}")


def _in_lowest_sector(
    hamiltonian: LatticeHamiltonian, symmetry: Symmetry, excited: Excited | None
) -> tuple[LatticeHamiltonian, float | None]:
    """H in the sector that a run would take, and the energy there if the search has found it."""
    lower = _lower_states(hamiltonian, excited) if excited else None
    if needs_all_sectors(hamiltonian, symmetry, lower):
        return hamiltonian, None
    if lower:
        survey = next_level_survey(hamiltonian, symmetry, lower, can_diagonalise=lambda _: True)
    else:
        survey = SectorSearch(hamiltonian, symmetry).exact_survey()
    level = survey.level(survey.lowest)
    return hamiltonian.in_sector(survey.lowest), level.energy if level else None


def _lower_states(hamiltonian: AnyHamiltonian, excited: Excited) -> LowerStates:
    if not (on_sites := on_lattice(hamiltonian)):
        raise InputError("Excited states are not for real coordinates. Leave [excited] out.")
    lower = LowerStates(excited, on_sites, seed=0, open_run=as_trained)
    lower.check()
    return lower


def _energy(hamiltonian: AnyHamiltonian, symmetry: Symmetry, excited: Excited | None) -> float:
    activity.doing(f"diagonalising among {count_text(hamiltonian.space.dimension)} states")
    if excited is None:
        return exact_energy(hamiltonian, symmetry)
    if (level := _lower_states(hamiltonian, excited).exact_state(symmetry)) is None:
        raise InputError("The runs in excited.above fill the whole sector. Name fewer.")
    return level.energy
