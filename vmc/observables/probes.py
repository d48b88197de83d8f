"""The probes for the observables that a user asks for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from vmc.engine.trained import Trained
from vmc.observables.energies import Energy, Lanczos
from vmc.observables.functions import OwnFunction
from vmc.observables.jackknife import Probe
from vmc.observables.overlaps import Renyi
from vmc.observables.spins import (
    MOST_CORRELATED_SITES,
    Chirality,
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
    "chirality": Chirality,
}
Groups = Annotated[list[str], f"a list of any of {', '.join(GROUPS)}"]
Region = Annotated[list[Whole], "a list of sites, such as [0, 1, 2]"]

BUILT_IN_NAMES = re.compile(
    r"(lanczos_)?(energy|variance)|[sm][xyz]|(staggered_)?(mz_abs|mz2|binder)|sxsx|sysy|szsz"
    r"|(bond_)?ss|structure_factor(_z)?|total_spin_squared|dimer|renyi2|fidelity"
)


def probes_for(
    trained: Trained,
    groups: Sequence[str] | None,
    own: Mapping[str, Operator | Callable[[Any], Any]],
    region: Sequence[int] | None,
    lanczos: bool,
    seed: int,
) -> list[Probe]:
    """The energy's probe, and then those that the arguments of `vmc.measure` ask for.

    own: the user's operators and functions, by name.
    """
    activity.doing("tabulating the observables")
    energy, space = Energy(), trained.stage.hamiltonian.space
    has_groups = isinstance(trained.stage.hamiltonian, Hamiltonian) or groups
    probes: list[Probe] = [
        energy,
        *(_groups(trained.spin_hamiltonian, groups) if has_groups else []),
    ]
    has_chirality = any(isinstance(probe, Chirality) for probe in probes)
    for name, each in own.items():
        if BUILT_IN_NAMES.fullmatch(name) or (has_chirality and name.startswith("chirality")):
            raise InputError(f"The name {name} is taken. Give yours another.")
        if isinstance(each, Operator):
            probes.append(OwnOperator(name, each, trained.spin_hamiltonian.space))
        else:
            probes.append(OwnFunction(name, each, space))
    if region is not None:
        probes.append(Renyi(validate("region", region, Region), trained.spin_hamiltonian.space))
    if validate("lanczos", lanczos, bool):
        if trained.is_excited:
            raise InputError(
                "A Lanczos step would pull an excited state down towards the ground state. "
                "Leave it out."
            )
        probes.append(Lanczos(trained.spin_hamiltonian, energy, seed))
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
