"""The probes for the observables that a user asks for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from vmc.engine.trained import Trained
from vmc.observables.energies import SECOND_COST, Energy, Lanczos
from vmc.observables.functions import OwnFunction
from vmc.observables.jackknife import Probe
from vmc.observables.overlaps import Renyi
from vmc.observables.particles import ChargeCorrelations, Densities, OneBody, Pairs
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
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.spaces.protocol import Space
from vmc.support import activity
from vmc.support.checks import Whole, pick, validate
from vmc.support.efforts import LanczosSteps
from vmc.support.errors import InputError
from vmc.symmetry.full_group import FullGroup

GROUPS: dict[str, Callable[[LatticeHamiltonian, FullGroup | None], Probe]] = {
    "magnetization": Magnetization,
    "correlations": Correlations,
    "dimers": Dimers,
    "chirality": Chirality,
}
PARTICLE_GROUPS: dict[str, Callable[[Any, FullGroup | None], Probe]] = {
    "densities": Densities,
    "charge_correlations": ChargeCorrelations,
    "one_body": OneBody,
    "pairs": Pairs,
}
# Past this many sites, a matrix over pairs of sites costs particles more than their training did.
MOST_USUAL_MATRIX_SITES = 144
Groups = Annotated[list[str], 'a list of groups, such as ["correlations"]']
Region = Annotated[list[Whole], "a list of sites, such as [0, 1, 2]"]

BUILT_IN_NAMES = re.compile(
    r"(lanczos2?_)?(energy|variance)|[sm][xyz]|(staggered_)?(mz_abs|mz2|binder)|sxsx|sysy|szsz"
    r"|(bond_)?ss|structure_factor(_z)?|total_spin_squared|dimer|renyi2|fidelity(_susceptibility_.*)?"
)
PARTICLE_NAMES = re.compile(
    r"(boson_)?density|bosons_at_cap|double_occupancy|imbalance|nn|charge_structure_factor|pair_(bond|on_site|d_wave)"
    r"|(one_body|momentum_distribution)(_up|_down)?"
)


def check_name_is_free(name: str, space: Space, has_chirality: bool = False) -> None:
    is_of_chirality = has_chirality and name.startswith("chirality")
    is_of_particles = space.has_particles and PARTICLE_NAMES.fullmatch(name)
    if BUILT_IN_NAMES.fullmatch(name) or is_of_chirality or is_of_particles:
        raise InputError(f"The name {name} is taken. Give yours another.")


def probes_for(
    trained: Trained,
    groups: Sequence[str] | None,
    own: Mapping[str, Operator | Callable[[Any], Any]],
    region: Sequence[int] | None,
    lanczos: LanczosSteps,
    seed: int,
    group: FullGroup | None = None,
) -> list[Probe]:
    """The energy's probe, and then those that the arguments of `vmc.measure` ask for.

    own: the user's operators and functions, by name.
    group: what they are to be averaged over, if anything.
    """
    activity.doing("tabulating the observables")
    energy, space = Energy(), trained.stage.hamiltonian.space
    probes: list[Probe] = [energy]
    if on_lattice(trained.stage.hamiltonian) or groups:
        hamiltonian = trained.spin_hamiltonian
        probes += [make(hamiltonian, group) for make in chosen_groups(hamiltonian, groups)]
    has_chirality = any(isinstance(probe, Chirality) for probe in probes)
    for name, each in own.items():
        check_name_is_free(name, space, has_chirality)
        if isinstance(each, Operator):
            probes.append(OwnOperator(name, each, trained.spin_hamiltonian.space, group))
        else:
            probes.append(OwnFunction(name, each, space, group))
    if region is not None:
        probes.append(Renyi(validate("region", region, Region), trained.spin_hamiltonian.space))
    if steps := validate("lanczos", lanczos, LanczosSteps):
        if trained.is_excited:
            raise InputError(
                "A Lanczos step would pull an excited state down towards the ground state. "
                "Leave it out."
            )
        probes.append(Lanczos(trained.spin_hamiltonian, energy, seed, SECOND_COST * (steps == 2)))
    return probes


def chosen_groups(
    hamiltonian: LatticeHamiltonian, names: Sequence[str] | None
) -> list[Callable[[Any, FullGroup | None], Probe]]:
    """What makes the probe of each group. With no names, of the usual ones."""
    space, known, usual = hamiltonian.space, GROUPS, ["magnetization"]
    if hamiltonian.n_sites <= MOST_CORRELATED_SITES:
        usual += ["correlations", "dimers"][: 1 + bool(len(nearest_bonds(hamiltonian.lattice)))]
    if space.has_particles:
        known = PARTICLE_GROUPS | (GROUPS if space.can_turn_spins else {})
        usual = ["densities", "magnetization", "pairs"]
        if hamiltonian.n_sites <= MOST_CORRELATED_SITES:
            usual.append("charge_correlations")
        if hamiltonian.n_sites <= MOST_USUAL_MATRIX_SITES:
            usual += ["correlations", "one_body"]
        usual = [name for name in usual if name in known]
    names = validate("groups", usual if names is None else names, Groups)
    chosen = [pick("The group", name, known) for name in names]
    return [known[name] for name in dict.fromkeys(chosen)]
