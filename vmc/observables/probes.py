"""The probes for the observables that a user asks for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from vmc.engine.trained import Trained
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.jackknife import Probe
from vmc.observables.overlaps import Renyi
from vmc.observables.spins import (
    MOST_CORRELATED_SITES,
    Correlations,
    Dimers,
    Magnetization,
    OwnOperator,
    nearest_bonds,
)
from vmc.operators.algebra import Operator
from vmc.operators.hamiltonian import Hamiltonian
from vmc.support import activity
from vmc.support.checks import Whole, pick, validate
from vmc.support.errors import InputError

GROUPS: dict[str, Callable[[Hamiltonian], Probe]] = {
    "magnetization": Magnetization,
    "correlations": Correlations,
    "dimers": Dimers,
}
Groups = Annotated[list[str], f"a list of any of {', '.join(GROUPS)}"]
Operators = Annotated[dict[str, Operator], 'operators by name, such as {"zz": Z(0) @ Z(1)}']
Region = Annotated[list[Whole], "a list of sites, such as [0, 1, 2]"]

BUILT_IN_NAMES = re.compile(
    r"(lanczos_)?(energy|variance)|[sm][xyz]|(staggered_)?(mz_abs|mz2|binder)|sxsx|sysy|szsz"
    r"|(bond_)?ss|structure_factor(_z)?|total_spin_squared|dimer|renyi2|fidelity"
)


def probes_for(
    trained: Trained,
    groups: Sequence[str] | None,
    operators: Mapping[str, Operator],
    region: Sequence[int] | None,
    lanczos: bool,
    seed: int,
) -> list[Probe]:
    """The energy's probe, and then those that the arguments of `vmc.measure` ask for."""
    activity.doing("tabulating the observables")
    hamiltonian, energy = trained.spin_hamiltonian, Energy()
    probes: list[Probe] = [energy, *_groups(hamiltonian, groups)]
    for name, operator in validate("operators", operators, Operators).items():
        if BUILT_IN_NAMES.fullmatch(name):
            raise InputError(f"The name {name} is taken. Give your operator another.")
        probes.append(OwnOperator(name, operator, hamiltonian.space))
    if region is not None:
        probes.append(Renyi(validate("region", region, Region), hamiltonian.space))
    if validate("lanczos", lanczos, bool):
        if trained.is_excited:
            raise InputError(
                "A Lanczos step would pull an excited state down towards the ground state. "
                "Leave it out."
            )
        probes.append(Lanczos(hamiltonian, energy, seed))
    return probes


def _groups(hamiltonian: Hamiltonian, names: Sequence[str] | None) -> list[Probe]:
    if names is None:
        names = ["magnetization"]
        if hamiltonian.n_sites <= MOST_CORRELATED_SITES:
            names.append("correlations")
            if len(nearest_bonds(hamiltonian.lattice)):
                names.append("dimers")
    chosen = [pick("The group", name, GROUPS) for name in validate("groups", names, Groups)]
    return [GROUPS[name](hamiltonian) for name in dict.fromkeys(chosen)]
