"""`vmc exact`: the energy of the level that a run of the same config aims at."""

import json
import sys
from pathlib import Path

from vmc import activity
from vmc.config import build_excited, build_hamiltonian, build_symmetry
from vmc.config_file import Table
from vmc.devices import full_precision
from vmc.errors import InputError
from vmc.exact import check_size, exact_energy
from vmc.excited import Excited, LowerStates
from vmc.hamiltonian import AnyHamiltonian, Hamiltonian
from vmc.strategy.sz_sectors import survey_sectors
from vmc.symmetry import Symmetry


def print_exact(config: Table, modules: Path, as_json: bool) -> None:
    setup, symmetry = build_hamiltonian(config, modules), build_symmetry(config).named
    hamiltonian, excited, warnings = setup.hamiltonian, build_excited(config), [*setup.warnings]
    spins = hamiltonian if isinstance(hamiltonian, Hamiltonian) else None
    has_sectors = spins is not None and spins.has_sz_sectors
    with full_precision():
        if spins and has_sectors and spins.requested_sz == "lowest":
            check_size(spins.in_sector(spins.smallest_sz))
            hamiltonian = spins.in_sector(survey_sectors(spins, "lowest", None, None).lowest)
        activity.doing(f"diagonalising among {hamiltonian.space.dimension_text} states")
        energy = _energy(hamiltonian, symmetry, excited)
        if spins and has_sectors and spins.requested_sz is None:
            lowest_here = None if excited or symmetry.asked else energy
            survey = survey_sectors(spins, "default", spins.space.total_sz, None, lowest_here)
            warnings += survey.warnings(spins.space)

    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    space = hamiltonian.space
    if as_json:
        print(json.dumps({"energy": energy, "n_sites": space.n_sites}))
        return
    print(f"{space}: {space.dimension_text} states")
    if symmetry.asked:
        print(f"sector    {symmetry}")
    if excited:
        print(f"above     {', '.join(excited.above)}")
    print(f"energy    {energy:.12g}\nper site  {energy / space.n_sites:.12g}")


def _energy(hamiltonian: AnyHamiltonian, symmetry: Symmetry, excited: Excited | None) -> float:
    if excited is None:
        return exact_energy(hamiltonian, symmetry)
    if not isinstance(hamiltonian, Hamiltonian):
        raise InputError("Excited states are for spins. Leave [excited] out.")
    lower = LowerStates(excited, hamiltonian, seed=0)
    lower.check()
    if (level := lower.exact_state(symmetry)) is None:
        raise InputError("The runs in excited.above fill the whole sector. Name fewer.")
    return level.energy
