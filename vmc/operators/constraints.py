"""Constraints: bounds on diagonal operators, which every configuration must meet."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import Field

from samplers.mcmc.conditions import Conditions
from vmc.operators.algebra import Operator, Term, check_term_count, local_matrix
from vmc.operators.expansion import Expansion, on_modes
from vmc.spaces.spins import SpinSpace
from vmc.support.checks import Real, checked
from vmc.support.errors import InputError

Operators = Annotated[list[Operator], Field(min_length=1), "a list of operators"]

# Of the summed couplings. It is wide enough for single precision.
TOLERANCE = 1e-6
MOST_SQUARED_TERMS = 40


class Constraint:
    """Keeps the configurations on which an operator, or each of a list, has these values.

    The operators are diagonal, and so made of Z, Sz and n. H then stands for PHP, with P the
    projector on those configurations.
    """

    @checked
    def __init__(
        self,
        operators: Operator | Operators,
        *,
        equals: Real | None = None,
        at_least: Real | None = None,
        at_most: Real | None = None,
    ) -> None:
        if (equals is None) == (at_least is None and at_most is None):
            raise InputError("A constraint takes either equals, or at_least and at_most. Give one.")
        self.operators = operators if isinstance(operators, list) else [operators]
        self.bounds = {"equals": equals, "at_least": at_least, "at_most": at_most}
        self.low = next(x for x in (equals, at_least, -math.inf) if x is not None)
        self.high = next(x for x in (equals, at_most, math.inf) if x is not None)
        check_term_count(sum(len(operator.terms) for operator in self.operators))

    def __repr__(self) -> str:
        bounds = ", ".join(f"{k} = {x:g}" for k, x in self.bounds.items() if x is not None)
        others = f" and {len(self.operators) - 1} more" if len(self.operators) > 1 else ""
        return f"{self.operators[0]!r}{others}: {bounds}"

    def on(self, change: Callable[[Operator], Operator]) -> "Constraint | None":
        """The same bounds on other operators, but for those that have no term left."""
        left = [operator for operator in map(change, self.operators) if operator.terms]
        return Constraint(left, **self.bounds) if left else None

    def terms_on_modes(self, space: SpinSpace) -> list[list[Term]]:
        return [[x for term in own.terms for x in on_modes(term, space)] for own in self.operators]

    def fixed_sums(self, space: SpinSpace) -> list[tuple[np.ndarray, float]] | None:
        """The weight of each mode and the total, if it fixes sums of occupations."""
        found = []
        for terms in self.terms_on_modes(space):
            weights = np.zeros(space.n_sites)
            for coupling, factors in terms:
                if self.low != self.high or [symbol for symbol, _ in factors] != ["n"]:
                    return None
                weights[factors[0][1]] += coupling.real
            found.append((weights, self.low))
        return found

    def as_conditions(self, space: SpinSpace) -> Conditions:
        """As arrays, for the modes of a space."""
        terms = self.terms_on_modes(space)
        width = max((len(term.factors) for own in terms for term in own), default=1)
        sites = np.zeros((len(terms), max(*map(len, terms), 1), max(width, 1)), np.int32)
        factors, couplings = np.ones((*sites.shape, space.levels)), np.zeros(sites.shape[:2])
        for row, own in enumerate(terms):
            for column, term in enumerate(own):
                if term.coupling.imag or {s for s, _ in term.factors} - {"Z", "Sz", "n"}:
                    raise InputError(
                        f"A constraint has the term {term}, which has no real value on a "
                        "configuration. Use Z, Sz and n alone, with real couplings."
                    )
                couplings[row, column] = term.coupling.real
                for k, (symbol, site) in enumerate(term.factors):
                    levels = space.site_levels[site]
                    diagonal = np.diag(local_matrix(symbol, levels))
                    sites[row, column, k] = site
                    factors[row, column, k] = diagonal[(space.values[site] + levels - 1) // 2]
        factors[:, :, 0] *= couplings[..., None]
        slack = TOLERANCE * abs(factors).max(axis=-1).prod(axis=-1).sum(axis=-1)
        return Conditions(sites, factors, self.low - slack, self.high + slack)

    def violation(self) -> Operator:
        """Σ (O − value)², if that is short. It is zero where an equality holds, else positive."""
        if self.low != self.high:
            return Operator()
        short = [each - self.low for each in self.operators if len(each.terms) < MOST_SQUARED_TERMS]
        return Operator(term for each in short for term in (each @ each).terms)


Constraints = Annotated[list[Constraint], "a list of vmc.Constraint"]


def as_conditions(constraints: Sequence[Constraint], space: SpinSpace) -> tuple[Conditions, ...]:
    """Those of one shape are joined, so that a step checks them at once."""
    alike = defaultdict(list)
    for conditions in (constraint.as_conditions(space) for constraint in constraints):
        alike[conditions.sites.shape[1:]].append(conditions)
    return tuple(jax.tree.map(lambda *x: np.concatenate(x), *each) for each in alike.values())


class ConstraintSet:
    """A Hamiltonian's constraints, in a form that tells which symmetries keep them."""

    def __init__(self, constraints: Sequence[Constraint], space: SpinSpace) -> None:
        self._constraints, self._space = constraints, space

    @functools.cached_property
    def _expanded(self) -> list[tuple[Constraint, Expansion]]:
        return [(c, Expansion(op, self._space)) for c in self._constraints for op in c.operators]

    @functools.cached_property
    def forms(self) -> set[Any]:
        return {
            _form(constraint, expansion.coefficients, sign)
            for constraint, expansion in self._expanded
            for sign in (1, -1)
        }

    def changed_by(self, permutation: np.ndarray, flip: bool) -> Constraint | None:
        """One whose image is not listed too."""
        new_site = permutation.tolist()
        for constraint, expansion in self._expanded:
            if _form(constraint, expansion.image(new_site, flip), sign=1) not in self.forms:
                return constraint
        return None


def _form(constraint: Constraint, coefficients: dict[Any, complex], sign: int) -> Any:
    """The same for all ways of writing low ≤ O ≤ high that differ by a constant."""
    constant = coefficients.get((), 0j).real
    ends = sorted(round(sign * (end - constant), 9) for end in (constraint.low, constraint.high))
    terms = ((key, round(sign * value.real, 9)) for key, value in coefficients.items() if key)
    return *ends, frozenset(terms)
