"""A Hamiltonian at other couplings, for a step that has been planned and compiled once."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vmc.config.derived_operators import with_couplings
from vmc.operators.algebra import Operator
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.on_lattice import LatticeHamiltonian, on_lattice
from vmc.operators.parts import LinearParts
from vmc.operators.signs import Probe, choose_signs
from vmc.operators.traced import TracedSum
from vmc.support.devices import known_values, outside_any_trace
from vmc.support.errors import InputError
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.symmetry.sector_survey import sector_text
from vmc.training.number_sectors import lowest_sector

# Of a rule's frustration, which runs from 0 to 2. Couplings in float32 move it by less.
ROUNDING = 1e-5


class Choices(NamedTuple):
    """What a plan has chosen from the couplings that it was made for, and the user left open.

    asked, planned: the Hamiltonian as it was given, and in the sector that is trained.
    """

    asked: LatticeHamiltonian
    planned: LatticeHamiltonian
    sign_rule: bool
    real_parameters: bool


def elements_at(choices: Choices, couplings: Any) -> tuple[MatrixElements, Array]:
    """The matrix elements less the constant, and that constant."""
    hamiltonian = choices.planned
    values, terms = _parts(hamiltonian, couplings)
    others = [*filter(None, map(on_lattice, terms))]
    for other in others:
        _check_same_space(hamiltonian, other)
    operators = [x.operator if on_lattice(x) else Operator() + x for x in terms]
    parts = LinearParts(hamiltonian, operators)
    known = {(), *hamiltonian.expansion.coefficients}
    if any(part.coefficients.keys() - known for part in parts.expansions):
        raise InputError(
            "couplings has a term that the Hamiltonian lacks. Make the Training with a Hamiltonian "
            "in which no such coupling is zero."
        )
    is_pinned = any(other is not hamiltonian and not other.left_open for other in others)
    for numbers in known_values(values):
        whole = functools.reduce(operator.add, map(operator.mul, numbers.tolist(), operators))
        changed = choices.asked.replaced(operator=whole)
        outside_any_trace(_check_choices, choices, changed, is_pinned)
    return parts.elements(values), values @ parts.constants


def _parts(hamiltonian: LatticeHamiltonian, couplings: Any) -> tuple[Array, list[Any]]:
    """The cₖ and the Oₖ of H = Σ cₖ Oₖ."""
    if isinstance(couplings, Mapping):
        _check_real_numbers(couplings.values())
        couplings = with_couplings(hamiltonian, couplings) if couplings else hamiltonian
    if not (on_lattice(couplings) or isinstance(couplings, Operator | TracedSum)):
        raise InputError(
            f'couplings = {couplings!r} is not valid. Give keys, such as {{"h": 0.5}}, or a '
            "Hamiltonian with the same terms."
        )
    pairs = couplings.parts if isinstance(couplings, TracedSum) else [(1.0, couplings)]
    values, terms = zip(*pairs, strict=True)
    _check_real_numbers(values)
    return jnp.array(values, float), list(terms)


def _check_real_numbers(values: Any) -> None:
    for value in values:
        if isinstance(value, str | None) or np.ndim(value) or np.iscomplexobj(value):
            raise InputError(
                f"The coupling {value!r} is not one real number. For several values, put "
                "jax.vmap around init."
            )


def _check_same_space(hamiltonian: LatticeHamiltonian, other: LatticeHamiltonian) -> None:
    ours, theirs = hamiltonian.space, other.space
    if other.left_open and hamiltonian.sector is not None and other.n_sites == hamiltonian.n_sites:
        theirs = other.in_sector(hamiltonian.sector).space
    if (str(ours), ours.dimension) != (str(theirs), theirs.dimension):
        raise InputError(
            f"couplings is a Hamiltonian of {other.space}, but this Training is for {ours}. Make "
            "a Training for each space."
        )


def _check_choices(choices: Choices, changed: LatticeHamiltonian, is_pinned: bool) -> None:
    """Refuse couplings whose ground state lies where the step could never reach it."""
    planned = choices.planned
    if changed.left_open and planned.sector is not None and not is_pinned:
        survey = lowest_sector(changed, Symmetry())
        if survey.lowest != planned.sector:
            theirs, ours = (sector_text(survey.key, x) for x in (survey.lowest, planned.sector))
            raise InputError(
                f"At these couplings the ground state has {theirs}, but this Training is in "
                f"{ours}. Make a Training for each sector, or give the Hamiltonian {ours} to stay."
            )
    before, after = choose_signs(planned, "auto"), choose_signs(changed, "auto")
    if choices.sign_rule and before.angles != after.angles:
        rules = (np.array(x.angles or [0.0] * planned.n_sites) for x in (before, after))
        kept, best = map(Probe(changed).frustration, rules)
        if kept > best + ROUNDING:
            raise InputError(
                "These couplings need another sign rule than the Hamiltonian's. Make a Training "
                "for each side of the change, or name a sign_rule to keep it."
            )
    if choices.real_parameters and not after.positive:
        raise InputError(
            "At these couplings the ground state has signs, but the model's parameters were made "
            'real for a Hamiltonian that has none. Give the model dtype = "complex64".'
        )
