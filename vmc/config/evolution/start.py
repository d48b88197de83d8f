"""The keys `start` and `operator` of [evolution]."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from vmc.config.observables import read_operator
from vmc.config.passed import held_by, is_passed
from vmc.engine.trained import Trained
from vmc.evolution.states.particle_starts import ParticleStart
from vmc.evolution.states.starts import Start
from vmc.observables.spins import nearest_bonds, sublattice_signs
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.support.checks import Index, Real, pick, validate
from vmc.support.errors import InputError

Vector = Annotated[tuple[Real, Real, Real], "a direction, such as [1, 0, 1]"]
Pattern = Annotated[
    list[str | Vector], Field(min_length=1), 'a list that repeats, such as ["+z", "-z"]'
]
Counts = Annotated[list[Index], Field(min_length=1), "occupations that repeat, such as [1, 0]"]
Words = Annotated[list[str], Field(min_length=1), 'states that repeat, such as ["up", "down"]']

AXES = dict(zip("xyz", np.eye(3), strict=True))
DIRECTIONS = {sign + axis: float(sign + "1") * unit for axis, unit in AXES.items() for sign in "+-"}
DIRECTIONS |= {"up": AXES["z"], "down": -AXES["z"]}
NEEL = {"neel": AXES["z"]} | {f"neel_{axis}": unit for axis, unit in AXES.items()}
ELECTRON_STATES = {"empty": (0, 0), "up": (1, 0), "down": (0, 1), "both": (1, 1)}


def read_start(
    start: Any, operator: Any, hamiltonian: LatticeHamiltonian, open_run: Callable[[Any], Trained]
) -> Start | None:
    if start is None:
        if operator is not None:
            raise InputError("operator is applied to a start. Give a start too.")
        return None
    applied = None if operator is None else read_operator("operator", operator, hamiltonian)
    if isinstance(hamiltonian, ParticleHamiltonian):
        names = ["neel", "cdw"] if hamiltonian.space.modes_per_site == 2 else ["cdw"]
        source = _trained(start, names, open_run) or _configuration(start, hamiltonian)
        return ParticleStart(source, applied, hamiltonian=hamiltonian)
    source = _trained(start, [*DIRECTIONS, *NEEL], open_run) or _directions(start, hamiltonian)
    return Start(source, applied)


def _trained(start: Any, names: list[str], open_run: Callable[[Any], Trained]) -> Trained | None:
    """The run that `start` stands for, or None for a product state. names: of those."""
    if is_passed(start):
        return open_run(held_by(start))
    if not isinstance(start, str) or start.strip().casefold() in names:
        return None
    if not Path(start).is_dir():
        pick("start is no run's folder, and the product state", start, names)
    return open_run(start)


def _directions(start: Any, hamiltonian: LatticeHamiltonian) -> np.ndarray:
    if isinstance(start, str) and (name := start.strip().casefold()) in NEEL:
        cure = 'List the directions, as in ["+z", "-z", "+z"].'
        return np.outer(_two_sublattices(start, hamiltonian, cure), NEEL[name])
    is_one = isinstance(start, str) or (
        isinstance(start, list) and len(start) == 3 and all(type(x) in (int, float) for x in start)
    )
    pattern = validate("start", [start] if is_one else start, Pattern)
    pattern = _repeated(pattern, "directions", hamiltonian.n_sites)
    vectors = np.array(
        [DIRECTIONS[pick("start:", x, DIRECTIONS)] if isinstance(x, str) else x for x in pattern]
    )
    if not (largest := abs(vectors).max(axis=1, keepdims=True)).all():
        raise InputError("start has the direction [0, 0, 0]. Give each spin one that is not zero.")
    vectors = vectors / largest
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _configuration(start: Any, hamiltonian: ParticleHamiltonian) -> np.ndarray:
    """From "neel", "cdw" or a list of occupations that repeats over the sites."""
    space = hamiltonian.space
    if isinstance(start, str):
        pattern = _alternating(start.strip().casefold(), hamiltonian).tolist()
    elif space.modes_per_site == 2:
        words = validate("start", start, Words)
        pattern = [ELECTRON_STATES[pick("start:", word, ELECTRON_STATES)] for word in words]
    else:
        pattern = [[count] for count in validate("start", start, Counts)]
    occupations = np.array(_repeated(pattern, "entries", hamiltonian.n_sites))
    config = 2 * occupations.ravel() - (space.levels - 1)
    if occupations.max() >= space.levels or not space.holds(config):
        held = " + ".join(map(str, occupations.sum(axis=0).tolist()))
        raise InputError(
            f"The start has {held} particles, with up to {occupations.sum(axis=1).max()} on a "
            f"site, and the Hamiltonian has {space}. Make the two agree."
        )
    return config.astype(space.config_dtype)


def _alternating(name: str, hamiltonian: ParticleHamiltonian) -> np.ndarray:
    """Spins up on the sublattice of site 0 and down on the other, or all particles on the first."""
    signs = _two_sublattices(name, hamiltonian, "List what each site holds.")
    space, first = hamiltonian.space, (signs > 0).astype(int)
    if name == "neel":
        return np.column_stack([first, 1 - first])
    each = max(sum(space.numbers) // (space.modes_per_site * first.sum()), 1)
    return np.tile(each * first[:, None], space.modes_per_site)


def _two_sublattices(start: str, hamiltonian: LatticeHamiltonian, cure: str) -> np.ndarray:
    """+1 on the sublattice of site 0, and −1 on the other."""
    signs = sublattice_signs(hamiltonian.n_sites, nearest_bonds(hamiltonian.lattice))
    if signs is None:
        raise InputError(
            f"start = {start!r} needs a lattice of two sublattices, and this is none. {cure}"
        )
    return signs


def _repeated(pattern: list, noun: str, n_sites: int) -> list:
    """With an entry for each site. noun: what the error calls them."""
    if n_sites % len(pattern):
        raise InputError(
            f"start has {len(pattern)} {noun}, which do not repeat evenly over {n_sites} sites. "
            "Give one for each site of the cell, or of the lattice."
        )
    return pattern * (n_sites // len(pattern))
