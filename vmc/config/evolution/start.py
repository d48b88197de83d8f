"""The keys `start` and `operator` of [evolution]."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field

from vmc.config.evolution.occupations import configuration_of, pattern_names
from vmc.config.expressions import operator_in
from vmc.config.passed import held_by, is_passed
from vmc.config.terms import read_list, term_of
from vmc.engine.trained import Trained
from vmc.evolution.states.particle_starts import ParticleStart
from vmc.evolution.states.starts import Start
from vmc.lattices.lattice import sites
from vmc.observables.spins import nearest_bonds, sublattice_signs
from vmc.operators.algebra import Operator, total
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian
from vmc.support.checks import Real, pick, validate
from vmc.support.errors import InputError

Vector = Annotated[tuple[Real, Real, Real], "a direction, such as [1, 0, 1]"]
Pattern = Annotated[
    list[str | Vector], Field(min_length=1), 'a list that repeats, such as ["+z", "-z"]'
]

AXES = dict(zip("xyz", np.eye(3), strict=True))
DIRECTIONS = {sign + axis: float(sign + "1") * unit for axis, unit in AXES.items() for sign in "+-"}
DIRECTIONS |= {"up": AXES["z"], "down": -AXES["z"]}
NEEL = {"neel": AXES["z"]} | {f"neel_{axis}": unit for axis, unit in AXES.items()}


def read_start(
    start: Any, operator: Any, hamiltonian: LatticeHamiltonian, open_run: Callable[[Any], Trained]
) -> Start | None:
    if start is None:
        if operator is not None:
            raise InputError("operator is applied to a start. Give a start too.")
        return None
    applied = None if operator is None else read_operator("operator", operator, hamiltonian)
    if hamiltonian.space.has_particles:
        hamiltonian = cast(ParticleHamiltonian, hamiltonian)
        product = functools.partial(configuration_of, hamiltonian=hamiltonian)
        source = _source(start, pattern_names(hamiltonian), product, open_run)
        return ParticleStart(source, applied, hamiltonian=hamiltonian)
    product = functools.partial(_directions, hamiltonian=hamiltonian)
    return Start(_source(start, [*DIRECTIONS, *NEEL], product, open_run), applied)


def _source(
    start: Any,
    names: list[str],
    product: Callable[[Any], np.ndarray],
    open_run: Callable[[Any], Trained],
) -> np.ndarray | Trained:
    """names: of the product states."""
    if is_passed(start):
        return open_run(held_by(start))
    if isinstance(start, str) and start.strip().casefold() not in names:
        if not Path(start).is_dir():
            pick("start is no run's folder, and the product state", start, names)
        return open_run(start)
    return product(start)


def read_operator(key: str, value: Any, hamiltonian: LatticeHamiltonian) -> Operator:
    """From a text such as "Sz(0)", or from a list of terms."""
    if isinstance(value, str):
        return operator_in(value)
    if not (isinstance(value, list) and value and all(isinstance(x, dict) for x in value)):
        raise InputError(f'{key} = {value!r} is not valid. Use a text such as "Sz(0)", or terms.')
    lattice = hamiltonian.lattice or sites(hamiltonian.n_sites)
    return total(read_list(key, value, functools.partial(term_of, lattice, parameters={}))[0])


def _directions(start: Any, hamiltonian: LatticeHamiltonian) -> np.ndarray:
    count = hamiltonian.n_sites
    if isinstance(start, str) and (name := start.strip().casefold()) in NEEL:
        if (signs := sublattice_signs(count, nearest_bonds(hamiltonian.lattice))) is None:
            raise InputError(
                f"start = {start!r} needs a lattice of two sublattices, and this is none. List the "
                'directions, as in ["+z", "-z", "+z"].'
            )
        return np.outer(signs, NEEL[name])
    is_one = isinstance(start, str) or (
        isinstance(start, list) and len(start) == 3 and all(type(x) in (int, float) for x in start)
    )
    pattern = validate("start", [start] if is_one else start, Pattern)
    if count % len(pattern):
        raise InputError(
            f"start has {len(pattern)} directions, which do not repeat evenly over {count} sites. "
            "Give one for each site of the cell, or of the lattice."
        )
    vectors = np.array(
        [DIRECTIONS[pick("start:", x, DIRECTIONS)] if isinstance(x, str) else x for x in pattern]
    )
    if not (largest := abs(vectors).max(axis=1, keepdims=True)).all():
        raise InputError("start has the direction [0, 0, 0]. Give each spin one that is not zero.")
    vectors = vectors / largest
    return np.resize(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), (count, 3))
